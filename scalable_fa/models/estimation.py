"""The estimates that several models share: the leading spectrum, and a linear Gaussian model by profile or EM."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from scalable_fa.algebra.dimension import ledermann_bound, loading_parameters
from scalable_fa.algebra.gaussian import Factors
from scalable_fa.algebra.moments import Sums
from scalable_fa.algebra.panel import Panel, Scaling
from scalable_fa.algebra.scatter import Sketch, as_gram
from scalable_fa.algebra.spectrum import GRAM_RESOLUTION, Spectrum, decompose, leading_eigenpairs
from scalable_fa.algebra.types import Array
from scalable_fa.engine.costs import krylov_width, survey_needs
from scalable_fa.models.components import Components, cut_to_rank, integer_or_none, require_integer, resolve
from scalable_fa.models.strategy import gap_routes, spectral_route, surplus_factors
from scalable_fa.models.training import Training
from scalable_fa.solvers.em import EM, Climb, streamed
from scalable_fa.solvers.krylov import Krylov, streamed_product
from scalable_fa.solvers.profile import fit_profile

ISOTROPIC_FLOOR = 1e-10  # of the median variance
HEAVY_GAPS = 0.5  # the share of entries missing beyond which EM has poor local optima


@dataclass(frozen=True)
class Stopping:
    """The user's `tol`, where None leaves it to the solver, and `max_iter`."""

    tol: float | None = None
    max_iter: int = 1000

    def tolerance(self, default: float) -> float:
        return default if self.tol is None else self.tol


@dataclass(frozen=True)
class Leading:
    spectrum: Spectrum
    iterations: int = 1
    converged: bool = True


def leading_spectrum(
    training: Training, scaling: Scaling, wanted: Components, stopping: Stopping, refine: bool = False
) -> Leading:
    """The wanted eigenpairs of complete data. With `refine`, a pass of TSQR follows if the covariance blurs them."""
    if isinstance(training.moments.scatter, Sketch):
        return _by_krylov(training, scaling, require_integer(wanted, "for this solver"), stopping)
    limit = min(training.moments.size - training.center, len(scaling.columns))
    spectrum, accurate = decompose(
        training.covariance(scaling), min(integer_or_none(wanted) or limit, limit), training.rounding(scaling)
    )
    spectrum = spectrum.leading(limit)
    count = integer_or_none(wanted) or resolve(wanted, spectrum, training.variance(scaling), training)
    if refine and accurate < min(limit, count + (wanted is None)):
        route = spectral_route("tsqr", "root", (training.moments.size, training.layout.width), None)
        if training.blocks and training.fits(route):
            training.reroute(route)
            training.survey("root")
            return leading_spectrum(training, scaling, wanted, stopping)
    if accurate < min(count, len(spectrum.values)):
        training.note(
            f'The covariance resolves only {accurate} components to six digits. For the rest, use PCA(solver="tsqr").'
        )
    return Leading(spectrum.leading(cut_to_rank(count, len(spectrum.values), training)))


def _by_krylov(
    training: Training, scaling: Scaling, count: int, stopping: Stopping, power: bool | None = None
) -> Leading:
    moments, single = training.moments, training.single(scaling)
    multiply = streamed_product(training.stream, scaling, moments.weight, count)
    krylov = Krylov(
        multiply,
        count,
        stopping.tolerance(1e-5 if single else 1e-6),
        training.route.solver == "em" if power is None else power,
    )

    def start() -> Array:
        assert isinstance(moments.scatter, Sketch)
        block = (
            np.nan_to_num(moments.scatter.matrix[: len(scaling.columns), scaling.columns], posinf=0, neginf=0)
            * scaling.gain
        )
        block /= np.maximum(np.linalg.norm(block, axis=1, keepdims=True), 1e-300)
        # A little noise restores any direction that the sketch, made before the scales were known, has lost.
        return block + training.seeded(1).standard_normal(block.shape, np.float32) * (0.01 / np.sqrt(block.shape[1]))

    search = krylov.run(start, single, stopping.max_iter, training.checkpoint)
    values, vectors = search.values[:count], search.vectors(count)
    rank = max(1, int((values > 1e-13 * values[0] + vectors**2 @ training.rounding(scaling)).sum()))
    # Where most features are dwarfed by a few, a low rank is the solver's limit and not the data's.
    hidden = rank < count and 0 < np.median(training.variance(scaling)) < GRAM_RESOLUTION * values[0]
    if hidden or values[rank - 1] < GRAM_RESOLUTION * values[0]:
        training.note("The variances span too many decades for this solver to keep six digits. Pass standardize=True.")
    count = cut_to_rank(count, rank, training)
    rest = max(float(training.variance(scaling).sum() - values[:count].sum()), 0.0)
    return Leading(Spectrum(values[:count], vectors[:count], rest), search.iterations, search.converged)


def fit_isotropic(training: Training, scaling: Scaling, wanted: Components, stopping: Stopping) -> Climb:
    """PPCA by EM."""
    count = _count_for_em(training, scaling, wanted, min(training.moments.size - 2, len(scaling.columns) - 1))
    variance = training.variance(scaling)
    floor = max(ISOTROPIC_FLOOR * float(np.median(variance[variance > 0])), 1e-15)
    climb = _by_em(training, scaling, count, "isotropic", floor, stopping)
    if climb.model.noise[0, 0] < 2 * floor:
        training.note(
            f"The noise is too small to resolve: the data's numerical rank is at most {count}, or a few features "
            "dwarf the rest. Ask for fewer components, or pass standardize=True."
        )
    return climb


def fit_diagonal(training: Training, wanted: Components, floor: float, stopping: Stopping) -> Climb:
    """Factor analysis on the correlation scale."""
    scaling = training.features.correlation()
    width = len(scaling.columns)
    if training.features.gaps or training.route.form == "sketch":
        count = _count_for_em(training, scaling, wanted, min(training.moments.size - 2, ledermann_bound(width)))
        return _by_em(training, scaling, count, "shared", floor, stopping)
    if wanted == "minka":
        wanted = _minka_for_factors(training, scaling, floor)
    spectrum = leading_spectrum(training, scaling, None if wanted == "bic" else wanted, stopping).spectrum
    count = len(spectrum.values)
    if wanted in (None, "bic"):
        count = max(1, min(count - 1, ledermann_bound(width)))
    if training.route.solver == "em":
        count = require_integer(wanted, "on wide data") if wanted == "bic" else count
        return _by_em(training, scaling, count, "shared", floor, stopping, spectrum.leading(count))
    correlation = as_gram(training.covariance(scaling)).matrix
    fit = partial(fit_profile, correlation, floor=floor, tol=stopping.tolerance(1e-9), max_iter=stopping.max_iter)
    if wanted != "bic":
        return fit(count)
    fits: list[tuple[float, Climb]] = []
    for size in range(1, count + 1):
        climb, weight = fit(size), training.moments.weight
        fits.append((loading_parameters(width, size) * np.log(weight) - 2 * weight * climb.history[-1], climb))
        if len(fits) - np.argmin([criterion for criterion, _ in fits]) > 3:
            break
    return min(fits, key=lambda pair: pair[0])[1]


def _minka_for_factors(training: Training, scaling: Scaling, floor: float) -> Components:
    """Minka's rule assumes equal noise, so it is applied to features divided by a pilot fit's noise."""
    if training.route.solver != "profile":
        return require_integer("minka", "on wide data")
    noise = fit_diagonal(training, "bic", max(floor, 1e-3), Stopping()).model.noise[0]
    levelled = replace(scaling, gain=scaling.gain / np.sqrt(noise))
    return len(leading_spectrum(training, levelled, "minka", Stopping()).spectrum.values)


def _count_for_em(training: Training, scaling: Scaling, wanted: Components, default: int) -> int:
    """With gaps there is no spectrum, so None means the most that the shape allows, where that is modest."""
    if wanted is None and training.features.gaps and len(scaling.columns) <= 64:
        return max(1, default)
    count = require_integer(wanted, "with missing values" if training.features.gaps else "for this solver")
    return cut_to_rank(count, min(training.moments.size - 1, len(training.features.varying)), training)


def _by_em(
    training: Training,
    scaling: Scaling,
    count: int,
    noise_model: str,
    floor: float,
    stopping: Stopping,
    known: Spectrum | None = None,
) -> Climb:
    gaps, diagonal = training.features.gaps, noise_model != "isotropic"
    surplus = 0
    if gaps:
        roomy, lean = gap_routes(training.stream.matrix.shape, count)
        heavy = training.features.coverage[scaling.columns].mean() < 1 - HEAVY_GAPS
        if heavy and training.fits(roomy):
            surplus = max(0, min(surplus_factors(count), min(len(scaling.columns), training.moments.size) - 2 - count))
        training.reroute(roomy if surplus else lean)
    elif known is None:
        known = _by_krylov(
            training, scaling, count, Stopping(1e-3 if diagonal else 1e-4, 3 if diagonal else 6), power=False
        ).spectrum

    def start() -> Factors:
        if known is not None:
            return _start_from(known, training.variance(scaling), diagonal, floor)
        guess = partial(_start_with_gaps, training, scaling, count + surplus, diagonal, floor)
        if not surplus:
            return guess()
        # Where rows overlap little, as under clouds, distant features can settle on factors that disagree.
        # Spare factors give them a way round, and are then dropped.
        rough = em.run(guess, 1e-3 * len(scaling.columns), 25, training.checkpoint, "spare-").proposal
        rough = rough.canonical(np.ones(len(scaling.columns)))
        return replace(rough, loadings=rough.loadings[..., :count])

    em = EM(streamed(training.stream, scaling, gaps), training.moments.weight, noise_model, floor)
    # A row's likelihood is a sum over its features, so a gain means less the more of them there are.
    default = (1e-8 if gaps else 1e-10) * max(len(scaling.columns), 10)
    return em.run(start, stopping.tolerance(default), stopping.max_iter, training.checkpoint)


def _start_from(spectrum: Spectrum, variance: Array, diagonal: bool, floor: float) -> Factors:
    """PPCA's solution, kept away from zero loadings and zero noise, which EM could never leave."""
    noise = max(spectrum.isotropic()[1], floor)
    loadings = spectrum.vectors.T * np.sqrt(np.maximum(spectrum.values - noise, 1e-3 * noise))
    return Factors.single(
        loadings,
        np.maximum(variance - (loadings**2).sum(axis=1), max(0.1 * noise, floor)) if diagonal else noise,
    )


def _filled_gram(scaling: Scaling, panel: Panel) -> Sums:
    rows = scaling.rows(panel.weighted())[0]
    values = rows.values if panel.weights is None else rows.values * np.sqrt(rows.weights)[:, None]
    return Sums((values.T @ values,))


def _start_with_gaps(training: Training, scaling: Scaling, count: int, diagonal: bool, floor: float) -> Factors:
    """From the covariance with gaps set to the mean, corrected for the shrinkage that this causes."""
    blocks, weight, variance = training.stream, training.moments.weight, training.variance(scaling)
    coverage = training.features.coverage[scaling.columns]
    boost = 1 / np.maximum(coverage, coverage.mean() / 2)
    boosted, surplus = replace(scaling, gain=scaling.gain * boost), variance * (coverage * boost**2 - 1)
    if training.route.form == "gram":
        (gram,) = blocks.reduce(
            partial(_filled_gram, boosted), survey_needs("gram", blocks.matrix.shape), "covariance"
        ).terms
        covariance = gram / weight - np.diag(surplus)
        values, vectors = leading_eigenpairs(covariance, count)
    else:
        product = streamed_product(blocks, boosted, weight, count)
        krylov = Krylov(lambda block, single: product(block, single) - block * surplus, count, 1e-2)
        shape = (krylov_width(count, len(variance)), len(variance))
        search = krylov.run(lambda: training.seeded(1).standard_normal(shape), False, 4, training.checkpoint)
        values, vectors = search.values[:count], search.vectors(count)
    rest = max(variance.sum() - values.sum(), 0.01 * np.median(variance) * (len(variance) - count))
    start = _start_from(Spectrum(np.maximum(values, floor), vectors, rest), variance, diagonal, floor)
    if diagonal and training.route.form == "gram" and np.linalg.eigvalsh(covariance)[0] > 0:
        model = fit_profile(covariance, count, max(floor, 0.01 * start.noise.min()), 1e-7).model
        return model if np.linalg.norm(model.loadings[0], axis=0).all() else start
    return start
