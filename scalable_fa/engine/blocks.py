"""The one way to touch data: reduce a kernel over blocks of rows, or map a function over them lazily."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import Needs, Resources, Schedule, schedule
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.graphs import GraphBuilder
from scalable_fa.engine.holding import hold, regrouped
from scalable_fa.engine.matrix import Matrix, Part
from scalable_fa.engine.reader import RowMap, Statistic, fold
from scalable_fa.engine.run import progress_bar, run
from scalable_fa.engine.scratch import Scratch

S = TypeVar("S", bound=Statistic)
log = logging.getLogger("scalable_fa")


@dataclass
class Tally:
    """A count of the passes over an input, and the scratch in use, shared by all `Blocks` derived from that input."""

    passes: int = 0
    scratch: list[Scratch] = field(default_factory=list)

    def free_scratch(self) -> None:
        """Give back the disk space of every scratch file."""
        while self.scratch:
            self.scratch.pop().close()


@dataclass(frozen=True)
class Blocks:
    """A matrix cut into blocks of whole rows, as `schedule` says.

    `original` is True while reading the blocks means reading the user's input, and so counts as a pass in `tally`.
    It is False for a copy that is held in memory or in scratch.
    """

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
        on_cluster = bool(self.resources.client)
        regroup = self.schedule.regroup
        # A part in memory needs no decoding, but on a cluster it should go to the workers once.
        moved = [
            (regroup and part.chunks is not None) or (on_cluster if part.in_memory else keep)
            for part in self.matrix.parts
        ]
        if not any(moved):
            return self
        on_disk = regroup and (on_cluster or not keep)
        parts = tuple(
            self._hold(part, on_disk, "reading") if move else part
            for part, move in zip(self.matrix.parts, moved, strict=True)
        )
        copied = all(moved) and not self.matrix.in_memory
        if copied:
            self.tally.passes += 1
        return replace(self, matrix=replace(self.matrix, parts=parts), original=not copied)

    def derive(
        self, function: Callable[[Panel], Array], width: int, needs: Needs, dtype: DTypeLike, on_disk: bool
    ) -> Blocks:
        """New blocks, made in one pass that maps each row to `width` numbers, and held for later sweeps."""
        mapped = Part(self.map(function, (width,), needs, dtype), tuple(range(len(self.schedule.chunks))))
        matrix = Matrix((self._hold(mapped, on_disk, "projecting"),), self.matrix.weights)
        if self.original:
            self.tally.passes += 1
        return replace(self, matrix=matrix, schedule=replace(self.schedule, regroup=False), original=False)

    def reduce(self, kernel: Callable[[Panel], S], needs: Needs, label: str) -> S:
        """The statistic of all rows: `kernel` of each panel, merged. This is one pass, shown as `label`.

        The data, the budget and `needs` fix the order of the merges, so a rerun gives the same bits.
        """
        started = time.monotonic()
        graphs = self._graphs
        task_blocks = graphs.task_blocks(needs)
        title = f"pass {self.tally.passes + 1}: {label}" if self.original else label
        if len(task_blocks) == 1 and not self.resources.client and not graphs.dask_arrays:
            statistic = fold(kernel, graphs.reader, task_blocks[0], graphs.sources, needs.panel_rows)
        else:
            name = f"{label} {hash(self.schedule.chunks)}"
            with progress_bar(title, len(task_blocks)) as advance:
                statistic = self.checkpoint.in_instalments(
                    name,
                    task_blocks,
                    self.resources.slots,
                    lambda some: self._run_tasks(kernel, some, needs, advance),
                )
        if self.original:
            self.tally.passes += 1
        level = logging.INFO if self.original else logging.DEBUG
        log.log(level, "%s took %.1f s", title, time.monotonic() - started)
        return statistic

    def map(
        self, function: Callable[[Panel], Array], tail: tuple[int, ...], needs: Needs, dtype: DTypeLike | None = None
    ) -> da.Array:
        """A lazy array of `function` of each panel. Its shape is the sample axes and then `tail`, one row's result."""
        if self.schedule.regroup and self.original:
            parts = tuple(
                regrouped(part, self.schedule.chunks, self.resources, Scratch(part.sample_axes[0]))
                for part in self.matrix.parts
            )
            readable = replace(self, matrix=replace(self.matrix, parts=parts), original=False)
            return readable.map(function, tail, needs, dtype)
        return self._graphs.mapped(RowMap(function, tail, np.dtype(dtype or self.matrix.dtype), needs.panel_rows))

    def collect(
        self, function: Callable[[Panel], Array], tail: tuple[int, ...], needs: Needs, dtype: DTypeLike | None = None
    ) -> Array:
        """The result of `map` as a NumPy array. A single block is computed without a graph."""
        graphs = self._graphs
        if graphs.n_blocks > 1 or graphs.dask_arrays:
            lazy = self.map(function, tail, needs, dtype)
            return lazy.compute(scheduler=self.resources.client or "threads", num_workers=self.schedule.threads)
        mapper = RowMap(function, tail, np.dtype(dtype or self.matrix.dtype), needs.panel_rows)
        return mapper(graphs.reader, 0, graphs.sources)

    @cached_property
    def _graphs(self) -> GraphBuilder:
        return GraphBuilder(self.matrix, self.schedule, self.resources)

    def _hold(self, part: Part, on_disk: bool, label: str) -> Part:
        """Read a part now, into scratch or memory. A failure frees all scratch."""
        scratch = None
        if on_disk:
            scratch = Scratch(part.sample_axes[0])
            self.tally.scratch.append(scratch)
        try:
            return hold(part, self.schedule, self.resources, scratch, label)
        except BaseException:
            self.tally.free_scratch()
            raise

    def _run_tasks(
        self, kernel: Callable[[Panel], S], task_blocks: list[range], needs: Needs, advance: Callable[[], None] | None
    ) -> S:
        """The merged statistic of some of a pass's tasks."""
        graph, root, leaves = self._graphs.reduction(kernel, task_blocks, needs)
        threads = self.schedule.threads  # a tight budget allows fewer than there are cores
        return run(graph, [root], leaves, advance, self.resources.client, threads, self.resources.threads // threads)[0]
