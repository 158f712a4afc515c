"""`Model`: an estimator of one field."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from scalable_fa.algebra.latent.inference import weighted_total
from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.algebra.moments.memory import Memory
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.rows.preprocessing import checked_steps, undoing
from scalable_fa.algebra.types import Array
from scalable_fa.data.columns import split_off_weights
from scalable_fa.data.integrity import check_integrity
from scalable_fa.data.layout import Layout
from scalable_fa.data.output.publication import PathLike
from scalable_fa.data.preprocessed import needed_features, preprocessed
from scalable_fa.data.summary import Summary
from scalable_fa.data.table import Table, match_table
from scalable_fa.data.time.times import Period
from scalable_fa.data.weights import feature_weights, scale_groups, with_sample_weight
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.system.doubts import trusting
from scalable_fa.models.core import annotation, checks, doubts, fit, projection, rowwise
from scalable_fa.models.core.anomalies import design_for
from scalable_fa.models.core.estimator import Estimator
from scalable_fa.models.core.fit import Fitted, Input, Outcome, Posed, Saving
from scalable_fa.models.core.memo import remembered
from scalable_fa.models.core.projection import Anomalies
from scalable_fa.models.results import quantities, tables
from scalable_fa.models.storage import stores
from scalable_fa.models.storage.migrations import Stored
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.em_costs import map_needs
from scalable_fa.solvers.problem import Problem, Solution, Stopping

RowFunction = Callable[[Panel], Array]


class NothingToScoreError(ValueError):
    """No row of the input counts towards a score."""


class Model(ClassNamePrefixFeaturesOutMixin, Estimator):
    """An estimator of one field. A subclass poses its `_problem`, and turns the solution into `_attributes`."""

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
    n_features_in_: int
    n_effective_: float
    memory_: dict[str, Any] | None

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
        problem = self._checked_problem()
        if isinstance(X, Summary):
            fitted, notes = self._fit_summary(problem, X, sample_weight)
            return self._publish(Outcome(fitted | self._holding_out(None), notes, X.layout, passes=0))
        if start_from is not None:
            self._check_start(start_from)
        data = self._preprocessed(Input.open(X, self.dim, sample_weight))
        doubts.check_units(self, data.table.layout, problem)
        design = design_for(self, data.table)
        treatment = replace(self._treatment(data.table.layout), design=design)
        routes = fit.routes_for(problem, data.shape, treatment)
        period = data.times.period() if data.times else None
        return self._fit(Posed(data, problem, routes, treatment, period, start_from), checkpoint)

    def _preprocessed(self, data: Input) -> Input:
        """An input to fit, with the steps that `preprocess` asks for."""
        steps = checked_steps(self.preprocess)
        return data.preprocessed(steps, self._treatment(data.table.layout).weights) if steps else data

    def _solve(self, posed: Posed, saving: Saving | None) -> Outcome:
        data = posed.data
        layout = data.table.layout
        treatment = posed.treatment
        gap_routes = posed.problem.gap_routes(data.shape, self.missing)
        with data.passes(posed.routes, self.random_state, saving, gap_routes=gap_routes) as passes:
            store_notes = data.notes()
            problem = self._with_start(self._along_time(posed.problem, data.table), data.table, posed.start_from)
            self._before_first_pass(passes)
            first = FirstPass.of_rows(passes, treatment, problem.extra_kernels(passes))
            doubts.check_not_a_matrix(data.table, first.raw)
            doubts.check_values(first.raw, treatment.weights > 0, layout)
            solution = problem.solve(first, passes)
            fitted, notes = self._results(problem, solution, layout, posed.period)
        fitted |= self._holding_out(passes.sample, solution.first.baseline)
        return Outcome(fitted, [*store_notes, *notes], layout, passes.count)

    def _before_first_pass(self, passes: Passes) -> None:
        """Ask for anything that the model wants of the first pass beyond its problem's needs."""

    def _holding_out(self, sample: Panel | None, baseline: Baseline | None = None) -> Fitted:
        """What a fit keeps of any sample of its raw rows, from which a `baseline` may have to be taken."""
        return {}

    def _check_parameters(self) -> None:
        checks.check_components(self.n_components)
        super()._check_parameters()
        self._problem(Stopping(self.tol, self.max_iter))  # which checks those that only this kind of model has

    def _checked_problem(self) -> Problem:
        """The parameters as the solvers take them."""
        self._check_parameters()
        return self._problem(Stopping(self.tol, self.max_iter))

    def _treatment(self, layout: Layout) -> Treatment:
        """Each feature's weight and scale group, and the policy for gaps, for an input with this layout."""
        weights = feature_weights(layout, self.feature_weights)
        groups = scale_groups(layout, self.standardize)
        if self.standardize == "binomial" and (self.climatology or self.detrend):
            raise ValueError('standardize="binomial" is for dosages, not anomalies. Leave out climatology and detrend.')
        return Treatment(weights, groups, self.missing, sampling=self.weighting == "sampling")

    @abstractmethod
    def _problem(self, stopping: Stopping) -> Problem:
        """Check the model's own parameters, and pose its problem."""

    def _check_start(self, start_from: Any) -> None:
        """Refuse a `start_from` that this model cannot start from."""
        raise TypeError(f"{type(self).__name__} takes no start_from. PPCA, FactorAnalysis and mixtures do.")

    def _along_time(self, problem: Problem, table: Table) -> Problem:
        """The problem, with how a table's rows follow one another if that matters to it."""
        return problem

    def _with_start(self, problem: Problem, table: Table, start_from: Any) -> Problem:
        """The problem with any initial model that the user gave, matched to the input by label."""
        return problem

    @abstractmethod
    def _attributes(self, solution: Solution[Any]) -> tuple[Fitted, list[Note]]:
        """The model's own fitted attributes and notes. `self` is a draft that has the attributes common to all."""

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
        fitted |= fit.component_memory(fitted, solution.first)
        fitted |= self._holding(fitted)._derived()
        weights_given = not isinstance(self.feature_weights, str | None)
        dominant = fit.dominant_variable(layout, problem, solution, weights_given)
        common_notes = fit.common_notes(solution, type(self).__name__)
        return fitted, [*dominant, *common_notes, *own_notes]

    # The fitted state

    @property
    def is_rotated(self) -> bool:
        """Whether the components have been rotated to simple structure."""
        return "rotation_" in vars(self)

    @property
    def autocorrelation_(self) -> Array:
        """The features' mean autocorrelation in the training rows, from lag 0 to the last lag that matters."""
        return Memory.from_fields(self.memory_).autocorrelation()

    def _memory(self) -> Memory:
        """What the fit found of the rows' memory. It is false if they show none."""
        self._require_fit()
        return Memory.from_fields(self.memory_)

    def _counted_rows(self) -> float:
        """The training rows that a test could count if they had no memory."""
        return self.n_effective_ * self._memory().inflation()

    def _input_units(self) -> Array:
        """The size of one model unit in each feature's own units; NaN if it is masked."""
        return self.scale_ / np.where(self.feature_weights_, self.feature_weights_, np.nan)

    def modelled_features(self) -> Array:
        """Tell which features the model describes.

        Returns
        -------
        boolean array of shape (n_features,)
            False for masked features and, except in PCA and PPCA, for constant ones.
        """
        return ~np.isnan(self.mean_)

    @abstractmethod
    def _unit_loadings(self) -> tuple[Array, Array]:
        """The loadings of unit-variance components, in the model's units, and their correlations with the features.

        Both have the shape of `components_`.
        """

    @abstractmethod
    def _scores(self, method: str | None) -> RowFunction:
        """The function from a panel to its scores."""

    def _scaling(self) -> Scaling:
        columns = np.flatnonzero(self.modelled_features())
        gain = self.feature_weights_[columns] / self.scale_[columns]
        return Scaling(np.flatnonzero(~np.isnan(self.mean_)), columns, self.mean_[columns], gain, self.missing)

    # Using a fit

    def _match_input(self, X: Any, anomalies: Anomalies = False) -> Table:
        """Open new data with its columns in the model's order, and as anomalies if the model is of those."""
        self._require_fit()
        with self._trusting():
            table = match_table(X, self.layout_, type(self).__name__, self.dim, self._needed_features())
            doubts.check_absent(self, table, self.layout_, self._needed_features())
            check_integrity(table)
            for text in table.doubts:
                warnings.warn(text, stacklevel=3)
            doubts.check_scale_of_rows(self, table)
            table = table if anomalies and anomalies != "own" else self._as_fitted(table)
            return projection.prepared(self, table, anomalies)

    def _needed_features(self) -> Array:
        """Which features have a bearing on results. New data need not have the others."""
        return needed_features(self.modelled_features(), self.layout_)

    def _as_fitted(self, table: Table) -> Table:
        """A matched table, with the steps that were done to the training rows."""
        return preprocessed(table, self.layout_.preprocess, self.feature_weights_)

    def _undoing(self, decode: Callable[[Any], Array]) -> Callable[[Any], Array]:
        """A function that gives features, followed by undoing the steps. Anomalies stay as they are."""
        steps = self.layout_.preprocess
        return partial(undoing, steps, decode) if steps and self.anomalies_ is None else decode

    def _assumes(self) -> str:
        """The key of `ASSUMPTIONS` for what the model takes for granted of any rows, or "" for nothing."""
        return ""

    def _match_weighted(self, X: Any, sample_weight: Any) -> tuple[Table, Any]:
        """`_match_input`, and the weights, which may be one of the columns."""
        self._require_fit()
        with self._trusting():
            X, weights = split_off_weights(X, sample_weight, self.layout_)
        return self._match_input(X), weights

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
        X, sample_weight = split_off_weights(X, sample_weight)
        self.fit(X, sample_weight=sample_weight, checkpoint=checkpoint)
        with trusting([*doubts.OF_VALUES, "anomalies"]):  # the fit has seen these rows
            return self.transform(X)

    def transform(self, X: Any, method: str | None = None, *, anomalies: Anomalies = False) -> Any:
        """Give each row's scores on the components.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        method : str, optional
            "bartlett" gives the unbiased scores of PPCA and FA, in place of posterior means, and "ten_berge" scores
            whose correlations, in complete rows, are the factors'. "map" gives ICA's likeliest sources under its noise.
            "mean" makes PCA count a gap as the mean, where by default it places a row by its observed entries.
            With `dynamics`, scores rest on the whole series, and with "filter" only on the rows up to their own.
        anomalies : False, True or "own"
            False: `X` holds raw values, and loses the model's mean, climatology and trend. True: it holds anomalies
            already. "own": it loses its own climatology and trend, of the kinds that the model removed, or else its own
            mean. That takes one pass at once, and uses any `base_period` if `X` has samples in it.

        Returns
        -------
        array or DataArray of shape (n_samples, n_components)
            Labelled if `X` is, and lazy if it is. A row that is left out for its gaps is NaN.
        """
        table = self._match_input(X, anomalies)
        values = self._score_values(table, method)
        if table.labels is None:
            return values
        units = quantities.model_units(self.scale_, self.layout_, self._unit_powers().get("scores"))
        return table.per_row(values, "scores", "component", units)

    def annotate(self, adata: Any, key: str | None = None) -> None:
        """Add the scores, components and variances to an AnnData, where scanpy keeps them.

        For PCA those are `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`. For other models they are named like
        `obsm["X_fa"]`, `varm["fa_loadings"]` and `uns["fa"]`, with "ppca", "fa", "ica" or "mfa". A mixture has no
        `varm`. A gene that the model does not use has the loading 0.

        Parameters
        ----------
        adata : AnnData, or the path of a local `.h5ad` file or Zarr store; or a list or glob of them
            A file is changed in place, and its matrices are not written again.
        key : str, optional
            One name for all three, as scanpy's `key_added` is. Whatever has that name is replaced.

        Returns
        -------
        None
        """
        self._require_fit()
        with self._trusting():
            annotation.annotate(self, adata, key)

    def _score_values(self, table: Table, method: str | None) -> Any:
        """The scores of a matched table, without labels."""
        scores = remembered(self, repr(method), partial(self._scores, method))
        return rowwise.map_rows(table, scores, (self.n_components_,), self._scores_needs())

    @abstractmethod
    def inverse_transform(self, Z: Any) -> Any:
        """Map scores back to features."""

    def reconstruct(self, X: Any, *, anomalies: Anomalies = False) -> Any:
        """Give the part of the data that the model explains.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        anomalies : False, True or "own"
            What `X` holds, as for `transform`.

        Returns
        -------
        array, DataArray or Dataset
            Shaped and labelled like `X`, in its units, and lazy if it is. What was taken from it is added back.
            The steps of `preprocess` are undone, back to any "total".
        """
        table = self._match_input(X, anomalies)
        return table.like_input(self._reconstructed(table))

    def _reconstructed(self, table: Table) -> Any:
        """The reconstruction of a matched table, without labels."""
        return self._map(*rowwise.restoring(table, self._reconstruction()), (self.n_features_in_,))

    def reconstruction_error(self, X: Any, per_row: bool = False, *, anomalies: Anomalies = False) -> Any:
        """Give the mean squared difference between the observed entries and their reconstruction.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        per_row : bool, default False
            Whether to give each row's own mean.
        anomalies : False, True or "own"
            What `X` holds, as for `transform`.

        Returns
        -------
        float; or with `per_row` an array or DataArray of shape (n_samples,), lazy if `X` is
        """
        table = self._match_input(X, anomalies)
        if per_row:
            return table.per_row(self._row_errors(table), "reconstruction_error")
        total, count = self._error_total(table)
        return total / count

    def _row_errors(self, table: Table) -> Any:
        """The mean squared error of each row of a matched table, without labels."""
        return self._map(table, partial(rowwise.row_means, partial(rowwise.squared_error, self._reconstruction())), ())

    def _error_total(self, table: Table) -> tuple[float, float]:
        """The sum of the squared errors, and their number."""
        return self._total(table, partial(rowwise.squared_error, self._reconstruction()))

    @abstractmethod
    def _reconstruction(self) -> RowFunction:
        """The function from a panel to the part of it that the model explains, in the input's units."""

    def _needs(self) -> Needs:
        return map_needs(self.n_features_in_, self.n_components_)

    def _scores_needs(self) -> Needs:
        return self._needs()

    def _map(self, table: Table, function: RowFunction, tail: tuple[int, ...], dtype: Any = None) -> Any:
        return rowwise.map_rows(table, function, tail, self._needs(), dtype)

    def _total(self, table: Table, function: RowFunction, sample_weight: Any = None) -> tuple[float, float]:
        """One pass to the sum of a function's values, and their number."""
        table = with_sample_weight(table.with_sizes(), sample_weight)
        return self._checked_total(
            rowwise.reduce_rows(table, partial(weighted_total, function), self._needs(), "scoring")
        )

    def _checked_total(self, sums: Sums) -> tuple[float, float]:
        """A sum and its number of terms, from what `weighted_total` gives."""
        total, count, square_weight = sums.terms
        if not count:
            raise NothingToScoreError(
                "There is nothing to score: every row is missing, left out for its gaps, or has weight zero."
            )
        scale = count / square_weight if self.weighting == "sampling" else 1
        return float(total * scale), float(count * scale)

    # Results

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
        self._require_fit()
        checks.check_choice("kind", kind, ("component", "regression", "correlation", "mean"))
        layout = self.layout_
        if kind == "mean":
            means = self._means()
            title = "mean of {}" if self.anomalies_ is None else "mean anomaly of {}"
            return quantities.label_numbered(layout.described(title), means, ("cluster",) * (means.ndim - 1))
        if kind == "component":
            powers = self._unit_powers()
            power = powers.get("patterns", powers.get("components_"))
            quantity = replace(quantities.QUANTITIES["components_"], power=power)
            layout = quantities.described(layout, self.scale_, quantity)
            return quantities.label_components(layout, self._component_patterns())
        loadings, correlations = self._unit_loadings()
        if kind == "correlation":
            layout = layout.described("correlation of {} with the score", lambda _: "1")
            return quantities.label_components(layout, correlations)
        weights = np.where(self.feature_weights_, self.feature_weights_, np.nan)
        layout = layout.described("change in {} for one deviation of the score")
        return quantities.label_components(layout, loadings * self.scale_ / weights)

    def _means(self) -> Array:
        """The mean (D), or that of each cluster (K, D)."""
        return self.mean_

    def _decoded_layout(self, whole: bool) -> Layout:
        """The labels for `inverse_transform`, which gives the input's own quantity, its anomalies, or a part."""
        if whole and self.anomalies_ is None:
            return self.layout_
        title = "{}" if self.anomalies_ is None else "anomaly of {}"
        return self.layout_.described(title if whole else f"{title}, from some components")

    def _component_patterns(self) -> Array:
        """Each component's pattern as it was fitted, without labels."""
        return self.components_

    def _unit_powers(self) -> dict[str, int]:
        """The power of the scaled features' unit that "scores", "patterns" and arrays such as "components_" are in.

        "patterns" is by default as "components_". Anything else that is left out gets no `units`.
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
        self._require_fit()
        return quantities.to_dataset(self._exported(), type(self).__name__, self._unit_powers())

    def _exported(self) -> Fitted:
        return self._fitted_attributes()

    def _to_stored(self, keep_rows: bool) -> Stored:
        return Stored(stores.library_class(self).__name__, self.get_params(deep=False), self._fitted_attributes())

    @classmethod
    def _from_stored(cls, stored: Stored) -> Self:
        """A parameter that was not stored keeps its default, and a derived attribute that was not is worked out."""
        model: Any = cls()
        vars(model).update(stored.fitted)
        model.set_params(**{name: stores.restored(name, value, model) for name, value in stored.parameters.items()})
        vars(model).update(model._derived() | stored.fitted)
        return model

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

    def _key_facts(self) -> dict[str, str]:
        return tables.common_facts(self)
