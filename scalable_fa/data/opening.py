"""Paths, globs and URLs as lazy arrays."""

from __future__ import annotations

import atexit
import glob
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import fsspec
import numpy as np
import xarray as xr
import zarr
from dask.array.core import normalize_chunks

from scalable_fa.data.conventions import check_variables, choose_variables, listing, with_time_steps
from scalable_fa.data.stored import ZarrSource
from scalable_fa.engine.budget import require_memory
from scalable_fa.engine.tiles import Mosaic, RawFile

CHUNK_BYTES = 2**24
PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value")
NETCDF_FILL = 9.969209968386869e36  # what an unwritten float holds


def shown(path: object) -> str:
    """A path or URL without any password or signature in it."""
    text = str(path)
    return re.sub(r"\?\S*=.*", "", re.sub(r"://[^/]*@", "://", text)) if "://" in text else text


def filesystem(path: str | os.PathLike[str], storage_options: dict[str, Any] | None = None) -> tuple[Any, str]:
    if re.match(r"s3a?://[^/]*[:@]", str(path)) and "://arn:" not in str(path):
        raise ValueError("An s3:// URL cannot hold keys. Give them in AWS_* variables or storage_options.")
    try:
        files, target = fsspec.core.url_to_fs(os.fspath(path), **(storage_options or {}))
    except ImportError as error:
        raise ValueError(f"Cannot reach {shown(path)}: {error}. For s3://, install scalable-fa's s3 extra.") from None
    if "s3" in files.protocol:
        _check_access(files, target, path)
    return files, target


def _check_access(files: Any, target: str, path: object) -> None:
    """S3 says only "Forbidden", and its longer answers can quote the key."""
    from botocore import exceptions

    try:
        files.exists(f"{target.rstrip('/')}/zarr.json")
    except (PermissionError, exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise PermissionError(
            f"No access to {shown(path)}: the credentials are missing, wrong, or may not read and list it. "
            "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or storage_options."
        ) from None
    except exceptions.ConnectionError:
        raise ConnectionError(
            f"The object store of {shown(path)} does not answer. Check the network and AWS_ENDPOINT_URL."
        ) from None
    except exceptions.ParamValidationError:
        raise ValueError(f"{shown(path)} does not begin with a valid bucket name.") from None


def is_local(files: Any) -> bool:
    return "local" in files.protocol


def zarr_store(files: Any, path: str, read_only: bool = False) -> Any:
    if is_local(files):
        return zarr.storage.LocalStore(path, read_only=read_only)
    return zarr.storage.FsspecStore.from_mapper(files.get_mapper(path), read_only=read_only)


def is_zarr(files: Any, path: str) -> bool:
    return any(files.exists(f"{path}/{name}") for name in ("zarr.json", ".zarray", ".zgroup"))


def open_data(
    path: str | os.PathLike[str],
    variables: str | Sequence[str] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> xr.Dataset | da.Array:
    """Open data lazily.

    Parameters
    ----------
    path
        A path, glob or fsspec URL of Zarr stores, NetCDF files or `.npy` files. The files of a glob are joined
        by their coordinates or, where they are bare arrays, by rows in the natural order of their names.
    variables
        The variables to keep. By default all but bounds and grid mappings.
    storage_options
        Passed to fsspec, and never saved or logged.

    Returns
    -------
    A CF-decoded `xarray.Dataset`, or a Dask array for a bare Zarr array or `.npy` files.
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


def members(files: Any, target: str) -> list[str]:
    """What is at a path, or matches a glob."""
    files.invalidate_cache()
    if files.exists(target):
        return [target]
    return sorted(files.glob(target), key=natural_order) if glob.has_magic(target) else []


def natural_order(name: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", name))]


def open_one(files: Any, path: str, wanted: list[str]) -> Any:
    """One store or file: a Dataset, or a bare array."""
    if is_zarr(files, path):
        opened = _open_zarr(zarr_store(files, path, read_only=True), path, wanted)
        return _within_group(files, path, opened) if isinstance(opened, zarr.Array) else opened
    if files.isdir(path):
        raise ValueError(
            f"The folder {shown(path)} is not a Zarr store, or not a finished one. For the files in it, use a glob."
        )
    if path.endswith(".npy"):
        return _open_npy(files, path)
    try:
        dataset = _decoded(partial(xr.decode_cf, _open_netcdf(files, path)))
    except (OSError, ValueError) as error:
        if isinstance(error, PermissionError):
            raise
        raise ValueError(
            f"Cannot open {shown(path)} as a NetCDF file ({error}). Inputs are Zarr stores, NetCDF files "
            "and .npy files."
        ) from None
    if not dataset.data_vars and is_local(files):
        with xr.backends.NetCDF4DataStore.open(path) as root:
            _refuse_groups(path, list(root.ds.groups), "Open one with xarray.open_dataset(path, group=...)")
    return dataset.assign({name: chunked(item.variable) for name, item in dataset.data_vars.items()})


def _refuse_groups(path: str, groups: list[str], remedy: str) -> None:
    if groups:
        raise ValueError(f"{shown(path)} has no variables, only the groups {listing(sorted(groups))}. {remedy}.")


def _decoded(decode: Callable[..., xr.Dataset]) -> xr.Dataset:
    """Times that have no place in a calendar, such as "months since", stay numbers."""
    with warnings.catch_warnings():
        # Neither is a fault: a year 1 is often written "1-1-1", and every fill value is a gap.
        warnings.filterwarnings("ignore", "Ambiguous reference date|variable .* has multiple fill values")
        try:
            return decode()
        except (ValueError, OverflowError) as error:
            if isinstance(error, ValueError) and "unable to decode time" not in str(error):
                raise
            return decode(decode_times=False)


def _open_netcdf(files: Any, path: str) -> xr.Dataset:
    """Undecoded, with the fill value that NetCDF uses where a file names none."""
    local = is_local(files)
    raw = xr.open_dataset(path, engine="netcdf4", cache=False, decode_cf=False) if local else _open_remote(files, path)
    for item in raw.data_vars.values():
        if item.dtype.kind == "f":
            item.attrs.setdefault("_FillValue", item.dtype.type(NETCDF_FILL))
    return raw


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


def _open_zarr(store: Any, path: str, wanted: list[str]) -> Any:
    try:
        node = zarr.open(store, mode="r")
        if isinstance(node, zarr.Array):
            return node
        # Consolidated metadata goes stale when a store grows, so it is only for stores that cannot be listed.
        arrays = dict(zarr.open_group(store, mode="r", use_consolidated=False).arrays())
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The metadata of the Zarr store {shown(path)} is damaged ({error}).") from None
    if not arrays:
        _refuse_groups(path, list(node.group_keys()), "Add one of them to the path")
    unnamed = [name for name, array in arrays.items() if array.ndim and not _has_dimension_names(array)]
    if not unnamed or (wanted and set(wanted) <= set(arrays) - set(unnamed)):
        if unnamed or any(map(_fills_with_zero, arrays.values())):
            named = _NamedArrays.open_group(store, mode="r", consolidated=False)
            group = _decoded(partial(xr.open_dataset, named, engine="store", chunks={}))
        else:
            group = _decoded(partial(xr.open_zarr, store, consolidated=False if arrays else None))
        # Zarr lists arrays as their metadata arrives, which would order the features anew at every opening.
        return xr.Dataset({name: group[name] for name in sorted(group.data_vars, key=str)}, group.coords, group.attrs)
    # A group made with Zarr alone: its first axis is the samples.
    if unknown := set(wanted) - set(arrays):
        raise ValueError(f"There is no variable {min(unknown)!r}. The variables are: {', '.join(sorted(arrays))}.")
    chosen = wanted or sorted(name for name in unnamed if arrays[name].ndim == 2)
    if not wanted and len(chosen) != 1:
        raise ValueError(
            f"The arrays of {shown(path)} have no dimension names. Choose among: {', '.join(sorted(arrays))} (--var)."
        )
    labelled = {
        name: (
            ["sample", *(f"{name}_{axis}" for axis in range(1, arrays[name].ndim))],
            _lazy(arrays[name]),
            _packing(arrays[name]),
        )
        for name in chosen
    }
    return xr.decode_cf(xr.Dataset(labelled))


def _within_group(files: Any, path: str, array: zarr.Array) -> zarr.Array | xr.Dataset:
    """A variable that was named by its own path, decoded and labelled as it is in its group."""
    parent, _, name = path.rpartition("/")
    if not (_has_dimension_names(array) or _packing(array)) or not is_zarr(files, parent):
        return array
    group = _open_zarr(zarr_store(files, parent, read_only=True), parent, [name])
    return choose_variables(group, [name]) if name in group.data_vars else array


def _packing(array: zarr.Array) -> dict[str, Any]:
    return {key: array.attrs[key] for key in PACKING if isinstance(array.attrs.get(key), int | float)}


def _fills_with_zero(array: zarr.Array) -> bool:
    return array.metadata.zarr_format == 2 and array.dtype.kind in "biuf" and array.fill_value == 0


class _NamedArrays(xr.backends.ZarrStore):
    """The arrays of a group that have dimension names. Zarr 2's default fill value, 0, does not mark a gap."""

    __slots__ = ()

    def get_variables(self) -> dict[str, xr.Variable]:
        variables = {}
        for name, array in self.arrays():
            if not array.ndim or _has_dimension_names(array):
                variables[name] = self.open_store_variable(name)
                if _fills_with_zero(array):
                    variables[name].attrs.pop("_FillValue", None)
        return variables


def _has_dimension_names(array: zarr.Array) -> bool:
    return bool(getattr(array.metadata, "dimension_names", None) or "_ARRAY_DIMENSIONS" in array.attrs)


def _lazy(source: Any) -> da.Array:
    if isinstance(source, zarr.Array):
        chunks = ZarrSource(source).chunks if source.dtype.kind in "biuf" else source.chunks
    else:
        chunks = normalize_chunks(("auto", *source.shape[1:]), source.shape, CHUNK_BYTES, source.dtype)
    return da.from_array(source, chunks, name=False, fancy=False, meta=np.empty((0,) * len(source.shape), source.dtype))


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
            return RawFile.behind(np.lib.format.open_memmap(path, mode="r"))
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
        return _lazy(first) if len(items) == 1 else da.concatenate([_lazy(item) for item in items])
    edges: list[Any] = [np.cumsum([0, *(item.shape[0] for item in items)]), *([0, size] for size in first.shape[1:])]
    positions = [(index, *(0,) * (len(first.shape) - 1)) for index in range(len(items))]
    dtype = np.result_type(*(item.dtype for item in items))
    return _lazy(Mosaic((int(edges[0][-1]), *first.shape[1:]), dtype, edges, positions, items))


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
        pieces = [dataset[name].size for dataset in opened.values() if name in dataset]
        if whole.size not in (sum(pieces), max(pieces)):
            raise ValueError(f"The files disagree: together they do not cover one grid of {name!r} exactly once.")
    return joined
