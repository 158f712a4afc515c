"""Many small symmetric matrices at once.

Each is packed as its lower triangle, row by row, along the first axis. The matrices lie along the other axes, so
that every step is one long vector operation instead of a LAPACK call for each matrix.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from scalable_fa.algebra.kernels.twins import with_compiled_twin
from scalable_fa.algebra.types import Array

CACHED_ENTRIES = 2**18  # of the matrices that are worked on together


def packed_length(order: int) -> int:
    """P, the number of entries in the lower triangle of a matrix with `order` rows."""
    return order * (order + 1) // 2


def _row(index: int) -> slice:
    return slice(packed_length(index), packed_length(index + 1))


def _order(packed: Array) -> int:
    return math.isqrt(2 * len(packed))


@cache
def _triangle(order: int) -> tuple[Array, Array]:
    """The row and the column of each packed entry."""
    return np.tril_indices(order)


@cache
def _positions(order: int) -> Array:
    """Where each entry of a full matrix lies in the packed one."""
    rows, columns = _triangle(order)
    position = np.empty((order, order), int)
    position[rows, columns] = position[columns, rows] = np.arange(len(rows))
    return position


def diagonal(order: int) -> Array:
    """Where the diagonal's entries lie in a packed matrix."""
    return _positions(order).diagonal()


def multiplicities(order: int) -> Array:
    """How often each packed entry occurs in its matrix. So weighted, a dot product is the trace of a product."""
    counts = np.full(packed_length(order), 2.0)
    counts[diagonal(order)] = 1
    return counts


def batches(count: int, entries: int) -> Iterator[slice]:
    """Slices that cut `count` matrices of `entries` numbers each into batches that fit the cache."""
    step = max(64, CACHED_ENTRIES // entries)
    return (slice(start, start + step) for start in range(0, count, step))


def pack(matrices: Array) -> Array:
    """Symmetric matrices (L, L, ...) as packed ones (P, ...)."""
    return matrices[_triangle(len(matrices))]


def congruent(packed: Array, change: Array, out: Array) -> None:
    """Put M' A M into `out`, for each packed A (P, n) and one M."""
    transposed = change.T.astype(packed.dtype)
    for some in batches(packed.shape[1], change.size):
        out[:, some] = pack(transposed @ np.tensordot(transposed, unpack(packed[:, some]), 1))


def outer(first: Array, second: Array) -> Array:
    """The packed outer products of vectors (L, ...), which the caller knows to be symmetric."""
    packed = np.empty((packed_length(len(first)), *first.shape[1:]), first.dtype)
    for index in range(len(first)):
        np.multiply(first[index], second[: index + 1], out=packed[_row(index)])
    return packed


def unpack(packed: Array) -> Array:
    """The full symmetric matrices (L, L, ...) of packed ones (P, ...)."""
    return packed[_positions(_order(packed))]


def unpack_each(packed: Array) -> Array:
    """Packed matrices (P, n) as whole ones, one after another: (n, L, L)."""
    return np.ascontiguousarray(packed.T).take(_positions(_order(packed)), axis=1, mode="clip")


def pack_each(matrices: Array) -> Array:
    """The reverse of `unpack_each`."""
    rows, columns = _triangle(matrices.shape[1])
    return matrices.reshape(len(matrices), -1).take(rows * matrices.shape[1] + columns, axis=1, mode="clip").T


@with_compiled_twin
def inverse_root_of_identity_plus(packed: Array) -> Array:
    """The lower triangular T (L, L, ...) with T'T = inv(I + A): the inverse Cholesky factor, grown a row at a time."""
    order = _order(packed)
    root = np.zeros((order, order, *packed.shape[1:]), packed.dtype)
    for index in range(order):
        row = packed[_row(index)]
        known = root[:index, :index]
        factor = np.einsum("ij...,j...->i...", known, row[:index])
        pivot = np.maximum(1 + row[index] - np.einsum("i...,i...->...", factor, factor), 1)
        root[index, index] = 1 / np.sqrt(pivot)
        factor *= -root[index, index]
        np.einsum("i...,ij...->j...", factor, known, out=root[index, :index])
    return root


def square(root: Array) -> Array:
    """T'T, packed, for lower triangular T."""
    packed = np.empty((packed_length(len(root)), *root.shape[2:]), root.dtype)
    for index in range(len(root)):
        np.einsum("k...,kj...->j...", root[index:, index], root[index:, : index + 1], out=packed[_row(index)])
    return packed


@with_compiled_twin
def solve(packed: Array, shared: Array, target: Array) -> Array:
    """The x (L, K, n) in float64 with (A + S) x = `target`, for packed A (P, K, n) and a `shared` S (P, K).

    Each sum must be positive definite.
    """
    matrices = unpack(packed + shared[..., None].astype(np.float64)).transpose(2, 3, 0, 1)
    return np.linalg.solve(matrices, target.transpose(1, 2, 0)[..., None])[..., 0].transpose(2, 0, 1)
