"""Axes, colours and text, and checks of the arguments that the plots share.

Matplotlib is optional, so nothing in this package imports it before it draws.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import UnionType
from typing import TYPE_CHECKING, Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget.sizes import listed
from scalable_fa.models.core.estimator import Estimator
from scalable_fa.solvers.components import is_integer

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
    inches = ax.bbox.height / ax.figure.dpi
    ax.figure.colorbar(artist, ax=ax, label=label, pad=0.02, aspect=max(20, 6 * inches))


def whole_ticks(axis: Axis, most: int = 10) -> None:
    axis.set_major_locator(require("matplotlib.ticker").MaxNLocator(most, integer=True, min_n_ticks=1))


def named_ticks(axis: Axis, count: int, name: Callable[[int], str], most: int = 5) -> None:
    """Name the positions from 0 to `count` on demand, so that the names follow a zoom."""
    whole_ticks(axis, most)
    axis.set_major_formatter(lambda at, _: name(round(at)) if 0 <= round(at) < count else "")


def date_ticks(axis: Axis) -> None:
    dates = require("matplotlib.dates")
    locator = dates.AutoDateLocator(minticks=3, maxticks=7)
    axis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))


def check_model(model: Any, plot: str, kind: type | UnionType = Estimator, applies_to: str = "") -> None:
    """Refuse anything but a fitted model of this kind."""
    if not isinstance(model, Estimator):
        raise TypeError(f"{plot} needs a fitted model, not {type(model).__name__}. sfa.load opens a saved one.")
    model._require_fit()
    if not isinstance(model, kind):
        raise TypeError(f"{plot} does not apply to {type(model).__name__}, only to {applies_to}.")


def choose(wanted: Any, count: int, default: int, name: str = "components") -> list[int]:
    """One number or several, out of `count`; for None, the first `default`."""
    if wanted is None:
        return list(range(min(count, default)))
    numbers = listed(wanted, name) if np.iterable(wanted) else [wanted]
    if not numbers or not all(is_integer(number) and 0 <= number < count for number in numbers):
        raise ValueError(f"{name} must be numbers from 0 to {count - 1}, not {listing(numbers)}.")
    return [int(number) for number in numbers]


def shorten(value: Any, most: int) -> str:
    """One line, cut in the middle, as long names often differ only at their end."""
    text = " ".join(str(value).split())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def literal(value: Any, most: int = 40) -> str:
    """Text that Matplotlib shows as it is: between two dollar signs it would read a formula."""
    text = shorten(value, most)
    return text.replace("$", r"\$") if require("matplotlib").rcParams["text.parse_math"] else text


def value_text(value: Any) -> str:
    """One value of a coordinate."""
    if isinstance(value, np.datetime64 | cftime.datetime):
        date = pd.Timestamp(value) if isinstance(value, np.datetime64) else value
        return str(date).removesuffix(":00").removesuffix(" 00:00")
    if isinstance(value, np.timedelta64):
        return str(pd.Timedelta(value)).removesuffix(" 00:00:00")
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def position_text(array: xr.DataArray, dim: Any, index: int) -> str:
    """The label of one position along a dimension, or its number if it has none."""
    return value_text(array[dim].values[index]) if dim in array.coords else f"{index:,}"


def place_text(array: xr.DataArray, dim: Any, index: int) -> str:
    """One position along a dimension, such as "level = 500 hPa". Degrees go without saying."""
    units = str(array[dim].attrs.get("units") or "1")
    text = f"{dim} = {position_text(array, dim, index)}"
    return text if units == "1" or units.startswith("degree") else f"{text} {units}"


def with_units(label: str, array: xr.DataArray) -> str:
    """A label, followed by an array's units unless it is a pure number."""
    units = str(array.attrs.get("units") or "1")
    return label if units == "1" else f"{label} [{literal(units, 24)}]".lstrip()


def axis_label(array: xr.DataArray, name: Any) -> str:
    """A dimension or coordinate, with its units."""
    return with_units(literal(name), array[name]) if name in array.coords else literal(name)
