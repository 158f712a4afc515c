"""Eigenvalues and eigenvectors of a covariance, down to its numerical rank."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from scalable_fa.algebra.moments.scatter import TILE_COLUMNS, Gram, Scatter, Truncated
from scalable_fa.algebra.types import Array

EPSILON = float(np.finfo(np.float64).eps)
GRAM_RESOLUTION = 1e-9  # an eigenvalue this far below the largest still has six good digits
SEARCH_FROM = 1200  # rows of a matrix whose few leading eigenpairs are searched for
LONGEST_SUM = 256  # features whose rounding errors may gather in one direction, as under an average reference
ROUNDING_CAP = 1e-6  # the most variance that a feature's rounding has on the scale where rank is judged


@dataclass(frozen=True)
class Spectrum:
    """Leading eigenvalues (falling, ddof=0), their eigenvectors as rows, and the variance in all other directions."""

    values: Array
    vectors: Array
    rest: float

    @property
    def total(self) -> float:
        """The variance in all directions: the trace of the covariance."""
        return float(self.values.sum() + self.rest)

    def leading(self, count: int) -> Spectrum:
        """The first `count` eigenpairs, with the variance of the others added to `rest`."""
        return Spectrum(self.values[:count], self.vectors[:count].copy(), self.rest + float(self.values[count:].sum()))

    def isotropic(self) -> tuple[Array, float]:
        """PPCA's loadings (D, L) and noise variance of greatest likelihood, in closed form.

        The noise averages over all D - L other directions, null ones too.

        References
        ----------
        Tipping, M. E. and Bishop, C. M. (1999). Probabilistic principal component analysis. Journal of the Royal
            Statistical Society, Series B 61.
        """
        count, width = self.vectors.shape
        noise = self.rest / max(width - count, 1)
        if self.rest <= 1e-12 * self.total:  # there is next to none, but a density needs some
            noise = max(noise, 1e-12 * float(self.values[-1]))
        return self.vectors.T * np.sqrt(np.maximum(self.values - noise, 0)), noise


def rounding_variance(mean: Array, variance: Array, epsilon: float) -> Array:
    """For each feature, the variance that storage and a little arithmetic at precision `epsilon` can make."""
    return epsilon**2 * (mean**2 / 4 + 64 * min(len(variance), LONGEST_SUM) * variance) * (variance > 0)


def leading_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """The largest eigenvalues of a symmetric matrix, falling, and their eigenvectors as rows."""
    width = len(matrix)
    if width >= SEARCH_FROM and 24 * count <= width and (found := _searched_eigenpairs(matrix, count)):
        return found
    if width < 48 or 4 * count > width:
        values, vectors = np.linalg.eigh(matrix)
    else:
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(width - count, width - 1), check_finite=False)
    return values[::-1][:count], vectors.T[::-1][:count]


def _searched_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array] | None:
    """The same by ARPACK, which is quicker for few of many; or None if it is slow, or its answer is in any doubt."""
    width = len(matrix)
    by_columns = np.asfortranarray(matrix.T, np.float64)
    product = partial(scipy.linalg.blas.dsymv, 1.0, by_columns)
    operator = scipy.sparse.linalg.LinearOperator(matrix.shape, product, dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(width)
    spare = max(count, 30)
    try:
        values, vectors = scipy.sparse.linalg.eigsh(
            operator, count, which="LA", v0=start, ncv=count + spare, maxiter=width // (2 * spare), tol=1e-14
        )
    except scipy.sparse.linalg.ArpackError:
        return None
    if not (np.diff(values, prepend=0) > GRAM_RESOLUTION * values[-1]).all():  # its choice among repeats is random
        return None
    # No larger eigenvalue was missed if what is left of the matrix lies below the least that was found.
    headroom = scipy.linalg.blas.dsyrk(1.0, vectors * np.sqrt(values), -1.0, by_columns)
    np.fill_diagonal(headroom, headroom.diagonal() + values[0])
    failed = scipy.linalg.lapack.dpotrf(headroom, overwrite_a=True, clean=False)[1]
    return None if failed else (values[::-1], vectors.T[::-1])


def decompose(covariance: Scatter, wanted: int, rounding: Array) -> tuple[Spectrum, int]:
    """The spectrum of a covariance, and how many of its eigenpairs are accurate.

    It has at least `wanted` pairs, or all that stand above `rounding`, which is each feature's `rounding_variance`.
    The count is one more than the number of pairs when nothing lies hidden beyond the last.
    """
    if isinstance(covariance, Truncated) and covariance.lost.any():
        return _of_truncated(covariance, wanted), wanted + 1
    if isinstance(covariance, Gram):
        values, vectors = leading_eigenpairs(covariance.matrix, wanted)
        rest = np.trace(covariance.matrix) - values.sum()
        floor = 100 * GRAM_RESOLUTION * values[0]
    else:
        values, vectors = _singular_pairs(covariance.matrix)
        rest = values[wanted:].sum()
        floor = 1e-16 * values[0]
        values = values[:wanted]
        vectors = vectors[:wanted]
    floor = max(floor, rounding.max())
    if values[-1] > floor and (rest > floor or wanted == len(rounding)):
        return Spectrum(values, vectors, float(rest) if rest > floor else 0.0), len(values) + 1
    spectrum, accurate = _to_numerical_rank(covariance, rounding)
    # `rounding` is only a bound, which one wild row lifts above all the others' noise. So it may settle the rank, but
    # what is measured outside the wanted pairs stands.
    lost = float(rest - spectrum.values[wanted:].sum())
    error = 1e3 * EPSILON * (values[0] if isinstance(covariance, Gram) else np.sqrt(rest * values[0]))
    return replace(spectrum, rest=lost if wanted <= len(spectrum.values) and lost > error else 0.0), accurate


def _of_truncated(covariance: Truncated, wanted: int) -> Spectrum:
    """The leading eigenpairs of an approximation, for which the inner products of its few rows are precise enough."""
    root = covariance.matrix
    tiles = np.array_split(root, 1 + root.shape[1] // TILE_COLUMNS, axis=1)
    inner = np.sum([tile @ tile.T for tile in (tile.astype(float) for tile in tiles)], axis=0)
    values, left = leading_eigenpairs(inner, min(wanted, len(root)))
    real = values > 1e-12 * values[0]
    combinations = left[real] / np.sqrt(values[real, None])
    rest = np.trace(inner) - values[real].sum() + covariance.lost.sum()
    return Spectrum(values[real], np.hstack([combinations @ tile for tile in tiles]), max(float(rest), 0.0))


def _singular_pairs(root: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of `root.T @ root`, from the SVD of `root`."""
    singular, vectors = np.linalg.svd(root, full_matrices=False)[1:]
    return singular**2, vectors


def _to_numerical_rank(covariance: Scatter, rounding: Array) -> tuple[Spectrum, int]:
    """`decompose` for a covariance whose last eigenvalues may be rounding error.

    Rank is judged on the correlation scale, where a feature in small units is not mistaken for rounding. A feature
    that varies by little more than its rounding is scaled down, or that rounding would count against every direction
    in which it has a part.
    """
    is_gram = isinstance(covariance, Gram)
    matrix = covariance.matrix
    deviation = np.sqrt(matrix.diagonal() if is_gram else np.einsum("nd,nd->d", matrix, matrix))
    varying = np.flatnonzero(deviation > 0)
    deviation = np.hypot(deviation[varying], np.sqrt(rounding[varying] / ROUNDING_CAP))
    correlation = covariance.select(varying, 1 / deviation).matrix
    values, vectors = leading_eigenpairs(correlation, len(varying)) if is_gram else _singular_pairs(correlation)
    stored = vectors**2 @ (rounding[varying] / deviation**2)
    computed = values[0] * (16 * EPSILON * np.sqrt(len(varying)) if is_gram else 1e4 * EPSILON**2)
    real = values > stored + computed
    real[0] = True
    blurred = is_gram & (values < GRAM_RESOLUTION * values[0]) & (values + computed > stored)
    root = np.zeros((real.sum(), len(rounding)))
    root[:, varying] = np.sqrt(values[real, None]) * vectors[real] * deviation
    accurate = int(np.argmax(blurred)) if blurred.any() else len(root) + 1
    return Spectrum(*_singular_pairs(root), 0.0), accurate


def canonical_signs(rows: Array) -> Array:
    """The signs that make positive each row's first entry within 1e-6 of its largest magnitude."""
    size = np.abs(np.nan_to_num(rows))
    first = np.argmax(size >= (1 - 1e-6) * size.max(axis=-1, keepdims=True), axis=-1)
    return np.where(np.take_along_axis(rows, first[..., None], axis=-1)[..., 0] < 0, -1.0, 1.0)


def symmetric_power(matrix: Array, power: float) -> Array:
    """A power of each positive definite matrix in a stack."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-300)[..., None, :] ** power) @ vectors.mT
