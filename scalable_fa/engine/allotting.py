"""Sharing out memory and scratch among the sweeps over an input, its regrouped rows, and the copy that is kept."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dask.utils import format_bytes

from scalable_fa.engine.budget import MIB, BudgetError, Needs, Resources, Schedule, copy_bytes, schedule
from scalable_fa.engine.keeping import Room
from scalable_fa.engine.matrix import Matrix

SPREAD_FROM = 64 * MIB  # an input that is worth regrouping, only so that every core has a block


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
    spread : whether to regroup an input whose chunks would leave cores without a block
    fixed : a schedule whose blocks must stay, since a copy holds them
    """

    needs: tuple[Needs, ...]
    sweeps: int
    keep: bool
    disk_first: bool = False
    derived: int = 0
    least_blocks: int = 1
    spread: bool = False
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

    @property
    def threads(self) -> int:
        return min(found.threads for found in self.schedules)


def allot(matrices: list[Matrix], demand: Demand, resources: Resources) -> Allotment:
    """Meet a demand for sweeps over matrices that together are one input, or raise a `BudgetError`."""

    def schedule_of(matrix: Matrix, regroup_first: bool = False) -> Schedule:
        least_blocks = 1 if matrix.in_memory else demand.least_blocks
        return schedule(matrix, list(demand.needs), resources, least_blocks, regroup_first, demand.fixed)

    schedules = [schedule_of(matrix) for matrix in matrices]
    narrow = [
        demand.spread and found.n_blocks < resources.slots and matrix.stored_bytes >= SPREAD_FROM
        for matrix, found in zip(matrices, schedules, strict=True)
    ]
    if any(narrow):
        try:
            return _share_out(matrices, list(map(schedule_of, matrices, narrow)), demand, resources)
        except BudgetError:
            pass
    return _share_out(matrices, schedules, demand, resources)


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
    for held in (regrouped, demand.derived):
        on_disk.append(not resources.client and peak + held > resources.memory)
        scratch += held if on_disk[-1] else 0
        peak = min(peak + (0 if on_disk[-1] else int(held / resources.processes)), resources.memory)
    in_memory = all(matrix.in_memory for matrix in matrices)
    keep = demand.keep and size > 0 and not (in_memory and resources.client and matrices[0].fill is None)
    disk = resources.scratch() if scratch or (keep and not in_memory) else 0
    if scratch > disk:
        raise _scratch_refusal(scratch, disk, regrouping=on_disk[0])
    room = None
    kept = 0.0
    if keep:
        # An input in memory is outside the budget, but a copy of it must not take the machine's last memory.
        spare = resources.memory - peak - (sum(matrix.stored_bytes for matrix in matrices) if in_memory else 0)
        disk = disk - scratch if resources.spills else 0
        wanted = (size - disk if demand.disk_first else size) / resources.processes
        memory = max(min(spare, math.ceil(wanted)), 0)
        # A cluster is given its room at once, in runs of blocks, so the last run must not just fail to fit.
        room = Room(max(spare, 0) if resources.client else memory, disk, demand.disk_first)
        spilled = min(max(size - int(memory * resources.processes), 0), disk)
        peak += memory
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
