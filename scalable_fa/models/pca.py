"""Principal component analysis."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from scalable_fa.algebra.gaussian import Factors
from scalable_fa.algebra.inference import Inference, linear_scores
from scalable_fa.algebra.panel import Scaling
from scalable_fa.algebra.scatter import Root
from scalable_fa.algebra.spectrum import Spectrum, canonical_signs
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary
from scalable_fa.data.table import Dims
from scalable_fa.models.base import RowFunction
from scalable_fa.models.components import Components, integer_or_none, require_integer
from scalable_fa.models.estimation import Leading, fit_isotropic, leading_spectrum
from scalable_fa.models.linear import Linear, shares
from scalable_fa.models.parameters import check_choice
from scalable_fa.models.strategy import Route, spectral_forms, spectral_route
from scalable_fa.models.training import Training

FORMS = {"covariance": "gram", "tsqr": "root", "krylov": "sketch", "em": "sketch"}
SOLVERS = {"gram": "covariance", "root": "tsqr", "sketch": "krylov"}


class PCA(Linear):
    """The orthonormal directions of least squared reconstruction error.

    Parameters
    ----------
    n_components : int, fraction in (0, 1), "minka", "scree", "parallel", "bic" or None
        None keeps the numerical rank.
    solver : "auto", "covariance", "tsqr", "krylov" or "em"
        The first two take one pass and D x D memory; the last two take several passes and D x L.
    center : bool
        Whether to subtract the mean.
    whiten : bool
        Whether scores have unit variance.
    standardize, dim, feature_weights, missing, tol, max_iter, random_state
        As for every model; see `docs/reference.md`.

    Attributes
    ----------
    components_ : (L, D), with orthonormal rows. After `rotate`, the loadings of unit-variance scores.
    explained_variance_, explained_variance_ratio_, singular_values_ : (L), with ddof=1
    noise_variance_ : float, PPCA's at the same L

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> X = np.random.default_rng(0).normal(size=(500, 4)) * [5, 2, 1, 1]
    >>> sfa.PCA(0.9).fit(X).transform(X).shape
    (500, 2)
    """

    _choices: ClassVar = {"solver": ("auto", *FORMS), "center": (True, False), "whiten": (True, False)}

    def __init__(
        self,
        n_components: Components = None,
        *,
        solver: str = "auto",
        center: bool = True,
        whiten: bool = False,
        standardize: bool | str = False,
        dim: Dims = None,
        feature_weights: Any = None,
        missing: str = "marginalize",
        tol: float | None = None,
        max_iter: int = 1000,
        random_state: Any = 0,
    ) -> None:
        self.n_components, self.solver, self.center, self.whiten = n_components, solver, center, whiten
        self.standardize, self.dim, self.feature_weights, self.missing = (
            standardize,
            dim,
            feature_weights,
            missing,
        )
        self.tol, self.max_iter, self.random_state = tol, max_iter, random_state

    def _routes(self, shape: tuple[int, int]) -> list[Route]:
        count = integer_or_none(self.n_components)
        if self.solver == "auto":
            return [spectral_route(SOLVERS[form], form, shape, count) for form in spectral_forms(shape, count)]
        if FORMS[self.solver] == "sketch":
            require_integer(self.n_components, f'of solver="{self.solver}"')
        return [spectral_route(self.solver, FORMS[self.solver], shape, count, streams=self.solver == "em")]

    def _dense_solver(self, summary: Summary) -> str:
        return "tsqr" if isinstance(summary.moments.scatter, Root) else "covariance"

    def _solve(self, training: Training) -> None:
        features = training.features
        scaling = features.isotropic()
        if features.gaps:
            found, shift = self._through_ppca(training, scaling)
        else:
            found = leading_spectrum(training, scaling, self.n_components, self._stopping, refine=self.solver == "auto")
            shift = np.zeros(len(scaling.columns))
        self._describe(training, training.route.solver, found.iterations, found.converged)
        spectrum, unit = found.spectrum, (features.gain[scaling.columns[0]] / scaling.gain[0]) ** 2
        self.mean_[scaling.columns] += shift / scaling.gain
        self.n_components_ = len(spectrum.values)
        self.components_ = features.widen(
            spectrum.vectors * canonical_signs(spectrum.vectors)[:, None], scaling.columns
        )
        self.noise_variance_ = float(unit * spectrum.rest / max(len(scaling.columns) - self.n_components_, 1))
        self.total_variance_ = float(unit * spectrum.total * self._unbiased)
        self._set_variances(unit * spectrum.values * self._unbiased)

    def _through_ppca(self, training: Training, scaling: Scaling) -> tuple[Leading, Array]:
        """The principal axes of the covariance that PPCA finds, and its shift of the mean."""
        if not self.center:
            raise ValueError(
                'center=False cannot marginalise missing values. Use missing="drop_rows" or "drop_features".'
            )
        training.note("The data has missing values, so PCA is fitted through PPCA, which marginalises them.")
        width, count = len(scaling.columns), integer_or_none(self.n_components)
        climb = fit_isotropic(
            training,
            scaling,
            self.n_components if count is None else max(1, min(count, width - 1)),
            self._stopping,
        )
        loadings, noise = climb.model.loadings[0], float(climb.model.noise[0, 0])
        if loadings.shape[1] == width - 1 and (count is None or count >= width):  # the last axis is what is left
            loadings = np.pad(loadings, ((0, 0), (0, 1)))
        singular, vectors = np.linalg.svd(loadings.T, full_matrices=False)[1:]
        spectrum = Spectrum(singular**2 + noise, vectors, noise * (width - len(singular)))
        return Leading(spectrum, len(climb.history), climb.converged), climb.model.means[0]

    def _set_variances(self, variances: Array) -> None:
        self.explained_variance_, self.explained_variance_ratio_ = variances, variances / self.total_variance_
        self.singular_values_ = np.sqrt(np.maximum(variances, 0) * (self.n_samples_ - 1))

    def eigenvalue_errors(self, n_effective: float | None = None) -> Array:
        """North's rule: the sampling error of each eigenvalue, given this many independent samples (by default all)."""
        self._require_fit()
        if n_effective is not None and not n_effective > 0:
            raise ValueError(f"n_effective must be positive, not {n_effective!r}.")
        return self.explained_variance_ * np.sqrt(2 / (n_effective or self.n_samples_))

    @property
    def n_parameters_(self) -> int:
        return self._count_parameters(1) - (0 if self.center else int(self._modelled().sum()))

    @property
    def _unbiased(self) -> float:
        return self.n_samples_ / (self.n_samples_ - 1)

    @property
    def _rotated(self) -> bool:
        return hasattr(self, "rotation_matrix_")

    def _deviation(self) -> Array:
        return np.sqrt(self.feature_variance_ * self._unbiased)

    def _unit_loadings(self) -> tuple[Array, Array]:
        if self._rotated:
            return self._correlations(self.components_, self.prior_covariance_)
        return self._correlations(self.components_, np.diag(self.explained_variance_))

    def _unrotated(self) -> Array:
        if self._rotated:
            return np.linalg.inv(self.rotation_matrix_).T @ self.components_
        loadings = self._unit_loadings()[0][np.argsort(-self.explained_variance_, kind="stable")]
        return loadings * canonical_signs(loadings)[:, None]

    def _set_loadings(self, loadings: Array, covariance: Array) -> None:
        self.components_, self.prior_covariance_ = loadings, covariance
        self._set_variances(shares(loadings, covariance))

    def _axes(self) -> tuple[Array, Array]:
        """The principal deviations and orthonormal axes over the modelled features."""
        loadings = self._unrotated()[:, self._modelled()]
        deviations = np.linalg.norm(loadings, axis=1)
        return deviations, loadings / deviations[:, None]

    def _factors(self) -> Factors:
        deviations, axes = self._axes()
        spectrum = Spectrum(deviations**2 / self._unbiased, axes, self.noise_variance_ * (axes.shape[1] - len(axes)))
        if not spectrum.rest and len(axes) > 1:  # nothing is left for the noise, so the last component is it
            spectrum = spectrum.leading(len(axes) - 1)
        return Factors.single(*spectrum.isotropic())

    def _generator(self) -> tuple[Array, Array | float]:
        rows = self._unit_loadings()[0] if self.whiten else self.components_
        return rows[:, self._modelled()], 0.0

    def _scores(self, method: str | None) -> RowFunction:
        check_choice("method", method, (None,))
        axes, generator = self._axes()[1], self._generator()[0]
        lengths = np.linalg.norm(generator, axis=1)
        to_scores = np.linalg.inv((generator / lengths[:, None]) @ axes.T) / lengths
        return linear_scores(Inference(self._scaling(), Factors.single(axes.T, 1.0), self.mean_), False, to_scores)
