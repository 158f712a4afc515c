"""Stores that are slow to answer, and nightly updates of a grid and of a folder of tables."""

import asyncio
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr

from benchmarks import errors
from benchmarks.trial import Trial

LATENCY = 0.1  # seconds a request
STEPS = 8
SITES = ("north", "south")
MINUTES = 1440  # rows from each site, each night
SENSORS = 20


class SlowStore(zarr.storage.WrapperStore):
    """A store that waits before each answer, as a distant bucket does."""

    async def get(self, *arguments: Any, **options: Any) -> Any:
        await asyncio.sleep(LATENCY)
        return await super().get(*arguments, **options)


def _slow_array(trial: Trial) -> zarr.Array:
    return zarr.open_array(SlowStore(zarr.storage.LocalStore(trial.path, read_only=True)), mode="r")


def _budget(trial: Trial) -> dask.config.set:
    return dask.config.set({"scalable_fa.memory": trial.budget} if trial.budget else {})


def read_slowly(trial: Trial) -> None:
    """Zarr's own read of the whole array."""
    array = _slow_array(trial)
    trial.time(lambda: array[:].shape)


def pca_of_slow_store(trial: Trial) -> None:
    import scalable_fa as sfa

    array = _slow_array(trial)
    model = sfa.PCA(trial.n_components)
    with _budget(trial):
        trial.time(lambda: model.fit(array))
    trial.measurement.passes = int(model.n_passes_)
    trial.judge(errors.singular_values, model.singular_values_)


def update(trial: Trial) -> None:
    """The last of the eight steps in which the last quarter of the rows comes. The peak covers all that went before."""
    import scalable_fa as sfa

    estimator = sfa.PCA(trial.n_components, **trial.options)
    step = sfa.open_data(trial.path).sizes["time"] // (4 * STEPS)
    with _budget(trial), tempfile.TemporaryDirectory(dir=trial.store.parent) as state:
        for left in range(STEPS, 0, -1):
            sfa.update(estimator, trial.path, state, holdback=left * step)
        trial.time(lambda: sfa.update(estimator, trial.path, state))
        trial.judge(errors.approximate_singular_values, sfa.load(f"{state}/latest.zarr").singular_values_)


def fifth_night(trial: Trial) -> None:
    _night(trial, 5)


def last_night(trial: Trial) -> None:
    _night(trial, 365)


def _night(trial: Trial, number: int) -> None:
    """Scoring and folding one night's CSV files, after all earlier nights have been run. The median of five reruns."""
    import pandas as pd

    import scalable_fa as sfa

    generator = np.random.default_rng(0)
    loadings = generator.normal(size=(trial.n_components, SENSORS))

    def deliver(folder: Path, night: int) -> None:
        times = pd.date_range(pd.Timestamp("2024") + pd.Timedelta(days=night), periods=MINUTES, freq="min", name="time")
        for site in SITES:
            values = generator.normal(size=(MINUTES, len(loadings))) @ loadings + generator.normal(
                size=(MINUTES, SENSORS)
            )
            (folder / f"site={site}").mkdir(parents=True, exist_ok=True)
            pd.DataFrame(values.round(3), times).add_prefix("sensor").to_csv(folder / f"site={site}" / f"{night}.csv")

    def run(folder: Path) -> float:
        start = time.perf_counter()
        sfa.update(sfa.FactorAnalysis(trial.n_components), folder / "in", folder / "state", index="time", score=True)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory(dir=trial.store.parent) as name:
        folder = Path(name)
        for night in range(number - 1):
            deliver(folder / "in", night)
            run(folder)
        deliver(folder / "in", number - 1)
        (folder / "state").rename(folder / "before")
        seconds = []
        for _ in range(5):
            shutil.copytree(folder / "before", folder / "state")
            seconds.append(run(folder))
            shutil.rmtree(folder / "state")
        trial.measurement.seconds = statistics.median(seconds)
