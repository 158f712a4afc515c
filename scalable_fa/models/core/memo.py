"""Functions that a model derives from its state, kept from call to call for as long as that state stays the same."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from scalable_fa.algebra.types import Array

T = TypeVar("T")


@dataclass
class _Memo:
    state: dict[str, Any]
    values: list[Any]  # held so that no other object gets the identity of one
    made: dict[Hashable, Any] = field(default_factory=dict)


# They are kept outside the models, which therefore copy, pickle and compare as they would without them.
_MEMOS: weakref.WeakKeyDictionary[Any, _Memo] = weakref.WeakKeyDictionary()


def remembered(model: Any, key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave before, unless an attribute has since been replaced or edited in place.

    The result must not refer to the model, which would then never be freed.
    """
    state = {name: _mark(value) for name, value in vars(model).items()}
    memo = _MEMOS.get(model)
    if memo is None or memo.state != state:
        memo = _MEMOS[model] = _Memo(state, list(vars(model).values()))
    if key not in memo.made:
        memo.made[key] = make()
    return memo.made[key]


def _mark(value: Any) -> Any:
    """Something that changes when a value does. A matrix is marked by its product with a random vector."""
    if not isinstance(value, np.ndarray):
        return id(value)
    if value.ndim < 2 or value.dtype != np.float64:
        return value.tobytes()
    probe = _probe(value.shape[-1])
    product = value @ probe
    return (product if np.isfinite(product).all() else np.nan_to_num(value) @ probe).tobytes()


@lru_cache(maxsize=8)
def _probe(size: int) -> Array:
    return np.random.default_rng(0).uniform(1, 2, size)
