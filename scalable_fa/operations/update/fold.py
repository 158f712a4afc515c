"""Folding rows into a model: exactly, or for data that is too wide for that, into its leading directions."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from sklearn.base import clone

from scalable_fa.algebra.moments.features import Features
from scalable_fa.algebra.moments.scatter import Gram, Root, truncated
from scalable_fa.data.summary import Summary
from scalable_fa.engine.budget.resources import Resources, give_back_memory
from scalable_fa.models.core.fit import naming_features
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.mixins.calibration import Learnt
from scalable_fa.operations.update.source import Growth
from scalable_fa.solvers.components import is_integer
from scalable_fa.solvers.first_pass.findings import TooFewRowsError
from scalable_fa.solvers.plan.choice import Setting, choose
from scalable_fa.solvers.routes import batch_route, slice_route

RANK_A_COMPONENT = 8
SLICE_BYTES = 2**25
CUT_EVERY = 128  # rows
LEAST_WEIGHT = 1e-100  # of the oldest rows, whose squares must not vanish


@dataclass(frozen=True)
class Folding:
    """How rows join a model. The fields are the arguments of `update`, and the input."""

    estimator: Any
    growth: Growth
    keep_rank: int | None
    half_life: float | None

    def fitted(self, earlier: Summary | None, start: int, stop: int, learnt: Learnt | None = None) -> tuple[Any, bool]:
        """The model of an earlier summary and the rows from `start` to `stop`, and whether it is approximate.

        It is not fitted if the rows are too few. It carries on what the earlier model had `learnt` from held-out rows.
        """
        model = clone(self.estimator)
        if earlier is not None and self.half_life is not None:
            earlier = earlier.reweighted(max(0.5 ** ((stop - start) / self.half_life), LEAST_WEIGHT))
        rank = self._rank(earlier, start, stop)
        if rank is None:
            model.summary_ = earlier
            model._held_out = learnt or Learnt()
            return model.partial_fit(
                self.growth.judged(start, stop), sample_weight=self._weights(start, stop, stop)
            ), False
        try:
            if earlier is not None:
                model.fit(self._truncated(earlier, start, stop, rank))
                model._held_out = learnt or Learnt()
                return model, True
            model.fit(self.growth.judged(start, stop), sample_weight=self._weights(start, stop, stop))
            summary = self._truncated(None, start, stop, rank)
            with naming_features(summary.layout):
                model._first_pass_of(summary, growing=True)  # for its refusal of gaps
        except TooFewRowsError:
            return model, False
        model.summary_ = summary
        return model, False

    def _weights(self, start: int, stop: int, end: int) -> Any:
        """Those of some rows, when the newest is the one before `end`."""
        if self.half_life is None:
            return None
        weights = np.maximum(0.5 ** ((end - 1 - np.arange(start, stop)) / self.half_life), LEAST_WEIGHT)
        return weights if self.growth.table.labels is None else xr.DataArray(weights, dims=[self.growth.dim])

    def _rank(self, earlier: Summary | None, start: int, stop: int) -> int | None:
        """The directions to keep, or None for all of them. A state stays of the kind that it began as."""
        wanted = self.keep_rank is not None or (earlier.is_truncated if earlier else not self._fits_whole(start, stop))
        count = self.estimator.n_components
        if not wanted or (self.keep_rank is None and isinstance(self.estimator, FactorAnalysis)):
            return None
        if not is_integer(count):
            raise ValueError(
                f"The state of this update keeps only the leading directions, so n_components={count!r} has no "
                "spectrum to choose from. Ask for an integer."
            )
        return self.keep_rank or RANK_A_COMPONENT * int(count)

    def _fits_whole(self, start: int, stop: int) -> bool:
        matrix = self.growth.judged(start, stop).matrix
        try:
            choose([batch_route(self.estimator._summary_form, matrix.shape)], Setting(matrix, Resources.find()))
        except MemoryError:
            return False
        return True

    def _truncated(self, summary: Summary | None, start: int, stop: int, rank: int) -> Summary:
        """Add the rows a slice at a time, and cut the summary whenever it has gained `CUT_EVERY` of them."""
        size, width = self.growth.table.matrix.shape
        rows_a_step = size // self.growth.length
        step = max(1, min(SLICE_BYTES // (8 * width), 4 * CUT_EVERY) // rows_a_step)
        route_for = partial(slice_route, rank=rank)
        doubts: set[str] = set()
        for first in range(start, stop, step):
            last = min(first + step, stop)
            give_back_memory()
            rows = self.growth.judged(first, last)
            batch = self.estimator._summarize_batch(rows, self._weights(first, last, stop), summary, route_for)
            doubts.update(note.text for note in batch.notes)
            summary = batch.summary if summary is None else summary + batch.summary
            del batch
            if last == stop or not summary.is_truncated or len(summary.moments.exact_scatter.matrix) > rank + CUT_EVERY:
                summary = self._cut(summary, rank)
        for text in sorted(doubts):
            warnings.warn(text, stacklevel=2)
        give_back_memory()
        assert summary is not None
        return summary

    def _cut(self, summary: Summary, rank: int) -> Summary:
        """A summary with only the directions that are strongest in the model's own units."""
        moments = summary.regressed.moments if summary.regressed else summary.moments
        if not moments.size:
            return summary
        treatment = self.estimator._treatment(summary.layout)
        features = Features.of(summary.moments, treatment.weights, treatment.groups, treatment.missing, center=True)
        gain = np.zeros(summary.layout.width)
        gain[features.present] = features.gain[features.present]
        moments = replace(moments, scatter=truncated(_as_root(moments.exact_scatter), rank, gain))
        if summary.regressed is None:
            return replace(summary, moments=moments)
        regressed = replace(summary.regressed, moments=moments)
        return replace(summary, moments=regressed.raw(), regressed=regressed)


def _as_root(scatter: Gram | Root) -> Root:
    """A root of any scatter. A model that an update starts from may hold the matrix itself."""
    if isinstance(scatter, Root):
        return scatter
    deviation = np.sqrt(np.where(scatter.matrix.diagonal() > 0, scatter.matrix.diagonal(), 1))
    values, vectors = np.linalg.eigh(scatter.matrix / np.outer(deviation, deviation))
    real = values > 1e-13 * values[-1]
    return Root(np.sqrt(values[real, None]) * vectors.T[real] * deviation)
