"""The findings of a first pass, which every solver works from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.features import Features, Treatment
from scalable_fa.algebra.moments.memory import Series
from scalable_fa.algebra.moments.moments import ONE_ROW, Moments
from scalable_fa.algebra.moments.scatter import Scatter
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.spectrum import rounding_variance
from scalable_fa.algebra.statistics.memory import estimate_memory
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.first_pass import anomalies
from scalable_fa.solvers.first_pass.anomalies import Removal
from scalable_fa.solvers.first_pass.by_columns import InnerProducts, survey_columns
from scalable_fa.solvers.first_pass.by_rows import (
    SERIES,
    Kernel,
    as_series,
    same_rows,
    series_sample,
    survey_with,
    with_gaps_at_the_mean,
)
from scalable_fa.solvers.first_pass.forms import SnapshotMethod
from scalable_fa.solvers.passes import Passes

UNDER_TWO_ROWS = 2 - 1e-6  # weights that were scaled to sum to 2 may fall short by rounding
WEIGHTS_REMEDY = 'Scale them to sum to the number of samples, or pass weighting="sampling".'


class TooFewRowsError(ValueError):
    """There is nothing to fit yet, though more rows could change that."""


@dataclass(frozen=True)
class FirstPass:
    """The moments of the data and what they settle about each feature, from its rows or from a `Summary`.

    Attributes
    ----------
    epsilon : the precision that the rows were stored at
    extras : the statistics of the extra kernels of a pass by rows, by name. One that is a `Panel` of whole rows is of
        their anomalies, and has their final weights. Any other is of the raw rows.
    series : the values that the rows' memory was estimated from
    growing : whether more rows may come, so that too few of them is no fault
    unfilled : where gaps count as means, the moments of the observed entries, without their scatter
    inner : the inner products of the rows, if the pass was by columns
    removal : what was taken from the rows, if all of this is of their anomalies. It keeps the weights as they were.
    weight_scale : what the rows' weights were multiplied by, if they are sampling weights
    """

    moments: Moments
    features: Features
    treatment: Treatment
    epsilon: float
    extras: dict[str, Any] = field(default_factory=dict)
    series: Series | None = None
    growing: bool = False
    unfilled: Moments | None = None
    inner: InnerProducts | None = None
    removal: Removal | None = None
    weight_scale: float = 1.0

    @classmethod
    def of_rows(cls, passes: Passes, treatment: Treatment, kernels: dict[str, Kernel] | None = None) -> FirstPass:
        """Read the data once."""
        inner = None
        extras: dict[str, Any] = {}
        sample = series_sample(passes, treatment)
        kernels = {**(kernels or {}), SERIES: sample}
        removal = None
        by_columns = isinstance(passes.route.form, SnapshotMethod)
        if treatment.design is not None:
            passes.subtract(None)
            if by_columns:
                removal, moments, inner = anomalies.by_columns(passes, treatment)
            else:
                removal, moments, extras = anomalies.by_rows(passes, treatment, kernels)
        elif by_columns:
            read = partial(survey_columns, passes, treatment)
            moments, inner = passes.checkpoint.once(passes.route.stage, read, partial(same_rows, passes))
        else:
            (moments,), extras = survey_with(passes, treatment, kernels)
        if inner is not None:
            passes.sample = inner.sample
        unfilled = None
        if treatment.missing == "mean" and moments.holes[moments.count > 0].any():
            unfilled = replace(moments, scatter=None)
            moments = with_gaps_at_the_mean(passes, treatment, moments)
        baseline = removal.baseline if removal else None
        series = as_series(sample, inner.picked if inner else extras.pop(SERIES, None), baseline)
        memory = estimate_memory(series) if series else None
        first = cls.of_moments(replace(moments, memory=memory), treatment, passes.epsilon)
        removal = removal and removal.remembering(memory)
        if (scale := first.weight_scale) != 1:
            passes.reweight(scale)
            unfilled = unfilled and unfilled.reweighted(scale)
            inner = inner and inner.reweighted(scale)
        extras = {name: _as_fitted(statistic, baseline, scale) for name, statistic in extras.items()}
        first = replace(first, unfilled=unfilled)
        features = first.features
        if moments.size == passes.shape[0] and not first.observed.holes[features.present].any():
            features = replace(features, missing="none")  # so that later passes do not look for gaps
        return replace(first, features=features, extras=extras, series=series, inner=inner, removal=removal)

    @classmethod
    def of_moments(cls, moments: Moments, treatment: Treatment, epsilon: float, growing: bool = False) -> FirstPass:
        """Settle the features, or raise if there is nothing to fit."""
        moments.check()
        scale = moments.kish_scale if treatment.sampling else 1.0
        moments = moments.reweighted(scale)
        if moments.size < 2:
            raise TooFewRowsError("A fit needs at least 2 samples, but the input has only 1 sample.")
        # Kish's number may be under 2, and is then still the right count for a variance with ddof=1.
        if moments.weight <= (ONE_ROW if treatment.sampling else UNDER_TWO_ROWS):
            raise TooFewRowsError(
                f"A fit needs at least 2 samples, but the input has weights that sum to {moments.weight:g}, "
                f"and weights are frequencies. {WEIGHTS_REMEDY}"
            )
        features = Features.of(moments, treatment.weights, treatment.groups, treatment.missing, treatment.center)
        if not len(features.present):
            raise ValueError('No feature is left: each is masked, or has a gap and missing="drop_features" drops it.')
        if not len(features.varying) and treatment.design is not None:
            raise TooFewRowsError(
                f"The climatology and trend, with {treatment.design.size} number(s) for each feature, leave no "
                f"variance in these {moments.size} samples. Use a longer record, or larger groups."
            )
        if not len(features.varying):
            raise TooFewRowsError("Every feature is constant, so there is no variance to explain.")
        return cls(moments, features, treatment, epsilon, growing=growing, weight_scale=scale)

    @property
    def observed(self) -> Moments:
        """The moments of the entries that were read."""
        return self.unfilled or self.moments

    @property
    def raw(self) -> Moments:
        """The same, before any baseline was taken from them."""
        return self.removal.raw if self.removal else self.observed

    @property
    def baseline(self) -> Baseline | None:
        """What was taken from the rows, if anything."""
        return None if self.removal is None else self.removal.baseline

    def with_baseline(self, coefficients: Array) -> FirstPass:
        """The same, of a baseline whose coefficients EM has fitted anew."""
        assert self.removal is not None
        fitted = replace(self.removal.coefficients, values=coefficients, outside_base=None)
        return replace(self, removal=replace(self.removal, coefficients=fitted))

    @property
    def free_rows(self) -> int:
        """The most directions that the rows can span, once their mean or their baseline is taken from them."""
        size = self.moments.size
        if self.removal is None or self.moments.dropped or self.observed.holes[self.features.present].any():
            return size - 1 if self.treatment.center else size
        return size - self.removal.coefficients.rank

    @property
    def notes(self) -> list[Note]:
        """What the user should know about the data, whatever the model."""
        removal = self.removal
        notes = self.raw.notes()
        notes += removal.notes(self.features.present) if removal else []
        return [*notes, *self._lone_notes(), *self._dropping_notes()]

    def _dropping_notes(self) -> list[Note]:
        moments = self.moments
        kept, dropped, noun = moments.size, moments.dropped, "rows"
        if self.treatment.missing == "drop_features":
            kept = len(self.features.present)
            dropped = int((moments.seen & (self.treatment.weights > 0)).sum()) - kept
            noun = "features"
        text = (
            f'missing="drop_{noun}" leaves only {kept:,} of the {kept + dropped:,} {noun}, which may not be typical. '
            'PPCA and FactorAnalysis use every observed entry with missing="marginalize".'
        )
        return [Note(text)] if dropped > kept else []

    def _lone_notes(self) -> list[Note]:
        present = self.features.present
        lone = present[self.observed.size - self.observed.holes[present] == 1]
        text = (
            f"{len(lone)} feature(s), such as {{feature}}, are observed only once and so pass "
            "for constants. Mask them with a feature weight of 0."
        )
        return [Note.about(lone, text)] if len(lone) else []

    def covariance(self, scaling: Scaling) -> Scatter:
        """The covariance (ddof=0) of the scaled rows. Gaps would shrink it, so it refuses them."""
        moments = self.moments
        moments.refuse_gaps("A covariance from one pass", scaling.columns)
        covariance = moments.exact_scatter.select(scaling.columns, scaling.gain / np.sqrt(moments.weight))
        if self.treatment.center:
            return covariance
        return covariance.plus_row(moments.mean[scaling.columns] * scaling.gain)

    def variance(self, scaling: Scaling) -> Array:
        """The variance (ddof=0) of each scaled feature."""
        return self.features.variance[scaling.columns] * scaling.gain**2

    def rounding(self, scaling: Scaling) -> Array:
        """The variance that rounding alone can give each scaled feature."""
        raw = self.removal.raw if self.removal else self.moments
        mean = raw.mean[scaling.columns] * scaling.gain
        return rounding_variance(mean, self.variance(scaling), self.epsilon)


def _as_fitted(statistic: Any, baseline: Baseline | None, scale: float) -> Any:
    """Picked rows as later sweeps see them: less any baseline, and with their weights times `scale`."""
    if not isinstance(statistic, Panel):
        return statistic
    rows = statistic if baseline is None else baseline.remove(statistic)
    return rows if rows.weights is None else replace(rows, weights=rows.weights * scale)
