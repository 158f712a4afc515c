"""An input as the engine sees it: arrays side by side, whose sample axes are the rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from scalable_fa.algebra.panel import Panel

Chunks: TypeAlias = tuple[tuple[int, ...], ...]
Box: TypeAlias = tuple[slice, ...]  # one slice for each axis


@dataclass(frozen=True)
class Part:
    """Some columns of a matrix: those of one variable.

    `source` is a Dask array, or anything with `shape`, `dtype` and indexing by a tuple of slices. If it has `chunks`,
    in Dask's form, it is only ever read in whole chunks. `in_memory` sources cost nothing to read. A `gathered` Dask
    array has chunks that were parked on disk, and may be sliced anywhere once all of them are.
    """

    source: Any
    sample_axes: tuple[int, ...] = (0,)
    in_memory: bool = False
    gathered: bool = False

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape[axis] for axis in self.sample_axes)

    @property
    def feature_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.source.shape)) if axis not in self.sample_axes)

    @property
    def width(self) -> int:
        """The number of columns."""
        return math.prod(self.source.shape[axis] for axis in self.feature_axes)

    @property
    def chunks(self) -> Chunks | None:
        """The chunks that must be read whole, or None if the source may be sliced anywhere."""
        return None if self.gathered else getattr(self.source, "chunks", None)

    @property
    def is_graph(self) -> bool:
        return isinstance(self.source, da.Array)

    @property
    def item_bytes(self) -> int:
        """Bytes that reading an entry takes. Sparse chunks are taken to be small."""
        if self.in_memory or (self.is_graph and not isinstance(self.source._meta, np.ndarray)):
            return 0
        return self.source.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        """Bytes that reading the largest chunk takes."""
        return 0 if self.chunks is None else self.item_bytes * math.prod(max(sizes) for sizes in self.chunks)

    def box(self, samples: Box) -> Box:
        """The index of all features of some samples."""
        chosen = dict(zip(self.sample_axes, samples, strict=True))
        return tuple(chosen.get(axis, slice(0, size)) for axis, size in enumerate(self.source.shape))

    def as_dask(self, sample_chunks: Chunks | None = None) -> da.Array:
        """The source in its own chunks, or else in `sample_chunks`."""
        if self.is_graph:
            return self.source
        chunks = self.chunks or self.row_chunks(sample_chunks or ())
        meta = np.empty((0,) * len(chunks), self.source.dtype)
        return da.from_array(self.source, chunks, name=False, asarray=False, fancy=False, meta=meta)

    def row_chunks(self, sample_chunks: Chunks) -> Chunks:
        """Chunks that cut the sample axes as `sample_chunks` does, and leave the feature axes whole."""
        chosen = dict(zip(self.sample_axes, sample_chunks, strict=True))
        return tuple(chosen.get(axis, (size,)) for axis, size in enumerate(self.source.shape))


@dataclass(frozen=True)
class Matrix:
    """Parts side by side, with optional row weights. `order` lists which column each feature is read from."""

    parts: tuple[Part, ...]
    weights: Part | None = None
    order: np.ndarray | None = None
    edit: Callable[[Panel], Panel] | None = None  # applied to each panel as it is read

    @property
    def parts_and_weights(self) -> list[Part]:
        """Everything that is read: the parts, and then the weights if there are any."""
        return list(self.parts) if self.weights is None else [*self.parts, self.weights]

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.parts[0].sample_shape

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.sample_shape), sum(part.width for part in self.parts)

    @property
    def dtype(self) -> np.dtype:
        """The type of panels and of per-row results."""
        narrow = all(part.source.dtype.kind == "f" and part.source.dtype.itemsize <= 4 for part in self.parts)
        return np.dtype(np.float32 if narrow else np.float64)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def in_memory(self) -> bool:
        return all(part.in_memory for part in self.parts)
