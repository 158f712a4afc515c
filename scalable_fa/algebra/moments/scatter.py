"""Three forms of the scatter matrix S = Y'Y of centred rows Y, each with a merge.

Two groups with different means have the scatter Sa + Sb + b b', where the "bridge" b is the difference of the
means times the root of na nb / (na + nb): Chan, Golub and LeVeque (1983), Algorithms for computing the sample
variance, Amer. Statist. 37.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TypeAlias

import numpy as np
import scipy.linalg
from numpy.typing import DTypeLike

from scalable_fa.algebra.rows.panel import widened
from scalable_fa.algebra.types import Array, Storable

CACHE_ROWS = 2048
TILE_COLUMNS = 1024
SKETCH_ROWS = 16
FLOAT32_FROM = 2**21  # entries of a truncated root, from which it is kept in float32: truncation loses far more

# Rounding perturbs entry (i, j) of a Gram matrix by about eps * sqrt(S_ii S_jj), so every eigenvalue keeps a relative
# error of eps over the least eigenvalue of the correlation matrix. These floors on that eigenvalue hold the error
# under 1e-6 for float32 products (whose errors also average out over many panels) and 1e-11 for a Cholesky factor.
FLOAT32_FLOOR = 0.02
CHOLESKY_FLOOR = 1e-4


@dataclass(frozen=True)
class Gram(Storable):
    """S itself; or only its rows and columns at some `columns`, where all of it would be too large.

    The second kind is made once a pass is over. It can be selected from, and cannot be merged.
    """

    matrix: Array
    columns: Array | None = field(default=None, kw_only=True)

    @property
    def gram(self) -> Array:
        """S."""
        assert self.columns is None
        return self.matrix

    def projected(self, rows: Array) -> Array:
        """B S B' for a thin B."""
        rows = rows if self.columns is None else rows[:, self.columns]
        return rows @ self.matrix @ rows.T

    def merge(self, other: Scatter, bridge: Array) -> Gram:
        merged = self.gram + other.gram
        add_outer(merged, bridge)
        return Gram(merged)

    def select(self, columns: Array, gain: Array) -> Gram:
        places = columns if self.columns is None else self.columns.searchsorted(columns)
        matrix = self.matrix[places].take(places, axis=1)
        matrix *= gain
        matrix *= gain[:, None]
        return Gram(matrix)

    def plus_row(self, row: Array) -> Gram:
        return Gram(self.matrix + np.multiply.outer(row, row))

    def times(self, factor: float) -> Gram:
        return self._each(lambda matrix: matrix * factor)

    def widened(self, columns: Array, width: int) -> Gram:
        """As S of `width` features, of which these are the `columns`."""

        def spread(matrix: Array) -> Array:
            wide = np.zeros((width, width))
            wide[np.ix_(columns, columns)] = matrix
            return wide

        return self._each(spread)

    def _each(self, change: Callable[[Array], Array]) -> Gram:
        return replace(self, **{name: change(matrix) for name, matrix in vars(self).items() if name != "columns"})


@dataclass(frozen=True)
class FilledGram(Gram):
    """S of rows whose gaps are set to the mean, with what it takes to move that mean when more rows come.

    With M the mask of observed entries, `sums` is Y'M and `pairs` is M'M.
    """

    sums: Array
    pairs: Array

    @classmethod
    def of(cls, scatter: Gram, weight: float) -> FilledGram:
        """The same scatter; if it is a plain one, of complete rows of this weight."""
        if isinstance(scatter, FilledGram):
            return scatter
        return cls(scatter.matrix, np.zeros_like(scatter.matrix), np.full_like(scatter.matrix, weight))

    def shifted(self, step: Array) -> FilledGram:
        """With `step` added to each observed entry."""
        moved = self.pairs * step[:, None]
        half = (self.sums + moved / 2) * step
        return FilledGram(self.matrix + half + half.T, self.sums + moved, self.pairs)

    def __add__(self, other: FilledGram) -> FilledGram:
        return FilledGram(self.matrix + other.matrix, self.sums + other.sums, self.pairs + other.pairs)


@dataclass(frozen=True)
class Root(Storable):
    """R with R'R = S and at most D rows. It resolves singular values twice as many decades down as S does.

    Merging these is the tall-skinny QR of Demmel, Grigori, Hoemmen and Langou (2012), Communication-optimal parallel
    and sequential QR and LU factorizations, SIAM J. Sci. Comput. 34.
    """

    matrix: Array

    @property
    def gram(self) -> Array:
        """S."""
        return self.matrix.T @ self.matrix

    def projected(self, rows: Array) -> Array:
        """B S B' for a thin B."""
        return (rows @ self.matrix.T) @ (self.matrix @ rows.T)

    @classmethod
    def of(cls, rows: Array) -> Root:
        return cls(np.asarray(np.linalg.qr(rows, mode="r")) if len(rows) > rows.shape[1] else rows)

    def merge(self, other: Scatter, bridge: Array) -> Scatter:
        if isinstance(other, Gram | Truncated):
            return other.merge(self, bridge)
        return Root.of(np.vstack([self.matrix, other.matrix, bridge]))

    def select(self, columns: Array, gain: Array) -> Root:
        matrix = self.matrix.take(columns, axis=1)
        matrix *= gain
        return Root(matrix)

    def plus_row(self, row: Array) -> Root:
        return Root(np.vstack([self.matrix, row]))

    def times(self, factor: float) -> Root:
        return Root(self.matrix * np.sqrt(factor))

    def widened(self, columns: Array, width: int) -> Root:
        """As the root of `width` features, of which these are the `columns`."""
        return Root(widened(self.matrix, columns, width))


@dataclass(frozen=True)
class Truncated(Root):
    """A root of only the leading directions of S, with each feature's sum of squares in the others, which is `lost`.

    `sketch` has random mixtures of the rows that were cut off, if any were: the squared length of its product with a
    direction estimates the scatter that was lost along that.

    Brand (2002), Incremental singular value decomposition of uncertain data with missing values, ECCV.
    """

    lost: Array
    sketch: Array | None = None

    @property
    def gram(self) -> Array:
        """S, as if what was lost were uncorrelated."""
        return super().gram + np.diag(self.lost)

    def merge(self, other: Scatter, bridge: Array) -> Scatter:
        if isinstance(other, Gram):
            return other.merge(self, bridge)
        matrix = np.vstack([self.matrix, other.matrix, bridge], dtype=self.matrix.dtype)
        sketches = [part.sketch for part in (self, other) if isinstance(part, Truncated) and part.sketch is not None]
        return Truncated(matrix, self.lost + lost_by(other), reduce(np.add, sketches) if sketches else None)

    def changed(self, matrix: Array, change: Callable[[Array], Array]) -> Truncated:
        """With another `matrix`, and with the same `change` made to the columns of what was lost."""
        return Truncated(matrix, change(self.lost), None if self.sketch is None else change(self.sketch))

    def select(self, columns: Array, gain: Array) -> Truncated:
        sketch = None if self.sketch is None else self.sketch[:, columns] * gain.astype(self.sketch.dtype)
        return Truncated(super().select(columns, gain).matrix, self.lost[columns] * gain**2, sketch)

    def plus_row(self, row: Array) -> Truncated:
        return replace(self, matrix=super().plus_row(row).matrix)

    def times(self, factor: float) -> Truncated:
        sketch = None if self.sketch is None else self.sketch * factor**0.5
        return Truncated(self.matrix * factor**0.5, self.lost * factor, sketch)


def lost_by(scatter: Scatter) -> Array:
    """Each feature's sum of squares that a scatter does not hold."""
    return scatter.lost if isinstance(scatter, Truncated) else np.zeros(scatter.matrix.shape[1])


def as_root(scatter: Scatter) -> Root:
    """A root of any scatter."""
    if isinstance(scatter, Root):
        return scatter
    deviation = np.sqrt(np.where(scatter.matrix.diagonal() > 0, scatter.matrix.diagonal(), 1))
    values, vectors = np.linalg.eigh(scatter.matrix / np.outer(deviation, deviation))
    real = values > 1e-13 * values[-1]
    return Root(np.sqrt(values[real, None]) * vectors.T[real] * deviation)


def truncated(root: Root, rank: int, gain: Array, seed: int, protected: Array | None = None) -> tuple[Truncated, float]:
    """A root cut to `rank` directions of its features times `gain`, and the largest eigenvalue of what was cut off.

    The product of S with each `protected` direction (k, D) stays exact, and the others are the strongest. Any columns
    beyond those of `gain` are a design's. What they explain of the features is kept whole, so that the regression on
    them stays exact. Each cut of one root needs another `seed`.
    """
    matrix = root.matrix
    width = len(gain)
    tiles = [slice(start, min(start + TILE_COLUMNS, width)) for start in range(0, width, TILE_COLUMNS)]
    design = known = matrix[:, width:].astype(float)
    if protected is not None:
        known = np.hstack([design, sum((matrix[:, tile] * gain[tile]) @ protected[:, tile].T for tile in tiles)])
        rank -= len(protected)
    lengths = np.linalg.norm(known, axis=0)
    explained = scipy.linalg.orth(known[:, lengths > 0] / lengths[lengths > 0], 1e-5) if lengths.any() else known[:, :0]
    rest = np.linalg.qr(explained, mode="complete")[0][:, explained.shape[1] :]
    inner = np.zeros((len(matrix), len(matrix)))
    for tile in tiles:
        scaled = matrix[:, tile] * gain[tile]
        inner += scaled @ scaled.T
    inner = rest.T @ inner @ rest
    values, vectors = np.linalg.eigh(inner)
    weak, strong = np.split(rest @ vectors, [max(len(inner) - rank, 0)], axis=1)
    basis = np.hstack([explained, strong]).T
    kept = np.empty((len(basis), matrix.shape[1]), np.float32 if width * rank > FLOAT32_FROM else np.float64)
    kept[:, width:] = basis @ design
    lost = lost_by(root).copy()
    sketch = np.zeros((SKETCH_ROWS, matrix.shape[1]), kept.dtype)
    if isinstance(root, Truncated) and root.sketch is not None:
        sketch += root.sketch
    mixing = np.random.default_rng(seed).normal(0, SKETCH_ROWS**-0.5, (SKETCH_ROWS, weak.shape[1]))
    for tile in tiles:
        some = matrix[:, tile].astype(float, copy=False)
        kept[:, tile] = basis @ some
        some = weak.T @ some
        lost[tile] += np.einsum("nd,nd->d", some, some)
        sketch[:, tile] += mixing @ some
    return Truncated(kept, lost, sketch), float(values[: weak.shape[1]].max(initial=0))


@dataclass(frozen=True)
class Sketch(Storable):
    """(S B)' for a thin B, with the mean times B, which the merge needs in place of B."""

    matrix: Array
    projected_mean: Array

    def merge(self, other: Sketch, bridge: Array, first: float, second: float) -> Sketch:
        step = other.projected_mean - self.projected_mean
        share = second / (first + second)
        merged = np.multiply.outer(
            bridge.astype(self.matrix.dtype), (step * np.sqrt(first * share)).astype(self.matrix.dtype)
        ).T
        merged += self.matrix
        merged += other.matrix
        return Sketch(merged, self.projected_mean + share * step)

    def times(self, factor: float) -> Sketch:
        return Sketch(self.matrix * factor, self.projected_mean)

    def widened(self, columns: Array, width: int) -> Sketch:
        """As the sketch of `width` features, of which these are the `columns`."""
        return Sketch(widened(self.matrix, columns, width), self.projected_mean)


Scatter: TypeAlias = Gram | Root


def add_outer(matrix: Array, vector: Array, factor: float = 1) -> None:
    """Add `factor` times the outer product of a vector with itself, a few rows at a time so that they stay in cache."""
    step = max(1, 2**15 // max(1, len(vector)))
    for start in range(0, len(vector), step):
        rows = slice(start, start + step)
        matrix[rows] += np.multiply.outer(factor * vector[rows], vector)


def well_conditioned(gram: Array, floor: float) -> bool:
    """Whether every eigenvalue of the correlation matrix is above `floor`."""
    with np.errstate(over="ignore"):
        lowered: Array = gram.astype(
            np.float32 if floor >= FLOAT32_FLOOR / 4 else np.float64
        )  # which is as fine as needed
    np.fill_diagonal(lowered, lowered.diagonal() * (1 - floor))
    (factorise,) = scipy.linalg.get_lapack_funcs(["potrf"], [lowered])
    root, failed = factorise(lowered.T, overwrite_a=True, clean=False)
    return not failed and bool(np.isfinite(root.diagonal()).all())


def mean_and_gram(values: Array, float32: bool) -> tuple[Array, Array] | None:
    """The mean and scatter of complete rows, or None if some value is not finite.

    With `float32`, products are taken in float32 and summed in float64 wherever that provably loses nothing.
    """
    with np.errstate(all="ignore"):
        sample = values[:: max(1, len(values) // 32)]
        if not np.isfinite(sample).all():
            return None
        # A median ignores a wild value, and is exact for a constant column, whose scatter is then exactly zero.
        shift = np.sort(sample, axis=0)[len(sample) // 2]
        found = _shifted_gram(values, shift, np.float32) if float32 and values.dtype == np.float32 else None
        return found or _shifted_gram(values, shift, np.float64)


def _shifted_gram(values: Array, shift: Array, dtype: DTypeLike) -> tuple[Array, Array] | None:
    width = values.shape[1]
    float32 = dtype == np.float32
    gram = np.zeros((width, width))
    total = np.zeros(width)
    step = max(CACHE_ROWS, 8 * width)  # enough to outweigh adding up the products
    buffer = np.empty_like(values[:step], dtype)
    ones = np.ones(len(buffer), dtype)
    for start in range(0, len(values), step):
        rows = values[start : start + step]
        shifted = np.subtract(rows, shift, out=buffer[: len(rows)], dtype=dtype)
        total += ones[: len(rows)] @ shifted
        if not np.isfinite(total).all():
            return None
        gram += shifted.T @ shifted
        if float32 and start == 0 and step < len(values) and not well_conditioned(gram, FLOAT32_FLOOR / 4):
            return None  # give up early on data that would fail the check below
    offset = total / len(values)
    add_outer(gram, offset, -len(values))
    if float32 and not (gram.diagonal().min() > 1e-28 * len(values) and well_conditioned(gram, FLOAT32_FLOOR)):
        return None
    return shift + offset, gram
