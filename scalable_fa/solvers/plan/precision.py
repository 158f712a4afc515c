"""The decision to multiply in float32, which is twice as fast. A solver that takes it still checks its result."""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.engine.matrix import Matrix

FLOAT32_SPREAD = 1e3  # of the wanted eigenvalues: float32 products leave a residual near 1e-8 of the largest


def use_float32(
    matrix: Matrix,
    gain: Array | None = None,
    spread: float = 1.0,
    most_spread: float = FLOAT32_SPREAD,
    covariance: bool = False,
) -> bool:
    """Whether products of the rows may be taken in float32, as far as is known yet.

    `gain` is about one over each feature's deviation, and `spread` the ratio of the largest wanted quantity to the
    smallest. The products are with a thin matrix, unless they sum a whole `covariance`.
    """
    decades = 10 if covariance else 14  # within which the squares neither overflow nor vanish
    in_range = gain is None or bool((np.abs(np.log10(gain)) < decades).all())
    return _is_large_float32(matrix, covariance) and in_range and spread < most_spread


def _is_large_float32(matrix: Matrix, covariance: bool) -> bool:
    """Whether float32 holds the input, and there is enough to repay the checks and for rounding to average out."""
    rows, width = matrix.shape
    if covariance:
        return matrix.dtype.itemsize == 4 and rows >= 2**18
    return matrix.fits_float32 and rows * width * (matrix.fill or 1) >= 2**24
