"""Sparse matrices whose structure is checked. SciPy's kernels trust it, and a bad index makes them crash Python."""

from __future__ import annotations

from typing import Any

import scipy.sparse

from scalable_fa.algebra.types import Array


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
