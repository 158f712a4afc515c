"""Holding the input against the ledger: which files are known, which have grown or moved, and which were rewritten."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from scalable_fa.algebra.notes import listing
from scalable_fa.data.addresses import shown
from scalable_fa.data.versions import checksum
from scalable_fa.operations.update.intake.chunks import Chunks
from scalable_fa.operations.update.intake.files import total
from scalable_fa.operations.update.intake.ledger import Entry, Ledger, Piece
from scalable_fa.operations.update.intake.marks import Marks, as_text, digest, labels_of, marks_of
from scalable_fa.operations.update.intake.source import Member, Opened, Source, as_index, resume_point

EDGE_BYTES = 2**25  # of the old values that are compared in a file that has grown


class ChangedError(ValueError):
    """Rows that were taken are no longer what they were."""

    def __init__(self, where: object, finding: str) -> None:
        super().__init__(f"{where} {finding}. Restore it, or pass --rebuild to fit the input as it is now.")


def open_changed(source: Source, ledger: Ledger) -> tuple[Ledger, Opened | None, set[int]]:
    """Open the files that may have rows to take.

    Returns the ledger, what was opened, and the entries whose old bytes are known to be as they were.
    """
    ledger = _with_lone_name(source, ledger)
    wanted = dict.fromkeys(source.files, (0, 0))
    intact = set()
    done: set[str] = set()
    for number, entry in enumerate(ledger.entries):
        now = {name: source.files[name].version for name in entry.versions if name in source.files}
        is_taken = entry.length == ledger.taken(number)
        if now and (now == entry.versions or _has_only_grown(source, entry, is_taken)):
            intact.add(number)
            wanted |= dict.fromkeys(now, resume_point(entry, ledger.taken(number)))
        if is_taken and now.items() <= entry.versions.items():
            done.update(now)
    wanted = {name: start for name, start in wanted.items() if name not in done}
    if not source.is_tabular:
        present = [entry for entry in ledger.entries if source.has(entry)]
        # A file with no rows may hold the grid. With nothing new, the last file shows whether the settings still hold.
        also = [entry for entry in present if not entry.length]
        also += [] if wanted else [entry for entry in present if entry.length][-1:]
        wanted |= {name: (0, 0) for entry in also for name in entry.versions}
    opened = source.open(wanted)
    if source.is_tabular and opened is not None and (opened.times is None or np.isnan(opened.times).all()):
        # An empty column does not say that it is of dates. A file that has some does.
        dated = (ledger.entries[piece.entry] for piece in ledger.pieces if piece.period)
        for entry in list(filter(source.has, dated))[:1]:
            opened = source.open(wanted | dict.fromkeys(entry.versions, (0, 0)))
    return ledger, opened, intact


def _with_lone_name(source: Source, ledger: Ledger) -> Ledger:
    """An input that names one file or store is the ledger's only one, whatever that was called."""
    if not source.is_one_file or [len(entry.versions) for entry in ledger.entries] != [1]:
        return ledger
    (entry,) = ledger.entries
    return replace(
        ledger, entries=[replace(entry, versions=dict(zip(source.files, entry.versions.values(), strict=True)))]
    )


def _has_only_grown(source: Source, entry: Entry, is_taken: bool) -> bool:
    """Whether a text table still begins with the bytes that it had, and no row that was taken can have got longer."""
    file = source.files.get(min(entry.versions))
    if (
        file is None
        or not 0 < entry.size <= file.size
        or (is_taken and not replace(file, size=entry.size).ends_a_line())
    ):
        return False
    return checksum(file.place, entry.size) == entry.checksum


@dataclass
class Recognition:
    """Gives each opened member its entry in the ledger. If `lenient`, one that was rewritten keeps it as it was."""

    source: Source
    opened: Opened
    ledger: Ledger
    intact: set[int]
    lenient: bool = False
    _chunks: dict[str, Chunks] = field(default_factory=dict)

    def chunks(self, member: Member) -> Chunks:
        """The stored objects that hold a member's rows."""
        if member.name not in self._chunks:
            self._chunks[member.name] = Chunks(self.opened, member)
        return self._chunks[member.name]

    def entries(self) -> tuple[Ledger, dict[int, Member]]:
        """The ledger with every member's entry brought up to date or added, and the members by their entries."""
        named = {number: self.opened.member_of(entry) for number, entry in enumerate(self.ledger.entries)}
        found = {number: member for number, member in named.items() if member is not None}
        faults = {number: fault for number, member in found.items() if (fault := self._fault(number, member))}
        known = {member.name for number, member in found.items() if number not in faults}
        strangers = [member for member in self.opened.members if member.name not in known]
        gone = [number for number, entry in enumerate(self.ledger.entries) if not self.source.has(entry)]
        moved = self._moved([*faults, *(number for number in gone if number not in found)], strangers)
        entries = dict(enumerate(self.ledger.entries))
        rewritten = set()
        for number in sorted(faults.keys() - moved.keys()):
            if found[number] in moved.values() or self._follows(number, found[number]):  # another has taken its name
                entries[number] = replace(entries[number], versions={})
                del found[number]
            elif self.lenient:
                rewritten.add(number)
            else:
                raise ChangedError(self.shown(found[number]), faults[number])
        found |= moved
        placed = {member.name for member in found.values()}
        found |= dict(enumerate((member for member in strangers if member.name not in placed), len(entries)))
        pieces = []
        for number, member in found.items():
            if number not in rewritten:
                entries[number] = self._entry(member, entries.get(number), number in self.intact)
                pieces += [
                    replace(piece, version=self.version(member, piece)) for piece in self.ledger.pieces_of(number)
                ]
        return replace(self.ledger.with_pieces(pieces), entries=list(entries.values())), found

    def version(self, member: Member, piece: Piece) -> str:
        """A mark of the files or chunks that hold a piece; and of its labels, which a store keeps elsewhere."""
        if self.opened.files[member.name].is_text:  # which goes by its bytes
            return ""
        chunks = self.chunks(member)
        positions = self.opened.positions(member, piece.start, piece.stop) if chunks.variables else range(0)
        return total([chunks.version(piece.start, piece.stop), as_text(labels_of(self.opened, positions).sum())])

    def _fault(self, number: int, member: Member) -> str | None:
        """What is wrong with a member as that of an entry. Old rows are read only where their version has changed."""
        entry = self.ledger.entries[number]
        taken = self.ledger.taken(number)
        file = self.opened.files[member.name]
        if not taken or (number in self.intact and file.stamps is None):
            return None
        if member.length < taken:
            return f"was shortened: it has {member.length} rows, and {taken} were taken from it"
        if entry.decoding and entry.decoding != self.chunks(member).decoding:
            return (
                "is decoded in another way now: one of the attributes scale_factor, add_offset, the fill value and the "
                "valid range has changed"
            )
        pieces = self.ledger.pieces_of(number)
        touched = [piece for piece in pieces if file.is_text or piece.version != self.version(member, piece)]
        if member.length > entry.length and file.stamps is None and not file.is_text:
            most = EDGE_BYTES * self.opened.length // self.opened.table.matrix.nbytes
            touched = [piece for piece in touched if piece.stop + most >= taken]
        positions = [self.opened.positions(member, piece.start, piece.stop) for piece in touched]
        for piece, marks in zip(touched, marks_of(self.opened, self.source.layout, positions), strict=True):
            if digest(marks.rows) != piece.digest:
                return f"was rewritten: the values or times of its rows {piece.start} to {piece.stop - 1} have changed"
        return None

    def _follows(self, number: int, member: Member) -> bool:
        """Whether a member has other values and only later times than an entry, all of whose rows were taken."""
        if self.ledger.taken(number) < self.ledger.entries[number].length:
            return False
        pieces = [piece for piece in self.ledger.pieces_of(number) if piece.count]
        positions = self.opened.positions(member, 0, member.length)
        if self.opened.times is None or not len(positions) or not pieces or not all(piece.period for piece in pieces):
            return False
        if not np.fmin.reduce(self.opened.times[as_index(positions)]) > max(piece.span[1] for piece in pieces):
            return False
        (marks,) = marks_of(self.opened, self.source.layout, [positions[: pieces[0].count]])
        return digest(marks.values) != pieces[0].values

    def _moved(self, lost: list[int], strangers: list[Member]) -> dict[int, Member]:
        """The members that hold, under another name, the rows of entries that are lost, as a rotated log does."""
        heads: dict[str, list[Piece]] = {}
        for number in lost:
            if piece := next((piece for piece in self.ledger.pieces_of(number) if piece.count), None):
                heads.setdefault(piece.head, []).append(piece)
        firsts = [self.opened.positions(member, 0, member.length)[: bool(heads)] for member in strangers]
        moved: dict[int, Member] = {}
        for member, marks in zip(strangers, marks_of(self.opened, self.source.layout, firsts), strict=True):
            pieces = heads.get(as_text(marks.rows[0]), []) if len(marks.rows) else []
            numbers = (piece.entry for piece in self._held_by(member, pieces) if piece.entry not in moved)
            if (known := next((number for number in numbers if not self._fault(number, member)), None)) is not None:
                moved[known] = member
        return moved

    def _held_by(self, member: Member, pieces: list[Piece]) -> Iterator[Piece]:
        """Those of some pieces whose rows a member has. Rows all alike, as at an idle site, go by labels too."""
        read: dict[tuple[int, int], Marks] = {}
        for piece in (piece for piece in pieces if piece.stop <= member.length):
            if (span := (piece.start, piece.stop)) not in read:
                (read[span],) = marks_of(self.opened, self.source.layout, [self.opened.positions(member, *span)])
            marks = read[span]
            if digest(marks.rows) == piece.digest:
                is_dull = (marks.values == marks.values[0]).all()
                if not is_dull or piece.last in ("", as_text(marks.labelled[-1])):
                    yield piece

    def _entry(self, member: Member, earlier: Entry | None, intact: bool) -> Entry:
        versions = {name: self.opened.files[name].version for name in member.spans}
        if earlier is not None and earlier.versions == versions:
            return earlier
        entry = Entry(versions, member.length, self.chunks(member).decoding)
        file = self.opened.files[member.name]
        if not file.is_text:
            return entry
        known = earlier if earlier is not None and intact else entry
        settled = member.resumable and file.ends_a_line() and file.again() == file
        ends = [*known.ends, [file.size, member.length]] if settled else known.ends
        return replace(
            entry, size=file.size, checksum=checksum(file.place, file.size, known.size, known.checksum), ends=ends
        )

    def shown(self, member: Member) -> str:
        """What to call a member in a message."""
        paths = [shown(self.opened.files[name].place.path) for name in member.spans]
        return paths[0] if len(paths) == 1 else f"One of {listing(paths)}"
