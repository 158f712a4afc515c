"""EM over all the rows, for a single model or a mixture, by maximum likelihood or under the prior."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from scalable_fa.algebra.latent.em import Climb, Expectations
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.solvers.em.driver import EM
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.problem import EMSettings, Solution, Stopping

LARGE_FROM = 2**24  # entries, from which EM stops once its steps are small beside the parameters' sampling error


@dataclass(frozen=True)
class EMFit:
    """A fit to the scaled rows. `noise_model` is a key of `NOISE_MODELS`, and `floor` the least noise of features."""

    first: FirstPass
    passes: Passes
    scaling: Scaling
    noise_model: str
    floor: Array | float
    stopping: Stopping
    em_settings: EMSettings

    @property
    def is_large(self) -> bool:
        """Whether there are so many entries that a sweep is worth saving."""
        return self.first.moments.size * len(self.scaling.columns) >= LARGE_FROM

    def choose_prior(self, parameters: int) -> tuple[bool, Checkpoint, tuple[Note, ...]]:
        """Whether to fit under the prior, given the `parameters` of a feature; that fit's checkpoint; and any notes."""
        bayesian, notes = self.em_settings.decide(self.first, self.scaling.columns, parameters)
        checkpoint = self.passes.checkpoint
        return bayesian, checkpoint.scoped("bayes") if bayesian else checkpoint, notes

    def driver(self, expect: Callable[[Factors], Expectations], bayesian: bool) -> EM:
        """The EM iteration that has `expect` as its E-step."""
        weight = self.first.moments.weight
        return EM(expect, weight, self.noise_model, self.floor, bayesian, compiled=self.passes.compiled)

    def tolerance(self, default: float, parameters: int, coarse: bool) -> float:
        """The user's tolerance, or else `default`, for a model with so many `parameters` a feature.

        A `coarse` fit stops once a step moves each parameter by only a few hundredths of its standard error.
        """
        if coarse:
            default = max(default, 2e-4 * (parameters * len(self.scaling.columns)) / self.first.moments.weight)
        return self.stopping.tolerance(default)

    def climb(
        self,
        em: EM,
        start: Factors | Callable[[], Factors],
        tol: float,
        checkpoint: Checkpoint,
        notes: tuple[Note, ...],
    ) -> Solution[Factors]:
        """Run EM from `start`. Under the prior, one more pass gives the likelihood at the posterior mean."""
        climb = em.run(start, tol, self.stopping.max_iter, checkpoint)
        solution = solution_of(climb, self.scaling, self.first, "em", notes)
        if not em.bayesian:
            return solution
        solution = self._pruned(solution)
        at_mean = replace(solution.parameters, uncertainty=None)
        stage = f"likelihood-{solution.iterations}"  # a fit may be taken further
        likelihood = checkpoint.once(stage, lambda: em.expect(at_mean).log_likelihood / em.weight)
        return replace(solution, likelihood=likelihood)

    def _pruned(self, solution: Solution[Factors]) -> Solution[Factors]:
        """The solution without the components that the prior has switched off. A mixture keeps them all."""
        return solution


def solution_of(
    climb: Climb, scaling: Scaling, first: FirstPass, solver: str, notes: tuple[Note, ...] = ()
) -> Solution[Factors]:
    """The end of a climb as a solution."""
    return Solution(climb.model, scaling, first, solver, len(climb.history), climb.converged, notes, climb.history)
