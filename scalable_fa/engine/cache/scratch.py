"""Holding decoded chunks so that any rows of them are cheap to read: on disk, in memory, or on the workers."""

from __future__ import annotations

import mmap
import os
import pickle
import tempfile
import threading
import uuid
import weakref
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import dask
import numpy as np
from dask.core import flatten

from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import Schedule
from scalable_fa.engine.chunks import ChunkGrid, dense, edges_of, is_sparse
from scalable_fa.engine.matrix import Box, Chunks, Part
from scalable_fa.engine.run import progress_bar, run, sending_parameters
from scalable_fa.engine.system.files import scratch_folder

GAP_CODE = -128  # of floats that are stored as bytes
ALIGNMENT = 64  # bytes, to which the arrays of a parked object are padded


class ScratchFile:
    """A file with no name, which the system frees when the last chunk in it goes, even after a SIGKILL."""

    def __init__(self, folder: str) -> None:
        self.stream = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self.stream.close)

    def transfer(self, call: Any, values: Array, offset: int) -> None:
        """Fill or store `values` by `os.preadv` or `os.pwritev`, which threads may share and which may stop short."""
        remaining = values.reshape(-1).view(np.uint8)
        while len(remaining):
            done = call(self.stream.fileno(), [remaining], offset)
            if not done:
                raise OSError("A scratch file ended early.")
            remaining = remaining[done:]
            offset += done


class Scratch:
    """A place for chunks in Dask's temporary directory. `lead` is the axis along which they will be sliced."""

    def __init__(self, lead: int) -> None:
        self.lead = lead
        self.folder = scratch_folder()
        self.lock = threading.Lock()
        self.current: Any = lambda: None  # a weak reference to the open file, dead at first

    def close(self) -> None:
        """Free the space now, even if a traceback still holds some chunks."""
        if (file := self.current()) is not None:
            file.stream.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self.lead,)

    def __call__(self, chunk: Any) -> Any:
        """Write a chunk to disk, and return the `Parked` that stands for it. Sparse chunks stay in memory."""
        if is_sparse(chunk) or not chunk.size:
            return chunk
        if np.ma.isMaskedArray(chunk):
            chunk = dense(chunk, np.result_type(chunk.dtype, np.float32))
        stored = np.ascontiguousarray(np.moveaxis(_narrowed(chunk), self.lead, 0))
        return Parked(*self._write([stored]), self.lead, chunk.shape, chunk.dtype, stored.dtype)

    def park(self, value: Any) -> ParkedObject:
        """Write the arrays within an object to disk, and return what stands for it."""
        buffers: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        padding = [np.zeros(_padded(len(array)) - len(array), np.uint8) for array in arrays]
        padded = [*chain.from_iterable(zip(arrays, padding, strict=True))]
        return ParkedObject(*self._write(padded), outline, [len(array) for array in arrays])

    def _write(self, arrays: list[Array]) -> tuple[ScratchFile, int]:
        """Store arrays one after another. Gives the file, and where in it they begin."""
        try:
            with self.lock:
                os.makedirs(self.folder, exist_ok=True)  # noqa: PTH103
                file = self.current() or ScratchFile(self.folder)
                self.current = weakref.ref(file)
                start = file.size
                file.size += sum(array.nbytes for array in arrays)
            offset = start
            for array in arrays:
                file.transfer(os.pwritev, array, offset)
                offset += array.nbytes
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write scratch data in {self.folder}: {error.strerror}. Free space there, point Dask's "
                "temporary-directory (DASK_TEMPORARY_DIRECTORY) at a larger disk, or raise the memory budget",
            ) from None
        return file, start


class ParkedObject:
    """An object whose arrays are in a scratch file. Its pickled `outline` never leaves this process's memory."""

    def __init__(self, file: ScratchFile, offset: int, outline: bytes, sizes: list[int]) -> None:
        self.file = file
        self.offset = offset
        self.outline = outline
        self.sizes = sizes

    def load(self) -> Any:
        """The object. Its arrays are mapped from the file, and not copied, and they cannot be written."""
        start = self.offset - self.offset % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        length = self.offset + sum(map(_padded, self.sizes)) - start
        mapped = memoryview(mmap.mmap(self.file.stream.fileno(), length, flags, mmap.PROT_READ, offset=start))
        edges = accumulate(map(_padded, self.sizes), initial=self.offset - start)
        buffers = [mapped[edge : edge + size] for edge, size in zip(edges, self.sizes, strict=False)]
        return pickle.loads(self.outline, buffers=buffers)


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _narrowed(chunk: Array) -> Array:
    """Floats as single bytes, if all are gaps or small whole numbers, as genotypes are; and else as they are."""
    if chunk.dtype.kind != "f":
        return chunk
    for values in (chunk.flat[:: max(1, chunk.size // 100)], chunk):  # a sample rules out most data
        with np.errstate(invalid="ignore"):
            codes = np.fmax(values, GAP_CODE).astype(np.int8)
        if not np.array_equal((codes == values) & (codes != GAP_CODE), values == values):
            return chunk
    return codes


class Parked:
    """A chunk in a scratch file, where it has the type `stored`."""

    def __init__(
        self, file: ScratchFile, offset: int, lead: int, shape: tuple[int, ...], dtype: np.dtype, stored: np.dtype
    ) -> None:
        self.file = file
        self.offset = offset
        self.lead = lead
        self.shape = shape
        self.dtype = dtype
        self.stored = stored

    def __getitem__(self, box: Box) -> Array:
        side = box[self.lead]
        rest = self.shape[: self.lead] + self.shape[self.lead + 1 :]
        values = np.empty((side.stop - side.start, *rest), self.stored)
        self.file.transfer(os.preadv, values, self.offset + side.start * values[:1].nbytes)
        if self.stored != self.dtype:
            gaps = values == GAP_CODE
            values = values.astype(self.dtype)
            values[gaps] = np.nan
        return np.moveaxis(values, 0, self.lead)[(*box[: self.lead], slice(None), *box[self.lead + 1 :])]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the values, since another process cannot see the file."""
        return np.asarray, (self[tuple(slice(0, size) for size in self.shape)],)


def regrouped(part: Part, chunks: Chunks, resources: Resources, scratch: Scratch) -> Part:
    """A lazy part that can be read in blocks of `chunks`, decoding each stored chunk once."""
    if part.chunks is None:
        return part
    if resources.client:  # workers spill for themselves, and need share no disk
        return replace(part, source=part.as_dask().rechunk(part.row_chunks(chunks)), in_memory=False)
    array = part.as_dask()
    parked = array.map_blocks(scratch, meta=array._meta, name=f"park-{uuid.uuid4().hex}")
    return replace(part, source=parked, in_memory=False, gathered=True)


def hold(part: Part, schedule: Schedule, resources: Resources, scratch: Scratch | None, label: str) -> Part:
    """Read a part now, into `scratch` or else memory. What a worker holds is made again if it dies."""
    if scratch is not None:
        part = regrouped(part, schedule.chunks, resources, scratch)
    array = part.as_dask(schedule.chunks)
    if resources.client:
        with sending_parameters():
            return replace(part, source=resources.client.persist(array), in_memory=False)
    keys = list(flatten(array.__dask_keys__()))
    (optimised,) = dask.optimize(array)
    with progress_bar(label, len(keys)) as advance:
        values = run(dict(optimised.__dask_graph__()), keys, keys, advance, None, schedule.threads)
    grid = ChunkGrid(array.shape, array.dtype, edges_of(array.chunks), np.ndindex(array.numblocks), values)
    return replace(part, source=grid, in_memory=scratch is None, gathered=False)
