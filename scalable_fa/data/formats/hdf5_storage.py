"""Which values of an HDF5 data set are really stored: its written chunks, or what a virtual data set maps."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from scalable_fa.algebra.notes import listing
from scalable_fa.data.formats.absence import Cover, check_absent_fit, overlap
from scalable_fa.engine.budget.sizes import chunk_counts
from scalable_fa.engine.matrix import Box
from scalable_fa.engine.system.doubts import doubt
from scalable_fa.engine.system.settings import setting


def own_fill(dataset: Any) -> Any:
    """The fill value that marks a data set's gaps, or None. HDF5's default, 0, marks none."""
    of_netcdf_bytes = dataset.dtype.itemsize == 1 and "_Netcdf4Coordinates" in dataset.attrs
    return (dataset.fillvalue or None) if dataset.dtype.kind in "iuf" and not of_netcdf_bytes else None


def unwritten(dataset: Any) -> list[Box]:
    """The boxes of a data set for which nothing is stored, and which read as its fill value."""
    if not dataset.size or dataset.external:
        return []
    if dataset.is_virtual:
        return _unmapped(dataset)
    if dataset.chunks is None:
        return [] if dataset.id.get_storage_size() else [_whole(dataset)]
    counts = chunk_counts(dataset.shape, dataset.chunks, dataset.name)
    lacking = math.prod(counts) - dataset.id.get_num_chunks()
    if lacking <= 0:
        return []
    check_absent_fit(lacking, dataset.name)
    offsets: set[tuple[int, ...]] = set()
    dataset.id.chunk_iter(lambda chunk: offsets.add(chunk.chunk_offset))
    corners = (
        tuple(at * step for at, step in zip(place, dataset.chunks, strict=True)) for place in np.ndindex(*counts)
    )
    return [
        tuple(slice(at, at + step) for at, step in zip(corner, dataset.chunks, strict=True))
        for corner in corners
        if corner not in offsets
    ]


def describe_unwritten(absent: Sequence[Box], name: str, path: str) -> str:
    """Some of the boxes that `unwritten` gave, for a message."""
    first = ", ".join(f"{side.start}:{side.stop}" for side in absent[0])
    return f"{len(absent)} chunk(s) of {name!r} in {path} are absent, as they were never written (such as [{first}])"


def check_sources(dataset: Any, path: str) -> None:
    """Raise a doubt if a virtual data set maps others that cannot be found, and that would not read as gaps."""
    if not dataset.is_virtual or own_fill(dataset) is not None or setting("allow_absent_chunks"):
        return
    if lost := [f"{item.file_name}/{item.dset_name.lstrip('/')}" for item, found in _sources(dataset) if found is None]:
        doubt(
            "absent_chunks",
            f"The virtual data set {dataset.name!r} in {path} maps {listing(lost)}, which is absent and would read as "
            "0. Put it back, in the folder of that file.",
        )


def _whole(dataset: Any) -> Box:
    return tuple(slice(0, size) for size in dataset.shape)


def _sources(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """Each mapping of a virtual data set that names one file, with its open data set or None."""
    folder = Path(dataset.file.filename).absolute().parent
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(folder)).split(os.pathsep)
    starts = [*filter(None, prefixes), str(folder), ""]
    for item in dataset.virtual_sources():
        if "%b" in item.file_name + item.dset_name:
            continue
        name = Path(item.file_name)
        # HDF5 looks in these places, and for an absolute path that is gone, by the file's name alone.
        paths = [Path(start, end) for end in (name, Path(name.name)) for start in starts]
        found = next((path for path in paths if path.is_file()), None)
        with ExitStack() as stack:
            if item.file_name == "." or (found and found.samefile(dataset.file.filename)):
                yield item, dataset.file.get(item.dset_name)
            else:
                yield item, found and stack.enter_context(type(dataset.file)(found, "r")).get(item.dset_name)


def _bounds(space: Any, dataset: Any) -> Box:
    """The box round a selection. One without an end, or of a source whose extent is not stored, takes in everything."""
    try:
        first, last = space.get_select_bounds()
    except (RuntimeError, ValueError, TypeError):
        return _whole(dataset)
    if len(first) != dataset.ndim or not space.shape:
        return _whole(dataset)
    return tuple(slice(start, end + 1) for start, end in zip(first, last, strict=True))


def _unmapped(dataset: Any) -> list[Box]:
    """What no source is mapped to, and the unwritten chunks of the sources that are mapped box to box."""
    cover = Cover(dataset.shape, [_bounds(item.vspace, dataset) for item in dataset.virtual_sources()])
    absent = [cover.box(cell.tolist()) for cell in np.argwhere(~cover.covered)]
    for item, source in _sources(dataset):
        if source is None or source.is_virtual:
            continue
        here = _bounds(item.vspace, dataset)
        there = _bounds(item.src_space, source)
        # A source may be one step of a stack.
        lead = max(dataset.ndim - source.ndim, 0)
        if [side.stop - side.start for side in here[lead:]] != [side.stop - side.start for side in there]:
            continue
        shifts = [ours.start - theirs.start for ours, theirs in zip(here[lead:], there, strict=True)]
        for box in filter(None, (overlap(box, there) for box in unwritten(source))):
            moved = (slice(side.start + shift, side.stop + shift) for side, shift in zip(box, shifts, strict=True))
            absent.append((*here[:lead], *moved))
    return absent
