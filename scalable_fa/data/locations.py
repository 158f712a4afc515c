"""Paths and URLs: their file systems, their Zarr stores, and how to show them."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import dataclass
from typing import Any

import fsspec
import zarr

ZARR_ROOTS = ("zarr.json", ".zgroup", ".zarray")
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
    if re.match(r"s3a?://[^/]*[:@]", str(path)) and "://arn:" not in str(path):
        raise ValueError("An s3:// URL cannot hold keys. Give them in AWS_* variables or storage_options.")
    try:
        files, target = fsspec.core.url_to_fs(os.fspath(path), **(storage_options or {}))
    except ImportError as error:
        raise ValueError(f"Cannot reach {shown(path)}: {error}. For s3://, install scalable-fa's s3 extra.") from None
    if "s3" in files.protocol:
        _check_access(files, target, path)
    return files, target


def _check_access(files: Any, target: str, path: object) -> None:
    """S3 says only "Forbidden", and its longer answers can quote the key."""
    from botocore import exceptions

    try:
        files.exists(f"{target.rstrip('/')}/zarr.json")
    except (PermissionError, exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise PermissionError(
            f"No access to {shown(path)}: the credentials are missing, wrong, or may not read and list it. "
            "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or storage_options."
        ) from None
    except exceptions.ConnectionError:
        raise ConnectionError(
            f"The object store of {shown(path)} does not answer. Check the network and AWS_ENDPOINT_URL."
        ) from None
    except exceptions.ParamValidationError:
        raise ValueError(f"{shown(path)} does not begin with a valid bucket name.") from None


def is_local(files: Any) -> bool:
    return "local" in files.protocol


def zarr_store(files: Any, path: str, read_only: bool = False) -> Any:
    if is_local(files):
        return zarr.storage.LocalStore(path, read_only=read_only)
    absent = (FileNotFoundError, IsADirectoryError, NotADirectoryError, KeyError)  # the last from a ZIP file
    return zarr.storage.FsspecStore.from_mapper(files.get_mapper(path), read_only, allowed_exceptions=absent)


def is_zarr(files: Any, path: str) -> bool:
    return any(files.exists(f"{path}/{name}") for name in ZARR_ROOTS)


def members(files: Any, target: str) -> list[str]:
    """What is at a path, or matches a glob."""
    files.invalidate_cache()
    if files.exists(target):
        return [target]
    return sorted(files.glob(target), key=natural_order) if glob.has_magic(target) else []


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
