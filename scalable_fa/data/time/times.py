"""When each sample of a table was taken, in any calendar, and its other labels."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.moments.memory import RowOrder
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.intervals import intervals_of
from scalable_fa.data.align.periods import dates_spelled
from scalable_fa.data.cf.conventions import TIME_NAMES, TIME_ZONE, dates_along, is_time, time_dimensions, with_zone
from scalable_fa.data.table import Table

EPOCH_YEAR = 2000
EPOCH = f"{EPOCH_YEAR}-01-01"
DAYS_A_YEAR = {"360_day": 360, "noleap": 365, "all_leap": 366, "julian": 365.25}
GREGORIAN_YEAR = 365.2425
YEAR_NAMES = {"year", "years"}


@dataclass(frozen=True)
class Labels:
    """One coordinate of the samples: its `values`, flattened from a `shape` that broadcasts to the samples'."""

    name: Hashable
    values: pd.Index
    shape: tuple[int, ...]
    attrs: dict[Any, Any]

    @property
    def are_dates(self) -> bool:
        """Whether they are dates, of any calendar."""
        return isinstance(self.values, pd.DatetimeIndex | xr.CFTimeIndex)

    @property
    def calendar(self) -> str:
        """The calendar of dates, or "" for numbers."""
        return getattr(self.values, "calendar", None) or ("proleptic_gregorian" if self.are_dates else "")

    @property
    def unit(self) -> str:
        """The unit of `numbers`."""
        if self.are_dates:
            return "year"
        return "second" if self.values.dtype.kind == "m" else str(self.attrs.get("units", ""))

    @cached_property
    def numbers(self) -> Array:
        """Times as numbers, and NaN where one is missing. Dates are in mean years of their calendar since `EPOCH`."""
        return self._as_numbers(self.values)

    def _as_numbers(self, values: Any) -> Array:
        if isinstance(values, xr.CFTimeIndex):
            elapsed = cftime.date2num(values.values, f"microseconds since {EPOCH}", self.calendar)
            return np.asarray(elapsed) / (86400e6 * year_length(self.calendar))
        if self.are_dates:
            days = (values.values.astype("datetime64[us]") - np.datetime64(EPOCH)) / np.timedelta64(1, "D")
            return days / GREGORIAN_YEAR
        return np.asarray(values.total_seconds() if values.dtype.kind == "m" else values, float)

    def number_of(self, written: str) -> float:
        """One of `numbers`, from a time as a `Period` spells it."""
        if isinstance(self.values, xr.CFTimeIndex):
            parts = [int(part) for part in re.findall(r"\d+", written)]
            if len(parts) < 3:
                raise ValueError(f"{written} is no date.")
            return float(self._as_numbers(xr.CFTimeIndex([self.values.date_type(*parts)]))[0])
        if self.are_dates:
            return float(self._as_numbers(pd.DatetimeIndex([datetime.fromisoformat(written)]))[0])
        return pd.Timedelta(written).total_seconds() if self.values.dtype.kind == "m" else float(written)

    def period(self) -> Period | None:
        """The span of the times, if any is known."""
        known = self.values.dropna()
        if not len(known):
            return None
        ends = known[[known.argmin(), known.argmax()]]
        start, end = self._as_numbers(ends)
        return Period(float(start), float(end), *map(_written, ends))


@dataclass(frozen=True)
class Period:
    """The first and last times of some rows, as `Labels.numbers` and as text."""

    start: float
    end: float
    first: str
    last: str

    def merge(self, other: Period) -> Period:
        """The period of both sets of rows."""
        earlier = min(self, other, key=lambda period: period.start)
        later = max(self, other, key=lambda period: period.end)
        return Period(earlier.start, later.end, earlier.first, later.last)

    @property
    def middle(self) -> float:
        """The time halfway through."""
        return self.start / 2 + self.end / 2


def year_length(calendar: str) -> float:
    """The days in a mean year."""
    return DAYS_A_YEAR.get(calendar, GREGORIAN_YEAR)


def written_time(number: float, calendar: str) -> str:
    """One of `Labels.numbers` as text."""
    if not calendar:
        return f"{number:.12g}"
    seconds = round(number * year_length(calendar) * 86400)
    return _written(cftime.num2date(seconds, f"seconds since {EPOCH}", calendar))


def _written(time: Any) -> str:
    is_date = isinstance(time, pd.Timestamp | cftime.datetime)
    return time.isoformat().removesuffix("T00:00:00") if is_date else str(time)


def label_names(table: Table) -> list[Hashable]:
    """The names of the samples' coordinates, or of the levels of a DataFrame's index."""
    if table.labels is not None:
        sample_dims = set(table.layout.sample_dims)
        return [name for name, item in table.labels.coords.variables.items() if set(item.dims) <= sample_dims]
    return [] if table.row_index is None else list(table.row_index.names)


def sample_labels(table: Table, name: Hashable) -> Labels:
    """One of `label_names`."""
    if table.labels is None:
        assert table.row_index is not None
        level = table.row_index.get_level_values(table.row_index.names.index(name))
        return Labels(name, _as_dates(level), (len(level),), {})
    variable = table.labels.variables[name].to_base_variable()
    dims = table.layout.sample_dims
    zone = getattr(variable.dtype, "tz", None)
    if zone:  # which xarray keeps only along one dimension
        variable = xr.Variable(variable.dims, pd.DatetimeIndex(variable.data).tz_convert(None), variable.attrs)
    values = variable.set_dims({dim: variable.sizes.get(dim, 1) for dim in dims}).transpose(*dims).values
    labels = _as_dates(pd.Index(values.ravel(), tupleize_cols=False))
    attrs = {TIME_ZONE: zone} if zone else variable.attrs
    return Labels(name, with_zone(labels, attrs), values.shape, variable.attrs)


def _as_dates(values: pd.Index) -> pd.Index:
    """An index of dates, if it holds them in any form."""
    if isinstance(values, pd.PeriodIndex):
        return values.to_timestamp()
    if values.dtype != object or not len(values):
        return values
    if isinstance(values[0], cftime.datetime):
        return xr.CFTimeIndex(values.values)
    return pd.DatetimeIndex(values) if values.inferred_type in ("date", "datetime") else values


def find_times(table: Table) -> Labels | None:
    """The samples' times: the best of their dates, or else a time axis of numbers, or else one date for them all."""
    candidates = [sample_labels(table, name) for name in label_names(table) if _may_be_time(table, name)]
    dates = sorted((labels for labels in candidates if labels.are_dates), key=lambda labels: _rank(table, labels))
    spanning = [labels for labels in dates if len(labels.values) > 1]
    numbers = [labels for labels in candidates if labels.values.dtype.kind in "iufm" and len(labels.values) > 1]
    numbers.sort(key=lambda labels: labels.values.dtype.kind == "m")
    if dates and numbers and numbers[0].values.dtype.kind == "m":
        numbers = []  # a lead time, which is no time by itself
    lone = [labels for labels in candidates if labels.values.dtype.kind in "iufm"]
    return next(iter([*spanning, *numbers, *dates, *lone]), None)


def spelled_dates(table: Table) -> Labels | None:
    """The first index or time coordinate that spells dates in text or in whole numbers, as those dates."""
    for name in label_names(table):
        if table.labels is None or name in table.layout.sample_dims or _may_be_time(table, name):
            labels = sample_labels(table, name)
            if (dates := dates_spelled(labels.values)) is not None:
                return replace(labels, values=dates)
    return None


def all_dates(table: Table) -> list[Labels]:
    """Every coordinate of the samples that holds dates."""
    candidates = (sample_labels(table, name) for name in label_names(table) if _may_be_time(table, name))
    return [labels for labels in candidates if labels.are_dates]


def at_middles(table: Table, times: Labels) -> Labels:
    """Times that have bounds, moved to the middle of them. Others stay as they are."""
    if table.labels is None or not times.are_dates or times.name not in table.labels.variables:
        return times
    variable = table.labels.variables[times.name]
    in_order = xr.Variable("sample", times.values.values, variable.attrs, variable.encoding)
    intervals = intervals_of(times.name, in_order)
    return times if intervals is None else replace(times, values=_as_dates(pd.Index(intervals.middles)))


def _may_be_time(table: Table, name: Hashable) -> bool:
    """Whether a coordinate is worth reading to see if it gives the time."""
    if str(name).lower() in TIME_NAMES | YEAR_NAMES:
        return True
    if table.labels is None:
        return sample_labels(table, name).are_dates
    variable = table.labels.variables[name]
    if variable.dtype == object:
        return isinstance(variable[(0,) * variable.ndim].values.item(), cftime.datetime)
    is_axis = variable.dims == (name,)
    return variable.dtype.kind == "M" or (is_axis and (variable.dtype.kind == "m" or is_time(table.labels, name)))


def _rank(table: Table, dates: Labels) -> tuple[bool, ...]:
    """Lowest for the date at which a sample is valid, and highest for that on which its forecast began."""
    standard_name = dates.attrs.get("standard_name")
    return (
        dates.name != "valid_time",
        standard_name == "forecast_reference_time",
        dates.name not in table.layout.sample_dims,
        standard_name != "time" and dates.name != "time",
    )


def row_order(table: Table, times: Labels | None) -> RowOrder:
    """How the rows make up series: along the longest sample axis that the times span, or else `time_axis`."""
    shape = table.matrix.sample_shape
    spans = () if times is None or len(times.shape) != len(shape) else times.shape
    if times is None or max(spans, default=1) == 1:
        axis = time_axis(table)
        axis = axis if shape[axis] > 1 else int(np.argmax(shape))
        return RowOrder.along(shape, axis)
    axis = int(np.argmax(spans))
    in_order = times.values.is_monotonic_increasing or times.values.is_monotonic_decreasing
    return RowOrder.along(shape, axis, dated=in_order or len(shape) > 1)


def time_axis(table: Table) -> int:
    """The sample axis along which one row follows another: that of time, else one with dates, else the last."""
    dims = table.layout.sample_dims
    if table.labels is None or len(dims) == 1:
        return 0
    times = [dim for dim in time_dimensions(table.labels) if dim in dims]
    dated = [dim for dim in dims if dates_along(table.labels, dim)]
    return dims.index((times or dated or table.fitted_dims or dims)[-1])
