"""Weights on rows and on features, and the groups of features that share a scale."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.conventions import is_latitude, listing
from scalable_fa.data.formats.numbers import check_real
from scalable_fa.data.formats.objects import as_part
from scalable_fa.data.layout import Field, Layout, is_permutation
from scalable_fa.data.matching import positions
from scalable_fa.data.table import Table
from scalable_fa.engine.reader import checked_weights


def row_values(table: Table, values: Any, what: str) -> Any:
    """One value for each sample, as an array over the sample dimensions. A DataArray is matched by label."""
    shape, dims = table.matrix.sample_shape, table.layout.sample_dims
    if isinstance(values, xr.DataArray) and table.labels is not None:
        if not set(values.dims) <= set(dims):
            raise ValueError(
                f"{what} has dimensions {listing(values.dims)}, but the sample dimensions are {listing(dims)}."
            )
        values = _reindexed(values, table.labels, dict(zip(dims, shape, strict=True)), what)
        return values.variable.set_dims(dict(zip(dims, shape, strict=True))).transpose(*dims).data
    if isinstance(values, pd.Series) and table.labels is not None and len(dims) == 1:
        index = table.labels.indexes.get(dims[0])
        if index is not None and index.nlevels == values.index.nlevels and is_permutation(index, values.index):
            values = values.reindex(index)
    values = values.data if isinstance(values, xr.DataArray) else values
    if not hasattr(values, "chunks"):
        values = np.asanyarray(values)
    elif np.isnan(values.shape).any():
        values = values.copy().compute_chunk_sizes()
    if values.shape not in (shape, (table.matrix.shape[0],)):
        raise ValueError(f"{what} has shape {values.shape}, but it needs one value for each row: shape {shape}.")
    return values if values.shape == shape else values.reshape(shape)


def with_sample_weight(table: Table, sample_weight: Any) -> Table:
    if sample_weight is None:
        return table
    if np.isscalar(sample_weight):
        sample_weight = np.broadcast_to(sample_weight, table.matrix.sample_shape)
    values = row_values(table, sample_weight, "sample_weight")
    part = as_part(values, "sample_weight", tuple(range(len(values.shape))))
    if part.in_memory and not checked_weights(part.source).any():
        raise ValueError("Every sample weight is zero, so there are no rows to use.")
    return replace(table, matrix=replace(table.matrix, weights=part))


def _reindexed(array: xr.DataArray, labels: xr.Dataset, sizes: dict[Any, int], what: str) -> xr.DataArray:
    for dim in array.dims:
        if dim in array.indexes and dim in labels.indexes:
            if not array.indexes[dim].equals(labels.indexes[dim]):
                array = array.isel(
                    {dim: positions(labels.indexes[dim], array.indexes[dim], f"{what} does not cover {dim!r}")}
                )
        elif array.sizes[dim] != sizes[dim]:
            raise ValueError(f"{what} has length {array.sizes[dim]} along {dim!r}, where the data has {sizes[dim]}.")
    return array


def feature_weights(layout: Layout, given: Any) -> Array:
    """One weight for each feature."""
    if given is None:
        return np.ones(layout.width)
    if isinstance(given, xr.DataArray) and layout.kind == "array" and given.ndim == 1:
        given = given.to_series()
    if isinstance(given, str):
        if given != "coslat":
            raise ValueError(f'feature_weights must be an array, a DataArray or "coslat", not {given!r}.')
        weights = np.concatenate([_root_cosine(layout, field) for field in layout.fields])
    elif isinstance(given, xr.Dataset) or (isinstance(given, xr.DataArray) and layout.kind != "array"):
        weights = np.concatenate([_broadcast(layout, field, given) for field in layout.fields])
    elif (
        isinstance(given, pd.Series)
        and (labels := layout.labels_against(given.index)) is not None
        and (not isinstance(given.index, pd.RangeIndex) or is_permutation(labels, given.index))
    ):
        weights = given.to_numpy()[positions(labels, given.index, "feature_weights does not cover the columns")]
    else:
        weights = _positional(layout, np.ma.filled(given, 0) if np.ma.isMaskedArray(given) else np.asarray(given))
    check_real(weights.dtype, "feature_weights")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("feature_weights must be finite and not negative. Use 0 to mask a feature.")
    if not weights.any():
        raise ValueError("feature_weights are all zero, which masks every feature.")
    return weights.astype(np.float64)


def _positional(layout: Layout, weights: Array) -> Array:
    if weights.shape == (layout.width,):
        return weights
    shape = layout.fields[0].shape if len(layout.fields) == 1 else (layout.width,)
    if weights.ndim == len(shape) > 1 and all(
        size in (1, full) for size, full in zip(weights.shape, shape, strict=True)
    ):
        return np.broadcast_to(weights, shape).ravel()
    raise ValueError(
        f"feature_weights has shape {weights.shape}, but it needs one value for each feature: shape {shape}."
    )


def _broadcast(layout: Layout, field: Field, given: xr.DataArray | xr.Dataset) -> Array:
    if isinstance(given, xr.Dataset):
        if field.name not in given:
            raise ValueError(f"feature_weights has no variable {field.name!r}.")
        given = given[field.name]
    if not set(given.dims) <= set(field.dims):
        raise ValueError(
            f"feature_weights has dimensions {listing(given.dims)}, but the features have {listing(field.dims)}."
        )
    sizes = dict(zip(field.dims, field.shape, strict=True))
    return layout.spread(field, _reindexed(given, layout.coords, sizes, "feature_weights"))


def _root_cosine(layout: Layout, field: Field) -> Array:
    coords = layout.coords_of(field)
    found = [coordinate for name, coordinate in coords.items() if is_latitude(name, coordinate)]
    if not found:
        raise ValueError(
            f'feature_weights="coslat" found no latitude among the coordinates ({listing(coords)}) of '
            f'{field.name or "the input"}. Name one "lat", give it the units "degrees_north", or pass the weights.'
        )
    latitude = max(found, key=lambda coordinate: coordinate.ndim)
    degrees = np.abs(layout.spread(field, latitude).astype(np.float64))
    if str(latitude.attrs.get("units")).startswith("rad"):
        degrees = np.rad2deg(degrees)
    if (degrees > 90 + 1e-4).any():
        raise ValueError(f"The latitude {latitude.name!r} goes beyond 90 degrees. Correct it, or pass the weights.")
    return np.sqrt(np.where(degrees < 90 - 1e-5, np.cos(np.deg2rad(degrees)), 0.0))


def scale_groups(layout: Layout, standardize: Any) -> Array | None:
    """For each feature, the number of the group whose deviation it is divided by; None for no scaling."""
    if isinstance(standardize, bool | np.bool_):
        return np.arange(layout.width) if standardize else None
    if standardize == "variable" and (layout.kind == "dataset" or "variable" not in layout.coords):
        return np.repeat(np.arange(len(layout.fields)), [field.size for field in layout.fields])
    names = [*layout.coords.coords, *(dim for field in layout.fields for dim in field.dims)]
    if not isinstance(standardize, str) or standardize not in names:
        raise ValueError(
            f'standardize must be True, False, "variable" or a coordinate ({listing(dict.fromkeys(names))}), not '
            f"{standardize!r}."
        )
    groups, offset = [], 0
    for field in layout.fields:  # each variable has its own groups, as its units are its own
        if standardize in layout.coords_of(field):
            codes = pd.factorize(layout.spread(field, layout.coords[standardize]), use_na_sentinel=False)[0]
        elif standardize in field.dims:
            codes = layout.spread(
                field, xr.DataArray(np.arange(field.shape[field.dims.index(standardize)]), dims=standardize)
            )
        else:
            codes = np.zeros(field.size, int)
        groups.append(offset + codes)
        offset += codes.max() + 1
    return np.concatenate(groups)
