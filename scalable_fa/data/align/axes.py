"""Finding labels along one coordinate, whether it holds numbers, longitudes, dates, durations or names."""

from __future__ import annotations

import difflib
import re
import warnings
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.coordinates import FLOAT32_ROUNDING, matching_role
from scalable_fa.data.align.intervals import intervals_of
from scalable_fa.data.cf import grids
from scalable_fa.data.cf.conventions import holds_dates, labels_of
from scalable_fa.data.formats.windows import Places

DATE = r"\d{1,5}(?:-\d\d?(?:-\d\d?(?:[T ]\d\d?(?::\d\d(?::\d\d(?:\.0+)?)?)?Z?)?)?)?"
DATE_FIELDS = {
    "year": (0, 99999),
    "month": (1, 12),
    "day": (1, 31),
    "hour": (0, 23),
    "minute": (0, 59),
    "second": (0, 59),
}
DATE_PART = "date_part"  # the attribute by which `date_part` marks its result
DATE_PARTS = (
    *("year", "season", "quarter", "month", "week", "weekofyear", "day", "dayofyear", "dayofweek", "weekday"),
    *("hour", "minute", "second", "microsecond", "nanosecond", "date", "time", "decimal_year"),
    *("days_in_month", "daysinmonth", "days_in_year", "is_leap_year", "is_month_start", "is_month_end"),
    *("is_quarter_start", "is_quarter_end", "is_year_start", "is_year_end"),
)
SEASONS = ("DJF", "MAM", "JJA", "SON")
OF_A_CELL = 1e-4  # how far off a position may be on a grid that was built by adding up float32 steps
NEAR = 3  # labels that an error suggests


def _is_list(wanted: Any) -> bool:
    return np.ndim(wanted) == 1


def as_text(wanted: Any) -> str:
    """A label, a slice or a list, as it is written on the command line."""
    if isinstance(wanted, slice):
        return ":".join("" if end is None else as_text(end) for end in (wanted.start, wanted.stop))
    if _is_list(wanted):
        return ",".join(map(as_text, wanted))
    return str(wanted.values[()] if isinstance(wanted, xr.DataArray) else wanted)


def is_degrees_east(coordinate: xr.DataArray) -> bool:
    """Whether a coordinate is a longitude in degrees."""
    return matching_role(coordinate.name, coordinate) in grids.LONGITUDES


def date_part(dates: xr.DataArray, part: str) -> xr.DataArray:
    """One of xarray's parts of some dates, such as "month" or "season". A time with bounds counts as their middle."""
    name = f"{dates.name}.{part}"
    if not holds_dates(dates.variable):
        raise ValueError(f"Cannot select by {name!r}, since {dates.name!r} does not hold dates.")
    if part not in DATE_PARTS:
        raise ValueError(f"Cannot select by {name!r}. The parts of a date are: {', '.join(DATE_PARTS)}.")
    axis = _Dates(dates)
    times = xr.DataArray(axis.intervals.middles if axis.intervals else axis.labels.values)
    try:
        values = _part_of(times, part)
    except AttributeError:
        raise ValueError(f"Cannot select by {name!r}: dates of this calendar have no {part}.") from None
    labels = values.values if values.dtype.kind in "iuf" else values.values.astype(str)
    return xr.DataArray(labels.reshape(dates.shape), dims=dates.dims, name=name, attrs={DATE_PART: part})


def _part_of(times: xr.DataArray, part: str) -> xr.DataArray:
    if part in ("week", "weekofyear"):
        return times.dt.isocalendar().week
    if part == "quarter":  # which xarray gives only in the standard calendar
        return (times.dt.month + 2) // 3
    return getattr(times.dt, part)


def axis_of(coordinate: xr.DataArray) -> Axis:
    """The way to search a coordinate of at most one dimension."""
    if holds_dates(coordinate.variable):
        return _Dates(coordinate)
    if part := coordinate.attrs.get(DATE_PART):
        return _DateNumbers(coordinate, part) if coordinate.dtype.kind in "iuf" else _DateNames(coordinate, part)
    if coordinate.dtype.kind == "m":
        return _Durations(coordinate)
    if coordinate.dtype.kind not in "iuf":
        return _Names(coordinate)
    if " since " in (units := str(coordinate.attrs.get("units"))):
        warnings.warn(
            f"{coordinate.name!r} has no calendar dates, so it is selected by its numbers, in {units}.", stacklevel=2
        )
    return _Longitudes(coordinate) if is_degrees_east(coordinate) else _Numbers(coordinate)


class Axis:
    """A coordinate's labels. Each kind says how to find a label, a range, and what is near a label that is absent."""

    def __init__(self, coordinate: xr.DataArray) -> None:
        self.name = coordinate.name
        self.is_index = coordinate.dims == (coordinate.name,)
        self.labels = labels_of(coordinate.variable.compute())

    def at(self, text: str) -> Array:
        raise NotImplementedError

    def between(self, low: str, high: str) -> Array:
        """The positions in a range that includes its ends. An end that is empty is open."""
        raise NotImplementedError

    def near(self, text: str) -> list[Any]:
        raise NotImplementedError

    def split(self, text: str) -> list[str]:
        """One label, or the two ends of a range."""
        return text.split(":")

    def items(self, text: str) -> list[str]:
        return [item.strip() for item in text.split(",")]

    def places(self, wanted: Any) -> Places:
        """The positions of a label, a range, or a list of them. One label that is there once gives an integer."""
        if not len(self.labels):
            raise ValueError(f"There is nothing along {self.name!r} to select from.")
        items = self._items_of(wanted)
        found = [self._one(item) for item in items]
        if len(found) > 1:
            return np.unique(np.concatenate(found))
        single = len(found[0]) == len(self.split(items[0])) == 1 and not _is_list(wanted)
        return int(found[0][0]) if single else found[0]

    def matches(self, wanted: Any) -> Array:
        """Whether each label is among those that are wanted, which need not be there."""
        found = np.zeros(len(self.labels), bool)
        for item in self._items_of(wanted):
            with suppress(ValueError):
                found[self._one(item)] = True
        return found

    def _items_of(self, wanted: Any) -> list[str]:
        if isinstance(wanted, slice) and wanted.step is not None:
            raise ValueError(f"The selection along {self.name!r} has a step. Give only its two ends.")
        items = list(map(as_text, wanted)) if _is_list(wanted) else self.items(as_text(wanted))
        if not items or not all(items):
            raise ValueError(f"The selection along {self.name!r} lacks a label. Give VALUE, FROM:TO, or a list.")
        return items

    def _one(self, text: str) -> Array:
        ends = self.split(text)
        if len(ends) > 2:
            raise ValueError(f"Cannot read {self.name}={text}. Give VALUE or FROM:TO; there is no step.")
        found = self.at(text) if len(ends) == 1 else self.between(*ends)
        if len(found):
            return found
        if len(ends) == 1:
            self.refuse_absent(text)
        known = self.labels.dropna()
        near = self.near(ends[0] or ends[1]) if any(ends) else []
        raise ValueError(
            f"{self.name}={text} selects nothing: {self.name!r} runs from {known.min()!s} to {known.max()!s}. "
            f"The nearest labels are: {listing(map(str, near))}."
        )

    def refuse_absent(self, text: str) -> NoReturn:
        raise ValueError(f"There is no {self.name}={text}. The nearest are: {listing(map(str, self.near(text)))}.")


class _Names(Axis):
    """Text. A range runs from one label to another, in the order in which they are stored."""

    def at(self, text: str) -> Array:
        return np.flatnonzero(self.labels.astype(str).str.strip() == text.strip())

    def split(self, text: str) -> list[str]:
        return [text] if len(self.at(text)) else super().split(text)

    def items(self, text: str) -> list[str]:
        return [text] if len(self.at(text)) else super().items(text)

    def between(self, low: str, high: str) -> Array:
        ends = [self._one(end) if end else [edge] for end, edge in ((low, 0), (high, len(self.labels) - 1))]
        both = np.concatenate(ends)
        return np.arange(both.min(), both.max() + 1)

    def near(self, text: str) -> list[Any]:
        names = {str(label).strip().lower(): str(label).strip() for label in self.labels}
        return [names[name] for name in difflib.get_close_matches(text.lower(), names, NEAR, cutoff=0)]


class _Numbers(Axis):
    """Integers match exactly, and floats to the precision of float32, but never as far as their neighbours."""

    def __init__(self, coordinate: xr.DataArray) -> None:
        super().__init__(coordinate)
        self.values = self.labels.to_numpy()
        self.slack: Any = np.timedelta64(0, "s") if self.values.dtype.kind == "m" else 0
        if self.values.dtype.kind == "f":
            self.values = self.values.astype(np.float64)
            known = np.unique(self.values[np.isfinite(self.values)])
            spacing = np.diff(known).min(initial=np.inf)
            self.slack = min(FLOAT32_ROUNDING * np.abs(known).max(initial=0), 0.1 * spacing)
            if matching_role(self.name, coordinate) and len(known) > 1:
                self.slack = max(self.slack, OF_A_CELL * spacing)

    def parse(self, text: str) -> Any:
        if re.fullmatch(r"[-+]?\d{1,18}", text):
            return np.int64(text)
        try:
            if np.isfinite(number := float(text)):
                return np.float64(np.float32(number) if self.labels.dtype == np.float32 else number)
        except ValueError:
            pass
        raise ValueError(f"{self.name!r} holds numbers, such as {self.labels[0]!s}, and {text!r} is not one.")

    def distances(self, text: str) -> Array:
        return np.abs(self.values - self.parse(text))

    def at(self, text: str) -> Array:
        return np.flatnonzero(self.distances(text) <= self.slack)

    def between(self, low: str, high: str) -> Array:
        if low and high and self.parse(low) > self.parse(high):
            low, high = high, low
        inside = np.ones(len(self.values), bool)
        if low:
            inside &= self.values >= self.parse(low) - self.slack
        if high:
            inside &= self.values <= self.parse(high) + self.slack
        return np.flatnonzero(inside)

    def near(self, text: str) -> list[Any]:
        return list(np.unique(self.labels.to_numpy()[np.argsort(self.distances(text))[:NEAR]]))


class _Durations(_Numbers):
    """Lead times and the like, which are written with their unit."""

    def parse(self, text: str) -> Any:
        if not re.fullmatch(r"[-+]?[\d.]+", text):
            try:
                return pd.Timedelta(text).to_timedelta64()
            except ValueError:
                pass
        raise ValueError(f"{self.name!r} holds durations. Write one with its unit, such as 6h or 2D, not {text!r}.")

    def split(self, text: str) -> list[str]:
        clock = r"-?\d+ days? \+?\d\d:\d\d:\d\d"  # as pandas writes one
        if re.fullmatch(clock, text):
            return [text]
        both = re.fullmatch(f"({clock}|):({clock}|)", text)
        return list(both.groups()) if both else super().split(text)

    def near(self, text: str) -> list[Any]:
        return [pd.Timedelta(label) for label in super().near(text)]


class _Longitudes(_Numbers):
    """Degrees on a circle. A range runs east from its first end, and either end may be in either convention."""

    def distances(self, text: str) -> Array:
        plain = super().distances(text)
        return plain if (plain <= self.slack).any() else np.abs(grids.wrapped_longitude(self.values - self.parse(text)))

    def between(self, low: str, high: str) -> Array:
        if not (low and high):
            self._check_open(low or high)
            return super().between(low, high)
        west = self.parse(low)
        east = self.parse(high)
        if east - west >= 360:
            return np.arange(len(self.values))
        slack = self.slack + 1e-9
        offsets = (self.values - west + slack) % 360
        found = np.flatnonzero(offsets <= (east - west) % 360 + 2 * slack)
        if not self.is_index or not len(found):
            return found
        eastward = found[np.unique(offsets[found].round(4), return_index=True)[1]]  # a cyclic column counts once
        steps = np.diff(np.unique(self.values))
        in_two = len(eastward) > 1 and np.diff(offsets[eastward]).max() > 1.5 * steps.max()
        falling = len(self.values) > 1 and self.labels.is_monotonic_decreasing
        meant_back = self.values.min() - slack <= east < west <= self.values.max() + slack and falling
        if west > east and (in_two or meant_back):
            raise ValueError(
                f"{self.name}={low}:{high} can be read in two ways on this grid. Write {high}:{low} for what lies "
                f"between them, or {low}:{east + 360:g} to go east across the seam."
            )
        return found if (np.diff(found) == 1).all() and len(found) < len(self.values) else eastward

    def _check_open(self, end: str) -> None:
        first = np.nanmin(self.values)
        last = np.nanmax(self.values)
        if end and (self.parse(end) < 0 <= first or last <= 180 < self.parse(end)):
            raise ValueError(
                f"{self.name!r} runs from {first:g} to {last:g}, so it is unclear where an open range at {end} ends. "
                "Give both ends, from west to east."
            )


class _DateNumbers(_Numbers):
    """A part of dates that is a number. All but years come round again, so the months 11:2 are November to February."""

    def __init__(self, coordinate: xr.DataArray, part: str) -> None:
        super().__init__(coordinate)
        self.is_cyclic = part not in ("year", "decimal_year")

    def between(self, low: str, high: str) -> Array:
        if self.is_cyclic and low and high and self.parse(low) > self.parse(high):
            return np.union1d(super().between(low, ""), super().between("", high))
        return super().between(low, high)


class _DateNames(_Names):
    """A part of dates that is text. A range of seasons, days or times of day goes forward in time."""

    def __init__(self, coordinate: xr.DataArray, part: str) -> None:
        super().__init__(coordinate)
        self.part = part

    def at(self, text: str) -> Array:
        return np.flatnonzero(self.labels.str.upper() == text.strip().upper())

    def split(self, text: str) -> list[str]:
        return [text] if self.part == "time" else super().split(text)  # a time of day has colons of its own

    def between(self, low: str, high: str) -> Array:
        if self.part != "season":
            return np.flatnonzero((self.labels >= low) & (self.labels <= (high or self.labels.max())))
        ends = (low.upper() or SEASONS[0], high.upper() or SEASONS[-1])
        if not set(ends) <= set(SEASONS):
            raise ValueError(f"Cannot read {self.name}={low}:{high}. The seasons are {listing(SEASONS)}.")
        first, last = map(SEASONS.index, ends)
        wanted = np.roll(SEASONS, -first)[: (last - first) % len(SEASONS) + 1]
        return np.flatnonzero(self.labels.isin(wanted))


def _date_fields(dates: Array) -> list[Array]:
    """The years, months and so on of some dates."""
    index = xr.CFTimeIndex(dates) if dates.dtype == object else pd.DatetimeIndex(dates)
    return [np.asarray(getattr(index, name), np.float64) for name in DATE_FIELDS]


class _Dates(Axis):
    """Dates of any calendar, compared field by field as far as they are written: 1999 is all of that year.

    A time with bounds counts as their middle. A day that is in the middle of none may still be the label of one.
    Labels that show a zone are compared as they show it.
    """

    def __init__(self, coordinate: xr.DataArray) -> None:
        super().__init__(coordinate)
        if self.labels.dtype == object:
            self.labels = xr.CFTimeIndex(self.labels)
        self.zone = getattr(coordinate.dtype, "tz", None)
        if self.zone:
            self.labels = pd.DatetimeIndex(self.labels, tz="UTC").tz_convert(self.zone).tz_localize(None)
        self.intervals = intervals_of(self.name, coordinate.variable)
        self.label_fields = _date_fields(self.labels.values)
        self.fields = _date_fields(self.intervals.middles) if self.intervals else self.label_fields

    def split(self, text: str) -> list[str]:
        if re.fullmatch(DATE, text):
            return [text]
        both = re.fullmatch(f"({DATE}|):({DATE}|)", text)
        if both is None:
            self._refuse(text)
        return list(both.groups())

    def _refuse(self, text: str) -> NoReturn:
        raise ValueError(
            f"{self.name!r} holds dates, and {text!r} is not one or a range of them. Write them like 1999, 1999-12, "
            "1999-12-31 or 1999-12-31T06:00, and a range as FROM:TO."
        )

    def parse(self, text: str) -> list[int]:
        if text.endswith("Z") and str(self.zone or "UTC") != "UTC":
            raise ValueError(f"{self.name!r} is in the zone {self.zone}. Write {text!r} in that zone, without the Z.")
        fields = [int(field) for field in re.findall(r"\d+", text)][: len(DATE_FIELDS)]
        if not all(low <= field <= high for field, (low, high) in zip(fields, DATE_FIELDS.values(), strict=False)):
            self._refuse(text)
        return fields

    def _after(self, text: str) -> Array:
        """How far each time is after a date."""
        apart = self._apart(self.fields, text)
        if self.intervals and len(self.parse(text)) > 2:  # a day that labels a longer interval
            apart[(self._apart(self.label_fields, text) == 0) & ~self.intervals.dated_at_end] = 0
        return apart

    def _apart(self, fields: list[Array], text: str) -> Array:
        """How far some dates are after another, in units of its last field, as if every month had 31 days."""
        apart = np.zeros(len(self.labels))
        for ours, theirs, (low, high) in zip(fields, self.parse(text), DATE_FIELDS.values(), strict=False):
            apart = apart * (high - low + 1) + ours - theirs
        return apart

    def at(self, text: str) -> Array:
        found = np.flatnonzero(self._after(text) == 0)
        by_label = not len(found) and len(self.parse(text)) > 2
        return np.flatnonzero(self._apart(self.label_fields, text) == 0) if by_label else found

    def between(self, low: str, high: str) -> Array:
        if low and high and self.parse(low)[: len(self.parse(high))] > self.parse(high):
            low, high = high, low
        inside = np.ones(len(self.labels), bool)
        if low:
            inside &= self._after(low) >= 0
        if high:
            inside &= self._after(high) <= 0
        return np.flatnonzero(inside)

    def near(self, text: str) -> list[Any]:
        apart = self._after(text)
        before = self.labels[apart < 0].sort_values()[-1:]
        after = self.labels[apart > 0].sort_values()[:1]
        return [label.isoformat() for label in (*before, *after)]
