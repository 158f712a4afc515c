"""Two inputs with their samples matched by label, and the one table that they make side by side."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.intervals import intervals_of
from scalable_fa.data.align.periods import Step, refuse_spelled
from scalable_fa.data.align.samples import Samples, lagged_keys, matching_keys, time_level
from scalable_fa.data.cf.bounds import Intervals
from scalable_fa.data.cf.conventions import dates_along, with_zone
from scalable_fa.data.formats.frames import FrameSource
from scalable_fa.data.formats.objects import as_part, variable_part
from scalable_fa.data.formats.source import Source
from scalable_fa.data.formats.tables.stored import ROW_NAME
from scalable_fa.data.formats.windows import Window
from scalable_fa.data.layout import Layout
from scalable_fa.data.preprocessed import preprocessing_of
from scalable_fa.data.table import Table
from scalable_fa.data.time.times import time_axis
from scalable_fa.engine.matrix import Matrix, Part

Selection = slice | Array  # of the places along one sample dimension
EVERYTHING = slice(None)
FIELD_NAMES = ("X", "Y")


def pair_samples(first: Table, second: Table, lag: int = 0) -> tuple[Table, Table]:
    """Cut two tables down to the samples that they share, in the order of the first. No rows are read.

    Dimensions of the same name go together, and the others in their order. Yearly, monthly and daily dates match by
    their period, in any calendar, and those with bounds by their intervals. Where either table has no labels, the
    samples go by position.

    Parameters
    ----------
    first, second : Table
    lag : int, default 0
        Each sample of the first goes with the second's that is so many steps of time later; see `lag_step`.

    Returns
    -------
    Table, Table
        Each keeps its own labels. If more samples are left out than the lag costs, the `doubts` of the first say how
        many. The caller warns of them.

    Raises
    ------
    ValueError
        If no sample is shared, labels are repeated, or unlabelled samples differ in number.
    """
    check_lag(lag)
    first = first.with_sizes()
    second = second.with_sizes()
    dims = first.layout.sample_dims
    partners = _partners(dims, second.layout.sample_dims)
    time = _time_dimension(first, second)
    found = [
        _shared(first, dim, second, partner, int(lag) if dim == time else 0)
        for dim, partner in zip(dims, partners, strict=True)
    ]
    ours = _selected(first, dims, [match.ours for match in found])
    theirs = _selected(second, partners, [match.theirs for match in found])
    doubts = [match.doubt for match in found if match.doubt]
    if not all(match.is_whole for match in found):
        kept, first_size, second_size = (table.matrix.shape[0] for table in (ours, first, second))
        doubts.append(
            f"The two inputs share only {kept:,} samples{f' at lag={lag}' if lag else ''}, of {first_size:,} in the "
            f"first and {second_size:,} in the second. The others are left out."
        )
    return replace(ours, doubts=(*ours.doubts, *doubts)) if doubts else ours, theirs


def check_lag(lag: Any) -> None:
    """Refuse a lag that is not a whole number."""
    if isinstance(lag, bool) or not isinstance(lag, Integral):
        raise ValueError(f"lag must be a whole number of steps, not {lag!r}.")


def lag_step(first: Table, second: Table) -> Step | None:
    """The step that a lag counts: the shortest between two times of either table. None if it counts rows."""
    time = _time_dimension(first, second)
    dims = first.layout.sample_dims
    partner = _partners(dims, second.layout.sample_dims)[dims.index(time)]
    samples = _samples(first, time, second, partner, lagged=True)
    return None if samples is None else _step(*samples)


def _step(ours: Samples, theirs: Samples) -> Step:
    return Step.of(ours.times(), theirs.times())


def _time_dimension(first: Table, second: Table) -> Hashable:
    """The first table's sample dimension along which a lag counts."""
    return first.layout.sample_dims[time_axis(first)]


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
        return with_zone(table.labels.indexes[dim], table.labels.variables[dim].attrs)
    dates = [table.labels.variables[name] for name in dates_along(table.labels, dim)]
    return with_zone(pd.Index(dates[0].values), dates[0].attrs) if dates else None


def _is_numbering(labels: pd.Index) -> bool:
    """Whether labels are pandas' default: 0, 1, 2, ..."""
    return isinstance(labels, pd.RangeIndex) and labels.equals(pd.RangeIndex(len(labels)))


def _are_labels(ours: pd.Index, theirs: pd.Index) -> bool:
    """Whether to match by label. The numbers 0, 1, 2, ... of a DataFrame are labels only against some of themselves."""
    numbered = [_is_numbering(index) for index in (ours, theirs)]
    if not any(numbered):
        return True
    numbers, other = (ours, theirs) if numbered[0] else (theirs, ours)
    return not all(numbered) and other.dtype.kind in "iu" and other.is_unique and bool(other.isin(numbers).all())


@dataclass(frozen=True)
class _Match:
    """Where the shared samples of one dimension are in each table.

    `is_whole` if no more are left out than a lag costs. `doubt` is any warning about the way in which they matched.
    """

    ours: Selection
    theirs: Selection
    is_whole: bool = True
    doubt: str = ""


def _samples(
    first: Table, dim: Hashable, second: Table, partner: Hashable, lagged: bool
) -> tuple[Samples, Samples] | None:
    """The labels by which two dimensions are matched, or None if they go by position.

    A lag needs times, so if it is `lagged`, those of one table also serve for another that has no labels.
    """
    ours = _labels(first, dim)
    theirs = _labels(second, partner)
    common = [name for name in first.label_names() if name in second.label_names()]
    if common and not (first.labels is None and second.labels is None):
        common = [name for name in common if name != ROW_NAME] or common  # which may only count the rows
        ours = first.row_labels(common)
        theirs = second.row_labels(common)
    for labels in (ours, theirs):
        if lagged and labels is not None:
            refuse_spelled(labels, "lag")
    our_samples = None if ours is None else Samples(ours, _intervals(first, dim))
    their_samples = None if theirs is None else Samples(theirs, _intervals(second, partner))
    bare = first.labels is None or second.labels is None
    if our_samples and their_samples and (not bare or _are_labels(our_samples.labels, their_samples.labels)):
        untimed = lagged and time_level(our_samples.labels) is None and our_samples.labels.nlevels == 1
        if untimed and our_samples.labels.equals(their_samples.labels):
            return None
        return our_samples, their_samples
    if _size(first, dim) != _size(second, partner):
        raise ValueError(
            f"The first input has {_size(first, dim):,} samples along {dim!r} and the second has "
            f"{_size(second, partner):,}, and there are no labels to match them by. Give both a coordinate or an "
            "index, or the same samples."
        )
    for samples in (our_samples, their_samples) if lagged else ():
        if samples and not _is_numbering(samples.labels) and time_level(samples.labels) is not None:
            return samples, samples
    return None


def _by_position(size: int, lag: int, dim: Hashable) -> _Match:
    if abs(lag) >= size:
        raise ValueError(f"lag={lag} leaves no pairs: there are only {size:,} samples along {dim!r}.")
    if not lag:
        return _Match(EVERYTHING, EVERYTHING)
    earlier = slice(0, size - abs(lag))
    later = slice(abs(lag), size)
    return _Match(earlier, later) if lag > 0 else _Match(later, earlier)


def _shared(first: Table, dim: Hashable, second: Table, partner: Hashable, lag: int) -> _Match:
    """Match one sample dimension of each table, with the second's samples `lag` steps later."""
    samples = _samples(first, dim, second, partner, lagged=bool(lag))
    if samples is None:
        return _by_position(_size(first, dim), lag, dim)
    ours, theirs = samples
    if ours.labels.equals(theirs.labels) and not (ours.intervals and theirs.intervals):
        if not lag:
            return _Match(EVERYTHING, EVERYTHING)
        intervals = ours.intervals or theirs.intervals  # the very same dates stand for the same intervals
        ours = replace(ours, intervals=intervals)
        theirs = replace(theirs, intervals=intervals)
    step = _step(ours, theirs) if lag else None
    our_keys, their_keys, doubt = matching_keys(ours, theirs) if step is None else lagged_keys(ours, theirs, step, lag)
    if our_keys.equals(their_keys):
        return _Match(EVERYTHING, EVERYTHING, doubt=doubt)
    for which, labels, keys in (("first", ours.labels, our_keys), ("second", theirs.labels, their_keys)):
        if keys.has_duplicates:
            remedy = (
                "add a label that tells them apart" if lag else "give both inputs the same labels in the same order"
            )
            raise ValueError(
                f"The samples cannot be matched by label: the {which} input has {labels[keys.duplicated()][0]} more "
                f"than once. Drop the repeats, or {remedy}."
            )
    places = their_keys.get_indexer(our_keys) if our_keys.nlevels == their_keys.nlevels else np.full(len(our_keys), -1)
    kept = np.flatnonzero(places >= 0)
    if not len(kept):
        at_lag = "" if step is None else f" at lag={lag}, which is {step.describe(lag)}"
        raise ValueError(
            f"The two inputs have no sample in common{at_lag}: along {dim!r} the first runs from {ours.labels[0]} to "
            f"{ours.labels[-1]}, and the second from {theirs.labels[0]} to {theirs.labels[-1]}. If they are the same "
            "samples under other labels, give one the labels of the other."
        )
    cost = abs(lag) * ours.n_series() if lag else 0
    is_whole = len(kept) + cost >= max(len(our_keys), len(their_keys))
    return _Match(_as_run(kept, len(our_keys)), _as_run(places[kept], len(their_keys)), is_whole, doubt)


def _intervals(table: Table, dim: Hashable) -> Intervals | None:
    """The intervals that the dates along a sample dimension stand for, if they have bounds."""
    if table.labels is None or not (dates := dates_along(table.labels, dim)):
        return None
    name = dim if dim in table.labels.indexes else dates[0]
    return intervals_of(name, table.labels.variables[name])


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
        parts = tuple(_taken(part, selections) for part in matrix.parts)
        row_index = None if table.row_index is None else table.row_index[selections[0]]
        return replace(table, matrix=replace(matrix, parts=parts), row_index=row_index)
    labels = table.labels.isel(dict(zip(dims, selections, strict=True)))
    variables = [labels.variables[name] for name in labels.data_vars]
    parts = tuple(
        variable_part(variable, field.name, variable.get_axis_num(dims))
        for variable, field in zip(variables, table.layout.fields, strict=True)
    )
    layout = replace(table.layout, sample_dims=dims)
    return replace(table, matrix=replace(matrix, parts=parts), layout=layout, labels=labels)


def _taken(part: Part, selections: list[Selection]) -> Part:
    """Some rows of an input without coordinates, or of weights. Nothing is read from a file."""
    if isinstance(part.source, FrameSource):
        return as_part(part.source.frame.iloc[selections[0]])
    if isinstance(part.source, Source) and not part.in_memory and part.entries is None:
        chosen = dict(zip(part.sample_axes, selections, strict=True))
        places = [np.arange(size)[chosen.get(axis, EVERYTHING)] for axis, size in enumerate(part.source.shape)]
        return replace(part, source=Window(part.source, places))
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
    if first.matrix.preprocess or second.matrix.preprocess:
        fields = (
            one.matrix.preprocess or (preprocessing_of(one, (), np.ones(one.layout.width)),) for one in (first, second)
        )
        matrix = replace(matrix, preprocess=tuple(field for (field,) in fields))
    return replace(labelled, matrix=matrix, layout=layout, doubts=(*first.doubts, *second.doubts))
