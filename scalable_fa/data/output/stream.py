"""Computing lazy arrays chunk by chunk into the arrays of a store or file."""

from __future__ import annotations

import math
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks
from dask.core import flatten
from dask.task_spec import DataNode, Task, TaskRef

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.internals import layers_of
from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import fuse
from scalable_fa.engine.budget.sizes import OBJECT_BYTES
from scalable_fa.engine.run import progress_bar, run, run_in_batches, sending_parameters

BATCH_BYTES = 256 * MIB  # at most, of chunks fetched from a cluster at once
BATCH_COPIES = 6  # room for a batch as it is sent and received, and for the work that makes it
TEXT_KINDS = "OSUT"
FEWEST_TEXT_ROWS = 256  # in a stored chunk
TEXT_BYTES = 4 * MIB  # of labels that are written at once, of which a writer makes several copies


def with_known_chunks(array: da.Array) -> da.Array:
    """The same array, with a pass to find its shape if a selection has left that unknown."""
    return array.copy().compute_chunk_sizes() if math.isnan(array.size) else array


class _Gate:
    """Dask's threads run on after one has failed. Once this is closed, none of them writes into a removed draft."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.writers = 0
        self.closed = False

    def put(self, target: Any, box: tuple[slice, ...], chunk: Any) -> None:
        with self.changed:
            if self.closed:
                raise RuntimeError("The write has ended.")
            self.writers += 1
        try:
            _put(target, box, chunk)
        finally:
            with self.changed:
                self.writers -= 1
                self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.wait_for(lambda: not self.writers)


def _put(target: Any, box: tuple[slice, ...], chunk: Any) -> None:
    if chunk.size:
        target[box] = chunk


def largest_chunk(array: da.Array) -> tuple[int, ...]:
    """The greatest length of a chunk along each axis."""
    return tuple(map(max, array.chunks))


def store(arrays: list[da.Array], targets: list[Any], resources: Resources) -> None:
    """Have each task write its chunk. On a cluster, the workers must be able to reach the targets."""
    if not arrays:
        return
    gate = _Gate()
    put = _put if resources.client else gate.put
    optimized = _optimized(arrays)
    graph = _graph(optimized)
    keys: list[Any] = []
    for array, target in zip(optimized, targets, strict=True):
        name = f"store-{uuid.uuid4().hex}"
        graph[name] = DataNode(name, target)
        for key, box in zip(flatten(array.__dask_keys__()), slices_from_chunks(array.chunks), strict=True):
            keys.append((name, *key[1:], 0))
            graph[keys[-1]] = Task(keys[-1], put, TaskRef(name), box, TaskRef(key))
    threads = _threads(arrays, resources)
    with closing(gate), progress_bar("writing", len(keys)) as advance:
        run(graph, keys, keys, advance, resources.client, threads)


def store_here(arrays: list[da.Array], targets: list[Any], resources: Resources) -> None:
    """Write into targets that only this process can reach. A cluster's chunks are fetched a batch at a time."""
    if not arrays or not resources.client:
        store(arrays, targets, resources)
        return
    optimized = _optimized(arrays)
    places: dict[Any, list[Any]] = {}  # two variables may be the same array
    for array, target in zip(optimized, targets, strict=True):
        for key, box in zip(flatten(array.__dask_keys__()), slices_from_chunks(array.chunks), strict=True):
            places.setdefault(key, []).append((target, box))
    room = min(BATCH_BYTES, (min(resources.memory, resources.driver_memory) - BASELINE) // BATCH_COPIES)
    largest = max(math.prod(largest_chunk(array)) * array.dtype.itemsize for array in arrays)
    size = max(1, room // largest)
    with progress_bar("writing", len(places)) as advance:

        def receive(key: Any, chunk: Any) -> None:
            for target, box in places[key]:
                target[box] = chunk
            if advance:
                advance()

        # A block that is only split among the variables must not count as shared, or all blocks would be kept.
        shared_above = max(size, 2 * len(arrays))
        run_in_batches(_graph(optimized), list(places), receive, resources.client, size, shared_above)


def in_order(arrays: list[Any]) -> Iterator[list[Any]]:
    """Compute lazy or plain arrays of one length, a run of rows at a time, from the first to the last.

    Labels can be of any size, so they are computed a chunk at a time, and a run holds only so much text.
    """
    if not len(arrays[0]):
        yield list(dask.compute(*arrays))
        return
    texts = [place for place, array in enumerate(arrays) if array.dtype.kind in TEXT_KINDS]
    others = [place for place in range(len(arrays)) if place not in texts]
    streams: list[Iterator[list[Array]]] = [([run] for run in text_runs(arrays[place])) for place in texts]
    if others:
        streams.append(_number_runs([arrays[place] for place in others]))
    for parts in _aligned(streams):
        by_place = dict(zip(texts + others, parts, strict=True))
        yield [by_place[place] for place in range(len(arrays))]


def _aligned(streams: list[Iterator[list[Array]]]) -> Iterator[list[Array]]:
    """Join streams that each cut the same rows into runs of their own, and give a list of arrays for each run."""
    heads = [next(stream, []) for stream in streams]
    while all(heads):
        length = min(len(head[0]) for head in heads)
        yield [array[:length] for head in heads for array in head]
        heads = [
            [array[length:] for array in head] if len(head[0]) > length else next(stream, [])
            for head, stream in zip(heads, streams, strict=True)
        ]


def _number_runs(arrays: list[Any]) -> Iterator[list[Array]]:
    """Arrays whose entries have a fixed size, computed together in runs of whole chunks."""
    lazy = [array for array in arrays if isinstance(array, da.Array)]
    if not lazy:
        yield arrays
        return
    resources = Resources.find()
    threads = _threads(lazy, resources)
    room = min(BATCH_BYTES // 4, (min(resources.memory, resources.driver_memory) - BASELINE) // (2 * BATCH_COPIES))
    row_bytes = sum(math.prod(array.shape[1:]) * array.itemsize for array in arrays)
    edges = np.cumsum([0, *fuse(np.array(lazy[-1].chunks[0]), len(lazy[-1]), max(1, room // max(row_bytes, 1)))])
    with progress_bar("writing", len(edges) - 1) as advance:
        for start, stop in pairwise(edges):
            yield _computed([array[start:stop] for array in arrays], resources, threads)
            if advance:
                advance()


def _computed(arrays: list[Any], resources: Resources, threads: int) -> list[Array]:
    with sending_parameters():
        return list(dask.compute(*arrays, scheduler=resources.client or "threads", num_workers=threads))


def text_runs(labels: Any) -> Iterator[Array]:
    """A lazy or plain array of labels in runs of rows, each of about `TEXT_BYTES` at most, or else of one row."""
    resources = Resources.find()
    lengths = labels.chunks[0] if isinstance(labels, da.Array) else fuse(None, len(labels), TEXT_BYTES // OBJECT_BYTES)
    for first, last in pairwise(np.cumsum([0, *lengths])):
        (chunk,) = _computed([labels[first:last]], resources, 1)
        edges = np.cumsum([0, *_run_lengths(chunk)])
        yield from (chunk[start:stop] for start, stop in pairwise(edges))


def _run_lengths(labels: Array) -> list[int]:
    """The lengths of the runs into which `text_runs` cuts labels that are in memory."""
    if not labels.size:
        return [len(labels)] if len(labels) else []
    return np.unique(np.cumsum(_row_bytes(labels)) // TEXT_BYTES, return_counts=True)[1].tolist()


def _row_bytes(labels: Array) -> Array:
    return np.fromiter(map(sys.getsizeof, labels.flat), np.int64, labels.size).reshape(len(labels), -1).sum(axis=1)


def text_chunk_length(labels: Any) -> int:
    """The rows in stored chunks of one length, of which even the fullest can be held. It reads the labels."""
    length = FEWEST_TEXT_ROWS
    sizes = np.zeros(math.ceil(len(labels) / length))  # the bytes in each chunk
    start = 0
    for part in text_runs(labels):
        np.add.at(sizes, np.arange(start, start + len(part)) // length, _row_bytes(part))
        start += len(part)
    room = sizes.max() + TEXT_BYTES  # one long label must not make all chunks short
    while len(sizes) > 1 and (sizes := np.add.reduceat(sizes, np.arange(0, len(sizes), 2))).max() <= room:
        length *= 2
    return min(length, len(labels))


def store_text(labels: Any, target: Any) -> None:
    """Write labels into a target from this process, a run at a time."""
    start = 0
    for part in text_runs(labels):
        target[start : start + len(part)] = part
        start += len(part)


def _optimized(arrays: list[da.Array]) -> Any:
    """Under `array.query-planning`, an array optimises its own graph when it is asked for it."""
    return arrays if da.array_expr_enabled() else dask.optimize(*arrays)


def _graph(arrays: Any) -> dict[Any, Any]:
    return {key: task for array in arrays for key, task in array.__dask_graph__().items()}


def _threads(arrays: list[da.Array], resources: Resources) -> int:
    """The threads that were chosen when the lazy results in these graphs were planned, or else one for each core."""
    notes = (layer.collection_annotations or {} for array in arrays for layer in layers_of(array).values())
    return min((note["threads"] for note in notes if "threads" in note), default=resources.threads)
