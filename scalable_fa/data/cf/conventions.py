"""What the CF conventions say about a dataset: which variables are data, which dimension is time, where latitude is."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.addresses import shown
from scalable_fa.data.cf.bounds import Intervals, are_instants, bounds_name, with_intervals
from scalable_fa.engine.system.quiet import ignoring

LATITUDE_NAMES = {"lat", "latitude", "lats", "nav_lat", "xlat", "tlat", "lat_rho"}
LATITUDE_UNITS = {"degrees_north", "degree_north", "degree_n", "degrees_n", "degreen", "degreesn"}
LONGITUDE_NAMES = {"lon", "long", "longitude", "lons", "nav_lon", "xlong", "tlong", "tlon", "lon_rho"}
LONGITUDE_UNITS = {"degrees_east", "degree_east", "degree_e", "degrees_e", "degreee", "degreese"}
TIME_NAMES = {"time", "t", "times", "date", "datetime", "valid_time", "time_counter"}
TIME_ZONE = "time_zone"  # an attribute of dates that are held in UTC: the zone in which they were given
NAMED = "named_by_user"  # in a variable's encoding, which survives selection and is not written to files


def plain_labels(labels: pd.Index) -> pd.Index:
    """Labels as they are stored and compared: numbers, times in UTC, or else text."""
    if isinstance(labels, pd.MultiIndex):
        return pd.MultiIndex.from_arrays([plain_labels(labels.get_level_values(at)) for at in range(labels.nlevels)])
    if labels.dtype == object and labels.inferred_type == "string":
        return labels.rename(None)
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


def with_zone(labels: pd.Index, attrs: Mapping[Any, Any]) -> pd.Index:
    """Dates in the zone that their attributes name, if any, in which their months and hours are counted."""
    if TIME_ZONE not in attrs or not isinstance(labels, pd.DatetimeIndex) or labels.tz:
        return labels
    return labels.tz_localize("UTC").tz_convert(attrs[TIME_ZONE])


def labels_of(variable: xr.Variable) -> pd.Index:
    """A coordinate's plain labels, flattened."""
    values = variable.to_index() if variable.ndim == 1 else pd.Index(variable.values.ravel(), tupleize_cols=False)
    return plain_labels(values)


def named_in(variable: Any, *keys: str) -> list[str]:
    """The names that some attributes of a variable refer to. In "area: cell_area", the first word is only a role."""
    names = []
    for key in keys:
        text = str(variable.attrs.get(key, variable.encoding.get(key, "")))
        text = re.sub(r"\w+\s*:", " ", text) if key == "cell_measures" else text
        names += re.findall(r"[^\s:,]+", text)
    return names


def is_named(variable: Any) -> bool:
    """Whether the user asked for this variable by name, which makes it data whatever its attributes say."""
    return bool(variable.encoding.get(NAMED))


def supporting(dataset: xr.Dataset) -> set[Hashable]:
    """The variables that describe the grid of others: bounds, grid mappings and cell measures."""
    names: set[Hashable] = set()
    for name, variable in dataset.variables.items():
        names.update(set(named_in(variable, "bounds", "climatology", "grid_mapping", "cell_measures")) - {name})
        vertices = str(name).endswith(("_bnds", "_bounds")) and variable.ndim > 1 and variable.shape[-1] in (2, 4)
        if vertices or "grid_mapping_name" in variable.attrs:
            names.add(name)
    return {name for name in names if name in dataset.data_vars and not is_named(dataset.variables[name])}


def check_variables(datasets: Sequence[xr.Dataset], wanted: Sequence[Hashable]) -> None:
    for name in wanted:
        if not any(name in dataset.data_vars for dataset in datasets):
            names = dict.fromkeys(key for item in datasets for key in item.drop_vars(supporting(item)).data_vars)
            raise ValueError(f"There is no variable {name!r}. The variables are: {listing(names)}.")


def choose_variables(dataset: xr.Dataset, wanted: Sequence[Hashable]) -> xr.Dataset:
    """The wanted variables, or all that are data, with whatever describes their grid as coordinates.

    That is their latitude and longitude, grid mapping and cell measures, and the bounds of all but time, which
    remembers its own as `Intervals`.
    """
    dataset = dataset.copy()
    for name in wanted:
        dataset.variables[name].encoding[NAMED] = True
    support = supporting(dataset)
    dataset = dataset.set_coords([name for name in dataset.data_vars if _is_grid(dataset, name)])
    chosen = dataset[list(dict.fromkeys(wanted))] if wanted else dataset.drop_vars(support - set(dataset.coords))
    return _with_time_bounds(dataset, chosen.assign_coords(_grid_descriptions(dataset, chosen)))


def _with_time_bounds(dataset: xr.Dataset, chosen: xr.Dataset) -> xr.Dataset:
    """The `chosen` part of a dataset, in which each time has the intervals that its bounds in `dataset` give."""
    for name in list(chosen.coords):
        time = chosen.variables[name]
        bounds = dataset.variables.get(bounds_name(time) or f"{name}_bnds")
        if bounds is None or bounds.size != 2 * time.size or not set(time.dims) < set(bounds.dims):
            continue
        if not (time.size and holds_dates(time) and bounds.dtype.kind == time.dtype.kind):
            continue
        dates = np.ravel(time.values)
        timed = [item.variable for item in chosen.data_vars.values() if set(time.dims) <= set(item.dims)]
        if are_instants(timed):
            pairs = np.stack([dates, dates], axis=1)
        else:
            pairs = _read_dates(bounds.transpose(*time.dims, ...), dates)
        chosen = with_intervals(chosen, name, Intervals.of(dates, pairs.reshape(-1, 2)))
    return chosen


def _read_dates(bounds: xr.Variable, dates: np.ndarray) -> np.ndarray:
    """The values of some bounds; or the `dates` twice, if the bounds hold numbers that are no dates."""
    try:
        with ignoring("Ambiguous reference date|Unable to decode time axis into full"):
            return bounds.compute(scheduler="sync").values
    except (ValueError, OverflowError):
        return np.stack([dates, dates], axis=1)


def _grid_descriptions(dataset: xr.Dataset, chosen: xr.Dataset) -> dict[Hashable, xr.Variable]:
    """The grid mappings, cell measures and bounds in `dataset` that belong to the `chosen` part of it."""
    times = [dim for dim in chosen.dims if is_time(chosen, dim) and chosen.sizes[dim]]
    # xarray's own joins repeat bounds and grid mappings at every time.
    once = dict.fromkeys(times, 0)
    variables = dataset.variables
    found: dict[Hashable, xr.Variable] = {}
    for owner, item in chosen.variables.items():
        fixed = named_in(item, "grid_mapping")
        if owner in chosen.coords and not is_time(chosen, owner) and (not set(times) & set(item.dims)):
            fixed += [*named_in(item, "bounds"), f"{owner}_bnds", f"{owner}_bounds"]
        found |= {name: variables[name].isel(once, missing_dims="ignore") for name in fixed if name in variables}
        found |= {name: variables[name] for name in named_in(item, "cell_measures") if name in variables}
    return {name: item for name, item in found.items() if name not in chosen.variables}


def _is_grid(dataset: xr.Dataset, name: Hashable) -> bool:
    item = dataset.variables[name]
    if is_named(item) or not is_position(name, item):
        return False
    others = [dataset.variables[key] for key in dataset.data_vars if not is_position(key, dataset.variables[key])]
    if any(is_time(dataset, dim) for dim in item.dims):
        return item.ndim > 1 and any(set(item.dims) <= set(other.dims) for other in others)
    # In a table, whose variables all have one dimension, a latitude is a column like any other.
    spanned = any(set(item.dims) < set(other.dims) for other in others)
    return item.ndim == 2 or (item.ndim == 1 and spanned)


def is_position(name: Hashable, variable: Any) -> bool:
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


def holds_dates(variable: xr.Variable) -> bool:
    """Whether a variable's values are decoded dates, of any calendar. Nothing is read from a file."""
    if variable.dtype != object:
        return variable.dtype.kind == "M"
    if " since " in str(variable.encoding.get("units")):
        return True
    small = variable.chunks is None and variable.ndim <= 1 and variable.size > 0
    return small and isinstance(variable[(0,) * variable.ndim].values.item(), cftime.datetime)


def dates_along(dataset: xr.Dataset, dim: Hashable) -> list[Hashable]:
    """The variables that give a date for each step of a dimension. Those that claim to be the time come first."""
    names = [name for name, item in dataset.variables.items() if item.dims == (dim,) and holds_dates(item)]
    return sorted(names, key=lambda name: not _is_the_time(name, dataset.variables[name]))


def _is_the_time(name: Hashable, variable: xr.Variable) -> bool:
    return str(name).lower() == "time" or variable.attrs.get("standard_name") == "time"


def time_dimensions(dataset: xr.Dataset) -> list[Hashable]:
    """The dimensions of the data that are time, or else those along which an auxiliary coordinate is."""
    dims = dict.fromkeys(dim for name in dataset.data_vars for dim in dataset.variables[name].dims)
    return [dim for dim in dims if is_time(dataset, dim)] or [
        dim for dim in dims if any(_is_the_time(name, dataset.variables[name]) for name in dates_along(dataset, dim))
    ]


def sample_dimensions(dataset: xr.Dataset, dim: Hashable | Sequence[Hashable] | None) -> tuple[Hashable, ...]:
    """The named dimensions; by default time, or else the first of two, or "sample", or the only one with dates."""
    dims = list(dict.fromkeys(name for variable in dataset.data_vars.values() for name in variable.dims))
    if dim is not None:
        named = tuple(dict.fromkeys(dim)) if isinstance(dim, list | tuple) else (dim,)
        for name in named or (dim,):
            if name not in dims:
                raise ValueError(f"There is no dimension {name!r}. The dimensions are: {listing(dims)}.")
        return named
    times = time_dimensions(dataset)
    if len(times) > 1:
        times = [name for name in times if str(name).lower() == "time"] or times
    if len(times) == 1:
        return (times[0],)
    widest = max(dataset.data_vars.values(), key=lambda variable: variable.ndim)
    if not times and (widest.ndim == 2 or len(dims) == 1):
        return (widest.dims[0],)
    if not times and "sample" in dims:
        return ("sample",)
    dated = [name for name in dims if dates_along(dataset, name)]
    if not times and len(dated) == 1:
        return (dated[0],)
    cause = "Several dimensions look like time" if times else "There is no time dimension to take as the samples"
    raise ValueError(f"{cause}. Name the sample dimensions with dim= (or --dim), from: {listing(dims)}.")


def with_times(decode: Callable[..., xr.Dataset]) -> xr.Dataset:
    """Times that have no place in a calendar, such as "months since", stay numbers."""
    # None is a fault: a year 1 is often written "1-1-1", every fill value is a gap, and cftime holds any year.
    with ignoring("Ambiguous reference date|variable .* has multiple fill values|Unable to decode time axis into full"):
        try:
            return decode()
        except (ValueError, OverflowError) as error:
            if isinstance(error, ValueError) and "unable to decode time" not in str(error):
                raise
            return decode(decode_times=False)


def refuse_groups(path: str, groups: list[str], remedy: str) -> None:
    if groups:
        raise ValueError(f"{shown(path)} has no variables, only the groups {listing(sorted(groups))}. {remedy}.")
