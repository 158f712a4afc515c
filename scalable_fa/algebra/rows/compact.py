"""Rows in the form in which they are kept between sweeps, and in which sparse rows are worked on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from scalable_fa.algebra.kernels.intake import column_ranges, shifted_columns
from scalable_fa.algebra.kernels.sparse import DROPPED, SPARSE, sort_columns, sparse_column_sums
from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Panel, is_out_of_range, select_columns
from scalable_fa.algebra.types import Array

# A sparse column that is filled beyond this share is multiplied faster as a dense one. Below it, its mean is small
# beside its deviation, so that centring it after a product cancels no digits.
DENSE_FROM = 1 / 5


@dataclass(frozen=True)
class Compact:
    """A panel that takes less room and less work, and loses nothing but masked columns.

    Attributes
    ----------
    dense : (n, C), the values of `columns` less `shift`, in the type that they were stored in
    columns, shift : (C)
    sparse_part : (n, D), a CSR array of the other columns of sparse rows. If it is None, they are all gaps.
    width, dtype : those of the panel
    finite : whether the values that are held are known to be finite
    index, weights : as in a `Panel`
    baseline : what is still to be taken from dense rows, if the panel is of their anomalies
    compiled : whether work on these rows is done by the compiled kernels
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
    compiled: bool = False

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
    def of(
        cls,
        table: Any,
        dtype: np.dtype,
        index: Array,
        weights: Array | None,
        masked: Array | None = None,
        compiled: bool = False,
    ) -> Compact:
        """A dense table without its empty columns, or a sparse one split by how full its columns are.

        Any `masked` columns are left out, and come back as gaps, or as zeros in sparse rows.
        """
        width = table.shape[1]
        wanted = np.ones(width, bool) if masked is None else ~masked
        if scipy.sparse.issparse(table):
            columns, dense, sparse_part = _split(table, weights, wanted, compiled)
            _, dense, shift, finite = _shifted(dense, None, compiled)
            finite = finite and bool(np.isfinite(sparse_part.data).all())
        else:
            columns, dense, shift, finite = _shifted(table, wanted, compiled)
            sparse_part = None
        return cls(dense, columns, shift, sparse_part, width, dtype, finite, index, weights, compiled=compiled)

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
        sparse_part = None if self.sparse_part is None else sparse_rows(self.sparse_part, rows)
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, dense=self.dense[rows], sparse_part=sparse_part, index=index, weights=weights)

    def weighted(self) -> Compact:
        """The rows that count: a weight of zero is the same as leaving the row out."""
        return self if self.weights is None else self.take(self.weights > 0)

    def select(self, columns: Array) -> Compact:
        """Some rising columns, as a narrower panel. It must have no `baseline`."""
        held = np.flatnonzero(np.isin(self.columns, columns, kind="table"))
        return replace(
            self,
            dense=select_columns(self.dense, held),
            columns=columns.searchsorted(self.columns[held]),
            shift=self.shift[held],
            sparse_part=None if self.sparse_part is None else self.sparse_part[:, columns],
            width=len(columns),
        )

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


def sparse_rows(table: Any, rows: Array | slice) -> Any:
    """Some rows of a CSR array. Those of a plain slice share its memory, where SciPy would copy them."""
    if not isinstance(rows, slice) or rows.step not in (None, 1):
        return table[rows]
    start, stop, _ = rows.indices(table.shape[0])
    pointers = table.indptr[start : max(start, stop) + 1]
    view = scipy.sparse.csr_array((len(pointers) - 1, table.shape[1]), dtype=table.dtype)
    view.data = table.data[pointers[0] : pointers[-1]]
    view.indices = table.indices[pointers[0] : pointers[-1]]
    view.indptr = pointers - pointers[0]
    return view


def _split(table: Any, weights: Array | None, wanted: Array, compiled: bool) -> tuple[Array, Array, Any]:
    """The well filled columns among the `wanted` ones of a CSR array, their values, and the array of the others."""
    size = table.shape[0]
    if not table.has_canonical_format:
        table = table.copy()
        table.sum_duplicates()
    if not wanted.all():
        table = sort_columns(table, np.where(wanted, SPARSE, DROPPED), compiled=compiled)[1]
    filled = np.zeros(len(wanted), bool)
    for each in [np.ones(size)] if weights is None else [np.ones(size), weights]:
        with np.errstate(over="ignore", invalid="ignore"):
            filled |= sparse_column_sums(table, each, compiled=compiled)[0] > DENSE_FROM * each.sum()
    columns = np.flatnonzero(filled)
    if not len(columns):
        return columns, np.empty((size, 0), table.dtype), table
    return columns, *sort_columns(table, np.where(filled, filled.cumsum() - 1, SPARSE), compiled=compiled)


def _shifted(table: Array, wanted: Array | None, compiled: bool) -> tuple[Array, Array, Array, bool]:
    """The columns that are held of a dense table, their values less a shift, that shift, and whether all is finite.

    Held are all columns, or those `wanted` ones that are not gaps from end to end. Values outside a valid range stay,
    since they are counted.
    """
    held = np.ones(table.shape[1], bool) if wanted is None else wanted.copy()
    ranges = np.zeros((2, len(held)))
    if table.dtype.kind == "f" and table.size:
        floats = table.astype(np.float32) if table.itemsize < 4 else table
        ranges, varies = column_ranges(floats, compiled=compiled)
        if wanted is not None:
            held &= varies | ~np.isnan(table[0]) | is_out_of_range(floats[0])
    columns = np.flatnonzero(held)
    ranges = ranges[:, columns].astype(float)
    finite = bool(np.isfinite(ranges).all())
    shift = np.zeros(len(columns), table.dtype)
    if table.dtype.kind != "f" or table.itemsize < 4:
        return columns, np.ascontiguousarray(select_columns(table, columns)), shift, finite
    if finite:
        shift[:] = _exact_shift(*ranges)
    if held.all() and not shift.any():
        return columns, np.ascontiguousarray(table), shift, finite
    return columns, shifted_columns(table, columns, shift, compiled=compiled), shift, finite


def _exact_shift(low: Array, high: Array) -> Array:
    """What can be subtracted with no rounding from columns of these ranges, and takes away any large mean.

    The difference of two floats within a factor of 2 is exact: Sterbenz (1974), Floating-Point Computation. A column
    that spreads farther than that has a mean that is no larger than its range.
    """
    middle = low / 2 + high / 2
    return np.where(high / 2 - low / 2 < np.abs(middle) / 3, middle, 0)
