"""Labels and attributes in the plain forms that files can hold, and the CF attributes that are true of a result."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.conventions import labels_of, plain_labels
from scalable_fa.data.formats.decoding import descriptive
from scalable_fa.data.layout import renamed
from scalable_fa.data.output.stream import text_runs

SCALING = ("scale_factor", "add_offset", "_Unsigned")
REFERENCES = ("bounds", "climatology", "grid_mapping", "cell_measures", "ancillary_variables", "formula_terms")
GRID_AXES = ("projection_x_coordinate", "projection_y_coordinate", "grid_longitude", "grid_latitude")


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


def without_stale_attributes(dataset: xr.Dataset) -> xr.Dataset:
    """A copy whose attributes name only variables that it has, and make no reader unpack or mask its values."""
    dataset = dataset.copy()
    present = {str(name) for name in dataset.variables}
    coordinates: set[str] = set()
    for variable in dataset.variables.values():
        if not _holds_stored_values(variable):
            _forget_storage(variable)
        attrs = dict(variable.attrs)
        coordinates.update(str(attrs.pop("coordinates", "")).split())
        for key in REFERENCES:
            # xarray's decode_coords="all" moves these to the encoding.
            if kept := _resolved(key, str(attrs.get(key, variable.encoding.get(key, ""))), present):
                attrs[key] = kept
            else:
                attrs.pop(key, None)
        variable.attrs = attrs
    _link_grid_mapping(dataset)
    return dataset.set_coords([name for name in dataset.data_vars if name in coordinates])


def _holds_stored_values(variable: xr.Variable) -> bool:
    """Whether the values are integers, or a file's own and not yet unpacked, so that packing and ranges apply."""
    encoding = variable.encoding
    return variable.dtype.kind != "f" or ("dtype" in encoding and not set(SCALING) & set(encoding))


def _forget_storage(variable: xr.Variable) -> None:
    """Drop packing and ranges, in place. A value that was declared to be a gap stays one."""
    declared = (np.ravel(variable.attrs.get(key, ())) for key in ("_FillValue", "missing_value"))
    fills = [fill for values in declared if values.dtype.kind in "iuf" for fill in values.astype(variable.dtype)]
    if fills and not isinstance(variable, xr.IndexVariable):
        variable.data = np.where(np.isin(variable.data, fills), np.nan, variable.data)
    variable.attrs = descriptive(variable.attrs)
    variable.attrs.pop("actual_range", None)


def _resolved(key: str, text: str, present: Collection[str]) -> str:
    """The entries of a reference whose variables are all present. An entry is "name" or "label: name ..."."""
    entries = [entry.strip() for entry in re.split(r"\s+(?=\S+:)", text)] if ":" in text else text.split()
    kept = [entry for entry in entries if all(name in present for name in names_in(key, entry))]
    return "" if key == "formula_terms" and kept != entries else " ".join(kept)


def names_in(key: str, text: Any) -> list[str]:
    """The variables that a reference names. Only in a grid mapping is the label before a colon one of them."""
    return re.sub(":" if key == "grid_mapping" else r"\S+:", " ", str(text)).split()


def _link_grid_mapping(dataset: xr.Dataset) -> None:
    """Point the variables on a projected grid to its only mapping, if they have lost the input's attributes."""
    mappings = [name for name, item in dataset.variables.items() if "grid_mapping_name" in item.attrs]
    axes = [item for item in dataset.coords.values() if str(item.attrs.get("standard_name")) in GRID_AXES]
    grid = {dim for item in axes for dim in item.dims}
    if len(mappings) == 1 and grid:
        for name in dataset.data_vars:
            if grid <= set(dataset.variables[name].dims):
                dataset.variables[name].attrs.setdefault("grid_mapping", str(mappings[0]))
