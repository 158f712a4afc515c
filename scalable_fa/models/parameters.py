"""Checks on the parameters that several estimators have."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from scalable_fa.models.components import (
    is_integer,
)


def check_choice(name: str, value: Any, valid: Collection[Any]) -> None:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in valid:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}.")


def check_count(name: str, value: Any) -> None:
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def check_uniqueness(value: Any) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise ValueError(f"min_uniqueness must be between 0 and 1, not {value!r}.")


def generator_of(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return np.random.default_rng(list(random_state.bytes(16)))
    if random_state is not None and not (is_integer(random_state) and random_state >= 0):
        raise ValueError(
            f"random_state must be an integer that is not negative, a NumPy generator or None, not {random_state!r}."
        )
    return np.random.default_rng(random_state)
