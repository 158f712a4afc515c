"""The steps of a fit to two fields: joining them, leaving out rows that one lacks, and parting the solution."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from scalable_fa.algebra.moments.by_columns import ByFeature
from scalable_fa.algebra.moments.features import Treatment, safe_divide
from scalable_fa.algebra.moments.moments import NoCompleteRowError
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.spectrum import canonical_signs
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.objects import as_part
from scalable_fa.data.layout import Layout
from scalable_fa.data.pairs import pair_samples, side_by_side
from scalable_fa.data.table import Table
from scalable_fa.data.time.seasons import period_of
from scalable_fa.data.weights import with_sample_weight
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.transpose import row_weights
from scalable_fa.models.core import anomalies, doubts, fit
from scalable_fa.models.core.fit import Fitted, Input, Posed
from scalable_fa.models.paired.field import PairedField
from scalable_fa.models.results.quantities import arrays
from scalable_fa.solvers.first_pass.findings import FirstPass, TooFewRowsError
from scalable_fa.solvers.first_pass.forms import Marginals
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.plan.route import Route
from scalable_fa.solvers.problem import Solution
from scalable_fa.solvers.routes import for_mean_filling
from scalable_fa.solvers.two_fields.anomalies import FirstPassOfAnomalies
from scalable_fa.solvers.two_fields.modes import Modes
from scalable_fa.solvers.two_fields.problem import CrossProblem

Solved: TypeAlias = tuple[Solution[Any], list[Note], int]

FEW_ROWS = 0.05  # the share of the rows that missing="auto" drops for their gaps, before it tries to keep them
FEW_GAPS = 0.1  # the share of a field's values that it fills with means


@dataclass(frozen=True)
class PosedPair(Posed):
    """A fit to two fields side by side.

    Attributes
    ----------
    fields, tables : the unfitted model and the paired samples of each
    designs : of each field's climatology and trend, if they differ. One that both share is in the `treatment`.
    timing : what a prediction needs to know of the times, from `prediction.timing_of`
    removed : each field's own first pass, once `data` holds the anomalies from its design
    """

    fields: tuple[PairedField, PairedField]
    tables: tuple[Table, Table]
    designs: tuple[Design, ...]
    timing: dict[str, Any]
    problem: CrossProblem
    removed: tuple[FirstPass, ...] = ()

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        """The layout of each field."""
        return self.tables[0].layout, self.tables[1].layout

    def with_policy(self, missing: str) -> PosedPair:
        """A fit that was posed to drop rows with gaps, with another policy for them."""
        routes = [for_mean_filling(route) if missing == "mean" else route for route in self.routes]
        return replace(self, routes=routes, treatment=replace(self.treatment, missing=missing))


class _TooManyDroppedError(Exception):
    """Dropping the rows with gaps would lose more than `FEW_ROWS`. The arguments are the share lost, and the passes."""


def solved_with_best_policy(posed: PosedPair, progress: Checkpoint, random_state: Any) -> Solved:
    """`solved` under missing="auto": rows with gaps are dropped if they are few, and else few gaps count as means."""
    try:
        return solved(posed, progress, random_state, most_dropped=FEW_ROWS)
    except _TooManyDroppedError as error:
        dropped, spent = error.args
    filling = replace(posed.with_policy("mean"), data=Input(posed.data.table, spent))
    solution, notes, spent = solved(filling, progress.scoped("filled"), random_state)
    observed = solution.first.observed
    present = solution.first.features.present
    fields = np.split(observed.holes[present], [np.searchsorted(present, posed.layouts[0].width)])
    gaps = max(holes.mean() for holes in fields) / observed.size
    if gaps <= FEW_GAPS:
        return solution, notes, spent
    if dropped > 0.5:
        raise ValueError(
            f"One field lacks {gaps:.0%} of its values, and {dropped:.0%} of the samples have a gap. Dropping those "
            "would lose most of the data, and filling the gaps with means would shrink the covariances. Fill them "
            'first, as PPCA.impute does, or choose missing="drop_features", "drop_rows" or "mean" (--missing).'
        )
    return solved(replace(posed, data=Input(posed.data.table, spent)), progress.scoped("shared"), random_state)


def solved(posed: PosedPair, progress: Checkpoint, random_state: Any, most_dropped: float = 1.0) -> Solved:
    """The solution, notes on the rows that were left out, and the passes that it took.

    "drop_rows" leaves out a row that is empty in one field by itself. The other policies need a pass to find them.
    """
    data = posed.data
    split = posed.layouts[0].width
    if posed.treatment.missing != "drop_features":
        with data.passes(posed.routes, random_state, nullcontext(progress)) as passes:
            first = _first_pass(posed, passes, most_dropped)
            if not may_have_lone_rows(first, split):
                return posed.problem.solve(first, passes), gap_notes(first, 0), passes.count
        data = Input(data.table, passes.count)
        del first
    progress = progress.scoped("shared")
    data, lone = without_lone_rows(data, posed.treatment, split, nullcontext(progress))
    with data.passes(posed.routes, random_state, nullcontext(progress)) as passes:
        first = _first_pass(posed, passes, most_dropped)
        return posed.problem.solve(first, passes), gap_notes(first, lone), passes.count


def _first_pass(posed: PosedPair, passes: Passes, most_dropped: float) -> FirstPass:
    """A checked first pass, in which at most a share of the rows may be dropped for their gaps."""
    try:
        first = FirstPass.of_rows(passes, posed.treatment)
    except (NoCompleteRowError, TooFewRowsError):
        if most_dropped < 1:
            raise _TooManyDroppedError(1.0, passes.count) from None
        raise
    dropped = first.moments.dropped / (first.moments.dropped + first.moments.size)
    if dropped > most_dropped:
        raise _TooManyDroppedError(dropped, passes.count)
    if posed.removed:
        return FirstPassOfAnomalies.of(first, posed.removed)
    check_values(first, posed.layouts)
    return first


def paired_tables(first: Table, second: Table, sample_weight: Any, lag: int) -> tuple[Table, Table]:
    """Both fields' shared samples. Weights go by label, or else lie along the first field's samples."""
    first = first.with_sizes()
    if not hasattr(sample_weight, "coords") and np.size(sample_weight) == first.matrix.shape[0]:
        return pair_samples(with_sample_weight(first, sample_weight), second, lag)
    first, second = pair_samples(first, second, lag)
    weights = with_sample_weight(side_by_side(first, second), sample_weight).matrix.weights
    return replace(first, matrix=replace(first.matrix, weights=weights)), second


def joined_treatment(first: Treatment, second: Treatment) -> Treatment:
    """Two fields' treatments as one. A feature that is not scaled is in the group -1."""
    weights = np.r_[first.weights, second.weights]
    if first.groups is None and second.groups is None:
        return replace(first, weights=weights)
    ours = np.full(len(first.weights), -1) if first.groups is None else first.groups
    theirs = np.full(len(second.weights), -1) if second.groups is None else second.groups
    theirs = np.where(theirs < 0, theirs, theirs + max(ours.max(), -1) + 1)
    return replace(first, weights=weights, groups=np.r_[ours, theirs])


def check_values(first: FirstPass, layouts: tuple[Layout, Layout]) -> None:
    """Stop if the first pass shows ids, dates or a code for gaps in either field."""
    moments = replace(first.raw, scatter=None)
    columns = np.split(np.arange(len(moments.mean)), [layouts[0].width])
    for own, layout in zip(columns, layouts, strict=True):
        doubts.check_values(moments.reorder(own), first.treatment.weights[own] > 0, layout)


def may_have_lone_rows(first: FirstPass, split: int) -> bool:
    """Whether some row that was used may be empty in one field, which gives each of its features a gap."""
    present = first.features.present
    holes = np.split(first.observed.holes[present], [np.searchsorted(present, split)])
    return any(len(field) and field.all() for field in holes)


def _lone_rows(used: Array, split: int, panel: Panel) -> ByFeature:
    """The numbers of the rows that have values in only one field."""
    panel = panel.weighted()
    observed = ~np.isnan(panel.values) & used
    return ByFeature((panel.index[observed[:, :split].any(axis=1) != observed[:, split:].any(axis=1)],))


def _same_numbers(saved: ByFeature, fresh: ByFeature) -> bool:
    return np.array_equal(np.sort(np.concatenate(saved.numbers)), np.sort(np.concatenate(fresh.numbers)))


def without_lone_rows(data: Input, treatment: Treatment, split: int, saving: Any) -> tuple[Input, int]:
    """The input with no weight on the rows that are empty in one field, and their number. It takes a pass."""
    route = Route("census", Marginals(), (replace(Marginals.needs(data.shape), compact=False, thin=0),), 1)
    kernel = partial(_lone_rows, treatment.weights > 0, split)
    with data.passes([route], saving=saving) as passes:
        count = partial(passes.blocks.reduce, kernel, route.needs[0], "empty rows")
        lone = np.concatenate(passes.checkpoint.once("lone-rows", count, _same_numbers).numbers)
    if not len(lone):
        return replace(data, passes_spent=passes.count), 0
    matrix = data.table.matrix
    require_memory(data.shape[0] * FLOAT, "Marking the rows that are empty in one field", 'Use missing="drop_rows"')
    given = row_weights(matrix)
    weights = np.ones(data.shape[0]) if given is None else given.copy()
    weights[lone] = 0
    part = as_part(weights.reshape(matrix.sample_shape), "sample_weight", tuple(range(len(matrix.sample_shape))))
    return Input(replace(data.table, matrix=replace(matrix, weights=part)), passes.count), len(lone)


def gap_notes(first: FirstPass, lone_rows: int) -> list[Note]:
    """What the policy for gaps has left out."""
    notes = []
    if lone_rows:
        notes.append(Note(f"{lone_rows:,} sample(s) are empty in one field, and are left out of both."))
    if first.moments.dropped:
        text = (
            f"{first.moments.dropped:,} sample(s) have a gap or are empty in one field, and are left out of both. "
            'To keep those with gaps, use missing="mean" or "drop_features".'
        )
        notes.append(Note(text))
    return notes


def field_attributes(solution: Solution[Modes], layout: Layout, posed: PosedPair) -> list[Fitted]:
    """The fitted attributes of each field, with ddof=1 and in the model's units."""
    halves = posed.layouts
    modes = solution.parameters
    first = solution.first
    columns = solution.scaling.columns
    split = np.searchsorted(columns, halves[0].width)
    spans = (slice(0, split), slice(split, None))
    unbiased = first.moments.weight / (first.moments.weight - 1)
    variances = [(modes.weights[:, span] * modes.covariances[at][:, span]).sum(axis=1) for at, span in enumerate(spans)]
    spreads = np.sqrt(variances)
    correlations = safe_divide(modes.covariances / spreads[..., None], np.sqrt(first.variance(solution.scaling)))
    between = np.minimum(modes.values / spreads.prod(axis=0), 1)
    if any(modes.n_pcs):  # scores of unit variance
        weights = modes.weights / solution.units / np.sqrt(unbiased)
        values = between
        signs = canonical_signs((modes.covariances[0] * solution.units)[:, spans[0]])
    else:  # weights of unit length; all of a field's features have the same units
        weights = modes.weights
        values = modes.values * solution.units[0] * solution.units[-1] * unbiased
        signs = canonical_signs(weights[:, spans[0]])
    widen = partial(first.features.widen, columns=columns)
    correlations = widen(np.clip(correlations, -1, 1) * signs[:, None])
    shared = fit.common_attributes(solution, layout, posed.period) | {
        "components_": widen(weights * signs[:, None]),
        "n_components_": len(values),
        "singular_values_": values,
        "squared_covariance_fraction_": modes.values**2 / modes.total,
        "correlations_": between,
    }
    fields = []
    for at, own in enumerate((slice(0, halves[0].width), slice(halves[0].width, None))):
        fitted = shared | {"homogeneous_": correlations[at], "heterogeneous_": correlations[1 - at]}
        fitted |= {
            name: (values[..., own] if dims[-1] == "feature" else values).copy()
            for name, (dims, values) in arrays(fitted).items()
        }
        period = period_of(posed.tables[at]) or posed.period
        fitted["period_"] = period and [period.first, period.last]
        if isinstance(first, FirstPassOfAnomalies):
            fitted |= anomalies.attributes(first.fields[at], period)
        fields.append(
            fitted | {"layout_": halves[at], "n_features_in_": halves[at].width, "n_pcs_": modes.n_pcs[at] or None}
        )
    return fields
