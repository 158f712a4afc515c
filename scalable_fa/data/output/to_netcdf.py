"""Results as NetCDF-4 files, which only the calling process writes.

`NETCDF_LOCK` is held for each call into the library, and never while values are computed, since they may be read
from NetCDF themselves.
"""

from __future__ import annotations

import errno
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks, slices_from_chunks

from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.decoding import netcdf_fill
from scalable_fa.data.formats.internals import NETCDF_LOCK
from scalable_fa.data.output.netcdf_encoding import encoded, named, stored_type
from scalable_fa.data.output.publication import FileKind, PathLike, publish_file
from scalable_fa.data.output.stream import store_here, store_text
from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import BLOCK_BYTES
from scalable_fa.engine.chunks import is_sparse
from scalable_fa.engine.system.files import naming_failures

CLASSIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
HDF5 = b"\x89HDF\r\n\x1a\n"
MARKS = (b"_NCProperties", b"_Netcdf4Dimid", b"_nc3_strict", b"This is a netCDF dimension")
LARGEST_CHUNK = 2**31  # bytes, safely below HDF5's limit


def _is_netcdf(files: Any, path: str) -> bool:
    """Whether a file is classic NetCDF, or an HDF5 file with NetCDF's own attributes near either end."""
    size = files.size(path)
    head = files.cat_file(path, start=0, end=min(size, MIB)) if size else b""
    if not head.startswith(HDF5):
        return head.startswith(CLASSIC)
    ends = head + files.cat_file(path, start=max(0, size - MIB), end=size)
    return any(mark in ends for mark in MARKS)


NETCDF = FileKind("NetCDF file", _is_netcdf)


def write_netcdf(result: Any, path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None) -> None:
    """Publish a Dataset, or a bare array, as one file."""
    with publish_file(path, overwrite, storage_options, NETCDF) as draft:
        variables, attrs = encoded(result if isinstance(result, xr.Dataset) else named(result))
        with _created(draft, path) as file:
            with _library(path):
                _set_attributes(file, attrs)
                targets = {name: _Target(_define(file, name, item), path) for name, item in variables.items()}
            lazy: dict[str, Any] = {}
            for name, item in variables.items():
                if item.size and item.ndim and item.dtype == object:
                    store_text(item.data, targets[name])
                elif item.size and item.chunks is not None:
                    lazy[name] = item.data
                elif item.size:
                    _copy(item, targets[name])
            store_here(list(lazy.values()), [targets[name] for name in lazy], Resources.find())
    for name in (name for name, target in targets.items() if target.holds_default_fill):
        warnings.warn(
            f"{name!r} holds {targets[name].default_fill}, which in NetCDF means missing for its type. To keep it "
            "as a value, cast the variable to a wider type.",
            stacklevel=3,
        )


@contextmanager
def _library(path: PathLike) -> Iterator[None]:
    """A turn at the netCDF library, whose errors name neither the file nor the cause."""
    with naming_failures(shown(path)), NETCDF_LOCK:
        try:
            yield
        except RuntimeError as error:
            raise OSError(errno.EIO, f"{error}. Check that the disk has room.") from error


@contextmanager
def _created(draft: str, path: PathLike) -> Iterator[netCDF4.Dataset]:
    with _library(path):
        file = netCDF4.Dataset(draft, "w", format="NETCDF4")
        file.set_fill_off()  # every value is written, so once is enough
    try:
        yield file
    except BaseException:
        with suppress(OSError), _library(path):  # the first error is the one to tell
            file.close()
        raise
    with _library(path):
        file.close()


@contextmanager
def _naming(name: Any) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AttributeError) as error:
        if "name" not in str(error).lower():
            raise
        raise ValueError(f"NetCDF does not allow the name {name!r} ({error}). Rename it, or write to Zarr.") from None


def _set_attributes(owner: Any, attrs: dict[Any, Any]) -> None:
    for key, value in attrs.items():
        with _naming(key):
            owner.setncattr(key, value)


def _define(file: netCDF4.Dataset, name: str, item: xr.Variable) -> Any:
    """Add an empty variable, and its dimensions."""
    dims = tuple(map(str, item.dims))
    for dim, size in zip(dims, item.shape, strict=True):
        if dim not in file.dimensions:
            with _naming(dim):
                file.createDimension(dim, size)
    attrs = dict(item.attrs)
    has_gaps = item.dtype.kind == "f" and dims != (name,) and "missing_value" not in attrs
    fill = attrs.pop("_FillValue", np.nan if has_gaps else None)
    dtype: Any = str if item.dtype == object else stored_type(item.dtype)
    chunks = _stored_chunks(item)
    with _naming(name):
        variable = file.createVariable(name, dtype, dims, fill_value=fill, chunksizes=chunks)
    variable.set_auto_maskandscale(False)
    if chunks:
        variable.set_var_chunk_cache(0)
    _set_attributes(variable, attrs)
    return variable


def _stored_chunks(item: xr.Variable) -> tuple[int, ...] | None:
    """None, for one stretch of the file, unless the chunks would then be written in many short pieces."""
    if not item.size or not item.chunks or all(len(lengths) == 1 for lengths in item.chunks[1:]):
        return None
    chunks = tuple(map(max, item.chunks))
    return chunks if math.prod(chunks) * item.dtype.itemsize < LARGEST_CHUNK else None


def _copy(item: xr.Variable, target: _Target) -> None:
    """Write a variable that has no Dask array, in pieces, as it may still be in a file."""
    chunks = normalize_chunks("auto", item.shape, limit=BLOCK_BYTES, dtype=np.float64)
    for box in slices_from_chunks(chunks):
        target[box] = item[box].data


class _Target:
    """A variable of the open file, which any thread may assign a box of. It is made while the lock is held."""

    def __init__(self, variable: Any, path: PathLike) -> None:
        self.variable = variable
        self.path = path
        self.dtype = np.dtype(object if variable.dtype is str else variable.dtype)
        declared = getattr(variable, "_FillValue", None)
        self.default_fill = netcdf_fill(self.dtype) if declared is None and self.dtype.kind in "iu" else None
        self.gap = np.nan if self.dtype.kind == "f" else self.default_fill if declared is None else declared
        self.holds_default_fill = False

    def __setitem__(self, box: Any, chunk: Any) -> None:
        values = np.ma.asarray(chunk.todense() if is_sparse(chunk) else chunk, self.dtype)
        if self.default_fill is not None and np.ma.filled(values == self.default_fill, False).any():
            self.holds_default_fill = True
        filled = values.filled(self.gap)
        if filled.size:
            with _library(self.path):
                self.variable[box or ...] = filled

    def __dask_tokenize__(self) -> int:
        return id(self)
