"""`Linear`: what the models of one covariance matrix share, which are PCA, PPCA and FA."""

from __future__ import annotations

import copy
import warnings
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.moments.features import safe_divide
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rotation.methods import Aim, find_rotation
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.rows.preprocessing import checked_steps
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.statistics.dimension import loading_parameters
from scalable_fa.algebra.types import Array
from scalable_fa.data.columns import split_off_weights
from scalable_fa.data.layout import Layout
from scalable_fa.data.preprocessed import needed_features, preprocessed
from scalable_fa.data.summary import Summary, check_same_scale
from scalable_fa.data.table import Table, match_table, open_table
from scalable_fa.data.time.times import Period
from scalable_fa.models.core import doubts
from scalable_fa.models.core.anomalies import as_anomalies, scheme_for
from scalable_fa.models.core.checks import WITHOUT_TARGET, check_choice, check_limit
from scalable_fa.models.core.docstrings import with_shared_text
from scalable_fa.models.core.fit import Fitted, Input, Outcome, as_warnings, naming_features, read_summaries
from scalable_fa.models.mixins import rotation as rotating
from scalable_fa.models.mixins.calibration import Learnt
from scalable_fa.models.mixins.components import Decomposition
from scalable_fa.models.mixins.monitor import Monitored
from scalable_fa.models.results import tables
from scalable_fa.models.results.text_table import TextTable
from scalable_fa.models.storage.migrations import Stored
from scalable_fa.models.storage.summary import KEEP_ROWS, WITHHELD, withheld
from scalable_fa.solvers.first_pass.anomalies import without_passes
from scalable_fa.solvers.first_pass.findings import FirstPass, TooFewRowsError
from scalable_fa.solvers.first_pass.forms import TSQR, Covariance, WholeScatter
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.plan.spread import Spread
from scalable_fa.solvers.problem import Problem, Solution
from scalable_fa.solvers.routes import batch_route, for_anomalies

AMPLE_SAMPLE = 200  # rows, from which a batch calibrates a model that has no sample of its earlier rows


@dataclass(frozen=True)
class Batch:
    """Some rows' summary, notes on their store, the passes that it took, and any `sample` that `spread` picked."""

    summary: Summary
    notes: list[Note]
    passes: int
    table: Table | None = None
    spread: Spread | None = None
    sample: Panel | None = None


class Linear(Monitored, Decomposition):
    """A model that needs no more of complete data than a `Summary`, and whose components can be rotated."""

    solver: str
    rotation: str | None
    normalize_rotation: bool
    summary_: Summary | None
    prior_covariance_: Array
    rotation_: str
    rotation_matrix_: Array

    @property
    def _summary_form(self) -> type[WholeScatter] | None:
        """The form of first pass that the solver can work from; None if it must have rows."""
        return {"em": None, "krylov": None, "gram": None, "tsqr": TSQR}.get(self.solver, Covariance)

    @property
    def _sweeping_setting(self) -> tuple[str, Any]:
        """The parameter, and its value, for which there is no `_summary_form`."""
        if getattr(self, "dynamics", 0):
            return "dynamics", self.get_params()["dynamics"]
        return ("bayesian", True) if self.solver == "auto" else ("solver", self.solver)

    def _check_parameters(self) -> None:
        check_choice("rotation", self.rotation, (None, *WITHOUT_TARGET))
        check_choice("normalize_rotation", self.normalize_rotation, (True, False))
        super()._check_parameters()

    def _results(
        self, problem: Problem, solution: Solution[Any], layout: Layout, period: Period | None = None
    ) -> tuple[Fitted, list[Note]]:
        fitted, notes = super()._results(problem, solution, layout, period)
        fitted["summary_"] = _summary_of(solution.first, layout, period)
        if self.rotation is None:
            return fitted, notes
        rotated, rotation_notes = self._holding(fitted)._rotated(Aim(self.rotation, bool(self.normalize_rotation)))
        return rotated._fitted_attributes(), [*notes, *rotation_notes]

    def partial_fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Add rows. The result is exactly the fit to all rows so far; until they allow a fit, they are only kept.

        It also goes on from a one-pass `fit`, and from `load`; a model of few rows must be saved with `keep_rows`.

        Parameters
        ----------
        X : array, DataFrame, xarray object, path or Summary
            More samples, with no scattered gaps unless `missing` drops them.
        y : None
            Ignored.
        sample_weight : array with one value for each sample, optional
            Or the name of the column that holds them. `weighting` says what they mean.

        Returns
        -------
        self
        """
        with self._trusting():
            return self._publish(self._with_more_rows(X, sample_weight))

    def _with_more_rows(self, X: Any, sample_weight: Any) -> Outcome:
        self._check_parameters()
        earlier = vars(self).get("summary_")
        if withheld(self):
            raise ValueError(
                f"This model {WITHHELD}, so partial_fit cannot go on from it. Use fit on all the rows, or {KEEP_ROWS}."
            )
        if self._summary_form is None or (earlier is None and self.is_fitted):
            raise ValueError(
                "partial_fit goes on from a covariance, which this model does not keep: it is fitted by EM or Krylov, "
                "has dynamics, had gaps, or has lost leading components. Use fit on all the rows, or start again with "
                'solver="auto", no dynamics, and partial_fit.'
            )
        if earlier is not None and earlier.is_truncated:
            raise ValueError(
                "partial_fit is exact, and this model keeps only the leading directions of its rows. Go on with update."
            )
        if earlier is not None:
            self._check_removal(earlier)
        if isinstance(X, Summary):
            read = Batch(X, [], 0)
        else:
            read = self._summarize_batch(X, sample_weight, earlier, sampled=True)
            if earlier is not None and read.table is not None and self.missing != "drop_features":
                doubts.check_absent(self, read.table, earlier.layout, self._needed_in_batches(earlier))
        check_same_scale(earlier.assumes if earlier else "", read.summary)
        return self._grown_to(read.summary if earlier is None else earlier + read.summary, read)

    def _grown_to(self, total: Summary, read: Batch) -> Outcome:
        """The fit to the summary of all rows so far, of which the last have just been `read`."""
        problem = self._checked_problem()
        before = self._fitted_attributes()
        self._check_removal(total)
        fitted: Fitted = {}
        self._check_summary(problem, total)
        notes = total.moments.notes()  # if there is no fit yet
        if total.moments.size:
            with suppress(TooFewRowsError):
                fitted, notes = self._solve_summary(problem, total, growing=True)
        if self.is_rotated and fitted and "rotation_" not in fitted:  # it was rotated after its fit
            fitted = self._holding(fitted)._rotated(rotating.aim_of(before))[0]._fitted_attributes()
        fitted |= {"summary_": total, "_held_out": self._held_out_with(read, fitted, total)}
        return Outcome(fitted, [*notes, *read.notes], total.layout, before.get("n_passes_", 0) + read.passes)

    @property
    def _sample_goes_on(self) -> bool:
        """Whether new rows can join the model's sample. Anomalies cannot, as the baseline changes under them."""
        return isinstance(self._held_out, Panel) and not scheme_for(self)

    def _held_out_with(self, batch: Batch, fitted: Fitted, total: Summary) -> Panel | Learnt:
        """The sample with a batch's rows; or the earlier calibration, unless the batch alone gives a better one."""
        if batch.table is None or batch.spread is None or (sample := batch.sample) is None:
            return self._settled()
        if self._sample_goes_on:
            assert isinstance(self._held_out, Panel)
            return batch.spread.joined(self._held_out, sample)
        earlier = self._settled()
        known = max(earlier.calibration.n_samples if earlier.calibration else 0, AMPLE_SAMPLE)
        if 2 * batch.summary.moments.size < total.moments.size and len(sample.index) < known:
            return earlier
        if not scheme_for(self):
            return replace(sample, index=sample.index + total.moments.size - batch.summary.moments.size)
        baseline = as_anomalies(self._holding(fitted), batch.table).matrix.baseline if fitted else None
        return earlier if baseline is None else baseline.remove(sample)

    def _check_summary(self, problem: Problem, summary: Summary) -> None:
        """Raise the doubts that a fit to the summary's rows would."""
        if summary.is_polychoric and "correlation" not in self.get_params(deep=False):
            raise ValueError(
                f"{type(self).__name__} takes no Summary of ordered answers. Use FactorAnalysis, or fit its polychoric "
                "correlations as a matrix: Summary.from_covariance(summary.correlation, summary.count)."
            )
        doubts.check_units(self, summary.layout, problem)
        doubts.check_values(summary.moments, self._treatment(summary.layout).weights > 0, summary.layout)

    def _assumes(self) -> str:
        held = self.summary_ or withheld(self)
        return held.assumes if held else ""

    def _to_stored(self, keep_rows: bool) -> Stored:
        stored = super()._to_stored(keep_rows)
        if self.summary_ is None or keep_rows or not self.summary_.reveals_rows:
            return stored
        digest = asdict(self._digest_of(self.summary_))
        return replace(stored, fitted=stored.fitted | {"summary_": None, "withheld_": digest})

    @classmethod
    def _from_stored(cls, stored: Stored) -> Self:
        return super()._from_stored(replace(stored, fitted={"summary_": None} | stored.fitted))

    def _summarize_batch(
        self,
        X: Any,
        sample_weight: Any,
        earlier: Summary | None,
        route_for: Callable[[Shape], Route] | None = None,
        sampled: bool = False,
    ) -> Batch:
        """Read some rows for a summary that can join an `earlier` one; and if `sampled`, for a sample too.

        `route_for` gives the route for the rows' shape. By default it has room for the whole covariance.
        """
        X, sample_weight = split_off_weights(X, sample_weight, earlier.layout if earlier else None)
        if earlier is None:
            table = open_table(X, self.dim)
        else:
            table = match_table(X, earlier.layout, type(self).__name__, self.dim, self._needed_in_batches(earlier))
        data = Input.of(table, sample_weight)
        if earlier is None:
            data = self._preprocessed(data)
        elif steps := earlier.layout.preprocess:
            data = replace(data, table=preprocessed(data.table, steps, self._treatment(earlier.layout).weights))
        layout = data.table.layout if earlier is None else earlier.layout
        doubts.check_units(self, layout, self._checked_problem())
        scheme = scheme_for(self)
        if scheme is not None:
            scheme = earlier.scheme if earlier and earlier.scheme else scheme.begun_on(table)
        design = scheme.design(table, growing=True) if scheme else None
        route = route_for(data.shape) if route_for else batch_route(self._summary_form, data.shape)
        with data.passes([for_anomalies(route, data.shape, design)], layout=layout) as passes:
            if sampled:
                passes.keep_sample(
                    earlier.moments.size + earlier.moments.dropped if earlier and self._sample_goes_on else 0
                )
            (summary,) = read_summaries(table, passes, replace(self._treatment(layout), design=design), layout)
        if earlier is None:
            doubts.check_not_a_matrix(data.table, summary.moments)
        return Batch(summary, data.notes(), passes.count, data.table, passes.spread, passes.sample)

    def _needed_in_batches(self, earlier: Summary) -> Array:
        """The features that rows must have to join a summary."""
        return needed_features(self._treatment(earlier.layout).weights > 0, earlier.layout)

    def _check_removal(self, summary: Summary) -> None:
        """Refuse a summary that lacks what the model's anomalies are worked out from, or that had other steps.

        A model with no steps of its own takes on the summary's.
        """
        summary.check_steps(checked_steps(self.preprocess) or summary.layout.preprocess)
        wanted = scheme_for(self)
        held = summary.scheme
        if wanted and (held is None or held.asked != wanted.asked):
            raise ValueError(
                f"These rows were summed without the times that climatology={self.climatology!r} and "
                f"detrend={self.detrend!r} need, or with another base_period. Give the data itself, to a model that "
                "has had these settings from its first rows."
            )

    def _fit_summary(self, problem: Problem, summary: Summary, sample_weight: Any) -> tuple[Fitted, list[Note]]:
        if sample_weight is not None:
            raise ValueError("A Summary already holds its weights: pass sample_weight to summarize.")
        if self._summary_form is None:
            name, value = self._sweeping_setting
            raise ValueError(
                f"{name}={value!r} makes passes over the data, and a Summary has no rows. Give the data itself, or "
                f"leave {name} out."
            )
        self._check_removal(summary)
        self._check_summary(problem, summary)
        fitted, notes = self._solve_summary(problem, summary, growing=False)
        return fitted | {"summary_": summary}, notes

    def _solve_summary(self, problem: Problem, summary: Summary, growing: bool) -> tuple[Fitted, list[Note]]:
        """Fit moments. While they are `growing`, the number of rows sets no limit on the components."""
        size = summary.moments.size
        layout = summary.layout
        most = problem.most_components(layout.width)
        check_limit(self.n_components, most if growing else min(most, size), (size, layout.width))
        with naming_features(layout):
            first = self._first_pass_of(summary, growing)
            fitted, notes = self._results(problem, problem.solve(first, None), layout, summary.period)
        return fitted, [*notes, *map(Note, summary.doubts())]

    def _first_pass_of(self, summary: Summary, growing: bool = False) -> FirstPass:
        moments = summary.moments
        treatment = self._treatment(summary.layout)
        treatment = replace(treatment, sampling=treatment.sampling or summary.sampling)
        if treatment.sampling and np.isnan(moments.square_weight) and moments.weight != moments.size:
            raise ValueError('These rows were summed without what weighting="sampling" needs. Fit the data itself.')
        if self.missing != "drop_features" and not summary.is_polychoric:
            moments.refuse_gaps("partial_fit" if growing else "A Summary", np.flatnonzero(treatment.weights))
        removal = None
        if scheme_for(self) and summary.scheme and summary.regressed:
            treatment = replace(treatment, design=summary.scheme.without_rows)
            removal, moments = without_passes(summary.regressed, summary.scheme.without_rows)
        return replace(FirstPass.of_moments(moments, treatment, summary.epsilon, growing), removal=removal)

    def loadings(self) -> pd.DataFrame:
        """Give the standardised loadings as a table.

        Returns
        -------
        DataFrame
            A named row for each feature, and a column for each component.
        """
        standardized = self._standardized_loadings()
        components = pd.RangeIndex(self.n_components_, name="component")
        return pd.DataFrame(standardized.T, self.layout_.feature_index(), components)

    def _standardized_loadings(self) -> Array:
        """The loadings (L, D) of features and components that both have unit variance."""
        self._require_fit()
        return safe_divide(self._unit_loadings()[0], self._deviation())

    def rotate(self, method: str, normalize: bool = True, target: Any = None) -> Self:
        """Rotate the components towards simple structure, or towards a target. The fit to the data stays the same.

        Parameters
        ----------
        method : str
            {shared rotation_methods}
            Promax is that of R's `stats::promax`, not psych's.
        normalize : bool, default True
            Kaiser's normalisation, which gives every feature the same say. psych and lavaan leave it out by default.
        target : array or DataFrame of shape (n_features, n_components)
            For "target" and "procrustes": the standardised loadings to come close to. NaN leaves one free.

        Returns
        -------
        model
            A copy, with `rotation_`, `rotation_matrix_` and `factor_correlation_`. Its components are sorted by size,
            after a bifactor's general one, or else follow the target's.
        """
        self._require_fit()
        aim = rotating.checked_aim(method, normalize, target, self.layout_, self.n_components_)
        rotated, notes = self._rotated(aim)
        for warning in as_warnings(notes, self.layout_):
            warnings.warn(warning, stacklevel=2)
        return copy.deepcopy(rotated)

    rotate.__doc__ = with_shared_text(rotate.__doc__ or "")

    def _rotated(self, aim: Aim) -> tuple[Self, list[Note]]:
        unrotated = self._unrotated()
        standardized = np.nan_to_num(safe_divide(unrotated, self._deviation()))
        turn, converged = find_rotation(standardized.T, aim)
        if aim.target is None:
            sizes = self._rotated_sizes(turn, unrotated)
            sizes[: aim.method.general] = np.inf
            turn = turn[:, np.argsort(-sizes, kind="stable")]
        signs = canonical_signs(turn.T @ safe_divide(unrotated, self._sign_scale()))
        if aim.target is not None:  # which fixes the sign of each component that has more than zeros in it
            signs[np.any(np.nan_to_num(aim.target), axis=0)] = 1
        turn = turn * signs
        changes = self._loading_attributes(turn.T @ unrotated, np.linalg.inv(turn.T @ turn))
        untargeted = {name: value for name, value in self._fitted_attributes().items() if name != "rotation_target_"}
        changes |= {"rotation_matrix_": turn, **rotating.attributes_of(aim)}
        rotated = self._holding(untargeted)._with_components(changes)
        unconverged = Note(f"The {aim.name} rotation did not converge.", about_convergence=True)
        return rotated, [] if converged else [unconverged]

    def _derived(self) -> Fitted:
        covariance = vars(self).get("prior_covariance_", np.eye(self.n_components_))
        spread = np.sqrt(covariance.diagonal())
        return {"factor_correlation_": covariance / np.outer(spread, spread)}

    def _feature_columns(self) -> dict[str, Array]:
        """The values that tables list for each feature, beside its loadings and communality."""
        return {}

    def _tables(self, errors: xr.Dataset | None = None) -> list[TextTable]:
        loadings = [] if tables.is_grid(self.layout_) else [tables.loadings_table(self, errors=errors)]
        return [*loadings, *super()._tables(), *tables.correlation_tables(self, errors)]

    def _as_principal(self, fitted: Fitted, chosen: Array, mixed: bool) -> Fitted:
        """Refuse to part components that are `mixed`. A summary stays only if a fit to it would give the `chosen`."""
        if mixed:
            raise ValueError(
                "Rotated components are found together, and some of them are no model by themselves. Use keep before "
                "rotate or with_prior; or select from the results, as in patterns().sel(component=[0, 2])."
            )
        leading = sorted(fitted["kept_"]) == list(range(len(chosen)))
        if not leading:
            return {name: value for name, value in fitted.items() if name != "withheld_"} | {"summary_": None}
        if "withheld_" in fitted:  # the residuals are now others
            return fitted | {"withheld_": fitted["withheld_"] | {"residual_squares": None}}
        return fitted

    def _rotated_sizes(self, turn: Array, unrotated: Array) -> Array:
        """What rotated components are sorted by: the variance that each explains."""
        return shares(turn.T @ unrotated, np.linalg.inv(turn.T @ turn))

    @abstractmethod
    def _unrotated(self) -> Array:
        """The canonical loadings (L, D)."""

    @abstractmethod
    def _loading_attributes(self, loadings: Array, covariance: Array) -> Fitted:
        """The attributes of components that have these loadings (L, D) and this covariance."""

    def _deviation(self) -> Array:
        """Each feature's deviation, in the model's units."""
        return np.sqrt(self.feature_variance_)

    def _sign_scale(self) -> Array:
        """What loadings are divided by before each component's largest is made positive."""
        return np.ones(self.n_features_in_)

    def _unit_loadings_of(self, covariance: Array) -> tuple[Array, Array]:
        """`_unit_loadings`, for components with this covariance."""
        spread = np.sqrt(covariance.diagonal())[:, None]
        return self.components_ * spread, safe_divide(covariance @ self.components_ / spread, self._deviation())

    def _count_parameters(self, noises: int) -> int:
        width = int(self.modelled_features().sum())
        return width + loading_parameters(width, self._factors().loadings.shape[2]) + noises


def _summary_of(first: FirstPass, layout: Layout, period: Period | None) -> Summary | None:
    """The raw moments behind a fit, if they are whole enough to go on from."""
    if not first.moments.is_exact or first.features.gaps or first.unfilled is not None:
        return None
    if getattr(first.moments.scatter, "columns", None) is not None:  # it lacks the masked features
        return None
    summary = Summary(first.moments, layout, first.epsilon, period=period, sampling=first.treatment.sampling)
    if (removal := first.removal) is None:
        return replace(summary, moments=first.moments.reweighted(1 / first.weight_scale))
    return replace(summary, moments=removal.raw, scheme=removal.design.scheme, regressed=removal.regressed)


def shares(loadings: Array, covariance: Array) -> Array:
    """Each component's part of the variance that they explain together; correlated ones split what they share."""
    known = np.nan_to_num(loadings)
    return (covariance * (known @ known.T)).sum(axis=1)
