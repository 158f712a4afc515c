"""Planted rows, stores that grow, and the command line in this process."""

import json
import os

import numpy as np
import pandas as pd
import xarray as xr
import zarr
from typer.testing import CliRunner

from scalable_fa.cli import app


def planted(rows, width=6, count=2, seed=0):
    generator = np.random.default_rng(seed)
    loadings = generator.normal(size=(count, width)) * 2 * 0.8 ** np.arange(count)[:, None]
    return generator.laplace(size=(rows, count)) @ loadings + generator.normal(size=(rows, width)) + 3


def stored(path, values, chunks, **options):
    array = zarr.create_array(str(path), shape=values.shape, chunks=chunks, dtype=values.dtype, **options)
    array[:] = values
    return array


def ocean(days):
    """Two variables on a 4 x 4 grid, with land in one corner and at one more point."""
    values = planted(days, 32).reshape(days, 2, 4, 4)
    values[:, :, :2, :2] = values[:, :, 3, 3] = np.nan
    dims = ("time", "lat", "lon")
    coords = {"time": pd.date_range("2020-01-01", periods=days), "lat": [0.0, 20, 40, 60], "lon": range(4)}
    return xr.Dataset({"sst": (dims, values[:, 0]), "salt": (dims, values[:, 1])}, coords)


def stored_ocean(path, dataset, chunks=(10, 2, 2), **encoding):
    if not encoding and dataset.sst.dtype.kind == "f":
        encoding = {"fill_value": np.nan}  # which older xarray does not choose by itself
    encodings = {name: {"chunks": chunks, **encoding} for name in dataset.data_vars}
    dataset.to_zarr(path, encoding=encodings, consolidated=False, write_empty_chunks=False)


def append(path, dataset):
    dataset.to_zarr(path, append_dim="time", consolidated=False, write_empty_chunks=False)


def cli(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def update(source, *flags, model="pca", code=0):
    """Update `state` in the current folder. Gives the outcome, or the error's text."""
    result = cli("update", source, "--model", model, "-k", 2, "--state", "state", "--json", *flags, code=code)
    return json.loads(result.stdout) if code in (0, 3) else result.stderr


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


def touch_all(folder):
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))


def assert_same_fit(model, expected, tolerance=1e-8):
    """Up to the order and signs of the components."""
    assert model.n_samples_ == expected.n_samples_
    np.testing.assert_allclose(model.mean_, expected.mean_, atol=tolerance)
    np.testing.assert_allclose(model.align_to(expected).components_, expected.components_, atol=tolerance)
