"""The least that any fit must do, on Dask's threads with one BLAS thread each."""

import subprocess
import sys
import tempfile
from collections.abc import Callable

import dask
import dask.array as da
import numpy as np
import zarr
from threadpoolctl import threadpool_limits

from benchmarks import errors
from benchmarks.trial import Trial

_PANEL_ROWS = 2048
_SETTLED = 1e-3  # the change in filled values, over the data's deviation: DINEOF's default


def read(trial: Trial) -> None:
    """Decode every chunk."""
    with threadpool_limits(1):
        trial.time(lambda: _sum_over_chunks(trial.path, len))


def read_and_gram(trial: Trial) -> None:
    """Decode every chunk and accumulate its Gram matrix in float64."""
    with threadpool_limits(1):
        trial.time(lambda: _sum_over_chunks(trial.path, _gram))


def read_netcdf(trial: Trial) -> None:
    """Read and unpack every file."""
    import netCDF4

    def read_files() -> None:
        for path in sorted(trial.store.glob("*.nc")):
            with netCDF4.Dataset(path) as file:
                file["sst"][:]

    trial.time(read_files)


def gram_of_rows(trial: Trial) -> None:
    """Stream a store of variants by people into the N x N Gram matrix in float32, and decompose that."""
    import scipy.linalg

    def decompose() -> np.ndarray:
        calls = zarr.open_group(trial.path, mode="r")["dosage"]
        variants, people = calls.shape
        gram = np.zeros((people, people))
        for start in range(0, variants, calls.chunks[0]):
            slab = calls[start : start + calls.chunks[0]].astype(np.float32)
            slab -= slab.mean(axis=1, keepdims=True)
            gram += slab.T @ slab
        return scipy.linalg.eigh(gram, subset_by_index=(people - trial.n_components, people - 1))[0]

    trial.judge(errors.singular_values, np.sqrt(trial.time(decompose)[::-1]))


def svd_fill(trial: Trial) -> None:
    """Load everything, and fill the gaps from a truncated SVD until they settle, as DINEOF does at one size."""
    from benchmarks.realistic import JUDGED_EVERY

    filled = trial.time(lambda: _svd_fill(zarr.open_group(trial.path, mode="r")["sst"][:], trial.n_components))
    trial.judge(errors.filled_values, filled[::JUDGED_EVERY])


def _svd_fill(maps: np.ndarray, count: int) -> np.ndarray:
    table = maps.reshape(len(maps), -1)
    sea = ~np.isnan(table).all(axis=0)
    values = table.compress(sea, axis=1)
    gaps = np.isnan(values)
    mean = np.nanmean(values, axis=0, dtype=np.float64).astype(values.dtype)
    values = np.where(gaps, 0, values - mean)
    settled = _SETTLED * np.linalg.norm(values) * np.sqrt(gaps.sum() / (~gaps).sum())
    for _ in range(300):
        leading = np.linalg.eigh(values @ values.T)[1][:, -count:]  # far quicker than numpy.linalg.svd
        change = leading @ (leading.T @ values)
        change -= values
        change *= gaps
        values += change
        if np.linalg.norm(change) < settled:
            break
    table[:, sea] = values + mean
    return maps


def copy(trial: Trial) -> None:
    """Decode every chunk and write it to a new store."""
    with tempfile.TemporaryDirectory(dir=trial.store.parent) as folder:
        trial.time(lambda: da.from_zarr(trial.path).to_zarr(f"{folder}/copy.zarr"))


def start_python(trial: Trial) -> None:
    """Start an interpreter and import the command-line library."""
    trial.time(lambda: subprocess.run([sys.executable, "-c", "import typer"], check=True))
    trial.measurement.peak_bytes = None  # the work was another process's


def _sum_over_chunks(path: str, kernel: Callable) -> np.ndarray:
    stored = zarr.open(path, mode="r")
    blocks = da.from_zarr(stored["sst"] if isinstance(stored, zarr.Group) else stored).to_delayed().ravel()
    return sum(dask.compute(*map(dask.delayed(kernel), blocks)))


def _gram(block: np.ndarray) -> np.ndarray:
    shift = block[0].astype(np.float64)
    panels = (block[start : start + _PANEL_ROWS] - shift for start in range(0, len(block), _PANEL_ROWS))
    return sum(panel.T @ panel for panel in panels)
