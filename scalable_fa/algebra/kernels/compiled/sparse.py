"""The compiled twins of `kernels/sparse.py`. Indices are unsigned, which spares a check for negative ones."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from scalable_fa.algebra.kernels.compiled.compiler import Loop, csr_arrays
from scalable_fa.algebra.kernels.sparse import SPARSE
from scalable_fa.algebra.types import Array

CACHE_ENTRIES = 2**17  # of a run of rows, which stays in cache while each of its columns is multiplied by the others
TILE = 32


def sparse_column_sums(table: Any, weights: Array) -> Array:
    found = np.zeros((table.shape[1], 3))
    _sum_columns(*csr_arrays(table), np.array(weights, np.float64), found)
    return found.T.copy()


def sort_columns(table: Any, places: Array) -> tuple[Array, Any]:
    shape = (table.shape[0], np.count_nonzero(places >= 0))
    dense = np.zeros(shape[0] * shape[1] + 1, table.dtype)
    pointers = np.zeros_like(table.indptr)
    indices = np.empty(table.nnz + 1, table.indices.dtype)
    data = np.empty(table.nnz + 1, table.dtype)
    _sort(*csr_arrays(table), places.astype(np.int32), dense, pointers, indices, data)
    indices.resize(pointers[-1], refcheck=False)
    data.resize(pointers[-1], refcheck=False)
    return dense[:-1].reshape(shape), scipy.sparse.csr_array((data, indices, pointers), table.shape)


def sparse_gram(table: Any, weights: Array) -> Array:
    size, width = table.shape
    gram = np.zeros((width, width))
    pointers, indices, data = csr_arrays(table)
    weights = np.array(weights, np.float64)
    step = max(1, size * max(CACHE_ENTRIES, 128 * width) // max(table.nnz, 1))
    for start in range(0, size, step):
        run = pointers[start : start + step + 1]
        by_column = np.empty((int(run[-1] - run[0]), 2), np.uint32)
        _add_upper_products(run, indices, data, weights[start:], np.zeros(width + 2, np.uint32), by_column, gram)
    _mirror(gram)
    return gram


@Loop
def _sum_columns(pointers: Array, indices: Array, data: Array, weights: Array, found: Array) -> None:
    for row in range(len(weights)):
        weight = weights[row]
        for entry in range(pointers[row], pointers[row + 1]):
            column = indices[entry]
            value = np.float64(data[entry])
            found[column, 0] += weight
            found[column, 1] += weight * value
            found[column, 2] += weight * value * value


@Loop
def _sort(
    pointers: Array,
    indices: Array,
    data: Array,
    places: Array,
    dense: Array,
    new_pointers: Array,
    new_indices: Array,
    new_data: Array,
) -> None:
    """Each entry is written to both parts, so that there is no branch to mispredict.

    Where it does not belong, it goes to a spare last place of the flat `dense`, or is written over by the next.
    """
    count = np.uint64(0)
    size = len(pointers) - 1
    spare = len(dense) - 1
    for row in range(size):
        start = row * (spare // size)
        for entry in range(pointers[row], pointers[row + 1]):
            place = places[indices[entry]]
            dense[np.uint64(start + place if place >= 0 else spare)] = data[entry]
            new_indices[count] = indices[entry]
            new_data[count] = data[entry]
            count += np.uint64(place == SPARSE)
        new_pointers[row + 1] = count


@Loop
def _add_upper_products(
    pointers: Array, indices: Array, data: Array, weights: Array, starts: Array, by_column: Array, gram: Array
) -> None:
    """The entries are listed `by_column`, so that one row of `gram` is added to at a time."""
    first = pointers[0]
    for entry in range(first, pointers[-1]):
        starts[np.int64(indices[entry]) + 2] += 1
    for column in range(len(gram)):
        starts[column + 2] += starts[column + 1]
    for row in range(len(pointers) - 1):
        for entry in range(pointers[row], pointers[row + 1]):
            following = np.int64(indices[entry]) + 1
            by_column[starts[following], 0] = row
            by_column[starts[following], 1] = entry - first
            starts[following] += 1
    for column in range(len(gram)):
        products = gram[column]
        for place in range(starts[column], starts[column + 1]):
            row = by_column[place, 0]
            own = first + by_column[place, 1]
            factor = weights[row] * data[own]
            for entry in range(own, pointers[row + 1]):
                products[indices[entry]] += factor * data[entry]


@Loop
def _mirror(gram: Array) -> None:
    """Copy the upper triangle to the lower."""
    for start in range(0, len(gram), TILE):
        for row in range(start, len(gram)):
            for column in range(start, min(start + TILE, row)):
                gram[row, column] = gram[column, row]
