"""Cheap checks on an input: whether it is whole, and whether it is the one seen before."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import dask
import numpy as np

from scalable_fa.data.formats.graphs import absent_within, fingerprints_within, sources_within
from scalable_fa.data.table import Table
from scalable_fa.engine.chunks import dense, is_sparse
from scalable_fa.engine.matrix import Box, Part

HASHED_AT_ONCE = 2**20  # entries


def absent_chunks_allowed() -> bool:
    """Whether the user has said that the store is sparse on purpose."""
    return bool(dask.config.get("scalable_fa.allow_absent_chunks", False))


def doubts_about(table: Table) -> list[str]:
    """Warnings about how an input is stored: chunks that are absent, and metadata that can be read in two ways."""
    parts = table.matrix.parts_and_weights
    doubts = [doubt for part in parts for source in sources_within(part.source) for doubt in source.doubts()]
    if not (table.judged_whole or absent_chunks_allowed()) and (absent := _absent_chunks(parts)):
        doubts.append(
            f"{absent}. If the store is half written, this result is wrong. "
            "If it is sparse on purpose, set scalable_fa.allow_absent_chunks (--allow-absent-chunks)."
        )
    return list(dict.fromkeys(doubts))


def _absent_chunks(parts: list[Part]) -> str | None:
    """A description of the chunks that are not in the store and would read as a number, if there are any."""
    for source, absent in (found for part in parts for found in absent_within(part.source)):
        corner = tuple(slice(side.start, side.start + 1) for side in absent[0])
        if not np.isnan(fill := float(source[corner].item())):
            return f"{source.describe_absent(absent)} and read as {fill:g}"
    return None


def fingerprint(table: Table) -> str:
    """A digest of all of an input in memory; of any other, of three of its chunks and how it is stored."""
    digest = hashlib.sha256(repr((table.matrix.sample_shape, table.layout.width)).encode())
    if table.matrix.edit is not None:
        digest.update(repr(table.matrix.edit).encode())
    for part in (*table.matrix.parts, *filter(None, [table.matrix.weights])):
        for box in _probes(part):
            values = part.source[box]
            _hash(digest, values.compute() if part.is_graph else values)
        for evidence in fingerprints_within(part.source):
            digest.update(repr(evidence).encode())
    return digest.hexdigest()


def _hash(digest: Any, values: Any) -> None:
    """Add values to a digest as float64 in C order, converting only a few at a time."""
    values = values.tocsr() if is_sparse(values) else values
    each = math.prod(values.shape[1:])
    step = max(1, HASHED_AT_ONCE // max(each, 1))
    for start in range(0, values.shape[0], step):
        if each > HASHED_AT_ONCE and not is_sparse(values):
            _hash(digest, values[start])
        else:
            digest.update(dense(values[start : start + step], np.float64).tobytes())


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
