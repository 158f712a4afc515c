"""Factor analysis."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.latent.floors import bounds_of
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.moments.features import safe_divide
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.statistics.dimension import ledermann_bound
from scalable_fa.algebra.statistics.normality import sample_is_not_normal
from scalable_fa.algebra.types import Array
from scalable_fa.data.columns import split_off_weights
from scalable_fa.data.summary import Summary
from scalable_fa.models.core.checks import CORRELATIONS, check_uniqueness, em_settings_of
from scalable_fa.models.core.fit import Fitted
from scalable_fa.models.linear import shares
from scalable_fa.models.mixins.assess import Assessment, assessment_or_reason, errors_of
from scalable_fa.models.ordinal import Ordinal
from scalable_fa.models.results import tables
from scalable_fa.models.results.text_table import SummaryText
from scalable_fa.solvers.components import Components
from scalable_fa.solvers.factor import FactorProblem, chi_square_test
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.polychoric import PolychoricProblem, PolychoricSolution
from scalable_fa.solvers.problem import Problem, Solution, Stopping

LARGEST_CODE = 9999  # of an answer, or of a gap that was not declared
HEYWOOD = 0.005  # a uniqueness at or below this is a Heywood case


@dataclass(eq=False, repr=False)
class FactorAnalysis(Ordinal):
    """Factor analysis: x ~ N(mean, W W' + Psi) with Psi diagonal, by maximum likelihood, with gaps marginalised.

    Parameters
    ----------
    n_components : int, float, str or None, default None
        A number; a fraction of the variance, between 0 and 1; or a rule: "minka", "scree", "parallel" or "bic".
        Fractions and rules look at the correlation matrix. None keeps the most that the data can identify.
    solver : "auto", "profile" or "em"
        "profile" takes one pass and memory for n_features squared; "em" takes a pass for each iteration.
    min_uniqueness : float, default 1e-6
        The floor on each feature's noise, as a share of its variance. R's `factanal` uses 0.005.
        A nearly constant feature, such as a neuron that fired k times, has a floor of its own, of about 1 / k.
    correlation : "pearson" or "polychoric", default "pearson"
        "polychoric" takes the features as ordered answers, of at most 20 categories each, and factors the normal
        responses behind them, by pairs where there are gaps. Such a model has no likelihood, tests or standard errors.
        A Summary of ordered answers is always fitted so.
    {shared rotation}
    {shared bayesian}
    n_init : int, optional
        Starts to try, against local optima. By default the number follows from what they cost.
    {shared dynamics}
    {shared parameters}

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
        The loadings W, transposed. `loadings()` gives them standardised. Factors fall by the diagonal of W' inv(Psi) W,
        or after a rotation by their summed squared loadings. A constant feature has loadings and a noise of 0.
    noise_variance_, uniqueness_, heywood_ : arrays of shape (n_features,)
        Psi; its share of each feature's variance; and whether that is all but zero.
    explained_variance_ratio_ : array of shape (n_components,)
        Shares of the variance of the standardised features.
    chi_square_, dof_, p_value_ : numbers
        The test against an unrestricted covariance, with Bartlett's correction; NaN where there is none. It counts
        independent rows, and gives no p-value where the noise has much memory.
    non_normal_ : bool
        Whether a sample of the rows ruled out normal features, which that test assumes. `fit_indices` does not.
    feature_range_ : array of shape (2, n_features)
        Each item's lowest and highest answer. It is NaN for measurements, whose ends are not small whole numbers.
    polychoric_, categories_, thresholds_ : arrays with a row for each feature
        Of ordered answers: the correlations, after any mending; each item's codes; and where its standard normal
        response passes from one to the next. The last two are padded with NaN.
    prior_mean_, prior_covariance_, posterior_covariance_ : arrays
        Of the factors; the last given a complete row.
    determinacy_ : array of shape (n_components,)
        The correlation between each factor and its score, in complete rows.
    {shared em_attributes}
    {shared rotation_attributes}
    transition_ : array of shape (dynamics, n_components, n_components)
        With `dynamics`: the scores are the sum of these times those of 1, 2, ... steps before, plus noise.
    {shared attributes}

    References
    ----------
    Jöreskog (1967), Some contributions to maximum likelihood factor analysis, Psychometrika 32.

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(5000, 1)) * [2, 2, 1, 1] + rng.normal(size=(5000, 4))
    >>> sfa.FactorAnalysis(1).fit(X).uniqueness_.round(1)
    array([0.2, 0.2, 0.5, 0.5])
    """

    n_components: Components = None
    _: KW_ONLY
    solver: str = "auto"
    min_uniqueness: float = 1e-06
    correlation: str = "pearson"
    rotation: str | None = None
    normalize_rotation: bool = True
    bayesian: bool | str = "auto"
    n_init: int | None = None
    dynamics: int = 0

    _choices: ClassVar = {"solver": ("auto", "profile", "em"), "correlation": CORRELATIONS}

    uniqueness_: Array = field(init=False)
    heywood_: Array = field(init=False)
    non_normal_: bool = field(init=False)

    def _share_terms(self) -> tuple[Array, Array]:
        """Shares are of the standardised variance."""
        return self._generator()[0], 1 / self.feature_variance_[self.modelled_features()]

    def _problem(self, stopping: Stopping) -> FactorProblem:
        check_uniqueness(self.min_uniqueness)
        em_settings = em_settings_of(self.bayesian, self.n_init, self.dynamics)
        kind = PolychoricProblem if self.correlation == "polychoric" else FactorProblem
        return kind(self.n_components, stopping, self.solver, self.min_uniqueness, em_settings=em_settings)

    def _attributes(self, solution: Solution[Factors]) -> tuple[Fitted, list[Note]]:
        features = solution.first.features
        columns = solution.scaling.columns
        fitted, noise = self._factor_attributes(solution)
        uniqueness = features.widen(noise / fitted["feature_variance_"][columns], columns, constant=1.0)
        heywood = uniqueness <= max(HEYWOOD, self.min_uniqueness) * (1 + 1e-6)
        fitted |= {"noise_variance_": features.widen(noise, columns), "uniqueness_": uniqueness, "heywood_": heywood}
        notes = _diagnose(np.flatnonzero(heywood), len(columns), fitted["n_components_"])
        fitted["feature_range_"] = _ranges(solution.first)
        if isinstance(solution, PolychoricSolution):
            return fitted | self._ordinal_attributes(solution), notes
        fitted["chi_square_"], fitted["dof_"], fitted["p_value_"] = chi_square_test(solution)
        if fitted["bayesian_"] or not solution.converged or solution.first.unfilled is not None:
            fitted["p_value_"] = np.nan  # the test is of a maximum of the likelihood of observed values
        fitted["non_normal_"] = _is_not_normal(solution.first)
        return fitted, notes

    def _solve_summary(self, problem: Problem, summary: Summary, growing: bool) -> tuple[Fitted, list[Note]]:
        """A summary that was estimated from rows with gaps is worth fewer rows than it counts, so it has no p-value."""
        fitted, notes = super()._solve_summary(problem, summary, growing)
        return fitted | ({"p_value_": np.nan} if summary.missing_share else {}), notes

    def _derived(self) -> Fitted:
        standardized = safe_divide(self.components_, self._deviation())
        ratio = shares(standardized, self.prior_covariance_) / self.modelled_features().sum()
        return super()._derived() | {"explained_variance_ratio_": ratio}

    def fit_indices(self, X: Any = None, sample_weight: Any = None, *, robust: bool | str = "auto") -> pd.Series:
        """Test the model against an unrestricted covariance, and give the customary indices of fit, as lavaan does.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path, optional
            The training data. It is needed after a fit with gaps.
        sample_weight : optional
            That of the fit.
        robust : "auto", True or False
            Whether to do without normality, which needs `X`. "auto" does so where the features are not normal.

        Returns
        -------
        Series
            `chi_square`, `dof`, `p_value`, `rmsea` with its 90% interval from `rmsea_lower` to `rmsea_upper`, `cfi`,
            `tli` and `srmr`. Unlike `chi_square_`, this chi-square is without Bartlett's correction. The robust
            test adds `chi_square_scaled` and `rmsea_robust` with its interval, and `p_value` is then its own. A
            p-value and intervals that would not hold are NaN: for rows with memory, and where that test lacks `X`.
            For polychoric correlations only `dof` and `srmr` hold, and the rest are NaN.
        """
        return Assessment.of(self, X, sample_weight, robust).indices()

    def residual_correlations(self, X: Any = None, sample_weight: Any = None) -> pd.DataFrame:
        """Give the part of each correlation that the factors do not explain.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path, optional
            The training data. It is needed after a fit with gaps.
        sample_weight : optional
            That of the fit.

        Returns
        -------
        DataFrame
            A named row and column for each feature that the model describes.
        """
        return Assessment.of(self, X, sample_weight).residuals()

    def reliability(self, X: Any = None, sample_weight: Any = None) -> pd.DataFrame:
        """Give the reliability of sums of standardised items: Cronbach's alpha, and McDonald's omega total.

        With polychoric correlations these are the ordinal coefficients, of the responses behind the answers.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path, optional
            The training data. It is needed after a fit of Pearson's correlations with gaps.
        sample_weight : optional
            That of the fit.

        Returns
        -------
        DataFrame
            `alpha` and `omega`. In the row "all", items are keyed by the first principal component. Each factor's row
            is of the items that load most on it, keyed by those loadings; it is NaN if they are fewer than two.
        """
        return Assessment.of(self, X, sample_weight).reliability()

    def standard_errors(self, X: Any = None, sample_weight: Any = None, *, robust: bool | str = "auto") -> xr.Dataset:
        """Give the standard errors of the standardised, rotated solution, by the delta method.

        They allow for features that are not normal, and for the rows' memory. Where they cannot hold, as at a Heywood
        case, a warning or an error says so.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path, optional
            The training data. It is needed after a fit with gaps.
        sample_weight : optional
            That of the fit.
        robust : "auto", True or False
            Whether to do without normality, which needs `X`. "auto" does so where the features are not normal.

        Returns
        -------
        Dataset
            `loadings` along `feature` and `component`, `uniqueness`, and `factor_correlation`. The attribute `method`
            is "sandwich" or "normal theory".
        """
        return errors_of(self, X, sample_weight, robust)

    def summary(
        self,
        X: Any = None,
        sample_weight: Any = None,
        *,
        cutoff: float = 0.1,
        standard_errors: bool = False,
        robust: bool | str = "auto",
    ) -> SummaryText:
        """Describe the analysis as a paper would: sorted loadings, ranges, factor correlations, reliability and fit.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path, optional
            The training data. After a fit with gaps, the indices of fit and the standard errors need it.
        sample_weight : optional
            That of the fit.
        cutoff : float, default 0.1
            Smaller loadings are left blank in the text.
        standard_errors : bool, default False
            Whether to give them beside the loadings and the factor correlations.
        robust : "auto", True or False
            Whether to do without normality, which needs `X`. "auto" does so where the features are not normal.

        Returns
        -------
        str
            What `scalable-fa info` prints. A notebook shows it as tables.
        """
        self._require_fit()
        if X is not None and not isinstance(X, Summary):
            X, sample_weight = split_off_weights(X, sample_weight, self.layout_)
        found = self._tables(self.standard_errors(X, sample_weight, robust=robust) if standard_errors else None)
        assessment = assessment_or_reason(self, X, sample_weight, robust)
        found += [*tables.reliability_tables(assessment), tables.fit_table(assessment)]
        return tables.summary_text(self, found, cutoff)

    def modelled_features(self) -> Array:
        return self.noise_variance_ > 0

    def _rotated_sizes(self, turn: Array, unrotated: Array) -> Array:
        """Each factor's sum of squared standardised loadings."""
        return np.nansum(safe_divide(turn.T @ unrotated, self._deviation()) ** 2, axis=1)

    def _sign_scale(self) -> Array:
        return self._deviation()

    @property
    def n_parameters_(self) -> int:
        """The number of free parameters."""
        return self._count_parameters(int(self.modelled_features().sum()))

    def _key_facts(self) -> dict[str, str]:
        lines = super()._key_facts()
        if np.isfinite(self.chi_square_):
            test = f"{self.chi_square_:.3f} on {self.dof_} degrees of freedom"
            if np.isfinite(self.p_value_) and not self.non_normal_:
                test += f", p = {self.p_value_:.3g}"
            lines["chi-square"] = f"{test}, with Bartlett's correction"
        return lines

    def _component_columns(self) -> dict[str, Array]:
        sums = self.explained_variance_ratio_ * self.modelled_features().sum()  # as psych, for oblique factors too
        return {"SS loadings": sums} | super()._component_columns()

    def _feature_columns(self) -> dict[str, Array]:
        columns = {"uniqueness": self.uniqueness_}
        ranges = vars(self).get("feature_range_", np.nan)  # which a model of an earlier release lacks
        if np.isfinite(ranges).any():
            texts = ["" if np.isnan(low) else f"{low:zg} to {high:zg}" for low, high in np.transpose(ranges)]
            columns["range"] = np.array(texts, object)
        return columns


def _ranges(first: FirstPass) -> Array:
    """The ends (2, D) of the features that are items. Those of measurements would give away entries of some rows."""
    raw = first.raw
    ends = np.full((2, len(raw.mean)), np.nan) if raw.extremes is None else np.stack(bounds_of(raw, raw.extremes))
    is_item = ((ends == np.round(ends)) & (np.abs(ends) <= LARGEST_CODE)).all(axis=0)
    present = first.features.present
    return first.features.widen(np.where(is_item, ends, np.nan)[:, present], present)


def _is_not_normal(first: FirstPass) -> bool:
    """Whether the rows that the first pass picked rule out normal features. A summary has no rows, and so cannot."""
    if first.series is None:
        return False
    runs = first.series.runs
    inflation = first.moments.counted_rows / first.moments.effective_rows()
    return sample_is_not_normal(runs.reshape(-1, runs.shape[-1]), inflation)


def _diagnose(heywood: Array, width: int, count: int) -> list[Note]:
    notes = []
    if len(heywood):
        text = (
            f"Heywood case: the factors leave almost no noise in {len(heywood)} feature(s): {{features}}. "
            "Try fewer factors, or drop features that nearly repeat others."
        )
        notes.append(Note.about(heywood, text))
    if count > ledermann_bound(width):
        text = (
            f"{count} factor(s) are more than {width} features can identify (at most {ledermann_bound(width)}), "
            "so the loadings and uniquenesses are not unique."
        )
        notes.append(Note(text))
    return notes
