"""Comparing one coordinate with another: exactly for names, and to within rounding for positions on a map."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.cf import grids
from scalable_fa.data.cf.conventions import labels_of, plain_labels
from scalable_fa.data.layout import serves_weights

FLOAT32_ROUNDING = 2e-7
TWO_DECIMALS = 0.0101  # in degrees: the coarsest that a grid's angles are written


def positions(wanted: pd.Index, given: pd.Index, complaint: str, role: grids.Role | None = None) -> Array:
    """Where each wanted label is among the given ones.

    Floats match to float32's precision. With a `role` on a map they match to a small part of a cell, and longitudes
    match a whole turn apart.
    """
    if wanted.equals(given):
        return np.arange(len(wanted))
    wanted, given = plain_labels(wanted), plain_labels(given)
    if wanted.equals(given):
        return np.arange(len(wanted))
    if given.has_duplicates or wanted.has_duplicates:
        raise ValueError(f"{complaint}: some labels are repeated, so they must be in the same order.")
    kinds = {wanted.dtype.kind, given.dtype.kind}
    if kinds <= set("iuf") and (role or "f" in kinds):
        found = _nearest(wanted.to_numpy(float), given.to_numpy(float), role)
    else:
        found = given.get_indexer(wanted)
    if (found < 0).any():
        raise ValueError(f"{complaint}: {listing(wanted[found < 0])} not found among {listing(given)}.")
    return found


def matching_role(name: Hashable, *coordinates: Any) -> grids.Role | None:
    """The role by which to compare versions of a coordinate. Radians are compared as plain numbers."""
    if any(grids.in_radians(item) for item in coordinates):
        return None
    return next(filter(None, (grids.role_of(name, item) for item in coordinates)), None)


def same_values(name: Hashable, ours: xr.Variable, theirs: xr.Variable) -> bool:
    """Whether two versions of a coordinate, of one shape, agree at every place."""
    first, second = labels_of(ours), labels_of(theirs)
    kinds = {first.dtype.kind, second.dtype.kind}
    role = matching_role(name, ours, theirs)
    if not (kinds <= set("iuf") and (role or "f" in kinds)):
        return first.equals(second)
    return bool(close_to(role, ours, first.to_numpy(float), second.to_numpy(float)).all())


def close_to(role: grids.Role | None, coordinate: xr.Variable, ours: Array, theirs: Array) -> Array:
    """Which of their values equal ours, to within the rounding that a coordinate's spacing allows."""
    close = np.isclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True)
    if role is None or close.all():
        return close
    values = np.asarray(coordinate.values, float)
    steps = [np.abs(np.diff(values, axis=axis)) for axis in range(values.ndim)]
    spacing = max((np.nanmedian(step) for step in steps if np.isfinite(step).any()), default=np.inf)
    apart = grids.wrapped_longitude(ours - theirs) if role in grids.LONGITUDES else ours - theirs
    return close | (np.abs(apart) <= _rounding(role, spacing))


def _rounding(role: grids.Role | None, spacing: float) -> float:
    """How far a position on a map may be off, on a grid with this spacing."""
    if role in (*grids.LATITUDES, *grids.LONGITUDES):
        return min(0.05 * spacing, TWO_DECIMALS)
    return 0.002 * spacing if role and np.isfinite(spacing) else 0.0


def _nearest(wanted: Array, given: Array, role: grids.Role | None) -> Array:
    """The position of the given number that each wanted one rounds to, or -1."""
    spacing = np.diff(np.sort(wanted)).min(initial=np.inf)
    tolerance = max(min(FLOAT32_ROUNDING * np.abs(wanted).max(), 0.1 * spacing), _rounding(role, spacing))
    rising = np.argsort(given)
    index = pd.Index(given[rising])
    found = np.full(len(wanted), -1)
    for turn in (0, -360, 360) if role in grids.LONGITUDES else (0,):
        nearest = index.get_indexer(wanted + turn, "nearest", tolerance=tolerance)
        found = np.where((found < 0) & (nearest >= 0), rising[nearest], found)
    return found


def along(ours: xr.Dataset, theirs: Any, dim: Hashable, complaint: str) -> tuple[Hashable, Array] | None:
    """The coordinate that names each place along a dimension, and where each of our places is among theirs.

    It is the index, or else another whose labels are unique, such as a station's number. None if there is neither.
    """
    if dim in ours.indexes and dim in theirs.indexes:
        role = matching_role(dim, ours[dim], theirs[dim])
        return dim, positions(ours.indexes[dim], theirs.indexes[dim], f"{complaint} along {dim!r}", role)
    for key, item in sorted(ours.coords.variables.items(), key=lambda item: item[1].dtype.kind == "f"):
        other = theirs.coords.variables.get(key)
        if other is None or serves_weights(item) or not item.dims == other.dims == (dim,):
            continue
        if (labels := labels_of(item)).is_unique and not labels.isna().any():
            if item.shape == other.shape and same_values(key, item, other):
                return key, np.arange(item.size)
            differs = f"{complaint}: its coordinate {key!r} differs"
            return key, positions(labels, labels_of(other), differs, matching_role(key, item, other))
    return None
