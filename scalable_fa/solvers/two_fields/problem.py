"""The problem of two fields side by side: the singular vectors of their cross-covariance, whitened or as it is.

Bretherton, Smith and Wallace (1992), An intercomparison of methods for finding coupled patterns in climate data,
J. Climate 5, describe both analyses.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from scalable_fa.solvers.components import Components, integer_or_none
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import (
    CACHED_SWEEPS,
    COVARIANCE_ALWAYS_TO,
    Covariance,
    Marginals,
    SnapshotMethod,
)
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.plan.costs import FLOAT, lanczos_width, product_needs
from scalable_fa.solvers.plan.route import Form, Route, Shape, Work
from scalable_fa.solvers.problem import Problem, Solution
from scalable_fa.solvers.spectrum.rank import cut_to_rank
from scalable_fa.solvers.two_fields.modes import Modes, Pair, by_covariance, by_inner_products, by_sweeps
from scalable_fa.solvers.two_fields.strips import Strips

METHODS = {"covariance": by_covariance, "gram": by_inner_products, "krylov": by_sweeps}
SOLVERS = ("auto", *METHODS)


@dataclass(frozen=True)
class CrossProblem(Problem):
    """The leading modes that two fields share.

    Attributes
    ----------
    widths : the features of each field
    parts : the parts of the matrix that the first field takes
    n_pcs : for canonical correlation, how many principal components of each field are whitened; else None
    """

    solver: str
    widths: tuple[int, int]
    parts: int
    n_pcs: tuple[Components, Components] | None

    def most_components(self, width: int) -> int:
        return min(self.widths)

    def gap_routes(self, shape: Shape, missing: str) -> list[Route]:
        return []

    def routes(self, shape: Shape) -> list[Route]:
        rows, width = shape
        makers = {"covariance": self._covariance_route, "gram": self._inner_route, "krylov": self._sweeping_route}
        if self.solver != "auto":
            return [makers[self.solver](shape)]
        small = width <= COVARIANCE_ALWAYS_TO
        offered = {"covariance": small or width <= rows, "gram": rows < width, "krylov": None not in self._sought()}
        return [makers[name](shape) for name in makers if offered[name]]

    def _sought(self) -> list[int | None]:
        """The number of vectors that each search would seek, or None where it cannot be told beforehand."""
        if self.n_pcs is None:
            return [self.count]
        return [
            width if wanted is None and width <= COVARIANCE_ALWAYS_TO else integer_or_none(wanted)
            for wanted, width in zip(self.n_pcs, self.widths, strict=True)
        ]

    def _whole_route(self, form: type[Form], shape: Shape) -> Route:
        """A route to a whole matrix of features or of rows. Each mode has four patterns."""
        count = self.count or min(shape[0], *self.widths)
        route = form.route(shape, 4 * count)
        changes = ["an integer n_components" if self.n_pcs is None else "an integer n_pcs"] * (None in self._sought())
        changes += ['solver="auto"'] * (self.solver != "auto")
        remedy = f"Ask for {' and '.join(changes)}, which then builds no such matrix." if changes else ""
        return replace(route, count=count, remedy=remedy)

    def _covariance_route(self, shape: Shape) -> Route:
        rows, width = shape
        work = None if width <= COVARIANCE_ALWAYS_TO else Work(dense=width**2 * (rows + 4 * width))
        return replace(self._whole_route(Covariance, shape), work=work)

    def _inner_route(self, shape: Shape) -> Route:
        rows = shape[0]
        route = self._whole_route(SnapshotMethod, shape)
        assert isinstance(route.form, SnapshotMethod)
        squares = (3 if 8 * route.count < rows else 8) * rows**2 * FLOAT  # the second field's, and the two roots
        form = replace(route.form, first_field_parts=self.parts).enlarged(
            lambda needs: replace(needs, solver=needs.solver + squares, between=needs.between + squares // 2)
        )
        # For wide fields nothing else gives the total squared covariance as cheaply.
        unrivalled = self.n_pcs is None and rows <= min(self.widths)
        return replace(route, form=form, work=None if unrivalled else route.work)

    def _sweeping_route(self, shape: Shape) -> Route:
        rows, width = shape
        sought = [count or 0 for count in self._sought()]
        if not all(sought):
            name = "n_components" if self.n_pcs is None else "n_pcs"
            raise ValueError(f'solver="krylov" finds only the leading modes, so it needs an integer {name}.')
        probes = max(lanczos_width(max(sought), width, kept=True), 2 * max(sought))
        needs = [Marginals.needs(shape), product_needs(width, probes, max(sought))]
        sweeps = 2 * CACHED_SWEEPS
        dense = 0.0
        if self.n_pcs is None:
            strips = Strips.of(rows, self.widths)
            needs.append(strips.needs)
            sweeps = 1 if strips.is_whole else sweeps + strips.sweeps
            dense = strips.work
        swept = 6 * rows * width * probes * sweeps
        return Route("krylov", Marginals(), tuple(needs), sweeps + 2, max(sought), work=Work(dense, swept))

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[Modes]:
        passes = require_passes(passes)
        pair = Pair.of(first, self.widths[0], self.count, self.n_pcs, self.stopping)
        self._refuse_perfect_fit(pair)
        modes = METHODS[passes.route.solver](pair, passes)
        self._refuse_forced_modes(pair, modes.n_pcs)
        count = len(modes.values)
        notes = tuple(cut_to_rank(self.count or count, count, first)[1])
        scaling = pair.scaling
        return Solution(modes, scaling, first, passes.route.solver, modes.iterations, modes.converged, notes)

    def _refuse_perfect_fit(self, pair: Pair) -> None:
        """Refuse to whiten the whole of a field that can match any scores at all."""
        for name, wanted, field in zip("XY", self.n_pcs or (), pair.fields, strict=False):
            if wanted is None and len(field.columns) >= pair.first.free_rows:
                raise ValueError(
                    f"{name} has {len(field.columns):,} features and only {pair.first.moments.size:,} samples, so "
                    f"every canonical correlation would be 1, whatever the data. {_advice(pair.first.free_rows)}"
                )

    def _refuse_forced_modes(self, pair: Pair, kept: tuple[int, int]) -> None:
        """Refuse whitened fields that have so many directions that they must share some."""
        free = pair.first.free_rows
        if sum(kept) > free:
            raise ValueError(
                f"{kept[0]} and {kept[1]} principal components are too many for {pair.first.moments.size} samples: "
                f"the first {sum(kept) - free} canonical correlation(s) would be 1, whatever the data. {_advice(free)}"
            )


def _advice(free_rows: int) -> str:
    count = max(1, min(free_rows // 5, 20))
    return f"To use fewer principal components of each field, pass n_pcs, such as n_pcs={count} (--n-pcs {count})."
