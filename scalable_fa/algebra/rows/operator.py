"""Centred rows as an operator on thin matrices. Masks, centring and baselines go to the thin side, which is cheap."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.kernels.products import add_transposed_times, aligned_zeros, times
from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.panel import Rows, Scaling, widened
from scalable_fa.algebra.types import Array

MOST_OFFSET = 8  # deviations; a larger mean is subtracted before a product, in which digits would cancel
MOST_AMPLITUDE = 32  # the same for a seasonal cycle, whose rounding errors change sign with it


def scaled_rows(scaling: Scaling, panel: AnyPanel, dtype: DTypeLike = np.float64) -> Rows:
    """The rows of a panel that count, in the model's units. Masked columns that were left out are not put back."""
    return numbered_rows(scaling, panel, dtype)[0]


def numbered_rows(scaling: Scaling, panel: AnyPanel, dtype: DTypeLike = np.float64) -> tuple[Rows, Array]:
    """`scaled_rows`, and their numbers."""
    panel = panel.weighted()
    if isinstance(panel, Compact) and panel.sparse_part is None and np.array_equal(panel.columns, scaling.present):
        narrow = panel.narrow()
        all_modelled = len(scaling.columns) == len(scaling.present)
        places = np.arange(len(scaling.present)) if all_modelled else scaling.present.searchsorted(scaling.columns)
        narrowed = replace(scaling, present=np.arange(len(scaling.present)), columns=places)
        rows, usable = narrowed.rows(narrow, dtype, panel.compiled)
    else:
        rows, usable = scaling.rows(panel.whole(), dtype)
    return rows, panel.index[usable]


@dataclass(frozen=True)
class Thin:
    """A thin matrix B, with a row for each of the columns of `scaling`, to multiply centred rows Y by.

    Products are taken in its type. The gain of `scaling` is not applied: it belongs in `matrix`. With each column's
    `deviation`, a mean that is small beside it is taken from the product and not from the rows.
    """

    scaling: Scaling
    matrix: Array
    deviation: Array | None = None

    def scores(self, rows: Compact) -> Array:
        """Y B, for rows that cover the columns."""
        return self._scores(self._operator(rows))

    def scatter_product(self, panel: AnyPanel) -> Array:
        """B' Y' diag(weights) Y. A gap counts as the mean."""
        panel = panel.weighted()
        dtype = self.matrix.dtype
        if isinstance(panel, Compact) and panel.covers(self.scaling.present):
            operator = self._operator(panel)
            weights = panel.weights
        else:
            rows = scaled_rows(self._centring, panel, dtype)
            # Gaps are exactly zero, so the rounding of the mean can be made good only where there are none.
            offset = self._centring.shortfall(dtype) * (rows.observed is None)
            operator = _Operator(rows.values, np.ones((len(rows), 1), dtype), offset[None].astype(dtype))
            weights = rows.weights
        with np.errstate(over="ignore", invalid="ignore"):  # in masked columns, which are thrown away
            scores = self._scores(operator)
            if weights is not None:
                scores *= weights[:, None].astype(dtype)
            product = operator.transposed_times(scores)
        return (product if len(product) == len(self.matrix) else product[self.scaling.columns]).T

    @cached_property
    def _centring(self) -> Scaling:
        return replace(self.scaling, gain=np.ones_like(self.scaling.gain))

    @cached_property
    def _matrices(self) -> dict[int, Array]:
        return {}

    def _scores(self, operator: _Operator) -> Array:
        width = operator.width or len(self.matrix)
        if width not in self._matrices:
            matrix = aligned_zeros((width, self.matrix.shape[1]), self.matrix.dtype)
            matrix[slice(None) if width == len(self.matrix) else self.scaling.columns] = self.matrix
            self._matrices[width] = matrix
        return operator.times(self._matrices[width])

    def _at(self, values: Array, rows: Compact, elsewhere: float) -> Array:
        """Values along the modelled columns, at the dense columns of some rows."""
        return widened(values, self.scaling.columns, rows.width, elsewhere)[rows.columns]

    def _operator(self, rows: Compact) -> _Operator:
        dtype = self.matrix.dtype
        aligned = rows.sparse_part is None and np.array_equal(rows.columns, self.scaling.columns)
        mean = self.scaling.mean if aligned else self._at(self.scaling.mean, rows, 0)
        deviation = self.deviation if aligned or self.deviation is None else self._at(self.deviation, rows, np.inf)
        dense = rows.dense
        left = np.empty((len(dense), 0), dtype)
        right = np.empty((0, dense.shape[1]), dtype)
        if rows.baseline is not None:
            level, left, right = rows.baseline.factors(rows.index, rows.columns, dtype)
            mean = mean + level
            if _would_cancel(np.abs(left).max(axis=0) @ np.abs(right), deviation, MOST_AMPLITUDE):
                anomalies = rows.narrow().values
                return self._operator(replace(rows, dense=anomalies, shift=0 * rows.shift, baseline=None))
        offset = mean - rows.shift
        if dense.dtype != dtype or _would_cancel(offset, deviation, MOST_OFFSET):
            rounded = offset.astype(dtype)
            dense = np.subtract(dense, rounded, dtype=dtype)
            offset = offset - rounded
        left = np.hstack([left, np.ones((len(dense), 1))], dtype=dtype)
        operator = _Operator(dense, left, np.vstack([right, offset], dtype=dtype), rows.compiled)
        if aligned:
            return operator
        operator = replace(operator, columns=rows.columns, width=rows.width)
        if rows.sparse_part is None:
            return operator
        sparse_mean = widened(self.scaling.mean.astype(dtype)[None], self.scaling.columns, rows.width)
        sparse_mean[:, rows.columns] = 0
        return replace(operator, sparse_part=rows.sparse_part, sparse_mean=sparse_mean)


def _would_cancel(offset: Array, deviation: Array | None, most: float) -> bool:
    """Whether what is left in some column is over `most` deviations, and so too large to leave in."""
    return deviation is None or bool((np.abs(offset) > most * deviation).any())


@dataclass(frozen=True)
class _Operator:
    """Rows Y = `dense` - `left` `right`, where the product of two thin matrices is their mean and any seasonal cycle.

    If there are `columns`, Y is that in those columns of `width`, and `sparse_part` less `sparse_mean` in the others.
    """

    dense: Array
    left: Array
    right: Array
    compiled: bool = False
    columns: Array | None = None
    width: int = 0
    sparse_part: Any = None
    sparse_mean: Any = None

    def times(self, thin: Array) -> Array:
        """Y B."""
        multiply = partial(times, compiled=self.compiled)
        held = thin if self.columns is None else thin[self.columns]
        scores = multiply(self.dense, held)
        scores -= self.left @ multiply(self.right, held)
        if self.sparse_part is not None:
            scores += multiply(self.sparse_part, thin)
            scores -= multiply(self.sparse_mean, thin)
        return scores

    def transposed_times(self, scores: Array) -> Array:
        """Y' S."""
        add = partial(add_transposed_times, compiled=self.compiled)
        held = aligned_zeros((self.dense.shape[1], scores.shape[1]), scores.dtype)
        add(self.dense, scores, held)
        add(self.right, -self.left.T @ scores, held)
        if self.columns is None:
            return held
        product = aligned_zeros((self.width, scores.shape[1]), scores.dtype)
        if self.sparse_part is not None:
            add(self.sparse_part, scores, product)
            add(self.sparse_mean, -scores.sum(axis=0, keepdims=True), product)
        product[self.columns] = held
        return product
