"""The E-step's sufficient statistics and the M-step, for every noise model.

With v = (z, 1), each feature is regressed on v over the rows where it is observed. This is exact maximum likelihood
for the observed entries.

Rubin and Thayer (1982), EM algorithms for ML factor analysis, Psychometrika 47. Liu, Rubin and Wu (1998), Parameter
expansion to accelerate EM: the PX-EM algorithm, Biometrika 85.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from scalable_fa.algebra.kernels import packed
from scalable_fa.algebra.latent import autoregression
from scalable_fa.algebra.latent.gaussian import Factors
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
NEGLIGIBLE = 1e-3  # of the rounding of 1; a smaller responsibility counts as none
GATHERING_COST = 32  # of taking one entry to a cluster's own rows, in multiplications of a large product
GATHERING_FROM = 2**16  # entries of a panel, below which one product is quicker than one for each cluster

# Of rows with gaps: each one's packed E[v v'] times its share (P, K, n), and its mask as bits (n, D / 8).
Unsummed: TypeAlias = tuple[Array, Array]
Map: TypeAlias = Callable[[Callable[[slice], Any], Iterable[slice]], Iterator[Any]]  # as `map` is, or one on threads


@dataclass(frozen=True)
class Expectations(Storable):
    """Sums over rows, weighted by responsibility.

    `cross` (K, L + 1, D) is E[v] u and `squares` (K, D) is u². E[v v'] is kept three times: `latent` over all rows,
    `complete` over complete rows, and `partial` (P, K, D), packed, over the other rows that observe each feature.
    Where rows are so few that their own terms take less room than `partial`, those are left `unsummed` in its place.
    `lagged` is E[y y'] for y = (z(t), ..., z(t - order), 1), if the factors have dynamics.
    """

    log_likelihood: float
    cross: Array
    squares: Array
    latent: Array
    complete: Array
    partial: Array | None
    unsummed: Unsummed | None = None
    lagged: Array | None = None

    def merge(self, other: Expectations) -> Expectations:
        partials = [part for part in (self.partial, other.partial) if part is not None]
        unsummed = [part for part in (self.unsummed, other.unsummed) if part is not None]
        return Expectations(
            self.log_likelihood + other.log_likelihood,
            np.add(self.cross, other.cross, dtype=np.float64),
            self.squares + other.squares,
            self.latent + other.latent,
            self.complete + other.complete,
            reduce(np.add, partials) if partials else None,
            reduce(_joined, unsummed) if unsummed else None,
            None if self.lagged is None or other.lagged is None else self.lagged + other.lagged,
        )

    @property
    def latent_moments(self) -> Array:
        """`latent`, kept positive definite for a cluster that has emptied."""
        return self.latent + RIDGE * np.eye(self.latent.shape[1])

    @property
    def gap_type(self) -> np.dtype | None:
        """The type in which rows with gaps were worked on, or None if there were none."""
        if self.unsummed is not None:
            return self.unsummed[0].dtype
        return None if self.partial is None else self.partial.dtype

    def partial_matrices(self, features: slice, clusters: slice = slice(None)) -> Array:
        """The packed E[v v'] over the rows with gaps that observe each of some features, (P, K, n)."""
        parts = [] if self.partial is None else [self.partial[:, clusters, features]]
        if self.unsummed is not None:
            second, bits = self.unsummed
            start, stop, _ = features.indices(self.squares.shape[1])
            mask = np.unpackbits(bits[:, start // 8 : stop // 8 + 1], axis=1)[:, start % 8 : start % 8 + stop - start]
            parts.append(np.tensordot(second[:, clusters], mask.astype(second.dtype), 1))
        return reduce(np.add, parts)

    def normal_matrices(self, features: slice) -> Array:
        """The packed E[v v'] over the rows that observe each of some features: (P, K, n), or (P, K, 1) if alike."""
        complete = packed.pack(self.complete.transpose(1, 2, 0))[..., None]
        return complete if self.gap_type is None else complete + self.partial_matrices(features)


def _joined(first: Unsummed, second: Unsummed) -> Unsummed:
    return np.concatenate([first[0], second[0]], axis=2), np.concatenate([first[1], second[1]])


def expect(model: Factors, rows: Rows, summed: bool = True, compiled: bool = False) -> Expectations:
    """The E-step over some rows. The terms of those with gaps are `summed` for each feature, or left to the M-step."""
    if not len(rows):
        clusters, width, count = model.loadings.shape
        latent = np.zeros((clusters, count + 1, count + 1))
        return Expectations(
            0.0, np.zeros((clusters, count + 1, width)), np.zeros((clusters, width)), latent, latent, None
        )
    return reduce(Expectations.merge, (_expect_part(model, part, summed, compiled) for part in rows.split()))


def _expect_part(model: Factors, rows: Rows, summed: bool = True, compiled: bool = False) -> Expectations:
    """The E-step over rows that are all complete, or that are all treated as having gaps.

    Products are taken at the rows' own precision, and the large ones stay at it.
    """
    squares = rows.values**2
    posterior = model.posterior(rows, squares, rows.observed is not None or not model.is_large, compiled)
    dtype = rows.values.dtype
    share = posterior.responsibilities
    share = (share * (share > NEGLIGIBLE * np.finfo(dtype).eps) * rows.weights).astype(dtype, copy=False)
    augmented = np.concatenate([posterior.means, np.ones_like(share)[:, None]], axis=1)
    weighted = augmented * share[:, None]
    sums = (float(posterior.log_likelihood @ rows.weights), *_weighted_sums(weighted, rows.values, squares))
    if rows.observed is None:
        latent = (weighted @ augmented.mT).astype(np.float64, copy=False)
        latent = (latent + latent.mT) / 2
        latent[:, :-1, :-1] += latent[:, -1:, -1:] * (posterior.root.mT @ posterior.root)
        return Expectations(*sums, latent, latent, None)
    return _with_second_moments(sums, _second_moments(augmented, packed.square(posterior.root), share), rows, summed)


def expect_given(
    rows: Rows, squares: Array, means: Array, covariances: Array, likelihood: float, summed: bool
) -> Expectations:
    """The E-step of one cluster over rows whose factors have these posterior means (n, L) and covariances (n, L, L)."""
    dtype = rows.values.dtype
    share = rows.weights[None].astype(dtype)
    augmented = np.vstack([means.T, np.ones(len(rows))], dtype=dtype)[None]
    sums = (likelihood, *_weighted_sums(augmented * share[:, None], rows.values, squares))
    second = _second_moments(augmented, packed.pack_each(covariances.astype(dtype))[:, None], share)
    return _with_second_moments(sums, second, rows, summed)


def _with_second_moments(sums: tuple[float, Array, Array], second: Array, rows: Rows, summed: bool) -> Expectations:
    """The statistics of rows that each have their own E[v v']."""
    latent = packed.unpack(second.sum(axis=2, dtype=np.float64)).transpose(2, 0, 1)
    if rows.observed is None:
        return Expectations(*sums, latent, latent, None)
    if not summed:
        return Expectations(*sums, latent, np.zeros_like(latent), None, (second, np.packbits(rows.observed, axis=1)))
    partial = (second.reshape(-1, len(rows)) @ rows.mask).reshape(*second.shape[:2], -1)
    return Expectations(*sums, latent, np.zeros_like(latent), partial)


def _weighted_sums(weighted: Array, values: Array, squares: Array) -> tuple[Array, Array]:
    """`Expectations.cross` and `squares`, from E[v] times each row's share (K, L + 1, n).

    In many dimensions a row has a share in few clusters, and then each cluster multiplies only its own rows.
    """
    clusters, order, size = weighted.shape
    share = weighted[:, -1]
    if clusters == 1 or values.size < GATHERING_FROM or GATHERING_COST * np.count_nonzero(share) > weighted.size:
        return (weighted.reshape(-1, size) @ values).reshape(clusters, order, -1), np.asarray(share @ squares, float)
    cross = np.empty((clusters, order, values.shape[1]), values.dtype)
    totals = np.empty((clusters, values.shape[1]))
    for cluster, own in enumerate(share):
        members = own.nonzero()[0]
        rows = values[members]
        np.matmul(weighted[cluster].take(members, axis=1), rows, out=cross[cluster])
        totals[cluster] = own[members] @ np.square(rows, out=rows)
    return cross, totals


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


def _second_moments(augmented: Array, covariance: Array, share: Array) -> Array:
    """Each row's E[v v'] times its share, from its factors' packed `covariance`: (P, K, n)."""
    vectors = augmented.transpose(1, 0, 2)
    second = packed.outer(vectors, vectors)
    second[: len(covariance)] += covariance
    second *= share
    return second


def maximize(
    expectations: Expectations,
    model: Factors,
    noise_model: str,
    floor: Array | float,
    compiled: bool = False,
    each: Map = map,
) -> Factors:
    """The M-step, with parameter expansion: the factors' own mean and covariance are fitted, then folded into W.

    Where there are gaps, batches of features are solved by way of `each`.
    """
    latent = expectations.latent_moments
    sizes = latent[:, -1, -1]
    latent = latent / sizes[:, None, None]
    centre = latent[:, :-1, -1:]
    root = symmetric_power(latent[:, :-1, :-1] - centre @ centre.mT, 0.5)
    means, residual, counts = (np.empty(model.means.shape) for _ in range(3))
    loadings = np.empty(model.loadings.shape)
    for some in model.batches():
        coefficients, residual[some], counts[some] = _regress(expectations, model, some, compiled, each)
        means[some] = coefficients[:, -1] + (centre[some].mT @ coefficients[:, :-1])[:, 0]
        np.matmul(coefficients[:, :-1].mT, root[some], out=loadings[some])
    noise = pooled_noise(residual + RIDGE * model.noise, counts + RIDGE, noise_model, floor)
    dynamics = (
        None if expectations.lagged is None else autoregression.estimate(expectations.lagged, root[0], centre[0, :, 0])
    )
    return Factors(sizes / sizes.sum(), means, loadings, noise, dynamics=dynamics)


def pooled_noise(squares: Array, counts: Array, noise_model: str, floor: Array | float) -> Array:
    """Variances (K, D) from sums of squares and their counts, tied as the noise model says."""
    tied = NOISE_MODELS[noise_model].tied_axes
    noise = squares.sum(tied, keepdims=True) / counts.sum(tied, keepdims=True)
    return np.maximum(np.broadcast_to(noise, squares.shape), floor)


def _regress(
    expectations: Expectations, model: Factors, clusters: slice, compiled: bool, each: Map
) -> tuple[Array, Array, Array]:
    """For some clusters, the coefficients on v (K, L + 1, D), and each feature's residual squares and count (K, D)."""
    last = model.take(clusters).coefficients.mT
    complete = expectations.complete[clusters] + RIDGE * np.eye(last.shape[1])
    target = np.add(expectations.cross[clusters], RIDGE * last, order="C")
    counts = np.repeat(expectations.complete[clusters, -1:, -1], last.shape[2], axis=1)
    if expectations.gap_type is None:
        coefficients = np.linalg.inv(complete).mT @ target
    else:
        coefficients = np.empty_like(target)
        shared = packed.pack(complete.transpose(1, 2, 0))

        def solve(some: slice) -> None:
            partial = expectations.partial_matrices(some, clusters)
            counts[:, some] += partial[-1]
            solution = packed.solve(partial, shared, target[..., some].transpose(1, 0, 2), compiled=compiled)
            coefficients[..., some] = solution.transpose(1, 0, 2)

        list(each(solve, packed.batches(last.shape[2], complete.size)))
    explained = np.einsum("kld,kld->kd", coefficients, target) - RIDGE * np.einsum("kld,kld->kd", last, last)
    return coefficients, np.maximum(expectations.squares[clusters] - explained, 0), counts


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
    parts = (np.log(model.weights), model.means, model.loadings, np.log(model.noise), model.dynamics)
    return np.concatenate([part.ravel() for part in parts if part is not None])


def unflatten(vector: Array, like: Factors, floor: Array | float) -> Factors:
    """The model that a vector stands for. Any uncertainty is that of `like`."""
    weights, means, loadings, noise, dynamics = np.split(
        vector, np.cumsum([like.weights.size, like.means.size, like.loadings.size, like.noise.size])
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
        None if like.dynamics is None else autoregression.stable(dynamics.reshape(like.dynamics.shape)),
    )
