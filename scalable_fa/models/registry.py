"""The estimators by name."""

from __future__ import annotations

from typing import Any

from scalable_fa.data.output.publication import PathLike
from scalable_fa.models.core.model import Model
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.ica import ICA
from scalable_fa.models.linear import Linear
from scalable_fa.models.mixins.components import Decomposition
from scalable_fa.models.mixins.likelihood import Density, Generative
from scalable_fa.models.mixture import MixtureOfFactorAnalyzers
from scalable_fa.models.paired.estimators import CCA, MCA, Paired
from scalable_fa.models.pca import PCA
from scalable_fa.models.ppca import PPCA
from scalable_fa.models.storage import stores

MODELS: dict[str, type[Model]] = {
    "pca": PCA,
    "ppca": PPCA,
    "fa": FactorAnalysis,
    "mfa": MixtureOfFactorAnalyzers,
    "ica": ICA,
}
PAIRED_MODELS: dict[str, type[Paired]] = {"mca": MCA, "cca": CCA}  # of two fields
# The class of the models that each command applies to.
ABLE: dict[str, Any] = {
    "transform": Model | Paired,
    "regress": Decomposition | Paired,
    "bootstrap": Linear,
    "monitor": Linear,
    "impute": Generative,
    "score": Density,
    "predict": MixtureOfFactorAnalyzers,
    "remove": ICA,
}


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
    classes: list[type] = [*MODELS.values(), *PAIRED_MODELS.values()]
    return stores.load(path, {kind.__name__: kind for kind in classes}, storage_options)
