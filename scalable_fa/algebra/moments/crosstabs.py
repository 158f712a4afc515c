"""The contingency tables of all pairs of items, which merge over blocks whichever answers each block has."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.notes import FeatureError, Note
from scalable_fa.algebra.rows.panel import Panel, select_columns
from scalable_fa.algebra.types import Array, Storable

MOST_CATEGORIES = 20  # of one item
MOST_IN_ALL = 2560  # categories, or else so many for each item:
MOST_ON_AVERAGE = 7
RUN = 2048  # weighted rows whose indicators are multiplied at once


def most_categories(width: int) -> int:
    """The most categories that so many items may have together."""
    return min(MOST_CATEGORIES * width, max(MOST_IN_ALL, MOST_ON_AVERAGE * width))


@dataclass(frozen=True)
class Crosstabs(Storable):
    """Burt's table: `counts` (K, K) has the weight of the rows that fall in each two of K categories.

    Each category is one of the `codes` (K) of one of the `items` (K), of which there are `width`. They are sorted by
    item, and then by code. A gap is in no category, so each pair of items has the rows that answer both.
    """

    width: int
    items: Array
    codes: Array
    counts: Array

    @classmethod
    def of(cls, panel: Panel, columns: Array, whole: bool) -> Crosstabs:
        """The tables of some `columns`; if `whole`, of only the rows that have all of them."""
        panel = panel.weighted()
        if whole:
            panel = panel.take(~np.any(np.isnan(select_columns(panel.values, columns)), axis=1))
        width = panel.values.shape[1]
        # In float32, a code is the same whichever type a file stores it in.
        answers = np.ascontiguousarray(select_columns(panel.values, columns).T, np.float32)
        ordered = np.sort(answers)
        is_first = ~np.isnan(ordered)
        is_first[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
        places, at = np.divmod(np.flatnonzero(is_first), max(ordered.shape[1], 1))
        codes = ordered[places, at]
        _check_size(columns[places], width)
        del ordered, is_first
        if panel.weights is None:
            counts = _counted(answers, places, codes)
        else:
            counts = _weighed(answers, places, codes, panel.weights)
        return cls(width, columns[places], codes.astype(float), counts)

    def merge(self, other: Crosstabs) -> Crosstabs:
        """The tables of both sets of rows."""
        if np.array_equal(self.items, other.items) and np.array_equal(self.codes, other.codes):
            return replace(self, counts=self.counts + other.counts)
        both = np.c_[np.r_[self.items, other.items], np.r_[self.codes, other.codes]]
        categories, places = np.unique(both, axis=0, return_inverse=True)
        items = categories[:, 0].astype(int)
        _check_size(items, self.width)
        counts = np.zeros((len(items), len(items)))
        for part, own in zip((self, other), np.split(places.ravel(), [len(self.items)]), strict=True):
            counts[np.ix_(own, own)] += part.counts
        return Crosstabs(self.width, items, categories[:, 1], counts)

    def emptied(self) -> Crosstabs:
        """The tables of no rows."""
        return Crosstabs(self.width, self.items[:0], self.codes[:0], np.zeros((0, 0)))

    def times(self, scale: float) -> Crosstabs:
        """The tables with every row's weight multiplied by `scale`."""
        return replace(self, counts=self.counts * scale)

    def reorder(self, order: Array) -> Crosstabs:
        """The tables of the items that `order` lists, numbered as they stand there."""
        items, kept = np.nonzero(order[:, None] == self.items)
        return Crosstabs(len(order), items, self.codes[kept], self.counts[np.ix_(kept, kept)])

    @property
    def sizes(self) -> Array:
        """The number of each item's categories."""
        return np.bincount(self.items, minlength=self.width)

    def by_item(self, values: Array) -> Array:
        """A value for each category, as a row for each item that is padded with NaN."""
        sizes = self.sizes
        padded = np.full((self.width, sizes.max()), np.nan)
        padded[np.arange(sizes.max()) < sizes[:, None]] = values
        return padded

    def of_pairs(self, first: Array, second: Array) -> Array:
        """The stacked tables of some pairs of items, which must all have one shape."""
        rows, columns = (
            np.searchsorted(self.items, items)[:, None] + np.arange(self.sizes[items[0]]) for items in (first, second)
        )
        return self.counts[rows[:, :, None], columns[:, None]]

    @property
    def reveals_rows(self) -> bool:
        """Whether all rows in some category are alike, as when it has only one. Its counts then spell that row out."""
        return bool(((self.counts == 0) | (self.counts >= self.counts.diagonal() * (1 - 1e-9))).all(axis=0).any())


def _counted(answers: Array, items: Array, codes: Array) -> Array:
    """Burt's table of `answers` (D, n). A category has a bit for each row, so a count is of the bits that two share."""
    size = answers.shape[1]
    packed = np.zeros((len(codes), 8 * -(-size // 64)), np.uint8)
    for bits, item, code in zip(packed, items, codes, strict=True):
        bits[: -(-size // 8)] = np.packbits(answers[item] == code)
    words = packed.view(np.uint64)
    margins = np.bitwise_count(words).sum(axis=1, dtype=float)
    # The first category of an item with no gaps has whatever rows the others leave, and need not be counted.
    _, firsts = np.unique(items, return_index=True)
    complete = np.add.reduceat(margins, firsts) == size
    counted = np.delete(np.arange(len(codes)), firsts[complete])
    words = words[counted]
    counts = np.zeros((len(codes), len(codes)))
    for at, category in enumerate(counted):
        shared = np.bitwise_count(words[at] & words[at:]).sum(axis=1, dtype=np.uint32)
        counts[category, counted[at:]] = counts[counted[at:], category] = shared
    for side in (counts, counts.T):
        side[firsts[complete]] += margins - np.add.reduceat(side, firsts)[complete]
    return counts


def _weighed(answers: Array, items: Array, codes: Array, weights: Array) -> Array:
    """The same of rows with weights."""
    counts = np.zeros((len(codes), len(codes)))
    for start in range(0, len(weights), RUN):
        chosen = answers[items, start : start + RUN] == codes[:, None]
        indicators = chosen * np.sqrt(weights[start : start + RUN], dtype=float)
        counts += indicators @ indicators.T
    return counts


def _check_size(items: Array, width: int) -> None:
    """Refuse more categories than ordered answers have, or than were planned for. `items` has the item of each."""
    if len(many := np.flatnonzero(np.bincount(items) > MOST_CATEGORIES)):
        text = (
            f"Polychoric correlations are for ordered answers, with at most {MOST_CATEGORIES} categories an item. "
            "There are more distinct values in {features}. Leave out such columns, or cut them into categories, or "
            'use correlation="pearson".'
        )
        raise FeatureError(Note.about(many, text))
    if len(items) > most_categories(width):
        raise ValueError(
            f"For polychoric correlations, {width:,} items may have at most {most_categories(width):,} categories in "
            'all, and these have more. Join some categories, take fewer items, or use correlation="pearson".'
        )
