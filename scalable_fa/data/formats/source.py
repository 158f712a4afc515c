"""`Source`: what every format's reader offers, and the way from one to a Dask array and back."""

from __future__ import annotations

import importlib
import math
import uuid
import weakref
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from scalable_fa.data.network import retrying
from scalable_fa.engine.chunks import dense, is_sparse
from scalable_fa.engine.matrix import Box, Chunks

CHUNK_BYTES = 2**24  # of the chunks given to an array that has none, or only small ones
CHECKSUMMED_TO = 2**28  # bytes on a local disk, which take a fraction of a second

_SOURCES: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()


class Source:
    """An array that is read a box at a time. A format sets the attributes and writes `read`.

    Attributes
    ----------
    chunks : the boxes that are cheap to read, in Dask's form; None if any box is
    in_memory : whether reading costs nothing
    nnz : the stored entries, if reads give sparse arrays and the number is known
    excess_bytes : the most that a read decodes at once and then discards
    restarts : the rows from which reading is cheap, if other chunks are cheap only straight after the one before
    remote : what to call it, if it is read over a network. Many reads are then kept in flight, and failed ones retried.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Chunks | None = None
    in_memory: bool = False
    nnz: int | None = None
    excess_bytes: int = 0
    restarts: np.ndarray | None = None
    remote: str | None = None

    def read(self, box: Box) -> Any:
        """The values in a box that is not empty: an array with NaN for gaps, or a SciPy sparse one."""
        raise NotImplementedError

    def fingerprint(self) -> list[Any] | None:
        """Evidence from the stored bytes that this is the array seen before, or None. It is a stored format."""
        return None

    def absent(self, boxes: Sequence[Box] | None = None) -> list[Box]:
        """The chunks that are not stored, and so read as a fill value: all of them, or those that touch `boxes`."""
        return []

    def describe_absent(self, absent: Sequence[Box]) -> str:
        """Some of the chunks that `absent` gave, for a message."""
        raise NotImplementedError

    def doubts(self) -> list[str]:
        """Warnings about metadata that can be read in two ways."""
        return []

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        """Index by slices and integers, as Dask does, through the box that holds them."""
        index = (*index, *(slice(None),) * (self.ndim - len(index)))
        spans = [range(size)[side] for side, size in zip(index, self.shape, strict=True)]
        box = tuple(_bounds(span) for span in spans)
        if all(side.stop > side.start for side in box):
            values = retrying(partial(self.read, box), self.remote) if self.remote else self.read(box)
        else:
            values = np.empty([side.stop - side.start for side in box], self.dtype)
        within = tuple(0 if isinstance(span, int) else slice(None, None, span.step) for span in spans)
        return values if all(side == slice(None, None, 1) for side in within) else values[within]


def _bounds(span: int | range) -> slice:
    if isinstance(span, int):
        return slice(span, span + 1)
    return slice(min(span[0], span[-1]), max(span[0], span[-1]) + 1) if span else slice(0, 0)


def fused_chunks(shape: tuple[int, ...], stored: Sequence[int] | None, dtype: np.dtype) -> Chunks:
    """Chunks of about `CHUNK_BYTES` that are made of whole `stored` ones; or, without those, of whole rows."""
    sizes = [max(1, min(step, size)) for step, size in zip(stored or (1, *shape[1:]), shape, strict=True)]
    for axis in reversed(range(len(shape))):
        room = max(1, CHUNK_BYTES // (math.prod(sizes) * dtype.itemsize))
        sizes[axis] = max(1, min(sizes[axis] * room, shape[axis]))
    return normalize_chunks(tuple(sizes), shape)


def lazily(source: Source) -> da.Array:
    """A source as a Dask array of dense chunks. `source_of` leads back from it."""
    chunks = source.chunks or fused_chunks(source.shape, None, source.dtype)
    meta = np.empty((0,) * source.ndim, source.dtype)
    array = da.from_array(source, chunks, name=f"array-{uuid.uuid4().hex}", getitem=read_dense, meta=meta)
    _SOURCES[array.name] = source
    return array


def read_dense(source: Source, box: Box) -> np.ndarray:
    """One chunk of `lazily`'s array."""
    values = source[box]
    return dense(values, source.dtype) if is_sparse(values) else values


def source_of(array: da.Array) -> Source | None:
    """The source of an array that `lazily` made, if nothing has been done to it since."""
    return _SOURCES.get(array.name)


def file_evidence(files: Sequence[Path]) -> list[Any] | None:
    """Checksums of local files, or None if they are too large to read for that."""
    sizes = [path.stat().st_size if path.exists() else None for path in files]
    if sum(filter(None, sizes)) > CHECKSUMMED_TO:
        return None
    return [size and checksum(path.open("rb")) for path, size in zip(files, sizes, strict=True)]


def checksum(stream: Any) -> int:
    """The CRC-32 of an open file, which is then closed."""
    total = 0
    with stream:
        while block := stream.read(2**22):
            total = zlib.crc32(block, total)
    return total


def modification_times(files: Sequence[Path]) -> list[Any]:
    """The last resort as evidence, because a copy of the input changes them."""
    return [int(path.stat().st_mtime) for path in files if path.exists()]


def require(module: str, extra: str, what: str) -> Any:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"{what} needs {module}. Install scalable-fa's {extra} extra.") from None
