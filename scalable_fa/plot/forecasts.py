"""A forecast of a few features, with its band, after the end of their history."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.conventions import dates_along, time_dimensions
from scalable_fa.data.files.opener import open_data
from scalable_fa.data.locations import is_path
from scalable_fa.plot import canvas
from scalable_fa.plot.canvas import INK, POSITIVE, axis_label, literal, place_text, value_text, with_units
from scalable_fa.plot.model_scores import sized
from scalable_fa.plot.selection import at_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BY_DEFAULT = 4  # features
MOST_SELECTED = 12
DEVIATIONS_TO_95 = 1.959964
HISTORY_A_STEP = 3  # samples of history for each step of the forecast
LEAST_HISTORY = 36
UNNAMED = "__values__"
POSITION = "__position_{}__"  # a coordinate that tells where a selected feature was along a dimension


@dataclass(frozen=True)
class Feature:
    """One series of a forecast: its variable, and its position along each dimension but time."""

    variable: Hashable
    place: dict[Hashable, int]


def forecast(forecast: Any, deviation: Any = None, history: Any = None, *, select: Any = None, ax: Any = None) -> Array:
    """A few features' forecasts, each in a panel with its 95% band and the last of its history.

    Parameters
    ----------
    forecast, deviation : array, DataFrame, xarray object or path
        The results of `model.forecast(X, steps, return_std=True)`. Without `deviation` there is no band.
    history : array, DataFrame, xarray object or path, optional
        `X`. Only the end of the chosen features is read: three times the forecast's length, and at least 36 samples.
    select : dict, or a name or several, optional
        Labels along any dimension but time, such as `{"lat": 0, "lon": [180, 240]}`, where "variable" chooses among a
        Dataset's. Or just the columns of a table or an array, or the variables of a Dataset. The first 12 features
        that it leaves are drawn, and by default the first four. Masked ones are passed over.
    ax : Axes, array of Axes or Figure, optional
        As many Axes as there are panels, or an empty Figure to divide. By default a new pyplot figure.

    Returns
    -------
    array of Axes
    """
    ahead = _as_dataset(forecast, "forecast")
    spread = None if deviation is None else _as_dataset(deviation, "deviation", ahead)
    past = None if history is None else _as_dataset(history, "history", ahead)
    if past is not None and "feature" in ahead.dims and "feature" not in ahead.coords and "feature" in past.coords:
        ahead = ahead.assign_coords(feature=past["feature"])  # an array that was forecast from a table
    time = _time_dimension(ahead, past)
    if spread is not None and spread.sizes.get(time) != ahead.sizes[time]:
        raise ValueError(f"deviation has the sizes {dict(spread.sizes)}, but the forecast has {dict(ahead.sizes)}.")
    chosen = _selected(_numbered(ahead, time), select, time)
    features = _first_features(chosen, time, BY_DEFAULT if select is None else MOST_SELECTED)
    skipped = 0
    if past is not None:
        skipped = max(0, past.sizes[time] - max(LEAST_HISTORY, HISTORY_A_STEP * ahead.sizes[time]))
        past = past.isel({time: slice(skipped, None)})
    axes = canvas.grid_of_axes(ax, (len(features), 1), (8, 0.9 + 1.6 * len(features)), sharex=True)[:, 0]
    for panel, feature in zip(axes, features, strict=True):
        field = chosen[feature.variable]
        x = _lay_times(panel, ahead, past, time, skipped)
        start = len(x) - ahead.sizes[time]
        if past is not None:
            earlier = _series(past, field, feature, time, "history")
            panel.plot(x[:start], earlier, color=INK, linewidth=1, marker=".", markersize=3, label="history")
        _draw_forecast(
            panel,
            x[start:],
            field.isel(feature.place).values,
            None if spread is None else _series(spread, field, feature, time, "deviation"),
        )
        panel.set_title(_title(field, feature), size="medium", loc="left")
        panel.set_ylabel(with_units("value" if field.name == UNNAMED else literal(field.name, 16), field))
    axes[0].legend(ncols=3, loc="lower right", bbox_to_anchor=(1, 1), frameon=False, fontsize="small", borderpad=0)
    axes[0].figure.align_ylabels(axes)
    axes[-1].set_xlabel(axis_label(chosen[features[0].variable], time))
    return axes


def _draw_forecast(ax: Axes, x: Array, values: Array, deviation: Array | None) -> None:
    ax.plot(x, values, color=POSITIVE, linewidth=1.2, marker="." if len(x) <= 60 else "", label="forecast")
    if deviation is None:
        return
    low = values - DEVIATIONS_TO_95 * deviation
    high = values + DEVIATIONS_TO_95 * deviation
    if len(x) == 1:  # a band would have no width
        ax.vlines(x, low, high, color=POSITIVE, alpha=0.25, linewidth=5, label="95% band")
    else:
        ax.fill_between(x, low, high, color=POSITIVE, alpha=0.2, linewidth=0, label="95% band")


def _as_dataset(data: Any, name: str, like: xr.Dataset | None = None) -> xr.Dataset:
    """Any input as a Dataset, lazy if it came so. Tables and arrays take the dimensions of one that they are `like`."""
    data = open_data(data) if is_path(data) else data
    if isinstance(data, xr.Dataset):
        return data
    if isinstance(data, xr.DataArray):
        return data.to_dataset(name=UNNAMED if data.name is None or data.name in data.coords else data.name)
    if np.ndim(data) != 2:
        raise ValueError(f"{name} must be labelled, or else an array of the shape (steps, features).")
    dims: tuple[Hashable, ...] = ("step", "feature")
    if like is not None and len(like.data_vars) == 1 and len(like.dims) == 2:
        time = _time_dimension(like, None)
        dims = (time, *(dim for dim in like.dims if dim != time))
    if not isinstance(data, pd.DataFrame):
        return xr.Dataset({UNNAMED: (dims, sized(data))})
    index = data.index.to_timestamp() if isinstance(data.index, pd.PeriodIndex) else data.index
    if isinstance(index, pd.DatetimeIndex):
        index = index.tz_localize(None)
        dims = ("time", dims[1]) if like is None else dims
    labels = {dims[0]: index.to_numpy(), dims[1]: data.columns.to_numpy()}
    return xr.Dataset({UNNAMED: (dims, data.to_numpy(float, na_value=np.nan))}, labels)


def _time_dimension(ahead: xr.Dataset, past: xr.Dataset | None) -> Hashable:
    """The dimension of the steps: time, or else that along which the history differs, or else the first."""
    dims = list(dict.fromkeys(dim for field in ahead.data_vars.values() for dim in field.dims))
    if not dims or 0 in ahead.sizes.values():
        raise ValueError(f"The forecast has no steps to draw: its sizes are {dict(ahead.sizes)}.")
    differing = [dim for dim in dims if past is not None and dim in past.dims and not past[dim].equals(ahead[dim])]
    time = [*time_dimensions(ahead), *differing, *dims][0]
    if past is not None and time not in past.dims:
        raise ValueError(f"The forecast runs along {time!r}, but history has the dimensions {listing(past.dims)}.")
    return time


def _numbered(ahead: xr.Dataset, time: Hashable) -> xr.Dataset:
    """A forecast whose features keep their positions through a selection. Those are also the labels, if it has none."""
    positions = {dim: np.arange(size) for dim, size in ahead.sizes.items() if dim != time}
    ahead = ahead.assign_coords({dim: numbers for dim, numbers in positions.items() if dim not in ahead.coords})
    return ahead.assign_coords({POSITION.format(dim): (dim, numbers) for dim, numbers in positions.items()})


def _selected(ahead: xr.Dataset, select: Any, time: Hashable) -> xr.Dataset:
    """The part of a forecast that `select` names."""
    ahead = ahead[[name for name, field in ahead.data_vars.items() if time in field.dims and field.dtype.kind in "fiu"]]
    dims = [dim for dim in ahead.dims if dim != time]
    if select is not None and not isinstance(select, Mapping):
        select = {dims[0] if len(dims) == len(ahead.data_vars) == 1 else "variable": select}
    for dim, labels in (select or {}).items():
        if dim not in (*dims, "variable"):
            raise ValueError(f"There is no feature dimension {dim!r}. There are: {listing(dims)}.")
        try:
            if dim not in dims:
                ahead = ahead[np.ravel(labels).tolist()]
            else:
                ahead = ahead.sel({dim: at_labels(ahead[dim], dim, labels).values})
        except (KeyError, IndexError):
            raise ValueError(f"There is no {labels!r} along {dim!r}.") from None
    return ahead


def _first_features(ahead: xr.Dataset, time: Hashable, most: int) -> list[Feature]:
    """The first features that are not masked, taken from each variable in turn."""
    ranked = []
    for name, field in ahead.data_vars.items():
        first_step = field.isel({time: 0})
        for rank, number in enumerate(np.flatnonzero(first_step.notnull().values)[:most]):
            positions = map(int, np.unravel_index(number, first_step.shape))
            ranked.append((rank, Feature(name, dict(zip(first_step.dims, positions, strict=True)))))
    if not ranked:
        raise ValueError("There is no forecast to draw: the selection is empty, or all of its features are masked.")
    return [feature for _, feature in sorted(ranked, key=lambda item: item[0])[:most]]


def _series(other: xr.Dataset, field: xr.DataArray, feature: Feature, time: Hashable, name: str) -> Array:
    """The values that another input has for a feature of the forecast: by label, or else by position."""
    try:
        only = feature.variable not in other and len(other.data_vars) == 1
        found = next(iter(other.data_vars.values())) if only else other[feature.variable]
        for dim, at in feature.place.items():
            if dim in found.indexes:
                found = found.sel({dim: field[dim].values[at]})
            else:
                found = found.isel({dim: int(field[POSITION.format(dim)][at])})
    except (KeyError, IndexError, ValueError):
        raise ValueError(f"{name} lacks the forecast's feature {_title(field, feature)}.") from None
    if found.dims != (time,):
        raise ValueError(
            f"{name} has the dimensions {listing(other.dims)}, and the forecast only {listing(field.dims)}."
        )
    return np.asarray(found.values, float)


def _title(field: xr.DataArray, feature: Feature) -> str:
    words = [] if field.name == UNNAMED else [str(field.name)]
    for dim, at in feature.place.items():
        is_name = dim == "feature" and field[dim].dtype.kind in "OU"
        words.append(str(field[dim].values[at]) if is_name else place_text(field, dim, at))
    return literal(", ".join(words), 48)


def _times(data: xr.Dataset, time: Hashable) -> Array | None:
    """The dates along the steps, or else their other labels."""
    names = dates_along(data, time) or ([time] if time in data.coords else [])
    return data[names[0]].values if names else None


def _lay_times(ax: Axes, ahead: xr.Dataset, past: xr.Dataset | None, time: Hashable, skipped: int) -> Array:
    """Label the horizontal axis, and give the places along it of the history and then of the forecast."""
    parts = [ahead] if past is None else [past, ahead]
    count = sum(part.sizes[time] for part in parts)
    labels = [times for part in parts if (times := _times(part, time)) is not None]
    if len(labels) < len(parts) or len({times.dtype.kind == "M" for times in labels}) > 1:
        canvas.whole_ticks(ax.xaxis)
        return np.arange(count) + (1 if past is None else skipped)
    times = np.concatenate(labels)
    if times.dtype.kind not in "iufM" or not pd.Index(times).is_monotonic_increasing:
        canvas.named_ticks(ax.xaxis, count, lambda at: literal(value_text(times[at]), 20))
        return np.arange(count)
    if times.dtype.kind == "M":
        canvas.date_ticks(ax.xaxis)
    return times
