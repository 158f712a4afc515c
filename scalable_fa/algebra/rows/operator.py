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

MOST_OFFSET = 8  # deviations; a larger mean is subtracted before a product, in which digits would cancel
MOST_AMPLITUDE = 32  # the same for a seasonal cycle, whose rounding errors change sign with it


def scaled_rows(scaling: Scaling, panel: AnyPanel, dtype: DTypeLike = np.float64) -> Rows:
    """The rows of a panel that count, in the model's units. Masked columns that were left out are not put back."""
    panel = panel.weighted()
    if isinstance(panel, Compact) and panel.sparse_part is None and np.array_equal(panel.columns, scaling.present):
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
        seasonal_factors = None
        if rows.baseline is not None:
            level, left, right = rows.baseline.factors(rows.index)
            mean = mean + level
            seasonal_factors = (left.astype(dtype), select_columns(right, rows.columns).astype(dtype))
            amplitude = np.abs(seasonal_factors[0]).max(axis=0) @ np.abs(seasonal_factors[1])
            if self._would_cancel(amplitude, rows, MOST_AMPLITUDE):
                anomalies = rows.narrow().values
                return self._operator(replace(rows, dense=anomalies, shift=0 * rows.shift, baseline=None))
        offset = mean[rows.columns] - rows.shift
        if dense.dtype != dtype or self._would_cancel(offset, rows, MOST_OFFSET):
            rounded = offset.astype(dtype)
            dense = np.subtract(dense, rounded, dtype=dtype)
            offset = offset - rounded
        if rows.sparse_part is None and np.array_equal(rows.columns, self.scaling.columns):
            return _Operator(dense, self.matrix, offset, seasonal_factors=seasonal_factors)
        if rows.width not in self._wide_matrices:
            self._wide_matrices[rows.width] = self._widened(self.matrix, rows.width)
        offsets = mean.copy()
        offsets[rows.columns] = offset
        sparse_part = None if rows.sparse_part is None else rows.sparse_part.astype(dtype, copy=False)
        return _Operator(dense, self._wide_matrices[rows.width], offsets, rows.columns, sparse_part, seasonal_factors)

    def _would_cancel(self, offset: Array, rows: Compact, most: float) -> bool:
        """Whether what is left in some dense column is over `most` deviations, and so too large to leave in."""
        if self.deviation is None:
            return True
        deviation = select_columns(self._widened(self.deviation, rows.width, np.inf)[None], rows.columns)[0]
        return bool((np.abs(offset) > most * deviation).any())


@dataclass(frozen=True)
class _Operator:
    """Rows Y that are `dense` in `columns` (or in all) plus `sparse_part`, less `offset`; and a `thin` matrix as wide.

    The product of the two matrices of any `seasonal_factors` is taken from `dense` as well.
    """

    dense: Array
    thin: Array
    offset: Array
    columns: Array | None = None
    sparse_part: Any = None
    seasonal_factors: tuple[Array, Array] | None = None

    def times(self) -> Array:
        thin = self.thin if self.columns is None else self.thin[self.columns]
        scores = self.dense @ thin
        if self.seasonal_factors is not None:
            scores -= self.seasonal_factors[0] @ (self.seasonal_factors[1] @ thin)
        if self.sparse_part is not None:
            scores += self.sparse_part @ self.thin
        scores -= self.offset.astype(scores.dtype) @ self.thin
        return scores

    def transposed_times(self, scores: Array) -> Array:
        product = scores.T @ self.dense
        if self.seasonal_factors is not None:
            product -= (scores.T @ self.seasonal_factors[0]) @ self.seasonal_factors[1]
        if self.columns is not None:
            wide = np.zeros_like(self.thin) if self.sparse_part is None else self.sparse_part.T @ scores
            wide[self.columns] = product.T
            product = np.ascontiguousarray(wide.T)
        offset = self.offset.astype(scores.dtype)
        for row, total in zip(product, scores.sum(axis=0), strict=True):  # row by row, this stays in cache
            row -= total * offset
        return product
