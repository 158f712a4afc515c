"""Opening some of a growing input's files as one, and finding each file's rows in that.

A row here is one step along the dimension that grows, whatever other sample dimensions there are.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.align.selection import along, locate, matching
from scalable_fa.data.cf.conventions import is_time
from scalable_fa.data.columns import is_table_array, open_for_model
from scalable_fa.data.files.alike import model_columns, open_found_alike
from scalable_fa.data.files.opener import Paths, open_one
from scalable_fa.data.formats.opened import mark_of
from scalable_fa.data.formats.source import UnfinishedFileError, source_of
from scalable_fa.data.formats.tables.padding import absent_as_gaps
from scalable_fa.data.formats.tables.sources import DIMS, NoRowsError
from scalable_fa.data.formats.windows import whole_of
from scalable_fa.data.layout import Layout
from scalable_fa.data.reading import Reading, Selection
from scalable_fa.data.table import Dims, Table, open_table
from scalable_fa.data.time.times import Labels, find_times
from scalable_fa.engine.system.files import TryLaterError
from scalable_fa.operations.update.intake.files import File, list_files
from scalable_fa.operations.update.intake.ledger import Entry, Ledger, Piece

Positions = range | Array  # of some rows among those that were opened, rising
LATE = "A file seems to be late: try again when it has come. If it never will, write one of gaps in its place."


@dataclass(frozen=True)
class Member:
    """An opened file, or several that hold the same rows. Its row r is at the position `offset` + r.

    Attributes
    ----------
    spans : the rows that each file holds, by its name
    first : the first row that was opened, which is not 0 where a text table was parsed from its middle
    resumable : whether it could be parsed from its middle
    """

    spans: dict[str, range]
    offset: int
    length: int
    first: int = 0
    resumable: bool = False

    @property
    def name(self) -> str:
        """That of its first file."""
        return min(self.spans)


@dataclass(frozen=True)
class Opened:
    """Some files, joined. `data` has all their rows, of which `selected` tells those that meet the selection."""

    data: Any
    table: Table
    reading: Reading
    files: dict[str, File]
    selection: Selection  # of rows
    members: list[Member] = field(default_factory=list)

    @cached_property
    def dim(self) -> Hashable:
        """The sample dimension that grows."""
        return _growing(self.table)

    @property
    def sizes(self) -> dict[Hashable, int]:
        """The length of each sample dimension."""
        return dict(zip(self.table.layout.sample_dims, self.table.matrix.sample_shape, strict=True))

    @property
    def length(self) -> int:
        """The number of rows."""
        return self.sizes[self.dim]

    @property
    def samples_a_row(self) -> int:
        """More than 1 if there are other sample dimensions."""
        return self.table.matrix.shape[0] // self.length

    @property
    def index(self) -> pd.Index | None:
        """The labels of the dimension that grows."""
        return None if self.table.labels is None else self.table.labels.indexes.get(self.dim)

    @cached_property
    def clock(self) -> Labels | None:
        """The samples' times, if they run along the rows."""
        found = find_times(self.table)
        axis = self.table.layout.sample_dims.index(self.dim)
        return found if found is not None and found.shape[axis] == self.length else None

    @cached_property
    def times(self) -> Array | None:
        """The time of each row as a number, or NaN where it is missing."""
        if self.clock is None:
            return None
        return np.fmax.reduce(self.by_rows(self.clock.numbers.reshape(self.clock.shape)), axis=1)

    def by_rows(self, values: Array) -> Array:
        """Values over the sample dimensions, as (rows, samples in a row)."""
        values = np.moveaxis(values, self.table.layout.sample_dims.index(self.dim), 0)
        return values.reshape(len(values), -1)

    @cached_property
    def selected(self) -> Array | None:
        """Whether each row meets the selection, if there is one."""
        return matching(self.table.labels, self.selection) if self.selection else None  # type: ignore[arg-type]

    def check_selection(self) -> None:
        """Say why the selection takes no row, if that is so."""
        if self.selected is not None and not self.selected.any():
            locate(self.table.labels, self.selection)  # type: ignore[arg-type]

    @cached_property
    def by_name(self) -> dict[str, Member]:
        """The member of each file."""
        return {name: member for member in self.members for name in member.spans}

    def member_of(self, entry: Entry) -> Member | None:
        """The member that has any of the files of one of the ledger's entries."""
        return next((self.by_name[name] for name in entry.versions if name in self.by_name), None)

    def positions(self, member: Member, start: int, stop: int) -> Positions:
        """Those of a member's rows from `start` to `stop` that meet the selection."""
        found = range(member.offset + start, member.offset + stop)
        if self.selected is None or self.selected[found.start : found.stop].all():
            return found
        return found.start + np.flatnonzero(self.selected[found.start : found.stop])

    def positions_of(self, ledger: Ledger, piece: Piece) -> Positions:
        """Those of a piece's rows."""
        member = self.member_of(ledger.entries[piece.entry])
        assert member is not None
        return self.positions(member, piece.start, piece.stop)

    def rows(self, positions: Positions) -> Any:
        """Some rows, lazily, labelled as the input is."""
        if len(positions) == self.length:  # an untouched view is read without a graph
            return self.data
        labels = self.table.labels
        if labels is None or is_table_array(self.data):
            return self.data[as_index(positions)]
        return labels.isel({self.dim: as_index(positions)})

    def table_of(self, positions: Positions) -> Table:
        """The same rows, ready to fit, for a caller that has checked that they are written."""
        return replace(open_table(self.rows(positions), self.table.layout.sample_dims), judged_whole=True)

    def alone(self, name: str) -> Any:
        """One file by itself, with no selection."""
        opened = open_one(self.files[name].place, Reading())
        if isinstance(opened, xr.Dataset) and self.dim in opened.coords and self.dim not in opened.dims:
            return opened.expand_dims(self.dim)
        return opened


@dataclass
class Source:
    """An input's files as they are listed now, and how to open them: like those of any model that has this `layout`."""

    path: Paths
    reading: Reading
    dim: Dims
    layout: Layout | None
    files: dict[str, File]
    is_tabular: bool
    latest: Opened | None = None

    @classmethod
    def list(
        cls, path: Paths, reading: Reading, dim: Dims, layout: Layout | None, storage_options: dict[str, Any] | None
    ) -> Source:
        """Find the files."""
        return cls(path, reading, dim, layout, *list_files(path, storage_options))

    @property
    def is_one_file(self) -> bool:
        """Whether it names a single file or store, and not a folder or a glob."""
        return [file.place.root for file in self.files.values()] == [None]

    def has(self, entry: Entry) -> bool:
        """Whether the files of one of the ledger's entries are still there."""
        return bool(entry.versions) and all(name in self.files for name in entry.versions)

    def check_none_is_late(self, setting: str, before: Any, now: Any) -> None:
        """Raise `TryLaterError` if new files hold only some of the variables, sites or members of the earlier ones."""
        if self.is_tabular or self.is_one_file or self.reading.variables or not before or not now:
            return
        fewer_sites = setting == "other_sample_dims" and all(now.get(dim, np.inf) <= before[dim] for dim in before)
        if fewer_sites or (setting == "variables" and set(now) < set(before)):
            raise TryLaterError(f"The new files of {shown(self.path)} hold {now}, and earlier ones {before}. {LATE}")

    def open_all(self) -> Opened | None:
        """All the files, or None if they have no rows."""
        return self.open(dict.fromkeys(self.files, (0, 0)))

    def open_pieces(self, ledger: Ledger, pieces: Iterable[Piece]) -> Opened:
        """Files among which are those of some pieces."""
        wanted: dict[str, tuple[int, int]] = {}
        for piece in sorted(pieces, key=lambda piece: (piece.entry, -piece.start)):
            entry = ledger.entries[piece.entry]
            wanted |= dict.fromkeys(entry.versions, resume_point(entry, piece.start))
        opened = self.open(wanted)
        if opened is None or not wanted.keys() <= opened.by_name.keys():
            raise TryLaterError(f"{shown(self.path)} changed while it was being read. Try again.")
        return opened

    def open(self, wanted: Mapping[str, tuple[int, int]]) -> Opened | None:
        """Some files, each from a byte and the row that begins there; or None if they have no rows from there on."""
        if not wanted:
            return None
        known = {} if self.latest is None else self.latest.by_name
        if not all(name in known and known[name].first <= row for name, (_, row) in wanted.items()):
            files = {name: file for name, file in self.files.items() if name in wanted}
            self.latest = self._opened(files, wanted)
        return self.latest

    def _opened(self, files: dict[str, File], wanted: Mapping[str, tuple[int, int]]) -> Opened | None:
        places = [replace(file.place, start=wanted[name][0]) for name, file in files.items()]

        def joined(sel: Selection) -> Any:
            with absent_as_gaps(model_columns(self.layout)):
                return open_found_alike(self.path, places, replace(self.reading, sel=sel), self.layout)

        sel = self.reading.sel
        of_rows: Selection
        try:
            if self.is_tabular or not sel:
                of_rows = {name: labels for name, labels in sel.items() if name != DIMS[1]}
            else:
                whole = joined({})
                of_rows = along(whole, sel, _growing(open_table(whole, self.dim))) if hasattr(whole, "coords") else {}
            stored = joined({name: labels for name, labels in sel.items() if name not in of_rows})
        except NoRowsError:
            return None
        except ValueError as error:
            dims = self.layout.sample_dims if self.layout else ()
            if any(f"differ along {dim!r}" in str(error) for dim in dims):
                raise TryLaterError(f"{error} {LATE}") from None
            raise _perhaps_half_written(error, self.path, files.values()) from None
        if 0 in (stored.sizes.values() if isinstance(stored, xr.Dataset) else stored.shape[:1]):
            return None
        data = open_for_model(stored, self.layout)
        reading = mark_of(data) or self.reading
        opened = Opened(
            data, open_table(data, self.dim), replace(reading, sel={**reading.sel, **of_rows}), files, of_rows
        )
        members = _tables(stored, files, wanted) if self.is_tabular else _arrays(opened)
        return replace(opened, members=members)


def resume_point(entry: Entry, row: int) -> tuple[int, int]:
    """The last byte and row of a text table from which parsing would still give a row."""
    return max(((size, length) for size, length in entry.ends if length <= row), default=(0, 0))


def as_index(positions: Positions) -> slice | Array:
    """Positions as a slice, if they are one run."""
    if len(positions) and positions[-1] - positions[0] >= len(positions):
        return np.asarray(positions)
    return slice(int(positions[0]), int(positions[-1]) + 1) if len(positions) else slice(0, 0)


def chained(parts: Iterable[Positions]) -> Positions:
    """Rising positions, one after another."""
    filled = [part for part in parts if len(part)]
    count = sum(map(len, filled))
    if not filled or filled[-1][-1] - filled[0][0] < count:
        return range(filled[0][0], filled[0][0] + count) if filled else range(0)
    return np.concatenate([np.arange(part.start, part.stop) if isinstance(part, range) else part for part in filled])


def half_a_line(file: File) -> TryLaterError:
    """The error for a text table whose last number may lack some digits."""
    return TryLaterError(
        f"{file.place} ends within a line, so it seems to be half written. Try again later. If it is whole, end its "
        "last line, or pass --holdback 1."
    )


def _perhaps_half_written(error: ValueError, path: Paths, files: Iterable[File]) -> Exception:
    """An error from opening some files, or `TryLaterError` if it would pass once their writer has finished."""
    if isinstance(error, UnfinishedFileError):
        return TryLaterError(f"{error} If it is still being written, try again later.")
    if "conflicting sizes" in str(error):  # an append lengthens one array after another, and xarray has no class for it
        return TryLaterError(f"The arrays of {shown(path)} differ in length, so it seems to be half written ({error}).")
    cut = (file for file in files if "field(s), where" in str(error) and file.is_text and not file.ends_a_line())
    return next(map(half_a_line, cut), error)


def _growing(table: Table) -> Hashable:
    """Time, if that is a sample dimension, and else the first."""
    dims = table.layout.sample_dims
    return next((name for name in dims if table.labels is not None and is_time(table.labels, name)), dims[0])


def _tables(stored: xr.DataArray, files: dict[str, File], wanted: Mapping[str, tuple[int, int]]) -> list[Member]:
    """Tables lie one below another."""
    tables = {table.places[0]: table for table in whole_of(source_of(stored.data)).tables}
    members = []
    position = 0
    for name, file in files.items():
        table = tables.get(file.place)
        first = wanted[name][1]
        length = first + (0 if table is None else sum(table.lengths))
        members.append(
            Member({name: range(length)}, position - first, length, first, getattr(table, "has_ranges", False))
        )
        position += length - first
    return members


def _arrays(opened: Opened) -> list[Member]:
    """Arrays lie where their labels put them, or else one below another. Files that share rows make one member."""
    groups: list[dict[str, range]] = []
    spans = _spans(opened)
    end = 0
    for name in sorted(spans, key=lambda name: spans[name].start):
        if not spans[name]:
            continue
        if spans[name].start >= end:
            groups.append({})
        groups[-1][name] = spans[name]
        end = max(end, spans[name].stop)
    members = [Member({name: range(0)}, 0, 0) for name, span in spans.items() if not span]
    for group in groups:
        offset = min(span.start for span in group.values())
        own = {name: range(span.start - offset, span.stop - offset) for name, span in group.items()}
        members.append(Member(own, offset, max(span.stop for span in own.values())))
    return members


def _spans(opened: Opened) -> dict[str, range]:
    """The positions of each file's rows."""
    if len(opened.files) == 1:
        return dict.fromkeys(opened.files, range(opened.length))
    index = opened.index
    spans = {}
    ends: dict[frozenset[Hashable], int] = {}  # of the files so far that hold the same variables
    for name in opened.files:
        file = opened.alone(name)
        labelled = isinstance(file, xr.Dataset)
        if labelled and index is not None and index.is_unique and opened.dim in file.indexes:
            found = index.get_indexer(file.indexes[opened.dim])
            found = found[found >= 0]
            spans[name] = range(found.min(), found.max() + 1) if len(found) else range(0)
            continue
        held = frozenset(set(file.data_vars) & set(opened.data.data_vars) if labelled else ())
        length = file.sizes.get(opened.dim, int(opened.dim == opened.reading.concat_dim)) if labelled else file.shape[0]
        start = ends.get(held, 0)
        ends[held] = start + length
        stacked = opened.reading.concat_dim not in (None, opened.dim)
        spans[name] = range(length) if stacked else range(start, start + length)
    return spans
