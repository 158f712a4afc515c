"""Rows with gaps, summarised by their expected moments under a model: one E-step, taken once and kept.

Given the rest of its row, a gap has the mean W z and the covariance W C W' + Psi, where z and C are the posterior mean
and covariance of the factors. The first fills it, and the second is added to the scatter.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from scalable_fa.algebra.latent.inference import Inference
from scalable_fa.algebra.moments.moments import Moments, Sums
from scalable_fa.algebra.moments.scatter import Gram, Root, Truncated, as_root
from scalable_fa.algebra.rows.baseline import Baseline, Design
from scalable_fa.algebra.rows.panel import Panel, widened
from scalable_fa.algebra.types import Array
from scalable_fa.data.summary import Summary
from scalable_fa.data.table import Table, match_table
from scalable_fa.data.weights import with_sample_weight
from scalable_fa.models.core.anomalies import as_anomalies, with_new_groups
from scalable_fa.models.core.rowwise import reduce_rows
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.plan.em_costs import filling_needs


@dataclass(frozen=True)
class Filling:
    """Fills the gaps in the raw rows of one table. `ignored` features, which the model lacks, are made empty."""

    inference: Inference
    baseline: Baseline | None
    ignored: Array
    dosages: bool = False  # whose fills must keep within 0 to 2

    @classmethod
    def of(cls, model: Any, rows: Table, weights: Any) -> tuple[Filling, Table]:
        """The filling by a model, and the rows with their features in its order."""
        table = match_table(rows, model.layout_, "the model", needed=model._needed_features())
        table = with_sample_weight(model._as_fitted(table), weights)
        baseline = as_anomalies(with_new_groups(model, table), table).matrix.baseline
        baseline = baseline and _with_every_level(baseline, table, model)
        ignored = np.isnan(model.mean_) & (model.missing == "marginalize")
        return cls(model._inference(), baseline, np.flatnonzero(ignored), model.standardize == "binomial"), table

    def __call__(self, panel: Panel) -> Panel:
        filled = self.inference.impute(self._anomalies(panel))
        if self.baseline is not None:
            filled = filled + self.baseline.values(panel.index)
        if self.dosages:
            filled = filled.clip(0, 2)
        gaps = np.isnan(panel.values)
        values = np.where(gaps, filled, panel.values).astype(panel.values.dtype, copy=False)
        values[:, self.ignored] = np.nan
        values[gaps[:, self.inference.scaling.present].all(axis=1)] = np.nan  # an empty row is no sample
        return replace(panel, values=values)

    def _anomalies(self, panel: Panel) -> Panel:
        return panel if self.baseline is None else self.baseline.remove(panel, dtype=np.float64)

    def with_uncertainty(self, summary: Summary, table: Table, model: Any, diagonal: bool) -> Summary:
        """The summary of the filled rows, with the covariance of their gaps added; or only its `diagonal`."""
        scaling = self.inference.scaling
        width = len(scaling.columns)
        needs = filling_needs(model._needs(), width, model.n_components_, 1, bayesian=False)
        needs = replace(needs, statistic=FLOAT * width * (1 if diagonal else 2 * width))
        (spread,) = reduce_rows(table, partial(self._spread, diagonal), needs, "filling gaps").terms
        spread = spread / (scaling.gain**2 if diagonal else np.outer(scaling.gain, scaling.gain))
        if summary.regressed is None:
            return replace(summary, moments=_with_spread(summary.moments, spread, scaling.columns))
        regressed = replace(summary.regressed, moments=_with_spread(summary.regressed.moments, spread, scaling.columns))
        return replace(summary, moments=regressed.raw(), regressed=regressed)

    def _spread(self, diagonal: bool, panel: Panel) -> Sums:
        """The sum of the covariances of the gaps in a panel's rows, in the model's units."""
        factors = self.inference.factors
        rows = self.inference.scaling.rows(self._anomalies(panel.weighted()))[0]
        total = np.zeros(rows.values.shape[1:] * (1 if diagonal else 2))
        if rows.observed is None or not len(rows := rows.take(~np.all(rows.observed, axis=1))):
            return Sums((total,))
        assert rows.observed is not None
        columns = np.flatnonzero(~rows.observed.all(axis=0))
        gaps = ~rows.observed[:, columns] * np.sqrt(rows.weights)[:, None]
        noise = factors.noise[0, columns] * (gaps**2).sum(axis=0)
        some = noise if diagonal else np.diag(noise)
        for root in factors.posterior(rows).root[:, :, 0]:  # the rows of T, where T'T = C
            deviations = (root.T @ factors.loadings[0, columns].T) * gaps
            some += (deviations**2).sum(axis=0) if diagonal else deviations.T @ deviations
        total[np.ix_(*[columns] * total.ndim)] = some
        return Sums((total,))


def _with_spread(moments: Moments, spread: Array, columns: Array) -> Moments:
    """Moments with more scatter in some columns: a matrix, or for a root that will be truncated only its diagonal."""
    width = len(moments.squares)
    scatter = moments.exact_scatter
    squares = widened(spread if spread.ndim == 1 else spread.diagonal(), columns, width)
    more: Gram | Root = Truncated(np.zeros((0, width)), squares)
    if spread.ndim == 2:
        more = (Gram(spread) if isinstance(scatter, Gram) else as_root(Gram(spread))).widened(columns, width)
    return replace(moments, squares=moments.squares + squares, scatter=scatter.merge(more, np.zeros(width)))


def _with_every_level(baseline: Baseline, table: Table, model: Any) -> Baseline:
    """A level that the climatology lacks is that of the new rows; or, if they lack it too, the mean of the others."""
    terms, levels = np.split(baseline.coefficients, [baseline.design.n_terms])
    unknown = np.isnan(levels) & ~np.isnan(model.mean_)
    if not unknown.any():
        return baseline
    usual = np.nansum(levels, axis=0) / np.maximum(np.isfinite(levels).sum(axis=0), 1)
    levels = np.where(unknown, usual, levels)
    guessed = Baseline(baseline.design, np.vstack([terms, levels]))
    anomalies = replace(table, matrix=replace(table.matrix, baseline=guessed))
    needs = replace(model._needs(), statistic=2 * levels.nbytes)
    sums, counts = reduce_rows(anomalies, partial(_group_sums, baseline.design), needs, "new seasons").terms
    return Baseline(baseline.design, np.vstack([terms, levels + unknown * sums / np.maximum(counts, 1)]))


def _group_sums(design: Design, panel: Panel) -> Sums:
    """The sum and the number of each feature's entries in each group."""
    panel = panel.weighted()
    members = (design.at(panel.index)[1] == np.arange(design.n_groups)[:, None]).astype(float)
    seen = np.isfinite(panel.values)
    return Sums((members @ np.where(seen, panel.values, 0), members @ seen))
