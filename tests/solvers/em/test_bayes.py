"""The variational bound and its predictions, against slow loops over rows and features."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from scalable_fa.algebra.kernels import packed
from scalable_fa.algebra.latent import bayes
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.solvers.em.driver import EM, in_memory
from tests.planted import linear

CASES = [("isotropic", 1), ("per_cluster", 1), ("isotropic", 2), ("shared", 2), ("per_cluster", 2)]


def climbed(noise_model, clusters, gaps, steps):
    rng = np.random.default_rng(0)
    X = linear(40, 7, 2, gaps=gaps)
    X -= np.nanmean(X, axis=0)
    rows = Rows(np.nan_to_num(X), ~np.isnan(X) if gaps else None, rng.integers(1, 4, 40).astype(float))
    shape = (clusters, 7)
    start = Factors(np.ones(clusters) / clusters, rng.normal(size=shape), rng.normal(size=(*shape, 3)), np.ones(shape))
    return X, rows, EM(in_memory(rows), rows.weights.sum(), noise_model, 1e-9, True).run(start, 0, steps)


def covariances(model):
    return packed.unpack(model.uncertainty.covariance).transpose(2, 3, 0, 1)


def dense_row(model, cluster, x):
    """A row's bound in one cluster, and the second moment of (z, 1) under the best Gaussian for its factors."""
    means, noise = model.coefficients[cluster], model.noise[cluster]
    seconds = covariances(model)[cluster] + means[:, :, None] * means[:, None]
    seen = np.flatnonzero(~np.isnan(x))
    summed = sum((seconds[d] / noise[d] for d in seen), np.zeros_like(seconds[0]))
    spread = np.linalg.inv(np.eye(len(summed) - 1) + summed[:-1, :-1])
    z = spread @ ((x[seen] / noise[seen]) @ means[seen, :-1] - summed[:-1, -1])
    v = np.r_[z, 1]
    second = np.outer(v, v) + np.pad(spread, (0, 1))
    squares = [x[d] ** 2 - 2 * x[d] * means[d] @ v + np.trace(seconds[d] @ second) for d in seen]
    expected = -(np.log(2 * np.pi * noise[seen]) + squares / noise[seen]).sum() / 2
    divergence = (np.trace(spread) + z @ z - len(z) - np.linalg.slogdet(spread)[1]) / 2
    return np.log(model.weights[cluster]) + expected - divergence, second


def dense_bound(model, X, weights, noise_model):
    clusters = range(len(model.weights))
    total = weights @ [logsumexp([dense_row(model, cluster, x)[0] for cluster in clusters]) for x in X]
    for means, spreads, noise in zip(model.coefficients, covariances(model), model.noise, strict=True):
        prior = (means**2 + spreads.diagonal(axis1=1, axis2=2)).mean(axis=0)
        prior[-1] = bayes.MEAN_VARIANCE
        for mean, spread in zip(means, spreads, strict=True):
            log_ratio = np.log(prior).sum() - np.linalg.slogdet(spread)[1]
            total -= (((spread.diagonal() + mean**2) / prior).sum() - len(mean) + log_ratio) / 2
        rows = bayes.NOISE_ROWS / (len(clusters) if noise_model == "shared" else 1)
        ratio = noise * (1 / noise).mean()
        total -= rows / 2 * (np.log(ratio) + 1 / ratio - 1).sum()
    return total / weights.sum()


@pytest.mark.parametrize(("noise_model", "clusters"), CASES)
@pytest.mark.parametrize("gaps", [0, 0.4])
@pytest.mark.parametrize("steps", [1, 30])
def test_the_bound_is_the_dense_one(noise_model, clusters, gaps, steps):
    X, rows, climb = climbed(noise_model, clusters, gaps, steps)
    assert climb.history[-1] == pytest.approx(dense_bound(climb.model, X, rows.weights, noise_model), abs=1e-9)


@pytest.mark.parametrize(("noise_model", "clusters"), CASES)
def test_every_plain_step_raises_the_bound(noise_model, clusters):
    X, rows, climb = climbed(noise_model, clusters, 0.4, 1)
    model, bounds = climb.model, []
    for _ in range(8):
        bounds.append(dense_bound(model, X, rows.weights, noise_model))
        model = bayes.maximize(in_memory(rows)(model), model, noise_model, 1e-9)
    assert (np.diff(bounds) > 0).all()


def test_the_predictive_variance_has_the_doubt_about_the_loadings():
    X, rows, climb = climbed("per_cluster", 1, 0.4, 10)
    model = climb.model
    found = model.predictive_variance(model.posterior(rows))
    for x, variances in zip(X, found, strict=True):
        second = dense_row(model, 0, x)[1]
        for d, (mean, spread) in enumerate(zip(model.coefficients[0], covariances(model)[0], strict=True)):
            square = np.trace((spread + np.outer(mean, mean)) @ second)
            assert_allclose(variances[d], square - (mean @ second[-1]) ** 2 + model.noise[0, d])
