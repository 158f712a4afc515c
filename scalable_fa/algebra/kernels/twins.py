"""The choice between a function in NumPy and its compiled twin."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any, TypeVar

R = TypeVar("R")


@cache
def compiler_installed() -> bool:
    """Whether Numba is installed. It is not imported to find out."""
    return find_spec("numba") is not None


def with_compiled_twin(function: Callable[..., R]) -> Callable[..., R]:
    """Give a function the keyword `compiled`, with which its namesake in the folder `compiled` runs in its place.

    The two agree up to rounding. NumPy's also serves a process that cannot import Numba, as a worker may not.
    """
    package, _, module = function.__module__.rpartition(".")

    @cache
    def twin() -> Callable[..., R]:
        try:
            importlib.import_module("numba")
        except ImportError:
            return function
        return getattr(importlib.import_module(f"{package}.compiled.{module}"), function.__name__)

    @wraps(function)
    def either(*arguments: Any, compiled: bool = False) -> R:
        return (twin() if compiled else function)(*arguments)

    return either
