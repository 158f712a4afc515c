from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from scalable_fa.algebra.kernels import packed
from scalable_fa.algebra.latent import bayes, em, gaussian
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.solvers.em.driver import EM, WINDOW, float32_limit, in_memory
from tests.planted import hide, linear

X = linear(200, 6, 2)
X -= X.mean(axis=0)


def rows_of(values, weights=None):
    observed = ~np.isnan(values)
    weights = np.ones(len(values)) if weights is None else weights
    return Rows(np.nan_to_num(values), None if observed.all() else observed, weights)


def solver(values, noise_model, weights=None, floor=1e-8):
    rows = rows_of(values, weights)
    return EM(in_memory(rows), float(rows.weights.sum()), noise_model, floor)


def start():
    return Factors.one_cluster(np.random.default_rng(0).normal(size=(6, 2)), 1.0)


def covariances(model):
    return model.loadings @ model.loadings.mT + model.noise[:, None] * np.eye(model.noise.shape[1])


def dense_likelihood(model, values):
    """The mean log-likelihood of the observed entries. A gap becomes a unit Gaussian at zero, taken off again."""
    seen = ~np.isnan(values)
    joint = []
    for weight, mean, covariance in zip(model.weights, model.means, covariances(model), strict=True):
        each = np.where(seen[:, :, None] & seen[:, None], covariance, np.eye(len(mean)))
        residual = np.nan_to_num(values - mean)[..., None]
        distance = (residual * np.linalg.solve(each, residual)).sum(axis=(1, 2))
        joint.append(np.log(weight) - (distance + np.linalg.slogdet(each)[1] + seen.sum(1) * np.log(2 * np.pi)) / 2)
    return scipy.special.logsumexp(joint, axis=0).mean()


def test_isotropic_noise_gives_the_closed_form_of_ppca():
    climb = solver(X + 1, "isotropic").run(start, 1e-13, 500)
    values, vectors = np.linalg.eigh(np.cov(X.T, ddof=0))
    values[:-2] = values[:-2].mean()
    assert climb.converged
    assert_allclose(covariances(climb.model)[0], vectors * values @ vectors.T, atol=1e-5)
    assert_allclose(climb.model.means, 1, atol=1e-5)


@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize(("noise_model", "tied"), [("shared", 0), ("isotropic", 1), ("per_cluster", ())])
def test_a_mixture_ends_where_the_dense_likelihood_is_flat(noise_model, tied, gaps):
    generator = np.random.default_rng(1)
    means = generator.normal(0, 2, (2, 5))
    truth = Factors(np.array([0.7, 0.3]), means, generator.normal(size=(2, 5, 1)), np.ones((2, 5)))
    values = hide(truth.draw(400, generator), gaps)
    climb = solver(values, noise_model).run(lambda: truth, 1e-12, 500)
    model = climb.model

    assert climb.converged
    assert (np.diff(climb.history) >= 0).all()
    assert climb.history[-1] == pytest.approx(dense_likelihood(model, values), abs=1e-10)
    assert_allclose(np.ptp(model.noise, axis=tied), 0)
    assert_allclose(model.weights, truth.weights, atol=0.06)
    changes = {
        "weights": np.array([1, -1]),
        "means": generator.normal(size=(2, 5)),
        "loadings": generator.normal(size=(2, 5, 1)),
        "noise": model.noise * generator.normal(size=(2, 5)).mean(axis=tied, keepdims=True),
    }
    for name, change in changes.items():
        up, down = (replace(model, **{name: getattr(model, name) + size * change}) for size in (1e-5, -1e-5))
        assert abs(dense_likelihood(up, values) - dense_likelihood(down, values)) / 2e-5 < 1e-4, name


def test_weights_are_repeated_rows():
    values = hide(X, 0.2)
    repeats = np.arange(len(X)) % 3 + 1
    weighted = solver(values, "shared", repeats.astype(float)).run(start, 0, 6)
    repeated = solver(values.repeat(repeats, axis=0), "shared").run(start, 0, 6)
    assert_allclose(weighted.history, repeated.history, atol=1e-9)
    assert_allclose(weighted.model.loadings, repeated.model.loadings, atol=1e-7)


def test_the_e_step_covers_rows_of_many_panels():
    many = in_memory(rows_of(np.tile(X, (500, 1))))(start())
    assert many.log_likelihood == pytest.approx(500 * len(X) * dense_likelihood(start(), X))


def test_acceleration_beats_plain_em_and_never_loses_likelihood():
    values = hide(X, 0.3)
    driver = solver(values, "shared")
    climb = driver.run(start, 1e-11, 1000)
    plain = start()
    for _ in range(2 * len(climb.history)):
        plain = em.maximize(driver.expect(plain), plain, "shared", 1e-8)
    assert climb.converged
    assert (np.diff(climb.history) >= 0).all()
    assert climb.history[-1] > dense_likelihood(plain, values) + 1e-9


def test_a_step_that_loses_likelihood_is_not_kept():
    driver = solver(X, "shared")
    calls = []

    def spoiled(model):
        calls.append(model)
        found = driver.expect(model)
        return replace(found, log_likelihood=np.nan) if len(calls) == 3 else found

    climb = replace(driver, expect=spoiled).run(start, 0, 3)
    assert not climb.converged
    assert climb.model is calls[1]
    assert climb.history[2] == climb.history[1]


def test_the_noise_stops_at_its_floor():
    repeated_feature = np.c_[X[:, :5], X[:, 0]]
    noise = solver(repeated_feature, "shared", floor=0.01).run(start, 1e-9, 200).model.noise[0]
    assert_allclose(noise[[0, 5]], 0.01)
    assert noise.min() >= 0.01


def test_a_climb_cut_short_goes_on_from_its_checkpoint_with_one_e_step_an_iteration(tmp_path):
    driver = solver(X, "shared")
    calls = []
    counting = replace(driver, expect=lambda model: calls.append(model) or driver.expect(model))
    short = counting.run(start, 1e-10, 4, Checkpoint(tmp_path))
    assert not short.converged
    assert len(short.history) == len(calls) == 4
    resumed = counting.run(lambda: pytest.fail("It started again."), 1e-10, 500, Checkpoint(tmp_path))
    assert len(resumed.history) == len(calls)
    assert_allclose(resumed.history[-1], driver.run(start, 1e-10, 500).history[-1], atol=1e-8)
    assert_array_equal(resumed.history[:4], short.history)


def random_model(clusters, width, count, spread=1.0):
    generator = np.random.default_rng(0)
    means = generator.normal(0, spread, (clusters, width))
    loadings = generator.normal(size=(clusters, width, count))
    return Factors(np.full(clusters, 1 / clusters), means, loadings, generator.uniform(0.5, 2, means.shape))


def assert_same_model(found, expected, atol):
    for name in ("weights", "means", "loadings", "noise"):
        assert_allclose(getattr(found, name), getattr(expected, name), atol=atol, err_msg=name)


@pytest.mark.parametrize("maximize", [em.maximize, bayes.maximize])
def test_unsummed_rows_and_runs_of_gaps_give_the_same_step(maximize, compiled, monkeypatch):
    monkeypatch.setattr(packed, "CACHED_ENTRIES", 67 * 36)  # batches of features that end within a byte of the mask
    generator = np.random.default_rng(1)
    model = random_model(1, 203, 5)
    values = model.draw(60, generator)
    values[10:][(generator.random((50, 11)) < 0.5).repeat(20, axis=1)[:, :203]] = np.nan
    rows = rows_of(values, generator.uniform(0.5, 2, 60))
    whole = em.expect(model, rows)
    # A pass that an earlier release began has summed its part.
    parts = [em.expect(model, rows.take(slice(at, at + 20)), at == 0, compiled) for at in (0, 20, 40)]
    merged = reduce(em.Expectations.merge, parts)
    assert merged.unsummed[0].shape[-1] == 40
    assert merged.log_likelihood == pytest.approx(whole.log_likelihood, rel=1e-12)
    expected = maximize(whole, model, "shared", 1e-8)
    assert_same_model(maximize(merged, model, "shared", 1e-8, compiled), expected, 1e-9)


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_a_large_mixture_takes_the_same_step_by_batches_and_by_each_clusters_own_rows(gaps, monkeypatch):
    model = random_model(20, 60, 2, spread=3)
    values = hide(model.draw(300, np.random.default_rng(1)), gaps)
    rows = rows_of(values, np.arange(300) % 3 + 1.0)
    expected = em.maximize(em.expect(model, rows), model, "per_cluster", 1e-8)
    canonical = expected.canonical(np.ones(60))
    monkeypatch.setattr(em, "GATHERING_FROM", 0)
    monkeypatch.setattr(gaussian, "LARGE_BYTES", 0)
    monkeypatch.setattr(gaussian, "BATCH_ENTRIES", 3 * 120)
    model = replace(model)
    found = em.maximize(em.expect(model, rows), model, "per_cluster", 1e-8)
    assert_same_model(found, expected, 1e-9)
    assert_same_model(found.canonical(np.ones(60)), canonical, 1e-8)
    assert_allclose(model.predict(model.posterior(rows, keep=False)), model.predict(model.posterior(rows)))


def test_float32_is_used_only_where_its_rounding_is_within_the_tolerance():
    model = random_model(3, 50, 2)
    rows = rows_of(model.draw(500, np.random.default_rng(1)))
    exact = in_memory(rows)(model)
    coarse, fine = (in_memory(rows, float32_limit(tol, 50))(model) for tol in (1e-4, 1e-9))
    assert 0 < abs(coarse.log_likelihood - exact.log_likelihood) / 500 < 1e-4
    assert_same_model(em.maximize(coarse, model, "shared", 0), em.maximize(exact, model, "shared", 0), 1e-4)
    assert fine.log_likelihood == exact.log_likelihood


def test_em_without_acceleration_keeps_no_steps_and_reaches_the_same_maximum():
    driver = solver(X, "isotropic")
    plain = replace(driver, accelerated=False).run(start, 1e-12, 500)
    assert not plain.recent
    assert plain.history[-1] == pytest.approx(driver.run(start, 1e-12, 500).history[-1], abs=1e-9)


def test_em_ends_once_several_steps_together_gain_a_negligible_amount():
    history = replace(solver(hide(X, 0.3), "shared"), negligible=1e-3).run(start, 0, 500).history
    gains = history[WINDOW:] - history[:-WINDOW]
    assert gains[-1] < 1e-3 <= gains[:-1].min()
