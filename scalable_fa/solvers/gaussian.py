"""One linear Gaussian model by EM, for PPCA and for factor analysis: its start, and its climb."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from scalable_fa.algebra.em import NOISE_MODELS
from scalable_fa.algebra.gaussian import Factors
from scalable_fa.algebra.moments import Sums
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.panel import Panel, Scaling
from scalable_fa.algebra.spectrum import Spectrum, leading_eigenpairs
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.components import Components, cut_to_rank, require_integer
from scalable_fa.solvers.costs import krylov_width
from scalable_fa.solvers.em import EM, Climb, streamed
from scalable_fa.solvers.krylov import Krylov, streamed_product
from scalable_fa.solvers.passes import FirstPass, Passes
from scalable_fa.solvers.problem import Solution, Stopping
from scalable_fa.solvers.profile import fit_profile
from scalable_fa.solvers.routes import gap_routes, surplus_factors
from scalable_fa.solvers.spectrum import by_krylov

HEAVY_GAPS = 0.5  # the share of entries missing beyond which EM has poor local optima
MOST_BY_DEFAULT_TO = 64  # features for which, with gaps, None means as many components as they allow


def solution_of(
    climb: Climb, scaling: Scaling, first: FirstPass, solver: str, notes: tuple[Note, ...] = ()
) -> Solution[Factors]:
    """The end of a climb as a solution."""
    return Solution(climb.model, scaling, first, solver, len(climb.history), climb.converged, notes, climb.history)


@dataclass(frozen=True)
class GaussianEM:
    """EM for one cluster of the scaled rows. `noise_model` is a key of `NOISE_MODELS`, and `floor` bounds the noise."""

    first: FirstPass
    passes: Passes
    scaling: Scaling
    noise_model: str
    floor: float
    stopping: Stopping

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
        found = by_krylov(first, self.passes, self.scaling, count, rough)
        return self.solve_from(found.spectrum, (*notes, *found.notes))

    def solve_from(self, spectrum: Spectrum, notes: tuple[Note, ...]) -> Solution[Factors]:
        """Climb on complete data, from its leading eigenpairs."""
        # A row's likelihood is a sum over its features, so a gain means less the more of them there are.
        tol = self.stopping.tolerance(1e-10 * max(self._width, 10))
        start = partial(self._start_from, spectrum)
        climb = self._em().run(start, tol, self.stopping.max_iter, self.passes.checkpoint)
        return solution_of(climb, self.scaling, self.first, "em", notes)

    @property
    def _width(self) -> int:
        return len(self.scaling.columns)

    @property
    def _diagonal(self) -> bool:
        return not NOISE_MODELS[self.noise_model].same_for_features

    def _em(self) -> EM:
        expect = streamed(self.passes.blocks, self.scaling, self.first.features.gaps)
        return EM(expect, self.first.moments.weight, self.noise_model, self.floor)

    def _with_gaps(self, count: int, notes: tuple[Note, ...]) -> Solution[Factors]:
        roomy, lean = gap_routes(self.passes.shape, count)
        heavy = self.first.features.coverage[self.scaling.columns].mean() < 1 - HEAVY_GAPS
        surplus = 0
        if heavy and self.passes.fits(roomy):
            surplus = max(0, min(surplus_factors(count), min(self._width, self.first.moments.size) - 2 - count))
        self.passes.reroute(roomy if surplus else lean)
        start = partial(self._start_with_spares, count, surplus) if surplus else partial(self._start_with_gaps, count)
        tol = self.stopping.tolerance(1e-8 * max(self._width, 10))
        climb = self._em().run(start, tol, self.stopping.max_iter, self.passes.checkpoint)
        return solution_of(climb, self.scaling, self.first, "em", notes)

    def _start_from(self, spectrum: Spectrum) -> Factors:
        """PPCA's solution, kept away from zero loadings and zero noise, which EM could never leave."""
        noise = max(spectrum.isotropic()[1], self.floor)
        loadings = spectrum.vectors.T * np.sqrt(np.maximum(spectrum.values - noise, 1e-3 * noise))
        if not self._diagonal:
            return Factors.single(loadings, noise)
        unexplained = self.first.variance(self.scaling) - (loadings**2).sum(axis=1)
        return Factors.single(loadings, np.maximum(unexplained, max(0.1 * noise, self.floor)))

    def _start_with_spares(self, count: int, surplus: int) -> Factors:
        """Where rows overlap little, as under clouds, distant features can settle on factors that disagree.

        Spare factors give them a way round, and are then dropped.
        """
        guess = partial(self._start_with_gaps, count + surplus)
        rough = self._em().run(guess, 1e-3 * self._width, 25, self.passes.checkpoint.scoped("spare")).proposal
        rough = rough.canonical(np.ones(self._width))
        return replace(rough, loadings=rough.loadings[..., :count])

    def _start_with_gaps(self, count: int) -> Factors:
        """From the covariance with gaps set to the mean, corrected for the shrinkage that this causes."""
        variance = self.first.variance(self.scaling)
        coverage = self.first.features.coverage[self.scaling.columns]
        boost = 1 / np.maximum(coverage, coverage.mean() / 2)
        boosted = replace(self.scaling, gain=self.scaling.gain * boost)
        excess = variance * (coverage * boost**2 - 1)  # of each boosted feature's variance over its own
        if self.passes.route.form != "gram":
            return self._start_from_pairs(*self._rough_pairs(boosted, excess, count))
        kernel = partial(_filled_gram, boosted)
        (gram,) = self.passes.blocks.reduce(kernel, self.passes.route.needs[0], "covariance").terms
        covariance = gram / self.first.moments.weight - np.diag(excess)
        start = self._start_from_pairs(*leading_eigenpairs(covariance, count))
        if not self._diagonal or np.linalg.eigvalsh(covariance)[0] <= 0:
            return start
        model = fit_profile(covariance, count, max(self.floor, 0.01 * start.noise.min()), 1e-7).model
        return model if np.linalg.norm(model.loadings[0], axis=0).all() else start

    def _rough_pairs(self, boosted: Scaling, excess: Array, count: int) -> tuple[Array, Array]:
        product = streamed_product(self.passes.blocks, boosted, self.first.moments.weight, count)
        krylov = Krylov(lambda block, in_float32: product(block, in_float32) - block * excess, count, 1e-2)
        shape = (krylov_width(count, self._width), self._width)
        search = krylov.run(lambda: self.passes.seeded(1).standard_normal(shape), False, 4, self.passes.checkpoint)
        return search.values[:count], search.vectors(count)

    def _start_from_pairs(self, values: Array, vectors: Array) -> Factors:
        variance = self.first.variance(self.scaling)
        rest = max(variance.sum() - values.sum(), 0.01 * np.median(variance) * (self._width - len(values)))
        return self._start_from(Spectrum(np.maximum(values, self.floor), vectors, rest))


def _filled_gram(scaling: Scaling, panel: Panel) -> Sums:
    rows = scaling.rows(panel.weighted())[0]
    values = rows.values if panel.weights is None else rows.values * np.sqrt(rows.weights)[:, None]
    return Sums((values.T @ values,))
