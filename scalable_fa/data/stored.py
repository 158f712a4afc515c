"""Reading Zarr arrays: whole chunks decoded on the task's own thread, and what the store says about its chunks."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numcodecs
import numpy as np
import zarr
from dask.array.core import normalize_chunks
from xarray.backends.zarr import ZarrArrayWrapper
from zarr.core.sync import sync

from scalable_fa.algebra.types import Array
from scalable_fa.engine.chunks import assemble, edges_of, overlapping
from scalable_fa.engine.matrix import Box, Chunks

DIRECT_FROM = 2**18  # bytes a chunk; Zarr's own reader is better at fetching many small ones at once
HUGE_FROM = 2**23  # NumPy reads such a chunk into huge pages, where `bytes` takes a fault every 4 kB
WHOLE_SHARDS_TO = 2**26
_UNWRITTEN = np.frombuffer(b"\xa5\x17\xc3\x5e\xff\x9b\x7f\xd2" * 2, np.uint8)


class ZarrSource:
    """A Zarr array, read about twice as fast as through its own pipeline, which copies each chunk on one thread."""

    def __init__(self, array: zarr.Array) -> None:
        self.array, self.shape, self.dtype = _anchored(array), array.shape, np.dtype(array.dtype)
        self.stored_shape = array.shards or array.chunks  # of what one key holds
        small = math.prod(self.stored_shape) * self.dtype.itemsize <= WHOLE_SHARDS_TO
        self.unit = self.stored_shape if small else array.chunks
        self.codec: Any = _plain_codec(array) if math.prod(array.chunks) * self.dtype.itemsize >= DIRECT_FROM else None

    @property
    def chunks(self) -> Chunks:
        return normalize_chunks(self.unit, self.shape)

    @property
    def oindex(self) -> Any:
        return self.array.oindex

    @property
    def vindex(self) -> Any:
        return self.array.vindex

    def __getitem__(self, box: Any) -> Array:
        _check_visible(self.array.store)
        if not all(isinstance(side, slice) and side.step in (None, 1) for side in box):
            return np.asarray(self.array[box])
        box = tuple(slice(*side.indices(size)[:2]) for side, size in zip(box, self.shape, strict=True))
        edges = [np.arange(0, size + step, step) for size, step in zip(self.shape, self.stored_shape, strict=True)]
        if self.codec is not None and all(side.stop > side.start for side in box):
            return assemble(edges, box, self._decoded)
        try:
            return np.asarray(self.array[box])
        except (OSError, MemoryError):
            raise
        except Exception:
            for position in overlapping(edges, box):  # find the chunk at fault
                self._through_zarr(position)
            raise

    def key(self, position: tuple[int, ...]) -> str:
        return self.array.metadata.encode_chunk_key(position)

    def _decoded(self, position: tuple[int, ...]) -> Array:
        stored = self._stored_bytes(position)
        if stored is None:
            return self._through_zarr(position)
        values = np.empty(self.stored_shape, self.dtype)
        raw = values.reshape(-1).view(np.uint8)
        raw[-len(_UNWRITTEN) :] = _UNWRITTEN  # a codec does not complain if its output is short
        try:
            self.codec.decode(stored, out=raw)
        except (ValueError, RuntimeError):
            return self._through_zarr(position)
        return self._through_zarr(position) if (raw[-len(_UNWRITTEN) :] == _UNWRITTEN).all() else values

    def _stored_bytes(self, position: tuple[int, ...]) -> Array | None:
        place, store = self.array.store_path / self.key(position), self.array.store
        if type(store) is zarr.storage.LocalStore and math.prod(self.stored_shape) * self.dtype.itemsize >= HUGE_FROM:
            file = store.root / place.path
            return np.fromfile(file, np.uint8) if file.is_file() else None
        found = sync(place.get())
        return None if found is None else found.as_numpy_array()

    def _through_zarr(self, position: tuple[int, ...]) -> Array:
        box = tuple(slice(at * step, (at + 1) * step) for at, step in zip(position, self.stored_shape, strict=True))
        try:
            return np.asarray(self.array[box])
        except (OSError, MemoryError):
            raise
        except Exception as error:
            name = "/".join(filter(None, [self.array.path, self.key(position)]))
            raise ValueError(
                f"The chunk {name} of the input is corrupt ({error}). Restore it or write it again."
            ) from error

    def positions(self, box: Box | None = None) -> Iterator[tuple[int, ...]]:
        """The grid positions of the stored chunks that hold a box, or the whole array."""
        edges = edges_of(normalize_chunks(self.stored_shape, self.shape))
        return overlapping(edges, box or tuple(slice(0, size) for size in self.shape))

    def absent(self, box: Box | None = None) -> list[str]:
        """The keys of chunks that are not in the store, and so read as the fill value."""

        async def listed() -> set[str]:
            prefix = f"{self.array.path}/" if self.array.path else ""
            return {key.removeprefix(prefix) async for key in self.array.store.list_prefix(prefix)}

        if not self.array.store.supports_listing:
            return []
        present = sync(listed())
        return [key for key in map(self.key, self.positions(box)) if key not in present]


def _anchored(array: zarr.Array) -> zarr.Array:
    """The same array by an absolute path, since a worker may run in another folder."""
    store = array.store
    if type(store) is not zarr.storage.LocalStore or store.root.is_absolute():
        return array
    place = zarr.storage.StorePath(zarr.storage.LocalStore(store.root.absolute(), read_only=True), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, place))


def _check_visible(store: Any) -> None:
    """Zarr would read every chunk of a store that is not there as the fill value."""
    if isinstance(store, zarr.storage.LocalStore) and not store.root.exists():
        raise FileNotFoundError(
            f"The store {store.root} is gone, or not on this machine. On a cluster, every worker must see it."
        )


def _plain_codec(array: zarr.Array) -> Any:
    """The one codec between a chunk's bytes and its values in C order, or None if there is more to it."""
    metadata: Any = array.metadata
    if not np.dtype(array.dtype).isnative:
        return None
    if metadata.zarr_format == 2:
        plain = metadata.order == "C" and not metadata.filters
        return (
            metadata.compressor if plain and isinstance(metadata.compressor, numcodecs.Zstd | numcodecs.Blosc) else None
        )
    first, *rest = (codec.to_dict() for codec in metadata.codecs)
    if first["name"] != "bytes" or first.get("configuration", {}).get("endian", "little") != "little" or len(rest) != 1:
        return None
    return {"zstd": numcodecs.Zstd(), "blosc": numcodecs.Blosc()}.get(rest[0]["name"]) if np.little_endian else None


@dataclass(frozen=True)
class DecodedSource:
    """A Zarr array behind xarray's own CF decoding."""

    decoded: Any
    stored: ZarrSource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.decoded.shape

    @property
    def dtype(self) -> np.dtype:
        return self.decoded.dtype

    @property
    def chunks(self) -> Chunks:
        return self.stored.chunks

    def __getitem__(self, box: Box) -> Array:
        return np.asarray(self.decoded[box])


def wrapped_by(array: da.Array) -> Any:
    """What a Dask array wraps, if nothing has been done to it since `from_array`; else None."""
    name, layers = f"original-{array.name}", array.dask.layers
    return layers[name][name] if set(layers) == {name, array.name} else None


def zarr_behind(array: da.Array) -> ZarrSource | DecodedSource | None:
    """The Zarr array of which a Dask array is an untouched view. Reading that needs no graph, and suits its chunks."""
    wrapped = wrapped_by(array)
    if isinstance(wrapped, zarr.Array):
        return ZarrSource(wrapped)
    # xarray wraps the array in a chain of lazy decoders. Copy the chain, with the faster reader at its end.
    chain = [wrapped]
    while type(chain[-1]).__module__.startswith("xarray.") and hasattr(chain[-1], "array"):
        chain.append(chain[-1].array)
    if not isinstance(chain[-1], ZarrArrayWrapper) or chain[-1].shape != array.shape:
        return None
    source = ZarrSource(chain[-1].get_array())
    inner: Any = copy.copy(chain.pop())
    inner._array = source
    for link in map(copy.copy, reversed(chain)):
        link.array, inner = inner, link
    return DecodedSource(inner, source)


def zarr_of(source: Any) -> ZarrSource | None:
    return source.stored if isinstance(source, DecodedSource) else source if isinstance(source, ZarrSource) else None
