"""Where each column of the matrix came from, so that results get their labels back."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.units import same_units
from scalable_fa.data.reading import KeptReading

CELL_SIZE = "cell_size_from_bounds"  # an attribute of a coordinate
ANNOTATION = "annotation"  # one of a coordinate that is a column of an AnnData's `obs` or `var`: its name there
GRID_REFERENCES = ("grid_mapping", "cell_measures")  # attributes that are as true of a result as of its input


@dataclass(frozen=True)
class Field:
    """One variable: its feature dimensions, which are flattened in C order, and its attributes."""

    name: Hashable
    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    attrs: Mapping[Hashable, Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def units(self) -> str | None:
        """The variable's units, if it names any."""
        return str(self.attrs.get("units", "")).strip() or None

    def described(self, title: str, units: str | None) -> Field:
        """The field with the attributes of a result, which is another quantity on the same grid.

        In `title`, "{}" stands for what the variable is called.
        """
        subject = self.attrs.get("long_name") or self.name or "the feature"
        attrs = {key: self.attrs[key] for key in GRID_REFERENCES if key in self.attrs}
        return replace(self, attrs=attrs | description(title.format(subject), units))


def description(long_name: str, units: str | None) -> dict[Hashable, str]:
    """The attributes that say what a result is. Units that are not known are left out."""
    return {"long_name": long_name} | ({"units": units} if units else {})


@dataclass(frozen=True)
class Layout:
    """The features of an input. `coords` holds the coordinates that do not vary from sample to sample.

    Those marked `CELL_SIZE` were worked out from the input's bounds. They serve area weights, and label nothing.
    Nor do those marked `ANNOTATION`, the columns of an AnnData's `var` that `feature_weights` may name.
    """

    kind: Literal["array", "dataarray", "dataset"]
    fields: tuple[Field, ...]
    coords: xr.Dataset
    sample_dims: tuple[Hashable, ...]
    numbered: bool = False  # a DataFrame with pandas' default columns
    reading: KeptReading | None = None  # how the input was read, if there is anything to tell
    preprocess: tuple[str, ...] = ()  # the steps that a fit did to the values, which then have no units

    @classmethod
    def plain(cls, width: int, columns: pd.Index | None = None) -> Layout:
        """The layout of a matrix. pandas' default numbering of columns is no label."""
        if columns is None:
            return _unnamed(width)
        coords = {}
        if not (isinstance(columns, pd.RangeIndex) and columns.equals(pd.RangeIndex(width))):
            numeric = columns.dtype.kind in "iuf"
            coords["feature"] = np.asarray(columns) if numeric else np.array([str(name) for name in columns], object)
        fields = (Field(None, ("feature",), (width,), {}),)
        return cls("array", fields, xr.Dataset(coords=coords), ("sample",), not coords)

    @property
    def width(self) -> int:
        return sum(field.size for field in self.fields)

    def spans(self) -> Iterator[tuple[Field, slice]]:
        start = 0
        for field in self.fields:
            yield field, slice(start, start := start + field.size)

    def coords_of(self, field: Field) -> xr.Coordinates:
        hidden = [name for name, item in self.coords.variables.items() if serves_weights(item)]
        return self.coords.drop_dims(set(self.coords.dims) - set(field.dims)).drop_vars(hidden, errors="ignore").coords

    def column_labels(self) -> pd.Index | None:
        """The labels of a table's columns, or None if the features are not one labelled list."""
        if len(self.fields) == 1 and len(self.fields[0].dims) == 1:
            return self.coords.indexes.get(self.fields[0].dims[0])
        if self.kind == "dataset" and not any(field.dims for field in self.fields):
            return pd.Index([field.name for field in self.fields])
        return None

    def labels_against(self, others: pd.Index | None) -> pd.Index | None:
        """The column labels. Default numbers count as labels against the same numbers in another order."""
        numbers = pd.RangeIndex(self.width)
        if self.numbered and others is not None and is_permutation(numbers, others):
            return numbers
        return self.column_labels()

    def avoiding(self, taken: Collection[Hashable]) -> Layout:
        """The layout with other names for its dimensions and coordinates that a result needs for itself."""
        names = renaming([*self.coords.coords, *(dim for field in self.fields for dim in field.dims)], taken)
        fields = tuple(replace(field, dims=tuple(names.get(dim, dim) for dim in field.dims)) for field in self.fields)
        return replace(self, fields=fields, coords=renamed(self.coords, names))

    def described(self, title: str, units: Callable[[Field], str | None] = attrgetter("units")) -> Layout:
        """The layout for a result with this title and, for each variable, these units: by default its own."""
        kept = (unit if unit == "1" or not self.preprocess else None for unit in map(units, self.fields))
        return replace(
            self, fields=tuple(field.described(title, unit) for field, unit in zip(self.fields, kept, strict=True))
        )

    def name_of(self, column: int) -> str:
        """A feature's name, such as `A1`, `x3` or `sst[lat=2.5, lon=120.0]`."""
        if (labels := self.column_labels()) is not None:
            return str(labels[column])
        if self.kind == "array":
            return f"x{column}"
        field, span = next((field, span) for field, span in self.spans() if column < span.stop)
        position = dict(zip(field.dims, np.unravel_index(column - span.start, field.shape), strict=True))
        variables = self.coords.variables
        texts = [item for item in variables.values() if item.dims == ("row",) and item.dtype == object]
        if field.dims == ("row",) and texts and len(self.fields) == 1:  # a table whose rows are the features
            return str(texts[0].values[column])
        where = ", ".join(
            f"{dim}={variables[dim].values[at] if dim in variables else at!s}" for dim, at in position.items()
        )
        return f"{field.name or ''}[{where}]" if where else str(field.name)

    def feature_index(self, columns: Array | None = None) -> pd.Index:
        """A name for each feature, or for some."""
        columns = np.arange(self.width) if columns is None else columns
        labels = self.column_labels()
        return pd.Index(
            [self.name_of(int(column)) for column in columns] if labels is None else list(labels[columns]),
            name="feature",
            tupleize_cols=False,
        )

    def label(
        self,
        values: Any,
        dims: tuple[Hashable, ...],
        coords: Mapping[Any, Any] | None = None,
        attrs: bool = True,
    ) -> Any:
        """Values whose last axis is the features, as a DataArray or Dataset with `dims` in front."""
        labelled = {}
        for field, span in self.spans():
            columns = values[..., span]
            if isinstance(columns, da.Array):  # chunk by chunk, as Dask's reshape may rechunk
                lead = tuple(range(len(dims)))
                tail = range(len(dims), len(dims) + len(field.dims))  # Dask sorts these, so all are numbers
                columns = da.blockwise(
                    _unflatten,
                    (*lead, *tail),
                    columns,
                    (*lead, -1),
                    field.shape,
                    None,
                    concatenate=True,
                    new_axes=dict(zip(tail, field.shape, strict=True)),
                    meta=np.empty((0,) * (len(dims) + len(field.dims)), columns.dtype),
                )
            else:
                columns = _unflatten(columns, field.shape)
            array = xr.DataArray(
                columns, self.coords_of(field), (*dims, *field.dims), attrs=dict(field.attrs) if attrs else None
            )
            labelled[field.name] = array.assign_coords(coords or {})
            labelled[field.name].name = field.name
        return xr.Dataset(labelled) if self.kind == "dataset" else labelled[self.fields[0].name]

    def spread(self, field: Field, array: xr.DataArray) -> Array:
        """An array over some of a field's dimensions, as one value for each of its features."""
        return (
            array.variable.set_dims(dict(zip(field.dims, field.shape, strict=True)))
            .transpose(*field.dims)
            .values.ravel()
        )

    def units(self) -> set[str]:
        """The units of the variables, each in one spelling."""
        distinct: set[str] = set()
        for units in dict.fromkeys(str(field.attrs["units"]) for field in self.fields if "units" in field.attrs):
            if not any(same_units(units, other) for other in distinct):
                distinct.add(units)
        return distinct


def serves_weights(coordinate: xr.Variable) -> bool:
    """Whether a coordinate is kept only for the sake of `feature_weights`."""
    return CELL_SIZE in coordinate.attrs or ANNOTATION in coordinate.attrs


def is_permutation(first: pd.Index, second: pd.Index) -> bool:
    return len(first) == len(second) and first.is_unique and second.is_unique and bool(first.isin(second).all())


def renaming(names: Iterable[Hashable], taken: Collection[Hashable]) -> dict[Hashable, Hashable]:
    """A free name, such as `input_component`, for each that is taken."""
    names = list(names)

    def free(name: Hashable) -> Hashable:
        return free(f"input_{name}") if name in taken or name in names else name

    return {name: free(name) for name in names if name in taken}


def renamed(dataset: xr.Dataset, names: Mapping[Hashable, Hashable]) -> xr.Dataset:
    present = {old: new for old, new in names.items() if old in dataset.variables or old in dataset.dims}
    return dataset.rename(present) if present else dataset


def _unflatten(values: Array, shape: tuple[int, ...]) -> Array:
    return values.reshape((*values.shape[:-1], *shape))


@lru_cache(maxsize=16)
def _unnamed(width: int) -> Layout:
    """The layout of a bare matrix. It is shared, as making one takes longer than scoring a row."""
    return Layout("array", (Field(None, ("feature",), (width,), {}),), xr.Dataset(), ("sample",))
