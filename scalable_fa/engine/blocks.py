"""The one way to touch data: reduce a kernel over blocks of rows, or map a function over them lazily."""

from __future__ import annotations

import logging
import math
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef
from numpy.typing import DTypeLike

from scalable_fa.algebra.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import MIB, Needs, Resources, Schedule, bands_per_task, schedule
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.holding import hold, regrouped
from scalable_fa.engine.matrix import Matrix, Part
from scalable_fa.engine.reader import Reader, RowMap, Statistic, fold, fold_task, merge
from scalable_fa.engine.run import progress_bar, run
from scalable_fa.engine.scratch import Scratch
from scalable_fa.engine.tiles import Mosaic, edges_of, overlapping

S = TypeVar("S", bound=Statistic)
log = logging.getLogger("scalable_fa")


@dataclass
class Tally:
    """Real reads of the input and the scratch in use, shared by everything derived from it."""

    passes: int = 0
    scratch: list[Scratch] = field(default_factory=list)

    def free_scratch(self) -> None:
        while self.scratch:
            self.scratch.pop().close()


@dataclass(frozen=True)
class Blocks:
    """A matrix cut into bands of whole rows. `original` is False for a copy, whose sweeps are not passes."""

    matrix: Matrix
    schedule: Schedule
    resources: Resources
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    tally: Tally = field(default_factory=Tally)
    original: bool = True

    @classmethod
    def local(cls, matrix: Matrix, needs: Needs) -> Blocks:
        """Blocks of data in this process's memory, which stays here even when there is a cluster."""
        resources = replace(Resources.find(local=True), memory=2**62, driver_memory=2**62)
        return cls(matrix, schedule(matrix, [needs], resources), resources, original=False)

    def prepared(self, keep: bool = False) -> Blocks:
        """Blocks fit for repeated passes: regrouped if the schedule says so, and with `keep`, decoded once and held."""
        client, regroup = self.resources.client, self.schedule.regroup
        moved = [
            (regroup and part.chunks is not None) or (bool(client) if part.in_memory else keep)
            for part in self.matrix.parts
        ]
        if not any(moved):
            return self
        parts = tuple(
            self._hold(part, regroup and (bool(client) or not keep), "reading") if move else part
            for part, move in zip(self.matrix.parts, moved, strict=True)
        )
        copied = all(moved) and not self.matrix.in_memory
        self.tally.passes += copied
        return replace(self, matrix=replace(self.matrix, parts=parts), original=not copied)

    def _hold(self, part: Part, on_disk: bool, label: str) -> Part:
        scratch = Scratch(part.sample_axes[0]) if on_disk else None
        self.tally.scratch += filter(None, [scratch])
        try:
            return hold(part, self.schedule, self.resources, scratch, label)
        except BaseException:
            self.tally.free_scratch()
            raise

    def derive(
        self, function: Callable[[Panel], Array], width: int, needs: Needs, dtype: DTypeLike, on_disk: bool
    ) -> Blocks:
        """One pass that maps each row to `width` numbers, and holds the result for later sweeps."""
        mapped = Part(self.map(function, (width,), needs, dtype), tuple(range(len(self.schedule.chunks))))
        matrix = Matrix((self._hold(mapped, on_disk, "projecting"),), self.matrix.weights)
        self.tally.passes += self.original
        return replace(self, matrix=matrix, schedule=replace(self.schedule, regroup=False), original=False)

    def reduce(self, kernel: Callable[[Panel], S], needs: Needs, label: str) -> S:
        """One pass. Statistics merge in a tree that the data, the budget and the kernel fix."""
        started, groups = time.monotonic(), self._groups(needs)
        title = f"pass {self.tally.passes + 1}: {label}" if self.original else label
        if len(groups) == 1 and not self.resources.client and not self._arrays:
            sources = [part.source for part in self._parts]
            statistic = fold(kernel, self._reader, groups[0], sources, needs.panel_rows)
        else:
            name = f"{label} {hash(self.schedule.chunks)}"
            with progress_bar(title, len(groups)) as advance:
                statistic = self.checkpoint.in_stretches(
                    name,
                    groups,
                    self.resources.slots,
                    lambda some: self._reduce(kernel, some, needs, advance),
                )
        self.tally.passes += self.original
        log.log(
            logging.INFO if self.original else logging.DEBUG,
            "%s took %.1f s",
            title,
            time.monotonic() - started,
        )
        return statistic

    def map(
        self, function: Callable[[Panel], Array], tail: tuple[int, ...], needs: Needs, dtype: DTypeLike | None = None
    ) -> da.Array:
        """A lazy array with the sample axes and then `tail`."""
        if self.schedule.regroup and self.original:
            parts = tuple(
                regrouped(part, self.schedule.chunks, self.resources, Scratch(part.sample_axes[0]))
                for part in self.matrix.parts
            )
            return replace(self, matrix=replace(self.matrix, parts=parts), original=False).map(
                function, tail, needs, dtype
            )
        mapper = RowMap(function, tail, np.dtype(dtype or self.matrix.dtype), needs.panel_rows)
        name = f"{getattr(function, '__name__', 'rows').strip('_')}-{uuid.uuid4().hex}"
        layer: dict[Any, Any] = {**self._shared, f"model-{name}": DataNode(f"model-{name}", mapper)}
        for band, position in enumerate(np.ndindex(self._reader.grid)):
            key = (name, *position, *(0,) * len(tail))
            layer[key] = Task(
                key, RowMap.__call__, TaskRef(f"model-{name}"), self._reader_key, band, self._sources(band)
            )
        graph = HighLevelGraph.from_collections(name, layer, dependencies=self._arrays)
        chunks = (*self.schedule.chunks, *((size,) for size in tail))
        array = da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), mapper.dtype))
        array.dask.layers[name].collection_annotations["threads"] = self.schedule.threads  # for `write` to honour
        return array

    def collect(
        self, function: Callable[[Panel], Array], tail: tuple[int, ...], needs: Needs, dtype: DTypeLike | None = None
    ) -> Array:
        """`map`, computed now."""
        if math.prod(self._reader.grid) > 1 or self._arrays:
            scheduler = self.resources.client or "threads"
            return self.map(function, tail, needs, dtype).compute(
                scheduler=scheduler, num_workers=self.schedule.threads
            )
        mapper = RowMap(function, tail, np.dtype(dtype or self.matrix.dtype), needs.panel_rows)
        return mapper(self._reader, 0, [part.source for part in self._parts])

    def _groups(self, needs: Needs) -> list[range]:
        """The bands of each task."""
        count = math.prod(self._reader.grid)
        size = bands_per_task(replace(self.matrix, weights=self._weights), needs, count, self.resources.slots)
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def _reduce(self, kernel: Callable[[Panel], S], groups: list[range], needs: Needs, advance: Any) -> S:
        token = uuid.uuid4().hex
        graph = {**self._upstream, **self._shared, f"kernel-{token}": DataNode(f"kernel-{token}", kernel)}
        leaves: list[Any] = [(f"fold-{token}", number) for number in range(len(groups))]
        for key, bands in zip(leaves, groups, strict=True):
            arguments = (self._reader_key, bands, self._sources(bands[0]), needs.panel_rows)
            graph[key] = Task(key, fold_task, TaskRef(f"kernel-{token}"), *arguments)
        level, fan_in = leaves, 2 if needs.statistic > MIB else 8
        while len(level) > 1:
            parents = [(f"merge-{token}", len(level), start) for start in range(0, len(level), fan_in)]
            graph.update({key: Task(key, merge, *map(TaskRef, level[key[2] : key[2] + fan_in])) for key in parents})
            level = parents
        return run(graph, level, leaves, advance, self.resources.client, self.schedule.threads)[0]

    @cached_property
    def _reader(self) -> Reader:
        return Reader.of(self.matrix, self.schedule.chunks)

    @cached_property
    def _weights(self) -> Part | None:
        weights = self.matrix.weights
        if weights is not None and (weights.chunks or self.resources.client):
            return Part(weights.as_dask(self.schedule.chunks).rechunk(self.schedule.chunks), weights.sample_axes)
        return weights

    @property
    def _parts(self) -> list[Part]:
        return [*self.matrix.parts, *filter(None, [self._weights])]

    @cached_property
    def _arrays(self) -> list[Any]:
        return [part.source for part in self._parts if part.is_graph]

    @cached_property
    def _upstream(self) -> dict[Any, Any]:
        """The graphs of the Dask arrays, optimised together and once for all passes."""
        if not self._arrays:
            return {}
        graph = HighLevelGraph.merge(*(array.__dask_graph__() for array in self._arrays))
        return dict(da.Array.__dask_optimize__(graph, [array.__dask_keys__() for array in self._arrays]))

    @cached_property
    def _token(self) -> str:
        return uuid.uuid4().hex

    @property
    def _reader_key(self) -> TaskRef:
        return TaskRef(f"reader-{self._token}")

    @cached_property
    def _shared(self) -> dict[Any, Any]:
        """What every task refers to, so that it travels once."""
        shared: dict[Any, Any] = {self._reader_key.key: DataNode(self._reader_key.key, self._reader)}
        for number, part in enumerate(self._parts):
            key = f"source-{self._token}-{number}"
            if part.gathered:
                shared[key] = self._mosaic(key, number, list(flatten(part.source.__dask_keys__())))
            elif not part.is_graph:
                shared[key] = DataNode(key, part.source)
        return shared

    @cached_property
    def _tile_edges(self) -> dict[int, tuple[Array, ...]]:
        return {number: edges_of(part.source.chunks) for number, part in enumerate(self._parts) if part.is_graph}

    def _mosaic(self, key: Any, number: int, tiles: list[Any]) -> Task:
        """A task that joins some tiles of a Dask array. It carries only their own edges, to keep the graph small."""
        source = self._parts[number].source
        first, last = tiles[0][1:], tiles[-1][1:]
        edges = [
            cuts[low : high + 2].tolist() for cuts, low, high in zip(self._tile_edges[number], first, last, strict=True)
        ]
        positions = [[at - low for at, low in zip(tile[1:], first, strict=True)] for tile in tiles]
        return Task(key, Mosaic, source.shape, source.dtype, edges, positions, List(*map(TaskRef, tiles)))

    def _sources(self, band: int) -> List:
        sources: list[Any] = []
        for number, part in enumerate(self._parts):
            if part.is_graph and not part.gathered:
                touched = overlapping(self._tile_edges[number], part.box(self._reader.box(band)))
                sources.append(self._mosaic(None, number, [(part.source.name, *position) for position in touched]))
            else:
                sources.append(TaskRef(f"source-{self._token}-{number}"))
        return List(*sources)
