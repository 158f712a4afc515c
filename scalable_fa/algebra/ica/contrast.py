"""ICA's objective over rotations of whitened data.

The smooth stand-in for the Laplace prior is exp(-log cosh s). That for the uniform prior is the flat-topped
exp(-s²/2) cosh s. A rotation leaves the sum of s² alone, so the two losses differ only in sign. That for the skewed
prior is a Gaussian tilted by an odd function, exp(-s²/2 ± (tanh s - c s) / 2), whose sign says which tail is long.

References
----------
Hyvärinen, A. (1999). Fast and robust fixed-point algorithms for independent component analysis. IEEE Transactions on
    Neural Networks 10.
Lee, T.-W., Girolami, M. and Sejnowski, T. J. (1999). Independent component analysis using an extended infomax
    algorithm for mixed subgaussian and supergaussian sources. Neural Computation 11.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg

from scalable_fa.algebra.kernels.ica import source_sums
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array, Storable

PRIORS = ("laplace", "uniform", "skewed")
GAUSSIAN_LOG_COSH = 0.374567  # the mean of log cosh s for a standard Gaussian s
GAUSSIAN_SLOPE = 0.605706  # and that of 1 - tanh² s, which is the c of the skewed prior
GRADIENT_ERROR = 0.1  # about the standard error of an entry of the gradient, times sqrt(N)
CLEAR = 2  # deviations, beyond which an asymmetry is not taken for chance
CHANCE = 0.33  # the deviation of a Gaussian sample's peakedness, and about that of its asymmetry, times sqrt(N)


class Priors(NamedTuple):
    """Each source's prior: Laplace for the sign 1 and uniform for -1; or if `skewed`, with its long tail that way."""

    signs: Array
    skewed: Array

    @property
    def names(self) -> Array:
        return np.where(self.skewed, "skewed", np.where(self.signs > 0, "laplace", "uniform")).astype(object)

    def same_as(self, other: Priors) -> bool:
        return np.array_equal(self.signs, other.signs) and np.array_equal(self.skewed, other.skewed)


def sweep(rotation: Array, skewed: Array, panel: Panel, compiled: bool = False) -> Sums:
    """The sums behind `Contrast`, over a panel of whitened rows. A row of NaN is one that was left out.

    The gradient under the skewed prior is summed only for the sources that are `skewed`.
    """
    sources, _, weights, size = _usable(rotation, panel)
    weighted = sources if weights is None else sources * weights
    score = np.tanh(sources)
    relative = (score @ weighted.T).astype(np.float64)
    sums = source_sums(sources, score, weights, compiled=compiled)
    total, third, fourth, total_score, steepness, cubed_score, mixed, loss = sums
    tilt = (total_score - GAUSSIAN_SLOPE * total) / 2
    linear = (1 - GAUSSIAN_SLOPE) * total
    tilt_relative = np.zeros(relative.shape)
    if skewed.any():
        tilt_relative[skewed] = (linear - np.square(score[skewed]) @ weighted.T) / 2
    asymmetry = cubed_score - total_score - (linear - mixed) / 2
    return Sums((size, loss, relative, steepness, fourth, tilt, tilt_relative, asymmetry, third))


def fixed_point_sweep(rotation: Array, skewed: Array, panel: Panel) -> Sums:
    """The sums behind a fixed-point step, over centred rows. They take two products, and no logarithm.

    They are the weight; each source's score times the rows, where the score is tanh s, or -tanh² s / 2 if it is
    `skewed`; and the sums for the diagonal of `Contrast.relative`, for its `slope` and for its `asymmetry`.
    """
    sources, values, weights, size = _usable(rotation, panel)
    tanh = np.tanh(sources)
    score = tanh if weights is None else tanh * weights
    diagonal = np.vecdot(score, sources)
    steepness = np.vecdot(score, tanh)
    sources *= 0.5  # in place, to t (t + s / 2) - 1 for t = tanh s
    sources += tanh
    sources *= tanh
    sources -= 1
    asymmetry = np.vecdot(score, sources)
    if skewed.any():
        score[skewed] *= -0.5 * tanh[skewed]
    return Sums((size, *(term.astype(np.float64) for term in (score @ values, diagonal, steepness, asymmetry))))


def _usable(rotation: Array, panel: Panel) -> tuple[Array, Array, Array | None, Array]:
    """Of the rows that are not NaN: the sources (L, n), the rows, their weights in their type, and the sum of those."""
    sources = rotation.astype(panel.values.dtype, copy=False) @ panel.values.T
    if (left_out := np.isnan(sources[0])).any():
        sources = sources.compress(~left_out, axis=1)
        panel = panel.take(~left_out)
    if panel.weights is None:
        return sources, panel.values, None, np.array(len(panel.values), np.float64)
    weights = panel.weights.astype(sources.dtype)
    return sources, panel.values, weights, np.array(weights.sum(dtype=np.float64))


@dataclass(frozen=True)
class Contrast(Storable):
    """ICA's objective at one rotation, as means over rows from which its derivatives follow.

    For the sources s, `log_cosh` is the mean of log cosh s, `relative` (L, L) that of tanh(s) s', and `slope` that of
    1 - tanh² s. `kurtosis` is the excess kurtosis. `tilt`, `tilt_relative` and `asymmetry` are to the skewed prior what
    `log_cosh`, `relative` and `peakedness` are to Laplace's. Asymmetry is positive where the right tail is long.
    """

    log_cosh: Array
    relative: Array
    slope: Array
    kurtosis: Array
    tilt: Array | float = 0.0
    tilt_relative: Array | float = 0.0
    asymmetry: Array | float = 0.0
    skewness: Array | float = 0.0

    @classmethod
    def of(cls, sums: Sums) -> Contrast:
        """The means of the sums that `sweep` gathered."""
        loss, relative, steepness, fourth, *odd = (term / sums.terms[0] for term in sums.terms[1:])
        return cls(loss, relative, 1 - steepness, fourth - 3, *odd)

    @classmethod
    def of_fixed_point(cls, sums: Sums, rotation: Array) -> Contrast:
        """The derivatives that `fixed_point_sweep` gathered, each source's under its own prior. The rest is NaN."""
        cross, diagonal, steepness, asymmetry = (term / sums.terms[0] for term in sums.terms[1:])
        relative = cross @ rotation.T
        np.fill_diagonal(relative, diagonal)
        unknown = np.full(len(relative), np.nan)
        return cls(unknown, relative, 1 - steepness, unknown, unknown, relative, asymmetry, unknown)

    @property
    def peakedness(self) -> Array:
        """Positive for a source more peaked than a Gaussian, negative for a flatter one."""
        return self.slope - self.relative.diagonal()

    def priors(self, prior: str, skewed: Array | None = None) -> Priors:
        """`prior` for every source; or for "auto", the one under which each is furthest from a Gaussian.

        If it is given which sources are `skewed`, only the signs are chosen.
        """
        count = len(self.slope)
        if prior in ("laplace", "uniform"):
            return Priors(np.full(count, 1.0 if prior == "laplace" else -1.0), np.zeros(count, bool))
        if skewed is None:
            skewed = (np.abs(self.asymmetry) > np.abs(self.peakedness)) | (prior == "skewed")
        return Priors(np.where(np.where(skewed, self.asymmetry, self.peakedness) < 0, -1.0, 1.0), skewed)

    def clearly_skewed(self, n_samples: float) -> Array:
        """Which sources are more asymmetric than chance would make them, if nothing had sought that out."""
        return np.abs(self.asymmetry) > CLEAR * CHANCE / np.sqrt(n_samples)

    def losses(self, priors: Priors) -> Array:
        """Each source's negative log-likelihood in an average row, less that of a Gaussian source."""
        return priors.signs * np.where(priors.skewed, self.tilt, self.log_cosh - GAUSSIAN_LOG_COSH)

    def gradient(self, priors: Priors) -> Array:
        """The skew-symmetric gradient (L, L) of the summed `losses`, for the rotation of each pair of sources."""
        signed = self._signed(priors)
        return (signed - signed.T) / 2

    def fixed_point_turn(self, priors: Priors) -> Array:
        """The rotation (L, L) of the sources that a symmetric FastICA step makes. The rows must be white.

        A source that contradicts its prior is turned away from where it is, since the loss is greatest there.
        """
        update = -self._signed(priors)
        np.fill_diagonal(update, np.abs(self.support(priors)))
        return scipy.linalg.polar(update)[0]

    def _signed(self, priors: Priors) -> Array:
        return priors.signs[:, None] * np.where(priors.skewed[:, None], self.tilt_relative, self.relative)

    def support(self, priors: Priors) -> Array:
        """How far each source departs from a Gaussian in the way that its prior says. Negative for the other way."""
        return priors.signs * np.where(priors.skewed, self.asymmetry, self.peakedness)

    def curvature(self, priors: Priors) -> Array:
        """The Hessian for each pair's rotation if the sources were independent, kept positive."""
        each = self.support(priors)
        return np.maximum((each[:, None] + each) / 2, 0.01)

    def contradicts(self, priors: Priors, n_samples: float) -> Array:
        """Which sources have the opposite of their prior's shape, or lack it and clearly have another."""
        chance = CHANCE * self._margin(n_samples)
        support = self.support(priors)
        return (support < 0) | ((support < chance) & (self.support(self.priors("auto")) > 2 * support))

    def _margin(self, n_samples: float) -> float:
        """How many deviations a Gaussian sample may stray in the direction that a fit seeks out, over sqrt(N)."""
        return float((3 + np.sqrt(len(self.slope))) / np.sqrt(n_samples))

    def gaussian(self, n_samples: float) -> Array:
        """Which sources a Gaussian sample could imitate, given that the fit seeks out chance departures."""
        margin = self._margin(n_samples)
        symmetric = (np.abs(self.asymmetry) < CHANCE * margin) & (np.abs(self.skewness) < np.sqrt(6) * margin)
        return symmetric & (np.abs(self.peakedness) < CHANCE * margin) & (np.abs(self.kurtosis) < np.sqrt(24) * margin)


def amari_distance(unmixing: Array, mixing: Array) -> float:
    """The error of an unmixing matrix: 0 when `unmixing @ mixing` is a scaled permutation, and at most 1.

    References
    ----------
    Amari, S., Cichocki, A. and Yang, H. H. (1996). A new learning algorithm for blind signal separation. Advances in
        Neural Information Processing Systems 8.
    """
    product = np.abs(unmixing @ mixing)
    excess = sum(float((product.sum(axis) / product.max(axis) - 1).sum()) for axis in (0, 1))
    return excess / (2 * len(product) * max(len(product) - 1, 1))
