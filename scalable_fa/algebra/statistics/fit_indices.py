"""Whether features are correlated enough for a factor analysis, and how well one fits.

The conventions are lavaan's: chi-square has no small-sample correction.

Kaiser and Rice (1974), Little Jiffy, Mark IV, Educ. Psychol. Meas. 34. Bartlett (1950), Tests of significance in factor
analysis, Br. J. Psychol. Stat. Sect. 3. Browne and Cudeck (1992), Alternative ways of assessing model fit, Sociol.
Methods Res. 21 (RMSEA). Bentler (1990), Comparative fit indexes in structural models, Psychol. Bull. 107 (CFI). Tucker
and Lewis (1973), A reliability coefficient for maximum likelihood factor analysis, Psychometrika 38 (TLI).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special
from scipy.optimize import brentq

from scalable_fa.algebra.latent.saturated import Normal
from scalable_fa.algebra.moments.scatter import well_conditioned
from scalable_fa.algebra.statistics.scaled_test import Correction
from scalable_fa.algebra.types import Array

SINGULAR = 1e-11  # the least eigenvalue of a correlation matrix that can be inverted to five digits
TAIL = 0.05  # on each side of the interval for the RMSEA
NORMAL_FROM = 1e6  # a chi-square from which its distribution is taken to be normal


def fit_indices(chi_square: float, dof: int, baseline: float, width: int, n_samples: float) -> dict[str, float]:
    """The test and the indices that follow from it. `baseline` is the chi-square of `width` independent features."""
    baseline_dof = width * (width - 1) // 2
    misfit = max(chi_square - dof, 0)
    worst = max(baseline - baseline_dof, misfit)
    indices = {"chi_square": chi_square, "dof": dof, "p_value": np.nan, "rmsea": np.nan}
    indices |= {"rmsea_lower": np.nan, "rmsea_upper": np.nan, "cfi": 1 - misfit / worst if worst else 1, "tli": np.nan}
    if not dof:  # the model has as many parameters as the covariance, and nothing is left to test
        return indices
    return indices | {
        "p_value": float(scipy.special.chdtrc(dof, chi_square)),
        **_rmsea(chi_square, dof, n_samples, "rmsea"),
        "tli": (baseline / baseline_dof - chi_square / dof) / (baseline / baseline_dof - 1),
    }


def scaled_indices(chi_square: float, dof: int, n_samples: float, correction: Correction) -> dict[str, float]:
    """The test and the RMSEA of rows that are not normal: lavaan's `chisq.scaled` and `rmsea.robust`.

    The p-value allows for the variance of the statistic as well as for its mean, which scaling alone does not.
    """
    scaled = chi_square / correction.scale
    return {
        "p_value": float(scipy.special.chdtrc(correction.dof, chi_square / correction.divisor)),
        "chi_square_scaled": scaled,
        **_rmsea(scaled, dof, n_samples / correction.scale, "rmsea_robust"),
    }


def _rmsea(chi_square: float, dof: int, n_samples: float, name: str) -> dict[str, float]:
    """The RMSEA and the ends of its interval, under this `name`."""
    misfits = {
        name: max(chi_square - dof, 0),
        f"{name}_lower": _noncentrality(chi_square, dof, 1 - TAIL),
        f"{name}_upper": _noncentrality(chi_square, dof, TAIL),
    }
    return {key: np.sqrt(misfit / (dof * n_samples)) for key, misfit in misfits.items()}


def _noncentrality(chi_square: float, dof: int, probability: float) -> float:
    """That under which a statistic is at most `chi_square` with this probability; 0 if there is none."""

    def excess(noncentrality: float) -> float:
        if chi_square < NORMAL_FROM:
            return float(scipy.special.chndtr(chi_square, dof, noncentrality)) - probability
        deviation = np.sqrt(2 * dof + 4 * noncentrality)
        return float(scipy.special.ndtr((chi_square - dof - noncentrality) / deviation)) - probability

    return float(brentq(excess, 0, chi_square + 10 * np.sqrt(chi_square) + 30)) if excess(0) > 0 else 0.0


def residuals(sample: Normal, model: Normal) -> Array:
    """The sample's covariance less the model's, over the sample's deviations."""
    deviation = np.sqrt(sample.covariance.diagonal())
    return (sample.covariance - model.covariance) / np.outer(deviation, deviation)


def srmr(sample: Normal, model: Normal, with_means: bool) -> float:
    """The root mean square of the standardised residuals of each pair and each variance, and perhaps of each mean."""
    misses = residuals(sample, model)[np.tril_indices(len(sample.mean))]
    if with_means:
        misses = np.r_[misses, (sample.mean - model.mean) / np.sqrt(sample.covariance.diagonal())]
    return float(np.sqrt(np.mean(misses**2)))


@dataclass(frozen=True)
class Adequacy:
    """Two customary checks before a factor analysis.

    Attributes
    ----------
    kmo : float
        The Kaiser-Meyer-Olkin measure, from 0 to 1. Under 0.5, the features share too little.
    kmo_per_feature : one value for each feature
    chi_square, dof, p_value : numbers
        Bartlett's test that all correlations are zero.
    """

    kmo: float
    kmo_per_feature: Any
    chi_square: float
    dof: int
    p_value: float


def correlation_of(covariance: Array) -> Array:
    """A covariance matrix with every variance made 1."""
    deviation = np.sqrt(covariance.diagonal())
    return covariance / np.outer(deviation, deviation)


def require_invertible(covariance: Array) -> None:
    """Refuse a covariance matrix that is singular."""
    if not well_conditioned(covariance, SINGULAR):
        raise ValueError(
            "The correlation matrix is singular: there are too few rows for the features, or some feature is a "
            "combination of others, as a total score is. Leave out such features."
        )


def adequacy_of(covariance: Array, n_samples: float) -> Adequacy:
    """Both checks, from the covariance of features that vary."""
    width = len(covariance)
    if width < 2:
        raise ValueError("Adequacy is about correlations, and needs at least two features that vary.")
    correlation = correlation_of(covariance)
    require_invertible(correlation)
    off_diagonal = 1 - np.eye(width)
    shared = (correlation**2 * off_diagonal).sum(axis=1)
    partial = (correlation_of(np.linalg.inv(correlation)) ** 2 * off_diagonal).sum(axis=1)
    statistic = float(-(n_samples - 1 - (2 * width + 5) / 6) * np.linalg.slogdet(correlation)[1])
    dof = width * (width - 1) // 2
    with np.errstate(invalid="ignore"):  # a feature that is correlated with nothing has no measure
        overall = float(shared.sum() / (shared + partial).sum())
        per_feature = shared / (shared + partial)
    return Adequacy(overall, per_feature, statistic, dof, float(scipy.special.chdtrc(dof, max(statistic, 0))))
