"""One pattern on one axes: a map, a scatter of stations, a line or bars."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.cf import grids
from scalable_fa.plot import canvas, layers
from scalable_fa.plot.canvas import axis_label, literal, position_text
from scalable_fa.plot.colours import Scale
from scalable_fa.plot.geography import continuous, corners, find_coordinate, gathered, places, stretch_at
from scalable_fa.plot.globe import draw_on_globe, has_projection
from scalable_fa.plot.model_scores import cells, extremes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

MOST_BARS = 40
MOST_NAMED_BARS = 64
THINNEST = 8  # a map that is more times as long as it is broad is stretched to this


def draw_field(ax: Axes, field: xr.DataArray, quantity: str, scale: Scale) -> Any:
    """Draw a field of up to two dimensions. Give the artist that needs a colour bar, or None if there is none."""
    if has_projection(ax):
        return draw_on_globe(ax, field, scale)
    if field.ndim == 2:
        return _map(ax, field, scale)
    if scale.contours:
        raise ValueError("Contours need a grid of two dimensions. Leave contours out, or choose other variables.")
    if field.ndim == 0:
        field = field.expand_dims(variable=[str(field.name or "")])
    if (found := places(field)) is not None:
        east, north = found
        _label(ax.xaxis, field, east.name)
        _label(ax.yaxis, field, north.name)
        discs = layers.draw_stations(ax, gathered(east.values.astype(float)), north.values, field, scale)
        _keep_shape(ax, stretch_at(grids.degrees(north)))
        return discs
    (_bars if _has_bars(field) else _line)(ax, field)
    if scale.norm.vmin <= 0 <= scale.norm.vmax:
        ax.axhline(0, color="0.2", linewidth=0.6)
    ax.set_ylabel(quantity)
    return None


def panel_size(field: xr.DataArray) -> tuple[float, float]:
    """Inches that suit the field: upright names under bars need room."""
    if field.ndim != 1 or not _has_bars(field):
        return 4.8, 3.0
    return max(4.8, 0.8 + 0.11 * field.size), 2.5 + 0.065 * max(map(len, _names(field)))


def _map(ax: Axes, field: xr.DataArray, scale: Scale) -> Any:
    picks = {dim: cells(_order(field, dim)) for dim in field.dims}
    thinned = field.isel(picks)
    found = places(thinned)
    if found and (east := continuous(found[0].values)) is not None and np.isfinite(found[1].values).all():
        _label(ax.xaxis, field, found[0].name)
        _label(ax.yaxis, field, found[1].name)
        return _cells(ax, east, found[1].values, thinned, scale, stretch_at(grids.degrees(found[1])))
    up, across = field.dims
    x, y = np.meshgrid(_lay(ax.xaxis, field, across, picks[across]), _lay(ax.yaxis, field, up, picks[up]))
    mesh = _cells(ax, x, y, thinned, scale, _own_aspect(field))
    if (latitude := find_coordinate(thinned, "latitude", 2)) is not None:  # a guide on a grid left as it is
        lines = ax.contour(x, y, latitude.transpose(up, across).values, 5, colors="0.25", linewidths=0.5)
        ax.clabel(lines, fmt="%g°", fontsize="x-small")
    if up in field.coords and field[up].attrs.get("positive") == "down":
        ax.yaxis.set_inverted(True)
    return mesh


def _cells(ax: Axes, x: Array, y: Array, field: xr.DataArray, scale: Scale, aspect: float | None) -> Any:
    """A grid whose cells have these centres."""
    across = corners(x)
    up = corners(y)
    mesh = ax.pcolormesh(across, up, field.values, rasterized=True, **scale.colours)
    layers.draw_contours(ax, x, y, field.values, scale)
    layers.stipple(ax, x, y, field)
    ax.set(xlim=(across.min(), across.max()), ylim=(up.min(), up.max()))
    if aspect is not None:
        _keep_shape(ax, aspect)
    return mesh


def _keep_shape(ax: Axes, aspect: float) -> None:
    ratio = ax.get_data_ratio()
    ax.set_aspect(float(np.clip(aspect, 1 / (THINNEST * ratio), THINNEST / ratio)))


def _own_aspect(field: xr.DataArray) -> float | None:
    """The length of a unit up the grid against one across it. None if they measure different things."""
    up, across = (field[dim] for dim in field.dims)
    roles = (grids.role_of(up.name, up), grids.role_of(across.name, across))
    if roles[0] in grids.LATITUDES and roles[1] in grids.LONGITUDES:
        return stretch_at(grids.degrees(up))
    alike = up.attrs.get("units") == across.attrs.get("units")
    return 1.0 if alike and (roles == ("y", "x") or places(field)) else None


def _numbers(field: xr.DataArray, dim: Hashable) -> Array | None:
    """A dimension's coordinate, if it is distinct numbers. Longitudes may cross the end of their range."""
    if dim not in field.coords or field[dim].dtype.kind not in "iuf":
        return None
    values = field[dim].values.astype(float)
    if not (np.isfinite(values).all() and pd.Index(values).is_unique):
        return None
    return gathered(values) if grids.role_of(dim, field[dim]) in grids.LONGITUDES else values


def _order(field: xr.DataArray, dim: Hashable) -> Array:
    numbers = _numbers(field, dim)
    return np.arange(field.sizes[dim]) if numbers is None else np.argsort(numbers)


def _label(axis: Axis, field: xr.DataArray, name: Hashable) -> None:
    """Name an axis for a coordinate. Longitudes and latitudes in degrees get their hemispheres."""
    along = field[name]
    role = grids.role_of(name, along) if name in field.coords else None
    if role in ("longitude", "latitude") and not grids.in_radians(along):
        canvas.require("scalable_fa.plot.degrees").degree_ticks(axis, role)
    else:
        axis.set_label_text(axis_label(field, name))


def _lay(axis: Axis, field: xr.DataArray, dim: Hashable, picks: Array) -> Array:
    """Label an axis with a dimension, and give the places of the picked positions along it."""
    _label(axis, field, dim)
    if (numbers := _numbers(field, dim)) is not None:
        return numbers[picks]
    most = 3 if axis is axis.axes.xaxis and dim in field.coords else 6
    canvas.named_ticks(axis, field.sizes[dim], lambda at: literal(position_text(field, dim, at), 16), most)
    return picks


def _has_bars(field: xr.DataArray) -> bool:
    """A few features with no order among them; a line would suggest one."""
    most = MOST_NAMED_BARS if field[field.dims[0]].dtype.kind in "OUS" else MOST_BARS
    return field.size == 1 or (field.size <= most and _numbers(field, field.dims[0]) is None)


def _names(field: xr.DataArray) -> list[str]:
    return [literal(position_text(field, field.dims[0], at), 20) for at in range(field.size)]


def _bars(ax: Axes, field: xr.DataArray) -> None:
    values = field.values
    names = _names(field)
    x = np.arange(field.size)
    ax.bar(x, np.nan_to_num(values), color=np.where(values > 0, canvas.POSITIVE, canvas.NEGATIVE))
    layers.stipple(ax, x, values / 2, field)
    for place in x[np.isnan(values)]:
        ax.axvspan(place - 0.4, place + 0.4, color=canvas.MASKED, alpha=0.5, linewidth=0)
    upright = len(names) * (1 + max(map(len, names))) > 50
    size = "x-small" if len(names) > 24 else "small"
    ax.set_xticks(x, names, rotation=90 if upright else 0, fontsize=size)
    ax.set(xlabel=axis_label(field, field.dims[0]), xlim=(-1, field.size))


def _line(ax: Axes, field: xr.DataArray) -> None:
    order = _order(field, field.dims[0])
    picks = order[extremes(field.values[order])]
    x, values = _lay(ax.xaxis, field, field.dims[0], picks), field.values[picks]
    ax.plot(x, values, color=canvas.INK, linewidth=1, marker="." if len(x) <= 100 else "")
    layers.stipple(ax, x, values, field[picks])
    if (masked := np.isnan(values)).any():
        edges = corners(x)
        spans = list(zip(edges[:-1][masked], np.diff(edges)[masked], strict=True))
        ax.broken_barh(spans, (0, 1), transform=ax.get_xaxis_transform(), facecolor=canvas.MASKED, alpha=0.5)
