"""Weights on rows and on features, and the groups of features that share a scale."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.moments.binomial import BINOMIAL
from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.coordinates import matching_role, positions
from scalable_fa.data.align.match import named_columns
from scalable_fa.data.areas import cosines_of_latitude, relative_areas
from scalable_fa.data.cf.conventions import plain_labels
from scalable_fa.data.formats.cells import annotations_in
from scalable_fa.data.formats.objects import as_part
from scalable_fa.data.formats.source import check_real
from scalable_fa.data.layout import Field, Layout, is_permutation
from scalable_fa.data.table import Table
from scalable_fa.engine.budget.sizes import bounded
from scalable_fa.engine.reader import checked_weights
from scalable_fa.engine.system.doubts import doubt

# For each named weighting, what gives the squares of a field's weights.
NAMED_WEIGHTS = {"coslat": cosines_of_latitude, "area": relative_areas}


def row_values(table: Table, values: Any, what: str) -> Any:
    """One value for each sample, as an array over the sample dimensions. A DataArray or Series goes by label.

    Values without labels are laid out as the fit's were, whatever the order of this table's dimensions.
    """
    shape, dims = table.matrix.sample_shape, table.layout.sample_dims
    if isinstance(values, pd.Series) and len(dims) > 1 and _spans(values, dims):
        values = values.to_xarray()
    if isinstance(values, xr.DataArray) and table.labels is not None:
        if not set(values.dims) <= set(dims):
            raise ValueError(
                f"{what} has dimensions {listing(values.dims)}, but the sample dimensions are {listing(dims)}."
            )
        values = _reindexed(values, table.labels, dict(zip(dims, shape, strict=True)), what)
        return values.variable.set_dims(dict(zip(dims, shape, strict=True))).transpose(*dims).data
    if isinstance(values, pd.Series) and len(dims) == 1:
        index = table.row_index if table.labels is None else table.labels.indexes.get(dims[0])
        if index is None and set(values.index.names) <= set(table.label_names()):
            index = table.row_labels(values.index.names)
        values = values if index is None else _by_row_label(values, index, what)
    values = values.data if isinstance(values, xr.DataArray) else values
    if not hasattr(values, "chunks"):
        values = np.asanyarray(bounded(values, what))
    elif np.isnan(values.shape).any():
        values = values.copy().compute_chunk_sizes()
    axes = [dims.index(dim) for dim in table.fitted_dims or dims]
    fitted_shape = tuple(shape[axis] for axis in axes)
    if values.shape not in (shape, fitted_shape, (table.matrix.shape[0],)):
        raise ValueError(f"{what} has shape {values.shape}, but it needs one value for each row: shape {shape}.")
    if values.shape == shape and (axes == sorted(axes) or shape != fitted_shape):
        return values
    values = values if isinstance(values, np.ndarray) else da.asarray(values)
    return values.reshape(fitted_shape).transpose(np.argsort(axes).tolist())


def _spans(series: pd.Series, dims: tuple[Any, ...]) -> bool:
    """Whether the levels of a Series are named after dimensions, so that it stands for a DataArray."""
    return set(series.index.names) <= set(dims) and series.index.is_unique


def _by_row_label(values: pd.Series, rows: pd.Index, what: str) -> pd.Series:
    """A Series in the order of the rows, where it has all of their labels. Bare numbers go by position."""
    if rows.equals(values.index) or rows.nlevels != values.index.nlevels:
        return values
    numbered = any(index.equals(pd.RangeIndex(len(index))) for index in (rows, values.index))
    rows = plain_labels(rows)
    given = plain_labels(values.index)
    if rows.equals(given) or (numbered and not is_permutation(rows, given)):
        return values
    if given.is_unique and (found := given.get_indexer(rows)).min() >= 0:
        return values.iloc[found]
    if len(rows) == len(given):
        lacking = rows[~rows.isin(given)]
        found_instead = f"it lacks {listing(lacking)}" if len(lacking) else "it repeats some, in another order"
        doubt(
            "weight_labels",
            f"The index of {what} does not match the labels of the rows: {found_instead}. Give it the rows' labels, "
            "or pass its values as an array, with to_numpy(), to have them taken by position.",
        )
    return values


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
                role = matching_role(dim, labels[dim], array[dim])
                complaint = f"{what} does not cover {dim!r}"
                array = array.isel({dim: positions(labels.indexes[dim], array.indexes[dim], complaint, role)})
        elif array.sizes[dim] != sizes[dim]:
            raise ValueError(f"{what} has length {array.sizes[dim]} along {dim!r}, where the data has {sizes[dim]}.")
    return array


def feature_weights(layout: Layout, given: Any) -> Array:
    """One weight for each feature."""
    if given is None:
        return np.ones(layout.width)
    if isinstance(given, str) and given not in NAMED_WEIGHTS:
        given = _named_by(layout, given)
    if isinstance(given, xr.DataArray) and layout.kind == "array" and given.ndim == 1:
        given = given.to_series()
    if isinstance(given, pd.Series) and layout.column_labels() is None and layout.kind != "array":
        given = _series_on_grid(layout, given)
    if isinstance(given, str):
        weights = np.sqrt(np.concatenate([NAMED_WEIGHTS[given](layout, field) for field in layout.fields]))
    elif isinstance(given, xr.Dataset) or (isinstance(given, xr.DataArray) and layout.kind != "array"):
        weights = np.concatenate([_broadcast(layout, field, given) for field in layout.fields])
    elif (
        isinstance(given, pd.Series)
        and (labels := layout.labels_against(given.index)) is not None
        and (not isinstance(given.index, pd.RangeIndex) or is_permutation(labels, given.index))
    ):
        dim = next(iter(layout.fields[0].dims), None)
        role = matching_role(dim, layout.coords[dim]) if dim in layout.coords else None
        weights = given.to_numpy()[positions(labels, given.index, "feature_weights does not cover the columns", role)]
    else:
        given = bounded(given, "feature_weights")
        weights = _positional(layout, np.ma.filled(given, 0) if np.ma.isMaskedArray(given) else np.asarray(given))
    check_real(weights.dtype, "feature_weights")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("feature_weights must be finite and not negative. Use 0 to mask a feature.")
    if not weights.any():
        raise ValueError("feature_weights are all zero, which masks every feature.")
    return weights.astype(np.float64)


def _named_by(layout: Layout, name: str) -> Array:
    """The weights in a column of an AnnData's `var`, for the features of each layer."""
    columns = {own: key for key, own in annotations_in(layout.coords).items()}
    if name not in columns:
        known = f" Of those, var has: {listing(columns)}." if columns else ""
        raise ValueError(
            'feature_weights must be an array, a DataArray, "coslat", "area" or a column of numbers or booleans in an '
            f"AnnData's var, not {name!r}.{known}"
        )
    return np.tile(layout.coords[columns[name]].values, len(layout.fields))


def _series_on_grid(layout: Layout, given: pd.Series) -> Any:
    """Weights labelled by dimensions, by variables or by the features' names, in a form that says so."""
    if all(_spans(given, field.dims) for field in layout.fields):
        return given.to_xarray()
    if given.index.nlevels == 1 and given.index.is_unique and all(field.name in given.index for field in layout.fields):
        return xr.Dataset({field.name: given[field.name] for field in layout.fields})
    order = named_columns(layout, given.index)
    return given if order is None else given.to_numpy()[order]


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


def scale_groups(layout: Layout, standardize: Any) -> Array | None:
    """For each feature, the number of the group whose deviation it is divided by; None for no scaling."""
    if isinstance(standardize, bool | np.bool_):
        return np.arange(layout.width) if standardize else None
    if standardize == "binomial":
        return np.full(layout.width, BINOMIAL)
    if standardize == "variable" and (layout.kind == "dataset" or "variable" not in layout.coords):
        return np.repeat(np.arange(len(layout.fields)), [field.size for field in layout.fields])
    names = [*layout.coords.coords, *(dim for field in layout.fields for dim in field.dims)]
    if not isinstance(standardize, str) or standardize not in names:
        raise ValueError(
            f'standardize must be True, False, "binomial", "variable" or a coordinate '
            f"({listing(dict.fromkeys(names))}), not {standardize!r}."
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
