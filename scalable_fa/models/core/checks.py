"""Checks on the parameters that several estimators have."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from scalable_fa.algebra.rotation.methods import ROTATIONS
from scalable_fa.algebra.statistics.dimension import RULES
from scalable_fa.engine.budget.sizes import MOST_FITS
from scalable_fa.solvers.components import is_integer
from scalable_fa.solvers.problem import EMSettings

MOST_ORDER = 24
POLICIES = ("marginalize", "drop_rows", "drop_features", "mean", "raise")
CORRELATIONS = ("pearson", "polychoric")
WEIGHTINGS = ("frequency", "sampling")
WITHOUT_TARGET = [name for name, method in ROTATIONS.items() if not method.needs_target]  # for `rotation=`


def check_choice(name: str, value: Any, valid: Collection[Any]) -> None:
    """Refuse a value that is not among the `valid` ones."""
    if not isinstance(value, str | bool | np.bool_ | None) or value not in valid:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}.")


def check_count(name: str, value: Any, most: float = math.inf) -> None:
    """Refuse anything but a positive integer of at most `most`."""
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    if value > most:
        raise ValueError(f"{name}={value} is beyond the limit of {most:,}. Ask for fewer.")


def is_number(value: Any) -> bool:
    """Whether a value is a real number, and not an integer that is too large for a float."""
    return abs(value) <= sys.float_info.max if is_integer(value) else isinstance(value, Real)


def check_uniqueness(value: Any) -> None:
    """Refuse a floor on the noise that is not a share of the variance."""
    if not (is_number(value) and 0 < float(value) < 1):
        raise ValueError(f"min_uniqueness must be between 0 and 1, not {value!r}.")


def check_tolerance(tol: Any) -> None:
    """Refuse a tolerance that is negative or no number."""
    if tol is not None and not (is_number(tol) and 0 <= float(tol) < np.inf):
        raise ValueError(f"tol must be None or a number that is not negative, not {tol!r}.")


def check_components(wanted: Any) -> None:
    """Refuse an `n_components` that is no count, fraction, rule or None."""
    count = is_integer(wanted) and wanted >= 1
    fraction = is_number(wanted) and 0 < float(wanted) < 1
    rule = isinstance(wanted, str) and wanted in RULES
    if not (wanted is None or count or fraction or rule):
        raise ValueError(
            f"n_components must be a positive integer, a variance fraction between 0 and 1, None, or one of "
            f"{', '.join(map(repr, RULES))}; not {wanted!r}."
        )


def check_limit(wanted: Any, limit: int, shape: tuple[int, int]) -> None:
    """Refuse more components than the `limit` that data of this shape sets."""
    if limit < 1 or (is_integer(wanted) and wanted > limit):
        raise ValueError(
            f"n_components={wanted} is too many: with {shape[0]} sample(s) and {shape[1]} feature(s), the "
            f"limit is {limit}."
        )


def generator_of(random_state: Any) -> np.random.Generator:
    """A fresh generator from a seed, from another generator, or from None."""
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return np.random.default_rng(list(random_state.bytes(16)))
    if random_state is not None and not (is_integer(random_state) and random_state >= 0):
        raise ValueError(
            f"random_state must be an integer that is not negative, a NumPy generator or None, not {random_state!r}."
        )
    return np.random.default_rng(random_state)


def em_settings_of(bayesian: Any, n_init: Any = None, dynamics: Any = 0) -> EMSettings:
    """Check the parameters that steer EM."""
    check_choice("bayesian", bayesian, ("auto", True, False))
    if n_init is not None:
        check_count("n_init", n_init, MOST_FITS)
    if not (is_integer(dynamics) and 0 <= dynamics <= MOST_ORDER):
        raise ValueError(f"dynamics must be the order of an autoregression, from 0 to {MOST_ORDER}, not {dynamics!r}.")
    return EMSettings(bayesian, n_init, dynamics=int(dynamics))
