"""The base period of a climatology: its two ends, and which samples lie between them."""

from __future__ import annotations

import re
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.time.times import Labels

BasePeriod: TypeAlias = tuple[str, ...]  # the first and the last time as text, with "" for an open end; or empty

DATE = re.compile(r"(\d{1,4})(?:-(\d\d?)(?:-(\d\d?)(?:[T ](\d\d?)(?::(\d\d)(?::(\d\d))?)?)?)?)?")
NUMBER = re.compile(r"-?\d+(\.\d*)?(e[-+]?\d+)?")
DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")
PART_RANGES = ((0, 9999), (1, 12), (1, 31), (0, 23), (0, 59), (0, 59))


def checked_base_period(given: Any) -> BasePeriod:
    """The parameter `base_period` in its one spelling."""
    if given is None:
        return ()
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if is_pair and all(isinstance(end, str | Real | None) for end in given):
        ends = tuple("" if end is None else str(end).strip() for end in given)
        if all(not end or _date_parts(end) or NUMBER.fullmatch(end) for end in ends):
            return ends
    raise ValueError(
        'base_period must be None, or a first and a last time as text, such as ("1991", "2020") or '
        f'("1991-01", "2020-06-30") (--base-period 1991:2020), not {given!r}.'
    )


def within(base: BasePeriod, times: Labels) -> Array:
    """Which times lie in a base period, in the shape of their labels. All of its last year, month or day counts."""
    first, last = base
    inside = np.ones(len(times.values), bool)
    if first:
        inside &= _difference(times, first) >= 0
    if last:
        inside &= _difference(times, last) <= 0
    return inside.reshape(times.shape)


def _date_parts(text: str) -> list[int]:
    """The year, month, day and so on, as far as a date gives them. There are none if the text is no date."""
    found = DATE.fullmatch(text)
    parts = [int(part) for part in found.groups() if part] if found else []
    valid = all(low <= part <= high for part, (low, high) in zip(parts, PART_RANGES, strict=False))
    return parts if valid else []


def _difference(times: Labels, end: str) -> Array:
    """Numbers that are negative for times before one end of a period, 0 for those within it, and positive after it."""
    if not times.are_dates:
        if not NUMBER.fullmatch(end):
            raise ValueError(f"base_period has the date {end}, but {times.name!r} holds plain numbers.")
        return times.numbers - float(end)
    parts = _date_parts(end)
    if not parts:
        raise ValueError(f"{times.name!r} holds dates, but base_period has {end}, which is no date such as 1991-01.")
    difference = np.zeros(len(times.values), np.int64)
    for name, part in zip(DATE_PARTS, parts, strict=False):
        difference = 100 * difference + np.asarray(getattr(times.values, name)) - part
    return difference
