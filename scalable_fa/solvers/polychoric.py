"""Factor analysis of ordered answers: the maximum-likelihood loadings of their polychoric correlations."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.saturated import Saturated
from scalable_fa.algebra.statistics.polychoric import Polychoric, UnrelatedPairError
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.components import Components
from scalable_fa.solvers.em.saturated import as_complete
from scalable_fa.solvers.factor import FactorProblem
from scalable_fa.solvers.first_pass.findings import FirstPass, TooFewRowsError
from scalable_fa.solvers.first_pass.forms import PairTables
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.problem import Solution

AGAINST_NOISE = ("parallel", "bic", "minka")  # the rules for the size that count on the noise of normal rows


@dataclass(frozen=True, kw_only=True)
class PolychoricSolution(Solution[Factors]):
    """A solution, with the correlations that it was fitted to."""

    polychoric: Polychoric


@dataclass(frozen=True)
class PolychoricProblem(FactorProblem):
    """Factors of the responses behind the answers. Each response has unit variance in the model's units."""

    def routes(self, shape: Shape) -> list[Route]:
        return [PairTables.route(shape, self.n_components).named("profile")]

    def gap_routes(self, shape: Shape, missing: str) -> list[Route]:
        return []

    def solve(self, first: FirstPass, passes: Passes | None) -> PolychoricSolution:
        found = polychoric_of(first)
        features = first.features
        deviation = np.sqrt(np.where(features.variance > 0, features.variance, 1))
        first = replace(first, features=replace(features, scale=deviation, coverage=np.ones(len(deviation))))
        sized = replace(self, n_components=self._ruled(first, found)) if self.n_components in AGAINST_NOISE else self
        solution = sized._of_matrix(first, found.matrix, found.rows)
        solution = replace(solution, first=first, notes=(*found.notes(), *solution.notes))
        return PolychoricSolution(**vars(solution), polychoric=found)

    def _ruled(self, first: FirstPass, found: Polychoric) -> int:
        """The size that the rule gives for the levelled correlations."""

        def size(rule: Components) -> int:
            return replace(self, n_components=rule)._of_matrix(first, found.levelled, found.rows).parameters.count

        if self.n_components == "minka":  # whose equal noise fails among closely related, rare answers
            return min(size("minka"), max(size("parallel"), size("bic")))
        return size(self.n_components)

    def _of_matrix(self, first: FirstPass, correlation: Array, rows: float) -> Solution[Factors]:
        """The fit to so many complete rows that have these correlations."""
        share = max(rows, 2) / first.moments.weight
        moments = as_complete(first, Saturated.of_complete(correlation, rows)).reweighted(share)
        moments = replace(moments, square_weight=first.moments.square_weight * share, extremes=None)
        return self._by_profile(replace(first, moments=moments), first.features.correlation())


def polychoric_of(first: FirstPass) -> Polychoric:
    """The correlations of the items that vary."""
    if first.moments.tables is None:
        raise ValueError(
            "This Summary has no tables of pairs, from which polychoric correlations come. Make it with "
            'summarize(..., correlation="polychoric"). Fit a published matrix with correlation="pearson".'
        )
    try:
        return Polychoric.of(first.moments.tables, first.features.varying)
    except UnrelatedPairError:
        if first.growing:
            raise TooFewRowsError("Some pairs of items have not yet varied in the same rows.") from None
        raise
