"""What is laid over a map, with or without a projection: contours, stippling and stations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.plot.colours import Scale
from scalable_fa.plot.model_scores import at_random

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARKED = "__marked__"  # a coordinate of a field, which is 1 where the field is to be stippled
MOST_DOTS = 60  # of stippling, along the longer side of a map
MOST_STATIONS = 20_000
LUMINANCE = (0.3, 0.59, 0.11)  # of red, green and blue


def draw_contours(ax: Axes, x: Array, y: Array, values: Array, scale: Scale, **options: Any) -> None:
    """Contours through the centres of cells. They stop short of coasts and edges, where the cells beneath show."""
    if scale.contours is None or min(values.shape) < 2 or not np.isfinite(values).any():
        return
    known = np.ma.masked_invalid(values)
    if scale.contours != "lines":
        ax.contourf(x, y, known, scale.levels, extend="both", **scale.colours, **options)
    crossed = scale.levels[(scale.levels > known.min()) & (scale.levels < known.max())]
    if scale.contours != "filled" and len(crossed):
        dashes = ["dashed" if level < 0 else "solid" for level in crossed]
        lines = ax.contour(x, y, known, crossed, colors="0.15", linewidths=0.5, linestyles=dashes, **options)
        if scale.contours == "lines":  # filled bands are read from the colour bar
            for label in ax.clabel(lines, fmt="%g", fontsize="x-small"):
                beneath = scale.cmap(scale.norm(float(label.get_text())))
                label.set_color("white" if np.dot(beneath[:3], LUMINANCE) < 0.45 else "black")


def marked(field: xr.DataArray) -> Array:
    """Whether to stipple each cell."""
    if MARKED not in field.coords:
        return np.zeros(field.shape, bool)
    return (field[MARKED].variable.set_dims(field.sizes).values == 1) & ~np.isnan(field.values)


def stipple(ax: Axes, x: Array, y: Array, field: xr.DataArray, **options: Any) -> None:
    """A dot on each marked cell. On a fine grid only every few cells can have one, so that the colours still show."""
    chosen = marked(field)
    if field.ndim == 2:
        step = -(-max(field.shape) // MOST_DOTS)
        rows, columns = (slice(min(step, size) // 2, None, step) for size in field.shape)
        x, y, chosen = (item[rows, columns] for item in (x, y, chosen))
    if chosen.any():
        size = 2.5 if field.ndim == 2 else 6
        ax.scatter(x[chosen], y[chosen], s=size, color="black", linewidths=0, zorder=3, label="stippling", **options)


def draw_stations(ax: Axes, x: Array, y: Array, field: xr.DataArray, scale: Scale, **options: Any) -> Any:
    """A coloured disc for each value of a field of one dimension."""
    kept = at_random(field.size, MOST_STATIONS)
    discs: dict[str, Any] = {"s": np.clip(20_000 / len(kept), 3, 40), "linewidths": 0.3 * (len(kept) < 1000)}
    discs |= {"edgecolors": "0.3", "plotnonfinite": True, **scale.colours}
    drawn = ax.scatter(x[kept], y[kept], c=field.values[kept], **discs, **options)
    stipple(ax, x[kept], y[kept], field[kept], **options)
    return drawn
