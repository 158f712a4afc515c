"""Slicing an array that is held in chunks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from scalable_fa.algebra.types import Array
from scalable_fa.engine.matrix import Box, Chunks
from scalable_fa.engine.sparse import as_csr


def is_sparse(values: Any) -> bool:
    return hasattr(values, "tocsr")


def dense(values: Any, dtype: DTypeLike) -> Array:
    """A sparse, masked or plain array as plain floats, with NaN for masked entries."""
    if is_sparse(values):
        values = as_csr(values).toarray()
    elif np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(dtype), np.nan)
    return np.asarray(values, dtype)


def edges_of(chunks: Chunks) -> tuple[Array, ...]:
    """Where chunks start and end along each axis: lengths (2, 3) have the edges 0, 2 and 5."""
    return tuple(np.cumsum((0, *sizes)) for sizes in chunks)


def overlapping(edges: Sequence[Array], box: Box) -> Iterator[tuple[int, ...]]:
    """The grid positions of the chunks that `box` touches."""
    spans = [
        [
            index
            for index in range(np.searchsorted(cuts, side.start, "right") - 1, np.searchsorted(cuts, side.stop))
            if cuts[index] < cuts[index + 1]
        ]
        for cuts, side in zip(edges, box, strict=True)
    ]
    return itertools.product(*spans)


def assemble(edges: Sequence[Array], box: Box, chunk: Callable[[tuple[int, ...]], Any]) -> Any:
    """The slices `box` of an array whose chunks come from `chunk(position)`.

    One chunk is held at a time. Slices that lie within one chunk are not copied.
    """
    positions = list(overlapping(edges, box))
    whole: Array | None = None
    sparse_rows: dict[int, list[Any]] = {}
    for position in positions:
        starts = [int(cuts[index]) for cuts, index in zip(edges, position, strict=True)]
        common = [
            (max(side.start, start), min(side.stop, int(cuts[index + 1])))
            for side, start, cuts, index in zip(box, starts, edges, position, strict=True)
        ]
        source = chunk(position)
        take = tuple(slice(low - start, high - start) for (low, high), start in zip(common, starts, strict=True))
        overlap = as_csr(source, rows=take[0])[take] if is_sparse(source) else source[take]
        if len(positions) == 1:
            return overlap
        if is_sparse(overlap):
            sparse_rows.setdefault(position[0], []).append(overlap)
            continue
        if np.ma.isMaskedArray(overlap):
            overlap = dense(overlap, np.result_type(overlap.dtype, np.float32))
        if whole is None:
            whole = np.empty([side.stop - side.start for side in box], overlap.dtype)
        whole = whole.astype(np.result_type(whole, overlap), copy=False)
        put = tuple(slice(low - side.start, high - side.start) for (low, high), side in zip(common, box, strict=True))
        whole[put] = overlap
    if sparse_rows and whole is not None:
        raise TypeError("The Dask array mixes sparse and dense blocks. Make them all of one kind with map_blocks.")
    return scipy.sparse.block_array(list(sparse_rows.values()), format="csr") if sparse_rows else whole


class ChunkGrid:
    """Some or all of the chunks of an array, indexed as the whole array would be."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, edges: Any, positions: Any, chunks: Sequence[Any]
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.edges = [np.asarray(cuts) for cuts in edges]
        self.by_position = dict(zip(map(tuple, positions), chunks, strict=True))

    def __getitem__(self, box: Box) -> Any:
        return assemble(self.edges, box, self.by_position.__getitem__)
