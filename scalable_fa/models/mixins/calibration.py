"""`Calibrated`: a model that checks its p-values and deviations on rows that are held out of its fit.

A fit only keeps a sample of its rows. The calibration is worked out when it is first needed, and takes the place of
the sample when the model is saved or pickled.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from scalable_fa.algebra.latent.calibration import Calibration, Extrapolation
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.holdout import Holdout
from scalable_fa.algebra.latent.monitor import Healthy, Monitor
from scalable_fa.algebra.latent.tails import ScaledChiSquare, Tail
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Panel, Rows, Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout
from scalable_fa.data.table import Table
from scalable_fa.data.time.times import Period
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.system.blas import blas_threads
from scalable_fa.engine.system.doubts import doubt
from scalable_fa.models.core import rowwise
from scalable_fa.models.core.fit import Fitted
from scalable_fa.models.core.memo import remembered
from scalable_fa.models.core.model import Model
from scalable_fa.models.storage.migrations import Stored
from scalable_fa.solvers.passes import Passes
from scalable_fa.solvers.plan.spread import Spread
from scalable_fa.solvers.problem import Problem, Solution
from scalable_fa.solvers.samples import in_order

FEWEST_ROWS = 10  # of a sample
FEWEST_HEALTHY = 20  # rows of a reference
REFERENCE_ROWS = 4096  # that are used, if the budget allows
PER_FEATURE = ("levels", "inflation", "deviation_scales")


@dataclass(frozen=True)
class Learnt:
    """What is kept of a sample: any calibration, and any table by which features without weight are filled."""

    calibration: Calibration | None = None
    weightless: Array | None = None


class Calibrated(Model):
    """A model with a distribution for the rows, which is checked on held-out ones."""

    n_observed_: Array
    noise_variance_: Any
    # A sample of the training rows, as anomalies if the model is of those; or what was learnt from one.
    _held_out: Panel | Learnt = Learnt()

    @abstractmethod
    def _factors(self) -> Factors:
        """The distribution of the modelled features in the model's units, with a standard normal prior."""

    def _before_first_pass(self, passes: Passes) -> None:
        passes.keep_sample()

    def _holding_out(self, sample: Panel | None, baseline: Baseline | None = None) -> Fitted:
        if sample is None:
            return {"_held_out": Learnt()}
        return {"_held_out": sample if baseline is None else baseline.remove(sample)}

    def _results(
        self, problem: Problem, solution: Solution[Any], layout: Layout, period: Period | None = None
    ) -> tuple[Fitted, list[Note]]:
        fitted, notes = super()._results(problem, solution, layout, period)
        if period is not None and fitted["trend_"] is not None:
            fitted["anomalies_"] = fitted["anomalies_"] | {"half_span": (period.end - period.start) / 2}
        return fitted, notes

    def _learnt(self) -> Learnt:
        """What the held-out rows say of the model as it is now."""
        held = self._held_out
        if isinstance(held, Learnt):
            return held
        with blas_threads():
            return remembered(self, "learnt", lambda: self._learn(held))

    def _learn(self, sample: Panel) -> Learnt:
        return Learnt(self._calibrate(in_order(sample)))

    def _calibrate(self, sample: Panel) -> Calibration | None:
        """None if the rows are too few, or the components too many, for any of them to be held out."""
        scaling = self._scaling()
        rows = replace(scaling, missing="drop_rows" if self.missing == "drop_rows" else "marginalize").rows(sample)[0]
        rows = replace(rows, weights=rows.weights * vars(self).get("weight_scale_", 1))
        factors = self._predictive_factors()
        size = len(rows) * self.n_samples_ / rows.weights.sum() if len(rows) else 0
        if len(rows) < FEWEST_ROWS or 0.8 * size < min(factors.count + 2, len(scaling.columns) + 2):
            return None
        # Where rows have memory, each in the sample stands for the neighbours that repeat it.
        stands_for = np.clip(self.n_samples_ / self.n_effective_, 1, max(size / len(rows), 1))
        rows = replace(rows, weights=rows.weights * stands_for)
        kept = list(vars(self).get("kept_", ()))
        counts = self.n_observed_[scaling.columns]
        holdout = Holdout(factors, rows, self.n_samples_, counts, sorted(kept) == list(range(len(kept))))
        gain = np.sqrt(self._baseline_optimism(np.minimum(counts, counts * size / self.n_samples_)))
        folds = (replace(fold, rows=replace(fold.rows, values=fold.rows.values * gain)) for fold in holdout.folds())
        found = Calibration.of(folds, rows, self._monitor_of(rows), fills=hasattr(self, "impute"))
        found = replace(found, count=self.n_components_, n_samples=float(self.n_samples_))
        return found.over(scaling.columns, self.n_features_in_)

    def _predictive_factors(self) -> Factors:
        """`_factors`, with the uncertainty of the loadings where the fit measured it."""
        return self._factors()

    def _monitor_of(self, sample: Rows) -> Monitor | None:
        """The monitor that the training rows give before any is held out; None for a model that has none."""
        return None

    def _baseline_optimism(self, rows: Any) -> Any:
        """How many times more the anomalies of new rows vary than those of the `rows` that gave the baseline."""
        described = self.anomalies_
        terms = 0 if described is None else max(len(described["groups"]) - 1, 0) + described["degree"]
        return (rows + terms) / np.maximum(rows - terms, 1)

    def _widening(self, table: Table) -> Callable[[Array], Array]:
        """From the numbers of a matched table's rows to how many times more they vary for the error of a trend."""
        baseline = table.matrix.baseline
        half_span = (self.anomalies_ or {}).get("half_span")
        if baseline is None or not half_span:
            return np.ones_like
        rows_per_mean = max(2 * self._memory().autocorrelation().sum() - 1, 1)
        return Extrapolation(baseline.design, half_span, self.n_samples_ / rows_per_mean)

    def _doubt_calibration(self, what: str) -> None:
        """Stop, since no held-out rows have shown that `what` holds."""
        doubt(
            "uncalibrated",
            f"This model's {what} have not been checked on held-out rows, and are too confident without that. That is "
            "so for a model of an earlier release, of a Summary, or of few rows for its components, and for one that "
            "was loaded before keep. Give healthy rows that were not fitted as reference= (--reference), or fit the "
            "rows again.",
        )

    def _every_row(self) -> Scaling:
        """The scaling that takes a row with gaps by its observed entries, even if the fit left such rows out."""
        return replace(self._scaling(), missing="raise" if self.missing == "raise" else "marginalize")

    def _reference_rows(self, reference: Any, needs: Needs) -> Rows:
        """Rows from across a reference, in one pass."""
        table = self._match_input(reference).with_sizes()
        kernel = Spread.of(table.matrix.shape, Resources.find(local=True).memory, least=REFERENCE_ROWS)
        sample = in_order(rowwise.reduce_rows(table, kernel, needs, "calibrating"))
        values = sample.values / np.sqrt(self._widening(table)(sample.index))[:, None]
        rows = self._every_row().rows(replace(sample, values=values))[0]
        if len(rows) < FEWEST_HEALTHY:
            raise ValueError(f"The reference needs at least {FEWEST_HEALTHY} rows, and has {len(rows)}.")
        return rows

    # No sample is saved or pickled. Copies share it.

    def _settled(self) -> Learnt:
        """`_learnt`; or nothing for a model that has no density, which can still be saved."""
        try:
            return self._learnt() if self.is_fitted or isinstance(self._held_out, Learnt) else Learnt()
        except (ValueError, np.linalg.LinAlgError):
            return Learnt()

    def _to_stored(self, keep_rows: bool) -> Stored:
        stored = super()._to_stored(keep_rows)
        return replace(stored, fitted=stored.fitted | _as_stored(self._settled()))

    @classmethod
    def _from_stored(cls, stored: Stored) -> Self:
        fitted = dict(stored.fitted)
        learnt = _take_learnt(fitted)
        model = super()._from_stored(replace(stored, fitted=fitted))
        model._held_out = learnt
        return model

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"_held_out": self._settled()} if "_held_out" in state else state

    def __copy__(self) -> Self:
        model = object.__new__(type(self))
        model.__dict__ = dict(vars(self))
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        model = memo[id(self)] = object.__new__(type(self))
        memo[id(self._held_out)] = self._held_out
        model.__dict__ = copy.deepcopy(dict(vars(self)), memo)
        return model


def _as_stored(learnt: Learnt) -> Fitted:
    fitted: Fitted = {} if learnt.weightless is None else {"weightless_regression_": learnt.weightless}
    if (found := learnt.calibration) is None:
        return fitted
    healthy = found.healthy and asdict(found.healthy)
    return fitted | {
        "calibration_": {"count": found.count, "n_samples": found.n_samples, "healthy": healthy},
        "feature_calibration_": np.array([getattr(found, name) for name in PER_FEATURE]),
    }


def _take_learnt(fitted: Fitted) -> Learnt:
    """Remove what `_as_stored` added. An earlier release stored none of it."""
    weightless = fitted.pop("weightless_regression_", None)
    if (facts := fitted.pop("calibration_", None)) is None:
        return Learnt(None, weightless)
    healthy = facts["healthy"]
    if healthy is not None:
        forms = tuple(ScaledChiSquare(**form) for form in healthy["forms"])
        healthy = Healthy(forms, tuple(Tail(**tail) for tail in healthy["tails"]))
    per_feature = fitted.pop("feature_calibration_")
    return Learnt(Calibration(facts["count"], facts["n_samples"], healthy, *per_feature), weightless)
