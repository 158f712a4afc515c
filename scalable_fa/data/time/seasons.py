"""From the samples' labels to the `Design` of a climatology and a trend."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.periods import refuse_spelled
from scalable_fa.data.cf.conventions import plain_labels
from scalable_fa.data.table import Table
from scalable_fa.data.time.base_period import BasePeriod, within
from scalable_fa.data.time.forecasts import valid_times
from scalable_fa.data.time.times import (
    Labels,
    Period,
    at_middles,
    find_times,
    label_names,
    sample_labels,
    year_length,
)
from scalable_fa.engine.system.doubts import doubt

HARMONIC = "harmonic"
HARMONICS = 3
OF_DATES = ("month", "season", "dayofyear", "hour")
SEASONS = np.array(["DJF", "MAM", "JJA", "SON"], object)
ONE_GROUP = ("mean",)


@dataclass(frozen=True)
class Scheme:
    """How samples are given their groups and terms in time. It is the same for a fit and for later data.

    Attributes
    ----------
    climatology, degree : what was asked for
    groups : the label of each group
    unit, calendar : those of the times, as in `Labels`
    origin, span : the trend is in powers of (time - origin) / span
    by_bounds : whether a time with bounds counts as their middle. Earlier releases took its label.
    zone : the time zone in which months, days and hours are counted, if the times had one
    base : the period whose rows give the climatology, if they are not all
    """

    climatology: str | None
    degree: int
    groups: tuple[Any, ...] = ()
    unit: str = ""
    calendar: str = ""
    origin: float = 0.0
    span: float = 1.0
    by_bounds: bool = field(default=False, compare=False)
    zone: str = field(default="", compare=False)
    base: BasePeriod = ()

    @property
    def asked(self) -> tuple[Any, ...]:
        """What the model's parameters settle, whatever the data."""
        return self.climatology, self.degree, self.base

    @property
    def harmonics(self) -> int:
        """The number of annual harmonics."""
        return HARMONICS if self.climatology == HARMONIC else 0

    @property
    def without_rows(self) -> Design:
        """The design, for work on sums alone."""
        terms = (self.harmonics, self.degree, self.origin, self.span)
        return Design((0,), np.zeros((), int), len(self.groups), np.zeros(()), *terms, self)

    def goes_on_from(self, earlier: Scheme) -> bool:
        """Whether this is an earlier scheme, with perhaps more groups after its own."""
        pairs = zip(earlier.groups, self.groups, strict=False)
        same = len(self.groups) >= len(earlier.groups) and all(new in (old, str(old)) for old, new in pairs)
        return same and replace(self, groups=earlier.groups) == earlier

    def begun_on(self, table: Table) -> Scheme:
        """The scheme with the clock of a table, and an origin amid its times."""
        scheme = replace(self, by_bounds=True)
        times = scheme._times(table)
        if times is None:
            return scheme
        if self.degree:
            refuse_spelled(times.values, "detrend")
        period = times.period()
        assert period is not None
        span = (period.end - period.start) / 2 or 1.0
        zone = _zone_name(times.values)
        return replace(scheme, unit=times.unit, calendar=times.calendar, origin=period.middle, span=span, zone=zone)

    def design(self, table: Table, growing: bool = False) -> Design:
        """The design of a table's rows. If the scheme is `growing`, new groups go after those that it has."""
        times = self._times(table)
        if times is not None:
            self._check_clock(times)
        codes, labels = self._groups(table, times)
        groups_so_far = self.groups
        if any(isinstance(label, str) for label in (*labels, *groups_so_far)):  # as where site 3A joins 1 and 2
            labels = list(map(str, labels))
            groups_so_far = tuple(map(str, groups_so_far))
        known = set(groups_so_far)
        new = [label for label in labels if label not in known]
        if new and not growing:
            raise ValueError(
                f"The data has samples whose {self.climatology} is {listing(new)}, which the model's climatology never "
                f"saw: it has {listing(self.groups)}. Leave those samples out, or fit to a record that covers them."
            )
        scheme = replace(self, groups=(*groups_so_far, *new))
        numbers = {label: number for number, label in enumerate(scheme.groups)}
        groups = np.array([numbers[label] for label in labels], np.int32)[codes]
        design = replace(scheme.without_rows, shape=table.matrix.sample_shape, groups=groups)
        if self.base and times is not None:
            design = replace(design, base=within(self.base, times))
        return replace(design, times=times.numbers.reshape(times.shape)) if times and design.n_terms else design

    def _by_coordinate(self, table: Table) -> bool:
        return self.climatology not in (None, HARMONIC) and self.climatology in label_names(table)

    def _times(self, table: Table) -> Labels | None:
        """The samples' times, if they are needed."""
        by_dates = self.climatology in (*OF_DATES, HARMONIC) and not self._by_coordinate(table)
        if not (by_dates or self.degree or self.base):
            return None
        asked = f"climatology={self.climatology!r}" if by_dates else "detrend" if self.degree else "base_period"
        times = valid_times(table)
        if times is None:
            raise ValueError(
                f"{asked} needs the time of each sample, and the data has none. Give an xarray object with a time "
                "coordinate along its samples, a DataFrame whose index is dates, or for a table index= (--index) with "
                "a column of dates such as 2020-01-31."
            )
        if by_dates and not times.are_dates:
            raise ValueError(
                f"{asked} needs dates, but {times.name!r} holds plain numbers. Decode them, or add a coordinate that "
                "gives each sample's group, and name that."
            )
        if not np.isfinite(times.numbers).all():
            raise ValueError(f"{asked} needs the time of each sample, but some of {times.name!r} are missing.")
        if self.zone and getattr(times.values, "tz", None):
            return replace(times, values=pd.DatetimeIndex(times.values).tz_convert(self.zone))
        middles = at_middles(table, times)
        if self.by_bounds:
            return middles
        if by_dates and middles is not times and self._groups_differ(table, times, middles):
            doubt(
                "time_bounds",
                f"The climatology was fitted by an earlier release, which took each {times.name!r} as it is labelled. "
                f"By their bounds, these samples belong to another {self.climatology}. Fit the model again; for an "
                "update, pass rebuild=True (--rebuild).",
            )
        return times

    def _groups_differ(self, table: Table, one: Labels, other: Labels) -> bool:
        """Whether two versions of the samples' times put any sample in different groups."""
        groups = (self._groups(table, times) for times in (one, other))
        first, second = (np.array(labels)[codes] for codes, labels in groups)
        return not np.array_equal(first, second)

    def _check_clock(self, times: Labels) -> None:
        if self.degree and (bool(times.calendar), times.unit) != (bool(self.calendar), self.unit):
            ours, theirs = _clock(self.calendar, self.unit), _clock(times.calendar, times.unit)
            raise ValueError(
                f"The model's trend runs on {ours}, but the data's {times.name!r} has {theirs}. Convert it."
            )
        days = year_length(times.calendar), year_length(self.calendar)
        if self.climatology == "dayofyear" and self.calendar and abs(days[0] - days[1]) > 1:
            raise ValueError(
                f"The model's days of the year are those of the {self.calendar} calendar, and the data's of the "
                f"{times.calendar} one. Use xarray's convert_calendar first."
            )

    def _groups(self, table: Table, times: Labels | None) -> tuple[Array, list[Any]]:
        """Each sample's place among the sorted labels of the table's groups, and those labels."""
        if self.climatology in (None, HARMONIC):
            return np.zeros((), int), list(ONE_GROUP)
        if self._by_coordinate(table):
            source = sample_labels(table, self.climatology)
            values = source.values
        elif times is not None and self.climatology in OF_DATES:
            source = times
            values = _date_part(times.values, self.climatology)
        else:
            raise ValueError(
                f"climatology must be {listing([*OF_DATES, HARMONIC])} or a coordinate of the samples, not "
                f"{self.climatology!r}. The data's are: {listing(filter(None, label_names(table)))}."
            )
        if values.isna().any():
            raise ValueError(f"Some samples have no {self.climatology!r}. Give each a value, or leave them out.")
        labels = plain_labels(values)
        codes, found = pd.factorize(labels if labels.dtype.kind in "biuf" else labels.astype(str), sort=True)
        return codes.reshape(source.shape), found.tolist()


def _date_part(dates: Any, name: str) -> pd.Index:
    """One of `OF_DATES`, of each date."""
    if name == "season":
        return pd.Index(SEASONS[np.asarray(dates.month) % 12 // 3])
    if name != "dayofyear":
        return pd.Index(getattr(dates, name))
    if isinstance(dates, pd.DatetimeIndex):
        return pd.Index(dates.day_of_year)
    return pd.Index([date.dayofyr for date in dates])


def _zone_name(times: pd.Index) -> str:
    """The name of a time zone, such as "Europe/Berlin" or "UTC+01:00"; or "" for none, or one without such a name."""
    name = str(getattr(times, "tz", None) or "")
    return name if re.fullmatch(r"[\w/+:-]+", name) else ""


def _clock(calendar: str, unit: str) -> str:
    return "dates" if calendar else f"numbers in {unit!r}" if unit else "numbers with no units"


def period_of(table: Table) -> Period | None:
    """The span of a table's times, if it has any."""
    times = find_times(table)
    return times.period() if times else None
