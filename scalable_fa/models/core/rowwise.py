"""Running a fitted model's functions over a table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.rows.preprocessing import undoing, undoing_changes
from scalable_fa.algebra.types import Array
from scalable_fa.data.files.opener import open_data
from scalable_fa.data.formats.objects import as_part
from scalable_fa.data.layout import Layout
from scalable_fa.data.locations import is_path
from scalable_fa.data.table import Table, match_table, open_table
from scalable_fa.data.weights import row_values
from scalable_fa.engine.blocks import Blocks, S
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import BudgetError, Needs, schedule
from scalable_fa.engine.columns import take_columns
from scalable_fa.engine.reader import Reader, RowMap
from scalable_fa.solvers.plan.em_costs import map_needs


def map_rows(
    table: Table,
    function: Callable[[Panel], Array],
    tail: tuple[int, ...],
    needs: Needs,
    dtype: Any = None,
    compiled: bool = False,
) -> Any:
    """A result for each row: a Dask array if the table is lazy, and otherwise computed here and now.

    `compiled` says that the function uses the compiled kernels, whose memory then counts.
    """
    matrix = table.matrix
    if not table.sized:
        function = function if matrix.check is None else partial(_checked, matrix.check, function)
        mapper = RowMap(function, tail, np.dtype(dtype or matrix.dtype), needs)
        rows = matrix.parts[0].source.rechunk({1: -1})
        if matrix.order is not None:
            rows = rows.map_blocks(
                take_columns, matrix.order, chunks=(rows.chunks[0], matrix.shape[1:]), meta=rows._meta
            )
        chunks, meta = (
            (rows.chunks[0], *((size,) for size in tail)),
            np.empty((0,) * (1 + len(tail)), mapper.dtype),
        )
        return rows.map_blocks(
            mapper.of_block, chunks=chunks, meta=meta, drop_axis=1, new_axis=list(range(1, 1 + len(tail)))
        )
    if _is_one_panel(table, needs):
        return RowMap(function, tail, np.dtype(dtype or matrix.dtype), needs).of_matrix(matrix)
    blocks, needs = _blocks_to_map(table, tail, needs, compiled)
    return (blocks.map if table.lazy else blocks.collect)(function, tail, needs, dtype)


def reduce_as_mapped(
    table: Table, tail: tuple[int, ...], needs: Needs, compiled: bool, kernel: Callable[[Panel], S]
) -> S:
    """The statistic of the very panels that `map_rows` gives its function when it has these arguments."""
    if _is_one_panel(table, needs):
        reader = Reader.of(table.matrix, tuple((size,) for size in table.matrix.sample_shape))
        (panel,) = reader.panels(0, [part.source for part in table.matrix.parts_and_weights], needs)
        return kernel(panel)
    blocks, needs = _blocks_to_map(table, tail, needs, compiled)
    return blocks.prepared().reduce(kernel, needs, "condensing")


def _is_one_panel(table: Table, needs: Needs) -> bool:
    """Whether a table is so small that it needs no plan."""
    return not table.lazy and table.matrix.in_memory and table.matrix.shape[0] <= needs.panel_rows


def _blocks_to_map(table: Table, tail: tuple[int, ...], needs: Needs, compiled: bool) -> tuple[Blocks, Needs]:
    resources = replace(Resources.find(local=not table.lazy), compiled=compiled)
    needs = _with_output(needs, table, tail)
    planned = schedule(table.matrix, [needs], resources)
    # Each panel is multiplied by the whole model, so that of a wide one may grow to its size, in memory that is spare.
    spare = (resources.memory - planned.peak) // (2 * max(planned.threads, resources.threads))
    needs = replace(needs, panel=max(needs.panel, min(needs.solver, needs.panel + spare)))
    return Blocks(table.matrix, planned, resources), needs


def _with_output(needs: Needs, table: Table, tail: tuple[int, ...]) -> Needs:
    """A block of the result is held with the copy that a writer compresses."""
    return replace(needs, output=3 * int(np.prod(tail)) * table.matrix.dtype.itemsize)


def compiles(table: Table, tail: tuple[int, ...], needs: Needs, saving: float) -> bool:
    """Whether a map is to use compiled kernels that save so many seconds. Their memory must not cost it a thread."""
    resources = Resources.find(local=not table.lazy)
    if not resources.worth_compiling(saving):
        return False
    each = [_with_output(needs, table, tail)]
    try:
        plain, compiled = (schedule(table.matrix, each, replace(resources, compiled=way)) for way in (False, True))
    except BudgetError:
        return False
    return compiled.threads >= min(plain.threads, resources.threads) and compiled.regroup == plain.regroup


def _checked(check: Callable[[Panel], None], function: Callable[[Panel], Array], panel: Panel) -> Array:
    check(panel)
    return function(panel)


def restoring(
    table: Table, function: Callable[[Panel], Array], keeps_observed: bool = False
) -> tuple[Table, Callable[[Panel], Array]]:
    """A table and a function from its panels to features, which then get back any baseline and their units.

    If the function `keeps_observed` entries, they come back just as they were, even where they have no anomaly.
    """
    baseline = table.matrix.baseline
    if baseline is not None:
        table = replace(table, matrix=replace(table.matrix, baseline=None))
        function = partial(_restored, baseline, function, keeps_observed)
    return in_input_units(table, function, keeps_observed)


def in_input_units(
    table: Table, function: Callable[[Panel], Array], keeps_observed: bool
) -> tuple[Table, Callable[[Any], Array]]:
    """The same for the steps of `preprocess` alone. Where observed entries are kept, rows get back their totals too."""
    if not table.matrix.preprocess:
        return table, function
    (field,) = table.matrix.preprocess
    if not keeps_observed:
        return table, partial(undoing, field.steps, function)
    return replace(table, matrix=replace(table.matrix, reversible=True)), partial(
        undoing_changes, field.steps, function
    )


def _restored(baseline: Baseline, function: Callable[[Panel], Array], keeps_observed: bool, panel: Panel) -> Array:
    results = function(baseline.remove(panel, dtype=np.float64))
    values = results if results.ndim == 2 else results[:, 0]  # the filled values, above their deviations
    values += baseline.values(panel.index)
    if keeps_observed:
        observed = ~np.isnan(panel.values)
        values[observed] = panel.values[observed]
        if results.ndim == 3:
            results[:, 1] = np.where(np.isnan(values), np.nan, np.where(observed, 0 * results[:, 1], results[:, 1]))
    return results


def reduce_rows(table: Table, kernel: Callable[[Panel], S], needs: Needs, label: str) -> S:
    resources = Resources.find(local=table.matrix.in_memory)
    return (
        Blocks(table.matrix, schedule(table.matrix, [needs], resources), resources)
        .prepared()
        .reduce(kernel, needs, label)
    )


def open_scores(scores: Any) -> Any:
    """Scores as they were written or given, with a `component` dimension if they are labelled with one."""
    if is_path(scores):
        scores = open_data(scores)
    if isinstance(scores, xr.Dataset) and "scores" in scores:
        scores = scores["scores"]
    if isinstance(scores, xr.DataArray) and "component" in scores.coords and scores["component"].ndim == 0:
        scores = scores.expand_dims("component", -1)
    return scores


def labelled_components(scores: Any, names: Array) -> Array:
    """The sorted numbers of the components that scores are labelled with, by number or by `names`; by default all."""
    count = len(names)
    if isinstance(scores, xr.DataArray) and "component" in scores.indexes:
        labels = scores.indexes["component"]
        if not (labels.is_unique and labels.isin(range(count)).all()):
            raise ValueError(
                f"The scores have {len(labels)} components, numbered {listing(labels)}, but the model has {count}, "
                f"from 0 to {count - 1}."
            )
        return np.sort(labels.to_numpy(int))
    if isinstance(scores, pd.DataFrame) and scores.columns.is_unique and scores.columns.isin(names).all():
        return np.flatnonzero(np.isin(names, scores.columns))
    return np.arange(count)


def decode_scores(
    scores: Any, layout: Layout, names: Array, numbers: Array, decode: Callable[[Panel], Array], beside: Any = None
) -> Any:
    """Map opened scores to features. `decode` gets those of the components that have these `numbers`, in that order.

    `names` are those of all the components. `beside` is one more value for each row, which comes as a last column.
    """
    count = len(numbers)
    if isinstance(scores, xr.DataArray) and "component" in scores.dims:
        if scores.sizes["component"] != count:
            raise ValueError(f"The scores have {scores.sizes['component']} components, but the model has {count}.")
        expected = open_table(
            xr.DataArray(np.zeros((1, count)), {"component": numbers}, ("_", "component")), "_"
        ).layout
        table = match_table(scores, expected, "the model")
    else:
        named = isinstance(scores, pd.DataFrame) and sorted(map(str, scores.columns)) == sorted(names[numbers])
        table = open_table(scores[names[numbers]] if named else scores)
        if table.layout.width != count:
            raise ValueError(f"The scores have {table.layout.width} columns, but the model has {count} components.")
    dtype = table.matrix.dtype
    if beside is not None:
        table = _with_column(table.with_sizes(), beside)
    values = map_rows(table, decode, (layout.width,), map_needs(layout.width, count), dtype)
    return (
        values
        if table.labels is None
        else table.without_lent(layout.label(values, table.layout.sample_dims, table.sample_coords()))
    )


def _with_column(table: Table, column: Any) -> Table:
    matrix = table.matrix
    values = (
        np.broadcast_to(column, matrix.sample_shape) if np.isscalar(column) else row_values(table, column, "clusters")
    )
    part = as_part(values, "clusters", tuple(range(len(matrix.sample_shape))))
    order = None if matrix.order is None else np.append(matrix.order, matrix.stored_width)
    return replace(table, matrix=replace(matrix, parts=(*matrix.parts, part), order=order))


def squared_error(reconstruct: Callable[[Panel], Array], panel: Panel) -> Array:
    return (panel.values - reconstruct(panel)) ** 2


def row_means(function: Callable[[Panel], Array], panel: Panel) -> Array:
    values = function(panel)
    count = (~np.isnan(values)).sum(axis=1)
    return np.nansum(values, axis=1) / np.where(count, count, np.nan)
