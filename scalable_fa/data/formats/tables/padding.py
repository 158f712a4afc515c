"""Columns that some files lack: an export may leave out a sensor that was silent.

What a model makes of those that all files lack is for `match_names` to say. In an update they are gaps file by file.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.tables.partitions import Partition
from scalable_fa.data.formats.tables.stored import StoredTable

_KNOWN: ContextVar[frozenset[str] | None] = ContextVar("known_columns", default=None)
_OPTIONAL: ContextVar[frozenset[str]] = ContextVar("optional_columns", default=frozenset())


@contextmanager
def where_present(names: Iterable[str]) -> Iterator[None]:
    """A block in which files are opened for a model with these features. Each is read if any file has it."""
    token = _OPTIONAL.set(frozenset(names))
    try:
        yield
    finally:
        _OPTIONAL.reset(token)


def models_features() -> frozenset[str]:
    """The names that were given to `where_present`."""
    return _OPTIONAL.get()


def present(tables: Sequence[StoredTable], numbers: list[str]) -> list[str]:
    """Some columns, without the optional ones that no table has, unless that is all of them or they are padded."""
    absent = _OPTIONAL.get().difference(*(table.columns for table in tables))
    if _KNOWN.get() is not None or absent == _OPTIONAL.get():
        return numbers
    return [name for name in numbers if name not in absent]


@contextmanager
def absent_as_gaps(known: Iterable[str]) -> Iterator[None]:
    """Tables that are opened in this block may lack a few columns: those that another has, and the `known` ones."""
    token = _KNOWN.set(frozenset(known))
    try:
        yield
    finally:
        _KNOWN.reset(token)


def padded(tables: Sequence[StoredTable], numbers: list[str]) -> Sequence[Any]:
    """The tables with these columns of numbers, where that is allowed. One that lacks half of them is another table."""
    if (known := _KNOWN.get()) is None:
        return tables
    real = known.union(*(table.columns for table in tables)).intersection(numbers)
    return [
        Padded(table, absent) if 0 < 2 * len(absent := real.difference(table.columns)) < len(numbers) else table
        for table in tables
    ]


class Padded(Partition):
    """A `StoredTable` with more columns of numbers, which are all NaN."""

    def __init__(self, table: StoredTable, absent: frozenset[str]) -> None:
        super().__init__(table, {})
        self._absent = absent
        self.columns += sorted(absent)

    def _stored(self, columns: Sequence[str]) -> list[str]:
        return [name for name in columns if name not in self._absent]

    def check_first_rows(self, numbers: list[str]) -> None:
        self.table.check_first_rows(self._stored(numbers))

    def other_content(self, column: str) -> str | None:
        return None if column in self._absent else self.table.other_content(column)

    def prepare(self, numbers: list[str], labels: list[str]) -> None:
        self.table.prepare(self._stored(numbers), labels)

    def number_type(self, columns: Sequence[str]) -> np.dtype:
        stored = self._stored(columns)
        return np.result_type(np.float32, self.table.number_type(stored)) if stored else np.dtype(np.float32)

    def categories(self, column: str) -> list[Any] | None:
        return None if column in self._absent else self.table.categories(column)

    def numbers(self, columns: Sequence[str], rows: slice) -> Array:
        values = np.full((rows.stop - rows.start, len(columns)), np.nan, self.number_type(columns))
        if stored := self._stored(columns):
            values[:, [name not in self._absent for name in columns]] = self.table.numbers(stored, rows)
        return values
