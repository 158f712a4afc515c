"""`Dynamic`: a factor model whose factors may follow a vector autoregression in time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
import xarray as xr

from scalable_fa.algebra.latent import autoregression
from scalable_fa.algebra.latent.autoregression import StateSpace
from scalable_fa.algebra.latent.dynamics import Message, Smoother
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.inference import Affine, Inference, weighted_total
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.spectrum import symmetric_power
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.periods import Step
from scalable_fa.data.layout import Layout, description
from scalable_fa.data.table import Table
from scalable_fa.data.time.steps import Series, following, series_of
from scalable_fa.data.time.times import Period
from scalable_fa.data.weights import with_sample_weight
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.models.core import rowwise
from scalable_fa.models.core.checks import check_count
from scalable_fa.models.core.fit import Fitted
from scalable_fa.models.core.limits import limits_of
from scalable_fa.models.core.model import RowFunction
from scalable_fa.models.mixins.likelihood import Generative
from scalable_fa.models.results import quantities
from scalable_fa.solvers.plan.dynamic_costs import smoothing_saving, with_smoothing
from scalable_fa.solvers.problem import Problem, Solution

MOST_FORECAST = 100_000  # steps


class Dynamic(Generative):
    """A model of one cluster that, with `dynamics`, judges each row by the others of its series too.

    Series are smoothed in the basis of the fit, with the loadings `loading_mean_`, which no rotation changes.
    """

    dynamics: int
    prior_mean_: Array
    prior_covariance_: Array
    loading_mean_: Array
    partial_autocorrelation_: Array
    transition_: Array
    step_: dict[str, Any] | None

    # Fitting

    def _along_time(self, problem: Problem, table: Table) -> Problem:
        if not self.dynamics:
            return problem
        series = series_of(table)
        if (length := series.timeline.order.length) <= self.dynamics:
            raise ValueError(f"dynamics={self.dynamics} needs longer series than these, which have {length} step(s).")
        step = None if series.step is None else asdict(series.step)
        return replace(problem, em_settings=replace(problem.em_settings, timeline=series.timeline, step=step))

    def _results(
        self, problem: Problem, solution: Solution[Any], layout: Layout, period: Period | None = None
    ) -> tuple[Fitted, list[Note]]:
        fitted, notes = super()._results(problem, solution, layout, period)
        return fitted | ({"step_": problem.em_settings.step, "summary_": None} if self.dynamics else {}), notes

    def _dynamic_attributes(self, solution: Solution[Factors], model: Factors) -> Fitted:
        """Those of a fitted `model`, in its final units and basis, if it has dynamics."""
        if model.dynamics is None:
            return {}
        loadings = solution.first.features.widen(model.loadings[0].T, solution.scaling.columns)
        return {"partial_autocorrelation_": model.dynamics, "loading_mean_": loadings}

    @property
    def _has_memory(self) -> bool:
        return "partial_autocorrelation_" in vars(self)

    def _require_memory(self, what: str) -> None:
        self._require_fit()
        if not self._has_memory:
            raise ValueError(f"{what} needs factors that have memory. Fit the model with dynamics=1 (--dynamics 1).")

    def _fitted_factors(self) -> Factors:
        """`_factors` in the basis of the fit, with their dynamics."""
        loadings = self.loading_mean_[:, self.modelled_features()].T[None]
        return replace(self._factors(), loadings=loadings, dynamics=self.partial_autocorrelation_)

    def _predictive_factors(self) -> Factors:
        factors = super()._predictive_factors()
        return replace(self._fitted_factors(), uncertainty=factors.uncertainty) if self._has_memory else factors

    def _to_scores(self) -> Array:
        """The matrix (L, L) that takes rows of the factors of the fit to the model's scores, less their prior mean."""
        fitted, standard = self._fitted_factors(), self._factors()
        scale = np.sqrt(standard.noise[0])[:, None]
        turn = scipy.linalg.orthogonal_procrustes(fitted.loadings[0] / scale, standard.loadings[0] / scale)[0]
        return turn @ symmetric_power(self.prior_covariance_, 0.5)

    def _derived(self) -> Fitted:
        if not self._has_memory:
            return super()._derived()
        change = self._to_scores().T
        coefficients = StateSpace.of(self.partial_autocorrelation_).coefficients
        return super()._derived() | {"transition_": change @ coefficients @ np.linalg.inv(change)}

    def _row_worth(self, dynamic: bool = False) -> float:
        return super()._row_worth(dynamic or self._has_memory)

    def _key_facts(self) -> dict[str, str]:
        if not self._has_memory:
            return super()._key_facts()
        step = f", in steps of {Step(**self.step_).describe()}" if self.step_ else ""
        return super()._key_facts() | {"dynamics": f"of order {len(self.transition_)}{step}"}

    # Series of rows

    def _series(self, table: Table) -> Series:
        return series_of(table, Step(**self.step_) if self.step_ else None)

    def _needs_along(self, table: Table, needs: Needs) -> Needs:
        if not self._has_memory:
            return needs
        order, count, _ = self.partial_autocorrelation_.shape
        return with_smoothing(needs, table.matrix.shape, count, order, self._series(table).timeline)

    def _match_input(self, X: Any, *arguments: Any, **options: Any) -> Table:
        table = super()._match_input(X, *arguments, **options)
        return table.with_sizes() if self._has_memory else table

    def _smoother(self, table: Table, factors: Factors, compiled: bool = False) -> Smoother:
        """One that has yet to make its first sweep. Gaps are marginalised, even if the fit left such rows out."""
        return Smoother(self._every_row(), factors, self._series(table).timeline, compiled=compiled)

    def _along_series(
        self,
        table: Table,
        inference: Inference,
        sweep: Callable[..., Panel],
        starts: Mapping[int, Message] | None = None,
    ) -> Inference:
        if not self._has_memory:
            return inference
        smoother = replace(self._smoother(table, inference.factors, inference.compiled), starts=starts or {})
        return replace(inference, in_series=smoother.after_first_sweep(sweep).posterior)

    def _filling_saving(self, rows: int) -> float:
        return super()._filling_saving(rows) + 2 * self._has_memory * smoothing_saving(rows)

    def _map_series(
        self,
        table: Table,
        function_of: Callable[[Smoother], RowFunction],
        tail: tuple[int, ...],
        restored: bool = False,
    ) -> Any:
        """Make the first sweep now, and map the function that a linked smoother gives. It may give `restored` rows."""
        needs = self._needs_along(table, self._needs())
        compiled = rowwise.compiles(table, tail, needs, smoothing_saving(table.matrix.shape[0]))
        smoother = self._smoother(table, self._fitted_factors(), compiled)
        function = function_of(
            smoother.after_first_sweep(partial(rowwise.reduce_as_mapped, table, tail, needs, compiled))
        )
        table, function = rowwise.restoring(table, function) if restored else (table, function)
        return rowwise.map_rows(table, function, tail, needs, compiled=compiled)

    def _score_values(self, table: Table, method: str | None) -> Any:
        if method == "filter":
            self._require_memory('method="filter"')
        if not self._has_memory or method not in (None, "regression", "filter"):
            return super()._score_values(table, method)
        matrix = self._to_scores()
        return self._map_series(
            table,
            lambda smoother: Affine(partial(smoother.means, method != "filter"), matrix, self.prior_mean_),
            (len(matrix),),
        )

    def _total_series(
        self, table: Table, function_of: Callable[[Smoother], RowFunction], sample_weight: Any = None
    ) -> tuple[float, float]:
        """Two sweeps to a weighted sum of values, and their number. A row tells of the others whatever its weight."""
        needs = self._needs_along(table, self._needs())
        compiled = rowwise.compiles(table, (), needs, smoothing_saving(table.matrix.shape[0]))
        sweep = partial(rowwise.reduce_rows, with_sample_weight(table, sample_weight), needs=needs, label="scoring")
        smoother = self._smoother(table, self._fitted_factors(), compiled)
        smoother = smoother.after_first_sweep(lambda kernel: sweep(partial(_unweighted, kernel)))
        return self._checked_total(sweep(partial(_weighted_total, function_of(smoother))))

    def _smoothed_reconstruction(self, smoother: Smoother) -> RowFunction:
        return Inference(self._scaling(), smoother.factors, self.mean_, in_series=smoother.posterior).reconstruct

    def _smoothed_errors(self, smoother: Smoother) -> RowFunction:
        return partial(rowwise.squared_error, self._smoothed_reconstruction(smoother))

    def _reconstructed(self, table: Table) -> Any:
        if not self._has_memory:
            return super()._reconstructed(table)
        return self._map_series(table, self._smoothed_reconstruction, (self.n_features_in_,), restored=True)

    def _row_errors(self, table: Table) -> Any:
        if not self._has_memory:
            return super()._row_errors(table)
        return self._map_series(table, lambda smoother: partial(rowwise.row_means, self._smoothed_errors(smoother)), ())

    def _error_total(self, table: Table) -> tuple[float, float]:
        return self._total_series(table, self._smoothed_errors) if self._has_memory else super()._error_total(table)

    def _log_likelihoods(self, table: Table) -> Any:
        if not self._has_memory:
            return super()._log_likelihoods(table)
        return self._map_series(table, lambda smoother: smoother.log_likelihood, ())

    def _likelihood_total(self, table: Table, sample_weight: Any) -> tuple[float, float]:
        if not self._has_memory:
            return super()._likelihood_total(table, sample_weight)
        return self._total_series(table, lambda smoother: smoother.log_likelihood, sample_weight)

    def _summary_total(self, summary: Any, sample_weight: Any) -> tuple[float, float]:
        if self._has_memory:
            raise ValueError("This model has dynamics, and a Summary has no order of rows. Score the data itself.")
        return super()._summary_total(summary, sample_weight)

    def _drawing(self, n_samples: int, seed: int) -> Callable[[slice, np.random.Generator], Array]:
        if not self._has_memory:
            return super()._drawing(n_samples, seed)
        factors = self._fitted_factors()
        require_memory(8 * n_samples * factors.count, "The factors of so long a series", "Draw fewer rows")
        scores = StateSpace.of(self.partial_autocorrelation_).draw(n_samples, np.random.default_rng(seed))
        return partial(_drawn_given, factors, scores)

    def forecast(self, X: Any, steps: int, return_std: bool = False, bounds: Any = None) -> Any:
        """Predict the steps that follow some data. It needs a fit with `dynamics`, and reads the data once.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            The past, which may have gaps. Each of its series is carried on.
        steps : int
            How many.
        return_std : bool, default False
            Whether to give the predictive deviations too.
        bounds : (low, high), optional
            As for `impute`.

        Returns
        -------
        forecast : array, DataFrame, DataArray or Dataset
            Labelled like `X`, at the next times, in the input's units. Any climatology and trend are carried on.
        deviation : the same, only with `return_std`
            It includes the noise, so that it covers the values that will be observed.
        """
        self._require_memory("forecast")
        check_count("steps", steps, MOST_FORECAST)
        table = self._match_input(X)
        series = self._series(table)
        size = table.matrix.shape[0] // series.timeline.order.length * steps * self.n_features_in_
        require_memory(6 * 8 * size, f"A forecast of {steps} steps", "Ask for fewer")
        needs = self._needs_along(table, self._needs())
        compiled = rowwise.compiles(table, (), needs, smoothing_saving(table.matrix.shape[0]))
        smoother = self._smoother(table, self._predictive_factors(), compiled)
        condensed = rowwise.reduce_rows(table, partial(smoother.condensed, for_ends=True), needs, "filtering")
        future = _empty_future(table.shared_labels(), series, steps)
        ahead = self._match_input(future)
        found = self._imputed(ahead, return_std, None, limits_of(table, bounds), smoother.linked(condensed).ends)
        if not isinstance(future, pd.DataFrame):
            return found
        frames = [pd.DataFrame(values, future.index, future.columns) for values in (found if return_std else [found])]
        return tuple(frames) if return_std else frames[0]

    def oscillations(self) -> xr.Dataset:
        """Give the modes of the factors' dynamics, which are their principal oscillation patterns.

        Left to itself, a mode adds to each feature `amplitude` exp(-t / `decay`) cos(2 pi t / `period` - `phase`).

        Returns
        -------
        Dataset
            Along `mode`, the strongest first. `period` and `decay` are in steps, which the attribute `step` describes.
            The period of a mode that only decays is infinite. `amplitude` is the root mean square of the mode's
            envelope, in input units. `phase` is how far a feature lags the strongest, in degrees. After a fit to a
            Dataset, those two have a variable for each of the input's, such as `amplitude_sst`.
        """
        self._require_memory("oscillations")
        values, amplitudes = autoregression.modes(StateSpace.of(self.partial_autocorrelation_))
        patterns = amplitudes @ self.loading_mean_
        order = np.argsort(-np.nansum(np.abs(patterns) ** 2, axis=1) / np.where(values.imag > 0, 2, 1), kind="stable")
        values, patterns = values[order], patterns[order]
        strongest = np.take_along_axis(patterns, np.nanargmax(np.abs(patterns), axis=1)[:, None], axis=1)
        with np.errstate(divide="ignore"):
            times = {"period": 2 * np.pi / np.abs(np.angle(values)), "decay": -1 / np.log(np.abs(values))}
        found = xr.Dataset(
            {name: ("mode", steps, description(name, "steps")) for name, steps in times.items()},
            {"mode": np.arange(len(values))},
            {"step": Step(**self.step_).describe()} if self.step_ else {},
        )
        maps = {
            "amplitude": (self.layout_.described("amplitude of {}"), np.abs(patterns) * self._input_units()),
            "phase": (
                self.layout_.described("phase of {}", lambda _: "degree"),
                np.angle(strongest * patterns.conj(), deg=True),
            ),
        }
        for name, (layout, numbers) in maps.items():
            labelled = quantities.label_numbered(layout, numbers, ("mode",))
            several = isinstance(labelled, xr.Dataset) and len(labelled) > 1
            items = labelled.items() if isinstance(labelled, xr.Dataset) else [(None, labelled)]
            found = found.assign({f"{name}_{key}" if several else name: item for key, item in items})
        return found


def _unweighted(kernel: Callable[[Panel], Panel], panel: Panel) -> Panel:
    return kernel(replace(panel, weights=None))


def _weighted_total(function: RowFunction, panel: Panel) -> Sums:
    """`weighted_total` of a function that must see the rows without weight too."""
    values = function(replace(panel, weights=None))
    return weighted_total(lambda counted: values[panel.index.searchsorted(counted.index)], panel)


def _drawn_given(factors: Factors, scores: Array, rows: slice, generator: np.random.Generator) -> Array:
    signal = factors.decode(0, scores[rows])
    return signal + generator.standard_normal(signal.shape) * np.sqrt(factors.noise[0])


def _empty_future(table: Table, series: Series, steps: int) -> Any:
    """An input like a table's, at the steps that follow it, that is all gaps."""
    if table.labels is None:
        values = np.full((steps, table.layout.width), np.nan)
        columns = table.layout.column_labels()
        if table.row_index is None:
            return values if columns is None else pd.DataFrame(values, columns=columns)
        index = pd.RangeIndex(len(table.row_index), len(table.row_index) + steps)
        if series.times is not None and series.step is not None:
            index = series.step.following(series.times, steps).rename(series.name)
        return pd.DataFrame(values, index, columns)
    dim = table.layout.sample_dims[series.axis]
    fixed = table.labels.drop_dims([dim]).coords
    arrays = {
        name: (
            item.dims,
            np.full([steps if along == dim else size for along, size in item.sizes.items()], np.nan),
            item.attrs,
        )
        for name, item in table.labels.data_vars.items()
    }
    future = xr.Dataset(arrays, {**fixed, **following(series, table.labels, dim, steps)}, table.labels.attrs)
    if table.layout.kind == "dataset":
        return future
    (array,) = future.data_vars.values()
    return array.rename(table.layout.fields[0].name)
