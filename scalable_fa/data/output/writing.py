"""Writing results, in the format that the suffix of the path chooses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from scalable_fa.data.locations import shown
from scalable_fa.data.output.attributes import without_stale_attributes
from scalable_fa.data.output.publishing import FileKind, PathLike, check_output
from scalable_fa.data.output.to_netcdf import NETCDF, write_netcdf
from scalable_fa.data.output.to_zarr import write_zarr


@dataclass(frozen=True)
class Writer:
    """A format's function that publishes a Dataset or a bare array, and its kind of file unless it is a store."""

    write: Callable[[Any, PathLike, bool, dict[str, Any] | None], None]
    kind: FileKind | None = None


WRITERS = {".nc": Writer(write_netcdf, NETCDF)}
FILE_SUFFIXES = (".nc", ".csv", ".parquet")  # names that promise something other than a Zarr folder


def suffix_of(path: PathLike) -> str:
    """The suffix of a path or URL, in lower case."""
    return PurePosixPath(shown(path)).suffix.lower()


def _writer(path: PathLike) -> Writer:
    return WRITERS.get(suffix_of(path), Writer(write_zarr))


def check_result(path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None = None) -> None:
    """Raise now what `write` would raise about `path`."""
    check_output(path, overwrite, storage_options, _writer(path).kind)


def write(result: Any, path: PathLike, overwrite: bool = False, storage_options: dict[str, Any] | None = None) -> None:
    """Compute a result into a Zarr store or a NetCDF file, which appears at `path` only when it is whole.

    A lazy result is computed and written chunk by chunk, so it may be larger than memory. `open_data` opens
    it again. After an interruption, repeat the call; it starts from the beginning.

    Parameters
    ----------
    result
        A NumPy or Dask array, or an xarray DataArray or Dataset. A DataArray without a name is stored as "values".
        An array becomes a bare Zarr array or, in NetCDF, "values" along "sample" and "feature". For a model, use
        its `save` method.
    path
        A path or fsspec URL. A name that ends in ".nc" gives a NetCDF-4 file, and any other a Zarr store. With a
        Dask cluster, every worker must be able to write to a Zarr store; NetCDF is written by this process.
    overwrite
        Whether to replace a Zarr store that is at `path` or, when writing NetCDF, a NetCDF file. Other files are
        never replaced.
    storage_options
        Passed to fsspec, for example the credentials of a bucket.

    Returns
    -------
    None
        The output is complete when the call returns.

    Raises
    ------
    FileExistsError
        If `path` holds an earlier result and `overwrite` is false, or if it holds other files.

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
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name="values" if result.name is None else result.name)
    if isinstance(result, xr.Dataset):
        result = without_stale_attributes(result)
    _writer(path).write(result, path, overwrite, storage_options)
