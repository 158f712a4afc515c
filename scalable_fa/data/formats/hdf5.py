"""Data sets in HDF5 files, NWB among them."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr
import zarr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.absence import touching
from scalable_fa.data.formats.anndata import is_anndata, open_anndata, stored_matrix
from scalable_fa.data.formats.cell_files import is_cell_ranger, is_loom, open_cell_ranger, open_loom
from scalable_fa.data.formats.datasets import numbered_dataset
from scalable_fa.data.formats.decoding import PACKING, VALIDITY, decoded
from scalable_fa.data.formats.hdf5_storage import check_sources, describe_unwritten, own_fill, unwritten
from scalable_fa.data.formats.hdf5_stream import RemoteStream
from scalable_fa.data.formats.nwb import in_stated_unit
from scalable_fa.data.formats.sliced import corrupt
from scalable_fa.data.formats.source import Source, fused_chunks, overhang_bytes, require
from scalable_fa.data.formats.zarr.arrays import ZarrSource
from scalable_fa.data.locations import Place, filesystem
from scalable_fa.data.network import is_local
from scalable_fa.data.reading import Reading
from scalable_fa.data.versions import local
from scalable_fa.engine.matrix import Box
from scalable_fa.engine.system.locks import check_not_held

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nwb")


class NotHDF5Error(ValueError):
    """A file is damaged, or of another format."""


@contextmanager
def _opened(place: Place) -> Iterator[Any]:
    h5py = require("h5py", "hdf5", "Reading HDF5, NWB and .h5ad files")
    with ExitStack() as stack:
        target: Any = place.path
        if not is_local(place.files):
            target = stack.enter_context(RemoteStream.at(place))
        try:
            file = stack.enter_context(h5py.File(target, "r"))
        except FileNotFoundError:
            raise FileNotFoundError(
                f"The file {shown(place.path)} is gone, or not on this machine. On a cluster, every worker must see it."
            ) from None
        except OSError as error:
            check_not_held(place.path)
            if error.errno:  # the system's refusal, and no fault of the file's
                raise
            raise NotHDF5Error(f"Cannot open {shown(place.path)} as an HDF5 file ({error}).") from None
        yield file


class HDF5Source(Source):
    """The stored values of a data set. Its file is open only while a box is read, unless the user holds it open."""

    def __init__(self, dataset: Any, place: Place | None = None) -> None:
        self.held = dataset if place is None else None
        self.place = place or Place(*filesystem(Path(dataset.file.filename).absolute()))
        self.name = dataset.name
        if self.name and dataset.file.get(self.name) != dataset:  # a soft link's name, in the file that it led from
            self.name = dataset.file[dataset.ref].name
        self.is_virtual = dataset.is_virtual
        self.shape = dataset.shape
        self.dtype = dataset.dtype
        self.chunks = fused_chunks(self.shape, dataset.chunks, self.dtype) if dataset.chunks else None
        self.excess_bytes = overhang_bytes(self.shape, dataset.chunks, self.dtype)
        self.on_disk = place is not None or dataset.file.driver not in ("core", "fileobj")
        self.linked = _linked_files(dataset) if self.on_disk and is_local(self.place.files) else []
        # An external link leads to another file, and `name` is the data set's name there.
        self.holder = local(self.linked[0]) if self.linked else self.place

    def places(self) -> list[Place]:
        return [self.place, *map(local, self.linked)] if self.on_disk else []

    def settings(self) -> Any:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"held": None}  # another process opens the file for itself

    def read(self, box: Box) -> Array:
        with self._dataset() as dataset:
            return self._from(dataset, box)

    def absent(self, boxes: Sequence[Box] | None = None) -> list[Box]:
        with self._dataset() as dataset:
            return touching(unwritten(dataset), boxes)

    def describe_absent(self, absent: Sequence[Box]) -> str:
        return describe_unwritten(absent, self.name, shown(self.holder.path))

    def check_metadata(self) -> None:
        if self.is_virtual:
            with self._dataset() as dataset:
                check_sources(dataset, shown(self.holder.path))

    @contextmanager
    def _dataset(self) -> Iterator[Any]:
        if self.held is None:
            with _opened(self.holder) as file:
                yield file[self.name]
        elif self.held:
            yield self.held
        else:
            raise ValueError(f"The file {shown(self.place.path)} was closed before it was read. Keep it open.")

    def _from(self, dataset: Any, box: Box) -> Array:
        try:
            return dataset[box]
        except OSError as error:
            if "plugin" in str(error) or "not registered" in str(error):
                raise ValueError(
                    f"{shown(self.place.path)} is compressed by a filter that h5py lacks. Import hdf5plugin first."
                ) from error
            raise corrupt(self.place.path, box, error) from error


def _linked_files(dataset: Any) -> list[str]:
    """The files that may hold a data set's values: its own, to which a link may have led, and those that it maps."""
    own = Path(dataset.file.filename).absolute()
    names = [item.file_name for item in dataset.virtual_sources()] if dataset.is_virtual else []
    names += [name for name, _, _ in dataset.external or ()]
    candidates = [own, *(folder / name for name in names for folder in (own.parent, Path.cwd()))]
    return [str(path) for path in dict.fromkeys(candidates) if path.is_file()]


def hdf5_source(dataset: Any, reading: Reading, place: Place | None = None, group: Any = None) -> Source:
    """A data set, read as its attributes say. A fill value other than 0 marks what was never written.

    `group` is the one through which it was found, if that may not be its parent, as with a link.
    """
    attrs = {name: dataset.attrs[name] for name in (*PACKING, *VALIDITY) if name in dataset.attrs}
    source = decoded(HDF5Source(dataset, place), attrs, reading, own_fill(dataset))
    return in_stated_unit(source, dataset, dataset.parent if group is None else group) if dataset.name else source


def open_hdf5(place: Place, reading: Reading) -> xr.Dataset | Source:
    """The data set at `place.inner`; of a group, the variables that are named, or else its `data`, as in NWB."""
    h5py = require("h5py", "hdf5", "Reading HDF5 and NWB files")
    with _opened(place) as file:

        def source_at(path: str) -> Source | None:
            node = _followed(file, path, place)
            if not isinstance(node, h5py.Dataset):
                return None
            return hdf5_source(node, reading, place, file[posixpath.dirname(path)])

        path = f"/{place.inner.strip('/')}"
        is_group = isinstance(_followed(file, path, place), h5py.Group)
        if is_group and reading.variables:
            found = {name: source_at(posixpath.join(path, name)) for name in reading.variables}
            if None not in found.values():
                return numbered_dataset(found)
        elif (source := source_at(posixpath.join(path, "data") if is_group else path)) is not None:
            return source
        raise ValueError(
            f"Add the name of a data set to the path {shown(place.path)}, after a slash. "
            f"Its largest are: {listing(_largest(file, h5py))}."
        )


def _followed(file: Any, path: str, place: Place) -> Any:
    """The group or data set at a path, or None. A link to another file is followed, or else refused."""
    node = file
    for name in filter(None, path.split("/")):
        if not hasattr(node, "get"):
            return None
        target = getattr(node.get(name, getlink=True), "filename", None)
        node = None if target and not is_local(place.files) else node.get(name)
        if target and node is None:
            raise ValueError(
                f"{name!r} in {shown(place.path)} is a link into {shown(target)}, which cannot be opened from there. "
                "Put both files in one local folder, or give the path of that one."
            )
    return node


def _largest(file: Any, h5py: Any) -> list[str]:
    names: list[str] = []
    file.visit(names.append)
    sizes = {name: file[name].size or 0 for name in names if isinstance(file[name], h5py.Dataset)}
    return sorted(sizes, key=sizes.__getitem__, reverse=True)


def backed_matrix(matrix: Any) -> Source:
    """The sparse matrix of a backed AnnData, read by our own reader, which checks it."""
    group = matrix.group
    if isinstance(group, zarr.Group):
        return stored_matrix(group, str(group.store_path), ZarrSource)
    return stored_matrix(group, group.file.filename, HDF5Source)


def open_h5ad(place: Place, reading: Reading) -> xr.Dataset:
    """An AnnData file."""
    with _opened(place) as file:
        return open_anndata(file, place.path, reading, partial(HDF5Source, place=place), place.inner)


def open_cells(place: Place, reading: Reading) -> xr.Dataset | None:
    """A file of Cell Ranger's, a loom file or an AnnData, whatever its suffix; or None for any other HDF5 file."""
    source_of = partial(HDF5Source, place=place)
    with _opened(place) as file:
        if is_loom(file):
            return open_loom(file, place, reading, source_of)
        if is_cell_ranger(file, place.inner):
            return open_cell_ranger(file, place, reading, source_of)
        if not place.inner and is_anndata(file):
            return open_anndata(file, place.path, reading, source_of)
    return None


def open_loom_file(place: Place, reading: Reading) -> xr.Dataset:
    """A file that is named as a loom file."""
    if (cells := open_cells(place, reading)) is None:
        raise ValueError(f"{shown(place.path)} is not a loom file: it lacks matrix, row_attrs or col_attrs.")
    return cells
