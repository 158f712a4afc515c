"""One BLAS thread for each Dask thread, unless cores are left over: two pools on the same cores only fight."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded before the controller looks for it
from threadpoolctl import ThreadpoolController


@cache
def _all_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _libraries(per_thread: bool) -> list[Any]:
    """The BLAS libraries whose limit is each thread's own, as in MKL and builds with OpenMP; or else the others."""
    return [library for library in _all_libraries() if _is_per_thread(library) == per_thread]


def _is_per_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"


def _set_threads(library: Any, count: int) -> None:
    """Set a limit from any thread, as `_Holders` keeps them in step. threadpoolctl 3.8 heeds only the first to ask."""
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


@contextmanager
def _limited(libraries: list[Any], count: int) -> Iterator[None]:
    before = [library.num_threads for library in libraries]
    try:
        for library in libraries:
            _set_threads(library, count)
        yield
    finally:
        for library, threads in zip(libraries, before, strict=True):
            _set_threads(library, threads)


class _Holders:
    """The threads inside `blas_threads`, counted, and the limit that they share."""

    lock = threading.Lock()
    count = 0
    threads = 1
    limit = ExitStack()


@contextmanager
def blas_threads(count: int = 1) -> Iterator[None]:
    """A context in which BLAS uses `count` threads, or as many as it does in a context that is open already.

    Where the limit is the whole process's, the first to enter sets it and the last to leave lifts it.
    """
    with ExitStack() as stack:
        with _Holders.lock:
            _Holders.count += 1
            stack.callback(_leave)
            if _Holders.count == 1:
                _Holders.threads = count
                _Holders.limit.enter_context(_limited(_libraries(per_thread=False), count))
        with _limited(_libraries(per_thread=True), _Holders.threads):
            yield


def _leave() -> None:
    with _Holders.lock:
        _Holders.count -= 1
        if not _Holders.count:
            _Holders.limit.close()
