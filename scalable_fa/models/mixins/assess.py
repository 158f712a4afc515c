"""A fitted factor analysis beside its training data: how well it fits, and how well its values are known."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.latent.gaussian import LOG_TWO_PI, Factors
from scalable_fa.algebra.latent.saturated import Normal, Saturated
from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.statistics import fit_indices
from scalable_fa.algebra.statistics.dimension import factor_dof, ledermann_bound, parallel_threshold
from scalable_fa.algebra.statistics.fit_indices import Adequacy, adequacy_of, correlation_of, require_invertible
from scalable_fa.algebra.statistics.information import (
    expected_information,
    observed_information,
    sandwich_sums,
    without_means,
)
from scalable_fa.algebra.statistics.normality import is_not_normal, power_sums
from scalable_fa.algebra.statistics.reliability import reliabilities
from scalable_fa.algebra.statistics.scaled_test import Correction, correction, correction_sums
from scalable_fa.algebra.statistics.standard_errors import standard_errors
from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import description
from scalable_fa.data.summary import Summary
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.core.fit import Input, as_warnings, is_polychoric, lacked_values, naming_features
from scalable_fa.models.mixins.rotation import aim_of
from scalable_fa.models.storage.summary import KEEP_ROWS, WITHHELD, withheld
from scalable_fa.solvers.em.saturated import UNSETTLED, saturated
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Covariance, PairTables
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.plan.route import Route, Shape
from scalable_fa.solvers.polychoric import polychoric_of
from scalable_fa.solvers.routes import for_mean_filling, information_route, saturated_route, spectral_route

UNASKED_TO = 2000  # features
UNASKED_GAPS_TO = 300
SAME_LIKELIHOOD = 1e-3  # of an average row; other data differs by more
SCALED_TO = 80  # features. The scaled test holds matrices of the fourth power of their number
NEEDS_ROWS = "Pass the training data as X (INPUT), or assume normal features with robust=False (--no-robust)."
DYNAMIC = "They are for independent rows, and the model has dynamics. Compare models with select, or fit without any."
POLYCHORIC = "Polychoric correlations vary more than those of normal rows. For intervals, use bootstrap."
OTHER_DATA = "X is not the data that this model was fitted to. Pass the same rows, and any sample_weight of the fit."


@dataclass(frozen=True)
class Assessment:
    """A model and the unrestricted fit to its training rows, both of features that have about unit variance.

    Attributes
    ----------
    columns : the features that the model describes
    likelihood, independent : the log-likelihood of an average row under the model, and under independent features
    correction : that of the test; None for features that are taken to be normal; or why none could be made
    """

    model: Any
    columns: Array
    implied: Normal
    found: Saturated
    likelihood: float
    independent: float
    correction: Correction | str | None = None

    @classmethod
    def of(cls, model: Any, X: Any = None, sample_weight: Any = None, robust: bool | str = False) -> Assessment:
        """From the training data `X`, or else from the summary that the model keeps."""
        model._require_fit()
        if model._has_memory:
            raise ValueError(f"The indices of fit cannot be had. {DYNAMIC}")
        if is_polychoric(model):
            check_choice("robust", robust, ("auto", True, False))
            return cls._of_answers(model, X, sample_weight)
        with _training_data(model, X, sample_weight, partial(_covariance_route, model)) as (first, passes):
            factors = _scaled(model, first)
            likelihood = _checked_likelihood(model, factors, first, passes)
            found = saturated(first, passes)
            wanted = _is_robust(model, robust, first, passes)
            corrected = _correction(model, factors, found, first, passes) if wanted else None
        _warn(model, [] if found.converged else [UNSETTLED])
        columns = first.features.varying
        independent = -float(first.features.coverage[columns].sum()) * (LOG_TWO_PI + 1) / 2
        return cls(model, columns, _as_normal(factors), found, likelihood, independent, corrected)

    @classmethod
    def _of_answers(cls, model: Any, X: Any, sample_weight: Any) -> Assessment:
        """From the polychoric correlations that the model keeps. Any `X` must give the same."""
        columns = np.flatnonzero(model.modelled_features())
        matrix = model.polychoric_[np.ix_(columns, columns)]
        if X is not None:
            with _training_data(model, X, sample_weight, PairTables.route) as (first, _):
                given = polychoric_of(first).matrix
            if given.shape != matrix.shape or not np.allclose(given, matrix, rtol=0, atol=1e-5):
                raise ValueError(OTHER_DATA)
        implied = _as_normal(model._factors().rescaled(model.feature_variance_[columns] ** -0.5))
        return cls(model, columns, implied, Saturated.of_complete(matrix, model.polychoric_rows_), np.nan, np.nan)

    @property
    def is_polychoric(self) -> bool:
        """Whether the correlations are those of ordered answers."""
        return is_polychoric(self.model)

    @property
    def untested(self) -> str:
        """Why the test has no p-value and the RMSEA no interval, if so."""
        if self.is_polychoric:
            return "The chi-square, RMSEA, CFI and TLI of normal rows do not hold for polychoric correlations."
        if self.model._memory():
            return "The rows have memory, under which the statistic is no chi-square."
        return self.correction if isinstance(self.correction, str) else ""

    @property
    def _sample(self) -> Normal:
        return Normal(self.found.mean, self.found.covariance)

    def indices(self) -> pd.Series:
        """The test of fit, and the indices."""
        model = self.model
        width = len(self.columns)
        _require_identified(width, model.n_components_)
        require_invertible(self.found.covariance)
        if self.is_polychoric:
            unknown = dict.fromkeys(fit_indices.fit_indices(0, 0, 0, width, 1), np.nan)
            srmr = fit_indices.srmr(self._sample, self.implied, with_means=False)
            return pd.Series(unknown | {"dof": factor_dof(width, model.n_components_), "srmr": srmr}, name="fit")
        _require_theory(model, "The test and the indices of fit")
        rows = model._counted_rows() / model._memory().inflation("noise")  # the misfit lies in the noise
        chi_square = 2 * rows * max(self.found.log_likelihood - self.likelihood, 0)
        baseline = 2 * rows * (self.found.log_likelihood - self.independent)
        dof = factor_dof(width, model.n_components_)
        indices = fit_indices.fit_indices(chi_square, dof, baseline, width, rows)
        indices["srmr"] = fit_indices.srmr(self._sample, self.implied, had_gaps(model))
        if isinstance(self.correction, Correction):
            indices |= fit_indices.scaled_indices(chi_square, dof, rows, self.correction)
        if self.untested:
            indices |= {name: np.nan for name in indices if name.endswith(("p_value", "_lower", "_upper"))}
        return pd.Series(indices, name="fit")

    def residuals(self) -> pd.DataFrame:
        """The correlations less those that the model implies."""
        names = self.model.layout_.feature_index(self.columns)
        return pd.DataFrame(fit_indices.residuals(self._sample, self.implied), names, names)

    def reliability(self) -> pd.DataFrame:
        """Alpha and omega, of all items and of each factor's."""
        model = self.model
        loadings = model._standardized_loadings()[:, self.columns]
        correlation = correlation_of(self.found.covariance)
        found = reliabilities(correlation, loadings, model.factor_correlation_, model.uniqueness_[self.columns])
        return pd.DataFrame(found, pd.Index(["all", *range(model.n_components_)], name="scale"), ["alpha", "omega"])

    def adequacy(self) -> Adequacy:
        """KMO and Bartlett's test."""
        found = adequacy_of(self.found.covariance, self.model.n_effective_)
        return replace(found, p_value=np.nan) if self.model._memory() else found

    def eigenvalues(self) -> tuple[Array, float]:
        """Those of the correlation matrix, falling; and the level above which parallel analysis counts them.

        Polychoric correlations are weighted by the items' information, as they are for that rule.
        """
        if self.is_polychoric:
            values = self.model.levelled_eigenvalues_
        else:
            values = np.linalg.eigvalsh(correlation_of(self.found.covariance))[::-1]
        return values, parallel_threshold(self.found.pair_weight, np.ones(len(values)))


def assessment_or_reason(
    model: Any, X: Any = None, sample_weight: Any = None, robust: bool | str = False
) -> Assessment | str:
    """An assessment for a description or a plot, which can do without; or else a sentence on why there is none."""
    width = int(model.modelled_features().sum())
    if had_gaps(model) and not is_polychoric(model) and width > UNASKED_GAPS_TO:
        return f"With gaps and over {UNASKED_GAPS_TO} features, this is worked out only by fit_indices."
    if width > UNASKED_TO:
        return f"With over {UNASKED_TO:,} features, this is worked out only by fit_indices."
    try:
        return Assessment.of(model, X, sample_weight, robust)
    except (ValueError, MemoryError) as error:
        return str(error)


def had_gaps(model: Any) -> bool:
    """Whether the fit marginalised gaps."""
    return model.missing == "marginalize" and lacked_values(model)


def errors_of(model: Any, X: Any, sample_weight: Any, robust: bool | str) -> xr.Dataset:
    """The standard errors: the sandwich's, or those of normal theory. Both widen with the rows' memory."""
    model._require_fit()
    modelled = model.modelled_features()
    width = int(modelled.sum())
    count = model.n_components_
    _require_identified(width, count)
    _require_theory(model, "These standard errors")
    size = width * (count + 2)
    require_memory(80 * size**2, f"The information about {size:,} parameters", "Use bootstrap")
    if had_gaps(model) or X is not None:
        with _training_data(model, X, sample_weight, partial(information_route, count=count)) as (first, passes):
            factors = _scaled(model, first)
            _checked_likelihood(model, factors, first, passes)
            sandwich = _is_robust(model, robust, first, passes)
            information, scatter = _information(model, factors, first, passes, sandwich)
    elif _is_robust(model, robust):
        raise ValueError(_needs_rows(model, "standard errors"))
    else:
        scatter = None
        factors = model._canonical_factors().rescaled(model.feature_variance_[modelled] ** -0.5)
        information = expected_information(factors, model.n_effective_)
    aim = aim_of(model._fitted_attributes()).among(modelled) if model.is_rotated else None
    held = model.heywood_[modelled]
    found = standard_errors(factors, information, aim, model._standardized_loadings()[:, modelled].T, held, scatter)
    text = (
        "At a Heywood case the theory of standard errors fails. Those of {features} are NaN, and the others take the "
        "uniqueness there as known, so they may be too small. Try fewer factors, or use bootstrap."
    )
    _warn(model, [Note.about(np.flatnonzero(model.heywood_), text)] if held.any() else [])
    by_feature = np.full((len(modelled), count + 1), np.nan)
    by_feature[modelled & ~model.heywood_] = np.c_[found.loadings, found.uniqueness][~held]
    errors = {
        "loadings": (("feature", "component"), by_feature[:, :-1]),
        "uniqueness": (("feature",), by_feature[:, -1]),
        "factor_correlation": (("component", "other_component"), found.correlations),
    }
    attrs = description("standard error", "1")
    method = "normal theory" if scatter is None else "sandwich"
    numbers = np.arange(count)
    coords = {"feature": model.layout_.feature_index(), "component": numbers, "other_component": numbers}
    return xr.Dataset({name: (*item, attrs) for name, item in errors.items()}, coords, {"method": method})


def _is_robust(model: Any, robust: bool | str, first: FirstPass | None = None, passes: Passes | None = None) -> bool:
    """Whether to do without normality. "auto" judges all the rows if they are at hand, and else as the fit did."""
    check_choice("robust", robust, ("auto", True, False))
    if robust != "auto":
        return bool(robust)
    if first is None or passes is None:
        return bool(model.non_normal_)
    kernel = partial(power_sums, first.features.correlation())
    sums = passes.blocks.reduce(kernel, replace(passes.route.needs[-1], compact=False), "normality")
    return is_not_normal(sums, model.n_samples_ / model.n_effective_)


def _needs_rows(model: Any, what: str) -> str:
    cause = "The features are not normal, so" if model.non_normal_ else "With robust=True,"
    return f"{cause} {what} need the rows. {NEEDS_ROWS}"


def _weights_are_counts(model: Any) -> bool:
    return model.weighting != "sampling" and not model._memory().fractional


def _information(
    model: Any, factors: Factors, first: FirstPass, passes: Passes | None, sandwich: bool
) -> tuple[Array, Array | None]:
    """The information, and for a `sandwich` the scatter of the scores. Complete, normal rows have the expected one."""
    if not (sandwich or first.features.gaps):
        return expected_information(factors, model.n_effective_), None
    if passes is None:
        raise ValueError(_needs_rows(model, "standard errors"))
    width = factors.noise.size
    scaling = first.features.correlation()
    sweep = partial(passes.blocks.reduce, needs=passes.route.needs[-1], label="information")
    if not sandwich:
        (information,) = sweep(partial(observed_information, factors, scaling)).terms
        return without_means(information, width) * model.n_effective_ / model.n_samples_, None
    information, scatter = sweep(partial(sandwich_sums, factors, scaling, _weights_are_counts(model))).terms
    return without_means(information, width), without_means(information, width, scatter) * model._memory().inflation()


def _correction(
    model: Any, factors: Factors, found: Saturated, first: FirstPass, passes: Passes | None
) -> Correction | str:
    """The correction of the test for rows that are not normal, from one sweep; or why there is none."""
    width = factors.noise.size
    dof = factor_dof(width, model.n_components_)
    if dof <= 0:
        return "Nothing is left to test."
    if passes is None:
        return _needs_rows(model, "a p-value and an interval")
    route = information_route(passes.shape, model.n_components_, unrestricted=True)
    if width > SCALED_TO or not passes.fits(route):
        return f"The test of features that are not normal takes at most {SCALED_TO} of them, and may need more memory."
    require_invertible(found.covariance)
    passes.reroute(route)
    unrestricted = Normal(found.mean, found.covariance)
    kernel = partial(correction_sums, factors, unrestricted, first.features.correlation(), _weights_are_counts(model))
    sums = passes.blocks.reduce(kernel, passes.route.needs[-1], "scaled test")
    scale, divisor, dof_left = correction(factors, model.heywood_[model.modelled_features()], dof, sums)
    # The statistic counts so many rows for a unit of weight.
    counted = first.moments.counted_rows / first.moments.weight
    return Correction(scale * counted, divisor * counted, dof_left)


def _covariance_route(model: Any, shape: Shape) -> Route:
    return saturated_route(shape) if had_gaps(model) else spectral_route(Covariance, shape, 1)


@contextmanager
def _training_data(
    model: Any, X: Any, sample_weight: Any, route_for: Callable[[Shape], Route]
) -> Iterator[tuple[FirstPass, Passes | None]]:
    """The first pass over the training data, and the means to make more unless it is a summary."""
    source = model.summary_ if X is None else X
    if source is None and withheld(model):
        raise ValueError(f"This model {WITHHELD}. Pass its training data as X (INPUT), or {KEEP_ROWS}.")
    if source is None or (isinstance(source, Summary) and had_gaps(model) and not is_polychoric(model)):
        cause = "had gaps" if lacked_values(model) else "kept no covariance"
        raise ValueError(f"This model's fit {cause}, so this needs its training data. Pass that as X (INPUT).")
    if isinstance(source, Summary):
        ordered = replace(source, moments=source.ordered_as(model.layout_), layout=model.layout_)
        with naming_features(model.layout_):
            yield model._first_pass_of(ordered), None
        return
    data = Input.of(*model._match_weighted(source, sample_weight))
    route = route_for(data.shape)
    route = for_mean_filling(route) if model.missing == "mean" else route
    treatment = Treatment(model.feature_weights_, missing=model.missing, sampling=model.weighting == "sampling")
    with data.passes([route], layout=model.layout_) as passes:
        yield FirstPass.of_rows(passes, treatment), passes


def _scaled(model: Any, first: FirstPass) -> Factors:
    """The model of the rows as `first` scales them to unit variance, if those can be its training rows."""
    scaling = first.features.correlation()
    columns = np.flatnonzero(model.modelled_features())
    same_size = np.isclose(first.moments.weight, model.n_samples_, rtol=1e-6)
    if not (same_size and np.array_equal(columns, scaling.columns) and first.features.gaps == had_gaps(model)):
        raise ValueError(OTHER_DATA)
    factors = model._canonical_factors().rescaled(
        scaling.gain * model.scale_[columns] / model.feature_weights_[columns]
    )
    return replace(factors, means=((model.mean_[columns] - scaling.mean) * scaling.gain)[None])


def _as_normal(factors: Factors) -> Normal:
    return Normal(factors.means[0], factors.loadings[0] @ factors.loadings[0].T + np.diag(factors.noise[0]))


def _checked_likelihood(model: Any, factors: Factors, first: FirstPass, passes: Passes | None) -> float:
    """The log-likelihood of an average scaled row, which must be the one that the fit found."""
    scaling = first.features.correlation()
    if first.features.gaps:
        passes = require_passes(passes)
        sums = passes.blocks.reduce(partial(_as_normal(factors).expect, scaling), passes.route.needs[-1], "likelihood")
        likelihood = float(sums.terms[2]) / first.moments.weight
    else:
        offset = np.zeros(len(scaling.columns))
        likelihood = factors.expected_log_likelihood(offset, first.covariance(scaling).gram)
    in_input_units = likelihood + first.features.coverage[scaling.columns] @ np.log(scaling.gain)
    if not abs(in_input_units - model.log_likelihood_) < SAME_LIKELIHOOD:
        raise ValueError(OTHER_DATA)
    return likelihood


def _require_identified(width: int, count: int) -> None:
    if count > ledermann_bound(width):
        raise ValueError(
            f"{width} features identify at most {ledermann_bound(width)} factor(s), so a model with {count} has no "
            "test of fit and no standard errors. Fit fewer factors."
        )


def _why_theory_fails(model: Any) -> str:
    """Why the tests and standard errors of maximum likelihood do not hold for a fit, with the remedy; or ""."""
    if model._has_memory:
        return DYNAMIC
    if is_polychoric(model):
        return POLYCHORIC
    digest = withheld(model)
    if (model.summary_ is not None and model.summary_.missing_share) or (digest and digest.doubts):
        return "The model was fitted to a Summary that was estimated from rows with gaps. Fit the rows themselves."
    if model.bayesian_:
        return (
            "The model was fitted under a prior, as some features are seldom observed. Use bootstrap, or fit with "
            "bayesian=False."
        )
    if model.missing == "mean" and lacked_values(model):
        return 'Gaps were filled with means, which would be taken for data. Fit with missing="marginalize".'
    return "" if model.converged_ else "The fit had not converged. Raise max_iter."


def _require_theory(model: Any, what: str) -> None:
    if reason := _why_theory_fails(model):
        raise ValueError(f"{what} are those of maximum likelihood, and do not hold here. {reason}")


def _warn(model: Any, notes: list[Note]) -> None:
    for warning in as_warnings(notes, model.layout_):
        warnings.warn(warning, stacklevel=4)
