"""Independent component analysis."""

from __future__ import annotations

import sys
from contextlib import nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from scalable_fa.algebra.ica.contrast import PRIORS
from scalable_fa.algebra.ica.gaps import ThroughGaps
from scalable_fa.algebra.ica.mode import skewed_posterior_mode
from scalable_fa.algebra.latent.inference import Projection
from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.features import Treatment, safe_divide
from scalable_fa.algebra.moments.moments import Moments, NoCompleteRowError
from scalable_fa.algebra.moments.scatter import Gram
from scalable_fa.algebra.notes import Note, listing
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout
from scalable_fa.data.weights import row_values
from scalable_fa.engine.budget.sizes import MOST_FITS
from scalable_fa.models.core import rowwise
from scalable_fa.models.core.checks import POLICIES, check_choice, check_count
from scalable_fa.models.core.fit import Fitted, Outcome, Posed, Saving
from scalable_fa.models.core.model import RowFunction
from scalable_fa.models.mixins.components import Divisible
from scalable_fa.models.results.quantities import rearranged
from scalable_fa.solvers.components import Components, integer_or_none
from scalable_fa.solvers.first_pass.findings import TooFewRowsError
from scalable_fa.solvers.ica import ICAProblem, TooManyDroppedError, Unmixing
from scalable_fa.solvers.problem import Solution, Stopping

STABLE_FROM = 0.9  # a source's mean correlation with its match in the other starts
MOST_DROPPED = 0.1  # the share of the rows that missing="auto" leaves out for their gaps


@dataclass(eq=False, repr=False)
class ICA(Divisible):
    """Independent component analysis: x = mean + A s + noise, with independent sources s that are not Gaussian.

    The data is reduced to `n_components` white dimensions, projected once, and rotated to independence. By default,
    `missing="auto"`, rows with gaps are left out while they are at most a tenth of all. Beyond that, if `n_components`
    is an integer below the number of features, the reduction marginalises the gaps and every row is used.

    Parameters
    ----------
    n_components : int, float, str or None, default None
        A number; a fraction of the variance, between 0 and 1; or a rule: "minka", "scree", "parallel" or "bic".
        None keeps the numerical rank, judged on the correlation scale.
    prior : "auto", "laplace", "uniform" or "skewed"
        The shape of the sources. "auto" chooses for each.
    reduction : "pca" or "fa"
        "fa" allows each feature its own noise.
    n_init : int, default 1
        Random starts. With more than one, `stability_` tells how well they agree.
    max_samples : int, optional
        Find the rotation on a random sample of this many rows. The reduction still uses them all.
    {shared parameters}

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
        The unmixing matrix. Sources fall by the length of their columns in `mixing_`.
    mixing_ : array of shape (n_features, n_components)
    priors_, skewness_, kurtosis_, stability_, explained_variance_ratio_ : arrays of shape (n_components,)
        The kurtosis is the excess over a Gaussian's. `stability_` is None after one start.
    noise_variance_ : float, or with reduction="fa" an array of shape (n_features,)
    {shared attributes}

    References
    ----------
    Hyvärinen (1999), Fast and robust fixed-point algorithms for independent component analysis, IEEE Transactions on
    Neural Networks 10.
    Ablin, Cardoso and Gramfort (2018), Faster ICA under orthogonal constraint, ICASSP.

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> rng = np.random.default_rng(0)
    >>> X = np.c_[rng.laplace(size=5000), rng.uniform(-1, 1, 5000)] @ [[2, 1], [1, -1]]
    >>> sfa.ICA().fit(X).priors_.tolist()
    ['laplace', 'uniform']
    """

    n_components: Components = None
    _: KW_ONLY
    prior: str = "auto"
    reduction: str = "pca"
    n_init: int = 1
    max_samples: int | None = None
    missing: str = "auto"

    _component_noun: ClassVar[str] = "source"
    _choices: ClassVar = {"prior": ("auto", *PRIORS), "reduction": ("pca", "fa"), "missing": ("auto", *POLICIES)}

    mixing_: Array = field(init=False)
    priors_: Array = field(init=False)
    skewness_: Array | None = field(init=False)
    noise_variance_: Any = field(init=False)

    def _check_parameters(self) -> None:
        if str(self.prior).lower() in ("gaussian", "normal"):
            raise ValueError(
                "A Gaussian prior cannot identify sources: every rotation of independent Gaussians is independent too. "
                'Use prior="auto", "laplace", "uniform" or "skewed"; or FactorAnalysis, which is that model.'
            )
        super()._check_parameters()

    def _problem(self, stopping: Stopping) -> ICAProblem:
        if self.missing == "marginalize":
            raise ValueError(
                'ICA cannot marginalize missing values in its sources. With missing="auto" and an integer n_components '
                "it places the rows with gaps by their observed entries."
            )
        check_count("n_init", self.n_init, MOST_FITS)
        if self.max_samples is not None:
            check_count("max_samples", self.max_samples, sys.maxsize)
        return ICAProblem(self.n_components, stopping, self.prior, self.reduction, self.n_init, self.max_samples)

    def _treatment(self, layout: Layout) -> Treatment:
        treatment = super()._treatment(layout)
        return replace(treatment, missing="drop_rows") if self.missing == "auto" else treatment

    def _solve(self, posed: Posed, saving: Saving | None) -> Outcome:
        """Fit the complete rows. If `missing="auto"` finds too few of those, begin again with all rows."""
        count = integer_or_none(self.n_components)
        # With as many sources as features, a row's observed entries do not determine them.
        if self.missing != "auto" or count is None or count >= posed.data.shape[1]:
            return super()._solve(posed, saving)
        assert isinstance(posed.problem, ICAProblem)
        complete = replace(posed, problem=replace(posed.problem, most_dropped=MOST_DROPPED))
        with_gaps = replace(posed, treatment=replace(posed.treatment, missing="marginalize"))
        # Both attempts share one open checkpoint, which can then tell the saved part of one's pass from the other's.
        with saving or nullcontext() as progress:
            with suppress(TooManyDroppedError, NoCompleteRowError, TooFewRowsError):
                return super()._solve(complete, None if progress is None else nullcontext(progress))
            outcome = super()._solve(with_gaps, None if progress is None else nullcontext(progress.scoped("gaps")))
        return replace(outcome, passes=outcome.passes + 1)

    def _attributes(self, solution: Solution[Unmixing]) -> tuple[Fitted, list[Note]]:
        white = solution.parameters.white
        descent = solution.parameters.descent
        widen = partial(solution.first.features.widen, columns=solution.scaling.columns)
        mixing = descent.rotation @ white.colouring * solution.units
        noise = white.noise * solution.units**2
        ratio = (mixing**2).sum(axis=1) / np.nansum(self.feature_variance_)
        mean = self.mean_.copy()
        mean[solution.scaling.columns] = solution.scaling.mean
        fitted = {
            "mean_": mean,
            "n_components_": len(mixing),
            "components_": widen(descent.rotation @ white.whitening / solution.units),
            "mixing_": widen(mixing).T,
            "noise_variance_": widen(noise) if self.reduction == "fa" else float(noise.mean()),
            "explained_variance_ratio_": ratio,
            "priors_": descent.priors.names,
            "skewness_": descent.contrast.skewness * np.ones(len(mixing)),
            "kurtosis_": descent.contrast.kurtosis,
            "stability_": solution.parameters.stability if self.n_init > 1 else None,
        }
        order = np.argsort(-ratio, kind="stable")
        return rearranged(fitted, order, canonical_signs(mixing[order])), self._diagnose(solution.parameters, order)

    def _diagnose(self, found: Unmixing, order: Array) -> list[Note]:
        contrast = found.descent.contrast
        size = min(self.n_samples_, self.max_samples or np.inf)
        gaussian = contrast.gaussian(size)[order]
        unstable = (found.stability[order] < STABLE_FROM) & ~gaussian
        wrong = contrast.contradicts(found.descent.priors, size)[order] & ~gaussian
        texts = []
        if gaussian.sum() > 1:
            texts.append(
                f"Sources {listing(np.flatnonzero(gaussian))} look Gaussian, so any rotation of them fits as well. "
                "Do not interpret them one by one, or ask for fewer components."
            )
        if unstable.any():
            texts.append(
                f"Sources {listing(np.flatnonzero(unstable))} differ from start to start, so do not rely on them."
            )
        if self.prior != "auto" and wrong.any():
            texts.append(
                f'prior="{self.prior}" contradicts the data in sources {listing(np.flatnonzero(wrong))}, '
                'which are then mixed rather than separated. Use prior="auto".'
            )
        return [Note(text) for text in texts]

    def _unit_powers(self) -> dict[str, int]:
        return {"scores": 0, "components_": -1, "patterns": 1}

    def _component_patterns(self) -> Array:
        return self.mixing_.T

    def _without_the_others(self, fitted: Fitted, chosen: Array) -> Fitted:
        return fitted | {"lacks_sources_": True}

    def modelled_features(self) -> Array:
        return self.feature_variance_ > 0

    def _generator(self) -> tuple[Array, Array | float]:
        return self.mixing_[self.modelled_features()].T, 0.0

    def _unit_loadings(self) -> tuple[Array, Array]:
        return self.mixing_.T, safe_divide(self.mixing_.T, np.sqrt(self.feature_variance_))

    def _scores(self, method: str | None) -> RowFunction:
        check_choice("method", method, (None, "map"))
        with_gaps = self.missing not in ("drop_rows", "mean")
        modelled = self.modelled_features()
        mixing = self.mixing_[modelled]
        noise = np.broadcast_to(self.noise_variance_, modelled.shape)[modelled]
        if method is None or not noise.all():  # with no noise the posterior is a point
            return self._projection(self.components_[:, modelled], with_gaps)
        if vars(self).get("lacks_sources_"):
            raise ValueError(
                'method="map" needs every source. Use the model from before keep, and select from its scores.'
            )
        weighted = mixing.T / noise
        gram = weighted @ mixing
        if np.linalg.cond(gram) > 1e10:
            raise ValueError(
                "The sources differ too much in size for one noise level to describe them all, as when channels have "
                'different units. For method="map", fit with standardize=True or reduction="fa".'
            )
        best_fit = self._projection(np.linalg.solve(gram, weighted), with_gaps)
        laplace = self.priors_ != "uniform"
        skewness = np.where(self.priors_ == "skewed", 0.0 if self.skewness_ is None else self.skewness_, 0.0)
        return lambda panel: skewed_posterior_mode(gram, best_fit(panel), laplace, skewness)

    def _projection(self, unmixing: Array, with_gaps: bool) -> Projection:
        """The map from rows to sources by `unmixing` (L, D). It may place rows `with_gaps` by their other entries."""
        modelled = self.modelled_features()
        mixing = self.mixing_[modelled].T
        noise = self.feature_variance_[modelled] - (mixing**2).sum(axis=0)
        if self.reduction == "fa":  # whose sources hold some of the noise
            noise = np.maximum(noise, np.broadcast_to(self.noise_variance_, modelled.shape)[modelled])
        scaling = self._scaling()
        return Projection(scaling, unmixing, ThroughGaps(scaling, unmixing, mixing, noise) if with_gaps else None)

    def remove(self, X: Any, exclude: Any) -> Any:
        """Take some sources out of the data, and change nothing else.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        exclude : int or list of int
            The numbers of the sources to remove.

        Returns
        -------
        array, DataArray or Dataset
            Shaped and labelled like `X`, and lazy if it is. Gaps stay gaps, and the rest of their rows is cleaned.
        """
        table = self._match_input(X)
        chosen = np.unique(self._numbers(exclude, "exclude"))
        scaling = self._scaling()
        sources = self._projection(self.components_[:, scaling.columns], with_gaps=True)
        imprints = self._generator()[0][chosen] / scaling.gain

        baseline = table.matrix.baseline

        def cleaned(panel: Panel) -> Array:
            values = panel.values.astype(np.float64)
            found = sources(panel if baseline is None else baseline.remove(panel))
            values[:, scaling.columns] -= found[:, chosen] @ imprints
            return values

        raw = replace(table, matrix=replace(table.matrix, baseline=None))
        return table.like_input(self._map(*rowwise.in_input_units(raw, cleaned, True), (self.n_features_in_,)))

    def find_sources(self, X: Any, reference: Any, return_correlation: bool = False) -> Any:
        """Rank the sources by how closely they follow a signal, such as an eye channel. It takes one pass.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        reference : array with one value for each row of `X`
            NaN leaves a row out.
        return_correlation : bool, default False
            Whether to give the correlations too.

        Returns
        -------
        order : array of shape (n_components,)
            The source numbers, by falling absolute correlation with the reference.
        correlation : array of shape (n_components,), only with `return_correlation`
            Their signed correlations, in that order.
        """
        table = self._match_input(X).with_sizes()
        sources = self._scores(None)
        signal = np.ravel(np.asarray(row_values(table, reference, "The reference"), float))
        if np.isinf(signal).any():
            raise ValueError("The reference has an infinity. Replace it with NaN to leave that row out.")
        moments = rowwise.reduce_rows(table, partial(_beside, sources, signal), self._needs(), "correlating")
        if not moments.is_exact or not moments.squares[-1] > 0:
            raise ValueError(
                "The reference is constant or missing wherever the sources are known, so it correlates with nothing."
            )
        covariance = moments.exact_scatter.gram[-1, :-1]
        correlation = safe_divide(covariance, np.sqrt(moments.squares[:-1] * moments.squares[-1]))
        order = np.argsort(-np.abs(correlation), kind="stable")
        return (order, correlation[order]) if return_correlation else order


def _beside(sources: RowFunction, signal: Array, panel: Panel) -> Moments:
    return Survey(Gram, "drop_rows")(Panel(np.c_[sources(panel), signal[panel.index]], panel.index))
