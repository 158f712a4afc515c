"""What rows that a model has not seen say about its p-values, contributions and predictive deviations."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from scalable_fa.algebra.latent.holdout import Fold
from scalable_fa.algebra.latent.monitor import Distances, Healthy, Monitor
from scalable_fa.algebra.latent.tails import ScaledChiSquare
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.rows.panel import Panel, Rows, row_hash
from scalable_fa.algebra.types import Array

PRIOR_ROWS = 4  # with which a feature's own mean square is pulled towards that of all
COVERAGE = 0.95
NORMAL_95 = 1.959964
FEWEST_PATTERNS = 4  # of gaps; a sample with fewer has made-up ones hidden
SCATTERED = 0.1  # the share of a row that is hidden in single entries
RUN = 0.25  # and the share that is hidden in one run of features
UNEVEN = 0.04  # the variance of the logs of the features' error variances, beyond chance, from which each has its own


@dataclass(frozen=True)
class Calibration:
    """What held-out rows showed of a model of `count` components, fitted to rows that had a weight of `n_samples`.

    Attributes
    ----------
    healthy : the distribution of their distances; None for a mixture
    levels, inflation : (D), as in `Monitor`
    deviation_scales : (D), the factors on predictive deviations with which 95% intervals covered 95%
    """

    count: int
    n_samples: float
    healthy: Healthy | None
    levels: Array
    inflation: Array
    deviation_scales: Array

    @classmethod
    def of(cls, folds: Iterable[Fold], sample: Rows, monitor: Monitor | None, fills: bool) -> Calibration:
        """From the folds of a sample. A mixture has no `monitor`, and only a model that `fills` has deviations."""
        width = sample.values.shape[1]
        squares = np.zeros((2, width))
        distances, errors = [], []
        start = 0
        for fold in folds:
            if fills:
                errors.append(_filling_errors(fold, _hidden(sample, np.arange(start, start + len(fold.rows)))))
            if monitor is not None:
                blind = replace(monitor, factors=replace(fold.factors, uncertainty=None), n_samples=fold.n_samples)
                distances.append(blind.distances(fold.rows))
                squares += blind.squared_contributions(fold.rows)
            start += len(fold.rows)
        healthy = None
        levels = inflation = scales = np.ones(width)
        if monitor is not None:
            inflation = inflation_of(squares[0], monitor.squared_contributions(sample)[0])
            healthy = Healthy.of(reduce(Distances.merge, distances))
            levels = monitor.levels
            scales = _own_scales(replace(monitor, inflation=inflation), sample)
        if fills:
            scales = scales * _covering_scale(np.vstack(errors) / scales, sample.weights)
        return cls(fold.factors.count, 0.0, healthy, levels, inflation, scales)

    def over(self, columns: Array, width: int) -> Calibration:
        """The same over `width` features, of which it describes some `columns`. The others get factors of 1."""
        wide = np.ones((3, width))
        wide[:, columns] = self.levels, self.inflation, self.deviation_scales
        return replace(self, levels=wide[0], inflation=wide[1], deviation_scales=wide[2])

    def carried_to(self, assumed: Monitor, n_samples: float) -> Monitor:
        """The monitor of a model that has since gained rows or lost components, and `assumed` its rows to be normal.

        What came from overfitting fades as rows are added. Heavy tails stay.
        """
        assert self.healthy is not None
        share = min(self.n_samples / n_samples, 1)
        heavy = self.healthy.tails[2].is_fitted
        forms = []
        for ours, theirs in zip(self.healthy.forms, assumed.healthy.forms, strict=True):
            coupling = max(ours.coupling * (1 if heavy else share), theirs.coupling)
            forms.append(ScaledChiSquare(max(1 + share * (ours.scale - 1), theirs.scale), coupling))
        tails = tuple(tail if tail.is_fitted else replace(tail, rows=tail.rows / share) for tail in self.healthy.tails)
        inflation = np.maximum(1 + share * (self.inflation[assumed.scaling.columns] - 1), assumed.inflation)
        return replace(assumed, healthy=Healthy(tuple(forms), tails), inflation=inflation)


@dataclass(frozen=True)
class Extrapolation:
    """How many times more an anomaly varies for lying beyond the period to which its trend was fitted.

    The `design` counts time from the middle of that period, which reaches `half_span` each way, and is worth so many
    independent `rows`. Over even times, a trend's leverage is a sum of squared Legendre polynomials.
    """

    design: Design
    half_span: float
    rows: float

    def __call__(self, index: Array) -> Array:
        degree = self.design.degree
        times = self.design.at(index)[0][:, -degree] * self.design.span / self.half_span
        leverage = np.polynomial.legendre.legvander(times, degree)[:, 1:] ** 2 @ (2 * np.arange(1, degree + 1) + 1)
        return 1 + np.where(np.abs(times) > 1, leverage - degree, 0) / self.rows


def widened(widening: Callable[[Array], Array], fill: Callable[[Panel], Array], panel: Panel) -> Array:
    """The filled values and deviations (n, 2, D) of a panel, where `widening` gives each row's factor on a variance."""
    both = fill(panel)
    both[:, 1] *= np.sqrt(widening(panel.index))[:, None]
    return both


def inflation_of(squares: Array, expected: Array) -> Array:
    """Each feature's sum of squares over what was expected of it, pulled a little towards the ratio of all."""
    if not squares.any() or not expected.any():
        return np.ones(len(squares))
    return (squares + PRIOR_ROWS * squares.sum() / expected.sum()) / (expected + PRIOR_ROWS)


def _hidden(sample: Rows, numbers: Array) -> Array:
    """The entries to hide in some of the sample's rows: the gaps of other rows, or else single entries and runs."""
    width = sample.values.shape[1]
    chance = row_hash(numbers, 0)
    if sample.observed is not None:
        donors = np.flatnonzero(~sample.observed.all(axis=1))
        if len(donors) >= FEWEST_PATTERNS:
            return ~sample.observed[donors[(chance * len(donors)).astype(int)]]
    scattered = row_hash(numbers[:, None] * width + np.arange(width), 1) < max(SCATTERED, 1 / width)
    run = (np.arange(width) / width - chance[:, None]) % 1 < RUN
    return np.where(numbers[:, None] % 2, run, scattered)


def _filling_errors(fold: Fold, hidden: Array) -> Array:
    """The size of each `hidden` entry's error over its predictive deviation; NaN elsewhere. No row loses all."""
    rows = fold.rows
    observed = np.ones(hidden.shape, bool) if rows.observed is None else rows.observed
    hidden = hidden & observed & np.any(observed & ~hidden, axis=1, keepdims=True)
    left = observed & ~hidden
    posterior = fold.factors.posterior(Rows(rows.values * left, left, rows.weights), keep=False)
    errors = np.abs(rows.values - fold.factors.predict(posterior))
    return np.where(hidden, errors / np.sqrt(fold.factors.predictive_variance(posterior)), np.nan)


def _own_scales(monitor: Monitor, sample: Rows) -> Array:
    """A factor on each feature's deviation, if they differ by more than chance from what the model says."""
    variances = monitor.contribution_variance
    counts = len(sample) if sample.observed is None else np.maximum(sample.observed.sum(axis=0), 1)
    uneven = np.log(variances).var() > UNEVEN + 3 * np.mean(2 / counts)
    return np.sqrt(variances) if uneven else np.ones(len(variances))


def _covering_scale(errors: Array, weights: Array) -> float:
    """The factor on the deviations with which 95% intervals cover 95%; or 1, if chance explains the difference."""
    tested = ~np.isnan(errors)
    if not tested.any():
        return 1.0
    surplus = weights * ((errors < NORMAL_95).sum(axis=1) - COVERAGE * tested.sum(axis=1))
    least = COVERAGE * (1 - COVERAGE) * weights**2 @ tested.sum(axis=1)
    if surplus.sum() ** 2 <= 6 * max(len(surplus) * surplus.var(), least):
        return 1.0
    weights = np.broadcast_to(weights[:, None], errors.shape)[tested]
    return float(np.quantile(errors[tested], COVERAGE, weights=weights, method="inverted_cdf")) / NORMAL_95 or 1.0
