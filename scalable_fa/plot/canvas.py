"""Axes and colours. Matplotlib is optional, so nothing in this package imports it before it draws."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from scalable_fa.algebra.types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

INK, POSITIVE, NEGATIVE, MASKED = "#2166ac", "#c6413f", "#3480b9", "#9a9a9a"


def require(module: str) -> Any:
    """A module of the `plot` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Plots and reports need {module.partition('.')[0]}, which comes with the plot extra. "
            'In the folder of scalable-fa, run: pip install ".[plot]"'
        ) from error


def grid_of_axes(ax: Any, shape: tuple[int, int], size: tuple[float, float], **options: Any) -> Array:
    """The caller's axes, or new ones on a figure of this size in inches, as an array of this shape."""
    figures = require("matplotlib.figure")
    if ax is None:
        ax = require("matplotlib.pyplot").figure(layout="compressed")
    if may_resize(ax):
        ax.set_size_inches(size)
    if isinstance(ax, figures.FigureBase):
        return ax.subplots(*shape, squeeze=False, **options)
    axes, count = np.array(ax, object), shape[0] * shape[1]
    if not all(isinstance(item, require("matplotlib.axes").Axes) for item in axes.flat):
        raise TypeError(f"ax must be Matplotlib axes or a figure, not {type(ax).__name__}.")
    if axes.size != count:
        raise ValueError(
            f"This plot has {count} panel(s), but ax holds {axes.size}. Pass {count} axes or a figure, "
            "or choose what to draw with components=."
        )
    return axes.reshape(shape)


def may_resize(ax: Any) -> bool:
    """Whether the size of the figure is left to us: it is a new one, or the caller's with the default size."""
    if isinstance(ax, require("matplotlib.figure").Figure):
        return np.allclose(ax.get_size_inches(), require("matplotlib").rcParams["figure.figsize"])
    return ax is None


def one_axes(ax: Any, size: tuple[float, float] = (6.4, 3.6)) -> Axes:
    return grid_of_axes(ax, (1, 1), size)[0, 0]


def reach(values: Array) -> float:
    """The largest finite magnitude, or 1 if there is none to scale by."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0


def diverging(limit: float) -> dict[str, Any]:
    """Colours with white at zero. Masked cells are grey, so that they do not pass for zero."""
    colours = require("matplotlib").colormaps["RdBu_r"].with_extremes(bad=MASKED)
    return {"cmap": colours, "vmin": -limit, "vmax": limit}


def add_colorbar(ax: Axes, artist: Any, label: str) -> None:
    ax.figure.colorbar(artist, ax=ax, label=label, pad=0.02)


def whole_ticks(axis: Axis, most: int = 10) -> None:
    axis.set_major_locator(require("matplotlib.ticker").MaxNLocator(most, integer=True, min_n_ticks=1))


def named_ticks(axis: Axis, count: int, name: Callable[[int], str], most: int = 5) -> None:
    """Name the positions from 0 to `count` on demand, so that the names follow a zoom."""
    whole_ticks(axis, most)
    axis.set_major_formatter(lambda at, _: name(round(at)) if 0 <= round(at) < count else "")
