"""Taking a matrix's columns in another order, with some left out and some that it lacks."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from scalable_fa.algebra.types import Array
from scalable_fa.engine.chunks import dense, is_sparse

GAP = -1  # in an order: a column that is absent, and is read as NaN
UNUSED = -2  # one that is absent and that nothing looks at, so that sparse rows need not store it


def take_columns(table: Any, order: Array) -> Any:
    """The columns that an order lists, of a dense or CSR table. A sparse one stays so."""
    present = order >= 0
    if present.all():
        return table[:, order] if is_sparse(table) else table.take(order, axis=1)
    dtype = table.dtype if table.dtype.kind == "f" else np.dtype(np.float64)
    size = table.shape[0]
    if not is_sparse(table):
        values = dense(table.take(np.maximum(order, 0), axis=1), dtype)
        values[:, ~present] = np.nan
        return values
    found = table[:, order[present]].astype(dtype)
    columns = np.flatnonzero(present).astype(found.indices.dtype)
    spread = scipy.sparse.csr_array((found.data, columns[found.indices], found.indptr), (size, len(order)))
    gaps = scipy.sparse.csr_array(np.where(order == GAP, np.nan, 0).astype(dtype)[None])
    return spread + gaps[np.zeros(size, int)] if gaps.nnz else spread
