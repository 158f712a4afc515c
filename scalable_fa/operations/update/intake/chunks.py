"""The stored objects that hold a member's rows: the chunks of a Zarr store, or else whole files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.data.addresses import shown
from scalable_fa.data.align.selection import locate
from scalable_fa.data.formats.decoding import Decoded
from scalable_fa.data.formats.objects import as_part
from scalable_fa.data.formats.source import Source, nested
from scalable_fa.data.formats.zarr.arrays import zarr_of
from scalable_fa.data.locations import Place
from scalable_fa.operations.update.intake.files import File, mark, total
from scalable_fa.operations.update.intake.source import Member, Opened


@dataclass(frozen=True)
class Variable:
    """A Zarr array, the axis along which it grows, and the positions that are selected along some of the others."""

    name: str
    source: Source
    axis: int
    selected: dict[int, Any]


@dataclass(frozen=True)
class Chunk:
    """A chunk or a file, with room for a member's rows from `start` to `stop`. `version` is None if it is absent.

    A chunk has its `variable`, and its `position` in the grid of chunks.
    """

    place: Place
    start: int
    stop: int
    version: str | None
    variable: Variable | None = None
    position: tuple[int, ...] = ()

    @property
    def column(self) -> tuple[str, tuple[int, ...]]:
        """What it has in common with the chunks that hold other rows of the same features."""
        if self.variable is None:
            return "", ()
        axis = self.variable.axis
        return self.variable.name, self.position[:axis] + self.position[axis + 1 :]


class Chunks:
    """Those of one member that the selection of features touches."""

    def __init__(self, opened: Opened, member: Member) -> None:
        self.all: list[Chunk] = []
        self.variables: list[Variable] = []
        for name, span in member.spans.items():
            file = opened.files[name]
            if file.stamps is None:
                self.all.append(Chunk(file.place, span.start, span.stop, file.version))
                continue
            for variable in _variables(opened, name) if span else ():
                self.variables.append(variable)
                self.all += _chunks_of(variable, file, span.start)
        self._starts = np.array([chunk.start for chunk in self.all])
        self._stops = np.array([chunk.stop for chunk in self.all])
        marks = (mark(f"{chunk.start} {chunk.column} {chunk.version}") for chunk in self.all)
        self._marks = np.array([int(item, 16) for item in marks], np.uint64)

    def holding(self, start: int, stop: int) -> list[Chunk]:
        """Those with room for any of some rows."""
        return [self.all[at] for at in np.flatnonzero((self._starts < stop) & (self._stops > start))]

    def version(self, start: int, stop: int) -> str:
        """A mark that changes when any of those is written."""
        return f"{int(self._marks[(self._starts < stop) & (self._stops > start)].sum()):016x}"

    def open_from(self, stop: int) -> int:
        """The first row of the chunks that have room on both sides of `stop`, and so will be written again."""
        return int(self._starts[(self._starts < stop) & (self._stops > stop)].min(initial=stop))

    @property
    def decoding(self) -> str:
        """A mark of how the arrays are unpacked, or "" for files, whose own bytes say that."""
        decoded = (
            mark(f"{variable.name} {source.settings()}")
            for variable in self.variables
            for source in nested(variable.source)
            if isinstance(source, Decoded)
        )
        return total(decoded) if self.variables else ""


def _variables(opened: Opened, name: str) -> list[Variable]:
    store = opened.alone(name)
    if not isinstance(store, xr.Dataset):
        return [Variable("", as_part(store).source, 0, {})]
    sel = {
        key: labels for key, labels in opened.reading.sel.items() if key not in opened.selection and key in store.coords
    }
    places = locate(store, sel)
    variables = []
    for field in opened.table.layout.fields:
        if field.name in store:
            dims = store[field.name].dims
            selected = {axis: places[dim] for axis, dim in enumerate(dims) if dim in places}
            source = as_part(store[field.name].data).source
            variables.append(Variable(str(field.name), source, dims.index(opened.dim), selected))
    return variables


def _chunks_of(variable: Variable, store: File, first: int) -> Iterator[Chunk]:
    files, path = store.place.files, store.place.path
    stored = zarr_of(variable.source)
    if stored is None or store.stamps is None:
        raise ValueError(f"Cannot follow the chunks of {shown(path)}. Give the dimension that grows a name.")
    if not files.exists(f"{path}/{stored.array.path}"):  # the path is the variable's own
        path = path.removesuffix(f"/{stored.array.path}")
    folder = f"{path}/{stored.array.path}".rstrip("/")
    shape = stored.stored_shape
    touched = {axis: set(np.atleast_1d(places) // shape[axis]) for axis, places in variable.selected.items()}
    for position in stored.positions():
        if all(position[axis] in numbers for axis, numbers in touched.items()):
            key = f"{folder}/{stored.key(position)}"
            start = first + position[variable.axis] * shape[variable.axis]
            yield Chunk(
                Place(files, key), start, start + shape[variable.axis], store.stamps.get(key), variable, position
            )
