"""Ignoring warnings in one thread alone.

`warnings.catch_warnings` swaps the filters of the whole process, so two threads that use it can silence a third, and
leave it so. The filters here have categories that cover a warning only in a thread that has asked for quiet.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ASKED: ContextVar[frozenset[type]] = ContextVar("quiet", default=frozenset())


class _WhereAsked(type):
    def __subclasscheck__(cls, _: type) -> bool:
        return cls in _ASKED.get()


class _Named(Warning, metaclass=_WhereAsked):
    """The category of filters for particular messages."""


class _Any(Warning, metaclass=_WhereAsked):
    """The category of the filter for all messages."""


class _Users:
    """The blocks that are inside `ignoring`, counted."""

    lock = threading.Lock()
    count = 0


@contextmanager
def ignoring(message: str = "") -> Iterator[None]:
    """A context in which this thread gives no warnings that begin with the pattern `message`; by default, none."""
    category = _Named if message else _Any
    token = _ASKED.set(_ASKED.get() | {category})
    with _Users.lock:
        _Users.count += 1
        warnings.filterwarnings("ignore", message, category)
    try:
        yield
    finally:
        _ASKED.reset(token)
        with _Users.lock:
            _Users.count -= 1
            if not _Users.count:
                warnings.filters[:] = [entry for entry in warnings.filters if entry[2] not in (_Named, _Any)]  # type: ignore
