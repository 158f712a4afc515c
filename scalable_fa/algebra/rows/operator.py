"""Centred rows as an operator on thin matrices. Masks, centring and baselines go to the thin side, which is cheap."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.panel import Rows, Scaling, select_columns
from scalable_fa.algebra.types import Array

MOST_OFFSET = 8  # deviations; a larger mean is subtracted before a product, in which it would drown the digits
MOST_SWING = 32  # the same for a seasonal cycle, whose rounding errors change sign with it


def scaled_rows(scaling: Scaling, panel: AnyPanel, dtype: DTypeLike = np.float64) -> Rows:
    """The rows of a panel that count, in the model's units. Masked columns that were left out are not put back."""
    panel = panel.weighted()
    if isinstance(panel, Compact) and panel.rare is None and np.array_equal(panel.columns, scaling.present):
        narrow = panel.narrow()
        places = np.searchsorted(scaling.present, scaling.columns)
        return replace(scaling, present=np.arange(len(scaling.present)), columns=places).rows(narrow, dtype)[0]
    return scaling.rows(panel.whole(), dtype)[0]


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
        return self._operator(rows).times()

    def scatter_product(self, panel: AnyPanel) -> Array:
        """B' Y' diag(weights) Y. A gap counts as the mean."""
        panel = panel.weighted()
        if isinstance(panel, Compact) and panel.covers(self.scaling.present):
            operator = self._operator(panel)
            weights = panel.weights
        else:
            dtype = self.matrix.dtype
            rows = scaled_rows(self._centring, panel, dtype)
            # Gaps are exactly zero, so the rounding of the mean can be made good only where there are none.
            offset = self._centring.shortfall(dtype) * (rows.observed is None)
            operator = _Operator(rows.values, self.matrix, offset)
            weights = rows.weights
        with np.errstate(over="ignore", invalid="ignore"):  # in masked columns, which are thrown away
            scores = operator.times()
            if weights is not None:
                scores *= weights[:, None].astype(scores.dtype)
            product = operator.transposed_times(scores)
        return select_columns(product, None if product.shape[1] == len(self.matrix) else self.scaling.columns)

    @cached_property
    def _centring(self) -> Scaling:
        return replace(self.scaling, gain=np.ones_like(self.scaling.gain))

    @cached_property
    def _wide_matrices(self) -> dict[int, Array]:
        return {}

    def _widened(self, values: Array, width: int, elsewhere: float = 0.0) -> Array:
        """Values along the modelled columns, spread over all of them."""
        if len(values) == width:
            return values
        wide = np.full((width, *values.shape[1:]), elsewhere, values.dtype)
        wide[self.scaling.columns] = values
        return wide

    def _operator(self, rows: Compact) -> _Operator:
        dtype = self.matrix.dtype
        mean = self._widened(self.scaling.mean, rows.width)
        dense = rows.dense
        swing = None
        if rows.baseline is not None:
            level, left, right = rows.baseline.factors(rows.index)
            mean = mean + level
            swing = (left.astype(dtype), select_columns(right, rows.columns).astype(dtype))
            if self._drowns(np.abs(swing[0]).max(axis=0) @ np.abs(swing[1]), rows, MOST_SWING):
                anomalies = rows.narrow().values
                return self._operator(replace(rows, dense=anomalies, shift=0 * rows.shift, baseline=None))
        offset = mean[rows.columns] - rows.shift
        if dense.dtype != dtype or self._drowns(offset, rows, MOST_OFFSET):
            rounded = offset.astype(dtype)
            dense = np.subtract(dense, rounded, dtype=dtype)
            offset = offset - rounded
        if rows.rare is None and np.array_equal(rows.columns, self.scaling.columns):
            return _Operator(dense, self.matrix, offset, swing=swing)
        if rows.width not in self._wide_matrices:
            self._wide_matrices[rows.width] = self._widened(self.matrix, rows.width)
        offsets = mean.copy()
        offsets[rows.columns] = offset
        rare = None if rows.rare is None else rows.rare.astype(dtype, copy=False)
        return _Operator(dense, self._wide_matrices[rows.width], offsets, rows.columns, rare, swing)

    def _drowns(self, offset: Array, rows: Compact, most: float) -> bool:
        """Whether what is left in some dense column is over `most` deviations, and so too large to leave in."""
        if self.deviation is None:
            return True
        deviation = select_columns(self._widened(self.deviation, rows.width, np.inf)[None], rows.columns)[0]
        return bool((np.abs(offset) > most * deviation).any())


@dataclass(frozen=True)
class _Operator:
    """Rows Y that are `dense` in `columns` (or in all) plus `rare`, less `offset`; and a `thin` matrix as wide.

    The product of the two matrices of any `swing` is taken from `dense` as well.
    """

    dense: Array
    thin: Array
    offset: Array
    columns: Array | None = None
    rare: Any = None
    swing: tuple[Array, Array] | None = None

    def times(self) -> Array:
        thin = self.thin if self.columns is None else self.thin[self.columns]
        scores = self.dense @ thin
        if self.swing is not None:
            scores -= self.swing[0] @ (self.swing[1] @ thin)
        if self.rare is not None:
            scores += self.rare @ self.thin
        scores -= self.offset.astype(scores.dtype) @ self.thin
        return scores

    def transposed_times(self, scores: Array) -> Array:
        product = scores.T @ self.dense
        if self.swing is not None:
            product -= (scores.T @ self.swing[0]) @ self.swing[1]
        if self.columns is not None:
            wide = np.zeros_like(self.thin) if self.rare is None else self.rare.T @ scores
            wide[self.columns] = product.T
            product = np.ascontiguousarray(wide.T)
        offset = self.offset.astype(scores.dtype)
        for row, total in zip(product, scores.sum(axis=0), strict=True):  # row by row, this stays in cache
            row -= total * offset
        return product
