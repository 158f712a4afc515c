"""The Kalman recursions in loops, with the small products left to BLAS."""

from __future__ import annotations

import math

import numba
import numpy as np

from scalable_fa.algebra.kernels import kalman
from scalable_fa.algebra.kernels.compiled.compiler import OPTIONS, Loop
from scalable_fa.algebra.types import Array

_helper = numba.njit(**OPTIONS)  # called, and not inlined, as that compiles sooner


def condense(transition: Array, noise: Array, information: Array, score: Array) -> tuple[Array, ...]:
    size = len(transition)
    gain, covariance, precision = np.eye(size), np.zeros((size, size)), np.zeros((size, size))
    mean, pull = np.zeros(size), np.zeros(size)
    _condense(*_plain(transition, noise, information, score), gain, mean, covariance, pull, precision)
    return gain, mean, covariance, pull, precision


def smooth(
    transition: Array,
    noise: Array,
    information: Array,
    score: Array,
    before: tuple[Array, Array],
    after: tuple[Array, Array],
    backward: bool,
) -> tuple[Array, ...]:
    length, count = score.shape
    size = len(transition)
    transition, noise, information, score = _plain(transition, noise, information, score)
    means, covariances = np.empty((length + 1, size)), np.empty((length + 1, size, size))
    means[0], covariances[0] = before
    moved, predicted = np.empty((length, size, size)), np.empty((length, size, size))
    weights, surprises, evidence = np.empty((length, count, count)), np.empty((length, count)), np.empty(length)
    kept = (means, covariances, moved, predicted, weights, surprises)
    _forward(transition, noise, information, score, *kept, evidence)
    cross = np.zeros((count, size))
    if backward:
        _backward(transition, *_plain(*kalman.meet_future(means, covariances, after)), *kept, cross)
    return kalman.results(means, covariances, evidence, cross, backward)


def _plain(*arrays: Array) -> list[Array]:
    return [np.require(values, np.float64, ["C", "W"]) for values in arrays]


@_helper
def _update(
    information: Array, score: Array, mean: Array, covariance: Array, work: Array, weight: Array, surprise: Array
) -> float:
    """Fill `weight` and `surprise` by Gauss-Jordan elimination with pivoting, and give the step's evidence."""
    count = len(score)
    fit = 0.0
    for row in range(count):
        residual = score[row]
        for column in range(count):
            work[row, column] = 0.0
        work[row, row] = 1.0
        for inner in range(count):
            entry = information[row, inner]
            residual -= entry * mean[inner]
            work[row, count + inner] = entry
            for column in range(count):
                work[row, column] += entry * covariance[inner, column]
        work[row, 2 * count] = surprise[row] = residual
        fit += (score[row] + residual) * mean[row]
    log_determinant = 0.0
    width = 2 * count + 1
    pivots = np.empty(width)
    for place in range(count):
        best = place
        for row in range(place + 1, count):
            if abs(work[row, place]) > abs(work[best, place]):
                best = row
        log_determinant += math.log(abs(work[best, place]))
        scale = 1.0 / work[best, place]
        for column in range(width):
            pivots[column] = work[best, column] * scale
        for column in range(width):
            work[best, column] = work[place, column]
        for row in range(count):
            factor = work[row, place]
            for column in range(width):
                work[row, column] -= factor * pivots[column]
        for column in range(width):
            work[place, column] = pivots[column]
    for row in range(count):
        for column in range(count):
            fit += surprise[row] * covariance[row, column] * work[column, 2 * count]
            weight[row, column] = work[row, count + column]
    for row in range(count):
        surprise[row] = work[row, 2 * count]
    return (fit - log_determinant) / 2


@_helper
def _add(target: Array, factor: float, source: Array) -> None:
    """Add a multiple of a matrix to the first rows and columns of another."""
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[row, column] += factor * source[row, column]


@_helper
def _add_product(target: Array, vector: Array, matrix: Array) -> None:
    """Add a vector times a matrix."""
    for row in range(len(vector)):
        for column in range(matrix.shape[1]):
            target[column] += vector[row] * matrix[row, column]


@_helper
def _narrowed(target: Array, matrix: Array, less: Array) -> None:
    """The symmetric part of a difference."""
    for row in range(len(matrix)):
        for column in range(row + 1):
            entry = (matrix[row, column] + matrix[column, row] - less[row, column] - less[column, row]) / 2
            target[row, column] = target[column, row] = entry


@_helper
def _clear(vector: Array) -> None:
    for place in range(len(vector)):
        vector[place] = 0.0


@Loop
def _condense(
    transition: Array,
    noise: Array,
    information: Array,
    score: Array,
    gain: Array,
    mean: Array,
    covariance: Array,
    pull: Array,
    precision: Array,
) -> None:
    size, count = len(transition), score.shape[1]
    work, weight, surprise = np.empty((count, 2 * count + 1)), np.empty((count, count)), np.empty(count)
    square, ahead, weighted = np.empty((size, size)), np.empty((size, size)), np.empty((count, size))
    turned, earlier = transition.T.copy(), np.empty(size)
    for step in range(len(score)):
        for place in range(size):
            earlier[place] = mean[place]
        _clear(mean)
        _add_product(mean, earlier, turned)
        np.dot(transition, gain, square)
        _clear(gain.reshape(size * size))
        _add(gain, 1.0, square)
        np.dot(transition, covariance, square)
        np.dot(square, turned, ahead)
        _add(ahead, 1.0, noise)
        _update(information[step], score[step], mean, ahead, work, weight, surprise)
        _add_product(pull, surprise, gain)
        _add_product(mean, surprise, ahead)
        np.dot(weight, gain[:count], weighted)
        np.dot(gain[:count].T, weighted, square)
        _add(precision, 1.0, square)
        np.dot(ahead[:count].T, weighted, square)
        _add(gain, -1.0, square)
        np.dot(weight, ahead[:count], weighted)
        np.dot(ahead[:count].T, weighted, square)
        _narrowed(covariance, ahead, square)


@Loop
def _forward(
    transition: Array,
    noise: Array,
    information: Array,
    score: Array,
    means: Array,
    covariances: Array,
    moved: Array,
    predicted: Array,
    weights: Array,
    surprises: Array,
    evidence: Array,
) -> None:
    size, count = len(transition), score.shape[1]
    work, square, weighted = np.empty((count, 2 * count + 1)), np.empty((size, size)), np.empty((count, size))
    turned = transition.T.copy()
    for step in range(len(score)):
        mean, ahead = means[step + 1], predicted[step]
        _clear(mean)
        _add_product(mean, means[step], turned)
        np.dot(transition, covariances[step], moved[step])
        np.dot(moved[step], turned, ahead)
        _add(ahead, 1.0, noise)
        evidence[step] = _update(information[step], score[step], mean, ahead, work, weights[step], surprises[step])
        _add_product(mean, surprises[step], ahead)
        np.dot(weights[step], ahead[:count], weighted)
        np.dot(ahead[:count].T, weighted, square)
        _narrowed(covariances[step + 1], ahead, square)


@Loop
def _backward(
    transition: Array,
    pull: Array,
    precision: Array,
    means: Array,
    covariances: Array,
    moved: Array,
    predicted: Array,
    weights: Array,
    surprises: Array,
    cross: Array,
) -> None:
    count, size = cross.shape
    kept, square, narrowing = np.empty((size, size)), np.empty((size, size)), np.empty((size, size))
    weighted, ahead = np.empty((count, size)), np.empty(size)
    for step in range(len(moved) - 1, -1, -1):
        np.dot(weights[step], predicted[step][:count], weighted)
        _clear(kept.reshape(size * size))
        for row in range(size):
            kept[row, row] = 1.0
        _add(kept, -1.0, weighted)  # the transpose of the twin's
        for row in range(size):
            ahead[row] = surprises[step, row] if row < count else 0.0
            for column in range(size):
                ahead[row] += kept[row, column] * pull[column]
        np.dot(kept, precision, square)
        np.dot(square, kept.T, precision)
        _add(precision, 1.0, weights[step])
        np.dot(precision, moved[step], narrowing)
        _add_product(means[step], ahead, moved[step])
        np.dot(moved[step].T, narrowing, square)
        _add(covariances[step], -1.0, square)
        np.dot(predicted[step][:count], narrowing, weighted)
        _add(cross, 1.0, moved[step][:count])
        _add(cross, -1.0, weighted)
        _clear(pull)
        _add_product(pull, ahead, transition)
        np.dot(precision, transition, square)
        np.dot(transition.T, square, precision)
