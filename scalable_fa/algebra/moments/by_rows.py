"""The kernel of a first pass, which takes a panel to its `Moments`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from scalable_fa.algebra.moments.fills import find_fills
from scalable_fa.algebra.moments.moments import Moments, square_weight
from scalable_fa.algebra.moments.scatter import (
    CHOLESKY_FLOOR,
    FilledGram,
    Gram,
    Root,
    Sketch,
    mean_and_gram,
    well_conditioned,
)
from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.panel import Panel, is_out_of_range, refuse_gaps, select_columns, zero_gaps
from scalable_fa.algebra.types import Array

SQUARED_ROWS = 128  # whose squares are summed in float32 at once


@dataclass(frozen=True)
class Survey:
    """The kernel of a first pass: a panel to its `Moments`.

    `scatter` is the class of the scatter matrix, if any; a `Sketch` is against `probe`. `float32` allows such products.
    """

    scatter: type[Gram | Root | Sketch] | None
    missing: str = "marginalize"
    masked: Array | None = None
    probe: Array | None = None
    float32: bool = False

    def __call__(self, panel: AnyPanel) -> Moments:
        panel = panel.weighted()
        if isinstance(panel, Compact) and self._takes(panel):
            with np.errstate(over="ignore", invalid="ignore"):  # overflow is reported once, from the merged moments
                return self._compact(panel)
        panel = panel.whole()
        if self.masked is not None:
            panel = replace(panel, values=np.where(self.masked, np.nan, panel.values))
        return self._plain(panel) or self._general(replace(panel, values=np.ascontiguousarray(panel.values)))

    def _takes(self, rows: Compact) -> bool:
        """Whether compact rows can be surveyed as they are."""
        if not rows.finite or not len(rows.index) or self.scatter is Root or rows.baseline is not None:
            return False
        if rows.sparse_part is not None:
            return True
        unmasked = len(rows.columns) if self.masked is None else np.count_nonzero(~self.masked[rows.columns])
        whole_or_allowed = len(rows.columns) == rows.width or self.missing != "raise"
        return self.scatter is not Gram and bool(unmasked) and whole_or_allowed

    def _compact(self, rows: Compact) -> Moments:
        """The moments of rows with no scattered gaps. The work follows the entries that are held."""
        size = len(rows.index)
        weights = np.ones(size) if rows.weights is None else rows.weights
        weight = size if rows.weights is None else float(weights.sum())
        dtype = np.dtype(np.float32 if self.float32 and self.scatter is Sketch else np.float64)
        seen = np.full(rows.width, rows.sparse_part is not None)
        seen[rows.columns] = True
        if self.masked is not None:
            seen &= ~self.masked
        mean = np.zeros(rows.width)
        squares = np.zeros(rows.width)
        sparse_part = None
        if rows.sparse_part is not None:
            sparse_part = _times_rows(rows.sparse_part, np.sqrt(weights))
            mean = np.sqrt(weights) @ sparse_part / weight
            squares = np.bincount(sparse_part.indices, sparse_part.data**2, rows.width) - weight * mean**2
        sparse_mean = mean.copy()
        offset, centred = centre(Panel(rows.dense, rows.index, rows.weights), None, weight, dtype)
        mean[rows.columns] = offset + rows.shift
        squares[rows.columns] = column_squares(centred)
        mean[~seen] = 0
        squares[~seen] = 0
        centred[:, ~seen[rows.columns]] = 0
        scatter: Gram | Sketch | None = None
        if self.probe is not None:
            probe = self.probe.astype(dtype, copy=False)
            probe = probe if self.masked is None else probe * seen
            matrix = _compact_sketch(probe, rows.columns, centred, sparse_part, sparse_mean, np.sqrt(weights))
            scatter = Sketch(np.where(seen, matrix, 0) if sparse_part is not None else matrix, probe @ mean)
        elif self.scatter is Gram:
            gram = _compact_gram(rows.columns, centred, sparse_part, sparse_mean * np.sqrt(weight))
            gram[~seen] = 0
            gram[:, ~seen] = 0
            scatter = Gram(gram)
        holes = np.where(seen, 0.0, size)
        count = np.where(seen, float(weight), 0.0)
        fills, extremes = find_fills(rows)
        moments = Moments(size, weight, seen, holes, count, mean, squares, scatter, self.missing == "drop_rows")
        return replace(moments, fills=fills, extremes=extremes, square_weight=square_weight(rows.weights, size))

    def _plain(self, panel: Panel) -> Moments | None:
        """The quick way for complete, unweighted rows. None if it does not apply."""
        size, width = panel.values.shape
        if (
            not size
            or panel.weights is not None
            or not (self.scatter is Gram or (self.scatter is Root and size > 2 * width))
        ):
            return None
        found = mean_and_gram(panel.values, self.float32 and self.scatter is Gram)
        if found is None:
            return None
        mean, gram = found
        if self.scatter is Root and not well_conditioned(gram, CHOLESKY_FLOOR):
            return None
        scatter = Gram(gram) if self.scatter is Gram else Root(np.linalg.cholesky(gram).T)
        seen = np.ones(width, bool)
        holes = np.zeros(width)
        count = np.full(width, float(size))
        squares = gram.diagonal().copy()
        fills, extremes = find_fills(panel)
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
                refuse_gaps(panel, gaps if self.masked is None else gaps & ~self.masked)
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


def _times_rows(sparse_part: Any, factors: Array) -> Any:
    """A CSR array in float64, with each row times its factor."""
    data = sparse_part.data * np.repeat(factors, np.diff(sparse_part.indptr))
    return scipy.sparse.csr_array((data, sparse_part.indices, sparse_part.indptr), sparse_part.shape)


def _compact_sketch(
    probe: Array, columns: Array, centred: Array, sparse_part: Any, sparse_mean: Array, roots: Array
) -> Array:
    """B S, for rows that are `centred` in `columns` and `sparse_part` elsewhere, times the `roots` of the weights."""
    scores = centred @ select_columns(probe, columns).T
    if sparse_part is None and len(columns) == probe.shape[1]:
        return scores.T @ centred
    if sparse_part is None:
        sketch = np.zeros_like(probe)
    else:
        sparse_part = sparse_part.astype(probe.dtype)
        scores += sparse_part @ np.ascontiguousarray(probe.T)
        scores -= np.multiply.outer(roots, probe @ sparse_mean)
        sketch = (sparse_part.T @ scores).T  # the scores are centred, so the rows need not be
    sketch[:, columns] = scores.T @ centred
    return sketch


def _compact_gram(columns: Array, centred: Array, sparse_part: Any, sparse_row: Array) -> Array:
    """S, of rows that are `centred` in `columns` and `sparse_part` elsewhere. `sparse_row` centres the latter."""
    gram = (sparse_part.T.tocsr() @ sparse_part).toarray()
    gram -= np.multiply.outer(sparse_row, sparse_row)
    cross = sparse_part.T @ centred
    cross[columns] = centred.T @ centred
    gram[:, columns] = cross
    gram[columns] = cross.T
    return gram


def _pivot(values: Array, gaps: bool) -> Array:
    """A row to subtract before averaging. It is exact for a constant column, and a wild value does not move it far."""
    if gaps:  # the point of each column's range that is nearest zero
        return np.nan_to_num(np.clip(0, np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)))
    ends = values[[0, -1]]
    return np.clip(values[len(values) // 2], ends.min(axis=0), ends.max(axis=0))  # the median of three rows
