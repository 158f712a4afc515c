"""The compiled twins of `kernels/products.py`.

A row of a thin matrix is taken a cache line at a time, which stays in vector registers. Numba has no such type, and
does not find these vectors by itself, so the first part of this file gives it one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from scalable_fa.algebra.kernels.compiled.compiler import Loop, csr_arrays, inlined, read_only
from scalable_fa.algebra.kernels.products import LINE_BYTES, aligned_zeros
from scalable_fa.algebra.types import Array

ROWS = 6  # of a dense table, that are worked on together: their lines fill 12 of AVX2's 16 registers
STRIP = 4096  # columns of a dense table, whose lines stay in cache while the rows go by


class _Line(types.Type):
    """A cache line of floats, as one value."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"line of {dtype}")


@register_model(_Line)
class _LineModel(models.PrimitiveModel):
    def __init__(self, manager: Any, line: _Line) -> None:
        number = manager.lookup(line.dtype).get_value_type()
        super().__init__(manager, line, ir.VectorType(number, 8 * LINE_BYTES // line.dtype.bitwidth))


def _address(context: Any, builder: Any, lines: Any, arguments: Any) -> Any:
    """The address of a row of a contiguous array of the type `lines`, whose rows are lines."""
    array, row = arguments[:2]
    start = context.make_array(lines)(context, builder, array).data
    return builder.gep(builder.bitcast(start, context.get_value_type(_Line(lines.dtype)).as_pointer()), [row])


@intrinsic
def _load(_: Any, lines: Any, row: Any) -> Any:
    """`lines[row]`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, lines, arguments), align=1)

    return _Line(lines.dtype)(lines, types.intp), generate


@intrinsic
def _store(_: Any, lines: Any, row: Any, line: Any) -> Any:
    """`lines[row] = line`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, lines, arguments), align=1)

    return types.void(lines, types.intp, line), generate


@intrinsic
def _plus(_: Any, total: Any, factor: Any, line: Any) -> Any:
    """`total + factor * line`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        total, factor, line = arguments
        index = ir.IntType(32)
        first = builder.insert_element(line.type(None), factor, index(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(index, line.type.count)(None))
        return builder.fadd(total, builder.fmul(factors, line, flags=["contract"]), flags=["contract"])

    return total(total, total.dtype, total), generate


def times(table: Any, thin: Array) -> Array:
    if _suits_blas(table, thin):
        return table @ thin
    size = table.shape[0]
    product = np.empty((size, thin.shape[1]), thin.dtype)
    for columns in _runs(thin):
        scores = _lines(size + ROWS, thin.dtype)
        if isinstance(table, np.ndarray):
            _dense_times(read_only(table), _as_lines(thin[:, columns]), scores)
        else:
            _sparse_times(*csr_arrays(table), _as_lines(thin[:, columns]), scores)
        product[:, columns] = scores[:size, : columns.stop - columns.start]
    return product


def add_transposed_times(table: Any, thin: Array, total: Array) -> None:
    if _suits_blas(table, thin):
        total += table.T @ thin
        return
    for columns in _runs(thin):
        scores = _lines(len(thin) + ROWS, thin.dtype)
        scores[: len(thin), : columns.stop - columns.start] = thin[:, columns]
        lines = _as_lines(total[:, columns])
        if isinstance(table, np.ndarray):
            _dense_transposed_times(read_only(table), scores, lines)
        else:
            _sparse_transposed_times(*csr_arrays(table), scores, lines)
        if not np.may_share_memory(lines, total):
            total[:, columns] = lines[:, : columns.stop - columns.start]


def _suits_blas(table: Any, thin: Array) -> bool:
    """Whether a product is dense and wider than a line. BLAS then earns back the time that it takes to pack a table."""
    return isinstance(table, np.ndarray) and (thin.shape[1] * thin.itemsize > LINE_BYTES or not table.size)


def _runs(thin: Array) -> Iterator[slice]:
    """The columns of a thin matrix, a line at a time."""
    step = LINE_BYTES // thin.itemsize
    return (slice(start, min(start + step, thin.shape[1])) for start in range(0, thin.shape[1], step))


def _lines(count: int, dtype: np.dtype) -> Array:
    return aligned_zeros((count, LINE_BYTES // dtype.itemsize), dtype)


def _as_lines(thin: Array) -> Array:
    """A matrix that is at most a line wide, padded with zeros. It is not copied if it is made of lines already."""
    whole_lines = thin.shape[1] * thin.itemsize == LINE_BYTES and thin.ctypes.data % LINE_BYTES == 0
    if whole_lines and thin.flags.c_contiguous and thin.flags.writeable:
        return thin
    lines = _lines(len(thin), thin.dtype)
    lines[:, : thin.shape[1]] = thin
    return lines


@inlined
def _strip(start: int, width: int) -> range:
    """The columns of a strip. They are unsigned, which spares a check for negative indices."""
    return range(np.uint64(start), np.uint64(min(start + STRIP, width)))


@inlined
def _six_rows(table: Array, first: int) -> tuple[Array, ...]:
    """Rows from `first` on. The last row stands in for any beyond the end, whose scores are padding."""
    last = len(table) - 1
    return (
        table[first],
        table[min(first + 1, last)],
        table[min(first + 2, last)],
        table[min(first + 3, last)],
        table[min(first + 4, last)],
        table[min(first + 5, last)],
    )


@inlined
def _six_lines(lines: Array, first: int) -> tuple[Any, ...]:
    return (
        _load(lines, first),
        _load(lines, first + 1),
        _load(lines, first + 2),
        _load(lines, first + 3),
        _load(lines, first + 4),
        _load(lines, first + 5),
    )


@Loop
def _dense_times(table: Array, thin: Array, scores: Array) -> None:
    size, width = table.shape
    for start in range(0, width, STRIP):
        for first in range(0, size, ROWS):
            rows = _six_rows(table, first)
            totals = _six_lines(scores, size)  # the padding, which stays zero
            for column in _strip(start, width):
                line = _load(thin, column)
                totals = (
                    _plus(totals[0], rows[0][column], line),
                    _plus(totals[1], rows[1][column], line),
                    _plus(totals[2], rows[2][column], line),
                    _plus(totals[3], rows[3][column], line),
                    _plus(totals[4], rows[4][column], line),
                    _plus(totals[5], rows[5][column], line),
                )
            for row in range(min(ROWS, size - first)):
                _store(scores, first + row, _plus(_load(scores, first + row), 1, totals[row]))


@Loop
def _dense_transposed_times(table: Array, scores: Array, total: Array) -> None:
    size, width = table.shape
    for start in range(0, width, STRIP):
        for first in range(0, size, ROWS):
            rows = _six_rows(table, first)
            lines = _six_lines(scores, first)
            for column in _strip(start, width):
                line = _plus(_load(total, column), rows[0][column], lines[0])
                line = _plus(line, rows[1][column], lines[1])
                line = _plus(line, rows[2][column], lines[2])
                line = _plus(line, rows[3][column], lines[3])
                line = _plus(line, rows[4][column], lines[4])
                _store(total, column, _plus(line, rows[5][column], lines[5]))


@Loop
def _sparse_times(pointers: Array, indices: Array, data: Array, thin: Array, scores: Array) -> None:
    one = np.uint64(1)
    for row in range(len(pointers) - 1):
        even = _load(scores, row)  # two sums, so that an addition need not wait for the one before
        odd = even
        entry = pointers[row]
        while entry + one < pointers[row + 1]:
            even = _plus(even, data[entry], _load(thin, indices[entry]))
            odd = _plus(odd, data[entry + one], _load(thin, indices[entry + one]))
            entry += one + one
        if entry < pointers[row + 1]:
            even = _plus(even, data[entry], _load(thin, indices[entry]))
        _store(scores, row, _plus(even, 1, odd))


@Loop
def _sparse_transposed_times(pointers: Array, indices: Array, data: Array, scores: Array, total: Array) -> None:
    for row in range(len(pointers) - 1):
        line = _load(scores, row)
        for entry in range(pointers[row], pointers[row + 1]):
            column = indices[entry]
            _store(total, column, _plus(_load(total, column), data[entry], line))
