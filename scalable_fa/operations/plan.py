"""What a fit will cost, from metadata alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import psutil
from dask.utils import format_bytes

from scalable_fa.data.table import Table, open_table
from scalable_fa.engine.budget import BASELINE
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.matrix import ASSUMED_FILL, Matrix
from scalable_fa.models.core.anomalies import design_for
from scalable_fa.models.core.fit import Input, routes_for
from scalable_fa.models.core.model import Model
from scalable_fa.models.paired.estimators import Paired
from scalable_fa.solvers.plan.choice import Setting, Strategy, choose, follow
from scalable_fa.solvers.plan.route import Route
from scalable_fa.solvers.problem import Problem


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


def plan(model: Model | Paired, X: Any, Y: Any = None) -> Plan:
    """Predict how a fit will run, reading no data.

    Parameters
    ----------
    model : estimator
        It need not be fitted, and is not changed.
    X : array, DataFrame, xarray object or path
        What would be passed to `fit`.
    Y : array, DataFrame, xarray object or path, optional
        The second field, for MCA and CCA.

    Returns
    -------
    Plan

    Raises
    ------
    MemoryError
        If the fit would, as it cannot keep to the budget.
    """
    problem, matrix, routes = _posed(model, X, Y)
    resources = Resources.find()
    gap_routes = problem.gap_routes(matrix.shape, model.missing)
    setting = Setting(matrix, resources, gap_routes=gap_routes)
    strategy = choose(routes, setting)
    peak = strategy.peak
    assumptions = ["the data has no gaps, other than masked features and empty rows", *_assumptions(strategy, matrix)]
    if gap_routes and matrix.fill is None and any(part.source.dtype.kind == "f" for part in matrix.parts):
        outcome = "with gaps this fit may not meet the budget"
        for route in gap_routes:
            with suppress(MemoryError):
                gappy = follow(route, setting, strategy)
                peak = max(peak, gappy.peak)
                outcome = (
                    f"with gaps it takes about {route.passes} sweeps of EM, in {gappy.passes} pass(es) and "
                    f"{format_bytes(gappy.scratch)} of scratch, within the same peak"
                )
                break
        assumptions[0] += f"; {outcome}"
    # What this process holds beyond a fresh one is the caller's: it is outside the budget, but part of the peak.
    peak += 0 if resources.client else max(0, psutil.Process().memory_info().rss - BASELINE)
    return Plan(
        problem.solver_name(strategy.route),
        strategy.passes,
        peak,
        resources.memory,
        strategy.scratch,
        matrix.shape,
        min(allotment.threads for allotment in strategy.allotments),
        tuple(assumptions),
    )


def _posed(model: Model | Paired, X: Any, Y: Any) -> tuple[Problem, Matrix, list[Route]]:
    """What a fit would solve, of which matrix, and the routes that it could take."""
    if isinstance(model, Paired):
        _require_sizes(*(open_table(data) for data in (X, Y) if isinstance(data, da.Array)))
        posed = model._pose(X, Y)
        return posed.problem, posed.data.table.matrix, posed.routes
    if Y is not None:
        raise TypeError(f"{type(model).__name__} is fitted to one input. Only MCA and CCA take a second.")
    problem = model._checked_problem()
    table = open_table(X, model.dim)
    _require_sizes(table)
    table = model._preprocessed(Input(table, 0)).table
    treatment = replace(model._treatment(table.layout), design=design_for(model, table))
    problem = model._along_time(problem, table)
    return problem, table.matrix, routes_for(problem, table.matrix.shape, treatment)


def _require_sizes(*tables: Table) -> None:
    if not all(table.sized for table in tables):
        raise ValueError(
            "The Dask array's number of rows is unknown, so there is nothing to plan from. Call compute_chunk_sizes()."
        )


def _assumptions(strategy: Strategy, matrix: Matrix) -> Iterator[str]:
    sweeps = strategy.route.passes
    if sweeps > 2:
        yield f"about {sweeps} sweeps, as on real, slowly falling spectra; components within flat noise take more"
    kept = [allotment for allotment in strategy.allotments if allotment.room and not allotment.room.disk_first]
    if kept and not matrix.in_memory:
        if max(allotment.reads for allotment in kept) > 1:
            yield "what memory and scratch cannot keep of the decoded input is read again in each sweep"
        else:
            yield "the decoded input is kept between sweeps; masked features will make it smaller than planned"
    if any(allotment.regroups for allotment in strategy.allotments):
        yield "the input is first decoded whole, so that it can be cut across its chunks"
    if any(part.is_graph for part in matrix.parts):
        yield "computing a Dask chunk takes no more than three times its size"
    if any(part.is_graph and part.entries is not None for part in matrix.parts):
        yield f"about {ASSUMED_FILL:.0%} of the sparse Dask array is filled"
