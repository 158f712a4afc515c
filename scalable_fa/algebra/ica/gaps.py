"""The sources of rows that have gaps."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.types import Array

LEAST_NOISE = 1e-9  # as a share of a feature's variance, since as many sources as features leave none
BATCH_ENTRIES = 2**17  # of the rows' L x D matrices that are held at once


@dataclass(frozen=True)
class ThroughGaps:
    """A map from rows with gaps to sources: each gap takes its expected value, and `unmixing` (L, D) is applied.

    The expectation is that under sources of unit variance with the patterns `mixing` (L, D), and `noise` (D).
    An empty row gives NaN.
    """

    scaling: Scaling
    unmixing: Array
    mixing: Array
    noise: Array

    def __call__(self, panel: Panel) -> Array:
        rows, usable = replace(self.scaling, missing="marginalize").rows(panel)
        sources = np.full((len(panel.values), len(self.unmixing)), np.nan)
        filled = rows.values if rows.observed is None else self._filled(rows.values, rows.observed)
        sources[usable] = filled @ self.unmixing.T
        return sources

    def _filled(self, values: Array, observed: Array) -> Array:
        weighted = self.mixing / np.maximum(self.noise, LEAST_NOISE * (self.mixing**2).sum(axis=0))
        expected = values @ weighted.T
        step = max(1, BATCH_ENTRIES // self.mixing.size)
        for start in range(0, len(values), step):
            some = slice(start, start + step)
            precisions = np.eye(len(weighted)) + (weighted * observed[some, None]) @ self.mixing.T
            expected[some] = np.linalg.solve(precisions, expected[some, :, None])[:, :, 0]
        return np.where(observed, values, expected @ self.mixing)
