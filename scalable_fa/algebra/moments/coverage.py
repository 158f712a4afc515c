"""What a pattern of gaps does to a fit: features that are seen too seldom, or seldom together."""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.types import Array

# Maximum likelihood with n rows for p parameters adds about p / (n - p) to the variance of a prediction.
AMPLE_ROWS = 10  # for each parameter
LEAST_ROWS = 2
FEATURES_COMPARED = 256


def _too_few(counts: Array, weight: float, parameters: int) -> Array:
    """Whether features with gaps, seen in `counts` of `weight` rows, have too few values for so many `parameters`.

    A small data set with the odd gap is small, and not thin.
    """
    return counts < parameters * np.where(counts < 2 / 3 * weight, AMPLE_ROWS, LEAST_ROWS)


def is_thin(counts: Array, total: float, parameters: int) -> Array:
    """Whether features that are seen in `counts` of `total` rows have gaps, and too few values for their parameters."""
    return (counts < total * (1 - 1e-9)) & _too_few(counts, total, parameters)


def thin_features(moments: Moments, columns: Array, parameters: int) -> Array:
    """Those of `columns` that gaps leave with too few values. Small weights do not make a row count for less."""
    by_rows = is_thin(moments.size - moments.holes[columns], moments.size, parameters)
    return columns[by_rows & _too_few(moments.count[columns], moments.weight, parameters)]


def is_patchy(observed: Array) -> bool:
    """Whether some features are seen together far less often than chance would have it, as when sensors come and go."""
    mask = observed[:, :: max(1, observed.shape[1] // FEATURES_COMPARED)].astype(np.float32)
    together = mask.T @ mask
    expected = np.multiply.outer(together.diagonal(), together.diagonal()) / len(mask)
    return bool((together < expected / 2 - 3 * np.sqrt(expected)).any())


def unlinked_features(observed: Array) -> Array:
    """The features that no chain of rows links to the most observed one, though they are observed."""
    counts = observed.sum(axis=0)
    linked = np.arange(len(counts)) == counts.argmax()
    while True:
        reached = observed[observed[:, linked].any(axis=1)].any(axis=0)
        if (reached == linked).all():
            return np.flatnonzero(~linked & (counts > 1))
        linked = reached
