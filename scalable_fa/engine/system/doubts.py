"""Doubts: an input that can be read in two ways, with different answers, stops the run until the user settles it.

A warning is only for a result that is right. Where the right reading is known it is taken, and there is no doubt.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from scalable_fa.engine.system.settings import setting

_remembered: ContextVar[frozenset[str]] = ContextVar("remembered", default=frozenset())
_collected: ContextVar[list[DoubtError] | None] = ContextVar("collected", default=None)


class DoubtError(ValueError):
    """The input can be read in more than one way, and the answer depends on which is meant.

    Parameters
    ----------
    name : str
        The kind of doubt. Listing it in the setting `scalable_fa.trust` goes on regardless.
    text : str
        What was found, where, and the usual fix.
    """

    def __init__(self, name: str, text: str) -> None:
        super().__init__(name, text)
        self.name = name
        self.text = text

    def __str__(self) -> str:
        setting_it = f'dask.config.set({{"scalable_fa.trust": ["{self.name}"]}})'
        return f"{self.text} To go on regardless, use {setting_it} (--trust {self.name})."


def trusted() -> frozenset[str]:
    """The names of the doubts that are settled here. A task cannot ask: it must be told when its graph is built."""
    return frozenset(setting("trust")) | _remembered.get()


def doubt(name: str, text: str) -> None:
    """Raise a `DoubtError`, unless doubts of that name are settled or are only being collected."""
    if (collected := _collected.get()) is not None:
        collected.append(DoubtError(name, text))
    elif name not in trusted():
        raise DoubtError(name, text)


@contextmanager
def trusting(names: Iterable[str]) -> Iterator[None]:
    """A context, in this thread alone, in which more doubts are settled: those that a model remembers from its fit."""
    token = _remembered.set(_remembered.get() | frozenset(names))
    try:
        yield
    finally:
        _remembered.reset(token)


@contextmanager
def collecting() -> Iterator[list[DoubtError]]:
    """A context, in this thread alone, in which doubts are added to a list and not raised."""
    collected: list[DoubtError] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
