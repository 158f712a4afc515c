"""Stored tables, one below another, as a lazy DataArray along `row` and `feature`."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.conventions import TIME_ZONE
from scalable_fa.data.formats.decoding import Decoding
from scalable_fa.data.formats.source import NonNumericError, Source, lazily
from scalable_fa.data.formats.tables import delimited, packages, parquet
from scalable_fa.data.formats.tables.padding import padded, present
from scalable_fa.data.formats.tables.partitions import bare, with_partition_keys
from scalable_fa.data.formats.tables.spool import Spool, joined
from scalable_fa.data.formats.tables.stored import ADVICE, OTHER_CATEGORIES, StoredTable
from scalable_fa.data.formats.tables.text import Text
from scalable_fa.data.locations import Place
from scalable_fa.data.reading import Reading
from scalable_fa.data.versions import Version
from scalable_fa.engine.chunks import overlapping
from scalable_fa.engine.matrix import Box

DIMS = ("row", "feature")


class NoRowsError(ValueError):
    """None of the tables has a row."""


def open_tables(files: Sequence[Place], reading: Reading) -> xr.DataArray:
    """Some of the files that `table_files` gave."""
    parsed = Spool()
    groups = Spool(parquet.SPOOLED_GROUPS)
    cursors = parquet.Cursors()

    def opened(place: Place) -> StoredTable:
        name = place.path.lower()
        if name.endswith(delimited.ANY_TEXT):
            return delimited.CsvTable(Text(place, reading.encoding), parsed, reading)
        if name.endswith(packages.WORKBOOKS):
            return delimited.CsvTable(packages.Sheet(place), parsed, replace(reading, delimiter="\t"))
        if name.endswith(packages.STATISTICAL):
            return packages.StatisticalTable(place, parsed)
        return parquet.ParquetTable(place, cursors, groups)

    # An empty frame may be written with no columns at all.
    found = [(place, table) for place in files if set((table := opened(place)).columns) - set(table.own_labels)]
    if not found:
        raise NoRowsError(f"{files[0]} has no columns of values.")
    files, tables = (list(column) for column in zip(*found, strict=True))
    reading = parquet.spread_vectors(tables, reading)
    return as_array(with_partition_keys(tables, files), reading)


def as_array(tables: Sequence[StoredTable], reading: Reading) -> xr.DataArray:
    """The wanted columns of some tables. Those of `reading.index`, and any that mark themselves, label the rows."""
    first = tables[0]
    reading = replace(
        reading, variables=_whole_names(reading.variables, first), index=_whole_names(reading.index, first)
    )
    own = [name for name in first.own_labels if all(name in table.columns for table in tables)]
    labels = list(dict.fromkeys([*(name for name in own if name not in reading.variables), *reading.index]))
    numbers = list(dict.fromkeys(reading.variables or (name for name in first.columns if name not in first.own_labels)))
    numbers = present(tables, [name for name in numbers if name not in labels])
    tables = padded(tables, numbers)
    for table in tables:
        _check_columns(table, numbers, labels, named=bool(reading.variables))
    for table in tables:
        table.prepare(numbers, labels)
    texts = [table for table in map(bare, tables) if isinstance(table, delimited.CsvTable)]
    for name in labels:
        delimited.agree_on_labels([table for table in texts if name in table.columns], name)
    filled = [table for table in tables if table.lengths]
    if not filled:
        raise NoRowsError(f"{first.name} has no rows.")
    for table in filled[1:]:
        for name in numbers:
            if table.categories(name) != filled[0].categories(name):
                raise ValueError(OTHER_CATEGORIES.format(column=name, name=table.name))
    coords = {
        f"input_{name}" if name == "feature" else name: (
            DIMS[0],
            lazily(LabelSource(filled, name)),
            _zone(filled, name),
        )
        for name in labels
    }
    return TableSource(filled, numbers, reading).labelled(coords)


def _zone(tables: Sequence[StoredTable], column: str) -> dict[str, str]:
    """The attribute that names the time zone of a column of labels, if it has the same in every file."""
    zone, *others = {table.zone(column) for table in tables}
    return {TIME_ZONE: zone} if zone and not others else {}


def _whole_names(names: tuple[str, ...], table: StoredTable) -> tuple[str, ...]:
    """Some names, in which a column's that a flag such as `--var` has split at its commas is whole again."""
    present = set(table.columns)
    split = {column: tuple(re.split(", *", column)) for column in table.columns if "," in column}
    split = {column: parts for column, parts in split.items() if not present.issuperset(parts)}
    whole: list[str] = []
    at = 0
    while at < len(names):
        matching = [column for column, parts in split.items() if names[at : at + len(parts)] == parts]
        whole.append(max(matching, key=len, default=names[at]))
        at += len(split[whole[-1]]) if matching else 1
    return tuple(whole)


def _check_columns(table: StoredTable, numbers: list[str], labels: list[str], named: bool) -> None:
    present = set(table.columns)
    if absent := [name for name in (*numbers, *labels) if name not in present]:
        raise ValueError(f"{table.name} lacks the column(s) {listing(absent)}. It has {listing(table.columns)}.")
    if not named and (more := sorted(present - {*numbers, *labels, *table.own_labels})):
        raise ValueError(
            f"{table.name} has the column(s) {listing(more)}, which the first file lacks. Name the ones to use with "
            "variables= (--var)."
        )
    if not numbers:
        raise ValueError(f"No column of {table.name} is left to fit. It has {listing(table.columns)}.")
    table.check_first_rows(numbers)
    if others := {name: content for name in numbers if (content := table.other_content(name))}:
        (name, content), *rest = others.items()
        also = f" Nor are these numbers: {listing(name for name, _ in rest)}." if rest else ""
        raise NonNumericError(f"The column {name!r} of {table.name} holds {content}.{also} {ADVICE}", list(others))


class _Rows(Source):
    """The rows of tables, one below another."""

    def __init__(self, tables: Sequence[StoredTable]) -> None:
        self.tables = tables
        self.edges = np.cumsum([0, *(sum(table.lengths) for table in tables)])
        self.lengths = tuple(length for table in tables for length in table.lengths)

    def places(self) -> list[Place]:
        return [place for table in self.tables for place in table.places]

    def versions(self, boxes: Sequence[Box] | None = None) -> Iterator[Version]:
        wanted = [(slice(0, self.edges[-1]),)] if boxes is None else [box[:1] for box in boxes]
        for (number,) in sorted({position for rows in wanted for position in overlapping([self.edges], rows)}):
            yield from self.tables[number].versions()

    def _gather(self, rows: slice, read: Callable[[StoredTable, slice], Array]) -> Array:
        parts = []
        for (number,) in overlapping([self.edges], (rows,)):
            start, stop = self.edges[number : number + 2]
            parts.append(read(self.tables[number], slice(max(rows.start, start) - start, min(rows.stop, stop) - start)))
        return joined([part.astype(self.dtype, copy=False) for part in parts])


class LabelSource(_Rows):
    """One column of labels."""

    def __init__(self, tables: Sequence[StoredTable], column: str) -> None:
        super().__init__(tables)
        self.column = column
        types = {table.label_type(column) for table in tables}
        self.dtype = np.result_type(*types) if len({dtype.kind for dtype in types}) == 1 else np.dtype(object)
        self.shape = (int(self.edges[-1]),)
        self.chunks = (self.lengths,)

    def read(self, box: Box) -> Array:
        return self._gather(box[0], lambda table, rows: table.labels(self.column, rows))

    def settings(self) -> Any:
        return self.column


class TableSource(_Rows):
    """Some columns of numbers."""

    def __init__(self, tables: Sequence[StoredTable], columns: list[str], reading: Reading) -> None:
        super().__init__(tables)
        self.dtype = np.result_type(*(table.number_type(columns) for table in tables))
        self.reading = reading
        self.remote = next(filter(None, (table.remote for table in tables)), None)
        self.excess_bytes = max(table.excess_bytes for table in tables)
        if any(table.restarts for table in tables):
            starts = zip(self.edges, tables, strict=False)
            self.restarts = np.concatenate([start + np.array(table.restarts or [0]) for start, table in starts])
        self._choose(columns)

    def _choose(self, columns: list[str]) -> None:
        self.columns = columns
        self.shape = (int(self.edges[-1]), len(columns))
        self.chunks = (self.lengths, (len(columns),))

    def with_columns(self, columns: list[str]) -> TableSource:
        """Some of the columns, of which no others are then read."""
        narrowed = copy.copy(self)
        narrowed._choose(columns)
        narrowed.excess_bytes = self.excess_bytes * len(columns) // len(self.columns)
        return narrowed

    def labelled(self, coords: Any) -> xr.DataArray:
        """As a DataArray with these coordinates along its rows."""
        return xr.DataArray(lazily(self), {**coords, DIMS[1]: np.array(self.columns, object)}, DIMS).rename(None)

    def read(self, box: Box) -> Array:
        columns = self.columns[box[1]]
        values = self._gather(box[0], lambda table, rows: table.numbers(columns, rows))
        if not self.reading.numeric_codes:
            return Decoding.of(self.dtype, {}, self.reading)(values)
        ordered = [at for at, name in enumerate(columns) if self.tables[0].categories(name)]
        ranks = values[:, ordered]  # which are ours, and so are never a code
        values = Decoding.of(self.dtype, {}, self.reading)(values)
        if ordered:
            values[:, ordered] = ranks
        return values

    def settings(self) -> Any:
        return [self.columns, self.reading.header, *self.reading.choices]


class ColumnSource(Source):
    """The one column of a `TableSource`, as weights are. It has no chunks, so a task reads it along with its rows."""

    def __init__(self, table: TableSource) -> None:
        self.table = table
        self.shape = table.shape[:1]
        self.dtype = table.dtype

    def read(self, box: Box) -> Array:
        return self.table.read((*box, slice(0, 1)))[:, 0]

    def inner(self) -> Sequence[Source]:
        return [self.table]
