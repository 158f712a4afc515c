import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from scalable_fa.solvers.profile import fit_profile
from tests.planted import linear


def covariance_of(climb):
    loadings = climb.model.loadings[0]
    return loadings @ loadings.T + np.diag(climb.model.noise[0])


def dense_likelihood(covariance, correlation):
    spread = np.trace(np.linalg.solve(covariance, correlation))
    return -(np.linalg.slogdet(2 * np.pi * covariance)[1] + spread) / 2


def best_dense_likelihood(correlation, count, floor, starts):
    """By a general optimiser over the loadings and the noise together, from random starts."""
    width = len(correlation)

    def objective(point):
        loadings = point[width:].reshape(width, count)
        covariance = loadings @ loadings.T + np.diag(point[:width])
        inverse = np.linalg.inv(covariance)
        slope = inverse - inverse @ correlation @ inverse
        return -dense_likelihood(covariance, correlation), np.r_[slope.diagonal() / 2, (slope @ loadings).ravel()]

    bounds = [(floor, None)] * width + [(None, None)] * (width * count)
    points = np.random.default_rng(0).uniform(0.1, 0.8, (starts, len(bounds)))
    options = {"ftol": 1e-14, "gtol": 1e-9}
    return -min(scipy.optimize.minimize(objective, at, jac=True, bounds=bounds, options=options).fun for at in points)


@pytest.mark.parametrize("width", [9, 60, 250, 610], ids=["several starts", "newton", "quasi-newton", "krylov"])
def test_an_exact_factor_model_is_recovered(width):
    generator = np.random.default_rng(0)
    noise = generator.uniform(0.2, 0.8, width)
    loadings = generator.normal(size=(width, 3))
    loadings *= (np.sqrt(1 - noise) / np.linalg.norm(loadings, axis=1))[:, None]
    correlation = loadings @ loadings.T + np.diag(noise)
    climb = fit_profile(correlation, 3, 1e-6)
    assert climb.converged
    assert_allclose(climb.model.noise[0], noise, atol=1e-5)
    assert_allclose(covariance_of(climb), correlation, atol=1e-5)
    assert climb.history[-1] == pytest.approx(dense_likelihood(correlation, correlation), abs=1e-7)


@pytest.mark.parametrize("seed", [0, 1, 2, 34])  # with 34, the first guess climbs a lower hill
def test_a_small_sample_reaches_the_dense_maximum(seed):
    correlation = np.corrcoef(linear(40, 8, 3, seed, noise=1).T)
    climb = fit_profile(correlation, 2, 0.005)
    assert climb.converged
    assert (np.diff(climb.history) >= 0).all()
    assert climb.history[-1] == pytest.approx(dense_likelihood(covariance_of(climb), correlation), abs=1e-9)
    assert climb.history[-1] > best_dense_likelihood(correlation, 2, 0.005, starts=10) - 1e-7


@pytest.mark.parametrize("floor", [0.005, 1e-6])
def test_a_heywood_case_ends_on_the_floor(floor):
    """One factor would need a loading of sqrt(0.8 * 0.8 / 0.5) > 1. It becomes the first feature instead."""
    correlation = np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    climb = fit_profile(correlation, 1, floor)
    assert climb.converged
    assert climb.model.noise[0, 0] == pytest.approx(floor, rel=1e-5)
    assert_allclose(climb.model.noise[0, 1:], 1 - 0.8**2, atol=floor)


def test_a_singular_correlation_matrix_is_fitted():
    correlation = np.corrcoef(linear(10, 20, 2).T)
    climb = fit_profile(correlation, 2, 0.005)
    assert climb.converged
    assert climb.history[-1] > best_dense_likelihood(correlation, 2, 0.005, starts=1) - 1e-6


def test_a_fit_cut_short_says_so():
    climb = fit_profile(np.corrcoef(linear().T), 3, 1e-6, max_iter=2)
    assert (len(climb.history), climb.converged) == (2, False)
