"""How old rows are, for a half-life and a window: by their times, or else by the order in which they were taken."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.types import Array
from scalable_fa.data.time.times import Labels, year_length
from scalable_fa.models.core.checks import is_number
from scalable_fa.operations.update.intake.ledger import Piece

LEAST_WEIGHT = 1e-100  # of the oldest rows, whose squares must not vanish
ROUNDING = 1e-9  # of a window's length: a row that is just so old is outside it


def checked_span(name: str, given: Any) -> Any:
    """A half-life or a window as a state records it: None, a number, or a duration such as "90D"."""
    if given is None or (is_number(given) and 1 <= float(given) < np.inf):
        return given
    try:
        if not is_number(given) and not isinstance(given, bool) and pd.Timedelta(given) > pd.Timedelta(0):
            return pd.Timedelta(given).isoformat()
    except ValueError:
        pass
    raise ValueError(f'{name} must be a number of rows, from 1, or a duration such as "90D" or "12h", not {given!r}.')


@dataclass(frozen=True)
class Ages:
    """Ages at the time `newest`. A time here is one of `Labels.numbers`, or else a running number.

    Attributes
    ----------
    clock : the rows' times, for their unit; or None
    at_hand : the sorted times of the rows that are being folded
    others : the pieces of the model's other rows
    """

    half_life: Any
    window: Any
    clock: Labels | None
    newest: float
    at_hand: Array
    others: list[Piece]

    def weights(self, times: Array) -> Array:
        """Those of rows of these times."""
        if self.half_life is None:
            return np.ones(len(times))
        if isinstance(self.half_life, str):
            halvings = (self.newest - times) / self._duration("half_life", self.half_life)
        else:
            halvings = (self.newest - times if self.clock is None else self._newer_rows(times)) / self.half_life
        return np.maximum(0.5**halvings, LEAST_WEIGHT)

    @property
    def cutoff(self) -> float:
        """The time up to which rows are outside the window."""
        if self.window is None:
            return -np.inf
        if not isinstance(self.window, str) and self.clock is not None and self.clock.are_dates:
            raise ValueError(f'These rows have dates, so window must be a duration such as "90D", not {self.window:g}.')
        length = self._duration("window", self.window) if isinstance(self.window, str) else self.window
        return self.newest - length * (1 - ROUNDING)

    def _newer_rows(self, times: Array) -> Array:
        """How many rows are newer than each time. Those of other pieces are taken to be evenly spread."""
        counts = (len(self.at_hand) - self.at_hand.searchsorted(times, "right")).astype(float)
        oldest = times.min(initial=np.inf)
        for piece in self.others:
            first, last = piece.span
            if last > oldest:
                within = (piece.count - 1) * np.clip((last - times) / ((last - first) or np.inf), 0, 1)
                counts += np.where(times < first, piece.count, within)
        return counts

    def _duration(self, name: str, text: str) -> float:
        """A duration in the unit of the times."""
        if self.clock is None or not (self.clock.are_dates or self.clock.values.dtype.kind == "m"):
            raise ValueError(
                f"A duration as {name} needs the date of each row, and these have none. Give a number, or for a table "
                "index= (--index) with a column of dates such as 2020-01-31."
            )
        seconds = pd.Timedelta(text).total_seconds()
        return seconds / (86400 * year_length(self.clock.calendar)) if self.clock.are_dates else seconds
