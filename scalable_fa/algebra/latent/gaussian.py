"""The linear Gaussian model: posterior, likelihood, prediction and sampling, for K clusters at once.

In cluster k, the L factors are z ~ N(0, I) and a row of D features is u ~ N(means[k] + loadings[k] z,
diag(noise[k])). FA, PPCA and PCA are K = 1. Below, W is a cluster's loadings, Psi its diagonal noise covariance, n a
number of rows, and P = L (L + 1) / 2. Arrays over rows keep the rows last.

References
----------
Ghahramani, Z. and Hinton, G. E. (1996). The EM algorithm for mixtures of factor analyzers. Technical report CRG-
    TR-96-1, University of Toronto.
Roweis, S. and Ghahramani, Z. (1999). A unifying review of linear Gaussian models. Neural Computation 11.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.kernels import masks, packed
from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.types import Array, Storable

LOG_TWO_PI = float(np.log(2 * np.pi))
EXPANDED_SIGNAL_TO = 1e5  # times the noise; beyond it, the expanded square in the density would lose its digits
NO_CHANCE = -200  # the least log of a responsibility, as numbers near underflow are slow
LARGE_BYTES = 2**24
BATCH_ENTRIES = 2**18  # of the loadings of the clusters that are worked on together
_KEEPING = threading.RLock()  # so that threads do not each make a copy of what a model keeps


@dataclass(frozen=True)
class Posterior:
    """The Gaussian distribution of each row's factors, given the row, in each cluster.

    `means` is (K, L, n) and `log_joint` is log p(u, k), (K, n). `root` is T with T'T the posterior covariance: (K, L,
    L) for complete rows, which share it, else (L, L, K, n).
    """

    means: Array
    root: Array
    log_joint: Array

    @cached_property
    def log_likelihood(self) -> Array:
        """log p(u) of each row, (n)."""
        peak = self.log_joint.max(axis=0)
        return peak + np.log(np.exp(np.maximum(self.log_joint - peak, NO_CHANCE)).sum(axis=0))

    @cached_property
    def responsibilities(self) -> Array:
        """The probability of each cluster given each row, (K, n)."""
        return np.exp(np.maximum(self.log_joint - self.log_likelihood, NO_CHANCE))


@dataclass(frozen=True)
class Uncertainty(Storable):
    """The posterior covariance of each feature's loadings and then its mean, packed: ((L + 1) (L + 2) / 2, K, D).

    `log_determinant` is the sum of those of all the matrices, where a fit needs it.
    """

    covariance: Array
    log_determinant: float = np.nan


@dataclass(frozen=True)
class Factors(Storable):
    """The parameters of the model: cluster weights (K), means (K, D), loadings (K, D, L) and noise variances (K, D).

    With an `uncertainty`, the loadings and means are posterior means. Densities are then variational lower bounds.
    `dynamics` (order, L, L) has the partial autocorrelations of one cluster's factors, if they have memory. Each row by
    itself has the same distribution with them as without.
    """

    weights: Array
    means: Array
    loadings: Array
    noise: Array
    uncertainty: Uncertainty | None = None
    dynamics: Array | None = None

    @classmethod
    def one_cluster(cls, loadings: Array, noise: Array | float) -> Factors:
        """The model of one cluster with mean zero, from loadings (D, L) and one noise variance or D of them."""
        width = len(loadings)
        return cls(np.ones(1), np.zeros((1, width)), loadings[None], np.broadcast_to(noise, (1, width)).copy())

    @classmethod
    def joined(cls, clusters: Iterator[Factors], weights: Array) -> Factors:
        """The mixture of some models of one cluster, which are taken one at a time."""
        first = next(clusters)
        means, loadings, noise = (
            np.repeat(part, len(weights), axis=0) for part in (first.means, first.loadings, first.noise)
        )
        uncertainty = first.uncertainty and Uncertainty(np.repeat(first.uncertainty.covariance, len(weights), axis=1))
        for place, cluster in enumerate(clusters, 1):
            means[place] = cluster.means[0]
            loadings[place] = cluster.loadings[0]
            noise[place] = cluster.noise[0]
            if uncertainty is not None and cluster.uncertainty is not None:
                uncertainty.covariance[:, place] = cluster.uncertainty.covariance[:, 0]
        return cls(weights, means, loadings, noise, uncertainty)

    @property
    def count(self) -> int:
        """The number of factors."""
        return self.loadings.shape[2]

    @property
    def coefficients(self) -> Array:
        """(K, D, L + 1): each feature's loadings and then its mean."""
        return np.concatenate([self.loadings, self.means[..., None]], axis=2)

    @property
    def is_large(self) -> bool:
        """Whether it is a mixture of which one more copy would tell on a budget."""
        return len(self.weights) > 1 and self.loadings.nbytes > LARGE_BYTES

    def take(self, clusters: slice) -> Factors:
        """Some of the clusters, with the weights that they have among all."""
        uncertainty = self.uncertainty and Uncertainty(self.uncertainty.covariance[:, clusters])
        parts = (self.weights, self.means, self.loadings, self.noise)
        weights, means, loadings, noise = (part[clusters] for part in parts)
        return Factors(weights, means, loadings, noise, uncertainty)

    def batches(self) -> Iterator[slice]:
        """Slices of the clusters, so that a large mixture is worked on with no copy of the whole."""
        step = max(1, BATCH_ENTRIES // max(self.loadings[0].size, 1))
        return (slice(start, start + step) for start in range(0, len(self.weights), step))

    @cached_property
    def signal_to_noise(self) -> float:
        """How many times the expanded square in the density exceeds its value, and so magnifies rounding."""
        signal = np.einsum("kdl,kdl->kd", self.loadings, self.loadings) + self.means**2
        return float((signal / self.noise).mean(axis=1).max())

    def _kept(self, name: str, dtype: DTypeLike, make: Callable[[], Array]) -> Array:
        """What `make` gives, worked out once for each name and type."""
        kept = vars(self).setdefault("_arrays", {})
        key = (name, np.dtype(dtype))
        if key not in kept:
            with _KEEPING:
                if key not in kept:
                    kept[key] = make()
        return kept[key]

    def _linear(self, dtype: DTypeLike = np.float64) -> Array:
        """(K, L + 1, D): inv(Psi) times the loadings and then the mean."""

        def make() -> Array:
            clusters, width, count = self.loadings.shape
            linear = np.empty((clusters, count + 1, width), dtype)
            np.divide(self.loadings.mT, self.noise[:, None], out=linear[:, :-1])
            np.divide(self.means, self.noise, out=linear[:, -1])
            return linear

        return self._kept("linear", dtype, make)

    def _weighted_squares(self, squares: Array) -> Array:
        """inv(Psi) times each row's `squares`: (K, n), or (1, n) if the clusters share their noise.

        The first feature's noise is taken out, so that where all have the same, rounding it does not bias every row.
        """

        def make() -> Array:
            distinct = self.noise[:1] if (self.noise == self.noise[0]).all() else self.noise
            return (distinct[:, :1] / distinct).astype(squares.dtype, copy=False)

        relative = self._kept("precision", squares.dtype, make)
        return relative @ squares.T / self.noise[: len(relative), :1]

    def _whitened(self) -> Array:
        """`coefficients` over the deviation of their feature's noise."""
        return self.coefficients / np.sqrt(self.noise[..., None])

    def _log_noise_ratios(self) -> Array:
        """The log of each noise over the first feature's, whose own part of a density is added in float64."""
        return np.log(self.noise / self.noise[:, :1])

    def _gap_terms(self, dtype: DTypeLike) -> Array:
        """(P K, D): each feature's packed E[c c'] over its noise, for its coefficients c.

        Times a row's mask, it gives its posterior precision, its projected mean and its log density's constant.
        """

        def make() -> Array:
            scaled = np.ascontiguousarray(self._whitened().transpose(2, 0, 1), dtype)
            terms = packed.outer(scaled, scaled)
            if self.uncertainty is not None:
                precision = (1 / self.noise).astype(dtype)
                for pair, covariance in enumerate(self.uncertainty.covariance):
                    terms[pair] += covariance * precision
            terms[-1] += self._log_noise_ratios()
            return terms.reshape(-1, self.noise.shape[1])

        return self._kept("gap terms", dtype, make)

    def _observed_terms(self, rows: Rows, compiled: bool) -> Array:
        """(P, K, n): `_gap_terms` summed over the features that each row observes."""
        assert rows.observed is not None
        dtype = rows.values.dtype
        # A difference of running sums loses digits beside a feature that has almost no noise.
        plain = len(self.weights) == 1 and self.uncertainty is None and self.signal_to_noise < EXPANDED_SIGNAL_TO
        if not (compiled and plain and masks.runs_pay(rows.observed, packed.packed_length(self.count + 1))):
            return (self._gap_terms(dtype) @ rows.mask.T).reshape(-1, len(self.weights), len(rows))
        vectors = self._kept("whitened", np.float64, self._whitened)[0]
        constants = self._kept("constants", np.float64, self._log_noise_ratios)[0]
        sums = masks.sum_outer_products(vectors, constants, rows.observed, compiled=True)
        return np.ascontiguousarray(sums[:, None], dtype)

    def _information(self) -> Array:
        """(K, L + 1, L + 1): the sum over features of c c' over the noise."""
        parts = (self.take(some) for some in self.batches())
        return np.concatenate([part._linear() @ part.coefficients for part in parts])

    @cached_property
    def _complete_terms(self) -> tuple[Array, Array]:
        """A complete row's posterior root (K, L, L); and its projected mean and then its constant (K, L + 1, 1)."""
        second = self._information()
        if self.uncertainty is not None:
            summed = np.einsum("pkd,kd->pk", self.uncertainty.covariance, 1 / self.noise)
            second += packed.unpack(summed).transpose(2, 0, 1)
        second[:, -1, -1] += (np.log(self.noise) + LOG_TWO_PI).sum(axis=1)
        precision = np.eye(self.loadings.shape[2]) + second[:, :-1, :-1]
        return np.linalg.inv(np.linalg.cholesky(precision)), second[..., -1:]

    def _products(self, rows: Rows, keep: bool, compiled: bool) -> tuple[Array, Array | None]:
        """`_linear` times the rows (K, L + 1, n); and `_observed_terms`, if they have gaps."""
        clusters, width, count = self.loadings.shape
        if not keep:
            parts = (self.take(some)._products(rows, True, compiled) for some in self.batches())
            linear, terms = zip(*parts, strict=True)
            return np.concatenate(linear), None if rows.observed is None else np.concatenate(terms, axis=1)
        product = self._linear(rows.values.dtype).reshape(-1, width) @ rows.values.T
        observed_terms = None if rows.observed is None else self._observed_terms(rows, compiled)
        return product.reshape(clusters, count + 1, -1), observed_terms

    def posterior(
        self, rows: Rows, squares: Array | None = None, keep: bool = True, compiled: bool = False
    ) -> Posterior:
        """The posterior given each row's observed entries, at a cost of K D L a complete row.

        `squares` is `rows.values**2`, if the caller has it. Rows are worked on at their own precision. Without `keep`,
        nothing as large as the parameters is made, or kept for the next call.
        """
        count = self.count
        dtype = rows.values.dtype
        linear, terms = self._products(rows, keep, compiled)
        if terms is None:
            root, constant = self._complete_terms
            rounded = root.astype(dtype, copy=False)
            whitened = rounded @ (linear[:, :-1] - constant[:, :-1].astype(dtype, copy=False))
            means = rounded.mT @ whitened
            log_root = np.log(root.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True)
        else:
            constant = terms[-count - 1 :].transpose(1, 0, 2)
            root = packed.inverse_root_of_identity_plus(terms[: -count - 1], compiled=compiled)
            whitened = np.einsum("ijkn,kjn->kin", root, linear[:, :-1] - constant[:, :-1])
            means = np.einsum("ijkn,kin->kjn", root, whitened)
            log_root = np.log(root.diagonal()).sum(axis=2)
        if self.signal_to_noise > EXPANDED_SIGNAL_TO:
            deviance = self._residual_deviance(rows, means)
        else:
            squares = rows.values**2 if squares is None else squares
            deviance = self._weighted_squares(squares) + (
                constant[:, -1] - 2 * linear[:, -1] - np.einsum("kln,kln->kn", whitened, whitened)
            )
            if rows.observed is not None:
                counts = rows.observed.sum(axis=1, dtype=np.uint32)
                deviance += (np.log(self.noise[:, :1]) + LOG_TWO_PI) * counts
        return Posterior(means, root, np.log(self.weights)[:, None] + log_root - deviance / 2)

    def evidence(self, rows: Rows, squares: Array | None = None, compiled: bool = False) -> tuple[Array, Array, Array]:
        """Each row's density in one cluster as exp(c + h'z - z'Jz / 2): J (n, L, L), h (n, L) and c (n)."""
        count = self.count
        linear, terms = self._products(rows, True, compiled)
        deviance = self._weighted_squares(rows.values**2 if squares is None else squares)[0] - 2 * linear[0, -1]
        if terms is None or rows.observed is None:
            root, constants = self._complete_terms
            constant = constants[0]
            information = np.linalg.inv(root[0].T @ root[0]) - np.eye(count)
            information = np.broadcast_to(information, (len(rows), count, count))
        else:
            constant = terms[-count - 1 :, 0]
            information = packed.unpack_each(terms[: -count - 1, 0])
            deviance += (np.log(self.noise[0, 0]) + LOG_TWO_PI) * rows.observed.sum(axis=1, dtype=np.uint32)
        return information, (linear[0, :-1] - constant[:-1]).T, -(deviance + constant[-1]) / 2

    def _residual_deviance(self, rows: Rows, means: Array) -> Array:
        """The deviance (K, n) that `posterior` needs, from the residuals: slower, but with no cancellation."""
        deviance = np.einsum("kln,kln->kn", means, means)
        for cluster, noise in enumerate(self.noise):
            residuals = rows.values - self.decode(cluster, means[cluster].T)
            squares = residuals**2 + self._coefficient_variance(cluster, means[cluster])
            terms = squares / noise + np.log(noise) + LOG_TWO_PI
            deviance[cluster] += (terms if rows.observed is None else terms * rows.observed).sum(axis=1)
        return deviance

    def _coefficient_variance(self, cluster: int, means: Array, covariance: Array | None = None) -> Array | float:
        """The variance (n, D) that the coefficients' uncertainty adds, for factors with these means (L, n).

        `covariance` is the factors' own, packed.
        """
        if self.uncertainty is None:
            return 0.0
        augmented = np.vstack([means, np.ones(means.shape[1])])
        second = packed.outer(augmented, augmented)
        if covariance is not None:
            second[: len(covariance)] += covariance
        uncertainty = self.uncertainty.covariance[:, cluster]
        return (second.T * packed.multiplicities(len(augmented))).astype(uncertainty.dtype) @ uncertainty

    def decode(self, cluster: int, scores: Array) -> Array:
        """The mean rows (n, D) of a cluster, given factor scores (n, L)."""
        values = scores @ self.loadings[cluster].T
        values += self.means[cluster]
        return values

    def predict(self, posterior: Posterior) -> Array:
        """The predictive mean of every feature, (n, D), averaged over the responsibilities."""
        if len(self.weights) == 1:
            return self.decode(0, posterior.means[0].T)
        share = posterior.responsibilities
        scores = np.concatenate([posterior.means * share[:, None], share[:, None]], axis=1)
        products = (
            np.tensordot(scores[some], self.take(some).coefficients, ((0, 1), (0, 2))) for some in self.batches()
        )
        return reduce(np.add, products)

    def predictive_variance(self, posterior: Posterior) -> Array:
        """The variance about `predict` of a fresh value of every feature, for rows with gaps."""
        share = posterior.responsibilities
        mean = self.predict(posterior)
        variance = np.zeros_like(mean)
        for cluster, loadings in enumerate(self.loadings):
            covariance = packed.square(posterior.root[:, :, cluster])
            means = posterior.means[cluster]
            noise = np.broadcast_to(self.noise[cluster], mean.shape)
            within = self._coefficient_variance(cluster, means, covariance) + noise
            doubled = covariance.T * packed.multiplicities(len(means))
            for some in packed.batches(len(loadings), len(covariance)):
                within[:, some] += doubled @ packed.outer(loadings[some].T, loadings[some].T)
            between = (self.decode(cluster, means.T) - mean) ** 2
            variance += share[cluster, :, None] * (within + between)
        return variance

    def draw(self, size: int, generator: np.random.Generator) -> Array:
        """A random sample of `size` rows from the model."""
        labels = generator.choice(len(self.weights), size, p=self.weights / self.weights.sum())
        values = generator.standard_normal((size, self.noise.shape[1]))
        for cluster, noise in enumerate(self.noise):
            members = labels == cluster
            scores = generator.standard_normal((members.sum(), self.loadings.shape[2]))
            values[members] = values[members] * np.sqrt(noise) + self.decode(cluster, scores)
        return values

    @property
    def complete_root(self) -> Array:
        """(K, L, L): `Posterior.root` of any complete row."""
        return self._complete_terms[0]

    @property
    def whitener(self) -> Array:
        """(L, D): the first cluster's posterior root times W' inv(Psi). The root's transpose takes it on to scores."""
        return self.complete_root[0] @ self._linear()[0, :-1]

    def expected_log_likelihood(self, mean: Array, covariance: Array) -> float:
        """The mean log-likelihood under the first cluster of complete rows with this mean and covariance (ddof=0)."""
        whitener = self.whitener
        spread = (covariance.diagonal() / self.noise[0]).sum() - ((whitener @ covariance) * whitener).sum()
        return float(self.posterior(Rows(mean[None], None, np.ones(1))).log_joint[0, 0] - spread / 2)

    def rescaled(self, gain: Array) -> Factors:
        """The same model of u * gain."""
        uncertainty = self.uncertainty
        if uncertainty is not None:
            uncertainty = Uncertainty(uncertainty.covariance * (gain**2).astype(uncertainty.covariance.dtype))
        loadings = self.loadings * gain[:, None]
        return Factors(self.weights, self.means * gain, loadings, self.noise * gain**2, uncertainty, self.dynamics)

    def in_basis(self, change: Array) -> Factors:
        """The model whose coefficients are these times `change` (K, L + 1, L + 1)."""
        coefficients = self.coefficients @ change
        changed = replace(self, means=coefficients[..., -1], loadings=coefficients[..., :-1])
        if self.uncertainty is None:
            return changed
        covariance = np.empty_like(self.uncertainty.covariance)
        for cluster, matrix in enumerate(change):
            packed.congruent(self.uncertainty.covariance[:, cluster], matrix, out=covariance[:, cluster])
        log_jacobian = 2 * self.noise.shape[1] * float(np.linalg.slogdet(change)[1].sum())
        return replace(changed, uncertainty=Uncertainty(covariance, self.uncertainty.log_determinant + log_jacobian))

    def canonical(self, sign_scale: Array) -> Factors:
        """Clusters by falling weight, W' inv(Psi) W diagonal and falling, and signs set on W' / `sign_scale`."""
        clusters, _, count = self.loadings.shape
        rotation = np.linalg.eigh(self._information()[:, :-1, :-1])[1][..., ::-1]
        change = np.tile(np.eye(count + 1), (clusters, 1, 1))
        for some in self.batches():
            signs = canonical_signs((self.loadings[some] @ rotation[some]).mT / sign_scale)
            change[some, :-1, :-1] = rotation[some] * signs[:, None]
        if clusters == 1:
            turn = change[0, :-1, :-1]
            return replace(
                self.in_basis(change), dynamics=None if self.dynamics is None else turn.T @ self.dynamics @ turn
            )
        order = np.argsort(-self.weights, kind="stable")
        each = (slice(cluster, cluster + 1) for cluster in order)
        return Factors.joined((self.take(own).in_basis(change[own]) for own in each), self.weights[order])

    def leading(self, count: int) -> Factors:
        """The `count` strongest factors, as point estimates with no uncertainty."""
        model = replace(self, uncertainty=None).canonical(np.ones(self.noise.shape[1]))
        return replace(model, loadings=model.loadings[..., :count])

    def padded(self, count: int, generator: np.random.Generator) -> Factors:
        """The model with `count` factors: its own, and random ones about as strong as the noise."""
        model = replace(self, uncertainty=None) if count >= self.loadings.shape[2] else self.leading(count)
        fresh = generator.standard_normal((*self.noise.shape, count - model.loadings.shape[2]))
        return replace(model, loadings=np.concatenate([model.loadings, fresh * np.sqrt(self.noise)[..., None]], axis=2))
