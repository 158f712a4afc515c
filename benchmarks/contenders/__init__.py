"""What is timed: a method on a workload, named ``METHOD:WORKLOAD`` or ``METHOD:WORKLOAD:BUDGET``.

A method is a function of a `Trial`. It imports what it needs itself, before the clock starts, so that no
process carries another contender's libraries in its peak memory.
"""

import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.workloads import WORKLOADS

# Name: (function, label in the tables)
METHODS = {
    "pca": ("ours:pca", "PCA"),
    "tsqr": ("ours:tsqr", "PCA by TSQR"),
    "by-gram": ("ours:gram", "PCA by Gram"),
    "krylov": ("ours:krylov", "PCA by Krylov"),
    "masked": ("ours:masked_pca", "PCA masked to 2,000 genes"),
    "counts": ("counts:ours", "PCA of preprocessed counts, and its scores"),
    "scanpy": ("counts:scanpy_pca", "scanpy"),
    "first-pca": ("ours:first_pca", "PCA, compiling its kernels"),
    "first-unmix": ("ours:first_ica", "ICA, compiling its kernels"),
    "no-scratch": ("ours:pca_without_scratch", "PCA with no scratch"),
    "anomalies": ("ours:pca_of_anomalies", "PCA of monthly anomalies and a trend"),
    "bootstrap": ("resampling:bootstrap", "200 resamples"),
    "one-row": ("ours:one_row", "One row's scores"),
    "ppca": ("ours:ppca", "PPCA"),
    "fill": ("ours:fill", "PPCA and impute"),
    "fa": ("ours:factor_analysis", "FA"),
    "pearson": ("ordinal:pearson", "FA of Pearson's correlations"),
    "polychoric": ("ordinal:polychoric", "FA of polychoric correlations"),
    "ica": ("ours:ica", "ICA"),
    "mfa": ("ours:mixture", "Mixture"),
    "accessor": ("ours:accessor", "PCA by the accessor"),
    "transform": ("ours:transform", "Scores to Zarr"),
    "memory-pca": ("ours:pca_in_memory", "PCA in memory"),
    "memory-fa": ("ours:factor_analysis_in_memory", "FA in memory"),
    "unmix": ("unmixing:ours", "ICA"),
    "fast-ica": ("unmixing:fast_ica", "scikit-learn FastICA"),
    "clusters": ("latent:our_mixture", "Mixture of 20 x 5"),
    "plain-em": ("latent:plain_em", "k-means and 40 EM steps in NumPy"),
    "select-impute": ("latent:our_selection", "select by imputation"),
    "memory-ppca": ("latent:our_fit", "PPCA in memory"),
    "static": ("dynamics:our_static_fit", "PPCA"),
    "dynamic": ("dynamics:our_dynamic_fit", "PPCA with dynamics"),
    "dynamic-fa": ("dynamics:our_factor_analysis", "FA with dynamics"),
    "dynamic-mq": ("dynamics:statsmodels_mq", "statsmodels DynamicFactorMQ"),
    "bed-pca": ("genetics:our_pca", "PCA and scores"),
    "plink2": ("genetics:plink2", "plink2 --pca"),
    "mca": ("paired:mca", "MCA"),
    "slow-pca": ("unattended:pca_of_slow_store", "PCA at 100 ms a request"),
    "update": ("unattended:update", "Update by 128 rows"),
    "night-5": ("unattended:fifth_night", "The 5th night"),
    "night-365": ("unattended:last_night", "The 365th night"),
    "slow-read": ("unattended:read_slowly", "Zarr's read"),
    "help": ("ours:show_help", "scalable-fa --help"),
    "one-worker": ("cluster:one_worker", "PCA, one worker"),
    "two-workers": ("cluster:two_workers", "PCA, two workers"),
    "scheduler": ("cluster:start_of_pass", "PCA, start of a pass"),
    "read": ("yardsticks:read", "only reading"),
    "gram": ("yardsticks:read_and_gram", "read + Gram"),
    "netcdf": ("yardsticks:read_netcdf", "only reading, by netCDF4"),
    "pyarrow": ("tabular:read_parquet", "read by pyarrow"),
    "read-csv": ("tabular:parse_csv", "pyarrow.csv.read_csv"),
    "row-gram": ("yardsticks:gram_of_rows", "N x N Gram in NumPy"),
    "svd-fill": ("yardsticks:svd_fill", "iterated SVD in NumPy"),
    "copy": ("yardsticks:copy", "Zarr copy"),
    "python": ("yardsticks:start_python", "Python importing Typer"),
    "sklearn-pca": ("peers:sklearn_pca", "scikit-learn PCA"),
    "arpack": ("peers:sklearn_arpack", "scikit-learn ARPACK"),
    "arpack-subset": ("peers:sklearn_arpack_on_subset", "ARPACK on that subset"),
    "sklearn-one-row": ("peers:sklearn_one_row", "scikit-learn's"),
    "sklearn-fa": ("peers:sklearn_factor_analysis", "scikit-learn FA"),
    "sklearn-ica": ("peers:sklearn_ica", "scikit-learn FastICA"),
    "sklearn-gmm": ("peers:sklearn_mixture", "scikit-learn GaussianMixture"),
    "sklearn-memory-pca": ("peers:sklearn_pca_in_memory", "scikit-learn PCA in memory"),
    "sklearn-memory-fa": ("peers:sklearn_factor_analysis_in_memory", "scikit-learn FA in memory"),
    "dask-ml": ("peers:dask_ml_pca", "dask-ml PCA"),
    "dask-svd": ("peers:dask_svd", "Dask SVD"),
    "xeofs": ("peers:xeofs_eof", "xeofs"),
    "xeofs-mca": ("paired:xeofs_mca", "xeofs MCA"),
    "statsmodels": ("peers:statsmodels_pca", "statsmodels PCA"),
}

OURS = (
    "ours:",
    "cluster:",
    "counts:ours",
    "resampling:",
    "ordinal:",
    "paired:mca",
    "unattended:pca",
    "unattended:update",
    "unattended:fifth_night",
    "unattended:last_night",
    "unmixing:ours",
    "latent:our_",
    "genetics:our_",
    "dynamics:our_",
)

# The methods that run another program, with its name.
PROGRAMS = {"plink2": "plink2"}

# Fits of milliseconds are repeated for this long in one process.
IN_MEMORY_SECONDS = 0.5


class Contender(NamedTuple):
    method: str
    workload: str
    budget: str | None = None

    @classmethod
    def parse(cls, name: str) -> "Contender":
        parts = name.split(":")
        if len(parts) not in (2, 3) or parts[0] not in METHODS or parts[1] not in WORKLOADS:
            raise ValueError(f"{name!r} is not a row, a group or METHOD:WORKLOAD[:BUDGET]; see --list.")
        return cls(*parts)

    def __str__(self) -> str:
        return ":".join(filter(None, self))

    @property
    def label(self) -> str:
        return METHODS[self.method][1] + (f" under {self.budget}" if self.budget else "")

    @property
    def is_ours(self) -> bool:
        return METHODS[self.method][0].startswith(OURS)

    def load(self) -> Callable:
        return pkgutil.resolve_name(f"{__name__}.{METHODS[self.method][0]}")
