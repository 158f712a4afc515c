"""One linear Gaussian model by EM, for PPCA and for factor analysis: its start, and its climb."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from scalable_fa.algebra.latent import baseline as baselines
from scalable_fa.algebra.latent.baseline import BaselineFit
from scalable_fa.algebra.latent.bayes import prune_factors
from scalable_fa.algebra.latent.em import NOISE_MODELS, Expectations, expect_from_covariance
from scalable_fa.algebra.latent.gaussian import EXPANDED_SIGNAL_TO, Factors
from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.features import AMPLE_ROWS, is_patchy
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.operator import scaled_rows
from scalable_fa.algebra.rows.panel import Rows, Scaling
from scalable_fa.algebra.spectrum import Spectrum, leading_eigenpairs
from scalable_fa.algebra.types import Array
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.solvers.components import Components, require_integer
from scalable_fa.solvers.em.driver import EM, FLOAT32_SIGNAL_TO, streamed
from scalable_fa.solvers.em.fit import EMFit
from scalable_fa.solvers.em.starts import Restarts, unlinked_note
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Covariance, Marginals, RandomSketch
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.costs import FLOAT, krylov_width
from scalable_fa.solvers.plan.em_costs import sample_rows, with_baseline_equations
from scalable_fa.solvers.plan.precision import use_float32
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Problem, Solution, Stopping
from scalable_fa.solvers.profile import fit_profile
from scalable_fa.solvers.routes import START_SWEEPS, em_route, gap_routes, surplus_factors
from scalable_fa.solvers.samples import draw_usable
from scalable_fa.solvers.spectrum.eigenpairs import by_inner_products, by_krylov, streamed_product
from scalable_fa.solvers.spectrum.krylov import Krylov
from scalable_fa.solvers.spectrum.rank import cut_to_rank

HEAVY_GAPS = 0.5  # the share of entries missing beyond which EM has poor local optima
MOST_BY_DEFAULT_TO = 64  # features for which, with gaps, None means as many components as they allow
FLOAT32_GAIN = 2.4e-7  # in the log-likelihood of each feature, that rounding alone gives or takes in a step
FEW_GAPS = 0.05  # the share of large data's entries below which gaps cause no poor optima
ROUGH = 1e-3  # the gain for each feature at which a start is good enough
BASELINE_SETTLED = 0.05  # of its sampling error
MOST_BASELINE_STEPS = 50
ALL_FADED = (
    "The observed values support no component, so every loading is zero and gaps are filled with means. Sample weights "
    "count as frequencies: if you gave small ones, scale them to sum to the number of samples, or pass "
    'weighting="sampling".'
)


def bayesian_route(problem: Problem, solver: str, shape: Shape) -> Route:
    """The one way to a posterior of the loadings, whatever the data."""
    if solver not in ("auto", "em"):
        raise ValueError(f'bayesian=True needs EM, and not solver="{solver}". Use solver="auto".')
    count = require_integer(problem.n_components, "with bayesian=True")
    return em_route(RandomSketch, shape, count, bayesian=True)


class GaussianEM(EMFit):
    """EM for one cluster of the scaled rows."""

    def solve(self, wanted: Components, most: int) -> Solution[Factors]:
        """Start and climb. With gaps there is no spectrum, so None means `most` components, where that is modest."""
        first = self.first
        gaps = first.features.gaps
        if wanted is None and gaps and self._width <= MOST_BY_DEFAULT_TO:
            return self._with_gaps(max(1, most), ())
        count = require_integer(wanted, "with missing values" if gaps else "for this solver")
        count, notes = cut_to_rank(count, min(first.moments.size - 1, len(first.features.varying)), first)
        if gaps:
            return self._with_gaps(count, notes)
        rough = Stopping(1e-3, 3) if self._diagonal else Stopping(1e-4, 6)
        if first.inner is None:
            found = by_krylov(first, self.passes, self.scaling, count, rough)
        else:
            found = by_inner_products(first, self.passes, self.scaling, count)
        found.check()
        return self.solve_from(found.spectrum, (*notes, *found.notes))

    def solve_from(self, spectrum: Spectrum, notes: tuple[Note, ...]) -> Solution[Factors]:
        """Climb on complete data, from its leading eigenpairs."""
        bayesian = self.em_settings.insists_on_bayes
        tol = self._tolerance(1e-10, len(spectrum.values), bayesian)
        return self.climb(self._em(bayesian), partial(self._start_from, spectrum), tol, self.passes.checkpoint, notes)

    def _tolerance(self, each: float, count: int, coarse: bool) -> float:
        """A row's likelihood is a sum over its features, so a gain means less the more of them there are."""
        return self.tolerance(each * max(self._width, 10), count + 1, coarse)

    def sweep_tolerance(self, start: Factors, coarse: bool) -> float:
        """That of a climb by sweeps over the rows, whose rounding may set a limit."""
        float32 = self._in_float32 and start.signal_to_noise < FLOAT32_SIGNAL_TO
        return self._tolerance(FLOAT32_GAIN if float32 else 1e-8, start.count, coarse)

    def _pruned(self, solution: Solution[Factors]) -> Solution[Factors]:
        model, supported = prune_factors(solution.parameters)
        notes = solution.notes if supported else (*solution.notes, Note(ALL_FADED))
        return replace(solution, parameters=model, notes=notes)

    @property
    def _width(self) -> int:
        return len(self.scaling.columns)

    @property
    def _diagonal(self) -> bool:
        return not NOISE_MODELS[self.noise_model].same_for_features

    @property
    def _in_float32(self) -> bool:
        return use_float32(self.passes.matrix, self.scaling.gain)

    def _em(self, bayesian: bool = False, baseline: BaselineFit | None = None) -> EM:
        if self.first.features.gaps:
            float32_to = FLOAT32_SIGNAL_TO if self._in_float32 else 0
            expect = streamed(self.passes.blocks, self.scaling, True, float32_to, self.passes.compiled)
            expect = counting_baseline(expect, baseline, self.first.moments.weight)
            return replace(self.driver(expect, bayesian), threads=self.passes.blocks.schedule.threads)
        return self.driver(by_products(self.first, self.passes, self.scaling), bayesian)

    @cached_property
    def _sample(self) -> Rows:
        """Rows from across the data, drawn in one sweep."""
        size = sample_rows(self.passes.shape[1])
        return self.scaling.rows(draw_usable(self.first, self.passes, self.scaling, size))[0]

    def _with_gaps(self, count: int, notes: tuple[Note, ...]) -> Solution[Factors]:
        bayesian, checkpoint, thin_notes = self.choose_prior(count + 1)
        self.passes.reroute(self._gap_routes(count, bayesian)[1])
        start = checkpoint.once("start", partial(self._first_start, count, bayesian, checkpoint))
        better, start_notes = checkpoint.once("restarts", partial(self._restart, start, bayesian))
        if better is not None:
            start = better
            checkpoint = checkpoint.scoped("restarted")
        tol = self.sweep_tolerance(start, bayesian or self.is_large)
        if self.em_settings.dynamics and self.is_large:  # this fit is then only a start
            tol = max(tol, ROUGH * self._width)
        notes = (*notes, *thin_notes, *start_notes)
        if self.first.removal is None:
            return self.climb(self._em(bayesian), start, tol, checkpoint, notes)
        baseline = self._fit_baseline(start, bayesian, checkpoint)
        refitted = replace(self, first=self._subtract(baseline))
        found = refitted.climb(self._em(bayesian, baseline), baseline.model, tol, checkpoint.scoped("anomalies"), notes)
        return replace(found, baseline=baseline)

    def _fit_baseline(self, start: Factors, bayesian: bool, checkpoint: Checkpoint) -> BaselineFit:
        """Take turns between the baseline, given the factors, and a step of EM, until the baseline settles."""
        assert self.first.removal is not None
        given = self.first.removal.design
        design = replace(given, base=None)
        route = self.passes.route
        needs = with_baseline_equations(route.needs[-1], self._width, design)
        self.passes.reroute(replace(route, needs=(*route.needs, needs)))

        def refitted(model: Factors, before: Array, changes: Array) -> BaselineFit:
            kernel = partial(baselines.equations, replace(model), self.scaling, design, self.passes.compiled)
            return baselines.maximize(self.passes.blocks.reduce(kernel, needs, "baseline"), model, before, changes)

        def step(fit: BaselineFit) -> BaselineFit:
            self._subtract(fit)
            em = self._em(bayesian, fit)
            return refitted(em.maximize(em.expect(fit.model), fit.model), fit.coefficients, fit.changes)

        least_squares = self.first.removal.baseline.coefficients[:, self.scaling.columns] * self.scaling.gain
        # The sampling error of a baseline, in deviations of the noise, is about the root of its terms over the rows.
        settled = BASELINE_SETTLED * (design.size / self.first.moments.size) ** 0.5
        fit = checkpoint.iterate(
            "baseline",
            partial(refitted, start, least_squares, np.zeros(0)),
            step,
            lambda fit: (len(fit.changes) > 2 and fit.changes[-1] < settled) or len(fit.changes) >= MOST_BASELINE_STEPS,
        )
        if given.base is None:
            return fit
        # A base period's climatology differs from the whole record's by that of the anomalies there, seen or not.
        self._subtract(fit)
        kernel = partial(baselines.filled_equations, replace(fit.model), self.scaling, given, self.passes.compiled)
        shift = self.passes.blocks.reduce(kernel, needs, "base period").solve(given.harmonics).values
        return replace(fit, coefficients=fit.coefficients + np.nan_to_num(shift))

    def _subtract(self, fit: BaselineFit) -> FirstPass:
        """Have the sweeps from here on see the anomalies from a baseline. A level that was never seen stays unknown."""
        removal = self.first.removal
        assert removal is not None
        values = removal.coefficients.values.copy()
        values[:, self.scaling.columns] = fit.coefficients / self.scaling.gain + 0 * values[:, self.scaling.columns]
        first = self.first.with_baseline(values)
        self.passes.subtract(first.baseline)
        return first

    def _gap_routes(self, count: int, bayesian: bool) -> list[Route]:
        item = 4 if self._in_float32 else FLOAT
        return gap_routes(self.passes.shape, count, bayesian, self._width, item)

    def _first_start(self, count: int, bayesian: bool, checkpoint: Checkpoint) -> Factors:
        if self.em_settings.initial is not None:
            given = self.em_settings.initial.rescaled(self.scaling, self.noise_model, self.floor)
            return given.padded(count, self.passes.seeded(1))
        roomy, lean = self._gap_routes(count, bayesian)
        surplus = min(surplus_factors(count), min(self._width, self.first.moments.size) - 2 - count)
        if bayesian or surplus < 1 or not self.passes.fits(roomy) or not self._has_poor_optima():
            return self._start_with_gaps(count)
        # Spare factors give groups of features that disagree a way round, and are then dropped.
        self.passes.reroute(roomy)
        guess = partial(self._start_with_gaps, count + surplus)
        climb = self._em().run(guess, ROUGH * self._width, 25, checkpoint.scoped("spare"))
        self.passes.reroute(lean)
        return climb.proposal.leading(count)

    def _has_poor_optima(self) -> bool:
        """Whether the gaps are heavy and, in large data, also patchy."""
        if self.first.features.coverage[self.scaling.columns].mean() >= 1 - HEAVY_GAPS:
            return False
        return not self.is_large or self._sample.observed is None or is_patchy(self._sample.observed)

    def _restart(self, start: Factors, bayesian: bool) -> tuple[Factors | None, tuple[Note, ...]]:
        """A better start than the first, if there is one, and what the sample says about the gaps."""
        n_init = self.em_settings.n_init
        missing = 1 - self.first.features.coverage[self.scaling.columns].mean()
        if self.is_large and missing < FEW_GAPS and not n_init:
            return None, ()
        rows = self._sample
        count = start.loadings.shape[2]
        whole = len(rows) == self.first.moments.size
        if unlinked := unlinked_note(rows, self.scaling.columns, whole):
            return None, unlinked
        if not n_init and len(rows) < (4 if whole else AMPLE_ROWS) * (count + 1):  # too few to tell starts apart
            return None, ()
        seen = len(rows) if rows.observed is None else rows.observed.sum(axis=0).min()
        thin_sample = not whole and seen < AMPLE_ROWS * (count + 1)
        objective = (self.noise_model, self.floor, bayesian or thin_sample)
        restarts = Restarts(rows, count, *objective, self.passes.seeded(3), self.passes.compiled)
        if not n_init and whole and self.passes.matrix.edit is not None:  # one of a selection's many small fits
            given = self.em_settings.initial
            return None if given and given.model.count >= count else restarts.realigned(start), ()
        better, notes = restarts.improve(start, n_init, self.stopping.max_iter)
        # A posterior from a sample is far wider than that from all the rows.
        return better and replace(better, uncertainty=None), notes

    def _start_from(self, spectrum: Spectrum) -> Factors:
        """PPCA's solution, kept away from zero loadings and zero noise, which EM could never leave."""
        noise = max(spectrum.isotropic()[1], float(np.min(self.floor)))
        loadings = spectrum.vectors.T * np.sqrt(np.maximum(spectrum.values - noise, 1e-3 * noise))
        if not self._diagonal:
            return Factors.one_cluster(loadings, noise)
        unexplained = self.first.variance(self.scaling) - (loadings**2).sum(axis=1)
        return Factors.one_cluster(loadings, np.maximum(unexplained, np.maximum(0.1 * noise, self.floor)))

    def _start_with_gaps(self, count: int) -> Factors:
        """From the covariance with gaps set to the mean, corrected for the shrinkage that this causes."""
        variance = self.first.variance(self.scaling)
        coverage = self.first.features.coverage[self.scaling.columns]
        boost = 1 / np.maximum(coverage, coverage.mean() / 2)
        boosted = replace(self.scaling, gain=self.scaling.gain * boost)
        excess = variance * (coverage * boost**2 - 1)  # of each boosted feature's variance over its own
        if not isinstance(self.passes.route.form, Covariance):
            return self._start_from_pairs(*self._rough_pairs(boosted, excess, count))
        kernel = partial(_filled_gram, boosted)
        (gram,) = self.passes.blocks.reduce(kernel, replace(self.passes.route.needs[0], thin=0), "covariance").terms
        covariance = gram / self.first.moments.weight - np.diag(excess)
        start = self._start_from_pairs(*leading_eigenpairs(covariance, count))
        if not self._diagonal or np.linalg.eigvalsh(covariance)[0] <= 0:
            return start
        model = fit_profile(covariance, count, np.maximum(self.floor, 0.01 * start.noise.min()), 1e-7).model
        return model if np.linalg.norm(model.loadings[0], axis=0).all() else start

    def _rough_pairs(self, boosted: Scaling, excess: Array, count: int) -> tuple[Array, Array]:
        product = streamed_product(self.first, self.passes.blocks, boosted)
        krylov = Krylov(lambda block, in_float32: product(block, in_float32) - block * excess, count, 1e-2)
        shape = (krylov_width(count, self._width), self._width)
        search = krylov.run(
            lambda: self.passes.seeded(1).standard_normal(shape), self._in_float32, START_SWEEPS, self.passes.checkpoint
        )
        return search.values[:count], search.vectors(count)

    def _start_from_pairs(self, values: Array, vectors: Array) -> Factors:
        variance = self.first.variance(self.scaling)
        rest = max(variance.sum() - values.sum(), 0.01 * np.median(variance) * (self._width - len(values)))
        return self._start_from(Spectrum(np.maximum(values, np.min(self.floor)), vectors, rest))


def counting_baseline(
    expect: Callable[[Factors], Expectations], baseline: BaselineFit | None, weight: float
) -> Callable[[Factors], Expectations]:
    """An E-step that adds back the noise which a baseline absorbs where it is fitted to only some of the rows."""
    if baseline is None:
        return expect
    absorbed = baselines.lost_freedom(baseline, weight) * baseline.model.noise

    def corrected(model: Factors) -> Expectations:
        found = expect(model)
        likelihood = found.log_likelihood - float((absorbed / model.noise).sum()) / 2
        return replace(found, log_likelihood=likelihood, squares=found.squares + absorbed)

    return corrected


def _filled_gram(scaling: Scaling, panel: AnyPanel) -> Sums:
    rows = scaled_rows(scaling, panel)
    values = rows.values if panel.weights is None else rows.values * np.sqrt(rows.weights)[:, None]
    return Sums((values.T @ values,))


def by_products(first: FirstPass, passes: Passes, scaling: Scaling) -> Callable[[Factors], Expectations]:
    """An E-step for one cluster of complete rows. It is one product with their covariance, so sparse rows stay so."""
    multiply = streamed_product(first, passes.blocks, scaling)
    by_rows = streamed(passes.blocks, scaling, gaps=False)

    @cache
    def variance() -> Array:
        if not use_float32(passes.matrix):
            return first.variance(scaling)
        # A small noise variance is the difference of this and what the products explain, so it needs all its digits.
        kernel = Survey(None, first.treatment.missing, first.treatment.weights == 0)
        moments = passes.blocks.reduce(kernel, Marginals.needs(passes.shape), "variances")
        return moments.squares[scaling.columns] * scaling.gain**2 / first.moments.weight

    def expect(model: Factors) -> Expectations:
        if replace(model).signal_to_noise > EXPANDED_SIGNAL_TO:
            return by_rows(model)
        return expect_from_covariance(
            replace(model), lambda rows: multiply(rows, False), variance(), first.moments.weight
        )

    return expect
