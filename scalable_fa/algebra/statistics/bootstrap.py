"""The arithmetic of a bootstrap: the rows that each resample draws, their moments, and 95% intervals.

Sample eigenvalues are too large and sample axes too blurred, and a resample's are so once more. Plain percentiles
would therefore lie twice the bias from the truth, so both kinds of interval here are moved.

Carlstein (1986), The use of subseries values for estimating the variance of a general statistic from a stationary
sequence, Ann. Statist. 14. Hesterberg (2015), What teachers should know about the bootstrap, Amer. Statist. 69.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.special

from scalable_fa.algebra.kernels.packed import unpack
from scalable_fa.algebra.moments.moments import Moments, Sums
from scalable_fa.algebra.moments.scatter import CACHE_ROWS, Gram
from scalable_fa.algebra.rows.panel import Panel, Scaling, row_hash
from scalable_fa.algebra.types import Array

TAIL = 0.025
QUANTILES = (TAIL, 0.5, 1 - TAIL)
CONSTANT_BELOW = 1e-12  # of a feature's raw squares; centred squares this small are only rounding
SUMMED_TOGETHER = 16  # resamples, for each of which the groups' products would otherwise be read anew


@dataclass(frozen=True)
class Draws:
    """Resamples of rows. Rows form runs along time, runs form groups, and a resample draws groups.

    Attributes
    ----------
    shape, axis : the shape of the samples, and which of its axes is time
    block : the length of a run
    seed : that which deals the runs into groups, where they outnumber them
    counts : (resamples + 1, groups), how often each group is drawn. The first row is the data itself, all ones.
    """

    shape: tuple[int, ...]
    axis: int
    block: int
    seed: int
    counts: Array

    @classmethod
    def of(
        cls, shape: tuple[int, ...], axis: int, block: int, groups: int, resamples: int, generator: np.random.Generator
    ) -> Draws:
        """Draw as many groups as there are, with replacement, for each resample."""
        seed = int(generator.integers(2**63))
        counts = generator.multinomial(groups, np.full(groups, 1 / groups), resamples)
        return cls(shape, axis, block, seed, np.vstack([np.ones(groups, int), counts]))

    @property
    def n_groups(self) -> int:
        return self.counts.shape[1]

    def group_of(self, index: Array) -> Array:
        """The group of each row number."""
        length = self.shape[self.axis]
        stride = math.prod(self.shape[self.axis + 1 :])
        series = index // (length * stride) * stride + index % stride
        runs = series * math.ceil(length / self.block) + index // stride % length // self.block
        if count_runs(self.shape, self.axis, self.block) == self.n_groups:
            return runs
        return (row_hash(runs, self.seed) * self.n_groups).astype(int)

    def drawn_part(self, weights: Array) -> Array:
        """The part of each row's weight that is multiplied by its group's count. The rest is in every resample.

        A row of weight w stands for w rows. Drawn one by one, their number has the variance w, which is what the
        root of w gives here. In a longer run they go together.
        """
        return np.minimum(weights, np.sqrt(weights)) if self.block == 1 else weights

    def weights(self, resample: int, index: Array, weights: Array | None) -> Array:
        """The weights, in one resample, of the rows that have these numbers and sample weights."""
        counts = self.counts[resample, self.group_of(index)].astype(float)
        return counts if weights is None else weights + (counts - 1) * self.drawn_part(weights)


def count_runs(shape: tuple[int, ...], axis: int, block: int) -> int:
    """The runs of up to `block` rows along one axis of the samples."""
    return math.prod(shape) // shape[axis] * math.ceil(shape[axis] / block)


@dataclass(frozen=True)
class GroupProducts:
    """The kernel of each group's sums of products of (1, row), packed, and of its number of rows.

    One more group, the last, holds the part of the weights that is in every resample. Products are taken in
    `dtype`, and summed in float64.
    """

    draws: Draws
    scaling: Scaling
    dtype: type = np.float64

    def __call__(self, panel: Panel) -> Sums:
        panel = panel.weighted()
        groups = self.draws.group_of(panel.index)
        by_group = np.argsort(groups, kind="stable")
        members = np.split(by_group, np.searchsorted(groups[by_group], np.arange(1, self.draws.n_groups)))
        order = len(self.scaling.columns) + 1
        triangle = np.flatnonzero(np.tri(order, dtype=bool))
        products = np.zeros((len(members) + 1, len(triangle)))
        sizes = np.zeros(len(products))

        def add(group: int, some: Panel) -> None:
            for start in range(0, len(some.index), CACHE_ROWS):
                rows = self._extended(some.take(slice(start, start + CACHE_ROWS)))
                products[group] += (rows.T @ rows).take(triangle, mode="clip")
                sizes[group] += len(rows)

        if panel.weights is not None:
            drawn = self.draws.drawn_part(panel.weights)
            add(-1, replace(panel, weights=panel.weights - drawn).weighted())
            panel = replace(panel, weights=drawn)
        for group, chosen in enumerate(members):
            add(group, panel.take(chosen))
        return Sums((products, sizes))

    def _extended(self, panel: Panel) -> Array:
        """The usable rows, centred, after a column of ones, and times the roots of their weights."""
        rows = self.scaling.rows(panel, self.dtype)[0]
        if rows.observed is not None:
            raise ValueError("X has gaps, and the data of the model's fit had none. Pass the data that was fitted.")
        extended = np.column_stack([np.ones(len(rows), self.dtype), rows.values])
        return extended if panel.weights is None else extended * np.sqrt(rows.weights[:, None])


def resampled_moments(sums: Sums, draws: Draws, scaling: Scaling, width: int) -> Iterator[Moments]:
    """Each resample's moments, over all `width` features, from the `GroupProducts` of rows with a gain of 1."""
    products, sizes = sums.terms
    counts = np.column_stack([draws.counts, np.ones(len(draws.counts))])
    for start in range(0, len(counts), SUMMED_TOGETHER):
        some = counts[start : start + SUMMED_TOGETHER]
        for packed, size in zip(some @ products, some @ sizes, strict=True):
            yield _moments(unpack(packed), int(size), scaling, width)


def _moments(raw: Array, size: int, scaling: Scaling, width: int) -> Moments:
    """The moments of `size` rows, from their sums of products of (1, row)."""
    weight = float(raw[0, 0])
    offset = raw[0, 1:] / (weight or 1)
    centred = raw[1:, 1:] - np.multiply.outer(raw[0, 1:], offset)
    varying = centred.diagonal() > CONSTANT_BELOW * raw.diagonal()[1:]
    scatter = np.zeros((width, width))
    scatter[np.ix_(scaling.columns, scaling.columns)] = centred * np.multiply.outer(varying, varying)
    mean = np.zeros(width)
    mean[scaling.columns] = scaling.mean + offset
    seen = np.isin(np.arange(width), scaling.columns)
    holes = np.where(seen, 0.0, size)
    return Moments(size, weight, seen, holes, seen * weight, mean, scatter.diagonal().copy(), Gram(scatter))


def small_sample_factor(n_groups: int) -> float:
    """The factor by which resamples of so few groups vary too little: Student's quantile, and Bessel's correction."""
    student = scipy.special.stdtrit(n_groups - 1, TAIL) / scipy.special.ndtri(TAIL)
    return float(student * np.sqrt(n_groups / (n_groups - 1)))


def seam_factor(correlations: Array, block: int) -> float:
    """The factor by which resamples vary too little as runs of `block` rows cut through this autocorrelation."""
    squares = correlations[1:] ** 2
    within = np.maximum(1 - np.arange(1, len(correlations)) / block, 0)
    return float(np.sqrt((1 + 2 * squares.sum()) / (1 + 2 * within @ squares)))


def share_quantiles(estimate: Array, resamples: Array, n_groups: int, widening: float = 1.0) -> Array:
    """The `QUANTILES` (3, L) of shares of the variance, from their `estimate` (L) and `resamples` (R, L).

    The median resample's distance from the estimate is the bias. The percentiles are moved to lie about the estimate
    less that bias, and are then stretched, if need be, to reach the estimate itself.
    """
    percentiles = np.quantile(resamples, QUANTILES, axis=0, method="weibull")
    median = percentiles[1]
    factor = small_sample_factor(n_groups) * widening
    low, middle, high = np.clip(2 * estimate - median + factor * (percentiles - median), 0, 1)
    return np.stack([np.minimum(low, estimate), middle, np.maximum(high, estimate)])


class Tails:
    """The extremes of many resamples of an array, which are all that its intervals need: a twentieth of them."""

    def __init__(self, estimate: Array, n_resamples: int) -> None:
        self._estimate = estimate
        self._rank = max(TAIL * (n_resamples + 1) - 1, 0)  # of the quantile among the resamples, from 0
        self._n_resamples = n_resamples
        self._total = np.zeros(estimate.size, np.float32)
        # For each entry, its least deviations from the estimate, rising; and the same of their negatives.
        self._least = np.full((2, estimate.size, self.depth(n_resamples)), np.inf, np.float32)
        self._thresholds = np.full((2, estimate.size), np.inf, np.float32)
        self._unit = np.abs(estimate).max(axis=0) + np.finfo(float).tiny ** 0.5  # so that float32 has the range
        self._unit = np.maximum(self._unit, 1e-15 * self._unit.max())

    @staticmethod
    def depth(n_resamples: int) -> int:
        """How many values are kept at each end."""
        return int(max(TAIL * (n_resamples + 1), 1)) + 1

    def add(self, resample: Array) -> None:
        """Take in one resample."""
        deviation = ((resample - self._estimate) / self._unit).astype(np.float32).ravel()
        self._total += deviation
        for least, thresholds, values in zip(self._least, self._thresholds, (deviation, -deviation), strict=True):
            entries = np.flatnonzero(values < thresholds)
            kept = least.take(entries, axis=0)
            kept[:, -1] = values[entries]
            kept.sort(axis=1)
            least[entries] = kept
            thresholds[entries] = kept[:, -1]

    def quantiles(self, n_groups: int, widening: float = 1.0) -> Array:
        """The `QUANTILES`, along a new first axis. They lie about the estimate as the resamples do about their mean."""
        below, fraction = divmod(self._rank, 1)
        ends = (1 - fraction) * self._least[..., int(below)] + fraction * self._least[..., int(below) + 1]
        mean = self._total / self._n_resamples
        down, up = np.maximum([mean - ends[0], -ends[1] - mean], 0).reshape(2, *self._estimate.shape)
        factor = small_sample_factor(n_groups) * widening
        return self._estimate + factor * self._unit * np.stack([-down, np.zeros_like(up), up])
