"""Cheap checks on an input: whether it is whole, and whether it is the one seen before."""

from __future__ import annotations

import asyncio
import hashlib
import zlib
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from zarr.core.sync import sync
from zarr.storage import LocalStore

from scalable_fa.data.stored import ZarrSource, zarr_behind, zarr_of
from scalable_fa.data.table import Table
from scalable_fa.engine.chunks import ChunkGrid, RawFile, dense
from scalable_fa.engine.matrix import Box, Part

SIZED_CHUNKS = 2000  # whose stored sizes enter a fingerprint
CHECKSUMMED_TO = 2**28  # bytes on a local disk, which take a fraction of a second
JOINING = ("original-", "array-", "open_dataset-", "concatenate-")  # layers that leave out no chunk


def absent_chunks_allowed() -> bool:
    return bool(dask.config.get("scalable_fa.allow_absent_chunks", False))


def absent_chunks(table: Table) -> str | None:
    """A description of the chunks that are not in the store and would read as a number, if there are any."""
    parts = () if absent_chunks_allowed() else table.matrix.parts
    for source in (source for part in parts for source in _sources(part)):
        stored = zarr_of(source)
        if stored is None or not (absent := stored.absent()):
            continue
        position = next(position for position in stored.positions() if stored.key(position) == absent[0])
        corner = tuple(slice(at * step, at * step + 1) for at, step in zip(position, stored.stored_shape, strict=True))
        if not np.isnan(fill := float(source[corner].item())):
            total = sum(1 for _ in stored.positions())
            where = f" of {stored.array.basename!r}" if stored.array.path else ""
            return (
                f"{len(absent)} of the {total} chunks{where} are absent from the store "
                f"(such as {absent[0]}) and read as {fill:g}"
            )
    return None


def _sources(part: Part) -> list[Any]:
    """What a part reads whole: its own source, or each of the stores that a glob has joined."""
    if not part.is_graph:
        return [part.source]
    layers = part.source.dask.layers
    if not all(name.startswith(JOINING) for name in layers):
        return []
    wrapped = [layer[name] for name, layer in layers.items() if name.startswith("original-")]
    return [zarr_behind(da.from_array(item, -1, name=False, meta=part.source._meta)) for item in wrapped]


def absent_chunks_warning(table: Table) -> list[Warning]:
    remedy = "If it is sparse on purpose, set scalable_fa.allow_absent_chunks (--allow-absent-chunks)."
    absent = absent_chunks(table)
    return [UserWarning(f"{absent}. If the store is half written, this result is wrong. {remedy}")] if absent else []


def fingerprint(table: Table) -> str:
    """A digest of all of an input in memory; of any other, of three of its chunks and how it is stored."""
    digest = hashlib.sha256(repr((table.matrix.sample_shape, table.layout.width)).encode())
    for part in (*table.matrix.parts, *filter(None, [table.matrix.weights])):
        for box in _probes(part):
            values = part.source[box]
            digest.update(dense(values.compute() if part.is_graph else values, np.float64).tobytes())
        for source in _sources(part):
            digest.update(repr(_storage(source)).encode())
    return digest.hexdigest()


def _probes(part: Part) -> list[Box]:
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


def _storage(source: Any) -> list[Any]:
    """Evidence from the stored bytes. Times are the last resort, because a copy of the input changes them."""
    stored, files = zarr_of(source), _local_files(source)
    if files and (sizes := [_size(path) for path in files]) and sum(filter(None, sizes)) <= CHECKSUMMED_TO:
        return [size and zlib.crc32(path.read_bytes()) for path, size in zip(files, sizes, strict=True)]
    if stored is not None and (stored.array.compressors or not files):
        return _sizes(stored)
    return [int(path.stat().st_mtime) for path in files if path.exists()]


def _local_files(source: Any) -> list[Path]:
    if (stored := zarr_of(source)) is not None and isinstance(store := stored.array.store, LocalStore):
        return [store.root / stored.array.path / stored.key(position) for position in stored.positions()]
    chunks = source.by_position.values() if isinstance(source, ChunkGrid) else [source]
    return [Path(chunk.path) for chunk in chunks if type(chunk) is RawFile]


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None


def _sizes(stored: ZarrSource) -> list[Any]:
    """A chunk's compressed size changes when it gets new values, though not with every small edit."""

    async def size(key: str) -> int | None:
        try:
            return await stored.array.store.getsize((stored.array.store_path / key).path)
        except FileNotFoundError:
            return None

    async def sizes(keys: list[str]) -> list[int | None]:
        return await asyncio.gather(*map(size, keys))

    keys = [stored.key(position) for position in stored.positions()]
    return sync(sizes(keys[:: -(-len(keys) // SIZED_CHUNKS)]))
