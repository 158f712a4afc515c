"""Rows that can only be decoded from their start, kept so that they are decoded once and can then be read anywhere."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from dask.utils import format_bytes

from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.cache.scratch import ParkedObject, Scratch
from scalable_fa.engine.chunks import overlapping

IN_MEMORY_TO = 32 * MIB


class NoScratchError(OSError):
    """The rows take more disk than a fit may use."""


class Pieces:
    """Runs of rows, one below another. Each is an array or an Arrow table, in memory or parked."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.lengths: list[int] = []

    def rows(self, rows: slice) -> list[Any]:
        """Some rows, as a part of each run that has any of them."""
        edges = np.cumsum([0, *self.lengths])
        parts = []
        for (number,) in overlapping([edges], (rows,)):
            piece = self.pieces[number]
            piece = piece.load() if isinstance(piece, ParkedObject) else piece
            parts.append(piece[max(rows.start - edges[number], 0) : rows.stop - edges[number]])
        return parts


class Spool:
    """What one process has decoded of an input: the first few megabytes in memory, and the rest in scratch.

    It travels to a worker empty, and there fills again. With `most`, only so many of the latest entries are kept.
    """

    def __init__(self, most: int | None = None, token: str = "") -> None:
        self._most = most
        self._token = token or uuid.uuid4().hex
        self._entries: dict[Hashable, tuple[list[Pieces], int]] = {}
        self._scratch = Scratch(0)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _spool_here, (self._most, self._token)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def entry(self, key: Hashable, name: str, width: int, decode: Callable[[], Iterable[Any]]) -> list[Pieces]:
        """What `decode` gives, which is called only the first time. Each of its batches has `width` things."""
        with self._lock:
            if key not in self._entries:
                if self._most is not None:  # a scratch file is freed only as a whole
                    self._entries = dict(list(self._entries.items())[1 - self._most :])
                    self._scratch = Scratch(0)
                self._entries[key] = self._filled(name, width, decode())
            return self._entries[key][0]

    def _filled(self, name: str, width: int, batches: Iterable[Any]) -> tuple[list[Pieces], int]:
        held = sum(size for _, size in self._entries.values())
        limit = IN_MEMORY_TO + Resources.find(local=True).scratch()
        found = [Pieces() for _ in range(width)]
        size = 0
        for batch in batches:
            size += sum(piece.nbytes for piece in batch)
            if held + size > limit:
                raise NoScratchError(
                    f"{name} is decoded once, into scratch, and takes more than the {format_bytes(limit)} that are "
                    "allowed. Raise scalable_fa.scratch (--scratch), point DASK_TEMPORARY_DIRECTORY at a larger disk, "
                    "or name fewer columns."
                )
            for pieces, piece in zip(found, batch, strict=True):
                pieces.pieces.append(piece if held + size <= IN_MEMORY_TO else self._scratch.park(piece))
                pieces.lengths.append(len(piece))
        return found, size


@lru_cache(maxsize=2)
def _spool_here(most: int | None, token: str) -> Spool:
    """A worker's own spool for an input, which lasts from one pass to the next."""
    return Spool(most, token)


def compacted(values: Array) -> Array:
    """Numbers in one block of memory, and in float32 if that loses nothing, as with the answers to a questionnaire."""
    with np.errstate(over="ignore"):
        if np.array_equal(values[:8].astype(np.float32), values[:8], equal_nan=True):
            narrow = values.astype(np.float32)
            if ((narrow == values) | np.isnan(narrow)).all():
                return narrow
    return np.asfortranarray(values)


def joined(parts: list[Array]) -> Array:
    """Runs of rows as one array."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
