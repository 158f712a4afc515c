"""Telling real numbers from whatever else an array or a column may hold."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.types import Array


class NonNumericError(TypeError, ValueError):
    """Values that are not real numbers. scikit-learn expects one base class for some, and the other for others."""


def check_real(dtype: Any, what: str) -> None:
    """Refuse a type that does not hold real numbers."""
    if dtype.kind == "c":
        raise NonNumericError(
            f"Complex data not supported: {what} is complex. Pass its real and imaginary parts as features."
        )
    if dtype.kind not in "biuf":
        kind = "text" if dtype.kind in "OSUT" else "not real numbers"
        raise NonNumericError(f"The values of {what} are {kind} ({dtype}). Convert them to numbers, or leave them out.")


def from_objects(values: Array, what: str) -> Array:
    """Python numbers as floats, with NaN for whatever pandas counts as missing."""
    if any(isinstance(value, str | bytes) for value in values.flat):
        check_real(values.dtype, what)
    try:
        return np.where(pd.isna(values) | np.ma.getmaskarray(values), np.nan, values).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise NonNumericError(f"The values of {what} are not all real numbers: {error}.") from None
