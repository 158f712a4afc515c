"""`Summary`: the count, mean and covariance of some rows, which is all that PCA, PPCA and FA need of them."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.moments import Moments, Survey
from scalable_fa.algebra.scatter import Gram, Root, as_gram
from scalable_fa.algebra.spectrum import EPSILON
from scalable_fa.algebra.types import Array
from scalable_fa.data.integrity import absent_chunks_warning
from scalable_fa.data.layout import Layout
from scalable_fa.data.matching import match, positions
from scalable_fa.data.sources import as_part
from scalable_fa.data.table import Dims, open_table
from scalable_fa.data.weights import with_sample_weight
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.budget import Resources, schedule
from scalable_fa.engine.chunks import dense
from scalable_fa.engine.costs import single_precision, survey_needs

POLICIES = ("marginalize", "drop_rows", "drop_features", "raise")


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """Centred moments of a set of rows. `a + b` is the summary of both sets.

    Make one with `summarize` or `Summary.from_covariance`, and pass it to `fit` in place of the data.
    """

    moments: Moments
    layout: Layout
    epsilon: float = EPSILON  # the precision that the rows were stored at

    @property
    def count(self) -> float:
        """The number of rows, or the sum of their weights."""
        weight = self.moments.weight
        return int(weight) if float(weight).is_integer() else float(weight)

    n_samples = count

    @property
    def mean(self) -> Array:
        """(D), with NaN for a masked feature."""
        return np.where(self.moments.count > 0, self.moments.mean, np.nan)

    @property
    def covariance(self) -> Array:
        """(D, D) with ddof=1. A feature that is masked or has gaps is NaN."""
        assert isinstance(self.moments.scatter, Gram | Root)
        known = np.where((self.moments.count > 0) & (self.moments.holes == 0), 1.0, np.nan)
        return (
            as_gram(self.moments.scatter).matrix
            * np.outer(known, known)
            / (self.count - 1 if self.count > 1 else np.nan)
        )

    def __add__(self, other: Summary) -> Summary:
        if not isinstance(other, Summary):
            return NotImplemented
        if self.moments.whole != other.moments.whole:
            raise ValueError(
                'Only one of these summaries was made with missing="drop_rows". Use one policy for all rows.'
            )
        return Summary(self.moments.merge(other.ordered_as(self.layout)), self.layout, max(self.epsilon, other.epsilon))

    def __radd__(self, other: object) -> Summary:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # so that sum() works

    def __repr__(self) -> str:
        return f"Summary(count={self.count}, features={self.layout.width})"

    def ordered_as(self, layout: Layout) -> Moments:
        order = match(layout, self.layout, "the summary")
        return self.moments if order is None else self.moments.reorder(order)

    @classmethod
    def from_covariance(cls, matrix: Any, n_samples: float, mean: Any = None) -> Summary:
        """From a published covariance (ddof=1) or correlation matrix. A DataFrame also names the features."""
        columns = matrix.columns if isinstance(matrix, pd.DataFrame) else None
        if columns is not None and matrix.index.is_unique and set(matrix.index) == set(columns) and columns.is_unique:
            matrix = matrix.loc[columns]
        covariance = _checked_covariance(matrix)
        width = len(covariance)
        if not (np.isscalar(n_samples) and isinstance(n_samples, int | float | np.number) and 1 < n_samples < np.inf):
            raise ValueError(f"n_samples must be a number above 1, not {n_samples!r}.")
        if isinstance(mean, pd.Series) and columns is not None and not isinstance(mean.index, pd.RangeIndex):
            mean = mean.iloc[positions(columns, mean.index, "The mean does not cover the columns")]
        mean = np.zeros(width) if mean is None else np.array(mean, dtype=float)
        if mean.shape != (width,) or not np.isfinite(mean).all():
            raise ValueError(f"The mean must be {width} finite numbers, one for each feature.")
        scatter, count = covariance * (n_samples - 1), np.full(width, float(n_samples))
        squares = scatter.diagonal().copy()
        moments = Moments(
            int(np.ceil(n_samples)),
            n_samples,
            count > 0,
            np.zeros(width),
            count,
            mean,
            squares,
            Gram(scatter),
        )
        return cls(moments, Layout.plain(width, columns))


def _checked_covariance(matrix: Any) -> Array:
    source = as_part(matrix, "the covariance").source
    if len(source.shape) != 2 or source.shape[0] != source.shape[1] or not source.shape[0]:
        raise ValueError(f"A covariance matrix must be square, but this one has shape {source.shape}.")
    covariance = dense(source[:, :], np.float64)
    if not np.isfinite(covariance).all() or (covariance.diagonal() < 0).any():
        raise ValueError("A covariance matrix must be finite, with both triangles filled in and no negative variance.")
    deviation = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
    correlation = covariance / np.outer(deviation, deviation)
    if np.abs(correlation - correlation.T).max() > 1e-6:
        raise ValueError("A covariance matrix must be symmetric. If it holds one triangle, fill in the other.")
    if np.linalg.eigvalsh(correlation)[0] < -1e-6 * len(correlation):
        raise ValueError(
            "The matrix is not positive semi-definite, so it is not the covariance of any data. Check its entries."
        )
    return (covariance + covariance.T) / 2


def check_policy(missing: Any) -> None:
    if not isinstance(missing, str) or missing not in POLICIES:
        raise ValueError(f"missing must be one of {', '.join(map(repr, POLICIES))}, not {missing!r}.")


def summarize(X: Any, sample_weight: Any = None, dim: Dims = None, *, missing: str = "marginalize") -> Summary:
    """Reduce data to a `Summary` in one pass.

    Masked features and empty rows are skipped. Scattered gaps have no exact summary, so they are an error unless
    `missing` is "drop_rows" or "drop_features".
    """
    check_policy(missing)
    table = with_sample_weight(open_table(X, dim).with_sizes(), sample_weight)
    for warning in absent_chunks_warning(table):
        warnings.warn(warning, stacklevel=2)
    matrix, resources = table.matrix, Resources.find()
    needs = survey_needs("gram", matrix.shape, spectrum=False)
    blocks = Blocks(matrix, schedule(matrix, [needs], resources), resources).prepared()
    moments = blocks.reduce(Survey("gram", missing, single=single_precision(matrix, "gram")), needs, "moments")
    check_moments(moments, table.layout)
    if missing == "marginalize":
        refuse_gaps(moments, table.layout, "A Summary")
    return Summary(moments, table.layout, float(np.finfo(matrix.dtype).eps))


def check_moments(moments: Moments, layout: Layout) -> None:
    if not moments.seen.any():
        raise ValueError("There is nothing to fit: all values are missing, or have weight zero.")
    if not moments.size:
        raise ValueError(
            'Every row has a missing value, so missing="drop_rows" leaves none. Use another policy, or fill the gaps.'
        )
    if not np.isfinite(moments.squares).all():
        name = layout.name_of(int(np.argmin(np.isfinite(moments.squares))))
        raise ValueError(f"The values of {name} are too large to square. Rescale them, or mark fill values as NaN.")


def refuse_gaps(moments: Moments, layout: Layout, who: str, columns: Array | None = None) -> None:
    gappy = np.flatnonzero((moments.holes > 0) & (moments.count > 0))
    if len(gappy := gappy if columns is None else np.intersect1d(gappy, columns)):
        raise ValueError(
            f"{who} needs complete rows, but {len(gappy)} feature(s) have missing values (NaN), such as "
            f"{layout.name_of(gappy[0])}. "
            'Use missing="drop_rows" or "drop_features", or fit the data itself with solver="auto", which '
            "marginalises gaps."
        )
