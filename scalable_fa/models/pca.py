"""Principal component analysis."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar

import numpy as np

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.inference import Affine, Projection
from scalable_fa.algebra.latent.placement import Placement
from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.spectrum import Spectrum, canonical_signs
from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout
from scalable_fa.models.core.checks import check_choice, em_settings_of
from scalable_fa.models.core.fit import Fitted, gap_attributes
from scalable_fa.models.core.model import RowFunction
from scalable_fa.models.linear import Linear, shares
from scalable_fa.models.mixins.components import Divisible
from scalable_fa.solvers.components import Components
from scalable_fa.solvers.pca import FORMS, Axes, PCAProblem
from scalable_fa.solvers.problem import Solution, Stopping


@dataclass(eq=False, repr=False)
class PCA(Divisible, Linear):
    """Principal component analysis: the orthonormal directions of least squared reconstruction error.

    Data with scattered gaps is fitted through PPCA, whose likelihood `score` also uses. `transform` places a row
    with gaps by least squares on its observed entries; with `method="mean"`, a gap counts as the mean.

    Parameters
    ----------
    n_components : int, float, str or None, default None
        A number; a fraction of the variance, between 0 and 1; or a rule: "minka", "scree", "parallel" or "bic".
        None keeps the numerical rank.
    solver : "auto", "covariance", "tsqr", "gram", "krylov" or "em"
        "covariance" and "tsqr" take memory for n_features squared, and "gram" for n_samples squared. The others
        take several sweeps and far less memory. "auto" takes the quickest that fits the budget.
    center : bool, default True
        Whether to subtract the mean.
    whiten : bool, default False
        Whether scores have unit variance.
    {shared rotation}
    {shared bayesian}
    {shared parameters}

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
        Orthonormal rows, by falling variance, whose largest entries are positive.
        After `rotate`, the loadings of unit-variance scores.
    explained_variance_, explained_variance_ratio_, singular_values_ : arrays of shape (n_components,)
        With ddof=1, like `total_variance_`.
    noise_variance_ : float
        That of PPCA with as many components.
    {shared rotation_attributes}
    {shared attributes}

    References
    ----------
    Hotelling (1933), Analysis of a complex of statistical variables into principal components, J. Educ. Psychol. 24.

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> X = np.random.default_rng(0).normal(size=(500, 4)) * [5, 2, 1, 1]
    >>> sfa.PCA(0.9).fit(X).transform(X).shape
    (500, 2)
    """

    n_components: Components = None
    _: KW_ONLY
    solver: str = "auto"
    center: bool = True
    whiten: bool = False
    rotation: str | None = None
    normalize_rotation: bool = True
    bayesian: bool | str = "auto"

    _choices: ClassVar = {"solver": ("auto", *FORMS), "center": (True, False), "whiten": (True, False)}

    explained_variance_: Array = field(init=False)
    noise_variance_: float = field(init=False)
    total_variance_: float = field(init=False)

    def _treatment(self, layout: Layout) -> Treatment:
        return replace(super()._treatment(layout), center=bool(self.center))

    def _problem(self, stopping: Stopping) -> PCAProblem:
        if self.missing == "mean" and not self.center:
            raise ValueError("center=False keeps no means to fill gaps with. Fill them first, or use center=True.")
        return PCAProblem(self.n_components, stopping, self.solver, em_settings=em_settings_of(self.bayesian))

    def _attributes(self, solution: Solution[Axes]) -> tuple[Fitted, list[Note]]:
        spectrum = solution.parameters.spectrum
        unit = solution.parameters.unit
        columns = solution.scaling.columns
        count = len(spectrum.values)
        mean = self.mean_.copy()
        mean[columns] += solution.parameters.shift / solution.scaling.gain
        axes = spectrum.vectors * canonical_signs(spectrum.vectors)[:, None]
        fitted = {
            "mean_": mean,
            "n_components_": count,
            "components_": solution.first.features.widen(axes, columns),
            "noise_variance_": float(unit * spectrum.rest / max(len(columns) - count, 1)),
            "total_variance_": float(unit * spectrum.total * self._unbiased),
            "explained_variance_": unit * spectrum.values * self._unbiased,
        }
        return fitted | gap_attributes(solution, solution.parameters.bayesian), []

    def _derived(self) -> Fitted:
        return super()._derived() | {
            "explained_variance_ratio_": self.explained_variance_ / self.total_variance_,
            "singular_values_": np.sqrt(np.maximum(self.explained_variance_, 0) * (self.n_samples_ - 1)),
        }

    def _without_the_others(self, fitted: Fitted, chosen: Array) -> Fitted:
        width = int(self.modelled_features().sum())
        lost = np.delete(self.explained_variance_, chosen).sum() / self._unbiased
        rest = self.noise_variance_ * (width - self.n_components_) + lost
        return self._as_principal(fitted, chosen, self.is_rotated) | {
            "noise_variance_": float(rest / (width - len(chosen)))
        }

    def eigenvalue_errors(self, n_effective: float | None = None) -> Array:
        """Give the sampling error of each eigenvalue, by North's rule.

        Parameters
        ----------
        n_effective : float, optional
            The number of independent samples. By default what the memory of each component's scores leaves.

        Returns
        -------
        array of shape (n_components,)
            In the units of `explained_variance_`.

        References
        ----------
        North, Bell, Cahalan and Moeng (1982), Sampling errors in the estimation of empirical orthogonal functions,
        Mon. Weather Rev. 110.
        """
        self._require_fit()
        if n_effective is not None and not n_effective > 0:
            raise ValueError(f"n_effective must be positive, not {n_effective!r}.")
        if self.is_rotated:
            raise ValueError(
                "North's rule holds for eigenvalues, and the variances of rotated modes are not those. Ask the model "
                "before it is rotated, or use bootstrap."
            )
        return self.explained_variance_ * np.sqrt(2 / (n_effective or self._effective_sizes()))

    def _unit_powers(self) -> dict[str, int]:
        in_scores = not (self.whiten or self.is_rotated)
        return {"scores": int(in_scores), "components_": int(self.is_rotated), "singular_values_": 1}

    def _exported(self) -> Fitted:
        return self._fitted_attributes() | ({} if self.is_rotated else {"eigenvalue_errors_": self.eigenvalue_errors()})

    @property
    def n_parameters_(self) -> int:
        """The number of free parameters, as a PPCA."""
        return self._count_parameters(1) - (0 if self.center else int(self.modelled_features().sum()))

    @property
    def _unbiased(self) -> float:
        """The factor from a variance with ddof=0 to one with ddof=1."""
        return self.n_samples_ / (self.n_samples_ - 1)

    def _t2_scale(self) -> float:
        return 1 / self._unbiased

    def _deviation(self) -> Array:
        return np.sqrt(self.feature_variance_ * self._unbiased)

    def _unit_loadings(self) -> tuple[Array, Array]:
        return self._unit_loadings_of(self.prior_covariance_ if self.is_rotated else np.diag(self.explained_variance_))

    def _unrotated(self) -> Array:
        if self.is_rotated:
            return np.linalg.inv(self.rotation_matrix_).T @ self.components_
        loadings = self._unit_loadings()[0][np.argsort(-self.explained_variance_, kind="stable")]
        return loadings * canonical_signs(loadings)[:, None]

    def _loading_attributes(self, loadings: Array, covariance: Array) -> Fitted:
        variances = shares(loadings, covariance)
        return {"components_": loadings, "prior_covariance_": covariance, "explained_variance_": variances}

    def _axes(self) -> tuple[Array, Array]:
        """The principal deviations and orthonormal axes over the modelled features."""
        loadings = self._unrotated()[:, self.modelled_features()]
        deviations = np.linalg.norm(loadings, axis=1)
        return deviations, loadings / deviations[:, None]

    def _factors(self) -> Factors:
        deviations, axes = self._axes()
        spectrum = Spectrum(deviations**2 / self._unbiased, axes, self.noise_variance_ * (axes.shape[1] - len(axes)))
        if not spectrum.rest and len(axes) > 1:  # nothing is left for the noise, so the last component is it
            spectrum = spectrum.leading(len(axes) - 1)
        return Factors.one_cluster(*spectrum.isotropic())

    def _generator(self) -> tuple[Array, Array | float]:
        rows = self._unit_loadings()[0] if self.whiten else self.components_
        return rows[:, self.modelled_features()], 0.0

    def _scores(self, method: str | None) -> RowFunction:
        check_choice("method", method, (None, "mean"))
        if method == "mean" and not self.center:
            raise ValueError('center=False keeps no means to fill gaps with. Leave out method="mean".')
        axes = self._axes()[1]
        generator = self._generator()[0]
        lengths = np.linalg.norm(generator, axis=1)
        to_scores = np.linalg.inv((generator / lengths[:, None]) @ axes.T) / lengths
        scaling = self._scaling()
        if method == "mean":
            return Projection(replace(scaling, missing="mean"), to_scores.T @ axes)
        if scaling.missing == "mean":
            scaling = replace(scaling, missing="marginalize")
        return Projection(scaling, to_scores.T @ axes, Affine(Placement(scaling, axes.T), to_scores))
