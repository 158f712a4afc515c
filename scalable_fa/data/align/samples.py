"""Telling which samples of two inputs are the same: by their labels, their periods or their intervals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import cftime
import numpy as np
import pandas as pd

from scalable_fa.data.align.periods import OFF_GRID, Step, as_dates, elapsed, period_keys, period_unit
from scalable_fa.data.cf.bounds import DURATION, Intervals
from scalable_fa.data.cf.conventions import TIME_NAMES, plain_labels

STEP_NAMES = {*TIME_NAMES, "year", "years", "step"}  # of a level of numbers that is time


def time_level(labels: pd.Index) -> int | None:
    """Which level of some labels is time: dates, or else numbers that are the only level or are named as time."""
    levels = [labels.get_level_values(level) for level in range(labels.nlevels)]
    dated = (at for at, level in enumerate(levels) if as_dates(level) is not None)
    numbered = (
        at
        for at, level in enumerate(levels)
        if level.dtype.kind in "iufm" and not level.hasnans
        if len(levels) == 1 or str(level.name).lower() in STEP_NAMES
    )
    return next(dated, next(numbered, None))


@dataclass(frozen=True)
class Samples:
    """The labels along one sample dimension, and the intervals that they stand for if they are dates with bounds."""

    labels: pd.Index
    intervals: Intervals | None = None

    def times(self) -> pd.Index:
        """The time of each sample: the middle of its interval, or else its label."""
        level = time_level(self.labels)
        if level is None:
            raise ValueError(
                f"lag counts steps of time, but the samples have labels such as {self.labels[0]!r}, and not all are "
                "dates or numbers. Label them by their times, or drop the labels to count in rows."
            )
        if self.intervals and self.labels.nlevels == 1:
            return pd.Index(self.intervals.middles)
        return self.labels.get_level_values(level)

    def n_series(self) -> int:
        """How many series the samples make up, such as one for each site."""
        level = time_level(self.labels)
        return 1 if level is None or self.labels.nlevels == 1 else len(self.labels.droplevel(level).unique())

    def after(self, step: Step, count: int) -> Samples:
        """The samples that are `count` steps later."""
        if self.intervals and self.labels.nlevels == 1:
            starts, ends, middles = (
                step.after(pd.Index(dates), count).values
                for dates in (self.intervals.starts, self.intervals.ends, self.intervals.middles)
            )
            before = np.asarray(middles - starts).astype(DURATION)
            after = np.asarray(ends - middles).astype(DURATION)
            return Samples(pd.Index(middles), Intervals(pd.Index(middles), before, after))
        return self.at(step.after(self.times(), count))

    def at(self, times: pd.Index) -> Samples:
        """The samples with other times, and with any other levels of their labels as they are."""
        levels = [self.labels.get_level_values(level) for level in range(self.labels.nlevels)]
        levels[time_level(self.labels) or 0] = times
        return Samples(levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels, names=self.labels.names))


class Keys(NamedTuple):
    """A key for each sample of two inputs, equal where the samples are the same; and any warning about that."""

    ours: pd.Index
    theirs: pd.Index
    doubt: str = ""


def matching_keys(ours: Samples, theirs: Samples) -> Keys:
    """The keys by which to match two inputs' samples."""
    if ours.labels.nlevels > 1 or theirs.labels.nlevels > 1:
        return _by_levels(ours.labels, theirs.labels)
    return _by_intervals(ours, theirs) or _by_periods(ours, theirs) or Keys(*_comparable(ours.labels, theirs.labels))


def lagged_keys(ours: Samples, theirs: Samples, step: Step, lag: int) -> Keys:
    """The keys by which to match each of our samples with theirs that is `lag` steps later."""
    later = ours.after(step, lag)
    if step.unit:
        return matching_keys(later, theirs)
    # Sums of real numbers are rounded, so a time that is near one of theirs is taken for that.
    known = pd.Index(np.unique(theirs.times()))
    times = later.times()
    nearest = known.get_indexer(times, method="nearest", tolerance=OFF_GRID * step.size)
    return matching_keys(later.at(pd.Index(np.where(nearest < 0, times, known[nearest]))), theirs)


def _by_levels(ours: pd.Index, theirs: pd.Index) -> Keys:
    """Labels of several levels, each matched with that of the same name, or else in the same place."""
    if ours.nlevels != theirs.nlevels:
        return Keys(ours, theirs)
    same_names = set(ours.names) == set(theirs.names) and len(set(ours.names)) == ours.nlevels
    levels: Any = ours.names if same_names else range(ours.nlevels)
    found = [matching_keys(*(Samples(labels.get_level_values(level)) for labels in (ours, theirs))) for level in levels]
    our_levels, their_levels, doubts = zip(*found, strict=True)
    return Keys(pd.MultiIndex.from_arrays(our_levels), pd.MultiIndex.from_arrays(their_levels), "".join(doubts))


def _by_intervals(ours: Samples, theirs: Samples) -> Keys | None:
    """Keys by the dates' bounds, or None if those do not tell."""
    if ours.intervals and theirs.intervals:
        # A month has another middle in each calendar, but the same start.
        starts = _comparable(pd.Index(ours.intervals.starts), pd.Index(theirs.intervals.starts))
        by_periods = _by_periods(ours, theirs)
        least = 1 if by_periods is None else max(1, by_periods.ours.isin(by_periods.theirs).sum())
        return Keys(*starts) if starts[0].isin(starts[1]).sum() >= least else None
    if ours.intervals and (within := _dates_within(ours.intervals, theirs.labels)) is not None:
        return Keys(*_comparable(within, theirs.labels))
    if theirs.intervals and (within := _dates_within(theirs.intervals, ours.labels)) is not None:
        return Keys(*_comparable(ours.labels, within))
    return None


def _dates_within(intervals: Intervals, others: pd.Index) -> pd.Index | None:
    """For each interval, the one of some dates without bounds that lies in it, or else its middle.

    It is None if no interval holds one of them, or if any holds several.
    """
    others = plain_labels(others)
    if not isinstance(others[0], cftime.datetime | pd.Timestamp):
        return None
    starts, ends, middles, dates = (
        _written_dates(pd.Index(values)) if object in (others.dtype, intervals.dates.dtype) else pd.Index(values)
        for values in (intervals.starts, intervals.ends, intervals.middles, others)
    )
    rising = dates.sort_values()
    first = rising.searchsorted(starts)
    counts = rising.searchsorted(ends) - first
    if counts.max() != 1:
        return None
    return rising[first.clip(max=len(rising) - 1)].where(counts == 1, middles)


def _by_periods(ours: Samples, theirs: Samples) -> Keys | None:
    """Keys by year, month or day, or None unless both inputs have one sample in each such period at most.

    One month of each year goes with that month of a monthly input. A month never goes with one of its days.
    """
    if as_dates(ours.labels) is None or as_dates(theirs.labels) is None:
        return None
    our_dates, their_dates = _on_one_clock(as_dates(ours.times()), as_dates(theirs.times()))
    units = {period_unit(dates) for dates in (our_dates, their_dates) if dates.nunique() > 1}
    unit = "month" if units == {"year", "month"} else units.pop() if len(units) == 1 else None
    if unit is None:
        return None
    our_keys = period_keys(our_dates, unit)
    their_keys = period_keys(their_dates, unit)
    if unit == "year" and (shared := our_keys.intersection(their_keys)).size:
        ours_then = our_dates[our_keys == shared[0]][0]
        theirs_then = their_dates[their_keys == shared[0]][0]
        return Keys(our_keys, their_keys, _doubt_about_years(ours_then, theirs_then))
    return Keys(our_keys, their_keys)


def _on_one_clock(ours: Any, theirs: Any) -> tuple[pd.Index, pd.Index]:
    """Two lists of dates in one time zone, if they share instants. Otherwise each has the days of its own zone."""
    zone = getattr(ours, "tz", None) or getattr(theirs, "tz", None)
    if zone is None or object in (ours.dtype, theirs.dtype):
        return ours, theirs
    if not np.isin(elapsed(ours, by_clock=False), elapsed(theirs, by_clock=False)).any():
        return ours, theirs
    ours, theirs = ((dates if dates.tz else dates.tz_localize("UTC")).tz_convert(zone) for dates in (ours, theirs))
    return ours, theirs


def _doubt_about_years(ours: Any, theirs: Any) -> str:
    """A warning if two dates of one year may stand for different seasons, and so perhaps belong to different pairs."""
    whole_years = all(
        date.month in (6, 7) or (date.month, date.day) == (1, 1) or _ends_year(date) for date in (ours, theirs)
    )
    if ours.month == theirs.month or whole_years:
        return ""
    return (
        "Each input has one sample a year, so they are paired by calendar year, and a lag counts years. The first is "
        f"dated in month {ours.month} and the second in month {theirs.month}. If a season of one goes with the next "
        "year's of the other, as a winter that is dated in December does, add 1 or -1 to lag."
    )


def _ends_year(date: Any) -> bool:
    return bool(date.month == 12 and date.day >= 30)


def _comparable(ours: pd.Index, theirs: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Two lists of labels in a form in which those of the same sample are equal."""
    ours = plain_labels(ours)
    theirs = plain_labels(theirs)
    if any(isinstance(labels[0], cftime.datetime) for labels in (ours, theirs)):
        return _written_dates(ours), _written_dates(theirs)
    if np.float32 in (ours.dtype, theirs.dtype) and ours.dtype.kind == theirs.dtype.kind:
        return ours.astype(np.float32), theirs.astype(np.float32)
    return ours, theirs


def _written_dates(labels: pd.Index) -> pd.Index:
    """Dates as text, which is the same in every calendar. Other labels stay as they are."""
    if not isinstance(labels[0], cftime.datetime | pd.Timestamp):
        return labels
    return pd.Index([date.isoformat() for date in labels])
