"""The sums over each source that ICA's contrast needs."""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.kernels.twins import with_compiled_twin
from scalable_fa.algebra.types import Array


@with_compiled_twin
def source_sums(sources: Array, score: Array, weights: Array | None) -> Array:
    """Weighted sums (8, L) along `sources` (L, n), for each entry s and its `score` t = tanh s.

    They are of s, s³, s⁴, t, t², t³, t² s and log cosh s. That is |s| - log(1 + |t|), which cannot overflow.
    """
    each = np.ones(sources.shape[1], sources.dtype) if weights is None else weights
    weighted = sources if weights is None else sources * weights
    scratch = np.square(sources)
    third = np.vecdot(scratch, weighted)
    fourth = np.vecdot(scratch, scratch if weights is None else scratch * weights)
    np.square(score, out=scratch)
    of_score = (score @ each, scratch @ each, np.vecdot(scratch, score if weights is None else score * weights))
    mixed = np.vecdot(scratch, weighted)
    size = np.abs(sources, out=scratch) @ each
    np.abs(score, out=scratch)
    scratch += 1
    log_cosh = size - np.log(scratch, out=scratch) @ each
    return np.array([sources @ each, third, fourth, *of_score, mixed, log_cosh], np.float64)
