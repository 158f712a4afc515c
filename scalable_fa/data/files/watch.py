"""Noticing that an input is written to while a fit reads it, so that old values are never mixed with new."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from scalable_fa.data.formats.graphs import sources_within, versions_within
from scalable_fa.data.versions import Version, changed_meanwhile
from scalable_fa.engine.matrix import Matrix

UNSEEN = 0  # the mark of a file that could not be looked at, which may be the network's fault


def versions_of(matrix: Matrix) -> Iterator[Version]:
    """The present version of each file that holds some of a matrix or its weights."""
    for part in matrix.parts_and_weights:
        yield from versions_within(part.source)


class Watch:
    """The versions that an input's files had when it was first read."""

    def __init__(self) -> None:
        self._matrix: Matrix | None = None
        self._marks = np.zeros(0, np.int64)

    def start(self, matrix: Matrix) -> None:
        """Note the versions, unless that has been done."""
        if self._matrix is None:
            self._matrix = matrix
            self._marks = np.fromiter(map(_mark, versions_of(matrix)), np.int64)

    def check(self) -> None:
        """Raise `TryLaterError` if a file has been written since. Rows may be appended to a Zarr array meanwhile."""
        if self._matrix is None or not len(self._marks):
            return
        pairs = zip(self._marks, versions_of(self._matrix), strict=False)
        changed = {
            now.place.path: now.place for mark, now in pairs if mark != UNSEEN and _mark(now) not in (mark, UNSEEN)
        }
        if not changed:
            return
        sources = [source for part in self._matrix.parts_and_weights for source in sources_within(part.source)]
        appended = {path for source in sources for path in source.appended_to()}
        if rewritten := [place for path, place in changed.items() if path not in appended]:
            raise changed_meanwhile(rewritten)


def _mark(version: Version) -> int:
    return UNSEEN if version.size is None and not version.telling else hash(version.stamp)
