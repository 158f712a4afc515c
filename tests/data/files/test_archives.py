"""Archives as they come: which variables are fitted, and how files are joined."""

import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from scalable_fa.data.cf.conventions import choose_variables
from scalable_fa.data.table import open_table


def field(seed=0, steps=6):
    values = np.random.default_rng(seed).normal(size=(steps, 3, 4))
    times = pd.date_range("2000-01-01", periods=steps) + pd.Timedelta(days=seed * steps)
    return xr.Dataset({"a": (("time", "y", "x"), values)}, {"time": times, "y": [1.0, 2, 3], "x": np.arange(4.0)})


@pytest.fixture
def saved(tmp_path):
    def save(*datasets):
        for number, dataset in enumerate(datasets):
            dataset.to_netcdf(tmp_path / f"{number}.nc")
        return str(tmp_path / "*.nc")

    return save


def fitted_names(data):
    return [item.name for item in open_table(data).layout.fields]


def test_flags_are_fitted_only_when_named(saved):
    data = field()
    codes = (data.a > 0).astype("i1")
    data["flag"] = codes.assign_attrs(flag_values=[0, 1], flag_meanings="good bad")
    data["qc_a"] = codes
    data["error"] = data.a**2
    data["snow"] = (data.a**3).assign_attrs(units="%", flag_values=[250], flag_meanings="cloud")
    data.a.attrs["ancillary_variables"] = "error"
    path = saved(data)
    assert fitted_names(data) == fitted_names(path) == ["a", "snow"]
    assert fitted_names(data.flag) == fitted_names(data[["flag"]]) == ["flag"]
    named = sfa.open_data(path, ["a", "flag", "error"]).isel(time=slice(5))
    assert fitted_names(named) == ["a", "flag", "error"]
    assert sfa.PCA(2).fit(named).transform(path).shape == (6, 2)


def test_what_describes_the_grid_is_kept_and_not_fitted():
    data = field().assign(crs=0, cells=(("y", "x"), np.ones((3, 4))), edges=(("y", "side"), np.ones((3, 2))))
    data["span"] = ("time", "side"), np.ones((6, 2))
    data.a.attrs = {"grid_mapping": "crs", "cell_measures": "area: cells"}
    data.y.attrs["bounds"] = "edges"
    data.time.attrs["bounds"] = "span"
    for wanted in ([], ["a"]):
        chosen = choose_variables(choose_variables(data, wanted), [])
        assert list(chosen.data_vars) == ["a"]
        assert set(chosen.coords) == {"time", "y", "x", "crs", "cells", "edges"}
    assert not open_table(data).doubts
    assert not data.a.encoding


def test_variables_that_are_left_out_are_named():
    data = field().assign(depth=(("y", "x"), np.ones((3, 4))), date=("time", 20000101 + np.arange(6)), version=3)
    table = open_table(data)
    assert table.layout.width == 12
    assert "date" in table.sample_coords()
    assert ["'depth' are" in table.doubts[0], "'date' look" in table.doubts[1]] == [True, True]


def test_a_variable_with_nearly_all_the_variance():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 6)), columns=list("abcdef"))
    counted = frame.assign(income=100 * frame.a + 60 * np.sin(np.arange(200)))
    for data in (counted, counted.to_xarray()):
        with pytest.warns(UserWarning, match="'income' holds (99|100)"):
            sfa.PCA(2).fit(data)
    wide = frame[["a", "b"]].to_xarray().assign(map=(("index", "x"), np.random.default_rng(1).normal(size=(200, 99))))
    for model in (sfa.PCA(2).fit(frame), sfa.PCA(2).fit(wide), sfa.PCA(2, standardize=True).fit(counted)):
        assert not model.warnings_


@pytest.mark.parametrize("moves", [0, 0.02, 1])
def test_latitude_at_each_time(saved, moves):
    data = field()
    data["lat"] = xr.zeros_like(data.a) + data.y
    data.lat[3] += moves
    for table in (open_table(saved(data)), open_table(data.set_coords("lat").a)):
        assert table.layout.width == 12
        assert ("lat" in table.layout.coords) == (moves < 1)
        assert any("change with time" in text for text in table.doubts) == (moves > 0)


def test_the_samples_where_no_dimension_is_time():
    data = field().drop_vars("time")
    assert open_table(data.rename(time="sample").transpose("y", ...)).layout.sample_dims == ("sample",)
    table = open_table(data.rename(time="record").assign(taken=("record", field().time.values)))
    assert list(table.sample_coords()) == ["taken"]


def test_lists_keep_their_order_and_globs_follow_time(saved, tmp_path):
    parts = [field(2), field(0), field(1)]
    assert_array_equal(sfa.open_data(saved(*parts)).a, xr.concat(parts, "time").sortby("time").a)
    for data in (
        sfa.open_data([tmp_path / f"{number}.nc" for number in range(3)]),
        sfa.open_data(saved(), concat_dim="time"),
    ):
        assert data.a.chunks
        xr.testing.assert_equal(data, xr.concat(parts, "time"))


def test_tiles_and_variables_in_files_of_their_own(saved):
    whole = field().assign(b=field().a * 2).isel(y=slice(None, None, -1))
    tiles = [
        whole[[name]].isel(time=times, y=rows).assign_coords(height=height)
        for name, height in (("a", 2), ("b", 10))
        for times in (slice(3, 6), slice(3))
        for rows in (slice(2, 3), slice(2))
    ]
    xr.testing.assert_equal(sfa.open_data(saved(*tiles)), whole)


def test_files_with_the_same_times_need_concat_dim(saved):
    path = saved(field(), field() + 1)
    with pytest.raises(ValueError, match=r"no coordinate tells.*concat_dim"):
        sfa.open_data(path)
    assert sfa.open_data(path, concat_dim="time").a.shape == (12, 3, 4)
    assert_allclose(sfa.open_data(path, concat_dim="run").a, [field().a, field().a + 1])


@pytest.mark.parametrize("later", [0, 1])
@pytest.mark.parametrize("assign", [xr.Dataset.assign, xr.Dataset.assign_coords])
def test_levels_are_not_one_series(saved, later, assign):
    path = saved(assign(field(), level=500), assign(field(later), level=850))
    with pytest.raises(ValueError, match=r"'level' is 500 .* 850"):
        sfa.open_data(path, "a")
    with pytest.raises(sfa.DoubtError, match="'level'"):
        sfa.PCA(1).fit(sfa.open_data(path, "a", concat_dim="time"))
    if not later:
        assert_array_equal(sfa.open_data(path, "a", concat_dim="level").level, [500, 850])


def test_levels_that_each_have_several_files(saved):
    path = saved(*((field(at) * level).assign_coords(level=level) for at in (1, 0) for level in (500, 850)))
    series = xr.concat([field(0), field(1)], "time").a
    assert_allclose(sfa.open_data(path, concat_dim="level").a, [500 * series, 850 * series])


def test_scalars_that_nobody_uses(saved):
    parts = [field(at).assign(serial=at).assign_coords(issued=field(at).time.values[0]) for at in range(2)]
    table = open_table(saved(*parts))
    assert (table.matrix.shape, table.doubts) == ((12, 12), ())


def test_curved_grids_must_be_the_same(saved):
    parts = [field(at).assign_coords(lat=(("y", "x"), np.full((3, 4), float(at > 1)))) for at in range(3)]
    with pytest.raises(ValueError, match=r"'lat' differs .*2\.nc"):
        sfa.open_data(saved(*parts))


@pytest.mark.parametrize("written", [False, True])
def test_dates_in_another_variable(saved, written):
    def hidden(data):
        if written:
            return data.assign(Times=data.time.dt.strftime("%Y-%m-%d_%H:%M:%S").astype("S19")).drop_vars("time")
        return data.assign_coords(centre=("time", data.time.values), time=np.zeros(6))

    opened = sfa.open_data(saved(hidden(field(1)), hidden(field(0)))).a
    expected = xr.concat([field(0), field(1)], "time").a
    assert_array_equal(opened.time, expected.time)
    assert_array_equal(opened, expected)


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian"])
def test_files_on_both_sides_of_2262(saved, calendar):
    def starting(year, calendar):
        return field().assign_coords(
            time=("time", np.arange(6), {"units": f"days since {year}-1-1", "calendar": calendar})
        )

    path = saved(starting(2300, calendar), starting(2200, calendar))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scores = sfa.PCA(2).fit_transform(path)
    assert_array_equal(scores.time.dt.year, np.repeat([2200, 2300], 6))
    with pytest.raises(ValueError, match=r"calendar.*noleap"):
        sfa.open_data(saved(starting(2300, "noleap")))
