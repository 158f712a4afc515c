"""The files of a growing input, each with a name that stays the same when the input is moved, and its version."""

from __future__ import annotations

import hashlib
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import Any

from scalable_fa.data.files.opener import Paths, places_of
from scalable_fa.data.formats.tables.delimited import PLAIN_TEXT
from scalable_fa.data.formats.tables.folders import table_files
from scalable_fa.data.locations import Place, can_list, is_zarr
from scalable_fa.data.network import each
from scalable_fa.data.versions import Version, version_of

EMPTY_BYTES = 5  # no more than a byte-order mark and a line's end
SETTLED = timedelta(days=1)  # after which a file that ends within a line is taken to be whole


@dataclass(frozen=True)
class File:
    """A file or a Zarr store as it is now. For a store, `stamps` has the version of every file in it, by its path."""

    name: str
    place: Place
    version: str
    size: int = 0
    stamps: dict[str, str] | None = field(default=None, compare=False)

    @classmethod
    def at(cls, place: Place, name: str, is_store: bool) -> File:
        """Look at one."""
        if not is_store:
            version = version_of(place)
            return cls(name, place, version.stamp, version.size or 0)
        place.files.invalidate_cache()
        listed = place.files.find(place.path, detail=True)
        stamps = {path: Version.of(place, info).stamp for path, info in listed.items()}
        marks = (mark(f"{path.removeprefix(place.path)} {stamp}") for path, stamp in stamps.items())
        return cls(name, place, total(marks), stamps=stamps)

    def again(self) -> File:
        """Look at it once more."""
        return File.at(self.place, self.name, self.stamps is not None)

    @property
    def is_text(self) -> bool:
        """Whether it is a table of text that is not compressed."""
        return self.place.path.lower().endswith(PLAIN_TEXT)

    def ends_a_line(self) -> bool:
        """Whether a text file ends with a line break, also in UTF-16."""
        last = self.place.files.cat_file(self.place.path, start=max(self.size - 2, 0), end=self.size)
        return last.rstrip(b"\0")[-1:] in b"\r\n"

    def is_unfinished(self) -> bool:
        """Whether it is text that ends within a line, and was written lately or at an unknown time."""
        if not self.is_text or self.ends_a_line():
            return False
        try:
            return datetime.now(UTC) - self.place.files.modified(self.place.path).astimezone(UTC) < SETTLED
        except NotImplementedError:
            return True


def list_files(source: Paths, storage_options: dict[str, Any] | None) -> tuple[dict[str, File], bool]:
    """The input's files by name, without those that are still empty; and whether they are tables."""
    found = places_of(source, storage_options)
    tables = table_files(found)
    places = tables or [place for place in found if not _is_empty_folder(place)]
    if not places:
        return {}, False
    roots = [posixpath.dirname(place.path) if place.root is None else place.root for place in places]
    levels = zip(*(root.rstrip("/").split("/") for root in set(roots)), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))  # of the folder that holds them all

    def look(place: Place) -> File:
        name = "/".join(place.path.split("/")[depth:]) + (f" {place.number}" if place.number else "")
        return File.at(place, name, not tables and is_zarr(place.files, place.path))

    files = each(places[0].files, look, places)
    if len({file.name for file in files}) < len(files):
        raise ValueError("A file is in the input more than once. Give each once.")
    return {file.name: file for file in files if not _is_empty(file)}, bool(tables)


def _is_empty_folder(place: Place) -> bool:
    """Whether there is no file in it or below it, as when all have been deleted."""
    files, path = place.files, place.path
    return can_list(files, path) and files.isdir(path) and not any(names for _, _, names in files.walk(path))


def _is_empty(file: File) -> bool:
    """Whether a file is known to have no rows. Some servers do not tell the size."""
    return file.stamps is None and file.size <= EMPTY_BYTES and file.version.split(" ")[0] == str(file.size)


def mark(content: str | bytes) -> str:
    """A short digest."""
    return hashlib.blake2b(content.encode() if isinstance(content, str) else content, digest_size=8).hexdigest()


def total(marks: Iterable[str]) -> str:
    """One mark for several, whatever their order."""
    return f"{sum(int(item, 16) for item in marks) % 2**64:016x}"
