"""A matrix transposed, so that the engine's blocks of rows are blocks of whole columns."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from scalable_fa.algebra.types import Array
from scalable_fa.engine.chunks import is_sparse
from scalable_fa.engine.matrix import Box, Matrix, Part
from scalable_fa.engine.reader import checked_weights


def transposed(matrix: Matrix) -> list[Matrix]:
    """For each part, the matrix whose rows are its features and whose columns are the samples."""
    return [Matrix((_transposed(part),), plain=True) for part in matrix.parts]


def transposed_back(matrix: Matrix, held: list[Matrix]) -> Matrix:
    """A matrix that reads from where its `transposed` parts are now held."""
    parts = []
    for part, (turned_part,) in zip(matrix.parts, (one.parts for one in held), strict=True):
        source = turned_part.source if part.feature_axes else part.source
        parts.append(replace(part, source=source, in_memory=turned_part.in_memory and bool(part.feature_axes)))
    return replace(matrix, parts=tuple(parts))


def row_weights(matrix: Matrix) -> Array | None:
    """The weights of all rows, if there are any."""
    part = matrix.weights
    if part is None:
        return None
    values = (
        part.source.compute() if part.is_graph else part.source[tuple(slice(0, size) for size in part.source.shape)]
    )
    return checked_weights(values).transpose(part.sample_axes).ravel() * matrix.weight_scale


def _transposed(part: Part) -> Part:
    if not part.feature_axes:
        source = part.source[None] if part.is_graph else _OneFeature(part.source)
        return Part(source, (0,), part.in_memory, order=tuple(axis + 1 for axis in part.sample_axes))
    if part.entries is not None and not (part.in_memory or part.is_graph):
        part = replace(part, source=_OneChunk(part.source))
    return replace(part, sample_axes=part.feature_axes, order=part.sample_axes)


class _OneFeature:
    """A source that has only sample axes, with one more axis in front."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.shape = (1, *source.shape)
        self.dtype = source.dtype

    def __getitem__(self, box: Box) -> Any:
        values = self.source[box[1:]]
        return (values.toarray() if is_sparse(values) else values)[None]


class _OneChunk:
    """A sparse source that is stored by rows, of which any column takes a read of all."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.shape = source.shape
        self.dtype = source.dtype
        self.nnz = source.nnz
        self.chunks = tuple((size,) for size in source.shape)

    def __getitem__(self, box: Box) -> Any:
        return self.source[box]
