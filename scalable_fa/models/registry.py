"""The one list of the estimators, from which come the package's exports, the accessor, `--model` and `load`.

It imports none of them, so that the command line starts without SciPy, scikit-learn and Dask.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scalable_fa.data.output.publication import PathLike


@dataclass(frozen=True)
class Entry:
    """An estimator's names.

    Attributes
    ----------
    module : where the class is, within `scalable_fa.models`
    flag : its value of `--model`
    method : its method of the `.fa` accessor
    n_fields : how many inputs it is fitted to
    """

    class_name: str
    module: str
    flag: str
    method: str
    n_fields: int = 1

    def load_class(self) -> Any:
        """Import the estimator."""
        return getattr(importlib.import_module(f"scalable_fa.models.{self.module}"), self.class_name)


ESTIMATORS = (
    Entry("PCA", "pca", flag="pca", method="pca"),
    Entry("PPCA", "ppca", flag="ppca", method="ppca"),
    Entry("FactorAnalysis", "factor_analysis", flag="fa", method="factor_analysis"),
    Entry("MixtureOfFactorAnalyzers", "mixture", flag="mfa", method="mixture"),
    Entry("ICA", "ica", flag="ica", method="ica"),
    Entry("MCA", "paired.estimators", flag="mca", method="mca", n_fields=2),
    Entry("CCA", "paired.estimators", flag="cca", method="cca", n_fields=2),
)
BY_FLAG = {entry.flag: entry for entry in ESTIMATORS}


def load(path: PathLike, storage_options: dict[str, Any] | None = None) -> Any:
    """Open a model that `save` wrote, in this or any earlier release. No code in it is run.

    Parameters
    ----------
    path : path or URL
    storage_options : dict, optional
        Passed to fsspec.

    Returns
    -------
    model
        Fitted, with the class and parameters that it was saved with.

    Raises
    ------
    ValueError
        If it is damaged, or was written by a newer release.
    """
    from scalable_fa.models.storage import stores

    stored = stores.load(path, storage_options)
    entries = {entry.class_name: entry for entry in ESTIMATORS}
    return entries[stored.model].load_class()._from_stored(stored)
