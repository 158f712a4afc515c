"""The problems with equal noise in every feature: PCA and probabilistic PCA.

Tipping and Bishop (1999), Probabilistic principal component analysis, J. R. Statist. Soc. B 61.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.latent.bayes import prune_factors
from scalable_fa.algebra.latent.gaussian import LOG_TWO_PI, Factors
from scalable_fa.algebra.moments.scatter import Gram
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.spectrum import Spectrum
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.components import Components, require_integer
from scalable_fa.solvers.em.dynamics import with_dynamic_sweeps, with_dynamics
from scalable_fa.solvers.em.one_cluster import GaussianEM, bayesian_route
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import TSQR, Covariance, RandomSketch, SnapshotMethod
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.plan.route import Form, Route, Shape
from scalable_fa.solvers.problem import Problem, Solution
from scalable_fa.solvers.routes import em_route, for_anomalies, power_route, spectral_forms, spectral_route
from scalable_fa.solvers.size_rules import SizedProblem
from scalable_fa.solvers.spectrum.eigenpairs import leading_spectrum, search_spectrum

FORMS: dict[str, type[Form]] = {form.solver: form for form in (Covariance, TSQR, SnapshotMethod, RandomSketch)}
FORMS["em"] = RandomSketch
NOISE_FLOOR = 1e-10  # of the median variance


@dataclass(frozen=True)
class Axes:
    """PCA's parameters: a spectrum whose variances times `unit` are in the model's units, and the mean's `shift`."""

    spectrum: Spectrum
    unit: float
    shift: Array
    bayesian: bool = False

    @property
    def count(self) -> int:
        """The number of components."""
        return len(self.spectrum.values)


@dataclass(frozen=True)
class PCAProblem(SizedProblem):
    """The leading eigenpairs of the covariance; with gaps, of the covariance that PPCA finds."""

    solver: str

    def routes(self, shape: Shape) -> list[Route]:
        if self.solver == "auto":
            return [spectral_route(form, shape, self.n_components) for form in spectral_forms(shape, self.count)]
        form = FORMS[self.solver]
        if form is RandomSketch:
            count = require_integer(self.n_components, f'of solver="{self.solver}"')
            if self.solver == "em":
                return [power_route(shape, count)]
        return [spectral_route(form, shape, self.n_components, chosen=True)]

    def solve_directly(self, first: FirstPass, passes: Passes | None) -> Solution[Axes]:
        scaling = first.features.isotropic()
        unit = (first.features.gain[scaling.columns[0]] / scaling.gain[0]) ** 2
        if first.features.gaps:
            return self._through_ppca(first, passes, scaling, unit)
        found = search_spectrum(first, passes, scaling, self.n_components, self.stopping)
        if found.blurred and self.solver == "auto" and passes is not None:
            tsqr = spectral_route(TSQR, (first.moments.size, passes.shape[1]), None)
            tsqr = for_anomalies(tsqr, passes.shape, first.treatment.design)
            if passes.fits(tsqr):
                passes.reroute(tsqr)
                first = replace(FirstPass.of_rows(passes, first.treatment), extras=first.extras)
                found = search_spectrum(first, passes, scaling, self.n_components, self.stopping)
        found.check()
        of_summary = Covariance if isinstance(first.moments.scatter, Gram) else TSQR
        solver = of_summary.solver if passes is None else passes.route.solver
        axes = Axes(found.spectrum, unit, np.zeros(len(scaling.columns)))
        return Solution(axes, scaling, first, solver, found.iterations, found.converged, found.notes)

    def _through_ppca(self, first: FirstPass, passes: Passes | None, scaling: Scaling, unit: float) -> Solution[Axes]:
        if not first.treatment.center:
            raise ValueError(
                'center=False cannot marginalise missing values. Use missing="drop_rows" or "drop_features".'
            )
        width = len(scaling.columns)
        wanted = self.n_components if self.count is None else max(1, min(self.count, width - 1))
        ppca = _by_em(self, first, passes, scaling, wanted)
        loadings = ppca.parameters.loadings[0]
        noise = float(ppca.parameters.noise[0, 0])
        faded = _faded_notes(ppca.parameters) if ppca.parameters.uncertainty is not None else ()
        all_wanted = self.count is None or self.count >= width
        if all_wanted and loadings.shape[1] == width - 1:  # the last axis is what is left
            loadings = np.pad(loadings, ((0, 0), (0, 1)))
        singular, vectors = np.linalg.svd(loadings.T, full_matrices=False)[1:]
        spectrum = Spectrum(singular**2 + noise, vectors, noise * (width - len(singular)))
        axes = Axes(spectrum, unit, ppca.parameters.means[0], ppca.parameters.uncertainty is not None)
        return Solution(axes, scaling, ppca.first, "em", ppca.iterations, ppca.converged, (*ppca.notes, *faded))


def _faded_notes(model: Factors) -> tuple[Note, ...]:
    """A note if the prior has switched off some components, whose axes then mean nothing."""
    kept = prune_factors(model)[1]
    count = model.loadings.shape[2]
    text = (
        f"The observed values support only {kept} of the {count} components. The others have the noise's "
        "variance, and their directions are arbitrary. Ask for fewer."
    )
    return (Note(text),) if kept < count else ()


@dataclass(frozen=True)
class PPCAProblem(SizedProblem):
    """Loadings and one noise variance by maximum likelihood: in closed form from the spectrum, or by EM."""

    solver: str

    def most_components(self, width: int) -> int:
        return width - 1  # the noise needs a direction of its own

    def routes(self, shape: Shape) -> list[Route]:
        return [with_dynamic_sweeps(route, self, shape) for route in self._static_routes(shape)]

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[Factors]:
        static = super().solve(first, passes)
        return with_dynamics(self, static, passes, "isotropic", _noise_floor(first, static.scaling))

    def _static_routes(self, shape: Shape) -> list[Route]:
        if self.em_settings.insists_on_bayes:
            return [bayesian_route(self, self.solver, shape)]
        if self.solver == "em":
            return [em_route(RandomSketch, shape, require_integer(self.n_components, 'of solver="em"'))]
        chosen = self.solver != "auto"
        forms = [SnapshotMethod] if self.solver == "gram" else spectral_forms(shape, None if chosen else self.count)
        return [spectral_route(form, shape, self.n_components, chosen).named(self._name(form)) for form in forms]

    def _name(self, form: type[Form]) -> str:
        """What `solver_` is after a first pass of this form."""
        return form.solver if self.solver != "closed_form" and form in (RandomSketch, SnapshotMethod) else "closed_form"

    def solve_directly(self, first: FirstPass, passes: Passes | None) -> Solution[Factors]:
        scaling = first.features.isotropic()
        if self.solver == "closed_form":
            first.moments.refuse_gaps('solver="closed_form"', scaling.columns)
        if self.solver == "em" or first.features.gaps or self.em_settings.insists_on_bayes:
            return _by_em(self, first, passes, scaling, self.n_components)
        found = leading_spectrum(first, passes, scaling, self.n_components, self.stopping)
        spectrum = found.spectrum
        nothing_left = not spectrum.rest and self.count is None
        if nothing_left or len(spectrum.values) == len(scaling.columns):  # the last component must serve as the noise
            spectrum = spectrum.leading(max(1, len(spectrum.values) - 1))
        model = Factors.one_cluster(*spectrum.isotropic())
        solver = "closed_form" if passes is None else self._name(type(passes.route.form))
        history = np.array([_greatest_likelihood(spectrum)])
        return Solution(model, scaling, first, solver, found.iterations, found.converged, found.notes, history)


def _greatest_likelihood(spectrum: Spectrum) -> float:
    """The mean log-likelihood of a row under the PPCA that a spectrum gives."""
    count, width = spectrum.vectors.shape
    noise = spectrum.isotropic()[1]
    kept = np.maximum(spectrum.values, noise)
    in_plane = (np.log(kept) + spectrum.values / kept).sum()
    deviance = in_plane + (width - count) * np.log(noise) + spectrum.rest / noise
    return -(deviance + width * LOG_TWO_PI) / 2


def _noise_floor(first: FirstPass, scaling: Scaling) -> float:
    variance = first.variance(scaling)
    return max(NOISE_FLOOR * float(np.median(variance[variance > 0])), 1e-15)


def _by_em(
    problem: Problem, first: FirstPass, passes: Passes | None, scaling: Scaling, wanted: Components
) -> Solution[Factors]:
    floor = _noise_floor(first, scaling)
    most = min(first.moments.size - 2, len(scaling.columns) - 1)
    em = GaussianEM(first, require_passes(passes), scaling, "isotropic", floor, problem.stopping, problem.em_settings)
    solution = em.solve(wanted, most)
    model = solution.parameters
    if model.noise[0, 0] >= 2 * floor:
        return solution
    note = Note(
        f"The noise is too small to resolve: the data's numerical rank is at most {model.loadings.shape[2]}, or a few "
        "features dwarf the rest. Ask for fewer components, or pass standardize=True."
    )
    return replace(solution, notes=(*solution.notes, note))
