"""Sharing out memory and scratch among the sweeps over an input, its regrouped rows, and the copy that is kept."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from dask.utils import format_bytes

from scalable_fa.engine.budget.resources import Resources, Room
from scalable_fa.engine.budget.schedule import BudgetError, Needs, Schedule, copy_bytes, schedule
from scalable_fa.engine.matrix import Matrix

USABLE = 0.8  # of the memory that is left for a copy; the rest is lost between its blocks


@dataclass(frozen=True)
class Demand:
    """What some sweeps ask for.

    Attributes
    ----------
    needs : the memory of each kind of sweep
    sweeps : how many are expected
    keep : whether to keep a copy for them
    disk_first : whether that copy takes memory only once scratch is used up
    derived : bytes of derived rows that are held too
    least_blocks : at least, where the input is not in memory
    regroup_first : whether to hold the decoded chunks if there is room, so that they can be cut in any way
    fixed : a schedule whose blocks must stay, since a copy holds them
    """

    needs: tuple[Needs, ...]
    sweeps: int
    keep: bool
    disk_first: bool = False
    derived: int = 0
    least_blocks: int = 1
    regroup_first: bool = False
    fixed: Schedule | None = None


@dataclass(frozen=True)
class Allotment:
    """Where everything goes. Sizes are in bytes, and memory is that of one process.

    Attributes
    ----------
    schedules : one for each matrix
    room : what a copy may take, or None if there is to be none
    regrouped_on_disk, derived_on_disk : whether those go to scratch, and not to memory
    regrouped_memory : what regrouped rows take if they do not
    peak, scratch : the expected use of memory and disk
    reads : the expected reads of the source
    """

    schedules: tuple[Schedule, ...]
    room: Room | None
    regrouped_on_disk: bool
    derived_on_disk: bool
    regrouped_memory: int
    peak: int
    scratch: int
    reads: float

    @property
    def regroups(self) -> bool:
        return any(found.regroup for found in self.schedules)

    def leaves(self, resources: Resources) -> Resources:
        """The resources that are left for other sweeps while the regrouped rows are held."""
        taken = resources.scratch_taken + self.scratch
        return replace(resources, memory=resources.memory - self.regrouped_memory, scratch_taken=taken)

    @property
    def threads(self) -> int:
        return min(found.threads for found in self.schedules)


def allot(matrices: list[Matrix], demand: Demand, resources: Resources) -> Allotment:
    """Meet a demand for sweeps over matrices that together are one input, or raise a `BudgetError`."""

    def attempt(regroup_first: bool) -> Allotment:
        needs = list(demand.needs)
        schedules = [
            schedule(
                matrix, needs, resources, 1 if matrix.in_memory else demand.least_blocks, regroup_first, demand.fixed
            )
            for matrix in matrices
        ]
        return _share_out(matrices, schedules, demand, resources)

    if demand.regroup_first:
        with suppress(BudgetError):
            return attempt(regroup_first=True)
    return attempt(regroup_first=False)


def _share_out(matrices: list[Matrix], schedules: list[Schedule], demand: Demand, resources: Resources) -> Allotment:
    """Regrouped and derived rows come first, as the fit cannot do without them. The copy gets what is left."""
    peak = max(found.peak for found in schedules)
    regrouped = 0
    size = 0
    for matrix, found in zip(matrices, schedules, strict=True):
        regrouped += matrix.stored_bytes if found.regroup else 0
        size += 0 if found.regroup else copy_bytes(matrix, found.n_blocks)
    on_disk = []
    scratch = 0
    limit = cache(lambda: max(resources.scratch() - resources.scratch_taken, 0))
    for held in (regrouped, demand.derived):
        in_the_way = demand.regroup_first and resources.memory / 8 < held <= limit()  # of any sweeps that follow
        on_disk.append(not resources.client and (in_the_way or peak + held / USABLE > resources.memory))
        scratch += held if on_disk[-1] else 0
        peak = min(peak + (0 if on_disk[-1] else int(held / resources.processes)), resources.memory)
    in_memory = all(matrix.in_memory for matrix in matrices)
    keep = demand.keep and size > 0 and not (in_memory and resources.client and matrices[0].fill is None)
    disk = limit() if scratch or (keep and not in_memory) else 0
    if scratch > disk:
        raise _scratch_refusal(scratch, disk, regrouping=on_disk[0])
    room = None
    kept = 0.0
    if keep:
        # An input in memory is outside the budget, but a copy of it must not take the machine's last memory.
        spare = resources.memory - peak - (sum(matrix.stored_bytes for matrix in matrices) if in_memory else 0)
        spare = int(USABLE * spare)
        disk = disk - scratch if resources.spills else 0
        wanted = (size - disk if demand.disk_first else size) / resources.processes
        memory = max(min(spare, math.ceil(wanted)), 0)
        # A cluster is given its room at once, in runs of blocks, so the last run must not just fail to fit.
        room = Room(max(spare, 0) if resources.client else memory, disk, demand.disk_first)
        spilled = min(max(size - int(memory * resources.processes), 0), disk)
        peak += int(memory / USABLE)
        scratch += spilled
        kept = 0.0 if in_memory else min((memory * resources.processes + spilled) / size, 1)
    reads = 1 + (demand.sweeps - 1) * (1 - kept) * size / (size + regrouped)
    regrouped_memory = 0 if on_disk[0] or resources.client else regrouped
    return Allotment(tuple(schedules), room, on_disk[0], on_disk[1], regrouped_memory, peak, scratch, reads)


def _scratch_refusal(size: int, limit: int, regrouping: bool) -> BudgetError:
    cause, remedy = (
        ("Regrouping the input's chunks", "store the data in chunks of another shape")
        if regrouping
        else ("Holding the reduced data", "pass max_samples")
    )
    return BudgetError(
        f"{cause} takes {format_bytes(size)} of scratch, and the limit is {format_bytes(limit)}. Raise it "
        "(scalable_fa.scratch, or --scratch; by default it is half of what is free in Dask's temporary-directory), "
        f"raise the memory budget, or {remedy}.",
        least=0,
    )
