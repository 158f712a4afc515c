"""The passes behind a bootstrap, and the principal axes of every resample from one N x N matrix.

A resample only gives the rows other weights. Its inner products are those of the data, reweighted and centred anew,
and its axes are sums of the data's rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import dask
import numpy as np

from scalable_fa.algebra.kernels.packed import packed_length
from scalable_fa.algebra.moments.by_columns import ByFeature, ColumnProjection
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.spectrum import GRAM_RESOLUTION, Spectrum, leading_eigenpairs
from scalable_fa.algebra.statistics.bootstrap import SUMMED_TOGETHER, Draws
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.system.blas import blas_threads
from scalable_fa.solvers.first_pass.by_columns import InnerProducts, over_columns, scaled_products, widened
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Covariance, SnapshotMethod
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.costs import FLOAT, krylov_width
from scalable_fa.solvers.plan.precision import use_float32
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.spectrum.krylov import Krylov

DENSE_TO = 600  # rows; beyond, a search from the data's own eigenvectors beats a dense decomposition
TOLERANCE = 1e-4  # of that search's residuals, far below the scatter of resamples
MOST_ITERATIONS = 1000
MOST_BATCH_BYTES = 256 * MIB  # of the axes that one pass finds
SOLVING_THREADS = 4  # at most; each holds a resample's own matrix


def groups_route(width: int, groups: int, held: int) -> Route:
    """One pass to the products of each group of rows, and a fit to each resample's. The caller has `held` bytes."""
    products = packed_length(width + 1) * FLOAT
    statistic = (groups + 1) * products
    fitting = statistic + SUMMED_TOGETHER * products + Covariance.needs((groups, width)).solver + held
    panel = max(32 * MIB, 3 * statistic)  # every group's product has a fixed cost in each panel
    needs = Needs(row=2 * (width + 4) * FLOAT, statistic=statistic, solver=fitting, panel=panel, between=fitting)
    return Route("moments", Covariance(), (needs,), 1)


def inner_route(shape: Shape, count: int, resamples: int, held: int) -> Route:
    """Passes by columns, to the N x N matrix and then to the axes of one batch of resamples after another."""
    rows, width = shape

    def needs(item: int) -> Needs:
        vectors = _batch_size(count, width, item, resamples) * count
        one = SnapshotMethod.needs(shape, count, item)
        coefficients = (resamples + 1) * count * rows * item
        axes = vectors * width * item
        return replace(one, row=one.row + vectors * item, solver=one.solver + coefficients + axes + held)

    return Route("gram", SnapshotMethod(needs(FLOAT), needs(4)), (), 0, count)


def _batch_size(count: int, width: int, item: int, resamples: int) -> int:
    """The resamples whose axes are found in one pass."""
    room = min((Resources.find(local=True).memory - BASELINE) // 16, MOST_BATCH_BYTES)
    return min(max(room // (count * width * item), 1), resamples + 1)


@dataclass(frozen=True)
class _Combinations:
    """A resample's eigenvalues, their `total` over all directions, its `weight`, and its axes as sums of rows."""

    values: Array
    total: float
    weight: float
    coefficients: Array


def resampled_spectra(
    first: FirstPass, passes: Passes, scaling: Scaling, draws: Draws, count: int, spread: float
) -> Iterator[tuple[Spectrum, float]]:
    """Each resample's leading eigenpairs of the scaled rows' covariance, and the weight of its rows.

    `spread` is the ratio of the first eigenvalue to the last, by which float32 is known to be enough or not. A
    resample of too low a rank has fewer than `count` pairs.
    """
    assert first.inner is not None
    center = first.treatment.center
    float32 = use_float32(passes.matrix, spread=spread)
    inner = scaled_products(passes, first.inner, scaling, first.variance(scaling), center, float32)
    inner = replace(inner, single=inner.single and use_float32(passes.matrix, scaling.gain))
    solved = _solve_all(inner, draws, count, center)
    inner = replace(inner, matrix=None)
    width = passes.shape[1]
    dtype = np.dtype(np.float32 if inner.single else np.float64)
    project = partial(ColumnProjection, mean=widened(scaling.mean, scaling, width), gain=inner.gain.astype(dtype))
    size = _batch_size(count, width, dtype.itemsize, len(solved))
    for start in range(0, len(solved), size):
        batch = solved[start : start + size]
        left = np.concatenate([one.coefficients for one in batch])
        found: ByFeature = over_columns(passes, inner, partial(project, left=left), "resampled axes")
        order = np.argsort(np.concatenate(found.numbers))
        ends = np.cumsum([len(one.values) for one in batch])
        for one, end in zip(batch, ends, strict=True):
            axes = np.concatenate([values[end - len(one.values) : end] for values in found.values], axis=1)
            rest = max(one.total - float(one.values.sum()), 0.0)
            yield Spectrum(one.values, axes.take(order, axis=1), rest), one.weight
        del found


def _solve_all(inner: InnerProducts, draws: Draws, count: int, center: bool) -> list[_Combinations]:
    """Decompose each resample's matrix, on this machine's threads."""
    assert inner.matrix is not None
    matrix = inner.matrix.astype(np.float32 if inner.single else np.float64, copy=False)
    given = np.ones(len(matrix)) if inner.weights is None else inner.weights
    empty = center & (matrix.diagonal() == 0)

    def solve(resample: int, start: Array) -> _Combinations:
        weights = np.where(empty, 0, draws.weights(resample, inner.rows, inner.weights))
        return _solve(matrix, given, weights, count, center, start)

    generator = np.random.default_rng(0)
    start = generator.standard_normal((krylov_width(count, len(matrix)), len(matrix)))
    own = solve(0, start)
    start[: len(own.values)] = own.coefficients / given
    tasks = [dask.delayed(partial(solve, start=start), pure=False)(number) for number in range(1, len(draws.counts))]
    threads = min(Resources.find(local=True).threads, SOLVING_THREADS)
    with blas_threads():
        return [own, *dask.compute(*tasks, scheduler="threads", num_workers=threads)]


def _solve(matrix: Array, given: Array, weights: Array, count: int, center: bool, start: Array) -> _Combinations:
    """Decompose the inner products of rows with new `weights`. `matrix` holds the roots of the `given` ones."""
    drawn = np.flatnonzero(weights)
    weight = float(weights.sum())
    if len(drawn) <= center:
        return _Combinations(np.zeros(0), 0.0, weight, np.zeros((0, len(matrix)), matrix.dtype))
    roots = np.sqrt(weights[drawn] / weight)
    factors = roots / np.sqrt(given[drawn])
    mean = roots * center  # the unit vector that centring removes
    inner = np.empty((len(drawn), len(drawn)), matrix.dtype)
    for row, number in zip(inner, drawn, strict=True):
        matrix[number].take(drawn, out=row, mode="clip")

    def multiply(vectors: Array, _: bool = False) -> Array:
        vectors = (vectors - np.multiply.outer(vectors @ mean, mean)) * factors
        images = (inner @ vectors.astype(inner.dtype).T).T * factors
        return images - np.multiply.outer(images @ mean, mean)

    if len(drawn) <= max(DENSE_TO, 8 * count):
        centred = inner * np.multiply.outer(factors, factors)
        image = centred @ mean
        half = np.multiply.outer(image - (image @ mean) / 2 * mean, mean)
        values, vectors = leading_eigenpairs(centred - half - half.T, min(count, len(drawn)))
    else:
        search = Krylov(multiply, count, TOLERANCE).run(lambda: start[:, drawn] * roots, False, MOST_ITERATIONS)
        values, vectors = search.values[:count], search.vectors(count)
    shift = (mean * factors).astype(inner.dtype)
    total = float(inner.diagonal() @ factors**2 - shift @ inner @ shift)
    real = values > GRAM_RESOLUTION / 100 * values[0]
    coefficients = np.zeros((np.count_nonzero(real), len(matrix)), matrix.dtype)
    vectors = vectors[real] - np.multiply.outer(vectors[real] @ mean, mean)
    coefficients[:, drawn] = vectors * roots / np.sqrt(values[real, None])
    return _Combinations(values[real], total, weight, coefficients)
