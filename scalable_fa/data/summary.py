"""`Summary`: the count, mean and covariance of some rows, which is all that PCA, PPCA and FA need of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.moments.moments import ONE_ROW, Moments
from scalable_fa.algebra.moments.regression import Regressed
from scalable_fa.algebra.moments.scatter import Gram, Truncated
from scalable_fa.algebra.notes import FeatureError, listing
from scalable_fa.algebra.spectrum import EPSILON
from scalable_fa.algebra.statistics.fit_indices import Adequacy, adequacy_of, correlation_of
from scalable_fa.algebra.statistics.polychoric import Polychoric
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.coordinates import positions
from scalable_fa.data.align.match import match
from scalable_fa.data.formats.objects import as_part
from scalable_fa.data.layout import Layout
from scalable_fa.data.time.seasons import Scheme
from scalable_fa.data.time.times import Period
from scalable_fa.engine.budget.sizes import bounded
from scalable_fa.engine.chunks import dense
from scalable_fa.engine.system.doubts import doubt

# What a published matrix may take for granted of the rows, and what to tell a user who brings rows to it.
ASSUMPTIONS = {
    "standardized": (
        "This model was fitted to a correlation matrix, so its results are wrong for raw rows: it takes every feature "
        "to be standardized. Give Summary.from_covariance the covariance and the mean; or standardize the rows, and "
        "give it a mean of zeros to say so."
    ),
    "centred": (
        "This model was fitted to a covariance matrix with no mean, so its results are wrong unless the rows are "
        "centred. Give Summary.from_covariance the mean, even if it is all zeros."
    ),
}


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """Centred moments of a set of rows. `a + b` is the summary of both sets.

    Make one with `summarize` or `Summary.from_covariance`, and pass it to `fit`, `partial_fit` or `score` of PCA, PPCA
    or FactorAnalysis in place of the data.

    Attributes
    ----------
    count : int or float
        The number of rows, the sum of their frequencies, or their effective number. `n_samples` is the same.
    mean : array of shape (n_features,)
    covariance, correlation : arrays of shape (n_features, n_features)
        Of a summary of ordered answers, both are the polychoric correlations. Only FactorAnalysis fits such a one.
    """

    moments: Moments
    layout: Layout
    epsilon: float = EPSILON  # the precision that the rows were stored at
    assumes: str = ""  # a key of ASSUMPTIONS, if the rows' own mean or scale is not known
    period: Period | None = None
    # A fit to anomalies also keeps what it takes to work them out anew when more rows come.
    scheme: Scheme | None = None
    regressed: Regressed | None = None
    sampling: bool = False  # whether the weights have no scale; `moments` holds them as they were given
    missing_share: float = 0.0  # of the entries, if the moments are estimates from rows with gaps

    @property
    def count(self) -> float:
        """The number of rows, the sum of their frequencies, or their effective number."""
        weight = self.moments.weight * (self.moments.kish_scale if self.sampling else 1)
        return int(weight) if float(weight).is_integer() else float(weight)

    n_samples = count

    @property
    def mean(self) -> Array:
        """(D), with NaN for a masked feature."""
        return np.where(self.moments.count > 0, self.moments.mean, np.nan)

    @property
    def covariance(self) -> Array:
        """(D, D) with ddof=1. A feature that is masked or has gaps is NaN. Of ordered answers, the polychorics."""
        if self.is_polychoric:
            known = np.where(self.moments.count > 0, 0.0, np.nan)
            covariance = np.outer(known, known)
            covariance[np.ix_(*[self.moments.squares > 0] * 2)] = self._polychoric.matrix
            return covariance
        known = np.where((self.moments.count > 0) & (self.moments.holes == 0), 1.0, np.nan)
        dof = self.moments.weight * (1 - 1 / self.count) if self.count > ONE_ROW else np.nan
        return self.moments.exact_scatter.gram * np.outer(known, known) / dof

    @property
    def correlation(self) -> Array:
        """(D, D), with NaN for a feature that is masked or constant."""
        with np.errstate(invalid="ignore"):
            return correlation_of(self.covariance)

    @property
    def is_polychoric(self) -> bool:
        """Whether it is of ordered answers."""
        return self.moments.tables is not None

    @cached_property
    def _polychoric(self) -> Polychoric:
        tables = self.moments.reweighted(self.moments.kish_scale if self.sampling else 1).tables
        assert tables is not None
        try:
            return Polychoric.of(tables, np.flatnonzero(self.moments.squares > 0))
        except FeatureError as error:
            raise ValueError(error.args[0].worded(self.layout.name_of)) from None

    @property
    def is_truncated(self) -> bool:
        """Whether it keeps only the leading directions of the covariance, as `update` does for wide data."""
        return isinstance(self.moments.scatter, Truncated)

    @property
    def reveals_rows(self) -> bool:
        """Whether some of the rows could be recovered from it, so that `save` leaves it out.

        With no more degrees of freedom than features, a covariance tells the very space that the rows span, and a root
        is the rows. And the covariances of a feature that is zero in all rows but one are a multiple of that row.
        """
        moments = self.regressed.moments if self.regressed else self.moments  # with a column for each fitted term
        rows = np.fmin(moments.size, moments.weight * moments.kish_scale)  # a few rows may have nearly all the weight
        columns = np.count_nonzero(moments.squares) if isinstance(moments.scatter, Gram) else len(moments.squares)
        own = self.moments
        lone = (own.squares > 0) & np.isclose(own.squares, own.mean**2 * own.count * (own.count - 1), 1e-6, 0)
        return bool(round(rows) - 1 <= columns or lone.any() or (own.tables and own.tables.reveals_rows))

    def reweighted(self, scale: float) -> Summary:
        """Give the summary with every row's weight multiplied by a number.

        Parameters
        ----------
        scale : float

        Returns
        -------
        Summary
        """
        regressed = self.regressed and self.regressed.reweighted(scale)
        return replace(self, moments=self.moments.reweighted(scale), regressed=regressed)

    def adequacy(self) -> Adequacy:
        """Tell whether the features are correlated enough for a factor analysis.

        Returns
        -------
        Adequacy
            `kmo`; `kmo_per_feature`, a Series with NaN for masked and constant features; and Bartlett's test that all
            correlations are zero: `chi_square`, `dof` and `p_value`. With gaps the test counts every row, as is usual.
            It has no p-value if the rows have memory, and is NaN for polychoric correlations.
        """
        covariance = self.covariance
        varying = np.flatnonzero(covariance.diagonal() > 0)
        moments = self.moments.reweighted(self.moments.kish_scale if self.sampling else 1)
        found = adequacy_of(covariance[np.ix_(varying, varying)], moments.effective_rows())
        found = replace(found, p_value=np.nan) if moments.memory else found
        found = replace(found, chi_square=np.nan, p_value=np.nan) if self.is_polychoric else found
        per_feature = pd.Series(np.nan, self.layout.feature_index(), name="kmo")
        per_feature.iloc[varying] = found.kmo_per_feature
        return replace(found, kmo_per_feature=per_feature)

    def doubts(self) -> list[str]:
        """Tell what a user should know of a model that is fitted to this summary.

        Returns
        -------
        list of str
        """
        if self.is_polychoric:
            return [note.text for note in self._polychoric.notes()]
        text = (
            f"This Summary is an estimate from rows with {self.missing_share:.1%} of their values missing, and is "
            "fitted as if they were complete, so there are no tests or standard errors. For those, fit the rows."
        )
        return [text] if self.missing_share else []

    def __add__(self, other: Summary) -> Summary:
        if not isinstance(other, Summary):
            return NotImplemented
        if self.moments.whole != other.moments.whole:
            raise ValueError(
                'Only one of these summaries was made with missing="drop_rows". Use one policy for all rows.'
            )
        if self.is_polychoric != other.is_polychoric:
            raise ValueError('Only one of these summaries was made with correlation="polychoric". Use it for all rows.')
        if self.missing_share or other.missing_share:
            raise ValueError(
                "A summary of rows with gaps is an estimate, and estimates do not add up. Summarize all the rows at "
                'once, or each part with missing="drop_rows".'
            )
        _check_same_categories(self.layout, other.layout)
        other.check_steps(self.layout.preprocess)
        period = self.period and other.period and self.period.merge(other.period)
        common = (self.layout, max(self.epsilon, other.epsilon), self.assumes or other.assumes, period)
        sampling = self.sampling or other.sampling
        if (regressed := self._regressed_with(other)) is not None:
            return Summary(regressed.raw(), *common, other.scheme, regressed, sampling)
        try:
            return Summary(self.moments.merge(other.ordered_as(self.layout)), *common, sampling=sampling)
        except FeatureError as error:
            raise ValueError(error.args[0].worded(self.layout.name_of)) from None

    def _regressed_with(self, later: Summary) -> Regressed | None:
        """The regression of both sets of rows, if the later one's scheme goes on from this one's."""
        if not (self.scheme and self.regressed and later.scheme and later.regressed):
            return None
        if not later.scheme.goes_on_from(self.scheme):
            return None
        order = match(self.layout, later.layout, "the summary")
        earlier = self.regressed.with_more_groups(len(later.scheme.groups) - len(self.scheme.groups))
        return earlier.merge(later.regressed if order is None else later.regressed.reorder(order))

    def __radd__(self, other: object) -> Summary:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # so that sum() works

    def __repr__(self) -> str:
        return f"Summary(count={self.count}, features={self.layout.width}{', polychoric' * self.is_polychoric})"

    def ordered_as(self, layout: Layout) -> Moments:
        """The moments, with the features in another input's order.

        Parameters
        ----------
        layout : Layout
            The features to match by label, such as a model's `layout_`.

        Returns
        -------
        Moments
        """
        self.check_steps(layout.preprocess)
        order = match(layout, self.layout, "the summary")
        return self.moments if order is None else self.moments.reorder(order)

    def check_steps(self, steps: tuple[str, ...]) -> None:
        """Refuse to go on unless the rows were summed after these steps of `preprocess`.

        Parameters
        ----------
        steps : tuple of str

        Returns
        -------
        None
        """
        if steps != self.layout.preprocess:
            wanted = list(steps) or None
            raise ValueError(
                f"These rows were summed with preprocess={list(self.layout.preprocess) or None}, where "
                f"preprocess={wanted} is needed. Sum them again, with summarize(X, preprocess={wanted})."
            )

    @classmethod
    def from_covariance(cls, matrix: Any, n_samples: float, mean: Any = None) -> Summary:
        """Make a summary from a published covariance or correlation matrix.

        Parameters
        ----------
        matrix : array or DataFrame of shape (n_features, n_features)
            A covariance (ddof=1) or correlation matrix, with both triangles. A DataFrame also names the features.
        n_samples : float
            The number of rows that it came from.
        mean : array or Series of shape (n_features,), optional
            By default zero. Without it, or with a correlation matrix and a mean that is not zero, a fitted model
            refuses raw rows, since it cannot put them on the matrix's scale.

        Returns
        -------
        Summary
        """
        columns = matrix.columns if isinstance(matrix, pd.DataFrame) else None
        if columns is not None and matrix.index.is_unique and set(matrix.index) == set(columns) and columns.is_unique:
            matrix = matrix.loc[columns]
        covariance = _checked_covariance(bounded(matrix, "the covariance matrix"))
        width = len(covariance)
        if not (np.isscalar(n_samples) and isinstance(n_samples, int | float | np.number) and 1 < n_samples < 1e300):
            raise ValueError(f"n_samples must be a number above 1, not {n_samples!r}.")
        if isinstance(mean, pd.Series) and columns is not None and not isinstance(mean.index, pd.RangeIndex):
            mean = mean.iloc[positions(columns, mean.index, "The mean does not cover the columns")]
        mean_given = mean is not None
        mean = np.zeros(width) if mean is None else np.array(bounded(mean, "the mean"), dtype=float)
        if mean.shape != (width,) or not np.isfinite(mean).all():
            raise ValueError(f"The mean must be {width} finite numbers, one for each feature.")
        scatter = covariance * (n_samples - 1)
        count = np.full(width, float(n_samples))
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
            square_weight=float(n_samples),
        )
        return cls(moments, Layout.plain(width, columns), assumes=assumption_of(moments, mean_given))


def assumption_of(moments: Moments, mean_given: bool) -> str:
    """The key of `ASSUMPTIONS` that the moments of a published matrix call for, or "" for none."""
    if mean_given and not moments.mean.any():
        return ""
    if np.allclose(moments.squares, moments.weight - 1, rtol=1e-6, atol=0):
        return "standardized"
    return "" if mean_given else "centred"


def check_same_scale(assumes: str, new: Summary) -> None:
    """Stop if a model whose own summary `assumes` something of the rows is given a `new` one that does not."""
    if assumes and new.assumes != assumes:
        doubt("raw_rows", ASSUMPTIONS[assumes])


def _check_same_categories(*layouts: Layout) -> None:
    """Refuse to add summaries in which the same rank stands for different ordered categories."""
    ours, theirs = (layout.reading.categories if layout.reading else {} for layout in layouts)
    for name in ours:
        if any(own != other for own, other in zip(ours[name], theirs.get(name, ()), strict=False)):
            raise ValueError(
                f"The column {name!r} has the categories {listing(ours[name])} in one summary, and "
                f"{listing(theirs[name])} in the other. Give it the same ones in both, as cat.set_categories does."
            )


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
