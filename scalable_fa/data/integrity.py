"""Cheap checks on an input: whether it is whole, and whether it is the one seen before."""

from __future__ import annotations

import hashlib
from typing import Any

import dask
import numpy as np
from zarr.core.sync import sync

from scalable_fa.data.stored import ZarrSource, zarr_of
from scalable_fa.data.table import Table
from scalable_fa.engine.matrix import Box, Part
from scalable_fa.engine.tiles import dense

SIZED_CHUNKS = 2000  # whose stored sizes enter a fingerprint


def absent_chunks_allowed() -> bool:
    return bool(dask.config.get("scalable_fa.allow_absent_chunks", False))


def absent_chunks(table: Table) -> str | None:
    """A description of the chunks that are not in the store and would read as a number, if there are any."""
    for part in () if absent_chunks_allowed() else table.matrix.parts:
        stored = zarr_of(part.source)
        if stored is None or not (absent := stored.absent()):
            continue
        position = next(position for position in stored.positions() if stored.key(position) == absent[0])
        corner = tuple(
            slice(at * step, at * step + 1) for at, step in zip(position, stored.stored_shape, strict=True)
        )
        if not np.isnan(fill := float(part.source[corner].item())):
            total = sum(1 for _ in stored.positions())
            where = f" of {stored.array.basename!r}" if stored.array.path else ""
            return f"{len(absent)} of the {total} chunks{where} are absent from the store (such as {absent[0]}) and read as {fill:g}"
    return None


def absent_chunks_warning(table: Table) -> list[Warning]:
    remedy = "If it is sparse on purpose, set scalable_fa.allow_absent_chunks (--allow-absent-chunks)."
    absent = absent_chunks(table)
    return (
        [UserWarning(f"{absent}. If the store is half written, this result is wrong. {remedy}")]
        if absent
        else []
    )


def fingerprint(table: Table) -> str:
    """A digest of all of an input in memory; of any other, its first, middle and last rows and its chunks' sizes."""
    digest = hashlib.sha256(repr((table.matrix.sample_shape, table.layout.width)).encode())
    for part in (*table.matrix.parts, *filter(None, [table.matrix.weights])):
        for box in _probes(part):
            values = part.source[box]
            digest.update(dense(values.compute() if part.is_graph else values, np.float64).tobytes())
        if (stored := zarr_of(part.source)) is not None:
            digest.update(repr(_sizes(stored)).encode())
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


def _sizes(stored: ZarrSource) -> list[Any]:
    """The compressed size of a chunk changes with almost any change to its values."""

    async def size(key: str) -> int | None:
        try:
            return await stored.array.store.getsize((stored.array.store_path / key).path)
        except FileNotFoundError:
            return None

    keys = [stored.key(position) for position in stored.positions()]
    return [sync(size(key)) for key in keys[:: -(-len(keys) // SIZED_CHUNKS)]]
