"""A mixture of factor analysers: starts are tried on a sample, and EM runs over all rows from the best.

Ghahramani and Hinton (1996), The EM algorithm for mixtures of factor analyzers, report CRG-TR-96-1, Toronto.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from scalable_fa.algebra.latent.em import NOISE_MODELS
from scalable_fa.algebra.latent.floors import mixture_floor, nearly_constant_floor
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Panel, Scaling, select_columns
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import BASELINE
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.solvers.em.driver import in_memory, streamed
from scalable_fa.solvers.em.fit import EMFit
from scalable_fa.solvers.em.mixture_starts import MixtureStarts
from scalable_fa.solvers.em.starts import unlinked_note
from scalable_fa.solvers.first_pass.by_rows import SAMPLE, Kernel
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Marginals
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.plan.em_costs import em_needs
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Problem, Solution
from scalable_fa.solvers.routes import EM_SWEEPS
from scalable_fa.solvers.samples import choose_rows, choose_within_labels, draw_usable, in_order, pick
from scalable_fa.solvers.spectrum.rank import cut_to_rank

SAMPLE_COPIES = 6  # held at once while starts are tried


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
        return [self._route(shape, gaps=False, bayesian=self.em_settings.insists_on_bayes)]

    def gap_routes(self, shape: Shape, missing: str) -> list[Route]:
        return [self._route(shape, gaps=True, bayesian=bool(self.em_settings.bayesian))]

    def _route(self, shape: Shape, gaps: bool, bayesian: bool) -> Route:
        rows, width = shape
        if self.clusters > rows:
            raise ValueError(f"n_clusters={self.clusters} is more than the {rows} rows of the input.")
        needs = em_needs(width, self.n_components, self.clusters, gaps, bayesian=bayesian)
        sample = SAMPLE_COPIES * 8 * self.sample_size(shape) * width
        trials = 4 * self.n_init * em_needs(width, self.n_components, self.clusters, gaps=bayesian).statistic
        climb = replace(needs, solver=needs.solver + sample + trials)
        return Route("em", Marginals(), (Marginals.needs(shape), climb), EM_SWEEPS, count=self.n_components)

    def sample_size(self, shape: Shape) -> int:
        """Enough rows to place every cluster's plane, within a third of the budget."""
        each = self.clusters * (self.n_components + 2)
        room = (Resources.find(local=True).memory - BASELINE) // (3 * SAMPLE_COPIES * 8 * shape[1])
        return min(shape[0], max(min(max(4000, 60 * each), room), 5 * each))

    def extra_kernels(self, passes: Passes) -> dict[str, Kernel]:
        size = self.sample_size(passes.shape)
        if self.labels is None:
            chosen = choose_rows(passes.shape[0], size, passes.seeded(2))
        else:
            chosen = choose_within_labels(self.labels, size, passes.seeded(2))
        return {SAMPLE: partial(pick, chosen)}

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[Factors]:
        passes = require_passes(passes)
        features = first.features
        scaling = features.isotropic(features.varying) if self.depends_on_scale else features.correlation()
        count, notes = cut_to_rank(self.n_components, len(scaling.columns), first)
        sample = self._sample(first, passes, scaling)
        rows, usable = scaling.rows(sample)
        values = select_columns(sample.values[usable], scaling.columns)
        discrete, least = self._floors(first, scaling, values, rows.weights)
        floor = np.maximum(discrete, least)
        fit = EMFit(first, passes, scaling, self.noise_model, floor, self.stopping, self.em_settings)
        parameters = self.clusters * (count + 1)
        bayesian, checkpoint, thin_notes = fit.choose_prior(parameters)
        if (
            self.initial_covers_all
            and self.em_settings.initial
            and not self.em_settings.initial.covers(scaling.columns).all()
        ):
            raise ValueError(
                "init was fitted without some of this data's features, which were masked or constant there."
            )
        if features.gaps:
            passes.reroute(self._route(passes.shape, gaps=True, bayesian=bayesian))
        whole = len(rows) == first.moments.size
        self._check_distinct(values, whole)
        threads = passes.blocks.schedule.threads
        starts = MixtureStarts(rows, whole, self.clusters, count, self.noise_model, floor, threads, bayesian)

        def start() -> Factors:
            if self.labels is not None:
                return starts.given(self.labels[sample.index[usable]], self.n_init, passes.seeded(3))
            if (given := self.em_settings.initial) is not None:
                return given.rescaled(scaling, self.noise_model, floor).padded(count, passes.seeded(3))
            return starts.best(self.n_init, passes.seeded(3))

        expect = in_memory(rows) if whole else streamed(passes.blocks, scaling, features.gaps)
        tol = fit.tolerance(self._default_tolerance(whole, len(scaling.columns)), parameters, coarse=bayesian)
        notes = (*notes, *thin_notes, *unlinked_note(rows, scaling.columns, whole))
        solution = fit.climb(fit.driver(expect, bayesian), start, tol, checkpoint, notes)
        collapsed = np.any(solution.parameters.noise < 1.01 * least, axis=0) & (least > discrete)
        return replace(solution, notes=(*notes, *_heywood_notes(scaling.columns[collapsed])))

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
        if self.labels is not None or 2 * first.moments.size >= rows or size == rows:
            return in_order(first.extras[SAMPLE])
        return draw_usable(first, passes, scaling, size)

    def _check_distinct(self, rows: Array, whole: bool) -> None:
        distinct = len({hash(row.tobytes()) for row in rows})
        if distinct < self.clusters:
            where = "" if whole else f" among {len(rows)} drawn from across it"
            raise ValueError(
                f"n_clusters={self.clusters} is more than the input's {distinct} distinct rows{where}. Ask for fewer."
            )


def _heywood_notes(features: Array) -> list[Note]:
    text = (
        "Heywood case: a cluster's factors leave no noise above min_uniqueness in {features}. Try fewer clusters or "
        "factors, or drop features that nearly repeat others."
    )
    return [Note.about(features, text)] if len(features) else []
