"""The passes over the data that a fit makes, as it follows its route."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.memory import RowOrder
from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.engine.blocks import Blocks, Tally
from scalable_fa.engine.budget.allotment import Allotment
from scalable_fa.engine.budget.schedule import Needs, Schedule
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.matrix import Matrix
from scalable_fa.engine.transpose import transposed, transposed_back
from scalable_fa.solvers.plan.choice import Setting, Strategy, choose, follow
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.plan.spread import Spread


class Passes:
    """The data of one fit and the means to go over it: blocks, route, checkpoint, seeds and a count of the passes.

    It is the only thing that changes during a fit. It knows no labels.
    """

    def __init__(
        self,
        setting: Setting,
        strategy: Strategy,
        checkpoint: Checkpoint,
        tally: Tally,
        generator: np.random.Generator,
        order: RowOrder | None = None,
    ) -> None:
        self.order = order or RowOrder(setting.matrix.shape[0])
        self.matrix = replace(setting.matrix, compiled=strategy.compiled)
        self.strategy = strategy
        self.checkpoint = checkpoint
        self._setting = setting
        self._tally = tally
        self._generator = generator
        self._blocks: Blocks | None = None
        self._columns: list[Blocks] = []
        self.totals: dict[int, Array] = {}  # of the rows of each field that passes by columns must scale
        self.spread: Spread | None = None  # which rows the first pass is to keep, if any
        self.sample: Panel | None = None  # those rows as they were read, once it has

    @property
    def route(self) -> Route:
        """The route that is being followed."""
        return self.strategy.route

    @property
    def compiled(self) -> bool:
        """Whether sweeps on this route are to use the compiled kernels."""
        return self.strategy.compiled

    @property
    def blocks(self) -> Blocks:
        """The input in blocks of rows. Asking for them ends the passes by columns."""
        if self._blocks is None:
            rows = self.strategy.rows
            assert rows is not None
            if self.strategy.chained and self._columns:
                source = self._regrouped_rows(rows.schedules[0])
            else:
                self.let_go()
                (source,) = self._sources([self.matrix], rows)
            self._blocks = self._prepare(source, rows, self.route.needs)
        return self._blocks

    @property
    def columns(self) -> list[Blocks]:
        """Each part of the input, transposed, in blocks of features."""
        if not self._columns:
            needs = self.route.form.column_needs()
            assert self.strategy.columns is not None and needs is not None
            sources = self._sources(transposed(self.matrix), self.strategy.columns)
            self._columns = [self._prepare(source, self.strategy.columns, (needs,)) for source in sources]
        return self._columns

    @property
    def shape(self) -> Shape:
        """The rows and columns of the input."""
        return self.matrix.shape

    @property
    def count(self) -> int:
        """The reads of the source so far."""
        return self._tally.passes

    @property
    def epsilon(self) -> float:
        """The precision that the rows are stored at."""
        return float(np.finfo(self.matrix.dtype).eps)

    def keep_sample(self, offset: int = 0) -> None:
        """Have the first pass keep a `sample` of the rows, which follow `offset` earlier ones."""
        self.spread = Spread.of(self.shape, self._setting.resources.memory, offset)

    def seeded(self, purpose: int) -> np.random.Generator:
        """A stream of its own for each purpose, so that a stage restored from a checkpoint does not shift the others.

        The numbers are a stored format: 0 the sketch, 1 Krylov's start, 2 a sample of rows, 3 random starts, 4 runs
        of rows, 5 resamples of two fields.
        """
        seeds: Any = self._generator.bit_generator.seed_seq
        return np.random.default_rng([purpose, *seeds.generate_state(2)])

    def fits(self, route: Route) -> bool:
        """Whether the budget allows a route."""
        try:
            self._follow(route)
        except MemoryError:
            return False
        return True

    def reroute(self, route: Route) -> None:
        """Change course after the first pass, if the budget allows. The copy of the input stays, if it can."""
        self.strategy = self._follow(route)
        self._see(compiled=self.compiled)
        blocks = self._blocks
        allotment = self.strategy.rows
        if blocks is None or allotment is None:
            return
        (schedule,) = allotment.schedules
        if blocks.copy is not None and allotment.room and schedule.chunks == blocks.schedule.chunks:
            blocks.copy.go_on(allotment.room.memory)
            self._blocks = replace(blocks, schedule=schedule)
            return
        if blocks.copy is not None:
            blocks.copy.close()
        self._blocks = self._prepare(replace(blocks, schedule=schedule, copy=None), allotment, route.needs)

    def subtract(self, baseline: Baseline | None) -> None:
        """Have the sweeps from here on see the rows less a baseline, or as they are. Any copy stays raw."""
        self._see(baseline=baseline)

    def mask(self, masked: Array | None) -> None:
        """Let the sweeps from here on, and any copy, leave out some features."""
        self._see(masked=masked)

    def reweight(self, scale: float) -> None:
        """Have the sweeps from here on see each row's weight multiplied by `scale`."""
        self._see(weight_scale=self.matrix.weight_scale * scale)

    def _see(self, **changes: Any) -> None:
        self.matrix = replace(self.matrix, **changes)
        self._setting = replace(self._setting, matrix=self.matrix)
        if self._blocks is not None:
            self._blocks = replace(self._blocks, matrix=replace(self._blocks.matrix, **changes))

    def let_go(self) -> None:
        """Drop every copy of the input."""
        self._blocks = None
        self._columns = []
        self._tally.free()

    def _sources(self, matrices: list[Matrix], allotment: Allotment) -> list[Blocks]:
        """Blocks of the input itself."""
        resources = self._setting.resources
        resources = allotment.leaves(resources) if allotment.regroups else resources  # for any later route
        total = sum(matrix.nbytes for matrix in matrices)
        return [
            Blocks(matrix, schedule, resources, self.checkpoint, self._tally, matrix.nbytes / total)
            for matrix, schedule in zip(matrices, allotment.schedules, strict=True)
        ]

    def _regrouped_rows(self, schedule: Schedule) -> Blocks:
        """Blocks of rows of the chunks that are held for the passes by columns."""
        matrix = transposed_back(self.matrix, [blocks.matrix for blocks in self._columns])
        return replace(self._columns[0], matrix=matrix, schedule=schedule)

    def _prepare(self, blocks: Blocks, allotment: Allotment, needs: tuple[Needs, ...]) -> Blocks:
        blocks = blocks.prepared(allotment.regrouped_on_disk)
        if allotment.room is None or blocks.schedule.regroup:
            return blocks
        largest = max(needs, key=lambda need: need.statistic)
        return blocks.keeping(allotment.room, largest, self.strategy.waits_for_gaps and self.route.passes <= 2)

    def _follow(self, route: Route) -> Strategy:
        """The strategy for another route. It keeps to the blocks of a copy, unless others would allow more threads."""
        setting = replace(self._setting, gap_routes=())
        blocks = self._blocks
        before = self.strategy if blocks is None else replace(self.strategy, columns=None)
        if blocks is not None and not blocks.share:  # the rows have been regrouped
            setting = replace(setting, matrix=blocks.matrix, resources=blocks.resources)
        choose([route], setting)  # for its refusal
        free = follow(route, setting, before)
        if blocks is not None and blocks.copy is not None:
            with suppress(MemoryError):
                same = follow(route, setting, before, blocks.schedule)
                return max(same, free, key=lambda strategy: strategy.allotments[-1].threads)
        return free


def require_passes(passes: Passes | None) -> Passes:
    """The passes, for a solver that cannot work from moments alone."""
    if passes is None:
        raise ValueError(
            'This needs passes over the data, and a Summary has no rows. Use solver="auto" and bayesian="auto", or fit '
            "the data itself."
        )
    return passes
