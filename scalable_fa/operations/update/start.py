"""Beginning an update from a saved model: which of the input's rows it holds already."""

from __future__ import annotations

import bisect
import copy
import re
from contextlib import suppress
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.data.locations import is_path
from scalable_fa.data.table import match_table
from scalable_fa.data.time.times import find_times
from scalable_fa.engine.system.files import TryLaterError
from scalable_fa.models.core.fit import Input
from scalable_fa.models.registry import load
from scalable_fa.models.storage.stores import library_class
from scalable_fa.models.storage.summary import KEEP_ROWS, WITHHELD, withheld
from scalable_fa.operations.update.checksums import Seal
from scalable_fa.operations.update.source import Growth, Piece
from scalable_fa.solvers.first_pass.by_rows import survey
from scalable_fa.solvers.first_pass.forms import Marginals

SAME_MEAN = 0.01  # of a mean's standard error


def opened_start(start_from: Any, estimator: Any) -> Any:
    """A copy of the model that `start_from` is or names, if it suits the update."""
    model = load(start_from) if is_path(start_from) else copy.deepcopy(start_from)
    kind: Any = library_class(estimator)
    if not isinstance(model, kind) or not model.is_fitted:
        raise ValueError(f"start_from must be a fitted {kind.__name__}, as this update is of one, not {model!r}.")
    return model


def rows_held(model: Any, growth: Growth, pieces: list[Piece]) -> int:
    """How many of the input's first rows a model has seen, so that they do not count twice.

    A model of an update of this input knows. Where both have times, it is the rows up to the model's last. Otherwise
    it is as many as the model was fitted to, if they have its mean, and else none.
    """
    if "update_" in model._fitted_attributes():
        seal = Seal(**model.update_["seal"])
        with suppress(ValueError):
            seal.check(growth, pieces)
            return seal.rows
    times = find_times(growth.table)
    period = times and times.period()
    if model.period_ and period:
        if _sortable(period.first) < _sortable(model.period_[0]):
            raise ValueError(
                f"The input begins at {period.first}, before the rows of the model to start from, which begin at "
                f"{model.period_[0]}. Select from there on, with sel (--sel)."
            )
        if _sortable(period.last) < _sortable(model.period_[1]):
            raise TryLaterError(
                f"The input ends at {period.last}, within the rows of the model to start from, which end at "
                f"{model.period_[1]}. Try again when it has come so far."
            )
        return _count_up_to(model.period_[1], growth)
    count = _rows_of(model) * growth.length // growth.table.matrix.shape[0]
    return count if 0 < count <= growth.length and _has_its_mean(model, growth, count) else 0


def check_can_go_on(model: Any, growth: Growth, held: int) -> None:
    """Refuse a model that keeps no summary, unless all its rows are among the `held` ones, to be read again."""
    if model.summary_ is not None or _rows_of(model) <= held * growth.table.matrix.shape[0] / growth.length + 0.5:
        return
    cause = WITHHELD if withheld(model) else "keeps no covariance"
    other_way = f" Or {KEEP_ROWS}, and start from that." if withheld(model) else ""
    raise ValueError(
        f"The model of --start-from {cause}, and not all its rows are in the input, so it cannot be gone on from. "
        f"Score with it by --frozen, or fit the input alone by --rebuild without --start-from.{other_way}"
    )


def _count_up_to(last: str, growth: Growth) -> int:
    """The rows of a rising input whose times are not after `last`."""

    def is_later(row: int) -> bool:
        times = find_times(growth.judged(row, row + 1))
        assert times is not None
        period = times.period()
        return period is not None and _sortable(period.first) > _sortable(last)

    return bisect.bisect_left(range(growth.length), True, key=is_later)


def _sortable(time: str) -> list[float]:
    """A time as `period_` spells it, which is a date or a number."""
    try:
        return [float(time)]
    except ValueError:
        return [float(part) for part in re.findall(r"\d+(?:\.\d+)?", time)]


def _rows_of(model: Any) -> int:
    if digest := withheld(model):
        return digest.rows
    summary = model.summary_
    return round(model.n_samples_) if summary is None else summary.moments.size + summary.moments.dropped


def _has_its_mean(model: Any, growth: Growth, count: int) -> bool:
    """Whether the first rows have the model's mean, far more nearly than other rows from the same source would."""
    data = Input.of(match_table(growth.judged(0, count), model.layout_, "the model"), None)
    route = Marginals.route(data.shape)
    with data.passes([route]) as passes:
        (moments,) = survey(passes, Treatment(model.feature_weights_, missing=model.missing))
    varying = (moments.squares > 0) & ~np.isnan(model.mean_)
    mean = model.mean_ if model.summary_ is None else model.summary_.mean
    chance = np.sqrt(moments.squares[varying]) / moments.count[varying]
    return bool(varying.any() and np.median(np.abs(moments.mean - mean)[varying] / chance) < SAME_MEAN)
