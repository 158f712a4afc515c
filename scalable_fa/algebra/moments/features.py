"""What the user asks for each feature, and what the first pass settles: whether it is used, its centre and scale."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from scalable_fa.algebra.moments.moments import ONE_ROW, Moments
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.types import Array


def safe_divide(values: Array, deviation: Array) -> Array:
    """`values / deviation`, where a constant feature gives 0."""
    return values / np.where(deviation == 0, np.inf, deviation)


@dataclass(frozen=True)
class Treatment:
    """What the user asked to have done to the features before a model sees them.

    Attributes
    ----------
    weights : (D), which multiply them; 0 masks one
    groups : (D), which numbers the features that share a scale, or None for no scaling
    missing : the policy for gaps
    design : what they are regressed on, if the model is of anomalies
    lag : how many rows apart the samples lie that follow each other in time
    sampling : whether the rows' weights have no scale, and are to sum to the effective number of rows
    """

    weights: Array
    groups: Array | None = None
    missing: str = "marginalize"
    center: bool = True
    design: Design | None = None
    lag: int = 1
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
            groups = groups + 1  # so that those that keep their scale, in the group -1, can be counted too
            spread = np.where(used, moments.squares / np.where(count > ONE_ROW, count - 1, count), 0)
            pooled = (np.bincount(groups, spread) / np.maximum(np.bincount(groups, used), 1))[groups]
            scale = np.sqrt(np.where(scaled & (pooled > 0), pooled, 1))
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
