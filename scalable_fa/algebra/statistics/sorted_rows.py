"""Telling a table that is sorted by a group or a score from a series with memory.

In both, neighbouring rows are alike. But sorted rows are independent about a mean that has a few jumps, or that rises
with their rank, while a series wanders. So the two are compared as predictions of the leading principal components.
"""

from __future__ import annotations

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtri

from scalable_fa.algebra.types import Array

MOST_GROUPS = 12
LEAST_GROUP = 4  # rows
COMPONENTS = 6
DECAYS = 1 - 0.5 ** np.arange(0, 9)  # of the weights that a moving average gives to earlier rows
MOST_LEFT = 0.45  # lag-1 correlation about the groups' means


def is_merely_sorted(runs: Array) -> bool:
    """Whether a few groups or a ranking explain the order of standardized runs (R, T, C) as well as memory does."""
    rows = runs.reshape(-1, runs.shape[2])
    rows = rows[rows.any(axis=1)]
    steps = np.diff(rows, axis=0)
    is_key = np.all(steps >= 0, axis=0) | np.all(steps <= 0, axis=0)  # the column that the table is sorted by
    rows = rows[:, ~is_key]
    if not rows.size:  # several columns that all rise are running totals
        return len(is_key) == 1
    variances, vectors = np.linalg.eigh(rows.T @ rows)
    leading = np.flatnonzero(variances > 1e-9 * variances[-1])[-COMPONENTS:]
    scores = rows @ vectors[:, leading] / np.sqrt(variances[leading] / len(rows))
    ranked, rank_cost = _about_ranking(scores)
    # Sorted by a total of the features, one direction follows the rank exactly, and says nothing of memory.
    spreads, directions = np.linalg.eigh(ranked.T @ ranked / len(rows))
    if spreads[0] < 0.02 and len(spreads) > 1:
        scores = scores @ directions[:, 1:]
        ranked, rank_cost = _about_ranking(scores)
    cost, residuals = min((rank_cost, ranked), _about_groups(scores)[::-1], key=lambda fit: fit[0])
    left = (residuals[1:] * residuals[:-1]).sum(axis=0) / np.maximum((residuals**2).sum(axis=0), 1e-300)
    return bool(cost < _cost_as_series(scores) and np.abs(left).mean() < MOST_LEFT)


def _deviance(residuals: Array) -> Array:
    """Each column's -2 log-likelihood, up to a constant."""
    return len(residuals) * np.log(np.maximum((residuals**2).mean(axis=0), 1e-12))


def _cost_of_means(scores: Array, residuals: Array, parameters: int) -> float:
    """The deviance about fitted means, plus 2 for each parameter. A column that gains nothing goes without them."""
    return float(np.minimum(_deviance(residuals) + 2 * parameters, _deviance(scores)).sum())


def _about_ranking(scores: Array) -> tuple[Array, float]:
    """The residuals about a smooth function of the rank, and their cost."""
    rank = (np.arange(len(scores)) + 0.5) / len(scores)
    terms = np.c_[np.vander(ndtri(rank), 4), rank]
    residuals = scores - terms @ np.linalg.lstsq(terms, scores, rcond=None)[0]
    return residuals, _cost_of_means(scores, residuals, terms.shape[1] - 1)


def _about_groups(scores: Array) -> tuple[Array, float]:
    """The residuals about the means of the best groups that binary segmentation finds, and their cost."""
    n = len(scores)
    residuals = scores - scores.mean(axis=0)
    edges = [0, n]
    best = (residuals.copy(), _cost_of_means(scores, residuals, 0))
    for jumps in range(1, MOST_GROUPS):
        place = np.arange(1, n)
        after = np.searchsorted(edges, place, "right")
        left, right = place - np.take(edges, after - 1), np.take(edges, after) - place
        sums = residuals.cumsum(axis=0)[:-1]  # which start from zero in each group
        gains = sums**2 @ (1 / np.maximum(residuals.var(axis=0), 1e-12)) * (1 / np.maximum(left, 1) + 1 / right)
        gains[np.minimum(left, right) < LEAST_GROUP] = 0
        if not gains.any():
            break
        at = int(gains.argmax())
        for group in (slice(at + 1 - left[at], at + 1), slice(at + 1, at + 1 + right[at])):
            residuals[group] -= residuals[group].mean(axis=0)
        edges = sorted([*edges, at + 1])
        cost = _cost_of_means(scores, residuals, jumps) + 2 * jumps * np.log(n)
        best = (residuals.copy(), cost) if cost < best[1] else best
    return best


def _cost_as_series(scores: Array) -> float:
    """The deviance about each column's best prediction by a moving average of earlier rows: an ARMA(1, 1) model."""
    best = _deviance(scores)
    for decay in DECAYS:
        average = lfilter([0, 1], [1, -decay], scores, axis=0)
        slope = (average * scores).sum(axis=0) / np.maximum((average**2).sum(axis=0), 1e-300)
        best = np.minimum(best, _deviance(scores - slope * average) + 4)
    return float(best.sum())
