"""What the sweeps of EM, and the maps of the models that it fits, cost in memory."""

from __future__ import annotations

from dataclasses import replace

from scalable_fa.algebra.kernels.packed import packed_length
from scalable_fa.algebra.latent.gaussian import BATCH_ENTRIES, LARGE_BYTES
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.resources import active_client
from scalable_fa.engine.budget.schedule import PANEL_BYTES, Needs
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.plan.route import Shape

# The seconds that compiled kernels save
SOLVE_SECONDS = 2e-8  # for each entry of a small matrix that the M-step solves
ROOT_SECONDS = 2.5e-9  # for each entry of a row's posterior covariance
RUN_SECONDS = 1e-10  # for each term that a map sums over an entry, where gaps come in runs


def em_memory(parameter_bytes: int) -> int:
    """Past steps that the acceleration remembers."""
    return min(max(32 * MIB // parameter_bytes, 3), 11)


def parameter_bytes(width: int, count: int, clusters: int = 1) -> int:
    """The loadings, means and noise variances of a model."""
    return clusters * (count + 2) * width * FLOAT


def unsummed_rows(shape: Shape, count: int) -> int:
    """The rows, if they are so few that one cluster's E-step leaves their terms for the M-step to sum; or else 0.

    That spares each task a matrix for each feature. A cluster of machines does better to share out the sums.
    """
    rows, width = shape
    matrix = 4 * packed_length(count + 1)
    smaller = matrix * width > max(2 * rows * (matrix + width / 8), 2 * MIB)
    return rows if smaller and active_client() is None else 0


def em_needs(
    width: int,
    count: int,
    clusters: int = 1,
    gaps: bool = False,
    item: int = FLOAT,
    bayesian: bool = False,
    accelerated: bool = True,
    unsummed: int = 0,
) -> Needs:
    """An E-step, and the parameters that the M-step and any acceleration hold.

    `item` is the bytes of a product, and `unsummed` the result of `unsummed_rows`.
    """
    parameters = parameter_bytes(width, count, clusters)
    if accelerated:
        during = between = (2 * em_memory(parameters) + 5) * parameters
    else:
        during, between = _plain_em_bytes(width, count, clusters)
    posterior = 6 * clusters * (count + 2) * item  # of one row
    packed = clusters * packed_length(count + 1) * item
    if bayesian:  # the uncertainty of the model, its proposal and the next, in two bases
        during += 2 * packed * width
        between += 2 * packed * width + (0 if accelerated else 4 * parameters)
    needs = Needs(
        row=(2 * item + 8) * width + posterior,
        statistic=parameters,
        solver=during + between,
        panel=16 * MIB if clusters > 1 else PANEL_BYTES,  # each cluster has products of its own
        between=between,
        compact=True,
        outweighs=2 if accelerated else 0.4,
    )
    if not gaps:
        return needs
    terms = packed * width
    statistic = parameters + (unsummed * (packed + width // 8 + 1) + width * FLOAT if unsummed else terms)
    return replace(
        needs,
        row=(3 * item + 4 if unsummed else 4 * item + 8) * width + posterior + 5 * packed,
        statistic=statistic,
        solver=needs.solver + 2 * terms + 40 * MIB,
        # The posterior takes many short vector steps, between which threads queue for the interpreter.
        panel=max(24 * MIB, 3 * terms // 2 if unsummed else 3 * statistic),
        between=between + terms + (40 * MIB if unsummed else 0),
    )


def with_baseline_equations(needs: Needs, width: int, design: Design) -> Needs:
    """From those of an E-step, the needs of a sweep that sums each feature's regression on a design."""
    equations = (design.size * (design.n_terms + 2) + design.n_terms**2) * width * FLOAT
    row = needs.row + 3 * width * FLOAT
    return replace(
        needs, row=row, statistic=equations, solver=needs.solver + 3 * equations, between=needs.between + 3 * equations
    )


def _plain_em_bytes(width: int, count: int, clusters: int) -> tuple[int, int]:
    """What EM without acceleration holds during a sweep, and what it or the calibration adds to that between them."""
    parameters = parameter_bytes(width, count, clusters)
    variances = clusters * width * FLOAT
    batch = min(max(parameters // clusters, 3 * BATCH_ENTRIES * FLOAT), parameters)
    weighted_loadings = parameters if clusters == 1 or count * variances <= LARGE_BYTES else batch
    return 2 * parameters + 3 * variances + weighted_loadings, 3 * parameters + 8 * variances + 4 * batch


def em_saving(shape: Shape, count: int, clusters: int = 1) -> float:
    """The seconds that compiled kernels save in one step of EM on data with gaps."""
    rows, width = shape
    return clusters * (count + 1) ** 2 * (SOLVE_SECONDS * width + ROOT_SECONDS * rows)


def sample_rows(width: int) -> int:
    """The rows of a sample on which starts are tried: enough to tell them apart, in at most 8 MiB."""
    return max(16, min(2048, 8 * MIB // (width * FLOAT)))


def filling_saving(shape: Shape, count: int, clusters: int, bayesian: bool) -> float:
    """The seconds that compiled kernels may save in filling the gaps of some rows."""
    rows, width = shape
    by_runs = RUN_SECONDS * width * packed_length(count + 1) if clusters == 1 and not bayesian else 0
    return rows * (clusters * (count + 1) ** 2 * ROOT_SECONDS + by_runs)


def map_needs(width: int, count: int, clusters: int = 1) -> Needs:
    """Any per-row result, gaps included."""
    posterior = clusters * (6 * (count + 2) + 4 * packed_length(count)) * FLOAT
    parameters = parameter_bytes(width, count, clusters)
    return Needs(row=8 * width * FLOAT + posterior, solver=5 * parameters, panel=max(32 * MIB, parameters // 4))


def filling_needs(needs: Needs, width: int, count: int, clusters: int, bayesian: bool) -> Needs:
    """A map that is sure to meet gaps, and so holds each feature's packed second moments, and any uncertainty."""
    packed = clusters * packed_length(count + 1) * width * FLOAT
    # Each panel goes through all the moments, so it should not be much smaller than they are.
    return replace(
        needs, solver=needs.solver + (2 if bayesian else 1) * packed, panel=max(needs.panel, packed * 4 // 7)
    )


def without_deviations(needs: Needs, width: int) -> Needs:
    """A map that fills gaps, and works out no predictive variances."""
    return replace(needs, row=needs.row - 3 * width * FLOAT)
