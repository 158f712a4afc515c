"""Matrices one below another, and some rows and columns of one. Sparse ones stay sparse."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import CHUNK_BYTES, Source
from scalable_fa.engine.chunks import as_csr, csr_slice, dense, is_sparse, overlapping
from scalable_fa.engine.columns import GAP, take_columns
from scalable_fa.engine.matrix import INDEX_BYTES, Box, Part


class Held(Source):
    """A NumPy, SciPy or Dask matrix."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self.shape = matrix.shape
        self.dtype = np.dtype(np.float64) if np.ma.isMaskedArray(matrix) else matrix.dtype
        self.nnz = Part(matrix).entries
        self.in_memory = not isinstance(matrix, da.Array)
        self.excess_bytes = Part(matrix).chunk_bytes

    def read(self, box: Box) -> Any:
        if is_sparse(self.matrix):
            return csr_slice(self.matrix, box)
        values = self.matrix[box] if self.in_memory else self.matrix[box].compute(scheduler="synchronous")
        return as_csr(values) if is_sparse(values) else dense(values, self.dtype)


class _Composite(Source):
    """A matrix that is read from others."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        self.sources = [matrix if isinstance(matrix, Source) else Held(matrix) for matrix in matrices]
        self.dtype = np.result_type(*(source.dtype for source in self.sources))
        self.in_memory = all(source.in_memory for source in self.sources)
        self.excess_bytes = max(max(source.excess_bytes, Part(source).chunk_bytes) for source in self.sources)
        self.remote = next(filter(None, (source.remote for source in self.sources)), None)

    def inner(self) -> Sequence[Source]:
        return self.sources

    def check_metadata(self) -> None:
        for source in self.sources:
            source.check_metadata()


class Stack(_Composite):
    """Matrices of one width, one below another. It is sparse if all of them are."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        super().__init__(matrices)
        self.edges = np.cumsum([0, *(source.shape[0] for source in self.sources)])
        self.shape = (int(self.edges[-1]), self.sources[0].shape[1])
        entries = [source.nnz for source in self.sources]
        self.nnz = None if None in entries else sum(filter(None, entries))

    def read(self, box: Box) -> Any:
        rows, columns = box
        pieces = []
        for (number,) in overlapping([self.edges], (rows,)):
            start = int(self.edges[number])
            pieces.append(self.sources[number][max(rows.start - start, 0) : rows.stop - start, columns])
        return _below(pieces, self)


class Picked(_Composite):
    """Some `rows` and `columns` of a matrix, in any order; by default all. A column that is `GAP` reads as NaN."""

    def __init__(self, matrix: Any, rows: Array | None = None, columns: Array | None = None) -> None:
        super().__init__([matrix])
        (whole,) = self.sources
        self.rows = np.arange(whole.shape[0]) if rows is None else rows
        self.columns = np.arange(whole.shape[1]) if columns is None else columns
        self.shape = (len(self.rows), len(self.columns))
        gaps = int((self.columns == GAP).sum())
        if gaps and self.dtype.kind != "f":
            self.dtype = np.dtype(np.float64)
        row_bytes = whole.shape[1] * whole.dtype.itemsize
        if whole.nnz is not None:
            each = whole.nnz / max(whole.shape[0], 1)
            self.nnz = math.ceil(len(self.rows) * min(each + gaps, len(self.columns)))
            row_bytes = math.ceil(each * (whole.dtype.itemsize + INDEX_BYTES))
        self.step = max(CHUNK_BYTES // max(row_bytes, 1), 1)  # rows of the whole that are read at once
        self.step = max(whole.chunks[0]) if whole.chunks and len(whole.chunks[1]) == 1 else self.step
        self.excess_bytes = max(self.excess_bytes, min(self.step, whole.shape[0]) * row_bytes)

    def read(self, box: Box) -> Any:
        rows, back = np.unique(self.rows[box[0]], return_inverse=True)
        runs = np.split(rows, 1 + np.flatnonzero(np.diff(rows // self.step)))
        values = _below([self._run(run, self.columns[box[1]]) for run in runs], self)
        return values if (np.diff(back) == 1).all() else values[back]

    def _run(self, rows: Array, columns: Array) -> Any:
        (whole,) = self.sources
        values = whole[int(rows[0]) : int(rows[-1]) + 1, :]
        values = values if values.shape[0] == len(rows) else values[rows - rows[0]]
        return values if np.array_equal(columns, np.arange(whole.shape[1])) else take_columns(values, columns)

    def settings(self) -> list[int]:
        return [zlib.crc32(item.astype("<i8").tobytes()) for item in (self.rows, self.columns)]


class Transposed(_Composite):
    """A dense matrix that is stored with its samples as columns."""

    def __init__(self, matrix: Source) -> None:
        super().__init__([matrix])
        self.shape = matrix.shape[::-1]
        self.excess_bytes = matrix.excess_bytes

    def read(self, box: Box) -> Array:
        return self.sources[0].read(box[::-1]).T


def _below(pieces: list[Any], whole: Source) -> Any:
    """Runs of rows as one matrix, of the type of the `whole` that they are read for."""
    if whole.nnz is None:
        pieces = [dense(piece, whole.dtype) for piece in pieces]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    joined = pieces[0] if len(pieces) == 1 else scipy.sparse.vstack(pieces, format="csr")
    return joined.astype(whole.dtype, copy=False)
