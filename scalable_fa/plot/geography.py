"""Where a field's cells lie."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.conventions import is_latitude, is_longitude, is_time

SEAM = 90  # degrees of longitude between neighbours that only a fold or a pole explains


def find_coordinate(field: xr.DataArray, test: Callable[[Hashable, Any], bool], ndim: int) -> xr.DataArray | None:
    """The first numeric coordinate with this many dimensions that passes the test."""
    found = (item for name, item in field.coords.items() if item.ndim == ndim and test(name, item))
    return next((item for item in found if item.dtype.kind in "iuf"), None)


def map_dimensions(field: xr.DataArray, dims: list[Hashable]) -> list[Hashable]:
    """At most two of `dims`, to run up and across: latitude and longitude, or else the last ones."""

    def spanned(test: Callable[[Hashable, Any], bool]) -> set[Hashable]:
        return {dim for name, item in field.coords.items() if test(name, item) for dim in item.dims}

    north, east, coords = spanned(is_latitude), spanned(is_longitude), field.coords.to_dataset()
    return sorted(dims, key=lambda dim: (dim in east, dim in north, is_time(coords, dim)))[-2:]


def corners(centres: Array) -> Array:
    """The edges of cells, halfway between their centres along each axis."""
    edges = np.pad(centres.astype(float), 1, mode="reflect", reflect_type="odd")
    for axis in range(centres.ndim):
        edges = (np.delete(edges, 0, axis) + np.delete(edges, -1, axis)) / 2
    return edges


def gathered(longitude: Array) -> Array:
    """Scattered longitudes, renumbered from 0 to 360 if the date line would split their region."""
    eastward = longitude % 360
    spans = [np.nanmax(values) - np.nanmin(values) for values in (longitude, eastward)]
    return eastward if spans[1] + SEAM < spans[0] else longitude


def continuous(longitude: Array) -> Array | None:
    """A grid's longitudes without their jump of 360 degrees, or None if it cannot be laid flat."""
    unwrapped = np.unwrap(np.unwrap(longitude.astype(float), period=360, axis=1), period=360, axis=0)
    smooth = all((np.abs(np.diff(unwrapped, axis=axis)) < SEAM).all() for axis in (0, 1))
    return unwrapped if smooth else None
