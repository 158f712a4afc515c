"""The search direction of limited-memory BFGS.

References
----------
Nocedal, J. (1980). Updating quasi-Newton matrices with limited storage. Mathematics of Computation 35.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scalable_fa.algebra.types import Array


class Secant(NamedTuple):
    """A past `step`, the `change` of gradient that it made, and their inner product."""

    step: Array
    change: Array
    curvature: float

    @classmethod
    def of(cls, step: Array, change: Array) -> Secant:
        return cls(step, change, float(np.vdot(step, change)))


def lbfgs_direction(gradient: Array, history: Sequence[Secant], precondition: Callable[[Array], Array]) -> Array:
    """The quasi-Newton step, by the two-loop recursion. `precondition` applies a first guess of the inverse Hessian."""
    direction = -gradient
    weights = []
    for step, change, curvature in reversed(history):
        weights.append(np.vdot(step, direction) / curvature)
        direction -= weights[-1] * change
    direction = precondition(direction)
    for (step, change, curvature), weight in zip(history, reversed(weights), strict=True):
        direction += (weight - np.vdot(change, direction) / curvature) * step
    return direction
