"""The normal distribution with any mean and covariance, and a step of EM towards its fit to rows with gaps.

For a row, let P be the inverse covariance of its observed entries, with zeros for the others, and z = P (x - mean).
The sums of z, z z' and P over the rows are all that a step needs.

Dempster, Laird and Rubin (1977), Maximum likelihood from incomplete data via the EM algorithm,
J. R. Statist. Soc. B 39.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scalable_fa.algebra.latent.gaussian import LOG_TWO_PI
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.panel import Panel, Rows, Scaling
from scalable_fa.algebra.types import Array

BATCH_ENTRIES = 2**17  # of the small matrices that are inverted at once


@dataclass(frozen=True)
class Normal:
    """A mean (D) and a positive definite covariance (D, D)."""

    mean: Array
    covariance: Array

    @cached_property
    def precision(self) -> Array:
        return np.linalg.inv(self.covariance)

    @cached_property
    def log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.covariance)[1])

    def expect(self, scaling: Scaling, panel: Panel) -> Sums:
        """The kernel of a sweep: the weighted sums of z, of z z' - P, and of the rows' log-likelihoods.

        A row costs the cube of the number of its gaps or of its observed entries, whichever is less.
        """
        rows = scaling.rows(panel.weighted())[0]
        observed = np.ones(rows.values.shape, bool) if rows.observed is None else rows.observed
        centred = Rows((rows.values - self.mean) * observed, observed, rows.weights)
        few_gaps = 2 * observed.sum(axis=1) >= len(self.mean)
        sums = []
        for some, solve in ((centred.take(few_gaps), self._by_gaps), (centred.take(~few_gaps), self._by_entries)):
            slopes, precisions, log_determinants = solve(some)
            weighted = slopes * some.weights[:, None]
            deviance = log_determinants + np.vdot(weighted, some.values) + LOG_TWO_PI * (some.weights @ some.mask).sum()
            sums.append(Sums((weighted.sum(axis=0), weighted.T @ slopes - precisions, -deviance / 2)))
        return sums[0].merge(sums[1])

    def _by_entries(self, rows: Rows) -> tuple[Array, Array, float]:
        """Each row's z, and the sums of P and of the log-determinants, from the covariance of the observed entries."""
        assert rows.observed is not None
        return _solve_within(self.covariance, rows.observed, rows.values, rows.weights)

    def _by_gaps(self, rows: Rows) -> tuple[Array, Array, float]:
        """The same from the precision K of the gaps m: P = K - K[:, m] inv(K[m, m]) K[m, :]."""
        assert rows.observed is not None
        precision = self.precision
        products = rows.values @ precision
        solved, inverses, log_determinants = _solve_within(precision, ~rows.observed, products, rows.weights)
        weight = rows.weights.sum()
        precisions = weight * precision - precision @ inverses @ precision
        return products - solved @ precision, precisions, weight * self.log_determinant + log_determinants

    def improved(self, sums: Sums, weight: float) -> Normal:
        """The M-step, from the sums of `expect` over rows of this total weight."""
        step = self.covariance @ sums.terms[0] / weight
        change = self.covariance @ sums.terms[1] @ self.covariance / weight - np.outer(step, step)
        return Normal(self.mean + step, self.covariance + (change + change.T) / 2)

    def packed(self) -> Array:
        """The parameters as one array (D + 1, D)."""
        return np.vstack([self.mean, self.covariance])


@dataclass(frozen=True)
class Saturated:
    """The unrestricted fit to some rows.

    Attributes
    ----------
    mean, covariance : by maximum likelihood
    log_likelihood : of an average row
    pair_weight : the rows that a correlation rests on: the harmonic mean, over the pairs of features
    """

    mean: Array
    covariance: Array
    log_likelihood: float
    pair_weight: float
    converged: bool = True

    @classmethod
    def of_complete(cls, covariance: Array, weight: float) -> Saturated:
        """That of complete, centred rows with this covariance (ddof=0)."""
        width = len(covariance)
        deviance = np.linalg.slogdet(covariance)[1] + width * (LOG_TWO_PI + 1)
        return cls(np.zeros(width), covariance, -float(deviance) / 2, weight)


def pair_weights(scaling: Scaling, panel: Panel) -> Sums:
    """The kernel that sums, for each pair of features, the weight of the rows that observe both."""
    rows = scaling.rows(panel.weighted())[0]
    mask = np.ones_like(rows.values) if rows.observed is None else rows.mask
    return Sums(((mask.T * rows.weights) @ mask,))


def _solve_within(matrix: Array, chosen: Array, sides: Array, weights: Array) -> tuple[Array, Array, float]:
    """For each row, invert the part of `matrix` among that row's `chosen` columns.

    Gives each inverse times its row of `sides`; and the weighted sums of the inverses, each in its place, and of the
    parts' log-determinants.
    """
    width = len(matrix)
    solved = np.zeros_like(sides)
    inverses = np.zeros(width * width)
    log_determinants = 0.0
    for rows, columns in _equal_counts(chosen):
        places = columns[:, :, None] * width + columns[:, None, :]
        parts = matrix.take(places)
        inverse = np.linalg.inv(parts)
        solved[rows[:, None], columns] = np.einsum("nij,nj->ni", inverse, sides[rows[:, None], columns])
        np.add.at(inverses, places.ravel(), (inverse * weights[rows, None, None]).ravel())
        log_determinants += float(weights[rows] @ np.linalg.slogdet(parts)[1])
    return solved, inverses.reshape(width, width), log_determinants


def _equal_counts(chosen: Array) -> Iterator[tuple[Array, Array]]:
    """Batches of rows that have the same number of chosen columns, and for each row those columns."""
    counts = chosen.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        rows = np.flatnonzero(counts == count)
        step = max(1, BATCH_ENTRIES // int(count) ** 2)
        for start in range(0, len(rows), step):
            batch = rows[start : start + step]
            yield batch, np.nonzero(chosen[batch])[1].reshape(len(batch), count)
