"""The tables of a report, which stay short however large the model is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

MOST_ROWS = 60
MOST_COLUMNS = 10
LONGEST = 300  # characters in a cell


@dataclass(frozen=True)
class Table:
    """The first cell of a row is its heading. `salient` holds the (row, column) of cells to set in bold."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    numeric: bool = True
    salient: frozenset[tuple[int, int]] = frozenset()

    @classmethod
    def of_columns(cls, caption: str, columns: Mapping[str, Iterable[str]], numeric: bool = True) -> Table:
        return cls(caption, list(columns), [list(row) for row in zip(*columns.values(), strict=True)], numeric)

    @classmethod
    def of_pairs(cls, caption: str, pairs: Mapping[str, str]) -> Table:
        return cls(caption, [], [list(pair) for pair in pairs.items()], numeric=False)


def formatted(values: Iterable[float], style: str) -> list[str]:
    return [format(value, style) if np.isfinite(value) else "n/a" for value in values]


def first_of(shown: int, count: int, things: str) -> str:
    """The sentence that owns up to a cut, if there was one."""
    return f" The first {shown} of {count:,} {things} are shown." if shown < count else ""
