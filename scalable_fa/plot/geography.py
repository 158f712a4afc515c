"""Where a field's cells lie."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.cf import grids
from scalable_fa.data.cf.conventions import is_time

SEAM = 90  # degrees of longitude between neighbours that only a fold or a pole explains
NORTHWARD = (*grids.LATITUDES, "y")
EASTWARD = (*grids.LONGITUDES, "x")


def find_coordinate(field: xr.DataArray, role: grids.Role, ndim: int) -> xr.DataArray | None:
    """The first coordinate with this role and this many dimensions."""
    found = (item for name, item in field.coords.items() if item.ndim == ndim and grids.role_of(name, item) == role)
    return next(found, None)


def places(field: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray] | None:
    """The longitude and latitude of each cell, if both vary along all of the field's dimensions."""
    east = find_coordinate(field, "longitude", field.ndim)
    north = find_coordinate(field, "latitude", field.ndim)
    if east is None or north is None:
        return None
    return east.transpose(*field.dims), north.transpose(*field.dims)


def spanned(field: xr.DataArray, roles: tuple[str, ...]) -> set[Hashable]:
    """The dimensions of the coordinates that have one of these roles."""
    return {dim for name, item in field.coords.items() if grids.role_of(name, item) in roles for dim in item.dims}


def map_dimensions(field: xr.DataArray, dims: list[Hashable]) -> list[Hashable]:
    """At most two of `dims`, to run up and across: north and east, or else the last ones."""
    north = spanned(field, NORTHWARD)
    east = spanned(field, EASTWARD)
    coords = field.coords.to_dataset()
    return sorted(dims, key=lambda dim: (dim in east, dim in north, is_time(coords, dim)))[-2:]


def corners(centres: Array) -> Array:
    """The edges of cells, halfway between their centres along each axis."""
    edges = np.pad(centres.astype(float), 1, mode="reflect", reflect_type="odd")
    for axis in range(centres.ndim):
        edges = (np.delete(edges, 0, axis) + np.delete(edges, -1, axis)) / 2
    return edges


def gathered(longitude: Array) -> Array:
    """Longitudes, renumbered so that a region which spans the end of their range is in one piece."""
    known = np.unique(longitude[np.isfinite(longitude)])
    if len(known) < 2 or known[-1] - known[0] >= 360:
        return longitude
    gaps = np.diff(known)
    gap_behind = known[0] + 360 - known[-1]
    if gaps.max() < 1.5 * gap_behind:
        return longitude
    renumbered = np.where(longitude <= known[gaps.argmax()], longitude + 360, longitude)
    return renumbered - 360 if np.nanmin(renumbered) > 180 else renumbered


def continuous(longitude: Array) -> Array | None:
    """A grid's longitudes without their jump of 360 degrees, or None if it cannot be laid flat."""
    unwrapped = np.unwrap(np.unwrap(longitude.astype(float), period=360, axis=1), period=360, axis=0)
    smooth = all((np.abs(np.diff(unwrapped, axis=axis)) < SEAM).all() for axis in (0, 1))
    return unwrapped if smooth else None


def stretch_at(latitude: Array) -> float:
    """How much longer a degree of latitude is than one of longitude, in the middle of a region."""
    middle = (np.nanmin(latitude) + np.nanmax(latitude)) / 2
    return float(1 / np.cos(np.deg2rad(np.clip(middle, -80, 80))))


def to_vectors(longitude: Array, latitude: Array) -> Array:
    """Places as points (3, ...) on the unit sphere, which has no date line and no special point at a pole."""
    east = np.deg2rad(longitude)
    north = np.deg2rad(latitude)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])


def to_degrees(vectors: Array) -> tuple[Array, Array]:
    """The longitude and latitude of vectors (3, ...) of any length."""
    x, y, z = vectors
    return np.rad2deg(np.arctan2(y, x)), np.rad2deg(np.arctan2(z, np.hypot(x, y)))
