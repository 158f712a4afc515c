"""The first lines of a table, which tell whether the options for one file's text suit another's."""

from __future__ import annotations

import csv
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass

from scalable_fa.data.locations import Place

HEAD_BYTES = 2**22
QUOTED_NAMES = re.compile(rb'"([^"]|"")*+"(,"([^"]|"")*+")*+')
SUFFIX = re.compile(r"(\.\w+?)(\.(gz|bz2|xz|zst|zip))?$")


@dataclass(frozen=True)
class Head:
    """A file's `suffix`, without that of any compression, and its first two `lines`."""

    suffix: str
    lines: list[bytes]

    @classmethod
    def of(cls, place: Place) -> Head:
        """Read the start of a file."""
        with place.files.open(place.path, "rb") as file:
            lines = file.read(HEAD_BYTES).split(b"\n", 2)[:2]
        found = SUFFIX.search(place.path.lower().partition("?")[0])
        return cls(found[1] if found else "", lines)

    @property
    def checksum(self) -> int:
        """A number that is the same for files that begin alike."""
        return zlib.crc32(b"".join(self.lines))

    def names_as_written(self, names: Collection[str]) -> bool:
        """Whether the file begins as `write` begins one: with these names and maybe others, in quotes and commas."""
        if not QUOTED_NAMES.fullmatch(self.lines[0]):
            return False
        return set(names) <= set(next(csv.reader([self.lines[0].decode(errors="replace")])))
