"""The CF attributes of a result. Some of those that it inherits from its input are no longer true."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.data.formats.decoding import descriptive

SCALING = ("scale_factor", "add_offset", "_Unsigned")
REFERENCES = ("bounds", "climatology", "grid_mapping", "cell_measures", "ancillary_variables", "formula_terms")
GRID_AXES = ("projection_x_coordinate", "projection_y_coordinate", "grid_longitude", "grid_latitude")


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
