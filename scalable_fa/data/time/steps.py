"""The samples of a table as series in steps of time, and the times that follow them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.latent.dynamics import Timeline
from scalable_fa.algebra.moments.memory import RowOrder
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.periods import DAY, Step, elapsed
from scalable_fa.data.table import Table
from scalable_fa.data.time.times import Labels, find_times, spelled_dates, time_axis

OFF_STEP = 0.3  # of a step, by which a time may miss the grid
MOST_OFF = 0.1  # of the times that may miss it, as the last of each year's eight-day composites does
MOST_STEPS_A_ROW = 50


@dataclass(frozen=True)
class Series:
    """A table's series. They run along the sample axis `axis`, whose `times` are those of the first, if it has any."""

    timeline: Timeline
    axis: int
    name: Hashable | None = None
    times: pd.Index | None = None
    step: Step | None = None


def series_of(table: Table, step: Step | None = None) -> Series:
    """The series of a table, in the `step` of a model if that is given and of the same kind as its times."""
    shape = table.matrix.sample_shape
    axis = time_axis(table)
    found = find_times(table)
    if found is None or not found.are_dates:
        found = spelled_dates(table) or found
    if found is not None and found.shape[axis] < shape[axis]:
        axis = int(np.argmax(found.shape)) if max(found.shape) > 1 else axis
    order = RowOrder.along(shape, axis)
    if found is None or found.shape[axis] < shape[axis]:
        return Series(Timeline(order), axis)
    first = np.moveaxis(np.arange(len(found.values)).reshape(found.shape), axis, -1).reshape(-1, shape[axis])[0]
    times = found.values[first]
    _check_rising(found, times)
    units = ("month", "day", "microsecond") if found.are_dates else ("microsecond" if times.dtype.kind == "m" else "",)
    if step is None or step.unit not in units:
        step = _step_of(times, found.are_dates) if len(times) > 1 else None
    if step is None:
        return Series(Timeline(order), axis, found.name, times)
    steps = np.r_[0, np.cumsum(_counts(found.name, times, step))]
    return Series(Timeline(order, None if steps[-1] < len(times) else steps), axis, found.name, times, step)


def _check_rising(found: Labels, times: pd.Index) -> None:
    if times.hasnans or not (times.is_monotonic_increasing and times.is_unique):
        raise ValueError(
            f"dynamics needs the rows in order of time, each time once, and those of {found.name!r} are not. Sort "
            "them. If they are of several sites, members or trials, give those a dimension of their own, and name it "
            "in dim."
        )


def _intervals(times: pd.Index, unit: str) -> Array:
    """The time from each to the next."""
    dates: Any = times
    if unit == "month":
        # To the nearest month, so that it does not matter on which day each is stamped.
        return np.diff(12 * np.asarray(dates.year) + np.asarray(dates.month) + (np.asarray(dates.day) - 1) / 31)
    if unit:
        return np.asarray(pd.to_timedelta(times[1:] - times[:-1]) / pd.Timedelta(1, unit))
    return np.diff(np.asarray(times, float))


def _step_of(times: pd.Index, are_dates: bool) -> Step:
    unit = "microsecond" if are_dates or times.dtype.kind == "m" else ""
    intervals = _intervals(times, unit)
    short = np.quantile(intervals, 0.05, method="higher")
    usual = intervals[np.abs(intervals / short - 1) <= 0.5]
    size = float(np.quantile(usual, 0.5, method="lower"))
    months = size / (30.44 * DAY)
    if are_dates and months > 0.9 and abs(months - round(months)) < 0.1:
        return Step("month", round(months))
    if are_dates and size % DAY == 0 and not np.ptp(elapsed(times) % DAY):  # by the clock, also in summer time
        return Step("day", size // DAY)
    return Step(unit, size)


def _counts(name: Hashable, times: pd.Index, step: Step) -> Array:
    """The steps from each time to the next."""
    ratios = _intervals(times, step.unit) / step.size
    counts = np.maximum(np.rint(ratios), 1)
    is_off = np.abs(ratios - counts) > OFF_STEP
    if is_off.sum() > MOST_OFF * len(ratios):
        at = int(is_off.argmax())
        raise ValueError(
            f"dynamics goes in steps of {step.describe()}, and {name!r} does not: {times[at + 1]} follows "
            f"{times[at]}. Resample the data to that step, with gaps where it has no value; or drop the times, to take "
            "each row for one step."
        )
    if counts.sum() > max(MOST_STEPS_A_ROW * len(times), 10_000):
        raise ValueError(
            f"{name!r} spans {counts.sum():,.0f} steps of {step.describe()}, of which only {len(times):,} are there. "
            "Give each run its own place along another sample dimension, or drop the times."
        )
    return counts.astype(np.int64)


def following(series: Series, labels: xr.Dataset, dim: Hashable, count: int) -> dict[Hashable, Any]:
    """The coordinates along `dim` of so many steps after some series: their times, and any numbers that count steps."""
    coords: dict[Hashable, Any] = {}
    index = labels.indexes.get(dim)
    if index is not None and index.dtype.kind in "iu" and (np.diff(index) == 1).all():
        coords[dim] = (dim, index[-1] + np.arange(1, count + 1), labels[dim].attrs)
    if series.times is not None and series.step is not None and labels[series.name].dims == (dim,):
        times = series.step.following(series.times, count)
        if getattr(times, "tz", None) and labels[series.name].dtype.kind == "M" and dim != series.name:
            times = pd.DatetimeIndex(times).tz_convert(None)
        attrs = {key: value for key, value in labels[series.name].attrs.items() if key != "bounds"}
        coords[series.name] = (dim, times, attrs)
    return coords
