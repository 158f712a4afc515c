from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from scalable_fa.data.align.selection import described, select_labels
from scalable_fa.data.formats.windows import Window
from scalable_fa.data.table import match_table, open_table

EAST = np.arange(0.0, 360, 30)
CENTRED = EAST - 180
HOURS = pd.date_range("1999-12-31", periods=12, freq="6h")
MONTHS_360 = xr.date_range("0001-01-30", periods=30, freq="30D", calendar="360_day", use_cftime=True)
FIELD = xr.Dataset(
    {"z": (("time", "level", "lat", "lon"), np.random.default_rng(0).normal(size=(24, 2, 6, 12)))},
    {
        "time": pd.date_range("1990", periods=24, freq="MS"),
        "level": [850, 500],
        "lat": np.arange(50.0, -1, -10),
        "lon": EAST,
    },
)
SEL = {"level": 500, "lat": slice(30, 50), "lon": "-60:30", "time": "1990-07:"}
CUT = FIELD.isel(level=1, lat=[0, 1, 2], lon=[10, 11, 0, 1], time=slice(6, None)).assign_coords(lon=[-60, -30, 0, 30.0])


def taken(name, labels, wanted):
    return select_labels(xr.Dataset({"v": (name, np.arange(len(labels)))}, {name: labels}), {name: wanted}).v


@pytest.mark.parametrize(
    ("name", "labels", "wanted", "places"),
    [
        ("lat", [60.0, 30, 0, -30], "-30:30", [1, 2, 3]),
        ("lat", [-30.0, 0, 30, 60], slice(60, 0), [1, 2, 3]),
        ("lat", [60.0, 30, 0, -30], ":0", [2, 3]),
        ("lat", np.float32([-0.5555496, 7.6e-6, 0.5555573]), 0, 1),
        ("depth", np.float32([0.1, 0.2, 0.3, 0.4]), "0.1:0.3", [0, 1, 2]),
        ("depth", np.float32([1e-6, 2e-6, 1000.1]), "1000.1", 2),
        ("level", np.uint16([850, 500, 200]), "200,850", [0, 2]),
        ("level", [850, 500, 200], [500], [1]),
        ("id", [2**55, 2**55 + 1], 2**55 + 1, 1),
        ("lon", EAST, "-170:-120", [7, 8]),
        ("lon", EAST, "330:30", [11, 0, 1]),
        ("lon", EAST, "-180:180", list(range(12))),
        ("lon", EAST, -30, 11),
        ("lon", np.arange(0, 361, 30), "-30:30", [11, 0, 1]),
        ("lon", CENTRED, "150:210", [11, 0, 1]),
        ("lon", CENTRED, "150:-150", [11, 0, 1]),
        ("lon", EAST[::-1], "30:90", [8, 9, 10]),
        ("time", HOURS, "1999", [0, 1, 2, 3]),
        ("time", HOURS, "2000-01-01T06:00", [5]),
        ("time", HOURS, "2000-01-01T06:00:2000-01-01T18:00", [5, 6, 7]),
        ("time", HOURS, "2000-01-02 12:00:", [10, 11]),
        ("time", HOURS, "2000-01-01:1999", list(range(8))),
        ("time", HOURS, slice(HOURS[1], HOURS.values[2]), [1, 2]),
        ("time", MONTHS_360, "0002-02-30:2-03", [13, 14]),
        ("step", pd.to_timedelta([0, 6, 12], "h"), "6h:", [1, 2]),
        ("step", pd.to_timedelta([0, 6, 12], "h"), pd.Timedelta("6h"), 1),
        ("site", ["c", "a:1", "b, NY"], "a:1", 1),
        ("site", ["c", "a", "b, NY"], "b, NY", 2),
        ("site", np.array([b"c", b"a", b"b"]), "c:a", [0, 1]),
    ],
)
def test_labels(name, labels, wanted, places):
    assert taken(name, labels, wanted).values.tolist() == places


@pytest.mark.parametrize(
    ("name", "labels", "wanted", "complaint"),
    [
        ("level", [1000, 850, 500, 200, 10], 550, "nearest are: '200', '500', '850'"),
        ("level", [850, 500], "500,700", "no level=700"),
        ("level", [850, 500], "600:700", "selects nothing"),
        ("level", [850, 500], "1:900:2", "no step"),
        ("level", [850, 500], "high", "holds numbers"),
        ("lon", EAST[3:9], "210:120", "two ways"),
        ("lon", EAST[::-1], "90:30", "two ways"),
        ("lon", EAST, "-60:", "Give both ends"),
        ("time", HOURS, "2000-01-01T07", "'2000-01-01T06:00:00', '2000-01-01T12:00:00'"),
        ("time", HOURS, "20000101", "holds dates"),
        ("time", HOURS, "1999-13", "holds dates"),
        ("step", pd.to_timedelta([0, 6], "h"), "6", "with its unit"),
        ("site", ["Amos", "Vancouver"], "vancuver", "nearest are: 'Vancouver'"),
    ],
)
def test_refusals(name, labels, wanted, complaint):
    with pytest.raises(ValueError, match=complaint):
        taken(name, labels, wanted)


def test_other_coordinates():
    coords = {"lat": ("site", [10, 50, 55, 60]), "lon": ("site", [0, 355, 90, 5]), "level": 500}
    data = xr.Dataset({"v": ("site", np.arange(4))}, coords)
    assert select_labels(data, {"lat": "40:", "lon": "-10:10", "level": 500}).v.values.tolist() == [1, 3]
    for sel, complaint in (({"site": 1}, "no coordinate"), ({"x": 1}, "no dimension"), ({"level": 8}, "no level=8")):
        with pytest.raises(ValueError, match=complaint):
            select_labels(data, sel)


def test_spellings_of_one_selection():
    assert described({"lat": slice(0.0, 60.5), "level": [500]}) == described({"level": "500.0", "lat": "0:60.5"})


def test_only_the_chunks_of_a_selection_are_read(tmp_path):
    path = tmp_path / "in.zarr"
    FIELD.to_zarr(path, encoding={"z": {"chunks": (6, 1, 2, 3)}}, consolidated=False, zarr_format=2)
    for chunk in (path / "z").glob("[0-9]*"):
        time, level, lat, lon = map(int, chunk.name.split("."))
        if time == 0 or level == 0 or lat == 2 or lon in (1, 2):
            chunk.write_bytes(b"damaged")
    data = sfa.open_data(path, sel=SEL)
    xr.testing.assert_equal(data.compute(), CUT)
    (part,) = open_table(data).matrix.parts
    assert not part.is_graph
    assert part.chunks == ((6, 6, 6), (2, 1), (2, 2))
    model = sfa.PCA(2).fit(data)
    assert_allclose(model.explained_variance_, sfa.PCA(2).fit(CUT).explained_variance_)
    wider = sfa.open_data(path, sel={"level": 500, "time": "1990-07:"})
    assert not match_table(wider, model.layout_, "PCA").matrix.parts[0].is_graph
    assert_allclose(model.transform(wider), model.transform(CUT))


@pytest.mark.parametrize("parts", [1, 3])
def test_netcdf_files(tmp_path, parts):
    for number, times in enumerate(np.array_split(np.arange(24), parts)):
        FIELD.isel(time=times).to_netcdf(tmp_path / f"{number}.nc")
    xr.testing.assert_equal(sfa.open_data(tmp_path / "*.nc", sel=SEL).compute(), CUT)


def test_absent_chunks_count_only_within_the_selection(tmp_path):
    path = tmp_path / "in.zarr"
    whole = (100 * FIELD).astype("int16")
    whole.to_zarr(path, encoding={"z": {"chunks": (12, 1, 6, 12)}}, consolidated=False)
    Path(path / "z/c/1/0/0/0").unlink()
    assert not sfa.PCA(2).fit(sfa.open_data(path, sel={"level": 500})).warnings_
    with pytest.raises(sfa.DoubtError, match=r"1 of the 4 chunks of 'z' are absent .*c/1/0/0/0"):
        sfa.PCA(2).fit(sfa.open_data(path, sel={"level": 850}))


def test_the_budget_counts_the_stored_chunk(tmp_path):
    group = zarr.open_group(tmp_path / "in.zarr")
    group.create_array("v", shape=(1000, 10**5), chunks=(1000, 10**5), dtype="f4", dimension_names=("time", "x"))
    group.create_array("x", data=np.arange(1, 10**5 + 1), dimension_names=("x",))
    assert sfa.plan(sfa.PCA(2), sfa.open_data(tmp_path / "in.zarr", sel={"x": "1:10"})).peak_bytes > 8e8


def test_a_window_in_any_order(tmp_path):
    FIELD.to_zarr(tmp_path / "in.zarr", encoding={"z": {"chunks": (5, 1, 2, 2)}}, consolidated=False)
    whole = open_table(tmp_path / "in.zarr").matrix.parts[0].source
    places = [np.array([23, 0, 1, 12]), 1, np.arange(6)[::-1], np.array([0, 3, 11])]
    expected = FIELD.z.isel(dict(zip(FIELD.z.dims, places, strict=True))).values
    assert_array_equal(Window(whole, places)[1:, :, 1:], expected[1:, :, 1:])


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Denver", "UTC"])
def test_a_day_of_zoned_labels_is_the_day_that_they_show(zone):
    times = pd.date_range("2000", periods=72, freq="h", tz=zone)
    data = xr.Dataset({"v": (("time", "x"), np.arange(144.0).reshape(72, 2))}, {"time": times})
    assert_array_equal(sfa.open_data(data, sel={"time": "2000-01-02"}).v, data.v[24:48])
    if zone != "UTC":
        with pytest.raises(ValueError, match="without the Z"):
            sfa.open_data(data, sel={"time": "2000-01-02T06:00Z"})
