"""Labelled scores from whatever the caller has, thinned to what a figure can show, and a spectrum's sampling errors."""

from __future__ import annotations

import math
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.statistics.autocorrelation import variance_inflation
from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.conventions import is_time
from scalable_fa.data.files.opener import open_data
from scalable_fa.data.formats.internals import is_loaded
from scalable_fa.data.locations import is_path
from scalable_fa.models.core.estimator import Estimator, fields_of
from scalable_fa.models.pca import PCA
from scalable_fa.plot.canvas import literal, position_text, with_units

MAX_ROWS = 2**20
STRETCHES = 8
MOST_CELLS = 400  # along each side of a map: about one for each pixel
BUCKETS = 2000  # more than a figure has pixels across
MOST_SCORES = 2**22  # that are read to find their autocorrelation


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
    """A column's name and units. Scores that were cut down to some components keep those components' numbers."""
    if isinstance(source, Estimator):
        return with_units(source._component_label(column), scores)
    dim = scores.dims[-1]
    return with_units(literal(f"{dim} {position_text(scores, dim, column)}"), scores)


def share_read(read: int, scores: xr.DataArray) -> str:
    """A note for a plot that leaves rows out, or nothing."""
    count = scores.size // scores.shape[-1]
    return "" if read == count else f"{read:,} of {count:,} rows"


def has_eigenvalues(model: Any) -> bool:
    """Whether North's rule applies to the model's variances. After a rotation they are no eigenvalues."""
    return isinstance(model, PCA) and not model.is_rotated


def north_errors(model: Any, n_effective: Any = None) -> Array | None:
    """North's errors as shares of the variance, from one number of independent samples or one for each component."""
    if not has_eigenvalues(model):
        if n_effective is not None:
            raise ValueError("n_effective sets North's errors, which only an unrotated PCA has.")
        return None
    sizes = np.asarray(model._effective_sizes() if n_effective is None else n_effective, float)
    if sizes.shape not in ((), (model.n_components_,)) or not (sizes > 0).all():
        raise ValueError(f"n_effective must be positive, and one number or one for each component: {n_effective!r}.")
    return model.eigenvalue_errors(1) / np.sqrt(sizes) / model.total_variance_


def independent_samples(model: Any, X: Any) -> Array | None:
    """How many independent rows the training rows are worth to each eigenvalue; None if it has no North's errors.

    That is what the fit found. If it found no memory, as from a covariance it cannot, the scores of any `X` tell.
    """
    if not has_eigenvalues(model):
        return None
    if X is None or model._memory():
        return model._effective_sizes()
    scores = labelled_scores(model, X)
    shape = scores.shape[:-1]
    _, (values,) = read_rows([scores.data], shape, MOST_SCORES // model.n_components_)
    length = shape[-1] if len(values) == np.prod(shape) else len(values)
    return model.n_effective_ / variance_inflation(values.reshape(-1, length, model.n_components_))


def read_rows(arrays: list[Any], shape: tuple[int, ...], max_rows: int) -> tuple[Array, list[Array]]:
    """Row numbers, and those rows of each array, whose leading axes have this shape and are flattened.

    Long lazy arrays are read in a few stretches, as every n-th row would touch every chunk.
    """
    count = math.prod(shape)
    whole = count <= max_rows or not isinstance(arrays[0], da.Array)
    boxes = [((), range(count))] if whole else _stretches(shape, max(1, max_rows // STRETCHES))
    (read,) = dask.compute([[array[box] for box, _ in boxes] for array in arrays])
    flat = [
        np.concatenate([np.reshape(piece, (-1, *array.shape[len(shape) :])) for piece in pieces])
        for array, pieces in zip(arrays, read, strict=True)
    ]
    return np.concatenate([np.arange(rows.start, rows.stop) for _, rows in boxes]), flat


def _stretches(shape: tuple[int, ...], length: int) -> list[tuple[tuple[slice, ...], range]]:
    """Runs of at most `length` rows from the first row to the last, each as an index and as row numbers."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= length)
    outer, inner = shape[: axis + 1], math.prod(shape[axis + 1 :])
    span, boxes = length // inner, []
    for start in np.unique(np.linspace(0, math.prod(outer) - span, STRETCHES).astype(np.int64)).tolist():
        *leading, first = map(int, np.unravel_index(start, outer))
        size = min(span, shape[axis] - first)
        index = (*(slice(at, at + 1) for at in leading), slice(first, first + size))
        boxes.append((index, range(start * inner, (start + size) * inner)))
    return boxes


def extremes(values: Array) -> Array:
    """The positions of the least and greatest value in each bucket: a line through them keeps every spike."""
    if len(values) <= 2 * BUCKETS:
        return np.arange(len(values))
    size, kept = -(-len(values) // BUCKETS), [0, len(values) - 1]
    for start in range(0, len(values), size):
        bucket = values[start : start + size]
        # An empty bucket keeps one NaN, which breaks the line there.
        found = [0] if np.isnan(bucket).all() else [np.nanargmin(bucket), np.nanargmax(bucket)]
        kept += [start + int(at) for at in found]
    return np.unique(kept)


def cells(order: Array) -> Array:
    """Every few of the positions along one side of a map."""
    return order[:: -(-len(order) // MOST_CELLS)]


def at_random(count: int, most: int) -> Array:
    """Up to `most` positions, shuffled so that no part of sorted data is always drawn on top."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)
