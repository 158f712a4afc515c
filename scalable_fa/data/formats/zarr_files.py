"""Where the chunks of a Zarr array lie, and their versions, in each kind of store."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import zarr

from scalable_fa.data.formats.internals import innermost_store, wait_for
from scalable_fa.data.locations import Place
from scalable_fa.data.network import IN_FLIGHT, is_local, retrying_async
from scalable_fa.data.versions import Version, local, outermost, version_of


def place_of(array: zarr.Array) -> list[Place]:
    """An array's folder, or the ZIP file that holds it. Nothing, if its store is in memory or of an unknown kind."""
    store = innermost_store(array.store)
    if isinstance(store, zarr.storage.LocalStore):
        return [local(store.root / array.path)]
    if isinstance(store, zarr.storage.ZipStore):
        return [local(store.path)]
    if not isinstance(store, zarr.storage.FsspecStore):
        return []
    return outermost(Place(_files_of(store), f"{store.path}/{array.path}".rstrip("/")))


def chunk_versions(array: zarr.Array, keys: Iterable[str]) -> Iterator[Version]:
    """The present versions of some of an array's chunks, or that of the archive that holds them."""
    store = innermost_store(array.store)
    for folder in place_of(array):
        chunks = (replace(folder, path=f"{folder.path}/{key}") for key in keys)
        if isinstance(store, zarr.storage.ZipStore) or "zip" in getattr(_files_of(store), "protocol", ()):
            yield version_of(folder)
        elif is_local(folder.files):
            yield from map(version_of, chunks)
        elif array.store.supports_listing and "http" not in folder.files.protocol:
            listed = _listing(store.fs, folder)
            yield from (Version.of(chunk, listed.get(chunk.path)) for chunk in chunks)
        else:
            yield from _sampled(store.fs, list(chunks))


def _files_of(store: Any) -> Any:
    """A store's file system, without the wrapper that Zarr puts round one that is not asynchronous; or None."""
    files = getattr(store, "fs", None)
    return getattr(files, "sync_fs", files)


def _listing(files: Any, folder: Place) -> dict[str, Any]:
    files.invalidate_cache()
    return wait_for(retrying_async(partial(files._find, folder.path, detail=True), folder))


def _sampled(files: Any, chunks: list[Place]) -> list[Version]:
    """Where each chunk would take a request of its own, a few stand for all. They tell of a store that is replaced."""

    async def one(chunk: Place) -> Version:
        try:
            info = await retrying_async(partial(files._info, chunk.path), chunk)
        except (FileNotFoundError, PermissionError):
            info = None
        return replace(Version.of(chunk, info), telling=False)

    async def several() -> list[Version]:
        return await asyncio.gather(*map(one, chunks[:: max(1, -(-len(chunks) // IN_FLIGHT))]))

    return wait_for(several())
