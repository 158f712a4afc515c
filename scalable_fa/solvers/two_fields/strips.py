"""The sum of the squares of a cross-covariance X'Y that is too large to hold, one strip at a time.

A strip is either some rows of X'Y; or, for wide fields, some rows of XX' and YY', whose inner product is the same sum.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from scalable_fa.algebra.moments.by_columns import ByFeature
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.operator import scaled_rows
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.costs import FLOAT

LARGEST_STRIP = 128 * MIB


@dataclass(frozen=True)
class Strips:
    """How the sum is divided: into runs of `length` out of `extent` samples, or features of the narrower field."""

    of_samples: bool
    length: int
    extent: int
    needs: Needs
    work: float

    @classmethod
    def of(cls, rows: int, widths: tuple[int, int], of_samples: bool | None = None) -> Strips:
        """The longest strips that the budget allows; by default of the kind that takes less arithmetic."""
        width = sum(widths)
        row = 3 * width * FLOAT
        spare = Resources.find().memory - BASELINE
        length = min(max(min(spare // 24, LARGEST_STRIP) // (max(widths) * FLOAT), 1), min(widths))
        if of_samples is None:
            of_samples = length < min(widths) and rows * width < math.prod(widths)
        if of_samples:
            length = min(max(min(spare // 8, LARGEST_STRIP) // (width * FLOAT), 1), rows)
            strip = length * width * FLOAT
            needs = Needs(row=row, solver=2 * strip, panel=32 * MIB, compact=True)
            return cls(True, length, rows, needs, 2 * rows**2 * width)
        strip = length * max(widths) * FLOAT
        needs = Needs(row=row, statistic=strip, solver=5 * strip, panel=32 * MIB, between=4 * strip, compact=True)
        return cls(False, length, min(widths), needs, 4 * rows * math.prod(widths))

    @property
    def is_whole(self) -> bool:
        """Whether one strip is all of the cross-covariance."""
        return not self.of_samples and self.length >= self.extent

    @property
    def sweeps(self) -> int:
        """A strip of samples takes one sweep to fetch, and one to multiply by."""
        return math.ceil(self.extent / self.length) * (2 if self.of_samples else 1)

    def cross_products(self, passes: Passes, scaling: Scaling, spans: tuple[slice, slice], start: int) -> Array:
        """The weighted products of a run of the narrower field's features with all of the other's."""
        narrow, wide = sorted(spans, key=lambda span: span.stop - span.start)
        run = slice(narrow.start + start, min(narrow.start + start + self.length, narrow.stop))
        return passes.blocks.reduce(partial(_products, scaling, run, wide), self.needs, "cross-covariance").terms[0]

    def total(self, passes: Passes, scaling: Scaling, spans: tuple[slice, slice]) -> float:
        """The sum of the squares of the weighted X'Y, where the fields lie at `spans` among the scaled columns."""

        def squares_at(start: int) -> float:
            if not self.of_samples:
                return float(np.linalg.norm(self.cross_products(passes, scaling, spans, start)) ** 2)
            run = range(start, start + self.length)
            held = np.concatenate(passes.blocks.reduce(partial(_fetch, scaling, run), self.needs, "some rows").values)
            kernel = partial(_inner_products, scaling, spans, run, held)
            return float(passes.blocks.reduce(kernel, self.needs, "squared covariance").terms[0])

        return passes.checkpoint.iterate(
            "sample-strips" if self.of_samples else "strips",
            lambda: (0, 0.0),
            lambda state: (state[0] + self.length, state[1] + squares_at(state[0])),
            lambda state: state[0] >= self.extent,
        )[1]


def _products(scaling: Scaling, ours: slice, theirs: slice, panel: AnyPanel) -> Sums:
    rows = scaled_rows(scaling, panel)
    return Sums(((rows.values[:, ours].T * rows.weights) @ rows.values[:, theirs],))


def _weighted_rows(scaling: Scaling, panel: AnyPanel, start: int, stop: float) -> Array:
    """The scaled rows whose numbers lie in a range, times the roots of their weights."""
    chosen = (start <= panel.index) & (panel.index < stop)
    if not chosen.any():
        return np.zeros((0, len(scaling.columns)))
    rows = scaled_rows(scaling, panel.take(chosen))
    return np.multiply(rows.values, np.sqrt(rows.weights)[:, None], out=rows.values)


def _fetch(scaling: Scaling, run: range, panel: AnyPanel) -> ByFeature:
    return ByFeature(values=(_weighted_rows(scaling, panel, run.start, run.stop),))


def _inner_products(scaling: Scaling, spans: tuple[slice, slice], run: range, held: Array, panel: AnyPanel) -> Sums:
    """A panel's part of the sum with the `held` rows. Later rows count twice, so that earlier ones need not count."""
    total = 0.0
    for times, start, stop in ((1, run.start, run.stop), (2, run.stop, math.inf)):
        rows = _weighted_rows(scaling, panel, start, stop)
        ours, theirs = (rows[:, span] @ held[:, span].T for span in spans)
        total += times * float(np.vdot(ours, theirs))
    return Sums((np.asarray(total),))
