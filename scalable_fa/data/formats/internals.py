"""All that we know of other libraries' private names. Where it does not hold, a Dask array is read as it is."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.array.core import getter, getter_inline, getter_nofancy, slices_from_chunks
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK
from xarray.backends.zarr import ZarrArrayWrapper
from zarr.core.sync import sync

from scalable_fa.data.formats.source import Source
from scalable_fa.engine.matrix import Box

NETCDF_LOCK = NETCDF4_PYTHON_LOCK  # the library is not safe for threads, and xarray may be using it too
WRAPPED = "original-"  # begins the key under which `from_array` keeps the array that it wraps
JOINING = (WRAPPED, "array-", "open_dataset-", "concatenate-")  # layers that leave out no chunk
MOVING = ("getitem-", "shuffle-", "stack-", "transpose-", "broadcast_to-", "rechunk-")  # and that change no value
CHANGED = (AttributeError, KeyError, TypeError, IndexError)  # what a private name that has changed would raise


def wait_for(coroutine: Any) -> Any:
    """The result of a call to a Zarr store, run on Zarr's own event loop."""
    return sync(coroutine)


def innermost_store(store: Any) -> Any:
    """A Zarr store without any wrappers."""
    return innermost_store(store._store) if isinstance(store, zarr.storage.WrapperStore) else store


def is_loaded(variable: xr.Variable) -> bool:
    """Whether a variable's values are in memory, and not in a file."""
    return bool(getattr(variable, "_in_memory", False))


def lazy_values(variable: xr.Variable) -> Any:
    """What a variable's values will be read from: a Dask array, or a chain of xarray's decoders. None if loaded."""
    return None if is_loaded(variable) else getattr(variable, "_data", None)


def has_dimension_names(array: zarr.Array) -> bool:
    """Whether xarray can open an array."""
    return bool(getattr(array.metadata, "dimension_names", None) or "_ARRAY_DIMENSIONS" in array.attrs)


def named_arrays_only(store: Any, arrays: dict[str, zarr.Array], consolidated: bool | None) -> xr.Dataset:
    """Some arrays of a Zarr group, undecoded. Those without dimension names, on which xarray fails, are left out."""

    class NamedArrays(xr.backends.ZarrStore):
        __slots__ = ()

        def _fetch_members(self) -> dict[str, Any]:
            return {name: array for name, array in arrays.items() if not array.ndim or has_dimension_names(array)}

    named = NamedArrays.open_group(store, mode="r", consolidated=consolidated)
    return xr.open_dataset(named, engine="store", chunks=None, cache=False, decode_cf=False)


@dataclass(frozen=True)
class Wrapped:
    """An array that `from_array` put in a graph. It is `plain` if Dask's own function slices it, and no user's."""

    key: Any
    array: Any
    plain: bool


def wrapped_arrays(array: da.Array) -> list[Wrapped]:
    """The arrays that a Dask array is computed from."""
    layers = layers_of(array)
    if not layers:
        nodes = ((key, getattr(node, "value", node)) for key, node in dict(array.__dask_graph__()).items())
        return [Wrapped(key, value, False) for key, value in nodes if hasattr(value, "shape")]
    keys = [name for name in layers if name.startswith(WRAPPED) and name in layers[name]]
    return [Wrapped(key, layers[key][key], _is_plain(layers.get(key.removeprefix(WRAPPED)))) for key in keys]


def layers_of(array: da.Array) -> dict[str, Any]:
    """A graph's layers; there are none under `array.query-planning`."""
    return getattr(array.__dask_graph__(), "layers", {})


def _is_plain(layer: Any) -> bool:
    try:
        return layer.task.func in (getter, getter_nofancy, getter_inline)
    except CHANGED:
        return False


def is_untouched(array: da.Array, wrapped: Wrapped) -> bool:
    """Whether a Dask array is just the wrapped array in chunks."""
    return wrapped.plain and set(layers_of(array)) == {wrapped.key, array.name} and wrapped.key == WRAPPED + array.name


def only_joins(array: da.Array) -> bool:
    """Whether a Dask array is its wrapped arrays, whole and end to end."""
    return bool(layers := layers_of(array)) and all(name.startswith(JOINING) for name in layers)


def only_moves(array: da.Array) -> bool:
    """Whether every value of a Dask array is one of a wrapped array's, and all of its leaves are wrapped arrays."""
    layers = layers_of(array)
    leaves_wrapped = all(f"{WRAPPED}{name}" in layers for name in layers if name.startswith("array-"))
    return bool(layers) and leaves_wrapped and all(name.startswith((*JOINING, *MOVING)) for name in layers)


def boxes_read(array: da.Array) -> dict[Any, list[Box]]:
    """The boxes of each wrapped array that a Dask array needs, by its key. One is left out if all may be needed."""
    if only_joins(array):
        return {}
    try:
        graph: Any = array.__dask_graph__()
        needed = graph.cull(set(flatten(array.__dask_keys__()))).get_all_external_keys()
    except (*CHANGED, ValueError):
        return {}
    found = {}
    for wrapped in wrapped_arrays(array):
        with suppress(*CHANGED, ValueError):
            name = wrapped.key.removeprefix(WRAPPED)
            (chunks,) = (slices.chunks for slices in layers_of(array)[name].io_deps.values())
            boxes = zip(np.ndindex(*map(len, chunks)), slices_from_chunks(chunks), strict=True)
            found[wrapped.key] = [box for position, box in boxes if (name, *position) in needed]
    return found


def with_wrapped(array: da.Array, replacements: dict[Any, Any]) -> da.Array:
    """The same Dask array, with other objects to slice under some keys of its graph."""
    if not replacements:
        return array
    graph: Any = array.__dask_graph__()
    layers = {**graph.layers, **{key: MaterializedLayer({key: value}) for key, value in replacements.items()}}
    return da.Array(HighLevelGraph(layers, graph.dependencies), array.name, array.chunks, meta=array)


def zarr_within(lazy: Any) -> zarr.Array | None:
    """The Zarr array at the end of a chain of xarray's lazy decoders, if there is one."""
    try:
        *_, last = _chain(lazy)
        array = last.get_array() if isinstance(last, ZarrArrayWrapper) else None
        return array.array if isinstance(array, Source) else array  # type: ignore[attr-defined]
    except CHANGED:
        return None


def file_within(lazy: Any) -> str | None:
    """The path of the NetCDF file at the end of such a chain, if there is one."""
    try:
        *_, last = _chain(lazy)
        path = last.datastore._manager._args[0]
    except CHANGED:
        return None
    return os.fspath(path) if isinstance(path, str | os.PathLike) else None


def with_reader(lazy: Any, reader: Callable[[Any], Any]) -> Any:
    """A copy of such a chain, which gets its values from `reader(array)`."""
    *links, last = map(copy.copy, _chain(lazy))
    last._array = reader(zarr_within(last))
    for link in reversed(links):
        link.array = last
        last = link
    return last


def _chain(lazy: Any) -> Iterator[Any]:
    yield lazy
    if type(lazy).__module__.startswith("xarray.") and hasattr(lazy, "array"):
        yield from _chain(lazy.array)
