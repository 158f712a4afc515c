"""Files that other runs may be looking at: replacing them in one step."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import dask

# What a file system answers when it has no such call. The last is Cray's.
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, 524}
ACLS = ("system.posix_acl_access", "system.posix_acl_default") if hasattr(os, "getxattr") else ()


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

    It keeps the permissions of a file that it replaces.
    In a folder that this run has `locked`, the draft has a fixed name, so that killed runs leave at most one behind.
    """
    draft = path.with_name("draft" if locked else f".{os.urandom(4).hex()}.partial")
    try:
        draft.unlink(missing_ok=True)
        begin_draft(draft, path, is_folder=False)
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            _keep_permissions(draft, path)
            _sync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # on a full disk, the room that it took is needed


def begin_draft(draft: Path, final: Path, is_folder: bool) -> None:
    """If `final` exists, make an empty draft that is closed to all who cannot read the whole of it."""
    if not final.exists():
        return
    if not is_folder:
        draft.touch(0o600)
        return
    draft.mkdir(0o700)
    # Workers and later runs may be other users of a shared folder, so it is closed no further than it must be.
    found = _statuses(final).values()
    allowed = 0o7777
    if not all(status.st_mode & stat.S_IRGRP and status.st_gid == final.stat().st_gid for status in found):
        allowed &= ~stat.S_IRWXG
    if not all(status.st_mode & stat.S_IROTH for status in found):
        allowed &= ~stat.S_IRWXO
    _copy_permissions(final, draft, final.stat().st_mode & allowed | stat.S_IRWXU)


def _statuses(root: Path) -> dict[Path, os.stat_result]:
    """Those of a file, or of a folder and all that is in it."""
    return {path: path.stat() for path in (root, *root.rglob("*")) if path.exists()}


def _keep_permissions(draft: Path, final: Path) -> None:
    """Give each file and folder of a draft the permissions of its namesake, or else of the most private of its kind."""
    found = _statuses(final)
    if not found:
        return
    by_privacy = sorted(found, key=lambda path: found[path].st_mode & 0o066)
    most_private = {stat.S_ISDIR(found[path].st_mode): path for path in reversed(by_privacy)}
    for path in (*draft.rglob("*"), draft):  # the root is opened last
        namesake = final / path.relative_to(draft)
        is_folder = path.is_dir()
        if namesake in found and namesake.is_dir() == is_folder:
            _copy_permissions(namesake, path, found[namesake].st_mode)
        elif path == draft:  # a file in place of a folder
            _copy_permissions(by_privacy[0], path, found[by_privacy[0]].st_mode & found[final].st_mode & 0o666)
        elif model := most_private.get(is_folder):
            _copy_permissions(model, path, found[model].st_mode)


def _copy_permissions(source: Path, target: Path, mode: int) -> None:
    """Give `target` a mode, and the owner, group and access control lists of `source` as far as the system allows."""
    status = source.stat()
    for owner in (-1, status.st_uid):  # only root can give a file away
        with suppress(OSError):
            os.chown(target, owner, status.st_gid)
    same_group = target.stat().st_gid == status.st_gid
    if not same_group:  # so the group that it has gets no more than anyone does
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    for name in ACLS:
        with suppress(OSError):  # it has inherited none
            os.removexattr(target, name)
        with suppress(OSError):  # there is none to copy
            if same_group:
                os.setxattr(target, name, os.getxattr(source, name))
    try:
        target.chmod(stat.S_IMODE(mode))
    except OSError as error:
        if error.errno not in {*UNSUPPORTED, errno.EPERM}:  # a mount that gives all its files one mode
            raise


def put_in_place(draft: Path, final: Path, aside: Path, last_check: Callable[[], None]) -> None:
    """Make a finished file or folder `final`, whole and on the disk, unless `last_check` raises just before.

    It keeps the permissions of what it replaces.
    This takes one step, except where a folder is replaced on a file system that cannot swap two names. There the
    folder is first moved to `aside`. What was replaced may be left at `draft` or `aside`.
    """
    for path in (*draft.rglob("*"), draft):
        _flush(path)
    _keep_permissions(draft, final)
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


def scratch_folder() -> str:
    """Dask's temporary directory."""
    return str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


def free_space(folder: str) -> int:
    """The bytes that are free where a folder is, or would be."""
    path = Path(folder).absolute()
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free
