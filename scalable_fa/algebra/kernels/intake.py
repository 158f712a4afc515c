"""Taking in a dense block: its columns' ranges and sums, and a copy of it that is shifted and scaled."""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.kernels.twins import with_compiled_twin
from scalable_fa.algebra.types import Array

CACHE_ENTRIES = 2**17


@with_compiled_twin
def column_ranges(values: Array) -> tuple[Array, Array]:
    """Each column's least and greatest float (2, D), or NaN if it has a gap; and whether its bits ever change."""
    bits = values.view(f"u{values.itemsize}")
    return np.stack([values.min(axis=0), values.max(axis=0)]), (bits != bits[0]).any(axis=0)


@with_compiled_twin
def column_sums(values: Array, pivot: Array, weights: Array) -> Array:
    """Four rows in float64: the weighted sums of the values less `pivot` and of their squares, the least, the greatest.

    A column with a value that is not finite has a sum that is not, and extremes that mean nothing.
    """
    found = np.zeros((4, values.shape[1]))
    step = max(8, CACHE_ENTRIES // max(1, values.shape[1]))
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        differences = np.subtract(values[rows], pivot, dtype=np.float64)
        found[0] += weights[rows] @ differences
        found[1] += weights[rows] @ np.square(differences, out=differences)
    found[2] = values.min(axis=0)
    found[3] = values.max(axis=0)
    return found


@with_compiled_twin
def shifted_columns(values: Array, columns: Array, shift: Array) -> Array:
    """Some columns less a `shift` of the same type, with each row together in memory."""
    chosen = values.take(columns, axis=1, mode="clip")  # which spares a check of each index
    chosen -= shift
    return chosen


@with_compiled_twin
def standardized(values: Array, mean: Array, gain: Array, dtype: np.dtype) -> Array:
    """(values - mean) * gain in the same memory order. The mean is not rounded to `dtype` before it is subtracted."""
    rounded = mean.astype(dtype)
    result = np.subtract(values, rounded, dtype=dtype)
    if (rounded != mean).any():
        result -= (mean - rounded).astype(dtype)
    if (gain != 1).any():
        result *= gain.astype(dtype)
    return result


def suits_compiled_gram(width: int, dtype: np.dtype) -> bool:
    """Whether the compiled `centred_gram` beats BLAS, which is slow on narrow tables unless they are in float32."""
    return width <= 128 and dtype == np.float64


@with_compiled_twin
def centred_gram(values: Array, mean: Array) -> Array:
    """The sums of the products of the columns about their `mean`, (D, D) in float64."""
    centred = np.subtract(values, mean, dtype=np.float64)
    return centred.T @ centred
