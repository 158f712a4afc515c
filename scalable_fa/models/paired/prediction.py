"""The second field as the first predicts it, and the times for which that is valid."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.latent.inference import Decoder
from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.rows.preprocessing import Steps, undone
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.periods import PERIODS, Stamp, Step, period_numbers, period_unit
from scalable_fa.data.align.samples import time_level
from scalable_fa.data.cf.conventions import holds_dates
from scalable_fa.data.pairs import lag_step
from scalable_fa.data.table import Table
from scalable_fa.data.time.seasons import OF_DATES
from scalable_fa.data.time.times import Labels, at_middles, find_times, label_names, sample_labels, time_axis
from scalable_fa.models.core import anomalies, rowwise
from scalable_fa.models.core.model import RowFunction
from scalable_fa.models.paired.field import PairedField
from scalable_fa.solvers.plan.em_costs import map_needs

STAMPS = ("label", "middle")  # the second field's dates as they were written, and as its climatology counts them


def timing_of(first: Table, second: Table, paired: tuple[Table, Table], lag: int) -> dict[str, Any]:
    """How the times of two inputs relate, as a model stores it.

    `step` is what the lag counts. `label` and `middle` give the date of the second field's sample, and the middle of
    its interval, from the year, month or day that is `lag` steps after the first field's.
    """
    step = lag_step(first.with_sizes(), second.with_sizes()) if lag else None
    timing: dict[str, Any] = {} if step is None else {"step": asdict(step)}
    ours, theirs = (find_times(table) for table in paired)
    if not (ours and theirs and ours.are_dates and theirs.are_dates and ours.shape == theirs.shape):
        return timing
    our_middles = at_middles(paired[0], ours).values
    middles = at_middles(paired[1], theirs).values
    same_dates = ours.values.equals(theirs.values) and our_middles.equals(middles)
    if same_dates or our_middles.hasnans or middles.hasnans:
        return timing
    unit = period_unit(our_middles) if step is None else step.unit
    if unit is None or unit not in PERIODS:
        return timing
    numbers = _valid_periods(our_middles, unit, step, lag)
    if unit == "day":  # whose numbers depend on the calendar
        numbers = period_numbers(middles, unit)
    # A date at the end of its interval would be taken for the next period's, without its bounds.
    labels = middles if (period_numbers(theirs.values, unit) > period_numbers(middles, unit)).any() else theirs.values
    stamps = (Stamp.of(dates, numbers, unit) for dates in (labels, middles))
    return timing | {name: asdict(stamp) for name, stamp in zip(STAMPS, stamps, strict=True)}


def stored_step(second: PairedField) -> Step | None:
    """The step that a fit's lag counted, or None if it counted rows."""
    step = vars(second).get("timing_", {}).get("step")
    return None if step is None else Step(**step)


def _valid_periods(dates: pd.Index, unit: str, step: Step | None, lag: int) -> Array:
    return period_numbers(dates, unit) + (0 if step is None else lag * int(step.size))


def predict(first: PairedField, second: PairedField, X: Any, lag: int) -> Any:
    """What `CCA.predict` gives."""
    table = first._match_input(X)
    if lag and second.anomalies_ is not None and second.climatology in set(label_names(table)) - {None, *OF_DATES}:
        raise ValueError(
            f"The second field's climatology goes by the coordinate {second.climatology!r}, and X does not tell its "
            'value at the later time. Fit with a climatology of dates, such as "month".'
        )
    labelled, at_middle = (_at_valid_times(table, second, lag, stamp) for stamp in STAMPS)
    with second._trusting():
        known = anomalies.with_new_groups(second, at_middle) if lag else second
        baseline = None if known.anomalies_ is None else anomalies.as_anomalies(known, at_middle).matrix.baseline
    slopes = second.correlations_[:, None] * second._generator()[0]
    decoder = Decoder(second._scaling(), second.mean_)
    function = _Prediction(first._scores(None), slopes, decoder, baseline, second.layout_.preprocess)
    width = second.n_features_in_
    needs = map_needs(first.n_features_in_ + width, first.n_components_)
    values = rowwise.map_rows(table, function, (width,), needs)
    if labelled.labels is not None:
        coords = labelled.sample_coords().to_dataset()
        of_features = [name for name, item in coords.coords.items() if not item.ndim and not holds_dates(item.variable)]
        coords = coords.drop_vars([name for name in of_features if name in first.layout_.coords])
        layout = second.layout_.avoiding(table.layout.sample_dims)
        return table.without_lent(layout.label(values, table.layout.sample_dims, coords.coords))
    if labelled.row_index is not None:
        layout = second.layout_
        return pd.DataFrame(
            values, labelled.row_index, None if layout.numbered else layout.feature_index().rename(None)
        )
    return values


@dataclass(frozen=True)
class _Prediction:
    """The second field of a panel of the first. `slopes` (L, D) give its model units for each of the first's scores."""

    scores: RowFunction
    slopes: Array
    decoder: Decoder
    baseline: Baseline | None
    steps: Steps

    def __call__(self, panel: Panel) -> Array:
        values = self.decoder(self.scores(panel) @ self.slopes)
        return undone(self.steps, values if self.baseline is None else values + self.baseline.values(panel.index))


def _at_valid_times(table: Table, second: PairedField, lag: int, stamp_name: str) -> Table:
    """A table of the first field, relabelled with the times of the second field that go with its samples."""
    times = _times_to_move(table, stored_step(second))
    stored = vars(second).get("timing_", {}).get(stamp_name)
    if times is None:
        return table
    step = stored_step(second)
    middles = at_middles(table, times).values
    if lag and (step is None or (step.unit in PERIODS and not times.are_dates) or (times.are_dates and not step.unit)):
        step = Step.of(middles)  # the fit had no such times
        stored = None
    if stored is not None and times.are_dates and not middles.hasnans:
        stamp = Stamp(**stored)
        numbers = _valid_periods(middles, stamp.unit, step, lag)
        if len(np.unique(numbers)) == middles.nunique():
            return _relabelled(table, times, stamp.dates(numbers, middles), moved=bool(lag))
        if lag:
            raise ValueError(
                f"The model's lag counts {stamp.unit}s, but X has several samples in one {stamp.unit}. Resample it."
            )
    return table if step is None else _relabelled(table, times, step.after(middles, lag), moved=True)


def _times_to_move(table: Table, step: Step | None) -> Labels | None:
    """The labels that a lag moves: the times of the samples, or the numbers along them if it counts in those."""
    times = find_times(table)
    if step is None or step.unit:
        return times
    if table.labels is not None:
        dim = table.layout.sample_dims[time_axis(table)]
        name: Hashable = dim if dim in table.labels.indexes else times and times.name
        return None if name is None else sample_labels(table, name)
    level = None if table.row_index is None else time_level(table.row_index)
    return None if table.row_index is None or level is None else sample_labels(table, table.row_index.names[level])


def _relabelled(table: Table, times: Labels, values: pd.Index, moved: bool) -> Table:
    """A table with other values of one label. If its samples have `moved`, labels that vary with it are lost."""
    if table.labels is None:
        assert table.row_index is not None
        return replace(table, row_index=_with_level(table.row_index, times.name, values))
    for dim, index in table.labels.indexes.items():
        if dim in table.labels.dims and isinstance(index, pd.MultiIndex) and times.name in index.names:
            stacked = xr.Coordinates.from_pandas_multiindex(_with_level(index, times.name, values), dim)
            return replace(table, labels=table.labels.drop_vars([dim, *index.names]).assign_coords(stacked))
    old = table.labels.variables[times.name]
    dims = table.layout.sample_dims
    attrs = {key: value for key, value in old.attrs.items() if key not in ("bounds", "actual_range")}
    if getattr(old.dtype, "tz", None):
        new = xr.Variable(old.dims, values, attrs)
    else:
        new = xr.Variable(dims, values.values.reshape(times.shape), attrs)
        new = new.squeeze([dim for dim in dims if dim not in old.dims]).transpose(*old.dims)
    of_table = table.layout.kind == "array"  # whose other labels, such as a site, share the one dimension with time
    stale = [
        name
        for name, item in table.labels.coords.items()
        if moved and not of_table and old.ndim == 1 and item.dims == old.dims and name not in (times.name, *old.dims)
    ]
    return replace(table, labels=table.labels.drop_vars(stale).assign_coords({times.name: new}))


def _with_level(index: pd.Index, name: Hashable, values: pd.Index) -> Any:
    """An index with other values in the level of this name, which may be its only one."""
    at = index.names.index(name)
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    if isinstance(levels[at], pd.PeriodIndex):
        values = pd.DatetimeIndex(values).to_period(levels[at].freq)
    levels[at] = values.rename(name)
    return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
