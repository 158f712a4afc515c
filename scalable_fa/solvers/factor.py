"""Factor analysis by maximum likelihood, on the correlation scale, and its test of fit."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.special

from scalable_fa.algebra.latent.em import Climb
from scalable_fa.algebra.latent.floors import nearly_constant_floor
from scalable_fa.algebra.latent.gaussian import LOG_TWO_PI, Factors
from scalable_fa.algebra.moments.scatter import Gram, well_conditioned
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.statistics.dimension import (
    Likelihood,
    factor_dof,
    ledermann_bound,
    loading_parameters,
    rows_for_size,
)
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.components import require_integer
from scalable_fa.solvers.em.dynamics import with_dynamic_sweeps, with_dynamics
from scalable_fa.solvers.em.fit import solution_of
from scalable_fa.solvers.em.one_cluster import GaussianEM, bayesian_route
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Covariance, RandomSketch
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Solution, Stopping
from scalable_fa.solvers.profile import fit_profile
from scalable_fa.solvers.routes import SMALL_GRAM_TO, diagonal_routes, em_route, spectral_forms, spectral_route
from scalable_fa.solvers.size_rules import SizedProblem
from scalable_fa.solvers.spectrum.eigenpairs import leading_spectrum
from scalable_fa.solvers.spectrum.rank import dependence_notes

PATIENCE = 3  # sizes past the best so far that BIC tries
MOST_SHIFT = 1.5  # deviations of the chi-square that an allowance for memory may move it, if it is to give a p-value


@dataclass(frozen=True)
class FactorProblem(SizedProblem):
    """Loadings, and a noise variance for each feature that is at least `floor` of its variance."""

    solver: str = "auto"
    floor: float = 1e-6

    @property
    def depends_on_scale(self) -> bool:
        return False

    def routes(self, shape: Shape) -> list[Route]:
        return [with_dynamic_sweeps(route, self, shape) for route in self._static_routes(shape)]

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[Factors]:
        static = super().solve(first, passes)
        return with_dynamics(self, static, passes, "shared", self._floors(first, static.scaling))

    def _static_routes(self, shape: Shape) -> list[Route]:
        if self.em_settings.insists_on_bayes:
            return [bayesian_route(self, self.solver, shape)]
        if self.solver == "em":
            count = require_integer(self.n_components, 'of solver="em"')
            # The chi-square test needs the correlation matrix, so the first pass sums it where it is small.
            small = shape[1] <= min(SMALL_GRAM_TO, shape[0])
            from_sketch = em_route(RandomSketch, shape, count)
            return [em_route(Covariance, shape, count), from_sketch] if small else [from_sketch]
        if self.solver == "profile":
            return [spectral_route(Covariance, shape, self.n_components, chosen=True).named("profile")]
        if self.n_components in ("bic", "minka") and Covariance not in spectral_forms(shape, None):
            require_integer(self.n_components, "on wide data")
        return diagonal_routes(shape, self.n_components)

    def solve_directly(self, first: FirstPass, passes: Passes | None) -> Solution[Factors]:
        if self.solver == "profile":
            first.moments.refuse_gaps('solver="profile"', first.features.present)
        scaling = first.features.correlation()
        routed_to_em = passes is not None and passes.route.solver == "em"
        if first.features.gaps or routed_to_em or self.em_settings.insists_on_bayes:
            return self._by_em(first, require_passes(passes), scaling)
        return self._by_profile(first, scaling)

    def _by_em(self, first: FirstPass, passes: Passes, scaling: Scaling) -> Solution[Factors]:
        em = GaussianEM(first, passes, scaling, "shared", self._floors(first, scaling), self.stopping, self.em_settings)
        if first.features.gaps or not first.moments.is_exact:
            return em.solve(self.n_components, min(first.moments.size - 2, ledermann_bound(len(scaling.columns))))
        if self.n_components in ("bic", "minka"):
            require_integer(self.n_components, "on wide data")
        found = leading_spectrum(first, None, scaling, self.n_components, self.stopping)
        count = self._size(len(found.spectrum.values), len(scaling.columns))
        return em.solve_from(found.spectrum.leading(count), found.notes)

    def _by_profile(self, first: FirstPass, scaling: Scaling) -> Solution[Factors]:
        wanted = None if self.n_components == "bic" else self.n_components
        notes: tuple[Note, ...] = ()
        if wanted == "minka":
            wanted, notes = self._minka(first, scaling)
        found = leading_spectrum(first, None, scaling, wanted, self.stopping)
        count = self._size(len(found.spectrum.values), len(scaling.columns))
        correlation = first.covariance(scaling).gram
        if self.n_components == "bic":
            rows = rows_for_size(first.moments.counted_rows, len(correlation), first.moments.memory)
            climb = self._least_bic(correlation, count, self._floors(first, scaling), rows)
            notes = dependence_notes(found.spectrum, climb.model.loadings.shape[2], scaling, first)
        else:
            climb = self._profile(correlation, count, self._floors(first, scaling))
        return solution_of(climb, scaling, first, "profile", (*notes, *found.notes))

    def _size(self, found: int, width: int) -> int:
        """The components found in the spectrum; but of a whole spectrum, no more than the features can identify."""
        if self.n_components in (None, "bic"):
            return max(1, min(found - 1, ledermann_bound(width)))
        return found

    def _floors(self, first: FirstPass, scaling: Scaling) -> Array:
        """The least noise of each scaled feature."""
        return np.clip(nearly_constant_floor(first.raw)[scaling.columns] * scaling.gain**2, self.floor, 1)

    def _profile(self, correlation: Array, count: int, floors: Array) -> Climb:
        tol = self.stopping.tolerance(1e-9)
        return fit_profile(correlation, count, floors, tol, self.stopping.max_iter, self.em_settings.n_init)

    def _least_bic(self, correlation: Array, most: int, floors: Array, weight: float) -> Climb:
        climbs = []
        criteria = []
        for size in range(1, most + 1):
            climbs.append(self._profile(correlation, size, floors))
            total = weight * climbs[-1].history[-1]
            criteria.append(Likelihood(total, weight, loading_parameters(len(correlation), size)).bic)
            if size - np.argmin(criteria) > PATIENCE:
                break
        return climbs[np.argmin(criteria)]

    def _minka(self, first: FirstPass, scaling: Scaling) -> tuple[int, tuple[Note, ...]]:
        """Minka's rule assumes equal noise, so it is applied to features divided by a pilot fit's noise."""
        pilot = FactorProblem("bic", Stopping(), floor=max(self.floor, 1e-3)).solve(first, None)
        levelled = replace(scaling, gain=scaling.gain / np.sqrt(pilot.parameters.noise[0]))
        found = leading_spectrum(first, None, levelled, "minka", Stopping())
        return len(found.spectrum.values), (*pilot.notes, *found.notes)


def chi_square_test(solution: Solution[Factors]) -> tuple[float, int, float]:
    """The statistic, degrees of freedom and p-value against an unrestricted covariance; NaN where there is no test.

    The correction is that of Bartlett (1950), Tests of significance in factor analysis, Br. J. Psychol. Stat. Sect. 3.
    Rows count as the independent ones that their noise is worth. That is an estimate, so where much rests on it
    there is no p-value.
    """
    first = solution.first
    _, width, count = solution.parameters.loadings.shape
    weight = first.moments.effective_rows("noise")
    dof = factor_dof(width, count)
    if solution.parameters.dynamics is not None:  # the likelihood is then that of the whole series
        return np.nan, dof, np.nan
    if dof < 0 or weight <= width or first.features.gaps or not isinstance(first.moments.scatter, Gram):
        return np.nan, dof, np.nan
    correlation = first.covariance(solution.scaling).gram
    if not well_conditioned(correlation, 1e-13):
        return np.nan, dof, np.nan
    assert solution.history is not None
    discrepancy = -2 * float(solution.history[-1]) - width * (LOG_TWO_PI + 1) - np.linalg.slogdet(correlation)[1]
    statistic = float(max(discrepancy, 0) * (weight - 1 - (2 * width + 5) / 6 - 2 * count / 3))
    shift = (1 - weight / first.moments.counted_rows) * np.sqrt(dof / 2)
    return statistic, dof, float(scipy.special.chdtrc(dof, statistic)) if dof and shift < MOST_SHIFT else np.nan
