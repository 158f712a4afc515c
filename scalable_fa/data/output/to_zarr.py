"""Results as Zarr stores."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.output import stream
from scalable_fa.data.output.publication import PathLike, publish
from scalable_fa.data.output.storable import storable
from scalable_fa.data.output.stream import with_known_chunks
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.system.quiet import ignoring


def write_zarr(result: Any, path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None) -> None:
    """Publish a Dataset as a group, or an array as a bare array."""
    with publish(path, overwrite, storage_options) as store:
        if isinstance(result, xr.Dataset):
            _write_dataset(result, store)
        else:
            array = _regular(da.asarray(result))
            config: Any = {"write_empty_chunks": True}
            target = zarr.create_array(
                store,
                shape=array.shape,
                chunks=stream.largest_chunk(array),
                dtype=array.dtype,
                fill_value=_fill(array),
                config=config,
            )
            _store([array], [target])


def _fill(array: Any) -> Any:
    return np.nan if array.dtype.kind == "f" else None


def _regular(array: da.Array) -> Any:
    """Zarr needs chunks of one size."""
    array = with_known_chunks(array)
    return array.rechunk(tuple(max(1, size) for size in stream.largest_chunk(array)))


def _write_dataset(dataset: xr.Dataset, store: Any) -> None:
    if slashed := [name for name in dataset.variables if "/" in str(name)]:
        raise ValueError(f"A name in Zarr cannot contain '/'. Rename {listing(slashed)} first.")
    dataset = storable(dataset)
    lazy = {
        name: _regular(item.data)
        for name, item in dataset.data_vars.items()
        if item.chunks and item.dtype.kind in "iuf"
    }
    dataset = dataset.assign({name: dataset[name].variable.copy(data=array) for name, array in lazy.items()})
    dataset = dataset.assign(
        {name: item.variable.compute() for name, item in dataset.data_vars.items() if name not in lazy}
    )
    texts = {name: item.variable for name, item in dataset.coords.items() if item.chunks and item.dtype == object}
    dataset = dataset.assign_coords({name: _placeholder(item) for name, item in texts.items()})
    dataset = dataset.assign_coords(
        {name: item.variable.compute() for name, item in dataset.coords.items() if item.chunks and name not in texts}
    )
    with consolidating():
        dataset.to_zarr(store, mode="w", zarr_format=3, compute=False, write_empty_chunks=True)
    group = zarr.open_group(store, mode="r+", use_consolidated=False)
    _store(list(lazy.values()), [_keeping_empty_chunks(group[str(name)]) for name in lazy])
    for name, item in texts.items():
        stream.store_text(item.data, _keeping_empty_chunks(group[str(name)]))


def _placeholder(labels: xr.Variable) -> xr.Variable:
    """What makes xarray create an array for lazy text, without holding all of it to find its type."""
    length = stream.text_chunk_length(labels.data)
    return labels.copy(data=da.empty(labels.shape, chunks=length, dtype=np.dtypes.StringDType()))


def _keeping_empty_chunks(array: Any) -> zarr.Array:
    """The same stored array, set to write even a chunk of fill values, so that an absent chunk means a lost one."""
    config: Any = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(array.metadata, array.store_path, config=config))  # with_config needs Zarr 3.1.6


def _store(arrays: list[da.Array], targets: list[Any]) -> None:
    resources = Resources.find()
    stream.store(arrays, targets, resources)
    if resources.client and any(item.nchunks_initialized < item.nchunks for item in targets if item.size):
        raise OSError("Some chunks of the result did not arrive: every worker must see the output folder.")


def consolidating() -> AbstractContextManager[None]:
    """Consolidated metadata lets `xr.open_zarr` open a store without a warning, but Zarr warns when writing it."""
    return ignoring("Consolidated metadata")
