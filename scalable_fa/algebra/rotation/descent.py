"""Minimising a criterion over rotations, by limited-memory BFGS that is projected back onto the allowed ones.

References
----------
Jennrich, R. I. (2001). A simple general procedure for orthogonal rotation. Psychometrika 66.
Jennrich, R. I. (2002). A simple general method for oblique rotation. Psychometrika 67.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scalable_fa.algebra.lbfgs import Secant, lbfgs_direction
from scalable_fa.algebra.rotation.criteria import Criterion
from scalable_fa.algebra.types import Array

_LONGEST_STEP = 0.7  # below 1, so that no unit axis can be cancelled
_ROUNDING = 1e-14


class Geometry(NamedTuple):
    """A set of allowed rotations, described by the factors' axes, one a column."""

    project: Callable[[Array], Array]  # any matrix to the nearest allowed axes
    rotation: Callable[[Array], Array]  # axes to T
    tangent: Callable[[Array, Array, Array], Array]  # axes, T and a gradient in T to a gradient along the set


class Optimum(NamedTuple):
    """Where a descent ended, and whether it met its tolerance."""

    axes: Array
    converged: bool


class _Effort(NamedTuple):
    """How hard a descent tries: when it stops, and how many past steps it remembers."""

    tolerance: float  # on the gradient; the error in T is larger by the inverse of the curvature
    iterations: int
    memory: int


ROUGH = _Effort(tolerance=1e-6, iterations=200, memory=8)
# Weak factors make the criterion very flat in some directions, which only a long memory can learn.
TIGHT = _Effort(tolerance=1e-12, iterations=5_000, memory=200)


def nearest_orthogonal(matrix: Array) -> Array:
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def _orthogonal_tangent(axes: Array, rotation: Array, gradient: Array) -> Array:
    """The part of a gradient that keeps the axes orthogonal."""
    return (gradient - axes @ gradient.T @ axes) / 2


def unit_columns(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=0)


def inverse_transpose(matrix: Array) -> Array:
    return np.linalg.inv(matrix).T


def _oblique_tangent(axes: Array, rotation: Array, gradient: Array) -> Array:
    """A gradient in T as one in the axes, less the part that would change their lengths."""
    in_axes = -rotation @ gradient.T @ rotation
    return in_axes - axes * np.sum(axes * in_axes, axis=0)


ORTHOGONAL = Geometry(nearest_orthogonal, np.asarray, _orthogonal_tangent)
OBLIQUE = Geometry(unit_columns, inverse_transpose, _oblique_tangent)


def evaluate(criterion: Criterion, geometry: Geometry, axes: Array) -> tuple[float, Array]:
    """The criterion's value at `axes`, and its gradient along the allowed set."""
    rotation = geometry.rotation(axes)
    value, gradient = criterion(rotation)
    return value, geometry.tangent(axes, rotation, gradient)


def descend(criterion: Criterion, geometry: Geometry, axes: Array, effort: _Effort) -> Optimum:
    """The local minimum that limited-memory BFGS reaches from `axes`."""
    value, gradient = evaluate(criterion, geometry, axes)
    history: deque[Secant] = deque(maxlen=effort.memory)
    for _ in range(effort.iterations):
        if np.linalg.norm(gradient) < effort.tolerance:
            return Optimum(axes, True)
        trial, value, trial_gradient = _backtrack(
            criterion, geometry, axes, _direction(gradient, history), value, gradient
        )
        secant = Secant.of(trial - axes, trial_gradient - gradient)
        if secant.curvature > 0:
            history.append(secant)
        else:
            history.clear()
        axes = trial
        gradient = trial_gradient
    return Optimum(axes, False)


def _backtrack(
    criterion: Criterion, geometry: Geometry, axes: Array, direction: Array, value: float, gradient: Array
) -> tuple[Array, float, Array]:
    """Shorten a step until it pays, and return the new axes with their value and gradient."""
    step = direction * min(1.0, _LONGEST_STEP / float(np.linalg.norm(direction)))
    for _ in range(30):
        trial = geometry.project(axes + step)
        trial_value, trial_gradient = evaluate(criterion, geometry, trial)
        # The last steps gain less than the value's rounding error, though the gradient still guides them.
        if trial_value <= value + 1e-4 * np.vdot(gradient, step) + _ROUNDING:
            break
        step /= 3
    return trial, trial_value, trial_gradient


def _direction(gradient: Array, history: deque[Secant]) -> Array:
    """The quasi-Newton step. The first guess of the Hessian is a multiple of the identity that fits the last step."""
    if not history:
        return -gradient / np.linalg.norm(gradient)
    last = history[-1]
    scale = last.curvature / np.vdot(last.change, last.change)
    return lbfgs_direction(gradient, history, lambda direction: direction * scale)
