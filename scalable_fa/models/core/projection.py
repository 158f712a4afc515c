"""How new rows become the anomalies that a model describes, and the doubts that this can raise."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from scalable_fa.algebra.moments.binomial import refuse_codes
from scalable_fa.algebra.moments.regression import Coefficients, Regression
from scalable_fa.algebra.rows.baseline import Baseline, Design
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.types import Array
from scalable_fa.data.table import Table
from scalable_fa.data.time.seasons import Scheme
from scalable_fa.data.time.times import EPOCH_YEAR
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.system.doubts import DoubtError, doubt, trusted
from scalable_fa.models.core import doubts
from scalable_fa.models.core.anomalies import as_anomalies, check_base_period, scheme_for
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.core.fit import naming_features
from scalable_fa.models.core.rowwise import reduce_rows
from scalable_fa.solvers.plan.costs import FLOAT
from scalable_fa.solvers.plan.em_costs import map_needs

Anomalies: TypeAlias = bool | Literal["own"]

# Raw values are told from anomalies only where their usual level is so many deviations from zero. After a fit to
# `FEW_ROWS` independent rows it must be twice as far, as both the level and the deviation are then uncertain.
FAR_FROM_ZERO = 4
FEW_ROWS = 10
FEWEST_FEATURES = 3  # one or two that fall to zero are failed sensors
MOST_OF_THEM = 0.8
OTHER_SIGN = 0.02  # the least share of anomalies whose sign is not that of the level
LEAST_SPREAD = 0.02  # of anomalies, in deviations; values that vary less are a plant at rest
ROWS_CHECKED = 32  # of each panel
FEATURES_CHECKED = 64

# A line may be carried for so many lengths of the training record, and any trend for so many years.
TREND_LENGTHS = 5
TREND_YEARS = 2


def prepared(model: Any, table: Table, anomalies: Anomalies) -> Table:
    """A matched table whose panels are checked as they are read, and have lost what `anomalies` says they hold."""
    check_choice("anomalies", anomalies, (False, True, "own"))
    if anomalies == "own":
        table = _with(table, check=doubts.fill_check(model, table)).with_sizes()
        return _with(table, baseline=_as_modelled(model, _own_baseline(model, table)))
    if anomalies:
        return _as_given_anomalies(model, table)
    table = as_anomalies(model, table)
    baseline = table.matrix.baseline
    if baseline is not None:
        _check_trend(model, baseline)
    if model.standardize == "binomial":  # whose range is known, and need not be judged
        return _with(table, check=partial(refuse_codes, np.flatnonzero(~np.isnan(model.mean_))))
    return _with(table, check=Checks.of(doubts.fill_check(model, table), _level_check(model, baseline, False)))


def _with(table: Table, **changes: Any) -> Table:
    return replace(table, matrix=replace(table.matrix, **changes))


def _as_given_anomalies(model: Any, table: Table) -> Table:
    """A table of anomalies. They need no times. A model of raw values takes them as departures from its mean."""
    fills = doubts.fill_check(model, table)
    fills = fills and replace(fills, mean=0 * fills.mean)
    table = _with(table, check=Checks.of(fills, _level_check(model, None, True)))
    if model.anomalies_ is not None:
        return table
    table = table.with_sizes()
    nothing = Baseline(Scheme(None, 0).design(table, growing=True), np.zeros((1, model.n_features_in_)))
    return _with(table, baseline=_as_modelled(model, nothing))


def _as_modelled(model: Any, baseline: Baseline) -> Baseline:
    """A baseline that leaves anomalies; or for a model of raw values, one that leaves them plus the model's mean."""
    if model.anomalies_ is not None:
        return baseline
    return replace(baseline, coefficients=baseline.coefficients - np.nan_to_num(model.mean_))


def _own_baseline(model: Any, table: Table) -> Baseline:
    """A table's own climatology and trend, of the kinds that the model removed, or else its mean. It takes a pass."""
    scheme = scheme_for(model) or Scheme(None, 0)
    design = scheme.begun_on(table).design(table, growing=True)
    if design.base is not None and not design.base.any():  # as in a control run, whose years are only a count
        design = replace(design, base=None)
    check_base_period(design)
    rows, width = table.matrix.shape
    if rows <= design.size:
        raise ValueError(
            f'anomalies="own" takes {design.size} number(s) from each feature, which leaves nothing of these {rows} '
            "sample(s). Give a longer record, or make the anomalies yourself and pass anomalies=True."
        )
    with naming_features(model.layout_):
        found = fit_baseline(table, design, with_baseline(map_needs(width, 1), design, width))
    return Baseline(design, found.values)


def with_baseline(needs: Needs, design: Design, width: int) -> Needs:
    """The needs of a pass that also fits a design to so many features."""
    size = design.size * width * FLOAT * (1 if design.base is None else 2)
    return replace(needs, statistic=(design.n_terms + 2) * size, solver=needs.solver + 4 * size)


def fit_baseline(table: Table, design: Design, needs: Needs) -> Coefficients:
    """Regress each of a table's features on a design, in one pass."""
    return reduce_rows(table, partial(Regression.of, design), needs, "climatology").solve(design.harmonics)


def _reach(model: Any) -> float:
    """How far from the origin of its trend a model's training rows lie; 0 if it has no trend, or does not say."""
    described = model.anomalies_ or {}
    return described.get("reach", described.get("half_span", 0.0))


def _check_trend(model: Any, baseline: Baseline) -> None:
    """Stop if a trend would be carried far beyond the training rows, and change by more than a deviation on the way."""
    design = baseline.design
    half_span = _reach(model)
    if not (design.degree and half_span and design.times.size):
        return
    offsets = design.times.ravel() - design.origin
    farthest = offsets[np.abs(offsets).argmax()]
    beyond = abs(farthest) - half_span
    calendar = model.anomalies_["calendar"]
    if beyond <= max(2 * half_span * TREND_LENGTHS / design.degree, TREND_YEARS if calendar else 0):
        return
    powers = np.arange(1, design.degree + 1)
    change = (farthest**powers - np.copysign(half_span, farthest) ** powers) @ model.trend_[1:]
    deviation = doubts.input_deviation(model)
    known = (deviation > 0) & np.isfinite(change)
    size = np.sqrt(np.mean((change[known] / deviation[known]) ** 2)) if known.any() else 0.0
    if size <= 1:
        return
    first, last, reached = (_rough_time(design.origin + step, calendar) for step in (-half_span, half_span, farthest))
    doubt(
        "distant_trend",
        f"The model's trend was fitted from {first} to {last}, and would be carried to {reached}, which moves "
        f"the features by {size:,.1f} deviations. If the data has a clock or a trend of its own, as a control run has, "
        'give transform anomalies="own" (--anomalies own). Otherwise fit a longer record, or leave out detrend.',
    )


def _rough_time(number: float, calendar: str) -> str:
    """One of `Labels.numbers` as text. A date is given as its year, which is the same on any calendar."""
    return str(int(np.floor(EPOCH_YEAR + number + 0.01))) if calendar else f"{number:.6g}"


@dataclass(frozen=True, eq=False)
class Checks:
    """Several checks of a panel, as one."""

    checks: tuple[Any, ...]

    @classmethod
    def of(cls, *checks: Any) -> Checks | None:
        """Those that are not None, if there are any."""
        given = tuple(check for check in checks if check is not None)
        return cls(given) if given else None

    def __call__(self, panel: AnyPanel) -> None:
        for check in self.checks:
            check(panel)


@dataclass(frozen=True, eq=False)
class LevelCheck:
    """A check that new rows are raw values, or that they are anomalies if they were `declared` so.

    Attributes
    ----------
    columns : (C), some features whose usual level is far from zero
    mean, seasons : that level is the mean (C) plus any seasonal cycle
    deviation : (C), that of the training rows about it
    far : (C), how far from zero a level must be to count
    """

    columns: Array
    mean: Array
    seasons: Baseline | None
    deviation: Array
    far: Array
    declared: bool

    def __call__(self, panel: AnyPanel) -> None:
        rows = _evenly(np.arange(len(panel.index)), ROWS_CHECKED)
        values = panel.values_at(rows, self.columns).astype(float)
        levels = self.mean if self.seasons is None else self.mean + self.seasons.values(panel.index[rows])
        levels = np.broadcast_to(levels, values.shape)
        telling = np.isfinite(values) & (np.abs(levels) > self.far)
        if telling.any(axis=0).sum() < FEWEST_FEATURES:
            return
        scaled = (values / self.deviation)[telling]
        values = values[telling]
        levels = levels[telling]
        shares = values / levels
        if self.declared and np.mean(np.abs(shares - 1) < 0.25) > MOST_OF_THEM:
            raise DoubtError(
                "anomalies",
                f"With anomalies=True the data should be near zero, but it looks like raw values: about "
                f'{np.median(np.abs(values)):.4g}, as in the fit. Leave out anomalies, or pass "own".',
            )
        if self.declared or np.mean(np.abs(shares) < 0.5) <= MOST_OF_THEM:
            return
        if np.mean(shares < 0) > OTHER_SIGN and np.median(np.abs(scaled)) > LEAST_SPREAD:
            raise DoubtError(
                "anomalies",
                f"The data looks like anomalies: it varies about zero where the training rows were about "
                f"{np.median(np.abs(levels)):.4g} in size, so the model would take its mean or climatology from it a "
                "second time. Give raw values, or give transform anomalies=True (--anomalies given).",
            )


def _evenly(items: Array, most: int) -> Array:
    """At most so many items, evenly spaced."""
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def _level_check(model: Any, baseline: Baseline | None, declared: bool) -> LevelCheck | None:
    """The check of rows that lose a `baseline`, or None if the doubt is settled or no level is far from zero.

    The level leaves out any trend, which far from the training rows may be anything.
    """
    if "anomalies" in trusted():
        return None
    deviation = doubts.input_deviation(model)
    described = model.anomalies_
    terms = 0 if described is None else len(described["groups"]) + described["degree"]
    free_rows = model.n_effective_ * (1 - terms / model.n_samples_)
    far = FAR_FROM_ZERO * (1 + FEW_ROWS / max(free_rows, 0.1)) * deviation
    if model.trend_ is not None:  # a level that the trend takes to zero within the record tells nothing
        far = far + 2 * _reach(model) ** np.arange(1, len(model.trend_)) @ np.abs(model.trend_[1:])
    mean = model.mean_ if baseline is not None else doubts.usual_level(model)
    largest = np.abs(mean)
    if baseline is not None:
        design = baseline.design
        seasonal = np.delete(baseline.coefficients, np.s_[2 * design.harmonics : design.n_terms], axis=0)
        largest = largest + np.fmax.reduce(np.abs(seasonal))
    columns = _evenly(np.flatnonzero((largest > far) & (deviation > 0)), FEATURES_CHECKED)
    if len(columns) < FEWEST_FEATURES:
        return None
    seasons = None if baseline is None else Baseline(replace(design, degree=0), seasonal[:, columns])
    return LevelCheck(columns, mean[columns], seasons, deviation[columns], far[columns], declared)
