"""What each kind of pass costs in memory, from shapes alone. Tests hold measured peaks under these figures."""

from __future__ import annotations

import math
from dataclasses import replace

from scalable_fa.algebra.latent.packed import packed_length
from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.matrix import Matrix

FLOAT = 8


def float32_products(matrix: Matrix, form: str | None) -> bool:
    """Whether float32 products are worth their checks, and there are enough of them for rounding to average out."""
    rows, width = matrix.shape
    if form == "gram":
        return matrix.dtype.itemsize == 4 and rows >= 2**18
    return matrix.fits_float32 and rows * width * (matrix.fill or 1) >= 2**24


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


def square_needs(form: str, width: int, spectrum: bool = True) -> Needs:
    """A first pass to a whole D x D "gram" matrix or "root" and, with `spectrum`, its decomposition."""
    square = width * width * FLOAT
    statistic = square + 6 * width * FLOAT
    if form == "root":
        return Needs(4 * width * FLOAT, statistic, 8 * square, 64 * MIB)
    solver = (7 if spectrum else 1) * square
    return Needs(2 * width * FLOAT, statistic, solver, 64 * MIB, compact=True, thin=8, by_columns_too=True)


def square_sweep_needs(width: int, entries: int) -> Needs:
    """A sweep over rows with gaps that sums a matrix of so many `entries`, by way of batches of small matrices."""
    return Needs(10 * width * FLOAT, 3 * entries * FLOAT + 2 * MIB, 12 * entries * FLOAT, 16 * MIB)


def survey_needs(form: str | None, shape: tuple[int, int], spectrum: bool = True) -> Needs:
    """A first pass to a "gram" matrix, a "root" or no scatter, and the decomposition that follows it."""
    rows, width = shape
    vectors = 6 * width * FLOAT
    if form == "gram" or (form == "root" and rows > width):
        return square_needs(form, width, spectrum)
    if form == "root":
        root = min(rows + rows // 8 + 1, width) * width * FLOAT
        return Needs(4 * width * FLOAT, root // 4 + vectors, 8 * root, 64 * MIB)
    return Needs(2 * width * FLOAT, vectors, 3 * vectors, compact=True, thin=8)


def sketch_needs(width: int, probes: int, count: int = 0) -> Needs:
    """A product of the covariance with so many vectors, and a search by such products for `count` eigenpairs."""
    vectors = 6 * width * FLOAT
    block = probes * width * FLOAT
    between = 3 * block
    solver = (krylov_depth(block, probes < count) + 2) * block + between + 3 * vectors
    row = 10 * width
    panel = max(64 * MIB, 32 * probes * row)  # a product is quickest with far more rows than vectors
    return Needs(row, block + vectors, solver, panel, between=between, compact=True, thin=2 * probes)


def inner_needs(shape: tuple[int, int], count: int, item: int) -> Needs:
    """Passes by columns, to the N x N inner products in numbers of `item` bytes, and then to `count` axes."""
    rows, width = shape
    square = rows * rows * FLOAT
    axes = count * width * FLOAT
    vectors = 24 * width * FLOAT
    between = max(4 * square, 4 * axes)
    held = square + axes + vectors
    statistic = rows * rows * item
    panel = max(32 * MIB, 13 * statistic // 4)  # twice as many columns as rows, beside which merging costs little
    return Needs((item + 2) * rows, statistic, held + between, panel, between=between, compact=True)


def em_memory(parameter_bytes: int) -> int:
    """Past steps that the acceleration remembers."""
    return min(max(32 * MIB // parameter_bytes, 3), 11)


def em_needs(
    width: int, count: int, clusters: int = 1, gaps: bool = False, item: int = FLOAT, bayesian: bool = False
) -> Needs:
    """An E-step, and the parameters that the M-step and the acceleration hold. `item` is the bytes of a product."""
    parameters = clusters * (count + 2) * width * FLOAT
    held = (4 * em_memory(parameters) + 10) * parameters
    row = (3 * width + 6 * clusters * (count + 2)) * FLOAT
    packed = clusters * packed_length(count + 1) * item
    if bayesian:  # the uncertainty of the model, its proposal and the next, in two bases
        held += 4 * packed * width
    if not gaps:
        return Needs(row, parameters, held, compact=True)
    statistic = parameters + packed * width
    return Needs(
        (4 * item + 8) * width + 6 * clusters * (count + 2) * FLOAT + 5 * packed,
        statistic,
        held + 2 * packed * width + 40 * MIB,
        # The posterior takes many short vector steps, between which threads queue for the interpreter.
        max(24 * MIB, 3 * statistic),
        between=(2 * em_memory(parameters) + 5) * parameters + (3 if bayesian else 1) * packed * width,
        compact=True,
    )


def sample_rows(width: int) -> int:
    """The rows of a sample on which starts are tried: enough to tell them apart, in at most 8 MiB."""
    return max(16, min(2048, 8 * MIB // (width * FLOAT)))


def map_needs(width: int, count: int, clusters: int = 1) -> Needs:
    """Any per-row result, gaps included."""
    row = 8 * width + clusters * (6 * (count + 2) + 4 * packed_length(count))
    return Needs(row * FLOAT, 0, 5 * clusters * (count + 2) * width * FLOAT, 32 * MIB)


def filling_needs(needs: Needs, width: int, count: int, clusters: int, bayesian: bool) -> Needs:
    """A map that is sure to meet gaps, and so holds each feature's packed second moments, and any uncertainty."""
    packed = clusters * packed_length(count + 1) * width * FLOAT
    return replace(needs, solver=needs.solver + (2 if bayesian else 1) * packed)


def projecting_needs(width: int, count: int) -> Needs:
    """ICA's projection of the rows."""
    return Needs(2 * width * FLOAT, panel=max(4 * MIB, 4 * count * width * FLOAT), compact=True, thin=2 * count)


def sweep_needs(count: int) -> Needs:
    """ICA's sweep over reduced data."""
    return Needs(4 * count * FLOAT, count * count * FLOAT, 40 * count * count * FLOAT + 16 * MIB, 2 * MIB)
