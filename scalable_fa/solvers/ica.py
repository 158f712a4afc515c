"""ICA in two stages: reducing the data to white dimensions, and rotating those to independence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.ica.contrast import GRADIENT_ERROR
from scalable_fa.algebra.ica.gaps import ThroughGaps
from scalable_fa.algebra.latent.inference import Projection
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.types import Array, Storable
from scalable_fa.solvers.factor import FactorProblem
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.pca import PCAProblem
from scalable_fa.solvers.picard import Descent, Picard, best_of_starts
from scalable_fa.solvers.plan.ica_costs import compiled_saving, projecting_needs, sweep_needs
from scalable_fa.solvers.plan.precision import use_float32
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Problem, Solution, Stopping
from scalable_fa.solvers.routes import diagonal_routes, spectral_forms, spectral_route
from scalable_fa.solvers.samples import choose_rows, in_order, pick
from scalable_fa.solvers.spectrum.eigenpairs import leading_spectrum, streamed_product
from scalable_fa.solvers.spectrum.rank import cut_to_rank

WARM_ROWS = 2**15  # on which a rotation is found before all rows refine it
SMALL_ENTRIES = 2**18  # of whitened rows, below which sweeps cost so little that they go on to full precision
ERROR_SHARE = 0.3  # of the gradient's standard error, at which larger fits stop
MOST_INFLATION = 4  # that is allowed for, since weak sources have less memory than the features
LAST_STEP = 4  # times the tolerance: the gradient from which one more fixed-point step usually ends within it
FLOAT32_TOLERANCE = 1e-6  # down to which float32 sweeps can tell the gradient


class TooManyDroppedError(Exception):
    """Leaving out the rows with gaps has cost more of them than the problem allows."""


@dataclass(frozen=True)
class Whitener(Storable):
    """A reduction: `whitening` (L, D) takes scaled rows to unit covariance, and `colouring` (L, D) takes them back.

    `baseline` has the coefficients of any climatology and trend that were fitted with it, through gaps.
    """

    scaling: Scaling
    whitening: Array
    colouring: Array
    noise: Array
    converged: bool
    notes: tuple[Note, ...] = ()
    baseline: Array | None = None

    @property
    def spread(self) -> float:
        """How much whitening can magnify the rounding of float32 products."""
        lengths = np.linalg.norm(self.colouring, axis=1)
        return float(lengths.max() / lengths.min())


def _about(scaling: Scaling, shift: Array) -> Scaling:
    """The scaling about a model's mean, which with gaps is not that of the observed entries."""
    return replace(scaling, mean=scaling.mean + shift / scaling.gain)


def _refitted(reduction: Solution[Any]) -> Array | None:
    first = reduction.first
    return first.removal.coefficients.values if first.removal and first.features.gaps else None


@dataclass(frozen=True)
class Unmixing:
    """ICA's parameters: the reduction, the rotation after it, and each source's agreement between the starts."""

    white: Whitener
    descent: Descent
    stability: Array


@dataclass(frozen=True)
class ICAProblem(Problem):
    """Independent sources. The fields are the parameters of `ICA`, and the share of the rows that gaps may cost."""

    prior: str
    reduction: str
    n_init: int
    max_samples: int | None
    most_dropped: float = 1.0

    @property
    def depends_on_scale(self) -> bool:
        return self.reduction == "pca" and self.n_components is not None

    def routes(self, shape: Shape) -> list[Route]:
        if self.reduction == "fa":
            reductions = diagonal_routes(shape, self.n_components)
        else:
            forms = spectral_forms(shape, self.count)
            reductions = [spectral_route(form, shape, self.n_components) for form in forms]
        width = self.count or min(shape)
        sampled = min(shape[0], self.max_samples or WARM_ROWS)
        sweep = sweep_needs(width)
        sweep = replace(sweep, solver=sweep.solver + 3 * sampled * (width + 2) * 8, output=8 * width)
        held = 0 if self.max_samples else shape[0] * width * 8
        saving = compiled_saving(sampled if self.max_samples else shape[0], width)
        return [route.followed_by((projecting_needs(shape[1], width), sweep), 1, held, saving) for route in reductions]

    def solver_name(self, route: Route) -> str:
        return "picard"

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[Unmixing]:
        passes = require_passes(passes)
        white = passes.checkpoint.once("reduction", partial(self._reduce, first, passes))
        if white.baseline is not None:
            first = first.with_baseline(white.baseline)
            passes.subtract(first.baseline)
        in_float32 = use_float32(passes.matrix, white.scaling.gain, white.spread, most_spread=100)
        rows = min(first.moments.size, self.max_samples or first.moments.size)
        inflation = min(first.moments.counted_rows / first.moments.effective_rows(), MOST_INFLATION)
        tol, dtype = self._precision(
            rows, inflation, len(white.whitening), in_float32, passes.matrix.weights is not None
        )
        picard, draw_sample = self._project(first, passes, white, in_float32, dtype)
        refined = self.max_samples is None and rows > WARM_ROWS

        def warm_up() -> tuple[Descent, Array]:
            # Starts that are to be compared must each have settled.
            enough = GRADIENT_ERROR / WARM_ROWS**0.5 if refined and self.n_init == 1 else 1e-4
            limits = (max(tol, enough), self.stopping.max_iter)
            return best_of_starts(draw_sample(), self.prior, self.n_init, *limits, passes.seeded(3), passes.compiled)

        warm, stability = passes.checkpoint.once("warm-up", warm_up)
        if refined and not first.features.gaps:  # rows whose gaps were filled are not quite white
            start = partial(picard.begin_fixed_point, warm.rotation, LAST_STEP * tol, warm)
        else:
            start = partial(picard.begin, warm.rotation, warm)
        descent = picard.run(start, tol, self.stopping.max_iter, passes.checkpoint)
        converged = white.converged and (descent.within(tol) or (descent.stalled and descent.within(1e-5)))
        iterations = descent.iterations or warm.iterations
        unmixing = Unmixing(white, descent, stability)
        return Solution(unmixing, white.scaling, first, "picard", iterations, converged, white.notes)

    def _precision(
        self, rows: int, inflation: float, count: int, in_float32: bool, weighted: bool
    ) -> tuple[float, DTypeLike]:
        """The gradient at which the search stops, and the type in which it sweeps the whitened rows.

        `inflation` is what the rows' memory multiplies the variance of a mean by.
        """
        error = GRADIENT_ERROR * (inflation / rows) ** 0.5
        negligible = 0.0 if rows * count < SMALL_ENTRIES else ERROR_SHARE * error
        tol = self.stopping.tolerance(max(negligible, 1e-5 if in_float32 else 1e-7))
        # Whitened rows suit float32 whatever the input's scale, which cannot be said of their weights.
        float32_tells = self.stopping.tol is None and negligible >= FLOAT32_TOLERANCE and not weighted
        return tol, np.float32 if in_float32 or float32_tells else np.float64

    def _reduce(self, first: FirstPass, passes: Passes) -> Whitener:
        dropped = first.moments.dropped
        if dropped > self.most_dropped * (first.moments.size + dropped):
            raise TooManyDroppedError
        route = passes.route
        white = self._reduce_by_fa(first, passes) if self.reduction == "fa" else self._reduce_by_pca(first, passes)
        if first.features.gaps:  # EM has taken a route of its own
            passes.reroute(route)
        return white

    def _reduce_by_pca(self, first: FirstPass, passes: Passes) -> Whitener:
        features = first.features
        baseline = None
        if features.gaps:
            pca = PCAProblem(self.n_components, Stopping(), "auto").solve(first, passes)
            baseline = _refitted(pca)
            scaling = _about(pca.scaling, pca.parameters.shift)
            spectrum, converged = pca.parameters.spectrum, pca.converged
            notes = tuple(note for note in pca.notes if note.about_convergence)
        else:
            # With everything kept the scale is free, and only on the correlation scale do tesla survive beside volts.
            everything = self.n_components in (None, len(features.varying))
            scaling = features.correlation() if everything else features.isotropic(features.varying)
            found = leading_spectrum(first, passes, scaling, self.n_components, Stopping())
            spectrum, converged, notes = found.spectrum, found.converged, found.notes
        width = len(scaling.columns)
        axes = spectrum.vectors * canonical_signs(spectrum.vectors)[:, None]
        deviations = np.sqrt(spectrum.values)[:, None]
        noise = np.full(width, spectrum.rest / max(width - len(axes), 1))
        return Whitener(scaling, axes / deviations, axes * deviations, noise, converged, notes, baseline)

    def _reduce_by_fa(self, first: FirstPass, passes: Passes) -> Whitener:
        """Bartlett's scores, which are unbiased for the factors, whitened."""
        found = FactorProblem(self.n_components, Stopping()).solve(first, passes)
        scaling = found.scaling
        model = found.parameters.canonical(np.ones(len(scaling.columns)))
        loadings = model.loadings[0].T
        noise = model.noise[0]
        information = (loadings**2 / noise).sum(axis=1)
        count, notes = cut_to_rank(len(loadings), max(1, int((information > 1e-8).sum())), first)
        loadings = loadings[:count]
        bartlett = loadings / noise / information[:count, None]
        if first.features.gaps:  # the model's, since there is none of the rows
            covariance = np.diag(1 + 1 / information[:count])
        elif first.moments.is_exact:
            covariance = first.covariance(scaling).projected(bartlett)
        else:
            multiply = streamed_product(first, passes.blocks, scaling)
            covariance = multiply(bartlett, False) @ bartlett.T
        root = np.linalg.cholesky(covariance)
        whitening = np.linalg.solve(root, bartlett)
        notes = (*found.notes, *notes)
        scaling = _about(scaling, model.means[0])
        return Whitener(scaling, whitening, root.T @ loadings, noise, found.converged, notes, _refitted(found))

    def _project(
        self, first: FirstPass, passes: Passes, white: Whitener, in_float32: bool, dtype: DTypeLike
    ) -> tuple[Picard, Callable[[], Panel]]:
        """Read the input once. Gives the descent on its whitened rows in `dtype`, and a way to a sample of them."""
        rows, width = passes.shape
        count = len(white.whitening)
        through_gaps = ThroughGaps(white.scaling, white.whitening, white.colouring, white.noise)
        otherwise = through_gaps if first.features.gaps else None
        project = partial(_whitened, Projection(white.scaling, white.whitening, otherwise, in_float32))
        needs = projecting_needs(width, count)
        usable = first.moments.size / rows  # rows that are left out must not count against the sample
        chosen = choose_rows(rows, int(np.ceil((self.max_samples or WARM_ROWS) / usable)), passes.seeded(2))
        if self.max_samples is None or self.max_samples >= first.moments.size:
            on_disk = passes.strategy.allotments[-1].derived_on_disk
            reduced = passes.blocks.derive(project, count, needs, dtype, on_disk)
            picard = Picard(reduced, self.prior, passes.compiled)
            by_blocks = replace(picard.needs, row=24)  # picking takes only a row's number
            return picard, lambda: _usable(reduced.reduce(partial(pick, chosen), by_blocks, "sampling"))
        draw = partial(passes.blocks.reduce, partial(_pick_projected, project, chosen), needs, "sampling")
        sample = _usable(passes.checkpoint.once("sample", draw)).take(slice(self.max_samples))
        if len(sample.values) <= count:
            raise ValueError(
                f"max_samples={self.max_samples} is too few to separate {count} sources. Use some hundreds for each."
            )
        sample = replace(sample, values=sample.values.astype(dtype, copy=False))
        return Picard.on_sample(sample, self.prior, passes.compiled), lambda: sample


def _whitened(projection: Projection, panel: AnyPanel) -> Array:
    """A row of weight zero is left out, whatever it holds."""
    if panel.weights is None:
        return projection(panel)
    scores = np.full((len(panel.index), len(projection.matrix)), np.nan)
    scores[panel.weights > 0] = projection(panel.weighted())
    return scores


def _pick_projected(project: Callable[[Panel], Array], chosen: Array, panel: AnyPanel) -> Panel:
    some = pick(chosen, panel)
    return replace(some, values=project(some))


def _usable(sample: Panel) -> Panel:
    return in_order(sample.take(~np.isnan(sample.values[:, 0])))
