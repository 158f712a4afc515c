"""A result in the types that NetCDF-4 has, described by the CF conventions. Nothing here touches a file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import cftime
import dask.array as da
import numpy as np
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.cf.conventions import labels_of
from scalable_fa.data.output.storable import names_in, plain, with_plain_labels
from scalable_fa.data.output.stream import with_known_chunks

# Attributes that the library keeps for itself. They come with data that was read as HDF5.
RESERVED = ("_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates", "_nc3_strict", "_IsNetcdf4", "_SuperblockVersion")
RESERVED_BY_HDF5 = ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "_ARRAY_DIMENSIONS")
NOT_A_TIME = np.iinfo(np.int64).min


def named(array: Any) -> xr.Dataset:
    """A bare array as the variable "values", along "sample" and "feature" (or "feature_1", "feature_2", ...)."""
    if isinstance(array, da.Array):
        array = with_known_chunks(array)
    features = ["feature"] if array.ndim == 2 else [f"feature_{axis}" for axis in range(1, array.ndim)]
    return xr.Dataset({"values": (["sample", *features][: array.ndim], array)})


def encoded(dataset: xr.Dataset) -> tuple[dict[str, xr.Variable], dict[str, Any]]:
    """The variables and the global attributes to store. Numbers and text labels stay lazy; dates are computed."""
    dataset = with_plain_labels(dataset)
    if slashed := [name for name in {*dataset.variables, *dataset.dims} if "/" in str(name)]:
        raise ValueError(f"A name in NetCDF cannot contain '/'. Rename {listing(slashed)} first.")
    variables = {str(name): item.to_base_variable() for name, item in dataset.variables.items()}
    streamed = [
        name
        for name, item in variables.items()
        if item.dtype.kind in "biufc" or (name in dataset.coords and item.dtype == object)
    ]
    variables = {name: item if name in streamed else item.compute() for name, item in variables.items()}
    _share_time_units(variables)
    variables = {name: _encoded_variable(name, item) for name, item in variables.items()}
    attrs = _attributes(dataset.attrs)
    attrs.pop("coordinates", None)
    if unclaimed := _list_coordinates(dataset, variables):
        attrs["coordinates"] = " ".join(unclaimed)  # as xarray records them
    return variables, attrs


def _is_dates(variable: xr.Variable) -> bool:
    if variable.dtype == object and variable.size and not variable.chunks:
        return isinstance(variable.values.flat[0], cftime.datetime)
    return variable.dtype.kind == "M"


def _share_time_units(variables: dict[str, xr.Variable]) -> None:
    """CF reads the bounds of times in the units of the times."""
    for times in variables.values():
        bounds = variables.get(times.attrs.get("bounds", times.attrs.get("climatology", "")))
        if bounds is not None and _is_dates(times) and _is_dates(bounds):
            both = xr.Variable("time", np.concatenate([times.values.ravel(), bounds.values.ravel()]))
            units = xr.coders.CFDatetimeCoder().encode(both).attrs["units"]
            times.encoding = {"units": units}
            bounds.encoding = {"units": units}


def _encoded_variable(name: str, variable: xr.Variable) -> xr.Variable:
    kind = variable.dtype.kind
    if kind in "cV":
        raise ValueError(f"NetCDF cannot hold {name!r}, whose type is {variable.dtype}. Write to Zarr instead.")
    variable.attrs = _attributes(variable.attrs)
    if kind == "m" or _is_dates(variable):
        return _encoded_times(variable)
    if kind == "b":
        variable.attrs["dtype"] = "bool"  # by which xarray restores it from bytes
    if kind not in "biuf" and not variable.chunks:
        variable = variable.copy(data=_texts(variable))
    return variable


def _texts(variable: xr.Variable) -> np.ndarray:
    return np.array([str(label) for label in labels_of(variable)], object).reshape(variable.shape)


def _encoded_times(variable: xr.Variable) -> xr.Variable:
    for key in ("units", "calendar", "dtype", "_FillValue", "missing_value"):
        variable.attrs.pop(key, None)
    coder = xr.coders.CFTimedeltaCoder() if variable.dtype.kind == "m" else xr.coders.CFDatetimeCoder()
    numbers = coder.encode(variable)
    if (numbers.values == NOT_A_TIME).any():
        numbers.attrs["_FillValue"] = NOT_A_TIME
    return numbers


def _list_coordinates(dataset: xr.Dataset, variables: dict[str, xr.Variable]) -> list[str]:
    """Give each data variable its `coordinates` attribute, and return the coordinates that belong to none."""
    described = set()  # these have an attribute of their own that points to them
    for item in variables.values():
        for key in ("bounds", "climatology", "cell_measures", "grid_mapping"):
            names = names_in(key, item.attrs.get(key, ""))
            described.update(names[:1] if key == "grid_mapping" else names)
    auxiliary = [str(name) for name in dataset.coords if dataset[name].dims != (name,) and name not in described]
    if spaced := [name for name in auxiliary if len(name.split()) > 1]:
        raise ValueError(f"NetCDF lists coordinates with spaces between them. Rename {listing(spaced)} first.")
    claimed = set()
    for name in map(str, dataset.data_vars):
        own = [other for other in auxiliary if set(variables[other].dims) <= set(variables[name].dims)]
        if own and name not in described:
            variables[name].attrs["coordinates"] = " ".join(own)
            claimed.update(own)
    return [name for name in auxiliary if name not in claimed]


def _attributes(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    dropped = (*RESERVED, *RESERVED_BY_HDF5)
    return {str(key): _attribute(value) for key, value in attrs.items() if value is not None and key not in dropped}


def _attribute(value: Any) -> Any:
    """Text, a list of texts, or numbers of their own type. Anything else becomes JSON."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iuf" and value.ndim < 2:
        return value.astype(stored_type(value.dtype))
    value = plain(value.decode(errors="backslashreplace") if isinstance(value, bytes) else value)
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, str) for item in items):
        return value
    if all(isinstance(item, int | float) for item in items) and (numbers := np.array(value)).dtype != object:
        return numbers.astype(stored_type(numbers.dtype))
    return json.dumps(value)


def stored_type(dtype: np.dtype) -> np.dtype:
    """The nearest type of number that NetCDF has."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.int8) if dtype.kind == "b" else dtype.newbyteorder("=")
