"""One component's scores against another's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.models.core.checks import check_count
from scalable_fa.models.mixture import MixtureOfFactorAnalyzers
from scalable_fa.plot.canvas import (
    INK,
    MASKED,
    add_colorbar,
    choose,
    diverging,
    literal,
    named_ticks,
    one_axes,
    reach,
    require,
    value_text,
)
from scalable_fa.plot.model_scores import (
    MAX_ROWS,
    at_random,
    columns,
    labelled_scores,
    read_rows,
    score_label,
    share_read,
    sized,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_CLASSES = 20


def scatter(
    source: Any,
    X: Any = None,
    components: Any = (0, 1),
    *,
    color: Any = None,
    max_points: int = 20_000,
    ax: Any = None,
) -> Axes:
    """The scores on two components, for at most `max_points` rows drawn at random.

    Parameters
    ----------
    source, X : a fitted model and the data to score; or, alone, a result of `transform` or its path
    components : pair of int
    color : a value for each row, or the name of a sample coordinate
        Labels get a legend and quantities a colour bar. A mixture's rows are coloured by cluster by default;
        each cluster has its own factors, so its cloud is in its own coordinates.
    max_points : int, default 20000
    ax : Axes or Figure, optional
        Where to draw. By default a new pyplot figure.

    Returns
    -------
    Axes
    """
    check_count("max_points", max_points)
    labelled = labelled_scores(source, X)
    chosen = _pair(components, labelled.shape[-1])
    if color is None and isinstance(source, MixtureOfFactorAnalyzers):
        color, title = source.predict(X), "cluster"
    else:
        title = _title(color)
    arrays = [columns(labelled, chosen), *([] if color is None else [_per_row(color, labelled)])]
    rows, read = read_rows(arrays, labelled.shape[:-1], max(MAX_ROWS, max_points))
    known = np.flatnonzero(np.isfinite(read[0]).all(axis=1))
    kept = known[at_random(len(known), max_points)]
    ax, points = one_axes(ax, (6.4, 4.8)), read[0][kept]
    dots = {"s": float(np.clip(8000 / max(len(kept), 1), 3, 24)), "linewidths": 0, "alpha": 0.8}
    if color is None:
        ax.scatter(points[:, 0], points[:, 1], color=INK, **dots)  # type: ignore[arg-type]
    else:
        _coloured(ax, points, read[1][kept], title, dots)
    ax.set(xlabel=score_label(source, labelled, chosen[0]), ylabel=score_label(source, labelled, chosen[1]))
    ax.set_title(share_read(len(kept) if len(kept) < len(known) else len(rows), labelled), size="small")
    return ax


def _pair(components: Any, count: int) -> list[int]:
    if count < 2:
        raise ValueError("scatter needs two components, but there is only one. Use scores.")
    chosen = choose(components, count, 2)
    if len(chosen) != 2:
        raise ValueError(f"components must be a pair, not {listing(chosen)}.")
    return chosen


def _title(color: Any) -> str:
    name = color.name if isinstance(color, xr.DataArray | pd.Series | pd.Index) else color
    return literal(name) if isinstance(name, str) else ""


def _per_row(color: Any, labelled: xr.DataArray) -> Any:
    """The colour values, arranged as the scores' rows are."""
    sizes = dict(list(labelled.sizes.items())[:-1])
    if isinstance(color, str):
        if color not in labelled.coords:
            raise ValueError(f"There is no coordinate {color!r}. The scores have: {listing(labelled.coords)}.")
        color = labelled[color]
    if isinstance(color, xr.DataArray) and set(color.dims) <= set(sizes):
        return xr.align(labelled, color, join="left", copy=False)[1].variable.set_dims(sizes).data
    values = sized(color.data if isinstance(color, xr.DataArray) else color)
    if values.shape != tuple(sizes.values()):
        raise ValueError(f"color needs a value for each row, {sizes}, but has the shape {values.shape}.")
    return values


def _coloured(ax: Axes, points: Array, values: Array, title: str, dots: dict[str, Any]) -> None:
    codes, classes = pd.factorize(values, sort=True)
    numeric = values.dtype.kind in "iuf"
    if len(classes) <= MOST_CLASSES and not (numeric and (classes % 1).any()):
        _by_class(ax, points, codes, classes, title, dots)
    elif numeric:
        signed = classes[0] < 0 < classes[-1]
        colours = diverging(reach(values)) if signed else {}
        if signed and len(points) < 2000:  # a point near zero is white, and would be lost without a crowd
            dots = {**dots, "edgecolors": MASKED, "linewidths": 0.2}
        add_colorbar(ax, ax.scatter(points[:, 0], points[:, 1], c=values, **colours, **dots), title)
    else:
        cloud = ax.scatter(points[:, 0], points[:, 1], c=np.where(codes < 0, np.nan, codes), **dots)
        bar = ax.figure.colorbar(cloud, ax=ax, label=title, pad=0.02)
        named_ticks(bar.ax.yaxis, len(classes), lambda at: literal(value_text(classes[at]), 20))


def _by_class(ax: Axes, points: Array, codes: Array, classes: Array, title: str, dots: dict[str, Any]) -> None:
    pairs = require("matplotlib").colormaps["tab20"].colors
    # The strong colours come first, and the last one is for a missing label, whose code is -1.
    palette = np.array([*pairs[::2], *pairs[1::2], (0.85, 0.85, 0.85)])
    ax.scatter(points[:, 0], points[:, 1], c=palette[codes], **dots)
    line = require("matplotlib.lines").Line2D
    keys = [line([], [], marker="o", linestyle="", color=colour) for colour in palette[: len(classes)]]
    names = [literal(value_text(name), 24) for name in classes]
    ax.legend(keys, names, title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
