"""Finding the intervals of a time coordinate, also when xarray has left its bounds behind."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import xarray as xr

from scalable_fa.data.cf.bounds import INTERVALS, Intervals, bounds_name
from scalable_fa.data.cf.conventions import holds_dates
from scalable_fa.data.formats.netcdf import stored_intervals
from scalable_fa.engine.system.doubts import doubt


def intervals_of(name: object, time: xr.Variable) -> Intervals | None:
    """The interval of each of a coordinate's dates, flattened; or None if they have no bounds."""
    if not (time.size and holds_dates(time)):
        return None
    known = time.encoding.get(INTERVALS)
    bounds = bounds_name(time)
    if known is None and bounds and Path(path := time.encoding.get("source", "")).is_file():
        known = stored_intervals(path, str(name), bounds, time.dtype == object)
    found = None if known is None else known.at(np.ravel(time.values))
    if found is None and (known.dated_at_end.any() if known else bounds and _run_from_february(time)):
        doubt(
            "time_bounds",
            f"The dates of {name!r} seem to mark the end of their intervals, as when January's mean is dated 1 "
            "February, and their bounds are not at hand. Give the files' path, or a Dataset that holds the bounds, "
            "or assign dates that lie within the intervals.",
        )
    return found


def _run_from_february(time: xr.Variable) -> bool:
    """Whether dates are the first of each month from a February to a January, as whole years of CESM's are."""
    dates = xr.DataArray(np.ravel(time.values)).dt
    months = np.arange(1, time.size + 1) % 12 + 1
    return time.size % 12 == 0 and bool((dates.day == 1).all() and (dates.month == months).all())
