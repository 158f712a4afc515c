"""The Dask graphs behind a pass or a map: which task reads which blocks, and how their results merge."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, List, Task, TaskRef

from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import SERIAL_FROM, Needs, Schedule, blocks_per_task
from scalable_fa.engine.cache.copy import Copy, CopyOnWorkers
from scalable_fa.engine.chunks import ChunkGrid, edges_of, overlapping
from scalable_fa.engine.matrix import Matrix, Part
from scalable_fa.engine.reader import Reader, RowMap, Statistic, fold_task, keep_task, merge

SOURCE = "source-"  # begins the key under which a graph holds what its tasks read


def sources_mapped(array: da.Array) -> list[Any]:
    """The sources that the tasks of `GraphBuilder.mapped` read for themselves, anywhere in an array's graph."""
    layers = getattr(array.__dask_graph__(), "layers", {}).values()
    nodes = (item for layer in layers if layer.is_materialized() for item in layer.items())
    return [node.value for key, node in nodes if isinstance(node, DataNode) and str(key).startswith(SOURCE)]


class Reduction(NamedTuple):
    """The graph of a pass, with the keys of its result and of the tasks that read blocks."""

    graph: dict[Any, Any]
    root: Any
    leaves: list[Any]


@dataclass(frozen=True)
class GraphBuilder:
    """A maker of graphs over the blocks of one matrix. What all its graphs share is worked out once."""

    matrix: Matrix
    schedule: Schedule
    resources: Resources
    copy: Copy | CopyOnWorkers | None = None

    @cached_property
    def reader(self) -> Reader:
        speculative = isinstance(self.copy, Copy) and self.copy.only_for_gaps
        return Reader.of(self.matrix, self.schedule.chunks, compacting=self.copy is not None and not speculative)

    @property
    def n_blocks(self) -> int:
        return math.prod(self.reader.grid)

    @property
    def sources(self) -> list[Any]:
        """What `reader` reads from: the source of each part, and then that of the weights."""
        return [part.source for part in self._parts]

    @cached_property
    def dask_arrays(self) -> list[Any]:
        """The sources that are Dask arrays, and so cannot be read without a graph."""
        return [part.source for part in self._parts if part.is_graph]

    def task_length(self, needs: Needs) -> int:
        """How many blocks one task reads."""
        return blocks_per_task(replace(self.matrix, weights=self._weights), needs, self.n_blocks, self.resources.slots)

    def task_blocks(self, needs: Needs) -> list[range]:
        """The numbers of the blocks that each task of a pass reads. Those that a worker holds together stay so."""
        if self.schedule.serial and needs.statistic > SERIAL_FROM and not self.dask_arrays:
            return [range(self.n_blocks)]
        starts: list[int] = []
        kept = 0
        if isinstance(self.copy, CopyOnWorkers):
            kept = self.copy.stop
            starts += range(0, kept, self.copy.length)
        length = self.task_length(needs)
        restarts = getattr(self.sources[0], "restarts", None)
        if restarts is None or self.dask_arrays:
            starts += range(kept, self.n_blocks, length)
        else:  # a task goes on to where the source can be entered again
            entries = np.unique(np.r_[kept, np.searchsorted(self.reader.edges[0], restarts)])
            entries = entries[(entries >= kept) & (entries < self.n_blocks)]
            starts += entries[:: max(1, length * len(entries) // self.n_blocks)].tolist()
        return [range(start, stop) for start, stop in pairwise([*starts, self.n_blocks])]

    def keeping(self, task_blocks: list[range]) -> tuple[dict[Any, Any], list[Any]]:
        """A graph that reads each of `task_blocks` into a `Copy`, and the keys of those."""
        token = uuid.uuid4().hex
        graph = {**self._upstream, **self._shared}
        keys: list[Any] = [(f"keep-{token}", blocks[0]) for blocks in task_blocks]
        for key, blocks in zip(keys, task_blocks, strict=True):
            graph[key] = Task(key, keep_task, self._reader_ref, blocks, self._sources_of(blocks[0]))
        return cull(graph, keys)[0], keys

    def reduction(self, kernel: Callable[[Any], Statistic], task_blocks: list[range], needs: Needs) -> Reduction:
        """A graph that applies `kernel` in one task for each of `task_blocks`, and merges the results.

        They merge in a tree; or, on a serial schedule, each task adds its own to the result of the one before.
        """
        token = uuid.uuid4().hex
        kernel_key = f"kernel-{token}"
        graph = {**self._upstream, **self._shared, kernel_key: DataNode(kernel_key, kernel)}
        leaves: list[Any] = [(f"fold-{token}", number) for number in range(len(task_blocks))]
        serial = self.schedule.serial
        for number, (key, blocks) in enumerate(zip(leaves, task_blocks, strict=True)):
            arguments = (TaskRef(kernel_key), self._reader_ref, blocks, *self._inputs_of(blocks, graph), needs)
            if serial and number:
                graph[key] = Task(key, merge, TaskRef(leaves[number - 1]), Task(None, fold_task, *arguments))
            else:
                graph[key] = Task(key, fold_task, *arguments)
        fan_in = 2 if needs.statistic > MIB else 8
        level = leaves[-1:] if serial else leaves
        while len(level) > 1:
            parents = []
            for start in range(0, len(level), fan_in):
                key = (f"merge-{token}", len(level), start)
                graph[key] = Task(key, merge, *map(TaskRef, level[start : start + fan_in]))
                parents.append(key)
            level = parents
        return Reduction(cull(graph, level)[0] if self.copy and self.dask_arrays else graph, level[0], leaves)

    def mapped(self, mapper: RowMap) -> da.Array:
        """A Dask array with one chunk for each block, which is `mapper` of that block."""
        name = f"{getattr(mapper.function, '__name__', 'rows').strip('_')}-{uuid.uuid4().hex}"
        mapper_key = f"model-{name}"
        layer: dict[Any, Any] = {**self._shared, mapper_key: DataNode(mapper_key, mapper)}
        for block, position in enumerate(np.ndindex(self.reader.grid)):
            key = (name, *position, *(0,) * len(mapper.tail))
            arguments = (self._reader_ref, block, *self._inputs_of(range(block, block + 1), layer))
            layer[key] = Task(key, RowMap.__call__, TaskRef(mapper_key), *arguments)
        chunks = (*self.schedule.chunks, *((size,) for size in mapper.tail))
        meta = np.empty((0,) * len(chunks), mapper.dtype)
        if not da.array_expr_enabled():
            graph = HighLevelGraph.from_collections(name, layer, dependencies=self.dask_arrays)
            graph.layers[name].collection_annotations = {"threads": self.schedule.threads}  # for `write` to honour
            return da.Array(graph, name, chunks, meta=meta)
        # Under `array.query-planning` an array is made from a graph only as a persisted one is.
        from_graph = da.empty(1).__dask_postpersist__()[0]
        return from_graph(self._upstream | layer, meta, chunks, [key for key in layer if key[0] == name], name)

    @cached_property
    def _weights(self) -> Part | None:
        """The row weights, in one chunk for each block if they are chunked or must travel to workers."""
        weights = self.matrix.weights
        if weights is not None and (weights.chunks or self.resources.client):
            return Part(weights.as_dask(self.schedule.chunks).rechunk(self.schedule.chunks), weights.sample_axes)
        return weights

    @cached_property
    def _parts(self) -> list[Part]:
        return replace(self.matrix, weights=self._weights).parts_and_weights

    @cached_property
    def _upstream(self) -> dict[Any, Any]:
        """The graphs of the Dask arrays, optimised together and once for all passes."""
        if not self.dask_arrays:
            return {}
        graph = HighLevelGraph.merge(*(array.__dask_graph__() for array in self.dask_arrays))
        return dict(da.Array.__dask_optimize__(graph, [array.__dask_keys__() for array in self.dask_arrays]))

    @cached_property
    def _token(self) -> str:
        return uuid.uuid4().hex

    @property
    def _reader_ref(self) -> TaskRef:
        return TaskRef(f"reader-{self._token}")

    def _source_key(self, number: int) -> str:
        return f"{SOURCE}{self._token}-{number}"

    @cached_property
    def _shared(self) -> dict[Any, Any]:
        """The nodes that every task refers to, so that they travel once."""
        shared: dict[Any, Any] = {self._reader_ref.key: DataNode(self._reader_ref.key, self.reader)}
        for number, part in enumerate(self._parts):
            key = self._source_key(number)
            if part.gathered:
                shared[key] = self._chunk_grid(key, number, part.source, list(flatten(part.source.__dask_keys__())))
            elif not part.is_graph:
                shared[key] = DataNode(key, part.source)
        return shared

    @cached_property
    def _chunk_edges(self) -> dict[int, tuple[Array, ...]]:
        """Where the chunks of each Dask array start and end, by the number of its part."""
        return {number: edges_of(part.source.chunks) for number, part in enumerate(self._parts) if part.is_graph}

    def _chunk_grid(self, key: Any, number: int, source: da.Array, chunk_keys: list[Any]) -> Task:
        """A task that joins some chunks of part `number`. It carries only their own edges, to keep the graph small."""
        first = chunk_keys[0][1:]
        last = chunk_keys[-1][1:]
        spans = zip(self._chunk_edges[number], first, last, strict=True)
        edges = [cuts[low : high + 2].tolist() for cuts, low, high in spans]
        positions = [[at - low for at, low in zip(chunk[1:], first, strict=True)] for chunk in chunk_keys]
        return Task(key, ChunkGrid, source.shape, source.dtype, edges, positions, List(*map(TaskRef, chunk_keys)))

    def _inputs_of(self, blocks: range, graph: dict[Any, Any]) -> tuple[List | None, TaskRef | None]:
        """A task's sources, unless the copy has all its blocks; and that copy, whose entry is put in `graph`."""
        node = self.copy.node(blocks[0]) if self.copy else None
        if self.copy is None or node is None:
            return self._sources_of(blocks[0]), None
        key, entry = node
        graph[key] = entry
        return None if all(map(self.copy.holds, blocks)) else self._sources_of(blocks[0]), TaskRef(key)

    def _sources_of(self, block: int) -> List:
        """A task's sources: of a Dask array, just the chunks that `block` touches; of anything else, the whole."""
        sources: list[Any] = []
        for number, part in enumerate(self._parts):
            if part.is_graph and not part.gathered:
                touched = overlapping(self._chunk_edges[number], part.box(self.reader.box(block)))
                chunk_keys = [(part.source.name, *position) for position in touched]
                sources.append(self._chunk_grid(None, number, part.source, chunk_keys))
            else:
                sources.append(TaskRef(self._source_key(number)))
        return List(*sources)
