"""Slicing an array that is held in chunks, dense or sparse.

The structure of a sparse chunk is checked: SciPy's kernels trust it, and a bad index makes them crash Python.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from scalable_fa.algebra.rows.compact import sparse_rows
from scalable_fa.algebra.types import Array
from scalable_fa.engine.matrix import Box, Chunks


def is_sparse(values: Any) -> bool:
    return hasattr(values, "tocsr")


def dense(values: Any, dtype: DTypeLike) -> Array:
    """A sparse, masked or plain array as plain floats, with NaN for masked entries."""
    if is_sparse(values):
        values = as_csr(values).toarray()
    elif np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(dtype), np.nan)
    return np.asarray(values, dtype)


def edges_of(chunks: Chunks) -> tuple[Array, ...]:
    """Where chunks start and end along each axis: lengths (2, 3) have the edges 0, 2 and 5."""
    return tuple(np.cumsum((0, *sizes)) for sizes in chunks)


def overlapping(edges: Sequence[Array], box: Box) -> Iterator[tuple[int, ...]]:
    """The grid positions of the chunks that `box` touches."""
    spans = [
        [
            index
            for index in range(np.searchsorted(cuts, side.start, "right") - 1, np.searchsorted(cuts, side.stop))
            if cuts[index] < cuts[index + 1]
        ]
        for cuts, side in zip(edges, box, strict=True)
    ]
    return itertools.product(*spans)


def assemble(edges: Sequence[Array], box: Box, chunk: Callable[[tuple[int, ...]], Any]) -> Any:
    """The slices `box` of an array whose chunks come from `chunk(position)`.

    One chunk is held at a time. Slices that lie within one chunk are not copied.
    """
    positions = list(overlapping(edges, box))
    whole: Array | None = None
    strips: dict[int, list[Any]] = {}
    for position in positions:
        starts = [int(cuts[index]) for cuts, index in zip(edges, position, strict=True)]
        common = [
            (max(side.start, start), min(side.stop, int(cuts[index + 1])))
            for side, start, cuts, index in zip(box, starts, edges, position, strict=True)
        ]
        source = chunk(position)
        take = tuple(slice(low - start, high - start) for (low, high), start in zip(common, starts, strict=True))
        overlap = csr_slice(source, take) if is_sparse(source) else source[take]
        if len(positions) == 1:
            return overlap
        if is_sparse(overlap):
            strips.setdefault(position[0], []).append(overlap)
            continue
        if np.ma.isMaskedArray(overlap):
            overlap = dense(overlap, np.result_type(overlap.dtype, np.float32))
        if whole is None:
            whole = np.empty([side.stop - side.start for side in box], overlap.dtype)
        whole = whole.astype(np.result_type(whole, overlap), copy=False)
        put = tuple(slice(low - side.start, high - side.start) for (low, high), side in zip(common, box, strict=True))
        whole[put] = overlap
    if strips and whole is not None:
        raise TypeError("The Dask array mixes sparse and dense blocks. Make them all of one kind with map_blocks.")
    return scipy.sparse.block_array(list(strips.values()), format="csr") if strips else whole


class ChunkGrid:
    """Some or all of the chunks of an array, indexed as the whole array would be."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, edges: Any, positions: Any, chunks: Sequence[Any]
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.edges = [np.asarray(cuts) for cuts in edges]
        self.by_position = dict(zip(map(tuple, positions), chunks, strict=True))

    def __getitem__(self, box: Box) -> Any:
        return assemble(self.edges, box, self.by_position.__getitem__)


def damaged(what: str, fault: str) -> ValueError:
    """The error for a sparse matrix whose arrays contradict each other."""
    return ValueError(f"The sparse matrix of {what} is damaged: {fault}. Restore it, or make it again.")


def check_array_lengths(pointers: int, indices: int, data: int, rows: int, what: str) -> None:
    """Refuse the lengths of `indptr`, `indices` and `data`, unless they suit a CSR matrix of so many `rows`."""
    if pointers != rows + 1:
        raise damaged(what, f"indptr has {pointers:,} entries where its shape needs {rows + 1:,}")
    if indices != data:
        raise damaged(what, f"indices has {indices:,} entries and data has {data:,}")


def check_pointers(pointers: Array, entries: int, what: str) -> None:
    """Refuse all or a run of `indptr`, unless it rises within the stored `entries`."""
    if pointers.dtype.kind not in "iu":
        raise damaged(what, "indptr does not hold integers")
    if pointers[0] < 0 or pointers[-1] > entries or (pointers[1:] < pointers[:-1]).any():
        raise damaged(what, f"indptr does not rise from 0 to the {entries:,} stored entries")


def check_indices(indices: Array, length: int, what: str) -> None:
    """Refuse indices that lie outside an axis of this `length`."""
    if len(indices) and (indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= length):
        raise damaged(what, f"its indices are not all integers from 0 to {length - 1:,}")


def check_structure(matrix: Any, what: str, rows: slice = slice(None)) -> None:
    """Refuse a SciPy matrix that points outside itself. Of a CSR matrix, only the indices of some `rows` are read."""
    if not scipy.sparse.issparse(matrix):
        return
    if matrix.format == "coo":
        for indices, length in zip(matrix.coords, matrix.shape, strict=True):
            check_indices(indices, length, what)
    elif matrix.format in ("csr", "csc", "bsr"):
        shape = (1, *matrix.shape)[-2:]
        height, width = getattr(matrix, "blocksize", (1, 1))
        major, minor = shape[::-1] if matrix.format == "csc" else (shape[0] // height, shape[1] // width)
        check_array_lengths(len(matrix.indptr), len(matrix.indices), len(matrix.data), major, what)
        if matrix.indptr[0]:
            raise damaged(what, "indptr does not start at 0")
        start, stop, _ = (rows if matrix.format == "csr" and matrix.ndim == 2 else slice(None)).indices(major)
        pointers = matrix.indptr[start : stop + 1]
        check_pointers(pointers, len(matrix.indices), what)
        check_indices(matrix.indices[pointers[0] : pointers[-1]], minor, what)


def checked(matrix: Any, what: str) -> Any:
    """A matrix whose structure is sound, as it is."""
    check_structure(matrix, what)
    return matrix


def as_csr(matrix: Any, what: str = "the input", rows: slice = slice(None)) -> Any:
    """Any sparse matrix as a CSR array, of which all rows, or at least those given, are safe to use."""
    if getattr(matrix, "format", None) != "csr":
        check_structure(matrix, what)
        matrix = matrix.tocsr()
    check_structure(matrix, what, rows)
    return scipy.sparse.csr_array(matrix)


def csr_slice(matrix: Any, box: Box) -> Any:
    """Part of any sparse matrix as a CSR array that is safe to use. Whole rows of a CSR matrix are not copied."""
    table = as_csr(matrix, rows=box[0])
    whole_rows = table.ndim == 2 and box[1].indices(table.shape[1]) == (0, table.shape[1], 1)
    return sparse_rows(table, box[0]) if whole_rows else table[box]
