"""What each kind of later pass costs in memory, from shapes alone. Tests hold measured peaks under these figures."""

from __future__ import annotations

import math
from dataclasses import replace

from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.matrix import Matrix

FLOAT = 8


def moments_bytes(width: int) -> int:
    """The vectors of one `Moments`."""
    return 8 * width * FLOAT


def krylov_width(count: int, features: int) -> int:
    """The vectors in a Krylov block that seeks `count` eigenpairs."""
    return min(max(2 * count, count + 8), features)


def lanczos_width(count: int, features: int, kept: bool) -> int:
    """The vectors in a block of a whole search. Narrow blocks take the least arithmetic, and wide ones fewest reads."""
    return min(16 * math.ceil(count / 64) if kept else max(4 * count, 32), features)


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
        panel=max(64 * MIB, 32 * max(vectors, 32) * row),  # a product is quickest with far more rows than vectors
        between=orthogonalization,
        compact=True,
        thin=2 * vectors,
    )


def with_preprocessing(needs: Needs, matrix: Matrix) -> Needs:
    """The needs of a pass by columns, with the floats before, within and after any steps."""
    return replace(needs, row=needs.row + 3 * matrix.shape[0] * matrix.dtype.itemsize) if matrix.preprocess else needs
