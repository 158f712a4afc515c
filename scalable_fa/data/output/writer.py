"""Writing results, in the format that the suffix of the path chooses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.data.formats.tables.stored import check_distinct
from scalable_fa.data.output.guard import check_apart
from scalable_fa.data.output.publication import FileKind, PathLike, check_output, suffix_of
from scalable_fa.data.output.storable import without_stale_attributes
from scalable_fa.data.output.to_netcdf import NETCDF, write_netcdf
from scalable_fa.data.output.to_tables import CSV, PARQUET, write_csv, write_parquet
from scalable_fa.data.output.to_zarr import write_zarr


@dataclass(frozen=True)
class Writer:
    """A format's function that publishes a Dataset or a bare array, and its kind of file unless it is a store."""

    write: Callable[[Any, PathLike, bool, dict[str, Any] | None], None]
    kind: FileKind | None = None


WRITERS = {
    ".nc": Writer(write_netcdf, NETCDF),
    ".nc4": Writer(write_netcdf, NETCDF),
    ".csv": Writer(write_csv, CSV),
    ".parquet": Writer(write_parquet, PARQUET),
}


def _writer(path: PathLike) -> Writer:
    return WRITERS.get(suffix_of(path), Writer(write_zarr))


def check_result(path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None = None) -> None:
    """Raise now what `write` would raise about `path`."""
    check_output(path, overwrite, storage_options, _writer(path).kind)


def write(result: Any, path: PathLike, overwrite: bool = False, storage_options: dict[str, Any] | None = None) -> None:
    """Compute a result into a Zarr store or a NetCDF, CSV or Parquet file, which appears only when it is whole.

    A lazy result is computed and written chunk by chunk, so it may be larger than memory. `open_data` opens
    it again. After an interruption, repeat the call; it starts from the beginning.

    Parameters
    ----------
    result
        A NumPy or Dask array, an xarray DataArray or Dataset, or a pandas DataFrame or Series. A DataArray without a
        name is stored as "values". An array becomes a bare Zarr array or, in NetCDF, "values" along "sample" and
        "feature". For a model, use its `save` method.
    path
        A path or fsspec URL. The suffix chooses: ".nc" or ".nc4", ".csv", ".parquet", and otherwise Zarr; that of
        another format, such as ".h5ad" or ".csv.gz", is refused. A table has the rows' labels, and then a column for
        each component or feature, such as "scores_0". In a CSV file, a label that a spreadsheet would compute, such
        as =1+1, gets an apostrophe in front. With a Dask cluster, every worker must be able to write to a Zarr store;
        files are written by this process.
    overwrite
        Whether to replace a Zarr store that is at `path`, or a file of the format that is being written. Other files
        are never replaced. On a disk, the new result keeps the old one's permissions.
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
    ValueError
        If a lazy result is read from `path` itself.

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
    if isinstance(result, pd.DataFrame | pd.Series):
        result = _from_pandas(result)
    if not isinstance(result, xr.DataArray | xr.Dataset | da.Array | np.ndarray):
        raise TypeError(
            f"Cannot write a {type(result).__name__}: pass an array, a DataFrame, a DataArray or a Dataset. For a "
            "model, use save."
        )
    check_apart(path, result, storage_options=storage_options)
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name="values" if result.name is None else result.name)
    if isinstance(result, xr.Dataset):
        result = without_stale_attributes(result)
    _writer(path).write(result, path, overwrite, storage_options)


def _from_pandas(table: pd.DataFrame | pd.Series) -> xr.Dataset:
    """A variable along `row` for each column, and a coordinate for each level of the index but default numbers."""
    frame = table.to_frame("values" if table.name is None else table.name) if isinstance(table, pd.Series) else table
    numbered = frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame)))
    flat = frame.reset_index(drop=numbered).rename(columns=str)
    check_distinct(list(flat.columns), "The DataFrame")
    dataset = xr.Dataset({name: ("row", column.to_numpy()) for name, column in flat.items()})
    return dataset.set_coords(list(flat.columns[: flat.shape[1] - frame.shape[1]]))
