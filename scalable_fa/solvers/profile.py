"""Factor analysis of a correlation matrix R by its profile likelihood.

For noise Psi, the best loadings come from the leading eigenpairs (theta, v) of R / sqrt(Psi Psi'), which leaves a
smooth function of the D noise variances to minimise.

References
----------
Jöreskog, K. G. (1967). Some contributions to maximum likelihood factor analysis. Psychometrika 32.
Jennrich, R. I. and Robinson, S. M. (1969). A Newton-Raphson algorithm for maximum likelihood factor analysis.
    Psychometrika 34.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import scipy.optimize

from scalable_fa.algebra.latent.em import Climb
from scalable_fa.algebra.latent.gaussian import LOG_TWO_PI, Factors
from scalable_fa.algebra.spectrum import EPSILON, leading_eigenpairs
from scalable_fa.algebra.statistics.dimension import ledermann_bound
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.plan.costs import krylov_width
from scalable_fa.solvers.spectrum.krylov import Krylov

SEVERAL_STARTS_TO = 48  # features
FEW_STARTS = 4
MANY_STARTS = 32
SAME_LIKELIHOOD = 1e-6  # in log-likelihood a row
NEWTON_FLOPS = 2e7  # for one Hessian
DENSE_TO = 600  # features; beyond, a Krylov search from the last eigenvectors beats a dense decomposition


@dataclass
class _Profile:
    """The likelihood of `count` factors as a function of the noise alone.

    `recent` holds the last eigenvectors of a large problem, from which the next search starts.
    """

    correlation: Array
    count: int
    recent: Array | None = None

    def pairs(self, noise: Array) -> tuple[Array, Array]:
        """The leading eigenvalues' excess over 1, max(theta - 1, 0), and their eigenvectors as rows."""
        values, vectors = self._eigenpairs(noise**-0.5)
        return np.maximum(values[: self.count] - 1, 0), vectors[: self.count]

    def _eigenpairs(self, root: Array) -> tuple[Array, Array]:
        """The leading eigenpairs of the correlation, scaled on both sides by `root`."""
        if (recent := self.recent) is not None:
            krylov = Krylov(lambda basis, _: (basis * root) @ self.correlation * root, self.count, 1e-10)
            if (search := krylov.run(lambda: recent, False, 30)).converged:
                self.recent = search.vectors(len(recent))
                return search.values, self.recent
        large = len(root) > DENSE_TO
        width = krylov_width(self.count, len(root)) if large else self.count
        values, vectors = leading_eigenpairs(self.correlation * root * root[:, None], width)
        self.recent = vectors if large else None
        return values, vectors

    def deviance(self, noise: Array) -> tuple[float, Array]:
        """-2 log-likelihood a row, less D log 2 pi, and its gradient in log(noise)."""
        excess, vectors = self.pairs(noise)
        value = (np.log(noise) + 1 / noise).sum() + (np.log1p(excess) - excess).sum()
        return float(value), excess @ vectors**2 + 1 - 1 / noise

    def expansion(self, noise: Array) -> tuple[float, Array, Array]:
        """The deviance, its gradient and its Hessian, by perturbing the eigenpairs that the factors leave out."""
        theta, vectors = leading_eigenpairs(self.correlation / np.sqrt(np.outer(noise, noise)), len(noise))
        kept = int((theta[: self.count] > 1).sum())
        left = theta[kept:]
        rest = vectors[kept:]
        hessian = (rest.T * left @ rest) * (rest.T @ rest)
        for value, vector in zip(theta[:kept], vectors, strict=False):
            coupling = (left - 1) * (left + value) / np.minimum(left - value, -1e-12)
            hessian += (rest.T * coupling @ rest) * np.outer(vector, vector)
        deviance = np.log(noise).sum() + np.log(theta[:kept]).sum() + kept + left.sum()
        return float(deviance), (1 - left) @ rest**2, hessian

    def model(self, noise: Array) -> Factors:
        """The model with this noise and the best loadings for it."""
        excess, vectors = self.pairs(noise)
        return Factors.one_cluster(vectors.T * np.sqrt(excess) * np.sqrt(noise)[:, None], noise)


def fit_profile(
    correlation: Array,
    count: int,
    floor: Array | float,
    tol: float = 1e-9,
    max_iter: int = 1000,
    n_init: int | None = None,
) -> Climb:
    """The likeliest model of `count` factors for a correlation matrix, with no noise variance below `floor`.

    With `n_init` None, small problems get a few starts, and many more at any sign of local optima: that those starts
    disagree, or that the best is a Heywood case.
    """
    width = len(correlation)
    cheap = width <= SEVERAL_STARTS_TO and count <= ledermann_bound(width)
    starts = _starts(correlation, count)

    def climb_from(number: int) -> list[Climb]:
        return [_climb(correlation, count, start, floor, tol, max_iter) for start in islice(starts, number)]

    climbs = climb_from(n_init or (FEW_STARTS if cheap else 1))
    likelihoods = [climb.history[-1] for climb in climbs]
    suspect = np.ptp(likelihoods) > SAME_LIKELIHOOD or (climbs[0].model.noise < np.maximum(0.01, 2 * floor)).any()
    if n_init is None and cheap and suspect:
        climbs += climb_from(MANY_STARTS - FEW_STARTS)
    best = climbs[0]
    for other in climbs[1:]:
        if other.history[-1] > best.history[-1] + SAME_LIKELIHOOD:
            best = other
    return best


def _starts(correlation: Array, count: int) -> Iterator[Array]:
    """Noise variances to start from, without end."""
    yield _first_guess(correlation, count)
    yield _unexplained(correlation, count)
    generator = np.random.default_rng(0)
    yield from generator.uniform(0.1, 0.9, (2, len(correlation)))
    while True:
        noise = generator.uniform(0.05, 0.95, len(correlation))
        noise[generator.integers(len(noise), size=generator.integers(count + 1))] = 0.02  # optima differ in these
        yield noise


def _climb(correlation: Array, count: int, start: Array, floor: Array | float, tol: float, max_iter: int) -> Climb:
    """The fit from one starting noise.

    L-BFGS-B is finished by Newton's method where the Hessian is cheap, as Heywood cases (a noise variance that goes
    to zero) are badly conditioned.
    """
    profile = _Profile(correlation, count)
    history: list[float] = []
    small = count * len(correlation) ** 3 <= NEWTON_FLOPS
    noise = np.clip(start, floor, 1)
    if small:
        noise = _quasi_newton(profile, noise, floor, max(tol, 1e-4), min(max_iter, 50), history)
        noise = _newton(profile, noise, floor, tol, max_iter, history)
    else:
        noise = _quasi_newton(profile, noise, floor, tol, max_iter, history)
    value, gradient = profile.deviance(noise)
    slope = np.abs(gradient[_free(noise, gradient, floor)]).max(initial=0)
    # The search ends when rounding hides any further gain, which comes sooner where the noise is tiny.
    reachable = max(1e-3, 30 * np.sqrt(_rounding_error(noise))) if len(history) < max_iter else 0
    likelihoods = -(np.minimum.accumulate(history or [value]) + len(noise) * LOG_TWO_PI) / 2
    model = profile.model(noise)
    return Climb(model, model, likelihoods, converged=bool(slope <= max(tol, reachable)))


def _rounding_error(noise: Array) -> float:
    """The rounding error of the deviance."""
    return EPSILON * float((1 / noise).sum())


def _free(noise: Array, gradient: Array, floor: Array | float) -> Array:
    """Which noise variances can move: those above the floor, and those that the gradient lifts from it."""
    return (noise > floor * (1 + 1e-6)) | (gradient < 0)


def _quasi_newton(
    profile: _Profile, start: Array, floor: Array | float, tol: float, max_iter: int, history: list[float]
) -> Array:
    """The noise that L-BFGS-B reaches from `start`. Each iteration's deviance is appended to `history`.

    References
    ----------
    Byrd, R. H., Lu, P., Nocedal, J. and Zhu, C. (1995). A limited memory algorithm for bound constrained
        optimization. SIAM Journal on Scientific Computing 16.
    """
    # In log(noise) the problem is well scaled, but its gradient fades on the way to a Heywood case. An
    # offset keeps it alive.
    offset = start / 10

    def objective(point: Array) -> tuple[float, Array]:
        noise = np.maximum(np.exp(point) - offset, floor)
        value, gradient = profile.deviance(noise)
        return value, gradient * (noise + offset) / noise

    found = scipy.optimize.minimize(
        objective,
        np.log(start + offset),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(np.log(floor + offset), np.log(1 + offset)),
        callback=lambda intermediate_result: history.append(intermediate_result.fun),
        options={"maxiter": max_iter, "maxfun": 20 * max_iter, "gtol": tol, "ftol": 1e-15, "maxcor": 20},
    )
    return np.maximum(np.exp(found.x) - offset, floor)


def _newton(
    profile: _Profile, noise: Array, floor: Array | float, tol: float, max_iter: int, history: list[float]
) -> Array:
    """The noise that damped Newton steps in log(noise) reach. Each step's deviance is appended to `history`."""
    value, gradient, hessian = profile.expansion(noise)
    while len(history) < max_iter:
        free = _free(noise, gradient, floor)
        if (slope := np.abs(gradient[free]).max(initial=0)) <= tol * min(1, 1e3 * noise.min()):
            break
        curvatures, axes = np.linalg.eigh(hessian[np.ix_(free, free)])
        step = np.zeros(len(noise))
        step[free] = -axes @ (gradient[free] @ axes / np.maximum(np.abs(curvatures), max(slope / 3, 1e-8)))
        for length in 0.25 ** np.arange(6):
            trial = np.maximum(noise * np.exp(length * step), floor)
            trial_value, trial_gradient, trial_hessian = profile.expansion(trial)
            flatter = np.abs(trial_gradient[_free(trial, trial_gradient, floor)]).max(initial=0) < 0.9 * slope
            # A step that flattens the gradient may raise the value by what could be rounding error.
            if trial_value < value + (100 if flatter else -1) * _rounding_error(noise):
                break
        else:
            break
        noise = trial
        value = trial_value
        gradient = trial_gradient
        hessian = trial_hessian
        history.append(value)
    return noise


def _first_guess(correlation: Array, count: int) -> Array:
    """A starting noise: a share of what regression on the other features leaves unexplained.

    If that is nothing, it is what the leading principal components leave.
    """
    try:
        unexplained = 1 / (np.linalg.inv(np.linalg.cholesky(correlation)) ** 2).sum(axis=0)
        if unexplained.min() > 1e-10:
            return (1 - count / (2 * len(correlation))) * unexplained
    except np.linalg.LinAlgError:
        pass
    return _unexplained(correlation, count)


def _unexplained(correlation: Array, count: int) -> Array:
    """Each feature's variance outside the first `count` principal components, kept above zero."""
    values, vectors = leading_eigenpairs(correlation, count)
    return np.maximum(1 - values @ vectors**2, 0.01)
