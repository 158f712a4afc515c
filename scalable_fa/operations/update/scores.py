"""What an update writes about its new rows, before it folds them in."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.operations.update.source import Growth


def scores_of(model: Any, growth: Growth, start: int, stop: int) -> xr.Dataset:
    """The scores, likelihoods and monitoring of some rows, lazily. Rows without labels get their numbers."""
    rows = growth.rows(start, stop)
    dim = growth.dim
    scores = model.transform(rows)
    likelihood = model.score_samples(rows)
    blame = model.contributions(rows).astype(np.float32)
    if not isinstance(scores, xr.DataArray):
        scores = ((dim, "component"), scores)
        likelihood = ((dim,), likelihood)
        blame = ((dim, "feature"), blame)
    several = isinstance(blame, xr.Dataset) and len(blame) > 1
    by_variable = blame.items() if isinstance(blame, xr.Dataset) else [(None, blame)]
    blames = {f"contributions_{name}" if several else "contributions": item for name, item in by_variable}
    found = xr.Dataset({"scores": scores, "log_likelihood": likelihood, **model.monitor(rows), **blames})
    return found if dim in found.coords else found.assign_coords({dim: np.arange(start, stop)})
