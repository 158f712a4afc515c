"""Steps such as a logarithm, which are done to each block as it is read, and the way back from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
import scipy.sparse

from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array

Steps: TypeAlias = tuple[str, ...]

TOTAL = "total"
ROW_TOTAL = 10_000
NODES = 8  # of the Gauss-Hermite rule that takes a deviation back through the steps


@dataclass(frozen=True)
class Step:
    """A function of each entry, and its inverse. Its domain is above `least`, and holds that too if it is `closed`."""

    forward: Callable[..., Array]
    inverse: Callable[[Array], Array]
    least: float
    closed: bool
    remedy: str

    def excludes(self, values: Any) -> Any:
        """Which values are outside the domain. A gap is not."""
        return values < self.least if self.closed else values <= self.least


def _square(values: Array) -> Array:
    return np.maximum(values, 0) ** 2


RAW_VALUES = "Give raw values, which have not been centred or scaled."
STEPS = {
    TOTAL: Step(np.positive, np.positive, 0, True, RAW_VALUES),  # once each row is divided by its scale
    "log1p": Step(np.log1p, np.expm1, -1, False, RAW_VALUES),
    "log": Step(np.log, np.exp, 0, False, 'For values that may be zero, such as counts, use "log1p" or "sqrt".'),
    "sqrt": Step(np.sqrt, _square, 0, True, RAW_VALUES),
}


def checked_steps(given: Any) -> Steps:
    """The parameter `preprocess` in its one spelling."""
    steps = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(name, str) and name in STEPS for name in steps) or steps.count(TOTAL) > 1:
        raise ValueError(
            f'preprocess must be None, one of {", ".join(map(repr, STEPS))}, or a list of them with "total" at most '
            f"once; not {given!r}."
        )
    return steps


def spelling(given: Any) -> str | None:
    """The parameter as text, such as "total,log1p". A slash parts the steps of two fields."""
    if isinstance(given, list | tuple) and not all(isinstance(item, str) for item in given):
        return "/".join(spelling(item) or "" for item in given)
    return ",".join(checked_steps(given)) or None


def undone(steps: Steps, values: Array, scales: Array | None = None) -> Array:
    """Values as they were before some steps. Without the rows' `scales`, the way back ends at "total"."""
    for name in reversed(steps):
        if name == TOTAL and scales is None:
            break
        with np.errstate(over="ignore"):
            values = values * scales if name == TOTAL else STEPS[name].inverse(values)
    return values


def undone_deviations(steps: Steps, means: Array, deviations: Array, scales: Array | None) -> Array:
    """The root mean square distance of undone normal values from their undone `means`."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(NODES)
    centres = undone(steps, means, scales)
    squares = np.zeros_like(centres)
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        squares += weight * (undone(steps, means + node * deviations, scales) - centres) ** 2
    return np.sqrt(squares)


def row_totals(table: Any) -> Array:
    """The sum of each row's observed entries, in float64."""
    if not scipy.sparse.issparse(table):
        totals = table.sum(axis=1, dtype=np.float64)
        gappy = np.isnan(totals)
        totals[gappy] = np.nansum(table[gappy], axis=1, dtype=np.float64)
        return totals
    totals = np.zeros(table.shape[0])
    filled = np.diff(table.indptr) > 0
    starts = table.indptr[:-1][filled]
    totals[filled] = np.add.reduceat(table.data, starts)  # pairwise, so float32 loses little
    if not np.isfinite(totals).all():
        totals[filled] = np.add.reduceat(np.where(np.isnan(table.data), 0, table.data), starts, dtype=np.float64)
    return totals


@dataclass(frozen=True)
class Place:
    """Where a table lies in its field: its `rows`, their weights if any, and its `columns` unless it has all."""

    rows: Array
    weights: Array | None = None
    columns: Array | None = None


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The steps of one field, which is so many `parts` of a matrix.

    Attributes
    ----------
    used : (D), the columns, in the order in which they are stored, that the model needs. A total counts all.
    name_of : the name of a column, for errors
    """

    steps: Steps
    parts: int
    used: Array
    name_of: Callable[[int], str]

    def __call__(self, table: Any, place: Place, totals: Array | None = None) -> tuple[Any, Array | None]:
        """A copy of a dense or CSR table of floats after the steps, and what "total" divided its rows by.

        The rows' `totals` are needed where it has only some of the columns. A value outside a step's domain is an
        error where it counts, and elsewhere becomes a gap. A sparse table loses the columns that are not used.
        """
        scales = None
        if TOTAL not in self.steps:
            table = self._narrowed(table)
        for number, name in enumerate(self.steps):
            summed = TOTAL in self.steps[number:]
            if scipy.sparse.issparse(table) and name != TOTAL:
                table = _canonical(table)
            table = self._within_domain(name, table, place, summed)
            if name != TOTAL:
                table = _of_entries(STEPS[name].forward, table)
                continue
            totals = row_totals(table) if totals is None else totals
            if np.isinf(totals).any():  # which would turn the row into zeros and a gap
                table = self._without(np.isinf, name, table, place, summed)
            scales = np.where(totals > 0, totals / ROW_TOTAL, 1)
            table = _divided(self._narrowed(table), scales)
        return table, scales

    def before_total(self) -> Preprocessing:
        """The steps whose results are summed to the totals. Every column counts in those."""
        return Preprocessing(self.steps[: self.steps.index(TOTAL)], self.parts, np.ones_like(self.used), self.name_of)

    def _narrowed(self, table: Any) -> Any:
        """A sparse table without the entries that nothing will look at."""
        if not scipy.sparse.issparse(table) or self.used.all():
            return table
        kept = np.flatnonzero(self.used[table.indices])
        pointers = kept.searchsorted(table.indptr).astype(table.indptr.dtype)
        return scipy.sparse.csr_array((table.data[kept], table.indices[kept], pointers), table.shape)

    def _within_domain(self, name: str, table: Any, place: Place, summed: bool) -> Any:
        step = STEPS[name]
        sparse = scipy.sparse.issparse(table)
        if sparse and step.excludes(0):
            needed = np.flatnonzero(self.used | summed)
            lacking = np.diff(table.indptr) < len(needed)
            for row in np.flatnonzero(lacking if place.weights is None else lacking & (place.weights > 0))[:1]:
                held = table.indices[table.indptr[row] : table.indptr[row + 1]]
                self._refuse(name, 0, place.rows[row], np.setdiff1d(needed, held)[0])
        least = np.fmin.reduce(table.data if sparse else table, axis=None, initial=np.inf)
        return self._without(step.excludes, name, table, place, summed) if step.excludes(least) else table

    def _without(self, is_bad: Callable[[Array], Array], name: str, table: Any, place: Place, summed: bool) -> Any:
        """The table with gaps for its bad entries, or an error if one of them counts."""
        sparse = scipy.sparse.issparse(table)
        values = table.data if sparse else table
        bad = is_bad(values)
        rows, columns = (axis[bad] for axis in table.tocoo().coords) if sparse else np.nonzero(bad)
        columns = columns if place.columns is None else place.columns[columns]
        counted = self.used[columns] | summed
        if place.weights is not None:
            counted &= place.weights[rows] > 0
        for first in np.flatnonzero(counted)[:1]:
            self._refuse(name, values[bad][first], place.rows[rows[first]], columns[first])
        return _with_values(table, np.where(bad, np.nan, values))

    def _refuse(self, name: str, value: float, row: int, column: int) -> NoReturn:
        step = STEPS[name]
        where = f"at row {row}, column {column} ({self.name_of(int(column))})"
        domain = f"finite values {'of at least' if step.closed else 'above'} {step.least}"
        if earlier := self.steps[: self.steps.index(name)]:
            found = f"after {' and '.join(map(repr, earlier))} the input has {value:g} {where}"
            raise ValueError(f"The step {name!r} of preprocess needs {domain}, but {found}. {step.remedy}")
        raise ValueError(
            f"The step {name!r} of preprocess needs {domain}, but the input has {value:g} {where}. {step.remedy} If "
            f"the value marks a gap, use open_data(..., missing_value={value:g}) (--missing-value={value:g})."
        )


def _canonical(table: Any) -> Any:
    """A CSR array in which no entry is the sum of several."""
    if not table.has_canonical_format:
        table = table.copy()
        table.sum_duplicates()
    return table


def _with_values(table: Any, values: Array) -> Any:
    """A table with other values for its stored entries."""
    if not scipy.sparse.issparse(table):
        return values
    return scipy.sparse.csr_array((values, table.indices, table.indptr), table.shape)


def _of_entries(function: Callable[..., Array], table: Any) -> Any:
    """A function of the stored entries. Gaps keep their bits, which tell those that were outside a valid range."""
    values = table.data if scipy.sparse.issparse(table) else table
    results = function(values)
    np.copyto(results, values, where=np.isnan(values))
    return _with_values(table, results)


def _divided(table: Any, scales: Array) -> Any:
    scales = scales.astype(table.dtype)
    if scipy.sparse.issparse(table):
        return _with_values(table, table.data / np.repeat(scales, np.diff(table.indptr)))
    return table / scales[:, None]


@dataclass(frozen=True)
class Reversible:
    """Rows as they were given, beside their `preprocessed` panel and what "total" divided them by."""

    values: Array
    index: Array
    preprocessed: Panel
    scales: Array | None


def undoing(steps: Steps, function: Callable[[Any], Array], panel: Any) -> Array:
    """The features that a function gives, with the steps after any "total" undone."""
    return undone(steps, function(panel))


def undoing_changes(steps: Steps, function: Callable[[Panel], Array], rows: Reversible) -> Array:
    """The rows as they were given, with each entry that a function changes taken back to their units.

    The function gives values (n, D), or values above their deviations (n, 2, D).
    """
    panel = rows.preprocessed
    results = function(panel)
    values = results if results.ndim == 2 else results[:, 0]
    changed = np.isnan(rows.values) | ((values != panel.values) & ~np.isnan(panel.values))
    scales = None if rows.scales is None else np.broadcast_to(rows.scales[:, None], values.shape)[changed]
    means = values[changed].astype(np.float64)
    if results.ndim == 3:
        results[:, 1][changed] = undone_deviations(steps, means, results[:, 1][changed], scales)
    values[...] = rows.values
    values[changed] = undone(steps, means, scales)
    return results
