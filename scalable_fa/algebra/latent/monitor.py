"""How unusual a row is under a linear Gaussian model, and which of its features make it so.

A row's squared Mahalanobis distance is T², within the model's plane, plus Q, off it. If the model is right, their sum
is chi-square with a degree of freedom for each observed entry. Real noise is seldom as even or as independent as that,
so Q is first scaled to the chi-square that has its mean and variance.

Jackson and Mudholkar (1979), Control procedures for residuals associated with principal component analysis,
Technometrics 21. Box (1954), Some theorems on quadratic forms, Ann. Math. Statist. 25.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.special

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.inference import VANISHING
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.moments.scatter import Gram, Scatter, lost_by
from scalable_fa.algebra.rows.panel import Panel, Rows, Scaling
from scalable_fa.algebra.types import Array


@dataclass(frozen=True)
class Constants:
    """The features that never varied in the training rows: their `columns`, `values`, and the `slack` of rounding."""

    columns: Array
    values: Array
    slack: Array

    def steps(self, panel: Panel) -> Array:
        """For each row and each of them, the sign of any move beyond rounding; NaN for a gap."""
        moves = panel.values[:, self.columns] - self.values
        return np.sign(moves) * (np.abs(moves) > self.slack)


@dataclass(frozen=True)
class Monitor:
    """A model with what is known of its residuals in healthy rows, each taken over the deviation of the model's noise.

    Attributes
    ----------
    n_samples : the training rows, whose estimate fits them a little better than it will fit new ones
    levels : (D), each residual's variance over what the model says
    coupling : the sum of the squared covariances between different features' residuals, in a complete row
    """

    scaling: Scaling
    factors: Factors
    constants: Constants
    n_samples: float
    levels: Array
    coupling: float = 0.0

    @cached_property
    def _basis(self) -> Array:
        """Orthonormal axes (D, L) of the plane, for features that are divided by their noise's deviation."""
        left, values, _ = np.linalg.svd(self.factors.loadings[0] / self._deviation[:, None], full_matrices=False)
        return left[:, values**2 > VANISHING]

    @cached_property
    def _deviation(self) -> Array:
        return np.sqrt(self.factors.noise[0])

    @cached_property
    def _residual_share(self) -> Array:
        """One minus each feature's leverage: the share of its noise that lies off the plane."""
        return np.maximum(1 - (self._basis**2).sum(axis=1), 0)

    @cached_property
    def _least_squares_model(self) -> Factors:
        return replace(self.factors, noise=self.factors.noise * VANISHING)

    @cached_property
    def _complete_row_variance(self) -> Array:
        """What the model gives as the variance of each entry of a complete row about its posterior prediction."""
        noise = self.factors.noise[0]
        root = self.factors.complete_root[0]
        return np.maximum(noise - ((self.factors.loadings[0] @ root.T) ** 2).sum(axis=1), 1e-12 * noise)

    def with_variances(self, variances: Array) -> Monitor:
        """The monitor of a fit to complete rows whose features had these variances, which tell each residual's."""
        implied = (self.factors.loadings[0] ** 2).sum(axis=1) + self.factors.noise[0]
        excess = (variances - implied) / self.factors.noise[0] / np.maximum(self._residual_share, 1e-6)
        return replace(self, levels=np.maximum(1 + excess, 0))

    def residual_squares(self, covariance: Scatter) -> float:
        """The sum of the squared covariances of the residuals, in rows with this covariance in the model's units."""
        whitened = covariance.select(np.arange(len(self.levels)), 1 / self._deviation)
        basis = self._basis
        within = whitened.matrix @ basis.astype(whitened.matrix.dtype)
        off_plane = whitened.matrix
        off_plane -= within @ basis.T.astype(within.dtype)
        if isinstance(whitened, Gram):
            off_plane -= basis @ (basis.T @ off_plane)
        else:
            off_plane = (off_plane @ off_plane.T).astype(float)
        trace = np.trace(off_plane)
        lost = lost_by(whitened).sum()  # which is taken to be spread evenly over the other directions
        others = max(min(self.n_samples, len(basis)) - len(off_plane), 1)
        # Chance alone makes a sample's covariance uneven, by its trace squared over the number of rows.
        return float(np.vdot(off_plane, off_plane) + lost**2 / others - (trace + lost) ** 2 / self.n_samples)

    def with_residual_squares(self, squares: float) -> Monitor:
        """The monitor of a fit to complete rows that had these `residual_squares`."""
        return replace(self, coupling=max(float(squares - self._residual_share @ self.levels**2), 0.0))

    def reference_sums(self, panel: Panel) -> Sums:
        """The kernel of a pass over healthy rows, for `with_reference`."""
        rows = self.scaling.rows(panel)[0]
        if not len(rows):
            return Sums((np.zeros(7), np.array(0)))
        t2, q, _, rank = self._distances(rows)
        mean, own, share = self._expected(rows, rank)
        q = q / self._optimism(t2)
        terms = [q.sum(), mean.sum(), q @ q, q @ mean, mean @ mean, own.sum(), share @ share]
        return Sums((np.array(terms), np.array(len(rows))))

    def with_reference(self, sums: Sums) -> Monitor:
        """The monitor under which Q has the mean and variance that it has in some healthy rows."""
        q, mean, q_squares, products, mean_squares, own, shares = sums.terms[0]
        if not q > 0:
            return self
        level = q / mean
        spread = q_squares - 2 * level * products + level**2 * mean_squares
        return replace(self, levels=self.levels * level, coupling=max((spread / 2 - level**2 * own) / shares, 0.0))

    def statistics(self, panel: Panel) -> Array:
        """(n, 3): T², the squared residual in the model's units, and the p-value."""
        rows, usable = self.scaling.rows(panel)
        results = np.full((len(panel.values), 3), np.nan)
        if len(rows):
            t2, q, spe, rank = self._distances(rows)
            mean, own, share = self._expected(rows, rank)
            half_variance = own + self.coupling * share**2
            precision = mean / np.where(half_variance > 0, half_variance, np.inf)
            within = t2 * max(self.n_samples - self.factors.count - 2, 1) / (self.n_samples + 1)
            dof = rank + mean * precision
            chance = scipy.special.chdtrc(np.maximum(dof, 1e-9), within + q / self._optimism(t2) * precision)
            results[usable] = np.c_[t2, spe, np.where(dof > 0, chance, 1)]
        results[np.any(np.nan_to_num(self.constants.steps(panel)), axis=1), 2] = 0
        return results

    def _distances(self, rows: Rows) -> tuple[Array, Array, Array, Array]:
        """For each row: T², Q, the squared residual, and how many directions of the plane its entries fix."""
        noise = self.factors.noise[0]
        posterior = self.factors.posterior(rows)
        whole = self._residuals(self.factors.predict(posterior), rows) ** 2 @ (1 / noise)
        whole += (posterior.means[0] ** 2).sum(axis=0)
        posterior = self._least_squares_model.posterior(rows)
        squares = self._residuals(self._least_squares_model.predict(posterior), rows) ** 2
        # Each direction that the entries leave open keeps its prior variance of 1.
        open_directions = (posterior.root**2).sum(axis=(0, 1, 2))
        rank = np.broadcast_to(self.factors.count - np.round(open_directions), len(rows))
        q = squares @ (1 / noise)
        return np.maximum(whole - q, 0), q, squares.sum(axis=1), rank

    @staticmethod
    def _residuals(predicted: Array, rows: Rows) -> Array:
        return rows.values - predicted if rows.observed is None else (rows.values - predicted) * rows.observed

    def _expected(self, rows: Rows, rank: Array) -> tuple[Array, Array, Array]:
        """For each row: Q's mean; half its variance, if residuals were independent; and its share of a whole row's."""
        powers = np.c_[np.ones(len(self.levels)), self._residual_share[:, None] * self.levels[:, None] ** np.arange(3)]
        count, freedom, first, second = (powers.sum(axis=0) if rows.observed is None else rows.mask @ powers).T
        dof = np.maximum(count - rank, 0)
        scale = dof / np.maximum(freedom, 1e-9)
        return scale * first, scale * second, dof / max(self._residual_share.sum(), 1e-9)

    def _optimism(self, t2: Array) -> Array:
        """How many times larger a new row's residuals are than those of the training rows."""
        return (self.n_samples + 1 + t2) / max(self.n_samples - self.factors.count - 1, 1)

    def contributions(self, panel: Panel) -> Array:
        """Each entry less what the rest of its row predicts, over the deviation of that difference."""
        rows, usable = self.scaling.rows(panel)
        results = np.full(panel.values.shape, np.nan)
        if len(rows):
            noise = self.factors.noise[0]
            posterior = self.factors.posterior(rows)
            variance = self._complete_row_variance
            if rows.observed is not None:
                variance = np.maximum(2 * noise - self.factors.predictive_variance(posterior), 1e-12 * noise)
            ratio = 1 + noise * self._residual_share * (self.levels - 1) / self._complete_row_variance
            residuals = (rows.values - self.factors.predict(posterior)) / np.sqrt(variance * np.maximum(ratio, 1e-12))
            results[np.ix_(np.arange(len(results))[usable], self.scaling.columns)] = residuals
        steps = self.constants.steps(panel)
        results[:, self.constants.columns] = np.where(np.abs(steps) == 1, np.copysign(np.inf, steps), steps)
        return np.where(np.isnan(panel.values), np.nan, results)
