"""Filling features that had no weight in a fit, such as a pole, by their regression on the model's patterns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from scalable_fa.algebra.latent.inference import Inference
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array


def regress_weightless(inference: Inference, sample: Panel, columns: Array) -> Array:
    """The `table` of a `Weightless`, from some rows. A column with fewer than three values in them stays NaN."""
    scaling, factors = inference.scaling, inference.factors
    patterns = scipy.linalg.orth(np.hstack([*factors.loadings, (factors.means - factors.means[0]).T]), 1e-8).T
    table = np.full((len(patterns) + 2, sample.values.shape[1]), np.nan)
    table[:-2, scaling.columns] = patterns * scaling.gain
    table[-2, scaling.columns] = scaling.mean
    scores = (inference.impute(sample)[:, scaling.columns] - scaling.mean) @ (patterns * scaling.gain).T
    for column in columns:
        seen = np.isfinite(sample.values[:, column])
        if (count := int(seen.sum())) < 3:
            continue
        used = min(len(patterns), count // 3)
        design = np.c_[scores[seen, :used], np.ones(count)]
        values = sample.values[seen, column]
        coefficients = np.linalg.lstsq(design, values)[0]
        variance = (
            ((values - design @ coefficients) ** 2).sum() / (count - used - 1) * (1 + (used + 1) / (count - used))
        )
        table[:, column] = np.r_[coefficients[:-1], np.zeros(len(patterns) - used), coefficients[-1], np.sqrt(variance)]
    return table


@dataclass(frozen=True)
class Weightless:
    """A function `inner` that fills a panel, and may stack deviations on that, followed by filling some `columns`.

    In `table` (R + 2, D), a modelled feature has its part in R scores, and its mean. Each of the `columns` has its
    slopes on those scores, its intercept, and the deviation of its errors.
    """

    inner: Callable[[Panel], Array]
    table: Array
    columns: Array

    def __call__(self, panel: Panel) -> Array:
        results = self.inner(panel)
        filled = results if results.ndim == 2 else results[:, 0]
        modelled = np.setdiff1d(np.flatnonzero(~np.isnan(self.table[-2])), self.columns)
        scores = (filled[:, modelled] - self.table[-2, modelled]) @ self.table[:-2, modelled].T
        own = self.table[:, self.columns]
        gaps = np.isnan(panel.values[:, self.columns])
        filled[:, self.columns] = np.where(gaps, scores @ own[:-2] + own[-2], panel.values[:, self.columns])
        if results.ndim == 3:
            results[:, 1, self.columns] = np.where(gaps, own[-1], 0)
        return results
