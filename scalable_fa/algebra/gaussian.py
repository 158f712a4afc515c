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

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scalable_fa.algebra import packed
from scalable_fa.algebra.panel import Rows
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.types import Array, Storable

LOG_TWO_PI = float(np.log(2 * np.pi))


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
        return peak + np.log(np.exp(self.log_joint - peak).sum(axis=0))

    @cached_property
    def responsibilities(self) -> Array:
        """The probability of each cluster given each row, (K, n)."""
        # The clip keeps subnormal numbers, which are slow to multiply, out of the products that follow.
        return np.exp(np.maximum(self.log_joint - self.log_likelihood, -200))


@dataclass(frozen=True)
class Factors(Storable):
    """The parameters of the model: cluster weights (K), means (K, D), loadings (K, D, L) and noise variances (K, D)."""

    weights: Array
    means: Array
    loadings: Array
    noise: Array

    @classmethod
    def single(cls, loadings: Array, noise: Array | float) -> Factors:
        """The model of one cluster with mean zero, from loadings (D, L) and one noise variance or D of them."""
        width = len(loadings)
        return cls(np.ones(1), np.zeros((1, width)), loadings[None], np.broadcast_to(noise, (1, width)).copy())

    @cached_property
    def _linear(self) -> Array:
        """(K, L + 1, D): inv(Psi) times the loadings and then the mean."""
        return np.concatenate([self.loadings.mT, self.means[:, None]], axis=1) / self.noise[:, None]

    @cached_property
    def _constant(self) -> Array:
        """(K, L + 1, D): each observed feature's part in the projected mean, and then in the log density."""
        terms = self._linear * self.means[:, None]
        terms[:, -1] += np.log(self.noise) + LOG_TWO_PI
        return terms

    @cached_property
    def _information(self) -> Array:
        """(P K, D): each feature's part in the posterior precision. Times the mask, it gives every row's."""
        scaled = (self.loadings / np.sqrt(self.noise[..., None])).transpose(2, 0, 1)
        return packed.outer(scaled, scaled).reshape(-1, self.noise.shape[1])

    @cached_property
    def _shared(self) -> tuple[Array, Array]:
        """The posterior root and the summed `_constant` of a complete row."""
        precision = np.eye(self.loadings.shape[2]) + self._linear[:, :-1] @ self.loadings
        return np.linalg.inv(np.linalg.cholesky(precision)), self._constant.sum(axis=2, keepdims=True)

    @cached_property
    def _cancels(self) -> bool:
        """Whether the noise is so small that the expanded square in the density would lose its digits."""
        return bool((((self.loadings**2).sum(axis=2) + self.means**2) / self.noise).mean(axis=1).max() > 1e5)

    def posterior(self, rows: Rows, squares: Array | None = None) -> Posterior:
        """The posterior given each row's observed entries, at a cost of K D L a complete row.

        `squares` is `rows.values**2`, if the caller already has it.
        """
        clusters, width, count = self.loadings.shape
        linear = (self._linear.reshape(-1, width) @ rows.values.T).reshape(clusters, count + 1, -1)
        if rows.observed is None:
            root, constant = self._shared
            whitened = root @ (linear[:, :-1] - constant[:, :-1])
            means = root.mT @ whitened
            log_root = np.log(root.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True)
        else:
            mask = rows.observed.astype(np.float64).T
            constant = (self._constant.reshape(-1, width) @ mask).reshape(linear.shape)
            root = packed.inverse_root_of_identity_plus((self._information @ mask).reshape(-1, clusters, len(rows)))
            whitened = np.einsum("ijkn,kjn->kin", root, linear[:, :-1] - constant[:, :-1])
            means = np.einsum("ijkn,kin->kjn", root, whitened)
            log_root = np.log(root.diagonal()).sum(axis=2)
        if self._cancels:
            deviance = self._residual_deviance(rows, means)
        else:
            deviance = (1 / self.noise) @ (rows.values**2 if squares is None else squares).T
            deviance += constant[:, -1] - 2 * linear[:, -1] - np.einsum("kln,kln->kn", whitened, whitened)
        return Posterior(means, root, np.log(self.weights)[:, None] + log_root - deviance / 2)

    def _residual_deviance(self, rows: Rows, means: Array) -> Array:
        """The deviance (K, n) that `posterior` needs, from the residuals: slower, but with no cancellation."""
        deviance = np.einsum("kln,kln->kn", means, means)
        for cluster, noise in enumerate(self.noise):
            terms = (rows.values - self.decode(cluster, means[cluster].T)) ** 2 / noise + np.log(noise) + LOG_TWO_PI
            deviance[cluster] += (terms if rows.observed is None else terms * rows.observed).sum(axis=1)
        return deviance

    def decode(self, cluster: int, scores: Array) -> Array:
        """The mean rows (n, D) of a cluster, given factor scores (n, L)."""
        return scores @ self.loadings[cluster].T + self.means[cluster]

    def predict(self, posterior: Posterior) -> Array:
        """The predictive mean of every feature, (n, D), averaged over the responsibilities."""
        share = posterior.responsibilities
        scores = (posterior.means * share[:, None]).reshape(-1, share.shape[1])
        return scores.T @ self.loadings.mT.reshape(len(scores), -1) + share.T @ self.means

    def predictive_variance(self, posterior: Posterior) -> Array:
        """The variance about `predict` of a fresh value of every feature, for rows with gaps."""
        share = posterior.responsibilities
        mean = self.predict(posterior)
        covariance = packed.square(posterior.root)
        covariance *= 2 - np.equal(*np.tril_indices(self.loadings.shape[2]))[:, None, None]
        variance = np.zeros_like(mean)
        for cluster, loadings in enumerate(self.loadings):
            within = covariance[:, cluster].T @ packed.outer(loadings.T, loadings.T) + self.noise[cluster]
            between = (self.decode(cluster, posterior.means[cluster].T) - mean) ** 2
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

    def expected_log_likelihood(self, mean: Array, covariance: Array) -> float:
        """The mean log-likelihood under the first cluster of complete rows with this mean and covariance (ddof=0)."""
        root = self._shared[0][0]
        whitener = root @ self._linear[0, :-1]
        spread = (covariance.diagonal() / self.noise[0]).sum() - ((whitener @ covariance) * whitener).sum()
        return float(self.posterior(Rows(mean[None], None, np.ones(1))).log_joint[0, 0] - spread / 2)

    def rescaled(self, gain: Array) -> Factors:
        """The same model of u * gain."""
        return Factors(self.weights, self.means * gain, self.loadings * gain[:, None], self.noise * gain**2)

    def canonical(self, sign_scale: Array) -> Factors:
        """Clusters by falling weight, W' inv(Psi) W diagonal and falling, and signs set on W' / `sign_scale`."""
        turn = np.linalg.eigh(self._linear[:, :-1] @ self.loadings)[1][..., ::-1]
        loadings = self.loadings @ turn
        loadings *= canonical_signs(loadings.mT / sign_scale)[:, None]
        order = np.argsort(-self.weights, kind="stable")
        return Factors(self.weights[order], self.means[order], loadings[order], self.noise[order])
