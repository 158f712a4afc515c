"""What runs inside a task: read a block, cut it into panels, and apply a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, Self

import numpy as np

from scalable_fa.algebra.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.engine.blas import blas_threads
from scalable_fa.engine.chunks import dense, edges_of, is_sparse
from scalable_fa.engine.matrix import Box, Chunks, Matrix, Part


class Statistic(Protocol):
    """A summary of some rows, which can merge with that of other rows."""

    def merge(self, other: Self) -> Self: ...


def merge(*statistics: Any) -> Any:
    """The statistic of all the rows behind `statistics`, merged from left to right."""
    with blas_threads():
        return reduce(lambda first, second: first.merge(second), statistics)


@dataclass(frozen=True)
class Reader:
    """The geometry of a matrix's blocks. It holds no data: the sources come as arguments, the weights' last."""

    edges: tuple[Array, ...]
    sample_axes: tuple[tuple[int, ...], ...]
    weighted: bool
    order: Array | None
    dtype: np.dtype
    edit: Callable[[Panel], Panel] | None = None

    @classmethod
    def of(cls, matrix: Matrix, chunks: Chunks) -> Reader:
        """The reader of `matrix` in blocks whose lengths along each sample axis are `chunks`."""
        axes = tuple(part.sample_axes for part in matrix.parts_and_weights)
        return cls(edges_of(chunks), axes, matrix.weights is not None, matrix.order, matrix.dtype, matrix.edit)

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks along each sample axis."""
        return tuple(len(cuts) - 1 for cuts in self.edges)

    def box(self, block: int) -> Box:
        """The slices of the sample axes that a block covers."""
        position = np.unravel_index(block, self.grid)
        return tuple(slice(int(cuts[at]), int(cuts[at + 1])) for cuts, at in zip(self.edges, position, strict=True))

    def panels(self, block: int, sources: Sequence[Any], most: int) -> Iterator[Panel]:
        """Read a block, and yield it as dense panels of nearly equal length, each of at most `most` rows."""
        box = self.box(block)
        tables = [_read(Part(source, axes), box) for source, axes in zip(sources, self.sample_axes, strict=True)]
        weights = checked_weights(tables.pop()[:, 0]) if self.weighted else None
        lengths = [int(cuts[-1]) for cuts in self.edges]
        index = np.ravel_multi_index(np.ogrid[box], lengths).ravel()
        step = math.ceil(len(index) / math.ceil(len(index) / most))
        for start in range(0, len(index), step):
            rows = slice(start, start + step)
            parts = [dense(table[rows], self.dtype) for table in tables]
            values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
            values = np.ascontiguousarray(values if self.order is None else values.take(self.order, axis=1))
            panel = Panel(values, index[rows], None if weights is None else weights[rows])
            yield panel if self.edit is None else self.edit(panel)


def _read(part: Part, samples: Box) -> Any:
    """A block of a part, flattened to rows and columns."""
    values = part.source[part.box(samples)]
    if is_sparse(values):
        return values.tocsr()
    return np.asanyarray(values).transpose(part.sample_axes + part.feature_axes).reshape(-1, part.width)


def checked_weights(weights: Any) -> Array:
    """Row weights as float64, or a ValueError if one is negative or not finite."""
    weights = dense(weights, np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            "sample_weight has a negative or non-finite value. Weights are frequencies: use 0 to skip a row."
        )
    return weights


def fold(kernel: Callable[[Panel], Any], reader: Reader, blocks: range, sources: Sequence[Any], most: int) -> Any:
    """The merged statistic of some blocks: `kernel` of each of their panels of at most `most` rows."""
    return reduce(merge, (kernel(panel) for block in blocks for panel in reader.panels(block, sources, most)))


def fold_task(*arguments: Any) -> Any:
    """`fold` as a Dask task, which keeps to one BLAS thread."""
    with blas_threads():
        return fold(*arguments)


@dataclass(frozen=True)
class RowMap:
    """A function applied to a block, in panels of at most `most` rows. Each row's result has the shape `tail`."""

    function: Callable[[Panel], Array]
    tail: tuple[int, ...]
    dtype: np.dtype
    most: int

    def __call__(self, reader: Reader, block: int, sources: Sequence[Any]) -> Array:
        shape = tuple(side.stop - side.start for side in reader.box(block))
        result = np.empty((math.prod(shape), *self.tail), self.dtype)
        start = 0
        with blas_threads():
            for panel in reader.panels(block, sources, self.most) if len(result) else ():
                result[start : start + len(panel.values)] = self.function(panel)
                start += len(panel.values)
        return result.reshape(*shape, *self.tail)

    def of_block(self, block: Any) -> Array:
        """The results for rows that are already in memory, as a dense or sparse matrix."""
        source = block.tocsr() if is_sparse(block) else block
        return self(Reader.of(Matrix((Part(source),)), ((block.shape[0],),)), 0, [source])
