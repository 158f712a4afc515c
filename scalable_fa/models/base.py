"""What every estimator does: check its parameters, run a fit, map rows, and hand out its results."""

from __future__ import annotations

import copy
import hashlib
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from scalable_fa.algebra.inference import Decoder, weighted_total
from scalable_fa.algebra.panel import Panel, Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.data.integrity import absent_chunks_warning, fingerprint
from scalable_fa.data.layout import Layout
from scalable_fa.data.publishing import PathLike
from scalable_fa.data.summary import Summary, check_policy
from scalable_fa.data.table import Dims, Table, match_table, open_table
from scalable_fa.data.weights import feature_weights, scale_groups, with_sample_weight
from scalable_fa.data.writing import plain
from scalable_fa.engine.blas import one_blas_thread
from scalable_fa.engine.blocks import Blocks, Tally
from scalable_fa.engine.budget import Needs, Resources
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.costs import map_needs
from scalable_fa.models import applying, describing, storage
from scalable_fa.models.components import (
    Components,
    check_components,
    check_limit,
    integer_or_none,
    is_integer,
)
from scalable_fa.models.estimation import Stopping
from scalable_fa.models.strategy import Route, Strategy, choose, gap_route
from scalable_fa.models.training import Training

RowFunction = Callable[[Panel], Array]


class Model(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The base of the five estimators. The public fitted attributes are the whole of a model's state."""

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

    def _scores(self, method: str | None) -> RowFunction:
        raise NotImplementedError

    def _generator(self) -> tuple[Array, Array | float]:
        """(L, D) and (D), which map scores to the model's units."""
        raise NotImplementedError

    def _unit_loadings(self) -> tuple[Array, Array]:
        """The loadings (L, D) of unit-variance components, and the features' correlations with them."""
        raise NotImplementedError

    def _limit(self, shape: tuple[int, int]) -> int:
        return min(shape)

    def _gap_route(self, shape: tuple[int, int]) -> Route | None:
        """The route that the fit changes to if the first pass finds gaps."""
        count = integer_or_none(self.n_components)
        return gap_route(shape, count) if count and self.missing == "marginalize" else None

    def _depends_on_scale(self) -> bool:
        return True

    # Fitting

    def fit(
        self, X: Any, y: None = None, sample_weight: Any = None, *, checkpoint: PathLike | None = None
    ) -> Self:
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

    def fit_transform(
        self, X: Any, y: None = None, sample_weight: Any = None, *, checkpoint: PathLike | None = None
    ) -> Any:
        """`fit`, then `transform`."""
        return self.fit(X, sample_weight=sample_weight, checkpoint=checkpoint).transform(X)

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
        strategy = (
            choose([route], matrix, resources)
            if route
            else self._strategy(table, resources, folder is not None)
        )
        training = self._begin(layout or table.layout, strategy.route, float(np.finfo(matrix.dtype).eps))
        training.notes += absent_chunks_warning(table)
        saving = (
            nullcontext(Checkpoint())
            if folder is None
            else Checkpoint.open(folder, self._identity(table, training))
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
                f"The variables have different units ({', '.join(sorted(units))}), and the largest numbers will dominate "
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

    # Using a fit

    def transform(self, X: Any, method: str | None = None) -> Any:
        """The scores of each row, lazy if `X` is. `method` is "bartlett" for FA or "map" for ICA."""
        table = self._open(X)
        return table.per_row(
            self._map(table, self._scores(method), (self.n_components_,)), "scores", "component"
        )

    def inverse_transform(self, Z: Any) -> Any:
        """Scores back to the input's units, and to its labels if `Z` is a DataArray."""
        self._require_fit()
        matrix, offset = self._generator()
        decoder = Decoder(self._scaling(), self.mean_)
        return applying.decode_scores(
            Z, self.layout_, self.n_components_, lambda panel: decoder(panel.values @ matrix + offset)
        )

    def reconstruct(self, X: Any) -> Any:
        """The part of `X` that the model explains, labelled like `X` and lazy if it is."""
        table = self._open(X)
        return table.like_input(self._map(table, self._reconstruction(), (self.n_features_in_,)))

    def reconstruction_error(self, X: Any, per_row: bool = False) -> Any:
        """The mean squared difference between the observed entries and `reconstruct(X)`; or each row's, lazily."""
        table = self._open(X)
        squared = partial(applying.squared_error, self._reconstruction())
        if per_row:
            return table.per_row(
                self._map(table, partial(applying.row_means, squared), ()), "reconstruction_error"
            )
        total, count = self._total(table, squared)
        return total / count

    def _reconstruction(self) -> RowFunction:
        scores, (matrix, offset), decoder = (
            self._scores(None),
            self._generator(),
            Decoder(self._scaling(), self.mean_),
        )
        return lambda panel: decoder(scores(panel) @ matrix + offset)

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit first, or load a saved model."
            )

    def _open(self, X: Any) -> Table:
        self._require_fit()
        return match_table(X, self.layout_, type(self).__name__, self.dim)

    @property
    def _needs(self) -> Needs:
        return map_needs(self.n_features_in_, self.n_components_, len(getattr(self, "weights_", [1])))

    def _map(self, table: Table, function: RowFunction, tail: tuple[int, ...], dtype: Any = None) -> Any:
        return applying.map_rows(table, function, tail, self._needs, dtype)

    def _total(self, table: Table, function: RowFunction, sample_weight: Any = None) -> tuple[float, float]:
        """One pass to the sum of a function's values, and their number."""
        table = with_sample_weight(table.with_sizes(), sample_weight)
        total, count = applying.reduce_rows(
            table, partial(weighted_total, function), self._needs, "scoring"
        ).terms
        if not count:
            raise ValueError(
                "There is nothing to score: every row is missing, left out for its gaps, or has weight zero."
            )
        return float(total), float(count)

    def _modelled(self) -> Array:
        """Which features the model describes."""
        return ~np.isnan(self.mean_)

    def _scaling(self) -> Scaling:
        columns = np.flatnonzero(self._modelled())
        gain = self.feature_weights_[columns] / self.scale_[columns]
        return Scaling(
            np.flatnonzero(~np.isnan(self.mean_)), columns, self.mean_[columns], gain, self.missing
        )

    # Results

    def patterns(self, kind: str = "component") -> xr.DataArray | xr.Dataset:
        """The components, labelled like the training input.

        "component" gives them as fitted. "regression" gives the change in each feature, in its own units, for one
        deviation of the component, and "correlation" the correlation between the two.
        """
        self._require_fit()
        check_choice("kind", kind, ("component", "regression", "correlation"))
        if kind == "component":
            values = self.mixing_.T if hasattr(self, "mixing_") else self.components_
        else:
            loadings, correlations = self._unit_loadings()
            values = (
                correlations
                if kind == "correlation"
                else loadings * self.scale_ / np.where(self.feature_weights_, self.feature_weights_, np.nan)
            )
        return describing.label_components(self.layout_, values, keep_attrs=kind == "regression")

    def to_dataset(self) -> xr.Dataset:
        """Every fitted quantity, with the training input's coordinates."""
        self._require_fit()
        return describing.to_dataset(self)

    def save(
        self, path: PathLike, overwrite: bool = False, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Write the model to a Zarr folder, which `sfa.load` and `xarray.open_zarr` open."""
        self._require_fit()
        storage.save(self, path, overwrite, storage_options)

    # scikit-learn's protocol

    @property
    def feature_names_in_(self) -> Array:
        labels = self.layout_.column_labels()
        if labels is None or not all(isinstance(label, str) for label in labels):
            raise AttributeError(
                "feature_names_in_ is defined only where the features have names that are all strings."
            )
        return np.asarray(labels, object)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_is_fitted__(self) -> bool:
        return "components_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = self.missing != "raise", True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _repr_html_inner(self) -> str:
        return describing.as_html(self) if self.__sklearn_is_fitted__() else super()._repr_html_inner()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}


def check_choice(name: str, value: Any, valid: Collection[Any]) -> None:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in valid:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}.")


def check_count(name: str, value: Any) -> None:
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def check_uniqueness(value: Any) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise ValueError(f"min_uniqueness must be between 0 and 1, not {value!r}.")


def generator_of(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return np.random.default_rng(list(random_state.bytes(16)))
    if random_state is not None and not (is_integer(random_state) and random_state >= 0):
        raise ValueError(
            f"random_state must be an integer that is not negative, a NumPy generator or None, not {random_state!r}."
        )
    return np.random.default_rng(random_state)


def _token(value: Any) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, Model):
        value = value.components_
    if np.ndim(value) and not isinstance(value, tuple):
        return hashlib.sha256(pd.util.hash_array(np.asarray(value).ravel()).tobytes()).hexdigest()
    return plain(value)
