"""Paths and URLs: their file systems, their Zarr stores, and how to show them."""

from __future__ import annotations

import glob
import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from scalable_fa.data.addresses import BUCKET_QUERY, URL, USER, WEB
from scalable_fa.data.addresses import shown as shown  # outside programs import it from here
from scalable_fa.data.directories import ZARR_ROOTS, matching, split_glob
from scalable_fa.data.network import Connector, fetch, is_local, retrying_async

ARRAY_SUFFIXES = (".npy", ".nc", ".nc4", ".h5", ".h5ad", ".loom", ".hdf", ".hdf5", ".nwb")
METADATA = (*ZARR_ROOTS, ".zattrs", ".zmetadata")
CONTAINER = re.compile(r"(.*?\.(?:h5|h5ad|loom|hdf5?|he5|nwb|nc4?|cdf|zip))/(.+)", re.IGNORECASE)
BUCKETS = r"s3a?|gc?s|abfss?|az"


@dataclass(frozen=True)
class Place:
    """A file or folder of a file system, and the path of a group or array `inner` to it, if one was named."""

    files: Any
    path: str
    inner: str = ""
    number: int = 0  # its place in a list, if only its query tells it from another
    root: str | None = field(default=None, compare=False)  # the folder that was searched for it, if it was not named
    start: int = field(default=0, compare=False)  # in a text table, the byte before which rows are passed over

    def __str__(self) -> str:
        name = shown("/".join(filter(None, [self.path, self.inner])))
        return f"{name} (address {self.number})" if self.number else name


def filesystem(path: str | os.PathLike[str], storage_options: dict[str, Any] | None = None) -> tuple[Any, str]:
    """The file system of a path or URL, and the path in it. Without credentials, a bucket is tried as a public one.

    A local path comes back absolute, and an HTTP address without its user and query, which its file system holds.
    """
    text = os.fspath(path)
    options = dict(storage_options or {})
    if not URL.match(text) or text.startswith(("file://", "local://")):
        name = os.path.expanduser(re.sub(r"^(file|local):(//|(?=/))", "", text))  # noqa: PTH111, as ~x may be a file
        return fsspec.filesystem("file", **options), str(Path(name).absolute())
    if re.match(rf"({BUCKETS}|https?)://", text):  # a store may be replaced while this process lives
        options.setdefault("use_listings_cache", False)
    if web := WEB.fullmatch(text):
        text, options = _without_private_parts(web, options)
    else:
        _check_bucket(text)
    # fsspec takes any `::` for a link of a chain, but a chain never begins with one of these.
    start, colons, rest = text.partition("::") if re.match(rf"({BUCKETS}|https?|memory)://", text) else (text, "", "")
    try:
        files, target = fsspec.core.url_to_fs(start, **options)
    except ImportError as error:
        raise ValueError(
            f"Cannot reach {shown(path)}: {error}. For s3:// and https://, install scalable-fa's s3 extra."
        ) from None
    target += colons + rest
    if "s3" in files.protocol and not _has_access(files, target, path):
        if "anon" not in options and "::" not in start:
            return filesystem(path, options | {"anon": True})
        raise _no_access(path)
    return files, target


def _check_bucket(url: str) -> None:
    """Refuse credentials in the URL of an object store, which would take them for a part of a name and quote them."""
    if re.search(rf"s3a?://(?!arn:)({USER}|[^/:]*:(?!:))", url):
        raise ValueError("An s3:// URL cannot hold keys. Give them in AWS_* variables or storage_options.")
    query = BUCKET_QUERY.search(url)
    if query and not re.fullmatch(r"\?(versionId|generation)=[^&]*", query[0]):
        raise ValueError(
            f"{shown(url)} is followed by a query, which only an http:// or https:// address can have. Give "
            "credentials in storage_options."
        )


def _without_private_parts(web: re.Match[str], options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """An HTTP address, or a chain that ends in one, and the options with which its user and query are still sent."""
    scheme = web["scheme"].lower()
    own = dict(options.pop(scheme, {}))
    if not web["chain"]:
        own, options = own | options, {}
    signed = f"{scheme}://{web['user'] or ''}{web['host']}/{web['query']}"
    own["get_client"] = Connector(signed, own.get("encoded", False), own.get("get_client"))
    if web["query"]:
        options = _with_own_cache(options, hashlib.sha256(signed.encode()).hexdigest()[:16])
    return f"{web['chain']}{scheme}://{web['host']}{web['path']}", options | {scheme: own}


def _with_own_cache(options: dict[str, Any], folder: str) -> dict[str, Any]:
    """A chain's options with its caches in a `folder` of their own. They go by path, and a query may choose data."""
    options = {
        name: _with_own_cache(item, folder) if isinstance(item, dict) else item for name, item in options.items()
    }
    if (storage := options.get("cache_storage", "TMP")) != "TMP":
        options["cache_storage"] = [f"{item}/{folder}" for item in ([storage] if isinstance(storage, str) else storage)]
    return options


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
    # Zarr would make these asynchronous by way of JSON, which cannot hold a `Connector`.
    if "http" in files.protocol:
        files = type(files)(**files.storage_options | {"asynchronous": True})
    elif files.storage_options.get("target_protocol") in ("http", "https"):
        files = AsyncFileSystemWrapper(files, asynchronous=True)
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


def members(files: Any, target: str) -> list[Place]:
    """What is at a path, or matches a glob."""
    files.invalidate_cache()
    if (is_public(files) and not has_file_suffix(target) and is_zarr(files, target)) or files.exists(target):
        return [Place(files, target.rstrip("/"))]
    if not glob.has_magic(target):
        return []
    root, pattern = split_glob(files, target)
    return [Place(files, path, root=root) for path in matching(files, root, pattern)]


def has_file_suffix(path: str) -> bool:
    """Whether a name ends like that of a single file of data."""
    return path.lower().endswith((*ARRAY_SUFFIXES, ".zip", ".csv", ".tsv", ".gz", ".parquet"))


def is_path(value: Any) -> bool:
    """Whether a value is a path, a glob or a URL, or a list of them."""
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, str | os.PathLike) for item in items)


def find(path: Any, storage_options: dict[str, Any] | None = None) -> list[Place]:
    """The places that a path, a glob or a list of them names, in order. It is an error if one names none."""
    if isinstance(path, list | tuple):
        return _with_unique_names([place for item in path for place in find(item, storage_options)])
    files, target = filesystem(path, storage_options)
    if places := members(files, target):
        return places
    if within := CONTAINER.fullmatch(target):
        places = [
            replace(file, inner=within[2].strip("/")) for file in members(files, within[1]) if files.isfile(file.path)
        ]
        if places:
            return places
    if "http" in files.protocol and not glob.has_magic(target):  # fsspec takes an expired signature for an absent file
        with suppress(FileNotFoundError):
            fetch(files, within[1] if within else target, start=0, end=1)
    raise FileNotFoundError(f"Nothing was found at {shown(path)}. Check the path.")


def _with_unique_names(places: list[Place]) -> list[Place]:
    """The places, with a number for each that has an earlier one's name in another file system."""
    first = {str(place): place.files for place in reversed(places)}
    return [
        place if place.files == first[str(place)] else replace(place, number=number)
        for number, place in enumerate(places, 1)
    ]
