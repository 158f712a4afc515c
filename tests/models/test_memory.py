"""The rows' memory: its estimate on every route, and the sizes, folds and tests that use it."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from scipy.signal import lfilter
from sklearn.datasets import load_iris, load_wine
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

import scalable_fa as sfa
from scalable_fa.algebra.statistics.autocorrelation import autocorrelation, block_length, effective_length

INFLATION = 1.64 / 0.36  # of a covariance, at a lag-1 correlation of 0.8


def red(rows, width, lag_1=0.8, seed=0):
    shocks = np.random.default_rng(seed).normal(size=(rows + 2000, width))
    return lfilter([np.sqrt(1 - lag_1**2)], [1, -lag_1], shocks, axis=0)[2000:]


def monthly(values, dims=("time", "x")):
    return xr.DataArray(values, {"time": xr.date_range("2000", periods=len(values), freq="MS")}, dims)


def test_effective_lengths_of_series_follow_theory():
    series = np.c_[red(20_000, 1), red(20_000, 1, 0, seed=1), np.ones(20_000)]
    np.testing.assert_allclose(effective_length(series), [20_000 / 9, 20_000, 20_000], rtol=0.2)
    np.testing.assert_allclose(effective_length(series, series)[0], 20_000 / INFLATION, rtol=0.1)
    assert [block_length(curve, 20_000) > 1 for curve in autocorrelation(series).T] == [True, False, False]


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram", "krylov"])
def test_the_estimate_is_that_of_theory_on_every_route_and_chunking(solver):
    X = red(300, 40)
    expected = sfa.PCA(2).fit(X)
    assert expected.n_effective_ == pytest.approx(300 / INFLATION, rel=0.15)
    np.testing.assert_allclose(expected.autocorrelation_[:4], 0.8 ** np.arange(4), atol=0.05)
    for data in (da.from_array(X, (37, 11)), scipy.sparse.csr_array(X)):
        assert sfa.PCA(2, solver=solver).fit(data).n_effective_ == pytest.approx(expected.n_effective_)


def test_gaps_do_not_hide_memory():
    X = np.where(np.random.default_rng(1).random((600, 10)) < 0.3, np.nan, red(600, 10))
    assert sfa.PCA(1, missing="mean").fit(X).n_effective_ == pytest.approx(600 / INFLATION, rel=0.2)


def test_memory_that_outlasts_the_runs_of_a_long_record_is_counted():
    assert sfa.PCA(1).fit(red(200_000, 4, 0.998)).n_effective_ == pytest.approx(200_000 / 500, rel=0.3)


@pytest.mark.parametrize("dim", [["time", "member"], ["member", "time"]])
@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_members_are_series_of_anomalies_in_either_order(dim, solver):
    cycle = 9 * np.cos(np.arange(120) * np.pi / 6)[:, None, None]
    data = monthly(red(120, 40).reshape(120, 4, 10) + cycle, ("time", "member", "x"))
    model = sfa.PCA(2, dim=dim, climatology="month", solver=solver).fit(data)
    assert model.n_effective_ == pytest.approx(480 / INFLATION, rel=0.2)


def test_a_slow_signal_under_noise_is_told_from_the_noise():
    model = sfa.PCA(2).fit(red(800, 1, 0.95) * np.full(20, 0.6) + red(800, 20, 0, seed=1))
    slow, white = model._effective_sizes()
    assert slow < 100 and white > 600 and model.n_effective_ < 800
    assert model._memory().inflation("noise") < 1.05


@pytest.mark.parametrize("load", [load_iris, load_wine])
def test_a_sorted_table_has_no_memory(load):
    X = load().data
    standardized = (X - X.mean(axis=0)) / X.std(axis=0)
    for order in (np.arange(len(X)), np.argsort(X[:, 0]), np.argsort(standardized.sum(axis=1))):
        assert sfa.PCA(2).fit(X[order]).n_effective_ == len(X)


@pytest.mark.parametrize("climatology", [None, "month"])
def test_memory_goes_through_saving_and_partial_fit(tmp_path, climatology):
    data = monthly(red(960, 12))
    first = sfa.PCA(2, climatology=climatology).fit(data[:480])
    first.save(tmp_path / "model.zarr")
    loaded = sfa.load(tmp_path / "model.zarr")
    assert loaded.n_effective_ == first.n_effective_ and loaded._memory() == first._memory()
    assert loaded.partial_fit(data[480:]).n_effective_ == pytest.approx(960 / INFLATION, rel=0.15)


def test_summaries_add_their_memory():
    X = red(1000, 12)
    total = sfa.summarize(X[:500]) + sfa.summarize(X[500:])
    assert sfa.PCA(2).fit(total).n_effective_ == pytest.approx(1000 / INFLATION, rel=0.15)


def test_weights_that_are_not_whole_count_as_kishs_number():
    X = red(400, 1, 0) + red(400, 6, 0, seed=1)
    weights = np.random.default_rng(2).uniform(0.5, 1.5, 400)
    small, large = (sfa.FactorAnalysis(1).fit(X, sample_weight=weights * scale) for scale in (1, 1000))
    assert large.n_effective_ == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert large.chi_square_ == pytest.approx(small.chi_square_)
    assert sfa.FactorAnalysis(1).fit(X, sample_weight=np.full(400, 3)).n_effective_ == 1200


def test_a_test_that_rests_on_the_estimate_gives_no_p_value():
    model = sfa.FactorAnalysis(1).fit(red(1000, 1) + red(1000, 12, seed=1))
    assert np.isnan(model.p_value_) and model.chi_square_ < 2 * model.dof_


@pytest.mark.parametrize("rule", ["minka", "bic", "parallel", "scree"])
def test_rules_keep_the_modes_and_not_the_red_noise(rule):
    axes = np.linalg.qr(red(100, 3, 0, seed=2))[0].T
    assert sfa.PCA(rule).fit(8 * red(400, 3) @ axes + red(400, 100, seed=1)).n_components_ == 3


def held_out(data, folds, model=None):
    return sfa.select(model or sfa.PPCA(), data, "cv", folds=folds, n_components=[1]).table.cv[0]


def test_every_form_of_folds_holds_out_the_same_rows():
    data = monthly(red(48, 5)).assign_coords(site=("time", np.repeat(list("abcd"), 12)))
    X = data.values
    expected = np.mean([sfa.PPCA(1).fit(X[train]).score(X[test]) for train, test in KFold(4).split(X)])
    for folds in (4, KFold(4), "site", "time.year", data.site, data.site.values, list(data.site.values)):
        assert held_out(data, folds) == pytest.approx(expected)
    frame = pd.DataFrame(X, pd.Index(data.site.values, name="site"))
    assert held_out(frame, "site") == pytest.approx(expected)
    assert held_out(data, 4, sfa.PPCA(solver="gram")) == pytest.approx(expected)


def test_a_splitter_need_not_use_every_row():
    X = red(60, 5)
    expected = np.mean([sfa.PPCA(1).fit(X[train]).score(X[test]) for train, test in TimeSeriesSplit(3).split(X)])
    assert held_out(X, TimeSeriesSplit(3)) == pytest.approx(expected)


def test_a_fold_within_an_outage_is_passed_over():
    X = red(200, 5)
    X[:50] = np.nan
    assert held_out(X, 4) == pytest.approx(held_out(X[50:], 3))


@pytest.mark.parametrize(
    ("folds", "message"), [("site", "no coordinate"), (GroupKFold(2), "each row's group"), ([0] * 60, "at least 2")]
)
def test_folds_that_cannot_be_made_are_refused(folds, message):
    with pytest.raises(ValueError, match=message):
        held_out(red(60, 5), folds)


def test_a_models_own_criteria_are_those_of_select():
    X = red(400, 12) + 3 * red(400, 1, seed=1)
    table = sfa.select(sfa.PPCA(), X, n_components=[1, 6]).table
    models = [sfa.PPCA(count).fit(X) for count in (1, 6)]
    np.testing.assert_allclose([model.bic(X) for model in models], table["bic"])
    np.testing.assert_allclose([model.aic(X) for model in models], table["aic"])
    found = models[0].likelihood(X)
    assert found.worth < 0.5
    assert found.total == pytest.approx(models[0].score_samples(X).sum())
