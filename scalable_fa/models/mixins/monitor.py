"""`Monitored`: telling unusual rows from healthy ones, under a model of one covariance."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.latent.monitor import Constants, Monitor
from scalable_fa.data.layout import description
from scalable_fa.data.summary import Summary
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.models.core import rowwise
from scalable_fa.models.core.fit import lacked_values
from scalable_fa.models.mixins.likelihood import Density
from scalable_fa.models.storage.summary import KEEP_ROWS, WITHHELD, Digest, withheld
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.plan.costs import filling_needs

TITLES = {
    "t2": "Hotelling's T squared, within the model's plane",
    "spe": "squared prediction error, off the model's plane",
    "p_value": "chance of a healthy row that is as unusual",
}
ROUNDING = 2.0**-23  # of a constant's size: that of float32, in which it may have been stored
FEWEST_HEALTHY = 20  # rows of a reference
MANY_FEATURES = 1000  # from which even slight correlations between residuals decide the p-values


class Monitored(Density):
    """A model of one covariance, which can tell how unusual a row is."""

    summary_: Summary | None
    noise_variance_: Any

    @abstractmethod
    def _first_pass_of(self, summary: Summary, growing: bool = False) -> FirstPass:
        """What a pass over a summary's rows would find, under these parameters. More rows come if it is `growing`."""

    def monitor(self, X: Any, reference: Any = None) -> xr.Dataset:
        """Tell how unusual each row is.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.
        reference : the same, optional
            Healthy rows that were not fitted. One pass over them tells how large and how correlated residuals are. A
            model that keeps a summary knows that already; any other takes its residuals to be independent.

        Returns
        -------
        Dataset
            `t2`, the squared distance within the model's plane, in deviations; `spe`, the sum of squares off it, in
            the model's units; and `p_value`, of both together. That is uniform in healthy, normal rows, whatever their
            gaps, and 0 where a constant feature has moved. It is lazy if `X` is.
        """
        table = self._match_input(X)
        monitor = self._monitor()
        if reference is not None:
            healthy = self._match_input(reference).with_sizes()
            sums = rowwise.reduce_rows(healthy, monitor.reference_sums, self._monitoring_needs(), "calibrating")
            if sums.terms[1] < FEWEST_HEALTHY:
                raise ValueError(f"The reference needs at least {FEWEST_HEALTHY} rows, and has {sums.terms[1]}.")
            monitor = monitor.with_reference(sums)
        elif (digest := withheld(self)) and digest.residual_squares is None:
            raise ValueError(
                f"This model {WITHHELD}, and p-values for these components need it. Give healthy rows as "
                f"reference= (--reference), use keep before save, or {KEEP_ROWS}."
            )
        elif doubt := self._doubt_about_p_values():
            warnings.warn(f"{doubt} Give healthy rows as reference= (--reference).", stacklevel=2)
        values = rowwise.map_rows(table, monitor.statistics, (3,), self._monitoring_needs(), np.float64)
        columns = [values[..., 0] * self._t2_scale(), values[..., 1], values[..., 2]]
        found = xr.Dataset()
        for (name, title), column in zip(TITLES.items(), columns, strict=True):
            labelled = xr.DataArray(column, dims="sample") if table.labels is None else table.per_row(column, name)
            found[name] = labelled.assign_attrs(description(title, None if name == "spe" else "1"))
        return found if table.row_index is None else found.assign_coords(sample=table.row_index.to_numpy())

    def contributions(self, X: Any) -> Any:
        """Tell which features make a row unusual.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.

        Returns
        -------
        array, DataArray or Dataset
            Shaped and labelled like `X`, and lazy if it is. Each entry less what the rest of its row predicts, in
            deviations: about standard normal in healthy rows, infinite where a constant has moved, and NaN in gaps.
        """
        table = self._match_input(X)
        values = rowwise.map_rows(
            table, self._monitor().contributions, (self.n_features_in_,), self._monitoring_needs()
        )
        return table.like_input(values, "standardised residual of {}", units="1")

    def _doubt_about_p_values(self) -> str:
        """What the model takes for granted of its residuals, if much depends on it."""
        if self.summary_ is None and not withheld(self) and self.modelled_features().sum() > MANY_FEATURES:
            return (
                "This model keeps no covariance, so its p-values take the residuals of its many features to be "
                "independent, and are too extreme if they are not."
            )
        if lacked_values(self) and not np.ndim(self.noise_variance_):
            return (
                "This model was fitted with gaps, so its p-values take all features to be equally noisy, and are too "
                "extreme if they are not. FactorAnalysis does not."
            )
        return ""

    def _t2_scale(self) -> float:
        """The variances that the model is fitted by over those that it reports."""
        return 1.0

    def _monitoring_needs(self) -> Needs:
        return filling_needs(self._needs(), self.n_features_in_, self.n_components_, 1, bayesian=False)

    def _monitor(self) -> Monitor:
        monitor = self._independent_monitor()
        digest = withheld(self)
        if self.summary_ is not None:
            rows, squares = self._residuals_in(self.summary_)
        elif digest is not None:
            rows, squares = digest.effective_rows, digest.residual_squares or 0.0
        else:
            return monitor
        return replace(monitor, n_samples=rows).with_residual_squares(squares)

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
        # A row with a gap must be watched too, though the fit left such rows out.
        scaling = replace(self._scaling(), missing="raise" if self.missing == "raise" else "marginalize")
        monitor = Monitor(scaling, self._factors(), self._constants(), self.n_samples_, np.ones(len(scaling.columns)))
        return monitor if lacked_values(self) else monitor.with_variances(self.feature_variance_[scaling.columns])

    def _constants(self) -> Constants:
        columns = np.flatnonzero(self.feature_variance_ == 0)
        size = np.abs(self.mean_[columns])
        for removed in (self.climatology_, self.trend_):
            size = size if removed is None else np.fmax(size, 8 * np.fmax.reduce(np.abs(removed[:, columns])))
        return Constants(columns, self.mean_[columns], ROUNDING * size)
