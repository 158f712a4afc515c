"""What each kind of later pass costs in memory, from shapes alone. Tests hold measured peaks under these figures."""

from __future__ import annotations

import math
from dataclasses import replace

from scalable_fa.algebra.latent.packed import packed_length
from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import Needs

FLOAT = 8


def moments_bytes(width: int) -> int:
    """The vectors of one `Moments`."""
    return 8 * width * FLOAT


def krylov_width(count: int, features: int) -> int:
    """The vectors in a Krylov block that seeks `count` eigenpairs."""
    return min(max(2 * count, count + 8), features)


def lanczos_width(count: int, features: int, kept: bool) -> int:
    """The vectors in a block of a whole search. Narrow blocks take the least arithmetic, and wide ones fewest reads."""
    narrow = min(count + 8, max(32, count / 2))
    return min(8 * math.ceil(narrow / 8) if kept else max(4 * count, 32), features)


def krylov_depth(block_bytes: int, narrow: bool) -> int:
    """Blocks in the basis before a restart: as many as a fifth of the budget holds, up to 16.

    A restart keeps half of them, so it takes more where a block is `narrow`er than the pairs that are sought.
    """
    return min(max((Resources.find(local=True).memory - BASELINE) // (5 * block_bytes), 6 if narrow else 4), 16)


def square_sweep_needs(width: int, entries: int) -> Needs:
    """A sweep over rows with gaps that sums a matrix of so many `entries`, by way of batches of small matrices."""
    matrix = entries * FLOAT
    return Needs(row=10 * width * FLOAT, statistic=3 * matrix + 2 * MIB, solver=12 * matrix, panel=16 * MIB)


def product_needs(width: int, vectors: int, count: int = 0) -> Needs:
    """A product of the covariance with so many vectors, and a search by such products for `count` eigenpairs."""
    block = vectors * width * FLOAT
    basis = (krylov_depth(block, vectors < count) + 2) * block
    orthogonalization = 3 * block
    row = 10 * width
    return Needs(
        row=row,
        statistic=block + moments_bytes(width),
        solver=basis + orthogonalization + 3 * moments_bytes(width),
        panel=max(64 * MIB, 32 * vectors * row),  # a product is quickest with far more rows than vectors
        between=orthogonalization,
        compact=True,
        thin=2 * vectors,
    )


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


def projecting_needs(width: int, count: int) -> Needs:
    """ICA's projection of the rows."""
    return Needs(row=2 * width * FLOAT, panel=max(4 * MIB, 4 * count * width * FLOAT), compact=True, thin=2 * count)


def sweep_needs(count: int) -> Needs:
    """ICA's sweep over reduced data."""
    gradient = count * count * FLOAT
    return Needs(row=4 * count * FLOAT, statistic=gradient, solver=40 * gradient + 16 * MIB, panel=2 * MIB)
