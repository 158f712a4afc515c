"""A mixture of factor analysers: starts are tried on a sample, and EM runs over all rows from the best.

Ghahramani and Hinton (1996), The EM algorithm for mixtures of factor analyzers, report CRG-TR-96-1, Toronto.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from scalable_fa.algebra.latent.em import NOISE_MODELS
from scalable_fa.algebra.latent.floors import mixture_floor, nearly_constant_floor
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Panel, Scaling, select_columns
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import BASELINE
from scalable_fa.engine.budget.resources import Resources, give_back_memory
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.solvers.em.driver import EM, WINDOW, float32_limit, in_memory, streamed
from scalable_fa.solvers.em.fit import EMFit
from scalable_fa.solvers.em.mixture_starts import MixtureStarts
from scalable_fa.solvers.em.one_cluster import GaussianEM
from scalable_fa.solvers.em.starts import unlinked_note
from scalable_fa.solvers.first_pass.by_rows import SAMPLE, Kernel
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Marginals
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.plan.em_costs import em_needs, em_saving, parameter_bytes
from scalable_fa.solvers.plan.precision import use_float32
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import EMSettings, Problem, Solution, Stopping
from scalable_fa.solvers.routes import EM_SWEEPS
from scalable_fa.solvers.samples import choose_rows, choose_within_labels, draw_usable, in_order, pick
from scalable_fa.solvers.spectrum.rank import cut_to_rank

MOST_SPANNED = 20  # factors of the one analyser that fits a baseline through gaps
SAMPLE_COPIES = 6  # held at once while starts are tried
START_COPIES = 4  # of the parameters, held while one start is made
# By chance alone, P parameters that are fitted to N rows gain P / 2 N in each row's log-likelihood. On large data,
# these shares of that are negligible: for the last few steps over all rows, and for one step on the sample.
LAST_GAIN = 0.05
LAST_TRIAL_GAIN = 0.04
NO_TRIALS = (
    "The memory budget has no room to try several starts, so EM began from one partition of the rows. Raise the budget "
    "to have n_init starts compared, or pass n_init=1."
)


class Effort(NamedTuple):
    """What a fit has room for: `trials` of EM on the sample, and the past steps by which it is `accelerated`."""

    trials: bool
    accelerated: bool


EFFORTS = (Effort(True, True), Effort(False, True), Effort(False, False))  # the first that fits the budget is taken


class Prepared(NamedTuple):
    """What the sample of rows settles. `pending` holds the function that makes the start, and with it the sample."""

    fit: EMFit
    em: EM
    pending: list[Callable[[], Factors]]
    tol: float
    checkpoint: Checkpoint
    notes: tuple[Note, ...]
    heywood_below: Array


@dataclass(frozen=True)
class MixtureProblem(Problem):
    """Several linear Gaussian clusters. It starts from `labels` for the rows, from a given model, or by itself."""

    n_components: int
    clusters: int
    noise_model: str
    n_init: int
    floor: float
    labels: Array | None = None
    initial_covers_all: bool = False  # whether it is an error if the given model lacks a feature

    @property
    def depends_on_scale(self) -> bool:
        return NOISE_MODELS[self.noise_model].same_for_features

    def routes(self, shape: Shape) -> list[Route]:
        return [self._route(shape, False, self.em_settings.insists_on_bayes, effort) for effort in EFFORTS]

    def gap_routes(self, shape: Shape, missing: str) -> list[Route]:
        return [self._route(shape, True, bool(self.em_settings.bayesian), effort) for effort in EFFORTS]

    def _route(self, shape: Shape, gaps: bool, bayesian: bool, effort: Effort) -> Route:
        rows, width = shape
        if self.clusters > rows:
            raise ValueError(f"n_clusters={self.clusters} is more than the {rows} rows of the input.")
        size = (width, self.n_components, self.clusters)
        climb = em_needs(*size, gaps, bayesian=bayesian, accelerated=effort.accelerated)
        sample = SAMPLE_COPIES * FLOAT * self.sample_size(shape) * width
        needs: tuple[Needs, ...]
        if effort.trials:
            trials = 4 * self.n_init * em_needs(*size, gaps=bayesian).statistic
            needs = (replace(climb, solver=climb.solver + sample + trials),)
        else:  # the sample is let go before the first sweep of EM
            start = START_COPIES * parameter_bytes(*size)
            needs = (replace(Marginals.needs(shape), solver=sample + start, between=sample // 3 + start), climb)
        saving = EM_SWEEPS * em_saving(shape, self.n_components, self.clusters) if gaps else 0
        return Route("em", Marginals(), (Marginals.needs(shape), *needs), EM_SWEEPS, self.n_components, saving=saving)

    def _effort(self, passes: Passes, gaps: bool, bayesian: bool) -> Effort:
        """The most that the budget allows, now that the first pass has told of any gaps."""
        routes = {effort: self._route(passes.shape, gaps, bayesian, effort) for effort in EFFORTS}
        effort = next((effort for effort in EFFORTS if passes.fits(routes[effort])), EFFORTS[-1])
        if gaps:
            passes.reroute(routes[effort])
        return effort

    def sample_size(self, shape: Shape) -> int:
        """Enough rows to place every cluster's plane, within a third of the budget; or fewer, if it must be."""
        rows, width = shape
        each = self.clusters * (self.n_components + 2)
        row = SAMPLE_COPIES * FLOAT * width
        room = Resources.find(local=True).memory - BASELINE
        beside_start = (room - (START_COPIES + 1) * parameter_bytes(width, self.n_components, self.clusters)) // row
        least = min(5 * each, 3 * beside_start // 4)
        return min(rows, max(min(max(4000, 60 * each), room // (3 * row)), least, 2 * self.clusters))

    def extra_kernels(self, passes: Passes) -> dict[str, Kernel]:
        size = self.sample_size(passes.shape)
        if self.labels is None:
            chosen = choose_rows(passes.shape[0], size, passes.seeded(2))
        else:
            chosen = choose_within_labels(self.labels, size, passes.seeded(2))
        return {SAMPLE: partial(pick, chosen)}

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[Factors]:
        passes = require_passes(passes)
        first = self._with_baseline_through_gaps(first, passes)
        fit, em, pending, tol, checkpoint, notes, heywood_below = self._prepare(first, passes)
        if checkpoint.has("start"):
            pending.clear()
        solution = fit.climb(em, partial(_make_start, pending), tol, checkpoint, notes)
        collapsed = np.any(solution.parameters.noise < heywood_below, axis=0)
        return replace(solution, notes=(*notes, *_heywood_notes(fit.scaling.columns[collapsed])))

    def _with_baseline_through_gaps(self, first: FirstPass, passes: Passes) -> FirstPass:
        """Where there are gaps, fit any climatology and trend anew, by one factor analyser that spans the clusters."""
        scaling = first.features.correlation()
        spanned = self.clusters * (self.n_components + 1) - 1
        count = min(spanned, MOST_SPANNED, len(scaling.columns) // 2, first.moments.size // 4)
        before = first.baseline
        if before is None or not first.features.gaps or not count:
            return first
        route, checkpoint = passes.route, passes.checkpoint
        passes.checkpoint = checkpoint.scoped("baseline")
        em = GaussianEM(first, passes, scaling, "shared", 1e-4, Stopping(), EMSettings(n_init=1))
        first = em.solve(count, count).first
        passes.checkpoint = checkpoint
        passes.reroute(route)
        assert first.baseline is not None
        change = replace(before, coefficients=first.baseline.coefficients - before.coefficients)
        first.extras[SAMPLE] = change.remove(first.extras[SAMPLE])
        return first

    def _prepare(self, first: FirstPass, passes: Passes) -> Prepared:
        features = first.features
        scaling = features.isotropic(features.varying) if self.depends_on_scale else features.correlation()
        width = len(scaling.columns)
        count, notes = cut_to_rank(self.n_components, width, first)
        sample = self._sample(first, passes, scaling)
        rows, usable = scaling.rows(sample)
        values = select_columns(sample.values[usable], scaling.columns)
        discrete, least = self._floors(first, scaling, values, rows.weights)
        floor = np.maximum(discrete, least)
        fit = EMFit(first, passes, scaling, self.noise_model, floor, self.stopping, self.em_settings)
        parameters = self.clusters * (count + 1)
        bayesian, checkpoint, thin_notes = fit.choose_prior(parameters)
        given = self.em_settings.initial
        if self.initial_covers_all and given and not given.covers(scaling.columns).all():
            raise ValueError(
                "init was fitted without some of this data's features, which were masked or constant there."
            )
        effort = self._effort(passes, features.gaps, bayesian)
        whole = len(rows) == first.moments.size
        self._check_distinct(values, whole)
        held = whole and effort.trials
        by_chance = parameters * width / 2 if fit.is_large and self.clusters > 1 else 0
        tol = fit.tolerance(self._default_tolerance(held, width), parameters, coarse=bayesian)
        counted = max(first.moments.weight, first.moments.size)
        negligible = LAST_GAIN * by_chance / counted if self.stopping.tol is None else 0
        least_gain = 0 if whole else LAST_TRIAL_GAIN * by_chance / len(rows)
        gains = (least_gain, max(tol, negligible / WINDOW))
        float32 = use_float32(passes.matrix, scaling.gain)
        trial_limit, limit = (float32_limit(gain, width) if float32 else 0 for gain in gains)
        objective = (self.noise_model, floor, passes.blocks.schedule.threads, bayesian)
        starts = MixtureStarts(rows, whole, self.clusters, count, *objective, least_gain, trial_limit, passes.compiled)
        labels = None if self.labels is None else self.labels[sample.index[usable]]

        def start() -> Factors:
            generator = passes.seeded(3)
            if labels is not None:
                return starts.given(labels, self.n_init, generator) if effort.trials else starts.from_labels(labels)
            if given is not None:
                return given.rescaled(scaling, self.noise_model, floor).padded(count, generator)
            return starts.best(self.n_init, generator) if effort.trials else starts.untried(generator)

        if held:
            expect = in_memory(rows, limit, passes.compiled)
        else:
            expect = streamed(passes.blocks, scaling, features.gaps, limit, passes.compiled, effort.accelerated)
        notes = (*notes, *thin_notes, *unlinked_note(rows, scaling.columns, whole))
        if not effort.trials and self.n_init > 1 and given is None:
            notes = (*notes, Note(NO_TRIALS))
        em = replace(fit.driver(expect, bayesian), accelerated=effort.accelerated, negligible=negligible)
        return Prepared(fit, em, [start], tol, checkpoint, notes, np.where(least > discrete, 1.01 * least, 0))

    def _floors(self, first: FirstPass, scaling: Scaling, sample: Array, weights: Array) -> tuple[Array, Array]:
        """Two floors on the scaled features' noise: for those that take few values, and the user's, for all."""
        variance = first.features.variance[scaling.columns]
        discrete = nearly_constant_floor(first.raw)[scaling.columns]
        least = self.floor * variance
        if self.clusters > 1:
            repeating, least = mixture_floor(sample, weights, variance, self.floor)
            discrete = np.maximum(discrete, repeating)
        floors = np.stack([discrete, least]) * scaling.gain**2
        if self.depends_on_scale:  # the features share one noise
            floors[:] = floors.mean(axis=1, keepdims=True)
        return floors[0], floors[1]

    def _default_tolerance(self, in_memory: bool, width: int) -> float:
        """Steps in memory are cheap. Passes are not, and stop well within the parameters' sampling error."""
        if self.clusters == 1:
            return 1e-9
        return 1e-7 if in_memory else 1e-7 * max(width, 10)

    def _sample(self, first: FirstPass, passes: Passes, scaling: Scaling) -> Panel:
        """The first pass's sample; or, if most rows turn out to be empty or left out, a larger one."""
        rows = passes.shape[0]
        size = self.sample_size(passes.shape)
        picked = first.extras.pop(SAMPLE)  # so that it is not held to the end of the fit
        if self.labels is not None or 2 * first.moments.size >= rows or size == rows:
            return in_order(picked)
        return draw_usable(first, passes, scaling, size)

    def _check_distinct(self, rows: Array, whole: bool) -> None:
        distinct = len({hash(row.tobytes()) for row in rows})
        if distinct < self.clusters:
            where = "" if whole else f" among {len(rows)} drawn from across it"
            raise ValueError(
                f"n_clusters={self.clusters} is more than the input's {distinct} distinct rows{where}. Ask for fewer."
            )


def _make_start(pending: list[Callable[[], Factors]]) -> Factors:
    """The start, after which the sample and the scratch of many small fits are let go."""
    start = pending.pop()()
    give_back_memory()
    return start


def _heywood_notes(features: Array) -> list[Note]:
    text = (
        "Heywood case: a cluster's factors leave no noise above min_uniqueness in {features}. Try fewer clusters or "
        "factors, or drop features that nearly repeat others."
    )
    return [Note.about(features, text)] if len(features) else []
