"""Many small symmetric matrices at once.

Each is packed as its lower triangle, row by row, along the first axis. The matrices lie along the other axes, so
that every step is one long vector operation instead of a LAPACK call for each matrix.
"""

from __future__ import annotations

import math

import numpy as np

from scalable_fa.algebra.types import Array


def packed_length(order: int) -> int:
    """P, the number of entries in the lower triangle of a matrix with `order` rows."""
    return order * (order + 1) // 2


def _row(index: int) -> slice:
    return slice(packed_length(index), packed_length(index + 1))


def _order(packed: Array) -> int:
    return math.isqrt(2 * len(packed))


def outer(first: Array, second: Array) -> Array:
    """The packed outer products of vectors (L, ...), which the caller knows to be symmetric."""
    packed = np.empty((packed_length(len(first)), *first.shape[1:]))
    for index in range(len(first)):
        np.multiply(first[index], second[: index + 1], out=packed[_row(index)])
    return packed


def unpack(packed: Array) -> Array:
    """The full symmetric matrices (L, L, ...) of packed ones (P, ...)."""
    order = _order(packed)
    rows, columns = np.tril_indices(order)
    position = np.empty((order, order), int)
    position[rows, columns] = position[columns, rows] = np.arange(len(packed))
    return packed[position]


def inverse_root_of_identity_plus(packed: Array) -> Array:
    """The lower triangular T (L, L, ...) with T'T = inv(I + A): the inverse Cholesky factor, grown a row at a time."""
    order = _order(packed)
    root = np.zeros((order, order, *packed.shape[1:]))
    for index in range(order):
        row = packed[_row(index)]
        known = root[:index, :index]
        factor = np.einsum("ij...,j...->i...", known, row[:index])
        pivot = np.maximum(1 + row[index] - np.einsum("i...,i...->...", factor, factor), 1)
        root[index, index] = pivot**-0.5
        factor *= -root[index, index]
        np.einsum("i...,ij...->j...", factor, known, out=root[index, :index])
    return root


def square(root: Array) -> Array:
    """T'T, packed, for lower triangular T."""
    packed = np.empty((packed_length(len(root)), *root.shape[2:]))
    for index in range(len(root)):
        np.einsum("k...,kj...->j...", root[index:, index], root[index:, : index + 1], out=packed[_row(index)])
    return packed
