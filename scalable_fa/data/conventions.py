"""What the CF conventions say about a dataset: which variables are data, which dimension is time, where latitude is."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.locations import shown

LATITUDE_NAMES = {"lat", "latitude", "lats", "nav_lat", "xlat", "tlat", "lat_rho"}
LATITUDE_UNITS = {"degrees_north", "degree_north", "degree_n", "degrees_n", "degreen", "degreesn"}
LONGITUDE_NAMES = {"lon", "long", "longitude", "lons", "nav_lon", "xlong", "tlong", "tlon", "lon_rho"}
LONGITUDE_UNITS = {"degrees_east", "degree_east", "degree_e", "degrees_e", "degreee", "degreese"}
TIME_NAMES = {"time", "t", "times", "date", "datetime", "valid_time", "time_counter"}


def plain_labels(labels: pd.Index) -> pd.Index:
    """Labels as they are stored and compared: numbers, times in UTC, or else text."""
    if isinstance(labels, pd.MultiIndex):
        return pd.MultiIndex.from_arrays([plain_labels(labels.get_level_values(at)) for at in range(labels.nlevels)])
    if isinstance(labels, pd.CategoricalIndex) or labels.dtype == object:
        if any(isinstance(label, cftime.datetime) for label in labels[:1]):
            return labels
        labels = pd.Index(list(labels), tupleize_cols=False)
    if isinstance(labels, pd.DatetimeIndex):
        return labels.tz_convert(None) if labels.tz else labels
    if labels.dtype.kind in "biufcm":
        return labels if isinstance(labels.dtype, np.dtype) else pd.Index(labels.to_numpy())
    texts = (label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label) for label in labels)
    return pd.Index(list(texts), dtype=object).where(~labels.isna(), "")


def labels_of(variable: xr.Variable) -> pd.Index:
    """A coordinate's plain labels, flattened."""
    values = variable.to_index() if variable.ndim == 1 else pd.Index(variable.values.ravel(), tupleize_cols=False)
    return plain_labels(values)


def supporting(dataset: xr.Dataset) -> set[Hashable]:
    """The variables that describe others: bounds and grid mappings."""
    names: set[Hashable] = set()
    for name, variable in dataset.variables.items():
        for key in ("bounds", "climatology", "grid_mapping"):
            names.update(str(variable.attrs.get(key, variable.encoding.get(key, ""))).replace(":", " ").split())
        vertices = str(name).endswith(("_bnds", "_bounds")) and variable.ndim > 1 and variable.shape[-1] in (2, 4)
        if vertices or "grid_mapping_name" in variable.attrs:
            names.add(name)
    return names & set(dataset.data_vars)


def check_variables(datasets: Sequence[xr.Dataset], wanted: Sequence[Hashable]) -> None:
    for name in wanted:
        if not any(name in dataset.data_vars for dataset in datasets):
            names = dict.fromkeys(key for item in datasets for key in item.drop_vars(supporting(item)).data_vars)
            raise ValueError(f"There is no variable {name!r}. The variables are: {listing(names)}.")


def choose_variables(dataset: xr.Dataset, wanted: Sequence[Hashable]) -> xr.Dataset:
    """The wanted variables, or all that are data. A grid's latitude and longitude become coordinates."""
    dataset = dataset.set_coords([name for name in dataset.data_vars if name not in wanted and _is_grid(dataset, name)])
    return dataset[list(dict.fromkeys(wanted))] if wanted else dataset.drop_vars(supporting(dataset))


def _is_grid(dataset: xr.Dataset, name: Hashable) -> bool:
    item = dataset[name]
    if not _is_position(name, item) or any(is_time(dataset, dim) for dim in item.dims):
        return False
    # In a table, whose variables all have one dimension, a latitude is a column like any other.
    spanned = any(set(item.dims) < set(other.dims) for other in dataset.data_vars.values())
    return item.ndim == 2 or (item.ndim == 1 and spanned)


def with_time_steps(datasets: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Files that each hold one time, as a scalar coordinate, with that as a dimension."""
    first = next(iter(datasets.values()))
    times = [
        name
        for name in first.coords
        if is_time(first, name)
        and all(name in item.coords and not item[name].ndim for item in datasets.values())
        and any(item[name].values != first[name].values for item in datasets.values())
    ]
    if not times or any(is_time(first, dim) for dim in first.dims):
        return datasets
    dim = "time" if "time" in times else times[0]

    def stepped(dataset: xr.Dataset) -> xr.Dataset:
        grid = [name for name, item in dataset.data_vars.items() if item.ndim and _is_position(name, item)]
        others = {name: dataset[name].variable.set_dims([dim]) for name in times if name != dim}
        return dataset.set_coords(grid).expand_dims([dim]).assign_coords(others)

    return {path: stepped(dataset) for path, dataset in datasets.items()}


def _is_position(name: Hashable, variable: Any) -> bool:
    return is_latitude(name, variable) or is_longitude(name, variable)


def is_longitude(name: Hashable, variable: Any) -> bool:
    attrs = variable.attrs
    return (
        attrs.get("standard_name") == "longitude"
        or str(attrs.get("units")).lower() in LONGITUDE_UNITS
        or str(name).lower() in LONGITUDE_NAMES
    )


def is_latitude(name: Hashable, variable: Any) -> bool:
    attrs = variable.attrs
    return (
        attrs.get("standard_name") == "latitude"
        or str(attrs.get("units")).lower() in LATITUDE_UNITS
        or str(name).lower() in LATITUDE_NAMES
    )


def is_time(dataset: xr.Dataset, dim: Hashable) -> bool:
    if str(dim).lower() in TIME_NAMES:
        return True
    if dim not in dataset.coords:
        return False
    coordinate = dataset[dim]
    dated = coordinate.dtype.kind == "M" or isinstance(dataset.indexes.get(dim), xr.CFTimeIndex)
    attrs = coordinate.attrs
    return (
        dated
        or attrs.get("axis") == "T"
        or attrs.get("standard_name") == "time"
        or " since " in str(attrs.get("units"))
    )


def sample_dimensions(dataset: xr.Dataset, dim: Hashable | Sequence[Hashable] | None) -> tuple[Hashable, ...]:
    """The named dimensions; by default time, or else the first of two."""
    dims = list(dict.fromkeys(name for variable in dataset.data_vars.values() for name in variable.dims))
    if dim is not None:
        named = tuple(dict.fromkeys(dim)) if isinstance(dim, list | tuple) else (dim,)
        for name in named or (dim,):
            if name not in dims:
                raise ValueError(f"There is no dimension {name!r}. The dimensions are: {listing(dims)}.")
        return named
    times = [name for name in dims if is_time(dataset, name)]
    if len(times) > 1:
        times = [name for name in times if str(name).lower() == "time"] or times
    if len(times) == 1:
        return (times[0],)
    widest = max(dataset.data_vars.values(), key=lambda variable: variable.ndim)
    if not times and (widest.ndim == 2 or len(dims) == 1):
        return (widest.dims[0],)
    cause = "Several dimensions look like time" if times else "There is no time dimension to take as the samples"
    raise ValueError(f"{cause}. Name the sample dimensions with dim= (or --dim), from: {listing(dims)}.")


def with_times(decode: Callable[..., xr.Dataset]) -> xr.Dataset:
    """Times that have no place in a calendar, such as "months since", stay numbers."""
    with warnings.catch_warnings():
        # Neither is a fault: a year 1 is often written "1-1-1", and every fill value is a gap.
        warnings.filterwarnings("ignore", "Ambiguous reference date|variable .* has multiple fill values")
        try:
            return decode()
        except (ValueError, OverflowError) as error:
            if isinstance(error, ValueError) and "unable to decode time" not in str(error):
                raise
            return decode(decode_times=False)


def refuse_groups(path: str, groups: list[str], remedy: str) -> None:
    if groups:
        raise ValueError(f"{shown(path)} has no variables, only the groups {listing(sorted(groups))}. {remedy}.")
