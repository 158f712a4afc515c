"""Putting a Zarr store or a file in place so that it never looks complete before it is.

It is built inside a hidden sibling folder. On a disk it is then renamed into place. An object store
cannot rename, so a store's keys are copied, with the root metadata, which makes it a store, last. Keys are
handled one by one, since fsspec's calls for many take `*`, `?` and `[` in a name for a pattern.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import dask
import numpy as np
import zarr

from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.anndata import is_anndata
from scalable_fa.data.locations import ZARR_ROOTS, filesystem, is_zarr, zarr_store
from scalable_fa.data.network import each, fetch, is_local
from scalable_fa.engine.system.files import begin_draft, naming_failures, put_in_place
from scalable_fa.engine.system.locks import check_owner, exclusive

PathLike = str | os.PathLike[str]
PART_BYTES = 2**23  # of an upload
MOST_PARTS = 9000  # S3 allows 10,000

_BY_SUBJECT = {
    "arrays": "nc nc3 nc4 cdf netcdf h5 hdf hdf4 hdf5 he5 nwb npy npz mat mtx fits nii edf fif grib grib2 grb grb2",
    "biology": "h5ad h5mu loom bed bgen pgen vcf bcf",
    "tables": "csv tsv tab psv txt parquet pq parq feather arrow ipc orc avro db sqlite duckdb",
    "statistics programs": "xls xlsx xlsm ods sav dta sas7bdat rds rda rdata",
    "objects": "json jsonl ndjson geojson yaml yml toml xml pkl pickle joblib pt pth onnx safetensors",
    "archives": "zip tar tgz gz bz2 xz zst lz4 7z",
    "documents": "html htm md tex pdf docx png jpg jpeg gif svg tif tiff",
}
FILE_FORMATS = frozenset(f".{suffix}" for suffixes in _BY_SUBJECT.values() for suffix in suffixes.split())


class OutputExistsError(FileExistsError, ValueError):
    """The output is already there."""


@dataclass(frozen=True)
class FileKind:
    """A format of single files: what to call one, and a test of a file system's file for being one."""

    name: str
    recognizes: Callable[[Any, str], bool]


def _staging_folder(target: str) -> str:
    parent, _, name = target.rpartition("/")
    return f"{parent}/.{name}.partial"


def _located(path: PathLike, storage_options: dict[str, Any] | None) -> tuple[Any, str]:
    files, target = filesystem(path, storage_options)
    files.invalidate_cache()
    return files, str(Path(target).resolve()) if is_local(files) else target.rstrip("/")


def check_output(
    path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None = None, kind: FileKind | None = None
) -> None:
    """Raise now what publishing a store, or a file of some `kind`, at `path` would raise later."""
    files, target = _located(path, storage_options)
    _check_free(files, target, overwrite, path, kind)
    probe = f"{_staging_folder(target)}-{os.urandom(4).hex()}"
    if is_local(files):
        check_owner(Path(_staging_folder(target)), shown(path))
    with naming_failures(shown(path)):
        if is_local(files):
            _dry_run(Path(probe), as_store=kind is None)
        else:
            files.pipe_file(probe, b"0")
            files.rm_file(probe)


def _dry_run(folder: Path, as_store: bool) -> None:
    """Take every step of publishing, in a folder of no importance. A mount may refuse any of them."""
    try:
        folder.mkdir(parents=True)
        draft = folder / "new"
        if as_store:
            zarr.create_array(draft / "probe", data=np.ones(1))  # with no group, whose write could outlast a failure
        else:
            draft.write_bytes(b"0")
        put_in_place(draft, folder / "final", folder / "old", lambda: None)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_within_anndata(files: Any, target: str) -> bool:
    within = re.fullmatch(r"(.*)/(obsm|varm|obsp|varp|layers|uns)/[^/]+", target)
    if within is None or not is_zarr(files, within[1]):
        return False
    return is_anndata(zarr.open(zarr_store(files, within[1], read_only=True), mode="r"))


def _check_free(files: Any, target: str, overwrite: bool, path: PathLike, kind: FileKind | None = None) -> None:
    if "http" in files.protocol:
        raise ValueError(f"{shown(path)} is a web address, which can only be read. Write to a disk or a bucket.")
    if "/" not in target:  # the draft goes beside the target
        raise ValueError(f"{shown(path)} is a whole bucket. Add a name for the store, such as result.zarr.")
    if _is_within_anndata(files, target):
        raise ValueError(
            f"{shown(path)} is inside an AnnData, which would not see what is written there. Use the model's "
            "annotate, or choose another path."
        )
    set_aside = is_local(files) and not files.exists(target) and is_zarr(files, f"{_staging_folder(target)}/old")
    is_ours = set_aside or is_zarr(files, target) or (kind and files.isfile(target) and kind.recognizes(files, target))
    if not is_ours and files.exists(target) and (files.isfile(target) or files.ls(target)):
        interrupted = (
            not is_local(files) and not files.isfile(target) and files.exists(f"{_staging_folder(target)}/ready")
        )
        if not interrupted:
            raise OutputExistsError(
                f"{shown(path)} exists and is not a {kind.name if kind else 'Zarr store'}, so it is never "
                "overwritten. Choose another path."
            )
    if kind is None:
        check_store_name(path)
    if is_ours and not overwrite:
        raise OutputExistsError(
            f"{shown(path)} already exists. Choose another path, or pass overwrite=True (--overwrite)."
        )


@contextmanager
def publish(path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None = None) -> Iterator[Any]:
    """Yield an empty Zarr store, and move it to `path` if the block ends well; else `path` is as it was."""
    files, target = _located(path, storage_options)
    check = partial(_check_free, files, target, overwrite, path)
    with _on_disk(target, check, path, True) if is_local(files) else _in_bucket(files, target, check) as draft:
        yield zarr_store(files, draft)


@contextmanager
def publish_file(
    path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None, kind: FileKind
) -> Iterator[str]:
    """Yield a local name to write a file at, and move the file to `path` if the block ends well."""
    files, target = _located(path, storage_options)
    check = partial(_check_free, files, target, overwrite, path, kind)
    with _on_disk(target, check, path, False) if is_local(files) else _uploading(files, target, check, path) as draft:
        yield draft


@contextmanager
def _on_disk(target: str, check_free: Callable[[], None], path: PathLike, is_folder: bool) -> Iterator[str]:
    final = Path(target)
    workshop = Path(_staging_folder(target))
    draft = workshop / "new"
    old = workshop / "old"
    if not workshop.exists():  # or else after what an interrupted run left has been put back
        check_free()
    with exclusive(workshop, shown(path), transient=True):
        try:
            _clear(final, draft, old)
            check_free()
            with naming_failures(shown(path)):
                begin_draft(draft, final, is_folder)
            yield str(draft)
            with naming_failures(shown(path)):
                put_in_place(draft, final, old, check_free)
        finally:
            _clear(final, draft, old)


def _clear(final: Path, draft: Path, old: Path) -> None:
    """Undo what an interrupted run left."""
    if old.exists() and not final.exists():
        old.rename(final)
    for left in (draft, old):
        if left.is_file():
            left.unlink()
        for folder, _, _ in os.walk(left):  # a read-only one cannot be emptied
            with suppress(OSError):
                Path(folder).chmod(0o700)
        shutil.rmtree(left, ignore_errors=True)


@contextmanager
def _uploading(files: Any, target: str, check_free: Callable[[], None], path: PathLike) -> Iterator[str]:
    """A file is written on this machine, sent to a hidden name, and then moved within the bucket."""
    check_free()
    workshop = _staging_folder(target)
    sent = f"{workshop}/{os.urandom(8).hex()}"
    with tempfile.TemporaryDirectory(dir=dask.config.get("temporary-directory", None)) as folder:
        draft = Path(folder, "draft")
        yield str(draft)
        with naming_failures(shown(path)):
            try:
                # `put_file` would hold many large parts in memory at once.
                part = max(PART_BYTES, draft.stat().st_size // MOST_PARTS)
                with draft.open("rb") as source, files.open(sent, "wb", block_size=part) as sink:
                    shutil.copyfileobj(source, sink)
                files.invalidate_cache()
                check_free()
            except BaseException:
                with suppress(OSError):
                    files.rm_file(sent)
                raise
            if files.isdir(target):
                files.pipe_file(f"{workshop}/ready", b"none")  # lets a rerun replace a half-removed store
                _remove(files, target)
                _remove_folders(files, target)
            files.cp_file(sent, target)
            _remove(files, workshop, first=("ready",))


@contextmanager
def _in_bucket(files: Any, target: str, check_free: Callable[[], None]) -> Iterator[str]:
    check_free()
    # A name of its own, so that a worker still writing for a run that failed cannot reach into this draft.
    name = os.urandom(8).hex()
    draft, ready = f"{_staging_folder(target)}/{name}", f"{_staging_folder(target)}/ready"
    if (finished := _finished_draft(files, target)) and not is_zarr(files, target):
        _copy_store(files, finished, target)
    _remove(files, _staging_folder(target), first=("ready",))
    try:
        yield draft
    except BaseException:
        _remove(files, draft)
        raise
    files.pipe_file(ready, name.encode())
    _copy_store(files, draft, target)
    _remove(files, _staging_folder(target), first=("ready",))


def _finished_draft(files: Any, target: str) -> str | None:
    """The whole store that a run was copying to `target` when it died."""
    try:
        return f"{_staging_folder(target)}/{fetch(files, f'{_staging_folder(target)}/ready').decode()}"
    except (FileNotFoundError, PermissionError):
        return None


def _batches(files: Any, folder: str, special: tuple[str, ...]) -> list[list[str]]:
    """The names in a folder that are special, and then the others."""
    files.invalidate_cache()
    names = [key.removeprefix(f"{folder}/") for key in files.find(folder)]
    return list(filter(None, ([name for name in names if (name in special) == wanted] for wanted in (True, False))))


def _copy_store(files: Any, source: str, target: str) -> None:
    _remove(files, target)
    for batch in reversed(_batches(files, source, ZARR_ROOTS)):
        each(files, lambda name: files.cp_file(f"{source}/{name}", f"{target}/{name}"), batch)


def _remove(files: Any, folder: str, first: tuple[str, ...] = ZARR_ROOTS) -> None:
    for batch in _batches(files, folder, first):
        each(files, lambda name: files.rm_file(f"{folder}/{name}"), batch)


def _remove_folders(files: Any, folder: str) -> None:
    """Where folders outlive their files, remove an empty tree of them."""
    for name in sorted({folder, *files.find(folder, withdirs=True)}, reverse=True):
        with suppress(OSError):
            files.rmdir(name)


def readable(path: PathLike, storage_options: dict[str, Any] | None = None) -> tuple[Any, str]:
    """The file system and folder of the store at `path` or, if a run died while replacing it, of the one it left."""
    files, target = _located(path, storage_options)
    if is_zarr(files, target):
        return files, target
    spare = f"{_staging_folder(target)}/old" if is_local(files) else _finished_draft(files, target)
    if spare and is_zarr(files, spare):
        return files, spare
    if is_zarr(files, target):  # the run that was replacing it has finished
        return files, target
    if files.exists(target):
        raise ValueError(f"{shown(path)} is not a Zarr store, or is damaged: it has no zarr.json.")
    raise FileNotFoundError(f"Nothing was found at {shown(path)}. Check the path.")


def suffix_of(path: str | os.PathLike[str]) -> str:
    """The suffix of a path or URL, in lower case."""
    return PurePosixPath(shown(path)).suffix.lower()


def check_store_name(path: str | os.PathLike[str]) -> None:
    """Refuse to give a Zarr store the name of a file of another format, which no program could open as that."""
    if (suffix := suffix_of(path)) in FILE_FORMATS:
        raise ValueError(
            f"Cannot write {shown(path)} as a {suffix} file. A model is always a Zarr folder, with a name such as "
            "model.zarr. Other results, such as scores or a model's to_dataset() (export), can be named .zarr, .nc, "
            ".csv or .parquet."
        )
