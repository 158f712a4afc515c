"""The control chart of some monitored rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.table import open_table
from scalable_fa.data.time.times import find_times
from scalable_fa.plot.canvas import INK, POSITIVE, grid_of_axes, literal, require, value_text
from scalable_fa.plot.model_scores import extremes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DISTANCES = {"t2": "Hotelling's T²", "spe": "squared prediction error"}
INKS = (INK, "#e08214", "#1b7837", "#762a83", "#35978f", "#8c510a")  # red is for alarms


def control_chart(found: xr.Dataset, by: str | None = None, *, ax: Any = None) -> Array:
    """Each row's distances within and off the model's plane, with their limits and the alarms.

    Parameters
    ----------
    found : Dataset
        A result of `monitor`, or the opened scores of an update. Rows go by their time, if they have one.
    by : str, optional
        A label, such as a site, for each value of which there is a line. By default the first with up to six values.
    ax : two Axes or a Figure, optional
        By default a new pyplot figure.

    Returns
    -------
    array of two Axes
    """
    names = [*DISTANCES, *(f"{name}_limit" for name in DISTANCES), "p_value"]
    if not isinstance(found, xr.Dataset) or not set(names) <= set(found):
        raise ValueError(f"control_chart needs a result of monitor, or an update's scores, with {listing(names)}.")
    dims = found["p_value"].dims
    alarms = found["alarm"] if "alarm" in found else found["p_value"] < found.attrs["level"]
    rows = found[names].assign(alarm=alarms).to_dataframe(dims).reset_index()
    times = find_times(open_table(found["p_value"].expand_dims("one", -1), dims))
    along = dims[0] if times is None else times.name
    if rows[along].dtype.kind not in "iufM":  # such as dates of another calendar
        rows[along] = pd.factorize(rows[along], sort=times is not None)[0]
    labels = [name for name in rows if name not in (*names, "alarm", along)]
    labels.sort(key=lambda name: name == "file")  # which an update adds, and which says least
    if by is not None and by not in labels:
        raise ValueError(f"There is no label {by!r} to draw by. The rows have: {listing(labels)}.")
    by = by or next((name for name in labels if 1 < rows[name].nunique() <= min(len(INKS), len(rows) / 2)), None)
    rows = rows.sort_values(along, kind="stable")
    axes = grid_of_axes(ax, (2, 1), (9, 5), sharex=True)[:, 0]
    for panel, (name, title) in zip(axes, DISTANCES.items(), strict=True):
        _draw(panel, rows, along, name, by)
        panel.set(ylabel=title, yscale="log")
        panel.set_ylim(bottom=max(panel.get_ylim()[0], rows[f"{name}_limit"].min() / 500))
        _plain_log_ticks(panel)
    axes[0].figure.align_ylabels(axes)
    if rows[along].dtype.kind == "M":
        dates = require("matplotlib.dates")
        axes[1].xaxis.set_major_formatter(
            dates.ConciseDateFormatter(axes[1].xaxis.get_major_locator(), show_offset=False)
        )
        axes[1].set_xlabel(literal(f"{along}, from {rows[along].min():%Y-%m-%d}"))
    else:
        axes[1].set_xlabel(literal(along))
    axes[0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize="small")
    return axes


def _plain_log_ticks(ax: Axes) -> None:
    """Ticks at 1, 2 and 5 times the powers of ten, where the powers alone would be too few to read a value from."""
    low, high = ax.get_ylim()
    if 5 * low < high < 1000 * low:
        ax.yaxis.set_major_locator(require("matplotlib.ticker").LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.tick_params(axis="y", which="minor", labelleft=False)


def _draw(ax: Axes, rows: pd.DataFrame, along: Any, name: str, by: Any) -> None:
    groups = [("", rows)] if by is None else list(rows.groupby(by, dropna=False))
    for number, (label, own) in enumerate(groups):
        text = None if by is None else literal(f"{by} {value_text(label)}")
        line = own.iloc[extremes(own[name].to_numpy())]
        ax.plot(line[along], line[name], color=INKS[number % len(INKS)], linewidth=0.8, label=text)
        limit = own.iloc[extremes(own[f"{name}_limit"].to_numpy())]
        text = "limit" if number == len(groups) - 1 else None
        ax.plot(limit[along], limit[f"{name}_limit"], "--", drawstyle="steps-mid", color="0.2", linewidth=1, label=text)
    alarms = rows[rows["alarm"]]
    above = pd.DataFrame({distance: alarms[distance] > alarms[f"{distance}_limit"] for distance in DISTANCES})
    marked = alarms[above[name] | ~above.any(axis=1)]  # an alarm is marked on the distance that raised it
    marked = marked.iloc[extremes(marked[name].to_numpy())]
    text = f"{len(alarms):,} alarm(s) in {np.isfinite(rows['p_value']).sum():,} rows"
    ax.plot(marked[along], marked[name], "o", color=POSITIVE, markersize=2.5, label=text)
    ax.margins(x=0.01)
