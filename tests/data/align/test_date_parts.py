"""Selecting by a part of the dates, such as the month."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from tests.data.cf.test_bounds import VALUES, months

WINTER = np.isin(np.arange(48) % 12, [11, 0, 1])


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize(
    ("sel", "rows"),
    [
        ({"time.month": [12, 1, 2]}, WINTER),
        ({"time.month": "12,1,2"}, WINTER),
        ({"time.month": slice(12, 2)}, WINTER),
        ({"time.season": "DJF"}, WINTER),
        ({"time.season": "mam:SON"}, ~WINTER),
        ({"time.year": 1991, "time.month": 3}, [14]),
        ({"time.quarter": 1, "time": "1993:"}, [36, 37, 38]),
    ],
)
def test_parts_go_by_the_middle_of_the_bounds(calendar, sel, rows):
    assert_array_equal(sfa.open_data(months(calendar), sel=sel).v, VALUES[rows])


@pytest.mark.parametrize(
    ("part", "wanted"),
    [("hour", 6), ("dayofweek", 5), ("dayofyear", 60), ("is_month_end", True), ("days_in_month", 29)],
)
def test_parts_are_xarrays(part, wanted):
    data = xr.DataArray(np.arange(400.0), {"time": pd.date_range("2000", periods=400, freq="6h")})
    assert_array_equal(sfa.open_data(data, sel={f"time.{part}": wanted}), data[data[f"time.{part}"] == wanted])


@pytest.mark.parametrize(
    ("sel", "complaint"),
    [
        ({"time.moon": 1}, "parts of a date are: year"),
        ({"time.month": 13}, "no time.month=13"),
        ({"time.season": "JFM"}, "no time.season=JFM"),
        ({"x.month": 1}, "does not hold dates"),
    ],
)
def test_parts_that_are_not_there(sel, complaint):
    with pytest.raises(ValueError, match=complaint):
        sfa.open_data(months().assign_coords(x=range(4)), sel=sel)


def write_table(path, rows):
    pytest.importorskip("pyarrow")
    dates = pd.date_range("1990", periods=48, freq="MS", name="date")
    pd.DataFrame(VALUES, dates, list("abcd"))[rows].to_csv(path)


def test_a_table_by_its_column_of_dates(tmp_path):
    write_table(tmp_path / "a.csv", slice(None))
    assert_allclose(sfa.open_data(tmp_path / "a.csv", index="date", sel={"date.season": "DJF"}), VALUES[WINTER])


@pytest.mark.parametrize("kind", ["nc", "csv"])
def test_an_update_follows_a_season(tmp_path, kind):
    options = {"index": "date", "sel": {"date.month": [12, 1, 2]}} if kind == "csv" else {"sel": {"time.season": "DJF"}}
    for number, rows in enumerate([slice(0, 27), slice(27, 33), slice(33, 48)]):  # the second has no winter
        path = tmp_path / f"part{number}.{kind}"
        write_table(path, rows) if kind == "csv" else months().isel(time=rows).to_netcdf(path)
        sfa.update(sfa.PCA(2), str(tmp_path / f"part*.{kind}"), tmp_path / "state", **options)
    found = sfa.load(tmp_path / "state" / "latest.zarr")
    assert_allclose(found.explained_variance_, sfa.PCA(2).fit(VALUES[WINTER]).explained_variance_)


def test_the_flag_selects_in_both_fields(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    months().to_netcdf("a.nc")
    result = CliRunner().invoke(app, "fit a.nc --with a.nc --model mca -k 1 --sel time.month=12,1,2 -o m.zarr")
    assert result.exit_code == 0, result.output
    model = sfa.load("m.zarr")
    assert model.n_samples_ == 12 and not model.warnings_
