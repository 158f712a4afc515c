"""A state that keeps only the leading directions of wide data, and an estimate of what that costs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.features import Features
from scalable_fa.algebra.moments.scatter import TILE_COLUMNS, as_root, truncated
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary
from scalable_fa.engine.budget import BASELINE
from scalable_fa.engine.budget.resources import Resources, give_back_memory
from scalable_fa.operations.update.folding.rows import WeightedRows
from scalable_fa.operations.update.folding.summaries import Summarizer
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.routes import slice_route

RANK_A_COMPONENT = 8
SLICE_BYTES = 2**25
CUT_EVERY = 128  # rows
SKETCH_MARGIN = 2.5  # an estimate from 16 mixtures is under 0.4 of the truth in one case of sixty
TOLERANCE = 0.005  # of a component's variance


@dataclass(frozen=True)
class Truncation:
    """Summarises rows a slice at a time, and keeps `rank` directions."""

    summarize: Summarizer
    rank: int

    def built(self, rows: WeightedRows, exact: Any) -> tuple[Summary, float]:
        """The summary of rows, given the `exact` model of them, and the largest eigenvalue of what it lacks.

        A first pass finds the strongest directions. A second keeps the product with half of them whole, so that the
        summary has the model's components exactly, and those that may yet overtake them.
        """
        summary, discarded = self.added(None, rows, _directions(exact))
        if discarded and self.rank // 2 > exact.n_components_:
            protected = Kept.of(exact, summary).leading(self.rank // 2)
            del summary
            summary, _ = self.added(None, rows, protected)
        return summary, min(discarded, Kept.of(exact, summary).least(self.rank))

    def added(
        self, summary: Summary | None, rows: WeightedRows, protected: Array | None = None
    ) -> tuple[Summary, float]:
        """The summary with more rows, and the sum of the largest eigenvalues that were cut off."""
        width = rows.opened.table.layout.width
        room = (Resources.find(local=True).memory - BASELINE) // (FLOAT * width)  # in rows
        length = max(1, min(SLICE_BYTES // (FLOAT * width), 4 * CUT_EVERY, room // 16) // rows.opened.samples_a_row)
        most = min(self.rank + CUT_EVERY, room // 4)
        route_for = partial(slice_route, rank=self.rank)
        discarded = 0.0
        for number, some in enumerate(rows.slices(length), 1):
            give_back_memory()
            more = self.summarize(some, summary, route_for).summary
            summary = more if summary is None else summary + more
            del more
            if not summary.moments.size:
                continue
            is_full = len(summary.moments.exact_scatter.matrix) > most
            if is_full or not summary.is_truncated or number * length >= len(rows):
                summary, cut_off = self._cut(summary, protected)
                discarded += cut_off
        give_back_memory()
        assert summary is not None
        return summary, discarded

    def _cut(self, summary: Summary, protected: Array | None) -> tuple[Summary, float]:
        """A summary with only the directions that are strongest in the model's own units."""
        moments = summary.regressed.moments if summary.regressed else summary.moments
        treatment = self.summarize.estimator._treatment(summary.layout)
        features = Features.of(summary.moments, treatment.weights, treatment.groups, treatment.missing, center=True)
        gain = np.zeros(summary.layout.width)
        gain[features.present] = features.gain[features.present]
        if protected is not None:  # the units are those of the finished fit, and not of the rows so far
            gain = np.nan_to_num(self.summarize.guide.feature_weights_ / self.summarize.guide.scale_)
        scatter, cut_off = truncated(as_root(moments.exact_scatter), self.rank, gain, moments.size, protected)
        moments = replace(moments, scatter=scatter)
        if summary.regressed is None:
            return replace(summary, moments=moments), cut_off
        regressed = replace(summary.regressed, moments=moments)
        return replace(summary, moments=regressed.raw(), regressed=regressed), cut_off


@dataclass(frozen=True)
class Kept:
    """The directions that a summary keeps, in a model's units.

    They span the rows of `root` times `gain`, whose inner products have these eigenpairs, the largest first.
    """

    root: Array
    sketch: Array | None
    gain: Array
    values: Array
    vectors: Array

    @classmethod
    def of(cls, model: Any, summary: Summary) -> Kept:
        """Those of the anomalies, if the model is of those."""
        scatter = as_root(model._first_pass_of(summary, growing=True).moments.exact_scatter)
        root = scatter.matrix
        gain = np.nan_to_num(model.feature_weights_ / model.scale_)
        inner = np.zeros((len(root), len(root)))
        for tile in _tiles(len(gain)):
            scaled = root[:, tile] * gain[tile]
            inner += scaled @ scaled.T
        values, vectors = np.linalg.eigh(inner)
        real = np.flatnonzero(values > 1e-10 * values[-1])[::-1]
        return cls(root, getattr(scatter, "sketch", None), gain, values[real], vectors[:, real])

    def least(self, count: int) -> float:
        """The least of so many leading eigenvalues, or 0 if there are fewer."""
        return float(self.values[count - 1]) if count <= len(self.values) else 0.0

    def leading(self, count: int) -> Array:
        """So many leading directions (count, D), of unit length."""
        mixing = (self.vectors[:, :count] / np.sqrt(self.values[:count])).T
        return np.hstack(
            [mixing @ self.root[:, tile] * self.gain[tile] for tile in _tiles(len(self.gain))], dtype=self.root.dtype
        )

    def error(self, count: int, discarded: float) -> float:
        """The largest share by which one of so many leading eigenvalues may be low.

        The scatter is what is kept plus a part E, of which no eigenvalue is above `discarded`. An eigenvalue l with the
        vector v lacks v'Ev to first order, and up to l / (l - discarded) times that in all.
        """
        least = self.least(count)
        if self.sketch is None or not discarded:
            return 0.0
        if least <= discarded:  # a direction that was never kept could be among them
            return np.inf
        tiles = _tiles(len(self.gain))
        products = sum((self.sketch[:, tile] * self.gain[tile] ** 2) @ self.root[:, tile].T for tile in tiles)
        lacking = ((products @ self.vectors) ** 2).sum(axis=0) / self.values
        lacking[:count] *= SKETCH_MARGIN * least / (least - discarded)
        return float((np.sort(self.values + lacking)[::-1] / self.values)[:count].max() - 1)


def _directions(model: Any) -> Array:
    """An orthonormal basis (L, D) of a model's components."""
    return np.linalg.qr(np.nan_to_num(model.components_).T.astype(float))[0].T


def _tiles(width: int) -> list[slice]:
    return [slice(start, start + TILE_COLUMNS) for start in range(0, width, TILE_COLUMNS)]
