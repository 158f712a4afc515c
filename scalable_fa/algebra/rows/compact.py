"""Rows in the form in which they are kept between sweeps, and in which sparse rows are worked on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Panel, is_out_of_range, select_columns
from scalable_fa.algebra.types import Array

# A sparse column that is filled beyond this share is multiplied faster by BLAS. Below it, its mean is small beside its
# deviation, so that centring it after a product cancels no digits.
DENSE_FROM = 1 / 12


@dataclass(frozen=True)
class Compact:
    """A panel that takes less room and less work, and loses nothing.

    Attributes
    ----------
    dense : (n, C), the values of `columns` less `shift`, in the type that they were stored in
    columns, shift : (C)
    sparse_part : (n, D), a CSR array of the other columns of sparse rows. If it is None, they are all gaps.
    width, dtype : those of the panel
    finite : whether the values that are held are known to be finite
    index, weights : as in a `Panel`
    baseline : what is still to be taken from dense rows, if the panel is of their anomalies
    """

    dense: Array
    columns: Array
    shift: Array
    sparse_part: Any
    width: int
    dtype: np.dtype
    finite: bool
    index: Array
    weights: Array | None
    baseline: Baseline | None = None

    @classmethod
    def plain(cls, table: Any, dtype: np.dtype, index: Array, weights: Array | None) -> Compact:
        """A dense or sparse table just as it is."""
        width = table.shape[1]
        sparse = scipy.sparse.issparse(table)
        dense = np.empty((len(index), 0), table.dtype) if sparse else table
        columns = np.arange(dense.shape[1])
        shift = np.zeros(len(columns), dense.dtype)
        return cls(dense, columns, shift, table if sparse else None, width, dtype, False, index, weights)

    @classmethod
    def of(cls, table: Any, dtype: np.dtype, index: Array, weights: Array | None) -> Compact:
        """A dense table without its empty columns, or a sparse one split by how full its columns are."""
        if scipy.sparse.issparse(table):
            columns, dense, sparse_part = _split(table, weights)
        else:
            columns = _not_empty(table)
            dense = np.ascontiguousarray(select_columns(table, columns))
            sparse_part = None
        shift, finite = _exact_shift(dense)
        if shift.any():
            dense = np.subtract(dense, shift, out=None if np.may_share_memory(dense, _buffer(table)) else dense)
        finite = finite and (sparse_part is None or bool(np.isfinite(sparse_part.data).all()))
        return cls(dense, columns, shift, sparse_part, table.shape[1], dtype, finite, index, weights)

    @property
    def entries(self) -> int:
        """How many values are held."""
        return self.dense.size + (0 if self.sparse_part is None else self.sparse_part.nnz)

    @property
    def nbytes(self) -> int:
        """The memory that the rows take."""
        part = self.sparse_part
        sparse = () if part is None else (part.data, part.indices, part.indptr)
        arrays = (self.dense, self.columns, self.shift, self.index, self.weights, *sparse)
        return sum(array.nbytes for array in arrays if array is not None)

    def take(self, rows: Array | slice) -> Compact:
        """The rows that a mask, an index or a slice selects."""
        index = self.index[rows]
        if np.array_equal(index, self.index):
            return self
        sparse_part = None if self.sparse_part is None else self.sparse_part[rows]
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, dense=self.dense[rows], sparse_part=sparse_part, index=index, weights=weights)

    def weighted(self) -> Compact:
        """The rows that count: a weight of zero is the same as leaving the row out."""
        return self if self.weights is None else self.take(self.weights > 0)

    def narrow(self) -> Panel:
        """The panel of `columns` alone."""
        values = self.dense + self.shift if self.shift.any() else self.dense
        panel = Panel(np.ascontiguousarray(values, self.dtype), self.index, self.weights)
        return panel if self.baseline is None else self.baseline.remove(panel, self.columns)

    def whole(self) -> Panel:
        """The panel that this stands for."""
        narrow = self.narrow()
        if len(self.columns) == self.width:
            return narrow
        if self.sparse_part is None:
            values = np.full((len(self.index), self.width), np.nan, self.dtype)
        else:
            values = self.sparse_part.astype(self.dtype, copy=False).toarray()
        values[:, self.columns] = narrow.values
        return replace(narrow, values=values)

    def values_at(self, rows: Array, columns: Array) -> Array:
        """The values at some places among the rows, in some columns, with no `baseline` taken from them."""
        values = np.full((len(rows), len(columns)), np.nan, self.dtype)
        if len(rows):
            if self.sparse_part is not None:
                values[:] = self.sparse_part[rows][:, columns].toarray()
            held = np.isin(columns, self.columns, kind="table")
            dense = self.columns.searchsorted(columns[held])
            values[:, held] = self.dense[np.ix_(rows, dense)] + self.shift[dense]
        return values

    def covers(self, columns: Array) -> bool:
        """Whether every row is known to have a finite value in each of some columns."""
        if self.baseline is not None and not self.baseline.knows(columns):
            return False
        if not self.finite or self.sparse_part is not None or np.array_equal(columns, self.columns):
            return self.finite
        return bool(np.isin(columns, self.columns, kind="table").all())


AnyPanel: TypeAlias = Panel | Compact


def _buffer(table: Any) -> Array:
    return table.data if scipy.sparse.issparse(table) else table


def _not_empty(table: Array) -> Array:
    """The columns that are not gaps from end to end. Values outside a valid range stay, since they are counted."""
    if table.dtype.kind != "f" or not np.isnan(table[0]).any():
        return np.arange(table.shape[1])
    bits = table.view(f"u{table.itemsize}")
    return np.flatnonzero(~np.isnan(table[0]) | is_out_of_range(table[0]) | (bits != bits[0]).any(axis=0))


def _split(table: Any, weights: Array | None) -> tuple[Array, Array, Any]:
    """The well filled columns of a CSR array, their values, and the array without them."""
    size, width = table.shape
    if not table.has_canonical_format:
        table = table.copy()
        table.sum_duplicates()
    pattern = scipy.sparse.csr_array((np.ones(table.nnz, np.float32), table.indices, table.indptr), table.shape)
    filled = np.ones(size, np.float32) @ pattern > DENSE_FROM * size
    if weights is not None:
        filled |= weights @ pattern > DENSE_FROM * weights.sum()
    columns = np.flatnonzero(filled)
    if not len(columns):
        return columns, np.empty((size, 0), table.dtype), table
    others = np.flatnonzero(~filled).astype(table.indices.dtype)
    rest = table[:, others]
    sparse_part = scipy.sparse.csr_array((rest.data, others[rest.indices], rest.indptr), (size, width))
    return columns, table[:, columns].toarray(), sparse_part


def _exact_shift(values: Array) -> tuple[Array, bool]:
    """A row that can be subtracted with no rounding and takes away any large mean; and whether all is finite.

    The difference of two floats within a factor of 2 is exact: Sterbenz (1974), Floating-Point Computation. A column
    that spreads farther than that has a mean that is no larger than its range.
    """
    none = np.zeros(values.shape[1], values.dtype)
    if values.dtype.kind != "f":
        return none, True
    if not np.isfinite(values[0]).all():
        return none, False
    low = values.min(axis=0).astype(float)
    high = values.max(axis=0).astype(float)
    finite = bool(np.isfinite(low).all() and np.isfinite(high).all())
    if not finite or values.itemsize < 4:
        return none, finite
    middle = low / 2 + high / 2
    return np.where(high / 2 - low / 2 < np.abs(middle) / 3, middle, 0).astype(values.dtype), True
