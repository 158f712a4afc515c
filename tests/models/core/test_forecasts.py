"""A perfect forecast gets the scores of the observations that it repeats, however its times are given."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.models.core.test_anomalies import archive

STARTS = np.arange(12, 100, 5)
LEADS = np.arange(7)


def perfect(calendar="standard", frequency="MS", climatology="month"):
    """A model, its observations as (init, lead) with no valid times, those times, and the right scores."""
    observed = archive(calendar=calendar, frequency=frequency)
    model = sfa.PCA(2, climatology=climatology, detrend=True).fit(observed)
    index = xr.DataArray(STARTS[:, None] + LEADS, dims=("init", "lead"))
    forecast = observed.isel(time=index).assign_coords(init=observed.time.values[STARTS], lead=LEADS)
    return model, forecast.drop_vars("time"), forecast.time.variable, model.transform(observed).isel(time=index).values


def in_units(forecast, units, values=LEADS):
    return forecast.assign_coords(lead=("lead", values, {"units": units}))


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("names", [("init", "lead", "time"), ("time", "k", "when"), ("S", "L", "target")])
def test_valid_times_under_any_name(calendar, names):
    model, forecast, valid, right = perfect(calendar)
    forecast = forecast.assign_coords(valid=valid).rename(dict(zip(("init", "lead", "valid"), names, strict=True)))
    assert_allclose(model.transform(forecast), right, atol=1e-9)
    assert_allclose(model.transform(forecast.isel({names[0]: 2})), right[2], atol=1e-9)
    assert_allclose(model.transform(forecast.chunk({names[0]: 4})), right, atol=1e-9)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize("start", ["init", "time"])
def test_a_start_plus_months(calendar, start):
    model, forecast, _, right = perfect(calendar)
    members = in_units(forecast, "months").rename(init=start).expand_dims(member=2)
    assert_allclose(model.transform(members.chunk({"lead": 3})).isel(member=1), right, atol=1e-9)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_a_start_plus_days_hours_or_timedeltas(calendar):
    model, forecast, _, right = perfect(calendar, "10D", "harmonic")
    timedeltas = forecast.assign_coords(lead=pd.to_timedelta(10 * LEADS, "D"))
    for given in (in_units(forecast, "days", 10 * LEADS), in_units(forecast, "hours", 240.0 * LEADS), timedeltas):
        assert_allclose(model.transform(given), right, atol=1e-9)
        assert_allclose(model.transform(given.isel(lead=3)), right[:, 3], atol=1e-9)
        assert_allclose(model.transform(given.isel(init=1)), right[1], atol=1e-9)


def test_half_months_and_months_that_lack_the_starts_day():
    model, forecast, _, _ = perfect()
    model = sfa.PCA(2, climatology="month").fit(archive())
    right = model.transform(in_units(forecast, "months"))
    assert_allclose(model.transform(in_units(forecast, "months", LEADS + 0.5)), right)
    last_days = forecast.assign_coords(init=forecast.indexes["init"] + pd.offsets.MonthEnd())
    assert_allclose(model.transform(in_units(last_days, "months")), right)


def test_one_lead_with_its_valid_times_is_not_moved_again():
    model, forecast, valid, right = perfect()
    for name in ("time", "verification_time", "when"):
        given = in_units(forecast, "months").assign_coords({name: valid})
        assert_allclose(model.transform(given.isel(lead=3)), right[:, 3], atol=1e-9)


def test_a_lead_that_cannot_be_added_is_a_doubt():
    model, forecast, _, _ = perfect()
    unsure = in_units(forecast, "months").rename(init="time").isel(lead=3)
    for given in (forecast, forecast.drop_vars("lead"), forecast.rename(lead="step"), forecast.isel(lead=2), unsure):
        with pytest.raises(sfa.DoubtError, match="lead_times"):
            model.transform(given)
    model.transform(forecast.isel(lead=0))
    sfa.PCA(2).fit(archive()).transform(forecast)
    with dask.config.set({"scalable_fa.trust": ["lead_times"]}):
        trusting = sfa.PCA(2, climatology="month", dim=["init", "lead"]).fit(forecast)
    trusting.transform(forecast)


def test_a_fit_to_forecasts_goes_by_their_valid_times():
    _, forecast, valid, _ = perfect()
    model = sfa.PCA(2, climatology="month", dim=["init", "lead"]).fit(in_units(forecast, "months"))
    months = xr.DataArray(valid).dt.month.values
    expected = [forecast.values[months == month].mean(axis=0).ravel() for month in range(1, 13)]
    assert_allclose(model.climatology_, expected)


def test_a_table_of_starts_and_leads():
    observed = archive()[:, 1].to_pandas()
    model = sfa.PCA(2, climatology="month").fit(observed)
    rows = observed.iloc[20:60]
    leads = pd.to_timedelta(np.arange(40) % 4 * 45, "D")
    index = pd.MultiIndex.from_arrays([rows.index - leads, leads], names=["init", "lead"])
    assert_allclose(model.transform(rows.set_axis(index)), model.transform(rows))
    index = pd.MultiIndex.from_arrays([rows.index - leads, rows.index], names=["issued", "day"])
    assert_allclose(model.transform(rows.set_axis(index)), model.transform(rows))
    intervals = pd.MultiIndex.from_arrays([rows.index, rows.index + leads], names=["start", "end"])
    assert_allclose(model.transform(rows.set_axis(intervals)), model.transform(rows))
