"""The M-step of variational Bayes, for features that are observed too thinly for maximum likelihood.

Each feature's coefficients c = (w, mean) on v = (z, 1) get a Gaussian posterior in place of a point estimate. The prior
is N(0, diag(a)), where a has one learnt variance for each factor, so that a factor with nothing to explain shrinks to
zero (automatic relevance determination). The E-step is that of `em`, with E[c c'] in place of c c'. Everything here
raises one lower bound on the evidence.

Bishop (1999), Variational principal components, ICANN. Ilin and Raiko (2010), Practical approaches to principal
component analysis in the presence of missing values, J. Mach. Learn. Res. 11.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import scipy.optimize

from scalable_fa.algebra.kernels import packed
from scalable_fa.algebra.latent import autoregression
from scalable_fa.algebra.latent.em import NOISE_MODELS, Expectations, Map, pooled_noise
from scalable_fa.algebra.latent.gaussian import Factors, Uncertainty
from scalable_fa.algebra.spectrum import symmetric_power
from scalable_fa.algebra.types import Array

MEAN_VARIANCE = 1.0  # of the prior on a mean, about the observed one, in units where a typical feature's variance is 1
NOISE_ROWS = 4.0  # the weight with which each feature's own noise is pulled to that of the others
PRUNED_BELOW = 1e-2  # the signal-to-noise ratio, summed over features, below which a factor is switched off
LEAST_VARIANCE = 1e-12  # of a factor's loadings; below it they are zero, as numbers near underflow are slow


def prior_variances(model: Factors) -> Array:
    """The prior that suits a model best, (K, L + 1): for each factor, the mean second moment of its loadings."""
    return _prior_of(_second_moments(model).diagonal(axis1=1, axis2=2), model.noise.shape[1])


def _prior_of(second: Array, width: int) -> Array:
    """`prior_variances`, from each coefficient's second moment summed over `width` features."""
    variances = np.maximum(second / width, LEAST_VARIANCE)
    variances[:, -1] = MEAN_VARIANCE
    return variances


def penalty(model: Factors, noise_model: str) -> float:
    """What the bound takes off the E-step's total: the divergence of the posterior from the prior, and the noise's."""
    assert model.uncertainty is not None
    clusters, width = model.noise.shape
    second = _second_moments(model).diagonal(axis1=1, axis2=2)
    prior = _prior_of(second, width)
    divergence = ((second / prior + width * (np.log(prior) - 1)).sum() - model.uncertainty.log_determinant) / 2
    spread = np.log(model.noise / _typical_noise(model)).sum()  # zero where all features have the same noise
    copies = clusters if NOISE_MODELS[noise_model].same_for_clusters else 1
    return float(divergence + NOISE_ROWS / 2 * spread / copies)


def maximize(
    expectations: Expectations,
    model: Factors,
    noise_model: str,
    floor: Array | float,
    compiled: bool = False,
    each: Map = map,
) -> Factors:
    """Update the coefficients' posterior, the noise and the cluster weights; then change the factors' basis."""
    coefficients, uncertainty, residual, counts = _regress(expectations, model, compiled, each)
    kind = NOISE_MODELS[noise_model]
    rows = 1e-10 if kind.same_for_features else NOISE_ROWS / (len(model.weights) if kind.same_for_clusters else 1)
    noise = pooled_noise(residual + rows * _typical_noise(model), counts + rows, noise_model, floor)
    latent = expectations.latent_moments
    sizes = latent[:, -1, -1]
    updated = Factors(sizes / sizes.sum(), coefficients[..., -1], coefficients[..., :-1], noise, uncertainty)
    change = _best_basis(latent, _second_moments(updated))
    changed = updated.in_basis(change)
    if expectations.lagged is not None:
        dynamics = autoregression.estimate(expectations.lagged, change[0, :-1, :-1], change[0, :-1, -1])
        changed = replace(changed, dynamics=dynamics)
    changed.loadings[np.abs(changed.loadings) < LEAST_VARIANCE] = 0
    return changed


def prune_factors(model: Factors) -> tuple[Factors, int]:
    """One cluster's model with the directions that the prior has pruned at exactly zero, and the number of the others.

    What is left of them when the iteration stops would give Bartlett scores of any size.
    """
    loadings = model.loadings[0]
    strengths, directions = np.linalg.eigh((loadings.T / model.noise[0]) @ loadings)
    kept = directions[:, strengths > PRUNED_BELOW]
    if kept.shape == directions.shape:
        return model, len(kept)
    return replace(model, loadings=(loadings @ kept @ kept.T)[None]), kept.shape[1]


def _typical_noise(model: Factors) -> Array:
    """The centre of the prior on the noise that suits a model best, (K, 1): the harmonic mean over features."""
    return 1 / (1 / model.noise).mean(axis=1, keepdims=True)


def _second_moments(model: Factors) -> Array:
    """The sum over features of E[c c'], (K, L + 1, L + 1)."""
    coefficients = model.coefficients
    second = coefficients.mT @ coefficients
    if model.uncertainty is None:
        return second
    return second + packed.unpack(model.uncertainty.covariance.sum(axis=2, dtype=np.float64)).transpose(2, 0, 1)


def _regress(
    expectations: Expectations, model: Factors, compiled: bool, each: Map
) -> tuple[Array, Uncertainty, Array, Array]:
    """Each feature's posterior mean (K, D, L + 1) and covariance, and its expected residual squares and count (K, D).

    In units of the prior's deviations the posterior precision is the identity plus the normal matrix over the noise.
    """
    clusters, width = model.noise.shape
    deviations = np.sqrt(prior_variances(model)).T[..., None]  # (L + 1, K, 1)
    scales = packed.outer(deviations, deviations)
    order = len(deviations)
    dtype = np.float64 if expectations.gap_type is None else expectations.gap_type
    covariance = np.empty((len(scales), clusters, width), dtype)
    coefficients = np.empty((order, clusters, width))
    residual, counts = np.empty((2, clusters, width))

    def solve(some: slice) -> float:
        """Fill in some features, and give their part of the log determinant."""
        noise = model.noise[:, some]
        target = expectations.cross[..., some].transpose(1, 0, 2) * deviations / noise
        normal = expectations.normal_matrices(some)
        counts[:, some] = normal[-1]
        root = packed.inverse_root_of_identity_plus(normal * scales / noise, compiled=compiled)
        whitened = np.einsum("ijkn,jkn->ikn", root, target)
        means = np.einsum("ijkn,ikn->jkn", root, whitened)
        unit_covariance = packed.square(root)
        fitted = order - unit_covariance[packed.diagonal(order)].sum(axis=0)  # the parameters that the data fixes
        explained = (whitened**2).sum(axis=0) + (means**2).sum(axis=0)
        residual[:, some] = expectations.squares[:, some] + noise * (fitted - explained)
        coefficients[..., some] = means * deviations
        covariance[..., some] = unit_covariance * scales
        return 2 * float(np.log(root.diagonal()).sum())

    log_determinant = 2 * width * float(np.log(deviations).sum())
    log_determinant += sum(each(solve, packed.batches(width, clusters * order**2)))
    return coefficients.transpose(1, 2, 0), Uncertainty(covariance, log_determinant), np.maximum(residual, 0), counts


def _best_basis(latent: Array, second: Array) -> Array:
    """The change of coefficients (K, L + 1, L + 1) that raises the bound most, and leaves every prediction alone.

    It centres the factors as far as the prior on the means allows, whitens them, and makes E[W'W] diagonal. Without it
    the bound takes thousands of steps to settle. `latent` is the sum of E[v v'] over rows, and `second` that of
    E[c c'] over features.
    """
    count = latent.shape[1] - 1
    identity = np.eye(count)
    sizes = latent[:, -1:, -1:]
    totals = latent[:, :-1, -1:]
    loadings = second[:, :-1, :-1]
    shift = np.linalg.solve(sizes * identity + loadings / MEAN_VARIANCE, totals - second[:, :-1, -1:] / MEAN_VARIANCE)
    spread = (latent[:, :-1, :-1] - totals @ shift.mT - shift @ totals.mT) / sizes + shift @ shift.mT
    root = symmetric_power(spread, 0.5)
    rotations = np.linalg.eigh(root @ loadings @ root)[1]
    change = np.zeros_like(latent)
    change[:, :-1, :-1] = root @ np.array([_nearest_identity(rotation) for rotation in rotations])
    change[:, :-1, -1:] = shift
    change[:, -1, -1] = 1
    return change


def _nearest_identity(rotation: Array) -> Array:
    """The columns in the order and with the signs that keep each factor in its place from step to step."""
    rotation = rotation[:, scipy.optimize.linear_sum_assignment(np.abs(rotation), maximize=True)[1]]
    return rotation * np.where(rotation.diagonal() < 0, -1, 1)
