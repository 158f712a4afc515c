"""Standard errors of a factor analysis as it is reported, standardised and rotated, by the delta method.

The reported values are a function of the loadings and the noise. Their covariance is J inv(I) J', where J is the
function's Jacobian and I the information. Where the rows are not normal, inv(I) B inv(I) takes the place of inv(I),
B being the scatter of their scores (White, 1982, Econometrica 50).

Cudeck and O'Dell (1994), Applications of standard error estimates in unrestricted factor analysis, Psychol. Bull. 115.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy.linalg

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.moments.scatter import well_conditioned
from scalable_fa.algebra.rotation.methods import Aim, rotation_near
from scalable_fa.algebra.types import Array

STEP = 1e-6  # of a numerical derivative, in a model whose variances are about 1
UNIDENTIFIED = 1e-9  # an eigenvalue of the information, scaled to a unit diagonal

# Takes standardised loadings (D, L) and uniquenesses (D) to a rotation.
RotationFunction = Callable[[Array, Array], Array]


class Reported(NamedTuple):
    """Values, or their standard errors: loadings (D, L), uniquenesses (D) and factor correlations (L, L)."""

    loadings: Array
    uniqueness: Array
    correlations: Array


def standard_errors(
    model: Factors, information: Array, aim: Aim | None, shown: Array, held: Array, scatter: Array | None = None
) -> Reported:
    """The errors of a canonical `model` once it is rotated to `aim`, with the factors arranged as in `shown` (D, L).

    The noise of the features that are `held` (D) is taken to be known, as it lies on its bound. With the
    `scatter` of the scores, the errors are the sandwich's.
    """
    loadings = model.loadings[0]
    rotate = _rotation_function(model, aim)
    parameters = np.r_[loadings.ravel(), model.noise[0]]
    order = _order(_reported(parameters, loadings.shape, rotate).loadings, shown)

    def values(nearby: Array) -> Array:
        return np.concatenate([part.ravel() for part in _reported(nearby, loadings.shape, rotate)])

    free = np.flatnonzero(np.r_[np.ones(loadings.size, bool), ~held])
    slopes = []
    for number in free:
        step = STEP * (np.arange(len(parameters)) == number)
        slopes.append((values(parameters + step) - values(parameters - step)) / (2 * STEP))
    root = np.linalg.cholesky(_with_rotation_fixed(information[np.ix_(free, free)], loadings))
    solved = scipy.linalg.cho_solve((root, True), np.array(slopes))
    spread = np.array(slopes) if scatter is None else scatter[np.ix_(free, free)] @ solved
    errors = np.sqrt(np.maximum((solved * spread).sum(axis=0), 0))
    of_loadings, of_uniqueness, of_correlations = np.split(errors, [loadings.size, len(parameters)])
    oblique = aim is not None and aim.method.oblique
    of_correlations = of_correlations.reshape(model.count, -1) * (1 - np.eye(model.count)) * oblique
    return Reported(of_loadings.reshape(loadings.shape)[:, order], of_uniqueness, of_correlations[np.ix_(order, order)])


def _standardized(loadings: Array, noise: Array) -> tuple[Array, Array]:
    variance = (loadings**2).sum(axis=1) + noise
    return loadings / np.sqrt(variance)[:, None], noise / variance


def _reported(parameters: Array, shape: tuple[int, ...], rotate: RotationFunction) -> Reported:
    loadings, uniqueness = _standardized(parameters[: -shape[0]].reshape(shape), parameters[-shape[0] :])
    rotation = rotate(loadings, uniqueness)
    return Reported(loadings @ rotation, uniqueness, np.linalg.inv(rotation.T @ rotation))


def _rotation_function(model: Factors, aim: Aim | None) -> RotationFunction:
    """The rotation as a function of parameters that are close to the model's."""
    loadings, uniqueness = _standardized(model.loadings[0], model.noise[0])
    if aim is None:
        floor = np.maximum(uniqueness, 100 * STEP) - uniqueness  # so that a step never makes one negative
        return lambda nearby, noise: _canonical_rotation(nearby, noise + floor)
    near = rotation_near(loadings, aim)
    if near is None:
        raise ValueError(
            f"Many {aim.name} rotations suit these loadings equally well, so they have no standard errors. Choose "
            "another rotation, or fewer factors."
        )
    return lambda nearby, _: near(nearby)


def _canonical_rotation(loadings: Array, noise: Array) -> Array:
    """The rotation that makes W' inv(Psi) W diagonal and falling, for loadings that are nearly so already."""
    rotation = np.linalg.eigh((loadings.T / noise) @ loadings)[1][:, ::-1]
    return rotation * np.sign(rotation.diagonal())


def _order(loadings: Array, shown: Array) -> Array:
    """For each column of `shown`, the column of `loadings` that it is, but for its sign."""
    change = np.abs(np.linalg.lstsq(loadings, shown)[0])
    order = change.argmax(axis=0)
    if not np.allclose(change, np.eye(len(change))[:, order], atol=1e-2):
        raise ValueError(
            "These factors are not those of a rotation, as after with_prior, so they have no standard errors. Ask the "
            "model as it was fitted or rotated."
        )
    return order


def _with_rotation_fixed(information: Array, loadings: Array) -> Array:
    """The information, made invertible along rotations of the loadings, which change nothing that is reported."""
    generators = np.zeros((len(information), loadings.shape[1] * (loadings.shape[1] - 1) // 2))
    for number, (first, second) in enumerate(combinations(range(loadings.shape[1]), 2)):
        generator = np.zeros_like(loadings)
        generator[:, first] = loadings[:, second]
        generator[:, second] = -loadings[:, first]
        generators[: loadings.size, number] = generator.ravel()
    basis = np.linalg.qr(generators)[0]
    fixed = information + np.median(information.diagonal()) * basis @ basis.T
    if not well_conditioned(fixed, UNIDENTIFIED):
        raise ValueError(
            "The data does not determine these loadings, so they have no standard errors: a factor rests on fewer "
            "than three features, or the fit is not at its optimum. Fit fewer factors."
        )
    return fixed
