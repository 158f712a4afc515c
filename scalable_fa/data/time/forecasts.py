"""The time at which each sample is valid, which for a forecast is its start plus its lead."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.table import Table
from scalable_fa.data.time.times import Labels, all_dates, at_middles, find_times, label_names, sample_labels
from scalable_fa.engine.system.doubts import doubt

# These match a name in lower case, without its underscores and spaces.
START_NAME = re.compile(r"(forecast|fcst)?(init|start|ref|issue|base|run|analysis|origin).*|s|forecastdate|hdate")
VALID_NAME = re.compile(r"(valid|verif|target).*")
LEAD_NAME = re.compile(
    r"(forecast|fcst|fc)?(lead(s|time.*|month|day|hour|week|year)?|horizon)"
    r"|(forecast|fcst|fc|f)(period|step|month|day|hour|hr|week|year)s?"
)
LEAD_DIMENSION_NAME = re.compile(r"steps?|l|tau")  # too common to mean a lead anywhere but on a dimension

MONTHS_IN = {"month": 1, "mon": 1, "season": 3, "year": 12, "yr": 12}
SECONDS_IN = {"second": 1, "sec": 1, "minute": 60, "min": 60, "hour": 3600, "hr": 3600, "h": 3600}
SECONDS_IN |= {"day": 86400, "d": 86400, "pentad": 5 * 86400, "week": 7 * 86400}


def valid_times(table: Table) -> Labels | None:
    """The times at which the samples are valid: a coordinate of such dates under any name, or a start plus a lead.

    Where the data is no forecast, they are those of `find_times`. A lead that cannot be added raises a doubt.
    """
    times = find_times(table)
    if times is None or not times.are_dates:
        return times
    dates = all_dates(table)
    leads = _leads(table)
    if len(dates) == 1 and not leads:
        return times
    stated = [labels for labels in dates if _is_stated_valid(labels, times, dates, leads)]
    if stated:
        times = max(stated, key=lambda labels: (_is_named_valid(labels), len(_varying_axes(labels))))
    # Where the start has a coordinate of its own that tells the leads apart, the other dates are the valid ones.
    starts = [labels for labels in dates if labels.name != times.name and _is_start(labels)]
    covered = _varying_axes(times).union(*map(_varying_axes, starts))
    unspanned = [lead for lead in leads if not _axes_of(lead) <= covered]
    if unspanned:
        return _with_leads(table, times, unspanned)
    leads = [lead for lead in leads if _is_lead(lead) and lead.values.to_numpy().astype(bool).any()]
    if not leads or _is_named_valid(times):
        return times
    if _is_start(times):
        return _with_leads(table, times, leads[:1])
    along_lead = leads[0].name in table.layout.sample_dims and len(leads[0].values) > 1
    if len(dates) == 1 and not along_lead:
        doubt(
            "lead_times",
            f"The samples have a lead, {leads[0].name!r}, and nothing says whether {times.name!r} is the start of the "
            "forecast or the time at which it is valid. Rename it to 'init' if it is the start, or to 'valid_time'.",
        )
    return times


def _plain_name(name: Hashable) -> str:
    return re.sub(r"[_ -]", "", str(name).lower())


def _is_start(dates: Labels) -> bool:
    """Whether dates say that they are those on which forecasts began."""
    if dates.attrs.get("standard_name") == "forecast_reference_time":
        return True
    return bool(START_NAME.fullmatch(_plain_name(dates.name)))


def _is_named_valid(dates: Labels) -> bool:
    """Whether dates say that they are those at which the samples are valid."""
    if VALID_NAME.fullmatch(_plain_name(dates.name)):
        return True
    return dates.attrs.get("standard_name") == "time" and not _is_start(dates)


def _is_stated_valid(labels: Labels, times: Labels, dates: list[Labels], leads: list[Labels]) -> bool:
    """Whether some of the `dates` are valid times, where `times` are those that label the samples."""
    if labels.name == times.name or _is_start(labels):
        return False
    own = _varying_axes(labels)
    others = _varying_axes(times)
    if not own >= others:
        return False
    if own > others:
        return bool(leads) or _is_named_valid(labels) or not _is_named_valid(times)
    if _is_named_valid(times):
        return False
    has_lead = any(map(_is_lead, leads))
    if _is_named_valid(labels):
        return (has_lead or _is_start(times)) and _is_later(labels, times)
    # A table's "start" may as well be that of an interval, whose end is no valid time.
    is_forecast = has_lead or (_is_start(times) and not _plain_name(times.name).startswith("start"))
    return is_forecast and len(dates) == 2 and _is_later(labels, times)


def _is_later(dates: Labels, starts: Labels) -> bool:
    """Whether no date comes before its start."""
    return not (dates.numbers.reshape(dates.shape) < starts.numbers.reshape(starts.shape)).any()


def _varying_axes(dates: Labels) -> set[int]:
    """The sample axes along which some dates change."""
    numbers = dates.numbers.reshape(dates.shape)
    return {axis for axis in _axes_of(dates) if (np.abs(np.diff(numbers, axis=axis)) > 0).any()}


def _axes_of(labels: Labels) -> set[int]:
    return {axis for axis, size in enumerate(labels.shape) if size > 1}


def _is_lead(labels: Labels) -> bool:
    """Whether a coordinate says that it holds leads."""
    name = _plain_name(labels.name)
    if labels.attrs.get("standard_name") == "forecast_period" or LEAD_NAME.fullmatch(name):
        return True
    return bool(LEAD_DIMENSION_NAME.fullmatch(name)) and _is_duration(labels)


def _unit_of(labels: Labels) -> str:
    return str(labels.attrs.get("units", "")).strip().lower().removesuffix("s")


def _is_duration(labels: Labels) -> bool:
    return labels.values.dtype.kind == "m" or _unit_of(labels) in MONTHS_IN | SECONDS_IN


def _leads(table: Table) -> list[Labels]:
    """The coordinates that may hold leads, with durations first. No two lie along the same axes."""
    dims = () if table.labels is None else table.layout.sample_dims
    names = label_names(table)
    found = []
    for name in dict.fromkeys([*dims, *names]):
        plain = _plain_name(name)
        is_named = LEAD_NAME.fullmatch(plain) or LEAD_DIMENSION_NAME.fullmatch(plain)
        attrs = table.labels.variables[name].attrs if table.labels is not None and name in names else {}
        if not (is_named or name in dims or attrs.get("standard_name") == "forecast_period"):
            continue
        labels = sample_labels(table, name) if name in names else _positions(table, name)
        is_lead_dimension = name in dims and (is_named or _is_duration(labels))
        if labels.values.dtype.kind in "iufm" and (is_lead_dimension or _is_lead(labels)):
            found.append(labels)
    by_axes: dict[tuple[int, ...], Labels] = {}
    for labels in sorted(found, key=lambda labels: not _is_duration(labels)):
        by_axes.setdefault(labels.shape, labels)
    return list(by_axes.values())


def _positions(table: Table, dim: Hashable) -> Labels:
    """The numbers 0, 1, 2, ... along a sample dimension that has no coordinate."""
    sizes = zip(table.layout.sample_dims, table.matrix.sample_shape, strict=True)
    shape = tuple(size if name == dim else 1 for name, size in sizes)
    return Labels(dim, pd.RangeIndex(max(shape)), shape, {})


def _with_leads(table: Table, starts: Labels, leads: list[Labels]) -> Labels:
    """The starts plus each of the leads. If the doubt about a lead with no units is settled, that one is left out."""
    times = starts
    for lead in leads:
        if not _is_duration(lead):
            doubt(
                "lead_times",
                f"The dates of {starts.name!r} seem to be the starts of forecasts, but their lead, {lead.name!r}, has "
                "no unit of time, so every lead would get the climatology and trend of its start. Give it one, as with "
                f'data[{lead.name!r}].attrs["units"] = "months" (or "days" or "hours"), where lead 0 is the start; or '
                "add a coordinate 'valid_time'.",
            )
            continue
        if lead.values.isna().any():
            raise ValueError(f"Some of the leads in {lead.name!r} are missing. Leave those samples out.")
        times = _later_by(at_middles(table, times), lead)
    return times


def _later_by(starts: Labels, lead: Labels) -> Labels:
    """Each start plus each lead, as labels that are no coordinate of the table."""
    shape = np.broadcast_shapes(starts.shape, lead.shape)
    places = np.broadcast_to(np.arange(len(starts.values)).reshape(starts.shape), shape).ravel()
    dates = starts.values[places]
    unit = _unit_of(lead)
    is_timedelta = lead.values.dtype.kind == "m"
    amounts = np.broadcast_to(lead.numbers.reshape(lead.shape), shape).ravel()
    if not is_timedelta and unit in MONTHS_IN:
        dates = _plus_months(dates, amounts * MONTHS_IN[unit])
    else:
        dates = _plus_seconds(dates, amounts if is_timedelta else amounts * SECONDS_IN[unit])
    return replace(starts, name=f"{starts.name} + {lead.name}", values=dates, shape=shape, attrs={})


def _plus_seconds(dates: Any, seconds: Array) -> pd.Index:
    if isinstance(dates, xr.CFTimeIndex):
        return xr.CFTimeIndex([date + timedelta(seconds=step) for date, step in zip(dates, seconds, strict=True)])
    return dates + pd.TimedeltaIndex(np.round(seconds).astype("timedelta64[s]"))


def _plus_months(dates: Any, months: Array) -> pd.Index:
    """Dates some months of their calendar later. A day that the month lacks becomes its last."""
    whole = np.floor(months).astype(int)
    if isinstance(dates, xr.CFTimeIndex):
        later: Any = xr.CFTimeIndex([_months_after(date, count) for date, count in zip(dates, whole, strict=True)])
        days = np.array([date.daysinmonth for date in later])
    else:
        counts = np.unique(whole)
        groups = [np.flatnonzero(whole == count) for count in counts]
        local = dates.tz_localize(None)
        pieces = [local[rows] + pd.DateOffset(months=int(count)) for rows, count in zip(groups, counts, strict=True)]
        later = pieces[0].append(pieces[1:])[np.argsort(np.concatenate(groups))]
        later = later.tz_localize(dates.tz, ambiguous=np.zeros(len(later), bool), nonexistent="shift_forward")
        days = later.days_in_month.to_numpy()
    return _plus_seconds(later, (months - whole) * days * 86400.0)


def _months_after(date: Any, count: int) -> Any:
    years, month = divmod(date.month - 1 + int(count), 12)
    first = date.replace(year=date.year + years, month=month + 1, day=1)
    return first.replace(day=min(date.day, first.daysinmonth))
