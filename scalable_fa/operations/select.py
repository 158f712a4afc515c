"""Choosing among a grid of parameters by an information criterion or by cross-validation."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import ParameterGrid

from scalable_fa.algebra.moments.features import is_thin
from scalable_fa.algebra.moments.memory import Memory
from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.statistics.dimension import Likelihood
from scalable_fa.data.columns import annotation_of, split_off_weights
from scalable_fa.data.output.publication import PathLike
from scalable_fa.data.summary import Summary
from scalable_fa.data.table import open_table
from scalable_fa.data.time.times import row_order
from scalable_fa.data.weights import row_values
from scalable_fa.engine.budget.sizes import MOST_FITS, listed
from scalable_fa.engine.system.quiet import ignoring
from scalable_fa.models.core import doubts
from scalable_fa.models.core.anomalies import scheme_for
from scalable_fa.models.core.checks import check_choice, generator_of
from scalable_fa.models.core.fit import Input, as_warnings, read_summaries
from scalable_fa.models.core.model import NothingToScoreError
from scalable_fa.models.linear import Linear
from scalable_fa.models.mixins.likelihood import Density, Generative
from scalable_fa.operations.folds import contiguous_folds, is_splitter, labelled_folds, random_folds, split_masks
from scalable_fa.operations.validation import select_by_imputing
from scalable_fa.solvers.components import is_integer
from scalable_fa.solvers.first_pass.by_rows import Folds
from scalable_fa.solvers.first_pass.forms import Covariance
from scalable_fa.solvers.routes import folds_route, spectral_forms

# Parameters that leave the raw moments as they are, so that one pass serves every value.
AFTER_THE_PASS = {
    "n_components",
    "standardize",
    "whiten",
    "center",
    "rotation",
    "normalize_rotation",
    "min_uniqueness",
    "tol",
    "max_iter",
}


@dataclass(frozen=True)
class Selection:
    """The outcome of `select`.

    Attributes
    ----------
    best : model
        The chosen candidate, fitted to all the data.
    table : DataFrame
        A row for each candidate. "bic" and "aic" count independent rows, and are best when lowest.
        "cv" is the mean held-out log-likelihood of a row,
        best when highest, and "cv_error" its standard error. "rmse" is the error of filled values in input units,
        "relative_rmse", which decides, is that in each feature's own deviations,
        and "coverage" the share of hidden values within the 95% intervals, before calibration.
    criterion : str
    """

    best: Any
    table: pd.DataFrame
    criterion: str


def select(
    model: Any,
    X: Any,
    criterion: str = "bic",
    *,
    folds: Any = 5,
    sample_weight: Any = None,
    checkpoint: PathLike | None = None,
    **grid: Iterable[Any],
) -> Selection:
    """Fit a model at every combination of some parameters' values, and choose the best.

    For PCA, PPCA and FA on complete tall data the whole grid, with all its folds, costs one pass, or two if the rows
    turn out to need contiguous folds. On wide data, BIC and AIC
    pass over models with half as many components as rows, or more.

    Parameters
    ----------
    model : PCA, PPCA, FactorAnalysis or MixtureOfFactorAnalyzers
        Its other parameters stay as they are. It is not changed.
    X : array, DataFrame, xarray object, path or Summary
    criterion : "bic", "aic", "cv" or "impute"
        "cv" is the held-out log-likelihood. "impute" is the error in filling entries that are hidden in the shapes of
        the data's own gaps. It suits PPCA, FactorAnalysis and mixtures, and also calibrates the best one's deviations.
    folds : int, splitter, labels or str, default 5
        For "cv", rows go to so many folds at random, by the model's `random_state`; or, where they have memory, in
        contiguous stretches. It may also be a scikit-learn splitter, a label for each row, or the name of a coordinate
        such as "member" or "time.year": each label is held out in turn. "impute" takes only a number, and on large
        data uses only the first fold.
    sample_weight : array with one value for each sample, optional
    checkpoint : path, optional
        For "impute": a folder in which the progress of every fit is kept.
    **grid
        The values to try, such as ``n_components=range(1, 9)``.

    Returns
    -------
    Selection
        With the `best` model and a `table` of all candidates.
    """
    check_choice("criterion", criterion, ("bic", "aic", "cv", "impute"))
    if not isinstance(model, Density):
        raise TypeError(
            f"{type(model).__name__} has no likelihood to select by. Use PCA, PPCA, FactorAnalysis or a mixture."
        )
    described = criterion == "cv" and (is_splitter(folds) or np.iterable(folds))
    if not described and not (is_integer(folds) and 2 <= folds <= MOST_FITS):
        raise ValueError(f"folds must be an integer of at least 2 and at most {MOST_FITS:,}, not {folds!r}.")
    values = {
        name: listed(given, name) if np.iterable(given) and not isinstance(given, str) else [given]
        for name, given in grid.items()
    }
    if not values or not all(values.values()):
        raise ValueError("Give the values to choose among, such as n_components=range(1, 9).")
    if "preprocess" in values:
        raise ValueError(
            "Likelihoods and errors do not compare between steps of preprocess. Give the model one choice."
        )
    if (count := math.prod(map(len, values.values()))) > MOST_FITS:
        raise ValueError(f"The grid has {count:,} candidates, and the limit is {MOST_FITS:,}. Give fewer values.")
    settings = list(ParameterGrid(values))
    candidates = [_candidate(model, setting) for setting in settings]
    X, sample_weight = split_off_weights(X, sample_weight)
    if isinstance(folds, str) and (annotation := annotation_of(X, folds, "folds")) is not None:
        folds = annotation
    if criterion == "impute":
        return Selection(*select_by_imputing(candidates, settings, X, sample_weight, folds, checkpoint), criterion)
    if checkpoint is not None:
        raise ValueError('select takes a checkpoint only with criterion="impute".')
    return _by_likelihood(model, candidates, settings, X, sample_weight, criterion, folds)


def _by_likelihood(
    model: Any,
    candidates: list[Any],
    settings: list[dict[str, Any]],
    X: Any,
    sample_weight: Any,
    criterion: str,
    folds: Any,
) -> Selection:
    splits = _Splits(model, X, sample_weight, folds if criterion == "cv" else None, set(settings[0]) <= AFTER_THE_PASS)
    dynamic = any(getattr(candidate, "dynamics", 0) for candidate in candidates)
    rows = []
    best = None
    used = set()
    thin = False
    for setting, candidate in zip(settings, candidates, strict=True):
        with ignoring():
            rows.append({**setting, **splits.assess(candidate, dynamic)})
        thin |= _is_thin(candidate)
        used.add((round(candidate.n_samples_, 6), int(np.isnan(candidate.mean_).sum())))
        if len(used) > 1:
            raise ValueError("These candidates use different rows or features, so their likelihoods do not compare.")
        loss = (False, -rows[-1]["cv"]) if criterion == "cv" else (_saturated(candidate), rows[-1][criterion])
        if best is None or loss < best[0]:
            best = (loss, candidate)
        else:
            candidate.__dict__.clear()  # a grid of large models must not be held at once
    assert best is not None
    for text in best[1].warnings_:
        warnings.warn(text, ConvergenceWarning if "not converge" in text else UserWarning, stacklevel=3)
    if thin and criterion != "cv":
        warnings.warn(
            f"Gaps leave some features with too few values for {criterion.upper()}, which assumes many for each "
            'parameter, so this choice may be poor. Use criterion="impute".',
            stacklevel=3,
        )
    best[1].n_passes_ += splits.passes
    if splits.sample is not None:
        vars(best[1]).update(best[1]._holding_out(splits.sample))
    return Selection(best[1], pd.DataFrame(rows), criterion)


def _is_thin(model: Any) -> bool:
    """Whether gaps left a fitted model with few values for some feature's parameters."""
    if model.missing != "marginalize":
        return False
    counts = model.n_observed_[model.modelled_features()]
    parameters = model.components_[..., 0].size + model.components_[..., 0, 0].size
    return bool(is_thin(counts, model.n_samples_, parameters).any())


def _saturated(model: Any) -> bool:
    """With no more rows than features, the likelihood rises without bound as the components near the rank."""
    summary = model._fitted_attributes().get("summary_")
    rows = summary.moments.size if summary else model.n_samples_
    return bool(rows <= model.modelled_features().sum() and 2 * model.n_components_ >= rows)


def _candidate(model: Any, setting: dict[str, Any]) -> Any:
    candidate = clone(model).set_params(**setting)
    candidate._check_parameters()
    return candidate


class _Splits:
    """The whole data, and for each fold its training and held-out parts: each as (X, sample_weight).

    The first candidate that is assessed tells the rows' memory, and so the folds and the worth of a row, for all.
    """

    def __init__(self, model: Any, X: Any, sample_weight: Any, folds: Any, shareable: bool) -> None:
        self.model = model
        self.source = self.whole = (X, sample_weight)
        self.asked = folds
        self.passes = 0
        self.memory = Memory()
        self.worth: float | None = None  # of a row, in independent ones
        self.parts: list[Summary] | None = None
        self.sample: Panel | None = None  # of the rows, if the whole is only their summary
        if isinstance(X, Summary):
            if folds is not None:
                raise ValueError('A Summary has no rows to hold out. Use criterion="bic", or pass the data.')
            return
        self.data = model._preprocessed(Input.of(open_table(X, model.dim), sample_weight))
        rows = self.data.shape[0]
        if is_integer(folds) and folds > rows:
            raise ValueError(f"folds={folds} is more than the {rows} rows of the input. Ask for fewer.")
        if folds is None or is_splitter(folds) or is_integer(folds):
            seed = int(generator_of(model.random_state).integers(2**63))
            self.division = random_folds(folds if is_integer(folds) else 1, seed)
        else:
            self.division = labelled_folds(self.data.table, folds)
        if shareable and self._summarize():
            assert self.parts is not None
            self.whole = (reduce(add, self.parts), None)

    def _summarize(self) -> bool:
        """Try to sum each fold of the division in one pass, and tell whether that worked."""
        # The sample is of the whole data, so an earlier one still serves if this division cannot be summed.
        self.parts, self.sample = _summaries(self.model, self.data, self.division) or (None, self.sample)
        self.passes += self.parts is not None
        return self.parts is not None

    @cached_property
    def folds(self) -> list[tuple[tuple[Any, Any], tuple[Any, Any]]]:
        """Each fold's training and held-out part."""
        if self.asked is None:
            return []
        table = self.data.table
        rows = self.data.shape[0]
        if is_splitter(self.asked):
            return [(self._only(train), self._only(test)) for train, test in split_masks(self.asked, rows)]
        if is_integer(self.asked) and self.memory:
            self.division = contiguous_folds(self.asked, row_order(table, self.data.times), rows)
            if self.parts is not None:
                with ignoring():  # the first pass has said it all
                    self._summarize()
        if parts := self.parts:
            others = [reduce(add, parts[:fold] + parts[fold + 1 :]) for fold in range(len(parts))]
            return [((rest, None), (part, None)) for rest, part in zip(others, parts, strict=True)]
        labels = da.arange(rows, chunks=2**22).map_blocks(self.division.fold_of, dtype=int)
        labels = labels.compute() if table.matrix.in_memory else labels
        return [(self._only(labels != fold), self._only(labels == fold)) for fold in range(self.division.count)]

    @cached_property
    def _weights(self) -> Any:
        """The rows' own weights, over the sample dimensions."""
        _, sample_weight = self.source
        return 1.0 if sample_weight is None else row_values(self.data.table, sample_weight, "sample_weight")

    def _only(self, chosen: Any) -> tuple[Any, Any]:
        """The data, with no weight on the rows that are not chosen."""
        X, _ = self.source
        return X, chosen.reshape(self.data.table.matrix.sample_shape) * self._weights

    def assess(self, candidate: Any, dynamic: bool) -> dict[str, Any]:
        """A candidate's row of the table, where some may be `dynamic`. It is left fitted to the whole data."""
        trainee = clone(candidate)
        candidate.fit(self.whole[0], sample_weight=self.whole[1])
        if self.worth is None:
            self.memory = candidate._memory()
            self.worth = candidate._row_worth(dynamic) * candidate._counted_rows() / candidate.n_samples_
        held_out = [_held_out(trainee.fit(train[0], sample_weight=train[1]), *test) for train, test in self.folds]
        known = isinstance(candidate, Generative)
        found = candidate._training_likelihood() if known else candidate.likelihood(*self.whole)
        counts = replace(found, worth=self.worth)
        row = {"log_likelihood": found.mean, "n_parameters": found.n_parameters, "aic": counts.aic, "bic": counts.bic}
        return row | _cross_validated([fold for fold in held_out if fold]) | {"converged": candidate.converged_}


def _held_out(model: Any, X: Any, sample_weight: Any) -> Likelihood | None:
    """The likelihood of a fold; None if it has no row that counts, as in a long outage."""
    try:
        return model.likelihood(X, sample_weight)
    except NothingToScoreError:
        return None


def _cross_validated(held_out: list[Likelihood]) -> dict[str, float]:
    if not held_out:
        return {}
    totals = np.array([fold.total for fold in held_out])
    counts = np.array([fold.n_samples for fold in held_out])
    return {"cv": totals.sum() / counts.sum(), "cv_error": np.std(totals / counts, ddof=1) / np.sqrt(len(totals))}


def _summaries(model: Any, data: Input, folds: Folds) -> tuple[list[Summary], Panel | None] | None:
    """A summary of each fold, and a sample of rows, from one pass; None if the model, budget or gaps rule that out."""
    form = model._summary_form if isinstance(model, Linear) else None
    if form is None or scheme_for(model) or Covariance not in spectral_forms(data.shape, 1):
        return None
    layout = data.table.layout
    try:
        with data.passes([folds_route(form, data.shape, folds.count)]) as passes:
            passes.keep_sample()
            treatment = model._treatment(layout)
            parts = read_summaries(data.table, passes, treatment, layout, folds)
            total = reduce(Moments.merge, (part.moments for part in parts))
            total.check()
        doubts.check_not_a_matrix(data.table, total)
        doubts.check_values(total, treatment.weights > 0, layout)
    except MemoryError:
        return None
    gaps = model.missing != "drop_features" and total.holes[total.count > 0].any()
    if gaps or not all(part.moments.size and (part.moments.seen == total.seen).all() for part in parts):
        return None
    for warning in as_warnings(data.notes(), layout):
        warnings.warn(warning, stacklevel=4)
    return parts, passes.sample
