"""Two inputs with their samples matched by label, and the one table that they make side by side."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.intervals import intervals_of
from scalable_fa.data.cf.bounds import Intervals
from scalable_fa.data.cf.conventions import dates_along, plain_labels
from scalable_fa.data.formats.frames import FrameSource
from scalable_fa.data.formats.objects import as_part, variable_part
from scalable_fa.data.formats.tables.stored import ROW_NAME
from scalable_fa.data.layout import Layout
from scalable_fa.data.table import Table
from scalable_fa.engine.matrix import Matrix, Part

Selection = slice | Array  # of the places along one sample dimension
EVERYTHING = slice(None)
FIELD_NAMES = ("X", "Y")


def pair_samples(first: Table, second: Table) -> tuple[Table, Table]:
    """Cut two tables down to the samples that they share, in the order of the first. No rows are read.

    Dimensions of the same name go together, and the others in their order. Dates match across calendars, and those
    with bounds by their intervals. Where either table has no labels, the samples go by position.

    Returns
    -------
    Table, Table
        If some samples are left out, the `doubts` of the first say how many. The caller warns of them.

    Raises
    ------
    ValueError
        If no sample is shared, labels are repeated, or unlabelled samples differ in number.
    """
    first = first.with_sizes()
    second = second.with_sizes()
    dims = first.layout.sample_dims
    partners = _partners(dims, second.layout.sample_dims)
    found = [_shared(first, dim, second, partner) for dim, partner in zip(dims, partners, strict=True)]
    ours = _selected(first, dims, [selections[0] for selections in found])
    theirs = _selected(second, partners, [selections[1] for selections in found])
    kept, first_size, second_size = (table.matrix.shape[0] for table in (ours, first, second))
    if kept < max(first_size, second_size):
        text = (
            f"The two inputs share only {kept:,} samples, of {first_size:,} in the first and {second_size:,} in the "
            "second. The others are left out."
        )
        ours = replace(ours, doubts=(*ours.doubts, text))
    return ours, theirs


def _partners(ours: tuple[Hashable, ...], theirs: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """Their sample dimension for each of ours."""
    if len(ours) != len(theirs):
        raise ValueError(
            f"The samples of the first input lie along {listing(ours)}, and those of the second along "
            f"{listing(theirs)}. Give both the same number of sample dimensions, by dim= or by stacking."
        )
    others = (dim for dim in theirs if dim not in ours)
    return tuple(dim if dim in theirs else next(others) for dim in ours)


def _size(table: Table, dim: Hashable) -> int:
    return table.matrix.sample_shape[table.layout.sample_dims.index(dim)]


def _labels(table: Table, dim: Hashable) -> pd.Index | None:
    """The labels along a sample dimension: its index, or else the dates along it."""
    if table.labels is None:
        return table.row_index
    if dim in table.labels.indexes:
        return table.labels.indexes[dim]
    dates = dates_along(table.labels, dim)
    return pd.Index(table.labels.variables[dates[0]].values) if dates else None


def _are_labels(ours: pd.Index, theirs: pd.Index) -> bool:
    """Whether to match by label. The numbers 0, 1, 2, ... of a DataFrame are labels only against some of themselves."""
    numbered = [
        isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index))) for index in (ours, theirs)
    ]
    if not any(numbered):
        return True
    numbers, other = (ours, theirs) if numbered[0] else (theirs, ours)
    return not all(numbered) and other.dtype.kind in "iu" and other.is_unique and bool(other.isin(numbers).all())


def _shared(first: Table, dim: Hashable, second: Table, partner: Hashable) -> tuple[Selection, Selection]:
    """Where the shared labels of one dimension are in each table."""
    ours = _labels(first, dim)
    theirs = _labels(second, partner)
    common = [name for name in first.label_names() if name in second.label_names()]
    if common and not (first.labels is None and second.labels is None):
        common = [name for name in common if name != ROW_NAME] or common  # which may only count the rows
        ours = first.row_labels(common)
        theirs = second.row_labels(common)
    bare = [table.labels is None for table in (first, second)]
    if ours is None or theirs is None or (any(bare) and not _are_labels(ours, theirs)):
        if _size(first, dim) != _size(second, partner):
            raise ValueError(
                f"The first input has {_size(first, dim):,} samples along {dim!r} and the second has "
                f"{_size(second, partner):,}, and there are no labels to match them by. Give both a coordinate or an "
                "index, or the same samples."
            )
        return EVERYTHING, EVERYTHING
    our_keys, their_keys = _comparable(
        *_by_intervals(ours, _intervals(first, dim), theirs, _intervals(second, partner))
    )
    if our_keys.equals(their_keys):
        return EVERYTHING, EVERYTHING
    for which, labels, keys in (("first", ours, our_keys), ("second", theirs, their_keys)):
        if keys.has_duplicates:
            raise ValueError(
                f"The samples cannot be matched by label: the {which} input has {labels[keys.duplicated()][0]} more "
                "than once. Drop the repeats, or give both inputs the same labels in the same order."
            )
    places = their_keys.get_indexer(our_keys) if ours.nlevels == theirs.nlevels else np.full(len(ours), -1)
    if (places < 0).all():
        raise ValueError(
            f"The two inputs have no sample in common: along {dim!r} the first runs from {ours[0]} to {ours[-1]}, and "
            f"the second from {theirs[0]} to {theirs[-1]}. If they are the same samples under other labels, such as "
            "months stamped on different days, give one the labels of the other."
        )
    return _as_run(np.flatnonzero(places >= 0), len(ours)), _as_run(places[places >= 0], len(theirs))


def _intervals(table: Table, dim: Hashable) -> Intervals | None:
    """The intervals that the dates along a sample dimension stand for, if they have bounds."""
    if table.labels is None or not (dates := dates_along(table.labels, dim)):
        return None
    name = dim if dim in table.labels.indexes else dates[0]
    return intervals_of(name, table.labels.variables[name])


def _by_intervals(
    ours: pd.Index, our_intervals: Intervals | None, theirs: pd.Index, their_intervals: Intervals | None
) -> tuple[pd.Index, pd.Index]:
    """Two lists of labels, in which those with bounds are replaced so that the same interval has the same date."""
    if ours.nlevels > 1 or theirs.nlevels > 1:
        return ours, theirs
    if our_intervals and their_intervals:
        # A month has another middle in each calendar, but the same start.
        starts = pd.Index(our_intervals.starts), pd.Index(their_intervals.starts)
        our_starts, their_starts = _comparable(*starts)
        return starts if our_starts.isin(their_starts).any() else (ours, theirs)
    if our_intervals:
        return _dates_within(our_intervals, theirs), theirs
    return ours, _dates_within(their_intervals, ours) if their_intervals else theirs


def _dates_within(intervals: Intervals, others: pd.Index) -> pd.Index:
    """For each interval, the one of some dates without bounds that lies in it, or else its middle.

    The intervals' own labels stand if the others are the very same, or if any interval holds several of them.
    """
    others = plain_labels(others)
    if not isinstance(others[0], cftime.datetime | pd.Timestamp):
        return intervals.dates
    starts, ends, middles, own, dates = (
        _written_dates(pd.Index(values)) if object in (others.dtype, intervals.dates.dtype) else pd.Index(values)
        for values in (intervals.starts, intervals.ends, intervals.middles, intervals.dates, others)
    )
    rising = dates.sort_values()
    first = rising.searchsorted(starts)
    counts = rising.searchsorted(ends) - first
    if own.equals(dates) or counts.max() != 1:
        return intervals.dates
    return rising[first.clip(max=len(rising) - 1)].where(counts == 1, middles)


def _comparable(ours: pd.Index, theirs: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Two lists of labels in a form in which those of the same sample are equal."""
    if ours.nlevels == theirs.nlevels > 1:
        same_names = set(ours.names) == set(theirs.names) and len(set(ours.names)) == ours.nlevels
        levels = ours.names if same_names else range(ours.nlevels)
        pairs = [_comparable(ours.get_level_values(level), theirs.get_level_values(level)) for level in levels]
        our_levels, their_levels = zip(*pairs, strict=True)
        return pd.MultiIndex.from_arrays(our_levels), pd.MultiIndex.from_arrays(their_levels)
    ours = plain_labels(ours)
    theirs = plain_labels(theirs)
    if any(isinstance(labels[0], cftime.datetime) for labels in (ours, theirs)):
        return _written_dates(ours), _written_dates(theirs)
    if np.float32 in (ours.dtype, theirs.dtype) and ours.dtype.kind == theirs.dtype.kind:
        return ours.astype(np.float32), theirs.astype(np.float32)
    return ours, theirs


def _written_dates(labels: pd.Index) -> pd.Index:
    """Dates as text, which is the same in every calendar. Other labels stay as they are."""
    if not isinstance(labels[0], cftime.datetime | pd.Timestamp):
        return labels
    return pd.Index([date.isoformat() for date in labels])


def _as_run(places: Array, size: int) -> Selection:
    """Evenly rising places as a slice, which copies nothing."""
    steps = np.unique(np.diff(places))
    if len(steps) > 1 or (steps < 0).any():
        return places
    return EVERYTHING if len(places) == size else slice(int(places[0]), int(places[-1]) + 1, int(steps.max(initial=1)))


def _selected(table: Table, dims: tuple[Hashable, ...], selections: list[Selection]) -> Table:
    """A table with its sample dimensions in the order `dims`, and some of the places along each."""
    if dims == table.layout.sample_dims and all(selection is EVERYTHING for selection in selections):
        return table
    weights = table.matrix.weights
    if weights is not None:
        axes = tuple(weights.sample_axes[table.layout.sample_dims.index(dim)] for dim in dims)
        weights = _taken(replace(weights, sample_axes=axes), selections)
    matrix = replace(table.matrix, weights=weights)
    if table.labels is None:
        assert table.row_index is not None
        parts = tuple(_taken(part, selections) for part in matrix.parts)
        return replace(table, matrix=replace(matrix, parts=parts), row_index=table.row_index[selections[0]])
    labels = table.labels.isel(dict(zip(dims, selections, strict=True)))
    variables = [labels.variables[name] for name in labels.data_vars]
    parts = tuple(
        variable_part(variable, field.name, variable.get_axis_num(dims))
        for variable, field in zip(variables, table.layout.fields, strict=True)
    )
    layout = replace(table.layout, sample_dims=dims)
    return replace(table, matrix=replace(matrix, parts=parts), layout=layout, labels=labels)


def _taken(part: Part, selections: list[Selection]) -> Part:
    """Some rows of a DataFrame, or of weights."""
    if isinstance(part.source, FrameSource):
        return as_part(part.source.frame.iloc[selections[0]])
    source: Any = part.as_dask() if part.chunks else part.source
    for axis, selection in zip(part.sample_axes, selections, strict=True):
        source = source[(*(EVERYTHING,) * axis, selection)]
    return replace(part, source=source)


@dataclass(frozen=True, kw_only=True)
class JoinedLayout(Layout):
    """The features of two inputs, one after the other. It can name them; results are labelled by its `halves`."""

    halves: tuple[Layout, Layout]

    def column_labels(self) -> None:
        return None

    def name_of(self, column: int) -> str:
        first, second = self.halves
        if column < first.width:
            return f"{first.name_of(column)} of {FIELD_NAMES[0]}"
        return f"{second.name_of(column - first.width)} of {FIELD_NAMES[1]}"


def side_by_side(first: Table, second: Table) -> Table:
    """One table of two that `pair_samples` gave. Its samples are labelled as the first's are, or else the second's."""
    labelled = second if first.labels is None and first.row_index is None else first
    layout = JoinedLayout(
        "dataset",
        (*first.layout.fields, *second.layout.fields),
        xr.Dataset(),
        labelled.layout.sample_dims,
        halves=(first.layout, second.layout),
    )
    matrix = Matrix((*first.matrix.parts, *second.matrix.parts), first.matrix.weights)
    return replace(labelled, matrix=matrix, layout=layout, doubts=(*first.doubts, *second.doubts))
