"""`n_components`: checking it, and turning a fraction, a rule or None into a number."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from scalable_fa.algebra.dimension import RULES
from scalable_fa.algebra.spectrum import Spectrum
from scalable_fa.algebra.types import Array
from scalable_fa.models.training import Training

Components: TypeAlias = int | float | str | None


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def integer_or_none(wanted: Any) -> int | None:
    return int(wanted) if is_integer(wanted) else None


def check_components(wanted: Any) -> None:
    fraction = isinstance(wanted, Real) and 0 < float(wanted) < 1
    if not (
        wanted is None
        or fraction
        or (is_integer(wanted) and wanted >= 1)
        or (isinstance(wanted, str) and wanted in RULES)
    ):
        raise ValueError(
            f"n_components must be a positive integer, a variance fraction between 0 and 1, None, or one of "
            f"{', '.join(map(repr, RULES))}; not {wanted!r}."
        )


def check_limit(wanted: Any, limit: int, shape: tuple[int, int]) -> None:
    if limit < 1 or (is_integer(wanted) and wanted > limit):
        raise ValueError(
            f"n_components={wanted} is too many: with {shape[0]} sample(s) and {shape[1]} feature(s), the "
            f"limit is {limit}."
        )


def require_integer(wanted: Any, reason: str) -> int:
    if not is_integer(wanted):
        raise ValueError(
            f"n_components={wanted!r} needs the whole spectrum, which is out of reach {reason}. Ask for an integer."
        )
    return int(wanted)


def resolve(wanted: Components, spectrum: Spectrum, variances: Array, training: Training) -> int:
    """The number of components. `spectrum` goes down to the numerical rank unless an integer is wanted."""
    rank = len(spectrum.values)
    if wanted is None:
        return rank
    if isinstance(wanted, str):
        moments, variances = training.moments, variances[variances > 0]
        wide = moments.size <= len(variances)  # repeating a row adds nothing to the rank
        return RULES[wanted](spectrum.values, moments.size if wide else moments.weight, variances)
    if is_integer(wanted):
        return cut_to_rank(int(wanted), rank, training)
    return min(int(np.searchsorted(np.cumsum(spectrum.values), (wanted - 1e-12) * spectrum.total)) + 1, rank)


def cut_to_rank(wanted: int, rank: int, training: Training) -> int:
    if wanted > rank and not (training.growing and training.moments.size <= wanted):
        training.note(f"n_components={wanted} is above the data's numerical rank, so only {rank} are kept.")
    return min(wanted, rank)
