"""The keys in the names of a partitioned table's folders, as in `site=north/day=3/`, as labels of its rows."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.tables.stored import StoredTable
from scalable_fa.data.locations import Place

NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # as Hive and DuckDB write them
ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?")


def with_partition_keys(tables: Sequence[StoredTable], files: Sequence[Place]) -> list[Any]:
    """The tables of some files, with a column of labels for each key. A file that lacks a key has a gap there.

    Keys count from the folder that was named, or in which a glob begins, or else which all the files share.
    """
    roots = [posixpath.dirname(place.path) if place.root is None else place.root for place in files]
    depth = len(posixpath.commonprefix([root.rstrip("/").split("/") for root in roots if root]))
    found = [_keys(place.path.split("/")[depth:-1]) for place in files]
    names = dict.fromkeys(name for keys in found for name in keys)
    if not names:
        return list(tables)
    values = {name: _typed([keys.get(name) for keys in found]) for name in names}
    return [
        Partition(table, {name: values[name][number : number + 1] for name in names})
        for number, table in enumerate(tables)
    ]


def _keys(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in folders)
    return {unquote(key): None if text in NULLS else unquote(text) for key, equals, text in pairs if key and equals}


def _typed(texts: list[str | None]) -> Array:
    """A key's values in all files: whole numbers or ISO dates if all are, and otherwise text, so that `007` stays."""
    known = [text for text in texts if text is not None]
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text) for text in known):
        numbers = [None if text is None else int(text) for text in texts]
        return np.array(numbers, object if None in numbers else np.int64)
    if all(map(ISO_TIME.fullmatch, known)):
        with suppress(ValueError):
            return np.array(texts, "datetime64[us]")
    return np.array(texts, object)


class Partition:
    """A `StoredTable` with more columns of labels, each of one value. A column that the file has too is read there."""

    def __init__(self, table: StoredTable, keys: dict[str, Array]) -> None:
        self.table = table
        self._keys = {name: value for name, value in keys.items() if name not in table.columns}
        self.columns = [*table.columns, *self._keys]
        self.own_labels = list(dict.fromkeys([*table.own_labels, *keys]))

    def __getattr__(self, name: str) -> Any:
        if name == "table" or name.startswith("_"):  # pickle asks before there is a table
            raise AttributeError(name)
        return getattr(self.table, name)

    def other_content(self, column: str) -> str | None:
        return "the keys in the names of its folders" if column in self._keys else self.table.other_content(column)

    def prepare(self, numbers: list[str], labels: list[str]) -> None:
        self.table.prepare(numbers, [column for column in labels if column not in self._keys])

    def label_type(self, column: str) -> np.dtype:
        return self._keys[column].dtype if column in self._keys else self.table.label_type(column)

    def labels(self, column: str, rows: slice) -> Array:
        if column in self._keys:
            return self._keys[column].repeat(rows.stop - rows.start)
        return self.table.labels(column, rows)


def bare(table: Any) -> StoredTable:
    """A table without its partition keys or padding."""
    return bare(table.table) if isinstance(table, Partition) else table
