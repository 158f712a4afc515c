"""NetCDF files, local and remote."""

from __future__ import annotations

import atexit
import importlib.util
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.cf.bounds import Intervals
from scalable_fa.data.cf.conventions import choose_variables, refuse_groups
from scalable_fa.data.formats.absence import touching
from scalable_fa.data.formats.datasets import decode_dataset, is_label, read_labels
from scalable_fa.data.formats.decoding import Decoding, decoded, netcdf_fill
from scalable_fa.data.formats.hdf5_storage import check_sources, describe_unwritten, own_fill, unwritten
from scalable_fa.data.formats.hdf5_stream import RemoteStream
from scalable_fa.data.formats.internals import NETCDF_LOCK
from scalable_fa.data.formats.netcdf_classic import check_length
from scalable_fa.data.formats.sliced import VariableSource, corrupt
from scalable_fa.data.formats.source import Source, UnfinishedFileError, check_loadable, fused_chunks, overhang_bytes
from scalable_fa.data.locations import Place
from scalable_fa.data.network import is_local
from scalable_fa.data.reading import Reading
from scalable_fa.data.versions import local
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.engine.budget.sizes import check_lengths
from scalable_fa.engine.matrix import Box
from scalable_fa.engine.system.locks import check_not_held
from scalable_fa.engine.system.quiet import ignoring


class NetCDFSource(Source):
    """The stored values of a variable in a local file, which is open only while a box is read.

    Memory then does not grow with the number of files, and a worker needs only the path.
    """

    unfilled = False  # whether chunks that were never written would read as numbers, and not as gaps

    def __init__(self, path: str, name: str, shape: tuple[int, ...], dtype: np.dtype, chunks: Any) -> None:
        self.path = str(Path(path).absolute())
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.chunks = chunks

    def read(self, box: Box) -> Array:
        with NETCDF_LOCK, self._variable() as variable:
            try:
                return np.asarray(variable[box])
            except RuntimeError as error:  # the library names neither the file nor the place
                raise corrupt(self.path, box, error) from error

    def places(self) -> list[Place]:
        return [local(self.path)] if Path(self.path).is_file() else []  # the user's may be in memory, or on a server

    def settings(self) -> Any:
        return self.name.lstrip("/")

    def absent(self, boxes: Sequence[Box] | None = None) -> list[Box]:
        if not self.unfilled:
            return []
        with _as_hdf5(self.path, self.name) as dataset:
            return [] if dataset is None else touching(unwritten(dataset), boxes)

    def describe_absent(self, absent: Sequence[Box]) -> str:
        return describe_unwritten(absent, self.name, shown(self.path))

    def check_metadata(self) -> None:
        if self.unfilled:
            with _as_hdf5(self.path, self.name) as dataset:
                if dataset is not None:
                    check_sources(dataset, shown(self.path))

    @contextmanager
    def _variable(self) -> Iterator[Any]:
        if not Path(self.path).exists():
            raise FileNotFoundError(
                f"The file {self.path} is gone, or not on this machine. On a cluster, every worker must see it."
            )
        check_not_held(self.path)
        with netCDF4.Dataset(self.path) as file:
            variable = file[self.name]
            variable.set_auto_maskandscale(False)
            if file.data_model.startswith("NETCDF4"):
                variable.set_var_chunk_cache(0)  # whole chunks are read, once
            yield variable


class _OpenVariable(NetCDFSource):
    """A variable of a file that the user holds open. Another process opens the file for itself."""

    def __init__(self, variable: netCDF4.Variable, chunks: Any) -> None:
        group = variable.group()
        super().__init__(group.filepath(), f"{group.path}/{variable.name}", variable.shape, variable.dtype, chunks)
        self.variable = variable

    @contextmanager
    def _variable(self) -> Iterator[Any]:
        variable: Any = self.variable
        mask = variable.mask
        scale = variable.scale
        variable.set_auto_maskandscale(False)
        try:
            yield variable
        finally:
            variable.set_auto_mask(mask)
            variable.set_auto_scale(scale)

    def __reduce__(self) -> tuple[Any, ...]:
        return NetCDFSource, (self.path, self.name, self.shape, self.dtype, self.chunks)


@contextmanager
def _as_hdf5(path: str, name: str) -> Iterator[Any]:
    """A variable as h5py's data set, which tells what netCDF-C does not. None without h5py, or by another name."""
    if importlib.util.find_spec("h5py") is None:
        yield None
        return
    with NETCDF_LOCK, importlib.import_module("h5py").File(path, "r", locking=False) as file:
        yield file.get(name)


def _is_plain_hdf5(variable: netCDF4.Variable) -> bool:
    """Whether netCDF-C had to make up a variable's dimensions, as it does in a file that it did not write."""
    return any(dim.startswith("phony_dim_") for dim in variable.dimensions)


def _is_unfilled(variable: netCDF4.Variable) -> bool:
    """Whether a variable in an HDF5 file may have no fill value that marks a gap."""
    if not variable.group().data_model.startswith("NETCDF4") or np.dtype(variable.dtype).kind not in "iuf":
        return False
    undeclared_bytes = variable.dtype.itemsize == 1 and "_FillValue" not in variable.ncattrs()
    return _is_plain_hdf5(variable) or undeclared_bytes or variable.get_fill_value() is None


def _default_fill(path: str, plain: dict[str, str], name: Any, dtype: np.dtype) -> Any:
    """What marks a gap where no attribute does. `plain` has the full names of the data sets that are not NetCDF's."""
    if name not in plain:
        return netcdf_fill(dtype)
    with _as_hdf5(path, plain[name]) as dataset:
        fill = None if dataset is None else own_fill(dataset)
    # NetCDF's own fills for short integers are ordinary readings of an instrument.
    return netcdf_fill(dtype) if fill is None and dtype.itemsize > 2 else fill


def stored_intervals(path: str, time: str, bounds: str, use_cftime: bool) -> Intervals | None:
    """The intervals of a time in a local file, if that has it and its bounds."""
    try:
        with NETCDF_LOCK, _separate_handle(path) as file:
            attrs = {key: file[time].getncattr(key) for key in ("units", "calendar") if key in file[time].ncattrs()}
            numbers = [np.asarray(file[time][:]).ravel(), np.asarray(file[bounds][:]).reshape(-1, 2)]
        coder = xr.coders.CFDatetimeCoder(use_cftime=use_cftime)
        with ignoring("Ambiguous reference date"):
            dates, pairs = (
                coder.decode(xr.Variable(("time", "end")[: item.ndim], item, attrs)).values for item in numbers
            )
        return Intervals.of(dates, pairs)
    except (OSError, IndexError, ValueError, OverflowError):
        return None


def _chunks(shape: tuple[int, ...], dtype: np.dtype, attrs: Any, stored: Any) -> Any:
    """Chunks that have the right size once they are decoded."""
    decoding = Decoding.of(dtype, attrs, Reading())
    return fused_chunks(shape, stored, decoding.dtype if decoding.changes(dtype) else dtype)


def netcdf_source(variable: netCDF4.Variable) -> Source:
    """A variable that the user has opened, read as it would be by its path."""
    dtype = np.dtype(variable.dtype)
    attrs = {name: variable.getncattr(name) for name in variable.ncattrs()}
    stored = variable.chunking()
    source = _OpenVariable(
        variable, _chunks(variable.shape, dtype, attrs, stored if isinstance(stored, list) else None)
    )
    if variable.group().data_model.startswith("NETCDF3") and Path(source.path).is_file():
        check_length(source.path)
    return decoded(source, attrs, Reading(), netcdf_fill(dtype))


def open_netcdf(place: Place, reading: Reading) -> xr.Dataset:
    """A file, or a group or variable within it."""
    opener = _open_local if is_local(place.files) else _open_remote
    try:
        return opener(place, reading)
    except (OSError, ValueError) as error:
        if isinstance(error, PermissionError) or str(error).startswith(shown(place.path)):
            raise
        # The HDF5 library knows the file for its own, and finds it shorter than its header says.
        kind = UnfinishedFileError if "HDF error" in str(error) or "truncated file" in str(error) else ValueError
        raise kind(
            f"Cannot open {shown(place.path)} as a NetCDF file ({error}). Inputs are Zarr stores, and NetCDF, HDF5, "
            "AnnData, loom, .npy, CSV, Parquet, Excel, SPSS and Stata files."
        ) from None


def _open_local(place: Place, reading: Reading) -> xr.Dataset:
    check_not_held(place.path)
    check_length(place.path)
    with NETCDF_LOCK, _separate_handle(place.path) as file:
        try:
            node = file[place.inner] if place.inner else file
        except (IndexError, KeyError):
            raise ValueError(f"{shown(place.path)} has no group or variable {place.inner!r}.") from None
        group = node.group() if isinstance(node, netCDF4.Variable) else node
        if not set(group.variables) - set(group.dimensions):
            refuse_groups(place.path, list(group.groups), "Add one of them to the path")
        stored = _with_labels(xr.backends.NetCDF4DataStore(group, lock=False), place)
        folder = group.path.rstrip("/")
        unfilled = {name for name, item in group.variables.items() if _is_unfilled(item)}
        plain = {name: f"{folder}/{name}" for name, item in group.variables.items() if _is_plain_hdf5(item)}
        source_of = partial(_local_source, place.path, folder, unfilled)
        name = None if node is group else node.name
    for variable in stored.variables.values():
        variable.encoding["source"] = place.path
    dataset = decode_dataset(stored, source_of, reading, partial(_default_fill, place.path, plain))
    return dataset if name is None else choose_variables(dataset, [name])


def _with_labels(store: Any, place: Place) -> xr.Dataset:
    """The undecoded dataset in one of xarray's stores. Its labels are read, once their sizes are known to be sane."""
    for name, item in store.get_variables().items():
        what = f"{name!r} in {shown(place.path)}"
        check_lengths(item.shape, what)
        if is_label(name, item.dims, item.dtype):
            check_loadable(item.shape, item.encoding.get("chunksizes"), item.dtype, what)
    return read_labels(xr.open_dataset(store, cache=False, decode_cf=False))


@contextmanager
def _separate_handle(path: str) -> Iterator[netCDF4.Dataset]:
    """A file to read labels from.

    HDF5 shares its state between the handles of one file. If strings are read through one that is then closed, the
    others crash, and they may be the user's. Through a memory map it is, to HDF5, another file.
    """
    with Path(path).open("rb") as stream:
        image = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)  # unmapped once nothing refers to it
    with netCDF4.Dataset(path) if image[:3] == b"CDF" else netCDF4.Dataset("image", memory=image) as file:
        yield file


def _local_source(path: str, group: str, unfilled: set[str], name: Any, variable: xr.Variable) -> Source:
    chunks = _chunks(variable.shape, variable.dtype, variable.attrs, variable.encoding.get("chunksizes"))
    source = NetCDFSource(path, f"{group}/{name}", variable.shape, variable.dtype, chunks)
    source.unfilled = name in unfilled
    source.excess_bytes = overhang_bytes(variable.shape, variable.encoding.get("chunksizes"), variable.dtype)
    return source


def _open_remote(place: Place, reading: Reading) -> xr.Dataset:
    """The netCDF4 library reads only local files; h5netcdf reads ranges of a remote one."""
    files = place.files
    if files.cat_file(place.path, start=0, end=3)[:3] == b"CDF":
        # SciPy's reader takes in the whole file anyway, and cannot be sent to a worker.
        what = f"Reading the remote NetCDF-3 file {shown(place.path)}"
        require_memory(3 * files.size(place.path), what, "Copy it to a disk, or convert it to NetCDF-4 or Zarr")
        with files.open(place.path) as stream:
            raw = xr.load_dataset(stream, engine="scipy", decode_cf=False)
    else:
        stream = RemoteStream.at(place)
        raw = _with_labels(xr.backends.H5NetCDFStore.open(stream, group=place.inner or None), place)

    def source_of(name: Any, variable: xr.Variable) -> Source:
        chunks = _chunks(variable.shape, variable.dtype, variable.attrs, variable.encoding.get("chunksizes"))
        return VariableSource(variable, chunks, place.path, place, f"{place.inner}/{name}")

    return decode_dataset(raw, source_of, reading, lambda _, dtype: netcdf_fill(dtype))


@atexit.register
def _close_remote() -> None:
    """HDF5 closes what is left after Python has ended, and crashes on a file that is read through Python."""
    if h5py := sys.modules.get("h5py"):
        for file in map(h5py.File, h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)):
            if file and file.driver == "fileobj":
                file.close()
