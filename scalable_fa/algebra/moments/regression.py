"""Least squares of each feature on a `Design`, over its observed entries, and the moments of what is left.

With X the rows, Z the design's columns and B the coefficients, the anomalies are X - Z B. Their moments follow from
those of X and Z, so the pass that finds B also finds them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.moments.scatter import Gram, Root, Sketch, Truncated, lost_by
from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array, Storable

UNDETERMINED = 1e-12  # of a term's sum of squares; a combination of terms that varies less is left out
ALIASED = 0.005  # the least variance of a combination of harmonics, which is 0.5 over whole years
CACHE_ENTRIES = 2**17
# Shares of a feature's squares, down to which a difference of sums gives those of its anomalies well, and at all.
RESOLVED_SHARE = 1e-8
LOST_SHARE = 1e-12
ROUNDING_SHARE = 1e-27  # of the squares about zero: what float64 leaves of a feature that the design explains wholly


@dataclass(frozen=True)
class Coefficients(Storable):
    """The solution B (K, D), the `rank` of the design, and which features' harmonics are `aliased` (D).

    With a base period, `outside_base` (D) marks the features that lack values there for some group.
    """

    values: Array
    rank: int
    aliased: Array
    outside_base: Array | None = None

    def notes(self, design: Design, used: Array) -> list[Note]:
        """What the user should know of the features that are `used`."""
        notes = []
        if len(lacking := used[np.isnan(self.values[:, used]).any(axis=0)]):
            text = (
                f"{len(lacking)} feature(s), such as {{feature}}, are never observed in some group of the climatology. "
                "There they have no anomaly: they count as gaps, and are not filled. Larger groups, or "
                'climatology="harmonic", would cover them.'
            )
            notes.append(Note.about(lacking, text))
        if design.harmonics and len(aliased := used[self.aliased[used]]):
            text = (
                f"{len(aliased)} feature(s), such as {{feature}}, are observed in too little of the year to fix its "
                'harmonics, which may be far off at other times of the year. Use climatology="month".'
            )
            notes.append(Note.about(aliased, text))
        if self.outside_base is not None and len(outside := used[self.outside_base[used]]):
            text = (
                f"{len(outside)} feature(s), such as {{feature}}, have no value within base_period for some group of "
                "the climatology. There the whole record gives their climatology."
            )
            notes.append(Note.about(outside, text))
        return notes


@dataclass(frozen=True)
class Regression(Storable):
    """The normal equations of each feature. Those that have their gaps in the same rows share one of P patterns.

    Attributes
    ----------
    pattern : (D), each feature's
    counts : (G, P), the weight of the observed rows in each group
    crosses : (G, T, P), their sums of each term
    products : (T, T, P), the sums of the terms' products
    sums : (K, D), Z'X
    base : the equations of the rows in the base period alone, if there is one
    """

    pattern: Array
    counts: Array
    crosses: Array
    products: Array
    sums: Array
    base: Regression | None = None

    @classmethod
    def of(cls, design: Design, panel: AnyPanel) -> Regression:
        """The kernel. Anything that is not finite is a gap here; a survey of the same rows refuses infinities."""
        whole = cls._of_rows(design, panel.weighted())
        if design.base is None:
            return whole
        inside = np.broadcast_to(design.base, design.shape)[np.unravel_index(panel.index, design.shape)]
        return replace(whole, base=whole if inside.all() else cls._of_rows(design, panel.take(inside).weighted()))

    @classmethod
    def _of_rows(cls, design: Design, panel: AnyPanel) -> Regression:
        if isinstance(panel, Compact) and panel.sparse_part is None and panel.finite:
            values, columns, shift, width = panel.dense, panel.columns, panel.shift, panel.width
            observed = np.ones((len(values), 1), bool)
            patterns = np.zeros(len(columns), int)
        else:
            panel = panel.whole()
            width = panel.values.shape[1]
            columns, shift = np.arange(width), np.zeros(width)
            values, observed, patterns = _by_pattern(panel.values)
        terms, groups = design.at(panel.index)
        weights = np.ones(len(terms)) if panel.weights is None else panel.weights
        members = scipy.sparse.csr_array((weights, (groups, np.arange(len(groups)))), (design.n_groups, len(groups)))
        mask = np.pad(observed, ((0, 0), (0, 1))).astype(float)  # the last pattern is that of a column that is not held
        counts = members @ mask
        crosses = np.zeros((design.n_groups, design.n_terms, mask.shape[1]))
        products = np.zeros((design.n_terms, design.n_terms, mask.shape[1]))
        for number, term in enumerate(terms.T):
            crosses[:, number] = (members * term) @ mask
            products[number] = (terms.T * (weights * term)) @ mask
        present = np.unique(groups)
        held = np.r_[np.arange(design.n_terms), design.n_terms + present]
        left = np.vstack([terms.T, groups == present[:, None]]) * weights
        sums = np.zeros((design.size, width))
        with np.errstate(over="ignore", invalid="ignore"):  # overflow is reported from the moments
            sums[np.ix_(held, columns)] = _product(left, values) + np.outer(left.sum(axis=1), shift)
        pattern = np.full(width, mask.shape[1] - 1)
        pattern[columns] = patterns
        return cls(pattern, counts, crosses, products, sums)

    def merge(self, other: Regression) -> Regression:
        """The equations of both sets of rows."""
        choices = other.counts.shape[1]
        pairs, pattern = np.unique(self.pattern * choices + other.pattern, return_inverse=True)
        own, theirs = np.divmod(pairs, choices)
        return Regression(
            pattern,
            self.counts[..., own] + other.counts[..., theirs],
            self.crosses[..., own] + other.crosses[..., theirs],
            self.products[..., own] + other.products[..., theirs],
            self.sums + other.sums,
            self.base and other.base and self.base.merge(other.base),
        )

    def with_more_groups(self, more: int) -> Regression:
        """The same equations, with some groups at the end that have no rows."""

        def longer(values: Array) -> Array:
            return np.concatenate([values, np.zeros((more, *values.shape[1:]))])

        base = self.base and self.base.with_more_groups(more)
        counts = longer(self.counts)
        return Regression(self.pattern, counts, longer(self.crosses), self.products, longer(self.sums), base)

    def reweighted(self, scale: float) -> Regression:
        """The same with every row's weight multiplied by `scale`."""
        sums = (values * scale for values in (self.counts, self.crosses, self.products, self.sums))
        counts, crosses, products, totals = sums
        return Regression(self.pattern, counts, crosses, products, totals, self.base and self.base.reweighted(scale))

    def reorder(self, order: Array) -> Regression:
        """The equations of the features in `order`."""
        base = self.base and self.base.reorder(order)
        return replace(self, pattern=self.pattern[order], sums=self.sums[:, order], base=base)

    def solve(self, harmonics: int) -> Coefficients:
        """Least squares. With a base period, all rows give the trend, and what it leaves there the climatology."""
        whole = self._least_squares(harmonics)
        if self.base is None:
            return whole
        waves, trend, levels = np.split(whole.values, [2 * harmonics, len(self.products)])
        own = self.base._without_trend(trend)._least_squares(harmonics)
        own_waves, own_levels = np.split(own.values, [2 * harmonics])
        lacking = np.isnan(own_levels) & ~np.isnan(levels)
        outside = lacking.any(axis=0)
        values = np.vstack([np.where(outside, waves, own_waves), trend, np.where(lacking, levels, own_levels)])
        return Coefficients(values, whole.rank, np.where(outside, whole.aliased, own.aliased), outside)

    def _without_trend(self, trend: Array) -> Regression:
        """The equations of the other terms, for rows that have lost the last terms times `trend` (degree, D)."""
        n_terms = len(self.products)
        kept = n_terms - len(trend)
        sums = np.delete(self.sums, np.s_[kept:n_terms], axis=0)
        with np.errstate(over="ignore", invalid="ignore"):
            for term, slopes in enumerate(trend, kept):
                sums -= np.vstack([self.products[:kept, term], self.crosses[:, term]])[:, self.pattern] * slopes
        return Regression(self.pattern, self.counts, self.crosses[:, :kept], self.products[:kept, :kept], sums)

    def _least_squares(self, harmonics: int) -> Coefficients:
        """The terms are fitted to what varies within the groups, and each group's level is what they leave."""
        n_terms = len(self.products)
        counts = np.where(self.counts > 0, self.counts, np.inf)
        means = self.crosses / counts[:, None]
        within = self.products.T - np.einsum("gtp,gup->ptu", self.crosses, means)
        inverse, ranks = _pseudo_inverse(within, self.products.diagonal())
        term_sums, group_sums = np.split(self.sums, [n_terms])
        with np.errstate(over="ignore", invalid="ignore"):
            levels = group_sums / counts[:, self.pattern]
            slopes = np.zeros_like(term_sums)
            for number in range(n_terms):
                spread = term_sums[number] - (self.crosses[:, number, self.pattern] * levels).sum(axis=0)
                slopes += inverse[self.pattern, number].T * spread
            for number in range(n_terms):
                levels -= means[:, number, self.pattern] * slopes[number]
        levels[self.counts[:, self.pattern] == 0] = np.nan
        waves = within[:, : 2 * harmonics, : 2 * harmonics]
        aliased = np.linalg.eigvalsh(waves).min(axis=1, initial=np.inf) < ALIASED * self.counts.sum(axis=0)
        rank = (ranks + (self.counts > 0).sum(axis=0)).max()
        return Coefficients(np.vstack([slopes, levels]), int(rank), aliased[self.pattern])

    def about(self, mean: Array) -> Array:
        """Z'X (K, D), with `mean` taken from X."""
        return self.sums - np.vstack([self.crosses.sum(axis=0), self.counts])[:, self.pattern] * mean


def _by_pattern(values: Array) -> tuple[Array, Array, Array]:
    """The values with zero in the gaps; the observed rows (n, P) of some patterns; and each column's pattern."""
    observed = np.isfinite(values)
    if observed.all():
        return values, observed[:, :1], np.zeros(values.shape[1], int)
    filled_rows = observed.any(axis=1)
    counts = observed.sum(axis=0)
    irregular = np.flatnonzero((counts > 0) & (counts < filled_rows.sum()))
    patterns = (counts > 0).astype(int)
    patterns[irregular] = 2 + np.arange(len(irregular))
    masks = np.column_stack([np.zeros(len(values), bool), filled_rows, observed[:, irregular]])
    return np.where(observed, values, 0), masks, patterns


def _product(left: Array, values: Array) -> Array:
    """`left @ values` in float64. The values are converted a tile at a time, which stays in cache."""
    product = np.zeros((len(left), values.shape[1]))
    rows = min(len(values), 512)
    columns = CACHE_ENTRIES // max(rows, 1)
    for top in range(0, len(values), max(rows, 1)):
        for start in range(0, values.shape[1], columns):
            tile = values[top : top + rows, start : start + columns].astype(float, copy=False)
            product[:, start : start + columns] += left[:, top : top + rows] @ tile
    return product


def _pseudo_inverse(matrices: Array, sizes: Array) -> tuple[Array, Array]:
    """The inverses and ranks of symmetric matrices (P, T, T), whose rounding is in proportion to `sizes` (P, T)."""
    scale = 1 / np.sqrt(np.where(sizes > 0, sizes, 1))
    values, vectors = np.linalg.eigh(matrices * scale[:, :, None] * scale[:, None])
    kept = values > UNDETERMINED
    vectors *= scale[:, :, None]
    return (vectors / np.where(kept, values, np.inf)[:, None]) @ vectors.mT, kept.sum(axis=1)


def beside_design(design: Design, masked: Array | None, panel: Panel) -> Panel:
    """The rows with the design's columns after their own. An empty row stays empty."""
    gaps = np.isnan(panel.values) if masked is None else np.isnan(panel.values) | masked
    known = np.where(gaps.all(axis=1, keepdims=True), np.nan, design.columns(panel.index))
    return replace(panel, values=np.hstack([panel.values, known]))


@dataclass(frozen=True)
class Regressed(Storable):
    """What one pass learns for anomalies: the `regression`, and the `moments` of the raw rows.

    Where those have an exact scatter, they cover the design's columns as well, after the features.
    """

    moments: Moments
    regression: Regression

    def merge(self, other: Regressed) -> Regressed:
        """That of both sets of rows."""
        return Regressed(self.moments.merge(other.moments), self.regression.merge(other.regression))

    def reweighted(self, scale: float) -> Regressed:
        """The same with every row's weight multiplied by `scale`."""
        return Regressed(self.moments.reweighted(scale), self.regression.reweighted(scale))

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.regression.pattern)

    def raw(self) -> Moments:
        """The moments of the features alone."""
        if len(self.moments.mean) == self.width:
            return self.moments
        raw = self.moments.reorder(np.arange(self.width))
        return replace(raw, scatter=Root.of(raw.scatter.matrix)) if type(raw.scatter) is Root else raw

    def reorder(self, order: Array) -> Regressed:
        """The same with the features in `order`, if the scatter is exact."""
        columns = np.r_[order, np.arange(self.width, len(self.moments.mean))]
        return Regressed(self.moments.reorder(columns), self.regression.reorder(order))

    def with_more_groups(self, more: int) -> Regressed:
        """The same with some groups at the end that have no rows, if the scatter is exact."""

        def wider(values: Array) -> Array:
            return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, more)])

        moments = self.moments
        last = {name: getattr(moments, name) for name in ("seen", "holes", "count")}
        vectors: dict[str, Any] = {name: np.pad(vector, (0, more), "edge") for name, vector in last.items()}
        vectors |= {name: np.pad(getattr(moments, name), (0, more)) for name in ("mean", "squares")}
        if moments.extremes is not None:
            vectors["extremes"] = np.pad(moments.extremes, ((0, 0), (0, more)))
        scatter = moments.scatter
        if isinstance(scatter, Gram):
            scatter = Gram(np.pad(scatter.matrix, (0, more)))
        elif isinstance(scatter, Truncated):
            scatter = scatter.changed(wider(scatter.matrix), wider)
        elif isinstance(scatter, Root):
            scatter = Root(wider(scatter.matrix))
        return Regressed(replace(moments, scatter=scatter, **vectors), self.regression.with_more_groups(more))

    def coefficients(self, design: Design) -> Coefficients:
        """The least-squares fit. It is exact for a constant feature."""
        found = self.regression.solve(design.harmonics)
        moments = self.moments
        constant = np.flatnonzero(((moments.squares == 0) & (moments.count > 0))[: self.width] & (not moments.dropped))
        slopes, levels = np.split(found.values, [design.n_terms])
        slopes[:, constant] = 0
        levels[:, constant] = np.where(np.isnan(levels[:, constant]), np.nan, moments.mean[constant])
        return found

    def anomalies(self, design: Design, coefficients: Array, probe: Array | None = None) -> Moments:
        """The moments of the anomalies. Their scatter holds among the features that have no gaps.

        A sketch must be of rows of which none was dropped, and needs the `probe` that it was made with. With a
        base period the scatter must be exact.
        """
        moments = self.moments
        width = self.width
        about_mean = coefficients.copy()
        about_mean[design.n_terms :] -= moments.mean[:width]
        about_mean[np.isnan(about_mean) | (moments.count[:width] == 0)] = 0
        mean = np.zeros(width)
        scatter = moments.scatter
        if isinstance(scatter, Gram):
            half = scatter.matrix[:, :width] - scatter.matrix[:, width:] @ about_mean
            matrix = half[:width] - about_mean.T @ half[width:]
            scatter = Gram((matrix + matrix.T) / 2)
            squares = scatter.matrix.diagonal()
        elif isinstance(scatter, Root):
            matrix = scatter.matrix[:, width:] @ -about_mean
            matrix += scatter.matrix[:, :width]
            if isinstance(scatter, Truncated):
                scatter = scatter.changed(matrix, lambda lost: lost[..., :width])
            else:
                scatter = Root.of(matrix)
            squares = np.einsum("nd,nd->d", scatter.matrix, scatter.matrix) + lost_by(scatter)
        else:
            explained = np.where(moments.count > 0, self.regression.about(moments.mean), 0)
            squares = moments.squares - (explained * about_mean).sum(axis=0)
            if isinstance(scatter, Sketch) and probe is not None:
                scatter = Sketch(scatter.matrix - (probe @ explained.T) @ about_mean, np.zeros(len(probe)))
        if moments.dropped or self.regression.base is not None:
            mean = -moments.mean[width:] @ about_mean
        return replace(self.raw(), mean=mean, squares=np.maximum(squares, 0), scatter=scatter)


def flattened(anomalies: Moments, raw: Moments, share: float = 0.0) -> Moments:
    """The moments with each feature made constant whose anomalies are only rounding, or under a `share` of it."""
    flat = is_flat(anomalies.squares, raw.squares, raw.count * raw.mean**2, share)
    scatter = anomalies.scatter
    if isinstance(scatter, Gram | Root):
        scatter = scatter.select(np.arange(len(flat)), np.where(flat, 0.0, 1.0))
    return replace(anomalies, squares=np.where(flat, 0, anomalies.squares), scatter=scatter)


def is_flat(squares: Array, raw_squares: Array, mean_squares: Array, share: float = 0.0) -> Array:
    """Which features' anomalies, with these `squares`, are only the rounding of their raw values and their mean."""
    return squares <= share * raw_squares + ROUNDING_SHARE * (raw_squares + mean_squares)
