import json
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from sklearn.base import clone
from sklearn.datasets import make_swiss_roll
from sklearn.metrics import adjusted_rand_score

import scalable_fa as sfa
from scalable_fa import MixtureOfFactorAnalyzers as Mixture
from scalable_fa.engine import graphs
from scalable_fa.engine.budget import BASELINE, schedule
from scalable_fa.solvers import mixture as solver
from tests.planted import clustered, counted, dense_conditional, dense_log_density, hide, linear

NOISES = ["shared", "per_cluster", "isotropic"]


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_equals_a_dense_mixture(noise, gaps):
    X = hide(clustered(300, 8, 3, 2, spread=1)[0], gaps) * np.arange(1, 9)
    model = Mixture(3, 2, noise=noise, standardize=True, n_init=2, tol=1e-5).fit(X)
    covariances = [
        (W.T @ W + np.diag(psi)) * np.outer(model.scale_, model.scale_)
        for W, psi in zip(model.components_, model.noise_variance_, strict=True)
    ]
    joint = np.log(model.weights_) + np.transpose(
        [dense_log_density(X, *pair) for pair in zip(model.means_, covariances, strict=True)]
    )
    assert_allclose(model.score_samples(X), logsumexp(joint, axis=1))
    assert model.log_likelihood_ == pytest.approx(model.score(X))
    assert_allclose(model.predict_proba(X), softmax(joint, axis=1), atol=1e-9)
    assert (model.predict(X) == joint.argmax(1)).all()
    assert (np.diff(model.history_) >= 0).all()
    assert (np.diff(model.weights_) <= 0).all()
    assert (
        np.ptp(model.noise_variance_, axis={"shared": 0, "isotropic": 1}.get(noise)).max() < 1e-12
        or noise == "per_cluster"
    )
    filled, deviation = model.impute(X, return_std=True)
    for row in np.flatnonzero(np.isnan(X).any(1))[:10]:
        means, spreads = np.transpose(
            [dense_conditional(X[row], *pair) for pair in zip(model.means_, covariances, strict=True)],
            (1, 0, 2),
        )
        share, gap = softmax(joint[row]), np.isnan(X[row])
        assert_allclose(filled[row, gap], share @ means)
        assert_allclose(deviation[row, gap] ** 2, share @ (spreads**2 + means**2) - (share @ means) ** 2)


def test_one_cluster_is_factor_analysis():
    X = linear(500, 20)
    mixture, fa = Mixture(1, 3).fit(X), sfa.FactorAnalysis(3).fit(X)
    assert_allclose(mixture.components_[0], fa.components_, atol=1e-3)
    assert mixture.bic(X) == pytest.approx(fa.bic(X))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_sorted_clusters_are_found_in_few_passes(seed):
    X, labels = clustered(60_000, 128, 8, 6, seed)
    model = Mixture(8, 6, random_state=seed).fit(X.astype(np.float32))
    assert model.n_passes_ <= 10
    assert adjusted_rand_score(labels[::10], model.predict(X[::10])) >= 0.99


def test_gaps_and_any_chunking():
    X, labels = clustered(9000, 64, 3, 6)
    array, reads = counted(hide(X, 0.2), (2000, 20))
    model = Mixture(3, 6).fit(array)
    assert model.n_passes_ == reads()
    assert isinstance(model.predict(array), da.Array)
    assert adjusted_rand_score(labels, model.predict(array).compute()) >= 0.95
    assert_allclose(Mixture(3, 6).fit(hide(X, 0.2)).means_, model.means_, atol=1e-6)


@pytest.mark.parametrize(
    ("noise", "code", "least", "from_classes"),
    [
        ("shared", "UCU", -5305.2, -5284.4),
        ("per_cluster", "UUU", -5104.0, -5085.0),
        ("isotropic", "UUC", -5538.8, -5538.8),
    ],
)
def test_wine(shared, noise, code, least, from_classes):
    wine = pd.read_csv(shared / "mixture/wine27.csv")
    X = (wine.iloc[:, 1:] - wine.iloc[:, 1:].mean()) / wine.iloc[:, 1:].std()
    model = Mixture(3, 2, noise=noise).fit(X)
    assert model.score(X) * 178 >= least
    assert np.bincount(model.predict(X), minlength=3).min() >= 10
    assert (
        model.n_parameters_
        == json.loads((shared / "mixture/mfa_reference.json").read_text())["cases"][f"wine_{code}"]["n_parameters"]
    )
    assert Mixture(3, 2, noise=noise, init=wine["Type"]).fit(X).score(X) * 178 >= from_classes


def test_beats_one_plane_on_a_swiss_roll():
    train, test = np.split(make_swiss_roll(2000, noise=0.3, random_state=0)[0], 2)
    with pytest.warns(UserWarning, match="identify|Heywood"):
        fa = sfa.FactorAnalysis(2).fit(train)
    mixture = Mixture(10, 2, n_init=2).fit(train)
    assert mixture.score(test) > fa.score(test) + 1
    assert mixture.reconstruction_error(test) < fa.reconstruction_error(test) / 3


def test_scores_round_trip_through_their_clusters():
    X = np.r_[clustered(400, 10, 2, 2, spread=5)[0], np.full((1, 10), np.nan)]
    model = Mixture(2, 2).fit(X)
    assert model.predict(X)[-1] == -1
    for data in (X, da.from_array(X, (90, 10))):
        assert_allclose(
            model.inverse_transform(model.transform(data), model.predict(data)),
            model.reconstruct(X),
            atol=1e-8,
        )
    with pytest.raises(ValueError, match="clusters="):
        model.inverse_transform(np.zeros((1, 2)))
    assert_allclose(model.sample(100_000).mean(0), model.weights_ @ model.means_, atol=0.1)
    again = Mixture(2, 2, init=model, standardize=True).fit(X)
    assert again.history_[0] == pytest.approx(model.log_likelihood_)


def test_weights_equal_repeated_rows_from_the_same_start():
    (X, labels), weights = clustered(300, 10, 2, 2, spread=2), np.arange(300) % 3
    expected = Mixture(2, 2, init=labels.repeat(weights)).fit(X.repeat(weights, axis=0))
    assert_allclose(
        Mixture(2, 2, init=labels).fit(X, sample_weight=weights).components_, expected.components_, atol=1e-6
    )


def awkward():
    X, labels = clustered(300, 6, 3, 1, spread=3)
    return {
        "duplicated": X[::30].repeat(30, axis=0),
        "one-hot": np.c_[X, np.eye(3)[labels]],
        "constant within a cluster": np.c_[X, np.where(labels, X[:, 0] ** 2, 0)],
        "outlier": np.r_[X, np.full((1, 6), 1e6)],
        "large mean": (X + 1e5).astype(np.float32),
        "as many rows as clusters": X[:3],
    }


@pytest.mark.filterwarnings("ignore:Cluster")
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("name", awkward())
def test_awkward_data_gives_finite_results(name, noise):
    X = awkward()[name]
    model = Mixture(3, 1, noise=noise, n_init=3).fit(X)
    assert (model.noise_variance_ > 0).all()
    assert all(
        np.isfinite(values).all()
        for values in (
            model.components_,
            model.score_samples(X),
            model.predict_proba(X),
            model.reconstruct(X),
        )
    )
    assert model.score(X) == pytest.approx(model.log_likelihood_, abs=1e-4)


def test_bad_starts():
    X = clustered(90, 6, 3, 1, spread=3)[0]
    with pytest.raises(ValueError, match="2 distinct rows"):
        Mixture(3).fit(X[:2].repeat(20, axis=0))
    for init, complaint in [
        (np.zeros(5), "one value for each row"),
        (np.arange(90) % 2, "2 different labels"),
        (Mixture(2).fit(X), "3 clusters"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            Mixture(3, init=init).fit(X)
    with pytest.warns(UserWarning, match="emptied"):
        Mixture(2, init=Mixture(2).fit(np.r_[X, X + 1000])).fit(X)


def test_far_clusters_keep_their_noise_a_collapse_is_warned_of_and_clones_keep_their_start():
    X = np.r_[linear(200, 6, 1), linear(200, 6, 1, seed=1) + 1e4]
    with pytest.warns(UserWarning, match="Heywood"):
        Mixture(2).fit(np.c_[X[:200], X[:200, 0]])
    model = Mixture(2).fit(X)
    assert model.noise_variance_.max() < 0.6
    assert clone(Mixture(2, init=model)).init is model


def test_a_thousand_clusters_are_planned_in_a_few_times_their_size():
    stored = zarr.create_array({}, shape=(10**6, 12_288), chunks=(1000, 12_288), dtype="f4")
    with dask.config.set({"scalable_fa.memory": "8GiB", "scalable_fa.scratch": 0}):
        for data in (stored, da.from_zarr(stored)):
            assert sfa.plan(Mixture(1000, 10), data).budget_bytes == 8 * 2**30


@pytest.mark.parametrize("lazy", [False, True])
def test_with_no_room_for_trials_or_past_steps_the_clusters_are_still_found(lazy, small_blocks, monkeypatch, tmp_path):
    X, labels = clustered(300, 8, 3, 1, spread=4)
    data = da.from_array(X, (40, 8)) if lazy else X
    expected = Mixture(3, 1).fit(X)
    monkeypatch.setattr(solver, "EFFORTS", solver.EFFORTS[-1:])
    for module in (schedule, graphs):
        monkeypatch.setattr(module, "SERIAL_FROM", 0)
    peak = schedule._peak
    monkeypatch.setattr(
        schedule, "_peak", lambda *given: peak(*given) if given[2].serial or not given[1][-1].statistic else 2**62
    )
    for _ in range(2):  # the second time, from the checkpoint
        with pytest.warns(UserWarning, match="no room to try several starts"):
            model = Mixture(3, 1).fit(data, checkpoint=tmp_path / "saved")
        assert model.log_likelihood_ == pytest.approx(expected.log_likelihood_, abs=1e-4)
    assert adjusted_rand_score(labels, model.predict(X)) > 0.99


MEASURE = """
import json, re, sys, dask, scalable_fa as sfa
with dask.config.set({"scalable_fa.memory": sys.argv[2]}):
    model = sfa.MixtureOfFactorAnalyzers(150, 10, max_iter=3)
    planned = sfa.plan(model, sys.argv[1]).peak_bytes
    model.fit(sys.argv[1]).save(sys.argv[1] + ".model")  # which calibrates it
print(json.dumps([planned, 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_mixtures_measured_peak_is_a_few_times_its_parameters(tmp_path):
    generator = np.random.default_rng(0)
    X = generator.standard_normal((1800, 6144), "f4") + np.tile(generator.standard_normal((150, 6144), "f4"), (12, 1))
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(100, 6144), compressors=None)
    limit = BASELINE + 7 * 150 * 12 * 6144 * 8
    command = [sys.executable, "-c", MEASURE, str(tmp_path / "x.zarr"), str(limit)]
    planned, peak = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert peak <= min(planned, limit)
