"""NetCDF files, local and remote."""

from __future__ import annotations

import atexit
import os
import sys
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.data.locations import is_local, shown
from scalable_fa.data.sources import CHUNK_BYTES
from scalable_fa.engine.budget import require_memory

NETCDF_FILL = 9.969209968386869e36  # what an unwritten float holds


def open_netcdf(files: Any, path: str) -> xr.Dataset:
    """Undecoded, with the fill value that NetCDF uses where a file names none."""
    local = is_local(files)
    raw = xr.open_dataset(path, engine="netcdf4", cache=False, decode_cf=False) if local else _open_remote(files, path)
    # NetCDF-3 stores values uncompressed, and the library reads zeros past the end of a file.
    if local and files.cat_file(path, start=0, end=3) == b"CDF" and files.size(path) < _stored_bytes(raw):
        raw.close()
        raise ValueError("it is shorter than its header says, as after an unfinished copy")
    for item in raw.data_vars.values():
        if item.dtype.kind == "f":
            item.attrs.setdefault("_FillValue", item.dtype.type(NETCDF_FILL))
    return raw


def _stored_bytes(raw: xr.Dataset) -> int:
    return sum(item.nbytes for item in raw.variables.values() if item.dtype.kind in "iuf")


def _open_remote(files: Any, path: str) -> xr.Dataset:
    """The netCDF4 library reads only local files; h5netcdf reads ranges of a remote one."""
    if files.cat_file(path, start=0, end=3) != b"CDF":
        return xr.open_dataset(files.open(path), engine="h5netcdf", cache=False, decode_cf=False)
    # SciPy's reader takes in the whole file anyway, and cannot be sent to a worker.
    what = f"Reading the remote NetCDF-3 file {shown(path)}"
    require_memory(3 * files.size(path), what, "Copy it to a disk, or convert it to NetCDF-4 or Zarr")
    with files.open(path) as stream:
        return xr.load_dataset(stream, engine="scipy", decode_cf=False)


@atexit.register
def _close_remote() -> None:
    """HDF5 closes what is left after Python has ended, and crashes on a file that is read through Python."""
    if h5py := sys.modules.get("h5py"):
        for file in map(h5py.File, h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)):
            if file and file.driver == "fileobj":
                file.close()


def chunked(variable: xr.Variable) -> xr.Variable:
    """A variable of a file in Dask chunks that are whole stored chunks, several along the first dimension."""
    if not variable.ndim or not variable.size or variable.dtype.kind not in "biuf":
        return variable
    stored = variable.encoding.get("preferred_chunks") or {variable.dims[0]: 1}
    sizes = [min(stored.get(dim, size), size) for dim, size in variable.sizes.items()]
    for axis in reversed(range(variable.ndim)):
        room = max(1, CHUNK_BYTES // (int(np.prod(sizes)) * variable.dtype.itemsize))
        sizes[axis] = min(sizes[axis] * room, variable.shape[axis])
    read = partial(_read_box, shown(variable.encoding.get("source", "the input")))
    return variable.chunk(
        dict(zip(variable.dims, sizes, strict=True)),
        name=f"read-{os.urandom(16).hex()}",
        from_array_kwargs={"getitem": read},
    )


def _read_box(path: str, array: Any, box: tuple[slice, ...]) -> np.ndarray:
    try:
        return np.asarray(array[box])
    except RuntimeError as error:  # the netCDF library names neither the file nor the place
        where = ", ".join(f"{side.start}:{side.stop}" for side in box)
        raise ValueError(
            f"A chunk within [{where}] of {path} is corrupt ({error}). Restore the file or write it again."
        ) from error
