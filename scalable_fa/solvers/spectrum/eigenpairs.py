"""The leading eigenpairs of the covariance of complete data: from a matrix of features or of rows, or by a search."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.operator import Thin, scaled_rows
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.spectrum import EPSILON, GRAM_RESOLUTION, Spectrum, decompose, leading_eigenpairs
from scalable_fa.algebra.types import Array
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.solvers.components import Components, integer_or_none, require_integer
from scalable_fa.solvers.first_pass.by_columns import principal_axes, scaled_products, squares_outside
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.plan.costs import FLOAT, product_needs
from scalable_fa.solvers.plan.precision import FLOAT32_SPREAD, use_float32
from scalable_fa.solvers.problem import Stopping
from scalable_fa.solvers.spectrum.krylov import Krylov
from scalable_fa.solvers.spectrum.rank import count_from_spectrum, cut_to_rank, dependence_notes

# The total variance less the leading eigenvalues loses its digits below these shares of the total.
LEAST_REST_FLOAT32 = 1e-3
LEAST_REST_FLOAT64 = 1e-10
TOO_MANY_DECADES = Note(
    "The variances span too many decades for this solver to keep six digits. Pass standardize=True."
)


@dataclass(frozen=True)
class Leading:
    """Eigenpairs and how the search for them went. They are `blurred` if a pass of TSQR would resolve more.

    They are `cut_short` if wanted components that the data does have were lost beside a few huge features.
    """

    spectrum: Spectrum
    iterations: int = 1
    converged: bool = True
    notes: tuple[Note, ...] = ()
    blurred: bool = False
    cut_short: bool = False

    def check(self) -> None:
        """Stop, rather than pass the solver's limit off as the data's rank."""
        if self.cut_short:
            raise ValueError(
                f"A few features dwarf the rest by too many decades for this solver, which resolves only "
                f"{len(self.spectrum.values)} component(s) beside them. Pass standardize=True (--standardize), or "
                "rescale those features."
            )


def leading_spectrum(
    first: FirstPass, passes: Passes | None, scaling: Scaling, wanted: Components, stopping: Stopping
) -> Leading:
    """The wanted eigenpairs of the scaled rows' covariance. Only a first pass that made a sketch needs `passes`."""
    found = search_spectrum(first, passes, scaling, wanted, stopping)
    found.check()
    return found


def search_spectrum(
    first: FirstPass, passes: Passes | None, scaling: Scaling, wanted: Components, stopping: Stopping
) -> Leading:
    """`leading_spectrum` without its check, for a caller that may go on to a more exact solver."""
    if first.moments.is_exact:
        return _by_decomposition(first, scaling, wanted)
    passes = require_passes(passes)
    if first.inner is not None:
        return by_inner_products(first, passes, scaling, wanted)
    count = require_integer(wanted, "for this solver")
    return by_krylov(first, passes, scaling, count, stopping, power=passes.route.solver == "em")


def _by_decomposition(first: FirstPass, scaling: Scaling, wanted: Components) -> Leading:
    limit = min(first.free_rows, len(scaling.columns))
    asked = integer_or_none(wanted)
    spectrum, accurate = decompose(first.covariance(scaling), min(asked or limit, limit), first.rounding(scaling))
    spectrum = spectrum.leading(limit)
    count = asked or count_from_spectrum(wanted, spectrum, first.variance(scaling), first)
    needed = count + 1  # the next one tells the rank, and the noise
    kept, notes = cut_to_rank(count, len(spectrum.values), first)
    if isinstance(wanted, str):
        notes = (*notes, *dependence_notes(spectrum, kept, scaling, first))
    if accurate < kept:
        text = (
            f'The covariance resolves only {accurate} components to six digits. For the rest, use PCA(solver="tsqr").'
        )
        notes = (Note(text), *notes)
    return Leading(spectrum.leading(kept), notes=notes, blurred=accurate < min(limit, needed))


def by_inner_products(first: FirstPass, passes: Passes, scaling: Scaling, wanted: Components) -> Leading:
    """Decompose the N x N matrix of the first pass, and make one more for the axes."""
    assert first.inner is not None
    center = first.treatment.center
    variance = first.variance(scaling)
    limit = min(first.free_rows, len(scaling.columns))
    asked = integer_or_none(wanted)
    weight = first.moments.weight
    for float32 in (first.inner.single, False):
        inner = scaled_products(passes, first.inner, scaling, variance, center, float32)
        assert inner.matrix is not None
        values, left = leading_eigenpairs(inner.matrix, min(asked or limit, limit))
        values = values / weight
        total = float(inner.matrix.trace() / weight)
        # Rounding is in proportion to the entries, which are no larger than the first eigenvalue or the diagonal.
        resolved = values[-1] > min(values[0] / FLOAT32_SPREAD, inner.matrix.diagonal().max() / weight / 10)
        inner = replace(inner, matrix=None)
        if not inner.single or (resolved and total - values.sum() > LEAST_REST_FLOAT32 * total):
            break
    rounding = np.minimum(first.rounding(scaling), variance)
    floor = 16 * EPSILON * np.sqrt(len(left.T)) * values[0] + rounding.max() + rounding.sum() / len(left.T)
    rank = max(1, int(np.count_nonzero(values > floor)))
    rest = total - values[:rank].sum()
    of_rows = Spectrum(values[:rank], np.zeros((0, len(variance))), float(rest) if rest > floor else 0.0)
    count = asked or count_from_spectrum(wanted, of_rows, variance, first)
    kept, notes = cut_to_rank(count, rank, first)
    if isinstance(wanted, str):
        notes = (*notes, *dependence_notes(of_rows, kept, scaling, first))
    require_memory(5 * kept * len(variance) * FLOAT, f"Finding {kept} components", "Ask for fewer")
    singular, vectors = passes.checkpoint.once("axes", partial(principal_axes, passes, inner, scaling, left[:kept]))
    rest = float(variance.sum() - (singular**2).sum() / weight) if kept < limit else 0.0
    if rest < GRAM_RESOLUTION * total and kept < limit:
        rest = passes.checkpoint.once("outside", partial(squares_outside, passes, inner, scaling, left[:kept])) / weight
        # `rounding` is only a bound, which one wild row lifts above all the others' noise. So it may settle the rank,
        # but what is measured outside a given number of components stands.
        rest = rest if asked or rest > rounding.sum() else 0.0
    hidden = rest > rounding.sum() and rank < (limit if wanted is None else count)
    blur = (TOO_MANY_DECADES,) if hidden or values[kept - 1] < GRAM_RESOLUTION * values[0] else ()
    spectrum = Spectrum(singular**2 / weight, vectors, rest)
    cut_short = hidden and _misses_dwarfed_features(spectrum, variance)
    return Leading(spectrum, notes=(*blur, *notes), blurred=bool(blur), cut_short=cut_short)


def by_krylov(
    first: FirstPass, passes: Passes, scaling: Scaling, count: int, stopping: Stopping, power: bool = False
) -> Leading:
    """Search from the first pass's sketch, with one sweep for each step."""
    in_float32 = use_float32(passes.matrix, scaling.gain)
    multiply = streamed_product(first, passes.blocks, scaling)
    krylov = Krylov(multiply, count, stopping.tolerance(1e-5 if in_float32 else 1e-6), power)
    search = krylov.run(lambda: _start(first, passes, scaling), in_float32, stopping.max_iter, passes.checkpoint)
    values = search.values[:count]
    vectors = search.vectors(count)
    variance = first.variance(scaling)
    rounding = np.minimum(first.rounding(scaling), variance)  # a stuck feature has less than rounding could give it
    real = values > 1e-13 * values[0] + vectors**2 @ rounding
    rank = 1 + int(np.flatnonzero(real).max(initial=0))
    kept, notes = cut_to_rank(count, rank, first)
    # Where most features are dwarfed by a few, a low rank is the solver's limit and not the data's.
    hidden = rank < count and 0 < np.median(variance) < GRAM_RESOLUTION * values[0]
    if hidden or values[rank - 1] < GRAM_RESOLUTION * values[0]:
        notes = (TOO_MANY_DECADES, *notes)
    rest = max(float(variance.sum() - values[:kept].sum()), 0.0)
    least = LEAST_REST_FLOAT32 if use_float32(passes.matrix) else LEAST_REST_FLOAT64
    if rest < least * variance.sum() and kept < min(len(variance), first.free_rows):
        measure = partial(variance_outside, first, passes.blocks, scaling, vectors[:kept])
        rest = passes.checkpoint.once("residual", measure)
    spectrum = Spectrum(values[:kept], vectors[:kept], rest)
    cut_short = rank < count and rest > rounding.sum() and _misses_dwarfed_features(spectrum, variance)
    return Leading(spectrum, search.iterations, search.converged, notes, cut_short=cut_short)


def _misses_dwarfed_features(spectrum: Spectrum, variance: Array) -> bool:
    """Whether the components leave unexplained over 1% of the variance of the features that the first one dwarfs.

    Data of low rank may have tiny features too, as in the tails of a peak, but its components explain them.
    """
    dwarfed = variance[variance < GRAM_RESOLUTION * spectrum.values[0]].sum()
    return bool(spectrum.rest > 0.01 * dwarfed > 0)


def _start(first: FirstPass, passes: Passes, scaling: Scaling) -> Array:
    assert first.moments.scatter is not None
    sketch = first.moments.scatter.matrix[: len(scaling.columns), scaling.columns]
    block = np.nan_to_num(sketch, posinf=0, neginf=0) * scaling.gain
    block /= np.maximum(np.linalg.norm(block, axis=1, keepdims=True), 1e-300)
    # A little noise restores any direction that the sketch, made before the scales were known, has lost.
    return block + passes.seeded(1).standard_normal(block.shape, np.float32) * (0.01 / np.sqrt(block.shape[1]))


def streamed_product(first: FirstPass, blocks: Blocks, scaling: Scaling) -> Callable[[Array, bool], Array]:
    """The product of some rows with the covariance, in one sweep, and if asked in float32. Gaps count as the mean."""
    deviation = np.sqrt(first.features.variance[scaling.columns])

    def multiply(block: Array, float32: bool) -> Array:
        matrix = np.empty(block.shape[::-1], np.float32 if float32 else np.float64)
        np.multiply(block.T, scaling.gain[:, None], out=matrix)
        kernel = partial(_product, Thin(scaling, matrix, deviation))
        needs = product_needs(blocks.matrix.shape[1], len(block))
        (product,) = blocks.reduce(kernel, needs, "product with the covariance").terms
        return np.multiply(product, scaling.gain / first.moments.weight, order="C")

    return multiply


def _product(thin: Thin, panel: AnyPanel) -> Sums:
    return Sums((thin.scatter_product(panel),))


def variance_outside(first: FirstPass, blocks: Blocks, scaling: Scaling, vectors: Array) -> float:
    """The variance of the scaled rows outside the span of orthonormal `vectors`, in one sweep in float64."""
    needs = replace(product_needs(blocks.matrix.shape[1], len(vectors)), thin=0)
    (squares,) = blocks.reduce(partial(_residual, scaling, vectors), needs, "residual").terms
    return float(squares) / first.moments.weight


def _residual(scaling: Scaling, vectors: Array, panel: AnyPanel) -> Sums:
    rows = scaled_rows(scaling, panel)
    residuals = (rows.values @ vectors.T) @ vectors
    residuals -= rows.values
    return Sums((np.asarray(rows.weights @ np.einsum("nd,nd->n", residuals, residuals)),))
