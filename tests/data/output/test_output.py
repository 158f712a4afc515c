"""Results written as NetCDF, read back by xarray, by netCDF4 and by ncdump."""

import shutil
import subprocess

import dask.array as da
import fsspec
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.data.output.writer import check_result


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def grid():
    values = np.random.default_rng(0).normal(size=(12, 4, 5))
    values[3, 1, 1] = np.nan
    coords = {
        "time": xr.date_range("2000-02-25", periods=12, calendar="360_day", use_cftime=True),
        "y": ("y", np.arange(4.0), {"standard_name": "grid_latitude"}),
        "x": ["a", "bé", "c", "d", ""],
        "height": (("y", "x"), np.arange(20.0).reshape(4, 5)),
        "run": "first",
    }
    return xr.Dataset({"rain": (("time", "y", "x"), values, {"units": "mm"})}, coords, {"title": "Rain"})


def failing():
    def fail(block):
        raise RuntimeError("The source is gone.")

    return da.ones((4, 2), chunks=2).map_blocks(fail, meta=np.empty((0, 0)))


@pytest.mark.parametrize("chunks", [None, {"time": 5}, {"time": (1, 7, 4), "x": 2}])
def test_values_labels_and_attributes_come_back(chunks):
    data = grid().assign(wet=grid().rain > 0, count=("time", np.arange(12, dtype=">i2")), total=3.5)
    sfa.write(data.chunk(chunks) if chunks else data, "out.nc")
    xr.testing.assert_identical(xr.load_dataset("out.nc"), data)
    xr.testing.assert_equal(sfa.open_data("out.nc", "rain").rain, data.rain)


@pytest.mark.skipif(not shutil.which("ncdump"), reason="ncdump is not on the PATH")
def test_ncdump_reads_it():
    sfa.write(grid().chunk(time=5), "out.NC")
    text = subprocess.run(["ncdump", "-s", "out.NC"], capture_output=True, text=True, check=True).stdout
    for line in ('_Format = "netCDF-4"', 'rain:units = "mm"', 'time:calendar = "360_day"', '"bé"'):
        assert line in text


def test_stacked_labels_times_and_their_bounds():
    days = pd.date_range("2001-01-01", periods=3)
    data = grid().isel(time=slice(3)).stack(cell=("y", "x")).assign_coords(time=("time", days, {"bounds": "ends"}))
    data.coords["ends"] = (("time", "side"), days.values[:, None] + np.array([-12, 12], "m8[h]"))
    data.coords["seen"] = ("time", pd.to_datetime(["2001-01-01", None, "2003-01-01"]))
    data.coords["lead"] = ("time", pd.to_timedelta([1, 2, 3], "h"))
    sfa.write(data, "out.nc")
    xr.testing.assert_equal(xr.load_dataset("out.nc", decode_coords="all").set_index(cell=["y", "x"]), data)
    with netCDF4.Dataset("out.nc") as file:
        assert file["time"].units == file["ends"].units
        assert file["seen"][:].mask.tolist() == [False, True, False]


@pytest.mark.parametrize("shape", [(), (3,), (3, 2), (0, 2), (3, 2, 4)])
@pytest.mark.parametrize("wrap", [np.asarray, da.asarray])
def test_bare_arrays_are_named(shape, wrap):
    values = np.random.default_rng(0).normal(size=shape)
    sfa.write(wrap(values), "out.nc")
    found = xr.load_dataset("out.nc")["values"]
    assert found.dims == [(), ("sample",), ("sample", "feature"), ("sample", "feature_1", "feature_2")][len(shape)]
    assert_array_equal(found, values)


def test_attributes_of_any_type():
    attrs = {"none": None, "yes": True, "words": ["a", "b"], "tree": {"a": [1]}, "flags": np.array([1, 2], "i1")}
    sfa.write(xr.DataArray([1.0], attrs=attrs), "out.nc")
    found = xr.load_dataarray("out.nc").attrs
    assert found.pop("flags").dtype == "i1"
    assert found == {"yes": 1, "words": ["a", "b"], "tree": '{"a": [1]}'}


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_only_true_attributes_are_written(name):
    data = grid().assign_coords(pole=((), 0, {"grid_mapping_name": "rotated_latitude_longitude"}))
    data["other"] = data.rain.assign_attrs(grid_mapping="gone")
    data.rain.attrs |= {"valid_range": [0, 1], "scale_factor": 0.1, "ancillary_variables": "gone other"}
    data.rain.attrs["cell_measures"] = "volume: gone area: height"
    data.rain.encoding["grid_mapping"] = "pole"
    data.y.attrs["bounds"] = "gone"
    before = data.copy(deep=True)
    sfa.write(data, name)
    xr.testing.assert_identical(data, before)
    found = xr.load_dataset(name)
    assert_array_equal(found.rain, data.rain)
    kept = {"units": "mm", "ancillary_variables": "other", "cell_measures": "area: height", "grid_mapping": "pole"}
    assert found.rain.attrs == kept
    assert found.other.attrs["grid_mapping"] == "pole"
    assert "bounds" not in found.y.attrs


@pytest.mark.parametrize("opened", [sfa.open_data, xr.open_dataset, lambda name: xr.open_dataset(name, chunks=2)])
def test_a_result_that_is_read_from_netcdf(opened):
    data = grid().fillna(0)
    data.to_netcdf("in.nc")
    model = sfa.PCA(2).fit(data)
    sfa.write(opened("in.nc"), "copy.nc")
    sfa.write(model.reconstruct(opened("in.nc")), "out.nc")
    assert_array_equal(xr.load_dataset("copy.nc").rain, data.rain)
    assert_allclose(xr.load_dataset("out.nc").rain, model.reconstruct(data).rain)


@pytest.mark.parametrize("remote", [False, True])
def test_what_is_replaced_and_what_never_is(remote, tmp_path):
    root = f"memory://{tmp_path.name}" if remote else str(tmp_path)
    files, place = fsspec.core.url_to_fs(root)
    path = f"{root}/out.nc"
    xr.Dataset({"v": ("x", [1.0])}).to_zarr(path, consolidated=False)
    for number in (1.0, 2.0):  # first a folder, then a file
        for refused in (check_result, lambda *where: sfa.write(failing(), *where)):
            with pytest.raises(FileExistsError, match="already exists"):
                refused(path, False)
        before = files.cat(files.find(place))
        with pytest.raises(RuntimeError, match="source is gone"):
            sfa.write(failing(), path, overwrite=True)
        assert files.cat(files.find(place)) == before
        sfa.write(np.full((2, 2), number), path, overwrite=True)
        assert files.find(place) == [f"{place}/out.nc"]
        with netCDF4.Dataset("copy", memory=files.cat_file(path)) as file:
            assert file["values"][0, 0] == number
    for content in (b"", b"CDF of my thesis", b"\x89HDF\r\n\x1a\n and no more"):
        files.pipe_file(path, content)
        with pytest.raises(FileExistsError, match="not a NetCDF file"):
            sfa.write(np.ones(2), path, overwrite=True)
        assert files.cat_file(path) == content


def test_an_old_zarr_folder_with_a_netcdf_name_opens(tmp_path):
    sfa.write(grid(), "old.zarr")
    (tmp_path / "old.zarr").rename("old.nc")
    assert_array_equal(sfa.open_data("old.nc").rain, grid().rain)


@pytest.mark.parametrize("name", ["a/b", " a", "a\n"])
def test_a_name_that_netcdf_forbids(name, tmp_path):
    with pytest.raises(ValueError, match="Rename"):
        sfa.write(xr.Dataset({name: ("x", [1.0])}), "out.nc")
    assert not list(tmp_path.iterdir())


def test_an_integer_that_would_be_read_as_a_gap():
    with pytest.warns(UserWarning, match="65535"):
        sfa.write(np.array([1, 65535], "u2"), "out.nc")


def test_commands_write_netcdf_but_never_over_their_input():
    grid().fillna(0).to_netcdf("in.nc")
    run = CliRunner().invoke
    assert run(app, ["fit", "in.nc", "--model", "pca", "-k", "2", "-o", "model.zarr"]).exit_code == 0
    for _ in range(2):
        assert run(app, ["transform", "model.zarr", "in.nc", "-o", "out.nc", "--overwrite"]).exit_code == 0
    assert run(app, ["transform", "model.zarr", "in.nc", "-o", "in.nc", "--overwrite"]).exit_code != 0
    assert run(app, ["fit", "in.nc", "--model", "pca", "-k", "2", "-o", "out.nc", "--overwrite"]).exit_code != 0
    assert xr.load_dataset("out.nc").scores.shape == (12, 2)
    assert "rain" in xr.load_dataset("in.nc")


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_values_that_are_still_packed_keep_their_packing(dtype):
    grid().to_netcdf("in.nc", encoding={"rain": {"dtype": dtype, "scale_factor": 0.01, "_FillValue": -9999}})
    sfa.write(xr.load_dataset("in.nc", mask_and_scale=False), "out.nc")
    assert_allclose(xr.load_dataset("out.nc").rain, grid().rain, atol=0.01)


def test_a_declared_gap_stays_a_gap():
    sfa.write(xr.DataArray([1.0, -999.0], attrs={"missing_value": -999}).chunk(), "out.nc")
    assert_array_equal(xr.load_dataarray("out.nc"), [1, np.nan])
