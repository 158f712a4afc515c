"""Rows with gaps are folded by their expected moments."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa
from tests.operations.update.folders import SENSORS, day, latest, night, put, scored
from tests.unattended.helpers import planted


def covariance_of(model):
    factors = model._factors()
    return (factors.loadings[0] @ factors.loadings[0].T + np.diag(factors.noise[0])) * np.outer(*[model.scale_] * 2)


def holed(frame, share=0.2, seed=0):
    frame[SENSORS] = frame[SENSORS].mask(np.random.default_rng(seed).random((len(frame), 6)) < share)
    return frame


@pytest.mark.parametrize(
    "model",
    [
        sfa.PPCA(2),
        sfa.FactorAnalysis(2),
        sfa.PPCA(2, standardize=True),
        sfa.PPCA(2, missing="drop_features"),
    ],
    ids=str,
)
def test_the_summary_is_that_of_a_dense_gaussian_s_expectations(model):
    old = put("0.parquet", day(0, rows=300))[SENSORS].to_numpy()
    night(model)
    before = latest()
    mean, covariance = before.mean_, covariance_of(before)
    new = put("1.parquet", holed(day(1)))[SENSORS].to_numpy().copy()
    spread = np.zeros((6, 6))
    for row in new:
        gaps, seen = np.isnan(row), ~np.isnan(row)
        slopes = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[np.ix_(seen, gaps)]).T
        row[gaps] = mean[gaps] + slopes @ (row - mean)[seen]
        spread[np.ix_(gaps, gaps)] += covariance[np.ix_(gaps, gaps)] - slopes @ covariance[np.ix_(seen, gaps)]
    assert night(model).published["approximate"]
    assert_allclose(latest().summary_.covariance, np.cov(np.vstack([old, new]).T) + spread / 347, atol=1e-10)
    assert "approximate" in latest().summary()
    put("2.parquet", day(2))
    assert night(model).published["approximate"]


def test_a_root_has_the_same_expectations_as_a_covariance():
    for number, share in enumerate((0, 0.2)):
        put(f"{number}.parquet", holed(day(number), share))
        for solver in ("auto", "tsqr"):
            night(sfa.PCA(2, solver=solver), solver)
    assert_allclose(latest("tsqr").summary_.covariance, latest("auto").summary_.covariance)


@pytest.mark.parametrize("model", [sfa.PCA(2), sfa.PPCA(2), sfa.FactorAnalysis(2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"window": "9D"}, {"half_life": "900D"}], ids=str)
@pytest.mark.slow
def test_a_first_night_with_gaps_is_fitted_exactly_and_gone_on_from(model, options):
    frames = [put("0.parquet", holed(day(0, rows=400)))]
    assert not night(model, **options).published["approximate"]
    assert_allclose(covariance_of(latest()), covariance_of(clone(model).fit(frames[0][SENSORS])), atol=1e-3)
    frames.append(put("1.parquet", holed(day(1, rows=100), seed=1)))
    night(model, score=True, **options)
    assert_allclose(covariance_of(latest()), covariance_of(clone(model).fit(pd.concat(frames)[SENSORS])), atol=0.02)


@pytest.mark.parametrize("missing", ["marginalize", "drop_features", "drop_rows"])
def test_a_dead_sensor_is_named_and_still_watched_when_it_returns(missing):
    model = sfa.PPCA(2, missing=missing)
    put("0.csv", day(0, rows=300))
    night(model)
    put("1.csv", day(1).assign(c=np.nan))
    with pytest.warns(UserWarning, match="no value of 'c'"):
        night(model, score=True)
    assert latest().n_samples_ == (300 if missing == "drop_rows" else 348)
    put("2.csv", day(2).eval("c = c + 30"))
    night(model, score=True)
    assert (scored().p_value < 1e-6).tolist() == [False] * 48 + [True] * 48


def test_a_sensor_that_begins_late_is_named_and_taken_in_by_a_rebuild():
    put("0.csv", day(0, rows=300).assign(c=np.nan))
    night()
    put("1.csv", day(1, rows=300))
    with pytest.warns(UserWarning, match="never seen 'c'.*--rebuild"):
        night(score=True)
    assert latest().n_samples_ == 600
    night(rebuild=True)
    assert latest().mean_ == pytest.approx(5, abs=0.2)


def test_a_night_of_empty_rows_adds_nothing():
    put("0.csv", day(0))
    night()
    put("1.csv", day(1).assign(**dict.fromkeys(SENSORS, np.nan)))
    with pytest.warns(UserWarning, match="no value of"):
        assert night(score=True).published["n_samples"] == 48


def test_gaps_are_refused_if_the_policy_says_so():
    put("0.csv", day(0))
    night(sfa.PPCA(2, missing="raise"))
    put("1.csv", holed(day(1)))
    with pytest.raises(ValueError, match="missing value"):
        night(sfa.PPCA(2, missing="raise"))


@pytest.mark.parametrize("options", [{}, {"keep_rank": 16}], ids=["exact", "truncated"])
@pytest.mark.parametrize("share", [0, 0.2])
@pytest.mark.slow
def test_a_month_that_the_climatology_has_not_seen_is_folded(share, options):
    times = pd.date_range("2020", periods=4 * 90, freq="6h")
    values = planted(len(times), 30) + 20 * np.asarray(times.month)[:, None]
    whole = xr.Dataset({"v": (("time", "x"), values)}, {"time": times})
    sfa.write(whole.where(np.random.default_rng(0).random(values.shape) >= share), "in.zarr")
    model = sfa.PPCA(2, climatology="month")
    sfa.update(model, "in.zarr", "state", holdback=140, **options)
    with pytest.warns(UserWarning, match="has not seen month 3"):
        outcome = sfa.update(model, "in.zarr", "state", score=True, **options)
    assert outcome.rows == 360
    found = xr.open_zarr(outcome.scored["path"])
    assert (found.p_value.isnull() == (found.time.dt.month == 3)).all()
    exact = clone(model).fit(whole)
    assert_allclose(latest().climatology_, exact.climatology_, atol=0.25 if share else 1e-9)
    assert_allclose(latest().explained_variance_ratio_, exact.explained_variance_ratio_, rtol=0.03)
    assert latest().noise_variance_ == pytest.approx(exact.noise_variance_, rel=0.2 if share else 0.01)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.slow
def test_a_column_that_a_file_lacks_is_a_gap(suffix):
    put(f"unit=1/0{suffix}", day(0))
    night()
    put(f"unit=1/1{suffix}", day(1).drop(columns="c"))
    with pytest.warns(UserWarning, match="no value of 'c'"):
        assert night(score=True).rows == 96
    night(rebuild=True)
    exact = sfa.PPCA(2).fit(pd.concat([day(0), day(1).assign(c=np.nan)])[SENSORS])
    assert_allclose(latest().mean_, exact.mean_, atol=1e-3)
    with pytest.raises(ValueError, match="lacks the column"):
        night(rebuild=True, variables=[*SENSORS, "typo"])
    put(f"unit=1/2{suffix}", day(2).drop(columns=list("abc")))
    with pytest.raises(ValueError, match="lacks the column"):
        night()


def test_a_dead_sensor_s_absent_chunks_are_gaps():
    def store(frame, **options):
        frame.set_index("time")[SENSORS].to_xarray().to_zarr("in.zarr", consolidated=False, **options)
        return sfa.update(sfa.PPCA(2), "in.zarr", "state")

    store(day(0))
    with pytest.warns(UserWarning, match="no value of 'c'"):
        assert store(day(1).assign(c=np.nan), append_dim="time").rows == 96
    with pytest.raises(sfa.TryLaterError, match="absent"):
        store(day(2).assign(**dict.fromkeys("abc", np.nan)), append_dim="time")
