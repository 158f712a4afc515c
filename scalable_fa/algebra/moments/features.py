"""What the first pass settles about each feature: its use, its centre and scale, and how well it is observed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from scalable_fa.algebra.moments.binomial import BINOMIAL, binomial_scale, check_dosages
from scalable_fa.algebra.moments.moments import ONE_ROW, Moments
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.types import Array

# Maximum likelihood with n rows for p parameters adds about p / (n - p) to the variance of a prediction.
AMPLE_ROWS = 10  # for each parameter
LEAST_ROWS = 2
FEATURES_COMPARED = 256


def safe_divide(values: Array, deviation: Array) -> Array:
    """`values / deviation`, where a constant feature gives 0."""
    return values / np.where(deviation == 0, np.inf, deviation)


@dataclass(frozen=True)
class Treatment:
    """What the user asked to have done to the features before a model sees them.

    Attributes
    ----------
    weights : (D), which multiply them; 0 masks one
    groups : (D), which numbers the features that share a scale or is `BINOMIAL`, or None for no scaling
    missing : the policy for gaps
    design : what they are regressed on, if the model is of anomalies
    sampling : whether the rows' weights have no scale, and are to sum to the effective number of rows
    """

    weights: Array
    groups: Array | None = None
    missing: str = "marginalize"
    center: bool = True
    design: Design | None = None
    sampling: bool = False


@dataclass(frozen=True)
class Features:
    """Vectors over all D features, in input units. `present` lists those that are not masked.

    `variance` (ddof=0) is about `mean`, and `coverage` is the share of rows that observe the feature.
    """

    present: Array
    mean: Array
    variance: Array
    coverage: Array
    scale: Array
    weights: Array
    missing: str

    @classmethod
    def of(cls, moments: Moments, weights: Array, groups: Array | None, missing: str, center: bool) -> Features:
        used = (moments.count > 0) & (weights > 0)
        if missing == "drop_features":
            used &= moments.holes == 0
        count = np.where(used, moments.count, 1)
        scale = np.ones(len(used))
        if groups is not None:
            scaled = groups >= 0
            binomial = used & (groups == BINOMIAL)
            groups = np.maximum(groups, -1) + 1  # so that those that are in no group can be counted too
            spread = np.where(used, moments.squares / np.where(count > ONE_ROW, count - 1, count), 0)
            pooled = (np.bincount(groups, spread) / np.maximum(np.bincount(groups, used), 1))[groups]
            scale = np.sqrt(np.where(scaled & (pooled > 0), pooled, 1))
            if binomial.any():
                check_dosages(moments, binomial)
                scale[binomial] = binomial_scale(moments.mean[binomial])
        mean = moments.mean if center else np.zeros(len(used))
        variance = moments.squares / count + (moments.mean - mean) ** 2
        coverage = np.where(moments.holes > 0, count / moments.weight, 1)
        return cls(np.flatnonzero(used), mean, variance, coverage, scale, weights, missing)

    @property
    def gain(self) -> Array:
        """The model describes u = (x - mean) * gain."""
        return self.weights / self.scale

    @property
    def gaps(self) -> bool:
        return bool((self.coverage[self.present] < 1).any())

    @property
    def varying(self) -> Array:
        return self.present[self.variance[self.present] > 0]

    def isotropic(self, columns: Array | None = None) -> Scaling:
        """The model's units times one number, which makes the mean variance 1."""
        columns = self.present if columns is None else columns
        gain = self.gain[columns]
        return self._scaling(columns, gain / np.sqrt((self.variance[columns] * gain**2).mean()))

    def correlation(self) -> Scaling:
        """Unit variances, without the constant features: a fit on this scale cannot depend on units."""
        return self._scaling(self.varying, self.variance[self.varying] ** -0.5)

    def _scaling(self, columns: Array, gain: Array) -> Scaling:
        return Scaling(self.present, columns, self.mean[columns], gain, self.missing)

    def widen(self, values: Array, columns: Array, constant: float = 0.0) -> Array:
        """Values over `columns` (the last axis) spread over all features: NaN if masked, else `constant`."""
        wide = np.full((*values.shape[:-1], len(self.mean)), np.nan, np.result_type(values, np.float32))
        wide[..., self.present] = constant
        wide[..., columns] = values
        return wide


def _too_few(counts: Array, weight: float, parameters: int) -> Array:
    """Whether features with gaps, seen in `counts` of `weight` rows, have too few values for so many `parameters`.

    A small data set with the odd gap is small, and not thin.
    """
    return counts < parameters * np.where(counts < 2 / 3 * weight, AMPLE_ROWS, LEAST_ROWS)


def is_thin(counts: Array, total: float, parameters: int) -> Array:
    """Whether features that are seen in `counts` of `total` rows have gaps, and too few values for their parameters."""
    return (counts < total * (1 - 1e-9)) & _too_few(counts, total, parameters)


def thin_features(moments: Moments, columns: Array, parameters: int) -> Array:
    """Those of `columns` that gaps leave with too few values. Small weights do not make a row count for less."""
    by_rows = is_thin(moments.size - moments.holes[columns], moments.size, parameters)
    return columns[by_rows & _too_few(moments.count[columns], moments.weight, parameters)]


def is_patchy(observed: Array) -> bool:
    """Whether some features are seen together far less often than chance would have it, as when sensors come and go."""
    mask = observed[:, :: max(1, observed.shape[1] // FEATURES_COMPARED)].astype(np.float32)
    together = mask.T @ mask
    expected = np.multiply.outer(together.diagonal(), together.diagonal()) / len(mask)
    return bool((together < expected / 2 - 3 * np.sqrt(expected)).any())


def unlinked_features(observed: Array) -> Array:
    """The features that no chain of rows links to the most observed one, though they are observed."""
    counts = observed.sum(axis=0)
    linked = np.arange(len(counts)) == counts.argmax()
    while True:
        reached = observed[observed[:, linked].any(axis=1)].any(axis=0)
        if (reached == linked).all():
            return np.flatnonzero(~linked & (counts > 1))
        linked = reached
