"""Arrays of other libraries that can be sliced, which is all that it takes to stream them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from dask.utils import SerializableLock

from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.source import Source, fused_chunks
from scalable_fa.data.locations import Place
from scalable_fa.data.versions import local
from scalable_fa.engine.chunks import as_csr, dense, is_sparse
from scalable_fa.engine.matrix import Box, Chunks


def corrupt(path: str, box: Box, error: Exception) -> ValueError:
    """The error for a read that failed in a library that names neither the file nor the place."""
    where = ", ".join(f"{side.start}:{side.stop}" for side in box)
    return ValueError(
        f"A chunk within [{where}] of {shown(path)} is corrupt ({error}). Restore the file or write it again."
    )


def can_be_sliced(array: Any) -> bool:
    """Whether an object has a shape, a NumPy type and slicing."""
    dtype = getattr(array, "dtype", None)
    return isinstance(dtype, np.dtype) and hasattr(array, "shape") and hasattr(array, "__getitem__")


class SlicedSource(Source):
    """Any such array, read by one thread at a time. Masked entries are gaps."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.lock = SerializableLock()
        self.shape = tuple(array.shape)
        # An array of integers may well hand out unpacked floats, or a mask.
        self.dtype = np.dtype(np.float64) if array.dtype.kind in "biu" else array.dtype
        stored = getattr(array, "chunks", None)
        if isinstance(stored, tuple) and all(isinstance(size, int) for size in stored):
            self.chunks = fused_chunks(self.shape, stored, self.dtype)

    def read(self, box: Box) -> Any:
        with self.lock:
            values = self.array[box]
        return as_csr(values) if is_sparse(values) else dense(values, self.dtype)


class VariableSource(Source):
    """A variable of xarray's that has no Dask array behind it: in memory, or in a file at `path`.

    If we opened that file ourselves, it is at `place`, and the variable's `name` is known.
    """

    def __init__(
        self, variable: xr.Variable, chunks: Chunks | None, path: str, place: Place | None = None, name: str = ""
    ) -> None:
        self.place = place
        self.name = name
        self.variable = variable
        self.shape = variable.shape
        self.dtype = variable.dtype
        self.chunks = chunks
        self.path = path
        self.in_memory = chunks is None

    def read(self, box: Box) -> Array:
        try:
            return self.variable[box].values
        except RuntimeError as error:
            raise corrupt(self.path, box, error) from error

    def places(self) -> list[Place]:
        if self.place is not None:
            return [self.place]
        return [local(self.path)] if not self.in_memory and Path(self.path).is_file() else []

    def settings(self) -> Any:
        return self.name
