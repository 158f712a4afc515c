"""The Kalman recursions over one stretch of a series, on each step's information about the factors.

The state s(t) = F s(t - 1) + noise of covariance Q has M entries, of which the first L are the factors z. A step's data
enter only as exp(h'z - z'Jz / 2), with its `information` J (n, L, L) and its `score` h (n, L).

Kalman (1960), A new approach to linear filtering and prediction problems, J. Basic Eng. 82. Bierman (1973), Fixed
interval smoothing with discrete measurements, Int. J. Control 18, for the backward recursion, which inverts nothing.
Särkkä and García-Fernández (2021), Temporal parallelization of Bayesian smoothers, IEEE Trans. Autom. Control 66.
"""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.kernels.twins import with_compiled_twin
from scalable_fa.algebra.types import Array


@with_compiled_twin
def condense(transition: Array, noise: Array, information: Array, score: Array) -> tuple[Array, ...]:
    """All that a stretch tells of the state before it, x, and of its own last state.

    That last state has the mean `gain` x + `mean` and the `covariance`, and x has the likelihood exp(`pull`'x -
    x'`precision` x / 2). They are returned in that order.
    """
    size = len(transition)
    count = score.shape[1]
    gain, mean, covariance = np.eye(size), np.zeros(size), np.zeros((size, size))
    pull, precision = np.zeros(size), np.zeros((size, size))
    for step in range(len(score)):
        gain = transition @ gain
        mean = transition @ mean
        covariance = transition @ covariance @ transition.T + noise
        inverse = np.linalg.inv(np.eye(count) + information[step] @ covariance[:count, :count])
        weight = inverse @ information[step]
        surprise = inverse @ (score[step] - information[step] @ mean[:count])
        seen, spread = gain[:count], covariance[:count]
        pull += seen.T @ surprise
        precision += seen.T @ weight @ seen
        gain = gain - spread.T @ weight @ seen
        mean = mean + spread.T @ surprise
        covariance = covariance - spread.T @ weight @ spread
        covariance = (covariance + covariance.T) / 2
    return gain, mean, covariance, pull, precision


@with_compiled_twin
def smooth(
    transition: Array,
    noise: Array,
    information: Array,
    score: Array,
    before: tuple[Array, Array],
    after: tuple[Array, Array],
    backward: bool,
) -> tuple[Array, ...]:
    """The factors' posterior over a stretch: given all steps, or without `backward` only those up to each.

    `before` is the mean and covariance of the state before it, given the past. `after` is the pull and precision of all
    later steps on its last state.

    Returns
    -------
    means (n, L), covariances (n, L, L)
    evidence (n) : the log of the mean of each step's exp(h'z - z'Jz / 2), given the past
    lagged : the sum of E[y y'] for y = (z(t), s(t - 1), 1); zero without `backward`
    """
    length, count = score.shape
    size = len(transition)
    means = np.empty((length + 1, size))  # of the states given the past, from that before the stretch
    covariances = np.empty((length + 1, size, size))
    predicted = np.empty((length, count, size))
    weights = np.empty((length, count, count))
    surprises = np.empty((length, count))
    evidence = np.empty(length)
    means[0], covariances[0] = before
    for step in range(length):
        mean = transition @ means[step]
        covariance = transition @ covariances[step] @ transition.T + noise
        matrix = np.eye(count) + information[step] @ covariance[:count, :count]
        inverse = np.linalg.inv(matrix)
        residual = score[step] - information[step] @ mean[:count]
        spread = predicted[step] = covariance[:count]
        weights[step] = inverse @ information[step]
        surprises[step] = inverse @ residual
        means[step + 1] = mean + spread.T @ surprises[step]
        covariance = covariance - spread.T @ weights[step] @ spread
        covariances[step + 1] = (covariance + covariance.T) / 2
        fit = score[step] @ mean[:count] + residual @ means[step + 1, :count]
        evidence[step] = (fit - np.linalg.slogdet(matrix)[1]) / 2
    cross = np.zeros((count, size))
    if not backward:
        return results(means, covariances, evidence, cross, backward)
    pull, precision = meet_future(means, covariances, after)
    for step in range(length - 1, -1, -1):
        kept = np.eye(size)
        kept[:, :count] -= predicted[step].T @ weights[step]
        pull = kept.T @ pull
        pull[:count] += surprises[step]
        precision = kept.T @ precision @ kept
        precision[:count, :count] += weights[step]
        moved = transition @ covariances[step]
        narrowing = precision @ moved
        means[step] += moved.T @ pull
        covariances[step] -= moved.T @ narrowing
        cross += moved[:count] - predicted[step] @ narrowing
        pull, precision = transition.T @ pull, transition.T @ precision @ transition
    return results(means, covariances, evidence, cross, backward)


def meet_future(means: Array, covariances: Array, after: tuple[Array, Array]) -> tuple[Array, Array]:
    """Smooth the last state in place, and give the pull and the precision by which that was done.

    The later steps move a state's mean by its covariance times the one, and narrow it by the other from both sides.
    """
    inverse = np.linalg.inv(np.eye(means.shape[1]) + after[1] @ covariances[-1])
    pull, precision = inverse @ (after[0] - after[1] @ means[-1]), inverse @ after[1]
    means[-1] += covariances[-1] @ pull
    covariances[-1] -= covariances[-1] @ precision @ covariances[-1]
    return pull, precision


def results(means: Array, covariances: Array, evidence: Array, cross: Array, backward: bool) -> tuple[Array, ...]:
    """What `smooth` returns, from the states and the sum of the covariances of z(t) with s(t - 1)."""
    count, size = cross.shape
    lagged = np.zeros((count + size + 1, count + size + 1))
    if backward:
        lagged[:count, :count] = covariances[1:, :count, :count].sum(axis=0)
        lagged[:count, count:-1] = cross
        lagged[count:-1, :count] = cross.T
        lagged[count:-1, count:-1] = covariances[:-1].sum(axis=0)
        stacked = np.hstack([means[1:, :count], means[:-1], np.ones((len(evidence), 1))])
        lagged += stacked.T @ stacked
    return means[1:, :count], covariances[1:, :count, :count], evidence, lagged
