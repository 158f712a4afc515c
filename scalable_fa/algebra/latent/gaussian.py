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

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from scalable_fa.algebra.latent import packed
from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.types import Array, Storable

LOG_TWO_PI = float(np.log(2 * np.pi))
EXPANDED_SIGNAL_TO = 1e5  # times the noise; beyond it, the expanded square in the density would lose its digits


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
    """

    weights: Array
    means: Array
    loadings: Array
    noise: Array
    uncertainty: Uncertainty | None = None

    @classmethod
    def one_cluster(cls, loadings: Array, noise: Array | float) -> Factors:
        """The model of one cluster with mean zero, from loadings (D, L) and one noise variance or D of them."""
        width = len(loadings)
        return cls(np.ones(1), np.zeros((1, width)), loadings[None], np.broadcast_to(noise, (1, width)).copy())

    @property
    def count(self) -> int:
        """The number of factors."""
        return self.loadings.shape[2]

    @property
    def coefficients(self) -> Array:
        """(K, D, L + 1): each feature's loadings and then its mean."""
        return np.concatenate([self.loadings, self.means[..., None]], axis=2)

    @cached_property
    def signal_to_noise(self) -> float:
        """How many times the expanded square in the density exceeds its value, and so magnifies rounding."""
        return float((((self.loadings**2).sum(axis=2) + self.means**2) / self.noise).mean(axis=1).max())

    @cached_property
    def _linear(self) -> Array:
        """(K, L + 1, D): inv(Psi) times the loadings and then the mean."""
        return np.concatenate([self.loadings.mT, self.means[:, None]], axis=1) / self.noise[:, None]

    @cached_property
    def _for_gaps(self) -> dict[np.dtype, tuple[Array, Array]]:
        return {}

    def _gap_terms(self, dtype: np.dtype) -> tuple[Array, Array]:
        """`_linear`, and each feature's packed E[c c'] over its noise, for its coefficients c. Both are kept.

        Times a row's mask, the second gives its posterior precision, its projected mean and its log density's constant.
        """
        if dtype not in self._for_gaps:
            scaled = np.ascontiguousarray(
                (self.coefficients / np.sqrt(self.noise[..., None])).transpose(2, 0, 1), dtype
            )
            terms = packed.outer(scaled, scaled)
            if self.uncertainty is not None:
                precision = (1 / self.noise).astype(dtype)
                for pair, covariance in enumerate(self.uncertainty.covariance):
                    terms[pair] += covariance * precision
            terms[-1] += np.log(self.noise) + LOG_TWO_PI
            self._for_gaps[dtype] = self._linear.astype(dtype, copy=False), terms.reshape(-1, self.noise.shape[1])
        return self._for_gaps[dtype]

    @cached_property
    def _complete_terms(self) -> tuple[Array, Array]:
        """A complete row's posterior root (K, L, L); and its projected mean and then its constant (K, L + 1, 1)."""
        second = self._linear @ self.coefficients
        if self.uncertainty is not None:
            summed = np.einsum("pkd,kd->pk", self.uncertainty.covariance, 1 / self.noise)
            second += packed.unpack(summed).transpose(2, 0, 1)
        second[:, -1, -1] += (np.log(self.noise) + LOG_TWO_PI).sum(axis=1)
        precision = np.eye(self.loadings.shape[2]) + second[:, :-1, :-1]
        return np.linalg.inv(np.linalg.cholesky(precision)), second[..., -1:]

    def posterior(self, rows: Rows, squares: Array | None = None) -> Posterior:
        """The posterior given each row's observed entries, at a cost of K D L a complete row.

        `squares` is `rows.values**2`, if the caller has it. Rows with gaps are worked on at their own precision.
        """
        clusters, width, count = self.loadings.shape
        dtype = rows.values.dtype
        weighted = self._linear if rows.observed is None else self._gap_terms(dtype)[0]
        linear = (weighted.reshape(-1, width) @ rows.values.T).reshape(clusters, count + 1, -1)
        if rows.observed is None:
            root, constant = self._complete_terms
            whitened = root @ (linear[:, :-1] - constant[:, :-1])
            means = root.mT @ whitened
            log_root = np.log(root.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True)
        else:
            terms = (self._gap_terms(dtype)[1] @ rows.mask.T).reshape(-1, clusters, len(rows))
            constant = terms[-count - 1 :].transpose(1, 0, 2)
            root = packed.inverse_root_of_identity_plus(terms[: -count - 1])
            whitened = np.einsum("ijkn,kjn->kin", root, linear[:, :-1] - constant[:, :-1])
            means = np.einsum("ijkn,kin->kjn", root, whitened)
            log_root = np.log(root.diagonal()).sum(axis=2)
        if self.signal_to_noise > EXPANDED_SIGNAL_TO:
            deviance = self._residual_deviance(rows, means)
        else:
            precision = (1 / self.noise).astype(dtype, copy=False)
            deviance = (precision @ (rows.values**2 if squares is None else squares).T).astype(np.float64, copy=False)
            deviance += constant[:, -1] - 2 * linear[:, -1] - np.einsum("kln,kln->kn", whitened, whitened)
        return Posterior(means, root, np.log(self.weights)[:, None] + log_root - deviance / 2)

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
        return self.complete_root[0] @ self._linear[0, :-1]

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
        return Factors(self.weights, self.means * gain, loadings, self.noise * gain**2, uncertainty)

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
        rotation = np.linalg.eigh(self._linear[:, :-1] @ self.loadings)[1][..., ::-1]
        change = np.tile(np.eye(count + 1), (clusters, 1, 1))
        change[:, :-1, :-1] = rotation * canonical_signs((self.loadings @ rotation).mT / sign_scale)[:, None]
        model = self.in_basis(change)
        order = np.argsort(-self.weights, kind="stable")
        uncertainty = model.uncertainty
        if uncertainty is not None and clusters > 1:
            uncertainty = replace(uncertainty, covariance=uncertainty.covariance[:, order])
        return Factors(model.weights[order], model.means[order], model.loadings[order], model.noise[order], uncertainty)

    def leading(self, count: int) -> Factors:
        """The `count` strongest factors, as point estimates with no uncertainty."""
        model = replace(self, uncertainty=None).canonical(np.ones(self.noise.shape[1]))
        return replace(model, loadings=model.loadings[..., :count])

    def padded(self, count: int, generator: np.random.Generator) -> Factors:
        """The model with `count` factors: its own, and random ones about as strong as the noise."""
        model = replace(self, uncertainty=None) if count >= self.loadings.shape[2] else self.leading(count)
        fresh = generator.standard_normal((*self.noise.shape, count - model.loadings.shape[2]))
        return replace(model, loadings=np.concatenate([model.loadings, fresh * np.sqrt(self.noise)[..., None]], axis=2))
