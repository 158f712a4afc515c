"""The reliability of sums of standardised items.

Cronbach (1951), Coefficient alpha and the internal structure of tests, Psychometrika 16. McDonald (1999), Test Theory:
A Unified Treatment (omega).
"""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.spectrum import leading_eigenpairs
from scalable_fa.algebra.types import Array


def reliabilities(correlation: Array, loadings: Array, factor_correlation: Array, uniqueness: Array) -> Array:
    """Alpha and omega (1 + L, 2): of all items, and then of those that load most on each factor.

    All items are keyed by the first principal component, and a factor's by their standardised `loadings` (L, D).
    A scale of fewer than two items has NaN.
    """
    overall = np.where(leading_eigenpairs(correlation, 1)[1] < 0, -1, 1)
    is_own = np.abs(loadings).argmax(axis=0) == np.arange(len(loadings))[:, None]
    keys = np.vstack([overall, is_own * np.where(loadings < 0, -1, 1)])
    sizes = np.abs(keys).sum(axis=1)
    keys = np.where(sizes[:, None] > 1, keys, np.nan)
    alpha = (1 - sizes / (keys @ correlation * keys).sum(axis=1)) * sizes / np.maximum(sizes - 1, 1)
    summed = keys @ loadings.T
    common = (summed @ factor_correlation * summed).sum(axis=1)
    return np.c_[alpha, common / (common + keys**2 @ uniqueness)]
