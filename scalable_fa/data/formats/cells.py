"""Cells by genes in any format, as a Dataset along `obs` and `var` whose annotations are coordinates.

An annotation is a column of AnnData's `obs` or `var`. It serves as weights, a selection or folds, and labels no result.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.source import Source, check_loadable, lazily
from scalable_fa.data.layout import ANNOTATION
from scalable_fa.engine.matrix import Box

CELL_DIMS = ("obs", "var")
OF_CELLS = "scalable_fa_cells"  # in the encoding of a variable


def is_cells(data: Any) -> bool:
    """Whether a value is a Dataset that `cells_dataset` gave, or a part of one."""
    return isinstance(data, xr.Dataset) and {data.variables[name].encoding.get(OF_CELLS) for name in data} == {True}


def made_unique(names: pd.Index) -> pd.Index:
    """Names whose repeats end in "-1", "-2" and so on, as after AnnData's `var_names_make_unique`."""
    if names.is_unique:
        return names
    taken = set(names)
    counts: dict[str, int] = {}
    unique = names.to_numpy(object, copy=True)
    for at in np.flatnonzero(names.duplicated()):
        name = unique[at]
        while unique[at] in taken:
            counts[name] = counts.get(name, 0) + 1
            unique[at] = f"{name}-{counts[name]}"
        taken.add(unique[at])
    return pd.Index(unique)


def find_matrix(name: str, layers: Iterable[str], embeddings: Iterable[str], has_raw: bool, what: str) -> str:
    """The path within an AnnData, such as "layers/counts", of the matrix that a name or a path stands for.

    As in scanpy, `X` stands in for `raw` where there is none.
    """
    places = {"X": "X"} | {key: f"layers/{key}" for key in layers}
    others = {key: f"obsm/{key}" for key in embeddings} | {"raw": "raw/X" if has_raw else "X"}
    paths = {path: path for path in (*places.values(), *others.values())}
    known = {path.replace("/", "."): path for path in paths} | paths | others | places
    if name not in known:
        choices = [*places, *(path for path in others.values() if path != "X")]
        raise ValueError(
            f"{what} has no layer {name!r}. Name one of {listing(choices)} with open_data(..., variables=...) (--var)."
        )
    return known[name]


def variable_name(path: str) -> str:
    """The name, with no slash, of the variable that holds a matrix. `find_matrix` leads back from it."""
    return "raw" if path == "raw/X" else path.removeprefix("layers/").replace("/", ".")


class Column(Source):
    """A stored annotation: numbers, text or the codes of `categories`, which are missing where a `mask` says so."""

    def __init__(self, values: Any, categories: Any = None, mask: Any = None) -> None:
        self.values = values
        self.categories = categories
        self.mask = mask
        self.shape = values.shape
        self.dtype = np.dtype((values if categories is None else categories).dtype)
        if self.dtype.kind not in "biuf":
            self.dtype = np.dtype(object)
        elif categories is not None or mask is not None:
            self.dtype = np.dtype(np.float64)

    def read(self, box: Box) -> Array:
        values = self.values[box]
        absent = None if self.mask is None else self.mask[box]
        if self.categories is not None:
            absent = values < 0
            values = np.append(self._plain(self.categories[(slice(None),)]), 0)[values]
        else:
            values = self._plain(values)
        return values if absent is None else np.where(absent, np.nan, values)

    def _plain(self, values: Array) -> Array:
        return as_texts(values) if self.dtype == object else np.asarray(values, self.dtype)

    def inner(self) -> Sequence[Source]:
        return [array for array in (self.values, self.categories, self.mask) if isinstance(array, Source)]


def sliceable(node: Any, source_of: Any) -> Any:
    """An array of a store, in a form that can be read after the store is closed."""
    return node if isinstance(node, zarr.Array) else source_of(node)


def as_texts(values: Iterable[Any]) -> Array:
    """Stored names as strings."""
    return np.array(
        [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in values], object
    )


def read_texts(node: Any, path: str) -> Array:
    """A whole stored array of names."""
    check_loadable(node.shape, node.chunks, str, f"the names in {shown(path)}")
    return as_texts(node[:])


def cells_dataset(
    matrices: Mapping[str, Source], names: Mapping[str, Array], columns: Mapping[str, Mapping[str, Source]], path: str
) -> xr.Dataset:
    """Matrices of one shape, with any `names` and annotations that they have along each dimension."""
    first = next(iter(matrices.values()))
    sizes = {dim: len(names[dim]) if dim in names else first.shape[-1] for dim in CELL_DIMS}
    for name, source in matrices.items():
        if source.shape != (labelled := tuple(sizes.values())):
            raise ValueError(
                f"{shown(path)} is damaged: {name!r} has the shape {source.shape}, but its names give {labelled}. "
                "Write it again."
            )
    coords: dict[str, Any] = dict(names)
    for dim, own in columns.items():
        for name, column in own.items():
            key = name
            while key in (*CELL_DIMS, *coords, *matrices):
                key = f"{dim}_{key}"
            if column.shape == (sizes[dim],) and sizes[dim]:
                coords[key] = (dim, lazily(column), {ANNOTATION: name})
    variables: dict[str, Any] = {
        name: (CELL_DIMS, lazily(source), {}, {OF_CELLS: True}) for name, source in matrices.items()
    }
    return xr.Dataset(variables, coords)


def annotations_in(data: xr.Dataset | xr.DataArray, dim: str | None = None) -> dict[Any, str]:
    """For each coordinate that is an annotation, along `dim` if that is given, the name of its column."""
    return {
        key: item.attrs[ANNOTATION]
        for key, item in data.coords.variables.items()
        if ANNOTATION in item.attrs and (dim is None or item.dims == (dim,))
    }


def possible_weights(columns: Mapping[Any, Any], dim: str) -> dict[str, xr.Variable]:
    """Those annotations of the features that could weigh them, as the coordinates in which a model keeps them."""
    numeric = [(name, column) for name, column in columns.items() if column.dtype.kind in "biuf"]
    return {
        f"annotation_{number}": xr.Variable(dim, as_numbers(column), {ANNOTATION: str(name)})
        for number, (name, column) in enumerate(numeric)
    }


def as_numbers(column: Any) -> Array:
    """A Series or a DataArray as floats, with NaN for whatever is missing."""
    return column.to_numpy(float, na_value=np.nan) if isinstance(column, pd.Series) else np.asarray(column, float)


def without_annotations(dataset: xr.Dataset) -> xr.Dataset:
    """A dataset that has, of its annotations, only the `possible_weights`."""
    if not (every := annotations_in(dataset)):
        return dataset
    of_genes = {name: dataset[key] for key, name in annotations_in(dataset, "var").items()}
    return dataset.drop_vars(every).assign_coords(possible_weights(of_genes, "var"))
