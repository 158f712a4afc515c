"""Polychoric correlations: those of the normal responses that, cut at thresholds, would give ordered answers.

Olsson (1979), Maximum likelihood estimation of the polychoric correlation coefficient, Psychometrika 44 (the two-step
estimate). Brown and Benedetti (1977), On the mean and variance of the tetrachoric correlation coefficient,
Psychometrika 42 (empty cells). Owen (1956), Tables for computing bivariate normal probabilities, Ann. Math.
Statist. 27.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, owens_t

from scalable_fa.algebra.moments.crosstabs import Crosstabs
from scalable_fa.algebra.notes import FeatureError, Note
from scalable_fa.algebra.statistics.fit_indices import correlation_of
from scalable_fa.algebra.types import Array

LARGEST = 0.9999  # correlation
FAR = 8.5  # deviations, which stand for infinity
LEAST_CHANCE = 1e-12  # of a cell; a smaller one is lost in rounding
SINGULAR = 1e-6  # an eigenvalue below which a matrix is mended
MENDED_TO = 1e-4
CELLS_AT_ONCE = 2**15


class UnrelatedPairError(FeatureError):
    """No rows tell the correlation of two items."""


@dataclass(frozen=True)
class Polychoric:
    """The correlations of some items.

    Attributes
    ----------
    matrix : the correlations, mended if they were not positive definite
    change : the most that mending moved one
    levelled : the correlations times the root of each item's information, which is the share of its response's variance
        that the answers keep. Between independent items a polychoric correlation has the variance 1 / (rows x the
        information of both), which is huge for rare answers. These have the same factors, and the noise of Pearson's.
    rows : the harmonic mean of the weight of the rows that answer a pair
    """

    matrix: Array
    change: float
    levelled: Array
    rows: float

    @classmethod
    def of(cls, tables: Crosstabs, columns: Array) -> Polychoric:
        """Estimate those of some `columns`, none of which is constant."""
        width = len(columns)
        matrix = np.eye(width)
        first, second = np.triu_indices(width, 1)
        pairs = np.empty(len(first))
        sizes = tables.sizes[columns]
        shapes = sizes[first] + 1j * sizes[second]
        for shape in np.unique(shapes):
            alike = np.flatnonzero(shapes == shape)
            for some in np.array_split(alike, 1 + int(len(alike) * shape.real * shape.imag) // CELLS_AT_ONCE):
                rows, others = first[some], second[some]
                counts = tables.of_pairs(columns[rows], columns[others])
                _check_related(counts, np.c_[columns[rows], columns[others]])
                pairs[some] = counts.sum(axis=(1, 2))
                matrix[rows, others] = matrix[others, rows] = _likeliest(_off_the_boundary(counts))
        mended = _positive_definite(matrix)
        margins = np.nan_to_num(tables.by_item(tables.counts.diagonal())[columns])
        information = _information(margins)
        levelled = matrix * np.sqrt(np.outer(information, information)) + np.diag(1 - information)
        weight = 1 / np.mean(1 / pairs) if len(pairs) else margins.sum()
        return cls(mended, float(np.abs(mended - matrix).max(initial=0)), _positive_definite(levelled), float(weight))

    def notes(self) -> tuple[Note, ...]:
        """A note if the matrix was mended."""
        text = (
            "The polychoric correlations were not positive definite, and were mended by raising their least "
            f"eigenvalues. That moved none by more than {self.change:.2g}. The usual causes are few rows, rare "
            "answers, and items that nearly repeat others."
        )
        return (Note(text),) if self.change else ()


def thresholds_of(tables: Crosstabs) -> Array:
    """Where each item's standard normal response passes from one answer to the next. Rows are padded with NaN."""
    margins = tables.by_item(tables.counts.diagonal())
    below = margins.cumsum(axis=1)[:, :-1] / np.maximum(np.nansum(margins, axis=1, keepdims=True), 1e-300)
    return np.where(np.isnan(margins[:, 1:]), np.nan, np.clip(ndtri(np.minimum(below, 1)), -FAR, FAR))


def density(values: Array) -> Array:
    """The standard normal density."""
    return np.exp(-0.5 * values**2) / np.sqrt(2 * np.pi)


def _cuts(margins: Array) -> Array:
    """The thresholds for rows of counts, with both ends. None is exactly zero, which Owen's formula divides by."""
    below = np.pad(margins.cumsum(axis=1), ((0, 0), (1, 0)))
    cuts = np.clip(ndtri(below / below[:, -1:]), -FAR, FAR)
    return np.where(cuts == 0, 1e-30, cuts)


def _information(margins: Array) -> Array:
    """For each row of counts, the variance of the response's mean within a category."""
    shares = margins / margins.sum(axis=1, keepdims=True)
    return (np.diff(density(_cuts(margins))) ** 2 / np.where(shares > 0, shares, 1)).sum(axis=1)


def _check_related(counts: Array, pairs: Array) -> None:
    varying = [np.count_nonzero(counts.sum(axis=axis), axis=1) > 1 for axis in (1, 2)]
    if len(apart := pairs[~(varying[0] & varying[1])]):
        text = (
            "The items {features} are never answered in the same row, or one of them is constant where they are, so "
            "nothing tells their polychoric correlation. Leave out one of each such pair, or use "
            'correlation="pearson" with an integer n_components.'
        )
        raise UnrelatedPairError(Note.about(apart[0], text))


def _off_the_boundary(counts: Array) -> Array:
    """Tables as shares. One with no discordant rows, or no concordant ones, would give a correlation of 1 or -1.

    Such a table keeps its margins, and moves towards independence until its empty cells hold half a row; at most
    half of the way.
    """
    total = counts.sum(axis=(1, 2), keepdims=True)
    shares = counts / total
    perfect = np.zeros(total.shape, bool)
    for table in (shares, shares[:, :, ::-1]):
        before = table.cumsum(axis=1).cumsum(axis=2)[:, :-1, :-1]
        perfect |= ~(before * table[:, 1:, 1:]).any(axis=(1, 2), keepdims=True)
    independent = shares.sum(axis=2, keepdims=True) * shares.sum(axis=1, keepdims=True)
    expected = total * (independent * (counts == 0)).sum(axis=(1, 2), keepdims=True)
    return shares + perfect * 0.5 / np.maximum(expected, 1) * (independent - shares)


def _likeliest(shares: Array) -> Array:
    """The correlation of each table, given the thresholds of its own margins: Newton's method within a bracket."""
    first = _cuts(shares.sum(axis=2))[:, :, None]
    second = _cuts(shares.sum(axis=1))[:, None]
    found = np.zeros(len(shares))
    low = np.full(len(shares), -LARGEST)
    high = -low
    active = np.arange(len(shares))
    for _ in range(60):
        now = found[active]
        chance, slope, bend = _cells(first[active], second[active], now[:, None, None])
        chance = np.maximum(chance, 0) + LEAST_CHANCE
        score = (shares[active] * slope / chance).sum(axis=(1, 2))
        curvature = (shares[active] * ((slope / chance) ** 2 - bend / chance)).sum(axis=(1, 2))
        low[active] = np.where(score > 0, now, low[active])
        high[active] = np.where(score < 0, now, high[active])
        leap = now + score / np.maximum(curvature, 1e-100)
        inside = (low[active] <= leap) & (leap <= high[active])
        found[active] = np.where(inside, leap, (low[active] + high[active]) / 2)
        active = active[np.abs(found[active] - now) > 1e-9]
        if not len(active):
            break
    return found


def _cells(h: Array, k: Array, rho: Array) -> list[Array]:
    """The chance of each cell between the cuts `h` and `k`, and its first two derivatives in the correlation."""
    rest = 1 - rho**2
    root = np.sqrt(rest)
    below = (ndtr(h) + ndtr(k) - (h * k < 0)) / 2
    below -= owens_t(h, (k - rho * h) / (h * root)) + owens_t(k, (h - rho * k) / (k * root))
    joint = density(h) * density((k - rho * h) / root) / root
    change = joint * (rho * rest + h * k * (1 + rho**2) - rho * (h**2 + k**2)) / rest**2
    return [np.diff(np.diff(corners, axis=1), axis=2) for corners in (below, joint, change)]


def _positive_definite(matrix: Array) -> Array:
    """The matrix; or, if it has eigenvalues that are not positive, with those raised and a unit diagonal again."""
    values, vectors = np.linalg.eigh(matrix)
    if (values >= SINGULAR).all():
        return matrix
    root = vectors * np.sqrt(np.maximum(values, MENDED_TO))
    return correlation_of(root @ root.T)
