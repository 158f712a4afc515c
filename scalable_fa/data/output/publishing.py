"""Putting a Zarr store in place so that it never looks complete before it is.

A store is built inside a hidden sibling folder. On a disk it is then renamed into place. An object store
cannot rename, so the keys are copied, with the root metadata, which makes it a store, last.
"""

from __future__ import annotations

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from scalable_fa.data.locations import filesystem, is_local, is_zarr, shown, zarr_store
from scalable_fa.engine.files import exclusive

PathLike = str | os.PathLike[str]
ROOTS = ("zarr.json", ".zgroup", ".zarray")


class OutputExistsError(FileExistsError, ValueError):
    """The output is already there."""


def _workshop(target: str) -> str:
    parent, _, name = target.rpartition("/")
    return f"{parent}/.{name}.partial"


def _located(path: PathLike, storage_options: dict[str, Any] | None) -> tuple[Any, str]:
    files, target = filesystem(path, storage_options)
    files.invalidate_cache()
    return files, str(Path(target).resolve()) if is_local(files) else target.rstrip("/")


def check_output(path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None = None) -> None:
    """Raise now what publishing at `path` would raise later."""
    files, target = _located(path, storage_options)
    _check_free(files, target, overwrite, path)
    probe = f"{_workshop(target)}-{os.urandom(4).hex()}"
    with _explained(path):
        if is_local(files):
            Path(probe).parent.mkdir(parents=True, exist_ok=True)
        try:
            files.pipe_file(probe, b"0")
        finally:  # a full disk takes the name but not the byte
            with suppress(OSError):
                files.rm_file(probe)


def _check_free(files: Any, target: str, overwrite: bool, path: PathLike) -> None:
    if "/" not in target:  # the draft goes beside the target
        raise ValueError(f"{shown(path)} is a whole bucket. Add a name for the store, such as result.zarr.")
    if is_zarr(files, target):
        if not overwrite:
            raise OutputExistsError(
                f"{shown(path)} already exists. Choose another path, or pass overwrite=True (--overwrite)."
            )
    elif files.exists(target) and (files.isfile(target) or files.ls(target)):
        interrupted = not is_local(files) and files.exists(f"{_workshop(target)}/ready")
        if not interrupted:
            raise OutputExistsError(
                f"{shown(path)} exists and is not a Zarr store, so it is never overwritten. Choose another path."
            )


@contextmanager
def _explained(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {shown(path)}: {error.strerror or error}") from error


@contextmanager
def publish(path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None = None) -> Iterator[Any]:
    """Yield an empty Zarr store, and move it to `path` if the block ends well; else `path` is as it was."""
    files, target = _located(path, storage_options)
    _check_free(files, target, overwrite, path)
    with (_on_disk if is_local(files) else _in_bucket)(files, target, overwrite, path) as draft:
        yield zarr_store(files, draft)


@contextmanager
def _on_disk(files: Any, target: str, overwrite: bool, path: PathLike) -> Iterator[str]:
    final, workshop = Path(target), Path(_workshop(target))
    draft, old = workshop / "new", workshop / "old"
    with _explained(path):
        workshop.mkdir(parents=True, exist_ok=True)
    with exclusive(workshop / "lock", shown(path)):
        try:
            _clear(final, draft, old)
            yield str(draft)
            with _explained(path):
                _flush(draft)
                _check_free(files, target, overwrite, path)
                if not final.exists() or not _exchange(draft, final):
                    if final.exists():
                        final.rename(old)
                    draft.rename(final)
                _flush_one(final.parent)
        finally:
            _clear(final, draft, old)
            shutil.rmtree(workshop, ignore_errors=True)


def _clear(final: Path, draft: Path, old: Path) -> None:
    """Undo what an interrupted run left."""
    if old.exists() and not final.exists():
        old.rename(final)
    for folder in (draft, old):
        shutil.rmtree(folder, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, on Linux file systems that can. Python has no call for it."""
    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(current_folder, bytes(first), current_folder, bytes(second), exchange) == 0


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        _flush_one(path)


def _flush_one(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _in_bucket(files: Any, target: str, overwrite: bool, path: PathLike) -> Iterator[str]:
    # A name of its own, so that a worker still writing for a run that failed cannot reach into this draft.
    name = os.urandom(8).hex()
    draft, ready = f"{_workshop(target)}/{name}", f"{_workshop(target)}/ready"
    if (finished := _finished_draft(files, target)) and not is_zarr(files, target):
        _copy_store(files, finished, target)
    _remove(files, _workshop(target), first=("ready",))
    try:
        yield draft
    except BaseException:
        _remove(files, draft)
        raise
    files.pipe_file(ready, name.encode())
    _copy_store(files, draft, target)
    _remove(files, _workshop(target), first=("ready",))


def _finished_draft(files: Any, target: str) -> str | None:
    """The whole store that a run was copying to `target` when it died."""
    try:
        return f"{_workshop(target)}/{files.cat_file(f'{_workshop(target)}/ready').decode()}"
    except FileNotFoundError:
        return None


def _batches(files: Any, folder: str, special: tuple[str, ...]) -> list[list[str]]:
    """The names in a folder that are special, and then the others."""
    files.invalidate_cache()
    names = [key.removeprefix(f"{folder}/") for key in files.find(folder)]
    return list(filter(None, ([name for name in names if (name in special) == wanted] for wanted in (True, False))))


def _copy_store(files: Any, source: str, target: str) -> None:
    _remove(files, target)
    for batch in reversed(_batches(files, source, ROOTS)):
        files.copy([f"{source}/{name}" for name in batch], [f"{target}/{name}" for name in batch])


def _remove(files: Any, folder: str, first: tuple[str, ...] = ROOTS) -> None:
    for batch in _batches(files, folder, first):
        files.rm([f"{folder}/{name}" for name in batch])


def readable(path: PathLike, storage_options: dict[str, Any] | None = None) -> Any:
    """The store at `path` or, if a run died while replacing it, the whole one that it left."""
    files, target = _located(path, storage_options)
    if is_zarr(files, target):
        return zarr_store(files, target, read_only=True)
    spare = f"{_workshop(target)}/old" if is_local(files) else _finished_draft(files, target)
    if spare and is_zarr(files, spare):
        return zarr_store(files, spare, read_only=True)
    if files.exists(target):
        raise ValueError(f"{shown(path)} is not a Zarr store, or is damaged: it has no zarr.json.")
    raise FileNotFoundError(f"Nothing was found at {shown(path)}. Check the path.")
