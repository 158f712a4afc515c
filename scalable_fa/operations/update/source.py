"""An input that grows along one dimension: its rows by range, and the stored objects that hold them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.data.addresses import shown
from scalable_fa.data.align.selection import locate
from scalable_fa.data.cf.conventions import is_time
from scalable_fa.data.columns import is_table_array, open_for_model
from scalable_fa.data.files.alike import model_columns, open_alike
from scalable_fa.data.files.opener import Paths, open_one
from scalable_fa.data.formats.objects import as_part
from scalable_fa.data.formats.opened import mark_of
from scalable_fa.data.formats.source import Source
from scalable_fa.data.formats.tables.delimited import PLAIN_TEXT
from scalable_fa.data.formats.tables.folders import table_files
from scalable_fa.data.formats.tables.parquet import UnfinishedFileError
from scalable_fa.data.formats.tables.sources import TableSource
from scalable_fa.data.formats.zarr.arrays import zarr_of
from scalable_fa.data.layout import Layout
from scalable_fa.data.locations import Place, filesystem, find, is_zarr
from scalable_fa.data.network import is_local
from scalable_fa.data.reading import Reading
from scalable_fa.data.table import Dims, Table, open_table
from scalable_fa.data.versions import Version, version_of
from scalable_fa.engine.system.files import TryLaterError


@dataclass(frozen=True)
class Piece:
    """A chunk or a file, with room for the rows from `first` to `stop`. `version` is None if it is absent.

    A chunk has its `variable`, and its grid position along the other axes as its `column`.
    """

    file: Place
    first: int
    stop: int
    version: str | None
    variable: Variable | None = None
    column: tuple[int, ...] = ()
    position: tuple[int, ...] = ()  # along every axis

    @property
    def path(self) -> str:
        return self.file.path

    @property
    def place(self) -> str:
        """What it holds, in words that stay the same when the input is moved."""
        return f"{self.first} {self.variable.name if self.variable else ''} {self.column}"


@dataclass(frozen=True)
class Variable:
    """A stored array, and the axis along which it grows. `labels` has the index of each axis, or None."""

    name: str
    source: Source
    axis: int
    labels: dict[Hashable, pd.Index | None] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Growth:
    """A row here is one step along `dim`, whatever other sample dimensions there are."""

    source: Paths
    storage_options: dict[str, Any] | None
    data: Any
    table: Table
    reading: Reading
    table_names: list[str]

    @classmethod
    def open(
        cls,
        source: Paths,
        reading: Reading,
        dim: Dims,
        storage_options: dict[str, Any] | None = None,
        known: Sequence[str] = (),
        layout: Layout | None = None,
    ) -> Growth:
        """Open the input as `open_data` would, and like that of any model that has this `layout`.

        The tables that an earlier run has `known` by name come first, as a new file's name may sort anywhere.
        """
        found = _tables_by_name(source, storage_options)
        names = list(dict.fromkeys([*(name for name in known if name in found), *found]))
        try:
            data = open_alike([found[name] for name in names] or source, reading, layout, (), storage_options)
        except UnfinishedFileError as error:
            raise TryLaterError(f"{error} If it is still being written, try again later.") from None
        except ValueError as error:
            if "field(s), where" in str(error):
                check_last_line(source, storage_options)
            if "conflicting sizes" not in str(error):
                raise
            # An append lengthens one array after another, and xarray has no class for this error.
            raise TryLaterError(
                f"The arrays of {shown(source)} differ in length, so it seems to be half written ({error})."
            ) from None
        data = open_for_model(data, layout)
        reading = mark_of(data) or reading
        return cls(source, storage_options, data, open_table(data, dim), reading, names)

    @cached_property
    def dim(self) -> Hashable:
        """The sample dimension that grows: time if that is one, else the first."""
        dims, labels = self.table.layout.sample_dims, self.table.labels
        return next((name for name in dims if labels is not None and is_time(labels, name)), dims[0])

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.table.layout.sample_dims, self.table.matrix.sample_shape, strict=True))

    @property
    def length(self) -> int:
        return self.sizes[self.dim]

    @property
    def index(self) -> pd.Index | None:
        return None if self.table.labels is None else self.table.labels.indexes.get(self.dim)

    @cached_property
    def _places(self) -> list[Place]:
        return find(self.source, self.storage_options)

    def rows(self, start: int, stop: int) -> Any:
        """Some rows, lazily, labelled as the input is."""
        labels = self.table.labels
        if (start, stop) == (0, self.length):  # an untouched view is read without a graph
            return self.data
        return (
            self.data[start:stop]
            if labels is None or is_table_array(self.data)
            else labels.isel({self.dim: slice(start, stop)})
        )

    def judged(self, start: int, stop: int) -> Table:
        """The same rows, ready to fit, for a caller that has checked that they are written."""
        return replace(open_table(self.rows(start, stop), self.table.layout.sample_dims), judged_whole=True)

    def values(self, start: int, stop: int) -> list[np.ndarray]:
        """Some rows of each variable, in memory."""
        rows = self.rows(start, stop)
        names = [field.name for field in self.table.layout.fields]
        arrays = [rows[name].data for name in names] if isinstance(rows, xr.Dataset) else [rows]
        return [np.asarray(array) for array in arrays]

    def pieces(self) -> list[Piece]:
        """Every chunk or file as it is now, from a listing. Under a selection, only those that hold some of it."""
        if self.reading.sel:
            return self._selected_pieces()
        self._places[0].files.invalidate_cache()
        return [piece for member in self._members for piece in self._pieces_of(*member)]

    @cached_property
    def _whole(self) -> Growth:
        """The same input without the selection."""
        layout = self.table.layout
        variables = model_columns(layout) if is_table_array(self.data) else [str(item.name) for item in layout.fields]
        reading = replace(self.reading, variables=tuple(variables), sel={})
        return Growth.open(self.source, reading, layout.sample_dims, self.storage_options, self.table_names)

    def _selected_pieces(self) -> list[Piece]:
        """The whole input's pieces that the selection touches, with their rows counted from its first."""
        whole = self._whole
        places = locate(
            whole.data.to_dataset(name="values") if is_table_array(whole.data) else whole.data, self.reading.sel
        )
        rows = np.atleast_1d(places.pop(self.dim, 0))
        if (np.diff(rows) != 1).any():
            raise ValueError(f"An update needs one unbroken run of {self.dim!r}. Select it as FROM:TO, or as FROM:.")
        skipped = int(rows[0])
        indexes = whole.data.indexes
        chosen = {dim: indexes[dim][np.atleast_1d(at)] for dim, at in places.items() if dim in indexes}
        touched = cache(partial(_touches, chosen))
        return [
            replace(piece, first=max(piece.first - skipped, 0), stop=piece.stop - skipped)
            for piece in whole.pieces()
            if piece.stop > skipped and piece.first < skipped + self.length and touched(piece.variable, piece.column)
        ]

    @cached_property
    def _members(self) -> list[tuple[Place, int, int, list[Variable] | None]]:
        """Each store or file of a glob: its place, its range of rows, and its arrays if it is a store."""
        if isinstance(tables := self.table.matrix.parts[0].source, TableSource):
            spans = pairwise(tables.edges.tolist())
            return [(table.places[0], *span, None) for table, span in zip(tables.tables, spans, strict=True)]
        if len(self._places) == 1:
            return [(self._places[0], 0, self.length, self._variables(self._places[0], self.data))]
        members = []
        stop = 0
        for place in self._places:
            opened = open_one(place, Reading())
            if isinstance(opened, xr.Dataset) and self.dim in opened.coords and self.dim not in opened.dims:
                opened = opened.expand_dims(self.dim)
            if (span := self._span(opened, stop)) is not None:
                members.append((place, *span, self._variables(place, opened)))
                stop = span[1]
        return members

    def _span(self, opened: Any, after: int) -> tuple[int, int] | None:
        if not isinstance(opened, xr.Dataset):
            return after, after + opened.shape[0]
        if self.index is None or self.dim not in opened.indexes:
            return (0, self.length) if self.dim in opened.dims else None
        found = self.index.get_indexer(opened.indexes[self.dim])
        # A file that came since the input was opened waits for the next update.
        return (int(found[found >= 0].min()), int(found.max()) + 1) if (found >= 0).any() else None

    def _variables(self, place: Place, opened: Any) -> list[Variable] | None:
        if not is_zarr(place.files, place.path):
            return None
        if not isinstance(opened, xr.Dataset):
            return [Variable("", as_part(opened).source, 0)]
        names = [field.name for field in self.table.layout.fields if field.name in opened]
        return [
            Variable(
                str(name),
                as_part(opened[name].data).source,
                opened[name].dims.index(self.dim),
                {dim: opened.indexes.get(dim) for dim in opened[name].dims},
            )
            for name in names
        ]

    def _pieces_of(self, place: Place, first: int, stop: int, variables: list[Variable] | None) -> Iterator[Piece]:
        if variables is None:
            yield Piece(place, first, stop, version_of(place).stamp)
        for variable in variables or ():
            yield from self._chunks_of(variable, place, first)

    def _chunks_of(self, variable: Variable, store: Place, first: int) -> Iterator[Piece]:
        files, path = store.files, store.path
        stored, axis = zarr_of(variable.source), variable.axis
        if stored is None:
            raise ValueError(
                f"Cannot follow the chunks of {shown(path)}. Store it with a named {self.dim!r} dimension."
            )
        if not files.exists(f"{path}/{stored.array.path}"):  # the path is the variable's own
            path = path.removesuffix(f"/{stored.array.path}")
        folder, step = f"{path}/{stored.array.path}".rstrip("/"), stored.stored_shape[axis]
        listed = files.find(folder, detail=True)
        for position in stored.positions():
            key, start = f"{folder}/{stored.key(position)}", first + position[axis] * step
            chunk = Place(files, key)
            version = Version.of(chunk, listed[key]).stamp if key in listed else None
            yield Piece(chunk, start, start + step, version, variable, position[:axis] + position[axis + 1 :], position)


def check_last_line(source: Paths, storage_options: dict[str, Any] | None) -> None:
    """Raise `TryLaterError` if a CSV file ends within a line, whose last number may then lack some digits."""
    for place in table_files(find(source, storage_options)):
        if place.path.lower().endswith(PLAIN_TEXT) and not _ends_a_line(place):
            raise TryLaterError(
                f"{place} ends within a line, so it seems to be half written. Try again later. If it is whole, end its "
                "last line, or pass --holdback 1."
            )


def _tables_by_name(source: Paths, storage_options: dict[str, Any] | None) -> dict[str, str]:
    """The tables in a folder or a glob, by names that stay the same when it is moved. A list has its own order."""
    if not isinstance(source, str | os.PathLike):
        return {}
    files, target = filesystem(source, storage_options)
    if "http" in files.protocol and not glob.has_magic(target):  # one file, whose signature is not in its path
        return {}
    root = target.rstrip("/") if files.isdir(target) else re.split(r"[*?[]", target)[0].rpartition("/")[0]
    paths = [place.path for place in table_files(find(source, storage_options))]
    return {path.removeprefix(f"{root}/"): path if is_local(files) else files.unstrip_protocol(path) for path in paths}


def _touches(chosen: dict[Hashable, pd.Index], variable: Variable | None, column: tuple[int, ...]) -> bool:
    """Whether a column of chunks may hold some of the labels that were chosen along each dimension."""
    if variable is None:
        return True
    stored: Any = zarr_of(variable.source)
    axes = list(zip(variable.labels.items(), stored.stored_shape, strict=True))
    del axes[variable.axis]
    return all(
        labels is None or dim not in chosen or labels[at * step : (at + 1) * step].isin(chosen[dim]).any()
        for ((dim, labels), step), at in zip(axes, column, strict=True)
    )


def _ends_a_line(place: Place) -> bool:
    """Whether a text file is empty or ends with a line break, also in UTF-16."""
    return place.files.cat_file(place.path, start=-2).rstrip(b"\0")[-1:] in b"\r\n"
