"""One BLAS thread for each Dask thread, unless cores are left over: two pools on the same cores only fight."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded before the controller looks for it
from threadpoolctl import ThreadpoolController


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _Holders:
    """The threads inside `blas_threads`, counted, and the limit that they share."""

    lock = threading.Lock()
    count = 0
    limit: Any = None


@contextmanager
def blas_threads(count: int = 1) -> Iterator[None]:
    """A context in which BLAS uses `count` threads.

    The limit is process-wide, so the first to enter sets it and the last to leave lifts it.
    """
    with _Holders.lock:
        if not _Holders.count:
            _Holders.limit = _controller().limit(limits=count)
        _Holders.count += 1
    try:
        yield
    finally:
        with _Holders.lock:
            _Holders.count -= 1
            if not _Holders.count:
                _Holders.limit.restore_original_limits()
