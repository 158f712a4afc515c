"""Labels and attributes in the plain forms that files can hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.conventions import labels_of, plain_labels
from scalable_fa.data.layout import renamed
from scalable_fa.data.output.stream import text_runs


def storable(dataset: xr.Dataset) -> xr.Dataset:
    """A dataset with nothing that Zarr cannot hold, and no encoding left over from the input's file."""
    dataset = with_plain_labels(dataset)
    dataset.attrs = plain_attributes(dataset.attrs)
    for variable in dataset.variables.values():
        variable.attrs = plain_attributes(variable.attrs)
        if variable.attrs.get("bounds") not in dataset.variables:
            variable.attrs.pop("bounds", None)
    return dataset


def with_plain_labels(dataset: xr.Dataset) -> xr.Dataset:
    """A copy with text for names, plain arrays for coordinates, and no encoding."""
    dataset = dataset.reset_index(list(stacked_levels(dataset))).drop_encoding()
    names = [*dataset.variables, *dataset.dims]
    dataset = renamed(dataset, {name: str(name) for name in names if not isinstance(name, str)})
    return dataset.assign_coords(
        {
            name: _plain_coordinate(item.variable)
            for name, item in dataset.coords.items()
            if not isinstance(item.dtype, np.dtype) or item.dtype.kind in "OSU"
        }
    )


def stacked_levels(dataset: xr.Dataset) -> dict[Any, list[Any]]:
    """The levels of each dimension that has a MultiIndex."""
    return {
        dim: list(index.names) for dim, index in dataset.indexes.items() if dim in dataset.dims and index.nlevels > 1
    }


def is_lazy_text(variable: xr.Variable) -> bool:
    """Whether a variable is a Dask array of text labels, which may be far too large to hold."""
    if not (variable.chunks and variable.size and variable.ndim == 1 and variable.dtype == object):
        return False
    first = next((label for run in text_runs(variable.data) for label in run[pd.notna(run)][:1]), "")
    return isinstance(first, str | bytes)


def _as_text(labels: Array) -> Array:
    """Labels as `plain_labels` gives them if any is text, whether or not one of these is."""
    return plain_labels(pd.Index(["", *labels], dtype=object, tupleize_cols=False)).to_numpy()[1:]


def _plain_coordinate(variable: xr.Variable) -> xr.Variable:
    if is_lazy_text(variable):
        return variable.copy(data=variable.data.map_blocks(_as_text, meta=np.empty(0, object)))
    values = labels_of(variable).to_numpy().reshape(variable.shape)
    if not values.ndim and isinstance(values.item(), str):  # xarray would make one object a string of fixed width
        values = values.astype(np.dtypes.StringDType())
    return xr.Variable(variable.dims, values, variable.attrs)


def plain_attributes(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): plain(value) for key, value in attrs.items()}


def plain(value: Any) -> Any:
    """A value as JSON can hold it."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        value = value.tolist()
    if isinstance(value, Mapping):
        return plain_attributes(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)
