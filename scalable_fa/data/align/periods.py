"""Times as steps: the year, month or day that a date stands for, and the time that is some steps after another."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array

DAY = 86_400_000_000  # in microseconds, as all lengths of time here are
SINCE = "microseconds since 1970-01-01"
PERIODS = ("year", "month", "day")
SAME_PLACE = {"year": 3 * DAY, "month": 3 * DAY, "day": DAY // 24}  # how far regular stamps may wander in a period
FIXED_UNITS = {"day": DAY, "hour": DAY // 24, "minute": 60_000_000, "second": 1_000_000}
DATE_SPELLINGS = {r"[12]\d{5}": "%Y%m", r"[12]\d{7}": "%Y%m%d", r"[12]\d{9}": "%Y%m%d%H", r"\d{4}-\d\d.*": "ISO8601"}
OFF_GRID = 0.02  # of a step: how far rounding may have moved a time


def as_dates(labels: pd.Index) -> pd.Index | None:
    """Labels as a `DatetimeIndex` or a `CFTimeIndex`, or None unless all of them are dates."""
    if isinstance(labels, pd.MultiIndex) or not len(labels) or labels.hasnans:
        return None
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp()
    if isinstance(labels[0], cftime.datetime):
        return xr.CFTimeIndex(labels.values)
    return pd.DatetimeIndex(labels) if labels.inferred_type in ("date", "datetime", "datetime64") else None


def dates_spelled(labels: pd.Index) -> pd.Index | None:
    """The dates that labels spell, if all are ISO text, or whole numbers such as 199912 and 19991231."""
    for pattern, form in DATE_SPELLINGS.items():
        if len(labels) > 1 and labels.inferred_type in ("integer", "string") and re.fullmatch(pattern, str(labels[0])):
            texts = labels.astype(str)
            with suppress(ValueError):
                return as_dates(pd.to_datetime(texts, format=form)) if texts.str.fullmatch(pattern).all() else None
    return None


def refuse_spelled(labels: pd.Index, option: str) -> None:
    """Refuse labels that only spell dates, unless they are numbers that are evenly spaced, as those of years are."""
    is_even = labels.dtype.kind in "iu" and len(np.unique(np.diff(np.unique(labels)))) < 2
    if not is_even and dates_spelled(labels) is not None:
        raise ValueError(
            f"{option} needs the time between samples, and labels such as {labels[0]} only spell dates, as numbers or "
            "text. Make them dates, as pandas.to_datetime does; in a file, write them like 2020-01-31."
        )


def elapsed(dates: Any, by_clock: bool = True) -> Array:
    """The microseconds since 1970 in the dates' own calendar. In a time zone, `by_clock` counts as its clocks do."""
    if isinstance(dates, xr.CFTimeIndex):
        return np.asarray(cftime.date2num(dates.values, SINCE, dates.calendar), np.int64)
    return (dates.tz_localize(None) if by_clock else dates).values.astype("datetime64[us]").astype(np.int64)


def dates_at(microseconds: Array, like: Any) -> pd.Index:
    """The reverse of `elapsed`, in the calendar and the zone of some other dates."""
    if isinstance(like, xr.CFTimeIndex):
        return xr.CFTimeIndex(cftime.num2date(microseconds, SINCE, like.calendar))
    dates = pd.DatetimeIndex(microseconds.astype("datetime64[us]"))
    return dates.tz_localize(like.tz, ambiguous=np.ones(len(dates), bool), nonexistent="shift_forward")


def period_numbers(dates: Any, unit: str) -> Array:
    """The year, month or day of each date, numbered so that each period is one more than that before it."""
    if unit == "day":
        return elapsed(dates) // DAY
    years = np.asarray(dates.year, np.int64)
    return years if unit == "year" else 12 * years + np.asarray(dates.month) - 1


def period_keys(dates: Any, unit: str) -> pd.Index:
    """A number for the year, month or day of each date, which is the same in every calendar."""
    if unit == "day":
        return pd.Index(32 * period_numbers(dates, "month") + np.asarray(dates.day))
    return pd.Index(period_numbers(dates, unit))


def _period_starts(numbers: Array, unit: str, like: Any) -> Array:
    """When some numbered periods begin, as `elapsed` counts in the calendar of the dates `like`."""
    if unit == "day":
        return numbers * DAY
    months = 12 * numbers if unit == "year" else numbers
    if not isinstance(like, xr.CFTimeIndex):
        return (months - 12 * 1970).astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)
    return elapsed(xr.CFTimeIndex([like.date_type(month // 12, month % 12 + 1, 1) for month in months.tolist()]))


def period_unit(dates: pd.Index) -> str | None:
    """The longest of `PERIODS` that some dates stand for, or None if they are finer or irregular.

    No two may share a period. Either the dates keep their place within the periods, or most periods follow one another
    and the dates have no even step of their own, such as five weeks.
    """
    dates = dates.unique()
    lengths = np.diff(np.sort(elapsed(dates)))
    if len(dates) > lengths.sum() // DAY + 2:  # more than one a day
        return None
    for unit in PERIODS:
        numbers = period_numbers(dates, unit)
        gaps = np.diff(np.sort(numbers))
        if not len(gaps) or not gaps.all():
            continue
        if (gaps == 1).all() or np.ptp(_offsets(dates, numbers, unit), axis=1).min() <= SAME_PLACE[unit]:
            return unit
        if np.median(gaps) == 1 and (lengths % lengths.min()).any():
            return unit
    return None


def _offsets(dates: pd.Index, numbers: Array, unit: str) -> Array:
    """How long after the start, the middle and the end of some numbered periods each date is, (3, n)."""
    starts = _period_starts(numbers, unit, dates)
    ends = _period_starts(numbers + 1, unit, dates)
    return elapsed(dates) - np.stack([starts, (starts + ends) // 2, ends])


@dataclass(frozen=True)
class Stamp:
    """Where a series puts the date of each period, such as on the 16th, in the middle or on the last day.

    Attributes
    ----------
    unit : one of `PERIODS`
    anchor, offset : the date is `offset` microseconds after the period's start (0), middle (1) or end (2)
    inside : whether it keeps within the period, however short that is
    """

    unit: str
    anchor: int
    offset: int
    inside: bool

    @classmethod
    def of(cls, dates: pd.Index, numbers: Array, unit: str) -> Stamp:
        """The rule that best gives these dates for those numbered periods."""
        offsets = _offsets(dates, numbers, unit)
        usual = np.sort(offsets, axis=1)[:, len(dates) // 2]
        anchor = int(np.abs(offsets - usual[:, None]).mean(axis=1).argmin())
        return cls(unit, anchor, int(usual[anchor]), bool((offsets[0] >= 0).all() and (offsets[2] < 0).all()))

    def dates(self, numbers: Array, like: pd.Index) -> pd.Index:
        """The dates of some numbered periods, in the calendar of the dates `like`."""
        starts = _period_starts(numbers, self.unit, like)
        ends = _period_starts(numbers + 1, self.unit, like)
        times = starts + (ends - starts) * self.anchor // 2 + self.offset
        return dates_at(np.clip(times, starts, ends - DAY + times % DAY) if self.inside else times, like)


@dataclass(frozen=True)
class Step:
    """The time from one sample to the next: `size` of a `unit`.

    That is one of `PERIODS`, "microsecond" for finer dates and for durations, or "" for times that are plain numbers.
    """

    unit: str
    size: float

    @classmethod
    def of(cls, *series: pd.Index) -> Step:
        """The shortest step in some lists of times, in which steps may be absent.

        Raises
        ------
        ValueError
            If the times are not whole steps apart, or are too few to tell.
        """
        dated = [dates for dates in map(as_dates, series) if dates is not None]
        kinds = {"date" if as_dates(times) is not None else times.dtype.kind == "m" for times in series}
        if len(kinds) > 1:
            firsts = " and ".join(str(times[0]) for times in series)
            raise ValueError(f"lag needs times of one kind in both inputs, but they begin with {firsts}.")
        units = {period_unit(dates) for dates in dated if dates.nunique() > 1}
        if dated and units and None not in units:
            unit = max(map(str, units), key=PERIODS.index)
            numbers = [period_numbers(dates, unit) for dates in dated]
        elif dated:
            unit = "microsecond"
            numbers = [elapsed(dates, by_clock=False) for dates in dated]
        else:
            unit = "microsecond" if series[0].dtype.kind == "m" else ""
            numbers = [times.values / np.timedelta64(1, "us") if unit else times.to_numpy() for times in series]
        gaps = np.concatenate([np.diff(np.sort(pd.unique(values))) for values in numbers])
        if not len(gaps):
            raise ValueError("lag counts steps of time, and a single time does not tell how long a step is.")
        whole = gaps.dtype.kind in "iu"
        counts = np.round(gaps / np.median(gaps[gaps < 1.5 * gaps.min()]))
        size = gaps.min() if whole else gaps.sum(dtype=np.float64) / counts.sum()
        if (gaps % size).any() if whole else not (np.abs(gaps / size - counts) <= OFF_GRID).all():
            raise ValueError(
                f"lag counts steps of time, but the times from {series[0][0]} on are not a whole number of steps "
                "apart. Resample both inputs to even steps, or drop their times to count in rows."
            )
        return cls(unit, size.item())

    def after(self, times: pd.Index, count: int) -> pd.Index:
        """The times that are `count` steps later. Each keeps its place in its month or year."""
        shift = count * self.size
        dates: Any = as_dates(times)
        if not self.unit:
            whole = times.dtype.kind in "iu" and shift == int(shift)
            return pd.Index(times.to_numpy(np.int64) + int(shift) if whole else times.to_numpy(np.float64) + shift)
        if self.unit in ("year", "month"):
            numbers = period_numbers(dates, self.unit)
            return Stamp.of(dates, numbers, self.unit).dates(numbers + int(shift), dates)
        if self.unit == "day":
            return dates_at(elapsed(dates) + int(shift) * DAY, dates)
        duration = pd.Timedelta(shift, "us")
        if isinstance(dates, xr.CFTimeIndex):
            return dates + duration.to_pytimedelta()
        return (times if dates is None else dates) + duration

    def following(self, times: pd.Index, count: int) -> pd.Index:
        """The next `count` times after the last of some, which are in order."""
        counts = np.arange(1, count + 1)
        if self.unit in ("year", "month"):
            numbers = period_numbers(times, self.unit)
            later = Stamp.of(times, numbers, self.unit).dates(numbers[-1] + int(self.size) * counts, times)
        else:
            later = self.after(times[-1:], 1).append([self.after(times[-1:], number) for number in counts[1:].tolist()])
        return later.as_unit(times.unit) if isinstance(times, pd.DatetimeIndex) else later  # type: ignore[attr-defined]

    def describe(self, count: int = 1) -> str:
        """The length of `count` steps, such as "3 months"."""
        length, unit = count * self.size, self.unit
        if unit == "microsecond":
            unit = next((name for name, size in FIXED_UNITS.items() if length % size == 0), "second")
            length /= FIXED_UNITS[unit]
        return f"{length:g} {unit}{'s' if unit and abs(length) != 1 else ''}".strip()
