"""What PPCA and FA share: u = W (z - prior mean) + noise, with a Gaussian prior on z."""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np

from scalable_fa.algebra.gaussian import Factors
from scalable_fa.algebra.inference import linear_scores
from scalable_fa.algebra.panel import Scaling
from scalable_fa.algebra.spectrum import symmetric_power
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import require_memory
from scalable_fa.models.base import RowFunction
from scalable_fa.models.density import Generative
from scalable_fa.models.linear import Linear
from scalable_fa.models.parameters import check_choice
from scalable_fa.models.training import Training
from scalable_fa.solvers.em import Climb


class FactorModel(Generative, Linear):
    noise_variance_: Any

    def _adopt(self, training: Training, scaling: Scaling, climb: Climb, solver: str) -> None:
        """Set the attributes from a model of the scaled rows."""
        features, columns = training.features, scaling.columns
        self._describe(training, solver, len(climb.history), climb.converged)
        self._record(training, scaling, climb.history)
        self.mean_[columns] += climb.model.means[0] / scaling.gain
        model = climb.model.rescaled(features.gain[columns] / scaling.gain)
        if features.gaps:  # the observed entries' variance is no longer the estimate
            self.feature_variance_[columns] = (model.loadings[0] ** 2).sum(axis=1) + model.noise[0]
        self._set_noise(training, columns, model.noise[0])
        self.n_components_ = model.loadings.shape[2]
        loadings = model.canonical(self._sign_scale()[columns]).loadings[0]
        self._set_loadings(features.widen(loadings.T, columns), np.eye(self.n_components_))

    def _set_noise(self, training: Training, columns: Array, noise: Array) -> None:
        raise NotImplementedError

    def _shares(self) -> Array:
        raise NotImplementedError

    def _set_loadings(self, loadings: Array, covariance: Array, mean: Array | None = None) -> None:
        self.components_, self.prior_covariance_ = loadings, covariance
        self.prior_mean_ = np.zeros(len(loadings)) if mean is None else mean
        factors, root = self._factors(), symmetric_power(covariance, 0.5)
        information = (factors.loadings[0].T / factors.noise[0]) @ factors.loadings[0]
        self.posterior_covariance_ = root @ np.linalg.inv(np.eye(len(root)) + information) @ root
        self.explained_variance_ratio_ = self._shares()

    def with_prior(self, mean: Any = None, covariance: Any = None) -> Self:
        """A copy with the same distribution of x, whose factors are N(`mean`, `covariance`); by default N(0, I)."""
        self._require_fit()
        count = self.n_components_
        mean = np.zeros(count) if mean is None else np.array(mean, dtype=float)
        covariance = np.eye(count) if covariance is None else np.array(covariance, dtype=float)
        if mean.shape != (count,) or covariance.shape != (count, count) or not np.isfinite(mean).all():
            raise ValueError(
                f"The prior needs a finite mean of shape ({count},) and a covariance of shape ({count}, {count})."
            )
        symmetric = np.isfinite(covariance).all() and np.allclose(
            covariance, covariance.T, rtol=0, atol=1e-8 * np.abs(covariance).max()
        )
        if not symmetric or np.linalg.eigvalsh(covariance)[0] <= 1e-14 * np.abs(covariance).max():
            raise ValueError("The prior covariance must be symmetric and positive definite.")
        change = symmetric_power(covariance, -0.5) @ symmetric_power(self.prior_covariance_, 0.5)
        changed = copy.deepcopy(self)
        changed.__dict__.pop("congruence_", None)
        changed._set_loadings(change @ self.components_, covariance, mean)
        if hasattr(self, "rotation_matrix_"):
            changed.rotation_matrix_ = self.rotation_matrix_ @ change.T
        return changed

    def get_covariance(self) -> Array:
        """The model's covariance (D, D), in input units."""
        self._require_fit()
        require_memory(
            8 * self.n_features_in_**2,
            f"A covariance of {self.n_features_in_} features",
            "Use components_ and noise_variance_",
        )
        units = self.scale_ / np.where(self.feature_weights_, self.feature_weights_, np.nan)
        loadings = symmetric_power(self.prior_covariance_, 0.5) @ self.components_ * units
        covariance = loadings.T @ loadings
        covariance.flat[:: len(covariance) + 1] += self.noise_variance_ * units**2
        return covariance

    def _factors(self) -> Factors:
        modelled = self._modelled()
        loadings = self.components_[:, modelled].T @ symmetric_power(self.prior_covariance_, 0.5)
        return Factors.single(loadings, np.broadcast_to(self.noise_variance_, modelled.shape)[modelled])

    def _scores(self, method: str | None) -> RowFunction:
        check_choice("method", method, (None, "regression", "bartlett"))
        return linear_scores(
            self._inference(),
            method != "bartlett",
            symmetric_power(self.prior_covariance_, 0.5),
            self.prior_mean_,
        )

    def _generator(self) -> tuple[Array, Array | float]:
        loadings = self.components_[:, self._modelled()]
        return loadings, -self.prior_mean_ @ loadings

    def _unit_loadings(self) -> tuple[Array, Array]:
        return self._correlations(self.components_, self.prior_covariance_)

    def _unrotated(self) -> Array:
        loadings, modelled = self.components_.copy(), self._modelled()
        loadings[:, modelled] = self._factors().canonical(self._sign_scale()[modelled]).loadings[0].T
        return loadings
