"""Choosing among routes, from an input's metadata and the budget alone. `fit` and `plan` both come here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter

from scalable_fa.algebra.rows.preprocessing import TOTAL
from scalable_fa.engine.budget.allotment import Allotment, Demand, allot
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import BudgetError, Needs, Schedule
from scalable_fa.engine.matrix import Matrix
from scalable_fa.engine.transpose import transposed
from scalable_fa.solvers.plan.costs import with_preprocessing
from scalable_fa.solvers.plan.precision import use_float32
from scalable_fa.solvers.plan.route import Route

CHECKPOINTED_BLOCKS = 16  # at least, so that part of a pass can be saved
SPARSE_COST = 10  # of a stored entry in a product, in entries of a dense matrix
SPARSE_SAVING = 60e-9  # seconds for a stored entry, in taking it in; a product saves an eighth of that
BLOCK_COST = 50  # of making and merging the product of a block, in rows
TALL_CHUNK_COST = 3  # of sweeps by rows, where a chunk spans much of the rows


@dataclass(frozen=True)
class Setting:
    """What a choice depends on besides the routes.

    Attributes
    ----------
    checkpointing : whether passes are saved as they go
    gap_routes : those that the fit may go on to if the first pass finds gaps, the leanest last
    """

    matrix: Matrix
    resources: Resources
    checkpointing: bool = False
    gap_routes: Sequence[Route] = ()


@dataclass(frozen=True)
class Strategy:
    """A route that fits the budget, with the allotments of its passes by `columns` and then by `rows`.

    If it is `chained`, the rows are read from the chunks that were regrouped for the columns. If it is `compiled`, its
    sweeps use the compiled kernels, whose memory the allotments count.
    """

    route: Route
    columns: Allotment | None
    rows: Allotment | None
    chained: bool = False
    compiled: bool = False

    @property
    def allotments(self) -> list[Allotment]:
        return [allotment for allotment in (self.columns, self.rows) if allotment]

    @property
    def passes(self) -> int:
        """The expected reads of the source."""
        return math.ceil(sum(allotment.reads for allotment in self.allotments) - 1e-9)

    @property
    def threads(self) -> int:
        """The threads of its narrowest sweep."""
        return min(allotment.threads for allotment in self.allotments)

    @property
    def peak(self) -> int:
        """The expected memory of one process, in bytes."""
        return max(allotment.peak for allotment in self.allotments)

    @property
    def scratch(self) -> int:
        """The expected use of disk, in bytes."""
        return max(allotment.scratch for allotment in self.allotments)

    @property
    def waits_for_gaps(self) -> bool:
        """Whether a copy is kept only of blocks with gaps, since without those there will be no more sweeps."""
        return bool(self.rows and self.rows.room and self.rows.room.disk_first)


class SpectrumOutOfReachError(MemoryError, ValueError):
    """The whole spectrum does not fit the budget: more memory would do, and so would other parameters."""


def choose(routes: list[Route], setting: Setting) -> Strategy:
    """The best route that fits the budget; or else the `MemoryError` of the one that comes nearest.

    Routes that need no comparison come first, as they are listed. Of the others, the best takes the least arithmetic.
    """
    matrix = setting.matrix
    if matrix.edit is not None:  # an edit needs whole rows
        routes = [route for route in routes if route.form.column_needs() is None]
    if matrix.is_cut and not (routes := [route for route in routes if route.form.column_needs() is None]):
        raise ValueError('solver="gram" needs data with just the features of the model. Use solver="auto".')
    if not routes:
        raise ValueError('solver="gram" reads whole columns, in which entries cannot be hidden. Use solver="auto".')
    refusals = []
    costed = []
    for route in sorted(routes, key=lambda route: route.work is not None):
        try:
            strategy = follow(route, setting)
        except BudgetError as refusal:
            refusals.append(refusal)
            continue
        if route.work is None:
            return strategy
        blocks = strategy.rows.schedules[0].n_blocks if strategy.rows else 0
        sweeps = route.work.sweeps * _sweep_cost(matrix) * (1 + BLOCK_COST * blocks / matrix.shape[0])
        costed.append((route.work.dense + sweeps, strategy))
    if costed:
        return _with_fewest_reads(min(costed, key=itemgetter(0))[1], setting)
    nearest = min(refusals, key=lambda refusal: refusal.least)
    last = routes[-1]
    if all(route.remedy for route in routes):
        raise SpectrumOutOfReachError(f"{nearest} {last.remedy}")
    smaller = "components or features" if last.count > 1 else "features"
    raise MemoryError(f"{nearest} Fewer {smaller} would need less." if nearest.smaller_model_helps else str(nearest))


def _with_fewest_reads(strategy: Strategy, setting: Setting) -> Strategy:
    """A strategy; or, if it has room for too little of a copy, that of the route which is meant for none."""
    uncached = strategy.route.uncached
    if uncached and not setting.matrix.in_memory and strategy.passes > uncached.passes / 2:
        with suppress(BudgetError):
            return min(strategy, follow(uncached, setting), key=lambda found: found.passes)
    return strategy


def follow(route: Route, setting: Setting, before: Strategy | None = None, fixed: Schedule | None = None) -> Strategy:
    """The strategy for one route, or a `BudgetError`. It may follow one `before`, and keep to `fixed` blocks.

    Kernels are compiled where that saves time, and where the compiler's memory costs neither a thread, nor a pass, nor
    the means to go on if there are gaps.
    """
    plain = _allotted(route, setting, before, fixed)
    loaded = before is not None and before.compiled
    if not (loaded or setting.resources.worth_compiling(route.saving + _saving_in_products(route, setting.matrix))):
        return plain
    with_compiler = replace(setting, resources=replace(setting.resources, compiled=True))
    try:
        compiled = replace(_allotted(route, with_compiler, before, fixed), compiled=True)
    except BudgetError:
        return plain
    as_quick = compiled.threads >= min(plain.threads, setting.resources.threads) and compiled.passes <= plain.passes
    as_safe = all(_fits(later, with_compiler) or not _fits(later, setting) for later in setting.gap_routes[-1:])
    return compiled if loaded or (as_quick and as_safe) else plain


def _fits(route: Route, setting: Setting) -> bool:
    try:
        _allotted(route, setting, None, None)
    except BudgetError:
        return False
    return True


def _saving_in_products(route: Route, matrix: Matrix) -> float:
    """The seconds of one core that compiled kernels save in taking in the blocks and in multiplying them."""
    entries = math.prod(matrix.shape)
    if matrix.fill is not None and route.needs and route.needs[0].thin:
        return entries * matrix.fill * SPARSE_SAVING * (1 + route.passes / 8)
    return entries * route.form.saving(matrix.shape[1], matrix.dtype)


def _allotted(route: Route, setting: Setting, before: Strategy | None, fixed: Schedule | None) -> Strategy:
    matrix = setting.matrix
    resources = setting.resources
    least_blocks = CHECKPOINTED_BLOCKS if setting.checkpointing else 1
    columns = before.columns if before else None
    if column_needs := route.form.column_needs():
        columns = _by_columns(column_needs, route.form.column_needs(float32=True), setting, least_blocks)
    if not route.needs:
        return Strategy(route, columns, None)
    repeats = route.passes > 2
    disk_first = before is not None and before.waits_for_gaps
    demand = Demand(route.needs, route.passes, repeats, disk_first, route.held, least_blocks, fixed=fixed)
    if columns and all(schedule.regroup for schedule in columns.schedules):
        with suppress(BudgetError):
            rows = allot([matrix], demand, columns.leaves(resources))
            if not rows.regroups:
                peak = rows.peak + columns.regrouped_memory
                rows = replace(rows, peak=peak, scratch=rows.scratch + columns.scratch, reads=0)
                return Strategy(route, columns, rows, chained=True)
    rows = allot([matrix], demand, resources)
    if setting.gap_routes and not (repeats or columns or resources.client or matrix.in_memory):
        # This copy is no part of what is expected, so the plan leaves it out.
        rows = replace(rows, room=allot([matrix], replace(demand, keep=True, disk_first=True), resources).room)
    return Strategy(route, columns, rows)


def _by_columns(float64: Needs, float32: Needs | None, setting: Setting, least_blocks: int) -> Allotment:
    matrices = transposed(setting.matrix)
    matrix = setting.matrix
    float64 = with_preprocessing(float64, matrix)
    float32 = float32 and with_preprocessing(float32, matrix)
    sweeps = 2 + any(TOTAL in field.steps for field in matrix.preprocess)
    read_again = all(part.cheap for part in matrix.parts) and matrix.stored_bytes > setting.resources.memory / 8
    keep = not (matrix.in_memory or read_again)
    demand = Demand((float64,), sweeps, keep, least_blocks=least_blocks, regroup_first=not read_again)
    columns = allot(matrices, demand, setting.resources)
    if float32 and use_float32(setting.matrix) and not setting.resources.client:
        # Should float32 not do after all, half of the threads make the pass again.
        in_float32 = allot(matrices, replace(demand, needs=(float32,)), setting.resources)
        return in_float32 if in_float32.threads > 1 else columns
    return columns


def _sweep_cost(matrix: Matrix) -> float:
    """The cost of an operation in a sweep by rows, in operations on dense matrices."""
    if matrix.fill is not None:
        return min(SPARSE_COST * matrix.fill, 1)
    lengths = [math.prod(max(part.chunks[axis]) for axis in part.sample_axes) for part in matrix.parts if part.chunks]
    return TALL_CHUNK_COST if 4 * max(lengths, default=0) >= matrix.shape[0] else 1
