"""The climatology and trend of two fields whose times differ: by a lag, by their stamps or by their calendars.

One regression cannot serve both, so each field gets its own in a pass before the fit, and is then read as anomalies.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.baseline import Baseline, Design
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.rows.preprocessing import TOTAL, Place, Preprocessing, row_totals
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import Source
from scalable_fa.data.layout import Layout
from scalable_fa.data.pairs import FIELD_NAMES
from scalable_fa.data.table import Table
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.chunks import dense
from scalable_fa.engine.matrix import Box, Part
from scalable_fa.engine.transpose import row_weights
from scalable_fa.models.core import anomalies, doubts
from scalable_fa.models.core.fit import Input
from scalable_fa.models.core.rowwise import map_rows
from scalable_fa.models.paired.fit import PosedPair
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Marginals
from scalable_fa.solvers.plan.em_costs import map_needs
from scalable_fa.solvers.routes import for_anomalies
from scalable_fa.solvers.two_fields.anomalies import FirstPassOfAnomalies


def designs_of(model: Any, *tables: Table) -> tuple[Design, ...]:
    """What each field is regressed on, by its own labels. There are none without a climatology or a trend."""
    designs = []
    for name, table in zip(FIELD_NAMES, tables, strict=True):
        try:
            designs.append(anomalies.design_for(model, table))
        except ValueError as error:
            raise ValueError(f"In {name}: {error}") from None
    return tuple(design for design in designs if design is not None)


def are_alike(designs: tuple[Design, ...]) -> bool:
    """Whether both fields have one design, so that the first pass of the fit can find both baselines."""
    if not designs:
        return False
    ours, theirs = designs
    rows = np.arange(math.prod(ours.shape))
    our_terms, our_groups = ours.at(rows)
    their_terms, their_groups = theirs.at(rows)
    if ours.scheme.groups != theirs.scheme.groups or (our_groups != their_groups).any():
        return False
    others = vars(ours).keys() - {"scheme", "groups", "times", "origin", "span"}
    if not all(np.array_equal(vars(ours)[name], vars(theirs)[name]) for name in others):
        return False
    same_clock = ours.scheme.unit == theirs.scheme.unit and np.isclose(ours.origin, theirs.origin, 0, 1e-9)
    return not ours.n_terms or bool(same_clock and np.allclose(our_terms, their_terms, 0, 1e-9))


def removed(posed: PosedPair, progress: Checkpoint) -> tuple[PosedPair, Checkpoint]:
    """The fit of the fields' anomalies from their own designs, if they have such, and the checkpoint to go on with."""
    if not posed.designs:
        return posed, progress
    times = np.concatenate([np.r_[design.groups.ravel(), design.times.ravel()] for design in posed.designs])
    progress = progress.scoped(f"anomalies-{zlib.crc32(times.tobytes()):08x}")  # work at other times is of no use
    joined = posed.data.table
    joined.watch.start(joined.matrix)
    firsts = []
    parts: list[Part] = []
    spent = 0
    for name, field, table, design in zip(FIELD_NAMES, posed.fields, posed.tables, posed.designs, strict=True):
        matrix = replace(table.matrix, weights=joined.matrix.weights)
        data = Input(replace(table, matrix=matrix), posed.data.passes_spent)
        treatment = replace(field._treatment(table.layout), design=design, missing="marginalize")
        route = for_anomalies(Marginals.route(data.shape), data.shape, design)
        with data.passes([route], saving=nullcontext(progress.scoped(name))) as passes:
            first = FirstPass.of_rows(passes, treatment)
        doubts.check_values(first.raw, treatment.weights > 0, table.layout)
        firsts.append(first)
        totals = _totals(data.table)
        parts += _parts_of_anomalies(data.table, first, totals)
        spent = max(spent, passes.count + (totals is not None))
    joined = replace(joined, matrix=replace(joined.matrix, parts=tuple(parts), preprocess=()))
    return replace(posed, data=Input(joined, spent), removed=tuple(firsts)), progress


def notes(first: FirstPass, layouts: tuple[Layout, Layout]) -> list[Note]:
    """What the user should know about each field's own climatology and trend."""
    fields = first.fields if isinstance(first, FirstPassOfAnomalies) else ()
    found = []
    for name, field, layout in zip(FIELD_NAMES, fields, layouts, strict=False):
        assert field.removal is not None
        for note in field.removal.notes(field.features.present):
            found.append(Note(f"In {name}: {note.worded(layout.name_of)}"))
    return found


def _totals(table: Table) -> Array | None:
    """The total of each row, if a step needs them. A box of one part cannot tell them, so they take a pass."""
    if TOTAL not in table.layout.preprocess:
        return None
    matrix = replace(table.matrix, preprocess=(table.matrix.preprocess[0].before_total(),))
    needs = map_needs(table.layout.width, 1)
    return map_rows(replace(table, matrix=matrix, lazy=False), _summed, (), needs, np.float64).ravel()


def _summed(panel: Panel) -> Array:
    return row_totals(panel.values)


def _parts_of_anomalies(table: Table, first: FirstPass, totals: Array | None) -> list[Part]:
    """A table's parts, which are preprocessed and lose the baseline that a first pass found as they are read."""
    baseline = first.baseline
    assert baseline is not None
    flat = np.zeros(table.layout.width, bool)
    flat[np.setdiff1d(first.features.present, first.features.varying)] = True
    parts = []
    for part, (_, span) in zip(table.matrix.parts, table.layout.spans(), strict=True):
        own = replace(baseline, coefficients=baseline.coefficients[:, span])
        axes = (part.sample_axes, part.feature_axes)
        subtraction = _Subtraction(own, flat[span], part.source.shape, *axes, table.matrix.dtype)
        for field in table.matrix.preprocess:
            weights = row_weights(table.matrix)
            subtraction = replace(subtraction, field=field, first=span.start, weights=weights, totals=totals)
        if part.is_graph:
            meta = np.empty((0,) * part.source.ndim, subtraction.dtype)
            source = part.source.map_blocks(subtraction.of_block, meta=meta)
        else:
            source = _Anomalies(part.source, subtraction)
        parts.append(replace(part, source=source, in_memory=False))
    return parts


@dataclass(frozen=True)
class _Subtraction:
    """Taking a baseline from any box of an array. Features that are `flat` have anomalies of exactly zero.

    Any steps of its `field`, of which it has the columns from `first` on, come before that.
    """

    baseline: Baseline
    flat: Array
    shape: tuple[int, ...]
    sample_axes: tuple[int, ...]
    feature_axes: tuple[int, ...]
    dtype: np.dtype
    field: Preprocessing | None = None
    first: int = 0
    weights: Array | None = None
    totals: Array | None = None

    def __call__(self, values: Any, box: Box) -> Array:
        rows = self._numbers(box, self.sample_axes)
        columns = self._numbers(box, self.feature_axes)
        axes = (*self.sample_axes, *self.feature_axes)
        arranged = dense(values, self.dtype).transpose(axes)
        panel = Panel(arranged.reshape(len(rows), len(columns)), rows)
        if self.field is not None:
            weights, totals = (None if item is None else item[rows] for item in (self.weights, self.totals))
            panel = Panel(self.field(panel.values, Place(rows, weights, self.first + columns), totals)[0], rows)
        own = replace(self.baseline, coefficients=self.baseline.coefficients[:, columns])
        found = own.remove(panel).values
        found[:, self.flat[columns]] *= 0  # which keeps their gaps
        return found.reshape(arranged.shape).transpose(np.argsort(axes))

    def of_block(self, values: Any, block_info: Any) -> Array:
        """The same for a chunk of a Dask array."""
        return self(values, tuple(slice(*ends) for ends in block_info[0]["array-location"]))

    def _numbers(self, box: Box, axes: tuple[int, ...]) -> Array:
        """The places of a box along some axes, when those are flattened."""
        numbers = np.zeros((), np.int64)
        for axis in axes:
            numbers = numbers[..., None] * self.shape[axis] + np.arange(box[axis].start, box[axis].stop)
        return numbers.ravel()


class _Anomalies(Source):
    """The anomalies of a `raw` source, in its chunks."""

    def __init__(self, raw: Any, subtraction: _Subtraction) -> None:
        self.raw = raw
        self.subtraction = subtraction
        self.shape = raw.shape
        self.dtype = subtraction.dtype
        self.chunks = getattr(raw, "chunks", None)
        self.restarts = getattr(raw, "restarts", None)

    def read(self, box: Box) -> Array:
        return self.subtraction(self.raw[box], box)

    def inner(self) -> Sequence[Source]:
        return [self.raw] if isinstance(self.raw, Source) else []
