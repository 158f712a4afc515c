"""Paths, globs and URLs as lazy arrays."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dask.array as da
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.addresses import redacted, shown
from scalable_fa.data.align.selection import select_labels
from scalable_fa.data.cf.conventions import choose_variables, is_time
from scalable_fa.data.files.batches import (
    Cells,
    are_batches,
    holds_anndata,
    in_one_order,
    is_list_of_matrices,
    join_batches,
    join_matrices,
)
from scalable_fa.data.files.cohorts import join_genotypes
from scalable_fa.data.files.concatenation import Files, same_labels
from scalable_fa.data.files.heads import Head
from scalable_fa.data.files.join import join_arrays, join_datasets
from scalable_fa.data.formats import hdf5
from scalable_fa.data.formats.anndata import WITHIN_ANNDATA
from scalable_fa.data.formats.cells import is_cells
from scalable_fa.data.formats.datasets import numbered_dataset
from scalable_fa.data.formats.decoding import Decoded
from scalable_fa.data.formats.frames import with_columns
from scalable_fa.data.formats.genotypes.plink import open_bed, refuse_other_formats
from scalable_fa.data.formats.graphs import sources_within
from scalable_fa.data.formats.netcdf import open_netcdf
from scalable_fa.data.formats.npy import open_npy
from scalable_fa.data.formats.objects import is_lazy_table, pandas_index_in, with_dimensions
from scalable_fa.data.formats.opened import Opened, data_variables, mark_of, marked, open_object, with_gaps_masked
from scalable_fa.data.formats.source import Source, as_lazy, check_regular, nested, source_of
from scalable_fa.data.formats.tables.folders import is_table_file, refuse_logged, table_files
from scalable_fa.data.formats.tables.padding import where_present
from scalable_fa.data.formats.tables.sources import as_array, open_tables
from scalable_fa.data.formats.tables.streams import LazyTable
from scalable_fa.data.formats.zarr.groups import open_zarr, open_zipped
from scalable_fa.data.locations import Place, can_list, find, is_path, is_zarr
from scalable_fa.data.reading import OPTIONS, TEXT_OPTIONS, KeptReading, Reading, flag_of, with_reading_options

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@with_reading_options
def open_data(
    path: Any,
    variables: str | Sequence[str] | None = None,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Open Zarr, NetCDF, HDF5, AnnData, `.npy`, `.bed`, tables or objects in memory, for any model to fit.

    A model that is fitted to the result keeps the options as `reading_`, and reads new input alike.

    Parameters
    ----------
    path : path, glob or fsspec URL, or a list of them; or an array, table, xarray object or AnnData
        It may go on into a file, as in "session.nwb/acquisition/lfp/data" or "cells.h5ad/layers/counts". A list, which
        may also be of arrays or of AnnData objects, is joined in the order given. The
        files of a glob are joined by their coordinates or, where they are bare arrays, by rows in the natural order
        of their names ("2.npy" comes before "10.npy"). So are tables, and the files in a folder of Parquet files.
    storage_options : dict, optional
        Settings for the fsspec file system of a URL, such as credentials. They are never saved or logged.
    **options

    Returns
    -------
    xarray.Dataset, xarray.DataArray or dask.array.Array
        A decoded Dataset, with NaN for gaps; a DataArray for a table, along `row` and `feature`, and for the path of
        a matrix within an AnnData; or a Dask array for bare arrays of up to two dimensions.
        Values are read only when something is computed, except that a CSV file
        is parsed now, once, into scratch. An xarray object stays one. Any other object in memory is wrapped, with no
        copy, and gives the same kinds of results as it would itself.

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
    options["variables"] = variables
    reading = Reading(**options)
    if not is_path(path):
        return _open_in_memory(path, reading)
    places = places_of(path, storage_options)
    data: Any = open_found(path, places, table_files(places), reading)
    return data[next(iter(data))] if is_cells(data) and _names_a_matrix(places[0]) else data


def _names_a_matrix(place: Place) -> bool:
    """Whether a path goes on into an AnnData, to one of its matrices."""
    path = f"{place.path}/{place.inner}".rstrip("/")
    return any(re.fullmatch(f".*/({pattern})", path) for pattern in WITHIN_ANNDATA)


def open_files(
    path: Paths, reading: Reading, storage_options: dict[str, Any] | None = None
) -> xr.Dataset | xr.DataArray | da.Array:
    """What `open_data` does with a path, with its options as one value."""
    places = places_of(path, storage_options)
    return open_found(path, places, table_files(places), reading)


def places_of(path: Paths, storage_options: dict[str, Any] | None) -> list[Place]:
    """The places that an input names. Anything but a path is refused."""
    if not is_path(path):
        raise TypeError(f"open_data needs a path, a glob, a URL or a list of them, not {redacted(repr(path))}.")
    return find(path, storage_options)


def open_found(
    path: Paths, places: list[Place], tables: list[Place], reading: Reading
) -> xr.Dataset | xr.DataArray | da.Array:
    """`open_files`, given the `places` that were found for a path and their `table_files`."""
    if repeated := [name for name, count in Counter(map(str, tables or places)).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is among the files more than once. Give each once.")
    if tables:
        return _table(tables, reading)
    data: Any = _arrays(path, places, reading)
    kind = "anndata" if isinstance(data, xr.Dataset) and set(data.dims) == {"obs", "var"} else ""
    # A path may name the layer, or spell it out.
    if is_cells(data) and (reading.variables or list(data.data_vars) != ["X"]):
        reading = replace(reading, variables=tuple(data.data_vars))
    packed = bool(reading.numeric_codes) and _is_packed(data)
    return marked(data, KeptReading(**reading.given, kind=kind, packed=packed))


def _is_packed(data: Any) -> bool:
    """Whether all of an input's values are stored with a scale or an offset."""
    arrays = [variable.data for variable in data_variables(data) if variable.chunks] or [data]
    return all(
        any(
            isinstance(inner, Decoded) and inner.decoding.packed
            for top in sources_within(array)
            for inner in nested(top)
        )
        for array in arrays
    )


def _arrays(path: Paths, places: list[Place], reading: Reading) -> xr.Dataset | da.Array:
    for name in reading.given:
        if OPTIONS[name].tables_only:
            raise ValueError(
                f"{name} ({flag_of(name)}) is for tables, such as CSV and Parquet, and {shown(path)} is not one."
            )
    opened: dict[str, Any] = {str(place): open_one(place, reading) for place in places}
    if all(isinstance(item, xr.Dataset) for item in opened.values()):
        return _joined(opened, reading, in_order=isinstance(path, list | tuple))
    if reading.sel:
        raise ValueError(f"{shown(path)} is a bare array and has no labels to select by. Leave out sel (--sel).")
    if reading.variables or reading.concat_dim is not None:
        unwanted = "the variable names" if reading.variables else "concat_dim, as its files are joined by rows"
        raise ValueError(f"{shown(path)} is a bare array and has no variables or dimensions. Leave out {unwanted}.")
    array = as_lazy(join_arrays(opened))
    return numbered_dataset({"values": array}) if array.ndim > 2 and _is_hdf5(places[0]) else array


def _table(files: list[Place], reading: Reading) -> xr.DataArray:
    if reading.concat_dim is not None:
        raise ValueError("Tables are joined by rows. Leave out concat_dim.")
    if "row" in reading.sel and "row" not in reading.index:
        raise ValueError("A table's rows are selected by a column of labels. Name it in both index and sel.")
    table = open_tables(files, reading)
    kept = KeptReading(**reading.given, kind="table", categories=_categories(table))
    if reading.given.keys() & set(TEXT_OPTIONS):
        head = Head.of(files[0])
        kept = replace(kept, suffix=head.suffix, head=head.checksum)
    if reading.sel:
        table = select_labels(table.to_dataset(name="values"), reading.sel)["values"].rename(None)
    return marked(table, kept)


def _categories(table: xr.DataArray) -> dict[str, list[str]]:
    """The ordered categories that the columns of a stored table count."""
    source: Any = source_of(table.data)
    found = {name: source.tables[0].categories(name) for name in source.columns}
    return {name: list(map(str, categories)) for name, categories in found.items() if categories}


def _joined(files: Files, reading: Reading, in_order: bool) -> xr.Dataset:
    """The selected part of some files. Where they share a grid, each is cut first, which reads less."""
    sel, concat_dim = reading.sel, reading.concat_dim
    if concat_dim in (None, "obs") and are_batches(files):
        joined = join_batches(files)
        return select_labels(joined, sel) if sel else joined
    files = in_one_order(join_genotypes(files, concat_dim), concat_dim)
    shared = {name: wanted for name, wanted in sel.items() if name != concat_dim and _same_in_all(files, name)}
    if shared:
        files = {path: select_labels(dataset, shared) for path, dataset in files.items()}
    joined = join_datasets(files, reading.variables, concat_dim, in_order)
    # A name that the chosen variables lack is among the rest, to be refused.
    rest = {name: wanted for name, wanted in sel.items() if name not in shared or name not in joined.coords}
    return select_labels(joined, rest) if rest else joined


def _same_in_all(files: Files, dim: str) -> bool:
    first, *others = files.values()
    labelled = all(dim in dataset.indexes for dataset in files.values()) and not is_time(first, dim)
    return bool(others) and labelled and all(same_labels(first, dataset, dim) for dataset in others)


def open_one(place: Place, reading: Reading) -> xr.Dataset | Source:
    """One store or file: a Dataset, or a bare array."""
    check_regular(place)
    return _opener(place)(place, reading)


def _opener(place: Place) -> Callable[[Place, Reading], xr.Dataset | Source]:
    if is_zarr(place.files, place.path):
        return open_zarr
    if can_list(place.files, place.path) and place.files.isdir(place.path):
        raise ValueError(
            f"The folder {place} is not a Zarr store, or not a finished one, and holds no tables. For other "
            "files in it, use a glob."
        )
    if place.path.lower().endswith(".bed"):
        return open_bed
    refuse_other_formats(place)
    if is_table_file(place):
        refuse_logged([place])
        raise ValueError(f"{place} is a table, and cannot be joined to files of other kinds.")
    if place.path.lower().endswith((".xls", ".ods")):
        raise ValueError(f"{place} is in another program's own format. Export it as CSV or Parquet.")
    if place.path.lower().endswith((".bz2", ".xz", ".zst")):
        raise ValueError(f"{place} is compressed. Unpack it; a text table may also be compressed with gzip.")
    if _is_hdf5(place):
        return _open_hdf5_or_netcdf
    by_suffix = {".npy": open_npy, ".zip": open_zipped, ".h5ad": hdf5.open_h5ad, ".loom": hdf5.open_loom_file}
    return by_suffix.get(os.path.splitext(place.path)[1].lower(), open_netcdf)  # noqa: PTH122


def _is_hdf5(place: Place) -> bool:
    return place.path.lower().endswith(hdf5.SUFFIXES)


def _open_hdf5_or_netcdf(place: Place, reading: Reading) -> xr.Dataset | Source:
    """A NetCDF-4 file is an HDF5 file, and may be named like one. So a whole file is first tried as NetCDF."""
    with suppress(ImportError, hdf5.NotHDF5Error):  # it may still be NetCDF
        if (cells := hdf5.open_cells(place, reading)) is not None:
            return cells
    if not place.inner and not place.path.lower().endswith(".nwb"):
        with suppress(ValueError):
            dataset = open_netcdf(place, reading)
            if set(reading.variables) <= set(dataset.data_vars):
                return dataset
    return hdf5.open_hdf5(place, reading)


def is_tabular(path: Paths) -> bool:
    """Whether a path leads to CSV or Parquet files."""
    return bool(table_files(find(path)))


def as_input(data: Any, columns: Sequence[str] = ()) -> Any:
    """Whatever a user passed as data: opened if it is a path, and with named dimensions if it needs them.

    Of a table that comes as a stream only some `columns` are read, if any are given.
    """
    if is_path(data):
        return open_files(data, Reading())
    if is_lazy_table(data):
        with where_present(columns):
            return _open_stream(data, Reading(tuple(columns)))
    if holds_anndata(data):
        cells = Cells.of(data)
        return Opened(cells, KeptReading(variables=() if cells.layer == "X" else (cells.layer,), kind="anndata"))
    if is_list_of_matrices(data):
        return join_matrices(data)
    if index := pandas_index_in(data):
        return with_columns(data, [name for name in data.column_names if name not in index or name in columns])
    return with_dimensions(data)


def _open_stream(table: Any, reading: Reading) -> xr.DataArray:
    """A Polars LazyFrame or a pyarrow Dataset. It gives no labels, so those columns are only left out."""
    reading.allow_only("a lazy table", "variables", "index", "missing_value")
    stream = LazyTable(table)
    labels = {*reading.index, *pandas_index_in(table)}
    features = reading.variables or [name for name in stream.columns if name not in labels]
    opened = as_array([stream], replace(reading, variables=tuple(features), index=()))
    return marked(opened, KeptReading(**reading.given, kind="table"))


def _open_in_memory(data: Any, reading: Reading) -> Any:
    """What `open_data` does with anything but a path."""
    if is_lazy_table(data):
        return _open_stream(data, reading)
    data = as_input(data, (*reading.variables, *reading.index))
    earlier = mark_of(data) or KeptReading()
    kept = replace(earlier, **reading.given)
    if earlier.missing_value and reading.missing_value:
        kept = replace(kept, missing_value=(*earlier.missing_value, *reading.missing_value))
    if isinstance(data, Opened) and isinstance(data.data, Cells):
        reading.allow_only("an AnnData", "variables", "missing_value", "sel")
        return Opened(data.data.reading(reading.variables).selecting(reading.sel), kept)
    if isinstance(data, Opened):
        return Opened(open_object(data.data, reading).data, kept)
    if isinstance(data, xr.DataArray):
        reading.allow_only("a DataArray", "missing_value", "valid_range", "sel")
        if reading.sel:
            data = select_labels(data.to_dataset(name="__values__"), reading.sel)["__values__"].rename(data.name)
    elif isinstance(data, xr.Dataset):
        reading.allow_only("a Dataset", "variables", "missing_value", "valid_range", "sel")
        if absent := [name for name in reading.variables if name not in data.data_vars]:
            raise ValueError(f"The Dataset lacks the variables {listing(absent)}. It has {listing(data.data_vars)}.")
        data = choose_variables(data, reading.variables)
        data = select_labels(data, reading.sel) if reading.sel else data
    else:
        return open_object(data, reading)
    return marked(with_gaps_masked(data, reading), kept)
