"""Reading Zarr arrays: whole chunks decoded on the task's own thread, and what the store says about its chunks."""

from __future__ import annotations

import asyncio
import base64
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numcodecs
import numpy as np
import zarr
from dask.array.core import normalize_chunks
from zarr.abc.store import RangeByteRequest

from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.absence import check_absent_fit, comes_down_to_zero, spread, touching
from scalable_fa.data.formats.decoding import PACKING, VALIDITY, decoded, undecoded
from scalable_fa.data.formats.internals import has_dimension_names, wait_for
from scalable_fa.data.formats.source import Source, fused_chunks, overhang_bytes
from scalable_fa.data.formats.zarr.chunks import (
    NO_CHUNK,
    SHARD_INDEX_BYTES,
    CheckedStore,
    ChunkCheck,
    ShardIndex,
    chunk_versions,
    place_of,
)
from scalable_fa.data.locations import Place, RemoteStore
from scalable_fa.data.network import IN_FLIGHT, retrying_async
from scalable_fa.data.reading import Reading
from scalable_fa.data.versions import Version
from scalable_fa.engine.budget.sizes import MOST_CHUNKS, check_chunk_count, check_fits, chunk_counts
from scalable_fa.engine.chunks import assemble, edges_of, overlapping
from scalable_fa.engine.matrix import Box
from scalable_fa.engine.system.doubts import doubt

DIRECT_FROM = 2**18  # bytes a chunk; Zarr's own reader is better at fetching many small ones at once
HUGE_FROM = 2**23  # NumPy reads such a chunk into huge pages, where `bytes` takes a fault every 4 kB
WHOLE_SHARDS_TO = 2**26
AHEAD_BYTES = 2**26  # of chunks that are asked for at once
NEARBY = (zarr.storage.LocalStore, zarr.storage.MemoryStore, zarr.storage.ZipStore)
_UNWRITTEN = np.frombuffer(b"\xa5\x17\xc3\x5e\xff\x9b\x7f\xd2" * 2, np.uint8)


class ZarrSource(Source):
    """The stored values of a Zarr array, read about twice as fast as by Zarr, which copies each chunk on one thread."""

    def __init__(self, array: zarr.Array) -> None:
        self.array = _with_absolute_path(array)
        self.shape = array.shape
        self.dtype = np.dtype(array.dtype)
        self.stored_shape = array.shards or array.chunks  # of what one key holds
        self.stored_bytes = math.prod(self.stored_shape) * self.dtype.itemsize
        self.unit = self.stored_shape if self.stored_bytes <= WHOLE_SHARDS_TO else array.chunks
        self.name = shown(self.array.store_path).removeprefix("file://")
        index_bytes = SHARD_INDEX_BYTES * (math.prod(self.stored_shape) // math.prod(array.chunks))
        check_fits(index_bytes, f"The index of a shard of {self.name}", "Store it with fewer chunks in a shard")
        if array.shards and math.prod(self.shape) > MOST_CHUNKS * math.prod(self.unit):  # too many to list one by one
            self.unit = tuple(map(max, fused_chunks(array.shards, array.chunks, self.dtype)))
        chunk_counts(self.shape, self.unit, self.name)
        self.excess_bytes = overhang_bytes(self.shape, array.chunks, self.dtype)
        self.codec: Any = _plain_codec(array) if math.prod(array.chunks) * self.dtype.itemsize >= DIRECT_FROM else None
        self.check = ChunkCheck.of(array)
        store: Any = self.array.store
        if type(store) not in NEARBY:
            store = store if isinstance(store, RemoteStore) else RemoteStore(store)
            self.remote = str(store)
        metadata = self.array.store_path / (".zarray" if array.metadata.zarr_format == 2 else "zarr.json")
        self.store = CheckedStore(store, self.check, metadata.path)
        checked: Any = zarr.AsyncArray(array.metadata, zarr.storage.StorePath(self.store, array.path))
        self.checked = zarr.Array(checked)

    @property
    def chunks(self) -> Any:  # type: ignore[override]
        return normalize_chunks(self.unit, self.shape)

    @property
    def oindex(self) -> Any:
        """For xarray's lazy indexing, like `vindex`."""
        return self.checked.oindex

    @property
    def vindex(self) -> Any:
        return self.checked.vindex

    def __getitem__(self, index: Any) -> Array:
        index = index if isinstance(index, tuple) else (index,)
        if all(isinstance(side, slice | int) for side in index):
            return super().__getitem__(index)
        return np.asarray(self.checked[index])

    def read(self, box: Box) -> Array:
        check_fits(
            math.prod(self.array.chunks) * self.dtype.itemsize, f"A chunk of {self.name}", "Store it in smaller ones"
        )
        edges = [np.arange(0, size + step, step) for size, step in zip(self.shape, self.stored_shape, strict=True)]
        if self.codec is not None:
            decompressed = partial(self._decompressed, self._requested(edges, box))
        if self.codec is not None and self._is_stack(box):
            values = np.empty([side.stop - side.start for side in box], self.dtype)
            for place, position in zip(values.reshape(-1, *self.stored_shape), overlapping(edges, box), strict=True):
                place[...] = decompressed(position, place)  # NumPy does not copy an array on to itself
            return values
        if self.codec is not None:
            return assemble(edges, box, decompressed)
        try:
            return np.asarray(self.checked[box])
        except (OSError, MemoryError):
            raise
        except Exception:
            for position in overlapping(edges, box):  # find the chunk at fault
                self._through_zarr(position)
            raise

    def key(self, position: tuple[int, ...]) -> str:
        """The name of a chunk within the array's folder."""
        return self.array.metadata.encode_chunk_key(position)

    def _box(self, position: tuple[int, ...]) -> Box:
        return tuple(slice(at * step, (at + 1) * step) for at, step in zip(position, self.stored_shape, strict=True))

    def _is_stack(self, box: Box) -> bool:
        """Whether a box is whole chunks that follow each other along the first axis, and so in memory."""
        sides = list(zip(box, self.stored_shape, strict=True))
        on_edges = all(side.start % step == side.stop % step == 0 for side, step in sides)
        return on_edges and all(side.stop - side.start == step for side, step in sides[1:])

    def _requested(self, edges: list[Array], box: Box) -> Callable[[tuple[int, ...]], Array | None]:
        """The way to the stored bytes of each chunk in a box. Of a remote store, several are asked for at once."""
        if not self.remote:
            return self._stored
        positions = overlapping(edges, box)
        arrived: dict[tuple[int, ...], Array | None] = {}

        async def several() -> None:
            wanted = list(islice(positions, max(1, min(IN_FLIGHT, AHEAD_BYTES // self.stored_bytes))))
            arrived.update(zip(wanted, await asyncio.gather(*map(self._request, wanted)), strict=True))

        def stored(position: tuple[int, ...]) -> Array | None:
            if position not in arrived:
                wait_for(several())
            return arrived.pop(position)

        return stored

    def _decompressed(
        self, stored_of: Callable[..., Array | None], position: tuple[int, ...], place: Array | None = None
    ) -> Array:
        """The values of a chunk, if possible decoded straight into a contiguous `place`."""
        stored = stored_of(position)
        if stored is None:
            return self._through_zarr(position)
        values = np.empty(self.stored_shape, self.dtype) if place is None else place
        raw = values.reshape(-1).view(np.uint8)
        raw[-len(_UNWRITTEN) :] = _UNWRITTEN  # a codec does not complain if its output is short
        try:
            self.check(stored)
            self.codec.decode(stored, out=raw)
        except (ValueError, RuntimeError):
            return self._through_zarr(position)
        return self._through_zarr(position) if (raw[-len(_UNWRITTEN) :] == _UNWRITTEN).all() else values

    def _stored(self, position: tuple[int, ...]) -> Array | None:
        place = self.array.store_path / self.key(position)
        store = self.array.store
        if type(store) is zarr.storage.LocalStore and self.stored_bytes >= HUGE_FROM:
            file = store.root / place.path
            return np.fromfile(file, np.uint8) if file.is_file() else None
        return wait_for(self._request(position))

    async def _request(self, position: tuple[int, ...], byte_range: Any = None) -> Array | None:
        found = await self.store.unchecked((self.array.store_path / self.key(position)).path, byte_range)
        return None if found is None else found.as_numpy_array()

    def _through_zarr(self, position: tuple[int, ...]) -> Array:
        try:
            return np.asarray(self.checked[self._box(position)])
        except (OSError, MemoryError):
            raise
        except Exception as error:
            name = "/".join(filter(None, [self.array.path, self.key(position)]))
            raise ValueError(
                f"The chunk {name} of the input is corrupt ({error}). Restore it or write it again."
            ) from error

    def _key_count(self) -> int:
        """How many chunks, or shards, the whole array is stored in."""
        return math.prod(chunk_counts(self.shape, self.stored_shape, self.name))

    def positions(self, box: Box | None = None) -> Iterator[tuple[int, ...]]:
        """The grid positions of the stored chunks that hold a box, or the whole array."""
        if box is None:
            check_chunk_count(self._key_count(), self.name)
        edges = edges_of(normalize_chunks(self.stored_shape, self.shape))
        return overlapping(edges, box or tuple(slice(0, size) for size in self.shape))

    def _positions_of(self, boxes: Sequence[Box] | None) -> Iterable[tuple[int, ...]]:
        if boxes is None:
            return self.positions()
        edges = edges_of(normalize_chunks(self.stored_shape, self.shape))
        return sorted({position for box in boxes for position in overlapping(edges, box)})

    def absent(self, boxes: Sequence[Box] | None = None) -> list[Box]:
        # Gaps do no harm, so they are not worth a request for each chunk or shard.
        are_gaps = self.dtype.kind == "f" and np.isnan(self.array.fill_value or 0)
        if self.array.store.supports_listing:
            present = self._listed()
        elif are_gaps:
            return []
        else:
            asked = list(self._positions_of(boxes))
            answers = zip(asked, self._ranges(asked, RangeByteRequest(0, 1)), strict=True)
            present = {self.key(position) for position, found in answers if found is not None}
        if boxes is None:
            check_absent_fit(self._key_count() - len(present), self.name)
        absent = [self._box(position) for position in self._positions_of(boxes) if self.key(position) not in present]
        if are_gaps or not self.array.shards:
            return absent
        shards = [position for position in self._positions_of(boxes) if self.key(position) in present]
        return absent + touching(self._absent_within(shards), boxes)

    def absent_within_shard(self, position: tuple[int, ...]) -> list[Box]:
        """The chunks that one stored shard lacks; none if the array has no shards."""
        return self._absent_within([position])

    def _absent_within(self, positions: list[tuple[int, ...]]) -> list[Box]:
        """The chunks that some stored shards lack, by their indexes."""
        if (index := ShardIndex.of(self.array)) is None:
            return []
        absent: list[Box] = []
        for position, stored in zip(positions, self._ranges(positions, index.request), strict=True):
            if stored is None or len(stored) < index.size:  # reading it will tell of the damage
                continue
            places = np.argwhere(index.entries(stored)[..., 0] == NO_CHUNK) + np.multiply(position, index.counts)
            corners = places * self.array.chunks
            corners = corners[(corners < self.shape).all(axis=1)]
            check_absent_fit(len(absent) + len(corners), self.name)
            absent += [tuple(map(slice, corner.tolist(), (corner + self.array.chunks).tolist())) for corner in corners]
        return absent

    def _listed(self) -> set[str]:
        """The keys that the array's folder holds."""

        async def listed() -> set[str]:
            prefix = f"{self.array.path}/" if self.array.path else ""
            return {key.lstrip("/").removeprefix(prefix) async for key in self.array.store.list_prefix(prefix)}

        async def visible_and_listed() -> set[str]:
            listing = retrying_async(listed, self.remote) if self.remote else listed()
            return (await asyncio.gather(self.store.check_visible(), listing))[1]

        return wait_for(visible_and_listed())

    def _ranges(self, positions: list[tuple[int, ...]], byte_range: Any) -> Iterator[Array | None]:
        """The same few bytes of several chunks or shards, or None for each that is absent."""

        async def several(wanted: list[tuple[int, ...]]) -> list[Array | None]:
            return await asyncio.gather(*(self._request(position, byte_range) for position in wanted))

        for start in range(0, len(positions), IN_FLIGHT):
            yield from wait_for(several(positions[start : start + IN_FLIGHT]))

    def describe_absent(self, absent: Sequence[Box]) -> str:
        keys = [tuple(side.start // step for side, step in zip(box, self.stored_shape, strict=True)) for box in absent]
        where = f" of {self.array.basename!r}" if self.array.path else ""
        total = self._key_count()
        if self.array.shards:
            return f"Chunks are absent from {len(set(keys))} of the {total} shards{where} (such as {self.key(keys[0])})"
        return f"{len(absent)} of the {total} chunks{where} are absent from the store (such as {self.key(keys[0])})"

    def check_metadata(self) -> None:
        attrs = self.array.attrs
        packed = "scale_factor" in attrs or "add_offset" in attrs
        declared = "_FillValue" in attrs or "missing_value" in attrs
        if packed and fills_with_zero(self.array) and not declared and self._holds_odd_zeros():
            doubt(
                "masked_zeros",
                f"{self.array.basename or 'The input'!r} is packed, and holds its Zarr 2 fill value, 0. That is the "
                "default, so it may be data. If it means missing, open it with missing_value=0 (--missing-value 0).",
            )

    def _holds_odd_zeros(self) -> bool:
        """Whether a few chunks hold far more zeros than ones, and are not amounts such as rainfall."""
        corners = ([side.start for side in self._box(position)] for position in spread(list(self.positions())))
        values = np.concatenate([self[tuple(map(slice, at, np.add(at, self.unit)))].ravel() for at in corners])
        others = values[(values != 0) & np.isfinite(values)].astype(np.float64)
        crowded = (values == 0).sum() > 2 * (np.abs(others) == 1).sum()
        return bool(crowded and others.size and not comes_down_to_zero(others))

    def places(self) -> list[Place]:
        return place_of(self.array)

    def settings(self) -> Any:
        decoding = {key: self.array.attrs[key] for key in (*PACKING, *VALIDITY) if key in self.array.attrs}
        return [self.array.basename, str(self.array.fill_value), self.dtype.str, self.stored_shape, decoding]

    def versions(self, boxes: Sequence[Box] | None = None) -> Iterator[Version]:
        return chunk_versions(self.array, map(self.key, self._positions_of(boxes)))

    def appended_to(self) -> set[str]:
        """The last chunks along an axis that has grown, if they were partly filled and full ones come before them."""
        places = self.places()
        if not places:
            return set()
        now = zarr.open_array(self.array.store_path, mode="r", zarr_format=self.array.metadata.zarr_format).shape
        sides = enumerate(zip(self.shape, now, self.stored_shape, strict=False))
        edges = [(axis, size // step) for axis, (size, later, step) in sides if later > size > step]
        at_edge = (position for position in self.positions() if any(position[axis] == at for axis, at in edges))
        return {f"{places[0].path}/{self.key(position)}" for position in at_edge}


def fills_with_zero(array: zarr.Array) -> bool:
    """Whether an array has Zarr 2's default fill value, which xarray takes for a gap, and we do not."""
    return array.metadata.zarr_format == 2 and array.dtype.kind in "biuf" and array.fill_value == 0


def zarr_source(array: zarr.Array, reading: Reading) -> Source:
    """An array, read as its attributes say, and as it would be in a group that xarray wrote."""
    attrs: dict[str, Any] = dict(array.attrs)
    if array.metadata.zarr_format == 2:
        follows_cf = has_dimension_names(array) or any(key in attrs for key in PACKING)
        if follows_cf and array.fill_value is not None and not fills_with_zero(array):
            attrs.setdefault("_FillValue", array.fill_value)
    elif isinstance(fill := attrs.get("_FillValue"), str) and fill.endswith(
        "="
    ):  # JSON has no NaN, so xarray encodes it
        attrs["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")
    return decoded(ZarrSource(array), attrs, reading)


def _with_absolute_path(array: zarr.Array) -> zarr.Array:
    """The same array by an absolute path, since a worker may run in another folder."""
    store = array.store
    if type(store) is not zarr.storage.LocalStore or store.root.is_absolute():
        return array
    place = zarr.storage.StorePath(zarr.storage.LocalStore(store.root.absolute(), read_only=True), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, place))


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


def zarr_of(source: Any) -> ZarrSource | None:
    """The Zarr array that a source reads, if it is one."""
    stored = undecoded(source)
    return stored if isinstance(stored, ZarrSource) else None
