"""Telling a column of ids or dates from a measurement, by its name and by what the first pass found of its values."""

from __future__ import annotations

import re

import numpy as np

from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.variables import DATE_NAMES
from scalable_fa.data.layout import Layout
from scalable_fa.engine.system.doubts import doubt

# Patterns of whole names, in lower case and with one blank between their words.
IDS = re.compile(
    r"(.* )?(id|uid|identifier)|id [a-z].*|rownames?|unnamed 0|seqn"
    r"|(subject|subj|participant|respondent|patient|person|user|customer|case|sample|record|row) ?(id|no|nr|num|number)"
    r"|subject|participant|respondent"
)
COUNTERS = re.compile(r"index|idx|key|row|no|nr|number|case|obs|record|sample|patient|serial")  # if no two are equal
DATES = re.compile(r"(.* )?(date|datetime|timestamp|yyyymm|yyyymmdd|yyyymmddhh)|date .*|time|epoch")
TIMES = re.compile(r"t|time( .*)?|timestamp")  # if they are evenly spaced

# Names of parts of a date, and of days since some epoch, with the range that their values must then lie in.
CALENDAR = {
    "year|yr|yyyy": (1001, 2499),
    "month|mon|mnth": (1, 12),
    "day|dd|day of month": (1, 31),
    "doy|day of year|julian day|yday": (1, 366),
    "weekday|day of week": (0, 7),
    "hour|hour of day": (0, 24),
    "day|mjd|jd|bjd|hjd|julian date|julian day": (1e4, 3e6),
}

FIRST_YEAR = 1850
LAST_YEAR = 2040
EPOCH_SECONDS = (6.3e8, 2.21e9)  # 1990 and 2040
FEWEST_ROWS = 12  # from which values alone tell anything
WIDEST_UNNAMED = 1000  # features; among more, some would look like dates by chance
MOST_ALIKE = 3  # more columns of one kind are measurements of that size, or ranks


def check_identifiers(moments: Moments, used: Array, layout: Layout) -> None:
    """Stop if a `used` column of a table or matrix holds ids or dates. The cells of a grid never do."""
    labels = layout.column_labels()
    named = labels is not None and labels.dtype.kind == "O"
    if moments.extremes is None or not (named or layout.kind == "array"):
        return
    low, high = moments.extremes.copy()
    if moments.fills is not None:
        np.fmin.at(low, moments.fills.columns, moments.fills.values)
        np.fmax.at(high, moments.fills.columns, moments.fills.values)
    columns = np.flatnonzero(used & (high > low))
    low = low[columns]
    high = high[columns]
    rows = moments.size - moments.holes[columns]
    variance = moments.squares[columns] / moments.count[columns]
    with np.errstate(all="ignore"):  # the values may be huge
        whole = (low == np.rint(low)) & (high == np.rint(high))
        span = high - low
        spread = 12 * variance / span**2
        centred = np.abs(moments.mean[columns] - (low + high) / 2) < 1e-5 * span
        even = centred & (np.abs(spread - (rows + 1) / (rows - 1)) < 1e-4)
    distinct = whole & (span >= rows - 1)  # as far as the range tells
    found = _seldom(even & whole & (span == rows - 1) & (rows**4 > 1e4 * len(columns)), len(columns))
    if named or layout.width <= WIDEST_UNNAMED:
        found |= whole & _dates(low, high, distinct & (spread > 0.5) & (spread < 1.5))
    found &= rows >= FEWEST_ROWS
    if labels is not None and named:
        # Along a time axis, a variable that is called a date is left out unless the user has asked for it.
        asked_for = DATE_NAMES if layout.kind == "dataset" and "time" in layout.sample_dims else ()
        for at in np.flatnonzero(whole | even | (low > 1e4)):
            name = _words(labels[columns[at]])
            found[at] |= (
                (whole[at] and span[at] > 1 and bool(IDS.fullmatch(name)))
                or (distinct[at] and bool(COUNTERS.fullmatch(name)))
                or (low[at] > (1e8 if name in ("time", "epoch") else 1e4) and bool(DATES.fullmatch(name)))
                or _is_calendar(name, low[at], high[at])
                or (even[at] and rows[at] >= FEWEST_ROWS and bool(TIMES.fullmatch(name)))
            )
            found[at] &= name not in asked_for
    if found.any():
        doubt("id_columns", _advice([layout.name_of(int(column)) for column in columns[found]], named))


def _is_calendar(name: str, low: float, high: float) -> bool:
    """Whether a column has the name of a part of a date, and values in that part's range."""
    return any(least <= low and high <= most and re.fullmatch(names, name) for names, (least, most) in CALENDAR.items())


def _seldom(found: Array, width: int) -> Array:
    """The columns that were `found`, unless they are so many that they must be what was measured."""
    return found & (found.sum() <= min(MOST_ALIKE, width / 2))


def _dates(low: Array, high: Array, uniform: Array) -> Array:
    """Which ranges are of years, of dates such as 199912 or 19991231, or of `uniform` times since 1970."""
    found = np.zeros(len(low), bool)
    ends = np.stack([low, high])
    for digits, limits in ((0, ()), (2, (12,)), (4, (12, 31)), (6, (12, 31, 24))):
        years = ends / 10**digits
        valid = (years >= FIRST_YEAR) & (years < LAST_YEAR)
        for place, limit in enumerate(limits):
            part = ends // 10 ** (digits - 2 * place - 2) % 100
            valid &= (part <= limit) & ((part >= 1) | (limit == 24))
        of_that_size = (years[1] > FIRST_YEAR * 0.8) & (years[0] < LAST_YEAR * 1.2) & (years[0] > FIRST_YEAR / 2)
        found |= valid.all(axis=0) & _seldom(of_that_size, len(low))
    for per_second in (1, 1e3, 1e6, 1e9):
        seconds = ends / per_second
        valid = (seconds[0] > EPOCH_SECONDS[0]) & (seconds[1] < EPOCH_SECONDS[1])
        of_that_size = (seconds[1] > 1e8) & (seconds[0] < 1e10)
        found |= valid & uniform & _seldom(of_that_size, len(low))
    return found


def _words(label: object) -> str:
    """A name such as `SubjectID` or `subject_id` as "subject id"."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(label))
    return " ".join(re.findall(r"[^\W_]+", parted.lower()))


def _advice(names: list[str], named: bool) -> str:
    found = f"The column(s) {listing(names)} look like ids or dates, and would be fitted as measurements."
    if not named:
        return f"{found} Leave them out, or give them a weight of 0 in feature_weights (--feature-weights)."
    flags = " ".join(f"--index {name!r}" for name in names)
    return (
        f"{found} In a table, make them labels with open_data(..., index={names!r}) ({flags}). In other data, leave "
        "them out (--var names the variables to fit), or give them a weight of 0 in feature_weights."
    )
