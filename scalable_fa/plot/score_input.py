"""Whatever the caller has, a model with data or a result of `transform`, as labelled scores."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.cf.conventions import is_time
from scalable_fa.data.files.opener import open_data
from scalable_fa.data.formats.internals import is_loaded
from scalable_fa.data.locations import is_path
from scalable_fa.models.core.estimator import Estimator, fields_of
from scalable_fa.plot.text import literal, position_text


def labelled_scores(source: Any, X: Any, method: str | None = None) -> xr.DataArray:
    """Scores with time as the last sample dimension and the components after it, lazy if they came so."""
    if isinstance(source, Estimator) == (X is None):
        raise TypeError("Pass a fitted model and the data to score, or only the result of transform.")
    given = source if X is None else fields_of(source)[0].transform(X, method=method)
    scores = _as_labelled(open_data(given) if is_path(given) else given)
    if scores.ndim < 2 or not scores.size:
        raise ValueError(f"There are no rows to draw: the scores have shape {scores.shape}.")
    frame = source if X is None else X
    if isinstance(frame, pd.DataFrame) and not isinstance(frame.index, pd.MultiIndex):
        name = "sample" if frame.index.name in (None, "component") else frame.index.name
        scores = xr.DataArray(scores.data, {name: _naive(frame.index)}, (name, "component"))
    last = "component" if "component" in scores.dims else scores.dims[-1]
    coords = scores.coords.to_dataset()
    return scores.transpose(..., *(dim for dim in scores.dims if dim != last and is_time(coords, dim)), last)


def _as_labelled(scores: Any) -> xr.DataArray:
    if isinstance(scores, xr.Dataset):
        if "scores" not in scores:
            raise ValueError(f"There is no variable 'scores'. The variables are: {listing(scores)}.")
        return scores["scores"]
    if isinstance(scores, xr.DataArray):
        single = "component" in scores.coords and "component" not in scores.dims
        return scores.expand_dims("component") if single else scores
    values = sized(scores)
    if values.ndim != 2:
        raise ValueError(f"Scores must have the shape (samples, components), not {values.shape}.")
    return xr.DataArray(values, dims=("sample", "component"))


def sized(values: Any) -> Any:
    """A NumPy array, or a Dask array of known shape. Counting rows takes a pass, but keeps none."""
    if isinstance(values, da.Array):
        return values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values
    return da.from_array(values) if hasattr(values, "chunks") else np.asanyarray(values)


def _naive(index: pd.Index) -> Any:
    """An index as plain values; times with a zone are shown by their own clock."""
    return np.asarray(index.tz_localize(None) if isinstance(index, pd.DatetimeIndex) else index)


def columns(scores: xr.DataArray, chosen: list[int]) -> Any:
    """Some components' values. A file that xarray opened without Dask is still not loaded whole."""
    picked = scores.variable[..., chosen]
    if picked.chunks is None and not is_loaded(picked):
        picked = picked.chunk("auto")
    return picked.data


def score_label(source: Any, scores: xr.DataArray, column: int) -> str:
    """A column's name. Scores that were cut down to some components keep those components' numbers."""
    if isinstance(source, Estimator):
        return source._component_label(column)
    dim = scores.dims[-1]
    return literal(f"{dim} {position_text(scores, dim, column)}")


def share_read(read: int, scores: xr.DataArray) -> str:
    """A note for a plot that leaves rows out, or nothing."""
    count = scores.size // scores.shape[-1]
    return "" if read == count else f"{read:,} of {count:,} rows"
