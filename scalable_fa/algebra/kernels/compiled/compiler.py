"""How every loop is compiled: on its first call, without the GIL, and into Numba's cache."""

from __future__ import annotations

import hashlib
import pickle
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

from scalable_fa.algebra.types import Array

# Sums may be reordered and products fused, so that loops vectorise. NaN and infinity keep their meaning.
OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

# For a helper that a `Loop` calls. It must stand in the loop's own file, whose changes alone renew the cache.
inlined = numba.njit(inline="always", **OPTIONS)


class Loop:
    """A function that is compiled for each combination of its arguments' types. Use it as a decorator.

    Numba's cache numbers a function's versions with no lock, so processes that compile at once, for other types or on
    other processors, could load each other's code. Here each version has a name, and so files, of its own.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._versions: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        kinds = tuple(map(_kind, arguments))
        if kinds not in self._versions:
            with self._lock:
                if kinds not in self._versions:
                    self._versions[kinds] = self._compile(tuple(map(numba.typeof, arguments)))
        return self._versions[kinds](*arguments)

    def _compile(self, types: tuple[Any, ...]) -> Callable[..., Any]:
        function = FunctionType(self._function.__code__, self._function.__globals__)
        processor = cpu_target.target_context.codegen().magic_tuple()
        digest = hashlib.sha256(repr((types, processor)).encode()).hexdigest()
        function.__qualname__ += f"_{digest[:16]}"
        try:
            return numba.njit([types], cache=True, **OPTIONS)(function)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # nowhere to write, or a damaged cache
            return numba.njit([types], **OPTIONS)(function)


def _kind(argument: Any) -> Any:
    """What decides an argument's type. For an array, Numba takes ten times as long to tell."""
    if isinstance(argument, np.ndarray):
        flags = argument.flags
        return argument.dtype, argument.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable
    return numba.typeof(argument)


def read_only(values: Array) -> Array:
    """An input as a loop takes it: contiguous, and in float32 if it is in float16, which Numba lacks.

    It cannot be written, as some inputs cannot, so that one version of the loop serves all.
    """
    view = np.ascontiguousarray(values, np.float32 if values.dtype == np.float16 else None).view()
    view.flags.writeable = False
    return view


def csr_arrays(table: Any) -> tuple[Array, Array, Array]:
    """The pointers, indices and data of a CSR array as a loop takes them. The first two are unsigned."""
    indices = read_only(table.indices)
    return table.indptr.astype(np.uint64), indices.view(f"u{indices.itemsize}"), read_only(table.data)
