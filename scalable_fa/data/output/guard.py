"""An output never replaces an input, and never lies inside an input's store."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import xarray as xr

from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.graphs import places_within
from scalable_fa.data.formats.internals import lazy_values
from scalable_fa.data.formats.tables.folders import table_files
from scalable_fa.data.locations import Place, filesystem, find, is_path, is_zarr
from scalable_fa.data.network import is_local
from scalable_fa.data.table import Table
from scalable_fa.data.versions import outermost


def check_apart(
    output: str | os.PathLike[str],
    *inputs: Any,
    names: Sequence[str] = ("",),
    storage_options: dict[str, Any] | None = None,
    source_options: dict[str, Any] | None = None,
) -> None:
    """Raise if writing `output`, or the `names` in that folder, would harm any of the inputs.

    An input is a path, a glob or a list of them, or anything that was opened from files and is read lazily.
    `storage_options` are fsspec's for the output, and `source_options` those for the inputs' paths.
    """
    used = {(id(place.files), place.path): place for item in inputs for place in _places_of(item, source_options)}
    if not used:
        return
    files, path = filesystem(output, storage_options)
    targets = [target for name in names for target in outermost(Place(files, f"{path}/{name}".rstrip("/")))]
    identify = cache(_identity)  # as the files of an input share their folders
    written = [(target, _ancestors(target, identify)) for target in targets]
    for place in used.values():
        own = _ancestors(place, identify)
        for target, ancestors in written:
            if _would_overwrite(target, ancestors, place, own):
                raise ValueError(
                    f"The output {shown(output)} would replace {place} or lie inside it, and that is being read. "
                    "Choose another path, and rename the result afterwards if the input is to go."
                )


def _places_of(data: Any, storage_options: dict[str, Any] | None) -> Iterator[Place]:
    """The files and stores that an input names or reads. A path that leads to nothing has none."""
    if is_path(data):
        for path in data if isinstance(data, list | tuple) else [data]:
            try:
                named = find(path, storage_options)
            except FileNotFoundError:
                continue
            yield from (place for item in table_files(named) or named for place in outermost(item))
    elif isinstance(data, Table):
        yield from (place for part in data.matrix.parts_and_weights for place in places_within(part.source))
    elif isinstance(data, xr.Dataset | xr.DataArray):
        variables = (
            data.variables.values()
            if isinstance(data, xr.Dataset)
            else [data.variable, *data.coords.variables.values()]
        )
        yield from (place for variable in variables for place in places_within(lazy_values(variable)))
    else:
        yield from places_within(data)


def _ancestors(place: Place, identify: Callable[[Path], Any]) -> list[Any]:
    """A place and each folder above it, as values that are equal however the same one is spelt or linked to."""
    if not is_local(place.files):
        protocol = place.files.protocol
        key = PurePosixPath(protocol if isinstance(protocol, str) else protocol[0], place.path.lstrip("/"))
        return [key, *key.parents]
    path = Path(place.path).resolve()
    return [identify(item) for item in (path, *path.parents)]


def _identity(path: Path) -> tuple[int, int] | Path:
    """A file's device and inode, or its path if it has none."""
    try:
        found = path.stat()
    except OSError:
        return path
    return (found.st_dev, found.st_ino) if found.st_ino else path


def _would_overwrite(target: Place, ancestors: list[Any], used: Place, own: list[Any]) -> bool:
    """Whether the target is or holds a place that is used, or is part of its store. Each comes with its ancestors."""
    if ancestors[0] in own:
        return True
    if own[0] in ancestors:
        return is_zarr(used.files, used.path)
    # A variable is read with the coordinates beside it in its group.
    group = used.path.rpartition("/")[0]
    if own[1] not in ancestors or not is_zarr(used.files, group):
        return False
    path = Path(target.path).resolve() if is_local(target.files) else PurePosixPath(target.path)
    return _is_array(used.files, f"{group}/{path.parts[-ancestors.index(own[1])]}")


def _is_array(files: Any, path: str) -> bool:
    if files.exists(f"{path}/zarr.json"):
        return json.loads(files.cat_file(f"{path}/zarr.json")).get("node_type") == "array"
    return files.exists(f"{path}/.zarray")
