"""AnnData: a matrix of observations by named variables, dense or sparse, as an object or in an HDF5 or Zarr group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.decoding import decoded
from scalable_fa.data.formats.source import Source, check_loadable, lazily
from scalable_fa.data.reading import Reading
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.engine.budget.sizes import check_fits, check_lengths
from scalable_fa.engine.chunks import check_array_lengths, check_indices, check_pointers, damaged
from scalable_fa.engine.matrix import Box
from scalable_fa.engine.system.doubts import doubt
from scalable_fa.engine.system.settings import setting


class CompressedRows(Source):
    """A sparse matrix that is stored as three arrays, of which a box reads only its own rows' share."""

    def __init__(self, data: Source, indices: Source, pointers: Source, shape: tuple[int, ...], name: str) -> None:
        if len(shape) != 2 or any(array.ndim != 1 for array in (data, indices, pointers)):
            raise damaged(name, "its shape needs two axes, and its data, indices and indptr one")
        check_lengths(shape, name)
        check_array_lengths(pointers.shape[0], indices.shape[0], data.shape[0], shape[0], name)
        self.name = name
        self.data = data
        self.indices = indices
        self.pointers = pointers
        self.shape = shape
        self.dtype = data.dtype
        self.nnz = data.shape[0]

    def read(self, box: Box) -> Any:
        rows, columns = box
        pointers = self.pointers[(slice(rows.start, rows.stop + 1),)]
        check_pointers(pointers, self.data.shape[0], self.name)
        first, last = int(pointers[0]), int(pointers[-1])
        if (rows.start == 0 and first != 0) or (rows.stop == self.shape[0] and last != self.nnz):
            raise damaged(self.name, f"indptr does not run from 0 to the {self.nnz:,} stored entries")
        what = f"Reading the {last - first:,} entries in rows {rows.start} to {rows.stop} of {self.name}"
        check_fits((last - first) * (self.dtype.itemsize + self.indices.dtype.itemsize), what, "Check its indptr")
        entries = (slice(first, last),)
        indices = self.indices[entries]
        check_indices(indices, self.shape[1], self.name)
        arrays = (self.data[entries], indices, pointers - pointers[0])
        matrix = scipy.sparse.csr_array(arrays, shape=(rows.stop - rows.start, self.shape[1]))
        return matrix if columns == slice(0, self.shape[1]) else matrix[:, columns]

    def inner(self) -> Sequence[Source]:
        return [self.data, self.indices, self.pointers]

    def check_metadata(self) -> None:
        """Zero is usual among counts and column numbers, but a whole chunk of it is not."""
        for array in () if setting("allow_absent_chunks") else self.inner():
            if absent := array.absent():
                doubt(
                    "absent_chunks",
                    f"{array.describe_absent(absent)}, so the sparse matrix is incomplete. Finish the store, or copy "
                    "it again.",
                )


class CompressedColumns(Source):
    """A sparse matrix that is stored by columns. Any row needs all of it, so it is turned round in memory."""

    def __init__(self, transposed: CompressedRows, path: str) -> None:
        self.transposed = transposed
        self.path = path
        self.shape = transposed.shape[::-1]
        self.dtype = transposed.dtype
        self.nnz = transposed.nnz

    @cached_property
    def _rows(self) -> Any:
        size = 2 * self.transposed.data.shape[0] * (self.dtype.itemsize + 8)
        require_memory(size, f"Reading the CSC matrix of {shown(self.path)} by rows", "Store it as CSR")
        return self.transposed[:, :].T.tocsr()

    def read(self, box: Box) -> Any:
        return self._rows[box]

    def inner(self) -> Sequence[Source]:
        return [self.transposed]

    def check_metadata(self) -> None:
        self.transposed.check_metadata()


def is_anndata(group: Any) -> bool:
    """Whether a group of a store is an AnnData."""
    if "encoding-type" in group.attrs or not hasattr(group, "keys"):
        return group.attrs.get("encoding-type") == "anndata"
    # Version 0.7 marks only its tables.
    return all(name in group and group[name].attrs.get("encoding-type") == "dataframe" for name in ("obs", "var"))


def open_anndata(group: Any, path: str, reading: Reading, source_of: Callable[[Any], Source]) -> xr.Dataset:
    """`X`, or the layers that are named, along `obs` and `var`. `source_of` reads one array of the group."""
    places = {"X": "X"} if "X" in group else {}
    places |= {name: f"layers/{name}" for name in (group["layers"] if "layers" in group else ())}  # noqa: SIM401
    wanted: Sequence[str] = reading.variables or ["X"]
    if unknown := [name for name in wanted if name not in places]:
        raise ValueError(f"{shown(path)} has no {unknown[0]!r}. Name one of these as the variable: {listing(places)}.")
    matrices = {name: decoded(stored_matrix(group[places[name]], path, source_of), {}, reading) for name in wanted}
    coords = {dim: _names(group[dim], path) for dim in ("obs", "var")}
    labelled = (len(coords["obs"]), len(coords["var"]))
    for name, source in matrices.items():
        if source.shape != labelled:
            raise ValueError(
                f"{shown(path)} is damaged: {name!r} has the shape {source.shape}, but its names give {labelled}. "
                "Write it again."
            )
    return xr.Dataset({name: (("obs", "var"), lazily(source)) for name, source in matrices.items()}, coords)


def stored_matrix(node: Any, path: str, source_of: Callable[[Any], Source]) -> Source:
    """A dense array, or the group that holds a sparse one."""
    kind = node.attrs.get("encoding-type")
    if kind not in ("csr_matrix", "csc_matrix"):
        return source_of(node)
    data, indices, pointers = (source_of(node[name]) for name in ("data", "indices", "indptr"))
    shape = tuple(map(int, node.attrs["shape"]))
    if kind == "csr_matrix":
        return CompressedRows(data, indices, pointers, shape, shown(path))
    return CompressedColumns(CompressedRows(data, indices, pointers, shape[::-1], shown(path)), path)


def _names(frame: Any, path: str) -> np.ndarray:
    """The index of a stored table."""
    if "_index" not in frame.attrs:
        raise ValueError(
            f"{shown(path)} is in AnnData's format from before 0.7. Read it with anndata and write it again."
        )
    index = frame[frame.attrs["_index"]]
    if index.attrs.get("encoding-type") == "categorical":
        check_loadable(index["codes"].shape, index["codes"].chunks, str, f"the names in {shown(path)}")
        return np.append(_texts(index["categories"], path), "")[index["codes"][:]]
    return _texts(index, path)


def _texts(node: Any, path: str) -> np.ndarray:
    values = node["values"] if str(node.attrs.get("encoding-type")).startswith("nullable") else node
    check_loadable(values.shape, values.chunks, str, f"the names in {shown(path)}")
    return np.array([name.decode() if isinstance(name, bytes) else str(name) for name in values[:]], object)
