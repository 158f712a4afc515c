"""What the planner knows of a way to fit: its first pass, the sweeps that follow, and their costs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

import numpy as np

from scalable_fa.algebra.moments.scatter import Gram, Root, Sketch
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.plan.costs import FLOAT

Shape: TypeAlias = tuple[int, int]


class Form(ABC):
    """A form of first pass. `first_pass/forms.py` has a class for each.

    Attributes
    ----------
    stage : the name under which a checkpoint keeps the pass, which is a stored format
    solver : the name of PCA's solver that begins with it
    scatter : the class in which it sums the scatter matrix of the features, if it does
    """

    stage: ClassVar[str]
    solver: ClassVar[str]
    scatter: ClassVar[type[Gram | Root | Sketch] | None] = None

    @classmethod
    @abstractmethod
    def route(cls, shape: Shape, wanted: int | float | str | None = None) -> Route:
        """This first pass, and what it takes to get the `wanted` eigenpairs of the covariance from it."""

    def saving(self, width: int, dtype: np.dtype) -> float:
        """The seconds that compiled kernels save for each dense entry, in this pass and in any search from it."""
        return 0

    def column_needs(self, float32: bool = False) -> Needs | None:
        """The memory of its passes by columns, if it makes any in that precision."""
        return None

    def probe(self, width: int, generator: np.random.Generator) -> Array | None:
        """The random directions that it multiplies the scatter matrix by, if any."""
        return None

    def with_mean_filling(self, first: Needs) -> Needs:
        """The memory of the `first` pass by rows, where gaps count as means."""
        return first

    def with_regression(self, route: Route, shape: Shape, design: Design) -> Route:
        """The route, with room in its first pass for the normal equations, of which each feature may have its own."""
        first, *later = route.needs
        equations = design.size * (design.n_terms + 2) * shape[1] * FLOAT
        return replace(route, needs=(replace(first, statistic=first.statistic + equations, thin=0), *later))


@dataclass(frozen=True)
class Work:
    """Arithmetic operations: on `dense` matrices, and in `sweeps` that skip the zeros of sparse data."""

    dense: float = 0
    sweeps: float = 0


@dataclass(frozen=True)
class Route:
    """One way to a result, and what it is expected to cost.

    Attributes
    ----------
    solver : the name that `solver_` and `plan` give
    needs : the memory of each kind of pass by rows, in order. Any passes by columns come before them.
    passes : sweeps by rows
    count : the number of components, if it is known
    held : bytes of derived rows, which go to scratch if they do not fit
    remedy : which parameters the user can change if the budget is too small
    work : what routes are compared by. One that has none is taken, if it fits, before any are compared.
    uncached : the route to take instead if no copy of the input can be kept
    saving : the seconds of one core that compiled kernels are expected to save
    """

    solver: str
    form: Form
    needs: tuple[Needs, ...]
    passes: int
    count: int = 0
    held: int = 0
    remedy: str = ""
    work: Work | None = None
    uncached: Route | None = None
    saving: float = 0

    @property
    def stage(self) -> str:
        """The name under which a checkpoint keeps the first pass."""
        return self.form.stage

    def named(self, solver: str) -> Route:
        """This route, as a step of another solver."""
        return replace(self, solver=solver, uncached=self.uncached and self.uncached.named(solver))

    def followed_by(self, needs: tuple[Needs, ...], passes: int, held: int = 0, saving: float = 0) -> Route:
        """This route, and then more sweeps by rows, in which compiled kernels save `saving` seconds."""
        return replace(
            self,
            needs=self.needs + needs,
            passes=self.passes + passes,
            held=held,
            uncached=self.uncached and self.uncached.followed_by(needs, passes, held, saving),
            saving=self.saving + saving,
        )
