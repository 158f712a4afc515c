"""Checks of the arguments that the plots share."""

from __future__ import annotations

from types import UnionType
from typing import Any

import numpy as np

from scalable_fa.algebra.notes import listing
from scalable_fa.engine.budget.sizes import listed
from scalable_fa.models.core.estimator import Estimator
from scalable_fa.solvers.components import is_integer


def check_model(model: Any, plot: str, kind: type | UnionType = Estimator, applies_to: str = "") -> None:
    """Refuse anything but a fitted model of this kind."""
    if not isinstance(model, Estimator):
        raise TypeError(f"{plot} needs a fitted model, not {type(model).__name__}. sfa.load opens a saved one.")
    model._require_fit()
    if not isinstance(model, kind):
        raise TypeError(f"{plot} does not apply to {type(model).__name__}, only to {applies_to}.")


def choose(wanted: Any, count: int, default: int, name: str = "components") -> list[int]:
    """One number or several, out of `count`; for None, the first `default`."""
    if wanted is None:
        return list(range(min(count, default)))
    numbers = listed(wanted, name) if np.iterable(wanted) else [wanted]
    if not numbers or not all(is_integer(number) and 0 <= number < count for number in numbers):
        raise ValueError(f"{name} must be numbers from 0 to {count - 1}, not {listing(numbers)}.")
    return [int(number) for number in numbers]
