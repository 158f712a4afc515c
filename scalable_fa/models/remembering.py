"""Functions that a model derives from its state, kept from call to call for as long as that state stays the same."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass
class _Memo:
    state: dict[str, Any]
    made: dict[Hashable, Any] = field(default_factory=dict)


# They are kept outside the models, which therefore copy, pickle and compare as they would without them.
_MEMOS: weakref.WeakKeyDictionary[Any, _Memo] = weakref.WeakKeyDictionary()


def remembered(model: Any, key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave before, unless an attribute has since been replaced or edited in place.

    The result must not refer to the model, which would then never be freed.
    """
    state = vars(model)
    memo = _MEMOS.get(model)
    if memo is None or memo.state.keys() != state.keys() or not all(_same(memo.state[k], state[k]) for k in state):
        copies = {
            name: value.copy(order="K") if isinstance(value, np.ndarray) else value for name, value in state.items()
        }
        memo = _MEMOS[model] = _Memo(copies)
    if key not in memo.made:
        memo.made[key] = make()
    return memo.made[key]


def _same(kept: Any, value: Any) -> bool:
    if not (isinstance(kept, np.ndarray) and isinstance(value, np.ndarray)):
        return kept is value
    if kept.dtype == value.dtype == np.float64:  # as bits, so that NaN equals itself
        return np.array_equal(kept.view(np.int64), value.view(np.int64))
    return np.array_equal(kept, value)
