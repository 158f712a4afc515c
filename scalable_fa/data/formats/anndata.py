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
from scalable_fa.data.formats.cells import (
    CELL_DIMS,
    Column,
    cells_dataset,
    find_matrix,
    read_texts,
    sliceable,
    variable_name,
)
from scalable_fa.data.formats.decoding import decoded
from scalable_fa.data.formats.source import Source, check_loadable
from scalable_fa.data.reading import Reading
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.engine.budget.sizes import check_fits, check_lengths
from scalable_fa.engine.chunks import check_array_lengths, check_indices, check_pointers, damaged
from scalable_fa.engine.matrix import Box
from scalable_fa.engine.system.doubts import doubt
from scalable_fa.engine.system.settings import setting

WITHIN_ANNDATA = ("X|raw", "raw/X|(?:layers|obsm)/[^/]+")  # the paths of its matrices: one level down, and two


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


def open_anndata(
    group: Any, path: str, reading: Reading, source_of: Callable[[Any], Source], inner: str = ""
) -> xr.Dataset:
    """`X`, the matrix at the path `inner`, or those that are named. `source_of` reads one array of the group."""
    layers, embeddings = (list(group[name]) if name in group else [] for name in ("layers", "obsm"))
    has_raw = "raw/X" in group
    places = {}
    for name in [inner] if inner else reading.variables or ["X"]:
        place = find_matrix(name, layers, embeddings, has_raw, shown(path))
        if place not in group:
            raise ValueError(f"{shown(path)} has no 'X'. Name one of its layers as the variable: {listing(layers)}.")
        places[variable_name(name)] = place
    tables = {"raw/var" if place == "raw/X" else None if "obsm/" in place else "var" for place in places.values()}
    if len(tables) > 1:
        raise ValueError(f"{listing(places)} of {shown(path)} have different features. Name only one of them.")
    frames = {dim: group[table] for dim, table in zip(CELL_DIMS, ("obs", *tables), strict=True) if table}
    names = {dim: stored_names(frame, path) for dim, frame in frames.items()}
    matrices = {name: decoded(stored_matrix(group[at], path, source_of), {}, reading) for name, at in places.items()}
    return cells_dataset(matrices, names, {dim: _columns(frame, source_of) for dim, frame in frames.items()}, path)


def stored_matrix(node: Any, path: str, source_of: Callable[[Any], Source]) -> Source:
    """A dense array, or the group that holds a sparse one."""
    kind = node.attrs.get("encoding-type")
    if kind not in ("csr_matrix", "csc_matrix"):
        if hasattr(node, "keys"):
            raise ValueError(f"{node.name!r} in {shown(path)} is not a matrix. Read it with anndata, and pass that.")
        return source_of(node)
    data, indices, pointers = (source_of(node[name]) for name in ("data", "indices", "indptr"))
    shape = tuple(map(int, node.attrs["shape"]))
    if kind == "csr_matrix":
        return CompressedRows(data, indices, pointers, shape, shown(path))
    return CompressedColumns(CompressedRows(data, indices, pointers, shape[::-1], shown(path)), path)


def stored_names(frame: Any, path: str) -> np.ndarray:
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
    return read_texts(node["values"] if str(node.attrs.get("encoding-type")).startswith("nullable") else node, path)


def _columns(frame: Any, source_of: Callable[[Any], Source]) -> dict[str, Source]:
    """The columns of a stored table, unread. Those in an encoding that is not known are left out."""

    def array(node: Any, name: str) -> Any:
        if (found := node.get(name)) is None:
            return None
        return array(found, "values") if hasattr(found, "keys") else sliceable(found, source_of)

    columns: dict[str, Source] = {}
    for name in map(str, frame.attrs.get("column-order", ())):
        node = frame.get(name)
        if hasattr(node, "shape"):
            listed = frame.get("__categories")  # where version 0.7 keeps them
            columns[name] = Column(sliceable(node, source_of), None if listed is None else array(listed, name))
        elif node is not None and "codes" in node:
            columns[name] = Column(array(node, "codes"), array(node, "categories"))
        elif node is not None and "values" in node:
            columns[name] = Column(array(node, "values"), mask=array(node, "mask"))
    return columns
