"""The samples of a table as series in steps of time, and the times that follow them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.latent.dynamics import Timeline
from scalable_fa.algebra.moments.memory import RowOrder
from scalable_fa.algebra.types import Array
from scalable_fa.data.table import Table
from scalable_fa.data.time.times import Labels, find_times, time_axis

OFF_STEP = 0.3  # of a step, by which a time may miss the grid
MOST_OFF = 0.1  # of the times that may miss it, as the last of each year's eight-day composites does
MOST_STEPS_A_ROW = 50
DAY = 86400
UNITS = {"day": DAY, "hour": 3600, "minute": 60, "second": 1}


@dataclass(frozen=True)
class Step:
    """The time from one sample to the next, in a `unit` that is "month", "second", or "" for plain numbers."""

    size: float
    unit: str

    def __str__(self) -> str:
        size, unit = self.size, self.unit
        if unit == "second":
            unit = next((name for name, length in UNITS.items() if size % length == 0), unit)
            size /= UNITS[unit]
        return f"{size:g} {unit}{'s' * (size != 1)}" if unit else f"{size:g}"

    def after(self, time: Any, count: int) -> list[Any]:
        """So many times that follow one."""
        if self.unit == "month":
            return [_months_later(time, round(number * self.size)) for number in range(1, count + 1)]
        size: Any = self.size
        if self.unit == "second":
            size = (
                pd.Timedelta(seconds=size) if isinstance(time, pd.Timestamp | pd.Timedelta) else timedelta(seconds=size)
            )
        elif isinstance(time, int | np.integer) and size == int(size):
            size = int(size)
        return [time + number * size for number in range(1, count + 1)]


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
    if found is not None and found.shape[axis] < shape[axis]:
        axis = int(np.argmax(found.shape)) if max(found.shape) > 1 else axis
    order = RowOrder.along(shape, axis)
    if found is None or found.shape[axis] < shape[axis]:
        return Series(Timeline(order), axis)
    first = np.moveaxis(np.arange(len(found.values)).reshape(found.shape), axis, -1).reshape(-1, shape[axis])[0]
    times = found.values[first]
    _check_rising(found, times)
    if step is None or bool(step.unit) != (found.are_dates or times.dtype.kind == "m"):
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
    if unit == "second":
        return np.asarray(pd.to_timedelta(times[1:] - times[:-1]).total_seconds())
    return np.diff(np.asarray(times, float))


def _step_of(times: pd.Index, are_dates: bool) -> Step:
    unit = "second" if are_dates or times.dtype.kind == "m" else ""
    intervals = _intervals(times, unit)
    short = np.quantile(intervals, 0.05, method="higher")
    usual = intervals[np.abs(intervals / short - 1) <= 0.5]
    size = float(np.quantile(usual, 0.5, method="lower"))
    months = size / (30.44 * DAY)
    if are_dates and months > 0.9 and abs(months - round(months)) < 0.1:
        return Step(round(months), "month")
    return Step(size, unit)


def _counts(name: Hashable, times: pd.Index, step: Step) -> Array:
    """The steps from each time to the next."""
    ratios = _intervals(times, step.unit) / step.size
    counts = np.maximum(np.rint(ratios), 1)
    is_off = np.abs(ratios - counts) > OFF_STEP
    if is_off.sum() > MOST_OFF * len(ratios):
        at = int(is_off.argmax())
        raise ValueError(
            f"dynamics goes in steps of {step}, and {name!r} does not: {times[at + 1]} follows {times[at]}. "
            "Resample the data to that step, with gaps where it has no value; or drop the times, to take each row for "
            "one step."
        )
    if counts.sum() > max(MOST_STEPS_A_ROW * len(times), 10_000):
        raise ValueError(
            f"{name!r} spans {counts.sum():,.0f} steps of {step}, of which only {len(times):,} are there. Give each "
            "run its own place along another sample dimension, or drop the times."
        )
    return counts.astype(np.int64)


def _months_later(time: Any, months: int) -> Any:
    """The same day of a later month; or its last, if this one is the last of its own."""
    year, month = divmod(12 * time.year + time.month - 1 + months, 12)
    first = time.replace(year=year, month=month + 1, day=1)
    return first.replace(day=_days(first) if time.day == _days(time) else min(time.day, _days(first)))


def _days(time: Any) -> int:
    return int(time.days_in_month if isinstance(time, pd.Timestamp) else time.daysinmonth)


def following(series: Series, labels: xr.Dataset, dim: Hashable, count: int) -> dict[Hashable, Any]:
    """The coordinates along `dim` of so many steps after some series: their times, and any numbers that count steps."""
    coords: dict[Hashable, Any] = {}
    index = labels.indexes.get(dim)
    if index is not None and index.dtype.kind in "iu" and (np.diff(index) == 1).all():
        coords[dim] = (dim, index[-1] + np.arange(1, count + 1), labels[dim].attrs)
    if series.times is not None and series.step is not None and labels[series.name].dims == (dim,):
        times = pd.Index(series.step.after(series.times[-1], count))
        if getattr(times, "tz", None) and labels[series.name].dtype.kind == "M" and dim != series.name:
            times = pd.DatetimeIndex(times).tz_convert(None)
        attrs = {key: value for key, value in labels[series.name].attrs.items() if key != "bounds"}
        coords[series.name] = (dim, times, attrs)
    return coords
