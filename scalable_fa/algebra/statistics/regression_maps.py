"""Regression of every feature on each of some series, from sums that merge, with a test that allows for memory.

References
----------
Dutilleul (1993), Modifying the t test for assessing the correlation between two spatial processes, Biometrics 49.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.special

from scalable_fa.algebra.rows.panel import Panel, zero_gaps
from scalable_fa.algebra.statistics.time_scales import TimeScales
from scalable_fa.algebra.types import Array

CONSTANT_BELOW = 1e-12  # of a series' raw squares; centred squares this small are only rounding


@dataclass(frozen=True)
class Steps:
    """The changes of each feature from one row to the next, where it is observed in both.

    Rows follow one another if their numbers do. `heads` and `tails` are the rows that still wait for the one before
    or after them, which another panel has.
    """

    count: Array
    squares: Array
    heads: Panel
    tails: Panel

    @classmethod
    def of(cls, panel: Panel, length: int) -> Steps:
        """The steps within a panel of rows from series of `length` rows each."""
        time = panel.index % length
        follows = (np.diff(panel.index) == 1) & (time[1:] > 0)
        changes = np.subtract(panel.values[1:], panel.values[:-1], dtype=np.float64)
        changes[~follows] = np.nan
        heads = np.flatnonzero(np.r_[True, ~follows] & (time > 0))
        tails = np.flatnonzero(np.r_[~follows, True] & (time < length - 1))
        return cls(*_count_and_squares(changes), panel.take(heads), panel.take(tails))

    def merge(self, other: Steps) -> Steps:
        heads = self.heads.merge(other.heads)
        tails = self.tails.merge(other.tails)
        joined, later, earlier = np.intersect1d(heads.index, tails.index + 1, return_indices=True)
        count, squares = _count_and_squares(np.subtract(heads.values[later], tails.values[earlier], dtype=np.float64))
        return Steps(
            self.count + other.count + count,
            self.squares + other.squares + squares,
            heads.take(~np.isin(heads.index, joined)),
            tails.take(~np.isin(tails.index + 1, joined)),
        )


def _count_and_squares(changes: Array) -> tuple[Array, Array]:
    gaps = np.isnan(changes)
    zero_gaps(changes, gaps)
    return len(changes) - gaps.sum(axis=0), np.einsum("nd,nd->d", changes, changes)


@dataclass(frozen=True)
class CrossSums:
    """Sums over the rows in which a feature is observed, of it, y, and of the series z that it is regressed on.

    Attributes
    ----------
    shift : (D), a value of each feature, from which y is measured so that a large mean costs no digits
    powers : (1 + 2 L, D), the sums of 1, of each z, and of each z squared
    products : (1 + L, D), the sums of y, and of y times each z
    squares : (D), the sums of y squared
    steps, scales : the memory of y at lag 1; and over all lags, if the series show memory
    """

    shift: Array
    powers: Array
    products: Array
    squares: Array
    steps: Steps
    scales: TimeScales | None

    @classmethod
    def of(cls, panel: Panel, series: Array, length: int, spectrum: Array | None) -> CrossSums:
        """The sums of a panel, beside the same rows of `series` (n, L). A row where those are NaN is left out.

        `spectrum` is the `slow_spectrum` of the whole series.
        """
        absent = np.isnan(series).any(axis=1, keepdims=True)
        if absent.any():
            panel = Panel(np.where(absent, np.nan, panel.values), panel.index)
            series = np.nan_to_num(series)
        gaps = panel.gaps()
        shift = np.nan_to_num(np.fmin.reduce(panel.values, axis=0)).astype(np.float64)
        values = panel.values - shift
        terms = np.vstack([np.ones(len(series)), series.T, series.T**2])
        powers = np.multiply.outer(terms.sum(axis=1), np.ones(len(shift)))
        if gaps is not None:
            zero_gaps(values, gaps)
            holes = gaps.sum(axis=0)
            patchy = np.flatnonzero((holes > 0) & (holes < len(gaps)))
            powers *= holes == 0
            powers[:, patchy] = terms @ ~np.take(gaps, patchy, axis=1)
        products = terms[: 1 + series.shape[1]] @ values
        scales = None if spectrum is None else TimeScales.of(panel, spectrum)
        return cls(shift, powers, products, np.einsum("nd,nd->d", values, values), Steps.of(panel, length), scales)

    @property
    def count(self) -> Array:
        """Each feature's number of rows."""
        return self.powers[0]

    @property
    def mean(self) -> Array:
        """Each feature's mean."""
        return self.shift + self.products[0] / np.maximum(self.count, 1)

    @property
    def centred_squares(self) -> Array:
        """Each feature's sum of squares about its mean."""
        return np.maximum(self.squares - self.products[0] ** 2 / np.maximum(self.count, 1), 0)

    def merge(self, other: CrossSums) -> CrossSums:
        shift = np.where(self.count > 0, self.shift, other.shift)
        step = other.shift - shift
        products = other.powers[: len(other.products)] * step
        products += other.products
        products += self.products
        squares = self.squares + other.squares + step * (2 * other.products[0] + step * other.count)
        scales = self.scales and other.scales and self.scales.merge(other.scales)
        return CrossSums(shift, self.powers + other.powers, products, squares, self.steps.merge(other.steps), scales)

    def with_constants(self, constant: Array) -> CrossSums:
        """The sums with no variation in some features, which had only that of rounding."""
        return replace(self, products=self.products * ~constant, squares=self.squares * ~constant)

    def memory(self) -> Array:
        """Each feature's lag-1 autocorrelation; 0 where it is constant, or no two neighbours are observed.

        It is 1 less half the mean squared step over the variance, which has no bias for independent rows.
        """
        known = (self.centred_squares > 0) & (self.steps.count > 0)
        variance = np.where(known, self.centred_squares, 1) / np.maximum(self.count - 1, 1)
        correlation = 1 - self.steps.squares / np.maximum(self.steps.count, 1) / (2 * variance)
        return np.clip(known * correlation, -1, 1)

    def regression(self, series_memory: Array, removed: int = 1) -> tuple[Array, Array, Array]:
        """The slope, correlation and two-sided p-value (L, D), for series with these lag-1 autocorrelations (L).

        `removed` counts the terms, the mean among them, that were fitted to each feature and taken from it. All are
        NaN where there are fewer than three rows, or the series is constant over them. A constant feature
        has a slope and correlation of 0.
        """
        sums, raw = np.split(self.powers[1:], 2)
        count = np.maximum(self.count, 1)
        spread = raw - sums**2 / count
        spread = np.where((spread > CONSTANT_BELOW * raw) & (count >= 3), spread, np.nan)
        cross = self.products[1:] - sums * self.products[0] / count
        squares = self.centred_squares
        correlation = np.clip(cross / np.sqrt(spread * np.where(squares > 0, squares, np.inf)), -1, 1)
        # Gaps thin a longer record, and only the neighbours that remain together repeat one another.
        together = np.maximum(self.steps.count, 1) / np.maximum(count - 1, 1)
        whole = np.maximum(count / together, 3)
        size = count / (1 + together * (whole / size_for_correlation(whole, series_memory[:, None], self.memory()) - 1))
        if self.scales is not None:
            slower = 1 + (count - 1) / np.maximum(1 + together * (self.scales.inflation(squares) - 1), 1)
            beyond_chance = slower * (1 + 2 / np.sqrt(np.maximum(size, 1))) < size
            size = np.where(beyond_chance, slower, size)
        freedom = np.maximum(size * (1 - (removed - 1) / count) - 2, 1)
        return cross / spread, correlation, scipy.special.betainc(freedom / 2, 0.5, 1 - correlation**2)


def size_for_correlation(n: Array, r1: Array, r2: Array) -> Array:
    """How many independent pairs give a correlation the variance that it has between two series of red noise.

    They have `n` values each, and the lag-1 autocorrelations `r1` and `r2`. For long series this is
    n (1 - r1 r2) / (1 + r1 r2). Short ones lose their slowest swings with their means, which leaves more than that.
    """
    limit = 1 - np.maximum(1 / n, 1e-9)
    r1, r2 = (np.clip(r, -limit, limit) for r in (r1, r2))

    def inflation(r: Array) -> Array:
        """The variance of the mean of red noise, over that of white."""
        return (1 + r) / (1 - r) - 2 * r * (1 - np.abs(r) ** n) / (n * (1 - r) ** 2)

    first = inflation(r1)
    second = inflation(r2)
    return 1 + (n - first) * (n - second) / (n * inflation(r1 * r2) - first * second)
