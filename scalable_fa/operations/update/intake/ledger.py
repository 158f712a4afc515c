"""The ledger: which rows of which files an update has taken, and what it did with them.

Rows are taken once, as a `Piece`, and that is when they are scored or never. They are folded then or later. The fields'
names are a stored format.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array


@dataclass(frozen=True)
class Entry:
    """A file or store as it was last seen; or several that hold the same rows, as one for each variable does.

    Attributes
    ----------
    versions : the version of each file, by its name within the input
    length : its rows, of which the last may not have been taken yet
    decoding : a mark of how a store's numbers are unpacked
    size, checksum : of a text table, whose bytes tell whether it has only grown
    ends : the bytes and the rows that a text table has had, after which parsing can begin
    """

    versions: dict[str, str]
    length: int
    decoding: str = ""
    size: int = 0
    checksum: int = 0
    ends: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True)
class Piece:
    """The rows from `start` to `stop` of the ledger's entry number `entry`.

    Attributes
    ----------
    number, count : the running number of its first row among all that were taken, and how many meet the selection
    version : a mark of the versions of the files or chunks that hold it
    digest, values : marks of all its rows, with their times and without
    head, tail, last : marks of its first row; and with their labels, of its last few and of the very last
    period : its first and last time, if the input has times
    scored, alarms : whether it has scores, and which of its samples were alarms, packed
    folded, excluded, filled : whether the model has had it; without its alarms; and with gaps filled in
    """

    entry: int
    start: int
    stop: int
    number: int = 0
    count: int = 0
    version: str = ""
    digest: str = ""
    values: str = ""
    head: str = ""
    tail: str = ""
    last: str = ""
    period: list[float] | None = None
    scored: bool = False
    alarms: str = ""
    folded: bool = False
    excluded: bool = False
    filled: bool = False

    @property
    def span(self) -> list[float]:
        """Its first and last time, or else the running numbers of its first and last row."""
        return self.period or [self.number, self.number + self.count - 1]

    def with_alarms(self, alarms: Array) -> Piece:
        """The piece once it is scored, with a record of its alarms, which are given as (rows, samples in a row)."""
        packed = base64.b64encode(zlib.compress(np.packbits(alarms).tobytes())).decode()
        return replace(self, scored=True, alarms=packed if alarms.any() else "")

    def left_out(self, samples_a_row: int) -> Array:
        """Which samples are kept out of the model, as (rows, samples in a row)."""
        shape = (self.count, samples_a_row)
        if not (self.excluded and self.alarms):
            return np.zeros(shape, bool)
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.alarms)), np.uint8)
        return np.unpackbits(bits, count=self.count * samples_a_row).reshape(shape).astype(bool)


@dataclass(frozen=True)
class Ledger:
    """The entries and the pieces, each in the order in which they came. Those of deleted files stay.

    Attributes
    ----------
    newest : the time, or else the running number, of the newest row in the model
    foreign : whether the model began with rows that are in no piece
    unsure : whether the pieces may hold some of those rows all the same
    """

    entries: list[Entry] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    newest: float | None = None
    foreign: bool = False
    unsure: bool = False

    @cached_property
    def _by_entry(self) -> dict[int, list[Piece]]:
        found: dict[int, list[Piece]] = {}
        for piece in self.pieces:
            found.setdefault(piece.entry, []).append(piece)
        return found

    def pieces_of(self, entry: int) -> list[Piece]:
        """An entry's pieces, which follow one another from its first row."""
        return self._by_entry.get(entry, [])

    def taken(self, entry: int) -> int:
        """How many of an entry's rows have been taken."""
        return max((piece.stop for piece in self.pieces_of(entry)), default=0)

    @property
    def next_number(self) -> int:
        """The running number of the next row to be taken."""
        return max((piece.number + piece.count for piece in self.pieces), default=0)

    @property
    def unfolded(self) -> list[Piece]:
        """The pieces that the model has yet to have."""
        return [piece for piece in self.pieces if piece.count and not piece.folded]

    def with_pieces(self, pieces: Iterable[Piece]) -> Ledger:
        """The ledger with some pieces, which replace those of the same rows, and else follow the others."""
        by_place = {(piece.entry, piece.start): piece for piece in (*self.pieces, *pieces)}
        return replace(self, pieces=list(by_place.values()))

    def as_json(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        entries, pieces = _without_defaults(self.entries, Entry({"": ""}, -1)), _without_defaults(self.pieces, NO_PIECE)
        return {"entries": entries, "pieces": pieces} | {name: vars(self)[name] for name in OWN_FIELDS}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Ledger:
        """The reverse of `as_json`."""
        entries = [Entry(**fields) for fields in stored["entries"]]
        pieces = [Piece(**fields) for fields in stored["pieces"]]
        return cls(entries, pieces, *(stored[name] for name in OWN_FIELDS))


NO_PIECE = Piece(-1, -1, -1)
OWN_FIELDS = ("newest", "foreign", "unsure")


def _without_defaults(items: list[Any], blank: Any) -> list[dict[str, Any]]:
    defaults = vars(blank)
    return [{name: value for name, value in vars(item).items() if value != defaults[name]} for item in items]
