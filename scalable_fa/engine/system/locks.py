"""One run at a time in a folder: by `flock`, or where the file system refuses that, by a file that names its owner."""

from __future__ import annotations

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from scalable_fa.engine.system.files import TryLaterError, naming_failures

LOCK = "lock"
OWNER = "lock.owner"
ATTEMPTS = 100


@contextmanager
def exclusive(folder: Path, what: object, transient: bool = False) -> Iterator[None]:
    """Make a folder and hold it, or raise `TryLaterError` about `what` if another run does.

    A `transient` folder is removed at the end, if it is empty.
    """
    with ExitStack() as stack:
        with naming_failures(what):
            locked = _acquire(folder, what, stack)
            check_owner(folder, what)
            if not locked:
                _claim(folder, what)
        try:
            yield
        finally:
            # A run that has opened the lock by now finds that the name is no longer that file's, and begins again.
            for name in [LOCK] * transient + [OWNER] * (not locked):
                (folder / name).unlink(missing_ok=True)
            stack.close()  # on NFS, an open file keeps its folder from being empty
            if transient:
                with suppress(OSError):
                    folder.rmdir()


def _acquire(folder: Path, what: object, stack: ExitStack) -> bool:
    """Whether `flock` holds the folder, until `stack` closes. The run before may be removing it meanwhile."""
    for _ in range(ATTEMPTS):
        with suppress(FileNotFoundError, FileExistsError):
            if (locked := _flock(folder, what, stack)) is not None:
                return locked
    folder.mkdir(parents=True, exist_ok=True)  # for its error, if the fault lies there
    raise TryLaterError(f"Other runs keep using {what}. Try again when they have ended.")


def _flock(folder: Path, what: object, stack: ExitStack) -> bool | None:
    """One attempt. It gives False if the file system has no locks, and None if the file is no longer the lock."""
    folder.mkdir(parents=True, exist_ok=True)
    stream = stack.enter_context((folder / LOCK).open("ab"))
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise TryLaterError(f"Another run is using {what}. Try again when it has ended.") from None
    except OSError:
        return False
    return os.path.samestat(os.fstat(stream.fileno()), (folder / LOCK).stat()) or None


def _claim(folder: Path, what: object) -> None:
    try:
        stream = (folder / OWNER).open("x")
    except (FileExistsError, FileNotFoundError):
        raise TryLaterError(f"Another run is using {what}. Try again when it has ended.") from None
    try:
        with stream:
            stream.write(f"{_this_system()} {os.getpid()}")
    except BaseException:
        (folder / OWNER).unlink()
        raise


def check_owner(folder: Path, what: object) -> None:
    """Raise `TryLaterError` if a folder has an owner. One that was a process here, and has ended, is removed."""
    path = folder / OWNER
    try:
        system, _, process = path.read_text().rpartition(" ")
        since = time.strftime("%Y-%m-%d %H:%M", time.localtime(path.stat().st_mtime))
    except (FileNotFoundError, NotADirectoryError):
        return
    if system == _this_system() and not psutil.pid_exists(int(process)):
        path.unlink(missing_ok=True)
        return
    owner = f", by process {process} on {system.split()[0]}" if system else ""
    raise TryLaterError(
        f"Another run is using {what}, or was killed and left a stale lock. It was locked at {since}{owner}. If that "
        f"run has ended, delete {path}."
    )


def _this_system() -> str:
    """The host, and on Linux the set of processes that this one can see: containers may share a host's name."""
    space = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {space.readlink() if space.is_symlink() else ''}"


def check_not_held(path: str) -> None:
    """Raise `TryLaterError` if a writer has locked a file, as the HDF5 and NetCDF libraries do."""
    with suppress(OSError), Path(path).open("rb") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TryLaterError(
                f"{path} is open in a program that is writing it. Try again when that is done."
            ) from None
