"""Features that take few values capture no factor and no cluster, in any units."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score

import scalable_fa as sfa
from scalable_fa.algebra.latent.floors import mixture_floor, nearly_constant_floor
from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.rows.panel import Panel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def neurons(spikes):
    rng = np.random.default_rng(0)
    active = rng.poisson(np.exp(0.5 * rng.normal(size=(400, 2)) @ rng.normal(size=(2, 10))))
    silent = np.zeros((400, 2))
    silent[: len(spikes)] = np.array(spikes)[:, None]
    return np.c_[active, silent]


@pytest.mark.parametrize("spikes", [[1], [10], [1, 2], [1, 1, 3]])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, lambda X: (5 - 0.37 * X).astype("f4")])
def test_neurons_that_only_fired_together_keep_the_noise_of_one_more_spike(spikes, form):
    X = neurons(spikes)
    floor = min(min(spikes) ** 2 / len(X) / X[:, -1].var(), 1)
    assert_allclose(sfa.FactorAnalysis(3, n_init=2).fit(form(X)).uniqueness_[-2:], floor, rtol=1e-4)


def test_the_floor_holds_in_em_in_batches_and_under_weights():
    X = neurons([1])
    batches = sfa.summarize(X[:100]) + sfa.summarize(X[100:])
    weights = np.random.default_rng(0).uniform(1, 2, len(X))
    assert_allclose(sfa.FactorAnalysis(2).fit(batches).uniqueness_[-2:], 1)
    assert_allclose(sfa.FactorAnalysis(2, solver="em").fit(X).uniqueness_[-2:], 1)
    assert sfa.FactorAnalysis(2).fit(X, sample_weight=weights).uniqueness_[-2:].min() > 0.5


def test_continuous_features_get_no_floor():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(500, 50)), rng.lognormal(0, 3, (500, 50))]
    X[7, :25] = 1e6
    assert not nearly_constant_floor(sfa.summarize(X).moments).any()
    assert not mixture_floor(X, np.ones(len(X)), X.var(axis=0), 1e-6)[0].any()


@pytest.mark.parametrize("noise", ["shared", "per_cluster"])
def test_rare_flags_do_not_capture_clusters_in_any_units(noise):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=450)
    X = np.c_[1.5 * rng.normal(size=(3, 12))[labels] + rng.normal(size=(450, 12)), rng.random((450, 4)) < 0.08]
    units = 10 ** rng.uniform(-3, 3, 16)
    model = sfa.MixtureOfFactorAnalyzers(3, noise=noise, n_init=2).fit(X)
    rescaled = sfa.MixtureOfFactorAnalyzers(3, noise=noise, n_init=2).fit(X * units + 1)
    assert adjusted_rand_score(labels, model.predict(X)) > 0.95
    assert_allclose(rescaled.noise_variance_ / units**2, model.noise_variance_, rtol=1e-3)


def test_many_continuous_features_are_not_whole_steps_apart_by_chance():
    rng = np.random.default_rng(0)
    X = np.c_[rng.laplace(size=(1100, 1000)), rng.lognormal(0, 1.5, (1100, 1000))]
    assert not nearly_constant_floor(Survey(None)(Panel(X, np.arange(len(X)), None))).any()
