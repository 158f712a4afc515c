"""Adding results to a stored AnnData, in place. Its matrices are not touched."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import zarr

from scalable_fa.data.formats.anndata import is_anndata, stored_names
from scalable_fa.data.formats.source import require
from scalable_fa.data.locations import Place, is_zarr
from scalable_fa.data.network import is_local
from scalable_fa.engine.system.files import put_in_place
from scalable_fa.engine.system.locks import check_not_held

Elements = Mapping[tuple[str, str], Any]  # by their group and key, such as ("obsm", "X_pca")
DICT = {"encoding-type": "dict", "encoding-version": "0.1.0"}


def root_of(place: Place) -> Path:
    """The local file or store of the AnnData that a place is in; or else a `ValueError`."""
    if not is_local(place.files):
        raise ValueError(f"{place} cannot be changed in place. Annotate a local copy.")
    path = Path(place.path)
    if is_zarr(place.files, place.path):
        for root in (path, *path.parents[:2]):
            if is_zarr(place.files, str(root)) and is_anndata(zarr.open(root, mode="r")):
                return root
    elif path.is_file():
        h5py = require("h5py", "hdf5", "Annotating an .h5ad file")
        check_not_held(place.path)
        with suppress(OSError), h5py.File(path, "r") as file:
            if is_anndata(file):
                return path
    raise ValueError(
        f"{place} is not an AnnData, as an .h5ad file or a Zarr store, so it has no place for results. Read it into "
        "one and annotate that, or write the scores with sfa.write."
    )


def stored_genes(root: Path) -> pd.Index:
    """The `var_names` of the AnnData at a path that `root_of` gave."""
    if root.is_dir():
        return pd.Index(stored_names(zarr.open_group(root, mode="r")["var"], str(root)))
    with require("h5py", "hdf5", "Annotating an .h5ad file").File(root, "r") as file:
        return pd.Index(stored_names(file["var"], str(root)))


def write_elements(root: Path, elements: Elements) -> None:
    """Add or replace some elements. All are written out of sight first, so that an interruption leaves the old ones."""
    (_to_zarr if root.is_dir() else _to_hdf5)(root, elements)


def _uninterrupted(step: Callable[[], None]) -> None:
    """Run a short step to its end. Only the main thread is interrupted, and it waits."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()


def _to_hdf5(root: Path, elements: Elements) -> None:
    h5py = require("h5py", "hdf5", "Annotating an .h5ad file")
    try:
        file = h5py.File(root, "r+")
    except OSError as error:
        if isinstance(error, PermissionError):
            raise
        raise ValueError(
            f"Cannot write to {root} ({error}). Close it wherever it is open, as in a backed AnnData, or annotate "
            "that object."
        ) from None

    def link(drafts: Elements) -> None:
        for (group, key), draft in drafts.items():
            if group not in file:
                file.create_group(group).attrs.update(DICT)
            file[group].pop(key, None)
            file[group][key] = draft
        file.flush()

    with file:
        drafts = {where: _write(file, None, value) for where, value in elements.items()}  # which have no name yet
        file.flush()
        _uninterrupted(partial(link, drafts))


def _to_zarr(root: Path, elements: Elements) -> None:
    store = zarr.open_group(root, mode="r+")
    consolidated = store.metadata.consolidated_metadata is not None
    store = zarr.open_group(root, mode="r+", use_consolidated=False)

    def move(folder: Path) -> None:
        for number, (group, key) in enumerate(elements):
            if group not in store:
                store.create_group(group, attributes=DICT)
            put_in_place(folder / str(number), root / group / key, folder / f"old{number}", lambda: None)
        if consolidated:
            zarr.consolidate_metadata(root)

    # Beside the store, since anndata takes every group within it for a part of the object.
    with tempfile.TemporaryDirectory(prefix=f".{root.name}.", dir=root.resolve().parent) as folder:
        drafts = zarr.open_group(folder, mode="w", zarr_format=store.metadata.zarr_format)
        for number, value in enumerate(elements.values()):
            _write(drafts, str(number), value)
        _uninterrupted(partial(move, Path(folder)))


def _write(parent: Any, name: str | None, value: Any) -> Any:
    """A dictionary, an array, a number or a text, in AnnData's encoding, in an HDF5 or Zarr group."""
    if isinstance(value, Mapping):
        node = parent.create_group(name)
        node.attrs.update(DICT)
        for key, item in value.items():
            _write(node, key, item)
        return node
    is_text = isinstance(value, str)
    if isinstance(parent, zarr.Group):
        dtype = str if is_text else np.asarray(value).dtype
        node = parent.create_array(str(name), shape=np.shape(value), dtype=dtype, config={"write_empty_chunks": True})
        node[...] = value
    else:
        node = parent.create_dataset(name, data=value)
    kind = "string" if is_text else "array" if np.ndim(value) else "numeric-scalar"
    node.attrs.update({"encoding-type": kind, "encoding-version": "0.2.0"})
    return node
