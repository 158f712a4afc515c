"""Other libraries. Those that run on Dask get one BLAS thread for each Dask thread, which suits them best."""

from typing import Any

import numpy as np
import zarr
from threadpoolctl import threadpool_limits

from benchmarks import errors
from benchmarks.contenders import IN_MEMORY_SECONDS
from benchmarks.realistic import sea_table
from benchmarks.trial import Trial
from benchmarks.workloads import N_CLUSTERS, load_reference


def sklearn_pca(trial: Trial) -> None:
    from sklearn.decomposition import PCA

    model = _load_and_fit(trial, PCA(trial.n_components, random_state=0))
    trial.judge(errors.singular_values, model.singular_values_)


def sklearn_arpack(trial: Trial) -> None:
    from sklearn.decomposition import PCA

    matrix = trial.input()
    model = trial.time(lambda: PCA(trial.n_components, svd_solver="arpack", random_state=0).fit(matrix))
    trial.judge(errors.singular_values, model.singular_values_)


def sklearn_arpack_on_subset(trial: Trial) -> None:
    """Take the chosen columns, as scanpy does with a mask, and fit those."""
    from sklearn.decomposition import PCA

    matrix = trial.input()
    chosen = load_reference(trial.store)["chosen"]
    model = trial.time(lambda: PCA(trial.n_components, svd_solver="arpack", random_state=0).fit(matrix[:, chosen]))
    trial.judge(errors.singular_values_of_chosen, model.singular_values_)


def sklearn_one_row(trial: Trial) -> None:
    from sklearn.decomposition import PCA

    rows = _load(trial)[:20_000]
    model = PCA(trial.n_components).fit(rows)
    trial.time(lambda: model.transform(rows[:1]), IN_MEMORY_SECONDS)


def sklearn_factor_analysis(trial: Trial) -> None:
    from sklearn.decomposition import FactorAnalysis

    model = _load_and_fit(trial, FactorAnalysis(trial.n_components))
    trial.judge(errors.noise_variances, model.noise_variance_)


def sklearn_ica(trial: Trial) -> None:
    from sklearn.decomposition import FastICA

    model = _load_and_fit(trial, FastICA(trial.n_components, whiten_solver="eigh", random_state=0))
    trial.judge(errors.amari, model.components_)


def sklearn_mixture(trial: Trial) -> None:
    from sklearn.mixture import GaussianMixture

    model = _load_and_fit(trial, GaussianMixture(N_CLUSTERS, random_state=0))
    trial.judge(errors.log_likelihood, model.score_samples(_load(trial)).mean(dtype=np.float64))


def sklearn_pca_in_memory(trial: Trial) -> None:
    from sklearn.decomposition import PCA

    trial.judge(errors.singular_values, _fit_in_memory(trial, PCA).singular_values_)


def sklearn_factor_analysis_in_memory(trial: Trial) -> None:
    from sklearn.decomposition import FactorAnalysis

    trial.judge(errors.noise_variances, _fit_in_memory(trial, FactorAnalysis).noise_variance_)


def dask_ml_pca(trial: Trial) -> None:
    import dask.array as da
    from dask_ml.decomposition import PCA

    with threadpool_limits(1):
        model = trial.time(lambda: PCA(trial.n_components, svd_solver="full").fit(da.from_zarr(trial.path)))
    trial.judge(errors.singular_values, model.singular_values_)


def dask_svd(trial: Trial) -> None:
    import dask.array as da

    def decompose() -> tuple[np.ndarray, np.ndarray]:
        data = da.from_zarr(trial.path)
        _, values, axes = da.linalg.svd(data - data.mean(axis=0))
        return da.compute(values, axes)

    with threadpool_limits(1):
        values, _ = trial.time(decompose)
    trial.judge(errors.singular_values, values[: trial.n_components])


def xeofs_eof(trial: Trial) -> None:
    import dask.array as da
    import xarray as xr
    from xeofs.single import EOF

    def fit() -> EOF:
        data = da.from_zarr(trial.path)
        coords = {"time": np.arange(data.shape[0]), "cell": np.arange(data.shape[1])}
        return EOF(trial.n_components, random_state=0).fit(xr.DataArray(data, coords), dim="time")

    with threadpool_limits(1):
        model = trial.time(fit)
    trial.judge(errors.singular_values, model.singular_values().to_numpy())


def statsmodels_pca(trial: Trial) -> None:
    from statsmodels.multivariate.pca import PCA

    # On tall data "eig" is faster than the default, "svd".
    options = {"standardize": False, "missing": "fill-em", "method": "eig"}
    model = trial.time(lambda: PCA(_load(trial), trial.n_components, **options))
    trial.judge(errors.subspace, model.loadings.T)


def _load(trial: Trial) -> np.ndarray:
    """The whole store as a table in float32. Of maps, that is the weighted cells of the sea."""
    stored = zarr.open(trial.path, mode="r")
    if isinstance(stored, zarr.Group):
        return sea_table(stored["sst"][:], stored["lat"][:])
    return stored[:].astype(np.float32, copy=False)


def _load_and_fit(trial: Trial, model: Any) -> Any:
    return trial.time(lambda: model.fit(_load(trial)))


def _fit_in_memory(trial: Trial, estimator: type) -> Any:
    data = _load(trial).astype(float)
    return trial.time(lambda: estimator(trial.n_components).fit(data), IN_MEMORY_SECONDS)
