"""Independent component analysis."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from scalable_fa.algebra.contrast import SIGNS
from scalable_fa.algebra.inference import Projection
from scalable_fa.algebra.mode import posterior_mode
from scalable_fa.algebra.moments import Moments, Survey
from scalable_fa.algebra.panel import Panel
from scalable_fa.algebra.scatter import Gram
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.types import Array
from scalable_fa.data.conventions import listing
from scalable_fa.data.table import Dims, Table
from scalable_fa.data.weights import row_values
from scalable_fa.engine.costs import sweep_needs
from scalable_fa.models import applying
from scalable_fa.models.base import RowFunction
from scalable_fa.models.components import Components, integer_or_none, is_integer
from scalable_fa.models.latent import Alignable, over
from scalable_fa.models.parameters import check_choice, check_count
from scalable_fa.models.separation import WARM_ROWS, reduce_by_fa, reduce_by_pca, separate
from scalable_fa.models.strategy import Route, diagonal_routes, spectral_forms, spectral_route
from scalable_fa.models.training import Training
from scalable_fa.solvers.picard import Descent


class ICA(Alignable):
    """x = mean + A s + noise, with independent sources s that are not Gaussian.

    The data is reduced to L white dimensions, projected once, and rotated to independence by Picard.

    Parameters
    ----------
    n_components : int, fraction in (0, 1), "minka", "scree", "parallel", "bic" or None
        None keeps the numerical rank, judged on the correlation scale.
    prior : "auto", "laplace" or "uniform"
        "auto" chooses for each source.
    reduction : "pca" or "fa"
        "fa" allows each feature its own noise.
    n_init : int
        Random starts. With more than one, `stability_` tells how well they agree.
    max_samples : int, optional
        Find the rotation on a random sample of this many rows. The reduction still uses them all.
    standardize, dim, feature_weights, missing, tol, max_iter, random_state
        As for every model; see `docs/reference.md`. Gaps cannot be marginalised.

    Attributes
    ----------
    components_ : (L, D), the unmixing matrix
    mixing_ : (D, L)
    priors_, kurtosis_, stability_ : (L); the kurtosis is the excess over a Gaussian's

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> rng = np.random.default_rng(0)
    >>> X = np.c_[rng.laplace(size=5000), rng.uniform(-1, 1, 5000)] @ [[2, 1], [1, -1]]
    >>> sfa.ICA().fit(X).priors_.tolist()
    ['laplace', 'uniform']
    """

    _choices: ClassVar = {"prior": ("auto", *SIGNS), "reduction": ("pca", "fa")}

    def __init__(
        self,
        n_components: Components = None,
        *,
        prior: str = "auto",
        reduction: str = "pca",
        n_init: int = 1,
        max_samples: int | None = None,
        standardize: bool | str = False,
        dim: Dims = None,
        feature_weights: Any = None,
        missing: str = "drop_rows",
        tol: float | None = None,
        max_iter: int = 1000,
        random_state: Any = 0,
    ) -> None:
        self.n_components, self.prior, self.reduction = n_components, prior, reduction
        self.n_init, self.max_samples = n_init, max_samples
        self.standardize, self.dim, self.feature_weights, self.missing = (
            standardize,
            dim,
            feature_weights,
            missing,
        )
        self.tol, self.max_iter, self.random_state = tol, max_iter, random_state

    def _check_parameters(self) -> None:
        if str(self.prior).lower() in ("gaussian", "normal"):
            raise ValueError(
                "A Gaussian prior cannot identify sources: every rotation of independent Gaussians is independent too. "
                'Use prior="auto", "laplace" or "uniform"; or FactorAnalysis, which is that model.'
            )
        super()._check_parameters()
        if self.missing == "marginalize":
            raise ValueError(
                'ICA cannot marginalize missing values. Use missing="drop_rows" or "drop_features", or impute '
                "them with PPCA."
            )
        check_count("n_init", self.n_init)
        if self.max_samples is not None:
            check_count("max_samples", self.max_samples)

    def _depends_on_scale(self) -> bool:
        return self.reduction == "pca" and self.n_components is not None

    def _routes(self, shape: tuple[int, int]) -> list[Route]:
        count = integer_or_none(self.n_components)
        reductions = [spectral_route("picard", form, shape, count) for form in spectral_forms(shape, count)]
        width, sampled = count or min(shape), min(shape[0], self.max_samples or WARM_ROWS)
        sweep = sweep_needs(width)
        sweep = replace(sweep, solver=sweep.solver + 3 * sampled * (width + 2) * 8, output=8 * width)
        held = 0 if self.max_samples else shape[0] * width * 8
        return [
            replace(route, needs=(*route.needs, sweep), passes=route.passes + 1, held=held)
            for route in (diagonal_routes(shape, count) if self.reduction == "fa" else reductions)
        ]

    def _solver_of(self, route: Route) -> str:
        return "picard"

    def _fit(self, training: Training, table: Table) -> None:
        training.survey(training.route.form, integer_or_none(self.n_components))
        reducer = reduce_by_fa if self.reduction == "fa" else reduce_by_pca
        white = training.checkpoint.once("reduction", lambda: reducer(training, self.n_components))
        descent, stability, converged = separate(
            training, white, self.prior, self.n_init, self.max_samples, self._stopping
        )
        self._describe(training, "picard", descent.iterations, converged and white.converged)
        features, columns = training.features, white.scaling.columns
        units = features.gain[columns] / white.scaling.gain
        mixing = descent.rotation @ white.colouring * units
        self.n_components_ = len(mixing)
        self.components_ = features.widen(descent.rotation @ white.whitening / units, columns)
        self.mixing_ = features.widen(mixing, columns).T
        noise = white.noise * units**2
        self.noise_variance_: Any = features.widen(noise, columns) if self.reduction == "fa" else float(noise.mean())
        self.explained_variance_ratio_ = (mixing**2).sum(axis=1) / np.nansum(self.feature_variance_)
        self.priors_ = np.where(descent.signs > 0, "laplace", "uniform").astype(object)
        self.kurtosis_, self.stability_ = descent.contrast.kurtosis, stability if self.n_init > 1 else None
        order = np.argsort(-self.explained_variance_ratio_, kind="stable")
        self._rearrange(order, canonical_signs(mixing[order]))
        self._diagnose(training, descent, order)

    def _diagnose(self, training: Training, descent: Descent, order: Array) -> None:
        gaussian = descent.contrast.gaussian(min(training.moments.weight, self.max_samples or np.inf))[order]
        if gaussian.sum() > 1:
            training.note(
                f"Sources {listing(np.flatnonzero(gaussian))} look Gaussian, so any rotation of them fits as well. "
                "Do not interpret them one by one, or ask for fewer components."
            )
        if self.stability_ is not None and len(unstable := np.flatnonzero((self.stability_ < 0.9) & ~gaussian)):
            training.note(f"Sources {listing(unstable)} differ from start to start, so do not rely on them.")
        wrong = ((descent.signs * descent.contrast.peakedness)[order] < 0) & ~gaussian
        if self.prior != "auto" and wrong.any():
            training.note(
                f'prior="{self.prior}" contradicts the data in sources {listing(np.flatnonzero(wrong))}, '
                'which are then mixed rather than separated. Use prior="auto".'
            )

    def _modelled(self) -> Array:
        return self.feature_variance_ > 0

    def _generator(self) -> tuple[Array, Array | float]:
        return self.mixing_[self._modelled()].T, 0.0

    def _unit_loadings(self) -> tuple[Array, Array]:
        return self.mixing_.T, over(self.mixing_.T, np.sqrt(self.feature_variance_))

    def _scores(self, method: str | None) -> RowFunction:
        check_choice("method", method, (None, "map"))
        modelled = self._modelled()
        unmix = Projection(self._scaling(), self.components_[:, modelled])
        mixing, noise = (
            self.mixing_[modelled],
            np.broadcast_to(self.noise_variance_, modelled.shape)[modelled],
        )
        if method is None or not noise.all():  # with no noise the posterior is a point
            return unmix
        weighted = mixing.T / noise
        gram, laplace = weighted @ mixing, self.priors_ == "laplace"
        if np.linalg.cond(gram) > 1e10:
            raise ValueError(
                "The sources differ too much in size for one noise level to describe them all, as when channels have "
                'different units. For method="map", fit with standardize=True or reduction="fa".'
            )
        best_fit = replace(unmix, matrix=np.linalg.solve(gram, weighted))
        return lambda panel: posterior_mode(gram, best_fit(panel), laplace)

    def remove(self, X: Any, exclude: Any) -> Any:
        """`X` less the sources numbered in `exclude`, and nothing else. A row with a gap becomes NaN."""
        table, excluded = (
            self._open(X),
            np.ravel(np.array(list(exclude) if np.iterable(exclude) else [exclude], object)),
        )
        if not all(is_integer(index) and 0 <= index < self.n_components_ for index in excluded):
            raise ValueError(
                f"exclude must list source numbers from 0 to {self.n_components_ - 1}, not {listing(excluded)}."
            )
        chosen, scaling, sources = np.unique(excluded.astype(int)), self._scaling(), self._scores(None)
        imprints = self._generator()[0][chosen] / scaling.gain

        def cleaned(panel: Panel) -> Array:
            values = panel.values.astype(np.float64)
            values[:, scaling.columns] -= sources(panel)[:, chosen] @ imprints
            return values

        return table.like_input(self._map(table, cleaned, (self.n_features_in_,)))

    def find_sources(self, X: Any, reference: Any, return_correlation: bool = False) -> Any:
        """The source numbers, by falling absolute correlation with a signal that has one value for each row of `X`.

        With `return_correlation`, also their signed correlations in that order.
        """
        table, sources = self._open(X).with_sizes(), self._scores(None)
        signal = np.ravel(np.asarray(row_values(table, reference, "The reference"), float))
        if np.isinf(signal).any():
            raise ValueError("The reference has an infinity. Replace it with NaN to leave that row out.")
        moments = applying.reduce_rows(table, partial(_beside, sources, signal), self._needs, "correlating")
        if not isinstance(moments.scatter, Gram) or not moments.squares[-1] > 0:
            raise ValueError(
                "The reference is constant or missing wherever the sources are known, so it correlates with nothing."
            )
        correlation = over(moments.scatter.matrix[-1, :-1], np.sqrt(moments.squares[:-1] * moments.squares[-1]))
        order = np.argsort(-np.abs(correlation), kind="stable")
        return (order, correlation[order]) if return_correlation else order


def _beside(sources: RowFunction, signal: Array, panel: Panel) -> Moments:
    return Survey("gram", "drop_rows")(Panel(np.c_[sources(panel), signal[panel.index]], panel.index))
