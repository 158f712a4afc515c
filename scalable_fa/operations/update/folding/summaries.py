"""From rows to a `Summary` that can join the model's, and what the user should be told of those rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary
from scalable_fa.models.core.fit import naming_features
from scalable_fa.models.linear import Batch
from scalable_fa.operations.update.folding.gaps import Filling
from scalable_fa.operations.update.folding.rows import WeightedRows
from scalable_fa.solvers.plan.route import Route, Shape

FILLED_UNDER = ("marginalize", "drop_features")  # the policies under which a gap in a model's feature is filled
FILL_OR_DROP = 'Use missing="marginalize", which fills gaps from the model, or "drop_rows" (--missing).'


@dataclass
class Summarizer:
    """Summarises one set of rows after another. Gaps are filled under `guide`, a fitted model, if there is one.

    Attributes
    ----------
    filled : whether any gap has been
    seen : which features have had a value
    """

    estimator: Any
    guide: Any = None
    filled: bool = False
    seen: Array | None = None
    notes: list[Note] = field(default_factory=list)

    def __call__(
        self, rows: WeightedRows, earlier: Summary | None, route_for: Callable[[Shape], Route] | None = None
    ) -> Batch:
        """Read rows that are to join an `earlier` summary. `route_for` is given for a state that is truncated."""
        weights = rows.sample_weight
        batch = self.estimator._summarize_batch(rows.table, weights, earlier, route_for, sampled=route_for is None)
        moments = batch.summary.moments
        self.seen = moments.seen if self.seen is None else self.seen | moments.seen
        self.notes += [note for note in batch.notes if note not in self.notes]
        if self.estimator.missing == "mean" and not batch.summary.is_polychoric:
            layout = (earlier or batch.summary).layout
            with naming_features(layout):
                used = np.flatnonzero(self.estimator._treatment(layout).weights)
                moments.refuse_gaps('update with missing="mean"', used, FILL_OR_DROP)
        if self.guide is None or self.estimator.missing not in FILLED_UNDER or batch.summary.is_polychoric:
            return batch
        gaps = bool(moments.holes[~np.isnan(self.guide.mean_)].any())
        if not (gaps or self._unwatched(moments.seen).any()):
            return batch
        filling, table = Filling.of(self.guide, rows.table, weights)
        filled = replace(table, matrix=replace(table.matrix, edit=filling))
        summary = self.estimator._summarize_batch(filled, weights, earlier or batch.summary, route_for).summary
        if gaps and summary.moments.size:
            summary = filling.with_uncertainty(summary, table, self.guide, diagonal=route_for is not None)
            self.filled = True
        summary = replace(summary, moments=replace(summary.moments, out_of_range=moments.out_of_range))
        return replace(batch, summary=summary, passes=batch.passes + 2)

    def needs_guide(self, moments: Moments) -> bool:
        """Whether the first rows of a state have gaps that only a fit to those rows can fill."""
        by_pairs = moments.tables is not None
        return self.estimator.missing == "marginalize" and not by_pairs and bool(moments.holes[moments.count > 0].any())

    def _unwatched(self, seen: Array) -> Array:
        """The features that have values, and that the guide lacks only because it has seen none."""
        return (
            seen
            & np.isnan(self.guide.mean_)
            & (self.guide.feature_weights_ > 0)
            & (self.guide.missing == "marginalize")
        )

    def findings(self) -> list[Note]:
        """The notes on the rows' store, and on features that have fallen silent or have just begun."""
        if self.guide is None or self.seen is None:
            return self.notes
        remedy = "they are filled from the others" if self.estimator.missing in FILLED_UNDER else "no row was used"
        texts = {
            f"The new rows have no value of {{}}, so {remedy}.": ~self.seen & ~np.isnan(self.guide.mean_),
            "The model has never seen {}, of which the new rows have values. To take them in and watch them, pass "
            "--rebuild.": self._unwatched(self.seen),
        }
        return [*self.notes, *(Note(text.format(self._named(which))) for text, which in texts.items() if which.any())]

    def _named(self, which: Array) -> str:
        columns = np.flatnonzero(which)
        names = ", ".join(repr(self.guide.layout_.name_of(column)) for column in columns[:5])
        return names if len(columns) <= 5 else f"{len(columns):,} features, such as {names}"
