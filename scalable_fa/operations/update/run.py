"""A scheduled update: take the new rows of a growing input, score them, and fold them in. See `docs/unattended.md`."""

from __future__ import annotations

import tempfile
import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from scalable_fa.data.align.match import match
from scalable_fa.data.files.opener import Paths
from scalable_fa.data.output.guard import check_apart
from scalable_fa.data.output.publication import PathLike, check_output
from scalable_fa.data.reading import Reading, with_reading_options
from scalable_fa.engine.budget.resources import reserving
from scalable_fa.engine.system.files import TryLaterError, naming_failures
from scalable_fa.engine.system.locks import exclusive
from scalable_fa.operations.update import start
from scalable_fa.operations.update.folding.fold import Fit, Folded, Folding
from scalable_fa.operations.update.folding.request import ALARM_LEVEL, Request
from scalable_fa.operations.update.folding.window import Shelf
from scalable_fa.operations.update.intake.arrivals import Arrivals
from scalable_fa.operations.update.intake.ledger import Ledger, Piece
from scalable_fa.operations.update.intake.migration import ledger_from_seal
from scalable_fa.operations.update.intake.recognition import open_changed
from scalable_fa.operations.update.intake.source import Opened, Source
from scalable_fa.operations.update.records import Record, drift, last_label
from scalable_fa.operations.update.scores import write_scores
from scalable_fa.operations.update.state import LATEST, WRITTEN, State

BYTES_A_FEATURE = 3000  # that are held beside each step: the models before and after it, and the buffers of BLAS


@dataclass(frozen=True)
class Outcome:
    """What one run of `update` did.

    Attributes
    ----------
    rows, held_back : int
        The rows that the model holds, and the newest ones that were left for later.
    published, scored : dict or None
        The records of any model that it published, and of any scores that it wrote.
    """

    rows: int
    held_back: int
    published: Record | None = None
    scored: Record | None = None


@with_reading_options
def update(
    estimator: Any,
    source: Paths,
    state: PathLike,
    *,
    holdback: int = 0,
    frozen: bool = False,
    score: bool = False,
    rebuild: bool = False,
    storage_options: dict[str, Any] | None = None,
    keep_rank: int | None = None,
    half_life: float | str | None = None,
    window: float | str | None = None,
    exclude_below: float = ALARM_LEVEL,
    start_from: Any = None,
    **options: Any,
) -> Outcome:
    """Bring a saved model up to date with a growing input, reading only the new rows.

    The options from `variables` on say how to read `source`, as for `open_data`. They must not change. Any
    that the state's model or `start_from` keeps in its `reading_` may be left out.

    Parameters
    ----------
    estimator : PCA, PPCA or FactorAnalysis
        The settings. It is not changed.
    source : path, glob or URL, or a list of them
        The input. Files may come in any order, grow along time or else their first sample dimension, and be deleted.
    state : path
        A folder on a local or shared disk. The model is `latest.zarr` in it.
    holdback : int, default 0
        How many of the newest rows to leave for later.
    frozen : bool, default False
        Score the new rows and keep the model. A later update still folds them in.
    score : bool, default False
        Write the new rows' scores, likelihoods, `monitor` and `contributions` under the model as it was before them,
        to `state/scores`.
    rebuild : bool, default False
        Fit the input as it is now. The old model stays until the new one is whole.
    storage_options : dict, optional
        Passed to fsspec for `source`.
    keep_rank : int, optional
        For PCA and PPCA: keep only so many directions of the covariance. Data that is too wide for all of it keeps 8
        for each component by default. The state is built again whenever a variance could be 0.5% off.
    half_life : float or duration, optional
        A row's weight halves with every so many newer rows, or in a time such as "30D".
    window : duration or float, optional
        The model is that of the rows of so long a time, such as "90D". Where rows have no dates it is a number: in the
        unit of their times, or else of rows.
    exclude_below : float, default 1e-6
        With `score`, rows of a smaller p-value are alarms, and are not folded. 0 folds all.
    start_from : fitted model or its path, optional
        Where the state has no model yet, one to score with or to go on from. Rows that it has seen are passed over.
    **options

    Returns
    -------
    Outcome

    Raises
    ------
    TryLaterError
        If another run holds the state, or the input is still being written.
    """
    reading = Reading(**options)
    request = Request(estimator, holdback, frozen, score, rebuild, keep_rank, half_life, window, exclude_below)
    if "://" in str(state):
        raise ValueError("The state must be a folder on a local or shared disk, where it can be locked.")
    folder = Path(state).expanduser()
    check_apart(folder, source, names=WRITTEN, source_options=storage_options)
    with exclusive(folder, f"the state {state}"):
        with naming_failures(f"the state {state}"), tempfile.TemporaryFile(buffering=0, dir=folder) as probe:
            probe.write(b"0")  # a full disk is found before the work
        kept = State.open(folder, rebuild)
        if frozen and kept.model is None and start_from is None:
            raise ValueError(f"There is no model in {state} to keep frozen. Run once without it, or give --start-from.")
        model = None if rebuild else kept.model
        given = start.opened_model(start_from, estimator) if start_from is not None and model is None else None
        model = given or model
        with nullcontext() if model is None else model._trusting():
            listed = Source.list(source, reading, estimator.dim, model and model.layout_, storage_options)
            run = _Run(request, kept, listed)
            if given is not None:
                run.begin_with(given)
            with reserving(BYTES_A_FEATURE * run.width()):
                return run.afresh() if model is None else run.onwards()


@dataclass(frozen=True)
class _Taken:
    """A ledger with the `new` pieces of some `arrivals`, and the number of rows that were left for later."""

    ledger: Ledger
    arrivals: Arrivals | None = None
    new: tuple[Piece, ...] = ()
    held_back: int = 0


@dataclass(frozen=True)
class _Run:
    """One run, under the lock."""

    request: Request
    state: State
    source: Source

    def width(self) -> int:
        """The number of features."""
        if self.source.layout is not None:
            return self.source.layout.width
        opened = self.source.open_all()
        return 0 if opened is None else opened.table.layout.width

    def onwards(self) -> Outcome:
        """Go on from the published model."""
        before = self.state.ledger()
        taken = self._take_new(before)
        scored = None
        if self.request.score or self.request.frozen:
            taken, scored = self._score(taken)
        if not self.request.frozen and taken.ledger.unfolded:
            model = self.state.model
            start.check_can_go_on(model, taken.ledger, self.request)
            record = self.state.record
            previous = Fit(
                model, record["rows"], record.get("approximate", False), discarded=model.update_.get("discarded")
            )
            published = self._fold(taken, previous)
            return Outcome(published["rows"], taken.held_back, published, scored)
        if scored is None and taken.ledger != before:  # so that files which were only touched are not compared again
            with self.state.noting(taken.ledger):
                pass
        return Outcome(self.state.record["rows"], taken.held_back, None, scored)

    def afresh(self) -> Outcome:
        """Fit the input as it is now. Any published model first scores the rows that are new to it."""
        earlier = Ledger()
        scored = None
        if self.state.model is not None and self.request.score:
            earlier, scored = self._score_before_rebuild()
        elif self.state.model is not None:
            earlier = self.state.ledger() or earlier
        opened = self.source.open_all()
        if opened is None:
            raise TryLaterError("The input has no rows yet. Wait for some.")
        opened.check_selection()
        taken = self._take(Arrivals.of(self.source, opened, Ledger(), set()), earlier)
        if taken.ledger.unfolded:
            published = self._fold(taken, None)
            return Outcome(published["rows"], taken.held_back, published, scored)
        if self.state.model is not None:
            raise ValueError("--holdback leaves no rows to rebuild from, so the model was kept.")
        return Outcome(0, taken.held_back)

    def begin_with(self, model: Any) -> None:
        """Publish a model from elsewhere as the first of this state, with a ledger of the rows that it has seen."""
        ledger, opened = start.ledger_for(model, self.source)
        if not self.request.frozen:
            start.check_can_go_on(model, ledger, self.request)
        rows = sum(piece.count for piece in ledger.pieces)
        approximate = model.summary_ is not None and model.summary_.is_truncated
        fit = Fit(model, rows, approximate or any(piece.filled for piece in ledger.pieces))
        self._publish(Folded(fit, ledger, 0, 0), opened, self.state.next_update, rows, None)

    def _take_new(self, ledger: Ledger | None, lenient: bool = False) -> _Taken:
        """Take what is new to the published model. If `lenient`, neither its settings nor its rows need be the same."""
        model = self.state.model
        if ledger is None:
            self._check_continues(self.source.open_all(), lenient)
            ledger = ledger_from_seal(model.update_, self.source, self.state.folder, checked=not lenient)
        ledger, opened, intact = open_changed(self.source, ledger)
        self._check_continues(opened, lenient)
        if opened is None:
            return _Taken(ledger)
        return self._take(Arrivals.of(self.source, opened, ledger, intact, lenient))

    def _take(self, arrivals: Arrivals, earlier: Ledger | None = None) -> _Taken:
        """Take all rows but those to be held back. In a rebuild, they keep the alarms of the `earlier` ledger."""
        stops = arrivals.stops(self.request.holdback, earlier)
        arrivals.check_written(stops)
        ledger = arrivals.take(stops) if earlier is None else arrivals.take_again(stops, earlier)
        new = tuple(piece for piece in ledger.pieces[len(arrivals.ledger.pieces) :] if piece.count)
        return _Taken(ledger, arrivals, new, arrivals.held_back(stops))

    def _check_continues(self, opened: Opened | None, lenient: bool) -> None:
        model = self.state.model
        identity = self.request.identity(model.layout_, opened, self.source.reading)
        for name, begun in ({} if lenient else identity.differences(model.update_["settings"])).items():
            self.source.check_none_is_late(name, begun, identity.values[name])
            raise ValueError(
                f"The state in {self.state.folder} was built with {name}={begun!r}, and this run has "
                f"{identity.values[name]!r}. Use the same settings, or pass --rebuild to start again with the new ones."
            )
        try:
            found = model.layout_ if opened is None else opened.table.layout
            match(model.layout_, found, "the model", model._needed_features())
        except ValueError as error:
            raise ValueError(f"{error} To start again, pass --rebuild.") from None

    def _score(self, taken: _Taken) -> tuple[_Taken, Record | None]:
        if taken.arrivals is None or not taken.new:
            return taken, None
        ledger, scored = write_scores(self.state, taken.arrivals, taken.ledger, list(taken.new), self.request.level)
        return replace(taken, ledger=ledger), scored

    def _score_before_rebuild(self) -> tuple[Ledger, Record | None]:
        """The ledger of the model that is to be replaced, once it has scored what is new to it."""
        model = self.state.model
        run = replace(self, source=replace(self.source, layout=model.layout_, latest=None))
        before = self.state.ledger()
        with model._trusting():
            try:
                taken = run._take_new(before, lenient=True)
            except ValueError as error:  # as where the features have changed
                warnings.warn(f"The model that is being replaced cannot score the new rows: {error}", stacklevel=4)
                return before or Ledger(), None
            taken, scored = run._score(taken)
        return taken.ledger, scored

    def _fold(self, taken: _Taken, previous: Fit | None) -> Record:
        check_output(self.state.folder / LATEST, overwrite=True)
        built = self.state.next_update if previous is None else self.state.record["built_at_update"]
        shelf = Shelf(self.state.folder / "window" / f"{built:06d}")
        folded = Folding(self.request, self.source, taken.ledger, previous, shelf).run()
        model, moved = self._aligned(folded.fit.model, must_match=previous is not None)
        if taken.arrivals is not None:
            taken.arrivals.check_still(taken.new)
        folded = replace(folded, fit=replace(folded.fit, model=model))
        record = self._publish(folded, self.source.latest, built, 0 if previous is None else previous.rows, moved)
        shelf.keep_only(folded.fit.pieces)
        return record

    def _aligned(self, model: Any, must_match: bool) -> tuple[Any, Record | None]:
        """The model with its components ordered and signed like the published one's, and how far it has moved."""
        if (previous := self.state.model) is not None:
            with nullcontext() if must_match else suppress(ValueError):  # a rebuild may be of other features
                aligned = model.align_to(previous)
                same = match(previous.layout_, model.layout_, "the model") is None
                return aligned, drift(previous, aligned) if same else None
        return model, None

    def _publish(
        self, folded: Folded, opened: Opened | None, built: int, first_row: int, moved: Record | None
    ) -> Record:
        model = folded.fit.model
        record = {
            "update": self.state.next_update,
            "built_at_update": built,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "first_row": first_row,
            "rows_added": folded.added,
            "rows_excluded": folded.excluded,
            "rows": folded.fit.rows,
            "last_label": last_label(folded.ledger, opened),
            "n_samples": model.n_samples_,
            "n_components": int(model.n_components_),
            "converged": model.converged_,
            "approximate": folded.fit.approximate,
            "drift": moved,
        }
        settings = self.request.identity(model.layout_, opened, self.source.reading).values
        self.state.publish(model, folded.ledger, settings=settings, record=record, discarded=folded.fit.discarded)
        return record
