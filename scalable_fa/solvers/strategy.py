"""Choosing among routes, from an input's metadata and the budget alone. `fit` and `plan` both come here."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from scalable_fa.engine.allotting import Allotment, Demand, allot
from scalable_fa.engine.budget import BudgetError, Resources, Schedule
from scalable_fa.engine.columns import turned
from scalable_fa.engine.matrix import Matrix
from scalable_fa.solvers.costs import float32_products
from scalable_fa.solvers.routes import Route

CHECKPOINTED_BLOCKS = 16  # at least, so that part of a pass can be saved
SPARSE_COST = 10  # of a stored entry in a product, in entries of a dense matrix
TALL_CHUNK_COST = 3  # of sweeps by rows, where a chunk spans much of the rows


@dataclass(frozen=True)
class Setting:
    """What a choice depends on besides the routes.

    Attributes
    ----------
    checkpointing : whether passes are saved as they go
    gaps_possible : whether the fit goes on to EM if the first pass finds gaps
    """

    matrix: Matrix
    resources: Resources
    checkpointing: bool = False
    gaps_possible: bool = False


@dataclass(frozen=True)
class Strategy:
    """A route that fits the budget, with the allotments of its passes by `columns` and then by `rows`."""

    route: Route
    columns: Allotment | None
    rows: Allotment | None

    @property
    def allotments(self) -> list[Allotment]:
        return [allotment for allotment in (self.columns, self.rows) if allotment]

    @property
    def passes(self) -> int:
        """The expected reads of the source."""
        return math.ceil(sum(allotment.reads for allotment in self.allotments) - 1e-9)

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
    """The cheapest route that fits the budget; or else the `MemoryError` of the one that comes nearest."""
    matrix = setting.matrix
    if matrix.edit is not None:  # an edit needs whole rows
        routes = [route for route in routes if route.across is None]
    if not routes:
        raise ValueError('solver="gram" reads whole columns, in which entries cannot be hidden. Use solver="auto".')
    refusals = []
    for route in sorted(routes, key=lambda route: _work(route, matrix)):
        try:
            strategy = follow(route, setting)
        except BudgetError as refusal:
            refusals.append(refusal)
            continue
        if route.unkept and not matrix.in_memory and strategy.passes > route.unkept.passes / 2:
            with suppress(BudgetError):
                return min(strategy, follow(route.unkept, setting), key=lambda found: found.passes)
        return strategy
    nearest = min(refusals, key=lambda refusal: refusal.least)
    last = routes[-1]
    if all(route.remedy for route in routes):
        raise SpectrumOutOfReachError(f"{nearest} {last.remedy}")
    smaller = "components or features" if last.count > 1 else "features"
    raise MemoryError(f"{nearest} Fewer {smaller} would need less." if nearest.smaller_model_helps else str(nearest))


def follow(route: Route, setting: Setting, disk_first: bool = False, fixed: Schedule | None = None) -> Strategy:
    """The strategy for one route, or a `BudgetError`. The last two arguments are those of a `Demand`."""
    resources = setting.resources
    least_blocks = CHECKPOINTED_BLOCKS if setting.checkpointing else 1
    columns = rows = None
    if route.across:
        demand = Demand((route.across,), 2, not setting.matrix.in_memory, least_blocks=least_blocks, spread=True)
        columns = allot(turned(setting.matrix), demand, resources)
        if route.across_in_float32 and float32_products(setting.matrix, None) and not resources.client:
            # Should float32 not do after all, half of the threads do the pass again.
            in_float32 = allot(turned(setting.matrix), replace(demand, needs=(route.across_in_float32,)), resources)
            columns = in_float32 if in_float32.threads > columns.threads else columns
    if route.needs:
        repeats = route.passes > 2
        waits = setting.gaps_possible and not (repeats or route.across or resources.client or setting.matrix.in_memory)
        demand = Demand(route.needs, route.passes, repeats, disk_first, route.held, least_blocks, fixed=fixed)
        rows = allot([setting.matrix], demand, resources)
        if waits:  # the copy is no part of what is expected
            waiting = allot([setting.matrix], replace(demand, keep=True, disk_first=True), resources)
            rows = replace(rows, room=waiting.room)
    return Strategy(route, columns, rows)


def _work(route: Route, matrix: Matrix) -> float:
    """The arithmetic of a route, as far as it tells routes apart."""
    if matrix.fill is not None:
        return route.work + route.swept * min(SPARSE_COST * matrix.fill, 1)
    lengths = [math.prod(max(part.chunks[axis]) for axis in part.sample_axes) for part in matrix.parts if part.chunks]
    tall_chunks = 4 * max(lengths, default=0) >= matrix.shape[0]
    return route.work + route.swept * (TALL_CHUNK_COST if tall_chunks else 1)
