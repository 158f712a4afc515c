"""How much of each feature's variance lies at the time scales of some series, from one pass over rows in any order.

Rows are joined in pairs, those pairs in pairs, and so on. The difference between two halves is a Haar wavelet
coefficient, and their squares add up to the sum of squares about the mean. A covariance of two unrelated series varies
more, the more their variances lie at the same few, slow scales. This holds whatever the form of their autocorrelations.

Percival and Walden (2000), Wavelet Methods for Time Series Analysis, chapter 8.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.statistics.autocorrelation import autocorrelation
from scalable_fa.algebra.types import Array

# Haar's scales overlap, which hides about this share of what memory adds to the variance, for red noise.
LEAKAGE = 0.15


@dataclass(frozen=True)
class Spans:
    """Spans of 2^level rows, with their rising `numbers` (n), and each feature's `means` and `counts` (n, D)."""

    numbers: Array
    means: Array
    counts: Array

    @classmethod
    def of(cls, values: Array, numbers: Array) -> Spans:
        """Single rows, with NaN for gaps."""
        observed = ~np.isnan(values)
        return cls(numbers, np.where(observed, values, np.float64(0)), observed.astype(np.float32))

    def take(self, chosen: Array) -> Spans:
        return Spans(self.numbers[chosen], self.means[chosen], self.counts[chosen])

    def merge(self, other: Spans) -> Spans:
        if not len(self.numbers) or not len(other.numbers):
            return self if len(self.numbers) else other
        numbers = np.r_[self.numbers, other.numbers]
        both = Spans(numbers, np.vstack([self.means, other.means]), np.vstack([self.counts, other.counts]))
        return both.take(np.argsort(numbers))

    def joined(self) -> tuple[Spans, Spans, Array]:
        """The spans of twice the length, those that lack their other half, and the squared coefficients (m, D)."""
        firsts = np.flatnonzero((self.numbers[:-1] % 2 == 0) & (np.diff(self.numbers) == 1))
        alone = np.ones(len(self.numbers), bool)
        alone[firsts] = alone[firsts + 1] = False
        first = self.take(firsts)
        second = self.take(firsts + 1)
        counts = first.counts + second.counts
        shares = np.divide(second.counts, np.maximum(counts, 1), dtype=np.float64)
        steps = second.means - first.means
        shares *= steps
        return Spans(first.numbers // 2, first.means + shares, counts), self.take(alone), first.counts * shares * steps


def _climb(levels: list[Spans], add: Callable[[int, Array], None], last: bool) -> list[Spans]:
    """Join the spans of each level, and `add` their squared coefficients. Gives those that are left at each.

    If these are the `last` rows, a span that is left has no other half to wait for, and goes up alone.
    """
    rising = levels[0].take(np.zeros(0, int))
    waiting = []
    for level, spans in enumerate(levels):
        rising, alone, squares = spans.merge(rising).joined()
        add(level, squares)
        waiting.append(alone)
        if last:
            rising = rising.merge(Spans(alone.numbers // 2, alone.means, alone.counts))
    return waiting


def _single_rows(values: Array, numbers: Array, n_levels: int) -> list[Spans]:
    rows = Spans.of(values, numbers)
    return [rows, *[rows.take(np.zeros(0, int))] * (n_levels - 1)]


def slow_spectrum(series: Array, length: int) -> Array | None:
    """The mean squared coefficient (levels, L) of `series` (N, L) of unit variance, in runs of `length` rows.

    It is 1 at every level for a series that shows no memory, and None if none does.
    """
    runs = series.reshape(-1, length, series.shape[1])
    slow = np.array([len(autocorrelation(runs[..., [column]])) > 1 for column in range(series.shape[1])])
    if not slow.any():
        return None
    spectrum = np.ones((len(series).bit_length(), series.shape[1]))

    def add(level: int, squares: Array) -> None:
        spectrum[level] = squares.sum(axis=0) / np.maximum(np.count_nonzero(squares, axis=0), 1)

    _climb(_single_rows(series, np.arange(len(series)), len(spectrum)), add, last=True)
    return np.where(slow, spectrum, 1)


@dataclass(frozen=True)
class TimeScales:
    """The `sums` (L, D) of each feature's squared coefficients, times each series' `spectrum` at their levels.

    `waiting` has, for each level, the spans whose other halves lie in other panels.
    """

    spectrum: Array
    sums: Array
    waiting: list[Spans]

    @classmethod
    def of(cls, panel: Panel, spectrum: Array) -> TimeScales:
        """Those of a panel, whose rows are numbered along time."""
        order = np.argsort(panel.index) if (np.diff(panel.index) < 0).any() else slice(None)
        levels = _single_rows(panel.values[order], panel.index[order], len(spectrum))
        return cls(spectrum, np.zeros((spectrum.shape[1], panel.values.shape[1])), levels)._joined()

    def merge(self, other: TimeScales) -> TimeScales:
        levels = [ours.merge(theirs) for ours, theirs in zip(self.waiting, other.waiting, strict=True)]
        return TimeScales(self.spectrum, self.sums + other.sums, levels)._joined()

    def _joined(self, last: bool = False) -> TimeScales:
        by_level = np.zeros((len(self.spectrum), self.sums.shape[1]))

        def add(level: int, squares: Array) -> None:
            squares.sum(axis=0, out=by_level[level])

        waiting = _climb(self.waiting, add, last)
        return TimeScales(self.spectrum, self.sums + self.spectrum.T @ by_level, waiting)

    def inflation(self, squares: Array) -> Array:
        """How many rows are worth one (L, D), for each covariance. The features have these centred `squares` (D)."""
        ratio = self._joined(last=True).sums / np.where(squares > 0, squares, np.inf)
        return 1 + (1 + LEAKAGE) * (ratio - 1)
