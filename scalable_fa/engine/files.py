"""Files that other runs may be looking at: locking them, and replacing them in one step."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout


class TryLaterError(RuntimeError):
    """Another run holds a lock, or the input is still being written. The same call may succeed later."""


@contextmanager
def exclusive(lock: Path, what: object) -> Iterator[None]:
    """Hold the file `lock`, or raise `TryLaterError` about `what` if another run does."""
    try:
        held = FileLock(lock, timeout=0).acquire()
    except Timeout:
        raise TryLaterError(f"Another run is using {what}. Try again when it has ended.") from None
    with held:
        yield


@contextmanager
def naming_failures(what: object) -> Iterator[None]:
    """Say in any error of the system what was being written."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ValueError):  # a refusal of ours, which is worded already
            raise
        raise OSError(error.errno, f"Cannot write {what}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path, locked: bool = False) -> Iterator[IO[bytes]]:
    """A stream whose content becomes the file `path`, whole and on the disk, if the block ends well.

    In a folder that this run has `locked`, the draft has a fixed name, so that killed runs leave at most one behind.
    """
    draft = path.with_name("draft" if locked else f".{os.urandom(4).hex()}.partial")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # on a full disk, the room that it took is needed
