"""What the sweeps of ICA cost in memory."""

from __future__ import annotations

from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.plan.costs import FLOAT


def projecting_needs(width: int, count: int) -> Needs:
    """ICA's projection of the rows."""
    return Needs(row=2 * width * FLOAT, panel=max(4 * MIB, 4 * count * width * FLOAT), compact=True, thin=2 * count)


def sweep_needs(count: int) -> Needs:
    """ICA's sweep over reduced data."""
    gradient = count * count * FLOAT
    return Needs(row=4 * count * FLOAT, statistic=gradient, solver=40 * gradient + 16 * MIB, panel=2 * MIB)
