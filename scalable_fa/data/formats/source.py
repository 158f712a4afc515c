"""`Source`: what every format's reader offers, and the way from one to a Dask array and back."""

from __future__ import annotations

import importlib
import math
import uuid
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask.array.core import normalize_chunks

from scalable_fa.algebra.types import Array
from scalable_fa.data.locations import Place
from scalable_fa.data.network import is_local, retrying
from scalable_fa.data.versions import Version, version_of
from scalable_fa.engine.budget.sizes import CHUNK_READ_BYTES, OBJECT_BYTES, check_fits, check_lengths, chunk_counts
from scalable_fa.engine.chunks import dense, is_sparse
from scalable_fa.engine.matrix import Box, Chunks

CHUNK_BYTES = 2**24  # of the chunks given to an array that has none, or only small ones

_SOURCES: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()


class UnfinishedFileError(ValueError):
    """A file lacks its end, as it does while it is being written."""


class Source:
    """An array that is read a box at a time. A format sets the attributes and writes `read`.

    Attributes
    ----------
    chunks : the boxes that are cheap to read, in Dask's form; None if any box is
    in_memory : whether reading costs nothing
    cheap : whether reading a chunk again costs less than writing it to scratch
    nnz : the stored entries, if reads give sparse arrays and the number is known
    excess_bytes : the most that a read decodes at once and then discards
    restarts : the rows from which reading is cheap, if other chunks are cheap only straight after the one before
    remote : what to call it, if it is read over a network. Many reads are then kept in flight, and failed ones retried.
    opened_with : the `KeptReading` of a bare array that `open_data` gave
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Chunks | None = None
    in_memory: bool = False
    cheap: bool = False
    nnz: int | None = None
    excess_bytes: int = 0
    restarts: np.ndarray | None = None
    remote: str | None = None
    opened_with: Any = None

    def read(self, box: Box) -> Any:
        """The values in a box that is not empty: an array with NaN for gaps, or a SciPy sparse one."""
        raise NotImplementedError

    def inner(self) -> Sequence[Source]:
        """The sources that this one reads its values from."""
        return ()

    def places(self) -> list[Place]:
        """The files, or the folder of chunks, that this source reads itself."""
        return []

    def settings(self) -> Any:
        """Whatever decides the values beside the bytes of the files: a variable's name, its decoding, a selection."""
        return None

    def versions(self, boxes: Sequence[Box] | None = None) -> Iterator[Version]:
        """The present version of each file that holds the array, or that holds `boxes`."""
        yield from map(version_of, self.places())
        for source in self.inner():
            yield from source.versions()

    def appended_to(self) -> set[str]:
        """The paths of the files that had to be written again to add rows after this array's last."""
        return {path for source in self.inner() for path in source.appended_to()}

    def absent(self, boxes: Sequence[Box] | None = None) -> list[Box]:
        """The chunks that are not stored, and so read as a fill value: all of them, or those that touch `boxes`."""
        return []

    def describe_absent(self, absent: Sequence[Box]) -> str:
        """Some of the chunks that `absent` gave, for a message."""
        raise NotImplementedError

    def check_metadata(self) -> None:
        """Raise a doubt if the metadata can be read in two ways, or tells of values that are lost."""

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
    check_lengths(shape, "the input")
    sizes = [max(1, min(step, size)) for step, size in zip(stored or (1, *shape[1:]), shape, strict=True)]
    for axis in reversed(range(len(shape))):
        room = max(1, CHUNK_BYTES // (math.prod(sizes) * dtype.itemsize))
        sizes[axis] = max(1, min(sizes[axis] * room, shape[axis]))
    chunk_counts(shape, sizes, "the input")
    return normalize_chunks(tuple(sizes), shape)


def overhang_bytes(shape: tuple[int, ...], stored: Sequence[int] | None, dtype: np.dtype) -> int:
    """How much more a stored chunk decodes to than it holds of the array, where it is larger than the array."""
    return (math.prod(stored) - math.prod(map(min, stored, shape))) * dtype.itemsize if stored else 0


def check_loadable(shape: tuple[int, ...], stored: Sequence[int] | None, dtype: Any, what: str) -> None:
    """Refuse an array that is read whole, as a coordinate is, if it or its `stored` chunk is beyond the budget."""
    check_lengths(shape, what)
    chunks = math.prod(chunk_counts(shape, stored or shape, what))
    entries = max(math.prod(shape), math.prod(stored or ()))
    size = entries * (np.dtype(dtype).itemsize or OBJECT_BYTES) + chunks * CHUNK_READ_BYTES
    check_fits(size, f"Reading {what}, of shape {tuple(shape)} in {chunks:,} chunk(s),", "Check its shape and chunks")


def lazily(source: Source) -> da.Array:
    """A source as a Dask array of dense chunks. `source_of` leads back from it."""
    chunks = source.chunks or fused_chunks(source.shape, None, source.dtype)
    meta = np.empty((0,) * source.ndim, source.dtype)
    array = da.from_array(source, chunks, name=f"array-{uuid.uuid4().hex}", getitem=read_dense, meta=meta)
    _SOURCES[array.name] = source
    return array


def as_lazy(array: Source | da.Array) -> da.Array:
    """A source as `lazily` gives it, and a Dask array as it is."""
    return lazily(array) if isinstance(array, Source) else array


def read_dense(source: Source, box: Box) -> np.ndarray:
    """One chunk of `lazily`'s array."""
    values = source[box]
    return dense(values, source.dtype) if is_sparse(values) else values


def nested(source: Source) -> Iterator[Source]:
    """A source, and every one that it reads through."""
    yield source
    for inner in source.inner():
        yield from nested(inner)


def source_of(array: da.Array) -> Source | None:
    """The source of an array that `lazily` made, if nothing has been done to it since."""
    return _SOURCES.get(array.name)


def check_regular(place: Place) -> None:
    """Refuse a pipe, a socket or a device, on which a read could wait for ever or never end."""
    path = Path(place.path)
    if is_local(place.files) and path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(
            f"{place} is a pipe, a socket or a device, and an input must be read more than once. Save its content to "
            "a file, and give that."
        )


def require(module: str, extra: str, what: str) -> Any:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"{what} needs {module}. Install scalable-fa's {extra} extra.") from None


class NonNumericError(TypeError, ValueError):
    """Values that are not real numbers. scikit-learn expects one base class for some, and the other for others."""

    def __init__(self, message: str, columns: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.columns = columns  # of a table, as far as they are known


def check_real(dtype: Any, what: str) -> None:
    """Refuse a type that does not hold real numbers."""
    if dtype.kind == "c":
        raise NonNumericError(
            f"Complex data not supported: {what} is complex. Pass its real and imaginary parts as features."
        )
    if dtype.kind not in "biuf":
        kind = "text" if dtype.kind in "OSUT" else "not real numbers"
        raise NonNumericError(f"The values of {what} are {kind} ({dtype}). Convert them to numbers, or leave them out.")


def from_objects(values: Array, what: str) -> Array:
    """Python numbers as floats, with NaN for whatever pandas counts as missing."""
    if any(isinstance(value, str | bytes) for value in values.flat):
        check_real(values.dtype, what)
    try:
        return np.where(pd.isna(values) | np.ma.getmaskarray(values), np.nan, values).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise NonNumericError(f"The values of {what} are not all real numbers: {error}.") from None
