"""Parquet files, by row group. A group that is too large to hold is read in runs, each going on from the last."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from dask.system import CPU_COUNT

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import UnfinishedFileError
from scalable_fa.data.formats.tables import stored, vectors
from scalable_fa.data.formats.tables.spool import NoScratchError, Spool, compacted, joined
from scalable_fa.data.locations import ARRAY_SUFFIXES, Place
from scalable_fa.data.network import fetch, is_local
from scalable_fa.data.reading import Reading
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.schedule import fuse
from scalable_fa.engine.budget.sizes import CHUNK_READ_BYTES, MOST_GROUP_ROWS, check_fits
from scalable_fa.engine.chunks import overlapping

SUFFIXES = (".parquet", ".parq", ".pq")
MAGIC = b"PAR1\x15"  # with the first byte of a page or a footer, which no text has
ENTRY = re.compile(r"\[\d+\]$")  # ends the name of one entry of a column of vectors
NAME_BYTES = 256  # that the name of an entry takes, in all the places that hold it
PANDAS_INDEX = "__index_level_0__"
PAGE_BYTES = MIB  # that a reader holds of each column
SKIPPED_RUNS = 3  # that are decoded and thrown away to reach a later one; beyond them, the group is spooled
UNEVEN = 8  # times their mean size, that a run's labels may take where the long ones lie together
SPOOLED_GROUPS = 4


def is_parquet(place: Place) -> bool:
    """Whether a file is named like Parquet or, as those of Hive and Trino have no suffix, begins like it."""
    name = place.path.lower()
    if name.endswith((*SUFFIXES, *ARRAY_SUFFIXES, ".csv", ".tsv", ".zip")):
        return name.endswith(SUFFIXES)
    if is_local(place.files) and not Path(place.path).is_file():  # a pipe would be waited on
        return False
    try:
        return fetch(place.files, place.path, start=0, end=len(MAGIC)).startswith(MAGIC)
    except (FileNotFoundError, IsADirectoryError):
        return False


def spread_vectors(tables: Sequence[stored.StoredTable], reading: Reading) -> Reading:
    """Give each entry of the wanted columns of vectors a column, as `v[0]`, and name those in the reading."""
    files = [table for table in tables if isinstance(table, ParquetTable)]
    wanted = {ENTRY.sub("", name) for name in reading.variables}
    names: dict[str, list[str]] = {}
    for column in dict.fromkeys(column for file in files for column in file.vector_columns):
        if column in reading.index or (wanted and column not in wanted):
            continue
        holders = [file for file in files if column in file.vector_columns]
        width = next(filter(None, (file.vector_length(column) for file in holders)), 0)
        check_fits(width * NAME_BYTES, f"Naming the {width:,} entries of {column!r}", "Store shorter vectors")
        places = {f"{column}[{place}]": place for place in range(width)}
        names[column] = list(places)
        for file in holders if width else ():
            file.spread(column, places)
    variables = tuple(entry for name in reading.variables for entry in names.get(name) or [name])
    return replace(reading, variables=variables) if names else reading


class Cursors:
    """Readers that were left within a group, each under what it will give next. They stay in their process."""

    def __init__(self) -> None:
        self._left: dict[Any, Iterator[Any]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, ()

    def take(self, key: Any) -> Iterator[Any] | None:
        with self._lock:
            return self._left.pop(key, None)

    def leave(self, key: Any, batches: Iterator[Any]) -> None:
        with self._lock:
            self._left = dict(list(self._left.items())[-2 * CPU_COUNT :]) | {key: batches}


class ParquetTable(stored.StoredTable):
    """One file. All the files of an input share their `cursors` and their `spool`."""

    def __init__(self, place: Place, cursors: Cursors, spool: Spool) -> None:
        self.name = str(place)
        self.path = place.path
        self.places = [place]
        self._files = place.files
        self.remote = None if is_local(place.files) else self.name
        self._cursors = cursors
        self._spool = spool
        self._groups: list[int] = []
        footer = _footer(self)
        self._groups = _group_lengths(footer)
        if not all(0 <= length <= MOST_GROUP_ROWS for length in self._groups):
            raise ValueError(
                f"{self.name} is damaged: it claims a row group beyond the limit of {MOST_GROUP_ROWS:,} rows. Write or "
                "copy it again."
            )
        self._places = {footer.schema.column(place).path: place for place in range(footer.num_columns)}
        self._entries: dict[str, dict[str, int]] = {}  # the names and places of the entries of each column of vectors
        schema = footer.schema.to_arrow_schema()
        stored.check_distinct(schema.names, self.name)
        self._stored_names = {stored.ROW_NAME if name == PANDAS_INDEX else name: name for name in schema.names}
        self._kinds = {column: schema.field(name).type for column, name in self._stored_names.items()}
        self.columns = list(self._stored_names)
        of_pandas = schema.pandas_metadata or {}
        index = of_pandas.get("index_columns", ())
        self.own_labels = [column for column, name in self._stored_names.items() if name in (*index, stored.ROW_NAME)]
        self.vector_columns = [column for column, kind in self._kinds.items() if vectors.is_vector(kind)]
        self._unordered = {  # Arrow gives categories of numbers as plain numbers
            item.get("field_name")
            for item in of_pandas.get("columns", ())
            if item.get("pandas_type") == "categorical" and not (item.get("metadata") or {}).get("ordered")
        }
        self._ranges = _ranges(index, sum(self._groups))
        self.own_labels += self._ranges
        self.columns += self._ranges
        types = {item.get("field_name"): str(item.get("numpy_type")) for item in of_pandas.get("columns", ())}
        self._periods = {
            column: types[name][len("period[") : -1]
            for column, name in self._stored_names.items()
            if types.get(name, "").startswith("period[")
        }

    def vector_length(self, column: str) -> int:
        """The length of the first vectors in a column, or 0 if it has none."""
        with self.opened(metadata=_footer(self), buffer_size=2**16) as file:
            batches = file.iter_batches(stored.batch_rows(2**16), columns=[column], use_threads=False)
            longest = (int(vectors.lengths(batch.column(0)).max(initial=0)) for batch in batches)
            return next(filter(None, longest), 0)

    def spread(self, column: str, entries: dict[str, int]) -> None:
        """Put the `entries` of a column of vectors in its place among the columns."""
        self._entries[column] = entries
        place = self.columns.index(column)
        self.columns[place : place + 1] = entries

    def _holder(self, column: str) -> str:
        """The stored column that a column is, or is an entry of."""
        return column if column in self._kinds or not self._entries else ENTRY.sub("", column)

    def _kind(self, column: str) -> Any:
        """The Arrow type of a column's values."""
        holder = self._holder(column)
        kind = self._kinds[holder]
        return kind if holder == column else getattr(kind, "value_type", "double")

    def other_content(self, column: str) -> str | None:
        if column in self._unordered:
            return "categories without an order"
        if self._holder(column) != column:
            return None
        if column in self._ranges or column in self._periods:
            return "the rows' numbers" if column in self._ranges else "dates or times"
        return stored.other_content(self._kinds[column])

    def prepare(self, numbers: list[str], labels: list[str]) -> None:
        if entries := [column for column in labels if self._holder(column) != column]:
            raise ValueError(f"{entries[0]!r} is an entry of a vector, and cannot be a label. Leave it out of index.")
        self._label_types = {column: self._type_of_labels(column) for column in labels}
        decoded = sum(len(self._entries.get(holder, [holder])) for holder in set(map(self._holder, numbers)))
        most = stored.batch_rows(decoded * self.number_type(numbers).itemsize // 8)
        texts = [column for column in labels if self._label_types[column].kind == "O"]
        self._run_lengths = [self._run_length(group, most, texts) for group in range(len(self._groups))]
        count = sum(math.ceil(length / run) for length, run in zip(self._groups, self._run_lengths, strict=True))
        check_fits(CHUNK_READ_BYTES * count, f"Keeping track of the rows of {self.name}", "Check its footer")
        runs = [fuse(None, length, run) for length, run in zip(self._groups, self._run_lengths, strict=True)]
        self.lengths = tuple(length for group in runs for length in group)
        self._positions = [(group, run) for group, lengths in enumerate(runs) for run in range(len(lengths))]
        self._edges = np.cumsum([0, *self.lengths])
        if any(len(group) > 1 for group in runs):
            self.restarts = np.cumsum([0, *self._groups[:-1]]).tolist()
            readers = len(set(map(self._holder, numbers)))
            self.excess_bytes = min(readers * PAGE_BYTES, decoded * 8 * max(self._groups) // 2)
        self._categories: dict[str, list[Any]] = {}
        ranked = [column for column in numbers if column in self._kinds and stored.is_ranked(self._kinds[column])]
        if self.lengths and ranked:
            self._check_dictionaries(ranked)
            first = next(self._batches(ranked, self._positions[0][0]))
            self._categories = {name: column.dictionary.to_pylist() for name, column in zip(ranked, first, strict=True)}

    def _check_dictionaries(self, ranked: list[str]) -> None:
        """Refuse ordered categories whose list is not stored. Arrow would rank them in the order in which they come."""
        footer = _footer(self)
        groups = [footer.row_group(group) for group, length in enumerate(self._groups) if length]
        for column in ranked:
            if not all(group.column(self._places[self._stored_names[column]]).has_dictionary_page for group in groups):
                raise ValueError(
                    f"{self.name} does not say in which order the categories of the column {column!r} are. Write it "
                    "without use_dictionary=False, or with their ranks as numbers."
                )

    def _run_length(self, group: int, most: int, texts: list[str]) -> int:
        """The length of a group's runs: about `most` rows, or fewer where the labels in `texts` are long."""
        length = self._groups[group]
        text_bytes = sum(self._stored_bytes(column, group) for column in texts)
        count = max(1, round(length / most))
        if text_bytes > count * stored.LABEL_BYTES:
            count = math.ceil(UNEVEN * text_bytes / stored.LABEL_BYTES)
        return max(1, math.ceil(length / count))

    def _stored_bytes(self, column: str, group: int) -> int:
        """The size of a group's column when it is decompressed. Labels from a dictionary count only once."""
        place = self._places.get(self._stored_names[column])
        return 0 if place is None else _footer(self).row_group(group).column(place).total_uncompressed_size

    def _type_of_labels(self, column: str) -> np.dtype:
        if column in self._ranges or column in self._periods:
            return np.dtype(np.int64 if column in self._ranges else "datetime64[ns]")
        return stored.label_type(self._kinds[column], self._has_nulls(column))

    def _has_nulls(self, column: str) -> bool:
        """Whether the footer leaves it open that a column has nulls."""
        footer = _footer(self)
        if (place := self._places.get(self._stored_names[column])) is None:
            return True
        counts = (footer.row_group(group).column(place).statistics for group, size in enumerate(self._groups) if size)
        return any(found is None or not found.has_null_count or found.null_count for found in counts)

    def number_type(self, columns: Sequence[str]) -> np.dtype:
        narrow = all(str(self._kind(column)) in ("float", "halffloat") for column in columns)
        return np.dtype(np.float32 if narrow else np.float64)

    def label_type(self, column: str) -> np.dtype:
        return self._label_types[column]

    def zone(self, column: str) -> str | None:
        return getattr(self._kinds.get(column), "tz", None)

    def categories(self, column: str) -> list[Any] | None:
        return self._categories.get(column)

    def numbers(self, columns: Sequence[str], rows: slice) -> Array:
        holders = tuple(dict.fromkeys(map(self._holder, columns)))
        return self._rows(holders, tuple(columns), partial(self._as_numbers, holders, columns), rows)

    def labels(self, column: str, rows: slice) -> Array:
        if column in self._ranges:
            numbers = self._ranges[column][rows]
            return np.arange(numbers.start, numbers.stop, numbers.step)
        return self._rows((column,), (column,), partial(self._as_labels, column), rows)

    def _as_labels(self, name: str, columns: list[Any]) -> Array:
        """One of pandas' periods becomes the time at which it starts."""
        if name not in self._periods:
            return stored.as_labels(columns[0], self.label_type(name))
        ordinals = getattr(columns[0], "storage", columns[0]).fill_null(pd.NaT.value).to_numpy()
        return pd.PeriodIndex.from_ordinals(ordinals, freq=self._periods[name]).to_timestamp().to_numpy()

    def _as_numbers(self, holders: Sequence[str], names: Sequence[str], columns: list[Any]) -> Array:
        for name, column in zip(holders, columns, strict=True) if self._categories else ():
            if name in self._categories and column.dictionary.to_pylist() != self._categories[name]:
                raise ValueError(stored.OTHER_CATEGORIES.format(column=name, name=self.name))
        dtype = self.number_type(names)
        if self._entries.keys().isdisjoint(holders):
            return stored.side_by_side(columns, dtype)
        blocks = []
        places: dict[str, int] = {}
        for holder, column in zip(holders, columns, strict=True):
            entries = self._entries.get(holder, {holder: 0})
            places.update(zip(entries, range(len(places), len(places) + len(entries)), strict=True))
            if holder in self._entries:
                blocks.append(vectors.as_matrix(column, len(entries), dtype, f"the column {holder!r} of {self.name}"))
            else:
                blocks.append(stored.side_by_side([column], dtype))
        return np.hstack(blocks).take([places[name] for name in names], axis=1)

    def _rows(self, columns: tuple[str, ...], names: tuple[str, ...], convert: Any, rows: slice) -> Array:
        """Some rows of the columns `names`, which `convert` makes of the stored `columns`."""
        parts = []
        for (number,) in overlapping([self._edges], (rows,)):
            start = self._edges[number]
            parts.append(self._one_run(columns, names, convert, number)[max(rows.start - start, 0) : rows.stop - start])
        return joined(parts)

    def _one_run(self, columns: tuple[str, ...], names: tuple[str, ...], convert: Any, number: int) -> Array:
        """A run of rows: from a reader that has come to it, from a new one, or from the spool."""
        group, run = self._positions[number]
        key = (self.path, names, group)
        batches = self._cursors.take((*key, run))
        if batches is None and run > SKIPPED_RUNS and len(names) > 1:
            with suppress(NoScratchError):
                decode = partial(self._converted, columns, convert, group)
                start = run * self._run_lengths[group]
                (pieces,) = self._spool.entry(key, self.name, 1, decode)
                return joined(pieces.rows(slice(start, start + self.lengths[number])))
        if batches is None:
            batches = self._batches(columns, group)
            for _ in range(run):
                next(batches)
        values = convert(next(batches))
        if self._positions[number + 1 : number + 2] == [(group, run + 1)]:
            self._cursors.leave((*key, run + 1), batches)
        return values

    def _converted(self, columns: tuple[str, ...], convert: Any, group: int) -> Iterator[list[Array]]:
        return ([compacted(convert(batch))] for batch in self._batches(columns, group))

    def _batches(self, columns: Sequence[str], group: int) -> Iterator[list[Any]]:
        """Each run of a group, as a list of Arrow arrays."""
        names = [self._stored_names[column] for column in columns]
        size = self._run_lengths[group]
        # Without a buffer, all of a group's stored bytes are read at once.
        buffer = 0 if size >= self._groups[group] else 2**16
        # A small column may be a dictionary of long labels, which must not be spelt out for every row.
        texts = [column for column in columns if stored.other_content(self._kinds[column]) == "text"]
        small = [self._stored_names[text] for text in texts if self._stored_bytes(text, group) <= stored.LABEL_BYTES]
        with self.opened(metadata=_footer(self), buffer_size=buffer, read_dictionary=small) as file:
            held = None
            unread = self._groups[group]
            for batch in file.iter_batches(size, [group], names, use_threads=False):
                unread -= len(batch)
                held = batch if held is None else stored.arrow().concat_batches([held, batch])  # a batch may end early
                if len(held) >= size:
                    yield [held.column(name)[:size] for name in names]
                    held = held[size:] if len(held) > size else None
            if unread:
                raise ValueError(f"{self.name} is damaged: it has fewer rows than it claims. Write or copy it again.")
            if held is not None:
                yield [held.column(name) for name in names]

    @contextmanager
    def opened(self, **options: Any) -> Iterator[Any]:
        """The file, whose errors then name it."""
        pa = stored.arrow()
        with ExitStack() as stack:
            local = is_local(self._files)
            stream = stack.enter_context(
                pa.OSFile(self.path) if local else self._files.open(self.path, cache_type="none")
            )
            try:
                yield stored.arrow("parquet").ParquetFile(
                    stream, pre_buffer=False, page_checksum_verification=True, **options
                )
            except (pa.ArrowInvalid, OSError) as error:
                if getattr(error, "errno", None) or type(error) not in (pa.ArrowInvalid, OSError):
                    raise
                unfinished = "magic bytes" in str(error) or "file size is" in str(error)
                cause = "is unfinished, cut short or not Parquet" if unfinished else "is damaged"
                kind = UnfinishedFileError if unfinished else ValueError
                raise kind(f"{self.name} {cause} ({str(error).strip()}). Write or copy it again.") from None

    def check_unchanged(self, footer: Any) -> None:
        """Refuse a file that has other rows than when it was opened."""
        if self._groups and _group_lengths(footer) != self._groups:
            raise ValueError(f"{self.name} was replaced after it was opened. Open it again.")


def _ranges(index: Sequence[Any], rows: int) -> dict[str, range]:
    """The named index that pandas stored as no column, but as the range that it is, if there is one."""
    found = (item for item in index if isinstance(item, dict) and item.get("name") is not None)
    ranges = {str(item["name"]): range(item["start"], item["stop"], item["step"]) for item in found}
    return {name: numbers for name, numbers in ranges.items() if len(numbers) == rows}


def _group_lengths(footer: Any) -> list[int]:
    return [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]


@lru_cache(maxsize=2 * CPU_COUNT)
def _footer(table: ParquetTable) -> Any:
    """A file's metadata, which is slow to parse for every group and too large to keep for every file."""
    with table.opened() as file:
        table.check_unchanged(file.metadata)
        return file.metadata
