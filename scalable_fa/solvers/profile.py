"""Factor analysis of a correlation matrix R by its profile likelihood.

For noise Psi, the best loadings come from the leading eigenpairs (theta, v) of R / sqrt(Psi Psi'), which leaves a
smooth function of the D noise variances to minimise.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.optimize

from scalable_fa.algebra.dimension import ledermann_bound
from scalable_fa.algebra.gaussian import LOG_TWO_PI, Factors
from scalable_fa.algebra.spectrum import EPSILON, leading_eigenpairs
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.costs import krylov_width
from scalable_fa.solvers.em import Climb
from scalable_fa.solvers.krylov import Krylov

SEVERAL_STARTS_TO = 48  # features
NEWTON_FLOPS = 2e7  # for one Hessian
DENSE_TO = 600  # features; beyond, a Krylov search from the last eigenvectors beats a dense decomposition


@dataclass
class _Profile:
    correlation: Array
    count: int
    recent: Array | None = None

    def pairs(self, noise: Array) -> tuple[Array, Array]:
        """theta - 1 where it is positive, and the eigenvectors."""
        values, vectors = self._eigenpairs(noise**-0.5)
        return np.maximum(values[: self.count] - 1, 0), vectors[: self.count]

    def _eigenpairs(self, root: Array) -> tuple[Array, Array]:
        if (recent := self.recent) is not None:
            krylov = Krylov(lambda block, _: (block * root) @ self.correlation * root, self.count, 1e-10)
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
        """`deviance` and its Hessian, by perturbing the eigenpairs that the factors leave out."""
        theta, vectors = leading_eigenpairs(self.correlation / np.sqrt(np.outer(noise, noise)), len(noise))
        kept = int((theta[: self.count] > 1).sum())
        left, rest = theta[kept:], vectors[kept:]
        hessian = (rest.T * left @ rest) * (rest.T @ rest)
        for value, vector in zip(theta[:kept], vectors, strict=False):
            coupling = (left - 1) * (left + value) / np.minimum(left - value, -1e-12)
            hessian += (rest.T * coupling @ rest) * np.outer(vector, vector)
        deviance = np.log(noise).sum() + np.log(theta[:kept]).sum() + kept + left.sum()
        return float(deviance), (1 - left) @ rest**2, hessian

    def model(self, noise: Array) -> Factors:
        excess, vectors = self.pairs(noise)
        return Factors.single(vectors.T * np.sqrt(excess) * np.sqrt(noise)[:, None], noise)


def fit_profile(correlation: Array, count: int, floor: float, tol: float = 1e-9, max_iter: int = 1000) -> Climb:
    """Small problems, where local optima are common and fits are cheap, get more than one start."""
    starts = [_first_guess(correlation, count)]
    if len(correlation) <= SEVERAL_STARTS_TO and count <= ledermann_bound(len(correlation)):
        starts += [_unexplained(correlation, count), *np.random.default_rng(0).uniform(0.1, 0.9, (2, len(correlation)))]
    best, *others = (_climb(correlation, count, start, floor, tol, max_iter) for start in starts)
    for other in others:
        best = other if other.history[-1] > best.history[-1] + 1e-6 else best
    return best


def _climb(correlation: Array, count: int, start: Array, floor: float, tol: float, max_iter: int) -> Climb:
    """L-BFGS-B, finished by Newton's method where the Hessian is cheap: Heywood cases are badly conditioned."""
    profile, history = _Profile(correlation, count), list[float]()
    small = count * len(correlation) ** 3 <= NEWTON_FLOPS
    noise = np.clip(start, floor, 1)
    rough = (max(tol, 1e-4), min(max_iter, 50)) if small else (tol, max_iter)
    noise = _quasi_newton(profile, noise, floor, *rough, history)
    if small:
        noise = _newton(profile, noise, floor, tol, max_iter, history)
    value, gradient = profile.deviance(noise)
    slope = np.abs(gradient[_free(noise, gradient, floor)]).max(initial=0)
    # The search ends when rounding hides any further gain, which comes sooner where the noise is tiny.
    reachable = max(1e-3, 30 * np.sqrt(_blur(noise))) if len(history) < max_iter else 0
    likelihoods = -(np.minimum.accumulate(history or [value]) + len(noise) * LOG_TWO_PI) / 2
    return Climb(model := profile.model(noise), model, likelihoods, converged=bool(slope <= max(tol, reachable)))


def _blur(noise: Array) -> float:
    """The rounding error of the deviance."""
    return EPSILON * float((1 / noise).sum())


def _free(noise: Array, gradient: Array, floor: float) -> Array:
    return (noise > floor * (1 + 1e-6)) | (gradient < 0)


def _quasi_newton(
    profile: _Profile, start: Array, floor: float, tol: float, max_iter: int, history: list[float]
) -> Array:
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


def _newton(profile: _Profile, noise: Array, floor: float, tol: float, max_iter: int, history: list[float]) -> Array:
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
            found = profile.expansion(trial)
            flatter = np.abs(found[1][_free(trial, found[1], floor)]).max(initial=0) < 0.9 * slope
            if found[0] < value + (100 if flatter else -1) * _blur(noise):
                break
        else:
            break
        noise, (value, gradient, hessian) = trial, found
        history.append(value)
    return noise


def _first_guess(correlation: Array, count: int) -> Array:
    """What regression on the other features leaves unexplained; if that is nothing, what the leading components do."""
    try:
        unexplained = 1 / (np.linalg.inv(np.linalg.cholesky(correlation)) ** 2).sum(axis=0)
        if unexplained.min() > 1e-10:
            return (1 - count / (2 * len(correlation))) * unexplained
    except np.linalg.LinAlgError:
        pass
    return _unexplained(correlation, count)


def _unexplained(correlation: Array, count: int) -> Array:
    values, vectors = leading_eigenpairs(correlation, count)
    return np.maximum(1 - values @ vectors**2, 0.01)
