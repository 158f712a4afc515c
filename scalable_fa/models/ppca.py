"""Probabilistic PCA."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from scalable_fa.algebra.gaussian import LOG_TWO_PI, Factors
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary, refuse_gaps
from scalable_fa.data.table import Dims
from scalable_fa.models.components import Components, integer_or_none, is_integer, require_integer
from scalable_fa.models.estimation import fit_isotropic, leading_spectrum
from scalable_fa.models.factor_model import FactorModel
from scalable_fa.models.linear import shares
from scalable_fa.models.strategy import Route, em_route, spectral_forms, spectral_route
from scalable_fa.models.training import Training
from scalable_fa.solvers.em import Climb


class PPCA(FactorModel):
    """x ~ N(mean, W W' + noise I), by maximum likelihood, with gaps marginalised.

    Parameters
    ----------
    n_components : int, fraction in (0, 1), "minka", "scree", "parallel", "bic" or None
        None keeps one less than the numerical rank.
    solver : "auto", "closed_form" or "em"
        "auto" takes the closed form, from a Krylov search on wide data, and EM where there are gaps.
    standardize, dim, feature_weights, missing, tol, max_iter, random_state
        As for every model; see `docs/reference.md`.

    Attributes
    ----------
    components_ : (L, D), the loadings W transposed
    noise_variance_ : float
    log_likelihood_ : float, the mean over rows

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> X = np.random.default_rng(0).normal(size=(500, 4)) * [5, 2, 1, 1]
    >>> X[::7, 0] = np.nan
    >>> bool(np.isnan(sfa.PPCA(2).fit(X).impute(X)).any())
    False
    """

    _choices: ClassVar = {"solver": ("auto", "closed_form", "em")}

    def __init__(
        self,
        n_components: Components = None,
        *,
        solver: str = "auto",
        standardize: bool | str = False,
        dim: Dims = None,
        feature_weights: Any = None,
        missing: str = "marginalize",
        tol: float | None = None,
        max_iter: int = 1000,
        random_state: Any = 0,
    ) -> None:
        self.n_components, self.solver = n_components, solver
        self.standardize, self.dim, self.feature_weights, self.missing = (
            standardize,
            dim,
            feature_weights,
            missing,
        )
        self.tol, self.max_iter, self.random_state = tol, max_iter, random_state

    def _limit(self, shape: tuple[int, int]) -> int:
        return min(shape[0], shape[1] - 1)  # the noise needs a direction of its own

    def _routes(self, shape: tuple[int, int]) -> list[Route]:
        if self.solver == "em":
            return [em_route("sketch", shape, require_integer(self.n_components, 'of solver="em"'), streams=True)]
        count = integer_or_none(self.n_components)
        forms = spectral_forms(shape, count if self.solver == "auto" else None)
        return [spectral_route("krylov" if form == "sketch" else "closed_form", form, shape, count) for form in forms]

    def _dense_solver(self, summary: Summary) -> str:
        return "closed_form"

    def _solve(self, training: Training) -> None:
        scaling, solver = training.features.isotropic(), training.route.solver
        if self.solver == "closed_form":
            refuse_gaps(training.moments, training.layout, 'solver="closed_form"', scaling.columns)
        if solver == "em" or training.features.gaps:
            self._adopt(training, scaling, fit_isotropic(training, scaling, self.n_components, self._stopping), "em")
            return
        found = leading_spectrum(training, scaling, self.n_components, self._stopping)
        spectrum, width = found.spectrum, len(scaling.columns)
        if (not spectrum.rest and not is_integer(self.n_components)) or len(spectrum.values) == width:
            spectrum = spectrum.leading(max(1, len(spectrum.values) - 1))
        loadings, noise = spectrum.isotropic()
        kept = np.maximum(spectrum.values, noise)
        deviance = (
            (np.log(kept) + spectrum.values / kept).sum() + (width - len(kept)) * np.log(noise) + spectrum.rest / noise
        )
        model, history = Factors.single(loadings, noise), np.array([-(deviance + width * LOG_TWO_PI) / 2])
        self._adopt(training, scaling, Climb(model, model, history, converged=found.converged), solver)
        self.n_iter_ = found.iterations

    def _set_noise(self, training: Training, columns: Array, noise: Array) -> None:
        self.noise_variance_ = float(noise[0])

    def _shares(self) -> Array:
        return shares(self.components_, self.prior_covariance_) / np.nansum(self.feature_variance_)

    @property
    def n_parameters_(self) -> int:
        return self._count_parameters(1)
