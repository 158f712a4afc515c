"""Paths, globs and URLs as lazy arrays."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from scalable_fa.data.concatenation import Files, same_labels
from scalable_fa.data.conventions import is_time
from scalable_fa.data.formats import hdf5
from scalable_fa.data.formats.datasets import numbered_dataset
from scalable_fa.data.formats.decoding import Reading
from scalable_fa.data.formats.netcdf import open_netcdf
from scalable_fa.data.formats.npy import open_npy
from scalable_fa.data.formats.objects import with_dimensions
from scalable_fa.data.formats.source import Source, lazily
from scalable_fa.data.formats.zarr_groups import open_zarr, open_zipped
from scalable_fa.data.joining import join_arrays, join_datasets
from scalable_fa.data.locations import Place, find, is_path, is_zarr, shown
from scalable_fa.data.selecting import Selection, checked, select_labels

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def open_data(
    path: Paths,
    variables: str | Sequence[str] | None = None,
    storage_options: dict[str, Any] | None = None,
    *,
    concat_dim: str | None = None,
    missing_value: float | Sequence[float] | None = None,
    valid_range: bool = True,
    sel: Selection | None = None,
) -> xr.Dataset | da.Array:
    """Open Zarr stores and NetCDF, HDF5, AnnData or `.npy` files lazily, as something that any model can fit.

    Parameters
    ----------
    path : path, glob or fsspec URL, or a list of them
        It may go on into a file, as in "session.nwb/acquisition/lfp/data". A list is joined in the order given. The
        files of a glob are joined by their coordinates or, where they are bare arrays, by rows in the natural order
        of their names ("2.npy" comes before "10.npy").
    variables : str or list of str, optional
        The variables to keep, or an AnnData's layers. By default all; a fit leaves out flags that are not named.
    storage_options : dict, optional
        Settings for the fsspec file system of a URL, such as credentials. They are never saved or logged.
    concat_dim : str, optional
        Join the files along this dimension in the order of their names, whatever its coordinate says.
    missing_value : number or list of numbers, optional
        A stored code that means missing, such as -9999, beside any that the file declares.
    valid_range : bool, default True
        Whether values outside a variable's `valid_range`, `valid_min` or `valid_max` are gaps.
    sel : dict, optional
        The part to use, by label, such as `{"level": 500, "lat": slice(20, 60), "time": "1990:1999"}`. Only the chunks
        that hold it are read. A key is a dimension, or any coordinate along one. A single label removes its dimension,
        unless that is time. A range includes its ends, in whichever order the coordinate runs, and may be open. A list,
        or text with commas, takes several. A partial date stands for all of its year, month or day. Longitudes go from
        west to east in either convention, and are renumbered to rise where they cross the grid's seam.

    Returns
    -------
    xarray.Dataset or dask.array.Array
        A decoded Dataset, with NaN for gaps; or a Dask array for bare arrays of up to two dimensions. Values are read
        only when something is computed.

    Raises
    ------
    FileNotFoundError
        If nothing matches `path`.
    ValueError
        If a file is of another format, a variable or label is not there, or the files cannot be joined.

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
    if not is_path(path):
        raise TypeError(f"open_data needs a path, a glob, a URL or a list of them, not {path!r}.")
    reading = reading_of(variables, missing_value, valid_range)
    sel = checked(sel)
    places = find(path, storage_options)
    if repeated := [name for name, count in Counter(map(str, places)).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is among the files more than once. Give each once.")
    opened: dict[str, Any] = {str(place): open_one(place, reading) for place in places}
    if all(isinstance(item, xr.Dataset) for item in opened.values()):
        return _joined(opened, reading, concat_dim, sel, listed=isinstance(path, list | tuple))
    if sel:
        raise ValueError(f"{shown(path)} is a bare array and has no labels to select by. Leave out sel (--sel).")
    if reading.variables or concat_dim is not None:
        unwanted = "the variable names" if reading.variables else "concat_dim, as its files are joined by rows"
        raise ValueError(f"{shown(path)} is a bare array and has no variables or dimensions. Leave out {unwanted}.")
    joined = join_arrays(opened)
    array = lazily(joined) if isinstance(joined, Source) else joined
    return numbered_dataset({"values": array}) if array.ndim > 2 and _is_hdf5(places[0]) else array


def _joined(files: Files, reading: Reading, concat_dim: str | None, sel: Selection, listed: bool) -> xr.Dataset:
    """The selected part of some files. Where they share a grid, each is cut first, which reads less."""
    shared = {name: wanted for name, wanted in sel.items() if name != concat_dim and _same_in_all(files, name)}
    if shared:
        files = {path: select_labels(dataset, shared) for path, dataset in files.items()}
    joined = join_datasets(files, reading.variables, concat_dim, listed)
    # A name that the chosen variables lack is among the rest, to be refused.
    rest = {name: wanted for name, wanted in sel.items() if name not in shared or name not in joined.coords}
    return select_labels(joined, rest) if rest else joined


def _same_in_all(files: Files, dim: str) -> bool:
    first, *others = files.values()
    labelled = all(dim in dataset.indexes for dataset in files.values()) and not is_time(first, dim)
    return bool(others) and labelled and all(same_labels(first, dataset, dim) for dataset in others)


def reading_of(variables: str | Sequence[str] | None, missing_value: Any, valid_range: bool) -> Reading:
    """Check the arguments that say how to read."""
    if missing_value is not None and np.asarray(missing_value).dtype.kind not in "iuf":
        raise ValueError(f"missing_value must be a number or a list of numbers, not {missing_value!r}.")
    if not isinstance(valid_range, bool | np.bool_):
        raise ValueError(f"valid_range must be True or False, not {valid_range!r}. The range itself is the file's.")
    return Reading((variables,) if isinstance(variables, str) else tuple(variables or ()), missing_value, valid_range)


def open_one(place: Place, reading: Reading) -> xr.Dataset | Source:
    """One store or file: a Dataset, or a bare array."""
    return _opener(place)(place, reading)


def _opener(place: Place) -> Callable[[Place, Reading], xr.Dataset | Source]:
    if is_zarr(place.files, place.path):
        return open_zarr
    if place.files.isdir(place.path):
        raise ValueError(
            f"The folder {place} is not a Zarr store, or not a finished one. For the files in it, use a glob."
        )
    if _is_hdf5(place):
        return _open_hdf5_or_netcdf
    by_suffix = {".npy": open_npy, ".zip": open_zipped, ".h5ad": hdf5.open_h5ad}
    return by_suffix.get(os.path.splitext(place.path)[1].lower(), open_netcdf)  # noqa: PTH122


def _is_hdf5(place: Place) -> bool:
    return place.path.lower().endswith(hdf5.SUFFIXES)


def _open_hdf5_or_netcdf(place: Place, reading: Reading) -> xr.Dataset | Source:
    """A NetCDF-4 file is an HDF5 file, and may be named like one. So a whole file is first tried as NetCDF."""
    if not place.inner and not place.path.lower().endswith(".nwb"):
        with suppress(ValueError):
            dataset = open_netcdf(place, reading)
            if set(reading.variables) <= set(dataset.data_vars):
                return dataset
    return hdf5.open_hdf5(place, reading)


def as_input(data: Any) -> Any:
    """Whatever a user passed as data: opened if it is a path, and with named dimensions if it needs them."""
    return open_data(data) if is_path(data) else with_dimensions(data)
