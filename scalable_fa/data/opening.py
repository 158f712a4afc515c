"""Paths, globs and URLs as lazy arrays."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from scalable_fa.data.conventions import (
    check_variables,
    choose_variables,
    refuse_groups,
    with_time_steps,
    with_times,
)
from scalable_fa.data.locations import filesystem, is_local, is_zarr, members, shown, zarr_store
from scalable_fa.data.netcdf import chunked, open_netcdf
from scalable_fa.data.sources import lazily
from scalable_fa.data.zarr_groups import open_zarr, within_group
from scalable_fa.engine.chunks import ChunkGrid, RawFile


def open_data(
    path: str | os.PathLike[str],
    variables: str | Sequence[str] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> xr.Dataset | da.Array:
    """Open Zarr stores, NetCDF files or `.npy` files lazily, as something that any model can fit.

    Parameters
    ----------
    path : str or path-like
        A path, glob or fsspec URL. The files of a glob are joined by their coordinates or, where they are bare
        arrays, by rows in the natural order of their names ("2.npy" comes before "10.npy").
    variables : str or sequence of str, optional
        The variables to keep. By default all but bounds and grid mappings. Bare arrays have none.
    storage_options : dict, optional
        Settings for the fsspec file system of a URL, such as credentials. They are never saved or logged.

    Returns
    -------
    xarray.Dataset or dask.array.Array
        A CF-decoded Dataset; or a Dask array for bare Zarr arrays and `.npy` files. The values of the data
        variables are read only when something is computed.

    Raises
    ------
    FileNotFoundError
        If nothing matches `path`.
    ValueError
        If a file is of another format, a variable is not there, or the files of a glob cannot be joined.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import scalable_fa as sfa
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(f"{folder}/day1.npy", np.zeros((100, 8)))
    ...     np.save(f"{folder}/day2.npy", np.ones((50, 8)))
    ...     sfa.open_data(f"{folder}/day*.npy").shape
    (150, 8)
    """
    files, target = filesystem(path, storage_options)
    if not (names := members(files, target)):
        raise FileNotFoundError(f"Nothing was found at {shown(path)}. Check the path.")
    wanted = [variables] if isinstance(variables, str) else list(variables or [])
    opened = {name: open_one(files, name.rstrip("/"), wanted) for name in names}
    if all(isinstance(item, xr.Dataset) for item in opened.values()):
        check_variables(list(opened.values()), wanted)
        return _join_datasets(
            {
                name: choose_variables(item, own)
                for name, item in with_time_steps(opened).items()
                if (own := [key for key in wanted if key in item.data_vars]) or not wanted
            }
        )
    if wanted:
        raise ValueError(f"{shown(path)} is a bare array and has no variables. Leave out the variable names.")
    return _join_arrays(opened)


def open_one(files: Any, path: str, wanted: list[str]) -> Any:
    """One store or file: a Dataset, or a bare array."""
    if is_zarr(files, path):
        opened = open_zarr(zarr_store(files, path, read_only=True), path, wanted)
        return within_group(files, path, opened) if isinstance(opened, zarr.Array) else opened
    if files.isdir(path):
        raise ValueError(
            f"The folder {shown(path)} is not a Zarr store, or not a finished one. For the files in it, use a glob."
        )
    if path.endswith(".npy"):
        return _open_npy(files, path)
    try:
        dataset = with_times(partial(xr.decode_cf, open_netcdf(files, path)))
    except (OSError, ValueError) as error:
        if isinstance(error, PermissionError):
            raise
        raise ValueError(
            f"Cannot open {shown(path)} as a NetCDF file ({error}). Inputs are Zarr stores, NetCDF files "
            "and .npy files."
        ) from None
    if not dataset.data_vars and is_local(files):
        with xr.backends.NetCDF4DataStore.open(path) as root:
            refuse_groups(path, list(root.ds.groups), "Open one with xarray.open_dataset(path, group=...)")
    return dataset.assign({name: chunked(item.variable) for name, item in dataset.data_vars.items()})


@dataclass(frozen=True)
class RemoteFile(RawFile):
    """A `.npy` file in C order, read by ranges of rows."""

    files: Any = None

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        row = int(np.prod(self.shape[1:])) * self.dtype.itemsize
        raw = self.files.cat_file(
            self.path, start=self.offset + box[0].start * row, end=self.offset + box[0].stop * row
        )
        return np.frombuffer(raw, self.dtype).reshape(-1, *self.shape[1:])[(slice(None), *box[1:])]


def _open_npy(files: Any, path: str) -> RawFile:
    try:
        if is_local(files):
            return RawFile.of_memmap(np.lib.format.open_memmap(path, mode="r"))
        header = io.BytesIO(files.cat_file(path, start=0, end=2**14))
        np.lib.format.read_magic(header)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(header)
        if fortran:
            raise ValueError("a remote file must be in C order")
    except (ValueError, EOFError) as error:
        raise ValueError(f"Cannot open {shown(path)} as a .npy array of numbers ({error}).") from None
    return RemoteFile(path, header.tell(), shape, dtype, files=files)


def _join_arrays(opened: dict[str, Any]) -> da.Array:
    first_name, first = next(iter(opened.items()))
    for name, item in opened.items():
        if (
            isinstance(item, xr.Dataset)
            or isinstance(first, xr.Dataset)
            or item.shape[1:] != first.shape[1:]
            or not item.shape
        ):
            raise ValueError(f"The files disagree: {shown(name)} does not have the columns of {shown(first_name)}.")
    items = list(opened.values())
    if not all(isinstance(item, RawFile) for item in items):
        return lazily(first) if len(items) == 1 else da.concatenate([lazily(item) for item in items])
    edges: list[Any] = [np.cumsum([0, *(item.shape[0] for item in items)]), *([0, size] for size in first.shape[1:])]
    positions = [(index, *(0,) * (len(first.shape) - 1)) for index in range(len(items))]
    dtype = np.result_type(*(item.dtype for item in items))
    return lazily(ChunkGrid((int(edges[0][-1]), *first.shape[1:]), dtype, edges, positions, items))


def _join_datasets(opened: dict[str, xr.Dataset]) -> xr.Dataset:
    """Files may each hold some of the times, some of the variables, or both."""
    if len(opened) == 1:
        return next(iter(opened.values()))
    units: dict[Any, tuple[Any, str]] = {}
    for path, dataset in opened.items():
        for name, variable in dataset.variables.items():
            if name in dataset.coords and " since " not in str(variable.attrs.get("units")):
                continue
            expected, where = units.setdefault(name, (variable.attrs.get("units"), path))
            if variable.attrs.get("units") != expected:
                found = variable.attrs.get("units")
                raise ValueError(
                    f"The files disagree: {name!r} has units {expected!r} in {shown(where)} and {found!r} in "
                    f"{shown(path)}."
                )
    try:
        joined = xr.combine_by_coords(
            list(opened.values()),
            data_vars="minimal",
            coords="minimal",
            compat="equals",
            join="exact",
            combine_attrs="override",
        )
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The files disagree, in their grids, variables or times, and cannot be joined: {error}"
        ) from None
    assert isinstance(joined, xr.Dataset)
    for dim, index in joined.indexes.items():
        if index.has_duplicates:
            raise ValueError(f"The files disagree: they overlap along {dim!r}, at {index[index.duplicated()][0]}.")
    for name, whole in joined.data_vars.items():
        sizes = [dataset[name].size for dataset in opened.values() if name in dataset]
        if whole.size not in (sum(sizes), max(sizes)):
            raise ValueError(f"The files disagree: together they do not cover one grid of {name!r} exactly once.")
    return joined
