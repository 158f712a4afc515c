"""`Model`: how every estimator is fitted, and what every fitted one does."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError

from scalable_fa.algebra.latent.inference import Decoder, weighted_total
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.data.columns import parted_from_weights
from scalable_fa.data.integrity import doubts_about
from scalable_fa.data.layout import Layout
from scalable_fa.data.output.publication import PathLike
from scalable_fa.data.summary import Summary, doubts_about_units
from scalable_fa.data.table import Dims, Table, match_table
from scalable_fa.data.time.times import Period, find_times, time_lag
from scalable_fa.data.weights import feature_weights, scale_groups, with_sample_weight
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.models.core import anomalies, checks, fit, rowwise
from scalable_fa.models.core.docstrings import with_shared_text
from scalable_fa.models.core.fit import Fitted, Input
from scalable_fa.models.core.memo import remembered
from scalable_fa.models.results import patterns, quantities, sheets
from scalable_fa.models.results.description import Description, Sheet
from scalable_fa.models.storage import stores
from scalable_fa.models.storage.identity import open_checkpoint
from scalable_fa.solvers.first_pass.by_rows import Treatment
from scalable_fa.solvers.passes import FirstPass
from scalable_fa.solvers.plan.costs import map_needs
from scalable_fa.solvers.problem import Given, Problem, Solution, Stopping
from scalable_fa.solvers.rank import Components, serial_notes

RowFunction = Callable[[Panel], Array]


class Model(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The base of the estimators. The attributes that end in an underscore are the whole of a fitted model's state.

    A subclass poses its `_problem`, and turns the solution into `_attributes`. To be used, it gives `_scores`,
    `_generator` and `unit_loadings`.
    """

    component_noun: ClassVar[str] = "component"
    keeps_summary: ClassVar[bool] = False
    _choices: ClassVar[dict[str, Collection[Any]]] = {}

    n_components: Components
    climatology: str | None
    detrend: bool | int
    standardize: bool | str
    dim: Dims
    feature_weights: Any
    missing: str
    weighting: str = "frequency"
    tol: float | None
    max_iter: int
    random_state: Any

    layout_: Layout
    mean_: Array
    climatology_: Array | None
    trend_: Array | None
    anomalies_: dict[str, Any] | None
    period_: list[str] | None
    scale_: Array
    feature_weights_: Array
    feature_variance_: Array
    components_: Array
    n_components_: int
    n_features_in_: int
    n_samples_: float
    converged_: bool
    warnings_: list[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__doc__ = cls.__doc__ and with_shared_text(cls.__doc__)

    # Fitting

    def fit(
        self,
        X: Any,
        y: None = None,
        sample_weight: Any = None,
        *,
        checkpoint: PathLike | None = None,
        start_from: Any = None,
    ) -> Self:
        """Fit the model. A fit that fails leaves it as it was.

        Parameters
        ----------
        X : array, DataFrame, xarray object, path or Summary
            Samples by features, of any size.
        y : None
            Ignored.
        sample_weight : array with one value for each sample, optional
            Or the name of the column that holds them. `weighting` says what they mean.
        checkpoint : path, optional
            A folder in which progress is kept. Running the same fit again resumes from it.
        start_from : fitted model of the same class, optional
            The start of EM with gaps, or of a mixture. It may have fewer components.

        Returns
        -------
        self
        """
        problem = self.problem()
        if isinstance(X, Summary):
            return self._publish(*self._fit_summary(problem, X, sample_weight), X.layout, passes=0)
        data = Input.open(X, self.dim, sample_weight)
        layout = data.table.layout
        design = anomalies.design_for(self, data.table)
        routes = fit.routes_for(problem, data.shape, self.missing, design)
        times = find_times(data.table)
        period = times.period() if times else None
        treatment = replace(self.treatment(layout), design=design, lag=time_lag(data.table, times))
        saving = None
        if checkpoint is not None:
            saving = open_checkpoint(checkpoint, self, data.table, treatment.weights, design, start_from)
        gaps_possible = bool(problem.gap_routes(data.shape, self.missing))
        with data.passes(routes, self.random_state, saving, gaps_possible=gaps_possible) as passes:
            store_notes = data.notes()
            problem = self._with_start(problem, data.table, start_from)
            first = FirstPass.of_rows(passes, treatment, problem.rider(passes, treatment.lag))
            fitted, notes = self._results(problem, problem.solve(first, passes), layout, period)
        return self._publish(fitted, [*store_notes, *notes], layout, passes.count)

    def problem(self) -> Problem:
        """Check the parameters, and pose them to the solvers.

        Returns
        -------
        Problem
            The settings as plain numbers, with the routes that a fit can take.
        """
        checks.check_components(self.n_components)
        for name, valid in {"missing": checks.POLICIES, "weighting": checks.WEIGHTINGS, **self._choices}.items():
            checks.check_choice(name, getattr(self, name), valid)
        checks.check_count("max_iter", self.max_iter)
        checks.check_tolerance(self.tol)
        anomalies.scheme_for(self)
        return self._problem(Stopping(self.tol, self.max_iter))

    def treatment(self, layout: Layout) -> Treatment:
        """Work out what the parameters ask to have done to each feature of an input.

        Parameters
        ----------
        layout : Layout
            The input's features and their labels.

        Returns
        -------
        Treatment
            Each feature's weight and scale group, and the policy for gaps.
        """
        weights = feature_weights(layout, self.feature_weights)
        groups = scale_groups(layout, self.standardize)
        return Treatment(weights, groups, self.missing, sampling=self.weighting == "sampling")

    def _problem(self, stopping: Stopping) -> Problem:
        """Check the model's own parameters, and pose its problem."""
        raise NotImplementedError

    def _with_start(self, problem: Problem, table: Table, start_from: Any) -> Problem:
        """The problem with any start that the user gave, matched to the input by label."""
        if start_from is None:
            return problem
        return replace(problem, climbing=replace(problem.climbing, given=self._given(start_from, table.layout)))

    def _given(self, start_from: Any, layout: Layout) -> Given:
        raise TypeError(f"{type(self).__name__} takes no start_from. PPCA, FactorAnalysis and mixtures do.")

    def _attributes(self, solution: Solution[Any]) -> tuple[Fitted, list[Note]]:
        """The model's own fitted attributes and notes. `self` is a draft that has the attributes common to all."""
        raise NotImplementedError

    def _derived(self) -> Fitted:
        """The attributes that follow from the others. They are worked out again whenever the components change."""
        return {}

    def _fit_summary(self, problem: Problem, summary: Summary, sample_weight: Any) -> tuple[Fitted, list[Note]]:
        raise TypeError(f"{type(self).__name__} needs the rows themselves, not a Summary.")

    def _results(
        self, problem: Problem, solution: Solution[Any], layout: Layout, period: Period | None = None
    ) -> tuple[Fitted, list[Note]]:
        """All the fitted attributes that a solution gives, and all the notes on it."""
        common = fit.common_attributes(solution, layout, period)
        own, own_notes = self._holding(common)._attributes(solution)
        fitted = common | own
        fitted |= self._holding(fitted)._derived()
        weights_given = not isinstance(self.feature_weights, str | None)
        units = fit.mixed_units(layout, problem, solution.first.treatment, weights_given)
        dominant = fit.dominant_variable(layout, problem, solution, weights_given)
        common_notes = fit.common_notes(solution, type(self).__name__)
        return fitted, [
            *units,
            *dominant,
            *common_notes,
            *own_notes,
            *self._holding(fitted)._serial_notes(solution.first),
        ]

    def _serial_notes(self, first: FirstPass) -> tuple[Note, ...]:
        """A note if a rule chose the size, and the rows that were picked to check on it are not independent."""
        if not isinstance(self.n_components, str) or first.ridden is None:
            return ()
        return serial_notes(self._scores(None)(first.ridden), first.ridden.index, first.treatment.lag)

    def _holding(self, fitted: Fitted) -> Self:
        """A model with these parameters and those fitted attributes."""
        for name, value in fitted.items():
            if isinstance(value, np.ndarray) and name not in quantities.QUANTITIES:
                raise TypeError(f"The fitted array {name} needs a row in QUANTITIES, in models/results/quantities.py.")
        model = copy.copy(self)
        model.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")} | fitted
        return model

    def _publish(self, fitted: Fitted, notes: list[Note], layout: Layout, passes: int) -> Self:
        """Take on a finished fit in one step, and then warn."""
        found = fit.as_warnings(notes, layout)
        record = {"n_passes_": passes, "warnings_": [str(warning) for warning in found]}
        self.__dict__ = self._holding(fitted | record).__dict__
        for warning in found:
            warnings.warn(warning, stacklevel=3)
        return self

    # The fitted state

    def fitted_attributes(self) -> Fitted:
        """Everything that the fit found.

        Returns
        -------
        dict
            The attributes that end in an underscore, by name. It is empty before a fit.
        """
        return {name: value for name, value in vars(self).items() if name.endswith("_")}

    @property
    def is_fitted(self) -> bool:
        """Whether the model has components."""
        return "components_" in vars(self)

    @property
    def is_rotated(self) -> bool:
        """Whether the components have been rotated to simple structure."""
        return "rotation_" in vars(self)

    def require_fit(self) -> None:
        """Insist that the model is fitted.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If it is not.
        """
        if not self.is_fitted:
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit first, or load a saved model."
            )

    def modelled_features(self) -> Array:
        """Tell which features the model describes.

        Returns
        -------
        boolean array of shape (n_features,)
            False for masked features and, except in PCA and PPCA, for constant ones.
        """
        return ~np.isnan(self.mean_)

    def unit_loadings(self) -> tuple[Array, Array]:
        """Describe the components as if each had unit variance.

        Returns
        -------
        loadings : array of shape (n_components, n_features)
            In the model's units. A mixture has one such array for each cluster.
        correlations : array of the same shape
            Between each component and each feature.
        """
        raise NotImplementedError

    def _scores(self, method: str | None) -> RowFunction:
        """The function from a panel to its scores."""
        raise NotImplementedError

    def _generator(self) -> tuple[Array, Array | float]:
        """The matrix (L, D) and offset (D) that map scores to the modelled features, in the model's units."""
        raise NotImplementedError

    def _scaling(self) -> Scaling:
        columns = np.flatnonzero(self.modelled_features())
        gain = self.feature_weights_[columns] / self.scale_[columns]
        return Scaling(np.flatnonzero(~np.isnan(self.mean_)), columns, self.mean_[columns], gain, self.missing)

    # Using a fit

    def match_input(self, X: Any) -> Table:
        """Open new data and match its features to the model's, by label where both have them. No rows are read.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path

        Returns
        -------
        Table
            The data, with its columns in the model's order. If the model is of anomalies, kernels see those.
        """
        self.require_fit()
        table = match_table(X, self.layout_, type(self).__name__, self.dim)
        for text in (*table.doubts, *doubts_about(table), *doubts_about_units(vars(self).get("summary_"))):
            warnings.warn(text, stacklevel=3)
        return anomalies.as_anomalies(self, table)

    def match_weighted(self, X: Any, sample_weight: Any) -> tuple[Table, Any]:
        """Do as `match_input` does, for data whose weights may be one of its columns.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
        sample_weight : array with one value for each sample, a column's name, or None

        Returns
        -------
        table : Table
        weights : their values, or None
        """
        self.require_fit()
        X, weights = parted_from_weights(X, sample_weight, self.layout_)
        return self.match_input(X), weights

    def fit_transform(
        self, X: Any, y: None = None, sample_weight: Any = None, *, checkpoint: PathLike | None = None
    ) -> Any:
        """Fit the model, and give the scores of the same rows.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by features, of any size.
        y : None
            Ignored.
        sample_weight : array with one value for each sample, optional
            Or the name of the column that holds them. `weighting` says what they mean.
        checkpoint : path, optional
            A folder in which the fit's progress is kept.

        Returns
        -------
        array or DataArray of shape (n_samples, n_components)
            Labelled if `X` is, and lazy if it is.
        """
        X, sample_weight = parted_from_weights(X, sample_weight)
        return self.fit(X, sample_weight=sample_weight, checkpoint=checkpoint).transform(X)

    def transform(self, X: Any, method: str | None = None) -> Any:
        """Give each row's scores on the components.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        method : str, optional
            "bartlett" gives the unbiased scores of PPCA and FA, in place of posterior means, and "ten_berge" scores
            whose correlations, in complete rows, are the factors'. "map" gives ICA's likeliest sources under its noise.

        Returns
        -------
        array or DataArray of shape (n_samples, n_components)
            Labelled if `X` is, and lazy if it is. A row that is left out for its gaps is NaN.
        """
        table = self.match_input(X)
        scores = remembered(self, repr(method), partial(self._scores, method))
        values = rowwise.map_rows(table, scores, (self.n_components_,), self._scores_needs())
        if table.labels is None:
            return values
        units = quantities.model_units(self.scale_, self.layout_.fields, self.unit_powers().get("scores"))
        return table.per_row(values, "scores", "component", units)

    def inverse_transform(self, Z: Any) -> Any:
        """Map scores back to features.

        Parameters
        ----------
        Z : array, DataArray or path, of shape (n_samples, n_components)
            Scores, as `transform` gives them. If they are labelled with only some components, as
            `scores.sel(component=[0, 2])` is, the result is the mean plus the part of those.

        Returns
        -------
        array, DataArray or Dataset
            In the input's units; on the training input's grid if `Z` is labelled. Lazy if `Z` is. A model with a
            climatology or a trend gives anomalies.
        """
        self.require_fit()
        scores = rowwise.open_scores(Z)
        names = self.get_feature_names_out()
        given = rowwise.labelled_components(scores, names)
        matrix, offset = self._generator()
        offset = offset + np.delete(self._mean_scores(), given) @ np.delete(matrix, given, axis=0)
        decoder = Decoder(self._scaling(), self.mean_)
        layout = patterns.decoded_layout(self, whole=len(given) == len(names))
        return rowwise.decode_scores(
            scores, layout, names, given, lambda panel: decoder(panel.values @ matrix[given] + offset)
        )

    def _mean_scores(self) -> Array:
        """The scores of the mean row."""
        return np.zeros(self.n_components_)

    def reconstruct(self, X: Any) -> Any:
        """Give the part of the data that the model explains.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.

        Returns
        -------
        array, DataArray or Dataset
            Shaped and labelled like `X`, in its units, and lazy if it is. Any climatology and trend are added back.
        """
        table = self.match_input(X)
        return table.like_input(self._map(*rowwise.restoring(table, self._reconstruction()), (self.n_features_in_,)))

    def reconstruction_error(self, X: Any, per_row: bool = False) -> Any:
        """Give the mean squared difference between the observed entries and their reconstruction.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        per_row : bool, default False
            Whether to give each row's own mean.

        Returns
        -------
        float; or with `per_row` an array or DataArray of shape (n_samples,), lazy if `X` is
        """
        table = self.match_input(X)
        squared = partial(rowwise.squared_error, self._reconstruction())
        if per_row:
            return table.per_row(self._map(table, partial(rowwise.row_means, squared), ()), "reconstruction_error")
        total, count = self._total(table, squared)
        return total / count

    def _reconstruction(self) -> RowFunction:
        scores = self._scores(None)
        matrix, offset = self._generator()
        decoder = Decoder(self._scaling(), self.mean_)
        return lambda panel: decoder(scores(panel) @ matrix + offset)

    def _needs(self) -> Needs:
        return map_needs(self.n_features_in_, self.n_components_)

    def _scores_needs(self) -> Needs:
        return self._needs()

    def _map(self, table: Table, function: RowFunction, tail: tuple[int, ...], dtype: Any = None) -> Any:
        return rowwise.map_rows(table, function, tail, self._needs(), dtype)

    def _total(self, table: Table, function: RowFunction, sample_weight: Any = None) -> tuple[float, float]:
        """One pass to the sum of a function's values, and their number."""
        table = with_sample_weight(table.with_sizes(), sample_weight)
        sums = rowwise.reduce_rows(table, partial(weighted_total, function), self._needs(), "scoring")
        total, count, square_weight = sums.terms
        if not count:
            raise ValueError(
                "There is nothing to score: every row is missing, left out for its gaps, or has weight zero."
            )
        scale = count / square_weight if self.weighting == "sampling" else 1
        return float(total * scale), float(count * scale)

    # Results

    def summary(self, *, cutoff: float = 0.1) -> Description:
        """Describe the fitted model, as `scalable-fa info` does.

        Parameters
        ----------
        cutoff : float, default 0.1
            Smaller loadings are left blank in the text.

        Returns
        -------
        str
            A notebook shows it as tables.
        """
        self.require_fit()
        return sheets.described(self, self._sheets(), cutoff)

    def _sheets(self) -> list[Sheet]:
        """The tables that follow the overview."""
        return []

    def patterns(self, kind: str = "component") -> xr.DataArray | xr.Dataset:
        """Give the components on the training input's grid.

        Parameters
        ----------
        kind : "component", "regression", "correlation" or "mean"
            "component" gives them as fitted; for ICA, the mixing patterns. "regression" gives the change in each
            feature, in its own units, for one deviation of the component, and "correlation" the correlation of the two.
            "mean" gives the mean, or that of each of a mixture's clusters.

        Returns
        -------
        DataArray, or Dataset if the model was fitted to one
            With the dimension `component`, except for a mean, and for a mixture `cluster`, before those of the
            features. Each has a `long_name`, and `units` where they are known.
        """
        self.require_fit()
        return patterns.of_kind(self, kind)

    def component_patterns(self) -> Array:
        """Give each component's pattern as it was fitted, without labels.

        Returns
        -------
        array of shape (n_components, n_features)
            A mixture has one such array for each cluster.
        """
        return self.components_

    def unit_powers(self) -> dict[str, int]:
        """Give the units of the results that differ in them from one kind of model to another.

        Returns
        -------
        dict
            For "scores" and for fitted arrays such as "components_", the power of the scaled features' unit that
            they are in; and for "patterns", if those are not `components_`. What is left out gets no `units`.
        """
        return {}

    def to_dataset(self) -> xr.Dataset:
        """Give every fitted quantity, with the training input's coordinates.

        Returns
        -------
        Dataset
            Named like the attributes, without the underscore. After a fit to a Dataset, a quantity over the features
            has one variable for each of the input's, such as `components_sst`.
        """
        self.require_fit()
        return quantities.to_dataset(self._exported(), type(self).__name__, self.unit_powers())

    def _exported(self) -> Fitted:
        return self.fitted_attributes()

    def save(
        self,
        path: PathLike,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
        *,
        keep_rows: bool = False,
    ) -> None:
        """Write the model to a Zarr folder, which `scalable_fa.load` and `xarray.open_zarr` open.

        Parameters
        ----------
        path : path or URL
            The folder appears there only when it is whole.
        overwrite : bool, default False
            Whether to replace a Zarr store that is there.
        storage_options : dict, optional
            Passed to fsspec, and never saved.
        keep_rows : bool, default False
            Whether to store a summary from which the training rows could be recovered, as that of wide data can.

        Returns
        -------
        None
        """
        self.require_fit()
        stores.save(self, path, overwrite, storage_options, keep_rows)

    # scikit-learn's protocol

    @property
    def feature_names_in_(self) -> Array:
        """The features' names, where they are all strings."""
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
        return self.is_fitted

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "raise"
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _repr_html_inner(self) -> str:
        return sheets.described(self, [], 0)._repr_html_() if self.is_fitted else super()._repr_html_inner()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}
