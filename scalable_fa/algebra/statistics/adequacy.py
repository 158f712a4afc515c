"""Whether features are correlated enough for a factor analysis.

Kaiser and Rice (1974), Little Jiffy, Mark IV, Educ. Psychol. Meas. 34. Bartlett (1950), Tests of significance in factor
analysis, Br. J. Psychol. Stat. Sect. 3.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from scalable_fa.algebra.moments.scatter import well_conditioned
from scalable_fa.algebra.types import Array

SINGULAR = 1e-11  # the least eigenvalue of a correlation matrix that can be inverted to five digits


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
