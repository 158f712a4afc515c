"""Scores on orthonormal axes for rows with gaps, by least squares on their observed entries."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scalable_fa.algebra.kernels.packed import CACHED_ENTRIES
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.types import Array

LEAST_SEEN = 1e-8  # the share of an axis's squared length below which it counts as unobserved


@dataclass(frozen=True)
class Placement:
    """A function from a panel to its rows' scores on `axes` (D, L).

    The scores are unshrunk. A direction that a row does not show gets zero, and rows that cannot be used are NaN.
    """

    scaling: Scaling
    axes: Array

    @cached_property
    def _padded(self) -> Array:
        """The axes, and a last row of zeros."""
        return np.ascontiguousarray(np.pad(self.axes, ((0, 1), (0, 0))))

    def __call__(self, panel: Panel) -> Array:
        rows, usable = self.scaling.rows(panel)
        count = self.axes.shape[1]
        found = rows.values @ self.axes
        if rows.observed is not None:
            gaps = ~rows.observed
            most = np.count_nonzero(gaps, axis=1).max()
            step = max(1, CACHED_ENTRIES // (count * max(most, count)))
            for start in range(0, len(rows), step):
                some = slice(start, start + step)
                found[some] = self._solve(self._hidden(gaps[some]), found[some])
        scores = np.full((len(panel.values), count), np.nan)
        scores[usable] = found
        return scores

    def _hidden(self, gaps: Array) -> Array:
        """The axes' inner products (n, L, L) over each row's gaps. The work follows the number of gaps."""
        row, feature = np.divmod(np.flatnonzero(gaps), gaps.shape[1])
        counts = np.bincount(row, minlength=len(gaps))
        features = np.full((len(gaps), counts.max()), -1)
        features[np.arange(counts.max()) < counts[:, None]] = feature
        parts = self._padded.take(features, axis=0)
        return parts.mT @ parts

    def _solve(self, hidden: Array, projections: Array) -> Array:
        """The scores (n, L), from the normal equations. Only rows that may be ill determined need eigenvectors."""
        normal = np.eye(hidden.shape[1]) - hidden
        plain = 1 - np.linalg.norm(hidden, axis=(1, 2)) > LEAST_SEEN
        scores = np.empty_like(projections)
        scores[plain] = np.linalg.solve(normal[plain], projections[plain, :, None])[..., 0]
        seen, directions = np.linalg.eigh(normal[~plain])
        along = np.einsum("nl,nlk->nk", projections[~plain], directions)
        along /= np.where(seen > LEAST_SEEN, seen, np.inf)
        scores[~plain] = np.einsum("nk,nlk->nl", along, directions)
        return scores
