"""What runs inside a task: read a band, cut it into panels, and apply a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, Self

import numpy as np

from scalable_fa.algebra.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.engine.blas import one_blas_thread
from scalable_fa.engine.matrix import Box, Chunks, Matrix, Part
from scalable_fa.engine.tiles import dense, edges_of, is_sparse


class Statistic(Protocol):
    def merge(self, other: Self) -> Self: ...


def merge(*statistics: Any) -> Any:
    with one_blas_thread():
        return reduce(lambda first, second: first.merge(second), statistics)


@dataclass(frozen=True)
class Reader:
    """The geometry of a matrix's bands. It holds no data: the sources come as arguments, the weights' last."""

    edges: tuple[Array, ...]
    sample_axes: tuple[tuple[int, ...], ...]
    weighted: bool
    order: Array | None
    dtype: np.dtype

    @classmethod
    def of(cls, matrix: Matrix, chunks: Chunks) -> Reader:
        parts = [*matrix.parts, *filter(None, [matrix.weights])]
        axes = tuple(part.sample_axes for part in parts)
        return cls(edges_of(chunks), axes, matrix.weights is not None, matrix.order, matrix.dtype)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(len(cuts) - 1 for cuts in self.edges)

    def box(self, band: int) -> Box:
        position = np.unravel_index(band, self.grid)
        return tuple(slice(int(cuts[at]), int(cuts[at + 1])) for cuts, at in zip(self.edges, position, strict=True))

    def panels(self, band: int, sources: Sequence[Any], most: int) -> Iterator[Panel]:
        box = self.box(band)
        tables = [_read(Part(source, axes), box) for source, axes in zip(sources, self.sample_axes, strict=True)]
        weights = checked_weights(tables.pop()[:, 0]) if self.weighted else None
        lengths = [int(cuts[-1]) for cuts in self.edges]
        index = np.ravel_multi_index(np.ogrid[box], lengths).ravel()
        step = math.ceil(len(index) / math.ceil(len(index) / most))
        for start in range(0, len(index), step):
            rows = slice(start, start + step)
            pieces = [dense(table[rows], self.dtype) for table in tables]
            values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
            values = np.ascontiguousarray(values if self.order is None else values.take(self.order, axis=1))
            yield Panel(values, index[rows], None if weights is None else weights[rows])


def _read(part: Part, samples: Box) -> Any:
    """A band of a part, flattened to rows and columns."""
    values = part.source[part.box(samples)]
    if is_sparse(values):
        return values.tocsr()
    return np.asanyarray(values).transpose(part.sample_axes + part.feature_axes).reshape(-1, part.width)


def checked_weights(weights: Any) -> Array:
    weights = dense(weights, np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            "sample_weight has a negative or non-finite value. Weights are frequencies: use 0 to skip a row."
        )
    return weights


def fold(kernel: Callable[[Panel], Any], reader: Reader, bands: range, sources: Sequence[Any], most: int) -> Any:
    """The merged statistic of some bands."""
    return reduce(merge, (kernel(panel) for band in bands for panel in reader.panels(band, sources, most)))


def fold_task(*arguments: Any) -> Any:
    with one_blas_thread():
        return fold(*arguments)


@dataclass(frozen=True)
class RowMap:
    """A function from a panel to one result for each row, of shape `tail`."""

    function: Callable[[Panel], Array]
    tail: tuple[int, ...]
    dtype: np.dtype
    most: int

    def __call__(self, reader: Reader, band: int, sources: Sequence[Any]) -> Array:
        shape = tuple(side.stop - side.start for side in reader.box(band))
        result, start = np.empty((math.prod(shape), *self.tail), self.dtype), 0
        with one_blas_thread():
            for panel in reader.panels(band, sources, self.most) if len(result) else ():
                result[start : start + len(panel.values)] = self.function(panel)
                start += len(panel.values)
        return result.reshape(*shape, *self.tail)

    def of_block(self, block: Any) -> Array:
        source = block.tocsr() if is_sparse(block) else block
        return self(Reader.of(Matrix((Part(source),)), ((block.shape[0],),)), 0, [source])
