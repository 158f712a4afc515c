"""Three ways to the modes of two fields: from their joint covariance, from each one's N x N matrix, or by sweeps.

Vectors are rows. A field is 0 or 1. Covariances have ddof=0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import scipy.linalg

from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.spectrum import EPSILON, Spectrum, decompose, leading_eigenpairs
from scalable_fa.algebra.types import Array
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.solvers.components import Components, integer_or_none
from scalable_fa.solvers.first_pass.by_columns import combined_rows, scaled_products, widened
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.costs import lanczos_width
from scalable_fa.solvers.plan.precision import use_float32
from scalable_fa.solvers.problem import Stopping
from scalable_fa.solvers.spectrum.eigenpairs import streamed_product
from scalable_fa.solvers.spectrum.krylov import Krylov, Lanczos
from scalable_fa.solvers.spectrum.rank import count_from_spectrum
from scalable_fa.solvers.two_fields.strips import Strips

Product: TypeAlias = Callable[[Array], Array]
Triplets: TypeAlias = tuple[Array, Array, Array]  # left vectors, singular values, right vectors

FIELDS = (0, 1)
SMALLEST_MODE = 1e-10  # of the first singular value
FLOAT32_PIVOT = 3e-7  # of the largest entry of a matrix that was summed in float32; below it there is only rounding
DENSE_SVD_TO = 256  # rows


@dataclass(frozen=True)
class Pair:
    """Two fields after their first pass, each with its own scaling, and what is asked of them."""

    first: FirstPass
    split: int  # the second field's first feature
    fields: tuple[Scaling, Scaling]
    count: int | None
    n_pcs: tuple[Components, Components] | None
    stopping: Stopping

    @classmethod
    def of(
        cls,
        first: FirstPass,
        split: int,
        count: int | None,
        n_pcs: tuple[Components, Components] | None,
        stop: Stopping,
    ) -> Pair:
        """The fields before and from the feature `split`. One that is whitened whole gets unit variances first."""
        features = first.features
        fields = []
        for field, columns in enumerate(np.split(features.varying, [np.searchsorted(features.varying, split)])):
            if not len(columns):
                raise ValueError(f"{'XY'[field]} has nothing to fit: each feature is constant, masked or dropped.")
            scaling = features.isotropic(columns)
            whole = n_pcs is not None and n_pcs[field] is None
            fields.append(replace(scaling, gain=features.variance[columns] ** -0.5) if whole else scaling)
        return cls(first, split, (fields[0], fields[1]), count, n_pcs, stop)

    @property
    def scaling(self) -> Scaling:
        """That of both fields, side by side."""
        ours, theirs = self.fields
        columns = np.r_[ours.columns, theirs.columns]
        return replace(ours, columns=columns, mean=np.r_[ours.mean, theirs.mean], gain=np.r_[ours.gain, theirs.gain])

    @property
    def widths(self) -> tuple[int, int]:
        return len(self.fields[0].columns), len(self.fields[1].columns)

    @property
    def spans(self) -> tuple[slice, slice]:
        """Where each field is among the columns of `scaling`."""
        return slice(0, self.widths[0]), slice(self.widths[0], sum(self.widths))

    def most_pcs(self, field: int) -> int:
        """How many of a field's principal components must be found."""
        assert self.n_pcs is not None
        limit = min(self.first.free_rows, self.widths[field])
        return min(integer_or_none(self.n_pcs[field]) or limit, limit)

    def kept_pcs(self, field: int, values: Array) -> int:
        """How many of them to keep, given those of their variances that are more than rounding."""
        assert self.n_pcs is not None
        variance = self.first.variance(self.fields[field])
        if integer_or_none(self.n_pcs[field]):
            return min(len(values), self.most_pcs(field))
        spectrum = Spectrum(values, np.zeros((0, len(variance))), max(float(variance.sum() - values.sum()), 0.0))
        return count_from_spectrum(self.n_pcs[field], spectrum, variance, self.first)

    def leading(self, triplets: Triplets) -> Triplets:
        """The wanted singular triplets, as far as they are more than rounding."""
        left, values, right = triplets
        real = int(np.count_nonzero(values > max(SMALLEST_MODE * values[0], 1e-14)))
        if not real:
            raise ValueError("The cross-covariance of the two fields is zero, so they share no mode.")
        count = min(self.count or real, real, self.first.free_rows)
        return left[:count], values[:count], right[:count]


@dataclass(frozen=True)
class Modes:
    """The modes of two scaled fields, whose D columns lie side by side.

    Attributes
    ----------
    values : (L), the covariance of each mode's two scores
    total : the sum of the squares of all such values
    weights : (L, D), which make a score of each field's own columns
    covariances : (2, L, D), of each column with the first field's scores, and with the second's
    n_pcs : the principal components of each field that were whitened
    """

    values: Array
    total: float
    weights: Array
    covariances: Array
    n_pcs: tuple[int, int] = (0, 0)
    iterations: int = 1
    converged: bool = True


def _svd(matrix: Array) -> Triplets:
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    return left.T, values, right


def _searched(pair: Pair, multiply: Product, width: int, count: int, passes: Passes, saving: Checkpoint) -> Lanczos:
    """The leading eigenpairs of a covariance that is known by its products."""
    count = min(count, width)
    krylov = Krylov(lambda block, _: multiply(block), count, pair.stopping.tolerance(1e-9))
    shape = (lanczos_width(count, width, kept=True), width)
    return krylov.run(lambda: passes.seeded(1).standard_normal(shape), False, pair.stopping.max_iter, saving)


def _searched_svd(
    pair: Pair, forth: Product, back: Product, width: int, passes: Passes, saving: Checkpoint
) -> tuple[Triplets, Lanczos]:
    """The leading triplets of a matrix C with `width` rows, where `forth` multiplies by C and `back` by C'."""
    assert pair.count is not None
    search = _searched(pair, lambda block: back(forth(block)), width, pair.count, passes, saving)
    basis = search.vectors(pair.count)
    turn, values, right = _svd(forth(basis))  # the search's own values are squares, which have half the digits
    return (turn @ basis, values, right), search


def _of_singular_vectors(pair: Pair, multiply: Product, triplets: Triplets, total: float) -> Modes:
    """The modes that singular triplets of the cross-covariance are. `multiply` is by the joint covariance."""
    left, values, right = pair.leading(triplets)
    covariances = multiply(scipy.linalg.block_diag(left, right))
    return Modes(values, total, np.hstack([left, right]), covariances.reshape(2, len(values), -1))


def _of_principal_axes(pair: Pair, multiply: Product, spectra: list[tuple[Array, Array]]) -> Modes:
    """The canonical modes within some eigenpairs of each field. `multiply` is by the joint covariance."""
    kept = [pair.kept_pcs(field, spectra[field][0]) for field in FIELDS]
    whiteners = [axes[:size] / np.sqrt(values[:size, None]) for (values, axes), size in zip(spectra, kept, strict=True)]
    ours, theirs = np.split(multiply(scipy.linalg.block_diag(*whiteners)), kept[:1])
    cross = ours[:, pair.spans[1]] @ whiteners[1].T
    left, values, right = pair.leading(_svd(cross))
    weights = np.hstack([left @ whiteners[0], right @ whiteners[1]])
    return Modes(values, float((cross**2).sum()), weights, np.stack([left @ ours, right @ theirs]), (kept[0], kept[1]))


def by_covariance(pair: Pair, passes: Passes) -> Modes:
    """Decompose the joint covariance that the first pass summed."""
    first = pair.first
    covariance = first.covariance(pair.scaling).gram
    if pair.n_pcs is None:
        cross = covariance[pair.spans]
        return _of_singular_vectors(pair, covariance.__rmatmul__, _svd(cross), float((cross**2).sum()))
    return _of_principal_axes(pair, covariance.__rmatmul__, axes_by_covariance(pair))


def axes_by_covariance(pair: Pair) -> list[tuple[Array, Array]]:
    """Each field's leading eigenvalues and axes, from the covariance that the first pass summed."""
    first = pair.first
    spectra = [
        decompose(first.covariance(scaling), pair.most_pcs(field), first.rounding(scaling))[0]
        for field, scaling in enumerate(pair.fields)
    ]
    return [(found.values, found.vectors) for found in spectra]


def by_sweeps(pair: Pair, passes: Passes) -> Modes:
    """Search by products with the joint covariance, each of which is a sweep."""
    streamed = streamed_covariance(pair, passes)
    if pair.n_pcs is None:
        return _singular_by_sweeps(pair, passes, streamed, partial(_between, pair, streamed))
    spectra, iterations, converged = axes_by_sweeps(pair, passes, streamed)
    return replace(_of_principal_axes(pair, streamed, spectra), iterations=iterations, converged=converged)


def streamed_covariance(pair: Pair, passes: Passes) -> Product:
    """The product with the joint covariance, in one sweep."""
    product = streamed_product(pair.first, passes.blocks, pair.scaling)
    return lambda block: product(block, False)


def _between(pair: Pair, streamed: Product, source: int, target: int, block: Array) -> Array:
    """The product with the covariance of one field and another, or itself."""
    wide = np.zeros((len(block), sum(pair.widths)))
    wide[:, pair.spans[source]] = block
    return np.ascontiguousarray(streamed(wide)[:, pair.spans[target]])


def axes_by_sweeps(pair: Pair, passes: Passes, streamed: Product) -> tuple[list[tuple[Array, Array]], int, bool]:
    """Each field's leading eigenvalues and axes, the iterations of both searches, and whether they converged."""
    searches = []
    spectra = []
    for field, scaling in enumerate(pair.fields):
        count = pair.most_pcs(field)
        saving = passes.checkpoint.scoped(f"field-{field}")
        multiply = partial(_between, pair, streamed, field, field)
        search = _searched(pair, multiply, pair.widths[field], count, passes, saving)
        values = search.values[:count]
        axes = search.vectors(count)
        real = values > 1e-13 * values[0] + axes**2 @ pair.first.rounding(scaling)
        real[0] = True
        spectra.append((values[real], axes[real]))
        searches.append((search.iterations, search.converged))
        del search
    iterations, converged = zip(*searches, strict=True)
    return spectra, sum(iterations), all(converged)


def _singular_by_sweeps(
    pair: Pair, passes: Passes, streamed: Product, between: Callable[[int, int, Array], Array]
) -> Modes:
    """The total comes from the cross-covariance, one strip at a time. If one strip holds it all, so do the modes."""
    rows, width = passes.shape
    planned = Strips.of(rows, (pair.split, width - pair.split))
    strips = Strips.of(rows, pair.widths, planned.of_samples)
    weight = pair.first.moments.weight
    if strips.is_whole:
        cross = passes.checkpoint.once("cross", partial(strips.cross_products, passes, pair.scaling, pair.spans, 0))
        cross = (cross.T if pair.widths[1] < pair.widths[0] else cross) / weight
        return _of_singular_vectors(pair, streamed, _svd(cross), float((cross**2).sum()))
    total = strips.total(passes, pair.scaling, pair.spans) / weight**2
    forth = partial(between, 0, 1)
    back = partial(between, 1, 0)
    triplets, search = _searched_svd(pair, forth, back, pair.widths[0], passes, passes.checkpoint)
    modes = _of_singular_vectors(pair, streamed, triplets, total)
    return replace(modes, iterations=search.iterations, converged=search.converged)


def by_inner_products(pair: Pair, passes: Passes) -> Modes:
    """Find the scores from each field's N x N matrix, and then the patterns in one more pass.

    Until that pass, a vector over the features is held as the combination of the rows that gives it.
    """
    first = pair.first
    assert first.inner is not None
    weight = first.moments.weight
    for float32 in (first.inner.single, False):
        products, in_float32 = zip(*(_inner_of(pair, passes, field, float32) for field in FIELDS), strict=True)
        largest = np.array([matrix.diagonal().max() for matrix in products])
        solve = _singular_of_rows if pair.n_pcs is None else _canonical_of_rows
        modes = solve(pair, passes, list(products), any(in_float32))
        del products
        # Weights of unit length come from combinations of length c. Rounding in the matrix counts c squared times.
        combinations = np.split(modes.weights, 2, axis=1)
        lengths = [(combinations[field] ** 2).sum(axis=1) / _squared_norms(modes, field) for field in FIELDS]
        if not any(in_float32) or (np.max(lengths, axis=1) * largest < 10).all():
            break
    gain = widened(pair.scaling.gain, pair.scaling, passes.shape[1])
    float32 = any(in_float32) and use_float32(passes.matrix, pair.scaling.gain)
    inner = replace(first.inner, matrix=None, gain=gain, single=float32)
    left = np.concatenate([*combinations, *modes.covariances]) / np.sqrt(weight)
    patterns = passes.checkpoint.once("patterns", partial(combined_rows, passes, inner, pair.scaling, left))
    patterns = patterns.reshape(4, len(modes.values), -1)
    weights = np.hstack([patterns[field][:, pair.spans[field]] for field in FIELDS])
    return replace(modes, weights=weights, covariances=patterns[2:])


def _squared_norms(modes: Modes, field: int) -> Array:
    """The squared length of each mode's weights for a field, while they are still combinations of the rows."""
    return (np.split(modes.weights, 2, axis=1)[field] * modes.covariances[field]).sum(axis=1)


def _inner_of(pair: Pair, passes: Passes, field: int, float32: bool) -> tuple[Array, bool]:
    """A field's inner products over the weight of the rows, and whether they were summed in float32."""
    first = pair.first
    assert first.inner is not None
    scaling = pair.fields[field]
    of_second = np.arange(passes.shape[1]) >= pair.split
    matrix = None if first.inner.matrix is None else first.inner.matrix[field]
    inner = replace(first.inner, matrix=matrix, gain=first.inner.gain * (of_second == field))
    inner = scaled_products(passes, inner, scaling, first.variance(scaling), True, float32)
    assert inner.matrix is not None
    return np.divide(inner.matrix, first.moments.weight, out=inner.matrix), inner.single


def _root(matrix: Array, in_float32: bool) -> Array:
    """R (N, rank) with R R' equal to a matrix of inner products, which is overwritten."""
    tolerance = FLOAT32_PIVOT * matrix.diagonal().max() if in_float32 else -1  # -1 asks for LAPACK's own
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(matrix.T, tolerance, overwrite_a=True)
    return np.tril(factor.T[:, :rank])[np.argsort(pivots)]


def _singular_of_rows(pair: Pair, passes: Passes, products: list[Array], in_float32: bool) -> Modes:
    """Roots of the two matrices are fields of at most N features that have the same singular values and scores."""
    total = float(np.vdot(*products))
    ours, theirs = (_root(matrix, in_float32) for matrix in products)
    iterations, converged = 1, True
    if pair.count is None or min(ours.shape[1], theirs.shape[1]) <= max(DENSE_SVD_TO, 8 * pair.count):
        triplets = _svd(ours.T @ theirs)
    else:
        triplets, search = _searched_svd(
            pair,
            lambda block: block @ ours.T @ theirs,
            lambda block: block @ theirs.T @ ours,
            ours.shape[1],
            passes,
            Checkpoint(),
        )
        iterations, converged = search.iterations, search.converged
    left, values, right = pair.leading(triplets)
    scores = np.stack([left @ ours.T, right @ theirs.T])
    # A singular vector is its field's covariance with the other field's scores, over the singular value.
    combinations = np.hstack([scores[1], scores[0]]) / values[:, None]
    return Modes(values, total, combinations, scores, iterations=iterations, converged=converged)


def _components_of_rows(pair: Pair, field: int, matrix: Array) -> tuple[Array, Array]:
    """The eigenpairs of a field's N x N matrix that are kept. The vectors are its whitened principal components."""
    values, vectors = leading_eigenpairs(matrix, pair.most_pcs(field))
    rounding = pair.first.rounding(pair.fields[field])
    floor = 16 * EPSILON * np.sqrt(len(matrix)) * values[0] + rounding.max() + rounding.sum() / len(matrix)
    kept = pair.kept_pcs(field, values[: max(1, np.count_nonzero(values > floor))])
    return values[:kept], vectors[:kept]


def components_by_inner_products(pair: Pair, passes: Passes) -> list[tuple[Array, Array]]:
    """Each field's leading eigenvalues, and their scores as vectors of unit length over the rows that count."""
    assert pair.first.inner is not None
    float32 = pair.first.inner.single
    return [_components_of_rows(pair, field, _inner_of(pair, passes, field, float32)[0]) for field in FIELDS]


def _canonical_of_rows(pair: Pair, passes: Passes, products: list[Array], in_float32: bool) -> Modes:
    """The canonical modes within the leading eigenvectors of the two matrices."""
    variances, bases = zip(*(_components_of_rows(pair, field, products[field]) for field in FIELDS), strict=True)
    cross = bases[0] @ bases[1].T
    left, values, right = pair.leading(_svd(cross))
    combinations = np.hstack([left / variances[0] @ bases[0], right / variances[1] @ bases[1]])
    scores = np.stack([left @ bases[0], right @ bases[1]])
    return Modes(values, float((cross**2).sum()), combinations, scores, (len(bases[0]), len(bases[1])))
