"""Rows with gaps: finding their mask, and summing over the entries that are observed, which is a product with it.

Where gaps come in runs, as under clouds, the compiled twin of that takes a running sum's difference over each run.
"""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.kernels import packed
from scalable_fa.algebra.kernels.twins import with_compiled_twin
from scalable_fa.algebra.types import Array

MOST_EDGES = 0.1  # the share of entries at which a run of gaps begins or ends, beyond which BLAS is quicker
LEAST_TERMS = 21  # for each entry; with fewer, finding the runs costs more than the product
ROWS_COUNTED = 16


def runs_pay(observed: Array, terms: int) -> bool:
    """Whether the gaps in a mask (n, D) come in such long runs that sums of so many `terms` are best taken by those."""
    some = observed[:: 1 + len(observed) // ROWS_COUNTED]
    return terms >= LEAST_TERMS and int(np.count_nonzero(some[:, 1:] != some[:, :-1])) < MOST_EDGES * some.size


@with_compiled_twin
def sum_outer_products(vectors: Array, constants: Array, observed: Array) -> Array:
    """For each row, the packed sum (P, n) of v v' over the `vectors` (D, L) of the features that it observes.

    Their `constants` (D) are added to the last entry.
    """
    terms = packed.outer(vectors.T, vectors.T)
    terms[-1] += constants
    return terms @ observed.T


@with_compiled_twin
def scaled_entries(values: Array, mean: Array, gain: Array) -> tuple[Array, Array, Array]:
    """(values - mean) * gain in the type of `mean`, with zero in the gaps; the mask; and each row's finite entries.

    A row with an infinity counts as having none.
    """
    observed = ~np.isnan(values)
    scaled = np.where(observed, np.subtract(values, mean, dtype=mean.dtype) * gain, 0)
    return scaled, observed, observed.sum(axis=1) * ~np.isinf(values).any(axis=1)
