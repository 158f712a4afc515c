"""Noticing new rows that have come before, as when a night is appended or delivered twice."""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.engine.system.doubts import doubt
from scalable_fa.operations.update.intake.ledger import Ledger, Piece
from scalable_fa.operations.update.intake.marks import Marks
from scalable_fa.operations.update.intake.recognition import Recognition
from scalable_fa.operations.update.intake.source import Member, Positions, as_index

TELLING_VALUES = 3  # distinct and with fractions, which two rows of one time do not share by chance


class Repeats:
    """The checks of some new pieces, one after another, against those of a ledger and each other."""

    def __init__(self, recognition: Recognition, ledger: Ledger, members: dict[int, Member]) -> None:
        self._recognition = recognition
        self._opened = recognition.opened
        self._ledger = ledger
        self._members = members
        self._by_tail = {int(piece.tail, 16): piece for piece in ledger.pieces if piece.tail}
        self._by_last = {int(piece.last, 16): piece for piece in ledger.pieces if piece.last}

    def check_times(self, positions: Positions) -> None:
        """Where time is the dimension that grows, as it is not in a table, no time may come twice."""
        opened = self._opened
        if opened.times is None or opened.clock is None or opened.clock.name != opened.dim or opened.index is None:
            return
        at = as_index(positions)
        repeated = opened.index.duplicated()[at]
        times = opened.times[at]
        first, last = times.min(initial=np.inf), times.max(initial=-np.inf)
        for piece in self._ledger.pieces:
            if (
                piece.entry not in self._members
                and piece.period
                and piece.period[0] <= last
                and first <= piece.period[1]
            ):
                repeated = repeated | ((times >= piece.period[0]) & (times <= piece.period[1]))
        if repeated.any():
            position = positions[int(repeated.argmax())]
            member = next(item for item in self._members.values() if 0 <= position - item.offset < item.length)
            self._doubt(
                member,
                f"{repeated.sum()} new row(s) repeat an earlier {opened.dim!r}, such as {opened.index[position]}, or "
                "lie within the times of an earlier file",
            )

    def check_runs(self, piece: Piece, positions: Positions, runs: Array) -> None:
        """No run of rows may be the end of an earlier piece; nor, if they have times, an earlier run of their own."""
        member = self._members[piece.entry]
        known = np.isin(runs, np.fromiter(self._by_tail, np.uint64, len(self._by_tail)))
        if known.any():
            earlier = self._by_tail[int(runs[known.argmax()])]
            name = self._name_of(earlier)
            self._doubt(member, f"the new rows repeat some of the rows {earlier.start} to {earlier.stop - 1} of {name}")
        lively = np.sort(runs[runs != 0])
        if self._opened.times is not None and len(twice := lively[1:][lively[1:] == lively[:-1]]):
            ends = np.flatnonzero(runs == twice[0])[:2] - len(runs)
            first, second = (positions[int(at)] - member.offset for at in ends)
            self._doubt(member, f"row {second} and those before it repeat the times and values up to row {first}")
        if piece.tail:
            self._by_tail[int(piece.tail, 16)] = piece

    def check_rows(self, piece: Piece, positions: Positions, marks: Marks) -> None:
        """One row is enough, if it is the last of an earlier piece, has a time, and is not that of a stuck logger."""
        member = self._members[piece.entry]
        known = np.isin(marks.labelled, np.fromiter(self._by_last, np.uint64, len(self._by_last)))
        if known.any():
            at = int(known.argmax())
            if (marks.values == marks.values[at]).sum() == 1 and self._is_telling(int(positions[at])):
                name = self._name_of(self._by_last[int(marks.labelled[at])])
                self._doubt(member, f"row {positions[at] - member.offset} has the time and values of one in {name}")
        if piece.last:
            self._by_last[int(piece.last, 16)] = piece

    def _is_telling(self, position: int) -> bool:
        parts = self._opened.table_of(range(position, position + 1)).matrix.parts
        boxes = (part.source[tuple(slice(0, size) for size in part.source.shape)] for part in parts)
        values = np.unique(np.concatenate([np.ravel(box) for box in boxes]).astype(float))
        return bool((np.modf(values)[0] ** 2 > 0).sum() >= TELLING_VALUES)

    def _name_of(self, piece: Piece) -> str:
        return min(self._ledger.entries[piece.entry].versions, default="a file that is gone")

    def _doubt(self, member: Member, finding: str) -> None:
        doubt(
            "repeated_rows",
            f"In {self._recognition.shown(member)}, {finding}. They seem to have been written twice, and would count "
            "twice. Remove the copy. If it is to replace what the model has had, pass --rebuild.",
        )
