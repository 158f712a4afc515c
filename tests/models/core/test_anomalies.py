"""A model of anomalies equals a model of anomalies that were made by least squares by hand."""

import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import scalable_fa as sfa
from tests.planted import dense_conditional


def archive(steps=150, grid=(4, 5), frequency="MS", calendar="standard", gaps=0.0, start="1990-01-01", cycle=6):
    """Sea temperatures with land, a seasonal cycle, warming and three modes."""
    generator = np.random.default_rng(0)
    time = xr.date_range(start, periods=steps, freq=frequency, calendar=calendar)
    width = np.prod(grid)
    years = years_of(time)[:, None]
    values = generator.laplace(size=(steps, 3)) * [3, 2, 1] @ generator.normal(size=(3, width)) / 3
    values += generator.normal(size=(steps, width)) / 4 + 280 + generator.normal(size=width) * years / 5
    values += cycle * np.cos(2 * np.pi * (years + generator.random(width)))
    values[generator.random(values.shape) < gaps] = np.nan
    values[:, 3] = np.nan
    coords = {"time": time, "lat": np.linspace(-60, 60, grid[0]), "lon": np.arange(grid[1])}
    return xr.DataArray(values.reshape(steps, *grid), coords, tuple(coords), name="sst")


def years_of(time):
    days = np.asarray((time - time[0]).total_seconds()) / 86400
    return days / {"360_day": 360, "noleap": 365}.get(getattr(time, "calendar", ""), 365.2425)


def by_hand(data, climatology, degree, weights=None, fitted=slice(None)):
    """The anomalies of all rows, about what least squares finds in the `fitted` ones."""
    years = years_of(data.indexes["time"])
    if climatology in (None, "harmonic"):
        waves = [wave(2 * np.pi * k * years) for k in (1, 2, 3) for wave in (np.cos, np.sin)] if climatology else []
        columns = [np.ones(len(years)), *waves]
    else:
        labels = (data[climatology] if climatology in data.coords else data[f"time.{climatology}"]).values
        columns = [labels == label for label in np.unique(labels)]
    design = np.column_stack([*columns, *((years / 10) ** power for power in range(1, degree + 1))])
    values = data.values.reshape(len(years), -1).astype(float)
    roots = np.zeros(len(years))
    roots[fitted] = 1 if weights is None else np.sqrt(weights)
    for column in values.T:
        rows = ~np.isnan(column)
        column -= design @ np.linalg.lstsq((design * roots[:, None])[rows], (column * roots)[rows])[0]
    return data.copy(data=values.reshape(data.shape))


def plain(model):
    return clone(model).set_params(climatology=None, detrend=False)


def assert_same(model, expected, data, anomalies, tolerance=1e-7):
    assert_allclose(model.feature_variance_, expected.feature_variance_, rtol=tolerance)
    assert_allclose(model.mean_, expected.mean_, atol=tolerance)
    assert_allclose(model.components_, expected.components_, atol=30 * tolerance)
    assert_allclose(model.transform(data), expected.transform(anomalies), atol=300 * tolerance)


@pytest.mark.parametrize(
    ("climatology", "degree", "frequency", "calendar"),
    [
        ("month", 1, "MS", "standard"),
        ("season", 0, "MS", "noleap"),
        ("dayofyear", 2, "30D", "360_day"),
        ("hour", 0, "7h", "standard"),
        ("harmonic", 3, "11D", "standard"),
        ("harmonic", 0, "11D", "360_day"),
        (None, 1, "MS", "julian"),
        ("instrument", 1, "MS", "standard"),
    ],
)
def test_new_rows_are_scored_against_what_the_fit_removed(climatology, degree, frequency, calendar):
    data = archive(frequency=frequency, calendar=calendar).assign_coords(instrument=("time", list("bca") * 50))
    anomalies = by_hand(data, climatology, degree, fitted=slice(120))
    model = sfa.PCA(3, climatology=climatology, detrend=degree, feature_weights="coslat").fit(data[:120].chunk(time=37))
    expected = plain(model).fit(anomalies[:120])
    assert model.n_passes_ == 1
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-9)
    assert_same(model, expected, data, anomalies)
    assert_allclose(model.transform(data[140]), expected.transform(anomalies[140]), atol=1e-6)
    assert_allclose(model.reconstruct(data), expected.reconstruct(anomalies) + data - anomalies, atol=1e-6)
    assert_allclose(model.score(data), expected.score(anomalies))


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram", "krylov"])
@pytest.mark.parametrize("standardize", [False, True])
def test_every_solver_with_weights_and_an_empty_row(solver, standardize, tmp_path):
    data = archive(grid=(6, 30))
    data[:, 0, 0] = 271.35  # ice
    data[:, 0, 1] = data["time.month"] / 7  # nothing but the seasonal cycle
    data[7] = np.nan
    weights = np.random.default_rng(1).integers(0, 4, 150).astype(float)
    anomalies = by_hand(data, "month", 1, weights)
    anomalies[:, 0, :2] *= 0
    data.chunk(time=40).to_zarr(tmp_path / "raw.zarr", consolidated=False)
    model = sfa.PCA(3, climatology="month", detrend=True, solver=solver, standardize=standardize, tol=1e-9)
    model.fit(tmp_path / "raw.zarr", sample_weight=weights)
    expected = plain(model).fit(anomalies, sample_weight=weights)
    assert model.n_passes_ <= 2
    assert_same(model, expected, data, anomalies)


@pytest.mark.parametrize("solver", ["gram", "krylov"])
@pytest.mark.parametrize("cycle", [6, 3000])
def test_float32_products_keep_six_digits_in_one_read(solver, cycle, tmp_path, monkeypatch):
    monkeypatch.setattr("scalable_fa.solvers.plan.precision._is_large_float32", lambda *_: True)
    data = archive(grid=(6, 50), cycle=cycle).astype("f4")
    data.chunk(time=40).to_zarr(tmp_path / "raw.zarr", consolidated=False)
    model = sfa.PCA(3, climatology="harmonic", detrend=True, solver=solver)
    assert sfa.plan(model, tmp_path / "raw.zarr").passes == model.fit(tmp_path / "raw.zarr").n_passes_ == 1
    expected = sfa.PCA(3).fit(by_hand(data, "harmonic", 1))
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-6)
    assert_allclose(model.total_variance_, expected.total_variance_, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model", "gaps"),
    [
        (sfa.PPCA(3), 0),  # gaps that are marginalised have tests of their own
        (sfa.FactorAnalysis(2), 0),
        (sfa.FactorAnalysis(2, solver="em", tol=1e-12), 0),
        (sfa.ICA(3), 0),
        (sfa.MixtureOfFactorAnalyzers(2, 1, n_init=1), 0),
        *(
            (sfa.PCA(3, missing=policy, solver=solver, tol=1e-9), 0.004)
            for policy in ("drop_rows", "drop_features", "mean")
            for solver in ("covariance", "tsqr", "gram", "krylov")
        ),
    ],
    ids=repr,
)
def test_every_model_and_policy_for_gaps(model, gaps):
    data = archive(gaps=gaps)
    anomalies = by_hand(data, "month", 1)
    model = clone(model).set_params(climatology="month", detrend=True).fit(data.chunk(time=64))
    assert_same(model, plain(model).fit(anomalies), data, anomalies, 1e-5)


def test_filled_and_cleaned_fields_are_raw():
    data = archive(gaps=0.1)
    model = sfa.PPCA(3, climatology="month").fit(data)
    removed = model.climatology_[data["time.month"].values - 1].reshape(data.shape)
    anomalies = data - removed
    filled, deviation = model.impute(data, return_std=True)
    sea = model.modelled_features()
    covariance = model.get_covariance()[np.ix_(sea, sea)]
    for row, found in zip(
        *(item.values.reshape(len(data), -1)[:, sea] for item in (anomalies, filled - removed)), strict=True
    ):
        assert_allclose(found[np.isnan(row)], dense_conditional(row, model.mean_[sea], covariance)[0], atol=1e-4)
    expected_deviation = plain(model).fit(anomalies).impute(anomalies, return_std=True)[1]
    ratio = np.asarray(deviation)[np.asarray(deviation) > 0] / np.asarray(expected_deviation)[np.asarray(deviation) > 0]
    # The error of a month's level adds to that of the anomalies: most are from 11 values, and the thinnest from 7.
    assert 1 < ratio.min() < np.median(ratio) < 1.1 < ratio.max() < (8 / 6) ** 0.5
    assert_allclose(np.sign(deviation), np.sign(expected_deviation))
    assert_array_equal(filled.where(data.notnull()), data)
    assert_array_equal(model.impute(data), filled)
    ica = sfa.ICA(3, climatology="month").fit(filled)
    sources = ica.transform(filled)
    assert_allclose(filled - ica.remove(filled, [0]), ica.inverse_transform(sources.sel(component=[0])), atol=1e-9)


def test_a_feature_that_misses_a_whole_group_is_named_and_left_unfilled():
    data = archive()
    winter = data["time.month"] == 1
    dark = data.where(~(winter & (data.lat == 60) & (data.lon == 0)))
    with pytest.warns(UserWarning, match=r"sst\[lat=60.0, lon=0\], are never observed in some group"):
        model = sfa.PPCA(3, climatology="month").fit(dark)
    assert_array_equal(model.impute(dark), dark)
    assert_array_equal(model.impute(data), data)
    assert_allclose(model.transform(data), model.transform(dark))


def test_what_was_removed_is_in_plain_units():
    time = pd.date_range("2001", "2010-12-31")
    years = years_of(time) - years_of(time)[-1] / 2
    noise = np.random.default_rng(0).normal(size=(len(time), 2)) * 1e-3
    frame = pd.DataFrame(noise + np.c_[time.month + 0.3 * years, 5 - 2 * years], time, ["a", "b"])
    model = sfa.PCA(1, climatology="month", detrend=True).fit(frame)
    assert model.period_ == ["2001-01-01", "2010-12-31"]
    assert model.anomalies_["origin"].startswith("2005-12-31")
    assert model.anomalies_["groups"] == list(range(1, 13))
    assert_allclose(model.climatology_, np.c_[np.arange(1, 13), np.full(12, 5)], atol=1e-3)
    assert_allclose(model.trend_, [[0, 0], [0.3, -2]], atol=1e-4)
    assert_allclose(sfa.PCA(1, detrend=True).fit(frame).trend_[:, 1], [5, -2], atol=1e-4)
    assert sfa.PCA(1).fit(frame).climatology_ is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model", "gaps"),
    [
        (sfa.PCA(3, climatology="month", detrend=2), 0),
        (sfa.PCA(3, climatology="season", solver="tsqr", missing="drop_rows"), 0.01),
        (sfa.FactorAnalysis(2, climatology="harmonic", detrend=True, missing="drop_features"), 0.001),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_batches_equal_one_fit_through_saving(model, gaps, tmp_path):
    data = archive(start="1990-07-01", gaps=gaps)
    growing = clone(model)
    for start, stop in ((0, 1), (1, 4), (4, 60), (60, 100), (100, 150)):
        growing.partial_fit(data[start:stop].isel(lon=slice(None, None, -1 if start == 60 else 1)))
        if growing.is_fitted:
            growing.save(tmp_path / "model.zarr", overwrite=True, keep_rows=stop < 100)
            growing = sfa.load(tmp_path / "model.zarr")
    whole = clone(model).fit(data)
    assert_same(growing, whole, data, data, 1e-6)
    assert_allclose(growing.climatology_, whole.climatology_)
    assert (growing.period_, growing.anomalies_) == (whole.period_, whole.anomalies_)
    assert_same(clone(model).fit(data[:90]).partial_fit(data[90:]), whole, data, data, 1e-6)


def test_update_keeps_the_anomalies_exact(tmp_path):
    data = archive().to_dataset()
    model = sfa.PCA(3, climatology="month", detrend=True)
    data.isel(time=slice(100)).to_zarr(tmp_path / "in.zarr", consolidated=False)
    sfa.update(model, tmp_path / "in.zarr", tmp_path / "state")
    data.isel(time=slice(100, None)).to_zarr(tmp_path / "in.zarr", append_dim="time", consolidated=False)
    sfa.update(model, tmp_path / "in.zarr", tmp_path / "state", score=True)
    expected = sfa.PCA(3).fit(by_hand(data.sst, "month", 1))
    assert_allclose(sfa.load(tmp_path / "state/latest.zarr").explained_variance_, expected.explained_variance_)
    with pytest.raises(ValueError, match="built with detrend=True"):
        sfa.update(clone(model).set_params(detrend=False), tmp_path / "in.zarr", tmp_path / "state")


def test_tiny_anomalies_under_a_steep_trend():
    time = xr.DataArray(np.arange(300.0), dims="time")
    noise = np.random.default_rng(0).normal(size=(300, 4)) * [4, 3, 2, 1]
    data = xr.DataArray(noise + 1e5 * time.values[:, None], {"time": time}, ("time", "meter"))
    residuals = noise - np.polynomial.polynomial.polyval(time.values, np.polyfit(time, noise, 1)[::-1]).T
    expected = sfa.PCA().fit(residuals).explained_variance_
    for solver in ("covariance", "tsqr", "gram"):
        assert_allclose(sfa.PCA(detrend=True, solver=solver).fit(data).explained_variance_, expected, rtol=1e-7)


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram"])
def test_the_rank_allows_for_what_was_removed(solver):
    assert sfa.PCA(climatology="month", detrend=True, solver=solver).fit(archive(36, (6, 10))).n_components_ == 23


def test_members_and_forecasts():
    data = archive()
    members = xr.concat([data, 2 * data - 280], "member")
    model = sfa.PCA(3, climatology="month", dim=["time", "member"]).fit(members)
    anomalies = members.groupby("time.month") - members.groupby("time.month").mean(["time", "member"])
    expected = sfa.PCA(3, dim=["time", "member"]).fit(anomalies)
    assert_allclose(model.transform(members), expected.transform(anomalies).transpose("member", "time", ...), atol=1e-8)
    valid = data[5:9]
    lead = (valid.time - valid.time[0]).values
    forecast = valid.rename(time="step").assign_coords(step=lead, time=valid.time.values[0])
    assert_array_equal(model.transform(forecast), model.transform(valid))
    assert_array_equal(
        model.transform(forecast.assign_coords(valid_time=forecast.time + forecast.step)), model.transform(valid)
    )


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda data, model: model.transform(data), "month is 7, 8, .* never saw"),
        (lambda data, model: model.transform(data.drop_vars("time")), "needs the time of each sample"),
        (lambda data, model: model.transform(data.values.reshape(150, -1)), "needs the time of each sample"),
        (lambda data, model: model.fit(data.assign_coords(time=np.arange(150))), "needs dates"),
        (lambda data, model: model.fit(data[:12]), "leave no variance"),
        (lambda data, model: model.fit(sfa.summarize(data)), "summed without the times"),
        (lambda data, model: model.score(sfa.summarize(data)), "a Summary has no times"),
        (lambda data, model: model.set_params(detrend=2).partial_fit(data), "summed without the times"),
        (
            lambda data, model: model.set_params(climatology="monthly").fit(data),
            "not 'monthly'. The data's are: 'time'",
        ),
        (lambda data, model: model.set_params(detrend="linear").fit(data), "detrend must be"),
        (lambda data, model: model.fit(data.assign_coords(time=data.time.shift(time=1))), "some of 'time' are missing"),
        (
            lambda data, model: sfa.PCA(2, detrend=True).fit(data).transform(data.assign_coords(time=np.arange(150))),
            "trend runs on dates",
        ),
    ],
)
def test_refusals(attempt, message):
    data = archive()
    model = sfa.PCA(2, climatology="month").fit(data.where(data["time.month"] < 7))
    with pytest.raises(ValueError, match=message):
        attempt(data, model)


def test_a_checkpoint_knows_the_times(tmp_path):
    data = archive()
    for solver in ("gram", "krylov"):
        model = sfa.PCA(2, climatology="month", solver=solver)
        first = clone(model).fit(data, checkpoint=tmp_path / solver)
        assert_array_equal(model.fit(data, checkpoint=tmp_path / solver).components_, first.components_)
        assert_array_equal(model.climatology_, first.climatology_)
    with pytest.raises(ValueError, match="times"):
        model.fit(data.assign_coords(time=pd.date_range("1990", periods=150)), checkpoint=tmp_path / solver)


def test_harmonics_of_one_season_are_doubted():
    with pytest.warns(UserWarning, match="too little of the year"):
        sfa.PCA(2, climatology="harmonic").fit(archive(90, frequency="D"))


def test_choosing_the_size_of_a_model_of_anomalies():
    data = archive(gaps=0.1)
    with warnings.catch_warnings(action="ignore"):
        for criterion in ("bic", "impute"):
            model = sfa.PPCA(climatology="month", detrend=True, tol=1e-3)
            assert sfa.select(model, data, criterion, folds=2, n_components=[1, 3]).best.n_components_ == 3
