"""Beginning an update from a saved model: which of the input's rows it holds already."""

from __future__ import annotations

import copy
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.data.align.match import match
from scalable_fa.data.locations import is_path
from scalable_fa.data.table import match_table
from scalable_fa.data.time.times import written_time
from scalable_fa.engine.system.doubts import doubt
from scalable_fa.engine.system.files import TryLaterError
from scalable_fa.models.core.anomalies import as_anomalies, with_new_groups
from scalable_fa.models.core.fit import Input, lacked_values
from scalable_fa.models.registry import load
from scalable_fa.models.storage.stores import library_class
from scalable_fa.models.storage.summary import KEEP_ROWS, WITHHELD, withheld
from scalable_fa.operations.update.folding.request import Request
from scalable_fa.operations.update.intake.arrivals import Arrivals
from scalable_fa.operations.update.intake.ledger import Ledger
from scalable_fa.operations.update.intake.migration import ledger_from_seal
from scalable_fa.operations.update.intake.recognition import ChangedError, open_changed
from scalable_fa.operations.update.intake.source import Opened, Positions, Source, as_index, chained
from scalable_fa.solvers.first_pass.by_rows import survey
from scalable_fa.solvers.first_pass.forms import Marginals

SAME_MEAN = 0.01  # of a mean's standard error
log = logging.getLogger("scalable_fa")


def opened_model(start_from: Any, estimator: Any) -> Any:
    """A copy of the model that `start_from` is or names, if it suits the update."""
    model = load(start_from) if is_path(start_from) else copy.deepcopy(start_from)
    kind: Any = library_class(estimator)
    if not isinstance(model, kind) or not model.is_fitted:
        raise ValueError(f"start_from must be a fitted {kind.__name__}, as this update is of one, not {model!r}.")
    return model


def ledger_for(model: Any, source: Source) -> tuple[Ledger, Opened]:
    """A ledger of the input's rows that a model has seen, so that they do not count twice; and the opened input.

    A model of an update of this input knows. Otherwise they are the rows up to its last time, or else its number of
    first rows, if they have its mean.
    """
    opened = source.open_all()
    if opened is None:
        raise TryLaterError("The input has no rows yet. Wait for some.")
    match(model.layout_, opened.table.layout, "the model of start_from", model._needed_features())
    if (own := _own_ledger(model, source, opened)) is not None:
        return own, opened
    opened.check_selection()
    arrivals = Arrivals.of(source, opened, Ledger(), set())
    positions = chained(arrivals.waiting.values())
    count = _samples_of(model) // opened.samples_a_row
    if is_dated := bool(model.period_ and opened.times is not None):
        stops = _stops_by_time(model, arrivals)
    elif 0 < count <= len(positions) and _has_its_mean(model, opened, positions[:count]):
        stops = arrivals.stops_before(positions[count - 1] + 1)
    else:
        stops = arrivals.stops_before(0)
    ledger = arrivals.take(stops)
    ledger = ledger.with_pieces(replace(piece, folded=True) for piece in ledger.pieces)
    seen = sum(piece.count for piece in ledger.pieces)
    log.info("the model to start from holds %d rows of the input", seen)
    newest = max((piece.span[1] for piece in ledger.pieces if piece.count), default=None)
    if newest is None and is_dated and model.summary_ is not None and model.summary_.period:
        newest = model.summary_.period.end
    return replace(ledger, newest=newest, foreign=seen < count, unsure=not (seen or is_dated)), opened


def check_can_go_on(model: Any, ledger: Ledger, request: Request) -> None:
    """Refuse to fold rows into a model that may hold them already, or whose other rows are needed and not there."""
    if ledger.foreign and (model.summary_ is None or request.window is not None):
        cause = WITHHELD if withheld(model) else "keeps no covariance" if model.summary_ is None else "has no window"
        other_way = f" Or {KEEP_ROWS}, and start from that." if withheld(model) else ""
        raise ValueError(
            f"The model of --start-from {cause}, and not all its rows are in the input, so it cannot be gone on from. "
            f"Score with it by --frozen, or fit the input alone by --rebuild without --start-from.{other_way}"
        )
    if ledger.unsure:
        _doubt(
            "The input does not begin with the model's rows, and there are no times to tell by. Going on takes every "
            "row for new."
        )


def _doubt(finding: str) -> None:
    doubt(
        "seen_rows",
        f"It is not known which rows the model of --start-from has seen, and any overlap would count twice. {finding} "
        "To be sure, fit the input alone, by --rebuild without --start-from.",
    )


def _own_ledger(model: Any, source: Source, opened: Opened) -> Ledger | None:
    """The ledger of a model that an update of this input made."""
    if (stored := vars(model).get("update_")) is None:
        return None
    with suppress(ChangedError):
        ledger = Ledger.from_json(stored["ledger"]) if "ledger" in stored else ledger_from_seal(stored, source)
        ledger, _, intact = open_changed(source, ledger)
        arrivals = Arrivals.of(source, opened, ledger, intact)
        if any(map(ledger.taken, arrivals.members)):
            return arrivals.ledger
    return None


def _stops_by_time(model: Any, arrivals: Arrivals) -> dict[int, int]:
    """For each entry, the end of its rows that are no later than the model's last, if those are the model's."""
    opened = arrivals.opened
    assert opened.times is not None
    assert opened.clock is not None
    first, last = (_number_of(time, opened) for time in model.period_)
    positions = np.asarray(chained(arrivals.waiting.values()))
    times = opened.times[positions]
    begins, ends = (written_time(time, opened.clock.calendar) for time in (np.nanmin(times), np.nanmax(times)))
    if np.nanmin(times) < first:
        raise ValueError(
            f"The input begins at {begins}, before the rows of the model to start from, which begin at "
            f"{model.period_[0]}. Select from there on, with sel (--sel)."
        )
    if np.nanmax(times) < last:
        raise TryLaterError(
            f"The input ends at {ends}, within the rows of the model to start from, which end at {model.period_[1]}. "
            "Try again when it has come so far."
        )
    stops = arrivals.stops_before(0)
    for number, own in arrivals.waiting.items():
        member = arrivals.members[number]
        is_later = opened.times[as_index(own)] > last
        stops[number] = int(own[int(is_later.argmax())]) - member.offset if is_later.any() else member.length
        if (opened.times[as_index(own)][is_later.argmax() :] <= last).any() and is_later.any():
            raise ValueError(
                f"In {arrivals.recognition.shown(member)}, rows of the times that the model of --start-from has seen "
                "lie among later ones. Sort it by time, or fit the input alone, without --start-from."
            )
    earlier = positions[times <= last]
    samples = len(earlier) * opened.samples_a_row
    is_its_end = np.nanmin(times) > first and samples < _samples_of(model) and len(np.unique(times)) == len(times)
    if samples and not is_its_end and not _has_its_mean(model, opened, earlier):
        _doubt(
            f"Up to its last time, {model.period_[1]}, it has {_samples_of(model):,} rows and the input has "
            f"{samples:,}, with another mean. Going on passes over all of those."
        )
    return stops


def _number_of(time: str, opened: Opened) -> float:
    """A time as `period_` spells it, which is a date or a number, as one of the input's `times`."""
    assert opened.clock is not None
    try:
        return opened.clock.number_of(time)
    except ValueError:
        raise ValueError(
            f"The times of the model of --start-from, such as {time}, are not of the input's kind."
        ) from None


def _samples_of(model: Any) -> int:
    if digest := withheld(model):
        return digest.rows
    summary = model.summary_
    return round(model.n_samples_) if summary is None else summary.moments.size + summary.moments.dropped


def _has_its_mean(model: Any, opened: Opened, positions: Positions) -> bool:
    """Whether some rows have the model's mean, far more nearly than other rows from the same source would."""
    table = match_table(opened.table_of(positions), model.layout_, "the model", needed=model._needed_features())
    data = Input.of(model._as_fitted(table), None)
    if model.summary_ is None:  # its mean is then that of any anomalies
        data = replace(data, table=as_anomalies(with_new_groups(model, data.table), data.table))
    with data.passes([Marginals.route(data.shape)]) as passes:
        (moments,) = survey(passes, Treatment(model.feature_weights_, missing=model.missing))
    varying = (moments.squares > 0) & ~np.isnan(model.mean_)
    mean = model.mean_ if model.summary_ is None else model.summary_.mean
    chance = np.sqrt(moments.squares[varying]) / moments.count[varying]
    if model.summary_ is None and lacked_values(model):  # its mean then allows for the gaps, and the counts tell more
        return bool(np.allclose(moments.count[varying], model.n_observed_[varying]))
    return bool(varying.any() and np.median(np.abs(moments.mean - mean)[varying] / chance) < SAME_MEAN)
