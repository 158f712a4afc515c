"""A Zarr array's stored chunks: where they lie, their versions, and damage that Zarr itself would not notice."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype

from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.internals import innermost_store, wait_for
from scalable_fa.data.locations import Place
from scalable_fa.data.network import IN_FLIGHT, is_local, retrying_async
from scalable_fa.data.versions import Version, local, outermost, version_of

BLOSC_HEADER = 16  # bytes, of which the last four give the whole length
SHARD_INDEX_BYTES = 16  # for each chunk
NO_CHUNK = 2**64 - 1  # in a shard's index


def place_of(array: zarr.Array) -> list[Place]:
    """An array's folder, or the ZIP file that holds it. Nothing, if its store is in memory or of an unknown kind."""
    store = innermost_store(array.store)
    if isinstance(store, zarr.storage.LocalStore):
        return [local(store.root / array.path)]
    if isinstance(store, zarr.storage.ZipStore):
        return [local(store.path)]
    if not isinstance(store, zarr.storage.FsspecStore):
        return []
    return outermost(Place(_files_of(store), f"{store.path}/{array.path}".rstrip("/")))


def chunk_versions(array: zarr.Array, keys: Iterable[str]) -> Iterator[Version]:
    """The present versions of some of an array's chunks, or that of the archive that holds them."""
    store = innermost_store(array.store)
    for folder in place_of(array):
        chunks = (replace(folder, path=f"{folder.path}/{key}") for key in keys)
        if isinstance(store, zarr.storage.ZipStore) or "zip" in getattr(_files_of(store), "protocol", ()):
            yield version_of(folder)
        elif is_local(folder.files):
            yield from map(version_of, chunks)
        elif array.store.supports_listing and "http" not in folder.files.protocol:
            listed = _listing(store.fs, folder)
            yield from (Version.of(chunk, listed.get(chunk.path)) for chunk in chunks)
        else:
            yield from _sampled(store.fs, list(chunks))


def _files_of(store: Any) -> Any:
    """A store's file system, without the wrapper that Zarr puts round one that is not asynchronous; or None."""
    files = getattr(store, "fs", None)
    return getattr(files, "sync_fs", files)


def _listing(files: Any, folder: Place) -> dict[str, Any]:
    files.invalidate_cache()
    return wait_for(retrying_async(partial(files._find, folder.path, detail=True), folder))


def _sampled(files: Any, chunks: list[Place]) -> list[Version]:
    """Where each chunk would take a request of its own, a few stand for all. They tell of a store that is replaced."""

    async def one(chunk: Place) -> Version:
        try:
            info = await retrying_async(partial(files._info, chunk.path), chunk)
        except (FileNotFoundError, PermissionError):
            info = None
        return replace(Version.of(chunk, info), telling=False)

    async def several() -> list[Version]:
        return await asyncio.gather(*map(one, chunks[:: max(1, -(-len(chunks) // IN_FLIGHT))]))

    return wait_for(several())


@dataclass(frozen=True)
class ShardIndex:
    """Where a shard lists its chunks. There are `counts` of them along each axis."""

    counts: tuple[int, ...]
    leading: bool
    dtype: str
    checksums: int

    @classmethod
    def of(cls, array: zarr.Array) -> ShardIndex | None:
        """None for an array without shards, or whose shards are encoded further."""
        if not array.shards:
            return None
        metadata: Any = array.metadata
        last = metadata.codecs[-1].to_dict()
        if last["name"] != "sharding_indexed":
            return None
        first, *checksums = last["configuration"]["index_codecs"]
        dtype = ">u8" if first.get("configuration", {}).get("endian") == "big" else "<u8"
        counts = tuple(shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True))
        return cls(counts, last["configuration"].get("index_location") == "start", dtype, len(checksums))

    @property
    def size(self) -> int:
        """The bytes of its entries."""
        return SHARD_INDEX_BYTES * math.prod(self.counts)

    @property
    def request(self) -> RangeByteRequest | SuffixByteRequest:
        """The range of a shard that begins with the index."""
        return RangeByteRequest(0, self.size) if self.leading else SuffixByteRequest(self.size + 4 * self.checksums)

    def entries(self, stored: Array) -> Array:
        """Each chunk's offset and length, from bytes that begin with the index."""
        return np.frombuffer(stored[: self.size].tobytes(), self.dtype).reshape(*self.counts, 2)


@dataclass(frozen=True)
class ChunkCheck:
    """What can be told from the length of an array's stored chunks.

    `blosc` says that Blosc is the last codec. `leading_index` is a shard's index, if that
    comes first; one that comes last is lost with the shard's end, which Zarr does notice.
    """

    blosc: bool
    leading_index: ShardIndex | None

    @classmethod
    def of(cls, array: zarr.Array) -> ChunkCheck:
        """The check for an array's codecs."""
        metadata: Any = array.metadata
        if metadata.zarr_format == 2:
            return cls(metadata.compressor is not None and metadata.compressor.codec_id == "blosc", None)
        index = ShardIndex.of(array)
        return cls(metadata.codecs[-1].to_dict()["name"].endswith("blosc"), index if index and index.leading else None)

    def __call__(self, stored: Array) -> None:
        """Raise if the bytes of a whole chunk or shard are too few."""
        if not len(stored):
            raise ValueError("it is empty")
        if len(stored) < self._length(stored):
            raise ValueError(f"it ends after {len(stored)} of its {self._length(stored)} bytes")

    def _length(self, stored: Array) -> int:
        if self.blosc:
            return max(BLOSC_HEADER, int.from_bytes(stored[12:BLOSC_HEADER].tobytes(), "little"))
        if self.leading_index is None:
            return 0
        if len(stored) < self.leading_index.size:
            return self.leading_index.size
        index = self.leading_index.entries(stored)
        return int(index[index[..., 0] != NO_CHUNK].sum(axis=1).max(initial=0))


class CheckedStore(zarr.storage.WrapperStore):
    """A store of one array's chunks that lets no damaged one through. `metadata_key` holds the array's metadata."""

    def __init__(self, store: Any, check: ChunkCheck, metadata_key: str) -> None:
        super().__init__(store)
        self.place = shown(store).removeprefix("file://")
        self.check = check
        self.metadata_key = metadata_key

    async def unchecked(self, key: str, byte_range: Any = None) -> Any:
        """A key's content, if it has any, for a caller that checks it."""
        return await super().get(key, default_buffer_prototype(), byte_range)

    async def check_visible(self) -> None:
        """Zarr would read every chunk of a store that is not there as the fill value."""
        if await self.unchecked(self.metadata_key) is None:
            raise FileNotFoundError(
                f"The store {self.place} is gone, or not on this machine. On a cluster, every worker must see it."
            )

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is None:
            await self.check_visible()
        elif byte_range is None:
            self.check(found.as_numpy_array())
        elif len(found) < _bytes_in(byte_range):
            raise ValueError("it ends early")
        return found


def _bytes_in(byte_range: Any) -> int:
    if isinstance(byte_range, RangeByteRequest):
        return byte_range.end - byte_range.start
    return byte_range.suffix if isinstance(byte_range, SuffixByteRequest) else 0
