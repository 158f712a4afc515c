"""What each kind of pass costs in memory, from shapes alone. Tests hold measured peaks under these figures."""

from __future__ import annotations

from dataclasses import replace

from scalable_fa.algebra.packed import packed_length
from scalable_fa.engine.budget import MIB, Needs
from scalable_fa.engine.matrix import Matrix

FLOAT = 8


def float32_products(matrix: Matrix, form: str | None) -> bool:
    """Whether float32 products are worth their checks, and there are enough of them for rounding to average out."""
    rows, width = matrix.shape
    return matrix.dtype.itemsize == 4 and (rows >= 2**18 if form == "gram" else rows * width >= 2**24)


def krylov_width(count: int, features: int) -> int:
    """The vectors in a Krylov block that seeks `count` eigenpairs."""
    return min(max(2 * count, count + 8), features)


def krylov_depth(block_bytes: int) -> int:
    """Blocks in the basis before a restart: three keep most of Krylov's speed, and small ones may as well be more."""
    return min(max(16 * MIB // block_bytes, 3), 12)


def square_needs(form: str, width: int, spectrum: bool = True) -> Needs:
    """A first pass to a whole D x D "gram" matrix or "root" and, with `spectrum`, its decomposition."""
    square = width * width * FLOAT
    statistic = square + 6 * width * FLOAT
    if form == "root":
        return Needs(4 * width * FLOAT, statistic, 8 * square, 64 * MIB)
    return Needs(2 * width * FLOAT, statistic, (7 if spectrum else 1) * square, 64 * MIB)


def survey_needs(form: str | None, shape: tuple[int, int], count: int = 0, spectrum: bool = True) -> Needs:
    """A first pass, and the decomposition or Krylov iteration that follows it."""
    rows, width = shape
    vectors = 6 * width * FLOAT
    if form == "gram" or (form == "root" and rows > width):
        return square_needs(form, width, spectrum)
    if form == "root":
        root = min(rows + rows // 8 + 1, width) * width * FLOAT
        return Needs(4 * width * FLOAT, root // 4 + vectors, 8 * root, 64 * MIB)
    if form == "sketch":
        block = krylov_width(count, width) * width * FLOAT
        return Needs(2 * width * FLOAT, block + vectors, (4 * krylov_depth(block) + 4) * block + 3 * vectors, 64 * MIB)
    return Needs(2 * width * FLOAT, vectors, 3 * vectors)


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
        return Needs(row, parameters, held)
    statistic = parameters + packed * width
    return Needs(
        (4 * item + 8) * width + 6 * clusters * (count + 2) * FLOAT + 5 * packed,
        statistic,
        held + 2 * packed * width + 40 * MIB,
        # The posterior takes many short vector steps, between which threads queue for the interpreter.
        max(24 * MIB, 3 * statistic),
        between=(2 * em_memory(parameters) + 5) * parameters + (3 if bayesian else 1) * packed * width,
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


def sweep_needs(count: int) -> Needs:
    """ICA's sweep over reduced data."""
    return Needs(4 * count * FLOAT, count * count * FLOAT, 40 * count * count * FLOAT + 16 * MIB, 2 * MIB)
