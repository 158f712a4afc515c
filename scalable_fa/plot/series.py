"""Scores and sources along their samples."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.models.core.checks import check_count
from scalable_fa.models.ica import ICA
from scalable_fa.plot.canvas import (
    INK,
    MASKED,
    axis_label,
    check_model,
    choose,
    date_ticks,
    grid_of_axes,
    literal,
    named_ticks,
    position_text,
)
from scalable_fa.plot.model_scores import (
    MAX_ROWS,
    columns,
    extremes,
    labelled_scores,
    read_rows,
    score_label,
    share_read,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_DIVIDERS = 40


def scores(source: Any, X: Any = None, components: Any = None, *, max_rows: int = MAX_ROWS, ax: Any = None) -> Array:
    """Scores as series, one panel for each of `components` (by default the first four).

    Parameters
    ----------
    source, X : a fitted model and the data to score; or, alone, a result of `transform` or its path
        Several sample dimensions are laid end to end, with time running fastest.
    components : int or list of int, optional
    max_rows : int
        Of a longer lazy result, only this many rows are read, in eight stretches from its start to its end.
        No spike among the rows that are read is lost.
    ax : Axes, array of Axes or Figure, optional
        As many Axes as there are panels, or an empty Figure to divide. By default a new pyplot figure.

    Returns
    -------
    array of Axes
    """
    labelled = labelled_scores(source, X)
    return draw_series(source, [labelled], choose(components, labelled.shape[-1], 4), max_rows, ax)


def sources(
    model: Any,
    X: Any,
    components: Any = None,
    *,
    method: str | None = None,
    max_rows: int = MAX_ROWS,
    ax: Any = None,
) -> Array:
    """ICA's sources as series, each with its prior and kurtosis.

    Parameters
    ----------
    model : fitted ICA
    X : array, DataFrame, xarray object or path
        The data to unmix.
    components : int or list of int, optional
        By default the first ten.
    method : None or "map"
        As for `transform`.
    max_rows : int
        Of a longer lazy result, only this many rows are read, from eight places between its start and its end.
    ax : Axes, array of Axes or Figure, optional
        As many Axes as there are panels, or an empty Figure to divide. By default a new pyplot figure.

    Returns
    -------
    array of Axes
    """
    check_model(model, "sources", ICA, "ICA; use scores")
    chosen = choose(components, model.n_components_, 10)
    axes = draw_series(model, [labelled_scores(model, X, method)], chosen, max_rows, ax)
    for panel, number in zip(axes, chosen, strict=True):
        note = f"{model.priors_[number]}\nexcess kurtosis {model.kurtosis_[number]:.1f}"
        panel.text(1.01, 0.5, note, transform=panel.transAxes, va="center", size="small", color="0.3")
    return axes


def draw_series(
    model: Any, results: list[xr.DataArray], chosen: list[int], max_rows: int, ax: Any, inks: tuple[str, ...] = (INK,)
) -> Array:
    """A panel for each chosen component, with a line for each of some results that have the same samples."""
    check_count("max_rows", max_rows)
    labelled = results[0]
    rows, read = read_rows([columns(result, chosen) for result in results], labelled.shape[:-1], max_rows)
    height = 0.7 + len(chosen) * (1.3 if len(chosen) <= 4 else 0.9)
    axes = grid_of_axes(ax, (len(chosen), 1), (9, height), sharex=True)[:, 0]
    note = share_read(len(rows), labelled)
    along, joins = None if note else _coordinate(labelled), _joins(labelled, rows)
    for at, (panel, number) in enumerate(zip(axes, chosen, strict=True)):
        panel.axhline(0, color=MASKED, linewidth=0.6)
        for values, ink in zip(read, inks, strict=True):
            kept = extremes(values[:, at])
            panel.plot(kept if along is None else along[kept], values[kept, at], color=ink, linewidth=0.8)
        panel.set_ylabel(re.sub(r" (?=[(\[])|(?<=,) ", "\n", score_label(model, labelled, number)), size="small")
        panel.margins(x=0)
        _mark_samples(panel, labelled, rows, along, joins)
    axes[0].figure.align_ylabels(axes)
    names = ", ".join(axis_label(labelled, dim) for dim in labelled.dims[:-1])
    axes[-1].set_xlabel(f"{names} ({note}, in stretches)" if note else names)
    return axes


def _coordinate(labelled: xr.DataArray) -> Array | None:
    """The samples' coordinate, if there is just one and Matplotlib can lay it along an axis."""
    index = labelled.indexes.get(labelled.dims[0])
    if labelled.ndim > 2 or index is None or not isinstance(index.dtype, np.dtype):
        return None
    ordered = index.dtype.kind in "iufM" and (index.is_monotonic_increasing or index.is_monotonic_decreasing)
    return index.to_numpy() if ordered else None


def _joins(labelled: xr.DataArray, rows: Array) -> Array:
    """The positions at which a new stretch starts or, if all rows are there, a new epoch or member."""
    skips = np.flatnonzero(np.diff(rows) != 1) + 1
    return skips if len(skips) else np.arange(labelled.shape[-2], len(rows), labelled.shape[-2])


def _mark_samples(ax: Axes, labelled: xr.DataArray, rows: Array, along: Array | None, joins: Array) -> None:
    def name(at: int) -> str:
        place = zip(labelled.dims, np.unravel_index(rows[at], labelled.shape[:-1]), strict=False)
        return "\n".join(literal(position_text(labelled, dim, int(index)), 20) for dim, index in place)

    if along is None:
        named_ticks(ax.xaxis, len(rows), name)
    elif along.dtype.kind == "M":
        date_ticks(ax.xaxis)
    if 0 < len(joins) <= MOST_DIVIDERS:
        ax.vlines(joins - 0.5, 0, 1, transform=ax.get_xaxis_transform(), color="0.2", linewidth=0.6, zorder=3)
    if len(joins) > 1:
        ax.set_xticks(np.r_[0, joins][:: -(-(len(joins) + 1) // 6)])
