"""Factor analysis."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import scipy.special
from sklearn.exceptions import ConvergenceWarning

from scalable_fa.algebra.dimension import factor_dof, ledermann_bound
from scalable_fa.algebra.gaussian import LOG_TWO_PI
from scalable_fa.algebra.rotation import ROTATIONS
from scalable_fa.algebra.scatter import Gram, as_gram, well_conditioned
from scalable_fa.algebra.types import Array
from scalable_fa.data.conventions import listing
from scalable_fa.data.summary import Summary, refuse_gaps
from scalable_fa.data.table import Dims
from scalable_fa.models.components import Components, integer_or_none, require_integer
from scalable_fa.models.estimation import fit_diagonal
from scalable_fa.models.factor_model import FactorModel
from scalable_fa.models.latent import over
from scalable_fa.models.linear import shares
from scalable_fa.models.parameters import check_uniqueness
from scalable_fa.models.strategy import SMALL_GRAM_TO, Route, diagonal_routes, em_route, spectral_forms, spectral_route
from scalable_fa.models.training import Training

HEYWOOD = 0.005


class FactorAnalysis(FactorModel):
    """x ~ N(mean, W W' + Psi) with Psi diagonal, by maximum likelihood, with gaps marginalised.

    Parameters
    ----------
    n_components : int, fraction in (0, 1), "minka", "scree", "parallel", "bic" or None
        Fractions and rules look at the correlation matrix. None keeps the most that the data can identify.
    solver : "auto", "profile" or "em"
        "profile" takes one pass and D x D memory; "em" a pass an iteration.
    min_uniqueness : float
        The floor on each feature's noise, as a share of its variance. R's `factanal` uses 0.005.
    rotation : None, "varimax", "quartimax", "promax" or "oblimin"
    standardize, dim, feature_weights, missing, tol, max_iter, random_state
        As for every model; see `docs/reference.md`.

    Attributes
    ----------
    components_ : (L, D), the loadings W transposed
    noise_variance_, uniqueness_, heywood_ : (D)
    chi_square_, dof_, p_value_ : the test against an unrestricted covariance; NaN where there is none

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(5000, 1)) * [2, 2, 1, 1] + rng.normal(size=(5000, 4))
    >>> sfa.FactorAnalysis(1).fit(X).uniqueness_.round(1)
    array([0.2, 0.2, 0.5, 0.5])
    """

    _choices: ClassVar = {"solver": ("auto", "profile", "em"), "rotation": (None, *ROTATIONS)}

    def __init__(
        self,
        n_components: Components = None,
        *,
        solver: str = "auto",
        min_uniqueness: float = 1e-6,
        rotation: str | None = None,
        standardize: bool | str = False,
        dim: Dims = None,
        feature_weights: Any = None,
        missing: str = "marginalize",
        tol: float | None = None,
        max_iter: int = 1000,
        random_state: Any = 0,
    ) -> None:
        self.n_components, self.solver, self.min_uniqueness, self.rotation = (
            n_components,
            solver,
            min_uniqueness,
            rotation,
        )
        self.standardize, self.dim, self.feature_weights, self.missing = (
            standardize,
            dim,
            feature_weights,
            missing,
        )
        self.tol, self.max_iter, self.random_state = tol, max_iter, random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_uniqueness(self.min_uniqueness)

    def _depends_on_scale(self) -> bool:
        return False

    def _routes(self, shape: tuple[int, int]) -> list[Route]:
        if self.solver == "em":
            asked = require_integer(self.n_components, 'of solver="em"')
            # The chi-square test needs the correlation matrix, so the first pass sums it where it is small.
            forms = ["gram", "sketch"] if shape[1] <= min(SMALL_GRAM_TO, shape[0]) else ["sketch"]
            return [em_route(form, shape, asked, streams=True) for form in forms]
        count = integer_or_none(self.n_components)
        if (
            self.solver == "auto"
            and self.n_components in ("bic", "minka")
            and "gram" not in spectral_forms(shape, None)
        ):
            require_integer(self.n_components, "on wide data")
        return (
            [spectral_route("profile", "gram", shape, count)]
            if self.solver == "profile"
            else diagonal_routes(shape, count)
        )

    def _dense_solver(self, summary: Summary) -> str:
        return "profile"

    def _solve(self, training: Training) -> None:
        if self.solver == "profile":
            refuse_gaps(training.moments, training.layout, 'solver="profile"', training.features.present)
        climb = fit_diagonal(training, self.n_components, self.min_uniqueness, self._stopping)
        self._adopt(training, training.features.correlation(), climb, training.route.solver)
        self._test(training, float(climb.history[-1]))
        if self.rotation is not None and not self._rotate(self.rotation):
            training.note(f"The {self.rotation} rotation did not converge.", ConvergenceWarning)

    def _set_noise(self, training: Training, columns: Array, noise: Array) -> None:
        self.noise_variance_ = training.features.widen(noise, columns)
        self.uniqueness_ = training.features.widen(noise / self.feature_variance_[columns], columns, constant=1.0)
        self.heywood_ = self.uniqueness_ <= max(HEYWOOD, self.min_uniqueness) * (1 + 1e-6)
        if len(flagged := np.flatnonzero(self.heywood_)):
            names = listing(training.layout.name_of(column) for column in flagged[:13])
            training.note(
                f"Heywood case: the factors leave almost no noise in {len(flagged)} feature(s): {names}. "
                "Try fewer factors, or drop features that nearly repeat others."
            )

    def _test(self, training: Training, likelihood: float) -> None:
        """The likelihood-ratio test, with Bartlett's correction."""
        width, count, weight = len(training.features.varying), self.n_components_, training.moments.weight
        self.dof_, self.chi_square_, self.p_value_ = factor_dof(width, count), np.nan, np.nan
        if count > ledermann_bound(width):
            training.note(
                f"{count} factor(s) are more than {width} features can identify (at most {ledermann_bound(width)}), "
                "so the loadings and uniquenesses are not unique."
            )
        if self.dof_ < 0 or weight <= width or training.features.gaps or not isinstance(training.moments.scatter, Gram):
            return
        correlation = as_gram(training.covariance(training.features.correlation())).matrix
        if well_conditioned(correlation, 1e-13):
            discrepancy = -2 * likelihood - width * (LOG_TWO_PI + 1) - np.linalg.slogdet(correlation)[1]
            self.chi_square_ = float(max(discrepancy, 0) * (weight - 1 - (2 * width + 5) / 6 - 2 * count / 3))
            self.p_value_ = float(scipy.special.chdtrc(self.dof_, self.chi_square_)) if self.dof_ else np.nan

    def _modelled(self) -> Array:
        return self.noise_variance_ > 0

    def _sign_scale(self) -> Array:
        return self._deviation()

    def _shares(self) -> Array:
        return shares(over(self.components_, self._deviation()), self.prior_covariance_) / self._modelled().sum()

    @property
    def n_parameters_(self) -> int:
        return self._count_parameters(int(self._modelled().sum()))
