"""Marks of rows, by their values and times. They tell a file that was only touched or renamed from a rewritten one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd

from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.tables.stored import ROW_NAME
from scalable_fa.data.layout import Layout
from scalable_fa.data.table import match_table
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.system.doubts import trusting
from scalable_fa.models.core.rowwise import map_rows
from scalable_fa.operations.update.intake.source import Opened, Positions, as_index, chained
from scalable_fa.solvers.plan.costs import FLOAT

ROWS_AT_ONCE = 2**20
LONGEST_RUN = 16  # rows, which do not come twice by chance even if they are answers on a short scale
RUN_VALUES = 64  # that are enough for that where the times must agree as well
ODD = np.uint64(0xD6E8FEB86659FD93)


@dataclass(frozen=True)
class Marks:
    """For each of some rows: a mark of its `values`; of those with its time; and of those with all its labels too."""

    values: Array
    rows: Array
    labelled: Array

    def after(self, earlier: Marks, count: int) -> Marks:
        """These with the last few of some `earlier` ones in front."""
        return Marks(*(np.r_[vars(earlier)[name][-count:], marks] for name, marks in vars(self).items()))

    def runs(self, length: int) -> Array:
        """A mark of the `length` rows that begin at each row, or 0 where they are too dull to be told by it."""
        count = max(len(self.rows) - length + 1, 0)
        marks = self.labelled[:count].copy()
        lively = np.ones(count, bool)
        for shift in range(1, length):
            marks = marks * ODD + self.labelled[shift : shift + count]
            lively &= self.values[shift : shift + count] != self.values[shift - 1 : shift - 1 + count]
        return marks * lively


def run_length(opened: Opened) -> int:
    """How many rows must come again, in order, to be a repeat."""
    if opened.times is None:
        return LONGEST_RUN
    return int(np.clip(-(-RUN_VALUES // opened.table.layout.width), 2, LONGEST_RUN))


def marks_of(opened: Opened, layout: Layout | None, parts: list[Positions]) -> Iterator[Marks]:
    """The marks of each of some sets of rows, which follow one another. The features are in the order of `layout`."""
    for group in _groups(parts):
        positions = chained(group)
        values = _of_values(opened, layout, positions)
        rows = values + labels_of(opened, positions)
        cuts = np.cumsum([len(part) for part in group])[:-1]
        yield from map(
            Marks, *(np.split(marks, cuts) for marks in (values, rows, rows + _of_columns(opened, positions)))
        )


def labels_of(opened: Opened, positions: Positions) -> Array:
    """A mark of the time of each of some rows, or else of its label, or else 0."""
    at = as_index(positions)
    if opened.times is not None:
        return _mixed(_bits(opened.times[at]))
    if opened.index is not None:
        return pd.util.hash_array(np.asarray(opened.index[at]).astype(str).astype(object))
    return np.zeros(len(positions), np.uint64)


def digest(marks: Array) -> str:
    """One mark for some that are in order."""
    return as_text(_mixed(marks + np.arange(len(marks), dtype=np.uint64)).sum())


def as_text(mark: np.uint64) -> str:
    """A mark as the ledger holds it."""
    return f"{int(mark):016x}"


def _groups(parts: list[Positions]) -> Iterator[list[Positions]]:
    group: list[Positions] = []
    count = 0
    for part in parts:
        if group and count + len(part) > ROWS_AT_ONCE:
            yield group
            group = []
            count = 0
        group.append(part)
        count += len(part)
    if group:
        yield group


def _of_values(opened: Opened, layout: Layout | None, positions: Positions) -> Array:
    if not len(positions):
        return np.zeros(0, np.uint64)
    table = opened.table_of(positions)
    with trusting(["absent_features"]):  # which are judged where it is known which of them the model needs
        table = table if layout is None else match_table(table, layout, "the model")
    width = table.matrix.shape[1]
    factors = _mixed(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    marks = map_rows(table, partial(_of_panel, factors), (), Needs(row=3 * width * FLOAT), np.uint64)
    return opened.by_rows(np.asarray(marks)).sum(axis=1)


def _of_columns(opened: Opened, positions: Positions) -> Array:
    """A mark of each row's labels in a table, such as its site. They count as text, as their type may yet change."""
    marks = np.zeros(len(positions), np.uint64)
    time = opened.clock and opened.clock.name
    for name in opened.table.label_names() if len(positions) else ():
        if name not in (time, ROW_NAME):
            labels = da.asarray(opened.data[name].data)[as_index(positions)]
            marks += labels.map_blocks(_of_texts, meta=marks[:0]).compute()
    return marks


def _of_texts(labels: Array) -> Array:
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    return pd.util.hash_array(np.array(list(map(str, distinct)), object))[codes]


def _of_panel(factors: Array, panel: Panel) -> Array:
    bits = _bits(panel.values)
    bits ^= bits >> np.uint64(32)  # the low bits of a float32's value are zero, and a product moves bits only upwards
    return np.einsum("nd,d->n", bits, factors)


def _bits(values: Array) -> Array:
    """Numbers as float64 holds them, with one form for all NaN."""
    values = values.astype(np.float64)
    values[np.isnan(values)] = np.nan
    return values.view(np.uint64)


def _mixed(marks: Array) -> Array:
    marks = (marks ^ (marks >> np.uint64(32))) * ODD
    return (marks ^ (marks >> np.uint64(29))) * ODD
