"""Rows that are spread evenly over an input, on which a model is later calibrated."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.plan.em_costs import sample_rows
from scalable_fa.solvers.plan.route import Shape

WORKING_COPIES = 16  # of a sample, that calibrating on it takes
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # the golden ratio's fraction of 2**64


@dataclass(frozen=True)
class Spread:
    """The kernel that picks a `share` of the rows, by the multiples of the golden ratio, which follow no cycle.

    The choice follows from a row's number plus `offset`. A smaller share picks some of the same rows, so a sample can
    be thinned as more rows come.
    """

    share: float
    offset: int = 0

    @classmethod
    def of(cls, shape: Shape, memory: int, offset: int = 0, least: int = 0) -> Spread:
        """The usual sample, or the `least` rows, as far as `memory` allows. The rows follow `offset` others."""
        rows = min(max(sample_rows(shape[1]), least), memory // (WORKING_COPIES * FLOAT * max(shape[1], 1)))
        return cls(rows / max(offset + shape[0], 1), offset)

    def chooses(self, numbers: Array) -> Array:
        """Which of the rows that have these numbers, counted from the very first, are picked."""
        return numbers.astype(np.uint64) * GOLDEN < np.uint64(min(int(self.share * 2**64), 2**64 - 1))

    def __call__(self, panel: AnyPanel) -> Panel:
        return panel.take(np.flatnonzero(self.chooses(panel.index + self.offset))).weighted().whole()

    def joined(self, earlier: Panel, picked: Panel) -> Panel:
        """The sample of all rows so far, from that of the `earlier` ones and those that were `picked` since."""
        parts = [earlier.take(self.chooses(earlier.index)), replace(picked, index=picked.index + self.offset)]
        if (earlier.weights is None) != (picked.weights is None):
            parts = [
                replace(part, weights=np.ones(len(part.index))) if part.weights is None else part for part in parts
            ]
        return parts[0].merge(parts[1])
