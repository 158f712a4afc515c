"""What a model can do once it has a distribution for the rows: score them, fill their gaps and draw new ones."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from scalable_fa.algebra.latent.calibration import Calibration, widened
from scalable_fa.algebra.latent.gaussian import Factors, Uncertainty
from scalable_fa.algebra.latent.holdout import Fold
from scalable_fa.algebra.latent.inference import Decoder, Inference
from scalable_fa.algebra.latent.weightless import Weightless, regress_weightless
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.statistics.dimension import Likelihood, rows_for_size
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.match import match
from scalable_fa.data.layout import Layout
from scalable_fa.data.summary import Summary, check_same_scale
from scalable_fa.data.table import Table
from scalable_fa.data.time.times import Period
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.budget.sizes import MOST_LENGTH, chunk_counts
from scalable_fa.models.core import anomalies, baseline_errors
from scalable_fa.models.core.anomalies import as_anomalies
from scalable_fa.models.core.checks import check_count, generator_of
from scalable_fa.models.core.doubts import check_values
from scalable_fa.models.core.fit import Fitted, naming_features
from scalable_fa.models.core.limits import limited, limits_of
from scalable_fa.models.core.model import RowFunction
from scalable_fa.models.core.rowwise import compiles, map_rows, reduce_as_mapped, reduce_rows, restoring
from scalable_fa.models.mixins.calibration import Calibrated, Learnt
from scalable_fa.solvers.plan.em_costs import filling_needs, filling_saving, without_deviations
from scalable_fa.solvers.problem import InitialModel, Problem, Solution


class Density(Calibrated):
    """A model with a likelihood."""

    @property
    @abstractmethod
    def n_parameters_(self) -> int:
        """The number of free parameters."""

    def _inference(self) -> Inference:
        return Inference(self._scaling(), self._factors(), self.mean_)

    def score_samples(self, X: Any) -> Any:
        """Give the log-likelihood of each row's observed entries, in input units.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features.

        Returns
        -------
        array or DataArray of shape (n_samples,)
            Lazy if `X` is. An empty row, or one left out for its gaps, is NaN. With `dynamics`, each is given the rows
            before it, so that they sum to the likelihood of the whole series.
        """
        table = self._match_input(X)
        return table.per_row(self._log_likelihoods(table), "log_likelihood")

    def _log_likelihoods(self, table: Table) -> Any:
        """Those of the rows of a matched table, without labels."""
        return self._map(table, self._inference().log_likelihood, ())

    def _likelihood_total(self, table: Table, sample_weight: Any) -> tuple[float, float]:
        """Their sum and their number."""
        return self._total(table, self._inference().log_likelihood, sample_weight)

    def score(self, X: Any, y: None = None, sample_weight: Any = None) -> float:
        """Give the mean log-likelihood of a row, in one pass.

        Parameters
        ----------
        X : array, DataFrame, xarray object, path or Summary
            Samples by the model's features.
        y : None
            Ignored.
        sample_weight : array with one value for each sample, optional

        Returns
        -------
        float
            The mean of `score_samples`, over the rows that have one.
        """
        return self.likelihood(X, sample_weight).mean

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Give Akaike's information criterion.

        Parameters
        ----------
        X : array, DataFrame, xarray object, path or Summary
            Usually the training data.
        sample_weight : array with one value for each sample, optional

        Returns
        -------
        float
            Lower is better.
        """
        return self.likelihood(X, sample_weight).aic

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """Give the Bayesian information criterion.

        Parameters
        ----------
        X : array, DataFrame, xarray object, path or Summary
            Usually the training data.
        sample_weight : array with one value for each sample, optional

        Returns
        -------
        float
            Lower is better.
        """
        return self.likelihood(X, sample_weight).bic

    def likelihood(self, X: Any, sample_weight: Any = None) -> Likelihood:
        """Give the log-likelihood and both information criteria from one pass.

        Parameters
        ----------
        X : array, DataFrame, xarray object, path or Summary
            Samples by the model's features.
        sample_weight : array with one value for each sample, optional

        Returns
        -------
        Likelihood
            With `total`, `mean`, `n_samples`, `n_parameters`, `aic` and `bic`. If the training rows had memory, both
            criteria count each row as `worth` independent ones, as `select` does.
        """
        if isinstance(X, Summary):
            total, count = self._summary_total(X, sample_weight)
        else:
            table, weights = self._match_weighted(X, sample_weight)
            total, count = self._likelihood_total(table, weights)
        return Likelihood(total, count, self.n_parameters_, self._row_worth())

    def _row_worth(self, dynamic: bool = False) -> float:
        """The independent rows that one row is worth to a choice of size, given the training rows' memory.

        Where the choice is among `dynamic` models, which allow for the factors' memory, only that of the noise counts.
        """
        if dynamic:
            return 1 / self._memory().inflation("noise")
        counted = self._counted_rows()
        return rows_for_size(counted, int(self.modelled_features().sum()), self._memory()) / counted

    def _summary_total(self, summary: Summary, sample_weight: Any) -> tuple[float, float]:
        self._require_fit()
        if summary.is_polychoric:
            raise ValueError("A Summary of polychoric correlations has no likelihood. Score the data itself.")
        if self.anomalies_ is not None:
            raise ValueError("This model is of anomalies, and a Summary has no times. Score the data itself.")
        moments = summary.ordered_as(self.layout_)
        if summary.sampling or self.weighting == "sampling":
            moments = moments.reweighted(moments.kish_scale)
        scaling = self._scaling()
        factors = self._factors()
        if len(factors.weights) > 1 or sample_weight is not None or not moments.count[scaling.columns].all():
            raise ValueError(
                "A Summary can be scored only by PCA, PPCA or FA, with no sample_weight, and if it has every feature."
            )
        with naming_features(self.layout_):
            moments.refuse_gaps("Scoring a Summary", scaling.columns)
        with self._trusting():
            check_same_scale(self._assumes(), summary)
            check_values(moments, self.modelled_features(), self.layout_)
        offset = (moments.mean[scaling.columns] - scaling.mean) * scaling.gain
        covariance = moments.exact_scatter.select(scaling.columns, scaling.gain).gram / moments.weight
        mean = factors.expected_log_likelihood(offset, covariance)
        return float((mean + np.log(scaling.gain).sum()) * moments.weight), moments.weight


class Generative(Density):
    """A model that was fitted by its likelihood, and so can predict and draw values."""

    history_: Array
    log_likelihood_: float
    bayesian_: bool
    deviation_scale_: float

    def _check_start(self, start_from: Any) -> None:
        if not isinstance(start_from, Generative) or not start_from.is_fitted:
            raise TypeError(f"start_from must be a fitted {type(self).__name__}, not {start_from!r}.")

    def _with_start(self, problem: Problem, table: Table, start_from: Any) -> Problem:
        if start_from is None:
            return problem
        given = start_from._as_initial_model(table.layout)
        clusters = self.get_params(deep=False).get("n_clusters", 1)
        if len(given.model.weights) != clusters:
            raise ValueError(f"start_from has {len(given.model.weights)} cluster(s), and this model {clusters}.")
        return replace(problem, em_settings=replace(problem.em_settings, initial=given))

    def _start_parameters(self) -> list[Any]:
        """What a checkpoint knows this model by, when a fit starts from it. The order is a stored format."""
        return [self.components_, self.noise_variance_, self.mean_, self.scale_]

    def _as_initial_model(self, layout: Layout) -> InitialModel:
        """The model as a start for data with this layout."""
        order = match(layout, self.layout_, "the data")
        order = np.arange(layout.width) if order is None else order
        scaling = self._scaling()
        factors = self._factors()
        place = np.searchsorted(scaling.columns, order).clip(max=len(scaling.columns) - 1)
        noise = factors.noise[:, place] * (scaling.columns[place] == order)  # zero marks a feature that it lacks
        means = factors.means / scaling.gain + scaling.mean
        model = Factors(factors.weights, means[:, place], factors.loadings[:, place], noise)
        return InitialModel(model, self.scale_[order], self.feature_weights_[order])

    def _predictive_factors(self) -> Factors:
        scaling = self._scaling()
        factors = self._factors()
        if self.bayesian_:
            fitted = self._fitted_attributes()
            loadings, covariance = (
                fitted[name].reshape(len(factors.weights), -1, self.n_features_in_).take(scaling.columns, axis=2)
                for name in ("loading_mean_", "loading_covariance_")
            )
            factors = replace(factors, loadings=loadings.mT, uncertainty=Uncertainty(covariance.transpose(1, 0, 2)))
        return factors

    def _imputation(self, deviation_scale: Any = 1.0, compiled: bool = False) -> Inference:
        """Inference that allows for the uncertainty of the loadings. The scale may differ between modelled features."""
        return Inference(self._scaling(), self._predictive_factors(), self.mean_, deviation_scale, compiled)

    def _deviation_scales(self, reference: Any) -> Any:
        """The factors with which the predictive deviations of the modelled features hold in unseen entries."""
        if reference is not None:
            rows = self._reference_rows(reference, self._filling_needs())
            fold = Fold(rows, self._predictive_factors(), self.n_samples_)
            return Calibration.of([fold], rows, self._monitor_of(rows), fills=True).deviation_scales
        if "validation_" in vars(self):  # select has hidden entries from whole fits
            return self.deviation_scale_
        found = self._learnt().calibration
        if found is None or found.count != self.n_components_:
            with self._trusting():
                self._doubt_calibration("predictive deviations")
            return self.deviation_scale_
        return self.deviation_scale_ * found.deviation_scales[self.modelled_features()]

    def _weightless(self) -> Array:
        """The features that were given no weight for where they lie, as a pole is, and not in order to mask them."""
        return np.flatnonzero((self.feature_weights_ == 0) & isinstance(self.feature_weights, str))

    def _results(
        self, problem: Problem, solution: Solution[Any], layout: Layout, period: Period | None = None
    ) -> tuple[Fitted, list[Note]]:
        """Features without weight keep their climatology and trend, which filling them needs."""
        fitted, notes = super()._results(problem, solution, layout, period)
        fitted |= baseline_errors.attributes(solution, period)
        first = solution.first
        if not len(weightless := self._holding(fitted)._weightless()):
            return fitted, notes
        features = replace(first.features, present=np.union1d(first.features.present, weightless))
        removed = anomalies.attributes(replace(first, features=features), period)
        return fitted | {name: removed[name] for name in ("climatology_", "trend_")}, notes

    def _learn(self, sample: Panel) -> Learnt:
        columns = self._weightless()
        table = regress_weightless(self._imputation(), sample, columns) if len(columns) else None
        return replace(super()._learn(sample), weightless=table)

    def _filling_weightless(self, fill: RowFunction) -> RowFunction:
        """A function that fills a panel, followed by filling the features without weight."""
        if not len(columns := self._weightless()):
            return fill
        table = self._learnt().weightless
        removed = self.trend_ if self.climatology_ is None else self.climatology_
        if table is None or (removed is not None and np.isnan(removed[:, columns]).all()):
            text = (
                f"{len(columns)} feature(s), such as {self.layout_.name_of(columns[0])}, have no weight under "
                f'feature_weights="{self.feature_weights}", and the fit learnt nothing of them, so their gaps are not '
                "filled. To fill them, give weights that are small there but not zero."
            )
            warnings.warn(text, stacklevel=3)
        return fill if table is None else Weightless(fill, table, columns)

    def _reduce_imputed(self, table: Table, hide: Callable[[Panel], Panel], kernel: Callable[..., Sums]) -> Sums:
        """Make a pass with `kernel(fill, whole, panel)`, where `fill` takes rows after `hide`, as `impute` does.

        It gives their values and deviations (n, 2, D). If it must have `whole` panels, there is a first sweep too.
        """
        table = as_anomalies(self, table)
        needs = self._needs_along(table, self._filling_needs())
        hidden = replace(table, matrix=replace(table.matrix, edit=hide))
        imputation = self._along_series(
            table, self._imputation(), partial(reduce_rows, hidden, needs=needs, label="condensing")
        )
        fill = self._with_baseline_errors(table, imputation.impute_with_deviation)
        return reduce_rows(table, partial(kernel, fill, imputation.in_series is not None), needs, "validating")

    def _filling_needs(self) -> Needs:
        clusters, width, count = self._factors().loadings.shape
        return filling_needs(self._needs(), width, count, clusters, self.bayesian_)

    def _filling_saving(self, rows: int) -> float:
        clusters, width, count = self._factors().loadings.shape
        return filling_saving((rows, width), count, clusters, self.bayesian_)

    def _training_likelihood(self) -> Likelihood:
        """The log-likelihood and information criteria of the training data, with no pass."""
        self._require_fit()
        return Likelihood(
            self.log_likelihood_ * self.n_samples_, self.n_samples_, self.n_parameters_, self._row_worth()
        )

    def _unit_powers(self) -> dict[str, int]:
        """Factor scores have no unit, and loadings have that of the scaled features."""
        return {"scores": 0, "components_": 1}

    def impute(self, X: Any, return_std: bool = False, reference: Any = None, bounds: Any = None) -> Any:
        """Fill each gap with its predictive mean, given the rest of its row; with `dynamics`, of its series.

        Parameters
        ----------
        X : array, DataFrame, xarray object or path
            Samples by the model's features, with NaN for gaps.
        return_std : bool, default False
            Whether to give the predictive deviations too.
        reference : the same as `X`, optional
            Rows that were not fitted, on which the deviations are calibrated in place of the fit's own held-out rows.
        bounds : (low, high), optional
            A fill beyond one of these is set to it. Either may be None. By default they are the data's valid range.

        Returns
        -------
        filled : array, DataArray or Dataset
            Shaped and labelled like `X`, and lazy if it is. Observed entries and masked features are untouched.
        deviation : the same, only with `return_std`
            It is 0 where a value was observed. It allows for the uncertainty of the loadings if `bayesian_`, and is
            scaled so that 95% intervals cover 95% of the entries that were hidden in held-out rows.
        """
        table = self._match_input(X)
        return self._imputed(table, return_std, reference, limits_of(table, bounds))

    def _imputed(self, table: Table, return_std: bool, reference: Any, limits: Array | None, starts: Any = None) -> Any:
        """`impute` of a matched table. `starts` has the states before its series, if the factors have memory."""
        width = self.n_features_in_
        needs = self._filling_needs() if return_std else without_deviations(self._filling_needs(), width)
        needs = self._needs_along(table, needs)
        tail = (2, width) if return_std else (width,)
        compiled = table.sized and compiles(table, tail, needs, self._filling_saving(table.matrix.shape[0]))
        imputation = self._imputation(self._deviation_scales(reference) if return_std else 1.0, compiled)
        imputation = self._along_series(
            table, imputation, partial(reduce_as_mapped, table, tail, needs, compiled), starts
        )
        fill = self._filling_weightless(imputation.impute_with_deviation if return_std else imputation.impute)
        if return_std:
            fill = self._with_baseline_errors(table, partial(widened, self._widening(table), fill))
        raw, fill = restoring(table, fill, True)
        values = map_rows(
            raw, fill if limits is None else partial(limited, limits, fill), tail, needs, compiled=compiled
        )
        if not return_std:
            return table.like_input(values)
        return table.like_input(values[..., 0, :]), table.like_input(values[..., 1, :], "predictive deviation of {}")

    def _with_baseline_errors(self, table: Table, fill: RowFunction) -> RowFunction:
        errors = baseline_errors.errors_of(self, table)
        return fill if errors is None else partial(errors.added, fill)

    def _needs_along(self, table: Table, needs: Needs) -> Needs:
        """The needs of a sweep over a table, with whatever it takes to follow its series."""
        return needs

    def _along_series(
        self, table: Table, inference: Inference, sweep: Callable[..., Panel], starts: Any = None
    ) -> Inference:
        """Inference that allows for the other rows of a table, where they matter. `sweep` runs a kernel over it."""
        return inference

    def _drawing(self, n_samples: int, seed: int) -> Callable[[slice, np.random.Generator], Array]:
        """The function that draws some of so many rows, in the model's units."""
        return partial(_drawn, self._factors())

    def sample(self, n_samples: int, random_state: Any = None) -> Any:
        """Draw rows from the model, lazily.

        Parameters
        ----------
        n_samples : int
        random_state : int or NumPy generator, optional
            By default the model's own.

        Returns
        -------
        Dask array of shape (n_samples, n_features), or a DataArray or Dataset on the training input's grid
        """
        self._require_fit()
        check_count("n_samples", n_samples, MOST_LENGTH)
        seed = int(generator_of(self.random_state if random_state is None else random_state).integers(2**63))
        drawing = self._drawing(n_samples, seed)
        decoder = self._undoing(Decoder(self._scaling(), self.mean_))
        width = self.n_features_in_
        rows = max(1, 2**21 // width)
        (count,) = chunk_counts([n_samples], [rows], f"a draw of n_samples={n_samples}")
        chunks = ((rows,) * (count - 1) + (n_samples - rows * (count - 1),), (width,))

        def draw(block_id: Any = None) -> Array:
            some = slice(rows * block_id[0], min(rows * (block_id[0] + 1), n_samples))
            return decoder(drawing(some, np.random.default_rng([seed, block_id[0]])))

        values = da.map_blocks(draw, chunks=chunks, meta=np.empty((0, 0)))
        if self.layout_.kind == "array":
            return values
        taken = {dim for field in self.layout_.fields for dim in field.dims}
        return self.layout_.label(values, ("draw" if "sample" in taken else "sample",))

    def _key_facts(self) -> dict[str, str]:
        return super()._key_facts() | {"log-likelihood": f"{self.log_likelihood_:.6g} a row"}


def _drawn(factors: Factors, rows: slice, generator: np.random.Generator) -> Array:
    return factors.draw(rows.stop - rows.start, generator)
