"""Cutting rows down to what a figure can show, without loading a large lazy result."""

from __future__ import annotations

import math
from typing import Any

import dask
import dask.array as da
import numpy as np

from scalable_fa.algebra.types import Array

MAX_ROWS = 2**20
STRETCHES = 8
MOST_CELLS = 400  # along each side of a map: about one for each pixel
BUCKETS = 2000  # more than a figure has pixels across


def read_rows(arrays: list[Any], shape: tuple[int, ...], max_rows: int) -> tuple[Array, list[Array]]:
    """Row numbers, and those rows of each array, whose leading axes have this shape and are flattened.

    Long lazy arrays are read in a few stretches, as every n-th row would touch every chunk.
    """
    count = math.prod(shape)
    whole = count <= max_rows or not isinstance(arrays[0], da.Array)
    boxes = [((), range(count))] if whole else _stretches(shape, max(1, max_rows // STRETCHES))
    (read,) = dask.compute([[array[box] for box, _ in boxes] for array in arrays])
    flat = [
        np.concatenate([np.reshape(piece, (-1, *array.shape[len(shape) :])) for piece in pieces])
        for array, pieces in zip(arrays, read, strict=True)
    ]
    return np.concatenate([np.arange(rows.start, rows.stop) for _, rows in boxes]), flat


def _stretches(shape: tuple[int, ...], length: int) -> list[tuple[tuple[slice, ...], range]]:
    """Runs of at most `length` rows from the first row to the last, each as an index and as row numbers."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= length)
    outer, inner = shape[: axis + 1], math.prod(shape[axis + 1 :])
    span, boxes = length // inner, []
    for start in np.unique(np.linspace(0, math.prod(outer) - span, STRETCHES).astype(np.int64)).tolist():
        *leading, first = map(int, np.unravel_index(start, outer))
        size = min(span, shape[axis] - first)
        index = (*(slice(at, at + 1) for at in leading), slice(first, first + size))
        boxes.append((index, range(start * inner, (start + size) * inner)))
    return boxes


def extremes(values: Array) -> Array:
    """The positions of the least and greatest value in each bucket: a line through them keeps every spike."""
    if len(values) <= 2 * BUCKETS:
        return np.arange(len(values))
    size, kept = -(-len(values) // BUCKETS), [0, len(values) - 1]
    for start in range(0, len(values), size):
        bucket = values[start : start + size]
        # An empty bucket keeps one NaN, which breaks the line there.
        found = [0] if np.isnan(bucket).all() else [np.nanargmin(bucket), np.nanargmax(bucket)]
        kept += [start + int(at) for at in found]
    return np.unique(kept)


def cells(order: Array) -> Array:
    """Every few of the positions along one side of a map."""
    return order[:: -(-len(order) // MOST_CELLS)]


def at_random(count: int, most: int) -> Array:
    """Up to `most` positions, shuffled so that no part of sorted data is always drawn on top."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)
