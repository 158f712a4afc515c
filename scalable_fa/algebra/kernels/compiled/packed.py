"""Many small symmetric matrices, `LANES` of them side by side, so that each step of the arithmetic is a vector's."""

from __future__ import annotations

import math

import numpy as np

from scalable_fa.algebra.kernels.compiled.compiler import Loop, inlined
from scalable_fa.algebra.types import Array

LANES = 64
LEAST_PIVOT = 1e-16  # of its diagonal entry; a smaller one is only rounding


def inverse_root_of_identity_plus(packed: Array) -> Array:
    order = math.isqrt(2 * len(packed))
    root = np.zeros((order, order, *packed.shape[1:]), packed.dtype)
    _inverse_root(_flat(packed), root.reshape(order * order, -1), order)
    return root


def solve(packed: Array, shared: Array, target: Array) -> Array:
    solution = np.array(target, np.float64, order="C")
    for group in range(packed.shape[1]):
        own = _flat(solution[:, group])
        _solve(_flat(packed[:, group]), np.array(shared[:, group], np.float64), own)
        solution[:, group] = own
    return solution


def _flat(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(len(values), -1)


@inlined
def _at(row: int, column: int) -> int:
    return row * (row + 1) // 2 + column


@inlined
def _copy(source: Array, target: Array) -> None:
    for lane in range(min(len(source), len(target))):
        target[lane] = source[lane]


@inlined
def _clear(total: Array) -> None:
    for lane in range(LANES):
        total[lane] = 0


@inlined
def _add_product(total: Array, first: Array, one: int, second: Array, other: int) -> None:
    for lane in range(LANES):
        total[lane] += first[one, lane] * second[other, lane]


@Loop
def _inverse_root(packed: Array, root: Array, order: int) -> None:
    known = np.zeros((len(packed), LANES), packed.dtype)
    row = np.zeros((order, LANES), packed.dtype)
    factor = np.zeros((order, LANES), packed.dtype)
    total = np.zeros(LANES, packed.dtype)
    scale = np.zeros(LANES, packed.dtype)
    for start in range(0, packed.shape[1], LANES):
        for index in range(order):
            for j in range(index + 1):
                _copy(packed[_at(index, j), start:], row[j])
            for i in range(index):
                _clear(total)
                for j in range(i + 1):
                    _add_product(total, known, _at(i, j), row, j)
                _copy(total, factor[i])
            _clear(total)
            for i in range(index):
                _add_product(total, factor, i, factor, i)
            for lane in range(LANES):
                scale[lane] = 1 / np.sqrt(1 + np.maximum(row[index, lane] - total[lane], 0))
            _copy(scale, known[_at(index, index)])
            for j in range(index):
                _clear(total)
                for i in range(j, index):
                    _add_product(total, factor, i, known, _at(i, j))
                for lane in range(LANES):
                    known[_at(index, j), lane] = -total[lane] * scale[lane]
            for j in range(index + 1):
                _copy(known[_at(index, j)], root[index * order + j, start:])


@Loop
def _solve(packed: Array, shared: Array, target: Array) -> None:
    """Solve in place, by the factorisation L D L'. `lower` holds L, and one over D on its diagonal."""
    order = len(target)
    lower = np.zeros((len(packed), LANES))
    row = np.zeros((order, LANES))  # of L D
    solution = np.zeros((order, LANES))
    total = np.zeros(LANES)
    for start in range(0, packed.shape[1], LANES):
        for i in range(order):
            for j in range(i + 1):
                _copy(packed[_at(i, j), start:], row[j])
                _clear(total)
                for k in range(j):
                    _add_product(total, row, k, lower, _at(j, k))
                common = shared[_at(i, j)]
                if j < i:
                    for lane in range(LANES):
                        row[j, lane] += common - total[lane]
                        lower[_at(i, j), lane] = row[j, lane] * lower[_at(j, j), lane]
                else:
                    for lane in range(LANES):
                        entry = row[j, lane] + common
                        lower[_at(i, i), lane] = 1 / np.maximum(abs(entry - total[lane]), LEAST_PIVOT * entry)
            _copy(target[i, start:], solution[i])
            _clear(total)
            for k in range(i):
                _add_product(total, lower, _at(i, k), solution, k)
            for lane in range(LANES):
                solution[i, lane] -= total[lane]
        for i in range(order - 1, -1, -1):
            _clear(total)
            for k in range(i + 1, order):
                _add_product(total, lower, _at(k, i), solution, k)
            for lane in range(LANES):
                solution[i, lane] = solution[i, lane] * lower[_at(i, i), lane] - total[lane]
            _copy(solution[i], target[i, start:])
