"""One pattern on one axes: a map, a scatter of stations, a line or bars."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.conventions import is_latitude, is_longitude
from scalable_fa.plot import canvas
from scalable_fa.plot.geography import continuous, corners, find_coordinate, gathered
from scalable_fa.plot.text import axis_label, literal, position_text
from scalable_fa.plot.thinning import at_random, extremes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

MOST_CELLS = 400  # along each side of a map: about one for each pixel
MOST_STATIONS = 20_000
MOST_BARS = 40


def draw_field(ax: Axes, field: xr.DataArray, quantity: str, limit: float | None) -> None:
    """Draw a field of up to two dimensions. Colours run to `limit`, or else to its largest magnitude."""
    if field.ndim == 0:
        field = field.expand_dims(variable=[str(field.name)])
    colours = canvas.diverging(limit or canvas.reach(field.values))
    if field.ndim == 2:
        canvas.add_colorbar(ax, _map(ax, field, colours), quantity)
    elif (places := _places(field)) is not None:
        canvas.add_colorbar(ax, _stations(ax, field, *places, colours), quantity)
    else:
        (_bars if _has_bars(field) else _line)(ax, field)
        ax.axhline(0, color="0.2", linewidth=0.6)
        ax.set_ylabel(quantity)


def panel_size(field: xr.DataArray) -> tuple[float, float]:
    """Inches that suit the field: upright names under bars need room."""
    if field.ndim != 1 or not _has_bars(field):
        return 4.8, 3.0
    return 4.8, 2.5 + 0.065 * max(map(len, _names(field)))


def _places(field: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray] | None:
    """The longitude and latitude of each cell, if both vary along all of the field's dimensions."""
    east, north = (find_coordinate(field, test, field.ndim) for test in (is_longitude, is_latitude))
    if east is None or north is None:
        return None
    return east.transpose(*field.dims), north.transpose(*field.dims)


def _map(ax: Axes, field: xr.DataArray, colours: dict[str, Any]) -> Any:
    picks = {dim: _order(field, dim)[:: -(-size // MOST_CELLS)] for dim, size in field.sizes.items()}
    thinned = field.isel(picks)
    if (places := _places(thinned)) is not None:
        east, north = continuous(places[0].values), places[1].values
        if east is not None and np.isfinite(north).all():
            ax.set(xlabel=axis_label(field, places[0].name), ylabel=axis_label(field, places[1].name))
            return ax.pcolormesh(corners(east), corners(north), thinned.values, rasterized=True, **colours)
    up, across = field.dims
    x, y = _lay(ax.xaxis, field, across, picks[across]), _lay(ax.yaxis, field, up, picks[up])
    mesh = ax.pcolormesh(corners(x), corners(y), thinned.values, rasterized=True, **colours)
    if (latitude := find_coordinate(thinned, is_latitude, 2)) is not None:  # a guide on a grid left as it is
        lines = ax.contour(x, y, latitude.transpose(up, across).values, 5, colors="0.25", linewidths=0.5)
        ax.clabel(lines, fmt="%g°", fontsize="x-small")
    if up in field.coords and field[up].attrs.get("positive") == "down":
        ax.yaxis.set_inverted(True)
    return mesh


def _numbers(field: xr.DataArray, dim: Hashable) -> Array | None:
    """A dimension's coordinate, if it is distinct numbers. Longitudes may cross the end of their range."""
    if dim not in field.coords or field[dim].dtype.kind not in "iuf":
        return None
    values = field[dim].values.astype(float)
    if not (np.isfinite(values).all() and pd.Index(values).is_unique):
        return None
    if is_longitude(dim, field[dim]) and (np.diff(unwrapped := np.unwrap(values, period=360)) > 0).all():
        return unwrapped
    return values


def _order(field: xr.DataArray, dim: Hashable) -> Array:
    numbers = _numbers(field, dim)
    return np.arange(field.sizes[dim]) if numbers is None else np.argsort(numbers)


def _lay(axis: Axis, field: xr.DataArray, dim: Hashable, picks: Array) -> Array:
    """Label an axis with a dimension, and give the places of the picked positions along it."""
    axis.set_label_text(axis_label(field, dim))
    if (numbers := _numbers(field, dim)) is not None:
        return numbers[picks]
    most = 3 if axis is axis.axes.xaxis and dim in field.coords else 6
    canvas.named_ticks(axis, field.sizes[dim], lambda at: literal(position_text(field, dim, at), 16), most)
    return picks


def _stations(ax: Axes, field: xr.DataArray, east: xr.DataArray, north: xr.DataArray, colours: dict[str, Any]) -> Any:
    kept = at_random(field.size, MOST_STATIONS)
    ax.set(xlabel=axis_label(field, east.name), ylabel=axis_label(field, north.name))
    dots: dict[str, Any] = {"s": np.clip(20_000 / len(kept), 3, 40), "linewidths": 0.3 * (len(kept) < 1000)}
    x, y, values = (item.values[kept] for item in (east, north, field))
    return ax.scatter(gathered(x), y, c=values, edgecolors="0.3", plotnonfinite=True, **dots, **colours)


def _has_bars(field: xr.DataArray) -> bool:
    """A few features with no order among them; a line would suggest one."""
    return field.size == 1 or (field.size <= MOST_BARS and _numbers(field, field.dims[0]) is None)


def _names(field: xr.DataArray) -> list[str]:
    return [literal(position_text(field, field.dims[0], at), 20) for at in range(field.size)]


def _bars(ax: Axes, field: xr.DataArray) -> None:
    values, places, names = field.values, np.arange(field.size), _names(field)
    ax.bar(places, np.nan_to_num(values), color=np.where(values > 0, canvas.POSITIVE, canvas.NEGATIVE))
    for place in places[np.isnan(values)]:
        ax.axvspan(place - 0.4, place + 0.4, color=canvas.MASKED, alpha=0.5, linewidth=0)
    upright = len(names) * (1 + max(map(len, names))) > 50
    size = "x-small" if len(names) > 24 else "small"
    ax.set_xticks(places, names, rotation=90 if upright else 0, fontsize=size)
    ax.set_xlabel(axis_label(field, field.dims[0]))


def _line(ax: Axes, field: xr.DataArray) -> None:
    order = _order(field, field.dims[0])
    picks = order[extremes(field.values[order])]
    x, values = _lay(ax.xaxis, field, field.dims[0], picks), field.values[picks]
    ax.plot(x, values, color=canvas.INK, linewidth=1, marker="." if len(x) <= 100 else "")
    if (masked := np.isnan(values)).any():
        edges = corners(x)
        spans = list(zip(edges[:-1][masked], np.diff(edges)[masked], strict=True))
        ax.broken_barh(spans, (0, 1), transform=ax.get_xaxis_transform(), facecolor=canvas.MASKED, alpha=0.5)
