"""The seam between models and solvers: a model poses a `Problem`, and gets back a `Solution`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from scalable_fa.algebra.latent.baseline import BaselineFit
from scalable_fa.algebra.latent.dynamics import Timeline
from scalable_fa.algebra.latent.em import NOISE_MODELS
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.moments.features import thin_features
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.components import Components, integer_or_none
from scalable_fa.solvers.first_pass.by_rows import Kernel
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.routes import gap_routes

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
class InitialModel:
    """A fitted model to start from, over all of the data's features.

    The means of `model` are in input units. Its loadings and noise are those of x * `weights` / `scale`.
    """

    model: Factors
    scale: Array
    weights: Array

    def covers(self, columns: Array) -> Array:
        """Which of some features it describes."""
        return self.model.noise[0, columns] > 0

    def rescaled(self, scaling: Scaling, noise_model: str, floor: Array | float) -> Factors:
        """It as a model of the scaled rows, with its noise tied anew. A feature that it lacks is all noise."""
        model = self.model
        columns = scaling.columns
        known = self.covers(columns)
        gain = np.where(known, scaling.gain * self.scale[columns] / np.where(known, self.weights[columns], 1), 0)
        noise = np.where(known, model.noise[:, columns] * gain**2, 1)
        noise = np.broadcast_to(noise.mean(NOISE_MODELS[noise_model].tied_axes, keepdims=True), noise.shape)
        means = np.where(known, model.means[:, columns] - scaling.mean, 0) * scaling.gain
        loadings = np.nan_to_num(model.loadings.mT[..., columns] * gain).mT
        return Factors(model.weights, means, loadings, np.maximum(noise, floor))


@dataclass(frozen=True)
class EMSettings:
    """The user's say in EM: whether it is `bayesian`, how many starts it tries, and a model to start from.

    `dynamics` is the order of the factors' autoregression along the `timeline`. `step` describes one step of that.
    """

    bayesian: bool | str = "auto"
    n_init: int | None = None
    initial: InitialModel | None = None
    dynamics: int = 0
    timeline: Timeline | None = None
    step: dict[str, Any] | None = None

    @property
    def insists_on_bayes(self) -> bool:
        """Whether even complete data is fitted under the prior."""
        return self.bayesian != "auto" and bool(self.bayesian)

    def decide(self, first: FirstPass, columns: Array, parameters: int) -> tuple[bool, tuple[Note, ...]]:
        """Whether to fit under the prior, with so many `parameters` a feature; and a note if that would be wiser."""
        thin = thin_features(first.moments, columns, parameters)
        if self.bayesian == "auto":
            return bool(len(thin)), ()
        if self.bayesian or not len(thin):
            return bool(self.bayesian), ()
        text = (
            f"{len(thin)} feature(s), such as {{features}}, are observed too seldom for their {parameters} parameters. "
            "Maximum likelihood overfits them, so their filled values may be far off, and their deviations too small. "
            'Pass bayesian="auto".'
        )
        return False, (Note.about(thin[np.argsort(first.moments.count[thin], kind="stable")], text),)


@dataclass(frozen=True)
class Solution(Generic[P]):
    """What a solver found.

    Attributes
    ----------
    parameters : those of the rows as `scaling` gives them
    first : the first pass that they rest on
    history : the mean log-likelihood of the scaled rows at each iteration, where the model has one; under a prior,
        the variational bound
    likelihood : under a prior, the mean log-likelihood of the scaled rows at the end
    baseline : what EM made of a climatology and a trend, where the rows have gaps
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
    likelihood: float | None = None
    baseline: BaselineFit | None = None

    @property
    def units(self) -> Array:
        """For each of the scaling's columns, the factor from the solver's units to the model's."""
        return self.first.features.gain[self.scaling.columns] / self.scaling.gain

    @property
    def log_jacobian(self) -> float:
        """What turns a mean log-likelihood of the scaled rows into that of rows in the input's units."""
        return float(self.first.features.coverage[self.scaling.columns] @ np.log(self.scaling.gain))


@dataclass(frozen=True)
class Problem:
    """A model's settings as plain numbers, with the ways to solve for its parameters."""

    n_components: Components
    stopping: Stopping
    em_settings: EMSettings = field(default=EMSettings(), kw_only=True)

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
        if not self.count or missing != "marginalize":
            return []
        return gap_routes(shape, self.count, bayesian=bool(self.em_settings.bayesian))

    def solver_name(self, route: Route) -> str:
        """What `solver_` will be on a route."""
        return route.solver

    def extra_kernels(self, passes: Passes) -> dict[str, Kernel]:
        """The kernels that share a first pass by rows, by name. Their statistics arrive as `FirstPass.extras`."""
        return {}

    def solve(self, first: FirstPass, passes: Passes | None) -> Solution[Any]:
        """Find the parameters. Without `passes` there are no rows, only the moments in `first`."""
        raise NotImplementedError
