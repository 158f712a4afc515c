"""The sums over each source that ICA's contrast needs, in one loop."""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.kernels.compiled.compiler import Loop, inlined
from scalable_fa.algebra.types import Array

RUN = 1000  # factors of at most 2, whose product float64 can hold


def source_sums(sources: Array, score: Array, weights: Array | None) -> Array:
    if weights is None:
        return _add_up(sources, score, None)
    sums = _add_up(sources, score, np.ascontiguousarray(weights))
    sums[-1] -= np.log(1 + np.abs(score)) @ weights
    return sums


@inlined
def _sum_of_logarithms(score: Array) -> float:
    """The sum of log(1 + |t|) over a source's scores t. One logarithm serves the product of a run."""
    total = 0.0
    for start in range(0, len(score), RUN):
        run = score[start : start + RUN]
        product = 1.0
        for row in range(len(run)):
            product *= 1.0 + abs(run[row])
        total += np.log(product)
    return total


@Loop
def _add_up(sources: Array, score: Array, weights: Array | None) -> Array:
    """The sums. With `weights`, the last is that of |s| and still lacks its logarithms."""
    sums = np.empty((8, len(sources)))
    kind = sources.dtype.type
    for source in range(len(sources)):
        first = third = fourth = score_first = score_second = score_third = mixed = size = kind(0)
        for row in range(sources.shape[1]):
            value = sources[source, row]
            tanh = score[source, row]
            weight = kind(1) if weights is None else weights[row]
            cube = weight * value * value * value
            steepness = weight * tanh * tanh
            first += weight * value
            third += cube
            fourth += cube * value
            score_first += weight * tanh
            score_second += steepness
            score_third += steepness * tanh
            mixed += steepness * value
            size += weight * abs(value)
        for term, total in enumerate((first, third, fourth, score_first, score_second, score_third, mixed, size)):
            sums[term, source] = total
        if weights is None:
            sums[-1, source] -= _sum_of_logarithms(score[source])
    return sums
