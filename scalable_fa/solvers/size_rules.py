"""Problems whose number of components may be left to a rule or a fraction, even where the rows have gaps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from scalable_fa.algebra.notes import FeatureError, Note
from scalable_fa.solvers.em.saturated import MOST_FEATURES, UNSETTLED, as_complete, saturated
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Problem, Solution
from scalable_fa.solvers.routes import saturated_route

ROUGH_TOLERANCE = 1e-4
REMEDY = 'Or ask for an integer n_components, which select(..., criterion="impute") can choose.'


@dataclass(frozen=True)
class SizedProblem(Problem):
    """A problem that can be solved from a covariance alone. With gaps, that from EM chooses the size."""

    @property
    def _has_rule(self) -> bool:
        return self.n_components is not None and self.count is None

    def gap_routes(self, shape: Shape, missing: str) -> list[Route]:
        if self._has_rule and missing == "marginalize" and shape[1] <= MOST_FEATURES:
            return [saturated_route(shape)]
        return super().gap_routes(shape, missing)

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[Any]:
        if not (self._has_rule and first.features.gaps and first.treatment.center):
            return self.solve_directly(first, passes)
        count, notes = self._size_with_gaps(first, passes)
        solution = replace(self, n_components=count).solve_directly(first, passes)
        return replace(solution, notes=(*notes, *solution.notes))

    def solve_directly(self, first: FirstPass, passes: Passes | None) -> Solution[Any]:
        """Find the parameters, where the rows are complete or the size is no rule's to choose."""
        raise NotImplementedError

    def _size_with_gaps(self, first: FirstPass, passes: Passes | None) -> tuple[int, tuple[Note, ...]]:
        """The size for complete rows with EM's covariance. They count as many as a correlation rests on."""
        preface = f"n_components={self.n_components!r} needs the whole spectrum."
        try:
            found = saturated(first, passes, ROUGH_TOLERANCE)
        except FeatureError as error:
            raise FeatureError(replace(error.args[0], text=f"{preface} {error.args[0].text} {REMEDY}")) from None
        except ValueError as error:
            raise ValueError(f"{preface} {error} {REMEDY}") from None
        share = found.pair_weight / first.moments.weight
        moments = as_complete(first, found).reweighted(share)
        moments = replace(moments, memory=first.moments.memory, square_weight=first.moments.square_weight * share)
        complete = FirstPass.of_moments(moments, replace(first.treatment, sampling=False), first.epsilon)
        return self.solve_directly(complete, None).parameters.count, () if found.converged else (UNSETTLED,)
