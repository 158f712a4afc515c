"""What is taken from each row to leave its anomaly: a mean for its group, annual harmonics and a trend."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.rows.panel import Panel, select_columns
from scalable_fa.algebra.types import Array

CACHE_ENTRIES = 2**17


@dataclass(frozen=True)
class Design:
    """The known columns on which each feature is regressed: the terms in time, and then an indicator of each group.

    The terms are the cosine and sine of each harmonic, and then the powers of (time - `origin`) / `span`.

    Attributes
    ----------
    shape : that of the samples. `groups` and `times` broadcast to it.
    groups : each sample's group, from 0 to `n_groups` - 1
    times : each sample's time; for harmonics, in years
    scheme : how these were made from labels, for the layers that know those
    base : which samples give the climatology, if not all do. It broadcasts to `shape`. The trend is that of all.
    """

    shape: tuple[int, ...]
    groups: Array
    n_groups: int
    times: Array
    harmonics: int = 0
    degree: int = 0
    origin: float = 0.0
    span: float = 1.0
    scheme: Any = None
    base: Array | None = None

    @property
    def n_terms(self) -> int:
        """The number of terms in time."""
        return 2 * self.harmonics + self.degree

    @property
    def size(self) -> int:
        """The number of columns."""
        return self.n_terms + self.n_groups

    def at(self, index: Array) -> tuple[Array, Array]:
        """The terms (n, T) and the groups (n) of the rows that have these numbers."""
        position = np.unravel_index(index, self.shape)
        times = np.broadcast_to(self.times, self.shape)[position][:, None]
        angles = 2 * np.pi * (times % 1) * np.arange(1, self.harmonics + 1)
        waves = np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(index), 2 * self.harmonics)
        powers = ((times - self.origin) / self.span) ** np.arange(1, self.degree + 1)
        return np.hstack([waves, powers]), np.broadcast_to(self.groups, self.shape)[position]

    def columns(self, index: Array) -> Array:
        """All the columns (n, K) of some rows."""
        terms, groups = self.at(index)
        return np.hstack([terms, groups[:, None] == np.arange(self.n_groups)])


@dataclass(frozen=True)
class Baseline:
    """A design with its `coefficients` (K, D). A feature's level is NaN in a group in which it was never observed."""

    design: Design
    coefficients: Array

    def remove(self, panel: Panel, columns: Array | None = None, dtype: DTypeLike | None = None) -> Panel:
        """The anomalies of a panel that holds some `columns`, by default all. They are taken in float64."""
        coefficients = select_columns(self.coefficients, columns)
        terms, groups = self.design.at(panel.index)
        anomalies = np.empty_like(panel.values, dtype)
        step = max(1, CACHE_ENTRIES // max(1, anomalies.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):  # in masked features, which may hold anything
            for start in range(0, len(anomalies), step):
                rows = slice(start, start + step)
                expected = _evaluate(coefficients, terms[rows], groups[rows])
                np.subtract(panel.values[rows], expected, out=anomalies[rows], casting="same_kind")
        return replace(panel, values=anomalies)

    def values(self, index: Array) -> Array:
        """What is removed from the rows that have these numbers, (n, D)."""
        return _evaluate(self.coefficients, *self.design.at(index))

    def knows(self, columns: Array) -> bool:
        """Whether some features have a level in every group."""
        return bool(self._known[columns].all())

    def factors(self, index: Array, columns: Array, dtype: DTypeLike) -> tuple[Array, Array, Array]:
        """`values` in C `columns` as their mean (C) plus a product of `left` (n, k) and `right` (k, C) in `dtype`.

        Unknown levels count as 0.
        """
        terms, groups = self.design.at(index)
        present = np.unique(groups)
        n_terms = self.design.n_terms
        left = np.hstack([terms, groups[:, None] == present[1:]])
        middle = left.mean(axis=0)
        first = self._zero_for_unknown[n_terms + present[0]].take(columns, mode="clip")
        mean = first.copy()
        right = np.empty((len(middle), len(columns)), dtype)
        for place, number in enumerate([*range(n_terms), *(n_terms + present[1:])]):  # a row at a time stays in cache
            row = self._zero_for_unknown[number].take(columns, mode="clip")
            if number >= n_terms:
                row -= first
            right[place] = row
            row *= middle[place]
            mean += row
        return mean, (left - middle).astype(dtype), right

    @cached_property
    def _known(self) -> Array:
        return np.all(np.isfinite(self.coefficients), axis=0)

    @cached_property
    def _zero_for_unknown(self) -> Array:
        return np.where(np.isfinite(self.coefficients), self.coefficients, 0)


def _evaluate(coefficients: Array, terms: Array, groups: Array) -> Array:
    n_terms = terms.shape[1]
    values = coefficients[n_terms + groups]
    if n_terms:
        values += terms @ coefficients[:n_terms]
    return values
