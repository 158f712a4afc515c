"""scalable-fa, through its public interface and with default settings."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr

import scalable_fa as sfa
from benchmarks import errors
from benchmarks.contenders import IN_MEMORY_SECONDS, Contender
from benchmarks.trial import Trial
from benchmarks.workloads import N_CLUSTERS, load_reference


def pca(trial: Trial, solver: str = "auto") -> None:
    model = _fit(trial, sfa.PCA(trial.n_components, solver=solver, **trial.options))
    trial.judge(errors.singular_values, model.singular_values_)


tsqr = partial(pca, solver="tsqr")
gram = partial(pca, solver="gram")
krylov = partial(pca, solver="krylov")


def _with_nothing_compiled(method: str, trial: Trial) -> None:
    """The first fit after an install."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder
        if numba := sys.modules.get("numba"):
            numba.core.config.reload_config()
        Contender(method, "").load()(trial)


first_pca = partial(_with_nothing_compiled, "pca")
first_ica = partial(_with_nothing_compiled, "unmix")


def masked_pca(trial: Trial) -> None:
    model = _fit(trial, sfa.PCA(trial.n_components, feature_weights=load_reference(trial.store)["chosen"]))
    trial.judge(errors.singular_values_of_chosen, model.singular_values_)


def pca_without_scratch(trial: Trial) -> None:
    with dask.config.set({"scalable_fa.scratch": 0}):
        pca(trial)


def pca_of_anomalies(trial: Trial) -> None:
    _fit(trial, sfa.PCA(trial.n_components, climatology="month", detrend=True, **trial.options))


def one_row(trial: Trial) -> None:
    rows = zarr.open_array(trial.path, mode="r")[:20_000].astype(np.float32)
    model = sfa.PCA(trial.n_components).fit(rows)
    trial.time(lambda: model.transform(rows[:1]), IN_MEMORY_SECONDS)


def ppca(trial: Trial) -> None:
    trial.judge(errors.subspace, _fit(trial, sfa.PPCA(trial.n_components)).components_)


def fill(trial: Trial) -> None:
    """Fit, and fill every day."""
    from benchmarks.realistic import JUDGED_EVERY

    model = sfa.PPCA(trial.n_components)

    def fit_and_fill() -> np.ndarray:
        filled = model.fit(trial.path).impute(trial.path).sst.data
        return filled.map_blocks(lambda days: days[::JUDGED_EVERY].copy(), meta=filled._meta).compute()

    with _settings(trial):
        trial.judge(errors.filled_values, trial.time(fit_and_fill))
    trial.measurement.passes = int(model.n_passes_)


def factor_analysis(trial: Trial) -> None:
    trial.judge(errors.noise_variances, _fit(trial, sfa.FactorAnalysis(trial.n_components)).noise_variance_)


def ica(trial: Trial) -> None:
    trial.judge(errors.amari, _fit(trial, sfa.ICA(trial.n_components)).components_)


def mixture(trial: Trial) -> None:
    model = sfa.MixtureOfFactorAnalyzers(n_clusters=N_CLUSTERS, n_components=trial.n_components)
    trial.judge(errors.log_likelihood, _fit(trial, model).log_likelihood_)


def accessor(trial: Trial) -> None:
    import xarray as xr

    with _settings(trial):
        trial.measurement.planned_bytes = int(sfa.plan(sfa.PCA(trial.n_components), trial.path).peak_bytes)
        model = trial.time(lambda: xr.open_zarr(trial.path, consolidated=False).fa.pca(trial.n_components))
    trial.measurement.passes = int(model.n_passes_)
    trial.judge(errors.singular_values, model.singular_values_)


def transform(trial: Trial) -> None:
    write = sfa.write
    with _settings(trial), tempfile.TemporaryDirectory(dir=trial.store.parent) as folder:
        model = sfa.PCA(trial.n_components).fit(trial.path)
        trial.time(lambda: write(model.transform(trial.path), f"{folder}/scores.zarr"))


def pca_in_memory(trial: Trial) -> None:
    trial.judge(errors.singular_values, _fit_in_memory(trial, sfa.PCA).singular_values_)


def factor_analysis_in_memory(trial: Trial) -> None:
    trial.judge(errors.noise_variances, _fit_in_memory(trial, sfa.FactorAnalysis).noise_variance_)


def show_help(trial: Trial) -> None:
    command = [Path(sysconfig.get_path("scripts")) / "scalable-fa", "--help"]
    trial.time(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    trial.measurement.peak_bytes = None  # the work was another process's


def _settings(trial: Trial) -> dask.config.set:
    return dask.config.set({"scalable_fa.memory": trial.budget} if trial.budget else {})


def _fit(trial: Trial, model: Any) -> Any:
    data = trial.input()
    with _settings(trial):
        if trial.store.suffix != ".csv":  # which a plan would parse as well
            trial.measurement.planned_bytes = int(sfa.plan(model, data).peak_bytes)
        trial.time(lambda: model.fit(data))
    trial.measurement.passes = int(model.n_passes_)
    return model


def _fit_in_memory(trial: Trial, estimator: type) -> Any:
    data = zarr.open_array(trial.path, mode="r")[:].astype(float)
    return trial.time(lambda: estimator(trial.n_components).fit(data), IN_MEMORY_SECONDS)
