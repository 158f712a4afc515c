"""Serial correlation: how much each value of a series repeats the one before it.

A series with a lag-1 correlation holds fewer independent values than its length, so tests and
error bars that count rows are too confident. The functions here count the independent values
of a first-order autoregressive series, or "red noise".
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from scalable_fa.algebra.types import Array


def lag_correlation(earlier: ArrayLike, later: ArrayLike) -> Array:
    """Each column's correlation between consecutive values.

    Row i of ``later`` is the value that follows row i of ``earlier``, so for one unbroken
    series they are ``series[:-1]`` and ``series[1:]``. A pair with a NaN is left out. The
    result is 0 for a column that is constant or has fewer than three pairs.
    """
    first, second = np.asarray(earlier, np.float64), np.asarray(later, np.float64)
    paired = ~(np.isnan(first) | np.isnan(second))
    n_pairs = paired.sum(axis=0)

    def centre(values: Array) -> Array:
        mean = np.sum(values, axis=0, where=paired) / np.maximum(n_pairs, 1)
        return np.where(paired, values - mean, 0.0)

    def varies(values: Array) -> Array:
        highest = np.max(values, axis=0, where=paired, initial=-np.inf)
        return highest > np.min(values, axis=0, where=paired, initial=np.inf)

    known = (n_pairs >= 3) & varies(first) & varies(second)
    first, second = centre(first), centre(second)
    spread = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
    correlation = np.sum(first * second, axis=0) / np.where(known, spread, np.inf)
    return np.clip(correlation, -1.0, 1.0)


def effective_size(n: ArrayLike, r1: ArrayLike, r2: ArrayLike) -> Array:
    """How many independent pairs two series of ``n`` values are worth, for their covariance.

    ``r1`` and ``r2`` are their lag-1 correlations, and the size is n (1 - r1 r2) / (1 + r1 r2),
    kept between 1 and ``n``. For the variance of one series, such as an eigenvalue, give its
    correlation twice. The arguments broadcast.
    """
    count = np.asarray(n, np.float64)
    memory = np.clip(np.multiply(r1, r2), 0.0, 1.0)
    return np.minimum(np.maximum(count * (1 - memory) / (1 + memory), 1.0), count)
