"""A vector autoregression of factors with unit covariance, by its partial autocorrelations.

Any matrices whose singular values are below 1 give a stationary process, so neither EM nor an extrapolation can leave
those. Whittle (1963), On the fitting of multivariate autoregressions, Biometrika 50. Morf, Vieira and Kailath (1978),
Covariance characterization by partial autocorrelation matrices, Ann. Statist. 6.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from scalable_fa.algebra.spectrum import symmetric_power
from scalable_fa.algebra.types import Array

MOST_CORRELATION = 1 - 1e-7


@dataclass(frozen=True)
class Predictors:
    """The errors of predicting the first and the last of (z(t), ..., z(t - k)) from the others, and their covariances.

    `forward` and `backward` (L, (k + 1) L) map that vector to the errors.
    """

    forward: Array
    backward: Array
    forward_covariance: Array
    backward_covariance: Array

    @classmethod
    def of_order_zero(cls, count: int) -> Predictors:
        """Those that predict nothing."""
        return cls(*(np.eye(count) for _ in range(4)))

    def spread(self) -> tuple[Array, Array]:
        """The forward error now and the backward error a step before, as maps of one more lag."""
        count = len(self.forward)
        return np.pad(self.forward, ((0, 0), (0, count))), np.pad(self.backward, ((0, 0), (count, 0)))

    def extended(self, partial: Array) -> Predictors:
        """Those of one more lag, at which the two errors have this correlation."""
        ahead, behind = self.forward_covariance, self.backward_covariance
        covariance = symmetric_power(ahead, 0.5) @ partial @ symmetric_power(behind, 0.5)
        on_backward, on_forward = np.linalg.solve(behind, covariance.T).T, np.linalg.solve(ahead, covariance).T
        forward, backward = self.spread()
        return Predictors(
            forward - on_backward @ backward,
            backward - on_forward @ forward,
            ahead - on_backward @ covariance.T,
            behind - on_forward @ covariance,
        )


@dataclass(frozen=True)
class StateSpace:
    """s(t) = `transition` s(t - 1) + noise, for s(t) = (z(t), ..., z(t - order + 1)), with the covariances of both."""

    count: int
    transition: Array
    noise: Array
    stationary: Array

    @classmethod
    def of(cls, partials: Array) -> StateSpace:
        """The process that has these partial autocorrelations (order, L, L)."""
        order, count, _ = partials.shape
        size = order * count
        predictors = Predictors.of_order_zero(count)
        stationary = np.eye(count)
        for lag, partial in enumerate(partials, 1):
            predictors = predictors.extended(partial)
            if lag < order:
                row = -predictors.forward[:, count:] @ stationary
                stationary = np.block([[np.eye(count), row], [row.T, stationary]])
        transition = np.vstack([-predictors.forward[:, count:], np.eye(size - count, size)])
        return cls(count, transition, np.pad(predictors.forward_covariance, (0, size - count)), stationary)

    @property
    def coefficients(self) -> Array:
        """(order, L, L): z(t) is the sum of these times z(t - 1), z(t - 2) and so on, plus noise."""
        return self.transition[: self.count].reshape(self.count, -1, self.count).transpose(1, 0, 2)

    def draw(self, length: int, generator: np.random.Generator) -> Array:
        """A random series of factors, (length, L)."""
        state = symmetric_power(self.stationary, 0.5) @ generator.standard_normal(len(self.transition))
        factors = generator.standard_normal((length, self.count)) @ symmetric_power(
            self.noise[: self.count, : self.count], 0.5
        )
        for step in factors:
            state = self.transition @ state
            state[: self.count] += step
            step[:] = state[: self.count]
        return factors


def estimate(lagged: Array, basis: Array, centre: Array) -> Array:
    """The partial autocorrelations of new factors y, where z = `basis` y + `centre`, from `Expectations.lagged`.

    Of L x L correlations from N steps, most are chance. So those between different factors are shrunk as under a prior
    variance of 1 / 2L, against a sampling variance of the unpredictable share over N.
    """
    count = len(basis)
    order = (len(lagged) - 1) // count - 1
    steps = lagged[-1, -1]
    change = np.kron(np.eye(order + 1), np.linalg.inv(basis))
    change = np.column_stack([change, -change @ np.tile(centre, order + 1)])
    moments = change @ lagged @ change.T / steps
    predictors = Predictors.of_order_zero(count)
    partials = np.empty((order, count, count))
    for lag in range(order):
        window = moments[: (lag + 2) * count, : (lag + 2) * count]
        forward, backward = (symmetric_power(error @ window @ error.T, -0.5) @ error for error in predictors.spread())
        partial = forward @ window @ backward.T
        kept = steps / (steps + 2 * count * (1 - (partial**2).sum(axis=1, keepdims=True)))
        partials[lag] = stable(partial * np.where(np.eye(count), 1, kept))
        predictors = predictors.extended(partials[lag])
    return partials


def stable(partials: Array) -> Array:
    """Matrices with their singular values held below 1."""
    left, values, right = np.linalg.svd(partials)
    return (left * np.minimum(values, MOST_CORRELATION)[..., None, :]) @ right


def modes(space: StateSpace) -> tuple[Array, Array]:
    """The eigenvalues of the transition, one of each complex pair, and for each the factors' complex amplitudes (L).

    A mode adds Re(amplitudes c(t)) to the factors, where c turns and decays by its eigenvalue, and E|c|² = 1.

    Hasselmann (1988), PIPs and POPs, J. Geophys. Res. 93.
    """
    values, vectors = np.linalg.eig(space.transition)
    adjoints = np.linalg.pinv(vectors)
    deviations = np.sqrt(np.einsum("mi,ij,mj->m", adjoints, space.stationary, adjoints.conj()).real)
    amplitudes = vectors[: space.count] * deviations * np.where(values.imag > 0, 2, 1)
    return values[values.imag >= 0].astype(complex), amplitudes.T[values.imag >= 0].astype(complex)
