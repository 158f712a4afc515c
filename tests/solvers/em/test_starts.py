from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.solvers.em import mixture_starts as module
from scalable_fa.solvers.em.driver import EM, in_memory
from scalable_fa.solvers.em.mixture_starts import PARTITIONS, MixtureStarts
from tests.planted import clustered, hide

X, LABELS = clustered(300, 8, 3, 1, spread=4)


def starts_on(values, clusters, noise_model="shared", whole=False, weights=None):
    observed = ~np.isnan(values)
    weights = np.ones(len(values)) if weights is None else weights
    rows = Rows(np.nan_to_num(values), None if observed.all() else observed, weights)
    return MixtureStarts(rows, whole, clusters, 1, noise_model, 1e-6, 1)


def agreement(model, starts, labels):
    return adjusted_rand_score(labels, model.posterior(starts.rows).log_joint.argmax(axis=0))


def likelihood(model, starts):
    return model.posterior(starts.rows).log_likelihood.mean()


def test_a_partition_gives_each_clusters_weighted_ppca():
    values = X[:, :5]  # few enough features that subspace iteration is exact
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X)) * (LABELS + 1)
    model = starts_on(values, 3, "isotropic", weights=weights).from_labels(LABELS)
    assert_allclose(model.weights, np.bincount(LABELS, weights) / weights.sum())
    for label in range(3):
        members = label == LABELS
        variances, axes = np.linalg.eigh(np.cov(values[members].T, aweights=weights[members], ddof=0))
        noise = variances[:-1].mean()
        loadings = model.loadings[label]
        assert_allclose(model.means[label], np.average(values[members], axis=0, weights=weights[members]))
        assert_allclose(model.noise[label], noise)
        assert_allclose(loadings @ loadings.T, (variances[-1] - noise) * np.outer(axes[:, -1], axes[:, -1]), atol=1e-9)


def test_gaps_do_not_pull_a_start_to_zero_and_shared_noise_is_shared():
    values = hide(X, 0.3)
    model = starts_on(values, 3).from_labels(LABELS)
    assert_allclose(model.means, [np.nanmean(values[label == LABELS], axis=0) for label in range(3)])
    assert_allclose(np.ptp(model.noise, axis=0), 0)


def test_an_empty_cluster_starts_light_at_the_centre_of_all_rows():
    model = starts_on(X, 4).from_labels(LABELS)
    assert 0 < model.weights[3] < 1e-4
    assert_allclose(model.means[3], X.mean(axis=0))


@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_partition_uses_every_cluster_and_follows_its_seed(partition):
    labels = partition(starts_on(X, 3), 5)
    assert labels.shape == LABELS.shape
    assert set(labels) == {0, 1, 2}
    assert_array_equal(partition(starts_on(X, 3), 5), labels)


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_the_best_start_finds_planted_clusters(gaps):
    starts = starts_on(hide(X, gaps), 3)
    assert agreement(starts.best(4, np.random.default_rng(0)), starts, LABELS) > 0.98


def test_clusters_that_share_a_centre_are_told_apart_by_their_planes():
    generator = np.random.default_rng(0)
    labels = np.arange(400) % 2
    values = generator.normal(size=(400, 1)) * generator.normal(size=(2, 6))[labels]
    starts = starts_on(values + 0.05 * generator.normal(size=values.shape), 2)
    assert agreement(starts.best(4, generator), starts, labels) > 0.8


def test_a_wasted_cluster_is_moved_to_where_it_is_needed(monkeypatch):
    poor = np.where(LABELS == 0, np.arange(len(X)) % 2, 2)  # two clusters on the first, one on the other two
    monkeypatch.setattr(module, "PARTITIONS", [lambda *_: poor])
    starts = starts_on(X, 3)
    stuck = EM(in_memory(starts.rows), len(X), "shared", 1e-6).run(lambda: starts.from_labels(poor), 1e-3, 40)
    assert agreement(stuck.model, starts, LABELS) < 0.7
    assert agreement(starts.best(1, np.random.default_rng(0)), starts, LABELS) > 0.98


def test_a_cluster_that_hugs_a_few_rows_loses_despite_its_likelihood(monkeypatch):
    values = np.random.default_rng(0).normal(size=(100, 8))
    values[:4] = values[0]
    hugging = (np.arange(100) < 4).astype(int)
    partitions = [lambda *_: hugging, lambda *_: (values[:, 0] > 0).astype(int)]
    monkeypatch.setattr(module, "PARTITIONS", partitions)
    starts = starts_on(values, 2, "isotropic")
    best = starts.best(2, np.random.default_rng(0))
    hugged = EM(in_memory(starts.rows), 100, "isotropic", 1e-6).run(lambda: starts.from_labels(hugging), 1e-3, 12)
    assert likelihood(hugged.model, starts) > likelihood(best, starts)
    assert best.weights.min() >= 0.1


def test_given_labels_keep_their_numbers_and_are_climbed_only_on_a_sample():
    starts = starts_on(X, 3)
    climbed = starts.given(LABELS, 3, np.random.default_rng(0))
    assert (climbed.posterior(starts.rows).log_joint.argmax(axis=0) == LABELS).mean() > 0.99
    plain = starts.from_labels(LABELS)
    assert likelihood(climbed, starts) > likelihood(plain, starts) + 1e-3
    unclimbed = replace(starts, whole=True).given(LABELS, 1, np.random.default_rng(0))
    assert_array_equal(unclimbed.loadings, plain.loadings)
