"""Which of a dataset's variables are measurements, and what a user should hear about the others."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.cf.conventions import is_named, is_position, is_time, named_in, time_dimensions
from scalable_fa.engine.system.doubts import doubt

BY_FILE = "differs_by_file"  # in the encoding of a coordinate that was a scalar in each of several files
DRIFT = "drift"  # in the encoding of a latitude or longitude that was taken as fixed: the most that it moved
ROUNDING = 5e-5  # degrees; float32 holds a longitude no better
MOST_DRIFT = 0.1  # of a cell, for a grid that counts as fixed
NO_UNITS = {"", "1", "-", "none", "n/a", "na", "unitless", "dimensionless", "flag", "category", "class", "code"}
ANCILLARY = re.compile(r"(status_flag|quality_flag| standard_error| number_of_observations| detection_minimum)$")
DATE_NAMES = {"date", "datesec", "datetime", "time", "timestamp", "yyyymm", "yyyymmdd", "yyyymmddhh"}
WHICH_WORDS = {
    *("level", "lev", "plev", "pressure", "height", "depth", "alt", "altitude", "elevation", "z"),
    *("member", "ensemble", "ens", "realization", "station", "site", "scenario", "experiment", "wavelength", "band"),
}


def measurements(dataset: xr.Dataset) -> list[Hashable]:
    """The data variables but for flags and ancillary variables, unless those were named or there is nothing else."""
    variables = {name: dataset.variables[name] for name in dataset.data_vars}
    flags = {name for name in variables if _is_flag(name, dataset)}
    helpers = {name: named_in(item, "ancillary_variables") for name, item in variables.items() if name not in flags}
    # Variables that list each other are equals.
    ancillary = {name for owner, names in helpers.items() for name in names if owner not in helpers.get(name, ())}
    left_out = {name for name in flags | ancillary if name in variables and not is_named(variables[name])}
    kept = [name for name in variables if name not in left_out]
    return kept if any(variables[name].ndim for name in kept) else list(variables)


def _is_flag(name: Hashable, dataset: xr.Dataset) -> bool:
    """Whether a variable holds codes, or only qualifies another."""
    variable = dataset.variables[name]
    attrs = variable.attrs
    checked = re.sub(r"^qc_|_qc$", "", str(name), flags=re.IGNORECASE)
    if checked != str(name) and checked in dataset.data_vars:
        return True
    if "flag_masks" in attrs or ANCILLARY.search(str(attrs.get("standard_name"))):
        return True
    if "flag_values" not in attrs and "flag_meanings" not in attrs:
        return False
    # A measurement may set a few values aside as codes, as a concentration of sea ice does for land.
    scaled = variable.encoding.get("scale_factor", attrs.get("scale_factor", 1)) != 1
    has_units = str(attrs.get("units", "")).strip().lower() not in NO_UNITS
    return bool(re.search("flag|qual|qc|mask", str(name).lower())) or not (scaled or has_units)


def numeric_dates(dataset: xr.Dataset, names: Sequence[Hashable], dims: Sequence[Hashable]) -> list[Hashable]:
    """Those of some variables that give the date of each sample as a number, such as 199912."""
    dates = [
        name
        for name in names
        if (item := dataset.variables[name]).ndim == 1
        and not is_named(item)
        and any(is_time(dataset, dim) for dim in dims)
        and (str(name).lower() in DATE_NAMES or " since " in str(item.attrs.get("units")))
    ]
    return dates if len(dates) < len(names) else []


def is_scalar_label(name: Hashable, variable: xr.Variable) -> bool:
    """Whether a scalar says which place, level or member of an ensemble the data is of."""
    attrs = variable.attrs
    words = re.findall(r"[a-z]+", f"{name} {attrs.get('standard_name', '')}".lower())
    placed = attrs.get("axis") in ("X", "Y", "Z", "E") or "positive" in attrs or "cf_role" in attrs
    return placed or is_position(name, variable) or not WHICH_WORDS.isdisjoint(words)


def with_fixed_grid(dataset: xr.Dataset) -> xr.Dataset:
    """Latitude and longitude that are stored at each time lose that dimension, if every cell stays in its place.

    To know that, they are streamed once, unless the first and last times already differ.
    """
    for dim in time_dimensions(dataset):
        stored = {name: dataset.variables[name] for name in _positions_along(dataset, dim)}
        fixed = {name: _as_fixed(item, dim) for name, item in stored.items() if item.size}
        if fixed and all(item is not None for item in fixed.values()):
            dataset = dataset.assign_coords(fixed)
    return dataset


def _positions_along(dataset: xr.Dataset, dim: Hashable) -> list[Hashable]:
    return [
        name
        for name in dataset.coords
        if dim in (item := dataset.variables[name]).dims
        and item.ndim > 1
        and item.dtype.kind in "iuf"
        and is_position(name, item)
    ]


def _as_fixed(variable: xr.Variable, dim: Hashable) -> xr.Variable | None:
    """A coordinate at its first time, or None if it ever moves by more than a small part of a cell."""
    first = variable.isel({dim: 0}).compute()
    # A list of stations has no cells.
    steps = [np.abs(np.diff(first.values, axis=axis)) for axis in range(first.ndim) if first.ndim > 1]
    cell = max((np.nanmedian(step) for step in steps if np.isfinite(step).any()), default=0)
    lazy = variable if variable.chunks else variable.chunk({dim: max(1, 2**20 // first.size)})
    for times in (variable.isel({dim: -1}), lazy):
        distance = abs(times - first).fillna(0).where(times.isnull() == first.isnull(), np.inf)
        drift = float(distance.max())
        if drift > max(ROUNDING, MOST_DRIFT * cell):
            return None
    first.encoding[DRIFT] = drift
    return first


def doubts_about_variables(
    dataset: xr.Dataset,
    fitted: Sequence[Hashable],
    dims: Sequence[Hashable],
    misshapen: Sequence[Hashable],
    dates: Sequence[Hashable],
) -> list[str]:
    """Warnings about variables that are not `fitted`, and about features that are not the same in all samples.

    Files of different levels or places raise a doubt.
    """
    doubts = []
    variables = dataset.variables
    if lost := [name for name in misshapen if variables[name].ndim or is_named(variables[name])]:
        doubts.append(
            f"The variables {listing(lost)} are left out, as they lack the sample dimensions {listing(dims)}. "
            "Name the variables to fit, or other sample dimensions with dim=."
        )
    if dates:
        doubts.append(
            f"The variables {listing(dates)} look like dates, so they label the samples and are left out. "
            "Name the variables to fit, to have them in or to end this warning."
        )
    used = dataset[list(fitted)]
    moving = [name for dim in time_dimensions(used) if dim in dims for name in _positions_along(used, dim)]
    # Where places are samples too, each sample may lie anywhere.
    if any(set(variables[name].dims) - set(dims) for name in moving):
        doubts.append(
            f"The coordinates {listing(moving)} change with time, so a feature is a cell of a moving grid, not a "
            "place. For patterns of places, regrid the data first."
        )
    drifts = {name: variables[name].encoding.get(DRIFT, 0) for name in used.coords}
    if drifting := [name for name, drift in drifts.items() if drift > ROUNDING]:
        doubts.append(
            f"The coordinates {listing(drifting)} change with time by up to {max(drifts.values()):.2g} degrees. That "
            "is under a tenth of a cell, so those of the first time are used throughout."
        )
    mixed = [name for name in used.coords if variables[name].encoding.get(BY_FILE)]
    text = (
        f"The files differ in the scalar coordinates {listing(mixed)}, and are read as one series. If they hold "
        "different things, open them separately; if not, drop those coordinates."
    )
    if any(is_scalar_label(name, variables[name]) for name in mixed):
        doubt("levels", text)
    elif mixed:
        doubts.append(text)
    return doubts
