"""Two fields that are stamped differently, or a lag apart, and the second as the first predicts it."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa

N = 96
MONTHS = xr.date_range("2000", periods=N, freq="MS")
MIDDLES = MONTHS + pd.to_timedelta(MONTHS.days_in_month / 2, "D")
RNG = np.random.default_rng(0)
INDEX = RNG.normal(size=(N + 3, 2))
CYCLE = np.cos(np.arange(N) * np.pi / 6)[:, None]
TREND = np.arange(N)[:, None] / 20
X = xr.DataArray(
    INDEX[3:] @ RNG.normal(size=(2, 6)) + 0.05 * RNG.normal(size=(N, 6)) + 2 * CYCLE + 20,
    {"time": MIDDLES, "level": 500},
    ("time", "x"),
    name="sst",
)
Y = xr.DataArray(  # which follows X by three months
    (INDEX[:-3] @ RNG.normal(size=(2, 6)) + 0.05 * RNG.normal(size=(N, 6)) - 5 * CYCLE + TREND + 1000).reshape(N, 2, 3),
    {"time": MONTHS, "lat": [10.0, 20.0]},
    ("time", "lat", "lon"),
    name="slp",
    attrs={"units": "hPa"},
)


def design(field, climatology, detrend):
    times = field.indexes["time"]
    days = np.array([(time - times[0]).total_seconds() / 86400 for time in times])
    columns = [np.ones(len(times)), *([days] if detrend else [])]
    if climatology == "harmonic":
        columns += [wave(2 * np.pi * k * days / 365.2425) for k in (1, 2, 3) for wave in (np.cos, np.sin)]
    elif climatology:
        groups = field[f"time.{climatology}"].values
        columns += [groups == group for group in np.unique(groups)]
    return np.array(columns, float).T


def anomalies(field, climatology=None, detrend=False):
    values = field.values.reshape(len(field), -1)
    columns = design(field, climatology, detrend)
    return values - columns @ np.linalg.lstsq(columns, values)[0]


def singular_values(left, right):
    return np.linalg.svd(left.T @ right / (len(left) - 1), compute_uv=False)[:2]


@pytest.mark.parametrize(
    ("solver", "climatology", "detrend", "chunks"),
    [
        ("covariance", None, False, None),
        ("covariance", "month", True, {"time": 17}),
        ("gram", "season", False, None),
        ("krylov", "harmonic", True, {"time": 40}),
    ],
)
def test_each_field_has_the_anomalies_of_its_own_times(solver, climatology, detrend, chunks):
    first, second = (field.chunk(chunks) if chunks else field for field in (X, Y.transpose("lon", "time", "lat")))
    model = sfa.MCA(2, lag=2, solver=solver, climatology=climatology, detrend=detrend).fit(first, second)
    left = anomalies(X[:-2], climatology, detrend)
    right = anomalies(Y[2:], climatology, detrend)
    assert_allclose(model.singular_values_, singular_values(left, right), rtol=1e-6)
    ours, theirs = model.transform(X, Y)
    assert_allclose((ours[:-2].values * theirs[2:].values).sum(0) / (N - 3), model.singular_values_, rtol=1e-6)
    assert not model.warnings_


def test_stamps_and_calendars_may_differ_under_a_trend():
    other = Y.convert_calendar("360_day", align_on="date")
    model = sfa.MCA(2, climatology="month", detrend=True).fit(X, other)
    expected = singular_values(anomalies(X, "month", True), anomalies(other, "month", True))
    assert_allclose(model.singular_values_, expected)


def test_a_constant_stays_one_when_it_is_standardised():
    iced = X.where(X.x > 0, -1.8)
    options = {"lag": 3, "climatology": "month", "detrend": True, "standardize": True}
    expected = sfa.MCA(2, **options).fit(X[:, 1:], Y).singular_values_
    assert_allclose(sfa.MCA(2, **options).fit(iced, Y).singular_values_, expected)


@pytest.mark.parametrize("climatology", [None, "month"])
def test_a_prediction_is_least_squares_at_its_valid_times(climatology, tmp_path):
    detrend = bool(climatology)
    options = {"climatology": climatology, "detrend": detrend, "standardize": True, "feature_weights": (None, "coslat")}
    sfa.CCA(lag=3, **options).fit(X, Y).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model")
    predicted = model.predict(X.chunk(time=30))
    assert isinstance(predicted.data, da.Array)
    assert predicted.dims == Y.dims and predicted.units == "hPa" and "level" not in predicted.coords
    assert_array_equal(predicted.time, xr.date_range("2000-04", periods=N, freq="MS"))
    left = anomalies(X[:-3], climatology, detrend)
    right = anomalies(Y[3:], climatology, detrend)
    errors = right - left @ np.linalg.lstsq(left, right)[0]
    assert_allclose((Y - predicted).values.reshape(N - 3, -1), errors, atol=1e-7)
    latest = model.predict(X[-1])
    assert latest.time == predicted.time[-1]
    assert_allclose(latest, predicted[-1])
    assert "Y is 3 months after X" in model.summary()


def test_winters_alone_pair_within_each_winter():
    first, second = (sfa.open_data(field, sel={"time.season": "DJF"}) for field in (X, Y))
    with pytest.warns(UserWarning, match="only 15 samples at lag=1"):
        model = sfa.CCA(1, n_pcs=2, lag=1, climatology="month").fit(first, second)
    scores = model.transform(first)
    assert_array_equal(scores.isnull()[:, 0], first["time.month"] == 2)
    assert_array_equal(model.predict(first).isnull().all(["lat", "lon"]), first["time.month"] == 2)


def test_arrays_and_frames():
    left, right = X.values, Y.values.reshape(N, -1)
    expected = sfa.CCA(2).fit(left[:-3], right[3:]).predict(left)
    assert_allclose(sfa.CCA(2, lag=3).fit(left, right).predict(left), expected)
    for index in (MONTHS.to_period(), MONTHS.tz_localize("Europe/Berlin"), pd.Index(1900 + 2 * np.arange(N))):
        frames = pd.DataFrame(left, index), pd.DataFrame(right, index, list("abcdef"))
        predicted = sfa.CCA(2, lag=3).fit(*frames).predict(frames[0])
        assert_allclose(predicted, expected)
        assert list(predicted.index[:-3]) == list(index[3:])
        assert list(predicted.columns) == list("abcdef")


def test_significance_follows_the_lag():
    options = {"climatology": "month", "detrend": True}
    assert sfa.MCA(1, lag=3, **options).fit(X, Y).significance(X, Y)[0] < 0.02
    assert sfa.MCA(1, lag=-3, **options).fit(X, Y).significance(X, Y)[0] > 0.05


def test_a_checkpoint_is_of_one_lag(tmp_path):
    first = sfa.MCA(2, lag=3, climatology="month").fit(X, Y, checkpoint=tmp_path / "fit")
    again = sfa.MCA(2, lag=3, climatology="month").fit(X, Y, checkpoint=tmp_path / "fit")
    assert_allclose(again.singular_values_, first.singular_values_)
    assert again.n_passes_ < first.n_passes_
    with pytest.raises(ValueError, match="lag"):
        sfa.MCA(2, lag=-3, climatology="month").fit(X, Y, checkpoint=tmp_path / "fit")


def test_files_with_weights_and_an_empty_month(tmp_path):
    gappy = Y.where(Y.time != MONTHS[10])
    X.to_netcdf(tmp_path / "x.nc")
    gappy.to_netcdf(tmp_path / "y.nc")
    weights = 1 + np.arange(N) % 5
    rows = np.repeat(np.arange(N - 3), weights[:-3])
    rows = rows[rows != 7]
    with pytest.warns(UserWarning, match="left out of both"):
        model = sfa.MCA(2, lag=3, climatology="month").fit(tmp_path / "x.nc", tmp_path / "y.nc", weights)
    expected = singular_values(anomalies(X[rows], "month"), anomalies(Y[rows + 3], "month"))
    assert_allclose(model.singular_values_, expected)


def test_stacked_members_are_predicted_at_their_valid_times():
    model = sfa.CCA(2, lag=3, climatology="month").fit(X, Y)
    stacked = X.expand_dims(member=["a", "b"]).stack(sample=("member", "time"))
    xr.testing.assert_allclose(model.predict(stacked).sel(member="b", drop=True), model.predict(X))


def test_bare_files_are_lagged_by_rows(tmp_path):
    left, right = X.values, Y.values.reshape(N, -1)
    np.save(tmp_path / "x.npy", left)
    model = sfa.MCA(2, lag=-2).fit(np.load(tmp_path / "x.npy", mmap_mode="r"), da.from_array(right, 7))
    assert_allclose(model.singular_values_, singular_values(anomalies(X[2:]), anomalies(Y[:-2])))
