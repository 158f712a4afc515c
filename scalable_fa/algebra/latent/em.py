"""The E-step's sufficient statistics and the M-step, for every noise model.

With v = (z, 1), each feature is regressed on v over the rows where it is observed. This is exact maximum likelihood
for the observed entries.

Rubin and Thayer (1982), EM algorithms for ML factor analysis, Psychometrika 47. Liu, Rubin and Wu (1998), Parameter
expansion to accelerate EM: the PX-EM algorithm, Biometrika 85.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from scalable_fa.algebra.latent import packed
from scalable_fa.algebra.latent.gaussian import Factors, Posterior
from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.algebra.spectrum import symmetric_power
from scalable_fa.algebra.types import Array, Storable


@dataclass(frozen=True)
class NoiseModel:
    """Which of the (K, D) noise variances are one and the same parameter.

    Noise that is the same for all features makes a fit depend on their units.
    """

    same_for_clusters: bool
    same_for_features: bool

    @property
    def tied_axes(self) -> tuple[int, ...]:
        """The axes along which the variances are pooled."""
        return tuple(axis for axis, same in enumerate((self.same_for_clusters, self.same_for_features)) if same)

    def count(self, clusters: int, width: int) -> int:
        """The number of free variances."""
        return (1 if self.same_for_clusters else clusters) * (1 if self.same_for_features else width)


NOISE_MODELS = {
    "shared": NoiseModel(same_for_clusters=True, same_for_features=False),
    "per_cluster": NoiseModel(same_for_clusters=False, same_for_features=False),
    "isotropic": NoiseModel(same_for_clusters=False, same_for_features=True),
}

# Each regression is pulled to its last value with the weight of this many rows. That cannot lower the likelihood,
# and it leaves alone a feature that some cluster never observes.
RIDGE = 1e-10


@dataclass(frozen=True)
class Expectations(Storable):
    """Sums over rows, weighted by responsibility.

    `cross` (K, L + 1, D) is E[v] u and `squares` (K, D) is u². E[v v'] is kept three times: `latent` over all rows,
    `complete` over complete rows, and `partial` (P, K, D), packed, over the other rows that observe each feature.
    """

    log_likelihood: float
    cross: Array
    squares: Array
    latent: Array
    complete: Array
    partial: Array | None

    def merge(self, other: Expectations) -> Expectations:
        partials = [part for part in (self.partial, other.partial) if part is not None]
        return Expectations(
            self.log_likelihood + other.log_likelihood,
            self.cross + other.cross,
            self.squares + other.squares,
            self.latent + other.latent,
            self.complete + other.complete,
            reduce(np.add, partials) if partials else None,
        )

    @property
    def latent_moments(self) -> Array:
        """`latent`, kept positive definite for a cluster that has emptied."""
        return self.latent + RIDGE * np.eye(self.latent.shape[1])

    @property
    def counts(self) -> Array:
        """The weight of the rows that observe each feature, (K, D)."""
        counts = self.complete[:, -1:, -1] + np.zeros_like(self.squares)
        return counts if self.partial is None else counts + self.partial[-1]

    def normal_matrices(self, features: slice) -> Array:
        """The packed E[v v'] over the rows that observe each of some features: (P, K, n), or (P, K, 1) if alike."""
        complete = packed.pack(self.complete.transpose(1, 2, 0))[..., None]
        return complete if self.partial is None else complete + self.partial[..., features]


def expect(model: Factors, rows: Rows) -> Expectations:
    """The E-step over some rows."""
    if not len(rows):
        clusters, width, count = model.loadings.shape
        latent = np.zeros((clusters, count + 1, count + 1))
        return Expectations(
            0.0, np.zeros((clusters, count + 1, width)), np.zeros((clusters, width)), latent, latent, None
        )
    return reduce(Expectations.merge, (_expect_part(model, part) for part in rows.split()))


def _expect_part(model: Factors, rows: Rows) -> Expectations:
    """The E-step over rows that are all complete, or that are all treated as having gaps.

    Products are taken at the rows' own precision, and only `partial`, which is large, stays at it.
    """
    squares = rows.values**2
    posterior = model.posterior(rows, squares)
    share = (posterior.responsibilities * rows.weights).astype(posterior.means.dtype, copy=False)
    augmented = np.concatenate([posterior.means, np.ones_like(share)[:, None]], axis=1)
    weighted = augmented * share[:, None]
    cross = (weighted.reshape(-1, len(rows)) @ rows.values).reshape(*weighted.shape[:2], -1)
    sums = (
        float(posterior.log_likelihood @ rows.weights),
        np.asarray(cross, float),
        np.asarray(share @ squares, float),
    )
    if rows.observed is None:
        latent = weighted @ augmented.mT
        latent[:, :-1, :-1] += share.sum(axis=1)[:, None, None] * (posterior.root.mT @ posterior.root)
        return Expectations(*sums, latent, latent, None)
    second = _second_moments(posterior, augmented, share)
    partial = (second.reshape(-1, len(rows)) @ rows.mask).reshape(*second.shape[:2], -1)
    latent = packed.unpack(second.sum(axis=2, dtype=np.float64)).transpose(2, 0, 1)
    return Expectations(*sums, latent, np.zeros_like(latent), partial)


def expect_from_covariance(
    model: Factors, multiply: Callable[[Array], Array], variance: Array, weight: float
) -> Expectations:
    """The E-step for one cluster of complete rows of mean zero, from one product with their covariance.

    A row's posterior mean is that of a row of zeros plus a linear map of the row, so the sums split in the same way.
    """
    at_zero = Rows(np.zeros((1, len(variance))), None, np.array([weight]))
    expectations = _expect_part(model, at_zero)
    root = model.complete_root[0]
    whitener = model.whitener
    image = multiply(whitener)
    spread = image @ whitener.T
    expectations.cross[0, :-1] = weight * root.T @ image
    expectations.latent[0, :-1, :-1] += weight * root.T @ (spread + spread.T) @ root / 2
    deviance = (variance / model.noise[0]).sum() - spread.trace()
    log_likelihood = expectations.log_likelihood - weight * deviance / 2
    return replace(expectations, log_likelihood=log_likelihood, squares=weight * variance[None])


def _second_moments(posterior: Posterior, augmented: Array, share: Array) -> Array:
    """Each row's E[v v'] times its share, packed: (P, K, n)."""
    vectors = augmented.transpose(1, 0, 2)
    second = packed.outer(vectors, vectors)
    covariance = packed.square(posterior.root)
    second[: len(covariance)] += covariance
    second *= share
    return second


def maximize(expectations: Expectations, model: Factors, noise_model: str, floor: Array | float) -> Factors:
    """The M-step, with parameter expansion: the factors' own mean and covariance are fitted, then folded into W."""
    coefficients, residual = _regress(expectations, model)
    noise = pooled_noise(residual + RIDGE * model.noise, expectations.counts + RIDGE, noise_model, floor)
    latent = expectations.latent_moments
    sizes = latent[:, -1, -1]
    latent = latent / sizes[:, None, None]
    centre = latent[:, :-1, -1:]
    loadings = coefficients[..., :-1]
    return Factors(
        sizes / sizes.sum(),
        coefficients[..., -1] + (loadings @ centre)[..., 0],
        loadings @ symmetric_power(latent[:, :-1, :-1] - centre @ centre.mT, 0.5),
        noise,
    )


def pooled_noise(squares: Array, counts: Array, noise_model: str, floor: Array | float) -> Array:
    """Variances (K, D) from sums of squares and their counts, tied as the noise model says."""
    tied = NOISE_MODELS[noise_model].tied_axes
    noise = squares.sum(tied, keepdims=True) / counts.sum(tied, keepdims=True)
    return np.maximum(np.broadcast_to(noise, squares.shape), floor)


def _regress(expectations: Expectations, model: Factors) -> tuple[Array, Array]:
    """Coefficients on v (K, D, L + 1), and the residual sums of squares (K, D)."""
    last = model.coefficients
    ridge = RIDGE * np.eye(last.shape[2])
    target = expectations.cross.mT + RIDGE * last
    if expectations.partial is None:
        coefficients = target @ np.linalg.inv(expectations.complete + ridge)
    else:
        coefficients = np.empty_like(target)
        for some in packed.batches(last.shape[1], expectations.complete.size):
            each = packed.unpack(expectations.normal_matrices(some)).transpose(2, 3, 0, 1) + ridge
            coefficients[:, some] = np.linalg.solve(each, target[:, some, :, None])[..., 0]
    explained = np.einsum("kdl,kdl->kd", coefficients, target) - RIDGE * np.einsum("kdl,kdl->kd", last, last)
    return coefficients, np.maximum(expectations.squares - explained, 0)


@dataclass(frozen=True)
class Climb(Storable):
    """The state of a likelihood maximisation.

    `model` is the best so far, and its mean log-likelihood ends `history`. `proposal` is the M-step from it.
    `recent` holds the last few (proposal, proposal - model) pairs as vectors. `trust` is the share of the next
    extrapolation to take.
    """

    model: Factors
    proposal: Factors
    history: Array
    recent: tuple[tuple[Array, Array], ...] = ()
    trust: float = 1.0
    converged: bool = False


def flatten(model: Factors) -> Array:
    """The parameters as a vector in which any point is a valid model, for extrapolation."""
    return np.concatenate(
        [part.ravel() for part in (np.log(model.weights), model.means, model.loadings, np.log(model.noise))]
    )


def unflatten(vector: Array, like: Factors, floor: Array | float) -> Factors:
    """The model that a vector stands for. Any uncertainty is that of `like`."""
    weights, means, loadings, noise = np.split(
        vector, np.cumsum([like.weights.size, like.means.size, like.loadings.size])
    )
    weights = np.exp(np.maximum(weights - weights.max(), -100))
    shape = like.means.shape
    noise = np.maximum(np.exp(np.minimum(noise, 100)).reshape(shape), floor)
    return Factors(
        weights / weights.sum(),
        means.reshape(shape),
        loadings.reshape(like.loadings.shape),
        noise,
        like.uncertainty,
    )
