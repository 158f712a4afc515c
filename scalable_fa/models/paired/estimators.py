"""Analyses of two fields: maximum covariance (MCA) and canonical correlation (CCA)."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr

from scalable_fa.algebra.rows.preprocessing import checked_steps
from scalable_fa.algebra.types import Array
from scalable_fa.data.columns import split_off_weights
from scalable_fa.data.files.opener import as_input
from scalable_fa.data.output.publication import PathLike
from scalable_fa.data.pairs import check_lag, side_by_side
from scalable_fa.data.table import match_table, open_table
from scalable_fa.data.time.seasons import period_of
from scalable_fa.engine.budget.sizes import MOST_RESAMPLES
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.system.doubts import trusted
from scalable_fa.models.core import checks, doubts, fit
from scalable_fa.models.core.anomalies import with_new_groups
from scalable_fa.models.core.estimator import Estimator
from scalable_fa.models.core.fit import Fitted, Input, Outcome, Saving
from scalable_fa.models.core.projection import Anomalies
from scalable_fa.models.paired import fit as paired_fitting
from scalable_fa.models.paired import own_anomalies, prediction, significance
from scalable_fa.models.paired import results as paired_results
from scalable_fa.models.paired.field import PairedField
from scalable_fa.models.paired.fit import PosedPair
from scalable_fa.models.results.text_table import TextTable
from scalable_fa.models.storage import stores
from scalable_fa.models.storage.migrations import Stored
from scalable_fa.solvers.components import Components, is_integer
from scalable_fa.solvers.problem import Solution, Stopping
from scalable_fa.solvers.two_fields.problem import SOLVERS, CrossProblem
from scalable_fa.solvers.two_fields.significance import ModeTests

POLICIES = ("auto", "drop_rows", "drop_features", "mean", "raise")
RESAMPLES_FOR_MAPS = 200
# The attributes that both fields have alike, and those of which the model gives a pair.
SHARED = (
    *("singular_values_", "squared_covariance_fraction_", "correlations_", "n_components_", "n_samples_"),
    *("solver_", "n_iter_", "n_passes_", "converged_", "warnings_", "period_", "trusted_", "n_effective_"),
)
PAIRED = (
    *("components_", "explained_variance_ratio_", "mean_", "scale_", "feature_weights_", "climatology_", "trend_"),
    *("n_features_in_", "n_pcs_"),
)


# scikit-learn would turn only the first of two results into a DataFrame, so `_on_each` has the fields do that.
@dataclass(eq=False, repr=False)
class Paired(Estimator, auto_wrap_output_keys=None):
    """An estimator of two fields. Its state is `fields_`, from which the other attributes are taken."""

    n_components: int | None = None
    _: KW_ONLY
    lag: int = 0
    solver: str = "auto"
    missing: str = "auto"

    _component_noun: ClassVar[str] = "mode"
    _choices: ClassVar = {"solver": SOLVERS, "missing": POLICIES}

    fields_: tuple[PairedField, PairedField] = dataclasses.field(init=False)
    singular_values_: Array = dataclasses.field(init=False)
    squared_covariance_fraction_: Array = dataclasses.field(init=False)
    correlations_: Array = dataclasses.field(init=False)
    n_effective_: float = dataclasses.field(init=False)
    n_pcs_: tuple[Any, Any] = dataclasses.field(init=False)

    # Fitting

    def fit(self, X: Any, Y: Any, sample_weight: Any = None, *, checkpoint: PathLike | None = None) -> Self:
        """Fit the model to the samples that two fields share. A fit that fails leaves it as it was.

        Parameters
        ----------
        X, Y : array, DataFrame, xarray object or path
            Samples by features, of any size. Samples are matched by label, or by position where there are none.
            Yearly, monthly and daily ones are matched by their period, whatever their stamps and calendars.
        sample_weight : array with one value for each sample of `X`, optional
            Or the name of the column of `X` that holds them. `weighting` says what they mean.
        checkpoint : path, optional
            A folder in which progress is kept. Running the same fit again resumes from it.

        Returns
        -------
        self
        """
        return self._fit(self._pose(X, Y, sample_weight), checkpoint)

    def _check_parameters(self) -> None:
        if self.n_components is not None:
            checks.check_count("n_components", self.n_components)
        super()._check_parameters()
        check_lag(self.lag)
        self._checked_pcs()

    def _solve(self, posed: PosedPair, saving: Saving | None) -> Outcome:
        find = paired_fitting.solved_with_best_policy if self.missing == "auto" else paired_fitting.solved
        with saving or nullcontext(Checkpoint()) as progress:
            solution, notes, passes = find(*own_anomalies.removed(posed, progress), self.random_state)
        notes = [*posed.data.notes(), *fit.common_notes(solution, type(self).__name__), *notes]
        notes += own_anomalies.notes(solution.first, posed.layouts)
        layout = posed.data.table.layout
        attributes = paired_fitting.field_attributes(solution, layout, posed)
        attributes[1]["timing_"] = posed.timing
        fields = []
        for field, fitted in zip(posed.fields, attributes, strict=True):
            field.set_params(missing=solution.first.treatment.missing)
            fitted["trusted_"] = sorted(trusted())
            fields.append(field._holding(fitted | field._holding(fitted)._derived()))
        return Outcome(_attributes_of(fields), notes, layout, passes)

    def _pose(self, X: Any, Y: Any, sample_weight: Any = None) -> PosedPair:
        """Check the parameters, open both fields and match their samples. No rows are read."""
        if Y is None:
            raise TypeError(f"{type(self).__name__} needs two fields, X and Y.")
        self._check_parameters()
        n_pcs = self._checked_pcs()
        X, sample_weight = split_off_weights(X, sample_weight)
        inputs = (X, as_input(Y))
        fields = self._unfitted_fields(inputs[0], n_pcs)
        opened = [open_table(data, field.dim) for data, field in zip(inputs, fields, strict=True)]
        first, second = paired_fitting.paired_tables(opened[0], opened[1], sample_weight, self.lag)
        first, second = (
            field._preprocessed(Input(table, 0)).table for field, table in zip(fields, (first, second), strict=True)
        )
        data = Input(side_by_side(first, second), 0 if all(table.sized for table in opened) else 1)
        layouts = (first.layout, second.layout)
        treatment = paired_fitting.joined_treatment(fields[0]._treatment(layouts[0]), fields[1]._treatment(layouts[1]))
        designs = own_anomalies.designs_of(self, first, second)
        if own_anomalies.are_alike(designs):
            treatment = replace(treatment, design=designs[0])
            designs = ()
        widths = (first.layout.width, second.layout.width)
        stopping = Stopping(self.tol, self.max_iter)
        problem = CrossProblem(self.n_components, stopping, self.solver, widths, len(first.matrix.parts), n_pcs)
        for field, layout in zip(fields, layouts, strict=True):
            doubts.check_units(field, layout, problem)
        routes = fit.routes_for(problem, data.shape, treatment)
        timing = prediction.timing_of(opened[0], opened[1], (first, second), self.lag)
        period = period_of(data.table)
        return PosedPair(data, problem, routes, treatment, period, None, fields, (first, second), designs, timing)

    def _checked_pcs(self) -> tuple[Components, Components] | None:
        """The principal components to whiten in each field, or None if there is no whitening."""
        return None

    def _unfitted_fields(self, first_input: Any, n_pcs: Any) -> tuple[PairedField, PairedField]:
        """Each field with its own parameters. Two names in `dim` are one for each, unless the first field has both."""
        dims = _for_each(self.dim)
        if all(isinstance(dim, str) and dim in getattr(first_input, "dims", ()) for dim in dims) and dims[0] != dims[1]:
            dims = (self.dim, self.dim)
        common = {name: getattr(self, name) for name in ("n_components", "climatology", "detrend", "weighting")}
        common["base_period"] = self.base_period
        common["missing"] = "drop_rows" if self.missing == "auto" else self.missing
        own = zip(_for_each(n_pcs), dims, _for_each(self.standardize), _for_each(self.feature_weights), strict=True)
        first, second = (
            PairedField(n_pcs=pcs, dim=dim, standardize=standardize, feature_weights=weights, **common)
            for pcs, dim, standardize, weights in own
        )
        for field, steps in zip((first, second), self._steps_of_fields(), strict=True):
            field.preprocess = list(steps) or None
        return first, second

    def _steps_of_fields(self) -> tuple[tuple[str, ...], ...]:
        """Two names in a tuple could be two steps, or one for each field, and so are refused."""
        given = self.preprocess
        if isinstance(given, list | tuple) and len(given) == 2:
            if not all(isinstance(item, str) for item in given):
                return checked_steps(given[0]), checked_steps(given[1])
            if isinstance(given, tuple):
                raise ValueError(
                    f"preprocess={given!r} can be read in two ways. For both steps in both fields, give the list "
                    f"{list(given)!r}; for one step in each field, give {([given[0]], [given[1]])!r}."
                )
        return (checked_steps(given),) * 2

    # The fitted state

    def _fields(self) -> tuple[PairedField, PairedField]:
        self._require_fit()
        return self.fields_

    def _holding(self, fitted: Fitted) -> Self:
        """Each field is also told its pair, for `regress` on the other field."""
        copies = tuple(copy.copy(field) for field in fitted["fields_"])  # so that nothing refers to itself
        pair = super()._holding(fitted | {"fields_": copies})
        for field, twin in zip(fitted["fields_"], copies, strict=True):
            twin._pair = None
            field._pair = pair
        return super()._holding(fitted)

    @property
    def _is_whitened(self) -> bool:
        """Whether the modes are those of whitened fields, as in CCA."""
        return self._checked_pcs() is not None

    # Using a fit

    def transform(self, X: Any = None, Y: Any = None, *, anomalies: Anomalies = False) -> Any:
        """Give the scores of either field, or of both.

        Parameters
        ----------
        X, Y : array, DataFrame, xarray object or path, optional
            Samples by that field's features. Each keeps its own samples, which need not be the other's.
        anomalies : False, True or "own"
            What the fields hold, as for `PCA.transform`.

        Returns
        -------
        array or DataArray of shape (n_samples, n_components); a pair of them if both fields are given
            Labelled if the field is, and lazy if it is. A row that is left out for its gaps is NaN. With a `lag`, a
            score of `X` goes with that of `Y` so many steps later.
        """
        return self._on_each("transform", X, Y, anomalies=anomalies)

    def explained_variance_of(self, X: Any = None, Y: Any = None, *, anomalies: Anomalies = False) -> Any:
        """Give the share of either field's variance, or of both, that each mode's pattern accounts for.

        Parameters
        ----------
        X, Y, anomalies
            As for `transform`.

        Returns
        -------
        array or DataArray of shape (n_components,); a pair of them if both fields are given
            As from `PCA.explained_variance_of`.
        """
        return self._on_each("explained_variance_of", X, Y, anomalies=anomalies)

    def fit_transform(self, X: Any, Y: Any, sample_weight: Any = None, *, checkpoint: PathLike | None = None) -> Any:
        """Fit the model, and give the scores of both fields.

        Parameters
        ----------
        X, Y, sample_weight, checkpoint
            As for `fit`.

        Returns
        -------
        pair of arrays or DataArrays of shape (n_samples, n_components)
        """
        X, sample_weight = split_off_weights(X, sample_weight)
        return self.fit(X, Y, sample_weight, checkpoint=checkpoint).transform(X, Y)

    def inverse_transform(self, X: Any = None, Y: Any = None) -> Any:
        """Map the scores of either field, or of both, back to its features.

        Parameters
        ----------
        X, Y : array, DataArray or path, optional
            That field's scores, as `transform` gives them.

        Returns
        -------
        array, DataArray or Dataset; a pair of them if both are given
            In the field's units, and on its grid if the scores are labelled.
        """
        return self._on_each("inverse_transform", X, Y)

    def _on_each(self, method: str, *inputs: Any, **options: Any) -> Any:
        fields: Sequence[PairedField] = self._fields()
        if output := vars(self).get("_sklearn_output_config"):  # which `set_output` leaves
            fields = [copy.copy(field).set_output(**output) for field in fields]
        given = [(field, data) for field, data in zip(fields, inputs, strict=True) if data is not None]
        if method == "transform":
            given = [(self._for_scoring(field, data), data) for field, data in given]
        if not given:
            raise TypeError(f"{method} needs X, Y or both.")
        results = tuple(getattr(field, method)(data, **options) for field, data in given)
        return results if len(results) == 2 else results[0]

    def _for_scoring(self, field: PairedField, data: Any) -> PairedField:
        """A field that gives NaN for the months that a lag left out of its climatology, as they had no partner."""
        if not self.lag or field.anomalies_ is None:
            return field
        with field._trusting(), suppress(ValueError):  # scoring will say what is wrong with the data
            table = match_table(data, field.layout_, type(self).__name__, field.dim, field._needed_features())
            return with_new_groups(field, table)
        return field

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns of either field's scores, as in `mca0`.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        array of str
        """
        return self._fields()[0].get_feature_names_out()

    def patterns(self, kind: str = "component") -> tuple[Any, Any]:
        """Give the modes on each field's grid.

        Parameters
        ----------
        kind : "component", "regression", "correlation", "mean", "homogeneous" or "heterogeneous"
            "component" gives MCA's singular vectors, or CCA's canonical patterns, in the model's units. "regression"
            gives the change in each feature, in its own units, for one deviation of its field's score. "homogeneous",
            or "correlation", is each feature's correlation with that score, and "heterogeneous" with the other field's.

        Returns
        -------
        pair of DataArrays, or of Datasets for fields that were
            With the dimension `component` before those of the features.
        """
        first, second = self._fields()
        return first.patterns(kind), second.patterns(kind)

    def regress(self, X: Any, other: Any, *, anomalies: bool | None = None, lag: int = 0) -> xr.Dataset:
        """Map how any field varies with the first field's scores. For the second's, call `fields_[1].regress`.

        Parameters
        ----------
        X, other, anomalies, lag
            As for `PCA.regress`. With the second field and the lag of the fit, this tests the heterogeneous pattern.
            The scores were chosen to go with that field, so no feature gets a smaller p-value than its mode has by
            `significance`, unless that is as small as it can be.

        Returns
        -------
        Dataset
            `slope`, `correlation` and `p_value`, along `component` and the grid of `other`.
        """
        return self._fields()[0].regress(X, other, anomalies=anomalies, lag=lag)

    def significance(
        self, X: Any, Y: Any, n_resamples: int = 200, *, sample_weight: Any = None, random_state: Any = 0
    ) -> xr.DataArray:
        """Give each mode's p-value: how often fields that share only the earlier modes would give one as strong.

        One field is shifted in time against the other, which keeps the memory of both. Short records without memory are
        permuted, and in very long ones whole stretches change their sign. It takes about as many passes as a fit.

        Parameters
        ----------
        X, Y : array, DataFrame, xarray object or path
            The fields of the fit.
        n_resamples : int, default 200
            The least p-value is 1 / (n_resamples + 1), or about 1 / n_samples where there are fewer shifts.
        sample_weight : array with one value for each sample of `X`, optional
            That of the fit. A row counts as one observation, whatever its weight.
        random_state : int, NumPy generator or None, default 0

        Returns
        -------
        DataArray
            Along `component`. A weaker mode never has a smaller p-value.
        """
        checks.check_count("n_resamples", n_resamples, MOST_RESAMPLES)
        solution = self._tested(X, Y, n_resamples, sample_weight, random_state)
        significance.check_same_data(self, solution)
        coords = {"component": np.arange(self.n_components_)}
        attrs = {"long_name": "p-value of the mode", "units": "1"}
        return xr.DataArray(significance.p_values_of(self, solution), coords, name="p_value", attrs=attrs)

    def _tested(self, X: Any, Y: Any, n_resamples: int, sample_weight: Any, random_state: Any) -> Solution[ModeTests]:
        """The tests of all the modes of two fields, which are treated as those of the fit were."""
        missing = self._fields()[0].missing
        with self._trusting():
            posed = copy.copy(self).set_params(missing="drop_rows")._pose(X, Y, sample_weight)
            posed = significance.posed_test(self, posed, missing, n_resamples)
            return paired_fitting.solved(*own_anomalies.removed(posed, Checkpoint()), random_state)[0]

    def _least_p_values(self, X: Any, Y: Any) -> Array:
        """The least p-value that a feature of one field can have against each of the other's scores."""
        solution = self._tested(X, Y, RESAMPLES_FOR_MAPS, None, 0)
        p_values = significance.p_values_of(self, solution)
        return np.where(p_values > solution.parameters.resolution, p_values, 0)

    def keep(self, components: Any) -> Self:
        """Keep some of the modes.

        Parameters
        ----------
        components : int or list of int
            How many of the leading modes, or which ones.

        Returns
        -------
        model
            A copy.
        """
        model = self._holding(_attributes_of([field.keep(components) for field in self._fields()]))
        return model.set_params(n_components=model.n_components_)

    def flip(self, components: Any) -> Self:
        """Reverse the sign of some modes, in both fields.

        Parameters
        ----------
        components : int or list of int
            Which modes.

        Returns
        -------
        model
            A copy.
        """
        return self._holding(_attributes_of([field.flip(components) for field in self._fields()]))

    # Results

    def _key_facts(self) -> dict[str, str]:
        return paired_results.key_facts(self)

    def _tables(self) -> list[TextTable]:
        return [TextTable("Modes", paired_results.by_mode(self).rename_axis(columns="mode"))]

    def _component_label(self, component: int) -> str:
        share = "" if self._is_whitened else f"SCF {self.squared_covariance_fraction_[component]:.1%}, "
        return f"{super()._component_label(component)} ({share}r = {self.correlations_[component]:.2f})"

    def _strengths(self) -> tuple[Array, str]:
        """What a scree plot shows of each mode, and its name."""
        if self._is_whitened:
            return self.correlations_, "canonical correlation"
        return 100 * self.squared_covariance_fraction_, "squared covariance [%]"

    def to_dataset(self) -> xr.Dataset:
        """Give every fitted quantity, with the coordinates of both fields.

        Returns
        -------
        Dataset
            A quantity of one field ends in `_x` or `_y`, such as `components_x`. So does a dimension or a coordinate
            that both fields have and in which they differ.
        """
        self._require_fit()
        return paired_results.to_dataset(self)

    def _to_stored(self, keep_rows: bool) -> Stored:
        fields = tuple(field._to_stored(keep_rows) for field in self.fields_)
        return Stored(stores.library_class(self).__name__, self.get_params(deep=False), {}, fields)

    @classmethod
    def _from_stored(cls, stored: Stored) -> Self:
        """A parameter that could not be stored for the pair is made of each field's own."""
        fields = [PairedField._from_stored(field) for field in stored.fields]
        first, second = (field.get_params(deep=False) for field in fields)
        parameters: dict[str, Any] = {}
        for name, value in stored.parameters.items():
            omitted = isinstance(value, dict) and "omitted" in value and name in first
            parameters[name] = (first[name], second[name]) if omitted else stores.restored(name, value, None)
        return cls(**parameters)._holding(_attributes_of(fields))


def _attributes_of(fields: list[PairedField]) -> Fitted:
    """The fitted attributes of the model that has these two fields."""
    shared = {name: value for name, value in vars(fields[0]).items() if name in SHARED}
    pairs = {name: tuple(getattr(field, name) for field in fields) for name in PAIRED}
    return shared | pairs | {"fields_": tuple(fields)}


def _for_each(value: Any) -> tuple[Any, Any]:
    """A parameter's value for each field: the two of a tuple or a list, or else the same for both."""
    return (value[0], value[1]) if isinstance(value, tuple | list) and len(value) == 2 else (value, value)


class MCA(Paired):
    """Maximum covariance analysis: pairs of orthonormal patterns, one in each field, whose scores covary the most.

    They are the singular vectors of the cross-covariance.

    Parameters
    ----------
    n_components : int or None, default None
        The number of modes. None keeps the numerical rank.
    {shared pair_parameters}

    Attributes
    ----------
    singular_values_ : array of shape (n_components,)
        Of the cross-covariance, with ddof=1: the covariance of each mode's two scores.
    {shared pair_attributes}

    References
    ----------
    Bretherton, Smith and Wallace (1992), An intercomparison of methods for finding coupled patterns in climate data,
    J. Climate 5.

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> rng = np.random.default_rng(0)
    >>> shared = rng.normal(size=(500, 1))
    >>> X, Y = shared + rng.normal(size=(500, 8)), shared + rng.normal(size=(500, 5))
    >>> sfa.MCA(2).fit(X, Y).squared_covariance_fraction_.round(2)
    array([1., 0.])
    """


@dataclass(eq=False, repr=False)
class CCA(Paired):
    """Canonical correlation analysis: pairs of scores, one of each field, that correlate the most.

    It is MCA after each field's leading principal components are whitened. Scores have unit variance.

    Parameters
    ----------
    n_components : int or None, default None
        The number of modes. None keeps all that there are.
    n_pcs : int, float, None or a pair of them, default None
        How many principal components of each field to use, or what fraction of its variance. None uses every feature,
        which needs far more samples than features.
    {shared pair_parameters}

    Attributes
    ----------
    singular_values_ : array of shape (n_components,)
        Of the whitened cross-covariance, and so equal to `correlations_`.
    n_pcs_ : pair of int
        The principal components that were used.
    {shared pair_attributes}

    References
    ----------
    Hotelling (1936), Relations between two sets of variates, Biometrika 28.

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> rng = np.random.default_rng(0)
    >>> shared = rng.normal(size=(500, 1))
    >>> X, Y = shared + rng.normal(size=(500, 8)), shared + rng.normal(size=(500, 5))
    >>> sfa.CCA(1).fit(X, Y).correlations_.round(1)
    array([0.9])
    """

    n_pcs: Any = None

    def predict(self, X: Any) -> Any:
        """Predict the second field from the first, by least squares on the modes that were kept.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the first field's features.

        Returns
        -------
        array, DataFrame, DataArray or Dataset
            The second field in its units, with any climatology and trend added back; lazy if `X` is. It has a sample
            for each of `X`, labelled with the time that it is valid for: `lag` steps later, and dated within its year,
            month or day as the second field was. A row that is left out for its gaps is NaN.
        """
        first, second = self._fields()
        return prediction.predict(self._for_scoring(first, X), second, X, self.lag)

    def _checked_pcs(self) -> tuple[Components, Components]:
        pair = _for_each(self.n_pcs)
        for wanted in pair:
            count = is_integer(wanted) and wanted >= 1
            if not (wanted is None or count or (isinstance(wanted, Real) and 0 < float(wanted) < 1)):
                raise ValueError(
                    "n_pcs must be a positive integer, a variance fraction between 0 and 1, None, or a pair of them; "
                    f"not {self.n_pcs!r}."
                )
            if count and wanted < (self.n_components or 0):
                raise ValueError(f"n_components={self.n_components} is too many: n_pcs={self.n_pcs!r} allows {wanted}.")
        return pair
