"""95% intervals from resamples of an estimate, corrected for their bias and for few independent draws.

Sample eigenvalues are too large and sample axes too blurred, and a resample's are so once more. Plain percentiles
would therefore lie twice the bias from the truth, so both kinds of interval here are moved.

References
----------
Hesterberg (2015), What teachers should know about the bootstrap, Amer. Statist. 69.
"""

from __future__ import annotations

import numpy as np
import scipy.special

from scalable_fa.algebra.types import Array

TAIL = 0.025
QUANTILES = (TAIL, 0.5, 1 - TAIL)


def small_sample_factor(n_groups: int) -> float:
    """The factor by which resamples of so few groups vary too little: Student's quantile, and Bessel's correction."""
    student = scipy.special.stdtrit(n_groups - 1, TAIL) / scipy.special.ndtri(TAIL)
    return float(student * np.sqrt(n_groups / (n_groups - 1)))


def share_quantiles(estimate: Array, resamples: Array, n_groups: int) -> Array:
    """The `QUANTILES` (3, L) of shares of the variance, from their `estimate` (L) and `resamples` (R, L).

    The median resample's distance from the estimate is the bias. The percentiles are moved to lie about the estimate
    less that bias, and are then stretched, if need be, to reach the estimate itself.
    """
    percentiles = np.quantile(resamples, QUANTILES, axis=0, method="weibull")
    median = percentiles[1]
    low, middle, high = np.clip(2 * estimate - median + small_sample_factor(n_groups) * (percentiles - median), 0, 1)
    return np.stack([np.minimum(low, estimate), middle, np.maximum(high, estimate)])


class Tails:
    """The extremes of many resamples of an array, which are all that its intervals need: a twentieth of them."""

    def __init__(self, estimate: Array, n_resamples: int) -> None:
        self._estimate = estimate
        self._rank = max(TAIL * (n_resamples + 1) - 1, 0)  # of the quantile among the resamples, from 0
        self._n_resamples = n_resamples
        self._total = np.zeros(estimate.size, np.float32)
        # For each entry, its least deviations from the estimate, rising; and the same of their negatives.
        self._least = np.full((2, estimate.size, self.depth(n_resamples)), np.inf, np.float32)
        self._thresholds = np.full((2, estimate.size), np.inf, np.float32)
        self._unit = np.abs(estimate).max(axis=0) + np.finfo(float).tiny ** 0.5  # so that float32 has the range
        self._unit = np.maximum(self._unit, 1e-15 * self._unit.max())

    @staticmethod
    def depth(n_resamples: int) -> int:
        """How many values are kept at each end."""
        return int(max(TAIL * (n_resamples + 1), 1)) + 1

    def add(self, resample: Array) -> None:
        """Take in one resample."""
        deviation = ((resample - self._estimate) / self._unit).astype(np.float32).ravel()
        self._total += deviation
        for least, thresholds, values in zip(self._least, self._thresholds, (deviation, -deviation), strict=True):
            entries = np.flatnonzero(values < thresholds)
            kept = least.take(entries, axis=0)
            kept[:, -1] = values[entries]
            kept.sort(axis=1)
            least[entries] = kept
            thresholds[entries] = kept[:, -1]

    def quantiles(self, n_groups: int) -> Array:
        """The `QUANTILES`, along a new first axis. They lie about the estimate as the resamples do about their mean."""
        below, fraction = divmod(self._rank, 1)
        ends = (1 - fraction) * self._least[..., int(below)] + fraction * self._least[..., int(below) + 1]
        mean = self._total / self._n_resamples
        down, up = np.maximum([mean - ends[0], -ends[1] - mean], 0).reshape(2, *self._estimate.shape)
        return self._estimate + small_sample_factor(n_groups) * self._unit * np.stack([-down, np.zeros_like(up), up])
