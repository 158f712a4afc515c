"""The posterior mode of independent sources under Gaussian noise, by an active-set method.

Each source is either held at a corner of its prior (zero for Laplace, a bound for uniform) or free on an
interval where the log prior is linear. Given that choice the mode solves a linear system, so the answer is
exact once the choice is right. The unknown is the shift from the unmixed sources: when the noise is tiny, the
gradient computed from the sources themselves would be all rounding error.

References
----------
Nocedal, J. and Wright, S. J. (2006). Numerical Optimization, second edition, chapter 16. Springer.
"""

from typing import NamedTuple

import numpy as np

from scalable_fa.algebra.types import Array

LAPLACE_RATE = np.sqrt(2.0)
UNIFORM_BOUND = np.sqrt(3.0)
MOST_SKEWNESS = 1.98  # at 2 an asymmetric Laplace prior is exponential, and has no short tail

_SCRATCH_ENTRIES = 2**20  # of the stacked linear systems
_BOLD_STEPS = 20
_STEPS_PER_SOURCE = 50
_ROUNDING = 4 * np.finfo(np.float64).eps


class _State(NamedTuple):
    """The rows still being solved; every field has shape (n, L)."""

    unmixed: Array
    shift: Array
    held: Array
    side: Array  # the sign of a free Laplace source, or of the bound that holds a uniform one
    last_minimum: Array  # the shift when it last minimised over the free sources


def posterior_mode(gram: Array, unmixed: Array, laplace: Array) -> Array:
    """The likeliest sources under unit-variance Laplace and uniform priors.

    For each row s0 of `unmixed`, minimises (s - s0)' gram (s - s0) / 2 plus sqrt(2) |s_j| for each Laplace
    source, subject to |s_j| <= sqrt(3) for the others.

    Parameters
    ----------
    gram : array of shape (L, L)
        A' inv(Psi) A for mixing A and noise covariance Psi; positive definite.
    unmixed : array of shape (n, L)
        The least-squares sources.
    laplace : boolean array of shape (L,)
        True for a Laplace prior, False for a uniform one.

    Returns
    -------
    array of shape (n, L)
        In float64. A row of `unmixed` that is not all finite gives NaN.

    Raises
    ------
    ValueError
        If `gram` is not positive definite.
    RuntimeError
        If the search does not finish.
    """
    gram = _checked(gram)
    laplace = np.asarray(laplace, dtype=bool)
    unmixed = np.asarray(unmixed, dtype=np.float64)
    mode = np.full(unmixed.shape, np.nan)
    finite = np.flatnonzero(np.isfinite(unmixed).all(axis=1))
    batch = max(1, _SCRATCH_ENTRIES // (len(gram) * (len(gram) + 16)))
    for start in range(0, len(finite), batch):
        rows = finite[start : start + batch]
        mode[rows] = _shifted(unmixed[rows], _best_shift(gram, unmixed[rows], laplace), laplace)
    return mode


def skewed_posterior_mode(gram: Array, unmixed: Array, laplace: Array, skewness: Array) -> Array:
    """`posterior_mode`, where each Laplace prior is made asymmetric so as to have this `skewness` (L).

    Such a source is its mode, plus an exponential variable of mean `right`, less one of mean `left`. Its log prior is
    a symmetric one about the mode and a linear term, so a change of variables gives the symmetric problem.
    """
    # With right² + left² = 1, the skewness is 3 d - d³ for d = right - left. This is that cubic's root.
    difference = 2 * np.sin(np.arcsin(np.clip(skewness, -MOST_SKEWNESS, MOST_SKEWNESS) / 2) / 3)
    right = (np.sqrt(2 - difference**2) + difference) / 2
    left = right - difference
    stretch = (1 / right + 1 / left) / (2 * LAPLACE_RATE)
    pulled = unmixed - np.linalg.solve(gram, (1 / right - 1 / left) / 2)
    stretch = np.where(difference == 0, 1.0, stretch)  # exactly, so that a uniform source's bounds stay exact
    mode = posterior_mode(gram / np.outer(stretch, stretch), (pulled + difference) * stretch, laplace)
    return mode / stretch - difference


def _shifted(unmixed: Array, shift: Array, laplace: Array) -> Array:
    """Add the shift, and put the sources at a bound exactly on it, which rounding would not."""
    sources = unmixed + shift
    at_bound = (shift >= UNIFORM_BOUND - unmixed) | (shift <= -UNIFORM_BOUND - unmixed)
    return np.where(at_bound & ~laplace, np.copysign(UNIFORM_BOUND, sources), sources)


def _checked(gram: Array) -> Array:
    """`gram` made exactly symmetric, or a ValueError if it is not positive definite."""
    gram = np.asarray(gram, dtype=np.float64)
    if np.isfinite(gram).all() and np.all(np.diag(gram) > 0):
        scale = np.sqrt(np.diag(gram))
        if np.linalg.eigvalsh(gram / np.outer(scale, scale))[0] > 0:
            return (gram + gram.T) / 2
    raise ValueError("The posterior mode needs independent mixing columns and noise of positive variance.")


def _best_shift(gram: Array, unmixed: Array, laplace: Array) -> Array:
    """The shift from each row of `unmixed` to its mode. Rows leave the search as they finish."""
    state = _start(unmixed, laplace)
    shift = np.empty_like(unmixed)
    pending = np.arange(len(unmixed))
    for step in range(_BOLD_STEPS + _STEPS_PER_SOURCE * len(gram)):
        state, at_minimum = _move(gram, state, laplace, bold=step < _BOLD_STEPS)
        state, done = _release(gram, state, laplace, at_minimum)
        if step < _BOLD_STEPS:
            # Bold steps can return to a minimum that is not the mode, so they leave no record.
            state = state._replace(last_minimum=np.full_like(state.shift, np.nan))
        shift[pending[done]] = state.shift[done]
        state = _State(*(field[~done] for field in state))
        pending = pending[~done]
        if not len(pending):
            return shift
    raise RuntimeError(
        f"The posterior mode of {len(pending)} rows was not found: the mixing columns are nearly dependent. "
        "Try fewer components."
    )


def _start(unmixed: Array, laplace: Array) -> _State:
    """The unmixed sources, with the uniform ones that lie out of bounds held at their bound."""
    shift = np.where(laplace, 0.0, np.clip(unmixed, -UNIFORM_BOUND, UNIFORM_BOUND) - unmixed)
    return _State(unmixed, shift, shift != 0, np.copysign(1.0, unmixed), np.full_like(unmixed, np.nan))


def _limits(state: _State, laplace: Array) -> tuple[Array, Array]:
    """The least and greatest shifts that keep each source on its linear interval."""
    low = np.where(laplace, np.where(state.side > 0, 0.0, -np.inf), -UNIFORM_BOUND)
    high = np.where(laplace, np.where(state.side > 0, np.inf, 0.0), UNIFORM_BOUND)
    return low - state.unmixed, high - state.unmixed


def _free_minimum(gram: Array, state: _State, laplace: Array) -> Array:
    """The best shift if the held sources stay put and the free ones ignore their limits."""
    free = ~state.held
    scale = np.sqrt(np.diag(gram))
    force = -np.where(free, 0.0, state.shift) @ gram - LAPLACE_RATE * state.side * laplace
    # Held sources get a row of the identity, so that every system has the same shape.
    systems = np.where(free[:, :, None] & free[:, None, :], gram / np.outer(scale, scale), np.eye(len(gram)))
    solution = np.linalg.solve(systems, (force * free / scale)[:, :, None])[:, :, 0] / scale
    return np.where(free, solution, state.shift)


def _move(gram: Array, state: _State, laplace: Array, bold: bool) -> tuple[_State, Array]:
    """Go towards the free minimum, hold the sources that meet a limit, and say which rows got there.

    A careful step stops at the first limit, so the objective never rises and the search must end. A bold one
    holds every source that would cross, which usually finds the same choice in far fewer steps.
    """
    target = _free_minimum(gram, state, laplace)
    low, high = _limits(state, laplace)
    shift = np.clip(target, low, high)
    stopped = shift != target
    at_minimum = ~stopped.any(axis=1)
    if not bold:
        direction = target - state.shift
        room = np.divide(shift - state.shift, direction, out=np.ones_like(shift), where=stopped)
        fraction = room.min(axis=1, keepdims=True)
        stopped &= room == fraction
        partway = np.clip(state.shift + fraction * direction, low, high)
        shift = np.where(stopped | at_minimum[:, None], shift, partway)
    side = np.where(stopped & ~laplace, np.where(target > high, 1.0, -1.0), state.side)
    return state._replace(shift=shift, held=state.held | stopped, side=side), at_minimum


def _release(gram: Array, state: _State, laplace: Array, at_minimum: Array) -> tuple[_State, Array]:
    """In rows at a minimum, free the sources that pull away from their corner; say which are done."""
    gradient = state.shift @ gram
    pull = np.where(laplace, np.abs(gradient) - LAPLACE_RATE, state.side * gradient)
    released = state.held & at_minimum[:, None] & (pull > _ROUNDING * (np.abs(state.shift) @ np.abs(gram)))
    # A real pull always leads to a lower minimum, so one that led back to the same was rounding error.
    returned = np.all(state.shift == state.last_minimum, axis=1)
    state = state._replace(
        held=state.held & ~released,
        side=np.where(released & laplace, -np.sign(gradient), state.side),
        last_minimum=np.where(at_minimum[:, None], state.shift, state.last_minimum),
    )
    return state, at_minimum & (returned | ~released.any(axis=1))
