"""The size of a figure of patterns, and the room that each of its panels gets."""

from __future__ import annotations

import re
import textwrap
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.plot.canvas import require

FLAT = 0.3  # the height over the width below which a map counts as flat

# In inches
MAP_WIDTH = 3.8
TALLEST_MAP = 3.0
BESIDE_MAP = 1.1  # for ticks, labels and a colour bar
OVER_AND_UNDER_MAP = 1.8  # for the same and a title; what is not used is trimmed
NARROWEST_FIGURE = 4.0  # which holds the label of a colour bar
BORDER = 0.15
CHARACTER = 0.08


def has_room_for_bar(ax: Any, label: str) -> bool:
    """Whether a map is high enough for a colour bar with this label to be read beside it."""
    ratio = _height_ratio(ax) or 1
    return ratio >= FLAT and ratio * MAP_WIDTH + 0.3 >= CHARACTER * max(map(len, label.split("\n")))


def _height_ratio(ax: Any) -> float | None:
    """A map's height over its width, or None if it takes whatever room there is."""
    return None if ax.get_aspect() == "auto" else ax.get_data_ratio() * ax.get_aspect()


def is_axes(ax: Any) -> bool:
    """Whether the caller gave axes, whose arrangement is then the caller's too."""
    return not (ax is None or isinstance(ax, require("matplotlib.figure").FigureBase))


def is_constrained(figure: Any) -> bool:
    """Whether Matplotlib itself makes room for the text and the colour bars of a figure."""
    return isinstance(figure.get_layout_engine(), require("matplotlib.layout_engine").ConstrainedLayoutEngine)


def fit_figure(axes: Array, resize: bool) -> None:
    """Give each map of a figure a cell of its own shape and, with `resize`, the figure the size of its maps.

    In equal cells, Matplotlib's compressed layout lays the labels of one map on another that differs in shape.
    """
    figure = axes.flat[0].figure
    if not is_constrained(figure):
        return
    _drop_repeated_labels(axes)
    ratios = np.array([[_height_ratio(ax) for ax in row] for row in axes], float)
    widths = 1 / ratios[0]
    heights = ratios[:, 0] * widths[0]
    if not np.allclose(np.outer(heights, 1 / widths), ratios, rtol=0.02):  # no grid fits all of the panels
        if resize:
            figure.set_layout_engine("constrained", **figure.get_layout_engine().get())  # and so not compressed
        return
    grid = axes.flat[0].get_gridspec()
    grid.set_width_ratios(widths)
    grid.set_height_ratios(heights)
    if resize:
        inches = min(MAP_WIDTH / widths.mean(), TALLEST_MAP / heights.max())
        _resize(axes, inches * widths, inches * heights)


def _resize(axes: Array, widths: Array, heights: Array) -> None:
    """Make a figure just large enough for columns and rows of maps of these sizes."""
    for (_, column), ax in np.ndenumerate(axes):
        ax.title.set_text(_wrapped(ax.get_title(), max(14, int((widths[column] + 0.4) / CHARACTER))))
    figure = axes.flat[0].figure
    figure.set_size_inches(np.sum(widths + BESIDE_MAP), np.sum(heights + OVER_AND_UNDER_MAP))
    figure.get_layout_engine().execute(figure)
    figure.set_size_inches(np.maximum(figure.get_tightbbox().size + BORDER, (NARROWEST_FIGURE, 0)))


def _wrapped(title: str, most: int) -> str:
    """A title in lines of at most so many characters. A long line is broken first at its brackets and commas."""
    lines: list[str] = []
    for line in title.splitlines():
        lines += [line] if len(line) <= most else re.split(r" (?=\()|(?<=,) ", line)
    return "\n".join(textwrap.fill(line, most) for line in lines)


def _drop_repeated_labels(axes: Array) -> None:
    """Leave out the label of an axis where the panel below, or that on the left, has the same."""
    for lines, axis in ((axes.T, "xaxis"), (axes[:, ::-1], "yaxis")):
        for ax, neighbour in zip(lines[:, :-1].flat, lines[:, 1:].flat, strict=True):
            if getattr(ax, axis).get_label_text() == getattr(neighbour, axis).get_label_text():
                getattr(ax, axis).set_label_text("")
