"""Judging a model by how well it fills entries that were hidden from it, in the shapes of the data's own gaps."""

from __future__ import annotations

import hashlib
import math
from dataclasses import astuple, dataclass, replace
from functools import partial
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from scalable_fa.algebra.latent.calibration import NORMAL_95
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.panel import Panel, fold_of_rows, row_hash
from scalable_fa.algebra.types import Array
from scalable_fa.data.output.publication import PathLike
from scalable_fa.data.output.storable import plain
from scalable_fa.data.summary import Summary
from scalable_fa.data.table import Table, open_table
from scalable_fa.engine.system.quiet import ignoring
from scalable_fa.models.core.checks import generator_of
from scalable_fa.models.core.fit import Input
from scalable_fa.models.mixins.likelihood import Generative
from scalable_fa.solvers.components import require_integer
from scalable_fa.solvers.routes import sampling_route
from scalable_fa.solvers.samples import choose_rows, in_order, pick

MOST_PATTERNS = 512
PATTERN_ENTRIES = 2**22  # in all the rows that are drawn for their gaps
ENOUGH_ROWS = 200  # with hidden entries; fewer rows than this are all used, a fold at a time
# No more folds are tried once so many entries show each candidate to be as good as the best, or far worse.
ENOUGH_ENTRIES = 500
AS_GOOD = 1.0002
FAR_WORSE = 1.25
SCATTERED = 0.1  # the share of a row that is hidden at random where the data has next to no gaps to imitate
RATIOS = np.geomspace(1e-3, 1e3, 2401)  # the edges of a histogram of errors over their deviations


@dataclass(frozen=True, repr=False)
class Hiding:
    """An edit of panels: the rows of one fold lose the entries that some other row lacks.

    `patterns` holds some rows' gaps, as packed bits. The choices follow from row numbers, and not from the chunking.
    """

    patterns: Array
    seed: int
    fold: int
    folds: int

    def hidden(self, panel: Panel) -> Array:
        """Which observed entries are hidden. No row loses all of them."""
        observed = ~np.isnan(panel.values)
        rows = np.flatnonzero(fold_of_rows(self.seed, self.folds, panel.index) == self.fold)
        donors = (row_hash(panel.index[rows], self.seed + 1) * len(self.patterns)).astype(int)
        hidden = np.zeros_like(observed)
        hidden[rows] = np.unpackbits(self.patterns[donors], axis=1, count=observed.shape[1])
        hidden &= observed
        hidden[(hidden == observed).all(axis=1)] = False
        return hidden

    def __call__(self, panel: Panel) -> Panel:
        return replace(panel, values=np.where(self.hidden(panel), np.nan, panel.values))

    def __repr__(self) -> str:
        """It enters a checkpoint's fingerprint."""
        return f"Hiding({hashlib.sha256(self.patterns.tobytes()).hexdigest()}, {self.seed}, {self.fold}, {self.folds})"


def hidings(data: Input, folds: int, generator: np.random.Generator) -> list[Hiding]:
    """As many folds as it takes to test enough rows. The patterns come from one pass."""
    rows, width = data.shape
    chosen = choose_rows(rows, max(8, min(MOST_PATTERNS, PATTERN_ENTRIES // width)), generator)
    with data.passes([sampling_route(data.shape, len(chosen))]) as passes:
        sample = in_order(passes.blocks.reduce(partial(pick, chosen), passes.route.needs[0], "sampling"))
    gaps = np.isnan(sample.values)
    seen = ~gaps.all(axis=0)
    patterns = gaps[gaps[:, seen].any(axis=1) & ~gaps.all(axis=1)]
    if len(patterns) < 4:
        patterns = generator.random((len(chosen), width)) < max(SCATTERED, 1 / width)
    used = min(folds, math.ceil(ENOUGH_ROWS * folds / rows))
    seed = int(generator.integers(2**62))
    return [Hiding(np.packbits(patterns, axis=1), seed, fold, folds) for fold in range(used)]


def with_hidden(table: Table, hiding: Hiding) -> Table:
    """The input as a model that is to be tested may see it."""
    return replace(table, matrix=replace(table.matrix, edit=hiding))


@dataclass(frozen=True)
class Errors:
    """The errors of filled values: their number and weight, and a histogram of each over its deviation.

    `squares` (D) has each feature's sum of squared errors.
    """

    entries: int
    weight: float
    squares: Array
    histogram: Array

    @classmethod
    def of(cls, model: Any, data: Input, hiding: Hiding) -> Errors:
        """One pass, in which a fitted model fills the entries that were hidden from it."""
        entries, weight, squares, histogram = model._reduce_imputed(data.table, hiding, partial(_errors, hiding)).terms
        return cls(int(entries), float(weight), squares, histogram)

    def __add__(self, other: Errors) -> Errors:
        return Errors(*map(add, astuple(self), astuple(other)))

    @property
    def rmse(self) -> float:
        """The root mean square error, in input units."""
        if not self.weight:
            raise ValueError("No entry could be hidden and filled, so there is nothing to choose by. Add more rows.")
        return math.sqrt(self.squares.sum() / self.weight)

    def relative_rmse(self, variances: Array) -> float:
        """The root mean square error, with each feature in units of its own deviation."""
        return replace(self, squares=self.squares / np.where(variances > 0, variances, np.inf)).rmse

    @property
    def _shares(self) -> Array:
        """The share of the errors that are within each of `RATIOS` deviations."""
        return np.cumsum(self.histogram)[:-1] / self.histogram.sum()

    @property
    def coverage(self) -> float:
        """The share of the hidden values within the model's 95% intervals."""
        return float(np.interp(NORMAL_95, RATIOS, self._shares))

    @property
    def deviation_scale(self) -> float:
        """The factor on the deviations with which that share would be 95%."""
        return float(RATIOS[min(int(np.searchsorted(self._shares, 0.95)), len(RATIOS) - 1)] / NORMAL_95)


def _errors(hiding: Hiding, impute: Any, whole: bool, panel: Panel) -> Sums:
    panel = panel if whole else panel.weighted()
    hidden = hiding.hidden(panel)
    tested = panel if whole else panel.take(np.any(hidden, axis=1))
    hidden = hidden if whole else hidden[hidden.any(axis=1)]
    filled, deviation = impute(hiding(tested)).transpose(1, 0, 2)
    hidden &= ~np.isnan(filled)  # a feature that was hidden wherever it was observed
    errors = np.abs(np.where(hidden, filled - tested.values, 0))
    squares = (errors**2).sum(axis=0) if tested.weights is None else tested.weights @ errors**2
    errors = errors[hidden]
    deviation = deviation[hidden]
    weights = np.broadcast_to(1.0 if tested.weights is None else tested.weights[:, None], hidden.shape)[hidden]
    varying = deviation > 0
    bins = np.searchsorted(RATIOS, errors[varying] / deviation[varying])
    histogram = np.bincount(bins, weights[varying], len(RATIOS) + 1).astype(float)
    return Sums((hidden.sum(), weights.sum(), squares, histogram))


def select_by_imputing(
    candidates: list[Any],
    settings: list[dict[str, Any]],
    X: Any,
    sample_weight: Any,
    folds: int,
    checkpoint: PathLike | None,
) -> tuple[Any, pd.DataFrame]:
    """The candidate that fills hidden entries best, fitted to all the data and calibrated; and the table of all."""
    _check_imputing(candidates, X)
    data = candidates[0]._preprocessed(Input.of(open_table(X, candidates[0].dim), sample_weight))
    tests = hidings(data, folds, generator_of(candidates[0].random_state))

    def folder(name: str) -> Path | None:
        return None if checkpoint is None else Path(checkpoint) / name

    def fitted(at: int, hiding: Hiding, suffix: str, start_from: Any = None) -> Any:
        with ignoring():  # the fit to all the data will give those that hold for it
            saved = folder(f"{at}-{hiding.fold}{suffix}")
            return clone(candidates[at]).fit(with_hidden(data.table, hiding), checkpoint=saved, start_from=start_from)

    # Candidates that differ only in size come in a row, smallest first, and each starts from the one before.
    kinds = [repr({name: value for name, value in item.items() if name != "n_components"}) for item in settings]
    order = sorted(range(len(candidates)), key=lambda at: (kinds.index(kinds[at]), candidates[at].n_components or 0))
    errors: dict[int, Errors] = {}
    variances = None
    converged = dict.fromkeys(order, True)
    while tests and not _is_clear(errors, variances):
        hiding = tests.pop(0)
        smaller: dict[str, Any] = {}
        cut_short = ""  # a start that `max_iter` cut short gives way to another when that is raised
        for at in order:
            model = fitted(at, hiding, cut_short, smaller.get(kinds[at]))
            smaller = {kinds[at]: model}
            if not model.converged_:
                cut_short = f"-after-{model.max_iter}"
            if variances is None:
                variances = model.feature_variance_ * model._input_units() ** 2
            converged[at] &= model.converged_
            found = Errors.of(model, data, hiding)
            errors[at] = errors[at] + found if at in errors else found
    assert variances is not None
    rows = [
        {
            **setting,
            "rmse": errors[at].rmse,
            "relative_rmse": errors[at].relative_rmse(variances),
            "coverage": errors[at].coverage,
            "converged": converged[at],
        }
        for at, setting in enumerate(settings)
    ]
    least = min(row["relative_rmse"] for row in rows)
    as_good = [at for at in order if rows[at]["relative_rmse"] <= AS_GOOD * least]
    chosen = min(as_good, key=lambda at: (candidates[at].n_components, rows[at]["relative_rmse"]))
    best = candidates[chosen].fit(data.table, checkpoint=folder(f"{chosen}-all"))
    suffix = "-from-all" if best.converged_ else f"-from-all-after-{best.max_iter}"
    for hiding in tests:  # the deviations are calibrated on every fold
        errors[chosen] += Errors.of(fitted(chosen, hiding, suffix, best), data, hiding)
    best.deviation_scale_ = errors[chosen].deviation_scale
    best.validation_ = [{name: plain(value) for name, value in row.items()} for row in rows]
    return best, pd.DataFrame(rows)


def _is_clear(errors: dict[int, Errors], variances: Array | None) -> bool:
    """Whether the errors so far leave no close contest among the candidates."""
    if variances is None or min(found.entries for found in errors.values()) < ENOUGH_ENTRIES:
        return False
    relative = np.array([found.relative_rmse(variances) for found in errors.values()])
    return not np.any((relative > AS_GOOD * relative.min()) & (relative < FAR_WORSE * relative.min()))


def _check_imputing(candidates: list[Any], X: Any) -> None:
    if not isinstance(candidates[0], Generative):
        raise TypeError(f"{type(candidates[0]).__name__} cannot impute. Use PPCA, FactorAnalysis or a mixture.")
    if isinstance(X, Summary):
        raise ValueError('A Summary has no entries to hide. Use criterion="bic", or pass the data.')
    for candidate in candidates:
        if candidate.missing not in ("marginalize", "mean"):
            raise ValueError(
                f'criterion="impute" makes gaps, so it needs missing="marginalize", not {candidate.missing!r}.'
            )
        require_integer(candidate.n_components, "with missing values")
