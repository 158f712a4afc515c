"""Stores that are slow to answer, and nightly updates of a grid."""

import asyncio
import tempfile
from typing import Any

import dask
import zarr

from benchmarks import errors
from benchmarks.trial import Trial

LATENCY = 0.1  # seconds a request
STEPS = 8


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
