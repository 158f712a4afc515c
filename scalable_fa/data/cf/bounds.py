"""The interval that each time stands for. CF lets a time lie anywhere in it: CESM dates January's mean 1 February."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array

INTERVALS = "intervals"  # in a time's encoding, which survives selection and is not written to files
DURATION = "timedelta64[us]"


@dataclass(frozen=True, eq=False)
class Intervals:
    """For each of some `dates`, how long `before` it its interval begins, and how long `after` it that ends."""

    dates: pd.Index
    before: Array
    after: Array

    @classmethod
    def of(cls, dates: Array, bounds: Array) -> Intervals:
        """From a pair of bounds for each date. A date whose bounds are missing, or lie elsewhere, is an instant."""
        offsets = np.sort((bounds - dates[:, None]).astype(DURATION), axis=1)
        zero = np.timedelta64(0, "us")
        offsets[~((offsets[:, 0] <= zero) & (offsets[:, 1] >= zero))] = zero
        return cls(pd.Index(dates), -offsets[:, 0], offsets[:, 1])

    @classmethod
    def joined(cls, pieces: Sequence[Intervals]) -> Intervals:
        """Those of several files."""
        dates = pd.Index(np.concatenate([piece.dates.values for piece in pieces]))
        before = np.concatenate([piece.before for piece in pieces])
        return cls(dates, before, np.concatenate([piece.after for piece in pieces]))

    def __deepcopy__(self, memo: Any) -> Intervals:
        return self  # xarray copies encodings often, and this never changes

    def at(self, dates: Array) -> Intervals | None:
        """The intervals of some of the dates; None unless all are known."""
        first = np.flatnonzero(~self.dates.duplicated())
        try:
            found = self.dates[first].get_indexer(pd.Index(dates))
        except TypeError:  # another calendar
            return None
        if (found < 0).any():
            return None
        return Intervals(pd.Index(dates), self.before[first[found]], self.after[first[found]])

    @property
    def dated_at_end(self) -> Array:
        """Which dates are the end of their interval, and so belong to the next."""
        return (self.after.astype(np.int64) == 0) & (self.before.astype(np.int64) > 0)

    @property
    def starts(self) -> Array:
        """The date at which each interval begins."""
        return self._moved(-self.before)

    @property
    def middles(self) -> Array:
        """The date halfway through each interval."""
        return self._moved((self.after - self.before) / 2)

    @property
    def ends(self) -> Array:
        """The date at which each interval ends."""
        return self._moved(self.after)

    def _moved(self, offsets: Array) -> Array:
        dates = self.dates.values
        return dates + (offsets.astype(object) if dates.dtype == object else offsets)


def bounds_name(time: Any) -> str | None:
    """The variable that a time names as its bounds."""
    return time.attrs.get("bounds", time.encoding.get("bounds"))


def are_instants(variables: Sequence[xr.Variable]) -> bool:
    """Whether some variables are all snapshots, which hold at their time whatever its bounds."""
    methods = [str(item.attrs.get("cell_methods")) for item in variables]
    return bool(methods) and all(re.search(r"time\w*:\s*point", text) for text in methods)


def with_intervals(dataset: xr.Dataset, name: Any, intervals: Intervals) -> xr.Dataset:
    """A dataset whose time `name` remembers its intervals."""
    dataset = dataset.copy()
    time = dataset.variables[name]
    time.encoding = time.encoding | {INTERVALS: intervals}
    return dataset
