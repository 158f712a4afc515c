"""The tables of a report, which stay short however large the model is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from scalable_fa.models.results.description import SALIENT, Sheet
from scalable_fa.plot.text import shorten

MOST_ROWS = 60
MOST_COLUMNS = 10
LONGEST = 300  # characters in a cell


@dataclass(frozen=True)
class Table:
    """The first cell of a row is its heading. `salient` and `faint` hold the (row, column) of bold and dim cells."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    numeric: bool = True
    salient: frozenset[tuple[int, int]] = frozenset()
    faint: frozenset[tuple[int, int]] = frozenset()

    @classmethod
    def of_columns(cls, caption: str, columns: Mapping[str, Iterable[str]], numeric: bool = True) -> Table:
        return cls(caption, list(columns), [list(row) for row in zip(*columns.values(), strict=True)], numeric)

    @classmethod
    def of_sheet(cls, caption: str, sheet: Sheet, heading: str = "") -> Table:
        rows = [[shorten(str(name), 80), *texts] for name, texts in sheet.cells.iterrows()]
        header = [heading, *map(str, sheet.cells.columns)] if sheet.has_header else []
        sizes = np.empty((0, 0)) if sheet.sizes is None else sheet.sizes.to_numpy()
        salient, faint = (
            frozenset((int(row), int(column) + 1) for row, column in np.argwhere(where))
            for where in (sizes >= SALIENT, sizes < SALIENT)
        )
        return cls(caption, header, rows, sheet.has_header, salient, faint)

    @classmethod
    def of_pairs(cls, caption: str, pairs: Mapping[str, str]) -> Table:
        return cls(caption, [], [list(pair) for pair in pairs.items()], numeric=False)


def formatted(values: Iterable[float], style: str) -> list[str]:
    return [format(value, style) if np.isfinite(value) else "n/a" for value in values]


def first_of(shown: int, count: int, things: str) -> str:
    """The sentence that owns up to a cut, if there was one."""
    return f" The first {shown} of {count:,} {things} are shown." if shown < count else ""
