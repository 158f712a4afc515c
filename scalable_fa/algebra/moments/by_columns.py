"""Kernels over whole columns: the N x N inner products of the centred rows, and the axes that they lead to.

If Y Y' = U diag(s²) U', the rows of U' Y are the principal axes times s. Sirovich (1987), Turbulence and the dynamics
of coherent structures, Quart. Appl. Math. 45, calls this the method of snapshots.

The kernels take blocks of the transposed matrix, in which a row is a feature.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scalable_fa.algebra.kernels.intake import standardized
from scalable_fa.algebra.moments.binomial import binomial_scale
from scalable_fa.algebra.moments.by_rows import centre, column_moments, column_squares
from scalable_fa.algebra.moments.fills import Fills, find_fills
from scalable_fa.algebra.moments.moments import Moments, Several, Sums, square_weight
from scalable_fa.algebra.moments.regression import Regression, is_flat
from scalable_fa.algebra.rows.baseline import Baseline, Design
from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.panel import Panel, is_out_of_range, refuse_gaps, zero_gaps
from scalable_fa.algebra.types import Array, Storable


@dataclass(frozen=True)
class ByFeature(Storable):
    """Values for some features, in runs: the features' `numbers`, and `values` with one column for each."""

    numbers: tuple[Array, ...] = ()
    values: tuple[Array, ...] = ()

    def merge(self, other: ByFeature) -> ByFeature:
        return ByFeature(self.numbers + other.numbers, self.values + other.values)

    def write_into(self, table: Array) -> None:
        """Put each feature's values in its column of a table."""
        for numbers, values in zip(self.numbers, self.values, strict=True):
            table[:, numbers] = values


@dataclass(frozen=True)
class Snapshots(Storable):
    """What a pass over some features finds.

    Attributes
    ----------
    features : for each that has a value: its observed rows, their weight, mean and centred squares, and its gain
    observed : (N), the observed entries of each row
    inner : (N, N), the inner products of the centred rows, times the gains and the roots of the weights. It is None if
        there are gaps to marginalise.
    fills, extremes : as in `Moments`
    """

    features: ByFeature
    observed: Array
    inner: Array | None
    out_of_range: int = 0
    fills: Fills | None = None
    extremes: ByFeature = ByFeature()

    def merge(self, other: Snapshots) -> Snapshots:
        return Snapshots(
            self.features.merge(other.features),
            self.observed + other.observed,
            None if self.inner is None or other.inner is None else self.inner + other.inner,
            self.out_of_range + other.out_of_range,
            self.fills.merge(other.fills) if self.fills and other.fills else self.fills or other.fills,
            self.extremes.merge(other.extremes),
        )

    def table(self, width: int) -> Array:
        """`features` over all features, with zero for those that have no value."""
        table = np.zeros((5, width))
        self.features.write_into(table)
        return table

    def moments(self, width: int, weights: Array | None) -> Moments:
        """The moments of the rows that are not empty, with no scatter."""
        rows, count, mean, squares, _ = self.table(width)
        size = int(np.count_nonzero(self.observed))
        weights = None if weights is None else weights[self.observed > 0]
        weight = size if weights is None else float(weights.sum())
        count = np.where(rows == size, weight, count)
        moments = Moments(size, weight, rows > 0, size - rows, count, mean, squares, None, False, self.out_of_range)
        extremes = np.full((2, width), np.nan)
        self.extremes.write_into(extremes)
        return replace(moments, fills=self.fills, extremes=extremes, square_weight=square_weight(weights, size))


def side_by_side(first: Any, second: Any) -> Any:
    """The merge of two fields' statistics, in which the `inner` of any `Snapshots` is (2, N, N): each field's own."""
    if isinstance(first, Several):
        return Several(tuple(map(side_by_side, first.items, second.items)))
    if not isinstance(first, Snapshots) or first.inner is None or second.inner is None:
        return first.merge(second)
    return replace(replace(first, inner=None).merge(second), inner=np.stack([first.inner, second.inner]))


@dataclass(frozen=True)
class Transposed:
    """Takes a block of the transposed matrix to a panel of its features, over all the rows that have weight.

    Attributes
    ----------
    first : the number of the block's part's first feature
    rows, weights : the numbers of the rows that count, and their weights if any
    dtype : that of the products
    baseline : what to take from the rows, if anything
    features : the feature that each column of the input is, if they are in another order
    compiled : whether to use the compiled kernels
    """

    first: int
    rows: Array
    weights: Array | None
    dtype: np.dtype
    baseline: Baseline | None = None
    features: Array | None = None
    compiled: bool = False

    def numbers(self, block: AnyPanel) -> Array:
        """The feature that each row of a block is."""
        columns = self.first + block.index
        return columns if self.features is None else self.features[columns]

    def __call__(self, block: AnyPanel, gain: Array) -> tuple[Panel, Array]:
        """The panel of the block's features whose `gain` (D) is not zero, and their numbers."""
        numbers = self.numbers(block)
        values = block.dense if isinstance(block, Compact) and block.sparse_part is None else block.whole().values
        panel = Panel(values.T, np.arange(values.shape[1]))
        if len(self.rows) < len(panel.index):
            panel = panel.take(self.rows)
        panel, numbers = _some_columns(replace(panel, weights=self.weights), numbers, gain[numbers] != 0)
        if self.features is not None:  # kernels take rising numbers
            rising = np.argsort(numbers)
            panel, numbers = replace(panel, values=panel.values[:, rising]), numbers[rising]
        return panel if self.baseline is None else self.baseline.remove(panel, numbers, self.dtype), numbers


def _some_columns(panel: Panel, numbers: Array, chosen: Array) -> tuple[Panel, Array]:
    if chosen.all():
        return panel, numbers
    return replace(panel, values=_compress(panel.values, chosen)), numbers[chosen]


def _compress(values: Array, chosen: Array) -> Array:
    """Some columns, in the same memory order."""
    return values.T[chosen].T if values.strides[0] < values.strides[1] else values.compress(chosen, axis=1)


@dataclass(frozen=True)
class ColumnSurvey:
    """The kernel of a first pass by columns. With `standardized`, each `gain` (D) is also divided by a deviation.

    Otherwise, those of the features that are `binomial` (D) are divided by that scale.
    """

    transposed: Transposed
    gain: Array
    standardized: bool
    missing: str
    center: bool
    binomial: Array | None = None

    def __call__(self, block: AnyPanel) -> Snapshots:
        return self.of(*self.transposed(block, self.gain))

    def of(self, panel: Panel, numbers: Array, products: bool = True) -> Snapshots:
        """What a panel of the features that have these `numbers` gives, with or without its inner `products`."""
        size = len(panel.index)
        dtype = self.transposed.dtype
        gaps = panel.gaps(numbers, panel.values) if panel.values.dtype.kind == "f" else None
        out_of_range = 0
        if gaps is not None:
            if self.missing == "raise":
                refuse_gaps(panel, gaps, numbers)
            out_of_range = int(np.count_nonzero(is_out_of_range(panel.values)))
            seen = ~np.all(gaps, axis=0)
            panel, numbers = _some_columns(panel, numbers, seen)
            gaps = _compress(gaps, seen)
            gaps = gaps if gaps.any() else None
        weights = np.ones(size) if panel.weights is None else panel.weights
        observed = np.full(size, len(numbers))
        rows = np.full(len(numbers), float(size))
        count = np.full(len(numbers), weights.sum())
        if gaps is not None:
            observed -= gaps.sum(axis=1)
            rows -= gaps.sum(axis=0)
            count = rows if panel.weights is None else weights @ ~gaps
        scattered = bool(((observed > 0) & (observed < len(numbers))).any())
        with np.errstate(over="ignore", invalid="ignore"):  # overflow is found in the merged sums
            if gaps is None:
                mean, squares, ranges = column_moments(panel.values, weights, self.transposed.compiled)
            else:
                mean, centred = centre(panel, gaps, count, dtype)
                squares = column_squares(centred)
                ranges = None
            gain = self.gain[numbers]
            if self.standardized:
                gain = gain / np.sqrt(np.where(squares > 0, squares / size, 1))
            elif self.binomial is not None:
                gain = gain / np.where(self.binomial[numbers], binomial_scale(mean), 1)
            inner = None
            if products and not (scattered and self.missing == "marginalize"):
                if gaps is None:
                    centred = standardized(panel.values, mean, gain, dtype, compiled=self.transposed.compiled)
                    if panel.weights is not None:
                        centred *= np.sqrt(weights)[:, None]
                else:
                    centred *= gain.astype(dtype)
                if not self.center:
                    centred += np.multiply.outer(np.sqrt(weights) * (observed > 0), mean * gain)
                inner = centred @ centred.T
        fills, extremes = find_fills(panel, ranges)
        fills = fills and replace(fills, columns=numbers[fills.columns])
        features = ByFeature((numbers,), (np.stack([rows, count, mean, squares, gain]),))
        return Snapshots(features, observed, inner, out_of_range, fills, ByFeature((numbers,), (extremes,)))


def survey_anomalies(survey: ColumnSurvey, design: Design, block: AnyPanel) -> Several:
    """A kernel that gives the `Snapshots` of the raw rows, those of their anomalies, and the coefficients.

    Below each feature's coefficients stand the design's rank, and whether its harmonics are aliased. With a base
    period, a last row has `outside_base`.
    """
    panel, numbers = survey.transposed(block, survey.gain)
    raw = survey.of(panel, numbers, products=False)
    found = Regression.of(design, panel).solve(design.harmonics)
    anomalies = Baseline(design, found.values).remove(panel, dtype=survey.transposed.dtype)
    (seen,), ((rows, count, mean, squares, _),) = raw.features.numbers, raw.features.values
    places = numbers.searchsorted(seen)
    with np.errstate(over="ignore", invalid="ignore"):  # overflow is found in the merged sums
        left = column_squares(np.nan_to_num(anomalies.values))[places] * count / rows
        anomalies.values[:, places[is_flat(left, squares, count * mean**2)]] *= 0  # or a scale would blow it up
    table = np.vstack([found.values, np.full(len(numbers), found.rank), found.aliased])
    if found.outside_base is not None:
        table = np.vstack([table, found.outside_base])
    return Several((raw, survey.of(anomalies, numbers), ByFeature((numbers,), (table,))))


@dataclass(frozen=True)
class ColumnProjection:
    """The kernel of `left` (L, N) times the rows less `mean`, with zero in the gaps, and times `gain`."""

    transposed: Transposed
    left: Array
    mean: Array
    gain: Array

    def __call__(self, block: AnyPanel) -> ByFeature:
        panel, numbers = self.transposed(block, self.gain)
        dtype = self.transposed.dtype
        ones = np.ones(len(numbers))
        centred = standardized(panel.values, self.mean[numbers], ones, dtype, compiled=self.transposed.compiled)
        left = self.left.astype(dtype)
        with np.errstate(invalid="ignore"):
            product = left @ centred
        if np.isnan(product[0]).any():
            product = left @ zero_gaps(centred, np.isnan(centred))
        return ByFeature((numbers,), (product * self.gain[numbers],))


@dataclass(frozen=True)
class ColumnResidual:
    """The kernel of the sum of squares of the same rows, times the roots of their weights, outside `left` (L, N)."""

    transposed: Transposed
    left: Array
    mean: Array
    gain: Array

    def __call__(self, block: AnyPanel) -> Sums:
        panel, numbers = self.transposed(block, self.gain)
        rows = np.nan_to_num(panel.values - self.mean[numbers], copy=False)
        if panel.weights is not None:
            rows *= np.sqrt(panel.weights)[:, None]
        rows -= self.left.T @ (self.left @ rows)
        return Sums((np.asarray(column_squares(rows) @ self.gain[numbers] ** 2),))
