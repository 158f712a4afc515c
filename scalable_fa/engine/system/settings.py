"""The `scalable_fa.*` settings, which live in Dask's config.

A row of `SETTINGS` is all that a new setting needs: a cluster file then accepts and checks it, and a flag of the
same name in `cli.run.Running` sets it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import dask
from dask.utils import parse_bytes, parse_timedelta


class Kind(NamedTuple):
    """A kind of value: its `description` for messages, how it is converted, and a test of the converted value."""

    description: str
    convert: Callable[[Any], Any]
    is_valid: Callable[[Any], bool] = lambda _: True

    def parse(self, value: Any) -> Any:
        """The converted value, or None if it is not of this kind."""
        try:
            converted = self.convert(value)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            return None
        return converted if self.is_valid(converted) else None


def _bytes(value: Any) -> int:
    if isinstance(value, bool) or value == "":  # which Dask would read as 0 or 1 bytes
        raise ValueError(value)
    return parse_bytes(value)


def _names(value: Any) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else value
    return tuple(name.strip() for text in texts for name in text.split(","))


SIZE = Kind('a size such as "4GiB"', _bytes, lambda size: size > 0)
SIZE_OR_ZERO = Kind('a size such as "4GiB" or 0', _bytes, lambda size: size >= 0)
DURATION = Kind('a duration such as "10 minutes"', lambda text: float(parse_timedelta(text)), lambda time: time > 0)
COUNT = Kind("a whole number above 0", lambda count: count, lambda count: type(count) is int and count > 0)
SWITCH = Kind("true or false", bool)
NAMES = Kind("a list of names", _names)


class Setting(NamedTuple):
    """What messages call a setting, its kind, and its default. With None, its reader works the default out."""

    title: str
    kind: Kind
    default: Any = None


SETTINGS = {
    "memory": Setting("memory budget", SIZE),
    "scratch": Setting("scratch limit", SIZE_OR_ZERO),
    "compiled": Setting("setting compiled", SWITCH),
    "progress": Setting("setting progress", SWITCH),
    "allow_absent_chunks": Setting("setting allow_absent_chunks", SWITCH, False),
    "trust": Setting("setting trust", NAMES, ()),
    "wait_timeout": Setting("setting wait_timeout", DURATION, 60.0),
    "cluster.workers": Setting("number of workers", COUNT),
    "cluster.threads": Setting("number of threads", COUNT, 1),
    "cluster.memory": Setting("memory of a worker", SIZE),
    "cluster.jobs": Setting("number of jobs", COUNT, 1),
}


def setting(name: str, default: Any = None) -> Any:
    """The checked value of `scalable_fa.<name>`. If it is not set: `default`, or else the default in `SETTINGS`."""
    row = SETTINGS[name]
    value = dask.config.get(f"scalable_fa.{name}", None)
    if value is None:
        return row.default if default is None else default
    if (parsed := row.kind.parse(value)) is None:
        raise ValueError(f"The {row.title} {value!r} is not {row.kind.description}.")
    return parsed


def configured(values: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """A context in which the settings have these values, by name."""
    return dask.config.set({f"scalable_fa.{name}": value for name, value in values.items()})
