"""One pattern on Cartopy's axes. Cartopy is optional, and is imported only once the caller has used it."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.cf import grids
from scalable_fa.plot import layers
from scalable_fa.plot.canvas import MASKED, require
from scalable_fa.plot.colours import Scale
from scalable_fa.plot.geography import corners, find_coordinate, gathered, places, to_degrees, to_vectors
from scalable_fa.plot.model_scores import cells

METRES = {"m": 1, "meter": 1, "meters": 1, "metre": 1, "metres": 1, "km": 1000}


def has_projection(ax: Any) -> bool:
    """Whether these are Cartopy's axes."""
    return any(kind.__name__ == "GeoAxes" for kind in type(ax).__mro__)


def draw_on_globe(ax: Any, field: xr.DataArray, scale: Scale) -> Any:
    """Draw a grid or stations where they lie, and give the coloured artist. An extent that the caller set is kept."""
    free = ax.get_autoscale_on()
    field = _in_order(field)
    east, north, regular = _locate(field)
    placed = np.isfinite(east) & (np.abs(north) <= 90)
    if field.ndim == 2 and placed.all() and min(field.shape) > 1:
        edges = _edges(east, north, regular)
        drawn = _draw_cells(ax, *edges, field.values, scale)
        if scale.contours:
            layers.draw_contours(ax, *_unbroken(ax, east, north, field.values), scale, transform=ax.transData)
        layers.stipple(ax, *_project(ax, east, north), field, transform=ax.transData)
        outline, margin = _project(ax, *edges), 0.0
    else:  # stations, or cells that cannot be outlined, as some of their neighbours have no position
        if scale.contours:
            raise ValueError("Contours need a grid on which every cell has a position. Leave contours out.")
        marks = {layers.MARKED: ("place", layers.marked(field)[placed])}
        points = xr.DataArray(field.values[placed], marks, "place")
        outline, margin = _project(ax, east[placed], north[placed]), 0.08
        drawn = layers.draw_stations(ax, *outline, points, scale, transform=ax.transData)
    if free:
        _frame(ax, *outline, margin)
    return drawn


def _in_order(field: xr.DataArray) -> xr.DataArray:
    """A grid thinned to what a map can show, with its axes rising and a region across the date line in one piece."""
    if field.ndim != 2:
        return field
    picks = {}
    for dim, size in field.sizes.items():
        role = grids.role_of(dim, field[dim]) if dim in field.coords else None
        along = grids.degrees(field[dim]) if role else np.arange(size)
        picks[dim] = cells(np.argsort(gathered(along) if role in grids.LONGITUDES else along))
    return field.isel(picks)


def _locate(field: xr.DataArray) -> tuple[Array, Array, bool]:
    """Each cell's longitude and latitude in degrees, and whether the rows and columns follow them."""
    if field.ndim and (found := places(field)) is not None:
        return grids.degrees(found[0]), grids.degrees(found[1]), False
    mappings = [item.attrs for name, item in field.coords.items() if grids.is_grid_mapping(name, item)]
    mapping = mappings[0] if len(mappings) == 1 else {}
    rotated = mapping.get("grid_mapping_name") == "rotated_latitude_longitude"
    if field.ndim == 2:
        angles = _axes_of(field, "longitude", "latitude")
        if angles and not rotated:
            return gathered(grids.degrees(angles[0])), grids.degrees(angles[1]), True
        if rotated and (angles := angles or _axes_of(field, "rotated longitude", "rotated latitude")):
            return *_unproject(mapping, grids.degrees(angles[0]), grids.degrees(angles[1])), False
        lengths = _axes_of(field, "x", "y")
        if mapping and lengths and all(str(item.attrs.get("units")) in METRES for item in lengths):
            x, y = (grids.degrees(item) * METRES[item.attrs["units"]] for item in lengths)
            return *_unproject(mapping, x, y), False
    known = listing(name for name in field.coords if name not in (layers.MARKED, "component", "cluster"))
    raise ValueError(
        f"A pattern along {listing(field.dims)} cannot be placed on a map: it has no latitude and longitude for each "
        f"cell, nor a CF grid mapping with axes in m or km. Its coordinates are: {known}. Give the data such "
        "coordinates, or draw it on axes without a projection."
    )


def _axes_of(field: xr.DataArray, east: grids.Role, north: grids.Role) -> list[xr.DataArray]:
    """The coordinates with these roles, spread over the grid, if one runs across it and the other up."""
    across = find_coordinate(field, east, 1)
    up = find_coordinate(field, north, 1)
    if across is None or up is None or up.dims + across.dims != field.dims:
        return []
    return [xr.DataArray(item.variable.set_dims(field.sizes), attrs=item.attrs) for item in (across, up)]


def _unproject(mapping: Any, x: Array, y: Array) -> tuple[Array, Array]:
    """The longitudes and latitudes of positions in a CF grid mapping."""
    pyproj = require("pyproj")  # it comes with Cartopy
    try:
        system = pyproj.CRS.from_cf(dict(mapping))
    except (pyproj.exceptions.CRSError, KeyError) as error:
        raise ValueError(
            f"The grid mapping cannot be read ({error}). Give the data a latitude and longitude for each cell."
        ) from error
    if system.is_projected:  # its own unit may be the foot
        x, y = (item / system.axis_info[0].unit_conversion_factor for item in (x, y))
    elif not system.is_derived:
        raise ValueError("The grid mapping is no projection. Give the data a latitude and longitude for each cell.")
    return pyproj.Transformer.from_crs(system, "EPSG:4326", always_xy=True).transform(x, y)


def _edges(east: Array, north: Array, regular: bool) -> tuple[Array, Array]:
    """The longitude and latitude of the cells' corners."""
    if regular:
        return corners(east), corners(north).clip(-90, 90)
    return to_degrees(np.stack([corners(part) for part in to_vectors(east, north)]))


def _project(ax: Any, east: Array, north: Array) -> tuple[Array, Array]:
    """Positions on the map, or NaN for those that it does not show."""
    points = ax.projection.transform_points(require("cartopy.crs").PlateCarree(), east, north)
    points = np.where(np.isfinite(points[..., :2]).all(axis=-1, keepdims=True), points, np.nan)
    return points[..., 0], points[..., 1]


def _draw_cells(ax: Any, east: Array, north: Array, values: Array, scale: Scale) -> Any:
    """Cartopy cuts the cells at the map's edge only if gaps are transparent, so the grey is a mesh of its own."""
    options = {"transform": require("cartopy.crs").PlateCarree(), "rasterized": True}
    mesh = ax.pcolormesh(east, north, values, cmap=scale.cmap.with_extremes(bad="none"), norm=scale.norm, **options)
    if np.isnan(values).any():
        grey = require("matplotlib.colors").ListedColormap([MASKED])
        ax.pcolormesh(east, north, np.where(np.isnan(values), 0.0, np.nan), cmap=grey, **options)
    return mesh


def _unbroken(ax: Any, east: Array, north: Array, values: Array) -> tuple[Array, Array, Array]:
    """A grid's positions on the map and its values, with a gap wherever the map's edge parts two neighbours.

    Contours that are traced on the map need no projecting, which can turn a filled one inside out.
    """
    vectors = to_vectors(east, north)
    last_step = np.linalg.norm(vectors[..., -1] - vectors[..., -2], axis=0)
    if (np.linalg.norm(vectors[..., -1] - vectors[..., 0], axis=0) <= 1.5 * last_step + 1e-9).all():
        east, north, values = (np.c_[item, item[:, 0]] for item in (east, north, values))  # it circles the globe
        vectors = to_vectors(east, north)
    points = np.stack(_project(ax, east, north))
    hidden = np.isnan(points[0])
    rounding = 1e-6 * np.ptp(ax.projection.x_limits)
    for here, there in ((np.s_[..., :-1, :], np.s_[..., 1:, :]), (np.s_[..., :-1], np.s_[..., 1:])):
        # The place halfway between two neighbours is drawn about halfway, unless they are parted.
        halfway = np.stack(_project(ax, *to_degrees(vectors[here] + vectors[there])))
        astray = np.hypot(*(halfway - (points[here] + points[there]) / 2))
        parted = astray > np.hypot(*(points[here] - points[there])) / 4 + rounding
        hidden[here] |= parted
        hidden[there] |= parted
    x, y = np.nan_to_num(points)
    return x, y, np.where(hidden, np.nan, values)


def _frame(ax: Any, x: Array, y: Array, margin: float) -> None:
    """Show the part of the map that holds these points. A side that nearly reaches the map's edge goes up to it."""
    if not np.isfinite(x).any():
        raise ValueError("None of the pattern lies on this projection's map. Centre the projection on the data.")
    extent = max(np.nanmax(x) - np.nanmin(x), np.nanmax(y) - np.nanmin(y)) or 0.1 * np.ptp(ax.projection.x_limits)
    for along, (least, most), limit in (
        (x, ax.projection.x_limits, ax.set_xlim),
        (y, ax.projection.y_limits, ax.set_ylim),
    ):
        low = np.nanmin(along) - margin * extent
        high = np.nanmax(along) + margin * extent
        near = 0.03 * (high - low)
        limit(least if low < least + near else low, most if high > most - near else high)
