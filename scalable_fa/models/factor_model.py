"""`FactorModel`: what PPCA and factor analysis share."""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.inference import Inference, linear_scores
from scalable_fa.algebra.spectrum import symmetric_power
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.engine.budget.sizes import bounded
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.core.fit import Fitted, likelihood_attributes
from scalable_fa.models.core.model import RowFunction
from scalable_fa.models.linear import Linear
from scalable_fa.models.mixins.dynamics import Dynamic
from scalable_fa.solvers.first_pass.forms import WholeScatter
from scalable_fa.solvers.problem import EMSettings, Solution


class FactorModel(Dynamic, Linear):
    """A model u = W (z - prior mean) + noise, with a Gaussian prior on the factors z."""

    prior_mean_: Array
    bayesian: bool | str

    @property
    def _summary_form(self) -> type[WholeScatter] | None:
        return None if self.dynamics or EMSettings(self.bayesian).insists_on_bayes else super()._summary_form

    def _as_principal(self, fitted: Fitted, chosen: Array, mixed: bool) -> Fitted:
        if self._has_memory:
            raise ValueError(
                "Factors with dynamics drive one another, and some of them are no model by themselves. Fit fewer."
            )
        return super()._as_principal(fitted, chosen, mixed)

    def _count_parameters(self, noises: int) -> int:
        return super()._count_parameters(noises) + np.size(vars(self).get("partial_autocorrelation_", ()))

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
        fitted = self._fitted_attributes() | {"mean_": mean, "feature_variance_": variance}
        model = model.canonical(self._holding(fitted)._sign_scale()[columns])
        loadings = model.loadings[0].T
        fitted |= self._loading_attributes(features.widen(loadings, columns), np.eye(len(loadings)))
        fitted |= likelihood_attributes(solution, model)
        fitted |= self._dynamic_attributes(solution, model)
        fitted |= {"n_components_": len(loadings)}
        return fitted, model.noise[0]

    def _loading_attributes(self, loadings: Array, covariance: Array) -> Fitted:
        return {"components_": loadings, "prior_covariance_": covariance, "prior_mean_": np.zeros(len(loadings))}

    def _derived(self) -> Fitted:
        root = symmetric_power(self.prior_covariance_, 0.5)
        posterior = root @ self._standard_posterior() @ root
        determinacy = np.sqrt(np.maximum(1 - posterior.diagonal() / self.prior_covariance_.diagonal(), 0))
        return super()._derived() | {"posterior_covariance_": posterior, "determinacy_": determinacy}

    def _standard_posterior(self) -> Array:
        """The covariance of standard normal factors, given a complete row."""
        factors = self._factors()
        information = (factors.loadings[0].T / factors.noise[0]) @ factors.loadings[0]
        return np.linalg.inv(np.eye(len(information)) + information)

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
        self._require_fit()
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
        self._require_fit()
        width = self.n_features_in_
        require_memory(8 * width**2, f"A covariance of {width} features", "Use components_ and noise_variance_")
        units = self._input_units()
        loadings = symmetric_power(self.prior_covariance_, 0.5) @ self.components_ * units
        covariance = loadings.T @ loadings
        covariance.flat[:: width + 1] += self.noise_variance_ * units**2
        return covariance

    def get_precision(self) -> Array:
        """Give the inverse of `get_covariance()`, without inverting a matrix of that size.

        Returns
        -------
        array of shape (n_features, n_features)
            NaN for features that are masked, or that the model takes for constants.
        """
        self._require_fit()
        width = self.n_features_in_
        require_memory(8 * width**2, f"A precision of {width} features", "Use components_ and noise_variance_")
        factors = self._factors()
        scaling = self._scaling()
        weighted = factors.loadings[0].T / factors.noise[0]
        root = np.linalg.cholesky(np.eye(len(weighted)) + weighted @ factors.loadings[0])
        shared = np.full((len(weighted), width), np.nan)
        shared[:, scaling.columns] = np.linalg.solve(root, weighted) * scaling.gain
        precision = -shared.T @ shared
        precision[scaling.columns, scaling.columns] += scaling.gain**2 / factors.noise[0]
        return precision

    def _unit_loadings(self) -> tuple[Array, Array]:
        return self._unit_loadings_of(self.prior_covariance_)

    def _factors(self) -> Factors:
        modelled = self.modelled_features()
        loadings = self.components_[:, modelled].T @ symmetric_power(self.prior_covariance_, 0.5)
        return Factors.one_cluster(loadings, np.broadcast_to(self.noise_variance_, modelled.shape)[modelled])

    def _scores(self, method: str | None) -> RowFunction:
        check_choice("method", method, (None, "regression", "bartlett", "ten_berge"))
        inference = Inference(self._scaling(), self._factors(), self.mean_)
        matrix = symmetric_power(self.prior_covariance_, 0.5)
        if method == "ten_berge":
            matrix = self._whitening() @ matrix
        return linear_scores(inference, method != "bartlett", matrix, self.prior_mean_, strict=method == "bartlett")

    def _whitening(self) -> Array:
        """The least change that gives the posterior means of standard factors a unit covariance (ddof=1).

        Ten Berge, Krijnen, Wansbeek and Shapiro (1999), Some new results on correlation-preserving factor scores
        prediction methods, Linear Algebra Appl. 289.
        """
        values, vectors = np.linalg.eigh(np.eye(self.n_components_) - self._standard_posterior())
        if values[0] < 1e-10:
            raise ValueError("A factor has no loadings, so no scores have the factors' correlations. Fit fewer.")
        variances = values * self.n_samples_ / (self.n_samples_ - 1)
        return (vectors / np.sqrt(variances)) @ vectors.T

    def _generator(self) -> tuple[Array, Array | float]:
        loadings = self.components_[:, self.modelled_features()]
        return loadings, -self.prior_mean_ @ loadings

    def _mean_scores(self) -> Array:
        return self.prior_mean_

    def _unrotated(self) -> Array:
        loadings = self.components_.copy()
        loadings[:, self.modelled_features()] = self._canonical_factors().loadings[0].T
        return loadings

    def _canonical_factors(self) -> Factors:
        """The model as it was before any rotation or change of prior."""
        return self._factors().canonical(self._sign_scale()[self.modelled_features()])


def _checked_prior(mean: Any, covariance: Any, count: int) -> tuple[Array, Array]:
    mean = np.zeros(count) if mean is None else np.array(bounded(mean, "the mean"), dtype=float)
    covariance = np.eye(count) if covariance is None else np.array(bounded(covariance, "the covariance"), dtype=float)
    if mean.shape != (count,) or covariance.shape != (count, count) or not np.isfinite(mean).all():
        raise ValueError(
            f"The prior needs a finite mean of shape ({count},) and a covariance of shape ({count}, {count})."
        )
    largest = np.abs(covariance).max()
    symmetric = np.isfinite(largest) and np.allclose(covariance, covariance.T, rtol=0, atol=1e-8 * largest)
    if not symmetric or np.linalg.eigvalsh(covariance)[0] <= 1e-14 * largest:
        raise ValueError("The prior covariance must be symmetric and positive definite.")
    return mean, covariance
