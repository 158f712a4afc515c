"""Models of one covariance matrix: `Linear` for PCA, PPCA and FA, and `FactorModel` for the last two."""

from __future__ import annotations

import copy
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from scalable_fa.algebra.dimension import loading_parameters
from scalable_fa.algebra.features import safe_divide
from scalable_fa.algebra.gaussian import Factors
from scalable_fa.algebra.inference import Inference, linear_scores
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rotation import ROTATIONS, find_rotation
from scalable_fa.algebra.spectrum import canonical_signs, symmetric_power
from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout
from scalable_fa.data.seasons import period_of
from scalable_fa.data.summary import Summary, doubts_about_units
from scalable_fa.data.table import match_table, open_table
from scalable_fa.data.times import Period
from scalable_fa.engine.budget import require_memory
from scalable_fa.models.anomalies import scheme_for
from scalable_fa.models.base import RowFunction
from scalable_fa.models.checks import check_choice, check_limit
from scalable_fa.models.decomposition import Decomposition
from scalable_fa.models.fitting import Fitted, Input, as_warnings, likelihood_attributes, naming_features
from scalable_fa.solvers.anomalies import without_passes
from scalable_fa.solvers.passes import FirstPass, TooFewRowsError
from scalable_fa.solvers.problem import Climbing, Problem, Solution
from scalable_fa.solvers.routes import batch_route, for_anomalies
from scalable_fa.solvers.surveying import survey


class Linear(Decomposition):
    """A model that needs no more of complete data than a `Summary`, and whose components can be rotated."""

    keeps_summary: ClassVar[bool] = True

    solver: str
    rotation: str | None
    summary_: Summary | None
    prior_covariance_: Array
    rotation_: str
    rotation_matrix_: Array

    @property
    def summary_form(self) -> str | None:
        """The form of scatter, "gram" or "root", that the solver can work from; None if it must have rows."""
        return {"em": None, "krylov": None, "gram": None, "tsqr": "root"}.get(self.solver, "gram")

    def problem(self) -> Problem:
        check_choice("rotation", self.rotation, (None, *ROTATIONS))
        return super().problem()

    def _results(
        self, problem: Problem, solution: Solution[Any], layout: Layout, period: Period | None = None
    ) -> tuple[Fitted, list[Note]]:
        fitted, notes = super()._results(problem, solution, layout, period)
        fitted["summary_"] = _summary_of(solution.first, layout, period)
        if self.rotation is None:
            return fitted, notes
        rotated, rotation_notes = self._holding(fitted)._rotated(self.rotation)
        return rotated.fitted_attributes(), [*notes, *rotation_notes]

    def partial_fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Add rows. The result is exactly the fit to all rows so far; until they allow a fit, they are only kept.

        It also goes on from a one-pass `fit`, and from `load`.

        Parameters
        ----------
        X : array, DataFrame, xarray object, path or Summary
            More samples, with no scattered gaps unless `missing` drops them.
        y : None
            Ignored.
        sample_weight : array with one value for each sample, optional
            Frequencies: a weight of 2 equals repeating the row.

        Returns
        -------
        self
        """
        problem = self.problem()
        before = self.fitted_attributes()
        earlier = before.get("summary_")
        if self.summary_form is None or (earlier is None and self.is_fitted):
            raise ValueError(
                "partial_fit goes on from a covariance, which this model does not keep: it is fitted by EM or Krylov, "
                'had gaps, or has lost leading components. Use fit on all the rows, or start again with solver="auto" '
                "and partial_fit."
            )
        if earlier is not None:
            self._check_removal(earlier)
        if isinstance(X, Summary):
            batch, store_notes, passes = X, list[Note](), 0
        else:
            batch, store_notes, passes = self._summarize(X, sample_weight, self.summary_form, earlier)
        total = batch if earlier is None else earlier + batch
        self._check_removal(total)
        fitted: Fitted = {}
        notes = total.moments.notes(self.treatment(total.layout).weights > 0, total.epsilon)  # if there is no fit yet
        if total.moments.size:
            with suppress(TooFewRowsError):
                fitted, notes = self._solve_summary(problem, total, growing=True)
        if self.is_rotated and fitted and "rotation_" not in fitted:  # it was rotated after its fit
            fitted = self._holding(fitted)._rotated(self.rotation_)[0].fitted_attributes()
        notes += [Note(text) for text in doubts_about_units(earlier, batch)]
        passes += before.get("n_passes_", 0)
        return self._publish(fitted | {"summary_": total}, [*notes, *store_notes], total.layout, passes)

    def _summarize(
        self, X: Any, sample_weight: Any, form: str, earlier: Summary | None
    ) -> tuple[Summary, list[Note], int]:
        """A batch's summary, with the earlier rows' order of features; the notes on its store; and the passes made."""
        if earlier is None:
            table = open_table(X, self.dim)
        else:
            table = match_table(X, earlier.layout, type(self).__name__, self.dim)
        layout = table.layout if earlier is None else earlier.layout
        data = Input.of(table, sample_weight)
        scheme = scheme_for(self)
        if scheme is not None:
            scheme = earlier.scheme if earlier and earlier.scheme else scheme.begun_on(table)
        design = scheme.design(table, growing=True) if scheme else None
        with data.passes([for_anomalies(batch_route(form, data.shape), data.shape, design)], layout=layout) as passes:
            (found,) = survey(passes, replace(self.treatment(layout), design=design))
        summary = Summary(found.raw() if design else found, layout, passes.epsilon, period=period_of(table))
        if design is not None:
            summary = replace(summary, scheme=design.scheme, regressed=found)
        return summary, data.notes(), passes.count

    def _check_removal(self, summary: Summary) -> None:
        """Refuse a summary that lacks what the model's anomalies are worked out from."""
        wanted = scheme_for(self)
        held = summary.scheme
        if wanted and (held is None or (held.climatology, held.degree) != (wanted.climatology, wanted.degree)):
            raise ValueError(
                f"These rows were summed without the times that climatology={self.climatology!r} and "
                f"detrend={self.detrend!r} need. Give the data itself, to a model that has had these settings from its "
                "first rows."
            )

    def _fit_summary(self, problem: Problem, summary: Summary, sample_weight: Any) -> tuple[Fitted, list[Note]]:
        if sample_weight is not None:
            raise ValueError("A Summary already holds its weights: pass sample_weight to summarize.")
        if self.summary_form is None:
            raise ValueError(
                f'solver="{self.solver}" makes passes over the data, and a Summary has no rows. Use solver="auto".'
            )
        self._check_removal(summary)
        fitted, notes = self._solve_summary(problem, summary, growing=False)
        return fitted | {"summary_": summary}, notes

    def _solve_summary(self, problem: Problem, summary: Summary, growing: bool) -> tuple[Fitted, list[Note]]:
        """Fit moments. While they are `growing`, the number of rows sets no limit on the components."""
        moments = summary.moments
        layout = summary.layout
        most = problem.most_components(layout.width)
        check_limit(self.n_components, most if growing else min(most, moments.size), (moments.size, layout.width))
        treatment = self.treatment(layout)
        with naming_features(layout):
            if self.missing != "drop_features":
                moments.refuse_gaps("partial_fit" if growing else "A Summary", np.flatnonzero(treatment.weights))
            removal = None
            if scheme_for(self) and summary.scheme and summary.regressed:
                treatment = replace(treatment, design=summary.scheme.without_rows)
                removal, moments = without_passes(summary.regressed, summary.scheme.without_rows)
            first = replace(FirstPass.of_moments(moments, treatment, summary.epsilon, growing), removal=removal)
            return self._results(problem, problem.solve(first, None), layout, summary.period)

    def loadings(self) -> pd.DataFrame:
        """Give the standardised loadings as a table.

        Returns
        -------
        DataFrame
            A named row for each feature, and a column for each component.
        """
        standardized = self.standardized_loadings()
        components = pd.RangeIndex(self.n_components_, name="component")
        return pd.DataFrame(standardized.T, self.layout_.feature_index(), components)

    def standardized_loadings(self) -> Array:
        """Give the loadings of features and components that both have unit variance.

        Returns
        -------
        array of shape (n_components, n_features)
        """
        self.require_fit()
        return safe_divide(self.unit_loadings()[0], self._deviation())

    def rotate(self, method: str) -> Self:
        """Rotate the components towards simple structure. The fit to the data stays the same.

        Parameters
        ----------
        method : "varimax", "quartimax", "promax" or "oblimin"
            The first two keep the components uncorrelated.

        Returns
        -------
        model
            A copy, with `rotation_`, `rotation_matrix_`, and the components' correlations in `prior_covariance_`.
        """
        self.require_fit()
        check_choice("rotation", method, ROTATIONS)
        rotated, notes = self._rotated(method)
        for warning in as_warnings(notes, self.layout_):
            warnings.warn(warning, stacklevel=2)
        return copy.deepcopy(rotated)

    def _rotated(self, method: str) -> tuple[Self, list[Note]]:
        unrotated = self._unrotated()
        standardized = np.nan_to_num(safe_divide(unrotated, self._deviation()))
        turn, converged = find_rotation(standardized.T, method)
        turn = turn[:, np.argsort(-self._rotated_sizes(turn, unrotated), kind="stable")]
        turn = turn * canonical_signs(turn.T @ safe_divide(unrotated, self._sign_scale()))
        changes = self._loading_attributes(turn.T @ unrotated, np.linalg.inv(turn.T @ turn))
        rotated = self._with_components(changes | {"rotation_matrix_": turn, "rotation_": method})
        return rotated, [] if converged else [Note(f"The {method} rotation did not converge.", about_convergence=True)]

    def _as_principal(self, fitted: Fitted, chosen: Array, mixed: bool) -> Fitted:
        """Refuse to part components that are `mixed`. A summary stays only if a fit to it would give the `chosen`."""
        if mixed:
            raise ValueError(
                "Rotated components are found together, and some of them are no model by themselves. Use keep before "
                "rotate or with_prior; or select from the results, as in patterns().sel(component=[0, 2])."
            )
        leading = sorted(fitted["kept_"]) == list(range(len(chosen)))
        return fitted if leading else fitted | {"summary_": None}

    def _rotated_sizes(self, turn: Array, unrotated: Array) -> Array:
        """What rotated components are sorted by: the variance that each explains."""
        return shares(turn.T @ unrotated, np.linalg.inv(turn.T @ turn))

    def _unrotated(self) -> Array:
        """The canonical loadings (L, D)."""
        raise NotImplementedError

    def _loading_attributes(self, loadings: Array, covariance: Array) -> Fitted:
        """The attributes of components that have these loadings (L, D) and this covariance."""
        raise NotImplementedError

    def _factors(self) -> Factors:
        raise NotImplementedError

    def _deviation(self) -> Array:
        """Each feature's deviation, in the model's units."""
        return np.sqrt(self.feature_variance_)

    def _sign_scale(self) -> Array:
        """What loadings are divided by before each component's largest is made positive."""
        return np.ones(self.n_features_in_)

    def _unit_loadings_of(self, covariance: Array) -> tuple[Array, Array]:
        """`unit_loadings`, for components with this covariance."""
        spread = np.sqrt(covariance.diagonal())[:, None]
        return self.components_ * spread, safe_divide(covariance @ self.components_ / spread, self._deviation())

    def _count_parameters(self, noises: int) -> int:
        width = int(self.modelled_features().sum())
        return width + loading_parameters(width, self._factors().loadings.shape[2]) + noises


def _summary_of(first: FirstPass, layout: Layout, period: Period | None) -> Summary | None:
    """The raw moments behind a fit, if they are whole enough to go on from."""
    if not first.moments.is_exact or first.features.gaps or first.unfilled is not None:
        return None
    if (removal := first.removal) is None:
        return Summary(first.moments, layout, first.epsilon, period=period)
    return Summary(removal.raw, layout, first.epsilon, "", period, removal.design.scheme, removal.regressed)


def shares(loadings: Array, covariance: Array) -> Array:
    """Each component's part of the variance that they explain together; correlated ones split what they share."""
    known = np.nan_to_num(loadings)
    return (covariance * (known @ known.T)).sum(axis=1)


class FactorModel(Linear):
    """A model u = W (z - prior mean) + noise, with a Gaussian prior on the factors z."""

    noise_variance_: Any
    prior_mean_: Array
    bayesian: bool | str

    @property
    def summary_form(self) -> str | None:
        return None if Climbing(self.bayesian).insists_on_bayes else super().summary_form

    def _factor_attributes(self, solution: Solution[Factors]) -> tuple[Fitted, Array]:
        """The attributes but for the noise; and the noise of each modelled feature, in the model's units."""
        features = solution.first.features
        columns = solution.scaling.columns
        model = solution.parameters.rescaled(solution.units)
        mean = self.mean_.copy()
        mean[columns] += solution.parameters.means[0] / solution.scaling.gain
        variance = self.feature_variance_.copy()
        if features.gaps:  # the observed entries' variance is no longer the estimate
            variance[columns] = (model.loadings[0] ** 2).sum(axis=1) + model.noise[0]
        fitted = self.fitted_attributes() | {"mean_": mean, "feature_variance_": variance}
        model = model.canonical(self._holding(fitted)._sign_scale()[columns])
        loadings = model.loadings[0].T
        fitted |= self._loading_attributes(features.widen(loadings, columns), np.eye(len(loadings)))
        fitted |= likelihood_attributes(solution, model)
        fitted |= {"n_components_": len(loadings)}
        return fitted, model.noise[0]

    def _loading_attributes(self, loadings: Array, covariance: Array) -> Fitted:
        return {"components_": loadings, "prior_covariance_": covariance, "prior_mean_": np.zeros(len(loadings))}

    def _derived(self) -> Fitted:
        factors = self._factors()
        root = symmetric_power(self.prior_covariance_, 0.5)
        information = (factors.loadings[0].T / factors.noise[0]) @ factors.loadings[0]
        return {"posterior_covariance_": root @ np.linalg.inv(np.eye(len(root)) + information) @ root}

    def with_prior(self, mean: Any = None, covariance: Any = None) -> Self:
        """Give the factors another Gaussian prior. The distribution of the data stays the same.

        Parameters
        ----------
        mean : array of shape (n_components,), optional
            By default zero.
        covariance : array of shape (n_components, n_components), optional
            Positive definite. By default the identity.

        Returns
        -------
        model
            A copy.
        """
        self.require_fit()
        mean, covariance = _checked_prior(mean, covariance, self.n_components_)
        change = symmetric_power(covariance, -0.5) @ symmetric_power(self.prior_covariance_, 0.5)
        changes = self._loading_attributes(change @ self.components_, covariance) | {"prior_mean_": mean}
        if self.is_rotated:
            changes["rotation_matrix_"] = self.rotation_matrix_ @ change.T
        return copy.deepcopy(self._with_components(changes))

    def get_covariance(self) -> Array:
        """Give the covariance of the features that the model implies.

        Returns
        -------
        array of shape (n_features, n_features)
            In input units. It is refused if the memory budget cannot hold it.
        """
        self.require_fit()
        width = self.n_features_in_
        require_memory(8 * width**2, f"A covariance of {width} features", "Use components_ and noise_variance_")
        units = self.scale_ / np.where(self.feature_weights_, self.feature_weights_, np.nan)
        loadings = symmetric_power(self.prior_covariance_, 0.5) @ self.components_ * units
        covariance = loadings.T @ loadings
        covariance.flat[:: width + 1] += self.noise_variance_ * units**2
        return covariance

    def unit_loadings(self) -> tuple[Array, Array]:
        return self._unit_loadings_of(self.prior_covariance_)

    def _factors(self) -> Factors:
        modelled = self.modelled_features()
        loadings = self.components_[:, modelled].T @ symmetric_power(self.prior_covariance_, 0.5)
        return Factors.single(loadings, np.broadcast_to(self.noise_variance_, modelled.shape)[modelled])

    def _scores(self, method: str | None) -> RowFunction:
        check_choice("method", method, (None, "regression", "bartlett"))
        inference = Inference(self._scaling(), self._factors(), self.mean_)
        root = symmetric_power(self.prior_covariance_, 0.5)
        return linear_scores(inference, method != "bartlett", root, self.prior_mean_, strict=method == "bartlett")

    def _generator(self) -> tuple[Array, Array | float]:
        loadings = self.components_[:, self.modelled_features()]
        return loadings, -self.prior_mean_ @ loadings

    def _mean_scores(self) -> Array:
        return self.prior_mean_

    def _unrotated(self) -> Array:
        modelled = self.modelled_features()
        loadings = self.components_.copy()
        loadings[:, modelled] = self._factors().canonical(self._sign_scale()[modelled]).loadings[0].T
        return loadings


def _checked_prior(mean: Any, covariance: Any, count: int) -> tuple[Array, Array]:
    mean = np.zeros(count) if mean is None else np.array(mean, dtype=float)
    covariance = np.eye(count) if covariance is None else np.array(covariance, dtype=float)
    if mean.shape != (count,) or covariance.shape != (count, count) or not np.isfinite(mean).all():
        raise ValueError(
            f"The prior needs a finite mean of shape ({count},) and a covariance of shape ({count}, {count})."
        )
    largest = np.abs(covariance).max()
    symmetric = np.isfinite(largest) and np.allclose(covariance, covariance.T, rtol=0, atol=1e-8 * largest)
    if not symmetric or np.linalg.eigvalsh(covariance)[0] <= 1e-14 * largest:
        raise ValueError("The prior covariance must be symmetric and positive definite.")
    return mean, covariance
