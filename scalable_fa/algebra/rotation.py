"""Rotations of factor loadings towards simple structure.

A rotation is an (L, L) matrix T: the rotated loadings are ``loadings @ T`` and the factor correlation is
``inv(T.T @ T)``. The search is limited-memory BFGS, projected back onto the allowed rotations.

References
----------
Jennrich, R. I. (2001). A simple general procedure for orthogonal rotation. Psychometrika 66.
Jennrich, R. I. (2002). A simple general method for oblique rotation. Psychometrika 67.
Nocedal, J. (1980). Updating quasi-Newton matrices with limited storage. Mathematics of Computation 35.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from scalable_fa.algebra.types import Array

PROMAX_POWER = 4

_RANDOM_STARTS = 12
_SCREEN_ROWS = 2_000
_LONGEST_STEP = 0.7  # below 1, so that no unit axis can be cancelled
_PANEL_ENTRIES = 2**15  # keeps the temporaries in cache
_ROUNDING = 1e-14

# Takes a rotation to the value to minimise and its gradient.
Criterion = Callable[[Array], tuple[float, Array]]


class _Geometry(NamedTuple):
    """A set of allowed rotations, described by the factors' axes, one a column."""

    project: Callable[[Array], Array]  # any matrix to the nearest allowed axes
    rotation: Callable[[Array], Array]  # axes to T
    tangent: Callable[[Array, Array, Array], Array]  # axes, T and a gradient in T to a gradient along the set


class _Optimum(NamedTuple):
    """Where a descent ended, and whether it met its tolerance."""

    axes: Array
    converged: bool


class _Secant(NamedTuple):
    """One past step, from which BFGS learns the curvature."""

    move: Array
    change: Array  # of the gradient
    curvature: float  # their inner product


class _Effort(NamedTuple):
    """How hard a descent tries: when it stops, and how many past steps it remembers."""

    tolerance: float  # on the gradient; the error in T is larger by the inverse of the curvature
    iterations: int
    memory: int


_ROUGH = _Effort(tolerance=1e-6, iterations=200, memory=8)
# Weak factors make the criterion very flat in some directions, which only a long memory can learn.
_TIGHT = _Effort(tolerance=1e-12, iterations=5_000, memory=200)


def find_rotation(loadings: Array, method: str) -> tuple[Array, bool]:
    """Find the rotation of standardised loadings that `method` likes best.

    Parameters
    ----------
    loadings : array of shape (D, L)
        Rows of zeros or of NaN have no say. Directions in which there are no loadings, such as a column of
        zeros, stay empty and uncorrelated with the rest.
    method : str
        A key of `ROTATIONS`.

    Returns
    -------
    rotation : array of shape (L, L)
        The rotated loadings are ``loadings @ rotation``, in no particular order or sign.
    converged : bool
    """
    if not isinstance(method, str) or method not in ROTATIONS:
        raise ValueError(f"Unknown rotation {method!r}; choose one of {', '.join(map(repr, ROTATIONS))}.")
    rows = _informative_rows(np.asarray(loadings, dtype=np.float64))
    basis, rank = _principal_axes(rows)
    if rank < 2:
        return (basis if 0 < rank < len(basis) else np.eye(len(basis))), True
    rows = rows @ basis[:, :rank]
    rotation, converged = ROTATIONS[method](rows)
    return np.hstack([basis[:, :rank] @ rotation, basis[:, rank:]]), converged


def _informative_rows(loadings: Array) -> Array:
    """Drop the rows that Kaiser's normalisation would inflate from rounding error, and scale the rest."""
    sizes = np.nan_to_num(np.abs(loadings).max(axis=1, initial=0.0))
    largest = sizes.max(initial=0.0)
    rows = loadings[sizes > 1e-12 * largest]
    rows /= largest
    return rows


def _principal_axes(rows: Array) -> tuple[Array, int]:
    """An orthogonal basis, longest axis first, and how many of its axes the rows use."""
    squares, basis = np.linalg.eigh(rows.T @ rows)
    return basis[:, ::-1], int(np.sum(squares > 1e-13 * squares.max(initial=0.0)))


def _kaiser_normalize(loadings: Array) -> Array:
    """The loadings with each row scaled to unit length, so that every feature has the same say."""
    lengths = np.sqrt(np.einsum("ij,ij->i", loadings, loadings))
    return loadings / np.where(lengths > 0, lengths, 1.0)[:, None]


def _panels(rows: Array) -> list[Array]:
    """The rows in panels that stay in cache."""
    return np.array_split(rows, 1 + rows.size // _PANEL_ENTRIES)


def varimax(loadings: Array) -> tuple[Array, bool]:
    """The orthogonal rotation with the greatest variance of squared loadings within factors.

    References
    ----------
    Kaiser, H. F. (1958). The varimax criterion for analytic rotation in factor analysis. Psychometrika 23.
    """
    return _search(_kaiser_normalize(loadings), _varimax_criterion, _ORTHOGONAL)


def quartimax(loadings: Array) -> tuple[Array, bool]:
    """The orthogonal rotation with the greatest sum of fourth powers of loadings.

    References
    ----------
    Neuhaus, J. O. and Wrigley, C. (1954). The quartimax method: an analytic approach to orthogonal simple structure.
        British Journal of Statistical Psychology 7.
    """
    return _search(_kaiser_normalize(loadings), _quartimax_criterion, _ORTHOGONAL)


def oblimin(loadings: Array) -> tuple[Array, bool]:
    """The oblique rotation with the least products of a feature's squared loadings (gamma 0).

    References
    ----------
    Jennrich, R. I. and Sampson, P. F. (1966). Rotation for simple loadings. Psychometrika 31.
    """
    return _search(_kaiser_normalize(loadings), _oblimin_criterion, _OBLIQUE)


def promax(loadings: Array) -> tuple[Array, bool]:
    """The oblique least-squares fit to a power of the varimax loadings. Needs full column rank.

    References
    ----------
    Hendrickson, A. E. and White, P. O. (1964). Promax: a quick method for rotation to oblique simple structure.
        British Journal of Statistical Psychology 17.
    """
    orthogonal, converged = varimax(loadings)
    # As in R, Kaiser's normalisation applies to the varimax step and not to the target.
    patterns = (panel @ orthogonal for panel in _panels(loadings))
    moments = sum(pattern.T @ (np.sign(pattern) * np.abs(pattern) ** PROMAX_POWER) for pattern in patterns)
    fit = np.linalg.solve(loadings.T @ loadings, orthogonal @ moments)
    # The power leaves the columns of very different lengths, which the inverse should not have to bear.
    axes = _unit_columns(_inverse_transpose(_unit_columns(fit)))
    return _inverse_transpose(axes), converged


ROTATIONS: dict[str, Callable[[Array], tuple[Array, bool]]] = {
    "varimax": varimax,
    "quartimax": quartimax,
    "promax": promax,
    "oblimin": oblimin,
}


def _quartic(rows: Array, weigh: Callable[[Array], Array], rotation: Array) -> tuple[float, Array]:
    """A quarter of the mean over rows of ``squares @ weigh(squares)``, for a symmetric linear `weigh`."""
    gradient = np.zeros_like(rotation)
    for panel in _panels(rows):
        pattern = panel @ rotation
        gradient += panel.T @ (pattern * weigh(pattern * pattern))
    gradient /= len(rows)
    # Euler's identity gives a homogeneous function's value from its gradient.
    return float(np.vdot(gradient, rotation)) / 4, gradient


def _quartimax_criterion(rows: Array) -> Criterion:
    return partial(_quartic, rows, np.negative)


def _oblimin_criterion(rows: Array) -> Criterion:
    other_factors = 1 - np.eye(rows.shape[1])
    return partial(_quartic, rows, lambda squares: squares @ other_factors)


def _varimax_criterion(rows: Array) -> Criterion:
    """The quartimax criterion, with a penalty on each factor's mean squared loading."""
    fourth_powers = _quartimax_criterion(rows)
    second_moments = rows.T @ rows / len(rows)

    def criterion(rotation: Array) -> tuple[float, Array]:
        value, gradient = fourth_powers(rotation)
        moments = second_moments @ rotation
        mean_squares = np.sum(rotation * moments, axis=0)
        return value + float(mean_squares @ mean_squares) / 4, gradient + moments * mean_squares

    return criterion


def _nearest_orthogonal(matrix: Array) -> Array:
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def _orthogonal_tangent(axes: Array, rotation: Array, gradient: Array) -> Array:
    """The part of a gradient that keeps the axes orthogonal."""
    return (gradient - axes @ gradient.T @ axes) / 2


def _unit_columns(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=0)


def _inverse_transpose(matrix: Array) -> Array:
    return np.linalg.inv(matrix).T


def _oblique_tangent(axes: Array, rotation: Array, gradient: Array) -> Array:
    """A gradient in T as one in the axes, less the part that would change their lengths."""
    in_axes = -rotation @ gradient.T @ rotation
    return in_axes - axes * np.sum(axes * in_axes, axis=0)


_ORTHOGONAL = _Geometry(_nearest_orthogonal, np.asarray, _orthogonal_tangent)
_OBLIQUE = _Geometry(_unit_columns, _inverse_transpose, _oblique_tangent)


def _search(rows: Array, criterion_of: Callable[[Array], Criterion], geometry: _Geometry) -> tuple[Array, bool]:
    """Descend roughly from several starts on a sample of the rows, then finish the best on all of them."""
    rng = np.random.default_rng(0)
    screen = criterion_of(_sample(rows, rng))
    criterion = criterion_of(rows)
    # The unrotated axes are not among the starts: in a symmetric problem they are a stationary point.
    starts = rng.standard_normal((_RANDOM_STARTS, rows.shape[1], rows.shape[1]))
    candidates = [_descend(screen, geometry, _nearest_orthogonal(start), _ROUGH).axes for start in starts]
    values = np.array([criterion(geometry.rotation(axes))[0] for axes in candidates])
    # The first of the equally good, so that rounding does not choose among them.
    best = candidates[int(np.argmax(values <= values.min() + 1e-9))]
    optimum = _descend(criterion, geometry, best, _TIGHT)
    return geometry.rotation(optimum.axes), optimum.converged


def _sample(rows: Array, rng: np.random.Generator) -> Array:
    """A random sample of the rows, together with the row that loads most on each factor."""
    if len(rows) <= _SCREEN_ROWS:
        return rows
    # Chance alone could miss a factor that few features load on.
    extremes = [np.abs(column).argmax() for column in rows.T]
    return rows[np.union1d(rng.choice(len(rows), _SCREEN_ROWS, replace=False), extremes)]


def _evaluate(criterion: Criterion, geometry: _Geometry, axes: Array) -> tuple[float, Array]:
    """The criterion's value at `axes`, and its gradient along the allowed set."""
    rotation = geometry.rotation(axes)
    value, gradient = criterion(rotation)
    return value, geometry.tangent(axes, rotation, gradient)


def _descend(criterion: Criterion, geometry: _Geometry, axes: Array, effort: _Effort) -> _Optimum:
    """The local minimum that limited-memory BFGS reaches from `axes`."""
    value, gradient = _evaluate(criterion, geometry, axes)
    history: deque[_Secant] = deque(maxlen=effort.memory)
    for _ in range(effort.iterations):
        if np.linalg.norm(gradient) < effort.tolerance:
            return _Optimum(axes, True)
        trial, value, trial_gradient = _backtrack(
            criterion, geometry, axes, _direction(gradient, history), value, gradient
        )
        move = trial - axes
        change = trial_gradient - gradient
        curvature = float(np.vdot(move, change))
        if curvature > 0:
            history.append(_Secant(move, change, curvature))
        else:
            history.clear()
        axes = trial
        gradient = trial_gradient
    return _Optimum(axes, False)


def _backtrack(
    criterion: Criterion, geometry: _Geometry, axes: Array, direction: Array, value: float, gradient: Array
) -> tuple[Array, float, Array]:
    """Shorten a step until it pays, and return the new axes with their value and gradient."""
    step = direction * min(1.0, _LONGEST_STEP / float(np.linalg.norm(direction)))
    for _ in range(30):
        trial = geometry.project(axes + step)
        trial_value, trial_gradient = _evaluate(criterion, geometry, trial)
        # The last steps gain less than the value's rounding error, though the gradient still guides them.
        if trial_value <= value + 1e-4 * np.vdot(gradient, step) + _ROUNDING:
            break
        step /= 3
    return trial, trial_value, trial_gradient


def _direction(gradient: Array, history: deque[_Secant]) -> Array:
    """The quasi-Newton step, by the two-loop recursion."""
    if not history:
        return -gradient / np.linalg.norm(gradient)
    direction = -gradient
    weights = []
    for move, change, curvature in reversed(history):
        weights.append(np.vdot(move, direction) / curvature)
        direction -= weights[-1] * change
    direction *= history[-1].curvature / np.vdot(history[-1].change, history[-1].change)
    for (move, change, curvature), weight in zip(history, reversed(weights), strict=True):
        direction += (weight - np.vdot(change, direction) / curvature) * move
    return direction
