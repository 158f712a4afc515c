"""What the sweeps of EM, and the maps of the models that it fits, cost in memory."""

from __future__ import annotations

from dataclasses import replace

from scalable_fa.algebra.latent.packed import packed_length
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.plan.costs import FLOAT


def em_memory(parameter_bytes: int) -> int:
    """Past steps that the acceleration remembers."""
    return min(max(32 * MIB // parameter_bytes, 3), 11)


def em_needs(
    width: int, count: int, clusters: int = 1, gaps: bool = False, item: int = FLOAT, bayesian: bool = False
) -> Needs:
    """An E-step, and the parameters that the M-step and the acceleration hold. `item` is the bytes of a product."""
    parameters = clusters * (count + 2) * width * FLOAT
    held = (4 * em_memory(parameters) + 10) * parameters
    posterior = 6 * clusters * (count + 2) * FLOAT  # of one row
    packed = clusters * packed_length(count + 1) * item
    if bayesian:  # the uncertainty of the model, its proposal and the next, in two bases
        held += 4 * packed * width
    if not gaps:
        return Needs(row=3 * width * FLOAT + posterior, statistic=parameters, solver=held, compact=True)
    statistic = parameters + packed * width
    return Needs(
        row=(4 * item + 8) * width + posterior + 5 * packed,
        statistic=statistic,
        solver=held + 2 * packed * width + 40 * MIB,
        # The posterior takes many short vector steps, between which threads queue for the interpreter.
        panel=max(24 * MIB, 3 * statistic),
        between=(2 * em_memory(parameters) + 5) * parameters + (3 if bayesian else 1) * packed * width,
        compact=True,
    )


def sample_rows(width: int) -> int:
    """The rows of a sample on which starts are tried: enough to tell them apart, in at most 8 MiB."""
    return max(16, min(2048, 8 * MIB // (width * FLOAT)))


def map_needs(width: int, count: int, clusters: int = 1) -> Needs:
    """Any per-row result, gaps included."""
    posterior = clusters * (6 * (count + 2) + 4 * packed_length(count)) * FLOAT
    parameters = clusters * (count + 2) * width * FLOAT
    return Needs(row=8 * width * FLOAT + posterior, solver=5 * parameters, panel=32 * MIB)


def filling_needs(needs: Needs, width: int, count: int, clusters: int, bayesian: bool) -> Needs:
    """A map that is sure to meet gaps, and so holds each feature's packed second moments, and any uncertainty."""
    packed = clusters * packed_length(count + 1) * width * FLOAT
    return replace(needs, solver=needs.solver + (2 if bayesian else 1) * packed)
