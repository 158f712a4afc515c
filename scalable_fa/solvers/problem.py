"""The seam between models and solvers: a model poses a `Problem`, and gets back a `Solution`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.panel import Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.components import Components, integer_or_none
from scalable_fa.solvers.passes import FirstPass, Kernel, Passes
from scalable_fa.solvers.routes import Route, Shape, gap_routes

P = TypeVar("P")


@dataclass(frozen=True)
class Stopping:
    """When an iteration ends: the user's `tol`, where None leaves it to the solver, and `max_iter`."""

    tol: float | None = None
    max_iter: int = 1000

    def tolerance(self, default: float) -> float:
        """The user's tolerance, or else the solver's."""
        return default if self.tol is None else self.tol


@dataclass(frozen=True)
class Solution(Generic[P]):
    """What a solver found.

    Attributes
    ----------
    parameters : those of the rows as `scaling` gives them
    first : the first pass that they rest on
    history : the mean log-likelihood of the scaled rows at each iteration, where the model has one
    notes : warnings, which give features by column number
    """

    parameters: P
    scaling: Scaling
    first: FirstPass
    solver: str
    iterations: int
    converged: bool
    notes: tuple[Note, ...] = ()
    history: Array | None = None

    @property
    def units(self) -> Array:
        """For each of the scaling's columns, the factor from the solver's units to the model's."""
        return self.first.features.gain[self.scaling.columns] / self.scaling.gain

    @property
    def input_history(self) -> Array:
        """`history`, as the likelihood of rows in the input's units."""
        assert self.history is not None
        return self.history + self.first.features.coverage[self.scaling.columns] @ np.log(self.scaling.gain)


@dataclass(frozen=True)
class Problem:
    """A model's settings as plain numbers, with the ways to solve for its parameters."""

    n_components: Components
    stopping: Stopping

    @property
    def count(self) -> int | None:
        """The number of components, if it is known before the data is."""
        return integer_or_none(self.n_components)

    @property
    def depends_on_scale(self) -> bool:
        """Whether changing one feature's units changes the answer."""
        return True

    def most_components(self, width: int) -> int:
        """The most components that this many features allow."""
        return width

    def routes(self, shape: Shape) -> list[Route]:
        """The ways to fit data of this shape, best first."""
        raise NotImplementedError

    def gap_routes(self, shape: Shape, missing: str) -> list[Route]:
        """The routes that the fit may change to if the first pass finds gaps."""
        return gap_routes(shape, self.count) if self.count and missing == "marginalize" else []

    def solver_name(self, route: Route) -> str:
        """What `solver_` will be on a route."""
        return route.solver

    def rider(self, passes: Passes) -> Kernel | None:
        """A kernel to run beside the first pass. Its statistic arrives as `FirstPass.ridden`."""
        return None

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[Any]:
        """Find the parameters. Without `passes` there are no rows, only the moments in `first`."""
        raise NotImplementedError
