"""Batches of cells or rows as one input: files, AnnData objects or arrays. It has every gene that any batch has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.align.names import are_names, find_names, match_names
from scalable_fa.data.align.selection import locate
from scalable_fa.data.files.concatenation import Files
from scalable_fa.data.formats.cells import CELL_DIMS, find_matrix, is_cells
from scalable_fa.data.formats.objects import Annotated, as_part, is_anndata_object, is_raw
from scalable_fa.data.formats.source import lazily, source_of
from scalable_fa.data.formats.stacks import Picked, Stack
from scalable_fa.data.formats.tables.padding import models_features
from scalable_fa.data.formats.windows import take
from scalable_fa.data.reading import Selection
from scalable_fa.engine.chunks import is_sparse
from scalable_fa.engine.columns import GAP


def _new_columns(names: Sequence[pd.Index]) -> dict[int, Array]:
    """For each later batch that has names which no earlier one has, its number and those columns.

    One that shares no name has another kind of names, which `match_names` refuses.
    """
    seen = names[0]
    found = {}
    for number, own in enumerate(names[1:], 1):
        if are_names(seen) and are_names(own):
            new = np.flatnonzero(find_names(own, seen) == GAP)
            if 0 < len(new) < len(own):
                found[number] = new
                seen = seen.append(own[new])
    return found


def stacked(matrices: Mapping[str, Any], names: Sequence[pd.Index | None], wanted: pd.Index | None = None) -> Any:
    """Matrices one below another, by what they are called.

    Those whose columns have `names` get the `wanted` columns, with gaps for any that they lack.
    """
    first_label, first = next(iter(matrices.items()))
    if len(matrices) == 1:
        return first
    pieces: list[Any] = []
    for (label, matrix), own in zip(matrices.items(), names, strict=True):
        if own is not None and wanted is not None and are_names(own) and are_names(wanted):
            needed = wanted.isin(models_features())
            order = match_names(wanted, own, needed if needed.any() else ~needed, "the joined input", label)
            order = np.where(order < 0, GAP, order)
            in_order = np.array_equal(order, np.arange(matrix.shape[1]))
            pieces.append(matrix if in_order else Picked(matrix, columns=order))
        elif matrix.shape[1] == (width := first.shape[1] if wanted is None else len(wanted)):
            pieces.append(matrix)
        else:
            raise ValueError(
                f"Cannot join {label}, which has {matrix.shape[1]} features, to {first_label}, which has "
                f"{width}. Give each the same features as its columns."
            )
    return Stack(pieces)


def are_batches(files: Files) -> bool:
    """Whether files hold cells that go one below another, and not different genes of the same cells."""
    first, *others = files.values()
    if not all(is_cells(item) and set(item.data_vars) == set(first.data_vars) for item in files.values()):
        return False
    same_cells = all(first.get_index("obs").equals(item.get_index("obs")) for item in others)
    return not (others and same_cells and not first.get_index("var").isin(others[0].get_index("var")).any())


def join_batches(files: Files) -> xr.Dataset:
    """Files that `are_batches`, in their order. Cells may share a barcode, and keep the annotations that all have."""
    first, *others = files.values()
    if not others:
        return first
    batches = list(files.values())
    new = _new_columns([item.get_index("var") for item in batches])
    along = {"obs": batches, "var": [first, *(batches[number].isel(var=columns) for number, columns in new.items())]}
    coords = {}
    for key, item in first.coords.variables.items():
        pieces = along.get(str(item.dims[0]), []) if item.ndim == 1 else []
        if len(pieces) < 2:
            coords[key] = item
        elif all(key in piece.coords and piece[key].dims == item.dims for piece in pieces):
            coords[key] = xr.Variable.concat([each.variables[key].to_base_variable() for each in pieces], item.dims[0])
    names = [item.indexes.get("var") for item in batches]
    wanted = pd.Index(coords["var"].values) if "var" in coords else None
    variables: dict[Any, Any] = {}
    for name in first.data_vars:
        joined = stacked({shown(path): source_of(item[name].data) for path, item in files.items()}, names, wanted)
        chunked = all(source.chunks for source in joined.sources)  # which Dask keeps
        values = da.concatenate(list(map(lazily, joined.sources))) if chunked else lazily(joined)
        variables[name] = (CELL_DIMS, values, {}, first[name].encoding)
    return xr.Dataset(variables, coords)


def in_one_order(files: Files, concat_dim: str | None) -> Files:
    """Files in which names that the first has along a dimension, in another order, are in the first's."""
    first = next(iter(files.values()))
    named = {dim: index for dim, index in first.indexes.items() if dim in first.dims and are_names(index)}

    def ordered(dataset: xr.Dataset) -> xr.Dataset:
        places = {}
        for dim, index in named.items():
            own = dataset.indexes.get(dim, index)
            if dim != concat_dim and len(own) == len(index) and own.is_unique and not own.equals(index):
                found = own.get_indexer(index)
                if index.is_unique and (found >= 0).all():
                    places[dim] = found
        return take(dataset, places) if places else dataset

    return {path: ordered(dataset) for path, dataset in files.items()}


def is_list_of_matrices(data: Any) -> bool:
    """Whether a value is a list of dense or sparse matrices in memory."""
    if not (isinstance(data, list | tuple) and data):
        return False
    return all((isinstance(item, np.ndarray) or is_sparse(item)) and item.ndim == 2 for item in data)


def join_matrices(matrices: Sequence[Any]) -> Any:
    """A list of matrices as one, with no copy."""
    sources = {f"item {number} of the list": as_part(item).source for number, item in enumerate(matrices)}
    return stacked(sources, [None] * len(sources))


def holds_anndata(data: Any) -> bool:
    """Whether a value is an AnnData, its `raw`, or a list of those."""
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(is_anndata_object(item) or is_raw(item) for item in items)


@dataclass(frozen=True, eq=False)
class Cells(Annotated):
    """One matrix of some AnnData objects, one below another, and any `rows` and `columns` that are chosen of it."""

    members: tuple[Any, ...]
    layer: str = "X"
    rows: Array | None = None
    columns: Array | None = None

    @classmethod
    def of(cls, data: Any) -> Cells:
        """Those of a value that `holds_anndata`."""
        items = tuple(data) if isinstance(data, list | tuple) else (data,)
        return cls(items, "raw" if all(map(is_raw, items)) else "X")

    def reading(self, layers: Sequence[str]) -> Cells:
        """The same cells, with the matrix that is named, if one is."""
        if len(layers) > 1:
            raise ValueError(f"An AnnData in memory is read one layer at a time, not {listing(layers)}. Pass its file.")
        return replace(self, layer=layers[0]) if layers and layers[0] != self.layer else self

    def selecting(self, sel: Selection) -> Cells:
        """The cells and genes that a selection names, by their annotations or by "obs" and "var" for their names."""
        if not sel:
            return self
        coords: dict[str, Any] = {}
        for dim, frame in (("var", self.var), ("obs", self.obs)):
            coords |= {name: (dim, np.asarray(frame[name])) for name in sel if name in frame.columns}
            coords[dim] = np.asarray(frame.index)
        if absent := [name for name in sel if name.partition(".")[0] not in coords and name not in coords]:
            raise ValueError(
                f"There is no column {absent[0]!r} to select by. obs has: {listing(self.obs.columns)}; var has: "
                f"{listing(self.var.columns)}."
            )
        places = locate(xr.Dataset(coords=coords), sel)
        rows = _within(self.rows, places.get("obs"))
        return replace(self, rows=rows, columns=_within(self.columns, places.get("var")))

    @cached_property
    def _matrices(self) -> list[tuple[Any, pd.DataFrame]]:
        return [_matrix_of(member, self.layer) for member in self.members]

    @cached_property
    def X(self) -> Any:
        sources = {f"item {number} of the list": matrix for number, (matrix, _) in enumerate(self._matrices)}
        whole = stacked(sources, [var.index for _, var in self._matrices], self._genes.index)
        return whole if self.rows is None and self.columns is None else Picked(whole, self.rows, self.columns)

    @cached_property
    def obs(self) -> pd.DataFrame:
        frames = [(member._adata if is_raw(member) else member).obs for member in self.members]
        whole = frames[0] if len(frames) == 1 else pd.concat(frames, join="inner")
        return whole if self.rows is None else whole.iloc[self.rows]

    @cached_property
    def _genes(self) -> pd.DataFrame:
        frames = [var for _, var in self._matrices]
        new = _new_columns([frame.index for frame in frames])
        later = [frames[number].iloc[columns] for number, columns in new.items()]
        return pd.concat([frames[0], *later], join="inner") if later else frames[0]

    @cached_property
    def var(self) -> pd.DataFrame:
        return self._genes if self.columns is None else self._genes.iloc[self.columns]


def _within(earlier: Array | None, places: Any) -> Array | None:
    """Places among those that were chosen `earlier`, as places in the whole. None stands for all."""
    if places is None:
        return earlier
    return np.atleast_1d(places if earlier is None else earlier[places])


def _matrix_of(cells: Any, name: str) -> tuple[Any, pd.DataFrame]:
    """A matrix of an AnnData or of its `raw`, unread, and the table that describes its columns."""
    if is_raw(cells):
        return as_part(cells.X).source, cells.var
    path = find_matrix(name, filter(None, cells.layers), cells.obsm, cells.raw is not None, "The AnnData")
    group, _, key = path.partition("/")
    if group == "obsm":
        matrix = cells.obsm[key]
        columns = matrix.columns if isinstance(matrix, pd.DataFrame) else pd.RangeIndex(matrix.shape[-1])
        return as_part(matrix).source, pd.DataFrame(index=columns)
    if group == "layers":
        return as_part(cells.layers[key]).source, cells.var
    if cells.isbacked and cells.is_view:  # whose own X would be read whole
        parent = cells._adata_ref
        matrix, var = _matrix_of(parent, path)
        rows = np.atleast_1d(np.arange(parent.n_obs)[cells._oidx])
        if group == "raw":
            return Picked(matrix, rows), var
        return Picked(matrix, rows, np.atleast_1d(np.arange(parent.n_vars)[cells._vidx])), cells.var
    if group == "raw":
        return _matrix_of(cells.raw, name)
    if (matrix := cells.X) is None:
        raise ValueError("The AnnData has no X. Name one of its layers with open_data(..., variables=...).")
    return as_part(matrix).source, cells.var
