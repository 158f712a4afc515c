"""Doubts that an input's units or values raise: before a fit, after its first pass, and when a model is applied."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.fills import (
    HUGE,
    LEAST_DEVIATIONS,
    Fills,
    Others,
    find_fills,
    is_customary,
    is_unmistakable,
)
from scalable_fa.algebra.moments.moments import Moments, Sums
from scalable_fa.algebra.notes import MOST_LISTED, listing
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.rows.preprocessing import TOTAL, undone
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.names import about_absent
from scalable_fa.data.layout import Layout
from scalable_fa.data.summary import ASSUMPTIONS
from scalable_fa.data.table import Table
from scalable_fa.engine.columns import GAP
from scalable_fa.engine.system.doubts import DoubtError, doubt, trusted
from scalable_fa.models.core.estimator import UNSTATED
from scalable_fa.models.core.hidden_codes import codes_among, given_extremes, with_given_extremes
from scalable_fa.models.core.identifiers import check_identifiers
from scalable_fa.models.core.rowwise import reduce_rows
from scalable_fa.solvers.first_pass.forms import Marginals
from scalable_fa.solvers.plan.em_costs import map_needs
from scalable_fa.solvers.problem import Problem

OF_VALUES = ("fill_values", "id_columns", "matrix_as_rows")  # the doubts that a first pass can raise
LARGEST_MATRIX = 5000  # features; a larger square input is not read again to see if it is symmetric
FEWEST_ROWS = 30  # that tell a feature's range, or whether it is standardized


def check_units(model: Any, layout: Layout, problem: Problem) -> None:
    """Stop if variables in different units would compete in a fit, and the user has not said how to weigh them."""
    weights_given = not isinstance(model.feature_weights, str | None)
    if model.standardize is not UNSTATED or weights_given or not problem.depends_on_scale:
        return
    if len(units := layout.units()) > 1 and layout.preprocess[:1] != ("log",):  # whose anomalies have no unit
        text = (
            f"The variables have different units ({', '.join(sorted(units))}), so the largest numbers would dominate "
            'this fit. Pass standardize="variable" (--standardize-by variable) or standardize=True (--standardize); '
            "or standardize=False (--no-standardize) to fit them as they are."
        )
        doubt("units", text)


def check_values(moments: Moments, used: Array, layout: Layout) -> None:
    """Stop if the raw moments of the `used` features show a column of ids or dates, or a code for gaps."""
    if layout.preprocess:
        _check_preprocessed_values(moments, used, layout)
        return
    check_identifiers(moments, used, layout)
    if moments.fills is None:
        return
    unknown = np.full((2, len(used)), np.nan)  # as in the summaries and checkpoints of earlier releases
    fills, extremes = moments.fills.apart_from(unknown if moments.extremes is None else moments.extremes)
    if fills is None:
        return
    others = fills.others(moments.size - moments.holes, moments.count, moments.mean, moments.squares, extremes)
    plain = fills.plain(others, int(np.count_nonzero(used & (moments.count > 0)))) & used[fills.columns]
    if plain.any():
        doubt("fill_values", _about_fills(fills, plain, layout))


def _check_preprocessed_values(moments: Moments, used: Array, layout: Layout) -> None:
    """The same from the extremes, taken back through the steps. A row's total leaves no trace of them."""
    steps = layout.preprocess
    if TOTAL in steps or moments.extremes is None:
        return
    given = with_given_extremes(steps, moments)
    assert given.extremes is not None
    check_identifiers(given, used, layout)
    usual = undone(steps, moments.mean + np.sqrt(moments.squares / np.maximum(moments.count, 1)))
    if fills := codes_among(given.extremes[1], np.where(used, usual, np.inf)):
        doubt("fill_values", _about_fills(fills, fills.rows > 0, layout))


def _about_fills(fills: Fills, plain: Array, layout: Layout) -> str:
    """What to say of the entries that are `plain` codes, and of any customary ones beside them."""
    beside = (fills.total(plain) > 0) & is_customary(fills.values) & (fills.clearances > np.abs(fills.values) / 4)
    values = np.unique(fills.values[plain | beside])[:MOST_LISTED]
    codes = [_as_typed(value) for value in values]
    columns = np.unique(fills.columns[plain])
    names = listing(layout.name_of(int(column)) for column in columns[: MOST_LISTED + 1])
    found = f"The value {codes[0]} looks like a fill value"
    given = codes[0]
    if len(codes) > 1:
        found = f"Each of the values {', '.join(codes)} looks like a fill value"
        given = f"[{', '.join(codes)}]"
    flags = " ".join(f"--missing-value={code}" for code in codes)
    return (
        f"{found}, but nothing declares it, so it would count as data in {len(columns)} feature(s): {names}. If it "
        f"marks gaps, use open_data(..., missing_value={given}) ({flags}), or replace it with NaN."
    )


def _as_typed(value: float) -> str:
    """A code in the fewest digits that give it back, in float32 if that holds it."""
    with np.errstate(over="ignore"):
        short = np.float32(value)
    is_short = float(short) == value and not (float(value).is_integer() and abs(value) < HUGE)
    return str(short if is_short else value).removesuffix(".0")


def check_not_a_matrix(table: Table, moments: Moments) -> None:
    """Stop if the rows are a covariance or correlation matrix. Only a square input is read again to tell."""
    size, width = table.matrix.shape
    if size != width or not 3 <= width <= LARGEST_MATRIX or "matrix_as_rows" in trusted():
        return
    if moments.extremes is None or (moments.extremes[1] <= 0).any():
        return
    probe = np.random.default_rng(0).uniform(1, 2, width)
    sums = reduce_rows(table, partial(_both_ways, probe), map_needs(width, 1), "symmetry")
    across, down, sizes, diagonal = sums.terms
    symmetric = (np.abs(across - down) <= 1e-6 * sizes).all()
    one_triangle = np.array_equal(np.sort(moments.holes), np.arange(width)) and (diagonal == 1).all()
    if not ((symmetric or one_triangle) and (diagonal > 0).all() and (sizes > diagonal * probe).any()):
        return
    if (moments.extremes[1] > np.sqrt(diagonal * diagonal.max()) * (1 + 1e-6)).any():
        return
    text = (
        f"The input looks like a {'correlation' if np.allclose(diagonal, 1) else 'covariance'} matrix, whose {size} "
        "rows would be taken for samples. Fit Summary.from_covariance(matrix, n_samples) (--n-samples N), with both "
        "triangles filled in."
    )
    doubt("matrix_as_rows", text)


def _both_ways(probe: Array, panel: Panel) -> Sums:
    """The kernel of X v, X'v, |X| v and the diagonal of a square X. Gaps count as zero."""
    values = np.nan_to_num(panel.values.astype(float))
    across, sizes, diagonal = np.zeros((3, len(probe)))
    across[panel.index] = values @ probe
    sizes[panel.index] = np.abs(values) @ probe
    diagonal[panel.index] = values[np.arange(len(values)), panel.index]
    return Sums((across, probe[panel.index] @ values, sizes, diagonal))


def check_absent(model: Any, table: Table, layout: Layout, needed: Array) -> None:
    """Warn of features that a table matched to `layout` lacks, or refuse it if the model takes no row with a gap."""
    order = table.matrix.order
    if order is None or not (order == GAP).any():
        return
    absent = layout.feature_index(np.flatnonzero(order == GAP))
    text = about_absent(absent, needed.sum(), type(model).__name__, summed=TOTAL in layout.preprocess)
    if model.missing in ("raise", "drop_rows", "drop_features"):
        raise ValueError(f"{text} With missing={model.missing!r} they cannot be gaps.")
    warnings.warn(f"{text} They are taken as gaps.", stacklevel=4)


def check_scale_of_rows(model: Any, table: Table) -> None:
    """Stop if a model of a published matrix is given rows, unless they are in memory and plainly on its scale."""
    assumes = model._assumes()
    if not assumes or "raw_rows" in trusted():
        return
    if table.matrix.in_memory and table.matrix.shape[0] >= FEWEST_ROWS:
        moments = reduce_rows(table, Survey(None), Marginals.needs(table.matrix.shape), "moments")
        deviation = input_deviation(model)
        count = np.maximum(moments.count, 1)
        slack = np.minimum(4 / np.sqrt(count), 0.3) * deviation
        off = np.abs(moments.mean) > slack
        if assumes == "standardized":
            off |= np.abs(np.sqrt(moments.squares / count) - deviation) > slack
        if not off[moments.seen].any():
            return
    doubt("raw_rows", ASSUMPTIONS[assumes])


@dataclass(frozen=True, eq=False)
class FillCheck:
    """A check of new rows for customary codes, given the training rows' `mean` and `deviation` in input units.

    Any other wild value passes, since a model may be there to find it. `size` is the number of new rows, or NaN.
    """

    layout: Layout
    mean: Array
    deviation: Array
    size: float

    def __call__(self, panel: AnyPanel) -> None:
        panel = panel.weighted()
        if steps := self.layout.preprocess:
            usual = undone(steps, self.mean + LEAST_DEVIATIONS * self.deviation)
            if codes := codes_among(given_extremes(steps, *find_fills(panel))[1], usual):
                raise DoubtError("fill_values", _about_fills(codes, codes.rows > 0, self.layout))
            return
        fills, extremes = find_fills(panel, only_customary=True)
        if fills is not None:
            fills, extremes = fills.apart_from(extremes)
        if fills is None or not (customary := is_customary(fills.values)).any():
            return
        fills = fills.take(customary)
        mean = self.mean[fills.columns]
        deviation = self.deviation[fills.columns]
        low, high = extremes[:, fills.columns]
        rows = len(panel.index) - fills.total(fills.rows)
        # Few rows tell little of the range, and nothing of the tail but what Chebyshev's inequality does.
        few = rows < FEWEST_ROWS
        guessed = mean + 2 * np.multiply.outer([-1, 1], deviation)
        low = np.where(few, np.fmin(low, np.floor(guessed[0])), low)
        high = np.where(few, np.fmax(high, np.ceil(guessed[1])), high)
        clearances = np.maximum(np.maximum(low - fills.values, fills.values - high), 0)
        fills = Fills(fills.columns, fills.values, fills.rows, fills.weights, clearances)
        others = Others(np.maximum(rows, FEWEST_ROWS), mean, deviation, low, high, np.where(few, 2, 1))
        plain = fills.plain(others, len(self.mean) * np.fmax(self.size / len(panel.index), 1))
        plain |= is_unmistakable(fills.values) & (clearances > 100 * deviation + high - low)
        plain &= ~np.isnan(mean)
        if plain.any():
            raise DoubtError("fill_values", _about_fills(fills, plain, self.layout))


def input_deviation(model: Any) -> Array:
    """The deviation of each feature of the training rows, in input units; NaN if it is masked."""
    return np.sqrt(model.feature_variance_) * model._input_units()


def usual_level(model: Any) -> Array:
    """A typical raw value of each feature: its mean, with the first row of any climatology and trend."""
    level = model.mean_
    for removed in (model.climatology_, model.trend_):
        if removed is not None:
            level = level + removed[0]
    return level


def fill_check(model: Any, table: Table) -> FillCheck | None:
    """The check of a table that a model is given, or None if the doubt is settled or no code would show."""
    if "fill_values" in trusted() or TOTAL in model.layout_.preprocess:
        return None
    deviation = input_deviation(model)
    if model.climatology_ is not None:  # the rows are checked before it is removed
        spread = np.fmax.reduce(model.climatology_) - np.fmin.reduce(model.climatology_)
        deviation = np.hypot(deviation, spread / 2)
    return FillCheck(model.layout_, usual_level(model), deviation, table.matrix.shape[0])
