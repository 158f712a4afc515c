"""The version of a file: its size, and its time or ETag. Checkpoints, updates and the passes of a fit all go by it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from scalable_fa.algebra.notes import listing
from scalable_fa.data.locations import Place
from scalable_fa.data.network import is_local, retrying
from scalable_fa.engine.system.files import TryLaterError

# What file systems call the facts that change when a file is written. An update's state holds digests of these.
MARKS = ("mtime", "ETag", "etag", "LastModified", "last_modified", "Last-Modified", "updated")


@dataclass(frozen=True)
class Version:
    """A file as it is now.

    Attributes
    ----------
    size : in bytes, or None if the file is absent
    stamp : its size and its time or ETag, as text
    telling : whether any rewrite of the files that it stands for would change the stamp
    """

    place: Place
    size: int | None
    stamp: str
    telling: bool = True

    @classmethod
    def of(cls, place: Place, info: dict[str, Any] | None) -> Version:
        """The version in one of fsspec's listings, in which an absent file has no `info`."""
        if info is None:
            return cls(place, None, "absent", "http" not in place.files.protocol)  # where fsspec takes any failure so
        stamp = " ".join(str(info[key]) for key in ("size", *MARKS) if key in info)
        return cls(place, info.get("size") or 0, stamp, any(key in info for key in MARKS))


def local(path: str | Path) -> Place:
    """A file or folder on this machine."""
    return Place(fsspec.filesystem("file"), str(Path(path).absolute()))


def outermost(place: Place) -> list[Place]:
    """The archive that holds a file, the original of a cached one, or else the file. Nothing, if that has no name."""
    files = place.files
    if "zip" in files.protocol:
        return outermost(Place(files.of.fs, files.of.path)) if hasattr(files.of, "fs") else []
    return outermost(Place(files.fs, place.path)) if isinstance(files, CachingFileSystem) else [place]


def version_of(place: Place) -> Version:
    """Look at one file."""
    try:
        if is_local(place.files):
            found = Path(place.path).stat()  # fsspec would give a link's own time
            return Version.of(place, {"size": found.st_size, "mtime": found.st_mtime})
        place.files.invalidate_cache()
        return Version.of(place, retrying(partial(place.files.info, place.path), place))
    except (FileNotFoundError, NotADirectoryError):
        return Version.of(place, None)


def checksum(place: Place, stop: float = math.inf, start: int = 0, total: int = 0) -> int:
    """The CRC-32 of a file, up to the byte `stop`. If that of the bytes before `start` is known, it is `total`."""
    with place.files.open(place.path, "rb") as stream:
        if start:
            stream.seek(start)
        while block := stream.read(min(2**22, stop - start)):
            total = zlib.crc32(block, total)
            start += len(block)
    return total


def changed_meanwhile(names: Sequence[object]) -> TryLaterError:
    """The error for files that were written while a fit was reading them."""
    return TryLaterError(
        f"The input changed while it was being read, in {listing(map(str, names))}, so the result would mix old values "
        "with new. Run this again when nothing is writing to it, or fit a copy."
    )
