"""What the CF conventions say about a dataset: which variables are data, which dimension is time, where latitude is."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

LATITUDE_NAMES = {"lat", "latitude", "lats", "nav_lat", "xlat", "tlat", "lat_rho"}
LATITUDE_UNITS = {"degrees_north", "degree_north", "degree_n", "degrees_n", "degreen", "degreesn"}
TIME_NAMES = {"time", "t", "times", "date", "datetime", "valid_time", "time_counter"}


def listing(names: Iterable[Any]) -> str:
    texts = [repr(name.item() if isinstance(name, np.generic) else name) for name in names]
    return ", ".join(texts[:12]) + (", ..." if len(texts) > 12 else "") or "none"


def supporting(dataset: xr.Dataset) -> set[Hashable]:
    """The variables that describe others: bounds and grid mappings."""
    names: set[Hashable] = set()
    for name, variable in dataset.variables.items():
        for key in ("bounds", "climatology", "grid_mapping"):
            names.update(str(variable.attrs.get(key, variable.encoding.get(key, ""))).replace(":", " ").split())
        if str(name).endswith(("_bnds", "_bounds")) or "grid_mapping_name" in variable.attrs:
            names.add(name)
    return names & set(dataset.data_vars)


def choose_variables(dataset: xr.Dataset, wanted: Sequence[Hashable]) -> xr.Dataset:
    """The wanted variables, or all that are data. A latitude stored as a variable becomes a coordinate."""
    for name in wanted:
        if name not in dataset.data_vars:
            names = (name for name in dataset.data_vars if name not in supporting(dataset))
            raise ValueError(f"There is no variable {name!r}. The variables are: {listing(names)}.")
    grids = [
        name
        for name, item in dataset.data_vars.items()
        if name not in wanted and item.ndim == 2 and is_latitude(name, item)
    ]
    dataset = dataset.set_coords(
        [name for name in grids if not any(is_time(dataset, dim) for dim in dataset[name].dims)]
    )
    return dataset[list(dict.fromkeys(wanted))] if wanted else dataset.drop_vars(supporting(dataset))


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
