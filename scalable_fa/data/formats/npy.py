"""`.npy` files and memory maps."""

from __future__ import annotations

import io
import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.decoding import decoded
from scalable_fa.data.formats.source import Source
from scalable_fa.data.locations import Place
from scalable_fa.data.network import is_local
from scalable_fa.data.reading import Reading
from scalable_fa.data.versions import local
from scalable_fa.engine.chunks import assemble
from scalable_fa.engine.matrix import Box

COLUMNS_AT_ONCE = 16


class MappedFile(Source):
    """An uncompressed array in a local file. Each read maps it afresh, so its pages never pile up in memory."""

    def __init__(self, mapped: np.memmap) -> None:
        self.path = str(mapped.filename)
        self.offset = mapped.offset
        self.shape = mapped.shape
        self.dtype = mapped.dtype
        self.by_rows = mapped.flags.c_contiguous

    def read(self, box: Box) -> Array:
        if self.by_rows:
            return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape)[box])
        # A block of rows touches pages all over a column-major file, so map a few columns at a time.
        values = np.empty([side.stop - side.start for side in box], self.dtype)
        for start in range(box[-1].start, box[-1].stop, COLUMNS_AT_ONCE):
            columns = slice(start, min(start + COLUMNS_AT_ONCE, box[-1].stop))
            mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, "F")
            values[..., start - box[-1].start : columns.stop - box[-1].start] = mapped[(*box[:-1], columns)]
        return values

    def places(self) -> list[Place]:
        return [local(self.path)]

    def settings(self) -> Any:
        return [self.offset, self.dtype.str, self.by_rows]


def covers_a_file(mapped: np.memmap) -> bool:
    """Whether a memory map is all of an array in a file, and not a view or a private copy of it."""
    named = bool(mapped.filename) and Path(str(mapped.filename)).is_file()
    return named and isinstance(mapped.base, mmap.mmap) and mapped.mode != "c"


class RemoteFile(Source):
    """A `.npy` file in C order, read by ranges of rows."""

    def __init__(self, place: Place) -> None:
        header = io.BytesIO(place.files.cat_file(place.path, start=0, end=2**14))
        first_version = np.lib.format.read_magic(header) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        self.shape, by_columns, self.dtype = read(header)
        if by_columns:
            raise ValueError("a remote file must be in C order")
        self.place = place
        self.remote = str(place)
        self.offset = header.tell()

    def read(self, box: Box) -> Array:
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        start = self.offset + box[0].start * row
        end = self.offset + box[0].stop * row
        raw = self.place.files.cat_file(self.place.path, start=start, end=end)
        if len(raw) != end - start:
            cause = "is cut short" if len(raw) < end - start else "is on a server that ignores ranges"
            raise ValueError(
                f"{shown(self.place.path)} {cause}: {len(raw):,} bytes came where {end - start:,} were asked for. "
                "Copy the whole file to a disk."
            )
        return np.frombuffer(raw, self.dtype).reshape(-1, *self.shape[1:])[(slice(None), *box[1:])]

    def places(self) -> list[Place]:
        return [self.place]


def open_npy(place: Place, reading: Reading) -> Source:
    """A local or remote file."""
    try:
        local = is_local(place.files)
        source = MappedFile(np.lib.format.open_memmap(place.path, mode="r")) if local else RemoteFile(place)
    except (ValueError, EOFError, OverflowError) as error:
        raise ValueError(f"Cannot open {shown(place.path)} as a .npy array of numbers ({error}).") from None
    return decoded(source, {}, reading)


class Stacked(Source):
    """Sources without chunks, one below another."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.remote = sources[0].remote
        tail = sources[0].shape[1:]
        ends = np.cumsum([0, *(source.shape[0] for source in sources)])
        self.edges = [ends, *(np.array([0, size]) for size in tail)]
        self.shape = (int(ends[-1]), *tail)
        self.dtype = np.result_type(*(source.dtype for source in sources))

    def read(self, box: Box) -> Any:
        return assemble(self.edges, box, lambda position: self.sources[position[0]]).astype(self.dtype, copy=False)

    def inner(self) -> Sequence[Source]:
        return self.sources
