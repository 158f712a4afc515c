"""Folding the ledger's unfolded pieces into a model."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn.base import clone

from scalable_fa.algebra.notes import listing
from scalable_fa.data.summary import Summary
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.system.files import TryLaterError
from scalable_fa.models.core.fit import naming_features
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.linear import Batch
from scalable_fa.models.mixins.calibration import Learnt
from scalable_fa.operations.update.folding.ages import Ages
from scalable_fa.operations.update.folding.request import Request
from scalable_fa.operations.update.folding.rows import WeightedRows
from scalable_fa.operations.update.folding.summaries import Summarizer
from scalable_fa.operations.update.folding.truncation import RANK_A_COMPONENT, TOLERANCE, Kept, Truncation
from scalable_fa.operations.update.folding.window import Shelf
from scalable_fa.operations.update.intake.ledger import Ledger, Piece
from scalable_fa.operations.update.intake.source import Opened, Source
from scalable_fa.solvers.components import is_integer
from scalable_fa.solvers.first_pass.findings import TooFewRowsError
from scalable_fa.solvers.plan.choice import Setting, choose
from scalable_fa.solvers.routes import batch_route


@dataclass(frozen=True)
class Fit:
    """A model, and the pieces that it has just had with gaps `filled`.

    Attributes
    ----------
    rows : how many it holds
    discarded : if its state is truncated, a bound on the largest eigenvalue of what that lacks
    pieces : those that it holds, if it has a window
    """

    model: Any
    rows: int
    approximate: bool
    filled: list[Piece] = field(default_factory=list)
    discarded: float | None = None
    pieces: list[Piece] = field(default_factory=list)


@dataclass(frozen=True)
class Folded:
    """A fit, the ledger that goes with it, and how many new rows were added and how many samples excluded."""

    fit: Fit
    ledger: Ledger
    added: int
    excluded: int


@dataclass(frozen=True)
class Folding:
    """One fold. `previous` is the model that holds the ledger's folded pieces, or None; `shelf` serves a window."""

    request: Request
    source: Source
    ledger: Ledger
    previous: Fit | None
    shelf: Shelf

    def run(self) -> Folded:
        """Fold the pieces that wait, without their alarms if the request says so."""
        new = [replace(piece, excluded=self.request.excludes) for piece in self.ledger.unfolded]
        folding = replace(self, ledger=self.ledger.with_pieces(new))
        rows = folding._rows(new)
        excluded = sum(int(piece.left_out(rows.opened.samples_a_row).sum()) for piece in new if piece.alarms)
        ages = folding._ages(rows)
        try:
            fit = folding._fit(new, rows, ages)
        except TooFewRowsError:
            raise TryLaterError("The rows so far are too few, or too alike, for a model. Wait for more.") from None
        filled = {piece.number for piece in fit.filled}
        done = [replace(piece, folded=True, filled=piece.number in filled) for piece in new]
        newest = self.ledger.newest if ages is None else ages.newest
        return Folded(
            fit, replace(self.ledger.with_pieces(done), newest=newest, unsure=False), len(rows.aged(ages)), excluded
        )

    def _fit(self, new: list[Piece], rows: WeightedRows, ages: Ages | None) -> Fit:
        previous = self.previous
        if previous is not None and not len(rows.aged(ages)):
            for piece in new if self.request.window is not None else ():
                self.shelf.put(piece, None)
            return replace(previous, pieces=self._held(ages))
        rank = self._rank(rows)
        if previous is not None and previous.model.summary_ is not None and self.request.window is None:
            if rank is None:
                return self._extended(previous, new, rows.aged(ages), self._fading(ages))
            return self._within_tolerance(previous, new, rows, ages, rank) or self._refitted(rank, ages)
        if rank is None and ages is not None and self.request.window is not None:
            return self._windowed(ages)
        return self._refitted(rank, ages)

    def _within_tolerance(
        self, previous: Fit, new: list[Piece], rows: WeightedRows, ages: Ages | None, rank: int
    ) -> Fit | None:
        """A truncated model with more rows; or None if that might be too far off, and it can be built again."""
        fit, error = self._extended_truncated(previous, new, rows.aged(ages), self._fading(ages), rank)
        if error <= TOLERANCE:
            return fit
        if self.ledger.foreign or self._gone(self._held(ages)):
            warnings.warn(
                f"The state keeps only {rank} directions, and its variances may now be over {TOLERANCE:.1%} low. It "
                "cannot be built again, as some of its rows are no longer in the input. --rebuild fits the rest.",
                stacklevel=2,
            )
            return fit
        return None

    # The rows

    def _rows(self, pieces: list[Piece]) -> WeightedRows:
        return WeightedRows.of(self._opened(pieces), self.ledger, pieces, self.request.is_by_age)

    def _opened(self, pieces: list[Piece]) -> Opened:
        if gone := self._gone(pieces):
            raise ValueError(
                f"Some rows that are to be folded are gone, such as those of {listing(gone)}. Restore them, "
                "or pass --rebuild to fit the input as it is now."
            )
        return self.source.open_pieces(self.ledger, pieces)

    def _gone(self, pieces: list[Piece]) -> list[str]:
        entries = (self.ledger.entries[number] for number in sorted({piece.entry for piece in pieces}))
        return [min(entry.versions, default="a replaced file") for entry in entries if not self.source.has(entry)]

    def _held(self, ages: Ages | None) -> list[Piece]:
        """The pieces that have a row in the new model, unless that was excluded."""
        cutoff = -np.inf if ages is None else ages.cutoff
        return [piece for piece in self.ledger.pieces if piece.count and piece.span[1] > cutoff]

    def _ages(self, rows: WeightedRows) -> Ages | None:
        """Ages as of the newest of these rows and the model's; or None if they do not matter."""
        if rows.times is None or not (len(rows) or self.ledger.newest is not None):
            return None
        others = [piece for piece in self.ledger.pieces if piece.count and piece.folded]
        if others and (others[-1].period is None) != (rows.opened.times is None):
            raise ValueError("Only some of the rows have times, so their ages do not compare. Give all of them one.")
        newest = rows.times.max(initial=-np.inf if self.ledger.newest is None else self.ledger.newest)
        return Ages(
            self.request.half_life, self.request.window, rows.opened.clock, float(newest), np.sort(rows.times), others
        )

    def _fading(self, ages: Ages | None) -> float:
        """What the weights of the previous model's rows are multiplied by."""
        if ages is None:
            return 1.0
        before = self.ledger.newest
        if before is None:  # they are not in the input, and are taken to have come just before it
            before = ages.at_hand[0] - 1 if ages.clock is None else np.nextafter(ages.at_hand[0], -np.inf)
        return float(ages.weights(np.array([before]))[0])

    def _rank(self, rows: WeightedRows) -> int | None:
        """The directions to keep, or None for all of them. A state stays of the kind that it began as."""
        estimator, keep_rank = self.request.estimator, self.request.keep_rank
        earlier = self.previous and self.previous.model.summary_
        wanted = keep_rank is not None or (earlier.is_truncated if earlier else not self._fits_whole(rows))
        if not wanted or isinstance(estimator, FactorAnalysis):
            return None
        if not is_integer(estimator.n_components):
            raise ValueError(
                f"The state of this update keeps only the leading directions, so n_components="
                f"{estimator.n_components!r} has no spectrum to choose from. Ask for an integer."
            )
        return keep_rank or RANK_A_COMPONENT * int(estimator.n_components)

    def _fits_whole(self, rows: WeightedRows) -> bool:
        matrix = (rows.table if len(rows) else rows.opened.table).matrix
        try:
            choose([batch_route(self.request.estimator._summary_form, matrix.shape)], Setting(matrix, Resources.find()))
        except MemoryError:
            return False
        return True

    # The ways to a model

    def _refitted(self, rank: int | None, ages: Ages | None) -> Fit:
        """The exact fit to all the rows that count, which are read again."""
        pieces = self._held(ages)
        rows = self._rows(pieces)
        if ages is not None and rows.times is not None:
            rows = rows.aged(replace(ages, at_hand=np.sort(rows.times), others=[]))
        if not len(rows):
            raise TooFewRowsError
        summarize = Summarizer(self.request.estimator)
        if rank is None:
            batch = summarize(rows, None)
            if not summarize.needs_guide(batch.summary.moments):
                return Fit(self._solved(batch.summary, batch, Learnt()), len(rows), False, pieces=pieces)
            del batch
        model = clone(self.request.estimator).fit(rows.table, sample_weight=rows.sample_weight)
        summarize = Summarizer(self.request.estimator, model)
        discarded = None
        if rank is None:
            model.summary_ = summarize(rows, None).summary
        else:
            model.summary_, discarded = Truncation(summarize, rank).built(rows, model)
        with naming_features(model.layout_):
            model._first_pass_of(model.summary_, growing=True)  # for its refusal of gaps that are not filled
        return Fit(model, len(rows), False, pieces if summarize.filled else [], discarded, pieces)

    def _extended(self, previous: Fit, new: list[Piece], rows: WeightedRows, fading: float) -> Fit:
        """The previous model with more rows."""
        earlier = previous.model.summary_.reweighted(fading)
        summarize = Summarizer(self.request.estimator, previous.model)
        batch = summarize(rows, earlier)
        batch = replace(batch, notes=summarize.findings())
        if batch.summary.moments.whole and (earlier.moments.seen & ~batch.summary.moments.seen).any():
            batch = replace(batch, sample=None)  # none of its rows is complete
        model = self._solved(earlier + batch.summary, batch, previous.model._settled())
        return Fit(model, previous.rows + len(rows), self._has_filled(summarize), new if summarize.filled else [])

    def _extended_truncated(
        self, previous: Fit, new: list[Piece], rows: WeightedRows, fading: float, rank: int
    ) -> tuple[Fit, float]:
        """The same for a truncated state, with the most that its error is likely to be."""
        earlier = previous.model.summary_.reweighted(fading)
        summarize = Summarizer(self.request.estimator, previous.model)
        total, discarded = Truncation(summarize, rank).added(earlier, rows)
        model = self._solved(total, Batch(total, summarize.findings(), 1), previous.model._settled())
        kept = Kept.of(model, total)
        # A state of an earlier release, or a model to start from, has no record of what it lost.
        discarded += kept.least(rank) if previous.discarded is None else previous.discarded * fading
        fit = Fit(model, previous.rows + len(rows), True, new if summarize.filled else [], discarded)
        return fit, kept.error(model.n_components_, discarded)

    def _windowed(self, ages: Ages) -> Fit:
        """The sum of the summaries of the pieces in the window. One that is partly outside it is read again."""
        pieces = self._held(ages)
        if self.previous is None or not any(map(self.shelf.has, self.ledger.pieces)):
            fit = self._refitted(None, ages)
            return replace(fit, filled=self._shelve(pieces, Summarizer(self.request.estimator, fit.model), ages))
        guide = self.previous.model
        summarize = Summarizer(self.request.estimator, guide)
        partly = [piece for piece in pieces if piece.span[0] <= ages.cutoff]
        unread = [piece for piece in pieces if not piece.folded or not self.shelf.has(piece)]
        unread += [piece for piece in partly if piece not in unread and not self._gone([piece])]
        filled = self._shelve(unread, summarize, ages)
        if (total := self.shelf.total(pieces, guide.layout_, ages)) is None:
            raise TooFewRowsError
        model = self._solved(total, Batch(total, summarize.findings(), 1), guide._settled())
        approximate = bool(filled or self._gone(partly) or any(piece.filled for piece in pieces))
        held = -(-total.moments.size // self._opened(unread).samples_a_row)
        return Fit(model, held, approximate, filled, pieces=pieces)

    def _shelve(self, pieces: list[Piece], summarize: Summarizer, ages: Ages) -> list[Piece]:
        return self.shelf.fill(self._opened(pieces), self.ledger, pieces, summarize, ages)

    def _has_filled(self, summarize: Summarizer) -> bool:
        return summarize.filled or any(piece.filled for piece in self.ledger.pieces)

    def _solved(self, total: Summary, batch: Batch, learnt: Learnt) -> Any:
        """The model of a summary. It carries on what an earlier one had `learnt` from held-out rows."""
        model = clone(self.request.estimator)
        model._held_out = learnt
        outcome = model._grown_to(total, batch)
        if "components_" not in outcome.fitted:
            raise TooFewRowsError
        return model._publish(outcome)
