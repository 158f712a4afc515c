import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from tests.planted import hide, linear

X = linear(60, 6)
DS = xr.Dataset({"v": (("time", "x"), X)}, {"time": xr.date_range("2000", periods=60), "x": np.arange(6)})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("error::xarray.SerializationWarning")
@pytest.mark.parametrize(("units", "numeric"), [("months since 2000-01-01", True), ("days since 1-1-1 0:0:0", False)])
def test_awkward_times_open(units, numeric):
    data = DS.assign_coords(time=("time", np.arange(60.0) + 730_000, {"units": units}))
    data.to_netcdf("t.nc")
    data.to_zarr("t.zarr", consolidated=False)
    for path in ("t.nc", "t.zarr"):
        assert (sfa.open_data(path).time.dtype.kind == "f") == numeric
        assert_allclose(sfa.PCA(2).fit(path).mean_, X.mean(0))


def test_a_variable_by_its_own_path_is_decoded():
    gappy = DS.copy(data={"v": hide(X, 0.1)}).transpose()
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -32767}
    gappy.to_zarr("p.zarr", encoding={"v": packing}, consolidated=False)
    group = zarr.open_group("p.zarr")
    group.create_array("bare", data=np.int16([[2, -1]]), attributes={"scale_factor": 0.5, "missing_value": -1})
    xr.testing.assert_allclose(sfa.open_data("p.zarr/v"), gappy, atol=0.01)
    assert_array_equal(sfa.open_data("p.zarr/bare").bare, [[1, np.nan]])


def test_zeros_of_zarr_2_are_data():
    counts = np.random.default_rng(0).poisson(1, (60, 6)).astype("f4")
    group = zarr.open_group("c.zarr", zarr_format=2)
    group.create_array("v", data=counts, fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["time", "x"]})
    assert_allclose(sfa.PCA(1).fit("c.zarr").mean_, counts.mean(0), rtol=1e-6)
    with pytest.raises(sfa.DoubtError, match="every 0 of 'v'"):
        sfa.PPCA(1).fit(xr.open_zarr("c.zarr", consolidated=False))


def test_unwritten_records_are_gaps():
    with netCDF4.Dataset("u.nc", "w") as file:
        file.createDimension("time", 60)
        file.createDimension("x", 6)
        file.createVariable("v", "f4", ("time", "x"))[:50] = X[:50]
    assert_allclose(sfa.PCA(2).fit("u.nc").mean_, X[:50].mean(0), atol=1e-5)


def test_globs_of_single_variables_and_single_times():
    for name in "abc":
        DS.rename(v=name).to_netcdf(f"var_{name}.nc")
    assert set(sfa.open_data("var_*.nc", ["a", "c"])) == {"a", "c"}
    with pytest.raises(ValueError, match="are: 'a', 'b', 'c'"):
        sfa.open_data("var_*.nc", "d")
    for step in range(4):
        DS.isel(time=step).to_netcdf(f"step_{3 - step}.nc")
    xr.testing.assert_equal(sfa.open_data("step_*.nc"), DS.isel(time=slice(4)))


def test_what_is_not_data_is_explained():
    DS.to_zarr("h.zarr", group="ocean", consolidated=False)
    DS.to_netcdf("h.nc", group="ocean")
    for path in ("h.zarr", "h.nc"):
        with pytest.raises(ValueError, match="only the groups 'ocean'"):
            sfa.open_data(path)
    sfa.PCA(2).fit(X).save("m.zarr")
    with pytest.raises(ValueError, match="saved model"):
        sfa.PCA(1).fit("m.zarr")
