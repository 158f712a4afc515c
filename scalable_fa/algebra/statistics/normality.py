"""Whether features are normal, judged by each one's skewness and kurtosis, and by their kurtosis together.

D'Agostino (1970), Transformation to normality of the null distribution of g1, Biometrika 57. Anscombe and Glynn
(1983), Distribution of the kurtosis statistic b2 for normal samples, Biometrika 70.
"""

from __future__ import annotations

import numpy as np
import scipy.special

from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.types import Array

LEVEL = 1e-3  # of each of the two tests
LEAST_ROWS = 20  # of a feature that is judged
SAMPLE_FEATURES = 200


def power_sums(scaling: Scaling, panel: Panel) -> Sums:
    """The kernel of a sweep: weighted sums of the scaled features' powers 0 to 4 (5, D), and of their products."""
    rows = scaling.rows(panel.weighted())[0]
    mask = np.ones_like(rows.values) if rows.observed is None else rows.mask
    return _power_sums(rows.values, mask, rows.weights)


def sample_is_not_normal(values: Array, inflation: float) -> bool:
    """`is_not_normal` for a few rows in memory, with NaN for gaps. So many of them, `inflation`, are worth one."""
    values = values[:, :: 1 + values.shape[1] // SAMPLE_FEATURES]
    observed = ~np.isnan(values)
    counts = np.maximum(observed.sum(axis=0), 1)
    centred = np.nan_to_num(values - np.nansum(values, axis=0) / counts)
    largest = np.abs(centred).max(axis=0, initial=0)
    scaled = centred / np.where(largest > 0, largest, 1)
    return is_not_normal(_power_sums(scaled, observed.astype(float), np.ones(len(values))), inflation)


def is_not_normal(sums: Sums, inflation: float) -> bool:
    """Whether `power_sums` of centred features rule out normal ones, if a weight of `inflation` is worth one row."""
    powers, products = (term / inflation for term in sums.terms)
    judged = (powers[0] >= LEAST_ROWS) & (powers[2] > 0)
    size, _, squares, cubes, fourth_powers = powers[:, judged]
    if not len(size):
        return False
    variance = squares / size
    skewness = _skewness_deviate(cubes / size / variance**1.5, size)
    kurtosis = _kurtosis_deviate(fourth_powers / size / variance**2, size)
    worst = max(np.abs(skewness).max(), np.abs(kurtosis).max())
    # Two normal features' kurtoses correlate as the fourth power of their own correlation.
    correlations = products[np.ix_(judged, judged)] / np.sqrt(np.outer(squares, squares))
    pooled = kurtosis.sum() / np.sqrt((correlations**4).sum())
    return bool(worst > -scipy.special.ndtri(LEVEL / (4 * len(size))) or pooled > -scipy.special.ndtri(LEVEL))


def _power_sums(values: Array, mask: Array, weights: Array) -> Sums:
    squares = values**2
    powers = np.array([weights @ power for power in (mask, values, squares, squares * values, squares**2)])
    return Sums((powers, (values.T * weights) @ values))


def _skewness_deviate(skewness: Array, n: Array) -> Array:
    """The skewness of `n` values, transformed so that for normal ones it is standard normal."""
    standardized = skewness * np.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    its_kurtosis = 3 * (n**2 + 27 * n - 70) * (n + 1) * (n + 3) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    excess = np.maximum(np.sqrt(2 * (its_kurtosis - 1)) - 2, 1e-12)
    return np.arcsinh(standardized * np.sqrt(excess / 2)) / np.sqrt(np.log1p(excess) / 2)


def _kurtosis_deviate(kurtosis: Array, n: Array) -> Array:
    """The same for the kurtosis, of which a normal variable has 3."""
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    standardized = (kurtosis - 3 * (n - 1) / (n + 1)) / np.sqrt(variance)
    its_skewness = (
        6 * (n**2 - 5 * n + 2) / ((n + 7) * (n + 9)) * np.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    )
    dof = 6 + 8 / its_skewness * (2 / its_skewness + np.sqrt(1 + 4 / its_skewness**2))
    ratio = (1 - 2 / dof) / np.maximum(1 + standardized * np.sqrt(2 / (dof - 4)), 1e-12)
    return (1 - 2 / (9 * dof) - np.cbrt(ratio)) / np.sqrt(2 / (9 * dof))
