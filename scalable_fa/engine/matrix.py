"""An input as the engine sees it: arrays side by side, whose sample axes are the rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.rows.preprocessing import Preprocessing

Chunks: TypeAlias = tuple[tuple[int, ...], ...]
Box: TypeAlias = tuple[slice, ...]  # one slice for each axis

ASSUMED_FILL = 0.05  # of a sparse Dask array, whose entries cannot be counted without computing it
INDEX_BYTES = 4  # that a sparse entry takes beside its value


@dataclass(frozen=True)
class Part:
    """Some columns of a matrix: those of one variable.

    `source` is a Dask array, or anything with `shape`, `dtype` and indexing by a tuple of slices. If it has `chunks`,
    in Dask's form, it is only ever read in whole chunks. `in_memory` sources cost nothing to read. A `gathered` Dask
    array has chunks that were parked on disk, and may be sliced anywhere once all of them are. `order` is that in
    which the feature axes are flattened, if it is not the source's. `excess_bytes` is the most that a read decodes at
    once and then discards, as where the source is a small part of each stored chunk. A read of a `remote` source
    is mostly waiting. Reading a chunk of a `cheap` one again costs less than writing it to scratch.
    """

    source: Any
    sample_axes: tuple[int, ...] = (0,)
    in_memory: bool = False
    gathered: bool = False
    order: tuple[int, ...] | None = None
    excess_bytes: int = 0
    remote: bool = False
    cheap: bool = False

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape[axis] for axis in self.sample_axes)

    @property
    def feature_axes(self) -> tuple[int, ...]:
        return self.order or tuple(axis for axis in range(len(self.source.shape)) if axis not in self.sample_axes)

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
    def entries(self) -> int | None:
        """The stored entries of a sparse source, or None for a dense one."""
        if not self.is_graph:
            return getattr(self.source, "nnz", None)
        return int(ASSUMED_FILL * self.source.size) if hasattr(self.source._meta, "tocsr") else None

    @property
    def item_bytes(self) -> float:
        """Bytes that an entry takes, on average, once it is read."""
        size = self.source.dtype.itemsize
        if self.entries is None:
            return size
        return (size + INDEX_BYTES) * max(self.entries, 1) / max(math.prod(self.source.shape), 1)

    @property
    def reading_bytes(self) -> float:
        """Bytes that reading an entry takes. Rows of a dense array in memory are a view."""
        return 0 if self.in_memory and self.entries is None else self.item_bytes

    @property
    def chunk_bytes(self) -> int:
        """Bytes that reading the largest chunk takes."""
        if self.chunks is None:
            return 0
        return max(self.excess_bytes, int(self.reading_bytes * math.prod(max(sizes) for sizes in self.chunks)))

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
    """Parts side by side, with optional row weights. `order` lists which column each feature is read from.

    It may leave columns out, and mark features that are absent, as `take_columns` describes.
    """

    parts: tuple[Part, ...]
    weights: Part | None = None
    order: np.ndarray | None = None
    edit: Callable[[Panel], Panel] | None = None  # applied to each panel as it is read
    plain: bool = False  # whether compact blocks are just as they were read, with no look at their columns
    baseline: Baseline | None = None  # taken from each row, so that kernels see anomalies
    weight_scale: float = 1  # multiplies each row's weight
    check: Callable[[Any], None] | None = None  # sees each raw panel, dense or compact, and may refuse it
    masked: np.ndarray | None = None  # features that no kernel needs, which compact blocks leave out
    compiled: bool = False  # whether compact blocks are made, and worked on, by the compiled kernels
    preprocess: tuple[Preprocessing, ...] = ()  # of each field; done to a block before all else, so a copy holds it
    reversible: bool = False  # whether a map's function is given `Reversible` rows in place of panels

    @property
    def parts_and_weights(self) -> list[Part]:
        """Everything that is read: the parts, and then the weights if there are any."""
        return list(self.parts) if self.weights is None else [*self.parts, self.weights]

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.parts[0].sample_shape

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.sample_shape), self.stored_width if self.order is None else len(self.order)

    @property
    def stored_width(self) -> int:
        """The number of columns that are read."""
        return sum(part.width for part in self.parts)

    @property
    def is_cut(self) -> bool:
        """Whether the features are other than the columns that are read, in whatever order."""
        return self.order is not None and (len(self.order) != self.stored_width or bool((self.order < 0).any()))

    @property
    def dtype(self) -> np.dtype:
        """The type of panels and of per-row results."""
        narrow = all(part.source.dtype.kind == "f" and part.source.dtype.itemsize <= 4 for part in self.parts)
        return np.dtype(np.float32 if narrow else np.float64)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def fits_float32(self) -> bool:
        """Whether float32 holds every value exactly."""
        if self.preprocess:
            return self.dtype == np.float32
        return all(np.can_cast(part.source.dtype, np.float32) for part in self.parts)

    @property
    def stored_bytes(self) -> int:
        """The size of the rows once they are decoded, in their own types and sparse if they are."""
        if self.preprocess:  # which gives floats
            size = self.dtype.itemsize
            each = size if self.fill is None else self.fill * (size + INDEX_BYTES)
            return int(self.shape[0] * sum(part.width for part in self.parts) * each)
        return int(self.shape[0] * sum(part.width * part.item_bytes for part in self.parts))

    @property
    def fill(self) -> float | None:
        """The share of the entries that are stored, if kernels can be given sparse rows; else None."""
        entries = [part.entries for part in self.parts]
        if None in entries or self.edit is not None or self.baseline is not None:
            return None
        return sum(filter(None, entries)) / (self.shape[0] * self.stored_width)

    @property
    def in_memory(self) -> bool:
        return all(part.in_memory for part in self.parts)
