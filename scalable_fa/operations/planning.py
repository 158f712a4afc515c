"""What a fit will cost, from metadata alone."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
from dask.utils import format_bytes

from scalable_fa.data.table import open_table
from scalable_fa.engine.budget import BASELINE, Resources
from scalable_fa.models.base import Model
from scalable_fa.models.fitting import routes_for
from scalable_fa.solvers.routes import choose


@dataclass(frozen=True)
class Plan:
    """What a fit is expected to cost. Print it for a short account.

    Attributes
    ----------
    solver : str
    passes : int
        Reads of the source.
    peak_bytes, budget_bytes : int
        A bound on the resident memory of one process, and the budget that it was planned for.
    scratch_bytes : int
        Temporary disk space.
    shape : (int, int)
        Samples and features.
    threads : int
    assumptions : tuple of str
        What only reading the data could tell.
    """

    solver: str
    passes: int
    peak_bytes: int
    budget_bytes: int
    scratch_bytes: int
    shape: tuple[int, int]
    threads: int
    assumptions: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"input     {self.shape[0]:,} samples x {self.shape[1]:,} features",
            f"solver    {self.solver}",
            f"passes    {self.passes}",
            f"peak      {format_bytes(self.peak_bytes)} of a budget of {format_bytes(self.budget_bytes)}, on "
            f"{self.threads} thread(s)",
            f"scratch   {format_bytes(self.scratch_bytes)}",
        ]
        return "\n".join([*lines, *(f"assumes   {text}" for text in self.assumptions)])


def plan(model: Model, X: Any) -> Plan:
    """Predict how a fit will run, reading no data.

    Parameters
    ----------
    model : estimator
        It need not be fitted, and is not changed.
    X : array, DataFrame, xarray object or path
        What would be passed to `fit`.

    Returns
    -------
    Plan

    Raises
    ------
    MemoryError
        If the fit would, as it cannot keep to the budget.
    """
    problem = model.problem()
    table = open_table(X, model.dim)
    resources = Resources.find()
    if not table.sized:
        raise ValueError(
            "The Dask array's number of rows is unknown, so there is nothing to plan from. Call compute_chunk_sizes()."
        )
    matrix = table.matrix
    strategy = choose(routes_for(problem, matrix.shape, model.missing), matrix, resources)
    route = strategy.route
    peak = strategy.peak
    assumptions = ["the data has no gaps, other than masked features and empty rows"]
    if gappy := problem.gap_routes(matrix.shape, model.missing):
        outcome = "with gaps this fit would not meet the budget"
        with suppress(MemoryError):
            extra = strategy.peak - strategy.schedule.peak
            peak = max(peak, min(choose(gappy, matrix, resources).schedule.peak + extra, resources.memory))
            outcome = f"with gaps it takes about {gappy[0].passes} passes of EM, within the same peak"
        assumptions[0] += f"; {outcome}"
    if route.passes > 2:
        assumptions.append(
            f"about {route.passes} sweeps, which holds when the wanted components stand clear of the rest"
        )
    if strategy.keep:
        assumptions.append("the decoded input stays in memory between sweeps")
    if strategy.schedule.regroup:
        assumptions.append("whole rows of chunks do not fit, so the input is first regrouped through scratch")
    if any(part.is_graph for part in matrix.parts):
        assumptions.append("computing a Dask chunk takes no more than three times its size")
    # What this process holds beyond a fresh one is the caller's: it is outside the budget, but part of the peak.
    peak += 0 if resources.client else max(0, psutil.Process().memory_info().rss - BASELINE)
    scratch = (matrix.nbytes if strategy.schedule.regroup else 0) + (route.held if strategy.held_on_disk else 0)
    return Plan(
        problem.solver_name(route),
        strategy.passes,
        peak,
        resources.memory,
        scratch,
        matrix.shape,
        strategy.schedule.threads,
        tuple(assumptions),
    )
