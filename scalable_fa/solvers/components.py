"""The parameter `n_components`, which may be an integer, a fraction of the variance, a rule or None."""

from __future__ import annotations

from numbers import Integral
from typing import Any, TypeAlias

Components: TypeAlias = int | float | str | None


def is_integer(value: Any) -> bool:
    """Whether a value is a Python or NumPy integer, and not a boolean."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def integer_or_none(wanted: Any) -> int | None:
    """The number of components, if one was given outright."""
    return int(wanted) if is_integer(wanted) else None


def require_integer(wanted: Any, reason: str) -> int:
    """The number of components, where `reason` rules out fractions and rules."""
    if not is_integer(wanted):
        raise ValueError(
            f"n_components={wanted!r} needs the whole spectrum, which is out of reach {reason}. Ask for an integer."
        )
    return int(wanted)
