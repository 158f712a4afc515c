"""How every estimator is fitted: check, plan, make the passes, and take on the result in one step."""

from __future__ import annotations

import copy
import hashlib
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from scalable_fa.algebra.types import Array
from scalable_fa.data.integrity import absent_chunks_warning, fingerprint
from scalable_fa.data.layout import Layout
from scalable_fa.data.publishing import PathLike
from scalable_fa.data.summary import Summary, check_policy
from scalable_fa.data.table import Dims, Table, open_table
from scalable_fa.data.weights import feature_weights, scale_groups, with_sample_weight
from scalable_fa.data.writing import plain
from scalable_fa.engine.blas import one_blas_thread
from scalable_fa.engine.blocks import Blocks, Tally
from scalable_fa.engine.budget import Resources
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.models.components import (
    Components,
    check_components,
    check_limit,
    integer_or_none,
)
from scalable_fa.models.estimation import Stopping
from scalable_fa.models.parameters import check_choice, check_count, generator_of
from scalable_fa.models.strategy import Route, Strategy, choose, gap_routes
from scalable_fa.models.training import Training


class Estimator(BaseEstimator):
    """The fitting half of a model."""

    n_components: Components
    standardize: bool | str
    dim: Dims
    feature_weights: Any
    missing: str
    tol: float | None
    max_iter: int
    random_state: Any

    layout_: Layout
    mean_: Array
    scale_: Array
    feature_weights_: Array
    feature_variance_: Array
    components_: Array
    n_components_: int
    n_samples_: float
    warnings_: list[str]

    _choices: ClassVar[dict[str, Collection[Any]]] = {}

    # What a model fills in

    def _routes(self, shape: tuple[int, int]) -> list[Route]:
        """The ways to fit data of this shape, best first."""
        raise NotImplementedError

    def _fit(self, training: Training, table: Table) -> None:
        """Make the passes and set the fitted attributes."""
        raise NotImplementedError

    def _limit(self, shape: tuple[int, int]) -> int:
        return min(shape)

    def _solver_of(self, route: Route) -> str:
        return route.solver

    def _gap_routes(self, shape: tuple[int, int]) -> list[Route]:
        """The routes that the fit may change to if the first pass finds gaps."""
        count = integer_or_none(self.n_components)
        return gap_routes(shape, count) if count and self.missing == "marginalize" else []

    def _depends_on_scale(self) -> bool:
        return True

    # Fitting

    def fit(self, X: Any, y: None = None, sample_weight: Any = None, *, checkpoint: PathLike | None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array, DataFrame, xarray object, path or `Summary`
            Samples by features, of any size.
        sample_weight : array with one value for each sample, optional
            Frequencies: a weight of 2 equals repeating the row.
        checkpoint : path, optional
            A folder in which progress is kept. Running the same fit again resumes from it.
        """
        self._check_parameters()
        draft = self._blank()
        if isinstance(X, Summary):
            if sample_weight is not None:
                raise ValueError("A Summary already holds its weights: pass sample_weight to summarize.")
            return self._become(draft, draft._fit_summary(X))
        with draft._training(open_table(X, self.dim), sample_weight, checkpoint) as (training, table):
            draft._fit(training, table)
        return self._become(draft, training)

    def _fit_summary(self, summary: Summary) -> Training:
        raise TypeError(f"{type(self).__name__} needs the rows themselves, not a Summary.")

    def _check_parameters(self) -> None:
        check_components(self.n_components)
        check_policy(self.missing)
        for name, valid in self._choices.items():
            check_choice(name, getattr(self, name), valid)
        check_count("max_iter", self.max_iter)
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= self.tol < np.inf):
            raise ValueError(f"tol must be None or a number that is not negative, not {self.tol!r}.")

    def _strategy(self, table: Table, resources: Resources, checkpointing: bool = False) -> Strategy:
        shape = table.matrix.shape
        if shape[0] == 1:
            raise ValueError("A fit needs at least 2 samples, but the input has only 1 sample.")
        check_limit(self.n_components, self._limit(shape), shape)
        return choose(self._routes(shape), table.matrix, resources, checkpointing)

    @contextmanager
    def _training(
        self,
        table: Table,
        sample_weight: Any,
        folder: PathLike | None,
        route: Route | None = None,
        layout: Layout | None = None,
    ) -> Iterator[tuple[Training, Table]]:
        tally, resources = Tally(int(not table.sized)), Resources.find()
        table = with_sample_weight(table.with_sizes(), sample_weight)
        matrix = table.matrix
        strategy = choose([route], matrix, resources) if route else self._strategy(table, resources, folder is not None)
        training = self._begin(layout or table.layout, strategy.route, float(np.finfo(matrix.dtype).eps))
        training.notes += absent_chunks_warning(table)
        saving = (
            nullcontext(Checkpoint()) if folder is None else Checkpoint.open(folder, self._identity(table, training))
        )
        # On small matrices, NumPy's and SciPy's thread pools only get in each other's way.
        with saving as checkpoint, one_blas_thread() if matrix.shape[1] <= 512 else nullcontext():
            try:
                training.start(Blocks(matrix, strategy.schedule, resources, checkpoint, tally), strategy)
                yield training, table
            finally:
                training.blocks = training.unread = None
                tally.free_scratch()
        self.n_passes_ = tally.passes

    def _begin(self, layout: Layout, route: Route, epsilon: float) -> Training:
        weights, groups = (
            feature_weights(layout, self.feature_weights),
            scale_groups(layout, self.standardize),
        )
        center = bool(getattr(self, "center", True))
        training = Training(
            layout, weights, groups, self.missing, center, generator_of(self.random_state), route, epsilon
        )
        unweighted = self.feature_weights is None or isinstance(self.feature_weights, str)
        if groups is None and unweighted and self._depends_on_scale() and len(units := layout.units()) > 1:
            training.note(
                f"The variables have different units ({', '.join(sorted(units))}), and the largest numbers "
                "will dominate "
                'this fit. Pass standardize="variable" or standardize=True.'
            )
        self.n_passes_ = 0
        return training

    def _identity(self, table: Table, training: Training) -> dict[str, Any]:
        """What a checkpoint belongs to. `max_iter` may change, so that a fit can be taken further."""
        settings = {
            **self.get_params(deep=False),
            "feature_weights": training.weights,
            "dim": table.layout.sample_dims,
        }
        del settings["max_iter"]
        return {
            "model": type(self).__name__,
            "data": fingerprint(table),
            **{name: _token(value) for name, value in settings.items()},
        }

    def _describe(self, training: Training, solver: str, iterations: int, converged: bool) -> None:
        """Set the attributes that every model has."""
        features, layout, weight = training.features, training.layout, training.moments.weight
        present = features.present
        self.layout_, self.feature_weights_, self.n_features_in_ = layout, features.weights, layout.width
        self.mean_ = features.widen(features.mean[present], present)
        self.scale_ = features.widen(features.scale[present], present)
        self.feature_variance_ = features.widen((features.variance * features.gain**2)[present], present)
        self.n_samples_ = int(weight) if float(weight).is_integer() else float(weight)
        self.solver_, self.n_iter_, self.converged_ = solver, max(1, int(iterations)), bool(converged)
        if not converged:
            training.note(
                f"{type(self).__name__} had not converged after {iterations} iterations of {solver}. "
                "Raise max_iter or tol, or ask for fewer components.",
                ConvergenceWarning,
            )

    def _blank(self) -> Self:
        draft = copy.copy(self)
        draft.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        return draft

    def _become(self, draft: Self, training: Training) -> Self:
        """Take on a finished fit in one step, so that a failed one leaves the model as it was."""
        draft.warnings_ = [str(note) for note in training.notes]
        self.__dict__ = draft.__dict__
        for note in training.notes:
            warnings.warn(note, stacklevel=3)
        return self

    @property
    def _stopping(self) -> Stopping:
        return Stopping(self.tol, self.max_iter)


def _token(value: Any) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, Estimator):
        value = value.components_
    if np.ndim(value) and not isinstance(value, tuple):
        return hashlib.sha256(pd.util.hash_array(np.asarray(value).ravel()).tobytes()).hexdigest()
    return plain(value)
