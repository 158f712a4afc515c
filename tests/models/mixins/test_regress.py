import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.sparse
import scipy.stats
import xarray as xr

import scalable_fa as sfa
from scalable_fa.algebra.statistics.regression_maps import size_for_correlation
from tests import planted


def red(shape, memory, seed):
    noise = np.random.default_rng(seed).normal(size=(shape[0] + 100, *shape[1:]))
    return scipy.signal.lfilter([1], [1, -memory], noise, axis=0)[100:]


X = red((200, 6), 0.6, 0) * [4, 3, 1, 1, 1, 1]
Y = red((200, 8), 0.7, 1) + 0.2 * X[:, :1]
TIME = xr.date_range("2000", periods=200, freq="MS")


def assert_like_pairwise_fits(found, scores, other, tol=1e-9):
    scores = scores / np.nanstd(scores, axis=0, ddof=1)
    for component, feature in np.ndindex(found.slope.shape):
        both = ~np.isnan(scores[:, component] + other[:, feature])
        line = scipy.stats.linregress(scores[both, component], other[both, feature].astype(float))
        assert found.slope.values[component, feature] == pytest.approx(line.slope, abs=tol)
        assert found.correlation.values[component, feature] == pytest.approx(line.rvalue, abs=tol)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [sfa.PCA(2), sfa.PPCA(2), sfa.FactorAnalysis(1), sfa.ICA(2)], ids=repr)
def test_equals_least_squares(model):
    assert_like_pairwise_fits(model.fit(X).regress(X, Y), model.transform(X), Y)


def test_on_its_own_data_it_gives_the_patterns():
    model = sfa.PCA(2).fit(X)
    np.testing.assert_allclose(model.regress(X, X).slope, model.patterns("regression"), atol=1e-12)


@pytest.mark.parametrize("chunks", [(1, 8), (7, 3), (200, 1)])
def test_gaps_large_means_and_chunks(chunks, small_blocks):
    model = sfa.PCA(2).fit(X)
    gappy = planted.hide(X, 0.05)
    gappy[[3, 50]] = np.nan
    other = planted.hide(Y + 1e5, 0.2, 1).astype(np.float32)
    other[:120, 2] = np.nan
    found = model.regress(gappy, da.from_array(other, chunks))
    assert_like_pairwise_fits(found, model.transform(gappy), other)
    xr.testing.assert_allclose(found, model.regress(gappy, other.astype(float) - 1e5), rtol=1e-8)


def test_masked_constant_and_sparse_features():
    model = sfa.PCA(2).fit(X)
    other = Y.copy()
    other[:, 0] = np.nan
    other[:, 1] = 0.1
    other[2:, 2] = np.nan
    found = model.regress(X, other)
    assert found.isel(feature=[0, 2]).to_dataarray().isnull().all()
    assert found.isel(feature=1, component=0).to_dataarray().values.tolist() == [0, 0, 1]
    thinned = np.where(Y > 1, Y, 0)
    xr.testing.assert_allclose(model.regress(X, scipy.sparse.csr_array(thinned)), model.regress(X, thinned))


@pytest.mark.parametrize("chunks", [{}, {"time": 7}, {"time": 1, "member": 3}])
def test_memory_is_measured_along_time_in_each_member(chunks, small_blocks):
    first = xr.DataArray(red((30, 4, 6), 0.8, 0), dims=("time", "member", "x"))
    second = xr.DataArray(red((30, 4, 5), 0.8, 1), dims=("time", "member", "y"))
    model = sfa.PCA(2, dim=["time", "member"]).fit(first)
    found = model.regress(first, second.transpose("y", "member", "time").chunk(chunks))
    r1, r2 = (
        1 - (np.diff(series, axis=0) ** 2).mean((0, 1)) / 2 / series.var((0, 1), ddof=1)
        for series in (model.transform(first).values, second.values)
    )
    together = 116 / 119
    size = 120 / (1 + together * (120 / together / size_for_correlation(120 / together, r1[:, None], r2) - 1))
    t = np.abs(found.correlation) * np.sqrt((size - 2) / (1 - found.correlation**2))
    np.testing.assert_allclose(found.p_value, 2 * scipy.stats.t.sf(t, size - 2), rtol=1e-8)


@pytest.mark.parametrize(("rows", "memory", "gaps"), [(30, 0, 0), (40, 0.7, 0), (300, 0.9, 0), (200, 0.8, 0.3)])
def test_rejects_one_in_twenty_on_red_noise(rows, memory, gaps):
    rejected = []
    for seed in range(15):
        first = red((rows, 1), memory, seed)
        other = planted.hide(red((rows, 300), memory, 100 + seed), gaps, seed)
        rejected.append(sfa.PCA(1).fit(first).regress(first, other).p_value < 0.05)
    assert 0.03 < np.mean(rejected) < 0.07


def test_samples_are_matched_by_label_and_maps_are_labelled():
    first = xr.DataArray(X, {"time": TIME}, ("time", "x"))
    attrs = {"units": "mm", "long_name": "rain", "standard_name": "precipitation_amount"}
    rain = xr.DataArray(Y.reshape(200, 2, 4), {"time": TIME, "lat": [0, 10]}, ("time", "lat", "lon"), attrs=attrs)
    model = sfa.PCA(2).fit(first)
    with pytest.warns(UserWarning, match="share only 150"):
        found = model.regress(first, rain[:49:-1].to_dataset(name="rain"))
    xr.testing.assert_allclose(found, model.regress(first[50:], rain[50:]))
    assert found.slope.dims == ("component", "lat", "lon")
    assert found.slope.attrs == {"units": "mm", "long_name": "change in rain for one deviation of the score"}
    assert found.p_value.units == "1"
    both = model.regress(first, xr.Dataset({"rain": rain, "index": rain.mean(["lat", "lon"])}))
    assert both.p_value_rain.ndim == 3
    series = pd.Series(Y.mean(1), TIME)[::-1]
    np.testing.assert_allclose(model.regress(pd.DataFrame(X, TIME), series).slope[:, 0], both.slope_index)


def test_anomalies_of_the_other_field():
    seasons = 9 * np.cos(np.outer(TIME.month, np.arange(8)))
    first = xr.DataArray(X + seasons[:, :6], {"time": TIME}, ("time", "x"))
    other = planted.hide(Y + seasons + np.arange(200)[:, None] / 20, 0.1)
    other[:, 7] = -1.8
    model = sfa.PCA(2, climatology="month", detrend=True).fit(first)
    with pytest.warns(UserWarning, match="share only 180"):
        found = model.regress(first, xr.DataArray(other, {"time": TIME}, ("time", "y"))[20:], anomalies=True)
    design = np.c_[TIME.month.values[:, None] == np.arange(1, 13), (TIME - TIME[0]).days][20:]
    by_hand = other[20:, :7].copy()
    for column in by_hand.T:
        seen = ~np.isnan(column)
        column -= design @ np.linalg.lstsq(design[seen], column[seen])[0]
    assert_like_pairwise_fits(found.isel(y=slice(7)), model.transform(first).values[20:], by_hand)
    assert found.isel(y=7, component=0).to_dataarray().values.tolist() == [0, 0, 1]


def test_each_input_is_read_once():
    first, first_reads = planted.counted(X, (30, 6))
    second, second_reads = planted.counted(Y, (45, 4))
    sfa.PCA(2).fit(X).regress(first, second)
    assert (first_reads(), second_reads()) == (1, 1)


def test_refusals():
    model = sfa.PCA(2).fit(X)
    with pytest.raises(ValueError, match="no labels to match"):
        model.regress(X, Y[1:])
    with pytest.raises(ValueError, match="needs 3 samples"):
        model.regress(X[:2], Y[:2])
    with pytest.raises(ValueError, match="no climatology"):
        model.regress(X, Y, anomalies=True)
    with pytest.raises(ValueError, match="infinity"):
        model.regress(X, np.where(Y > 3, np.inf, Y))


def test_long_red_series_have_the_textbook_effective_size():
    assert size_for_correlation(1e6, 0.5, 0.8) == pytest.approx(1e6 * (1 - 0.4) / (1 + 0.4), rel=1e-4)


@pytest.mark.parametrize("chunks", [(1, 50), (37, 9)])
def test_a_slow_signal_under_noise_counts_at_all_lags(chunks, small_blocks):
    first, other = (red((300, width), 0.97, width) / 4 + red((300, width), 0, width + 1) for width in (1, 100))
    other = planted.hide(other, 0.1)
    model = sfa.PCA(1).fit(first)
    found = model.regress(first, da.from_array(other, chunks))
    xr.testing.assert_allclose(found, model.regress(first, other), rtol=1e-8)
    assert (found.p_value < 0.05).mean() < 0.09
