"""Paths and URLs: their file systems, their Zarr stores, and how to show them."""

from __future__ import annotations

import glob
import os
import re
from typing import Any

import fsspec
import zarr


def shown(path: object) -> str:
    """A path or URL without any password or signature in it."""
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
    return zarr.storage.FsspecStore.from_mapper(files.get_mapper(path), read_only=read_only)


def is_zarr(files: Any, path: str) -> bool:
    return any(files.exists(f"{path}/{name}") for name in ("zarr.json", ".zarray", ".zgroup"))


def members(files: Any, target: str) -> list[str]:
    """What is at a path, or matches a glob."""
    files.invalidate_cache()
    if files.exists(target):
        return [target]
    return sorted(files.glob(target), key=natural_order) if glob.has_magic(target) else []


def natural_order(name: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"(\d+)", name))]
