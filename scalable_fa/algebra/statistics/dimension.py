"""Rules that choose the number of components from a spectrum, and counts of parameters.

Every rule is ``rule(eigenvalues, n_samples, variances)``: the falling non-zero eigenvalues of the covariance
(ddof=0), the number of rows, and the covariance's diagonal. It returns a number from 1 to
``len(eigenvalues)`` that does not depend on the overall scale.

Minka (2000), Automatic choice of dimensionality for PCA, NeurIPS 13. Zhu and Ghodsi (2006), Automatic dimensionality
selection from the scree plot via the use of profile likelihood, Comput. Statist. Data Anal. 51. Dobriban and Owen
(2019), Deterministic parallel analysis, J. R. Statist. Soc. B 81.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaln

from scalable_fa.algebra.moments.memory import Memory
from scalable_fa.algebra.types import Array

PEAK_MARGIN = 0.3  # for the error of an estimated spectrum, as a share of its peak


@dataclass(frozen=True)
class Likelihood:
    """A model's log-likelihood on some rows, and the information criteria that follow from it.

    Attributes
    ----------
    total : float
        The sum over the rows.
    n_samples : float
        The number of rows, or the sum of their weights.
    n_parameters : int
        The model's free parameters.
    worth : float
        The independent rows that one row counts as in `aic` and `bic`. It is below 1 where rows have memory.
    """

    total: float
    n_samples: float
    n_parameters: int
    worth: float = 1.0

    @property
    def mean(self) -> float:
        """The log-likelihood of an average row."""
        return self.total / self.n_samples

    @property
    def aic(self) -> float:
        """The criterion of Akaike (1974), A new look at the statistical model identification. Lower is better."""
        return 2 * self.n_parameters - 2 * self.worth * self.total

    @property
    def bic(self) -> float:
        """The criterion of Schwarz (1978), Estimating the dimension of a model. Lower is better."""
        return self.n_parameters * float(np.log(self.worth * self.n_samples)) - 2 * self.worth * self.total


def loading_parameters(n_features: int, n_components: int) -> int:
    """The free parameters of a loading matrix that is known only up to a rotation."""
    return n_features * n_components - n_components * (n_components - 1) // 2


def factor_dof(n_features: int, n_factors: int) -> int:
    """The degrees of freedom that a factor model leaves in the covariance; negative if it has too many."""
    return n_features * (n_features - 1) // 2 - loading_parameters(n_features, n_factors)


def ledermann_bound(n_features: int) -> int:
    """The most factors that leave no negative degrees of freedom; 0 for fewer than three features."""
    ceiling_of_root = math.isqrt(8 * n_features) + 1  # of 8 D + 1, in integers so that squares are exact
    return (2 * n_features + 1 - ceiling_of_root) // 2


def minka(eigenvalues: Array, n_samples: float, variances: Array) -> int:
    """The size with the greatest PPCA evidence, by Minka's Laplace approximation."""
    return _best_size(_laplace_evidence, eigenvalues, n_samples, len(variances))


def bic(eigenvalues: Array, n_samples: float, variances: Array) -> int:
    """The size with the least BIC under PPCA (of the transposed data, if they are wide)."""
    return _best_size(_schwarz_evidence, eigenvalues, n_samples, len(variances))


def scree(eigenvalues: Array, n_samples: float, variances: Array) -> int:
    """The elbow by Zhu and Ghodsi's profile likelihood: two normal groups that share a variance."""
    count = len(eigenvalues)
    if count < 3:
        return 1
    spectrum = _relative(eigenvalues)
    sizes = np.arange(1, count)
    # The likelihood falls with the scatter within the groups, so it rises with the scatter between them.
    between = np.cumsum(spectrum - spectrum.mean())[:-1] ** 2 / (sizes * (count - sizes))
    return 1 + int(np.argmax(between >= between.max() * (1 - 1e-12)))


def parallel(eigenvalues: Array, n_samples: float, variances: Array) -> int:
    """Dobriban and Owen's deterministic parallel analysis.

    Counts the eigenvalues above the largest that independent features with these variances would give.
    The variances include the signal, so strong components can hide a weak one, most of all in a small sample.
    """
    if len(eigenvalues) < 2:
        return 1
    return max(1, int(np.sum(eigenvalues > parallel_threshold(n_samples, variances))))


def parallel_threshold(n_samples: float, variances: Array) -> float:
    """The largest eigenvalue that so many rows of independent features, with these variances, would give."""
    largest = float(np.max(variances))
    return largest * _noise_edge(np.asarray(variances, dtype=np.float64) / largest, n_samples)


def rows_for_size(n_samples: float, n_features: int, memory: Memory | None) -> float:
    """The independent rows that rows with this memory are worth to a choice of size.

    So many rows of white noise reach the same largest eigenvalue as all the rows of noise with this spectrum.
    """
    if not memory or not memory.noise:
        return n_samples
    power = memory.spectrum("noise", 256)
    peak = float(power.max())
    # Transposed, the frequencies are features with these variances. Only the ratio of the two sides matters.
    edge = peak * _noise_edge(power / peak, len(power) * n_features / n_samples) * n_features / n_samples
    edge *= 1 + PEAK_MARGIN * (1 - 1 / peak)
    return float(np.clip(n_features / (math.sqrt(edge) - 1) ** 2, min(2, n_samples), n_samples))


def count_above_noise(eigenvalues: Array, n_samples: float, n_features: int) -> int:
    """How many eigenvalues, in turn, exceed the largest that equal noise with the variance of the rest would give."""
    taken = np.arange(len(eigenvalues))
    left = n_features - taken
    # Each component that is taken out takes one row's worth of the noise with it.
    noise = np.cumsum(eigenvalues[::-1])[::-1] / left / np.maximum(1 - taken / n_samples, 1e-9)
    above = eigenvalues > noise * (1 + np.sqrt(left / n_samples)) ** 2
    return max(1, int(np.argmin(np.r_[above, False])))


RULES: dict[str, Callable[[Array, float, Array], int]] = {
    "minka": minka,
    "scree": scree,
    "parallel": parallel,
    "bic": bic,
}


def _relative(eigenvalues: Array) -> Array:
    return np.asarray(eigenvalues, dtype=np.float64) / eigenvalues[0]


def _noise_edge(variances: Array, n_samples: float) -> float:
    """The upper edge of the Marchenko-Pastur law, for variances t whose largest is 1.

    It is the minimum over x > 1 of the convex function x (1 + sum(t / (x - t)) / N).
    """

    def slope(point: float) -> float:
        return 1 - float(np.sum((variances / (point - variances)) ** 2)) / n_samples

    # The largest variance alone makes the slope negative at one end; all together cannot at the other.
    low, high = 1 + 0.5 / math.sqrt(n_samples), 1 + 2 * math.sqrt(variances @ variances / n_samples)
    point = brentq(slope, low, high)
    return float(point * (1 + np.sum(variances / (point - variances)) / n_samples))


def _best_size(evidence: Callable[[Array, float], Array], eigenvalues: Array, n_samples: float, n_features: int) -> int:
    """Maximise a PPCA evidence, given for sizes 1 to rank - 1, within the span of the data.

    Zero eigenvalues would reward any model that drives the noise to zero, so they are left out. A few come
    from constraints such as an average reference. If they are the majority of what the shape allows, the
    data have no noise and every component counts.
    """
    rank = len(eigenvalues)
    if rank < 2 or 2 * rank < min(n_features, n_samples - 1):
        return max(1, rank)
    # Isotropic noise looks the same transposed, so the longer side of the data counts as the sample.
    return 1 + int(np.argmax(evidence(_relative(eigenvalues), max(n_samples, n_features))))


def _noise_levels(spectrum: Array) -> Array:
    """The mean of the discarded eigenvalues at each size."""
    return (np.cumsum(spectrum[::-1]) / np.arange(1, len(spectrum) + 1))[-2::-1]


def _log_likelihoods(spectrum: Array, n_samples: float) -> Array:
    """PPCA's greatest log-likelihood at each size, up to a constant."""
    discarded = np.arange(len(spectrum) - 1, 0, -1)
    return -n_samples / 2 * (np.cumsum(np.log(spectrum[:-1])) + discarded * np.log(_noise_levels(spectrum)))


def _schwarz_evidence(spectrum: Array, n_samples: float) -> Array:
    totals = enumerate(_log_likelihoods(spectrum, n_samples), start=1)
    fits = (Likelihood(total, n_samples, loading_parameters(len(spectrum), size)) for size, total in totals)
    return np.array([-fit.bic / 2 for fit in fits])


def _laplace_evidence(spectrum: Array, n_samples: float) -> Array:
    sizes = np.arange(1, len(spectrum))
    discarded = len(spectrum) - sizes
    angles = np.cumsum(discarded)
    halves = (discarded + 1) / 2
    log_prior = np.cumsum(gammaln(halves) - halves * math.log(math.pi) - math.log(2))
    log_volume = (angles + sizes) * math.log(2 * math.pi / n_samples) - _log_curvatures(spectrum, n_samples)
    evidence = _log_likelihoods(spectrum, n_samples) + log_prior + log_volume / 2
    # The approximation diverges for a component that is tied with the noise.
    distinct = spectrum[:-1] > _noise_levels(spectrum) * (1 + 1 / math.sqrt(n_samples))
    return np.where(distinct, evidence, -np.inf)


def _log_curvatures(spectrum: Array, n_samples: float) -> Array:
    """At each size, the sum over kept i and all j > i of log((l_i - l_j) (1 / m_j - 1 / m_i)).

    Here l is the spectrum, and m is l with the discarded eigenvalues replaced by their mean.
    """

    def log_gaps(larger: Array, smaller: Array) -> Array:
        # Ties would give an infinite evidence; the floor is far below what a sample can resolve.
        return np.log(np.maximum(larger - smaller, larger / n_samples))

    def log_inverse_gaps(larger: Array, smaller: Array) -> float:
        return float(np.sum(log_gaps(larger, smaller) - np.log(larger) - np.log(smaller)))

    curvatures = np.empty(len(spectrum) - 1)
    running = 0.0
    for last, noise in enumerate(_noise_levels(spectrum)):
        kept, rest = spectrum[: last + 1], spectrum[last + 1 :]
        running += log_gaps(kept[-1], rest).sum() + log_inverse_gaps(kept[:-1], kept[-1])
        curvatures[last] = running + len(rest) * log_inverse_gaps(kept, noise)
    return curvatures
