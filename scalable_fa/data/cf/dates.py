"""Dates as labels of the samples, wherever a file keeps them and in whatever type."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import cftime
import dask
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.data.addresses import shown
from scalable_fa.data.cf.bounds import INTERVALS, Intervals, with_intervals
from scalable_fa.data.cf.conventions import dates_along, holds_dates, is_named, time_dimensions, with_times

WRITTEN_DATE = re.compile(r"\d{4}-\d\d-\d\d[_T ]\d\d:\d\d:\d\d")  # WRF writes "2005-09-21_00:00:00"
GREGORIAN = {"standard", "gregorian", "proleptic_gregorian"}


def with_date_labels(dataset: xr.Dataset) -> xr.Dataset:
    """Variables that give a date for each step of a dimension become coordinates, unless there are no others."""
    times = time_dimensions(dataset)
    labels = {}
    for name in dataset.data_vars:
        item = dataset.variables[name]
        if item.ndim != 1 or is_named(item):
            continue
        if holds_dates(item):
            labels[name] = item
        elif item.dims[0] in times and item.dtype.kind in "SU" and (dates := _parsed(item.values)) is not None:
            labels[name] = xr.Variable(item.dims, dates, item.attrs)
    return dataset.assign_coords(labels) if 0 < len(labels) < len(dataset.data_vars) else dataset


def _parsed(texts: np.ndarray) -> np.ndarray | None:
    try:
        written = texts.astype(str)
        if len(written) and all(map(WRITTEN_DATE.fullmatch, written)):
            return np.char.replace(written, "_", "T").astype("datetime64[s]")
    except ValueError:  # not ASCII, or a day of another calendar
        pass
    return None


def with_common_dates(files: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Files whose dates are of one type, and label the time dimension where its own coordinate cannot."""
    first = next(iter(files.values()))
    undated = [dim for dim in time_dimensions(first) if dim not in dates_along(first, dim)]
    if len(files) > 1:
        files = _with_all_intervals(_in_one_calendar(_with_dates_read(files)))
    for dim in undated:
        names = dates_along(first, dim)
        shared = [name for name in names if all(name in item.coords for item in files.values())]
        if shared and dim in first.dims and not _counts_steps(files, dim):
            files = {path: _labelled_by(item, dim, shared[0]) for path, item in files.items()}
    return files


def _with_all_intervals(files: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Files whose times each know the intervals of all, since a joined time keeps the encoding of only one."""
    pieces: dict[Hashable, dict[str, Intervals]] = {}
    for path, dataset in files.items():
        for name in dataset.coords:
            time = dataset.variables[name]
            if (own := time.encoding.get(INTERVALS)) and len(own.dates) == time.size:
                pieces.setdefault(name, {})[path] = replace(own, dates=pd.Index(np.ravel(time.values)))
    for name, by_path in pieces.items():
        joined = Intervals.joined(list(by_path.values()))
        files = {
            path: with_intervals(item, name, joined) if name in item.coords else item for path, item in files.items()
        }
    return files


def _counts_steps(files: dict[str, xr.Dataset], dim: Hashable) -> bool:
    """Whether a dimension's own coordinate tells all its steps apart. Some models write only zeros there."""
    if not all(dim in item.xindexes for item in files.values()):
        return False
    steps = pd.Index(np.concatenate([item.variables[dim].values for item in files.values()]))
    return steps.is_unique and bool((steps != 0).any())


def _labelled_by(dataset: xr.Dataset, dim: Hashable, name: Hashable) -> xr.Dataset:
    dates = dataset.variables[name]
    return dataset.assign_coords({dim: xr.Variable((dim,), dates.values, encoding=dates.encoding)})


def _with_dates_read(files: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Read the coordinates that are lists of dates, of all files at once."""
    lazy = {
        path: {
            name: item.data
            for name in dataset.coords
            if (item := dataset.variables[name]).chunks and item.ndim == 1 and holds_dates(item)
        }
        for path, dataset in files.items()
    }
    read: Any = with_times(lambda: dask.compute(lazy)[0])
    return {
        path: dataset.assign_coords(
            {name: dataset.variables[name].copy(data=dates) for name, dates in read[path].items()}
        )
        if read[path]
        else dataset
        for path, dataset in files.items()
    }


def _in_one_calendar(files: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Dates outside the years 1678 to 2262 are opened as cftime objects. If one file's are, all become so."""
    files = dict(files)
    calendars: dict[Hashable, dict[str, str | None]] = {}
    for path, dataset in files.items():
        for name in dataset.coords:
            item = dataset.variables[name]
            if item.ndim <= 1 and item.size and holds_dates(item):
                calendars.setdefault(name, {})[path] = getattr(item.values.flat[0], "calendar", None)
    for name, by_path in calendars.items():
        found = {calendar or "standard": path for path, calendar in by_path.items()}
        if len(found) > 1 and not set(found) <= GREGORIAN:
            uses = " and ".join(f"{calendar!r} in {shown(path)}" for calendar, path in found.items())
            raise ValueError(f"The files disagree: the calendar of {name!r} is {uses}. Convert them to one first.")
        common = next(filter(None, by_path.values()), None)
        for path, calendar in by_path.items():
            if common is not None and calendar != common:
                files[path] = files[path].assign_coords({name: _as_cftime(files[path].variables[name], common)})
    return files


def _as_cftime(dates: xr.Variable, calendar: str) -> xr.Variable:
    units = "microseconds since 1970-01-01"
    if dates.dtype.kind == "M":
        elapsed = dates.values.astype("datetime64[us]").astype(np.int64)
    else:
        elapsed = cftime.date2num(dates.values, units)
    values = np.asarray(cftime.num2date(elapsed, units, calendar), object)
    return xr.Variable(dates.dims, values, dates.attrs, dates.encoding | {"calendar": calendar})
