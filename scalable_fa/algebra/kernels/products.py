"""Products of a dense or CSR table with a thin matrix of the same type."""

from __future__ import annotations

from typing import Any

import numpy as np

from scalable_fa.algebra.kernels.twins import with_compiled_twin
from scalable_fa.algebra.types import Array

LINE_BYTES = 64  # of the processor's cache. The compiled products work on this much of a thin matrix's row at once.


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype | type) -> Array:
    """Zeros that start at the start of a cache line. The compiled products need not copy such a thin matrix."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % LINE_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)


@with_compiled_twin
def times(table: Any, thin: Array) -> Array:
    """A table (n, D) times a thin matrix (D, b)."""
    return table @ thin


@with_compiled_twin
def add_transposed_times(table: Any, thin: Array, total: Array) -> None:
    """Add to `total` (D, b) the transpose of a table (n, D) times a thin matrix (n, b)."""
    total += table.T @ thin
