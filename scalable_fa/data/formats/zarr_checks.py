"""Damage to a stored chunk that Zarr would not notice: it reads such a chunk as the fill value, or as garbage."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype

from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.engine.system.settings import setting

BLOSC_HEADER = 16  # bytes, of which the last four give the whole length
ABSENT = (
    "Some chunks are absent from the store {place}, and read as its fill value. If it is half written, this result is "
    "wrong. If it is sparse on purpose, set scalable_fa.allow_absent_chunks (--allow-absent-chunks)."
)
NO_CHUNK = 2**64 - 1  # in a shard's index


@dataclass(frozen=True)
class ChunkCheck:
    """What can be told from the length of an array's stored chunks.

    `blosc` says that Blosc is the last codec. `leading_index` is the number of entries in a shard's index, if that
    comes first; one that comes last is lost with the shard's end, which Zarr does notice.
    """

    blosc: bool
    leading_index: int

    @classmethod
    def of(cls, array: zarr.Array) -> ChunkCheck:
        """The check for an array's codecs."""
        metadata: Any = array.metadata
        if metadata.zarr_format == 2:
            return cls(metadata.compressor is not None and metadata.compressor.codec_id == "blosc", 0)
        last = metadata.codecs[-1].to_dict()
        leading = array.shards and last.get("configuration", {}).get("index_location") == "start"
        entries = math.prod(array.shards or ()) // math.prod(array.chunks) if leading else 0
        return cls(last["name"].endswith("blosc"), entries)

    def __call__(self, stored: Array) -> None:
        """Raise if the bytes of a whole chunk or shard are too few."""
        if not len(stored):
            raise ValueError("it is empty")
        if len(stored) < self._length(stored):
            raise ValueError(f"it ends after {len(stored)} of its {self._length(stored)} bytes")

    def _length(self, stored: Array) -> int:
        if self.blosc:
            return max(BLOSC_HEADER, int.from_bytes(stored[12:BLOSC_HEADER].tobytes(), "little"))
        if len(stored) < 16 * self.leading_index:
            return 16 * self.leading_index
        index = np.frombuffer(stored[: 16 * self.leading_index].tobytes(), "<u8").reshape(-1, 2)
        return int(index[index[:, 0] != NO_CHUNK].sum(axis=1).max(initial=0))


class CheckedStore(zarr.storage.WrapperStore):
    """A store of one array's chunks that lets no damaged one through. `metadata_key` holds the array's metadata."""

    def __init__(self, store: Any, check: ChunkCheck, metadata_key: str) -> None:
        super().__init__(store)
        self.place = shown(store).removeprefix("file://")
        self.check = check
        self.metadata_key = metadata_key
        self.warns_of_absence = False  # for a store in which absent chunks cannot be found beforehand

    async def unchecked(self, key: str) -> Any:
        """A key's content, if it has any, for a caller that checks it."""
        return await super().get(key, default_buffer_prototype())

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
            if self.warns_of_absence and not setting("allow_absent_chunks"):
                warnings.warn(ABSENT.format(place=self.place), stacklevel=1)
        elif byte_range is None:
            self.check(found.as_numpy_array())
        elif len(found) < _bytes_in(byte_range):
            raise ValueError("it ends early")
        return found


def _bytes_in(byte_range: Any) -> int:
    if isinstance(byte_range, RangeByteRequest):
        return byte_range.end - byte_range.start
    return byte_range.suffix if isinstance(byte_range, SuffixByteRequest) else 0
