"""Mixtures of factor analysers."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils import ClassifierTags

from scalable_fa.algebra.latent.em import NOISE_MODELS
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.inference import Decoder
from scalable_fa.algebra.moments.features import safe_divide
from scalable_fa.algebra.notes import Note, listing
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.statistics.dimension import loading_parameters
from scalable_fa.algebra.types import Array
from scalable_fa.data.table import Table
from scalable_fa.data.weights import row_values
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.budget.sizes import MOST_FITS
from scalable_fa.models.core import rowwise
from scalable_fa.models.core.checks import check_choice, check_count, check_uniqueness, em_settings_of
from scalable_fa.models.core.fit import Fitted, likelihood_attributes
from scalable_fa.models.core.model import RowFunction
from scalable_fa.models.core.projection import Anomalies
from scalable_fa.models.mixins.likelihood import Generative
from scalable_fa.solvers.mixture import MixtureProblem
from scalable_fa.solvers.plan.em_costs import map_needs
from scalable_fa.solvers.problem import Problem, Solution, Stopping


@dataclass(eq=False, repr=False)
class MixtureOfFactorAnalyzers(Generative):
    """A mixture of factor analysers: each row comes from one of several planes, which can follow a curved manifold.

    Starts are tried on a sample from across the data, and EM then runs over all of it from the best.

    Parameters
    ----------
    n_clusters : int, default 2
    n_components : int, default 1
        Factors in each cluster.
    noise : "shared", "per_cluster" or "isotropic"
        One diagonal for all clusters, one diagonal each, or one number each (a mixture of PPCA).
    n_init : int, default 6
        Starts to try.
    init : a label for each row, or a fitted mixture, optional
        Start from this partition, or from this model, instead.
    min_uniqueness : float, default 1e-6
        The floor on the noise, as a share of each feature's variance, far clusters and outliers aside. A feature
        that takes few values, or mostly one, is also held above the error of rounding to its steps.
    {shared bayesian}
    {shared parameters}

    Attributes
    ----------
    weights_ : array of shape (n_clusters,)
        Each cluster's share of the rows, falling.
    means_ : array of shape (n_clusters, n_features)
        In input units.
    components_ : array of shape (n_clusters, n_components, n_features)
    noise_variance_ : array of shape (n_clusters, n_features)
    {shared em_attributes}
    {shared attributes}

    References
    ----------
    Ghahramani and Hinton (1996), The EM algorithm for mixtures of factor analyzers, report CRG-TR-96-1, Toronto.

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> X = np.random.default_rng(0).normal(size=(400, 5)) + 10 * (np.arange(400) < 100)[:, None]
    >>> sfa.MixtureOfFactorAnalyzers(2).fit(X).weights_.round(2)
    array([0.75, 0.25])
    """

    n_clusters: int = 2
    n_components: int = 1
    _: KW_ONLY
    noise: str = "shared"
    n_init: int = 6
    init: Any = None
    min_uniqueness: float = 1e-06
    bayesian: bool | str = "auto"

    _choices: ClassVar = {"noise": NOISE_MODELS}

    weights_: Array = field(init=False)
    means_: Array = field(init=False)
    noise_variance_: Array = field(init=False)

    def _check_parameters(self) -> None:
        check_count("n_clusters", self.n_clusters)
        check_count("n_components", self.n_components)
        check_count("n_init", self.n_init, MOST_FITS)
        super()._check_parameters()

    def _problem(self, stopping: Stopping) -> MixtureProblem:
        check_uniqueness(self.min_uniqueness)
        settings = (self.n_clusters, self.noise, self.n_init, self.min_uniqueness)
        return MixtureProblem(self.n_components, stopping, *settings, em_settings=em_settings_of(self.bayesian))

    def _with_start(self, problem: Any, table: Table, start_from: Any) -> Problem:
        if start_from is not None or self.init is None:
            return super()._with_start(problem, table, start_from)
        if not isinstance(self.init, MixtureOfFactorAnalyzers):
            return replace(problem, labels=self._given_labels(table))
        if not self.init.is_fitted or self.init.components_.shape[:2] != (self.n_clusters, self.n_components):
            raise ValueError(
                f"init must be a fitted mixture of {self.n_clusters} clusters with {self.n_components} "
                "component(s) each."
            )
        return super()._with_start(replace(problem, initial_covers_all=True), table, self.init)

    def _given_labels(self, table: Table) -> Array:
        labels, names = pd.factorize(np.ravel(np.asarray(row_values(table, self.init, "init"))), sort=True)
        if len(names) == self.n_clusters + 1 and names[0] == -1:  # as `predict` marks an empty row
            return labels - 1
        if len(names) != self.n_clusters:
            raise ValueError(
                f"init has {len(names)} different labels ({listing(names)}), but n_clusters is {self.n_clusters}."
            )
        return labels

    def _attributes(self, solution: Solution[Factors]) -> tuple[Fitted, list[Note]]:
        features = solution.first.features
        columns = solution.scaling.columns
        model = solution.parameters.rescaled(solution.units).canonical(np.sqrt(self.feature_variance_[columns]))
        count = model.loadings.shape[2]
        fitted = likelihood_attributes(solution, model) | {
            "n_components_": count,
            "weights_": model.weights,
            "means_": self.mean_ + features.widen(model.means / features.gain[columns], columns),
            "components_": features.widen(model.loadings.mT, columns),
            "noise_variance_": features.widen(model.noise, columns),
        }
        starved = np.flatnonzero(model.weights * self.n_samples_ < count + 1.5)
        text = (
            f"Cluster(s) {listing(starved)} emptied or hold too few rows to fit a plane. Try fewer clusters, "
            "or look for outliers."
        )
        return fitted, [Note(text)] if len(starved) else []

    def predict(self, X: Any, *, anomalies: Anomalies = False) -> Any:
        """Give the likeliest cluster of each row.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        anomalies : False, True or "own"
            What `X` holds, as for `transform`.

        Returns
        -------
        integer array or DataArray of shape (n_samples,)
            Lazy if `X` is. An empty row gets -1.
        """
        table = self._match_input(X, anomalies)
        return table.per_row(self._map(table, self._inference().clusters, (), np.int64), "cluster")

    def predict_proba(self, X: Any, *, anomalies: Anomalies = False) -> Any:
        """Give the probability that each row comes from each cluster.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        anomalies : False, True or "own"
            What `X` holds, as for `transform`.

        Returns
        -------
        array or DataArray of shape (n_samples, n_clusters)
            Lazy if `X` is.
        """
        table = self._match_input(X, anomalies)
        probabilities = self._map(table, self._inference().probabilities, self.weights_.shape)
        return table.per_row(probabilities, "probability", "cluster", "1")

    def fit_predict(self, X: Any, y: None = None, sample_weight: Any = None) -> Any:
        """Fit the model, and give the likeliest cluster of each of the same rows.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by features, of any size.
        y : None
            Ignored.
        sample_weight : array with one value for each sample, optional

        Returns
        -------
        integer array or DataArray of shape (n_samples,)
        """
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def inverse_transform(self, Z: Any, clusters: Any = None) -> Any:
        """Map scores back to features, each row through its own cluster.

        Parameters
        ----------
        Z : array, DataArray or path, of shape (n_samples, n_components)
            Scores, as `transform` gives them.
        clusters : int, or array with one for each row
            As `predict` gives them. It is needed if there is more than one cluster.

        Returns
        -------
        array, DataArray or Dataset
            In the input's units; on the training input's grid if `Z` is labelled. Lazy if `Z` is.
        """
        self._require_fit()
        if clusters is None and len(self.weights_) > 1:
            raise ValueError("Scores mean nothing without their clusters: pass clusters=model.predict(X).")
        decode = self._undoing(partial(_decode, self._factors(), Decoder(self._scaling(), self.mean_)))
        components = (self.get_feature_names_out(), np.arange(self.n_components_))
        beside = 0 if clusters is None else clusters
        layout = self._decoded_layout(whole=True)
        return rowwise.decode_scores(rowwise.open_scores(Z), layout, *components, decode, beside)

    @property
    def n_parameters_(self) -> int:
        """The number of free parameters."""
        clusters = len(self.weights_)
        width = int(self.modelled_features().sum())
        planes = clusters * (width + loading_parameters(width, self.n_components_))
        return clusters - 1 + planes + NOISE_MODELS[self.noise].count(clusters, width)

    def _means(self) -> Array:
        return self.means_

    def _start_parameters(self) -> list[Any]:
        return [self.components_, self.noise_variance_, self.mean_, self.means_, self.weights_, self.scale_]

    def _needs(self) -> Needs:
        return map_needs(self.n_features_in_, self.n_components_, len(self.weights_))

    def __sklearn_clone__(self) -> Any:
        copy = super().__sklearn_clone__()
        copy.init = self.init  # a starting mixture must stay fitted
        return copy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # scikit-learn looks here for the width of `predict_proba`, even on an estimator that is no classifier.
        tags.classifier_tags = ClassifierTags(multi_class=self.n_clusters != 2)
        return tags

    def modelled_features(self) -> Array:
        return self.noise_variance_[0] > 0

    def _factors(self) -> Factors:
        scaling = self._scaling()
        means = (self.means_[:, scaling.columns] - scaling.mean) * scaling.gain
        return Factors(
            self.weights_,
            means,
            self.components_[..., scaling.columns].mT,
            self.noise_variance_[:, scaling.columns],
        )

    def _scores(self, method: str | None) -> RowFunction:
        check_choice("method", method, (None,))
        return self._inference().scores

    def _reconstruction(self) -> RowFunction:
        return self._inference().reconstruct

    def _unit_loadings(self) -> tuple[Array, Array]:
        deviation = np.sqrt((self.components_**2).sum(axis=1) + self.noise_variance_)
        return self.components_, safe_divide(self.components_, deviation[:, None])

    def _key_facts(self) -> dict[str, str]:
        return super()._key_facts() | {"cluster weights": ", ".join(f"{weight:.3f}" for weight in self.weights_)}


def _decode(factors: Factors, decoder: Decoder, panel: Panel) -> Array:
    """The last column of the panel is the cluster."""
    scores = panel.values[:, :-1]
    labels = panel.values[:, -1]
    if not np.isin(labels, np.arange(-1, len(factors.weights))).all():
        raise ValueError(
            f"clusters must be whole numbers from 0 to {len(factors.weights) - 1}, or -1 for an empty row."
        )
    values = np.full((len(scores), factors.means.shape[1]), np.nan)
    for cluster in range(len(factors.weights)):
        values[labels == cluster] = factors.decode(cluster, scores[labels == cluster])
    return decoder(values)
