"""Writing results to Zarr."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.core import flatten

from scalable_fa.data.conventions import labels_of, listing
from scalable_fa.data.layout import renamed
from scalable_fa.data.output.publishing import PathLike, publish
from scalable_fa.engine.budget import Resources
from scalable_fa.engine.run import progress_bar, run


def write(result: Any, path: PathLike, overwrite: bool = False, storage_options: dict[str, Any] | None = None) -> None:
    """Compute a result into a Zarr store, which appears at `path` only when it is whole.

    A lazy result is computed and written chunk by chunk, so it may be larger than memory. `open_data` opens
    the store again. After an interruption, repeat the call; it starts from the beginning.

    Parameters
    ----------
    result
        A NumPy or Dask array, which becomes a bare Zarr array, or an xarray DataArray or Dataset, which becomes
        a Zarr group. A DataArray without a name is stored as "values". For a model, use its `save` method.
    path
        The path or fsspec URL of the store. With a Dask cluster, every worker must be able to write there.
    overwrite
        Whether to replace a Zarr store that is at `path`. Other files are never replaced.
    storage_options
        Passed to fsspec, for example the credentials of a bucket.

    Returns
    -------
    None
        The store is complete when the call returns.

    Raises
    ------
    FileExistsError
        If `path` holds a Zarr store and `overwrite` is false, or if it holds other files.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import scalable_fa as sfa
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sfa.write(np.ones((100, 3)), f"{folder}/data.zarr")
    ...     sfa.open_data(f"{folder}/data.zarr").shape
    (100, 3)
    """
    if not isinstance(result, xr.DataArray | xr.Dataset | da.Array | np.ndarray):
        raise TypeError(
            f"Cannot write a {type(result).__name__}: pass an array, a DataArray or a Dataset. For a model, use save."
        )
    with publish(path, overwrite, storage_options) as store:
        if isinstance(result, xr.DataArray):
            result = result.to_dataset(name="values" if result.name is None else result.name)
        if isinstance(result, xr.Dataset):
            _write_dataset(result, store)
        else:
            array = _regular(da.asarray(result))
            config: Any = {"write_empty_chunks": True}
            target = zarr.create_array(
                store,
                shape=array.shape,
                chunks=array.chunksize,
                dtype=array.dtype,
                fill_value=_fill(array),
                config=config,
            )
            _store([array], [target])


def _fill(array: Any) -> Any:
    return np.nan if array.dtype.kind == "f" else None


def _regular(array: da.Array) -> Any:
    """Zarr needs chunks of one size."""
    if math.isnan(array.size):
        array = array.copy().compute_chunk_sizes()
    return array.rechunk(tuple(max(1, size) for size in array.chunksize))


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
    dataset = dataset.assign_coords(
        {name: item.variable.compute() for name, item in dataset.coords.items() if item.chunks}
    )
    with consolidating():
        dataset.to_zarr(store, mode="w", zarr_format=3, compute=False, write_empty_chunks=True)
    group = zarr.open_group(store, mode="r+", use_consolidated=False)
    _store(list(lazy.values()), [_keeping_empty_chunks(group[str(name)]) for name in lazy])


def _keeping_empty_chunks(array: Any) -> zarr.Array:
    """The same stored array, set to write even a chunk of fill values, so that an absent chunk means a lost one."""
    config: Any = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(array.metadata, array.store_path, config=config))  # with_config needs Zarr 3.1.6


class _Gate:
    """Dask's threads run on after one has failed. Once this is closed, none of them writes into a removed draft."""

    def __init__(self) -> None:
        self.changed, self.writers, self.closed = threading.Condition(), 0, False

    def acquire(self) -> None:
        with self.changed:
            if self.closed:
                raise RuntimeError("The write has ended.")
            self.writers += 1

    def release(self) -> None:
        with self.changed:
            self.writers -= 1
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.wait_for(lambda: not self.writers)

    def __dask_tokenize__(self) -> int:
        return id(self)


def _store(arrays: list[da.Array], targets: list[Any]) -> None:
    if not arrays:
        return
    resources = Resources.find()
    gate: Any = _Gate()
    stored = da.store(arrays, targets, lock=False if resources.client else gate, compute=False)
    stored = dask.optimize(*(stored if isinstance(stored, tuple | list) else [stored]))
    graph = {key: task for item in stored for key, task in item.__dask_graph__().items()}
    keys = [key for item in stored for key in flatten(item.__dask_keys__())]
    threads = min([resources.threads, *(limit for array in arrays for limit in _thread_limits(array))])
    with closing(gate), progress_bar("writing", len(keys)) as advance:
        run(graph, keys, keys, advance, resources.client, threads)
    if resources.client and any(item.nchunks_initialized < item.nchunks for item in targets if item.size):
        raise OSError("Some chunks of the result did not arrive: every worker must see the output folder.")


def _thread_limits(array: da.Array) -> Iterator[int]:
    """The threads that the budget allowed when the lazy results in this graph were planned."""
    for layer in array.dask.layers.values():
        if layer.collection_annotations and "threads" in layer.collection_annotations:
            yield layer.collection_annotations["threads"]


@contextmanager
def consolidating() -> Iterator[None]:
    """Consolidated metadata lets `xr.open_zarr` open a store without a warning, but Zarr warns when writing it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        yield


def storable(dataset: xr.Dataset) -> xr.Dataset:
    """A dataset with nothing that Zarr cannot hold, and no encoding left over from the input's file."""
    dataset = dataset.reset_index(list(stacked_levels(dataset))).drop_encoding()
    names = [*dataset.variables, *dataset.dims]
    dataset = renamed(dataset, {name: str(name) for name in names if not isinstance(name, str)})
    dataset = dataset.assign_coords(
        {
            name: _plain_coordinate(item.variable)
            for name, item in dataset.coords.items()
            if not isinstance(item.dtype, np.dtype) or item.dtype.kind in "OSU"
        }
    )
    dataset.attrs = plain_attributes(dataset.attrs)
    for variable in dataset.variables.values():
        variable.attrs = plain_attributes(variable.attrs)
        if variable.attrs.get("bounds") not in dataset.variables:
            variable.attrs.pop("bounds", None)
    return dataset


def stacked_levels(dataset: xr.Dataset) -> dict[Any, list[Any]]:
    """The levels of each dimension that has a MultiIndex."""
    return {
        dim: list(index.names) for dim, index in dataset.indexes.items() if dim in dataset.dims and index.nlevels > 1
    }


def _plain_coordinate(variable: xr.Variable) -> xr.Variable:
    values = labels_of(variable).to_numpy().reshape(variable.shape)
    if not values.ndim and isinstance(values.item(), str):  # xarray would make one object a string of fixed width
        values = values.astype(np.dtypes.StringDType())
    return xr.Variable(variable.dims, values, variable.attrs)


def plain_attributes(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): plain(value) for key, value in attrs.items()}


def plain(value: Any) -> Any:
    """A value as JSON can hold it."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        value = value.tolist()
    if isinstance(value, Mapping):
        return plain_attributes(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)
