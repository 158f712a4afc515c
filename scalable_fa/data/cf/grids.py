"""What each coordinate of a grid is for: a direction on the map, a height, or a description of the grid itself."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.conventions import is_latitude, is_longitude

Role = Literal["latitude", "longitude", "rotated latitude", "rotated longitude", "y", "x"]
STANDARD_ROLES: dict[str, Role] = {
    "grid_latitude": "rotated latitude",
    "grid_longitude": "rotated longitude",
    "projection_y_coordinate": "y",
    "projection_x_coordinate": "x",
}
NAMED_ROLES: dict[str, Role] = {"rlat": "rotated latitude", "rlon": "rotated longitude"}
AXIS_ROLES: dict[str, Role] = {"y": "y", "x": "x"}
LATITUDES = ("latitude", "rotated latitude")
LONGITUDES = ("longitude", "rotated longitude")
VERTICAL_NAMES = {"level", "lev", "plev", "pressure", "pressure_level", "isobaricinhpa", "depth", "height", "z"}


def role_of(name: Hashable, coordinate: Any) -> Role | None:
    """The direction on the map that a coordinate measures, if any."""
    if coordinate.dtype.kind not in "iuf":
        return None
    attrs = coordinate.attrs
    lower = str(name).lower()
    if role := STANDARD_ROLES.get(str(attrs.get("standard_name"))) or NAMED_ROLES.get(lower):
        return role
    if is_latitude(name, coordinate):
        return "latitude"
    if is_longitude(name, coordinate):
        return "longitude"
    return AXIS_ROLES.get(str(attrs.get("axis", lower)).lower())


def by_role(coords: xr.Coordinates) -> dict[Role, xr.DataArray]:
    """For each direction, the coordinate with the most dimensions."""
    rising = sorted(coords.items(), key=lambda item: item[1].ndim)
    return {role: coordinate for name, coordinate in rising if (role := role_of(name, coordinate))}


def is_vertical(name: Hashable, coordinate: Any) -> bool:
    attrs = coordinate.attrs
    return attrs.get("axis") == "Z" or "positive" in attrs or str(name).lower() in VERTICAL_NAMES


def in_radians(coordinate: Any) -> bool:
    return str(coordinate.attrs.get("units")).startswith("rad")


def degrees(coordinate: Any, values: Any = None) -> Array:
    """An angle's values in degrees; or other `values` that are in its units."""
    values = np.asarray(coordinate.values if values is None else values, np.float64)
    return np.rad2deg(values) if in_radians(coordinate) else values


def wrapped_longitude(turn: Array) -> Array:
    """Differences of longitude, between -180 and 180 degrees."""
    return (turn + 180) % 360 - 180


def reference(variable: Any, key: str) -> str:
    """An attribute that names other variables. xarray may have moved it to the encoding."""
    return str(variable.attrs.get(key, variable.encoding.get(key, "")))


def measures(text: Any) -> dict[str, str]:
    """A `cell_measures` attribute, such as "area: areacella", as the variable for each measure."""
    words = str(text).replace(":", " ").split()
    return dict(zip(words[::2], words[1::2], strict=False))


def is_grid_mapping(name: Hashable, coordinate: Any) -> bool:
    described = {"grid_mapping_name", "crs_wkt", "spatial_ref"} & set(coordinate.attrs)
    return not coordinate.ndim and (bool(described) or name in ("crs", "spatial_ref"))


def projection_of(coords: xr.Coordinates) -> str | None:
    """The name of the grid's mapping, unless its axes are angles on a globe."""
    names = (str(item.attrs.get("grid_mapping_name", "latitude_longitude")) for item in coords.values())
    return next((name for name in names if not name.endswith("latitude_longitude")), None)
