"""The rows' memory: how much each row repeats those before it, and the sample of rows that shows it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array

# The lags at which an autocorrelation is kept, and how many lags each stands for. They are a stored format.
LAGS = np.unique(np.round(1.2 ** np.arange(140)))
LAG_WIDTHS = np.gradient(np.r_[0, LAGS])[1:]
CURVES = ("features", "leading", "noise")

SAMPLE_ROWS = 4096
RUN_ROWS = 1024  # of each run from a series that is too long to be taken whole
SAMPLE_ENTRIES = 2**17


@dataclass(frozen=True)
class Memory:
    """Autocorrelations at the first of `LAGS`. They are zero beyond, so an empty one means no memory.

    Attributes
    ----------
    features : the mean over the features
    leading : that of the slowest of the leading principal components
    noise : that of what the principal components leave
    stride : how many rows apart two samples lie that follow each other. A lag counts such steps.
    fractional : whether some of the rows' weights are not whole numbers, and so cannot be counts
    """

    features: tuple[float, ...] = ()
    leading: tuple[float, ...] = ()
    noise: tuple[float, ...] = ()
    stride: int = 1
    fractional: bool = False

    def __bool__(self) -> bool:
        """Whether the rows show any memory."""
        return any(getattr(self, curve) for curve in CURVES)

    @classmethod
    def from_fields(cls, fields: dict[str, Any] | None) -> Memory:
        """The inverse of `dataclasses.asdict`, also after JSON has made lists of the tuples."""
        fields = fields or {}
        curves: dict[str, Any] = {curve: tuple(fields.get(curve, ())) for curve in CURVES}
        return cls(**fields | curves)

    def autocorrelation(self, curve: str = "features") -> Array:
        """One of `CURVES` at every lag from 0 to the last that matters."""
        values = np.r_[1.0, getattr(self, curve)]
        lags = np.r_[0, LAGS][: len(values)]
        return np.interp(np.arange(lags[-1] + 1), lags, values)

    def inflation(self, curve: str = "features") -> float:
        """How many rows are worth one independent row, for a covariance: the sum of squares over all lags.

        Bartlett (1946), On the theoretical specification and sampling properties of autocorrelated time-series.
        """
        values = np.array(getattr(self, curve))
        return float(1 + 2 * LAG_WIDTHS[: len(values)] @ values**2)

    def spectrum(self, curve: str, count: int) -> Array:
        """The power at `count` frequencies from 0 to the highest, with a mean of 1: the eigenvalues along time."""
        correlations = self.autocorrelation(curve)
        power = 2 * np.fft.rfft(correlations, 2 * max(count, len(correlations))).real - 1
        power = np.maximum(power, 0)
        return power / power.mean()

    def merge(self, other: Memory, share: float) -> Memory:
        """The memory of two sets of rows, of which the `other` has this `share`."""
        curves: dict[str, Any] = {}
        for curve in CURVES:
            pairs = zip_longest(getattr(self, curve), getattr(other, curve), fillvalue=0.0)
            curves[curve] = tuple(float(ours + share * (theirs - ours)) for ours, theirs in pairs)
        return replace(self if self else other, **curves, fractional=self.fractional or other.fractional)


@dataclass(frozen=True)
class RowOrder:
    """How the rows make up series, such as one for each member of an ensemble.

    Attributes
    ----------
    length : the samples in each series
    stride : how many rows apart two of them lie that follow each other
    dated : whether they are known to follow each other in time. If not, the rows may be merely sorted.
    """

    length: int
    stride: int = 1
    dated: bool = False

    @classmethod
    def along(cls, shape: tuple[int, ...], axis: int, dated: bool = False) -> RowOrder:
        """The series along one axis of samples that have this shape."""
        return cls(shape[axis], math.prod(shape[axis + 1 :]), dated)

    def steps(self, index: Array) -> Array:
        """The place of some rows within their series."""
        return index // self.stride % self.length

    def series(self, index: Array) -> Array:
        """The series that some rows belong to."""
        return index // (self.stride * self.length) * self.stride + index % self.stride

    def rows(self, series: Array, steps: Array) -> Array:
        """The numbers of the rows at some steps of some series. The arguments broadcast."""
        return (series // self.stride * self.length + steps) * self.stride + series % self.stride


@dataclass(frozen=True)
class SeriesSample:
    """The kernel that picks a few features in a few runs of rows. It depends on neither a seed nor the chunking.

    Attributes
    ----------
    runs : (R, T), the numbers of rows that follow each other
    spaced : those of rows that lie `spacing` steps apart along one whole series, if the runs are shorter than it
    rows : all of these, in order
    columns : the features
    """

    order: RowOrder
    runs: Array
    spaced: Array
    spacing: int
    rows: Array
    columns: Array

    @classmethod
    def of(cls, order: RowOrder, n_rows: int, features: Array) -> SeriesSample:
        """Spread the sample over so many rows, and over the `features` that are not masked."""
        length = max(order.length, 1)
        whole = length <= SAMPLE_ROWS
        run = length if whole else RUN_ROWS
        per_series = length // run
        available = n_rows // length * per_series
        count = min(available, SAMPLE_ROWS // run if whole else SAMPLE_ROWS // run - 1)
        chosen = np.linspace(0, available - 1, count).astype(int)[:, None]
        runs = order.rows(chosen // per_series, chosen % per_series * run + np.arange(run))
        spacing = length // RUN_ROWS
        spaced = order.rows(np.zeros(1, int), spacing * np.arange(0 if whole else RUN_ROWS))
        rows = np.union1d(runs, spaced)
        width = min(len(features), SAMPLE_ENTRIES // max(len(rows), 1))
        columns = np.sort(np.random.default_rng(0).choice(features, width, replace=False))
        return cls(order, runs, spaced, spacing, rows, columns)

    def places_in(self, index: Array) -> Array:
        """Where its rows lie among rising row numbers."""
        if not len(index):
            return np.zeros(0, int)
        near = self.rows[self.rows.searchsorted(index[0]) : self.rows.searchsorted(index[-1], "right")]
        places = index.searchsorted(near)
        return places[index[places] == near]

    def __call__(self, panel: AnyPanel) -> Panel:
        places = self.places_in(panel.index)
        weights = None if panel.weights is None else panel.weights[places]
        return Panel(panel.values_at(places, self.columns), panel.index[places], weights)

    def arranged(self, picked: Panel) -> Series:
        """What the kernel picked, as series. A row that has no weight is a gap."""
        picked = picked.weighted()
        table = np.full((len(self.rows), len(self.columns)), np.nan)
        table[self.rows.searchsorted(picked.index)] = picked.values
        fractional = picked.weights is not None and bool((picked.weights % 1).any())
        runs, spaced = (table[self.rows.searchsorted(rows)] for rows in (self.runs, self.spaced[None]))
        return Series(self, runs, spaced, fractional)


@dataclass(frozen=True)
class Series:
    """The values of a `sample`: `runs` (R, T, C) and `spaced` (1, S, C), with NaN for gaps."""

    sample: SeriesSample
    runs: Array
    spaced: Array
    fractional: bool
