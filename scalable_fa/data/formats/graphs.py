"""Dask arrays: reading the store behind one directly, and keeping the checks on stores that lie deeper in its graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import zarr

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats import internals
from scalable_fa.data.formats.decoding import Decoded
from scalable_fa.data.formats.source import Source, source_of
from scalable_fa.data.formats.zarr_arrays import ZarrSource
from scalable_fa.engine.matrix import Box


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

    def doubts(self) -> list[str]:
        return []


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
    if not isinstance(array, da.Array):
        return [(source, absent) for source in sources_within(array) if (absent := source.absent())]
    found: list[tuple[Source, Sequence[Box]]] = []
    for wrapped in internals.wrapped_arrays(array):
        source = as_source(wrapped.array)
        if source and source.absent() and (absent := source.absent(internals.boxes_read(array, wrapped))):
            found.append((source, absent))
    return found


def fingerprints_within(array: Any) -> list[list[Any]]:
    """The evidence of each store that an input reads whole. What counts here is a stored format."""
    if not isinstance(array, da.Array):
        found = [array.fingerprint() if isinstance(array, Source) else []]
    elif internals.only_joins(array):
        sources = [as_source(wrapped.array) for wrapped in internals.wrapped_arrays(array)]
        found = [source.fingerprint() if source else [] for source in sources]
    else:
        found = []
    return [evidence for evidence in found if evidence is not None]
