"""What each rotation minimises. A function here takes the rows of loadings (D, L), and gives a `Criterion`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from scalable_fa.algebra.types import Array

GEOMIN_EPSILON = 0.01
_PANEL_ENTRIES = 2**15  # keeps the temporaries in cache

# Takes a rotation to the value to minimise and its gradient.
Criterion = Callable[[Array], tuple[float, Array]]


def panels(rows: Array) -> list[Array]:
    """The rows in panels that stay in cache."""
    return np.array_split(rows, 1 + rows.size // _PANEL_ENTRIES)


def _quartic(rows: Array, weigh: Callable[[Array], Array], rotation: Array) -> tuple[float, Array]:
    """A quarter of the mean over rows of ``squares @ weigh(squares)``, for a symmetric linear `weigh`."""
    gradient = np.zeros_like(rotation)
    for panel in panels(rows):
        pattern = panel @ rotation
        gradient += panel.T @ (pattern * weigh(pattern * pattern))
    gradient /= len(rows)
    # Euler's identity gives a homogeneous function's value from its gradient.
    return float(np.vdot(gradient, rotation)) / 4, gradient


def quartimax(rows: Array) -> Criterion:
    """The sum of fourth powers of the loadings, negated.

    Neuhaus and Wrigley (1954), The quartimax method, British Journal of Statistical Psychology 7.
    """
    return partial(_quartic, rows, np.negative)


def oblimin(rows: Array) -> Criterion:
    """The products of each feature's squared loadings (gamma 0).

    Jennrich and Sampson (1966), Rotation for simple loadings, Psychometrika 31.
    """
    other_factors = 1 - np.eye(rows.shape[1])
    return partial(_quartic, rows, lambda squares: squares @ other_factors)


def bifactor(rows: Array) -> Criterion:
    """Oblimin's products among all factors but the first, which is left free to load on everything.

    Jennrich and Bentler (2011), Exploratory bi-factor analysis, Psychometrika 76.
    """
    other_groups = np.pad(1 - np.eye(rows.shape[1] - 1), (1, 0))
    return partial(_quartic, rows, lambda squares: squares @ other_groups)


def geomin(rows: Array) -> Criterion:
    """The geometric mean of each feature's squared loadings, which are kept from zero by `GEOMIN_EPSILON`.

    Browne (2001), An overview of analytic rotation in exploratory factor analysis, Multivariate Behav. Res. 36.
    """

    def criterion(rotation: Array) -> tuple[float, Array]:
        value = 0.0
        gradient = np.zeros_like(rotation)
        for panel in panels(rows):
            pattern = panel @ rotation
            squares = pattern**2 + GEOMIN_EPSILON
            means = np.exp(np.log(squares).mean(axis=1, keepdims=True))
            value += float(means.sum())
            gradient += panel.T @ (pattern * means / squares)
        return value / len(rows), 2 * gradient / rows.size

    return criterion


def distance(rows: Array) -> Criterion:
    """The squared distance from a target, which stands beside the loadings in `rows` (D, 2 L). A NaN in it is free.

    Browne (1972), Oblique rotation to a partially specified target, Br. J. Math. Statist. Psychol. 25.
    """
    loadings, target = np.hsplit(rows, 2)

    def criterion(rotation: Array) -> tuple[float, Array]:
        misses = np.nan_to_num(loadings @ rotation - target)
        return float(np.vdot(misses, misses)) / (2 * len(rows)), loadings.T @ misses / len(rows)

    return criterion


def varimax(rows: Array) -> Criterion:
    """The quartimax criterion, with a penalty on each factor's mean squared loading.

    Kaiser (1958), The varimax criterion for analytic rotation in factor analysis, Psychometrika 23.
    """
    fourth_powers = quartimax(rows)
    second_moments = rows.T @ rows / len(rows)

    def criterion(rotation: Array) -> tuple[float, Array]:
        value, gradient = fourth_powers(rotation)
        moments = second_moments @ rotation
        mean_squares = np.sum(rotation * moments, axis=0)
        return value + float(mean_squares @ mean_squares) / 4, gradient + moments * mean_squares

    return criterion
