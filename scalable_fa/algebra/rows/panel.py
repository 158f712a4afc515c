"""A panel of rows as the engine delivers it, and its passage to the units that a model works in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.kernels.masks import scaled_entries
from scalable_fa.algebra.types import Array, Storable

CACHED_ENTRIES = 2**16
KEEP_OUT_OF_RANGE = "To keep such values, use open_data(..., valid_range=False) (--no-valid-range)."


class BadValueError(ValueError):
    """An entry that cannot be used. The arguments are its kind, row, column and the remedy."""

    def __str__(self) -> str:
        kind, row, column, remedy = self.args
        return f"The input has {kind} at row {row}, column {column}. {remedy}"


@dataclass(frozen=True)
class Panel(Storable):
    """Rows of the input: floats with NaN for gaps, their row numbers, and their weights if any."""

    values: Array
    index: Array
    weights: Array | None = None

    def take(self, rows: Array | slice) -> Panel:
        """The rows that a mask, an index or a slice selects."""
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
            return self
        return Panel(self.values[rows], self.index[rows], None if self.weights is None else self.weights[rows])

    def weighted(self) -> Panel:
        """The rows that count: a weight of zero is the same as leaving the row out."""
        return self if self.weights is None else self.take(self.weights > 0)

    def whole(self) -> Panel:
        """Itself, for a kernel that takes either a panel or its compact form."""
        return self

    def values_at(self, rows: Array, columns: Array) -> Array:
        """The values at some places among the rows, in some columns."""
        return self.values[np.ix_(rows, columns)]

    def merge(self, other: Panel) -> Panel:
        """These rows followed by those of `other`."""
        weights = None if self.weights is None or other.weights is None else np.r_[self.weights, other.weights]
        return Panel(np.concatenate([self.values, other.values]), np.r_[self.index, other.index], weights)

    def refuse(self, bad: Array, kind: str, remedy: str, columns: Array | None = None) -> None:
        """Raise if any entry is `bad`, which covers `columns`."""
        if bad.any():
            row, column = np.argwhere(bad)[0]
            raise BadValueError(kind, int(self.index[row]), int(column if columns is None else columns[column]), remedy)

    def gaps(self, columns: Array | None = None, selected: Array | None = None) -> Array | None:
        """Where `columns` are missing, or None if nowhere. An infinity is an error.

        `selected` is the values of those columns, if the caller has them.
        """
        values = select_columns(self.values, columns) if selected is None else selected
        finite = np.isfinite(values)
        if finite.all():
            return None
        self.refuse(np.isinf(values), "an infinity", "Replace it with NaN to treat it as missing.", columns)
        return ~finite


def _cached_runs(values: Array) -> Iterator[slice]:
    """Slices of so few rows that they stay in the cache from one operation to the next."""
    step = max(1, CACHED_ENTRIES // max(values.shape[1], 1) if values.flags.c_contiguous else len(values))
    return (slice(start, start + step) for start in range(0, len(values), step))


def select_columns(values: Array, columns: Array | None) -> Array:
    """`values[:, columns]` for rising `columns`, with no copy when they are all there."""
    if columns is None or len(columns) == values.shape[1]:
        return values
    return values.take(columns, axis=1, mode="clip")  # which spares a check of each index


def widened(values: Array, columns: Array, width: int, elsewhere: float = 0) -> Array:
    """Values whose last axis is some `columns`, spread over all `width` of them."""
    wide = np.full_like(values, elsewhere, shape=(*values.shape[:-1], width))
    wide[..., columns] = values
    return wide


def row_hash(index: Array, seed: int) -> Array:
    """A uniform number in [0, 1) for each row number, so that random choices do not depend on chunking."""
    state = (index.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for multiplier in (0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93):
        state = (state ^ (state >> np.uint64(32))) * np.uint64(multiplier)
    return (state >> np.uint64(11)) / 2.0**53


def fold_of_rows(seed: int, folds: int, index: Array) -> Array:
    """Each run of `folds` rows gives one to every fold, from a random start: equal folds with no cycle."""
    return (index + (row_hash(index // folds, seed) * folds).astype(int)) % folds


@dataclass(frozen=True)
class Rows:
    """A panel's rows in the model's units. Gaps hold zero, and the mask `observed` is None where there are none."""

    values: Array
    observed: Array | None
    weights: Array

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def mask(self) -> Array:
        """`observed` as numbers of the values' type, to multiply by."""
        assert self.observed is not None
        return self.observed.astype(self.values.dtype)

    def take(self, rows: Array | slice) -> Rows:
        return Rows(self.values[rows], None if self.observed is None else self.observed[rows], self.weights[rows])

    def split(self) -> Iterator[Rows]:
        """Complete rows apart from the others, since they share one posterior covariance."""
        complete = None if self.observed is None else np.all(self.observed, axis=1)
        if complete is None or complete.mean() < 0.1:
            yield self
            return
        yield Rows(self.values[complete], None, self.weights[complete])
        if not complete.all():
            yield self.take(~complete)


@dataclass(frozen=True)
class Scaling(Storable):
    """The map from a panel to `(x[columns] - mean) * gain`.

    `present` lists the unmasked features, by which a row is judged empty or incomplete; `columns` are those of
    them that the model describes. `missing` is the policy for gaps; or "none" where the data is known to have none;
    or "fill" to keep even empty rows.
    """

    present: Array
    columns: Array
    mean: Array
    gain: Array
    missing: str

    def rows(self, panel: Panel, dtype: DTypeLike = np.float64, compiled: bool = False) -> tuple[Rows, Array | slice]:
        """The usable rows of a panel, and which rows those are."""
        values = select_columns(panel.values, self.columns)
        weights = np.ones(len(values)) if panel.weights is None else panel.weights
        if compiled and self.missing in ("marginalize", "mean", "fill") and len(self.columns) == len(self.present):
            scaled, observed, counts = scaled_entries(
                values, self.mean.astype(dtype), self.gain.astype(dtype), compiled=True
            )
            if counts.all():  # else a row is to be left out or refused
                masked = self.missing != "mean" and (counts < len(self.columns)).any()
                return Rows(scaled, observed if masked else None, weights), slice(None)
        usable: Array | slice = slice(None)
        gaps = None
        if self.missing != "none":
            gaps = panel.gaps(self.present, values if len(self.present) == len(self.columns) else None)
        if gaps is not None:
            usable = self._usable(panel, gaps)
            if not np.all(usable):
                panel = panel.take(usable)
                values = values[usable]
                gaps = gaps[usable]
                weights = weights[usable]
            if len(self.columns) < len(self.present):
                gaps = select_columns(gaps, np.searchsorted(self.present, self.columns))
        own_copy = len(self.columns) < panel.values.shape[1] and values.dtype == dtype
        gaps = gaps if gaps is not None and gaps.any() else None
        values = self._scaled(values, gaps, values if own_copy else np.empty_like(values, dtype))
        return Rows(values, None if gaps is None or self.missing == "mean" else ~gaps, weights), usable

    def _scaled(self, values: Array, gaps: Array | None, out: Array) -> Array:
        """`out`, filled with the values in the model's units and zero in any gaps."""
        mean = self.mean.astype(out.dtype)
        gain = self.gain.astype(out.dtype) if (self.gain != 1).any() else None
        for rows in _cached_runs(out):
            some = np.subtract(values[rows], mean, out=out[rows], dtype=out.dtype)
            if gain is not None:
                some *= gain
            if gaps is not None:
                zero_gaps(some, gaps[rows])
        return out

    def shortfall(self, dtype: DTypeLike) -> Array:
        """What remains of the mean in rows that were centred in `dtype`, to which the mean had to be rounded."""
        return (self.mean - self.mean.astype(dtype)) * self.gain

    def _usable(self, panel: Panel, gaps: Array) -> Array:
        """Which rows the policy for gaps keeps."""
        if self.missing == "raise":
            refuse_gaps(panel, gaps, self.present)
        if self.missing == "fill":
            return np.ones(len(gaps), bool)
        return ~(np.any(gaps, axis=1) if self.missing == "drop_rows" else np.all(gaps, axis=1))


def refuse_gaps(panel: Panel, gaps: Array, columns: Array | None = None) -> None:
    """Raise at the first gap, as `missing="raise"` asks."""
    remedy = 'Fill it, or change missing="raise" to "marginalize", "drop_rows" or "drop_features".'
    outside = gaps & is_out_of_range(select_columns(panel.values, columns))
    panel.refuse(outside, "a missing value (outside the valid range)", f"{remedy} {KEEP_OUT_OF_RANGE}", columns)
    panel.refuse(gaps, "a missing value (NaN)", remedy, columns)


def zero_gaps(values: Array, gaps: Array) -> Array:
    """Zero the gaps in place. Masking the bits has no branch to mispredict, so it is several times faster."""
    bits = values.view(f"i{values.itemsize}")
    np.bitwise_and(bits, gaps.view(np.int8) - np.int8(1), out=bits)
    return values


def out_of_range_gap(dtype: DTypeLike) -> Array:
    """The NaN that stands for a value outside its variable's valid range.

    Its spare bits tell it from other gaps, and survive slicing, joining and casting. So the first pass can count such
    values wherever they were read, and no reader needs a way to report back.
    """
    return np.array(0x7FE5A000, np.uint32).view(np.float32).astype(dtype)


def is_out_of_range(values: Array) -> Array:
    """Where the values are `out_of_range_gap`."""
    if values.dtype.kind != "f":
        return np.zeros(values.shape, bool)
    bits = f"u{values.itemsize}"
    return values.view(bits) == out_of_range_gap(values.dtype).view(bits)
