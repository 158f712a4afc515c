"""Absurd sizes, in a parameter or a header, are refused in words, before anything of that size is built."""

import itertools
import os
import tracemalloc

import dask
import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import scalable_fa as sfa
from scalable_fa.engine.budget import BASELINE, MIB

HUGE = 10**12
X = np.random.default_rng(0).laplace(size=(60, 10))


@pytest.fixture(autouse=True)
def small_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dask.config.set({"scalable_fa.memory": BASELINE + 200 * MIB}):
        yield


@pytest.fixture(scope="module")
def model():
    return sfa.PPCA(2).fit(X)


def assert_refused(call, words):
    tracemalloc.start()
    try:
        with pytest.raises((ValueError, MemoryError), match=words):
            call()
        assert tracemalloc.get_traced_memory()[1] < 100 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: sfa.ICA(2, n_init=HUGE).fit(X), "n_init"),
        (lambda model: sfa.FactorAnalysis(2, n_init=HUGE).fit(X), "n_init"),
        (lambda model: sfa.MixtureOfFactorAnalyzers(n_init=HUGE).fit(X), "n_init"),
        (lambda model: sfa.PCA(10**400).fit(X), "n_components"),
        (lambda model: sfa.PCA(2, feature_weights=range(HUGE)).fit(X), "feature_weights"),
        (lambda model: sfa.PCA(2).fit(X, sample_weight=range(HUGE)), "sample_weight"),
        (lambda model: sfa.bootstrap(model, X, n_resamples=HUGE), "n_resamples"),
        (lambda model: sfa.bootstrap(model, X, n_resamples=10**6), "resamples"),
        (lambda model: sfa.select(model, X, "impute", folds=HUGE, n_components=[1]), "folds"),
        (lambda model: sfa.select(model, X, "cv", folds=61, n_components=[1]), "folds"),
        (lambda model: sfa.select(model, X, n_components=range(1, 999), max_iter=range(1, 999)), "candidates"),
        (lambda model: model.flip(itertools.repeat(0)), "components"),
        (lambda model: model.sample(10**18), "n_samples"),
        (lambda model: model.transform([[0.0] * 10**5] * 10**5), "budget"),
    ],
)
def test_an_absurd_parameter_is_refused(model, call, words):
    assert_refused(lambda: call(model), words)


@pytest.mark.parametrize(
    ("shape", "chunks", "shards"),
    [
        ((10**18, 10), (1000, 10), None),
        ((HUGE, 10), (1000, 10), None),
        ((100, 10**8), (1, 10**6), None),
        ((10**5, 10**5), (1, 1), None),
        ((10**9, 10), (10**9, 10), None),
        ((100, 10), (HUGE, 10), None),
        ((100, 10), (1, 10), (HUGE, 10)),
    ],
)
def test_an_absurd_zarr_header_is_refused(model, shape, chunks, shards):
    zarr.create_array("x.zarr", shape=shape, chunks=chunks, shards=shards, dtype="f4")
    assert_refused(lambda: sfa.plan(sfa.PCA(2), "x.zarr"), "chunks|budget")
    assert_refused(lambda: sfa.write(model.transform("x.zarr"), "z.zarr"), "chunks|budget")


def test_a_giant_coordinate_is_not_read():
    group = zarr.open_group("x.zarr")
    group.create_array("v", shape=(10**10, 10), chunks=(10**6, 10), dtype="f4", dimension_names=["time", "x"])
    group.create_array("time", shape=(10**10,), chunks=(10**6,), dtype="f8", dimension_names=["time"])
    with netCDF4.Dataset("x.nc", "w") as file:
        file.createDimension("time", 10**10)
        for name in ("time", "v"):
            file.createVariable(name, "f8", ("time",), chunksizes=(10**6,))
    for path in ("x.zarr", "x.nc"):
        assert_refused(lambda path=path: sfa.open_data(path), "'time'.*budget")


@pytest.mark.parametrize(
    ("shape", "chunks", "shards"),
    [((10**8, 10**4), (1000, 250), None), ((10**9, 256), (4, 256), (10**6, 256))],
)
def test_terabytes_in_millions_of_chunks_are_planned(shape, chunks, shards):
    zarr.create_array("x.zarr", shape=shape, chunks=chunks, shards=shards, dtype="f4")
    with dask.config.set({"scalable_fa.memory": "4GiB"}):
        assert sfa.plan(sfa.PCA(2), "x.zarr").shape == shape


def test_a_parquet_footer_that_claims_more_rows_is_refused(tmp_path):
    pytest.importorskip("pyarrow")
    pd.DataFrame(np.ones((7777, 2)), columns=["a", "b"]).to_parquet("x.parquet")
    content = (tmp_path / "x.parquet").read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    for claimed in (10**6, HUGE):
        footer = content[start:-8].replace(thrift_integer(7777), thrift_integer(claimed))
        (tmp_path / "y.parquet").write_bytes(content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
        assert_refused(lambda: sfa.PCA(1).fit("y.parquet"), "y.parquet is damaged")


def thrift_integer(number):
    """Twice the number, seven bits to a byte, with the top bit set in all but the last."""
    digits = [2 * number >> shift & 127 for shift in range(0, (2 * number).bit_length(), 7)]
    return bytes([digit | 128 for digit in digits[:-1]] + digits[-1:])


@pytest.mark.parametrize("name", ["x.csv", "x.npy", "x.nc", "folder/0.parquet"])
def test_a_pipe_is_refused(tmp_path, name):
    (tmp_path / "folder").mkdir()
    os.mkfifo(name)
    with pytest.raises(ValueError, match=r"pipe|no Parquet files"):
        sfa.PCA(1).fit(name.split("/")[0])


@pytest.mark.parametrize("item", [da.ones((10**6, 10**4)), pd.DataFrame(X), xr.Dataset({"v": (("t", "x"), X)})])
def test_a_list_of_tables_is_refused_unread(item):
    with pytest.raises(TypeError, match="Join them"):
        sfa.PCA(1).fit([item, item])


def test_a_list_that_contains_itself_is_refused():
    rows = []
    rows += [rows, rows]
    with pytest.raises(ValueError, match="contains itself"):
        sfa.PCA(1).fit(rows)


@pytest.mark.parametrize("row", [list, tuple, np.array, pd.Series, xr.DataArray])
def test_a_list_of_rows_is_still_an_input(model, row):
    np.testing.assert_allclose(model.transform([row(values) for values in X]), model.transform(X))
