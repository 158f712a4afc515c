"""The sampling errors of a spectrum, for the scree plot and the report."""

from __future__ import annotations

from typing import Any

import numpy as np

from scalable_fa.algebra.statistics.autocorrelation import effective_size, lag_correlation
from scalable_fa.algebra.types import Array
from scalable_fa.models.pca import PCA
from scalable_fa.plot.score_input import labelled_scores
from scalable_fa.plot.subsample import read_rows

MOST_SCORES = 2**22  # that are read to find their autocorrelation


def has_eigenvalues(model: Any) -> bool:
    """Whether North's rule applies to the model's variances. After a rotation they are no eigenvalues."""
    return isinstance(model, PCA) and not model.is_rotated


def north_errors(model: Any, n_effective: Any = None) -> Array | None:
    """North's errors as shares of the variance, from one number of independent samples or one for each component."""
    if not has_eigenvalues(model):
        if n_effective is not None:
            raise ValueError("n_effective sets North's errors, which only an unrotated PCA has.")
        return None
    sizes = np.asarray(model.n_samples_ if n_effective is None else n_effective, float)
    if sizes.shape not in ((), (model.n_components_,)) or not (sizes > 0).all():
        raise ValueError(f"n_effective must be positive, and one number or one for each component: {n_effective!r}.")
    return model.eigenvalue_errors(1) / np.sqrt(sizes) / model.total_variance_


def independent_samples(model: Any, X: Any) -> Array | None:
    """How many independent rows the training rows are worth to each eigenvalue, by the memory of the scores of `X`.

    None without `X`, or for a model that has no North's errors.
    """
    if X is None or not has_eigenvalues(model):
        return None
    scores = labelled_scores(model, X)
    rows, (values,) = read_rows([scores.data], scores.shape[:-1], MOST_SCORES // model.n_components_)
    starts_series = rows[1:] % scores.shape[-2] == 0
    follows = (np.diff(rows) == 1) & ~starts_series
    memory = lag_correlation(values[:-1][follows], values[1:][follows])
    return effective_size(model.n_samples_, memory, memory)
