"""Keeping a report's tables short, however large the model is."""

from __future__ import annotations

from dataclasses import replace

from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout
from scalable_fa.models.results.text_table import TextTable
from scalable_fa.plot.canvas import shorten

MOST_ROWS = 60
MOST_COLUMNS = 10
LONGEST = 300  # characters in a cell


def shortened(table: TextTable, rows: str, columns: str = "components") -> TextTable:
    """A table's first rows and first numbered columns. Its title tells what was cut, as `rows` and `columns`."""
    numbered = [name for name in table.cells.columns if isinstance(name, int)]
    cells = table.cells.iloc[:MOST_ROWS].drop(columns=numbered[MOST_COLUMNS:])
    cells.index = [shorten(name, LONGEST) for name in cells.index]
    title = table.title + first_of(MOST_ROWS, len(table.cells), rows) + first_of(MOST_COLUMNS, len(numbered), columns)
    loadings = None if table.loadings is None else table.loadings[:MOST_ROWS, :MOST_COLUMNS]
    return replace(table, title=title, cells=cells, loadings=loadings)


def first_of(shown: int, count: int, things: str) -> str:
    """A sentence to say that only some things are shown; or nothing, if all are."""
    return f" The first {shown} of {count:,} {things} are shown." if shown < count else ""


def feature_names(layout: Layout, columns: Array) -> str:
    """The number of some features, and the names of the first of them."""
    if not len(columns):
        return "none"
    names = ", ".join(shorten(layout.name_of(column), 60) for column in columns[:MOST_ROWS])
    return f"{len(columns):,}: {names}" + (", …" if len(columns) > MOST_ROWS else "")
