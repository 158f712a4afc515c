"""A damaged input is named, whichever way it is read."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import dask.array as da
import fsspec
import netCDF4
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import scalable_fa as sfa
from tests.planted import linear

X = linear(4000, 70).astype("f4")


def run_apart(code, **environment):
    """The last line that some code prints in a process of its own, which must end well."""
    command = [sys.executable, "-c", f"import scalable_fa as sfa\n{code}"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.splitlines()[-1]


BLOSC = zarr.codecs.BloscCodec(shuffle="noshuffle")
STORES = {
    "blosc 2": {"chunks": (1000, 70), "zarr_format": 2, "compressors": numcodecs.Blosc(shuffle=0)},
    "small blosc 3": {"chunks": (100, 70), "compressors": BLOSC},
    "shards": {"chunks": (250, 70), "shards": (1000, 70)},
    "index first": {
        "chunks": (250, 70),
        "shards": {"shape": (1000, 70), "index_location": "start"},
        "compressors": BLOSC,
    },
}


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
@pytest.mark.parametrize("name", STORES)
def test_a_truncated_chunk_or_shard(name, share):
    array = zarr.create_array("a.zarr", data=X, **STORES[name])
    chunk = Path("a.zarr", array.metadata.encode_chunk_key((1, 0)))
    os.truncate(chunk, int(share * chunk.stat().st_size))
    for data in ("a.zarr", da.from_zarr(array)[5:, [3, 1, 2]].astype(float)):
        with pytest.raises(ValueError, match=r"chunk (c/)?1.0 of the input is corrupt"):
            sfa.PCA(2).fit(data)


VIEWS = {
    "path": lambda: sfa.open_data("a.zarr").a,
    "xarray": lambda: xr.open_zarr("a.zarr", consolidated=False).a,
    "dask": lambda: xr.DataArray(da.from_zarr("a.zarr/a"), dims=("time", "x")),
}


@pytest.fixture(params=VIEWS)
def view(request):
    xr.Dataset({"a": (("time", "x"), X.astype("i4") + 99)}).chunk(time=1000).to_zarr("a.zarr", consolidated=False)
    return VIEWS[request.param]()


def test_an_absent_chunk_is_found_behind_slices_and_casts(view):
    some = view.isel(x=slice(10)).astype(float)
    model = sfa.PCA(2).fit(some)
    shutil.rmtree("a.zarr/a/c/2")
    for use in (sfa.PCA(2).fit, model.transform, model.score, sfa.summarize):
        with pytest.raises(sfa.DoubtError, match=r"1 of the 4 chunks .*c/2/0"):
            use(some)
    with warnings.catch_warnings(action="error"):
        sfa.PCA(2).fit(some.isel(time=slice(2000)))


def test_a_store_that_cannot_be_seen(view):
    model = sfa.PCA(2).fit(view[5:])
    scores = model.transform(view[5:].astype(float))
    os.rename("a.zarr", "b.zarr")  # noqa: PTH104
    # Older Dask leaves the store unopened, and then Zarr itself notices.
    with pytest.raises(FileNotFoundError, match=r"every worker must see it|a\.zarr/a does not exist"):
        scores.compute()


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize(("records", "names"), [(True, "a"), (True, "ab"), (False, "ab")])
def test_a_netcdf_3_file_that_lacks_its_last_value(form, records, names):
    with netCDF4.Dataset("a.nc", "w", format=form) as file:
        file.history = "long " * 100
        file.createDimension("time", None if records else 9)
        file.createDimension("x", 3)
        for name in names:
            file.createVariable(name, "i2", ("time", "x"))[:] = 100 * X[:9, :3]
    assert sfa.PCA(1).fit("a.nc").n_samples_ == 9
    for length in (Path("a.nc").stat().st_size - 3, 100):
        os.truncate("a.nc", length)
        with pytest.raises(ValueError, match="shorter than its header says"):
            sfa.open_data("a.nc")


def test_a_remote_npy_file_that_is_short_or_comes_whole(monkeypatch, small_blocks):
    files = fsspec.filesystem("memory")
    np.save("a.npy", X)
    files.pipe_file("/damage/short.npy", Path("a.npy").read_bytes()[: -70 * 4])
    with pytest.raises(ValueError, match="is cut short"):
        sfa.PCA(2).fit("memory://damage/short.npy")
    files.put_file("a.npy", "/damage/whole.npy")
    monkeypatch.setattr(type(files), "cat_file", lambda *_, **__: Path("a.npy").read_bytes())
    with pytest.raises(ValueError, match="ignores ranges"):
        sfa.PCA(2).fit("memory://damage/whole.npy")


@pytest.mark.slow
def test_query_planning_falls_back_on_the_plain_graph():
    zarr.create_array("a.zarr", data=X, chunks=(1000, 70))
    code = """
import dask.array as da, numpy as np, zarr
array = da.from_array(zarr.open("a.zarr"), (1000, 70))
for data in ("a.zarr", array, array[:, :9] * 1):
    model = sfa.PCA(2).fit(data)
    scores = model.transform(data).compute()
sfa.write(model.transform(data), "scores.zarr")
in_memory = model.transform(zarr.open("a.zarr")[:, :9])
print(np.allclose([zarr.open("scores.zarr")[:], scores], in_memory, atol=1e-4), model.mean_[0])
"""
    same, mean = run_apart(code, DASK_ARRAY__QUERY_PLANNING="True").split()
    assert (same, float(mean)) == ("True", pytest.approx(X[:, 0].mean(), abs=1e-4))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_netcdf_files_are_not_left_open_and_may_be_opened_again():
    names = np.array([f"station {number}" for number in range(70)], object)
    for number in range(12):
        coords = {"time": np.arange(300) + 300 * number, "name": ("x", names)}
        xr.Dataset({"a": (("time", "x"), X[:300])}, coords).to_netcdf(f"{number}.nc")
    code = """
import gc, os, xarray as xr
kept = [sfa.PCA(2).fit("*.nc").transform("*.nc"), xr.open_dataset("0.nc")]
for count in range(1, 5):
    sfa.PCA(count).fit("0.nc")
    gc.collect()
kept[0].compute()
kept[1].load().close()
print(sum(os.path.realpath(f"/proc/self/fd/{name}").endswith(".nc") for name in os.listdir("/proc/self/fd")))
"""
    assert run_apart(code) == "0"
