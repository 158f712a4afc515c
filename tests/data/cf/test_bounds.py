"""A time with bounds is their middle, and one with a zone is an instant."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.data.table import open_table
from scalable_fa.data.time.seasons import Scheme

VALUES = np.random.default_rng(0).normal(size=(48, 4)) + 3 * np.cos(np.arange(48) * np.pi / 6)[:, None]


def months(calendar="standard", stamp="end"):
    """Four years of means. The dates are at the "start" or "end" of their bounds, or at the start without bounds."""
    edges = xr.date_range("1990", periods=49, freq="MS", calendar=calendar).values
    data = xr.Dataset({"v": (("time", "x"), VALUES)}, {"time": edges[1:] if stamp == "end" else edges[:-1]})
    if stamp:
        data["time_bnds"] = (("time", "nb"), np.c_[edges[:-1], edges[1:]])
        data.time.attrs["bounds"] = "time_bnds"
        data.time.encoding["units"] = "days since 1990-01-01"
    return data


def seasons(data):
    return sfa.PCA(2, climatology="season").fit(data)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_seasons_go_by_the_bounds_however_the_files_are_opened(tmp_path, calendar):
    data = months(calendar)
    data.to_netcdf(tmp_path / "all.nc")
    data.isel(time=slice(20)).to_netcdf(tmp_path / "part1.nc")
    data.isel(time=slice(20, None)).to_netcdf(tmp_path / "part2.nc")
    right = seasons(months(calendar, None)).singular_values_
    parts = sfa.open_data(tmp_path / "part*.nc")
    for given in (data, parts, parts.v, xr.load_dataset(tmp_path / "all.nc").v):
        model = seasons(given)
        assert_allclose(model.singular_values_, right)
        assert (model.transform(given).time.values == data.time.values).all()
    with pytest.raises(sfa.DoubtError, match="end of their intervals"):
        seasons(data.v)


@pytest.mark.parametrize("stamp", ["start", "end"])
def test_selection_goes_by_the_bounds(tmp_path, stamp):
    months(stamp=stamp).to_netcdf(tmp_path / "a.nc")
    wanted = {"1991": slice(12, 24), "1990-02": slice(1, 2), "1993-11:": slice(46, 48)}
    if stamp == "start":
        wanted |= {"1990-02-01:1990-04-01": slice(1, 4)}
    for text, rows in wanted.items():
        assert_allclose(sfa.open_data(tmp_path / "a.nc", sel={"time": text}).v, VALUES[rows])


@pytest.mark.parametrize("other", [months(stamp=None), months("noleap", "start"), months("360_day", None), months()])
def test_months_are_paired_by_their_bounds(other):
    for pair in ((months(), other), (other, months())):
        model = sfa.MCA(1).fit(*pair)
        assert model.n_samples_ == 48
        assert_allclose(model.correlations_, 1)


def test_snapshots_hold_at_their_own_time():
    data = months()
    data.v.attrs["cell_methods"] = "time: point"
    unbounded = xr.DataArray(VALUES, {"time": data.time.values}, ("time", "x"))
    assert_allclose(seasons(data).singular_values_, seasons(unbounded).singular_values_)


def test_an_earlier_climatology_grows_only_where_its_groups_are_the_same():
    table = open_table(months(stamp="start"))
    earlier = replace(Scheme("season", 0).begun_on(table), by_bounds=False)
    assert len(earlier.design(table, growing=True).scheme.groups) == 4
    with pytest.raises(sfa.DoubtError, match="earlier release"):
        earlier.design(open_table(months()), growing=True)


def test_hours_are_counted_in_one_zone():
    frame = pd.DataFrame(VALUES, pd.date_range("2020-06-01", periods=48, freq="h", tz="Europe/Berlin"))
    table = open_table(frame)
    scheme = Scheme("hour", 0).begun_on(table).design(table, growing=True).scheme
    assert (scheme.design(open_table(frame.tz_convert("UTC"))).groups == frame.index.hour).all()
