"""Maps of another field: the regression of each of its features on a model's scores, with their significance."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.moments.features import safe_divide
from scalable_fa.algebra.moments.regression import is_flat
from scalable_fa.algebra.rows.baseline import Baseline, Design
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.statistics.regression_maps import CrossSums
from scalable_fa.algebra.statistics.time_scales import slow_spectrum
from scalable_fa.algebra.types import Array
from scalable_fa.data.files.opener import as_input
from scalable_fa.data.layout import Layout
from scalable_fa.data.pairs import pair_samples
from scalable_fa.data.table import Table, open_table
from scalable_fa.data.time.times import find_times, time_axis
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.resources import Resources, require_memory
from scalable_fa.engine.budget.schedule import Needs, schedule
from scalable_fa.engine.matrix import Matrix, Part
from scalable_fa.models.core.anomalies import design_for
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.core.fit import Input, naming_features
from scalable_fa.models.core.model import Model, RowFunction
from scalable_fa.models.core.projection import fit_baseline, with_baseline
from scalable_fa.models.core.rowwise import reduce_rows
from scalable_fa.solvers.plan.costs import FLOAT

FEWEST_SAMPLES = 3
TITLES = {
    "slope": "change in {} for one deviation of the score",
    "correlation": "correlation of {} with the score",
    "p_value": "p-value of the correlation of {} with the score",
}


def regress(
    model: Model,
    table: Table,
    scores_of: RowFunction,
    needs: Needs,
    other: Any,
    anomalies: bool | None,
    least_p_values: Callable[[Array], Array] | None = None,
    lag: int = 0,
) -> xr.Dataset:
    """What `Decomposition.regress` gives, for a table whose panels' scores take `needs` to find.

    `least_p_values` gives a floor (L) for each component's p-values, from the correlations (L, D).
    """
    check_choice("anomalies", anomalies, (None, True, False))
    if anomalies and model.anomalies_ is None:
        raise ValueError(
            "anomalies=True removes what the model removed, and it was fitted with no climatology or detrend."
        )
    if anomalies is None:
        anomalies = model.anomalies_ is not None
    count = model.n_components_
    table = table.with_sizes()
    field = _open_beside(other, table)
    lagging: dict[str, Any] = {"lag": lag} if lag else {}

    def pair(first: Table) -> tuple[Table, Table]:
        return pair_samples(first, field, **lagging)

    shared, paired = pair(table)
    if shared.matrix.shape[0] < FEWEST_SAMPLES:
        raise ValueError(f"A regression needs {FEWEST_SAMPLES} samples, and the inputs share {shared.matrix.shape[0]}.")
    for text in (*shared.doubts[len(table.doubts) :], *(note.text for note in Input(paired, 0).notes())):
        warnings.warn(text, stacklevel=3)
    axis = time_axis(shared)
    length = shared.matrix.sample_shape[axis]
    dated = paired if lag and find_times(paired) else shared
    with model._trusting():
        design = design_for(model, _with_time_last(dated, axis)) if anomalies else None
    scores = _scores(table, scores_of, count, needs, pair)
    scores = np.moveaxis(scores, axis, -2).reshape(-1, count)
    own = _sums_of_scores(scores, length)
    if own.count[0] < FEWEST_SAMPLES:
        raise ValueError(f"A regression needs {FEWEST_SAMPLES} samples, and only {own.count[0]:.0f} of X have scores.")
    deviation = np.sqrt(own.centred_squares / (own.count - 1))
    scores = safe_divide(scores - own.mean, deviation)
    spectrum = slow_spectrum(scores, length)
    kernel = partial(_cross_sums, scores, spectrum, length)
    paired = _with_time_last(paired, axis)
    needs = _needs(paired.matrix, count, 2 * scores.nbytes, all_lags=spectrum is not None)
    with naming_features(paired.layout):
        sums, removed = _sums_of_field(paired, kernel, needs, design)
    maps = dict(zip(TITLES, sums.regression(own.memory(), removed), strict=True))
    if least_p_values is not None:
        maps["p_value"] = np.maximum(maps["p_value"], least_p_values(maps["correlation"])[:, None])
    return _labelled(paired.layout, maps)


def _open_beside(other: Any, table: Table) -> Table:
    """The other field, with the table's sample dimensions where it has them. A single series is one feature."""
    if isinstance(other, pd.Series):
        other = other.to_frame()
    if isinstance(other, np.ndarray) and other.ndim == 1:
        other = other[:, None]
    other = as_input(other)
    dims = table.layout.sample_dims
    named = isinstance(other, xr.DataArray | xr.Dataset) and set(dims) <= set(other.dims)
    return open_table(other, dims if named else None).with_sizes()


def _scores(
    table: Table, scores_of: RowFunction, count: int, needs: Needs, pair: Callable[[Table], tuple[Table, Table]]
) -> Array:
    """The scores of the samples that `pair` keeps, in memory, with the sample axes first."""
    matrix = table.matrix
    size = matrix.shape[0] * count * (3 * matrix.dtype.itemsize + 4 * FLOAT)
    require_memory(size, f"Holding the scores of {matrix.shape[0]:,} samples", "Keep fewer components or samples")
    needs = replace(needs, solver=needs.solver + size)
    resources = Resources.find(local=matrix.in_memory)
    values = Blocks(matrix, schedule(matrix, [needs], resources), resources).collect(scores_of, (count,), needs)
    scores = table.per_row(values, "scores", "component")
    held = replace(open_table(scores, None if table.labels is None else scores.dims[:-1]), row_index=table.row_index)
    (part,) = pair(held)[0].matrix.parts
    return np.asarray(part.source[tuple(slice(0, size) for size in part.source.shape)])


def _sums_of_scores(scores: Array, length: int) -> CrossSums:
    """The sums that give the mean, variance and autocorrelation of the scores themselves."""
    matrix = Matrix((Part(scores, in_memory=True),))
    needs = _needs(matrix, 0, 0)
    kernel = partial(_cross_sums, scores[:, :0], None, length)
    return Blocks.local(matrix, needs).reduce(kernel, needs, "autocorrelation")


def _sums_of_field(
    field: Table, kernel: Callable[[Panel], CrossSums], needs: Needs, design: Design | None
) -> tuple[CrossSums, int]:
    """The sums of a field, or of its anomalies from a `design`, and how many terms that takes from each feature."""
    if design is None:
        return reduce_rows(field, kernel, needs, "regression"), 1
    fitting = with_baseline(needs, design, field.layout.width)
    found = fit_baseline(field, design, fitting)
    coefficients = np.nan_to_num(found.values, posinf=0, neginf=0)
    field = replace(field, matrix=replace(field.matrix, baseline=Baseline(design, coefficients)))
    sums = reduce_rows(field, kernel, replace(needs, solver=fitting.solver), "regression")
    raw_squares = sums.count * np.abs(coefficients).max(axis=0) ** 2
    return sums.with_constants(is_flat(sums.centred_squares, sums.centred_squares, raw_squares)), found.rank


def _cross_sums(scores: Array, spectrum: Array | None, length: int, panel: Panel) -> CrossSums:
    return CrossSums.of(panel, scores[panel.index], length, spectrum)


def _with_time_last(table: Table, axis: int) -> Table:
    """A table whose rows are numbered along time first, so that neighbours in time have consecutive numbers."""

    def moved(axes: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*axes[:axis], *axes[axis + 1 :], axes[axis])

    parts = tuple(replace(part, sample_axes=moved(part.sample_axes)) for part in table.matrix.parts)
    layout = replace(table.layout, sample_dims=moved(table.layout.sample_dims))
    return replace(table, matrix=replace(table.matrix, parts=parts), layout=layout)


def _needs(matrix: Matrix, count: int, held: int, all_lags: bool = False) -> Needs:
    """The pass to `CrossSums` on `count` series, beside `held` bytes. Each series in a chunk has some loose ends."""
    width = matrix.shape[1]
    series = max(
        math.prod(max(part.chunks[axis]) for axis in part.sample_axes[:-1]) if part.chunks else 1
        for part in matrix.parts
    )
    statistic = ((3 * count + 6) * FLOAT + 2 * (series + 1) * matrix.dtype.itemsize) * width
    row = (3 * width + 4 * count) * FLOAT
    if all_lags:
        spans = min(series * matrix.sample_shape[-1].bit_length(), matrix.shape[0])
        statistic += (count * FLOAT + spans * (FLOAT + 4)) * width
        row += 3 * width * FLOAT
    results = 12 * count * width * FLOAT
    return Needs(row, statistic, held + statistic + results, 16 * MIB, between=results)


def _labelled(layout: Layout, results: dict[str, Array]) -> xr.Dataset:
    """Maps (L, D) on the field's grid. Where it has several variables, their names follow those of the results."""
    layout = replace(layout, kind="dataset").avoiding({"component", *results})
    variables = {}
    for kind, values in results.items():
        for field, span in layout.spans():
            described = field.described(TITLES[kind], field.units if kind == "slope" else "1")
            alone = replace(layout, kind="dataarray", fields=(described,))
            name = kind if len(layout.fields) == 1 else f"{kind}_{field.name}"
            variables[name] = alone.label(values[:, span], ("component",), {"component": np.arange(len(values))})
    return xr.Dataset(variables)
