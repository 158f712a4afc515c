"""The compiled twins of `kernels/intake.py`. Each reads its block once, in the order in which it lies in memory."""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.kernels.compiled.compiler import Loop, inlined, read_only
from scalable_fa.algebra.kernels.products import aligned_zeros
from scalable_fa.algebra.types import Array

STRIP = 4096  # columns, whose running results stay in cache while the rows go by
TILE_ROWS = 512
LANES = 64  # running extremes of one column, since a single one would not vectorise


def column_ranges(values: Array) -> tuple[Array, Array]:
    values = read_only(values)
    ranges = np.stack([values[0], values[0]])
    bits = values.view(f"u{values.itemsize}")
    changes = np.zeros_like(bits[0])
    _widen_ranges(values, bits, ranges[0], ranges[1], changes)
    return ranges, changes != 0


def column_sums(values: Array, pivot: Array, weights: Array) -> Array:
    found = np.zeros((4, values.shape[1]))
    found[2:] = values[0]
    arguments = (np.array(pivot, np.float64), np.array(weights, np.float64), *found)
    if _lies_by_columns(values):
        _sum_each_row(_padded_rows(values.T), *arguments)
    else:
        _sum_down_columns(read_only(values), *arguments)
    return found


def shifted_columns(values: Array, columns: Array, shift: Array) -> Array:
    chosen = np.empty((len(values), len(columns)), shift.dtype)
    _gather(read_only(values), columns.astype(np.uint32), shift, chosen)
    return chosen


def standardized(values: Array, mean: Array, gain: Array, dtype: np.dtype) -> Array:
    by_columns = _lies_by_columns(values)
    table = read_only(values.T if by_columns else values)
    result = np.empty(table.shape, dtype)
    _standardize(table, np.array(mean, np.float64), np.array(gain, np.float64), by_columns, result)
    return result.T if by_columns else result


def centred_gram(values: Array, mean: Array) -> Array:
    by_columns = _lies_by_columns(values)
    width = len(mean)
    padded = -(-width // 4) * 4
    gram = np.zeros((padded, padded))
    tile = aligned_zeros((padded, TILE_ROWS + 8), np.float64)  # the spare places put its rows in different cache sets
    table = _padded_rows(values.T) if by_columns else read_only(values)
    _add_products(table, len(values), by_columns, np.array(mean, np.float64), tile, gram)
    upper = gram[:width, :width]
    return np.triu(upper) + np.triu(upper, 1).T


def _lies_by_columns(values: Array) -> bool:
    return values.strides[0] < values.strides[1]


def _padded_rows(table: Array) -> Array:
    """A table as a loop takes it. Where there is space between its rows, they grow over that, which spares a copy.

    The loop must be told their true length.
    """
    step, item = table.strides
    if item == table.itemsize and step > table.shape[1] * item and step % item == 0 and table.dtype != np.float16:
        table = np.lib.stride_tricks.as_strided(table, (len(table), step // item), writeable=False)
    return read_only(table)


@inlined
def _strip(start: int, width: int) -> range:
    """The columns of a strip. They are unsigned, since a check for negative indices would stop a loop vectorising."""
    return range(np.uint64(start), np.uint64(min(start + STRIP, width)))


@Loop
def _widen_ranges(values: Array, bits: Array, low: Array, high: Array, changes: Array) -> None:
    size, width = values.shape
    for start in range(0, width, STRIP):
        for row in range(size):
            for column in _strip(start, width):
                value = values[row, column]
                gap = value != value
                low[column] = value if gap | (value < low[column]) else low[column]
                high[column] = value if gap | (value > high[column]) else high[column]
            for column in _strip(start, width):
                changes[column] |= bits[row, column] ^ bits[0, column]


@Loop
def _sum_down_columns(
    values: Array, pivot: Array, weights: Array, sums: Array, squares: Array, low: Array, high: Array
) -> None:
    size, width = values.shape
    for start in range(0, width, STRIP):
        for row in range(size):
            weight = weights[row]
            for column in _strip(start, width):
                value = np.float64(values[row, column])
                difference = value - pivot[column]
                sums[column] += weight * difference
                squares[column] += weight * difference * difference
                low[column] = value if value < low[column] else low[column]
                high[column] = value if value > high[column] else high[column]


@Loop
def _sum_each_row(
    values: Array, pivot: Array, weights: Array, sums: Array, squares: Array, low: Array, high: Array
) -> None:
    lanes = np.empty((2, LANES), values.dtype)
    width = len(weights)
    for row in range(len(values)):
        total = 0.0
        square = 0.0
        for column in range(width):
            difference = np.float64(values[row, column]) - pivot[row]
            total += weights[column] * difference
            square += weights[column] * difference * difference
        sums[row] = total
        squares[row] = square
        for lane in range(LANES):
            lanes[0, lane] = values[row, 0]
            lanes[1, lane] = values[row, 0]
        for start in range(0, width, LANES):
            for lane in range(min(LANES, width - start)):
                value = values[row, np.uint64(start + lane)]
                lanes[0, lane] = value if value < lanes[0, lane] else lanes[0, lane]
                lanes[1, lane] = value if value > lanes[1, lane] else lanes[1, lane]
        for lane in range(LANES):
            low[row] = min(low[row], lanes[0, lane])
            high[row] = max(high[row], lanes[1, lane])


@Loop
def _gather(values: Array, columns: Array, shift: Array, chosen: Array) -> None:
    for row in range(len(values)):
        for place in range(len(columns)):
            chosen[row, place] = values[row, columns[place]] - shift[place]


@Loop
def _standardize(values: Array, mean: Array, gain: Array, along_rows: bool, result: Array) -> None:
    size, width = values.shape
    for row in range(size):
        if along_rows:
            for column in range(width):
                result[row, column] = (values[row, column] - mean[row]) * gain[row]
        else:
            for column in range(width):
                result[row, column] = (values[row, column] - mean[column]) * gain[column]


@Loop
def _add_products(table: Array, size: int, by_columns: bool, mean: Array, tile: Array, gram: Array) -> None:
    """Centre a run of rows into `tile`, a column to a row, and add to the upper triangle of `gram`, 4 x 2 at a time."""
    for start in range(0, size, TILE_ROWS):
        length = min(TILE_ROWS, size - start)
        for column in range(len(mean)):
            if by_columns:
                for row in range(length):
                    tile[column, row] = table[column, np.uint64(start + row)] - mean[column]
            else:
                for row in range(length):
                    tile[column, row] = table[np.uint64(start + row), column] - mean[column]
        for top in range(0, len(gram), 4):
            first, second, third, fourth = tile[top], tile[top + 1], tile[top + 2], tile[top + 3]
            for side in range(top, len(gram), 2):
                left, right = tile[side], tile[side + 1]
                left1 = left2 = left3 = left4 = right1 = right2 = right3 = right4 = 0.0
                for row in range(length):
                    left1 += first[row] * left[row]
                    left2 += second[row] * left[row]
                    left3 += third[row] * left[row]
                    left4 += fourth[row] * left[row]
                    right1 += first[row] * right[row]
                    right2 += second[row] * right[row]
                    right3 += third[row] * right[row]
                    right4 += fourth[row] * right[row]
                for down, sums in enumerate(((left1, right1), (left2, right2), (left3, right3), (left4, right4))):
                    gram[top + down, side] += sums[0]
                    gram[top + down, side + 1] += sums[1]
