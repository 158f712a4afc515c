"""The distribution of a squared distance in healthy rows: a scaled chi-square, with a tail that may be heavier.

A row's surprise is minus the log of its p-value, which is exponential if the chi-square is right.

Box (1954), Some theorems on quadratic forms, Ann. Math. Statist. 25. Pickands (1975), Statistical inference using
extreme order statistics, Ann. Statist. 3.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.special

from scalable_fa.algebra.types import Array

TAIL_SHARE = 0.1  # of the rows
FEWEST_IN_TAIL = 8
EVIDENCE = 4.0  # the gain in log-likelihood for which a fitted tail replaces the chi-square's
SHAPES = np.linspace(0, 0.6, 25)  # of the generalised Pareto distribution
FENCE = 12  # times the step from the median to the 90th percentile; a row beyond it counts as being there
NO_FREEDOM = 1e-9


@dataclass(frozen=True)
class Nominal:
    """What a model expects of a distance in each row, given its gaps.

    Attributes
    ----------
    mean : its mean
    own : half its variance, if its terms were independent
    share : the row's share of the terms of a complete row
    """

    mean: Array
    own: Array
    share: Array


@dataclass(frozen=True)
class ScaledChiSquare:
    """How a distance departs from its `Nominal`: by a `scale`, and by a `coupling` that adds to half its variance."""

    scale: float = 1.0
    coupling: float = 0.0

    @classmethod
    def of(cls, distances: Array, nominal: Nominal, weights: Array) -> ScaledChiSquare:
        """The one that has the mean and variance of some distances."""
        free = nominal.mean > NO_FREEDOM
        if not distances[free].any():
            return cls()
        mean, own, share, weights = (values[free] for values in (nominal.mean, nominal.own, nominal.share, weights))
        ratios = distances[free] / mean
        middle, high = np.quantile(ratios, [0.5, 0.9], method="lower")
        ratios = np.minimum(ratios, middle + FENCE * (high - middle)) if high > middle else ratios
        scale = (weights * mean) @ ratios / (weights @ mean)
        excess = weights @ ((mean * (ratios / scale - 1)) ** 2 / 2 - own)
        return cls(float(scale), max(float(excess / (weights @ share**2)), 0.0))

    def form(self, nominal: Nominal) -> tuple[Array, Array]:
        """For each row, the factor that makes its distance a chi-square, and the degrees of freedom of that."""
        half_variance = nominal.own + self.coupling * nominal.share**2
        precision = nominal.mean / np.where(half_variance > 0, half_variance, np.inf)
        return precision / self.scale, nominal.mean * precision


def surprise_of(chi_square: Array, dof: Array) -> Array:
    """Minus the log of a chi-square's p-value, also where that is too small for a float."""
    shape, value = np.maximum(dof, NO_FREEDOM) / 2, chi_square / 2
    chance = scipy.special.gammaincc(shape, value)
    far = value - scipy.special.xlogy(shape - 1, np.maximum(value, 1)) + scipy.special.gammaln(shape)
    return np.where(dof > NO_FREEDOM, np.where(chance > 1e-300, -np.log(np.maximum(chance, 1e-300)), far), 0)


def chi_square_at(surprise: float, dof: Array) -> Array:
    """The inverse of `surprise_of`."""
    shape = np.maximum(dof, NO_FREEDOM) / 2
    value = scipy.special.gammainccinv(shape, max(np.exp(-surprise), 1e-300))
    if np.exp(-surprise) < 1e-300:
        for _ in range(30):
            value = surprise + scipy.special.xlogy(shape - 1, np.maximum(value, 1)) - scipy.special.gammaln(shape)
    return np.where(dof > NO_FREEDOM, 2 * value, np.inf)


@dataclass(frozen=True)
class Tail:
    """The map from a chi-square's surprise to a p-value. By default it takes the chi-square at its word.

    Attributes
    ----------
    start, share : the surprise at which the tail starts, and the share of healthy rows that are beyond it
    scale, shape : those of the generalised Pareto distribution of the excess over `start`
    rows : the effective number of rows behind all this, which widens limits as in Student's t; or 0 for no widening
    """

    start: float = 1.0
    share: float = float(np.exp(-1))
    scale: float = 1.0
    shape: float = 0.0
    rows: float = 0.0

    @classmethod
    def of(cls, surprises: Array, weights: Array) -> Tail:
        """The tail of some healthy rows, which are in their order. It is the chi-square's unless they refute that."""
        rows = _effective_rows(surprises, weights)
        wanted = min(max(TAIL_SHARE, FEWEST_IN_TAIL / len(surprises)), 0.5)
        start = float(np.quantile(surprises, 1 - wanted, weights=weights, method="inverted_cdf"))
        beyond = surprises > start
        if start <= 0 or beyond.sum() < FEWEST_IN_TAIL // 2:
            return cls(rows=rows)
        share = float(weights[beyond].sum() / weights.sum())
        excess, weights = surprises[beyond] - start, weights[beyond] / weights[beyond].sum()
        scales = np.median(excess) * np.geomspace(0.5, 4, 40)
        shapes = np.maximum(SHAPES, 1e-9)[:, None]
        logs = np.log1p((shapes / scales)[..., None] * excess) @ weights
        likelihoods = -np.log(scales) - (1 + 1 / shapes) * logs
        shape, scale = np.unravel_index(likelihoods.argmax(), likelihoods.shape)
        fitted = share * (np.log(share) + likelihoods.max()) + (1 - share) * np.log1p(-share)
        plain = -share * (start + weights @ excess) + (1 - share) * np.log(-np.expm1(-start))
        if rows * (fitted - plain) < EVIDENCE:
            return cls(rows=rows)
        return cls(start, share, float(scales[scale]), float(SHAPES[shape]), rows)

    @property
    def is_fitted(self) -> bool:
        """Whether it departs from the chi-square's."""
        return self != Tail(rows=self.rows)

    def p_value(self, surprises: Array) -> Array:
        """The chance that a healthy row is as surprising."""
        excess = np.maximum(surprises - self.start, 0) / self.scale
        excess = np.log1p(self.shape * excess) / self.shape if self.shape else excess
        log_chance = np.log(self.share) * np.minimum(surprises / self.start, 1) - excess
        if not self.rows:
            return np.exp(log_chance)
        return scipy.special.stdtr(self.rows - 1, scipy.special.ndtri_exp(log_chance) / np.sqrt(1 + 1 / self.rows))

    def surprise_at(self, level: float) -> float:
        """The inverse of `p_value`."""
        log_chance = np.log(level)
        if self.rows:
            score = scipy.special.stdtrit(self.rows - 1, level) * np.sqrt(1 + 1 / self.rows)
            log_chance = scipy.special.log_ndtr(score)
        excess = np.log(self.share) - log_chance
        if excess < 0:
            return float(self.start * log_chance / np.log(self.share))
        excess = np.expm1(min(self.shape * excess, 500)) / self.shape if self.shape else excess
        return float(self.start + self.scale * excess)


def _effective_rows(values: Array, weights: Array) -> float:
    """How many independent values a series is worth, by its weights and the autocorrelation of its ranks."""
    ranks = np.argsort(np.argsort(values)) - (len(values) - 1) / 2
    products = np.correlate(ranks, ranks, "full")[len(ranks) - 1 :]
    correlations = products[1:] / products[0]
    lags = int(np.argmax(correlations <= 0)) if correlations[0] > 2 / np.sqrt(len(values)) else 0
    rows = weights.sum() ** 2 / (weights @ weights)
    return float(max(rows / (1 + 2 * correlations[:lags].sum()), FEWEST_IN_TAIL))
