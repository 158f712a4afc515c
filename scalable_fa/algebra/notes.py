"""Warnings and errors about features, by column number. A layer that knows the labels puts the names in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array, Storable

MOST_LISTED = 12


def listing(names: Iterable[Any]) -> str:
    """The first few names, quoted and with commas between."""
    texts = [repr(name.item() if isinstance(name, np.generic) else name) for name in names]
    return ", ".join(texts[:MOST_LISTED]) + (", ..." if len(texts) > MOST_LISTED else "") or "none"


@dataclass(frozen=True)
class Note(Storable):
    """Something to tell the user about a fit.

    In `text`, `{features}` stands for the names of `columns`, and `{feature}` for the first of them.
    """

    text: str
    columns: tuple[int, ...] = ()
    about_convergence: bool = False

    @classmethod
    def about(cls, columns: Array, text: str) -> Note:
        """A note that keeps only as many columns as a message can name."""
        return cls(text, tuple(columns[: MOST_LISTED + 1].tolist()))

    def worded(self, name_of: Callable[[int], str]) -> str:
        """The text, with names in place of column numbers."""
        if not self.columns:
            return self.text
        names = [name_of(column) for column in self.columns]
        return self.text.format(feature=names[0], features=listing(names))


class FeatureError(ValueError):
    """Some features cannot be fitted. The one argument is a `Note`."""
