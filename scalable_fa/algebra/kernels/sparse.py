"""Taking in a CSR block: sorting out its columns, and summing them and their products. Its structure must be sound."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from scalable_fa.algebra.kernels.twins import with_compiled_twin
from scalable_fa.algebra.types import Array

SPARSE = -1
DROPPED = -2


@with_compiled_twin
def sparse_column_sums(table: Any, weights: Array) -> Array:
    """Three rows in float64, of each column's stored entries: their weight, their weighted sum and sum of squares."""
    each = np.repeat(weights, np.diff(table.indptr))
    weighted = each * table.data
    terms = (each, weighted, weighted * table.data)
    return np.array([np.bincount(table.indices, term, table.shape[1]) for term in terms], np.float64)


@with_compiled_twin
def sort_columns(table: Any, places: Array) -> tuple[Array, Any]:
    """A table in two parts: a dense one, and a CSR array as wide as the table.

    `places` gives each column's place in the dense part, which rises with it; or says `SPARSE`, or `DROPPED`.
    """
    others = np.flatnonzero(places == SPARSE).astype(table.indices.dtype)
    rest = table[:, others]
    sparse_part = scipy.sparse.csr_array((rest.data, others[rest.indices], rest.indptr), table.shape)
    return table[:, np.flatnonzero(places >= 0)].toarray(), sparse_part


@with_compiled_twin
def sparse_gram(table: Any, weights: Array) -> Array:
    """The weighted sums of the products of the columns, (D, D) in float64. Each row's indices must rise."""
    return (table.T.tocsr() @ (scipy.sparse.diags_array(weights) @ table)).toarray()
