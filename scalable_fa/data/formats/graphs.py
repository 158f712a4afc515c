"""Dask arrays: reading the store behind one directly, and keeping the checks on stores that lie deeper in its graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats import internals
from scalable_fa.data.formats.decoding import Decoded
from scalable_fa.data.formats.sliced import VariableSource
from scalable_fa.data.formats.source import Source, nested, source_of
from scalable_fa.data.formats.zarr.arrays import ZarrSource
from scalable_fa.data.locations import Place
from scalable_fa.data.versions import Version, local
from scalable_fa.engine.graphs import sources_mapped
from scalable_fa.engine.matrix import Box, Part


class _DecodedByXarray(Decoded):
    """A Zarr array behind xarray's own lazy decoding."""

    def __init__(self, lazy: Any, array: zarr.Array) -> None:
        self.raw = ZarrSource(array)
        self.lazy = internals.with_reader(lazy, lambda _: self.raw)
        self.shape = lazy.shape
        self.dtype = lazy.dtype
        self.chunks = self.raw.chunks
        self.remote = self.raw.remote

    def read(self, box: Box) -> Array:
        return np.asarray(self.lazy[box])

    def settings(self) -> Any:
        return self.dtype.str

    def check_metadata(self) -> None:
        """xarray has already chosen how to read it."""


def as_source(wrapped: Any) -> Source | None:
    """What a Dask array wraps as a source, if it is one of ours or a Zarr array. It gives what Dask would."""
    if isinstance(wrapped, Source):
        return wrapped
    if isinstance(wrapped, zarr.Array):
        return ZarrSource(wrapped)
    array = internals.zarr_within(wrapped)
    return _DecodedByXarray(wrapped, array) if array is not None and array.shape == wrapped.shape else None


def simplified(array: da.Array) -> Source | da.Array:
    """The store of which a Dask array is an untouched view, which needs no graph and is read in its own chunks.

    Any other array comes back with our reader, which names damage, in place of Zarr's.
    """
    if (source := source_of(array)) is not None:
        return source
    readers = {}
    for wrapped in internals.wrapped_arrays(array):
        if internals.is_untouched(array, wrapped):
            return as_source(wrapped.array) or array
        if wrapped.plain and isinstance(wrapped.array, zarr.Array):
            readers[wrapped.key] = ZarrSource(wrapped.array)
        elif wrapped.plain and internals.zarr_within(wrapped.array) is not None:
            readers[wrapped.key] = internals.with_reader(wrapped.array, ZarrSource)
    return internals.with_wrapped(array, readers)


def sources_within(array: Any) -> list[Source]:
    """The sources that an input is, or is computed from."""
    if not isinstance(array, da.Array):
        return [array] if isinstance(array, Source) else []
    return list(filter(None, (as_source(wrapped.array) for wrapped in internals.wrapped_arrays(array))))


def absent_within(array: Any) -> list[tuple[Source, Sequence[Box]]]:
    """Each source of an input that lacks chunks which the input needs, with those chunks."""
    if isinstance(array, da.Array) and not any(source.absent() for source in sources_within(array)):
        return []  # which saves working out what the graph needs
    return [(source, absent) for source, boxes in _needed(array) if (absent := source.absent(boxes))]


def _needed(array: Any) -> list[tuple[Source, list[Box] | None]]:
    """The sources from which an input needs anything, each with the boxes that it needs, or None for all."""
    if not isinstance(array, da.Array):
        return [(source, None) for source in sources_within(array)]
    boxes = internals.boxes_read(array)
    found = [(_as_stored(wrapped.array), boxes.get(wrapped.key)) for wrapped in internals.wrapped_arrays(array)]
    used = [(source, needed) for source, needed in found if source is not None and needed != []]
    # The order of a graph's layers is that of the rows only where it joins them. Otherwise it may vary from run to run.
    return used if internals.only_moves(array) else sorted(used, key=lambda item: _location(item[0]))


def _location(source: Source) -> str:
    return str([(*map(str, inner.places()), inner.settings()) for inner in nested(source)])


class _ReadByXarray(Source):
    """A variable of a NetCDF file, of which we only tell the place. xarray reads it."""

    def __init__(self, path: str) -> None:
        self.path = path

    def places(self) -> list[Place]:
        return [local(self.path)]


def _as_stored(wrapped: Any) -> Source | None:
    path = internals.file_within(wrapped)
    return _ReadByXarray(path) if path and Path(path).is_file() else as_source(wrapped)


def places_within(array: Any) -> list[Place]:
    """Every file, or folder of chunks, that an input was opened from."""
    leaves = [array]
    if isinstance(array, da.Array):
        leaves = [*(wrapped.array for wrapped in internals.wrapped_arrays(array)), *sources_mapped(array)]
    stored = [leaf if (chunks := internals.zarr_within(leaf)) is None else chunks for leaf in leaves]
    sources = [inner for source in filter(None, map(_as_stored, stored)) for inner in nested(source)]
    return [place for source in sources for place in source.places()]


def versions_within(array: Any) -> Iterator[Version]:
    """The present version of each file that holds some of an input."""
    for source, boxes in _needed(array):
        yield from source.versions(boxes)


def settings_within(array: Any) -> list[Any]:
    """How each file that holds some of an input is read."""
    return [inner.settings() for source, _ in _needed(array) for inner in nested(source)]


def is_only_read(array: Any, labelled: bool) -> bool:
    """Whether an input's values follow from its files and `settings_within`, with no computation that we cannot see.

    Which rows and columns a graph picks is known only where they are `labelled`.
    """
    if isinstance(array, da.Array):
        plain = internals.only_moves(array) and (labelled or internals.only_joins(array))
        return plain and all(is_only_read(wrapped.array, labelled) for wrapped in internals.wrapped_arrays(array))
    by_xarray = isinstance(array, _DecodedByXarray) or (isinstance(array, VariableSource) and array.place is None)
    if by_xarray or not isinstance(array, Source):
        return False
    return all(source.inner() or source.places() for source in nested(array))


def probes(part: Part) -> list[Box]:
    """Boxes that cover a part in memory; of any other, its first, middle and last chunks."""
    whole, lead = part.box(tuple(slice(0, size) for size in part.sample_shape)), part.sample_axes[0]
    length = part.source.shape[lead]
    step = max(1, 2**20 * length // int(np.prod(part.source.shape)))
    if part.in_memory:
        return [
            (*whole[:lead], slice(start, min(start + step, length)), *whole[lead + 1 :])
            for start in range(0, length, step)
        ]
    boxes = []
    for fraction in (0, 0.5, 1):
        sides = []
        for axis, size in enumerate(part.source.shape):
            edges = (
                np.cumsum((0, *part.chunks[axis]))
                if part.chunks
                else np.r_[0 : size : step if axis == lead else size, size]
            )
            edges = np.unique(edges)
            at = int(fraction * (len(edges) - 2))
            sides.append(slice(int(edges[at]), int(edges[at + 1])))
        boxes.append(tuple(sides))
    return [box for index, box in enumerate(boxes) if box not in boxes[:index]]
