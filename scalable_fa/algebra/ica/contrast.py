"""ICA's objective over rotations of whitened data.

The smooth stand-in for the Laplace prior is exp(-log cosh s). That for the uniform prior is the flat-topped
exp(-s²/2) cosh s. A rotation leaves the sum of s² alone, so the two losses differ only in sign.

References
----------
Lee, T.-W., Girolami, M. and Sejnowski, T. J. (1999). Independent component analysis using an extended infomax
    algorithm for mixed subgaussian and supergaussian sources. Neural Computation 11.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array, Storable

SIGNS = {"laplace": 1.0, "uniform": -1.0}


def sweep(rotation: Array, panel: Panel) -> Sums:
    """The sums behind `Contrast`, over a panel of whitened rows. A row of NaN is one that was left out."""
    panel = panel.take(~np.isnan(panel.values[:, 0]))
    dtype = panel.values.dtype
    sources = rotation.astype(dtype) @ panel.values.T
    weights = np.ones(len(panel.values), dtype) if panel.weights is None else panel.weights.astype(dtype)
    score = np.tanh(sources)
    relative = (score if panel.weights is None else score * weights) @ sources.T
    scratch = np.square(score)
    steepness = scratch @ weights
    np.log1p(np.abs(score, out=score), out=score)
    loss = np.subtract(np.abs(sources, out=scratch), score, out=score) @ weights  # log cosh, with no overflow
    fourth = np.square(np.square(sources, out=scratch), out=scratch) @ weights
    terms = (weights.sum(dtype=np.float64), loss, relative, steepness, fourth)
    return Sums(tuple(np.asarray(term, np.float64) for term in terms))


@dataclass(frozen=True)
class Contrast(Storable):
    """ICA's objective at one rotation, as means over rows from which its derivatives follow.

    For the sources s, `log_cosh` is the mean of log cosh s, `relative` (L, L) that of tanh(s) s', and `slope` that of
    1 - tanh² s. `kurtosis` is the excess kurtosis. The methods take each source's prior as one of `SIGNS`.
    """

    log_cosh: Array
    relative: Array
    slope: Array
    kurtosis: Array

    @classmethod
    def of(cls, sums: Sums) -> Contrast:
        """The means of the sums that `sweep` gathered."""
        weight, loss, relative, steepness, fourth = sums.terms
        return cls(loss / weight, relative / weight, 1 - steepness / weight, fourth / weight - 3)

    @property
    def peakedness(self) -> Array:
        """Positive for a source more peaked than a Gaussian, negative for a flatter one."""
        return self.slope - self.relative.diagonal()

    def loss(self, signs: Array) -> float:
        """The negative log-likelihood of a row, up to a constant."""
        return float(signs @ self.log_cosh)

    def gradient(self, signs: Array) -> Array:
        """The skew-symmetric gradient (L, L) of `loss`, for the rotation of each pair of sources."""
        signed = signs[:, None] * self.relative
        return (signed - signed.T) / 2

    def curvature(self, signs: Array) -> Array:
        """The Hessian for each pair's rotation if the sources were independent, kept positive."""
        each = signs * self.peakedness
        return np.maximum((each[:, None] + each) / 2, 0.01)

    def gaussian(self, n_samples: float) -> Array:
        """Which sources a Gaussian sample could imitate, given that the fit seeks out chance departures."""
        margin = (3 + np.sqrt(len(self.slope))) / np.sqrt(n_samples)
        return (np.abs(self.peakedness) < 0.33 * margin) & (np.abs(self.kurtosis) < np.sqrt(24) * margin)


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
