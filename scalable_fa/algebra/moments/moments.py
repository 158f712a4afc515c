"""Centred moments that merge: all that one pass can learn about the data, gaps included."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.crosstabs import Crosstabs
from scalable_fa.algebra.moments.fills import Fills, merge_extremes
from scalable_fa.algebra.moments.memory import Memory
from scalable_fa.algebra.moments.scatter import FilledGram, Gram, Root, Scatter, Sketch
from scalable_fa.algebra.notes import FeatureError, Note
from scalable_fa.algebra.rows.panel import KEEP_OUT_OF_RANGE, widened
from scalable_fa.algebra.types import Array, Storable

# Weights that sum to no more than this count as one row: variances divide by the sum less 1, which is then only the
# rounding of weights that were scaled to sum to 1.
ONE_ROW = 1.05


class NoCompleteRowError(ValueError):
    """Every row was left out for its gaps."""


@dataclass(frozen=True)
class Moments(Storable):
    """Moments of the rows that are not empty.

    `count`, `mean` and `squares` cover each feature's observed entries. `scatter` is exact among the features
    that have no `holes`. With `whole`, only rows that have every feature `seen` are included.
    `out_of_range` counts the gaps that stand for values outside a valid range, in rows that were left out too.
    `fills` holds the values that may be undeclared codes for gaps, if there are any, and `extremes` (2, D) the least
    and greatest of each feature's other values, if they are known. `dropped` counts the rows that `whole` has left
    out. `square_weight` is the sum of the squares of the rows' weights, or NaN if that is not known.
    `memory` is that of the rows, once a whole pass has shown it. `tables` are kept of ordered answers.
    """

    size: int
    weight: float
    seen: Array
    holes: Array
    count: Array
    mean: Array
    squares: Array
    scatter: Gram | Root | Sketch | None
    whole: bool = False
    out_of_range: int = 0
    fills: Fills | None = None
    dropped: int = 0
    square_weight: float = np.nan
    extremes: Array | None = None
    memory: Memory | None = None
    tables: Crosstabs | None = None

    @classmethod
    def empty(cls, seen: Array, whole: bool) -> Moments:
        zeros = np.zeros(len(seen))
        return cls(0, 0.0, seen, zeros, zeros, zeros, zeros, None, whole)

    @property
    def is_exact(self) -> bool:
        """Whether the scatter holds the whole covariance."""
        return isinstance(self.scatter, Gram | Root)

    @property
    def exact_scatter(self) -> Scatter:
        """The scatter, for a caller who knows that it `is_exact`."""
        assert isinstance(self.scatter, Gram | Root)
        return self.scatter

    def agree(self, other: Moments, tolerance: float) -> bool:
        """Whether two sets of moments could be of the same rows. `tolerance` is in deviations of each feature."""
        if self.size != other.size or (self.holes != other.holes).any():
            return False
        seen = self.count > 0
        count, mean, squares = self.count[seen], self.mean[seen], self.squares[seen]
        slack = tolerance * (np.sqrt(squares / count) + 1e-3 * np.abs(mean))  # a large mean has its own rounding
        if (np.abs(other.count[seen] - count) > tolerance * count).any():
            return False
        if (np.abs(other.mean[seen] - mean) > slack).any():
            return False
        if (np.abs(np.sqrt(other.squares[seen] / count) - np.sqrt(squares / count)) > slack).any():
            return False
        if not (self.is_exact and other.is_exact):
            return True
        # The correlations are compared along a few directions, which takes no copy of a D x D matrix.
        varying = (self.holes == 0) & (self.squares > 1e-6 * self.count * self.mean**2)
        directions = np.zeros((4, len(varying)))
        directions[:, varying] = np.random.default_rng(0).normal(size=(4, varying.sum())) / self.squares[varying] ** 0.5
        ours, theirs = (moments.exact_scatter.projected(directions) for moments in (self, other))
        return not (np.abs(ours - theirs) > tolerance * varying.sum()).any()

    def check(self) -> None:
        """Raise if there are no usable rows, or their squares have overflowed."""
        if not self.seen.any():
            raise ValueError(self._explained("There is nothing to fit: all values are missing, or have weight zero."))
        if not self.size:
            text = 'Every row has a missing value, so missing="drop_rows" leaves none. '
            raise NoCompleteRowError(self._explained(text + "Use another policy, or fill the gaps."))
        if len(huge := np.flatnonzero(~np.isfinite(self.squares))):
            text = (
                "The values of {feature} are too large to square. Rescale them, or mark fill values as NaN, "
                "as open_data(..., missing_value=...) (--missing-value) does."
            )
            raise FeatureError(Note.about(huge, text))

    def refuse_gaps(self, who: str, columns: Array | None = None, remedy: str | None = None) -> None:
        """Raise if any of `columns`, by default all, has scattered gaps, which `who` cannot handle."""
        gappy = np.flatnonzero((self.holes > 0) & (self.count > 0))
        if columns is not None:
            gappy = np.intersect1d(gappy, columns)
        if len(gappy):
            remedy = remedy or (
                'Use missing="drop_rows" or "drop_features", or fit the data itself with solver="auto", which '
                "marginalises gaps."
            )
            text = (
                f"{who} needs complete rows, but {len(gappy)} feature(s) have missing values (NaN), such as "
                f"{{feature}}. {remedy}"
            )
            raise FeatureError(Note.about(gappy, self._explained(text)))

    def _explained(self, complaint: str) -> str:
        """A complaint about gaps, with their cause if it lies in a valid range."""
        return " ".join([complaint, *(note.text for note in self.notes())])

    def notes(self) -> list[Note]:
        """A note if values were outside a valid range."""
        text = f"{self.out_of_range} value(s) were outside the valid range of their variable, and were taken as gaps."
        return [Note(f"{text} {KEEP_OUT_OF_RANGE}")] if self.out_of_range else []

    def merge(self, other: Moments) -> Moments:
        """The moments of both sets of rows."""
        seen = self.seen | other.seen
        out_of_range = self.out_of_range + other.out_of_range
        dropped = self.dropped + other.dropped
        # Rows that lack a feature seen elsewhere looked whole in their own panel, and turn out not to be.
        kept = [part for part in (self, other) if part.size and (not self.whole or (part.seen == seen).all())]
        if len(kept) < 2:
            alone = kept[0] if kept else Moments.empty(seen, self.whole)
            dropped += self.size + other.size - alone.size
            tables = alone.tables if kept else self.tables and self.tables.emptied()
            return replace(alone, seen=seen, out_of_range=out_of_range, dropped=dropped, tables=tables)
        count = self.count + other.count
        share = other.count / np.where(count > 0, count, 1)
        step = other.mean - self.mean
        bridge = step * np.sqrt(self.count * share)
        extremes = merge_extremes(self.extremes, other.extremes)
        fills = self.fills.merge(other.fills) if self.fills and other.fills else self.fills or other.fills
        return Moments(
            self.size + other.size,
            self.weight + other.weight,
            seen,
            self.holes + other.holes,
            count,
            self.mean + share * step,
            self.squares + other.squares + bridge**2,
            self._merge_scatter(other, bridge, share * step),
            self.whole,
            out_of_range,
            fills and fills.beyond(extremes),
            dropped,
            self.square_weight + other.square_weight,
            extremes,
            self._merge_memory(other),
            self.tables and other.tables and self.tables.merge(other.tables),
        )

    def _merge_memory(self, other: Moments) -> Memory | None:
        if self.memory is None or other.memory is None:
            return other.memory if self.memory is None else self.memory
        return self.memory.merge(other.memory, other.weight / (self.weight + other.weight))

    @property
    def counted_rows(self) -> float:
        """The rows that a test may count: the sum of the weights, or Kish's number if they are not whole numbers."""
        fractional = self.memory is not None and self.memory.fractional
        return self.weight * self.kish_scale if fractional else self.weight

    def effective_rows(self, curve: str = "features") -> float:
        """The independent rows that these are worth, by one of the curves of their `Memory`."""
        if not self.memory:
            return self.counted_rows
        return max(self.counted_rows / self.memory.inflation(curve), min(self.counted_rows, 2))

    @property
    def kish_scale(self) -> float:
        """The factor that makes the weights sum to Kish's effective number of rows, (sum w)² / sum w².

        Kish (1965), Survey Sampling, section 11.7.
        """
        return self.weight / self.square_weight if self.square_weight > 0 else 1.0

    def reweighted(self, scale: float) -> Moments:
        """The moments with every row's weight multiplied by `scale`."""
        if scale == 1:
            return self
        return replace(
            self,
            weight=self.weight * scale,
            count=self.count * scale,
            squares=self.squares * scale,
            scatter=self.scatter and self.scatter.times(scale),
            fills=self.fills and replace(self.fills, weights=self.fills.weights * scale),
            square_weight=self.square_weight * scale**2,
            tables=self.tables and self.tables.times(scale),
        )

    def _merge_scatter(self, other: Moments, bridge: Array, moved: Array) -> Gram | Root | Sketch | None:
        """`moved` is how far the merge moves this one's mean."""
        first, second = self.scatter, other.scatter
        if isinstance(first, Gram) and isinstance(second, Gram) and FilledGram in (type(first), type(second)):
            own = FilledGram.of(first, self.weight).shifted(-moved)
            return own + FilledGram.of(second, other.weight).shifted(other.mean - self.mean - moved)
        if isinstance(first, Sketch) and isinstance(second, Sketch):
            return first.merge(second, bridge, self.weight, other.weight)
        if isinstance(first, Gram | Root) and isinstance(second, Gram | Root):
            return first.merge(second, bridge)
        return None

    def with_gaps_at_the_mean(self) -> Moments:
        """The moments with each gap set to its feature's mean. A `Root` must have been made of such rows."""
        observed = self.count > 0
        scatter = self.scatter
        if isinstance(scatter, Gram):
            scatter = Gram(scatter.matrix, columns=scatter.columns)
        holes = np.where(observed, 0, self.holes)
        return replace(self, holes=holes, count=np.where(observed, self.weight, 0), scatter=scatter, fills=None)

    def widened(self, columns: Array, width: int, whole_scatter: bool = True) -> Moments:
        """As the moments of `width` features, of which these are the `columns` and the others were never seen.

        Without `whole_scatter`, a `Gram` stays as small as it is.
        """
        elsewhere = {"seen": False, "holes": self.size, "count": 0, "mean": 0, "squares": 0}
        vectors: dict[str, Any] = {
            name: widened(getattr(self, name), columns, width, value) for name, value in elsewhere.items()
        }
        if isinstance(self.scatter, Gram) and not whole_scatter:
            scatter: Any = replace(self.scatter, columns=columns)
        else:
            scatter = self.scatter and self.scatter.widened(columns, width)
        extremes = None if self.extremes is None else widened(self.extremes, columns, width, np.nan)
        fills = self.fills and replace(self.fills, columns=columns[self.fills.columns])
        return replace(self, scatter=scatter, extremes=extremes, fills=fills, **vectors)

    def reorder(self, order: Array) -> Moments:
        scatter = self.exact_scatter.select(order, np.ones(len(order))) if self.is_exact else None
        vectors = {name: getattr(self, name)[order] for name in ("seen", "holes", "count", "mean", "squares")}
        extremes = None if self.extremes is None else self.extremes[:, order]
        fills = self.fills and self.fills.reorder(order)
        tables = self.tables and self.tables.reorder(order)
        return replace(self, scatter=scatter, fills=fills, extremes=extremes, tables=tables, **vectors)


@dataclass(frozen=True)
class Several(Storable):
    """Statistics that share a pass. The last few may have `names`."""

    items: tuple[Any, ...]
    names: tuple[str, ...] = ()

    @property
    def unnamed(self) -> tuple[Any, ...]:
        """The statistics that have no name."""
        return self.items[: len(self.items) - len(self.names)]

    @property
    def named(self) -> dict[str, Any]:
        """The others."""
        return dict(zip(self.names, self.items[len(self.unnamed) :], strict=True))

    def merge(self, other: Several) -> Several:
        """A statistic that one side lacks, as part of a pass from an earlier release may, is left out."""
        ours, theirs = self.named, other.named
        names = tuple(name for name in ours if name in theirs)
        pairs = [*zip(self.unnamed, other.unnamed, strict=False), *((ours[name], theirs[name]) for name in names)]
        return Several(tuple(first.merge(second) for first, second in pairs), names)


@dataclass(frozen=True)
class Sums(Storable):
    """The simplest statistic: arrays that add."""

    terms: tuple[Array, ...]

    def merge(self, other: Sums) -> Sums:
        return Sums(tuple(first + second for first, second in zip(self.terms, other.terms, strict=True)))


def square_weight(weights: Array | None, size: int) -> float:
    """The sum of the squared weights of `size` rows, which may have none."""
    return float(size if weights is None else weights @ weights)
