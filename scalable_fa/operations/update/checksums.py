"""Evidence of what the folded rows were, small enough to keep and cheap enough to check at every update.

Each chunk or file has a mark of its version (size, and time or ETag) and one of its bytes. Marks are summed
over stretches of rows, so the seal does not grow with the input. Bytes are read again only where a version
has changed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import dask
import numpy as np
import pandas as pd

from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.decoding import Decoded
from scalable_fa.data.formats.graphs import sources_within
from scalable_fa.data.formats.nwb import Converted
from scalable_fa.data.formats.source import nested
from scalable_fa.data.locations import Place
from scalable_fa.data.versions import checksum
from scalable_fa.operations.update.source import Growth, Piece

STRETCHES = 256
EDGE_BYTES = 2**25  # of values compared in a chunk or file that may still grow
BATCHES = 256  # tasks that checksum
NOTHING = "0" * 16


@dataclass(frozen=True)
class Seal:
    """The first `rows` rows of an input that then had `length`. The field names are a stored format.

    The edge is the chunks or files that hold sealed rows and may still grow, so their bytes prove nothing:
    the values from `edge_start` on are compared instead. `edge_contents` saves reading a file again if it
    never does grow. `decoding` marks how the sealed Zarr arrays are unpacked; before 0.3.0 it was not kept.
    `converted` says that NWB's conversions were applied, as earlier releases did not.
    """

    rows: int = 0
    length: int = 0
    labels: str = ""
    versions: list[str] = field(default_factory=list)
    contents: list[str] = field(default_factory=list)
    edge_start: int = 0
    edge_versions: str = NOTHING
    edge_values: str = ""
    edge_contents: dict[str, str] = field(default_factory=dict)
    decoding: str | None = None
    converted: bool = False

    def check(self, growth: Growth, pieces: list[Piece]) -> None:
        """Refuse an input whose sealed rows are not what they were."""
        if not self.rows:
            return
        if growth.length < self.rows:
            _refuse(growth, f"was shortened: it has {growth.length} rows, and the model holds {self.rows}")
        if _labels(growth.index, self.rows) != self.labels:
            _refuse(growth, f"was rewritten: the first {self.rows} values of {growth.dim!r} have changed")
        if self.decoding not in (None, _decoding(pieces, self.rows)):
            _refuse(growth, "is decoded in another way now: its scale, offset, fill value or valid range has changed")
        if not self.converted and _is_converted(growth):
            _refuse(growth, "is now read in the unit that it states, and an earlier release folded its stored numbers")
        for number, stretch in enumerate(self._stretches(pieces)):
            touched = _total(map(_version, stretch)) != self.versions[number]
            if touched and _total(_contents(stretch)) != self.contents[number]:
                _refuse_rows(growth, *self._reach(number, stretch))
        if self.edge_touched(pieces) and _values(growth, self.edge_start, self.rows) != self.edge_values:
            _refuse_rows(growth, self.edge_start, self.rows)

    def edge_touched(self, pieces: list[Piece]) -> bool:
        return _total(map(_version, self.edge(pieces))) != self.edge_versions

    def edge(self, pieces: list[Piece]) -> list[Piece]:
        return [piece for piece in pieces if piece.first < self.rows and not self.closes(piece)]

    def closes(self, piece: Piece) -> bool:
        """A chunk is closed when it is full; a file, which has no fixed size, when another follows it."""
        return piece.stop <= self.rows and (piece.variable is not None or piece.stop < self.length)

    def extended(self, growth: Growth, pieces: list[Piece], rows: int) -> Seal:
        """The seal of more rows of an input that has passed `check`."""
        seal = Seal(rows, growth.length, _labels(growth.index, rows), decoding=_decoding(pieces, rows), converted=True)
        stretches, edge = seal._stretches(pieces), seal.edge(pieces)
        contents: list[list[str]] = [[] for _ in stretches]
        for number, mark in enumerate(self.contents):
            contents[number * self._span // seal._span].append(mark)
        closed = [piece for piece in pieces if seal.closes(piece) and not self.closes(piece)]
        for piece, mark in zip(closed, _contents(closed, self.edge_contents), strict=True):
            contents[piece.first // seal._span].append(mark)
        return replace(
            seal._with_edge(growth, edge, self.rows),
            versions=[_total(map(_version, stretch)) for stretch in stretches],
            contents=list(map(_total, contents)),
        )

    def _with_edge(self, growth: Growth, edge: list[Piece], fresh_from: int) -> Seal:
        matrix = growth.table.matrix
        most = max(1, EDGE_BYTES * growth.length // matrix.nbytes)
        start = max(min((piece.first for piece in edge), default=self.rows), self.rows - most)
        fresh = [
            piece for piece in edge if piece.variable is None and fresh_from <= piece.first and piece.stop <= self.rows
        ]
        return replace(
            self,
            edge_start=start,
            edge_versions=_total(map(_version, edge)),
            edge_values=_values(growth, start, self.rows),
            edge_contents=dict(zip(map(_version, fresh), _contents(fresh), strict=True)),
        )

    @property
    def _span(self) -> int:
        """Rows in a stretch: a power of two, so that stretches merge in pairs as the input grows."""
        return 2 ** (max(self.rows - 1, 0) // STRETCHES).bit_length()

    def _stretches(self, pieces: list[Piece]) -> list[list[Piece]]:
        span = self._span
        stretches: list[list[Piece]] = [[] for _ in range(0, self.rows, span)]
        for piece in filter(self.closes, pieces):
            stretches[piece.first // span].append(piece)
        return stretches

    def _reach(self, number: int, stretch: list[Piece]) -> tuple[int, int]:
        first = min((piece.first for piece in stretch), default=number * self._span)
        return first, max((piece.stop for piece in stretch), default=self.rows)


def _refuse(growth: Growth, finding: str) -> NoReturn:
    raise ValueError(
        f"{shown(growth.source)} {finding}. Restore it, or pass --rebuild to fit it again from its first row."
    )


def _refuse_rows(growth: Growth, start: int, stop: int) -> NoReturn:
    _refuse(
        growth,
        f"was rewritten: what is stored for rows {start} to {stop - 1} has changed since they were folded",
    )


def _mark(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def _total(marks: Iterable[str]) -> str:
    return f"{sum(int(mark, 16) for mark in marks) % 2**64:016x}"


def _version(piece: Piece) -> str:
    return _mark(f"{piece.place} {piece.version}".encode())


def _decoding(pieces: list[Piece], rows: int) -> str:
    """A mark of how the Zarr arrays that hold some first rows are decoded. A file's own bytes say that of it."""
    variables = {id(piece.variable): piece.variable for piece in pieces if piece.variable and piece.first < rows}
    return _total(
        _mark(f"{variable.name} {source.settings()}".encode())
        for variable in variables.values()
        for source in nested(variable.source)
        if isinstance(source, Decoded)
    )


def _is_converted(growth: Growth) -> bool:
    sources = (source for part in growth.table.matrix.parts for source in sources_within(part.source))
    return any(isinstance(inner, Converted) for source in sources for inner in nested(source))


def _contents(pieces: list[Piece], known: dict[str, str] | None = None) -> list[str]:
    """A mark of each piece's stored bytes, read on the cluster if there is one."""
    known = known or {}
    paths: dict[Any, list[str]] = {}  # by file system, of which each signed address has its own
    for piece in pieces:
        if piece.version is not None and _version(piece) not in known:
            paths.setdefault(piece.file.files, []).append(piece.path)
    batches = [(files, own[start::BATCHES]) for files, own in paths.items() for start in range(min(len(own), BATCHES))]
    tasks = [dask.delayed(_checksums)(files, dask.delayed(batch, traverse=False)) for files, batch in batches]
    results = zip(batches, dask.compute(*tasks), strict=True)
    found = {(files, path): value for (files, _), sums in results for path, value in sums.items()}
    return [
        known.get(_version(piece)) or _mark(f"{piece.place} {found.get((piece.file.files, piece.path))}".encode())
        for piece in pieces
    ]


def _checksums(files: Any, paths: list[str]) -> dict[str, int]:
    return {path: checksum(Place(files, path)) for path in paths}


def _values(growth: Growth, start: int, stop: int) -> str:
    arrays = growth.values(start, stop) if start < stop else []
    return _total(_mark(values.tobytes()) for values in arrays)


def _labels(index: pd.Index | None, rows: int) -> str:
    """The same for the same labels, whatever resolution or width they are decoded to."""
    if index is None:
        return ""
    values = np.asarray(index[:rows])
    common = {"M": "<M8[us]", "m": "<m8[us]", "i": "<i8", "u": "<i8", "f": "<f8"}.get(values.dtype.kind)
    return _mark(values.astype(common).tobytes() if common else "\n".join(map(str, values)).encode())
