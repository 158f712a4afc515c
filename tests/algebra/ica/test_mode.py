import itertools
import tracemalloc

import numpy as np
import pytest
from scipy.optimize import lsq_linear

from scalable_fa.algebra.ica import mode
from scalable_fa.algebra.ica.mode import posterior_mode

RATE, BOUND = np.sqrt(2), np.sqrt(3)


def problem(n_rows, n_sources, condition=10.0, magnitude=1.0, prior="mixed", seed=0):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.standard_normal((n_sources, n_sources)))[0]
    gram = magnitude * (basis * np.geomspace(1, 1 / condition, n_sources)) @ basis.T
    laplace = np.arange(n_sources) % 2 == 0 if prior == "mixed" else np.full(n_sources, prior == "laplace")
    return (gram + gram.T) / 2, 1.5 * rng.standard_normal((n_rows, n_sources)), laplace


def assert_optimal(gram, unmixed, laplace, sources):
    """The KKT conditions, to within the effect of rounding the sources."""
    gradient = (sources - unmixed) @ gram
    slack = 1e-13 * ((np.abs(sources) + np.abs(unmixed)) @ np.abs(gram) + laplace)
    at_bound = np.abs(sources) > BOUND - 1e-13
    for_laplace = np.where(sources == 0, np.abs(gradient) - RATE, np.abs(gradient + RATE * np.sign(sources)))
    for_uniform = np.where(at_bound, np.sign(sources) * gradient, np.abs(gradient))
    assert np.all(np.where(laplace, for_laplace, for_uniform) <= slack)
    assert np.all(np.abs(sources[:, ~laplace]) <= BOUND)


def general_optimum(gram, row, laplace):
    """The best of a bounded least-squares solver's answers in every orthant of the Laplace sources."""
    root = np.linalg.cholesky(gram).T
    answers = []
    for choice in itertools.product([-1, 1], repeat=laplace.sum()):
        signs = np.zeros(len(row))
        signs[laplace] = choice
        low = np.select([signs > 0, signs < 0], [0, -np.inf], -BOUND)
        high = np.select([signs > 0, signs < 0], [np.inf, 0], BOUND)
        target = root @ row - np.linalg.solve(root.T, RATE * signs)
        answers.append(lsq_linear(root, target, (low, high), method="bvls", tol=1e-14).x)
    return min(answers, key=lambda s: (s - row) @ gram @ (s - row) / 2 + RATE * np.abs(s[laplace]).sum())


@pytest.mark.parametrize("prior", ["laplace", "uniform", "mixed"])
@pytest.mark.parametrize(("condition", "magnitude"), [(10, 3), (1e4, 1e3), (1e8, 1e8)])
def test_agrees_with_a_general_optimiser(prior, condition, magnitude):
    gram, unmixed, laplace = problem(8, 4, condition, magnitude, prior)
    expected = [general_optimum(gram, row, laplace) for row in unmixed]
    np.testing.assert_allclose(posterior_mode(gram, unmixed, laplace), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("prior", ["laplace", "uniform", "mixed"])
@pytest.mark.parametrize("condition", [1, 1e3, 1e8])
@pytest.mark.parametrize("magnitude", [1e-6, 1, 1e6, 1e14])
def test_meets_the_kkt_conditions(prior, condition, magnitude):
    for n_rows, n_sources in [(50, 1), (100, 9), (4, 64)]:
        arguments = problem(n_rows, n_sources, condition, magnitude, prior)
        assert_optimal(*arguments, posterior_mode(*arguments))


def test_careful_steps_alone_reach_the_same_mode(monkeypatch):
    arguments = problem(100, 12, 1e5, 1e3)
    expected = posterior_mode(*arguments)
    monkeypatch.setattr(mode, "_BOLD_STEPS", 0)
    np.testing.assert_allclose(posterior_mode(*arguments), expected, atol=1e-9)


def test_finds_a_planted_mode_whose_corners_barely_hold():
    gram, planted, laplace = problem(300, 10, 1e6, 1e6)
    planted = np.where(laplace, np.round(planted), np.clip(planted, -BOUND, BOUND))
    unmixed = planted + np.linalg.solve(gram, (RATE * np.copysign(1, planted) * laplace).T).T
    np.testing.assert_allclose(posterior_mode(gram, unmixed, laplace), planted, atol=1e-8)


def test_tends_to_plain_unmixing_as_the_noise_vanishes():
    gram, unmixed, laplace = problem(100, 6, magnitude=1e14)
    unmixed = np.clip(unmixed, -1.7, 1.7)
    np.testing.assert_allclose(posterior_mode(gram, unmixed, laplace), unmixed, rtol=0, atol=1e-12)


def test_missing_rows_stay_missing_and_no_rows_are_allowed():
    gram, unmixed, laplace = problem(3, 4)
    unmixed[1, 2] = np.nan
    assert np.isnan(posterior_mode(gram, unmixed, laplace)).sum(axis=1).tolist() == [0, 4, 0]
    assert posterior_mode(gram, unmixed[:0], laplace).shape == (0, 4)


def test_scratch_memory_is_bounded():
    arguments = problem(2000, 64, magnitude=1e14, prior="laplace")
    tracemalloc.start()
    posterior_mode(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 2**20


def test_running_out_of_steps_is_an_error(monkeypatch):
    monkeypatch.setattr(mode, "_BOLD_STEPS", 1)
    monkeypatch.setattr(mode, "_STEPS_PER_SOURCE", 0)
    with pytest.raises(RuntimeError, match="not found"):
        posterior_mode(*problem(20, 8))


@pytest.mark.parametrize("gram", [[[1, 2], [2, 1]], [[1, 0], [0, 0]], [[np.inf, 0], [0, 1]]])
def test_refuses_a_gram_that_is_not_positive_definite(gram):
    with pytest.raises(ValueError, match="independent mixing columns"):
        posterior_mode(np.array(gram), np.ones((1, 2)), np.array([True, False]))
