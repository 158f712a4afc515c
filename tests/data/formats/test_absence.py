"""Absent chunks stop a fit where their fill is unlike the data, and nowhere else; and what HDF5 and NWB files say."""

import dask
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose

import scalable_fa as sfa

RNG = np.random.default_rng(0)
WARM = 285 + RNG.normal(size=(200, 6))
SPARSE = {
    "counts": RNG.poisson(0.3, (200, 6)).astype(float),
    "rare": (RNG.random((200, 6)) < 0.02) * 3.0,
    "rain": RNG.gamma(0.5, 4, (200, 6)),
}


def with_a_hole(kind, values):
    """The path of a store of `values`, of which rows 40 to 80 were never written."""

    def fill(array):
        array[:40] = values[:40]
        array[80:] = values[80:]

    if kind in ("zarr", "shard"):
        shards = (100, 6) if kind == "shard" else None
        fill(zarr.create_array("a.zarr", shape=values.shape, chunks=(20, 3), shards=shards, dtype="f8"))
        return "a.zarr"
    h5py = pytest.importorskip("h5py")
    if kind == "netcdf":
        with netCDF4.Dataset("a.nc", "w") as file:
            file.createDimension("time", 200)
            file.createDimension("x", 6)
            fill(file.createVariable("v", "f8", ("time", "x"), chunksizes=(20, 3), fill_value=False))
        return "a.nc"
    with h5py.File("a.h5", "w") as file:
        fill(file.create_dataset("x", values.shape, "f8", chunks=(20, 3)))
    layout = h5py.VirtualLayout(values.shape, "f8")
    source = h5py.VirtualSource("a.h5", "x", shape=values.shape)
    for rows in (slice(0, 40), slice(80, 200)) if kind == "unmapped" else (slice(0, 60), slice(60, 200)):
        layout[rows] = source[rows]
    with h5py.File("b.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return {"hdf5": "a.h5/x", "file": "a.h5"}.get(kind, "b.h5/x")


@pytest.mark.parametrize("kind", ["zarr", "shard", "hdf5", "file", "virtual", "unmapped", "netcdf"])
def test_a_fill_that_is_far_from_the_data_stops(kind):
    path = with_a_hole(kind, WARM)
    with pytest.raises(sfa.DoubtError, match="absent") as raised:
        sfa.PCA(1).fit(path)
    assert raised.value.name == "absent_chunks"
    if kind != "netcdf":  # whose unwritten values are undefined
        gaps = sfa.PCA(1, missing="drop_rows").fit(sfa.open_data(path, missing_value=0))
        assert_allclose(gaps.mean_, np.delete(WARM, slice(40, 80), 0).mean(0))


@pytest.mark.parametrize("kind", ["zarr", "shard", "hdf5"])
@pytest.mark.parametrize("name", SPARSE)
def test_a_fill_that_is_usual_in_the_data_passes(kind, name):
    values = SPARSE[name].copy()
    values[40:80] = 0
    assert_allclose(sfa.PCA(1).fit(with_a_hole(kind, values)).mean_, values.mean(0))


def test_zeros_in_one_feature_do_not_excuse_those_of_another():
    with pytest.raises(sfa.DoubtError, match="absent"):
        sfa.PCA(1).fit(with_a_hole("zarr", np.where(np.arange(6) % 3, WARM, SPARSE["counts"])))


def test_a_lost_source_stops_even_among_counts(h5py):
    with h5py.File("a.h5", "w") as file:
        file["x"] = SPARSE["counts"][:100]
        layout = h5py.VirtualLayout((200, 6), "f8")
        layout[:100] = h5py.VirtualSource(".", "x", shape=(100, 6))
        layout[100:] = h5py.VirtualSource("gone.h5", "x", shape=(100, 6))
        file.create_virtual_dataset("all", layout)
    with pytest.raises(sfa.DoubtError, match=r"gone\.h5"):
        sfa.PCA(1).fit("a.h5/all")
    with dask.config.set({"scalable_fa.allow_absent_chunks": True}):
        assert sfa.PCA(1).fit("a.h5/all").n_samples_ == 200


def test_links_are_followed_and_a_broken_one_is_named(h5py):
    with h5py.File("raw.h5", "w") as file:
        file["g/data"] = WARM
    with h5py.File("main.h5", "w") as file:
        file["g/data"] = WARM - 100
        file["far"] = h5py.ExternalLink("raw.h5", "/g")
        file["near"] = h5py.SoftLink("/far/data")
        file["broken"] = h5py.ExternalLink("gone.h5", "/g")
    for name in ("far", "far/data", "near"):
        assert_allclose(sfa.open_data(f"main.h5/{name}"), WARM)
    with pytest.raises(ValueError, match=r"link into .*gone\.h5"):
        sfa.open_data("main.h5/broken/data")


def test_plain_hdf5_has_no_fill_of_netcdf(h5py):
    with h5py.File("a.h5", "w") as file:
        file["x"] = np.array([[1, 65535], [2, 3]], "u2")
    assert_allclose(sfa.open_data("a.h5").x, [[1, 65535], [2, 3]])


def test_each_nwb_file_has_its_own_conversions(h5py):
    stored = RNG.integers(-99, 99, (50, 3)).astype("i2")
    for number in (1, 2):
        with h5py.File(f"{number}.nwb", "w") as file:
            file["e/data"] = stored
            file["e/data"].attrs.update(conversion=0.5 * number, offset=number)
            file["e/channel_conversion"] = [1, 2, 3 * number]
    volts = np.vstack([stored * 0.5 * number * [1, 2, 3 * number] + number for number in (1, 2)])
    assert_allclose(sfa.open_data(["1.nwb/e", "2.nwb/e/data"]), volts)
    with h5py.File("1.nwb") as file:
        assert_allclose(sfa.PCA(1).fit(file["e/data"]).mean_, volts[:50].mean(0))


def test_a_valid_range_is_in_doubt_only_where_it_seems_to_hold():
    def labelled(values, low, high):
        return xr.DataArray(values, dims=("time", "x"), attrs={"valid_range": np.array([low, high], float)})

    data = labelled(np.where(RNG.random(WARM.shape) < 0.2, 0, WARM), 200, 330)
    with pytest.raises(sfa.DoubtError, match="valid range"):
        sfa.PPCA(1).fit(data)
    assert_allclose(sfa.PPCA(1).fit(data.where((data >= 200) & (data <= 330))).mean_, 285, atol=0.5)
    for values in (SPARSE["rain"], SPARSE["rain"] - SPARSE["rain"].mean(0), WARM - 600):
        assert_allclose(sfa.PCA(1).fit(labelled(values, 0, 500)).mean_, values.mean(0), atol=1e-9)
