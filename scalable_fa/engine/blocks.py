"""The one way to touch data: reduce a kernel over blocks of rows, or map a function over them lazily."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget.resources import Resources, Room
from scalable_fa.engine.budget.schedule import MOST_TASKS, Needs, Schedule, copy_bytes, schedule
from scalable_fa.engine.cache.copy import Copy, CopyOnWorkers
from scalable_fa.engine.cache.scratch import Scratch, hold, regrouped
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.graphs import GraphBuilder
from scalable_fa.engine.matrix import Matrix, Part
from scalable_fa.engine.reader import RowMap, Statistic, fold
from scalable_fa.engine.run import progress_bar, run, sending_parameters
from scalable_fa.engine.system.files import TryLaterError

S = TypeVar("S", bound=Statistic)
QUIET_SECONDS = 1.0  # sweeps that read nothing are logged at most this often
MOST_RUNS = 4 * MOST_TASKS  # of a copy on workers; each is a task in every sweep
log = logging.getLogger("scalable_fa")


@dataclass
class Tally:
    """How much of an input has been read, and what is held of it, shared by all `Blocks` derived from that input."""

    reads: float = 0
    sweeps: int = 0
    last_logged: float = field(default_factory=time.monotonic)
    held: list[Scratch | Copy | CopyOnWorkers] = field(default_factory=list)
    check_unchanged: Callable[[], None] = lambda: None  # raises if the input has been written since the fit began

    @property
    def passes(self) -> int:
        """The reads of the source. Reads of a part of it add up, and the sum is rounded up."""
        return math.ceil(self.reads - 1e-9)

    def title(self, label: str, reads: float) -> str:
        """What to call the next sweep: a pass, if it reads the source."""
        if reads:
            return f"pass {math.floor(self.reads + 1e-9) + 1}: {label}"
        return f"sweep {self.sweeps + 1}: {label}"

    def record(self, title: str, reads: float, started: float) -> None:
        """Count a finished sweep, and log it. Quick ones are thinned, so a long fit neither floods nor goes silent."""
        self.reads += reads
        self.sweeps += 1
        now = time.monotonic()
        shown = reads or now - self.last_logged >= QUIET_SECONDS
        if shown:
            self.last_logged = now
        log.log(logging.INFO if shown else logging.DEBUG, "%s took %.1f s", title, now - started)

    def free(self) -> None:
        """Give back the memory and disk space of every copy and scratch file."""
        while self.held:
            self.held.pop().close()


@dataclass(frozen=True)
class Blocks:
    """A matrix cut into blocks of whole rows, as `schedule` says.

    `share` is how much of the user's input a read of all the blocks is, and so counts in `tally`. It is 0 for rows
    that were regrouped or derived. Blocks that `copy` holds are not read.
    """

    matrix: Matrix
    schedule: Schedule
    resources: Resources
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    tally: Tally = field(default_factory=Tally)
    share: float = 1
    copy: Copy | CopyOnWorkers | None = None

    @classmethod
    def local(cls, matrix: Matrix, needs: Needs) -> Blocks:
        """Blocks of data in this process's memory, which stays here even when there is a cluster."""
        resources = replace(Resources.find(local=True), memory=2**62, driver_memory=2**62)
        return cls(matrix, schedule(matrix, [needs], resources), resources, share=0)

    def prepared(self, on_disk: bool = True) -> Blocks:
        """Blocks fit for repeated passes: regrouped if the schedule says so, in scratch or else in memory."""
        on_cluster = bool(self.resources.client)
        regroup = self.schedule.regroup
        # A part in memory needs no decoding, but on a cluster it should go to the workers once.
        moved = [(regroup and part.chunks is not None) or (on_cluster and part.in_memory) for part in self.matrix.parts]
        if not any(moved):
            return self
        parts = tuple(
            self._hold(part, regroup and (on_cluster or on_disk), "reading") if move else part
            for part, move in zip(self.matrix.parts, moved, strict=True)
        )
        copied = all(moved) and not self.matrix.in_memory
        self._check_unchanged()
        if copied:
            self.tally.reads += self.share
        return replace(self, matrix=replace(self.matrix, parts=parts), share=0 if copied else self.share)

    def keeping(self, room: Room, needs: Needs, only_for_gaps: bool = False) -> Blocks:
        """The same blocks, of which sweeps keep a compact copy as far as there is `room` in each process.

        `needs` is that of the sweep with the largest statistic. See `Copy` for `only_for_gaps`.
        """
        copy: Copy | CopyOnWorkers
        if self.resources.client:
            count = self._graphs.n_blocks
            block_bytes = copy_bytes(self.matrix, count) / count
            # A run is made, moved and spilled whole.
            length = min(self._graphs.task_length(needs), max(1, int(self.resources.memory / 16 / block_bytes)))
            runs = min(int((room.memory * self.resources.processes + room.disk) / (length * block_bytes)), MOST_RUNS)
            copy = CopyOnWorkers(length, min(max(runs, 0) * length, count))
        else:
            copy = Copy(room, only_for_gaps)
        self.tally.held.append(copy)
        return replace(self, copy=copy)

    def with_half_the_threads(self) -> Blocks:
        """The same blocks, for a sweep that takes twice the memory that was planned."""
        return replace(self, schedule=replace(self.schedule, threads=max(1, self.schedule.threads // 2)))

    def derive(
        self, function: Callable[[Any], Array], width: int, needs: Needs, dtype: DTypeLike, on_disk: bool
    ) -> Blocks:
        """New blocks, made in one pass that maps each row to `width` numbers, and held for later sweeps."""
        reads = self._reads()
        mapped = Part(self.map(function, (width,), needs, dtype), tuple(range(len(self.schedule.chunks))))
        held = self._hold(mapped, on_disk, "projecting")
        matrix = Matrix((held,), self.matrix.weights, weight_scale=self.matrix.weight_scale)
        if reads:
            self._check_unchanged()
        self.tally.reads += reads
        return replace(self, matrix=matrix, schedule=replace(self.schedule, regroup=False), share=0, copy=None)

    def reduce(self, kernel: Callable[[Any], S], needs: Needs, label: str) -> S:
        """The statistic of all rows: `kernel` of each panel, merged. This is one pass, shown as `label`.

        The data, the budget and `needs` fix the order of the merges, so a rerun gives the same bits.
        """
        started = time.monotonic()
        graphs = self._graphs
        task_blocks = graphs.task_blocks(needs)
        reads = self._reads()
        title = self.tally.title(label, reads)
        if len(task_blocks) == 1 and not self.resources.client and not graphs.dask_arrays:
            assert not isinstance(self.copy, CopyOnWorkers)
            statistic = fold(kernel, graphs.reader, task_blocks[0], graphs.sources, self.copy, needs)
        else:
            name = f"{label} {hash(self.schedule.chunks)}"
            with progress_bar(title, len(task_blocks)) as advance:
                statistic = self.checkpoint.in_instalments(
                    name,
                    task_blocks,
                    self.resources.slots,
                    lambda some: self._run_tasks(kernel, some, needs, advance),
                )
        if reads:
            self._check_unchanged()
        self.tally.record(title, reads, started)
        return statistic

    def map(
        self, function: Callable[[Any], Array], tail: tuple[int, ...], needs: Needs, dtype: DTypeLike | None = None
    ) -> da.Array:
        """A lazy array of `function` of each panel. Its shape is the sample axes and then `tail`, one row's result."""
        if self.schedule.regroup and self.share:
            parts = tuple(
                regrouped(part, self.schedule.chunks, self.resources, Scratch(part.sample_axes[0]))
                for part in self.matrix.parts
            )
            readable = replace(self, matrix=replace(self.matrix, parts=parts), share=0)
            return readable.map(function, tail, needs, dtype)
        return self._graphs.mapped(RowMap(function, tail, np.dtype(dtype or self.matrix.dtype), needs))

    def collect(
        self, function: Callable[[Any], Array], tail: tuple[int, ...], needs: Needs, dtype: DTypeLike | None = None
    ) -> Array:
        """The result of `map` as a NumPy array. A single block is computed without a graph."""
        graphs = self._graphs
        if graphs.n_blocks > 1 or graphs.dask_arrays:
            lazy = self.map(function, tail, needs, dtype)
            return lazy.compute(scheduler=self.resources.client or "threads", num_workers=self.schedule.threads)
        mapper = RowMap(function, tail, np.dtype(dtype or self.matrix.dtype), needs)
        return mapper(graphs.reader, 0, graphs.sources)

    @cached_property
    def _graphs(self) -> GraphBuilder:
        return GraphBuilder(self.matrix, self.schedule, self.resources, self.copy)

    def _check_unchanged(self) -> None:
        """Raise if the input was written while it was read. Any saved part of that pass is then worthless."""
        try:
            self.tally.check_unchanged()
        except TryLaterError:
            self.checkpoint.forget_pass()
            raise

    def _reads(self) -> float:
        """How much of the source the next sweep reads."""
        if self.copy is None or self.matrix.in_memory:
            return self.share
        count = self._graphs.n_blocks
        return self.share * (1 - sum(map(self.copy.holds, range(count))) / count)

    def _keep_on_workers(self, task_blocks: list[range]) -> None:
        """Have the workers start on the runs of their copy that are not yet made."""
        copy = self.copy
        if not isinstance(copy, CopyOnWorkers):
            return
        if runs := [blocks for blocks in task_blocks if blocks[0] < copy.stop and not copy.holds(blocks[0])]:
            with sending_parameters():
                futures = self.resources.client.get(*self._graphs.keeping(runs), sync=False)
            copy.futures.update({blocks[0]: future for blocks, future in zip(runs, futures, strict=True)})

    def _hold(self, part: Part, on_disk: bool, label: str) -> Part:
        """Read a part now, into scratch or memory. A failure frees all scratch."""
        scratch = None
        if on_disk:
            scratch = Scratch(part.sample_axes[0])
            self.tally.held.append(scratch)
        try:
            return hold(part, self.schedule, self.resources, scratch, label)
        except BaseException:
            self.tally.free()
            raise

    def _run_tasks(
        self, kernel: Callable[[Any], S], task_blocks: list[range], needs: Needs, advance: Callable[[], None] | None
    ) -> S:
        """The merged statistic of some of a pass's tasks."""
        self._keep_on_workers(task_blocks)
        graph, root, leaves = self._graphs.reduction(kernel, task_blocks, needs)
        threads = self.schedule.threads  # a tight budget allows fewer than there are cores
        if not self._reads():  # and a remote source calls for more, but only while it is being read
            threads = min(threads, self.resources.threads)
        cores_each = max(1, self.resources.threads // threads)
        return run(graph, [root], leaves, advance, self.resources.client, threads, cores_each)[0]
