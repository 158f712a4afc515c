"""What smoothing factors that have memory costs."""

from __future__ import annotations

from dataclasses import replace

from scalable_fa.algebra.latent.dynamics import Timeline
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.plan.route import Shape

DYNAMIC_SWEEPS = 12
STEP_SECONDS = 8e-5  # that the compiled recursions save at each step of a series
PANEL_BYTES = 32 * MIB
BLOCK_BYTES = 16 * MIB  # of input, in which a new stretch begins at the least


def with_smoothing(needs: Needs, shape: Shape, count: int, order: int, timeline: Timeline | None) -> Needs:
    """A sweep's needs, with the recursions' matrices for each row of a panel, and the messages of every stretch."""
    rows, width = shape
    square = (order * count) ** 2 * FLOAT
    steps = None if timeline is None else timeline.steps
    steps_a_row = 1 if steps is None else (steps[-1] - steps[0] + 1) / len(steps)
    per_row = int(steps_a_row * (3 * square + 3 * count**2 * FLOAT)) + 3 * count**2 * FLOAT
    needs = replace(needs, row=needs.row + per_row, panel=max(needs.panel, PANEL_BYTES))
    panels = rows // needs.panel_rows + rows * width * FLOAT // BLOCK_BYTES + 1
    side_by_side, series = (1, 1) if timeline is None else (timeline.order.stride, rows // timeline.order.length)
    stretches = min(rows, panels * side_by_side + series)
    return replace(needs, solver=needs.solver + stretches * (8 * square + 1000))


def smoothing_saving(rows: int) -> float:
    """The seconds that compiled kernels save in one sweep."""
    return STEP_SECONDS * rows
