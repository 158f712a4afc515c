"""Paths and URLs: their file systems, their Zarr stores, and how to show them."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import fsspec
import zarr

from scalable_fa.data.network import fetch, retrying_async
from scalable_fa.data.network import is_local as is_local

ZARR_ROOTS = ("zarr.json", ".zgroup", ".zarray")
METADATA = (*ZARR_ROOTS, ".zattrs", ".zmetadata")
CONTAINER = re.compile(r"(.*?\.(?:h5|hdf5?|he5|nwb|nc4?|cdf|zip))/(.+)", re.IGNORECASE)


@dataclass(frozen=True)
class Place:
    """A file or folder of a file system, and the path of a group or array `inner` to it, if one was named."""

    files: Any
    path: str
    inner: str = ""

    def __str__(self) -> str:
        return shown("/".join(filter(None, [self.path, self.inner])))


def shown(path: object) -> str:
    """A path or URL without any password or signature in it."""
    if isinstance(path, list | tuple):
        return ", ".join(map(shown, path[:3])) + (", ..." if len(path) > 3 else "")
    text = str(path)
    return re.sub(r"\?\S*=.*", "", re.sub(r"://[^/]*@", "://", text)) if "://" in text else text


def filesystem(path: str | os.PathLike[str], storage_options: dict[str, Any] | None = None) -> tuple[Any, str]:
    """The file system of a path or URL, and the path in it. Without credentials, a bucket is tried as a public one."""
    if re.match(r"s3a?://[^/]*[:@]", str(path)) and "://arn:" not in str(path):
        raise ValueError("An s3:// URL cannot hold keys. Give them in AWS_* variables or storage_options.")
    options = dict(storage_options or {})
    if re.match(r"(s3a?|gc?s|abfs|az|https?)://", str(path)):  # a store may be replaced while this process lives
        options.setdefault("use_listings_cache", False)
    try:
        files, target = fsspec.core.url_to_fs(os.fspath(path), **options)
    except ImportError as error:
        raise ValueError(
            f"Cannot reach {shown(path)}: {error}. For s3:// and https://, install scalable-fa's s3 extra."
        ) from None
    if "s3" in files.protocol and not _has_access(files, target, path):
        if "anon" not in options and "::" not in str(path):
            return filesystem(path, options | {"anon": True})
        raise _no_access(path)
    return files, target


def _no_access(path: object) -> PermissionError:
    """S3 says only "Forbidden", and its longer answers can quote the key."""
    return PermissionError(
        f"No access to {shown(path)}: the credentials are missing, wrong, or may not read and list it. "
        "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or storage_options."
    )


def _has_access(files: Any, target: str, path: object) -> bool:
    """Whether there are credentials for a bucket, if it needs any. Those that it refuses are an error."""
    from botocore import exceptions

    try:
        if files.anon:
            return is_zarr(files, target) or files.exists(target) or files.exists(target.partition("/")[0])
        files.exists(f"{target.rstrip('/')}/zarr.json")
    except exceptions.NoCredentialsError:
        return False
    except (PermissionError, exceptions.PartialCredentialsError):
        raise _no_access(path) from None
    except exceptions.ConnectionError:
        raise ConnectionError(
            f"The object store of {shown(path)} does not answer. Check the network and AWS_ENDPOINT_URL."
        ) from None
    except exceptions.ParamValidationError:
        raise ValueError(f"{shown(path)} does not begin with a valid bucket name.") from None
    return True


def is_public(files: Any) -> bool:
    """Whether a file system may well be unable to list, and so to tell an absent file from a forbidden one."""
    return "http" in files.protocol or bool(getattr(files, "anon", False))


def can_list(files: Any, path: str) -> bool:
    """Whether the names in a folder can be had. An HTTP server's index page is not trusted to hold them all."""
    if not is_public(files):
        return True
    try:
        return "http" not in files.protocol and bool(files.ls(path))
    except OSError:
        return False


class RemoteStore(zarr.storage.WrapperStore):
    """A remote store whose requests are made again when the network fails."""

    def __init__(self, store: Any, listable: bool = True) -> None:
        super().__init__(store)
        self.listable = listable
        self.place = shown(getattr(store, "path", store))

    def __str__(self) -> str:
        return self.place

    def with_read_only(self, read_only: bool = False) -> RemoteStore:
        return RemoteStore(self._store.with_read_only(read_only), self.listable)

    @property
    def supports_listing(self) -> bool:  # type: ignore[override]
        return self.listable and self._store.supports_listing

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            return await retrying_async(partial(self._store.get, key, prototype, byte_range), f"{self.place}/{key}")
        except PermissionError:
            if self.listable or key.rpartition("/")[2] not in METADATA:
                raise
            return None  # Zarr asks for the metadata of both its formats


def zarr_store(files: Any, path: str, read_only: bool = False) -> Any:
    """The Zarr store in a folder."""
    if is_local(files):
        return zarr.storage.LocalStore(path, read_only=read_only)
    absent = (FileNotFoundError, IsADirectoryError, NotADirectoryError, KeyError)  # the last from a ZIP file
    store = zarr.storage.FsspecStore.from_mapper(files.get_mapper(path), read_only, allowed_exceptions=absent)
    return RemoteStore(store, can_list(files, path)) if read_only else store


def is_zarr(files: Any, path: str) -> bool:
    """Whether a folder has the metadata of a Zarr group or array."""
    return any(_exists(files, f"{path.rstrip('/')}/{name}") for name in ZARR_ROOTS)


def _exists(files: Any, path: str) -> bool:
    """Whether a small file is there. Over HTTP, fsspec takes any failure to mean that it is not."""
    if not is_public(files):
        return bool(files.exists(path))
    try:
        return fetch(files, path).lstrip().startswith(b"{")  # some servers answer any address with a page
    except (FileNotFoundError, PermissionError):
        return False


def members(files: Any, target: str) -> list[str]:
    """What is at a path, or matches a glob."""
    files.invalidate_cache()
    if (is_public(files) and not has_file_suffix(target) and is_zarr(files, target)) or files.exists(target):
        return [target]
    return sorted(files.glob(target), key=natural_order) if glob.has_magic(target) else []


def has_file_suffix(path: str) -> bool:
    """Whether a name ends like that of a single file of data."""
    return bool(re.search(r"\.(npy|nc4?|h5|h5ad|hdf5?|nwb|zip|csv|tsv|gz|parquet)$", path, re.IGNORECASE))


def is_path(value: Any) -> bool:
    """Whether a value is a path, a glob or a URL, or a list of them."""
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, str | os.PathLike) for item in items)


def find(path: Any, storage_options: dict[str, Any] | None = None) -> list[Place]:
    """The places that a path, a glob or a list of them names, in order. It is an error if one names none."""
    if isinstance(path, list | tuple):
        return [place for item in path for place in find(item, storage_options)]
    files, target = filesystem(path, storage_options)
    if names := members(files, target):
        return [Place(files, name.rstrip("/")) for name in names]
    if within := CONTAINER.fullmatch(target):
        places = [Place(files, name, within[2].strip("/")) for name in members(files, within[1]) if files.isfile(name)]
        if places:
            return places
    raise FileNotFoundError(f"Nothing was found at {shown(path)}. Check the path.")


def natural_order(name: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"(\d+)", name))]
