"""Finding fill values that nothing declares, such as -9999 or 9.97e36, among the measurements."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.rows.compact import Compact
from scalable_fa.algebra.rows.panel import Panel, select_columns
from scalable_fa.algebra.types import Array, Storable

NINES = (-999999, -99999, -9999.9, -9999, -999.99, -999.9, -999, 9999, 9999.9, 99999, 999999)
INTEGER_LIMITS = (-(2**31), 1 - 2**31, -32768, -32767, 32767, 65535, 2**31 - 1)
CODES = np.unique(np.r_[NINES, INTEGER_LIMITS, np.array([*NINES, *INTEGER_LIMITS], np.float32)])

# From this size on, a fill is known by its leading digits: round numbers, NetCDF's default and float32's limit.
HUGE = 9e14
HUGE_DIGITS = np.array([1, 1.70141, 2.56, 3.4, 3.402823, 9, 9.9, 9.96921, 9.97, 9.99, 9.999, 9.9999, 10])

ALWAYS_SEARCHED_TO = 8192  # rows; a longer panel is searched only where a sample of its rows gives cause
SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Fills(Storable):
    """Customary fill values that are the least or greatest of a feature in some panel. They may yet be measurements.

    There is an entry for each pair of a feature and a value.

    Attributes
    ----------
    columns, values : the feature and the value
    rows, weights : how many rows hold it, and their weight
    clearances : the distance to the nearest other value in those panels; infinite if they have none
    """

    columns: Array
    values: Array
    rows: Array
    weights: Array
    clearances: Array

    def merge(self, other: Fills) -> Fills:
        """The entries of both sets of rows."""
        keys = np.r_[self.columns + 1j * self.values, other.columns + 1j * other.values]
        pairs, entry = np.unique(keys, return_inverse=True)
        clearances = np.full(len(pairs), np.inf)
        np.minimum.at(clearances, entry, np.r_[self.clearances, other.clearances])
        rows = np.bincount(entry, np.r_[self.rows, other.rows])
        weights = np.bincount(entry, np.r_[self.weights, other.weights])
        return Fills(pairs.real.astype(int), pairs.imag.copy(), rows, weights, clearances)

    def reorder(self, order: Array) -> Fills:
        """The entries of the features in `order`, numbered by their places in it."""
        place = np.full(max(order.max(), self.columns.max(initial=0)) + 1, -1)
        place[order] = np.arange(len(order))
        kept = place[self.columns] >= 0
        entries = Fills(**{name: vector[kept] for name, vector in vars(self).items()})
        return replace(entries, columns=place[entries.columns])

    def plain(self, observed: Array, count: Array, mean: Array, squares: Array) -> Array:
        """Which entries are plainly fills: they make up their whole feature, or lie far from the rest of it.

        The arguments give each feature's observed rows, their weight, their mean and their centred sum of squares.
        """
        columns = self.columns
        other_rows = observed[columns] - np.bincount(columns, self.rows)[columns]
        offsets = self.values - mean[columns]
        with np.errstate(all="ignore"):  # where there are no other rows
            other_weight = count[columns] - np.bincount(columns, self.weights)[columns]
            other_offset = -np.bincount(columns, self.weights * offsets)[columns] / other_weight
            other_squares = squares[columns] - np.bincount(columns, self.weights * offsets**2)[columns]
            deviation = np.sqrt(np.maximum(other_squares / other_weight - other_offset**2, 0))
        distance = np.abs(offsets - other_offset)
        telling = (other_rows >= 5) | (self.rows >= 5) | (np.abs(self.values) >= HUGE)
        outlying = telling & (distance > 8 * deviation) & (self.clearances > distance / 2)
        # As with -999 in a positive quantity that runs into the thousands.
        across_zero = np.isfinite(self.clearances) & (self.clearances >= np.abs(self.values))
        return (other_rows <= 0) | outlying | (across_zero & (self.rows >= 5) & (self.values < 0))


def find_fills(panel: Panel, mean: Array, squares: Array) -> Fills | None:
    """The customary fill values in a panel that has these moments, or None. Clean rows are seldom looked at."""
    with np.errstate(all="ignore"):  # fills may overflow
        columns = _suspects(panel, mean, squares)
    if not len(columns):
        return None
    values = select_columns(panel.values, columns)
    low = np.fmin.reduce(values, axis=0)
    high = np.fmax.reduce(values, axis=0)
    at_low = np.flatnonzero(_is_customary(low))
    at_high = np.flatnonzero(_is_customary(high) & (high > low))
    found = np.r_[at_low, at_high]
    if not len(found):
        return None
    fills = np.r_[low[at_low], high[at_high]]
    values = values[:, found]
    held = values == fills
    rows = held.sum(axis=0).astype(float)
    with np.errstate(over="ignore"):
        clearances = np.fmin.reduce(np.where(held, np.inf, np.abs(values - fills)), axis=0)
    weights = rows if panel.weights is None else panel.weights @ held
    return Fills(columns[found], fills.astype(float), rows, weights, clearances.astype(float))


def find_compact_fills(rows: Compact, seen: Array, mean: Array, squares: Array) -> Fills | None:
    """`find_fills` among the `seen` columns of compact rows. Only columns that may hold a fill are made whole."""
    least = np.abs(CODES).min()
    possible = seen & ~(np.abs(mean) + _reach(rows.weights, squares) < least)
    places = np.flatnonzero(possible[rows.columns])
    columns = rows.columns[places]
    values = rows.dense[:, places] + rows.shift[places]
    if rows.sparse_part is not None:
        large = np.flatnonzero(np.abs(rows.sparse_part.data) >= least)
        suspects = np.unique(rows.sparse_part.indices[large[_is_customary(rows.sparse_part.data[large])]])
        columns = np.r_[columns, suspects[seen[suspects]]]
        values = np.c_[values, rows.sparse_part[:, columns[len(places) :]].toarray()]
    fills = find_fills(Panel(values.astype(rows.dtype), rows.index, rows.weights), mean[columns], squares[columns])
    return fills and replace(fills, columns=columns[fills.columns])


def _reach(weights: Array | None, squares: Array) -> Array:
    """A distance from each column's mean within which all its values lie."""
    lightest = 1.0 if weights is None else weights.min()
    return 1.001 * np.sqrt(np.maximum(squares, 0) / lightest) + 1


def _suspects(panel: Panel, mean: Array, squares: Array) -> Array:
    """The columns whose moments leave room for a fill."""
    reach = _reach(panel.weights, squares)
    columns = np.flatnonzero(~(np.abs(mean) + reach < np.abs(CODES).min()))
    mean = mean[columns]
    reach = reach[columns]
    possible = np.searchsorted(CODES, mean - reach) < np.searchsorted(CODES, mean + reach)
    possible |= ~(np.abs(mean) + reach < HUGE)
    columns = columns[possible]
    size = len(panel.values)
    if size <= ALWAYS_SEARCHED_TO or not len(columns):
        return columns
    # A common fill shows in a sample. A rare one that matters makes the variance far more than the sample's.
    sample = panel.values[:: size // SAMPLED_ROWS, columns]
    weight = size if panel.weights is None else panel.weights.sum()
    sampled_variance = np.nansum((sample - mean[possible]) ** 2, axis=0) / len(sample)
    shown = _is_customary(np.fmin.reduce(sample, axis=0)) | _is_customary(np.fmax.reduce(sample, axis=0))
    return columns[shown | ~(squares[columns] / weight < 2 * sampled_variance)]


def _is_customary(values: Array) -> Array:
    """Which values are commonly used as fills."""
    values = values.astype(float)
    customary = CODES.take(np.searchsorted(CODES, values), mode="clip") == values
    if (huge := np.abs(values) >= HUGE).any():
        digits = 10 ** (np.log10(np.abs(values[huge])) % 1)
        customary[huge] = (np.abs(digits[:, None] / HUGE_DIGITS - 1) < 1e-6).any(axis=1)
    return customary
