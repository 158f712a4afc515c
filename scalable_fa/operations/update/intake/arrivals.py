"""Taking the rows that have arrived since the last run, as new pieces of the ledger."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from scalable_fa.operations.update.intake import readiness
from scalable_fa.operations.update.intake.ledger import Ledger, Piece
from scalable_fa.operations.update.intake.marks import ROWS_AT_ONCE, as_text, digest, marks_of, run_length
from scalable_fa.operations.update.intake.recognition import Recognition
from scalable_fa.operations.update.intake.repeats import Repeats
from scalable_fa.operations.update.intake.source import Member, Opened, Positions, Source, as_index, chained


@dataclass(frozen=True)
class Arrivals:
    """The opened files, once they are recognised. `members` has them by their entries in `ledger`, in order of rows."""

    recognition: Recognition
    ledger: Ledger
    members: dict[int, Member]

    @classmethod
    def of(cls, source: Source, opened: Opened, ledger: Ledger, intact: set[int], lenient: bool = False) -> Arrivals:
        """Recognise the files. The arguments are those of `Recognition`."""
        recognition = Recognition(source, opened, ledger, intact, lenient)
        ledger, members = recognition.entries()
        return cls(recognition, ledger, dict(sorted(members.items(), key=lambda item: item[1].offset + item[1].first)))

    @property
    def opened(self) -> Opened:
        """The files."""
        return self.recognition.opened

    @property
    def waiting(self) -> dict[int, Positions]:
        """For each entry that has any, the positions of the rows that have not been taken."""
        found = {
            number: self.opened.positions(member, self.ledger.taken(number), member.length)
            for number, member in self.members.items()
        }
        return {number: positions for number, positions in found.items() if len(positions)}

    def stops_before(self, position: int) -> dict[int, int]:
        """For each entry, the end of its rows that lie before a position."""
        return {number: int(np.clip(position - item.offset, 0, item.length)) for number, item in self.members.items()}

    def stops(self, holdback: int, earlier: Ledger | None = None) -> dict[int, int]:
        """For each entry, the row before which to stop.

        A `holdback` also leaves any unfinished line. It leaves no row that the `earlier` ledger of a rebuild has
        scored, as that would be scored again.
        """
        stops = self._before_newest(holdback)
        for number, member in self.members.items() if holdback else ():
            if self.ledger.taken(number) < member.length and self.opened.files[member.name].is_unfinished():
                stops[number] = min(stops[number], member.length - 1)
        for number, pieces in self._earlier_pieces(earlier or Ledger()).items():
            scored = max((piece.stop for piece in pieces if piece.scored), default=0)
            stops[number] = max(stops[number], scored if scored <= self.members[number].length else 0)
        return stops

    def _earlier_pieces(self, earlier: Ledger) -> dict[int, list[Piece]]:
        """For each entry, the pieces that another ledger has of a file of that name."""
        numbers = {name: number for number, entry in enumerate(earlier.entries) for name in entry.versions}
        return {entry: earlier.pieces_of(numbers.get(member.name, -1)) for entry, member in self.members.items()}

    def _before_newest(self, holdback: int) -> dict[int, int]:
        """The stops that leave so many of the newest rows: by time, if they have one."""
        stops = {number: member.length for number, member in self.members.items()}
        if not holdback or not len(positions := chained(self.waiting.values())):
            return stops
        times = self.opened.times
        if times is None or len(self.waiting) == 1:
            held = np.asarray(positions[-holdback:])
        else:
            held = np.sort(np.asarray(positions)[np.argsort(times[as_index(positions)], kind="stable")[-holdback:]])
        for number, own in self.waiting.items():
            if len(first := held[(held >= own[0]) & (held <= own[-1])]):
                stops[number] = int(first[0]) - self.members[number].offset
        return stops

    def held_back(self, stops: Mapping[int, int]) -> int:
        """How many rows lie beyond some stops."""
        return sum(
            len(self.opened.positions(item, stops[number], item.length)) for number, item in self.members.items()
        )

    def check_written(self, stops: Mapping[int, int]) -> None:
        """Raise `TryLaterError` if any row that would be taken seems not to be there yet."""
        earlier = self.recognition.ledger
        new = {
            number: positions
            for number, member in self.members.items()
            if len(positions := self.opened.positions(member, self.ledger.taken(number), stops[number]))
        }
        for number, positions in new.items():
            member = self.members[number]
            taken = self.ledger.taken(number)
            stale = bool(taken) and earlier.entries[number].length == taken
            readiness.check_written(
                self.opened,
                member,
                self.recognition.chunks(member),
                positions,
                going_on=bool(earlier.pieces),
                stale=stale and earlier.pieces_of(number)[-1].version == self.ledger.pieces_of(number)[-1].version,
                is_last=number == next(reversed(new)),
            )

    def take(self, stops: Mapping[int, int], cuts: Mapping[int, list[int]] | None = None, number: int = 0) -> Ledger:
        """The ledger with pieces up to `stops`, also divided at any `cuts`, and numbered from `number` at the least."""
        bare = [
            Piece(entry, start, stop)
            for entry in self.members
            for start, stop in pairwise(self._edges(entry, stops[entry], (cuts or {}).get(entry, [])))
        ]
        opened = self.opened
        parts = [opened.positions(self.members[piece.entry], piece.start, piece.stop) for piece in bare]
        repeats = Repeats(self.recognition, self.ledger, self.members)
        repeats.check_times(chained(parts))
        number = max(number, self.ledger.next_number)
        length = run_length(opened)
        pieces: list[Piece] = []
        latest = None
        marked = marks_of(opened, self.recognition.source.layout, parts)
        for piece, positions, marks in zip(bare, parts, marked, strict=True):
            latest = marks.after(latest, length - 1) if latest and pieces[-1].entry == piece.entry else marks
            runs = latest.runs(length)
            piece = replace(
                piece,
                number=number,
                count=len(positions),
                version=self.recognition.version(self.members[piece.entry], piece),
                digest=digest(marks.rows),
                values=digest(marks.values),
                head="".join(map(as_text, marks.rows[:1])),
                tail="".join(map(as_text, runs[runs != 0][-1:])),
                last="".join(map(as_text, marks.labelled[-1:])) if opened.times is not None else "",
                period=self._period(positions),
            )
            repeats.check_runs(piece, positions, runs)
            repeats.check_rows(piece, positions, marks)
            pieces.append(piece)
            number += piece.count
        return self.ledger.with_pieces(pieces)

    def take_again(self, stops: Mapping[int, int], earlier: Ledger) -> Ledger:
        """`take`, for a rebuild. Pieces that are as an `earlier` ledger had them keep their alarms."""
        cuts = {entry: [piece.stop for piece in pieces] for entry, pieces in self._earlier_pieces(earlier).items()}
        count = sum(map(len, self.waiting.values())) - self.held_back(stops)
        # The running numbers go on after those of deleted files, so that no later scores repeat one.
        ledger = self.take(stops, cuts, 0 if self.recognition.source.is_one_file else earlier.next_number - count)
        alarms = {piece.digest: piece.alarms for piece in earlier.pieces if piece.scored}
        known = (piece for piece in ledger.pieces if piece.digest in alarms)
        return ledger.with_pieces(replace(piece, scored=True, alarms=alarms[piece.digest]) for piece in known)

    def _period(self, positions: Positions) -> list[float] | None:
        """The first and last time of some rows. If all are missing, they count as the latest time so far."""
        if self.opened.times is None or not len(positions):
            return None
        times = self.opened.times[as_index(positions)]
        if np.isnan(times).all():
            times = np.r_[self.opened.times, [piece.period[1] for piece in self.ledger.pieces if piece.period]]
            times = np.fmax.reduce(times, keepdims=True)
        return None if np.isnan(times).all() else [float(np.nanmin(times)), float(np.nanmax(times))]

    def _edges(self, entry: int, stop: int, cuts: list[int]) -> list[int]:
        """Rows in a chunk that will be written again make a piece of their own, as only they must then be compared."""
        start = self.ledger.taken(entry)
        if stop <= start:
            return []
        edges = {*range(start, stop, ROWS_AT_ONCE), self.recognition.chunks(self.members[entry]).open_from(stop), *cuts}
        return [*sorted(edge for edge in edges if start <= edge < stop), stop]

    def check_still(self, pieces: Iterable[Piece]) -> None:
        """Raise `TryLaterError` if what holds some new pieces has been written to since it was listed."""
        stops = {piece.entry: piece.stop for piece in pieces}
        for number, stop in stops.items():
            member = self.members[number]
            full = [chunk for chunk in self.recognition.chunks(member).all if chunk.stop <= stop]
            readiness.check_still([self.opened.files[name] for name in member.spans], full)
