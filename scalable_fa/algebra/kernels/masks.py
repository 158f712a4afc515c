"""Sums over the entries that are observed: products with the mask of some rows.

Where gaps come in runs, as under clouds, the compiled twin takes the difference of a running sum over each run instead.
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
