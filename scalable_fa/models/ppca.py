"""Probabilistic PCA."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.notes import Note, listing
from scalable_fa.algebra.types import Array
from scalable_fa.models.core.checks import em_settings_of
from scalable_fa.models.core.fit import Fitted
from scalable_fa.models.factor_model import FactorModel
from scalable_fa.models.linear import shares
from scalable_fa.models.mixins.components import Divisible
from scalable_fa.solvers.components import Components
from scalable_fa.solvers.pca import PPCAProblem
from scalable_fa.solvers.problem import Solution, Stopping


@dataclass(eq=False, repr=False)
class PPCA(Divisible, FactorModel):
    """Probabilistic PCA: x ~ N(mean, W W' + noise I), by maximum likelihood, with gaps marginalised.

    Parameters
    ----------
    n_components : int, float, str or None, default None
        A number; a fraction of the variance, between 0 and 1; or a rule: "minka", "scree", "parallel" or "bic".
        None keeps one less than the numerical rank.
    solver : "auto", "closed_form", "gram" or "em"
        "auto" takes the closed form, and EM where there are gaps. On wide data the spectrum comes from a Krylov
        search, or from the "gram" matrix of the rows, whichever is quicker.
    {shared rotation}
    {shared bayesian}
    n_init : int, optional
        Starts to try, against local optima. By default the number follows from what they cost.
    {shared dynamics}
    {shared parameters}

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
        The loadings W, transposed.
    noise_variance_ : float
    explained_variance_ratio_ : array of shape (n_components,)
    determinacy_ : array of shape (n_components,)
        The correlation between each factor and its score, in complete rows.
    prior_mean_, prior_covariance_, posterior_covariance_ : arrays
        Of the factors; the last given a complete row.
    {shared em_attributes}
    {shared rotation_attributes}
    transition_ : array of shape (dynamics, n_components, n_components)
        With `dynamics`: the scores are the sum of these times those of 1, 2, ... steps before, plus noise.
    {shared attributes}

    References
    ----------
    Tipping and Bishop (1999), Probabilistic principal component analysis, J. R. Statist. Soc. B 61.

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> X = np.random.default_rng(0).normal(size=(500, 4)) * [5, 2, 1, 1]
    >>> X[::7, 0] = np.nan
    >>> bool(np.isnan(sfa.PPCA(2).fit(X).impute(X)).any())
    False
    """

    n_components: Components = None
    _: KW_ONLY
    solver: str = "auto"
    rotation: str | None = None
    normalize_rotation: bool = True
    bayesian: bool | str = "auto"
    n_init: int | None = None
    dynamics: int = 0

    _choices: ClassVar = {"solver": ("auto", "closed_form", "gram", "em")}

    def _problem(self, stopping: Stopping) -> PPCAProblem:
        return PPCAProblem(
            self.n_components,
            stopping,
            self.solver,
            em_settings=em_settings_of(self.bayesian, self.n_init, self.dynamics),
        )

    def _attributes(self, solution: Solution[Factors]) -> tuple[Fitted, list[Note]]:
        fitted, noise = self._factor_attributes(solution)
        return fitted | {"noise_variance_": float(noise[0])}, []

    def _derived(self) -> Fitted:
        ratio = shares(self.components_, self.prior_covariance_) / np.nansum(self.feature_variance_)
        return super()._derived() | {"explained_variance_ratio_": ratio}

    def _without_the_others(self, fitted: Fitted, chosen: Array) -> Fitted:
        """The variance of the others goes to the noise, and each axis that is kept keeps its own."""
        mixed = self.is_rotated or not np.array_equal(self.prior_covariance_, np.eye(self.n_components_))
        fitted = self._as_principal(fitted, chosen, mixed)
        width = int(self.modelled_features().sum())
        strengths = np.nansum(self.components_**2, axis=1)
        variances = strengths + self.noise_variance_
        noise = self.noise_variance_ + float(np.delete(strengths, chosen).sum()) / (width - len(chosen))
        if len(too_weak := chosen[variances[chosen] <= noise]):
            raise ValueError(
                f"Component(s) {listing(too_weak)} would be weaker than the noise, which takes in those that are left "
                "out. Keep the stronger ones too, or use PCA."
            )
        before = np.log(variances).sum() + (width - len(variances)) * np.log(self.noise_variance_)
        after = np.log(variances[chosen]).sum() + (width - len(chosen)) * np.log(noise)
        complete = np.allclose(self.n_observed_[self.modelled_features()], self.n_samples_, rtol=1e-12)
        likelihood = self.log_likelihood_ + (before - after) / 2 if complete and not self.bayesian_ else np.nan
        gain = np.sqrt((variances[chosen] - noise) / strengths[chosen])
        # The posterior of the loadings, and any calibration, were those of the whole model.
        stale = ("loading_mean_", "loading_covariance_", "validation_")
        return {name: value for name, value in fitted.items() if name not in stale} | {
            "components_": fitted["components_"] * gain[:, None],
            "noise_variance_": noise,
            "log_likelihood_": float(likelihood),
            "history_": np.array([likelihood]),
            "bayesian_": False,
            "deviation_scale_": 1.0,
        }

    @property
    def n_parameters_(self) -> int:
        """The number of free parameters."""
        return self._count_parameters(1)
