"""Files that other runs may be looking at: replacing them in one step."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

# What a file system answers when it has no such call. The last is Cray's.
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, 524}


class TryLaterError(RuntimeError):
    """Another run holds a lock, or the input is still being written. The same call may succeed later."""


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
            _sync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # on a full disk, the room that it took is needed


def put_in_place(draft: Path, final: Path, aside: Path, last_check: Callable[[], None]) -> None:
    """Make a finished file or folder `final`, whole and on the disk, unless `last_check` raises just before.

    This takes one step, except where a folder is replaced on a file system that cannot swap two names. There the
    folder is first moved to `aside`. What was replaced may be left at `draft` or `aside`.
    """
    for path in (*draft.rglob("*"), draft):
        _flush(path)
    last_check()
    if not final.is_dir():
        draft.replace(final)
    elif not _exchange(draft, final):
        final.rename(aside)
        draft.rename(final)
    _flush(final.parent)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, on Linux file systems that can. Python has no call for it."""
    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(current_folder, bytes(first), current_folder, bytes(second), exchange) == 0


def _flush(path: Path) -> None:
    # A folder may be one that can be written but not read, and some mounts refuse to flush any.
    with suppress(*([OSError] if path.is_dir() else [])):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
