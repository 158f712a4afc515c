from dataclasses import replace
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.sparse
import xarray as xr
from sklearn.base import clone

import scalable_fa as sfa
from scalable_fa.algebra.rotation import methods
from scalable_fa.algebra.statistics.bootstrap import Draws, Tails, share_quantiles
from scalable_fa.operations import resamples
from scalable_fa.operations.bootstrap import MOST_GROUPS, bootstrap
from scalable_fa.solvers import bootstrap as resampling
from tests import planted

TALL = planted.linear(300, 9, 2)
WIDE = planted.linear(40, 70, 2, seed=1)
FEW = 4


def by_hand(model, X, block=1, weights=None):
    """The intervals from a whole fit to each of the same resamples, aligned by `align_to`."""
    runs = -(-len(X) // block)
    groups = min(runs, MOST_GROUPS) if len(X) >= X.shape[1] else runs
    draws = Draws.of((len(X),), 0, block, groups, FEW, np.random.default_rng(0))
    fits = [
        clone(model).fit(X, sample_weight=draws.weights(number, np.arange(len(X)), weights)).align_to(model)
        for number in range(1, FEW + 1)
    ]
    tails = Tails(np.nan_to_num(model.components_), FEW)
    for fit in fits:
        tails.add(np.nan_to_num(fit.components_))
    ratios = np.array([fit.explained_variance_ratio_ for fit in fits])
    return share_quantiles(model.explained_variance_ratio_, ratios, groups), tails.quantiles(groups)


def assert_like_refits(model, X, block=1, weights=None, given=None, tol=1e-5):
    model.fit(X, sample_weight=weights)
    found = bootstrap(model, X if given is None else given, FEW, block, sample_weight=weights)
    ratios, components = by_hand(model, X, block, weights)
    np.testing.assert_allclose(found.explained_variance_ratio, ratios, atol=tol)
    np.testing.assert_allclose(np.nan_to_num(found.components), components, atol=tol * np.abs(components).max())
    assert (np.isnan(found.components) == np.isnan(model.components_)).all()


def masked(X):
    X = X.copy()
    X[:, 2] = np.nan
    X[:, 4] = 3.3
    X[5] = np.nan
    return X


@pytest.mark.filterwarnings("ignore:Heywood")
@pytest.mark.parametrize("X", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize(
    "model",
    [
        sfa.PCA(2),
        sfa.PCA(2, center=False),
        sfa.PCA(2, standardize=True),
        sfa.PCA(2, rotation="varimax"),
        sfa.PPCA(2, rotation="oblimin"),
        sfa.FactorAnalysis(2, n_init=1, tol=1e-11),
    ],
    ids=repr,
)
def test_equals_a_fit_to_each_resample(model, X):
    assert_like_refits(clone(model), X, tol=1e-3 if isinstance(model, sfa.FactorAnalysis) else 1e-5)


@pytest.mark.parametrize("X", [TALL, WIDE], ids=["tall", "wide"])
def test_masks_weights_runs_and_chunks(X, small_blocks):
    rng = np.random.default_rng(0)
    X = masked(X) + 1e4
    model = sfa.PCA(2, feature_weights=np.r_[0, rng.uniform(0.5, 2, X.shape[1] - 1)])
    weights = rng.choice([0, 0.5, 1, 4], len(X))
    assert_like_refits(model, X, 1, weights, da.from_array(X, (17, 5)))
    assert_like_refits(model, X, 3, weights)


@pytest.mark.parametrize("X", [TALL, WIDE], ids=["tall", "wide"])
def test_sparse_rows_and_dropped_ones(X):
    thinned = np.where(X > 1, X, 0)
    assert_like_refits(sfa.PCA(2), thinned, given=scipy.sparse.csr_array(thinned))
    X = X.copy()
    X[::9, 1] = np.nan
    assert_like_refits(sfa.PPCA(2, missing="drop_rows"), X)


def test_gaps_are_marginalised_in_each_resample():
    assert_like_refits(sfa.PPCA(2, tol=1e-11, n_init=1), planted.hide(TALL, 0.1), tol=1e-3)


def test_a_search_in_batches_equals_whole_decompositions(monkeypatch):
    monkeypatch.setattr(resampling, "DENSE_TO", 0)
    monkeypatch.setattr(resampling, "MOST_BATCH_BYTES", 9000)
    assert_like_refits(sfa.PCA(2), planted.linear(150, 260, 2), tol=1e-4)


@pytest.mark.parametrize("X", [TALL, WIDE], ids=["tall", "wide"])
def test_float32_products_keep_their_digits_beside_large_means(X, monkeypatch):
    X = (X + 3000).astype(np.float32)
    model = sfa.PCA(2).fit(X)
    expected = bootstrap(model, X, FEW)
    monkeypatch.setattr("scalable_fa.solvers.plan.precision._is_large_float32", lambda *_: True)
    found = bootstrap(model, X, FEW)
    assert not found.equals(expected)
    xr.testing.assert_allclose(found, expected, atol=1e-5)


def test_tall_data_is_read_once():
    array, reads = planted.counted(TALL, (50, 9))
    bootstrap(sfa.PCA(2).fit(TALL), array, 10)
    assert reads() == 1


def test_a_small_budget_changes_only_the_time(monkeypatch):
    X = planted.linear(400, 300, 2)
    model = sfa.PCA(2, standardize=True).fit(X)
    monkeypatch.setattr(resamples, "QUICK_REFITS_TO", 0)
    monkeypatch.setattr(resamples, "WEIGHTS_A_CHUNK", 150)
    weights = np.ones(400)
    with dask.config.set({"scalable_fa.memory": "400MiB"}), pytest.warns(UserWarning, match="budget is too small"):
        slow = bootstrap(model, da.from_array(X, 100), 2, sample_weight=weights)
    xr.testing.assert_allclose(slow, bootstrap(model, X, 2), atol=1e-7)


def test_tails_give_the_percentiles_about_the_estimate():
    rng = np.random.default_rng(0)
    estimate = rng.normal(size=(2, 5)) * 1e-50
    drawn = estimate + rng.exponential(size=(200, 2, 5)) * 1e-51
    tails = Tails(estimate, 200)
    for resample in drawn:
        tails.add(resample)
    expected = estimate + np.quantile(drawn - drawn.mean(0), [0.025, 0.975], axis=0, method="weibull")
    np.testing.assert_allclose(tails.quantiles(10**9)[[0, 2]], expected, rtol=1e-5)


def test_intervals_cover_planted_truth_in_wide_data():
    rng = np.random.default_rng(0)
    axis = np.linalg.qr(rng.normal(size=(400, 1)))[0][:, 0]
    shares, entries = [], []
    for _ in range(20):
        X = rng.normal(size=(50, 400)) + rng.normal(size=(50, 1)) * 5 * axis
        model = sfa.PCA(1).fit(X)
        found = bootstrap(model, X, 39)
        low, _, high = found.explained_variance_ratio.values[:, 0]
        shares.append(low <= 26 / 425 <= high)
        low, _, high = found.components.values[:, 0]
        truth = axis * np.sign(axis @ model.components_[0])
        entries.append((low <= truth) & (truth <= high))
    assert np.mean(shares) > 0.8
    assert 0.88 < np.mean(entries) < 0.99


def width(found):
    return float(found.explained_variance_ratio[2, 0] - found.explained_variance_ratio[0, 0])


def test_a_weight_counts_as_repeated_rows():
    model = sfa.PCA(1).fit(TALL)
    weighted = bootstrap(model, TALL, 100, sample_weight=np.full(300, 9))
    assert 0.7 < width(weighted) / width(bootstrap(model, TALL.repeat(9, axis=0), 100)) < 1.4


def test_runs_follow_time_and_results_are_labelled():
    values = TALL[:120].repeat(9, axis=0).reshape(4, 270, 3, 3)
    coords = {"time": xr.date_range("2000", periods=270), "lat": [0, 20, 40]}
    data = xr.Dataset({"sst": (("member", "time", "lat", "lon"), values)}, coords).transpose("time", ...)
    model = sfa.PCA(1, dim=["time", "member"], feature_weights="coslat").fit(data).flip([0])
    found = bootstrap(model, data, 100, block=9)
    assert found.components.dims == ("quantile", "component", "lat", "lon")
    assert list(found["quantile"].values) == [0.025, 0.5, 0.975]
    np.testing.assert_allclose(found.components.sel(quantile=0.5), model.patterns().sst, atol=1e-9)
    assert 2 < width(found) / width(bootstrap(model, data, 100, block=1)) < 5


@pytest.mark.parametrize("X", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize("standardize", [False, True])
def test_features_in_another_order_are_matched(X, standardize):
    data = xr.DataArray(X, {"x": np.arange(X.shape[1])}, ("time", "x"))
    model = sfa.PCA(2, standardize=standardize, feature_weights=np.linspace(1, 2, X.shape[1])).fit(data)
    xr.testing.assert_allclose(
        bootstrap(model, data.roll(x=3, roll_coords=True), FEW), bootstrap(model, data, FEW), atol=1e-6
    )


def test_anomalies_are_resampled():
    time = xr.date_range("2000", periods=40, freq="MS")
    for X in (TALL[:40], WIDE):
        data = xr.DataArray(X, {"time": time}, ("time", "x"))
        data = data + 20 * np.cos(np.outer(time.month, np.arange(X.shape[1])))
        anomalies = data.groupby("time.month") - data.groupby("time.month").mean()
        for standardize in (False, True):
            found = bootstrap(sfa.PCA(2, climatology="month", standardize=standardize).fit(data), data, FEW)
            expected = bootstrap(sfa.PCA(2, standardize=standardize).fit(anomalies), anomalies, FEW)
            np.testing.assert_allclose(found.components, expected.components, atol=1e-6)


def test_each_variable_has_its_own_components():
    data = xr.Dataset({"u": (("time", "x"), TALL[:, :4]), "v": (("time", "y"), TALL[:, 4:])})
    found = bootstrap(sfa.PCA(2).fit(data), data, FEW)
    expected = bootstrap(sfa.PCA(2).fit(TALL), TALL, FEW).components
    np.testing.assert_allclose(found.components_v, expected[..., 4:], atol=1e-9)


def test_kept_components():
    model = sfa.PCA(4).fit(TALL)
    expected = bootstrap(sfa.PCA(2).fit(TALL), TALL, FEW)
    xr.testing.assert_allclose(bootstrap(model.keep(2), TALL, FEW), expected, atol=1e-7)
    with pytest.raises(ValueError, match="bootstrap the whole model"):
        bootstrap(model.keep([0, 2]), TALL, FEW)


def test_refusals():
    model = sfa.PCA(2).fit(TALL)
    with pytest.raises(TypeError, match="not ICA"):
        bootstrap(sfa.ICA(2), TALL)
    with pytest.raises(TypeError, match="no rows"):
        bootstrap(model, sfa.summarize(TALL))
    with pytest.raises(ValueError, match="too few to resample"):
        bootstrap(model, TALL, block=150)
    with pytest.raises(ValueError, match="block must be"):
        bootstrap(model, TALL, block=0)
    with pytest.raises(ValueError, match="does not give this model's components"):
        bootstrap(model, planted.linear(300, 9, 2, seed=5))
    with pytest.raises(ValueError, match="X has gaps"):
        bootstrap(model, planted.hide(TALL, 0.1))
    with pytest.raises(ValueError, match="Fit fewer components"):
        bootstrap(sfa.PCA().fit(WIDE), WIDE, FEW)
    with pytest.warns(UserWarning, match="other shares"):
        bootstrap(model, TALL[:150], FEW)


def test_the_block_follows_the_memory_of_the_rows():
    assert bootstrap(sfa.PCA(1).fit(TALL), TALL, FEW).block == 1
    slow = scipy.signal.lfilter([1], [1, -0.8], TALL, axis=0)
    model = sfa.PCA(1).fit(slow)
    found = bootstrap(model, slow, 50)
    assert 1.5 < width(found) / width(bootstrap(model, slow, 50, block=1)) < 4
    model.memory_ = {}  # as in a model of an earlier release
    xr.testing.assert_allclose(bootstrap(model, slow, 50), found)


def test_rotated_modes_have_possible_shares():
    generator = np.random.default_rng(3)
    axes = np.linalg.qr(scipy.ndimage.gaussian_filter1d(generator.normal(size=(4, 30)), 2).T)[0].T
    X = generator.normal(size=(40, 4)) * [3, 1.5, 1.2, 1] @ axes + 0.05 * generator.normal(size=(40, 30))
    plain, rotated = (bootstrap(sfa.PCA(4, rotation=name).fit(X), X, 40) for name in (None, "varimax"))
    assert rotated.explained_variance_ratio.min() > 0.5 * plain.explained_variance_ratio.min() > 0


@pytest.mark.parametrize("name", ["geomin", "promax", "target"])
def test_one_search_from_random_starts_serves_every_resample(name, monkeypatch):
    generator = np.random.default_rng(0)
    pattern = np.kron(np.eye(3), np.ones(4))
    X = generator.normal(size=(300, 3)) @ (0.2 + np.eye(3)) @ pattern + generator.normal(size=(300, 12))
    monkeypatch.setitem(methods.ROTATIONS, name, replace(methods.ROTATIONS[name], starts=3))
    model = sfa.PCA(3).fit(X).rotate(name, target=np.where(pattern.T, np.nan, 0) if name == "target" else None)
    with mock.patch.object(methods, "_search", wraps=methods._search) as search:
        found = bootstrap(model, X, FEW)
    assert search.call_count == 1
    find = methods.find_rotation
    monkeypatch.setitem(bootstrap.__globals__, "find_rotation", lambda loadings, aim, *_: find(loadings, aim))
    xr.testing.assert_allclose(found, bootstrap(model, X, FEW), atol=1e-8)
