"""The kernel of a first pass, which takes a panel to its `Moments`."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.kernels.intake import centred_gram, column_sums, suits_compiled_gram
from scalable_fa.algebra.kernels.products import add_transposed_times
from scalable_fa.algebra.kernels.sparse import sparse_column_sums, sparse_gram
from scalable_fa.algebra.moments.fills import find_fills
from scalable_fa.algebra.moments.moments import Moments, square_weight
from scalable_fa.algebra.moments.scatter import (
    CHOLESKY_FLOOR,
    FilledGram,
    Gram,
    Root,
    Sketch,
    add_outer,
    mean_and_gram,
    well_conditioned,
)
from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.operator import Thin
from scalable_fa.algebra.rows.panel import (
    BadValueError,
    Panel,
    Scaling,
    is_out_of_range,
    refuse_gaps,
    select_columns,
    zero_gaps,
)
from scalable_fa.algebra.types import Array

SQUARED_ROWS = 128  # whose squares are summed in float32 at once
CANCELLED = 1e-3  # a difference of sums under this share of them is worked out again


@dataclass(frozen=True)
class Survey:
    """The kernel of a first pass: a panel to its `Moments`.

    `scatter` is the class of the scatter matrix, if any; a `Sketch` is against `probe`. `float32` allows such products.
    `compiled` allows the compiled kernels on a dense panel, as compact rows do for themselves.
    """

    scatter: type[Gram | Root | Sketch] | None
    missing: str = "marginalize"
    masked: Array | None = None
    probe: Array | None = None
    float32: bool = False
    compiled: bool = False

    def __call__(self, panel: AnyPanel) -> Moments:
        panel = panel.weighted()
        if self.masked is not None and self.masked.any():
            return self.unmasked(panel).widened(np.flatnonzero(~self.masked), len(self.masked))
        if isinstance(panel, Compact) and self.takes(panel):
            with np.errstate(over="ignore", invalid="ignore"):  # overflow is reported once, from the merged moments
                return self._compact(panel)
        panel = panel.whole()
        return self._plain(panel) or self._general(replace(panel, values=np.ascontiguousarray(panel.values)))

    def unmasked(self, panel: AnyPanel) -> Moments:
        """The moments of the columns that are not masked, as if there were no others."""
        assert self.masked is not None
        columns = np.flatnonzero(~self.masked)
        survey = replace(self, masked=None, probe=None if self.probe is None else self.probe[:, columns])
        if isinstance(panel, Compact) and panel.baseline is None:
            panel = panel.select(columns)
        else:
            panel = panel.whole()
            panel = replace(panel, values=select_columns(panel.values, columns))
        try:
            return survey(panel)
        except BadValueError as error:
            kind, row, column, remedy = error.args
            raise BadValueError(kind, row, int(columns[column]), remedy) from None

    def takes(self, rows: Compact) -> bool:
        """Whether compact rows can be surveyed as they are."""
        if not rows.finite or not len(rows.index) or self.scatter is Root or rows.baseline is not None:
            return False
        if rows.sparse_part is not None:
            return True
        whole_or_allowed = len(rows.columns) == rows.width or self.missing != "raise"
        return self.scatter is not Gram and bool(len(rows.columns)) and whole_or_allowed

    def _compact(self, rows: Compact) -> Moments:
        """The moments of rows with no scattered gaps. The work follows the entries that are held."""
        size = len(rows.index)
        weights = np.ones(size) if rows.weights is None else rows.weights
        weight = size if rows.weights is None else float(weights.sum())
        seen = np.full(rows.width, rows.sparse_part is not None)
        seen[rows.columns] = True
        mean = np.zeros(rows.width)
        squares = np.zeros(rows.width)
        if rows.sparse_part is not None:
            _, sums, squares = sparse_column_sums(rows.sparse_part, weights, compiled=rows.compiled)
            mean = sums / weight
            squares -= sums * mean
        offset, squares[rows.columns], ranges = column_moments(rows.dense, weights, rows.compiled)
        scatter: Gram | Sketch | None = None
        if self.scatter is Gram:
            scatter = Gram(_sparse_scatter(rows, weights, mean, offset))
        mean[rows.columns] = offset + rows.shift
        if self.probe is not None:
            scatter = self._compact_sketch(rows, np.flatnonzero(seen), mean, np.sqrt(squares / weight))
        holes = np.where(seen, 0.0, size)
        count = np.where(seen, float(weight), 0.0)
        fills, extremes = find_fills(rows, ranges)
        moments = Moments(size, weight, seen, holes, count, mean, squares, scatter, self.missing == "drop_rows")
        return replace(moments, fills=fills, extremes=extremes, square_weight=square_weight(rows.weights, size))

    def _compact_sketch(self, rows: Compact, columns: Array, mean: Array, deviation: Array) -> Sketch:
        """The sketch of compact rows that have values in some `columns`."""
        assert self.probe is not None
        probe = self.probe.astype(np.float32 if self.float32 else np.float64, copy=False)
        centring = Scaling(columns, columns, mean[columns], np.ones(len(columns)), "none")
        thin = Thin(centring, select_columns(probe, columns).T, deviation[columns])
        matrix = np.zeros(probe.shape, probe.dtype, order="F")
        matrix.T[columns] = thin.scatter_product(rows).T
        return Sketch(matrix, probe @ mean)

    def _plain(self, panel: Panel) -> Moments | None:
        """The quick way for complete, unweighted rows. None if it does not apply."""
        size, width = panel.values.shape
        if (
            not size
            or panel.weights is not None
            or not (self.scatter is Gram or (self.scatter is Root and size > 2 * width))
        ):
            return None
        if self.compiled and suits_compiled_gram(width, panel.values.dtype):
            with np.errstate(over="ignore", invalid="ignore"):
                mean, _, ranges = column_moments(panel.values, np.ones(size), compiled=True)
            if not np.isfinite(mean).all():
                return None
            gram = centred_gram(panel.values, mean, compiled=True)
        elif found := mean_and_gram(panel.values, self.float32 and self.scatter is Gram):
            mean, gram = found
            ranges = None
        else:
            return None
        if self.scatter is Root and not well_conditioned(gram, CHOLESKY_FLOOR):
            return None
        scatter = Gram(gram) if self.scatter is Gram else Root(np.linalg.cholesky(gram).T)
        seen = np.ones(width, bool)
        holes = np.zeros(width)
        count = np.full(width, float(size))
        squares = gram.diagonal().copy()
        fills, extremes = find_fills(panel, ranges)
        moments = Moments(size, size, seen, holes, count, mean, squares, scatter, self.missing == "drop_rows")
        return replace(moments, fills=fills, extremes=extremes, square_weight=float(size))

    def _general(self, panel: Panel) -> Moments:
        whole = self.missing == "drop_rows"
        width = panel.values.shape[1]
        gaps = panel.gaps()
        seen = np.full(width, len(panel.values) > 0) if gaps is None else ~np.all(gaps, axis=0)
        out_of_range = 0 if gaps is None else int(np.count_nonzero(is_out_of_range(panel.values)))
        dropped = 0
        if gaps is not None:
            if self.missing == "raise":
                refuse_gaps(panel, gaps)
            usable = ~np.all(gaps, axis=1)
            if whole:
                incomplete = usable & (gaps & seen).any(axis=1)
                dropped = int(incomplete.sum())
                usable &= ~incomplete
            panel, gaps = panel.take(usable), gaps[usable]
        size = len(panel.values)
        if not size:
            return replace(Moments.empty(seen, whole), out_of_range=out_of_range, dropped=dropped)
        weight = size if panel.weights is None else float(panel.weights.sum())
        holes = np.zeros(width) if gaps is None else gaps.sum(axis=0, dtype=np.int32).astype(float)
        count = weight - holes if panel.weights is None or gaps is None else panel.weights @ ~gaps
        with np.errstate(over="ignore", invalid="ignore"):  # overflow is reported once, from the merged moments
            in_float32 = self.float32 and self.scatter is Sketch
            mean, centred = centre(panel, gaps, count, np.dtype(np.float32 if in_float32 else np.float64))
            squares = column_squares(centred)
            scatter = self._scatter(centred, mean)
            if self.missing == "mean" and gaps is not None and isinstance(scatter, Gram):
                mask = ~gaps * np.sqrt(1.0 if panel.weights is None else panel.weights[:, None])
                scatter = FilledGram(scatter.matrix, centred.T @ mask, mask.T @ mask)
        fills, extremes = find_fills(panel)
        moments = Moments(size, weight, seen, holes, count, mean, squares, scatter, whole, out_of_range, fills, dropped)
        return replace(moments, extremes=extremes, square_weight=square_weight(panel.weights, size))

    def _scatter(self, centred: Array, mean: Array) -> Gram | Root | Sketch | None:
        if self.probe is not None:
            probe = self.probe.astype(centred.dtype, copy=False)
            return Sketch((centred @ probe.T).T @ centred, (probe @ mean.astype(probe.dtype)).astype(float))
        if self.scatter is None:
            return None
        return Gram(centred.T @ centred) if self.scatter is Gram else Root.of(centred)


def centre(panel: Panel, gaps: Array | None, count: Array | float, dtype: np.dtype) -> tuple[Array, Array]:
    """The mean, and the rows about it times the roots of their weights, with zero in the gaps.

    `count` is the weight of each column's observed entries.
    """
    values = panel.values
    shift = _pivot(values, gaps is not None)
    centred = np.subtract(values, shift, dtype=dtype)
    if gaps is not None:
        zero_gaps(centred, gaps)
    weights = np.ones(len(values), dtype) if panel.weights is None else panel.weights
    offset = weights @ centred / np.where(count > 0, count, 1.0)
    centred -= offset.astype(dtype)
    if gaps is not None:
        zero_gaps(centred, gaps)
    if panel.weights is not None:
        centred *= np.sqrt(weights)[:, None]
    return shift + offset, centred


def column_squares(centred: Array) -> Array:
    """Each column's sum of squares, in float64. Short runs of float32 are summed in that type, if it has the range."""
    if centred.dtype == np.float32:
        runs = (centred[start : start + SQUARED_ROWS] for start in range(0, len(centred), SQUARED_ROWS))
        squares = sum((np.einsum("nd,nd->d", run, run) for run in runs), np.zeros(centred.shape[1]))
        doubtful = ~((squares > 1e-25) & (squares < np.inf))
        squares[doubtful] = (centred[:, doubtful].astype(float) ** 2).sum(axis=0)
        return squares
    return np.einsum("nd,nd->d", centred, centred)


def column_moments(values: Array, weights: Array, compiled: bool) -> tuple[Array, Array, Array]:
    """Each column's weighted mean, its sum of squares about that, and its least and greatest value (2, D).

    A column with a value that is not finite has a mean that is not.
    """
    pivot = _pivot(values, gaps=False)
    found = column_sums(values, pivot, weights, compiled=compiled)
    offset = found[0] / weights.sum()
    squares = found[1] - found[0] * offset
    lost = np.flatnonzero(squares < CANCELLED * found[1])
    mean = pivot + offset
    if len(lost):  # the pivot lay far from the mean, as it may if it is of rows with little weight
        again = column_sums(values[:, lost], mean[lost], weights)
        mean[lost] += again[0] / weights.sum()
        squares[lost] = np.maximum(again[1] - again[0] ** 2 / weights.sum(), 0)
    return mean, squares, found[2:]


def _sparse_scatter(rows: Compact, weights: Array, sparse_mean: Array, dense_mean: Array) -> Array:
    """S of sparse rows, given the means of what is held in their sparse part (D) and in their dense one."""
    gram = sparse_gram(rows.sparse_part, weights, compiled=rows.compiled)
    add_outer(gram, sparse_mean, -weights.sum())
    centred = rows.dense - dense_mean
    weighted = centred if rows.weights is None else centred * weights[:, None]
    cross = np.zeros((rows.width, len(rows.columns)))
    add_transposed_times(rows.sparse_part, weighted, cross, compiled=rows.compiled)
    cross[rows.columns] = centred.T @ weighted
    gram[:, rows.columns] = cross
    gram[rows.columns] = cross.T
    return gram


def _pivot(values: Array, gaps: bool) -> Array:
    """A row to subtract before averaging. It is exact for a constant column, and a wild value does not move it far."""
    if gaps:  # the point of each column's range that is nearest zero
        return np.nan_to_num(np.clip(0, np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)))
    ends = values[[0, -1]]
    return np.clip(values[len(values) // 2], ends.min(axis=0), ends.max(axis=0))  # the median of three rows
