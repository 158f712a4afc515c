"""A folder of tables from some sites, and what a state has made of it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa

SENSORS = list("abcdef")
MIXING = np.random.default_rng(0).normal(size=(2, 6))


def day(number, site="A", rows=48, seed=0):
    rng = np.random.default_rng([number, ord(site), seed])
    frame = pd.DataFrame(5 + rng.normal(size=(rows, 2)) @ MIXING + 0.5 * rng.normal(size=(rows, 6)), columns=SENSORS)
    start = pd.Timestamp("2024-03-01") + pd.Timedelta(days=number)
    return frame.assign(time=start + pd.to_timedelta(np.arange(rows) * (86400 // max(rows, 1)), "s"), site=site)


def put(name, frame, append=False):
    pytest.importorskip("pyarrow")
    path = Path("in") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        frame.to_parquet(path, index=False)
    else:
        frame.to_csv(path, index=False, mode="a" if append else "w", header=not (append and path.exists()))
    return frame


def night(model=None, state="state", **options):
    return sfa.update(model or sfa.PPCA(2), "in", state, index=["time", "site"], **options)


def latest(state="state"):
    return sfa.load(f"{state}/latest.zarr")


def scored():
    stores = (xr.open_zarr(path) for path in sorted(Path("state/scores").glob("[0-9]*.zarr")))
    return pd.concat(store[["p_value"]].to_dataframe() for store in stores)


def assert_holds(frames, weights=None, tolerance=1e-9):
    """That the model is of just these rows."""
    rows = pd.concat(frames)[SENSORS]
    expected = sfa.summarize(rows, weights)
    found = latest().summary_
    assert_allclose(found.count, expected.count, rtol=tolerance)
    assert_allclose(found.mean, expected.mean, atol=tolerance)
    assert_allclose(found.covariance, expected.covariance, atol=10 * tolerance)
