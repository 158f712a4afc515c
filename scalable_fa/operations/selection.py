"""Choosing among a grid of parameters by an information criterion or by cross-validation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from scalable_fa.algebra.moments import Several, Survey
from scalable_fa.algebra.panel import Panel, row_hash
from scalable_fa.algebra.types import Array
from scalable_fa.data.integrity import absent_chunks_warning
from scalable_fa.data.summary import Summary, check_moments
from scalable_fa.data.table import Table, open_table
from scalable_fa.data.weights import feature_weights, row_values, with_sample_weight
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.budget import Needs, Resources, schedule
from scalable_fa.engine.costs import survey_needs
from scalable_fa.models.components import is_integer
from scalable_fa.models.density import Density
from scalable_fa.models.linear import Linear
from scalable_fa.models.parameters import check_choice, generator_of
from scalable_fa.models.strategy import spectral_forms

# Parameters that leave the raw moments as they are, so that one pass serves every value.
AFTER_THE_PASS = {
    "n_components",
    "standardize",
    "whiten",
    "center",
    "rotation",
    "min_uniqueness",
    "tol",
    "max_iter",
}


@dataclass(frozen=True)
class Selection:
    """The `best` model, fitted to all the data, and a `table` with a row for each candidate.

    "bic" and "aic" are best when lowest. "cv" is the mean held-out log-likelihood of a row, best when highest.
    """

    best: Any
    table: pd.DataFrame
    criterion: str


def select(
    model: Any,
    X: Any,
    criterion: str = "bic",
    *,
    folds: int = 5,
    sample_weight: Any = None,
    **grid: Iterable[Any],
) -> Selection:
    """Fit `model` at every combination of the values in `grid`, such as `n_components=range(1, 9)`.

    For PCA, PPCA and FA on complete tall data the whole grid, with all its folds, costs one pass. Rows go to folds
    at random, by the model's `random_state`. On wide data, BIC and AIC pass over models with half as many components
    as rows, or more.
    """
    check_choice("criterion", criterion, ("bic", "aic", "cv"))
    if not isinstance(model, Density):
        raise TypeError(
            f"{type(model).__name__} has no likelihood to select by. Use PCA, PPCA, FactorAnalysis or a mixture."
        )
    if not is_integer(folds) or folds < 2:
        raise ValueError(f"folds must be an integer of at least 2, not {folds!r}.")
    values = {
        name: list(given) if np.iterable(given) and not isinstance(given, str) else [given]
        for name, given in grid.items()
    }
    if not values or not all(values.values()):
        raise ValueError("Give the values to choose among, such as n_components=range(1, 9).")
    settings = list(ParameterGrid(values))
    candidates = [_candidate(model, setting) for setting in settings]
    splits = _Splits.of(model, X, sample_weight, folds if criterion == "cv" else 0, set(grid) <= AFTER_THE_PASS)
    rows, best, used = [], None, set()
    for setting, candidate in zip(settings, candidates, strict=True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows.append({**setting, **splits.assess(candidate)})
        used.add((round(candidate.n_samples_, 6), int(np.isnan(candidate.mean_).sum())))
        if len(used) > 1:
            raise ValueError("These candidates use different rows or features, so their likelihoods do not compare.")
        loss = (False, -rows[-1]["cv"]) if criterion == "cv" else (_saturated(candidate), rows[-1][criterion])
        if best is None or loss < best[0]:
            best = (
                loss,
                candidate,
                {str(item.message): item.message for item in caught if str(item.message) in candidate.warnings_},
            )
        else:
            candidate.__dict__.clear()  # a grid of large models must not be held at once
    assert best is not None
    for warning in best[2].values():
        warnings.warn(warning, stacklevel=2)
    best[1].n_passes_ += splits.passes
    return Selection(best[1], pd.DataFrame(rows), criterion)


def _saturated(model: Any) -> bool:
    """With no more rows than features, the likelihood rises without bound as the components near the rank."""
    summary = getattr(model, "summary_", None)
    rows = summary.moments.size if summary else model.n_samples_
    return bool(rows <= model._modelled().sum() and 2 * model.n_components_ >= rows)


def _candidate(model: Any, setting: dict[str, Any]) -> Any:
    candidate = clone(model).set_params(**setting)
    candidate._check_parameters()
    return candidate


@dataclass(frozen=True)
class _Splits:
    """The whole data, and for each fold its training and held-out parts: each as (X, sample_weight)."""

    whole: tuple[Any, Any]
    folds: list[tuple[tuple[Any, Any], tuple[Any, Any]]]
    passes: int = 0

    @classmethod
    def of(cls, model: Any, X: Any, sample_weight: Any, folds: int, shareable: bool) -> _Splits:
        if isinstance(X, Summary):
            if folds:
                raise ValueError('A Summary has no rows to hold out. Use criterion="bic", or pass the data.')
            return cls((X, sample_weight), [])
        table = open_table(X, model.dim).with_sizes()
        fold_of = partial(_fold_of, int(generator_of(model.random_state).integers(2**63)), max(folds, 1))
        dense = (
            isinstance(model, Linear)
            and model.solver not in ("em", "krylov")
            and "gram" in spectral_forms(table.matrix.shape, 1)
        )
        if (
            shareable
            and dense
            and (parts := _summaries(model, with_sample_weight(table, sample_weight), fold_of, max(folds, 1)))
        ):
            others = [reduce(add, parts[:fold] + parts[fold + 1 :]) for fold in range(folds)]
            return cls(
                (reduce(add, parts), None),
                [((rest, None), (part, None)) for rest, part in zip(others, parts, strict=False)],
                1,
            )
        shape = table.matrix.sample_shape
        labels = da.arange(table.matrix.shape[0], chunks=2**22).map_blocks(fold_of, dtype=int).reshape(shape)
        weights = 1.0 if sample_weight is None else row_values(table, sample_weight, "sample_weight")
        labels = labels.compute() if table.matrix.in_memory else labels
        return cls(
            (X, sample_weight),
            [((X, (labels != fold) * weights), (X, (labels == fold) * weights)) for fold in range(folds)],
        )

    def assess(self, candidate: Any) -> dict[str, Any]:
        """Leaves the candidate fitted to the whole data."""
        held_out = [candidate.fit(train[0], sample_weight=train[1])._likelihood(*test) for train, test in self.folds]
        candidate.fit(self.whole[0], sample_weight=self.whole[1])
        known = hasattr(candidate, "log_likelihood_")
        total, count = (
            (candidate.log_likelihood_ * candidate.n_samples_, candidate.n_samples_)
            if known
            else candidate._likelihood(*self.whole)
        )
        size = candidate.n_parameters_
        row = {
            "log_likelihood": total / count,
            "n_parameters": size,
            "aic": 2 * (size - total),
            "bic": size * np.log(count) - 2 * total,
        }
        if held_out:
            totals, counts = np.transpose(held_out)
            row |= {
                "cv": totals.sum() / counts.sum(),
                "cv_error": np.std(totals / counts, ddof=1) / np.sqrt(len(totals)),
            }
        return {**row, "converged": candidate.converged_}


def _fold_of(seed: int, folds: int, index: Array) -> Array:
    """Each run of `folds` rows gives one to every fold, from a random start: equal folds with no cycle."""
    return (index + (row_hash(index // folds, seed) * folds).astype(int)) % folds


def _by_fold(survey: Survey, fold_of: Callable[[Array], Array], folds: int, panel: Panel) -> Several:
    labels = fold_of(panel.index)
    return Several(tuple(survey(panel.take(labels == fold)) for fold in range(folds)))


def _summaries(model: Any, table: Table, fold_of: Callable[[Array], Array], folds: int) -> list[Summary] | None:
    """One summary for each fold, from one pass; None if they do not fit the budget or the data has gaps."""
    matrix, resources, one = table.matrix, Resources.find(), survey_needs("gram", table.matrix.shape)
    needs = Needs(2 * one.row, folds * one.statistic, one.solver + 2 * folds * one.statistic, one.panel)
    try:
        blocks = Blocks(matrix, schedule(matrix, [needs], resources), resources)
    except MemoryError:
        return None
    weights = feature_weights(table.layout, model.feature_weights)
    survey = Survey(
        "root" if model.solver == "tsqr" else "gram", model.missing, None if weights.all() else weights == 0
    )
    found = blocks.prepared().reduce(partial(_by_fold, survey, fold_of, folds), needs, "moments")
    total = reduce(lambda first, second: first.merge(second), found.items)
    check_moments(total, table.layout)
    gaps = model.missing != "drop_features" and total.holes[total.count > 0].any()
    if gaps or not all(part.size and (part.seen == total.seen).all() for part in found.items):
        return None
    for warning in absent_chunks_warning(table):
        warnings.warn(warning, stacklevel=4)
    return [Summary(part, table.layout, float(np.finfo(matrix.dtype).eps)) for part in found.items]
