"""The posterior of the factors given ordered answers, by expectation propagation.

Minka (2001), Expectation propagation for approximate Bayesian inference, UAI 17. Chu and Ghahramani (2005), Gaussian
processes for ordinal regression, J. Mach. Learn. Res. 6.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from scalable_fa.algebra.rows.panel import Panel, Scaling, select_columns
from scalable_fa.algebra.statistics.polychoric import density
from scalable_fa.algebra.types import Array

LEAST_NOISE = 1e-3  # of a response, so that no set of answers is impossible
STEPS = (1, 1, 0.8, 0.8, 0.6, 0.6)  # the share of each sweep's change that is taken
FARTHEST = 25  # deviations from a response's mean, beyond which the chance of an answer would underflow
ENTRIES_AT_ONCE = 2**14
DRAWS = 1000


@dataclass(frozen=True)
class Probit:
    """Standard normal factors whose responses, `loadings` (D, L) times them plus `noise` (D), are cut into answers.

    `codes` (D, M) and `thresholds` (D, M - 1) rise, and are padded with NaN. `scaling` says which columns of a panel
    are the items, and which rows can be used.
    """

    scaling: Scaling
    loadings: Array
    noise: Array
    codes: Array
    thresholds: Array

    def __call__(self, panel: Panel) -> Array:
        """The posterior means (n, L). A code that the fit never saw counts as the nearest one that it did."""
        usable = np.arange(len(panel.values))[self.scaling.rows(panel)[1]]
        answers = select_columns(panel.values, self.scaling.columns)
        midpoints = (self.codes[:, 1:] + self.codes[:, :-1]) / 2
        count = self.loadings.shape[1]
        scores = np.full((len(answers), count), np.nan)
        step = max(32, ENTRIES_AT_ONCE // (len(self.noise) + count**2))
        for start in range(0, len(usable), step):
            rows = usable[start : start + step]
            scores[rows] = self._posterior(answers[rows], midpoints)[0]
        return scores

    def mean_covariance(self) -> Array:
        """The posterior covariance of a complete row, on average over rows that are drawn from the model."""
        implied = self.loadings @ self.loadings.T + np.diag(self.noise)
        responses = np.random.default_rng(0).normal(size=(DRAWS // 2, len(implied))) @ np.linalg.cholesky(implied).T
        return self._posterior(np.r_[responses, -responses], self.thresholds)[1].mean(axis=0)

    def _posterior(self, values: Array, cuts: Array) -> tuple[Array, Array]:
        """The means and covariances, for rows whose `values` are told into categories by `cuts` (D, M - 1)."""
        loadings = self.loadings
        width, count = loadings.shape
        edges = np.pad(np.nan_to_num(self.thresholds, nan=1e3), ((0, 0), (1, 1)), constant_values=(-1e3, 1e3))
        places = np.arange(width) * edges.shape[1] + sum(values > cut for cut in cuts.T)
        lower = edges.take(places)
        upper = edges.take(places + 1)
        answered = ~np.isnan(values)
        squares = (loadings[:, :, None] * loadings[:, None]).reshape(width, -1)
        noise = np.maximum(self.noise, LEAST_NOISE)
        # Each answer stands as a normal observation of its item's common part, with a precision and a pull.
        precision, pull = np.zeros((2, *values.shape))
        mean = np.zeros((len(values), count))
        covariance = np.broadcast_to(np.eye(count), (len(values), count, count))
        for step in STEPS:
            variance = covariance.reshape(len(values), -1) @ squares.T
            others = 1 / (1 - variance * precision)  # takes the item's own answer out of its common part
            centre = (mean @ loadings.T - variance * pull) * others
            variance *= others
            deviation = np.sqrt(variance + noise)
            shift, shrinkage = _truncated((lower - centre) / deviation, (upper - centre) / deviation)
            gain = answered / (noise + variance * (1 - shrinkage))
            precision += step * (gain * shrinkage - precision)
            pull += step * (gain * (centre * shrinkage + deviation * shift) - pull)
            covariance = np.linalg.inv(np.eye(count) + (precision @ squares).reshape(-1, count, count))
            mean = np.einsum("nkl,nl->nk", covariance, pull @ loadings)
        return mean, covariance


def _truncated(lower: Array, upper: Array) -> tuple[Array, Array]:
    """The mean of a standard normal between two bounds, and 1 less its variance."""
    sign = np.copysign(1, -lower - upper)  # the left tail keeps its digits
    half = np.maximum(upper - lower, 1e-6) / 2
    near = half - np.abs(lower + upper) / 2
    high = np.clip(near, -FARTHEST, FARTHEST)
    low = np.maximum(np.maximum(near, -FARTHEST) - 2 * half, -FARTHEST - 5)
    chance = ndtr(high) - ndtr(low)
    at_low = density(low) / chance
    at_high = density(high) / chance
    mean = at_low - at_high
    shrinkage = np.clip(mean**2 + high * at_high - low * at_low, 0, 1)
    return sign * (mean + np.minimum(near + FARTHEST, 0)), shrinkage
