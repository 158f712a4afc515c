"""Products with a mask, by its runs. Running sums are in float64, and start again every `TILE` features."""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.kernels.compiled.compiler import Loop, inlined, read_only
from scalable_fa.algebra.types import Array

TILE = 96


def sum_outer_products(vectors: Array, constants: Array, observed: Array) -> Array:
    order = vectors.shape[1]
    sums = np.zeros((len(observed), order * (order + 1) // 2))
    seen = np.ascontiguousarray(observed).view(np.uint8)
    _over_features(np.ascontiguousarray(vectors), np.ascontiguousarray(constants), seen, sums)
    return sums.T


def scaled_entries(values: Array, mean: Array, gain: Array) -> tuple[Array, Array, Array]:
    found = (np.empty(values.shape, mean.dtype), np.empty(values.shape, bool), np.empty(len(values), int))
    _scale(read_only(values), read_only(mean), read_only(gain), *found)
    return found


@inlined
def _find_edges(seen: Array, edges: Array) -> int:
    """Put into `edges` where each run of observed entries starts and stops, by turns, and count those places."""
    count = np.uint64(0)
    before = np.uint8(0)
    for place in range(len(seen)):
        edges[count] = place
        count += np.uint64(seen[place] ^ before)
        before = seen[place]
    edges[count] = len(seen)
    return int(count + np.uint64(before))


@Loop
def _over_features(vectors: Array, constants: Array, observed: Array, sums: Array) -> None:
    length = sums.shape[1]
    running = np.zeros((TILE + 1, length))
    edges = np.zeros(TILE + 1, np.uint64)
    for start in range(0, len(vectors), TILE):
        size = min(TILE, len(vectors) - start)
        for feature in range(size):
            vector, last, following = vectors[start + feature], running[feature], running[feature + 1]
            at = np.uint64(0)
            for i in range(len(vector)):
                factor = vector[i]
                for j in range(i + 1):
                    following[at] = last[at] + factor * vector[j]
                    at += np.uint64(1)
            following[length - 1] += constants[start + feature]
        for row in range(len(sums)):
            for run in range(_find_edges(observed[row, start : start + size], edges) // 2):
                first, stop = edges[2 * run], edges[2 * run + 1]
                for term in range(length):
                    sums[row, term] += running[stop, term] - running[first, term]


@Loop
def _scale(values: Array, mean: Array, gain: Array, scaled: Array, observed: Array, counts: Array) -> None:
    kind = mean.dtype.type
    for row in range(len(values)):
        count = np.int32(0)
        infinite = False
        for column in range(len(mean)):
            value = values[row, column]
            seen = value == value
            result = (kind(value) - mean[column]) * gain[column]
            scaled[row, column] = result if seen else kind(0)
            observed[row, column] = seen
            count = np.int32(count + np.int32(seen))
            infinite |= np.isinf(value)
        counts[row] = 0 if infinite else count
