"""The sizes of a grid's cells: from its cell measure, else its bounds, else the spacing of its coordinates."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.cf import grids
from scalable_fa.data.layout import CELL_SIZE, Field, Layout
from scalable_fa.engine.system.doubts import doubt

CELLS_AT_ONCE = 2**15
JUMP = 3  # a step this many times the one beside it is a hole in the grid, and not a wide cell
AXES: tuple[tuple[grids.Role, grids.Role], ...] = (("rotated latitude", "rotated longitude"), ("latitude", "longitude"))


def extents_from_bounds(coords: xr.Coordinates) -> dict[Hashable, xr.Variable]:
    """All that areas need of a grid's bounds: each cell's extent along an axis, or its area if it has corners."""
    bounded = {
        name: (role, item, coords[grids.reference(item, "bounds")].variable)
        for name, item in coords.items()
        if item.ndim and (role := grids.role_of(name, item)) and grids.reference(item, "bounds") in coords
    }
    extents: dict[Hashable, xr.Variable] = {}
    for name, (role, item, bounds) in bounded.items():
        if bounds.ndim != item.ndim + 1 or not set(item.dims) < set(bounds.dims):
            continue
        bounds = bounds.transpose(*item.dims, ...)
        if item.ndim == 1 and bounds.shape[-1] == 2:
            extents[_extent_name(name)] = xr.Variable(
                item.dims, _between(role, item, bounds.values), {CELL_SIZE: "extent"}
            )
        elif role == "latitude" and bounds.shape[-1] > 2:
            for other_role, other, corners in bounded.values():
                if other_role == "longitude" and corners.sizes == bounds.sizes:
                    areas = _polygons(item, bounds.values, other, corners.transpose(*bounds.dims).values)
                    extents[_area_name(name)] = xr.Variable(item.dims, areas, {CELL_SIZE: "area"})
    return extents


def relative_areas(layout: Layout, field: Field) -> Array:
    """Each feature's cell area over the mean area. A cell with no area, as land in an ocean's measure, gets 0."""
    areas = layout.spread(field, xr.DataArray(_areas(layout, field))).astype(np.float64)
    known = np.isfinite(areas) & (areas > 0)
    if not known.any():
        raise ValueError(f"No cell of {field.name or 'the input'} has an area. Correct its grid, or pass the weights.")
    return np.where(known, areas / areas[known].mean(), 0.0)


def cosines_of_latitude(layout: Layout, field: Field) -> Array:
    """The cosine of each feature's latitude, which on a rotated grid is the grid's own.

    That stands for a cell's area. On a projection or a curvilinear grid it does not, and the areas are given instead.
    """
    coords = layout.coords_of(field)
    roles = grids.by_role(coords)
    latitude = roles.get("rotated latitude", roles.get("latitude"))
    on_map = grids.projection_of(coords) is not None and "x" in roles and "y" in roles
    if on_map or (latitude is not None and "longitude" in roles and not _is_rectilinear(latitude)):
        return relative_areas(layout, field)
    if latitude is None:
        raise ValueError(
            f'feature_weights="coslat" found no latitude among the coordinates ({listing(coords)}) of '
            f'{field.name or "the input"}. Name one "lat", give it the units "degrees_north", or pass the weights. '
            'On a map projection, use "area".'
        )
    _check_latitude(latitude)
    angles = np.abs(grids.degrees(latitude, layout.spread(field, latitude)))
    return np.where(angles < 90 - 1e-5, np.cos(np.deg2rad(angles)), 0.0)


def _extent_name(name: Hashable) -> str:
    return f"{name}_cell_extent"


def _area_name(name: Hashable) -> str:
    return f"{name}_cell_area"


def _check_latitude(latitude: xr.DataArray) -> None:
    if (np.abs(grids.degrees(latitude)) > 90 + 1e-4).any():
        raise ValueError(f"The latitude {latitude.name!r} goes beyond 90 degrees. Correct it, or pass the weights.")


def _is_rectilinear(latitude: xr.DataArray) -> bool:
    """Whether a latitude is a list, or a list with even steps that was repeated along the other axes."""
    if latitude.ndim < 2:
        return True
    steps = [np.abs(np.diff(grids.degrees(latitude), axis=axis)) for axis in range(latitude.ndim)]
    steps = [step[step > 1e-5] for step in steps if (step > 1e-5).any()]
    return len(steps) < 2 and all(np.ptp(step) < 0.05 * step.max() for step in steps)


def _areas(layout: Layout, field: Field) -> xr.Variable:
    """Areas in any units, along some of the field's dimensions."""
    coords = layout.coords_of(field)
    roles = grids.by_role(coords)
    sources: list[Hashable] = [grids.measures(field.attrs.get("cell_measures", "")).get("area")]
    sources += [name for name, item in coords.items() if item.attrs.get("standard_name") == "cell_area"]
    sources += [_area_name(name) for name in coords]
    for name in sources:
        if name in layout.coords.variables and set(layout.coords[name].dims) <= set(field.dims):
            return layout.coords[name].variable
    for north, east in AXES:
        if north in roles:
            _check_latitude(roles[north])
            if (areas := _along_axes(layout, roles, north, east)) is not None:
                return areas
    if "latitude" in roles and "longitude" in roles:
        latitude, longitude = xr.broadcast(roles["latitude"], roles["longitude"])
        if latitude.ndim == 2 and min(latitude.shape) > 1:
            return xr.Variable(latitude.dims, _curvilinear(grids.degrees(latitude), grids.degrees(longitude)))
    if "x" in roles and "y" in roles and (areas := _along_axes(layout, roles, "y", "x")) is not None:
        if (projection := grids.projection_of(coords)) and "equal_area" not in projection:
            doubt(
                "map_areas",
                f"{field.name or 'The input'} has no latitude and longitude, so its areas are those on the "
                f"{projection} map and not on the ground. Add them as coordinates, or pass the weights.",
            )
        return areas
    raise ValueError(
        f'feature_weights="area" found no cell measure, bounds or grid among the coordinates ({listing(coords)}) of '
        f"{field.name or 'the input'}. Fit the Dataset that holds them, or pass the weights."
    )


def _along_axes(
    layout: Layout, roles: dict[grids.Role, xr.DataArray], north: grids.Role, east: grids.Role
) -> xr.Variable | None:
    """The product of the extents along two axes, of which one may be absent. None if they are not separate lists."""
    axes = {role: roles[role] for role in (north, east) if role in roles and roles[role].ndim}
    dims = [dim for axis in axes.values() for dim in axis.dims]
    if not axes or not len(axes) == len(dims) == len(set(dims)):
        return None
    areas = xr.Variable((), 1.0)
    for role, axis in axes.items():
        stored = layout.coords.variables.get(_extent_name(axis.name))
        areas = areas * xr.Variable(axis.dims, _from_centres(role, axis) if stored is None else stored.values)
    return areas


def _between(role: grids.Role, axis: xr.DataArray, bounds: Array) -> Array:
    """The extent between each pair of bounds. For a latitude it is the difference of their sines."""
    edges = grids.degrees(axis, bounds)
    if role in grids.LATITUDES:
        edges = np.sin(np.deg2rad(edges.clip(-90, 90)))
    widths = np.abs(edges[:, 1] - edges[:, 0])
    return np.where((widths > 180) & (widths < 360), 360 - widths, widths) if role in grids.LONGITUDES else widths


def _from_centres(role: grids.Role, axis: xr.DataArray) -> Array:
    """Extents of cells that reach half way to their neighbours."""
    centres = grids.degrees(axis)
    if role in grids.LONGITUDES and np.ptp(centres) < 360:  # start after the widest gap, wherever the numbers wrap
        around = np.sort(centres)
        start = around[np.diff(around, prepend=around[-1] - 360).argmax()]
        centres = (centres - start) % 360
    rising, places = np.unique(centres, return_inverse=True)
    if len(rising) == 1:
        return np.ones(len(centres))
    before, after = _steps(rising[:, None], 0)
    bounds = rising[:, None] + np.hstack([-before, after]) / 2
    return _between(role, axis, np.deg2rad(bounds) if grids.in_radians(axis) else bounds)[places]


def _steps(points: Array, axis: int) -> tuple[Array, Array]:
    """The vectors from each point's last neighbour and to its next. At an edge or a hole, the other stands in."""
    before = np.diff(points, axis=axis, prepend=np.nan)
    after = np.diff(points, axis=axis, append=np.nan)

    def mended(step: Array, other: Array) -> Array:
        length, beside = (np.linalg.norm(item, axis=-1, keepdims=True) for item in (step, other))
        return np.where(np.isnan(length) | ((length > JUMP * beside) & (beside > 0)), other, step)

    return mended(before, after), mended(after, before)


def _on_sphere(latitude: Array, longitude: Array) -> Array:
    north = np.deg2rad(latitude)
    east = np.deg2rad(longitude)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)


def _curvilinear(latitude: Array, longitude: Array) -> Array:
    """The area of the parallelogram that the steps along a grid's two axes span."""
    points = _on_sphere(latitude, longitude)
    return np.linalg.norm(np.cross(np.add(*_steps(points, 0)), np.add(*_steps(points, 1))), axis=-1)


def _polygons(latitude: xr.DataArray, north: Array, longitude: xr.DataArray, east: Array) -> Array:
    """The solid angle within each cell's corners, as a fan of triangles. Absent corners add nothing."""
    north = north.reshape(latitude.size, -1)
    east = east.reshape(latitude.size, -1)
    areas = np.empty(latitude.size, np.float32)
    for start in range(0, len(areas), CELLS_AT_ONCE):
        cells = slice(start, start + CELLS_AT_ONCE)
        corners = _on_sphere(grids.degrees(latitude, north[cells]), grids.degrees(longitude, east[cells]))
        first, second, third = corners[:, :1], corners[:, 1:-1], corners[:, 2:]
        volume = (first * np.cross(second - first, third - first)).sum(-1)
        cosines = (first * second + second * third + third * first).sum(-1)
        areas[cells] = np.abs(np.nansum(2 * np.arctan2(volume, 1 + cosines), axis=1))
    return areas.reshape(latitude.shape)
