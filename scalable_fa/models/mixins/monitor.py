"""`Monitored`: telling unusual rows from healthy ones, under a model of one covariance."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.latent.calibration import inflation_of
from scalable_fa.algebra.latent.monitor import Constants, Healthy, Monitor
from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.data.layout import description
from scalable_fa.data.summary import Summary
from scalable_fa.data.table import Table
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.system.doubts import trusting
from scalable_fa.models.core import rowwise
from scalable_fa.models.core.fit import lacked_values
from scalable_fa.models.mixins.likelihood import Density
from scalable_fa.models.storage.summary import Digest, withheld
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.plan.em_costs import filling_needs

TITLES = {
    "t2": "Hotelling's T squared, within the model's plane",
    "spe": "squared prediction error, off the model's plane",
    "p_value": "chance of a healthy row that is as unusual",
    "t2_limit": "T squared that healthy rows exceed at the level",
    "spe_limit": "squared prediction error that healthy rows exceed at the level",
    "alarm": "whether the p-value is below the level",
}
ROUNDING = 2.0**-23  # of a constant's size: that of float32, in which it may have been stored


class Monitored(Density):
    """A model of one covariance, which can tell how unusual a row is."""

    summary_: Summary | None

    @abstractmethod
    def _first_pass_of(self, summary: Summary, growing: bool = False) -> FirstPass:
        """What a pass over a summary's rows would find, under these parameters. More rows come if it is `growing`."""

    def monitor(self, X: Any, reference: Any = None, level: float = 0.01) -> xr.Dataset:
        """Tell how unusual each row is.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        reference : the same, optional
            Healthy rows that were not fitted, on which the results are calibrated in one pass. By default they are
            calibrated on training rows that were held out.
        level : float, default 0.01
            The share of healthy rows that are to be alarms.

        Returns
        -------
        Dataset
            `t2`, the squared distance within the model's plane, in deviations; `spe`, the sum of squares off it, in
            the model's units; and `p_value`, of both together. That is uniform in healthy rows, whatever their
            gaps, and 0 where a constant feature has moved. `alarm` is whether it is below `level`. `t2_limit` and
            `spe_limit` are what each distance by itself exceeds in that share of healthy rows. It is lazy if `X` is.
        """
        if not (isinstance(level, Real) and 0 < level < 1):
            raise ValueError(f"level must be a number between 0 and 1, such as 0.01, not {level!r}.")
        table = self._match_watched(X)
        monitor = replace(self._monitor(reference), widening=self._widening(table))
        statistics = partial(monitor.statistics, float(level))
        values = rowwise.map_rows(table, statistics, (5,), self._monitoring_needs(), np.float64)
        t2, spe, p_value, t2_limit, spe_limit = (values[..., at] for at in range(5))
        columns = [t2 * self._t2_scale(), spe, p_value, t2_limit * self._t2_scale(), spe_limit, p_value < level]
        found = xr.Dataset()
        for (name, title), column in zip(TITLES.items(), columns, strict=True):
            labelled = xr.DataArray(column, dims="sample") if table.labels is None else table.per_row(column, name)
            found[name] = labelled.assign_attrs(description(title, None if name.startswith("spe") else "1"))
        return found if table.row_index is None else found.assign_coords(sample=table.row_index.to_numpy())

    def contributions(self, X: Any, reference: Any = None) -> Any:
        """Tell which features make a row unusual.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        reference : the same, optional
            Healthy rows that were not fitted, as for `monitor`.

        Returns
        -------
        array, DataArray or Dataset
            Shaped and labelled like `X`, and lazy if it is. Each entry less what the rest of its row predicts, in
            deviations: about standard normal in healthy rows, infinite where a constant has moved, and NaN in gaps.
        """
        table = self._match_watched(X)
        monitor = replace(self._monitor(reference), widening=self._widening(table))
        values = rowwise.map_rows(table, monitor.contributions, (self.n_features_in_,), self._monitoring_needs())
        return table.like_input(values, "standardised residual of {}", units="1")

    def _match_watched(self, X: Any) -> Table:
        """`_match_input` for rows that may show any fault, even one that brings every feature near zero."""
        with trusting(["anomalies"]):
            return self._match_input(X)

    def _t2_scale(self) -> float:
        """The variances that the model is fitted by over those that it reports."""
        return 1.0

    def _monitoring_needs(self) -> Needs:
        return filling_needs(self._needs(), self.n_features_in_, self.n_components_, 1, bayesian=False)

    def _monitor(self, reference: Any = None) -> Monitor:
        """The monitor that is calibrated on a reference, or else on the fit's held-out rows."""
        if reference is not None:
            rows = self._reference_rows(reference, self._monitoring_needs())
            monitor = self._monitor_of(rows)
            inflation = inflation_of(*monitor.squared_contributions(rows))
            return replace(monitor, healthy=Healthy.of(monitor.distances(rows)), inflation=inflation)
        found = self._learnt().calibration
        if (
            found is not None
            and found.healthy
            and (found.count, found.n_samples) == (self.n_components_, self.n_samples_)
        ):
            monitor = self._independent_monitor()
            levels, inflation = found.levels[monitor.scaling.columns], found.inflation[monitor.scaling.columns]
            return replace(monitor, levels=levels, inflation=inflation, healthy=found.healthy)
        if found is not None and self.summary_ is not None:
            return found.carried_to(self._assuming_monitor(), self.n_samples_)
        with self._trusting():
            self._doubt_calibration("p-values and contributions")
        return self._assuming_monitor()

    def _monitor_of(self, sample: Rows) -> Monitor:
        monitor = self._independent_monitor()
        return monitor.with_levels_of(sample) if lacked_values(self) else monitor

    def _assuming_monitor(self) -> Monitor:
        """The monitor that takes the rows to be independent and normal, with the covariance that any summary has."""
        monitor = self._independent_monitor()
        digest = withheld(self)
        rows, squares = self.n_samples_, 0.0
        if self.summary_ is not None:
            rows, squares = self._residuals_in(self.summary_)
        elif digest is not None:
            rows, squares = digest.effective_rows, digest.residual_squares or 0.0
        return replace(monitor, n_samples=rows).with_residual_squares(squares, float(self._baseline_optimism(rows)))

    def _residuals_in(self, summary: Summary) -> tuple[float, float]:
        """The effective number of a summary's rows, and the sum of the squared covariances of their residuals."""
        first = self._first_pass_of(summary, growing=True)
        rows = max(first.moments.weight * first.moments.kish_scale, self.n_samples_)  # weights may fade with age
        monitor = replace(self._independent_monitor(), n_samples=rows)
        return float(rows), monitor.residual_squares(first.covariance(monitor.scaling))

    def _digest_of(self, summary: Summary) -> Digest:
        """What to save in place of the model's summary."""
        residuals: tuple[float, float | None] = (self.n_samples_, None)
        with suppress(ValueError):  # a model that cannot monitor can still be saved
            residuals = self._residuals_in(summary)
        return Digest(summary.moments.size + summary.moments.dropped, summary.assumes, summary.doubts(), *residuals)

    def _independent_monitor(self) -> Monitor:
        """The monitor that takes the residuals of different features to be independent."""
        scaling = self._every_row()
        monitor = Monitor(scaling, self._factors(), self._constants(), self.n_samples_, np.ones(len(scaling.columns)))
        return monitor if lacked_values(self) else monitor.with_variances(self.feature_variance_[scaling.columns])

    def _constants(self) -> Constants:
        columns = np.flatnonzero(self.feature_variance_ == 0)
        size = np.abs(self.mean_[columns])
        for removed in (self.climatology_, self.trend_):
            size = size if removed is None else np.fmax(size, 8 * np.fmax.reduce(np.abs(removed[:, columns])))
        return Constants(columns, self.mean_[columns], ROUNDING * size)
