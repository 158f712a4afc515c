"""Passes over whole columns, for wide data: to the N x N inner products of the rows, and from them to the axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.binomial import BINOMIAL
from scalable_fa.algebra.moments.by_columns import (
    ByFeature,
    ColumnProjection,
    ColumnResidual,
    ColumnSurvey,
    Snapshots,
    Transposed,
    side_by_side,
    survey_anomalies,
)
from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.algebra.moments.memory import SeriesSample
from scalable_fa.algebra.moments.moments import Moments, Several
from scalable_fa.algebra.moments.regression import Coefficients
from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.types import Array, Storable
from scalable_fa.engine.reader import merge
from scalable_fa.engine.transpose import row_weights
from scalable_fa.solvers.first_pass.by_rows import series_sample
from scalable_fa.solvers.first_pass.forms import SnapshotMethod
from scalable_fa.solvers.first_pass.preprocessed_columns import with_steps
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.costs import with_preprocessing
from scalable_fa.solvers.plan.precision import use_float32

LABEL = "moments and inner products"
PLAIN_LABEL = "inner products"
SMALLEST_FLOAT32_SUM = 1e-20  # of squares; below it, some of them may have vanished


@dataclass(frozen=True)
class InnerProducts(Storable):
    """The inner products of the rows that count, which have the numbers `rows` and any `weights`.

    `matrix` (N, N) was summed with each feature times `gain` (D), in float32 if `single`. It is None if it was not.
    On a route that keeps two fields apart, it is (2, N, N). `picked` has the raw values that a `SeriesSample` asks for,
    and `sample` the raw rows that `Passes.spread` does.
    """

    matrix: Array | None
    gain: Array
    rows: Array
    weights: Array | None
    single: bool
    picked: Panel | None = None
    sample: Panel | None = None

    def reweighted(self, scale: float) -> InnerProducts:
        """The same with every row's weight multiplied by `scale`."""
        matrix = None if self.matrix is None else self.matrix * scale
        return replace(self, matrix=matrix, weights=None if self.weights is None else self.weights * scale)


def survey_columns(passes: Passes, treatment: Treatment) -> tuple[Moments, InnerProducts]:
    """Make a first pass by columns. Only its end tells which rows have gaps, so dropping those takes a second."""
    found, inner = _first_survey(passes, treatment, _kernel(passes, treatment))
    return _without_dropped_rows(passes, treatment, found, inner)


def survey_column_anomalies(
    passes: Passes, treatment: Treatment
) -> tuple[Coefficients, Moments, Moments, InnerProducts]:
    """The same, over the anomalies. Before their moments come the design's coefficients, and the raw rows' moments."""
    design = treatment.design
    assert design is not None
    width = passes.shape[1]
    survey_of = _kernel(passes, treatment)

    def kernel_of(transposed: Transposed) -> Any:
        return partial(survey_anomalies, survey_of(transposed), design)

    statistics, inner = _first_survey(passes, treatment, kernel_of)
    raw, found, by_feature = statistics.items
    table = np.full((design.size + (2 if design.base is None else 3), width), np.nan)
    by_feature.write_into(table)
    ranks, aliased, *of_base = table[design.size :]
    outside_base = of_base[0] == 1 if of_base else None
    coefficients = Coefficients(table[: design.size], int(np.nanmax(ranks, initial=0)), aliased == 1, outside_base)
    passes.subtract(Baseline(design, coefficients.values))
    return coefficients, raw.moments(width, inner.weights), *_without_dropped_rows(passes, treatment, found, inner)


def _form(passes: Passes) -> SnapshotMethod:
    assert isinstance(passes.route.form, SnapshotMethod)
    return passes.route.form


def _planned_in_float32(passes: Passes) -> bool:
    return _form(passes).float32 is not None and use_float32(passes.matrix)


def _counted_rows(passes: Passes) -> InnerProducts:
    """The rows that have weight, before anything is summed."""
    weights = row_weights(passes.matrix)
    rows = np.arange(passes.shape[0]) if weights is None else np.flatnonzero(weights)
    if not len(rows):
        Moments.empty(np.zeros(passes.shape[1], bool), False).check()
    float32 = _planned_in_float32(passes)
    return InnerProducts(None, np.zeros(passes.shape[1]), rows, None if weights is None else weights[rows], float32)


def _without_dropped_rows(
    passes: Passes, treatment: Treatment, found: Snapshots, inner: InnerProducts
) -> tuple[Moments, InnerProducts]:
    """The results of a pass over the rows of `inner`; or of one more, if the policy for gaps drops some of them."""
    moments, inner = _results(found, inner)
    complete = found.observed == moments.seen.sum()
    dropped = moments.size - int(complete.sum())
    if treatment.missing != "drop_rows" or dropped <= 0:
        return moments, inner
    if not complete.any():
        return replace(Moments.empty(moments.seen, True), out_of_range=moments.out_of_range), inner
    weights = None if inner.weights is None else inner.weights[complete]
    inner = replace(inner, matrix=None, rows=inner.rows[complete], weights=weights)
    kept, inner = _results(_survey(passes, inner, _kernel(passes, treatment)), inner)
    return replace(kept, out_of_range=moments.out_of_range, dropped=dropped), inner


def _first_survey(
    passes: Passes, treatment: Treatment, kernel_of: Callable[[Transposed], Any]
) -> tuple[Any, InnerProducts]:
    """A kernel's statistic over the rows that have weight; and those rows, with the values that show their memory."""
    inner = _counted_rows(passes)
    if passes.checkpoint.stopped_in(PLAIN_LABEL):  # earlier releases picked no series
        return _survey(passes, inner, kernel_of, PLAIN_LABEL), inner
    sample = series_sample(passes, treatment)
    places = sample.places_in(inner.rows)
    whole = np.flatnonzero(passes.spread.chooses(inner.rows)) if passes.spread else places[:0]

    def both(transposed: Transposed) -> Any:
        return partial(_with_series, kernel_of(transposed), transposed, sample, inner.rows[places], inner.rows[whole])

    found, series, kept = _survey(passes, inner, both).items
    values = np.full((len(places), len(sample.columns)), np.nan)
    series.write_into(values)
    weights = None if inner.weights is None else inner.weights[places]
    rows = np.full((len(whole), passes.shape[1]), np.nan, passes.matrix.dtype, order="F")
    kept.write_into(rows)
    spread = Panel(rows, inner.rows[whole], None if inner.weights is None else inner.weights[whole])
    return found, replace(inner, picked=Panel(values, inner.rows[places], weights), sample=spread)


def _with_series(
    kernel: Any, transposed: Transposed, sample: SeriesSample, rows: Array, whole: Array, block: AnyPanel
) -> Several:
    """A kernel's statistic of a block of features, the sample's values in some `rows`, and all in the `whole` rows."""
    numbers = transposed.numbers(block)
    chosen = np.flatnonzero(np.isin(numbers, sample.columns, kind="table"))
    series = ByFeature()
    if len(chosen):
        values = block.take(chosen).whole().values[:, rows].T
        series = ByFeature((sample.columns.searchsorted(numbers[chosen]),), (values,))
    kept = block.values_at(np.arange(len(numbers)), whole).T
    return Several((kernel(block), series, ByFeature((numbers,), (kept,))))


def _survey(passes: Passes, inner: InnerProducts, kernel_of: Callable[[Transposed], Any], label: str = LABEL) -> Any:
    return over_columns(passes, inner, kernel_of, label, _form(passes).first_field_parts)


def _results(found: Snapshots, inner: InnerProducts) -> tuple[Moments, InnerProducts]:
    width = len(inner.gain)
    return found.moments(width, inner.weights), replace(inner, matrix=found.inner, gain=found.table(width)[-1])


def _kernel(passes: Passes, treatment: Treatment) -> Callable[[Transposed], ColumnSurvey]:
    own_scales = treatment.groups is not None and len(np.unique(treatment.groups)) == passes.shape[1]
    gain = np.sign(treatment.weights) if _form(passes).unit_variances else treatment.weights
    standardized = own_scales or _form(passes).unit_variances
    binomial = None if treatment.groups is None else treatment.groups == BINOMIAL
    scaled = partial(ColumnSurvey, gain=gain, standardized=standardized, binomial=binomial)
    return partial(scaled, missing=treatment.missing, center=treatment.center)


def over_columns(
    passes: Passes, inner: InnerProducts, kernel_of: Callable[[Transposed], Any], label: str, apart: int = 0
) -> Any:
    """The merged statistic of a kernel over the columns of every part; or that of the first `apart` beside the rest."""
    needs = passes.route.form.column_needs(inner.single)
    assert needs is not None
    columns = passes.columns
    if _planned_in_float32(passes) and not inner.single:  # the plan was for half the size
        columns = [blocks.with_half_the_threads() for blocks in columns]
    dtype = np.dtype(np.float32 if inner.single else np.float64)
    firsts = np.cumsum([0, *(part.width for part in passes.matrix.parts)])
    features = None if passes.matrix.order is None else np.argsort(passes.matrix.order)
    transposed = Transposed(0, inner.rows, inner.weights, dtype, passes.matrix.baseline, features, passes.compiled)
    needs = with_preprocessing(needs, passes.matrix)
    kernels = with_steps(passes, [kernel_of(replace(transposed, first=int(first))) for first in firsts[:-1]], needs)
    statistics = (blocks.reduce(kernel, needs, label) for kernel, blocks in zip(kernels, columns, strict=True))
    if apart:
        return side_by_side(reduce(merge, islice(statistics, apart)), reduce(merge, statistics))
    return reduce(merge, statistics)


def scaled_products(
    passes: Passes, inner: InnerProducts, scaling: Scaling, variance: Array, center: bool, float32: bool
) -> InnerProducts:
    """The inner products of the rows as `scaling` gives them, in which its columns have this `variance`.

    The first pass's will do if it guessed the gains up to one factor, and was precise enough. Else this is a pass.
    """
    gain = widened(scaling.gain, scaling, passes.shape[1])
    ratios = (inner.gain[scaling.columns] / scaling.gain)[variance > 0]
    left_out = np.delete(inner.gain, scaling.present).any()
    if inner.matrix is not None and not left_out and np.ptp(ratios) <= 1e-12 * ratios[0]:
        trace = inner.matrix.trace(dtype=np.float64)
        if not inner.single or (float32 and SMALLEST_FLOAT32_SUM < trace / inner.matrix.size < np.inf):
            return replace(inner, matrix=np.multiply(inner.matrix, ratios[0] ** -2, dtype=np.float64), gain=gain)
    inner = replace(inner, matrix=None, gain=gain, single=float32 and use_float32(passes.matrix, scaling.gain))
    kernel = partial(ColumnSurvey, gain=gain, standardized=False, missing="mean", center=center)
    return replace(inner, matrix=over_columns(passes, inner, kernel, "scaled inner products").inner.astype(float))


def principal_axes(passes: Passes, inner: InnerProducts, scaling: Scaling, left: Array) -> tuple[Array, Array]:
    """The singular values and right vectors of the scaled rows, from their `left` vectors (L, N), in one pass.

    The values come from the rows themselves, so that an error in `left` harms them only by its square.
    """
    axes = combined_rows(passes, inner, scaling, left)
    root = np.linalg.cholesky(axes @ axes.T)
    _, singular, turn = np.linalg.svd(root)
    return singular, turn @ np.linalg.inv(root) @ axes


def combined_rows(passes: Passes, inner: InnerProducts, scaling: Scaling, left: Array) -> Array:
    """`left` (L, N) times the scaled rows, which are times the roots of their weights, in one pass."""
    width = passes.shape[1]
    if inner.weights is not None:
        left = left * np.sqrt(inner.weights)
    kernel = partial(ColumnProjection, left=left, mean=widened(scaling.mean, scaling, width), gain=inner.gain)
    found: ByFeature = over_columns(passes, inner, kernel, "axes")
    axes = np.empty((len(left), len(scaling.columns)))
    replace(found, numbers=tuple(map(scaling.columns.searchsorted, found.numbers))).write_into(axes)
    return axes


def squares_outside(passes: Passes, inner: InnerProducts, scaling: Scaling, left: Array) -> float:
    """The sum of squares of the scaled rows outside the span of some `left` vectors, in one pass in float64."""
    mean = widened(scaling.mean, scaling, passes.shape[1])
    kernel = partial(ColumnResidual, left=left, mean=mean, gain=inner.gain)
    return float(over_columns(passes, replace(inner, single=False), kernel, "residual").terms[0])


def widened(values: Array, scaling: Scaling, width: int) -> Array:
    """Values along the scaled columns, spread over all features with zero elsewhere."""
    wide = np.zeros(width)
    wide[scaling.columns] = values
    return wide
