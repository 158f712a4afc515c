"""Part of a stored array as a source of its own, so that it is still read directly, and only where it lies."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import Source, fused_chunks, lazily, read_dense, source_of
from scalable_fa.data.formats.stacks import Picked
from scalable_fa.data.versions import Version
from scalable_fa.engine.matrix import Box

Places = int | Array  # along one axis: positions, or a single one, which removes the axis


class Window(Source):
    """Some positions along each axis of the source `whole`. Its chunks are what is left of that source's."""

    def __init__(self, whole: Source, places: Sequence[Places]) -> None:
        self.whole = whole
        self.positions = [np.atleast_1d(item) for item in places]
        self.axes = [axis for axis, item in enumerate(places) if np.ndim(item)]
        self.shape = tuple(len(self.positions[axis]) for axis in self.axes)
        self.dtype = whole.dtype
        stored = whole.chunks or fused_chunks(whole.shape, None, whole.dtype)
        at_once = fused_chunks(whole.shape, [max(sizes) for sizes in stored], whole.dtype)
        self.excess_bytes = math.prod(map(max, at_once)) * whole.dtype.itemsize
        chunks = []
        self.cuts = []  # where one read of the whole ends and the next begins
        for item, sizes, fused in zip(self.positions, stored, at_once, strict=True):
            steps = np.diff(np.searchsorted(np.cumsum(sizes), item, "right"))
            moves_on = np.diff(np.searchsorted(np.cumsum(fused), item, "right")) != 0
            self.cuts.append(1 + np.flatnonzero(moves_on | (np.abs(steps) > 1)))
            chunks.append(tuple(np.diff(np.r_[0, 1 + np.flatnonzero(steps), len(item)]).tolist()))
        self.chunks = tuple(chunks[axis] for axis in self.axes)

    def _sides(self, box: Box) -> list[slice]:
        """A box, with a side for each axis that was removed too."""
        given = dict(zip(self.axes, box, strict=True))
        return [given.get(axis, slice(0, 1)) for axis in range(self.whole.ndim)]

    def _reads(self, box: Box) -> list[tuple[Box, list[Array]]]:
        """A box in pieces that touch no chunk in vain: where each lies within the box, and its places in the whole."""
        runs = []
        for side, cuts, places in zip(self._sides(box), self.cuts, self.positions, strict=True):
            edges = [side.start, *cuts[(cuts > side.start) & (cuts < side.stop)].tolist(), side.stop]
            runs.append([(slice(a - side.start, b - side.start), places[a:b]) for a, b in itertools.pairwise(edges)])
        return [(tuple(run[0] for run in piece), [run[1] for run in piece]) for piece in itertools.product(*runs)]

    def read(self, box: Box) -> Array:
        result = np.empty([side.stop - side.start for side in self._sides(box)], self.dtype)
        for within, places in self._reads(box):
            values = read_dense(self.whole, _bounding_box(places))
            for axis, item in enumerate(places):
                if (np.diff(item) != 1).any():
                    values = values.take(item - item.min(), axis)
            result[within] = values
        return result.reshape([side.stop - side.start for side in box])

    def inner(self) -> Sequence[Source]:
        return [self.whole]

    def settings(self) -> list[int]:
        return [zlib.crc32(item.astype("<i8").tobytes()) for item in self.positions]

    def _within_whole(self, boxes: Sequence[Box] | None) -> list[Box]:
        """The boxes of the whole that are read for some of the window's, or for all of it."""
        boxes = [tuple(slice(0, size) for size in self.shape)] if boxes is None else boxes
        return [_bounding_box(places) for box in boxes for _, places in self._reads(box)]

    def versions(self, boxes: Sequence[Box] | None = None) -> Iterator[Version]:
        return self.whole.versions(self._within_whole(boxes))

    def absent(self, boxes: Sequence[Box] | None = None) -> list[Box]:
        found = []
        for chunk in self.whole.absent(self._within_whole(boxes)):
            inside = [
                np.flatnonzero((item >= side.start) & (item < side.stop))
                for item, side in zip(self.positions, chunk, strict=True)
            ]
            if all(map(len, inside)):
                found.append(_bounding_box([inside[axis] for axis in self.axes]))
        return found

    def describe_absent(self, absent: Sequence[Box]) -> str:
        return self.whole.describe_absent([_bounding_box(self._reads(box)[0][1]) for box in absent])

    def check_metadata(self) -> None:
        self.whole.check_metadata()


def _bounding_box(places: Sequence[Array]) -> Box:
    return tuple(slice(int(item.min()), int(item.max()) + 1) for item in places)


def whole_of(source: Any) -> Any:
    """The source that a window looks into, or else the source itself."""
    return whole_of(source.whole) if isinstance(source, Window) else source


def take(dataset: xr.Dataset, places: Mapping[Hashable, Places]) -> xr.Dataset:
    """`dataset.isel(places)`, in which each variable that was read straight from a store still is."""
    taken = dataset.isel({dim: _as_index(item) for dim, item in places.items()})
    windows = {}
    for name in dataset.data_vars:
        variable = dataset.variables[name]
        source = source_of(variable.data) if variable.chunks and isinstance(variable.data, da.Array) else None
        cut = taken.variables[name]
        if source is None or not cut.ndim or not set(variable.dims) & set(places):
            continue
        sides: list[Any] = [places.get(dim, np.arange(size)) for dim, size in variable.sizes.items()]
        if source.nnz is None or cut.ndim == 2:
            window = Window(source, sides) if source.nnz is None else Picked(source, *sides)
            windows[name] = xr.Variable(cut.dims, lazily(window), cut.attrs, cut.encoding)
    return taken.assign(windows)


def _as_index(places: Places) -> Places | slice:
    if isinstance(places, int) or (np.diff(places) != 1).any():
        return places
    return slice(int(places[0]), int(places[-1]) + 1)
