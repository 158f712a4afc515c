"""Preprocessing in passes by columns. It is done in the kernel, so that a copy can also give the rows' totals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.rows.preprocessing import TOTAL, Place, Preprocessing, row_totals
from scalable_fa.algebra.types import Array
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.engine.reader import merge
from scalable_fa.engine.transpose import row_weights
from scalable_fa.solvers.passes import Passes

Kernel: TypeAlias = Callable[[AnyPanel], Any]


@dataclass(frozen=True)
class ColumnSteps:
    """The steps of a field, for a transposed part of it that begins at its column `first`."""

    field: Preprocessing
    first: int
    dtype: np.dtype
    weights: Array | None
    totals: Array | None = None

    def __call__(self, kernel: Kernel, block: AnyPanel) -> Any:
        """A kernel's statistic of a block of features, once that is preprocessed."""
        values = np.asarray(block.whole().values, self.dtype).T
        place = Place(np.arange(len(values)), self.weights, self.first + block.index)
        return kernel(Panel(np.ascontiguousarray(self.field(values, place, self.totals)[0].T), block.index))


def with_steps(passes: Passes, kernels: list[Kernel], needs: Needs) -> list[Kernel]:
    """The kernel of each transposed part, after its field's steps. The first call takes a sweep for any totals."""
    matrix = passes.matrix
    if not matrix.preprocess:
        return kernels
    weights = row_weights(matrix)
    found: list[ColumnSteps] = []
    for number, field in enumerate(matrix.preprocess):
        span = slice(len(found), len(found) + field.parts)
        firsts = np.cumsum([0, *(part.width for part in matrix.parts[span])])[:-1]
        parts = [ColumnSteps(field, int(first), matrix.dtype, weights) for first in firsts]
        if TOTAL in field.steps and number not in passes.totals:
            sums = map(partial(_totals, needs), parts, passes.columns[span])
            (passes.totals[number],) = reduce(merge, sums).terms
        found += [replace(part, totals=passes.totals.get(number)) for part in parts]
    return [partial(steps, kernel) for steps, kernel in zip(found, kernels, strict=True)]


def _totals(needs: Needs, part: ColumnSteps, blocks: Blocks) -> Sums:
    """One part's share of the rows' totals. It is not saved, as it would replace what a checkpoint has of a pass."""
    kernel = partial(replace(part, field=part.field.before_total()), _summed)
    return replace(blocks, checkpoint=Checkpoint()).reduce(kernel, replace(needs, statistic=0), "totals")


def _summed(block: AnyPanel) -> Sums:
    return Sums((row_totals(block.whole().values.T),))
