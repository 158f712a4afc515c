"""Mixtures of factor analysers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils import ClassifierTags

from scalable_fa.algebra.dimension import loading_parameters
from scalable_fa.algebra.em import NOISE_MODELS
from scalable_fa.algebra.gaussian import Factors
from scalable_fa.algebra.inference import Decoder
from scalable_fa.algebra.panel import Panel, Scaling, select_columns
from scalable_fa.algebra.types import Array
from scalable_fa.data.conventions import listing
from scalable_fa.data.matching import match
from scalable_fa.data.table import Dims, Table
from scalable_fa.data.weights import row_values
from scalable_fa.engine.budget import BASELINE, Resources
from scalable_fa.engine.costs import em_needs, survey_needs
from scalable_fa.models import applying
from scalable_fa.models.base import RowFunction
from scalable_fa.models.components import cut_to_rank
from scalable_fa.models.density import Generative
from scalable_fa.models.latent import over
from scalable_fa.models.parameters import check_choice, check_count, check_uniqueness
from scalable_fa.models.strategy import Route
from scalable_fa.models.training import Training
from scalable_fa.solvers.em import EM, Climb, in_memory, streamed
from scalable_fa.solvers.sampling import choose_rows, choose_within_labels, in_order, pick
from scalable_fa.solvers.starts import Starts

SAMPLE_COPIES = 6  # held at once while starts are tried


class MixtureOfFactorAnalyzers(Generative):
    """K factor analysers, each row from one of them: a piecewise linear fit to a curved manifold.

    Starts are tried on a sample from across the data, and EM then runs over all of it from the best.

    Parameters
    ----------
    n_clusters : int
    n_components : int
        Factors in each cluster.
    noise : "shared", "per_cluster" or "isotropic"
        One diagonal for all clusters, one diagonal each, or one number each (a mixture of PPCA).
    n_init : int
        Starts to try.
    init : a label for each row, or a fitted mixture, optional
        Start from this partition, or from this model, instead.
    min_uniqueness : float
        The floor on the noise, as a share of each feature's overall variance.
    standardize, dim, feature_weights, missing, tol, max_iter, random_state
        As for every model; see `docs/reference.md`.

    Attributes
    ----------
    weights_ : (K), falling
    means_ : (K, D), in input units
    components_ : (K, L, D)
    noise_variance_ : (K, D)

    Examples
    --------
    >>> import numpy as np, scalable_fa as sfa
    >>> X = np.random.default_rng(0).normal(size=(400, 5)) + 10 * (np.arange(400) < 100)[:, None]
    >>> sfa.MixtureOfFactorAnalyzers(2).fit(X).weights_.round(2)
    array([0.75, 0.25])
    """

    _choices: ClassVar = {"noise": tuple(NOISE_MODELS)}
    n_components: int

    def __init__(
        self,
        n_clusters: int = 2,
        n_components: int = 1,
        *,
        noise: str = "shared",
        n_init: int = 6,
        init: Any = None,
        min_uniqueness: float = 1e-6,
        standardize: bool | str = False,
        dim: Dims = None,
        feature_weights: Any = None,
        missing: str = "marginalize",
        tol: float | None = None,
        max_iter: int = 1000,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters, self.n_components, self.noise = n_clusters, n_components, noise
        self.n_init, self.init, self.min_uniqueness = n_init, init, min_uniqueness
        self.standardize, self.dim, self.feature_weights, self.missing = (
            standardize,
            dim,
            feature_weights,
            missing,
        )
        self.tol, self.max_iter, self.random_state = tol, max_iter, random_state

    def _check_parameters(self) -> None:
        for name in ("n_clusters", "n_components", "n_init"):
            check_count(name, getattr(self, name))
        super()._check_parameters()
        check_uniqueness(self.min_uniqueness)

    def _depends_on_scale(self) -> bool:
        return self.noise == "isotropic"

    def _sample_size(self, shape: tuple[int, int]) -> int:
        """Enough rows to place every cluster's plane, within a third of the budget."""
        each = self.n_clusters * (self.n_components + 2)
        room = (Resources.find(local=True).memory - BASELINE) // (3 * SAMPLE_COPIES * 8 * shape[1])
        return min(shape[0], max(min(max(4000, 60 * each), room), 5 * each))

    def _routes(self, shape: tuple[int, int], gaps: bool = False) -> list[Route]:
        if self.n_clusters > shape[0]:
            raise ValueError(f"n_clusters={self.n_clusters} is more than the {shape[0]} rows of the input.")
        needs = em_needs(shape[1], self.n_components, self.n_clusters, gaps)
        sample = SAMPLE_COPIES * 8 * self._sample_size(shape) * shape[1]
        trials = 4 * self.n_init * em_needs(shape[1], self.n_components, self.n_clusters).statistic
        return [
            Route(
                "em",
                None,
                (survey_needs(None, shape), replace(needs, solver=needs.solver + sample + trials)),
                8,
            )
        ]

    def _gap_routes(self, shape: tuple[int, int]) -> list[Route]:
        return self._routes(shape, gaps=True)

    def _fit(self, training: Training, table: Table) -> None:
        shape, labels = table.matrix.shape, self._given_labels(table)
        size = self._sample_size(shape)
        chosen = (
            choose_rows(shape[0], size, training.seeded(2))
            if labels is None
            else choose_within_labels(labels, size, training.seeded(2))
        )
        moments, sample = training.first_pass(None, beside=partial(pick, chosen))
        training.adopt(moments)
        features = training.features
        scaling = features.isotropic(features.varying) if self.noise == "isotropic" else features.correlation()
        if features.gaps:
            training.reroute(self._gap_routes(shape)[0])
        if labels is None and 2 * moments.size < shape[0] and len(chosen) < shape[0]:  # most rows are empty or left out
            chosen = choose_rows(shape[0], size * shape[0] // moments.size, training.seeded(2))
            sample = training.stream.reduce(
                partial(_pick_usable, scaling, chosen), survey_needs(None, shape), "sampling"
            )
        sample = in_order(sample)
        rows, usable = scaling.rows(sample)
        whole, count = (
            len(rows) == moments.size,
            cut_to_rank(self.n_components, len(scaling.columns), training),
        )
        self._check_distinct(select_columns(sample.values[usable], scaling.columns), whole)
        threads = training.stream.schedule.threads
        starts = Starts(rows, whole, self.n_clusters, count, self.noise, self.min_uniqueness, threads)

        def start() -> Factors:
            if labels is not None:
                return starts.given(labels[sample.index[usable]], self.n_init, training.seeded(3))
            if self.init is not None:
                return self._given_model(training, scaling)
            return starts.best(self.n_init, training.seeded(3))

        expect = in_memory(rows) if whole else streamed(training.stream, scaling, features.gaps)
        # Steps in memory are cheap. Passes are not, and stop well within the parameters' sampling error.
        default = 1e-9 if self.n_clusters == 1 else 1e-7 if whole else 1e-7 * max(len(scaling.columns), 10)
        em = EM(expect, moments.weight, self.noise, self.min_uniqueness)
        self._adopt(
            training,
            scaling,
            em.run(start, self._stopping.tolerance(default), self.max_iter, training.checkpoint),
        )

    def _check_distinct(self, rows: Array, whole: bool) -> None:
        distinct = len({hash(row.tobytes()) for row in rows})
        if distinct < self.n_clusters:
            where = "" if whole else f" among {len(rows)} drawn from across it"
            raise ValueError(
                f"n_clusters={self.n_clusters} is more than the input's {distinct} distinct rows{where}. Ask for fewer."
            )

    def _given_labels(self, table: Table) -> Array | None:
        if self.init is None or isinstance(self.init, MixtureOfFactorAnalyzers):
            return None
        labels, names = pd.factorize(np.ravel(np.asarray(row_values(table, self.init, "init"))), sort=True)
        if len(names) == self.n_clusters + 1 and names[0] == -1:  # as `predict` marks an empty row
            return labels - 1
        if len(names) != self.n_clusters:
            raise ValueError(
                f"init has {len(names)} different labels ({listing(names)}), but n_clusters is {self.n_clusters}."
            )
        return labels

    def _given_model(self, training: Training, scaling: Scaling) -> Factors:
        given = self.init
        if not given.__sklearn_is_fitted__() or given.components_.shape[:2] != (
            self.n_clusters,
            self.n_components,
        ):
            raise ValueError(
                f"init must be a fitted mixture of {self.n_clusters} clusters with {self.n_components} "
                "component(s) each."
            )
        order = match(training.layout, given.layout_, "the data")
        columns = scaling.columns if order is None else order[scaling.columns]
        if not given._modelled()[columns].all():
            raise ValueError(
                "init was fitted without some of this data's features, which were masked or constant there."
            )
        gain = scaling.gain * given.scale_[columns] / given.feature_weights_[columns]
        noise = given.noise_variance_[:, columns] * gain**2
        noise = np.broadcast_to(noise.mean(NOISE_MODELS[self.noise], keepdims=True), noise.shape)
        means = (given.means_[:, columns] - scaling.mean) * scaling.gain
        return Factors(
            given.weights_,
            means,
            (given.components_[..., columns] * gain).mT,
            np.maximum(noise, self.min_uniqueness),
        )

    def _adopt(self, training: Training, scaling: Scaling, climb: Climb) -> None:
        features, columns = training.features, scaling.columns
        self._describe(training, "em", len(climb.history), climb.converged)
        self._record(training, scaling, climb.history)
        model = climb.model.rescaled(features.gain[columns] / scaling.gain).canonical(
            np.sqrt(self.feature_variance_[columns])
        )
        self.n_components_, self.weights_ = model.loadings.shape[2], model.weights
        self.means_ = self.mean_ + features.widen(model.means / features.gain[columns], columns)
        self.components_ = features.widen(model.loadings.mT, columns)
        self.noise_variance_ = features.widen(model.noise, columns)
        if len(floored := columns[np.any(climb.model.noise < 1.01 * self.min_uniqueness, axis=0)]):
            training.note(
                f"The noise is held up by min_uniqueness in {listing(map(training.layout.name_of, floored[:13]))}. "
                "That is harmless for a feature that is constant within a cluster. If clusters lie far apart or "
                "there are far outliers, lower min_uniqueness."
            )
        if len(starved := np.flatnonzero(self.weights_ * training.moments.weight < self.n_components_ + 1.5)):
            training.note(
                f"Cluster(s) {listing(starved)} emptied or hold too few rows to fit a plane. Try fewer clusters, "
                "or look for outliers."
            )

    def predict(self, X: Any) -> Any:
        """The likeliest cluster of each row, or -1 for an empty one. Lazy if `X` is."""
        table = self._open(X)
        return table.per_row(self._map(table, self._inference().clusters, (), np.int64), "cluster")

    def predict_proba(self, X: Any) -> Any:
        """Each cluster's responsibility for each row. Lazy if `X` is."""
        table = self._open(X)
        return table.per_row(
            self._map(table, self._inference().probabilities, self.weights_.shape), "probability", "cluster"
        )

    def fit_predict(self, X: Any, y: None = None, sample_weight: Any = None) -> Any:
        """`fit`, then `predict`."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def inverse_transform(self, Z: Any, clusters: Any = None) -> Any:
        """Scores back to the input's units, each row through its cluster in `clusters` (as `predict` gives them)."""
        self._require_fit()
        factors, decoder = self._factors(), Decoder(self._scaling(), self.mean_)
        if clusters is None and len(self.weights_) > 1:
            raise ValueError("Scores mean nothing without their clusters: pass clusters=model.predict(X).")
        return applying.decode_scores(
            Z,
            self.layout_,
            self.n_components_,
            partial(_decode, factors, decoder),
            0 if clusters is None else clusters,
        )

    @property
    def n_parameters_(self) -> int:
        clusters, width = len(self.weights_), int(self._modelled().sum())
        noises = np.zeros((clusters, width)).sum(NOISE_MODELS[self.noise]).size
        return clusters - 1 + clusters * (width + loading_parameters(width, self.n_components_)) + noises

    def __sklearn_clone__(self) -> Any:
        copy = super().__sklearn_clone__()
        copy.init = self.init  # a starting mixture must stay fitted
        return copy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # scikit-learn looks here for the width of `predict_proba`, even on an estimator that is no classifier.
        tags.classifier_tags = ClassifierTags(multi_class=self.n_clusters != 2)
        return tags

    def _modelled(self) -> Array:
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
        return self.components_, over(self.components_, deviation[:, None])


def _pick_usable(scaling: Scaling, chosen: Array, panel: Panel) -> Panel:
    some = pick(chosen, panel)
    return some.take(scaling.rows(some)[1])


def _decode(factors: Factors, decoder: Decoder, panel: Panel) -> Array:
    """The last column of the panel is the cluster."""
    scores, labels = panel.values[:, :-1], panel.values[:, -1]
    if not np.isin(labels, np.arange(-1, len(factors.weights))).all():
        raise ValueError(
            f"clusters must be whole numbers from 0 to {len(factors.weights) - 1}, or -1 for an empty row."
        )
    values = np.full((len(scores), factors.means.shape[1]), np.nan)
    for cluster in range(len(factors.weights)):
        values[labels == cluster] = factors.decode(cluster, scores[labels == cluster])
    return decoder(values)
