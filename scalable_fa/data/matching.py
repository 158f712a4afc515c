"""Matching new data to a model's features by label."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.conventions import labels_of, listing, plain_labels
from scalable_fa.data.layout import Field, Layout


def match(expected: Layout, found: Layout, who: str) -> Array | None:
    """For each expected feature, its column in the found layout; None where that is the same order."""
    if "array" in (expected.kind, found.kind):
        order = _match_columns(expected, found, who)
    else:
        spans = {field.name: (field, span.start) for field, span in found.spans()}
        field_orders = []
        for field in expected.fields:
            if len(expected.fields) == len(found.fields) == 1:
                other, start = found.fields[0], 0
            elif field.name in spans and len(spans) == len(expected.fields):
                other, start = spans[field.name]
            else:
                names = (listing(field.name for field in layout.fields) for layout in (expected, found))
                raise ValueError("{} has the variables {}, but the data has {}.".format(who, *names))
            field_orders.append(start + _match_field(expected, field, found, other))
        order = np.concatenate(field_orders)
    return None if (order == np.arange(len(order))).all() else order


def _match_columns(expected: Layout, found: Layout, who: str) -> Array:
    wanted, given = expected.labels_against(found.column_labels()), found.labels_against(expected.column_labels())
    labelled = wanted is not None and given is not None
    if expected.width != found.width:
        detail = (
            f" Those that differ: {listing(wanted.symmetric_difference(given, sort=False))}."
            if wanted is not None and labelled
            else ""
        )
        raise ValueError(
            f"X has {found.width} features, but {who} is expecting {expected.width} features as input.{detail}"
        )
    if wanted is None or given is None:
        return np.arange(expected.width)
    return positions(wanted, given, "The feature names should match those that were passed during fit")


def positions(wanted: pd.Index, given: pd.Index, complaint: str) -> Array:
    """Where each wanted label is among the given ones. Floats match to float32's precision."""
    if wanted.equals(given):
        return np.arange(len(wanted))
    wanted, given = plain_labels(wanted), plain_labels(given)
    if wanted.equals(given):
        return np.arange(len(wanted))
    if given.has_duplicates or wanted.has_duplicates:
        raise ValueError(f"{complaint}: some labels are repeated, so they must be in the same order.")
    if wanted.dtype.kind in "iuf" and given.dtype.kind in "iuf" and "f" in (wanted.dtype.kind, given.dtype.kind):
        values, rising = wanted.to_numpy(float), np.argsort(given.to_numpy(float))
        tolerance = min(2e-7 * np.abs(values).max(), 0.1 * np.diff(np.sort(values)).min(initial=np.inf))
        found = pd.Index(given.to_numpy(float)[rising]).get_indexer(values, "nearest", tolerance=tolerance)
        found = np.where(found < 0, -1, rising[found])
    else:
        found = given.get_indexer(wanted)
    if (found < 0).any():
        raise ValueError(f"{complaint}: {listing(wanted[found < 0])} not found among {listing(given)}.")
    return found


def _match_field(expected: Layout, field: Field, found: Layout, other: Field) -> Array:
    name = "the data" if other.name is None else repr(other.name)
    units = [str(item.attrs.get("units", "")).strip() for item in (field, other)]
    if all(units) and units[0] != units[1]:
        raise ValueError(
            f"The model was fitted in units {units[0]!r}, but {name} has units {units[1]!r}. Convert it first."
        )
    complaint = f"The grid of {name} is not the model's"
    sizes = [dict(zip(item.dims, item.shape, strict=True)) for item in (field, other)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"{complaint}: it has dimensions {sizes[1]} where the model has {sizes[0]}. Regrid it first.")
    takes = {dim: _along(expected, found, dim, size, complaint) for dim, size in sizes[0].items()}
    for key, coordinate in expected.coords_of(field).items():  # such as the latitudes of a curvilinear grid
        if key in found.coords and key not in takes and coordinate.ndim:
            theirs = found.coords[key].variable
            comparable = set(theirs.dims) == set(coordinate.dims)
            theirs = theirs.isel(takes, missing_dims="ignore").transpose(*coordinate.dims) if comparable else theirs
            if comparable and not _same(coordinate.variable, theirs):
                raise ValueError(f"{complaint}: its coordinate {key!r} differs. Regrid it first.")
    columns = np.arange(other.size).reshape(other.shape).transpose([other.dims.index(dim) for dim in field.dims])
    return np.ravel(columns[np.ix_(*takes.values())])


def _along(expected: Layout, found: Layout, dim: Hashable, size: int, complaint: str) -> Array:
    """By the index or else by a coordinate that names each feature, such as a station's number."""
    if dim in expected.coords.indexes and dim in found.coords.indexes:
        return positions(expected.coords.indexes[dim], found.coords.indexes[dim], f"{complaint} along {dim!r}")
    for key, ours in sorted(expected.coords.variables.items(), key=lambda item: item[1].dtype.kind == "f"):
        theirs = found.coords.variables.get(key)
        if theirs is None or not ours.dims == theirs.dims == (dim,):
            continue
        if (labels := labels_of(ours)).is_unique and not labels.isna().any():
            if _same(ours, theirs):
                break
            return positions(labels, labels_of(theirs), f"{complaint}: its coordinate {key!r} differs")
    return np.arange(size)


def _same(ours: xr.Variable, theirs: xr.Variable) -> bool:
    first, second = labels_of(ours), labels_of(theirs)
    kinds = {first.dtype.kind, second.dtype.kind}
    if "f" in kinds and kinds <= set("iuf"):
        return np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
    return first.equals(second)
