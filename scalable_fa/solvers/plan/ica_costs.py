"""What the sweeps of ICA cost in memory."""

from __future__ import annotations

from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.plan.costs import FLOAT

PICARD_SWEEPS = 5  # independent sources take one, after the fixed-point steps, and real recordings some dozens
SAVED_SECONDS = 2e-9  # by the compiled kernel, on each entry of a sweep


def compiled_saving(rows: int, count: int) -> float:
    """The seconds of one core that the compiled kernel is expected to save."""
    return PICARD_SWEEPS * SAVED_SECONDS * rows * count


def projecting_needs(width: int, count: int) -> Needs:
    """ICA's projection of the rows."""
    return Needs(row=2 * width * FLOAT, panel=max(4 * MIB, 4 * count * width * FLOAT), compact=True, thin=2 * count)


def sweep_needs(count: int, item: int = FLOAT) -> Needs:
    """ICA's sweep over reduced data, whose entries take `item` bytes."""
    gradient = count * count * FLOAT
    return Needs(row=4 * count * item, statistic=gradient, solver=40 * gradient + 16 * MIB, panel=2 * MIB)
