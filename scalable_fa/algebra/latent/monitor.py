"""How unusual a row is under a linear Gaussian model, and which of its features make it so.

A row's squared Mahalanobis distance is T², within the model's plane, plus Q, off it. If the model is right, their sum
is chi-square with a degree of freedom for each observed entry. Real noise is seldom as even or as independent as that,
so each is first scaled to the chi-square that has its mean and variance in healthy rows.

Jackson and Mudholkar (1979), Control procedures for residuals associated with principal component analysis,
Technometrics 21.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.inference import VANISHING
from scalable_fa.algebra.latent.tails import Nominal, ScaledChiSquare, Tail, chi_square_at, surprise_of
from scalable_fa.algebra.moments.scatter import Gram, Scatter, lost_by
from scalable_fa.algebra.rows.panel import Panel, Rows, Scaling
from scalable_fa.algebra.types import Array

WILD = 2000  # times the median of the squared contributions; one beyond it counts as being there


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
class Distances:
    """For each of some rows: T², Q and the squared residual (3, n); what the model expects of them; and its weight.

    The `values` are corrected for the number of training rows, and `expected` (3, 3, n) holds a `Nominal` for each.
    """

    values: Array
    expected: Array
    weights: Array

    def merge(self, other: Distances) -> Distances:
        """These rows followed by those of `other`."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Distances(*(np.concatenate(pair, axis=-1) for pair in pairs))


@dataclass(frozen=True)
class Healthy:
    """How the `Distances` of healthy rows are distributed.

    The `tails` are those of T², the squared residual and T² + Q.
    """

    forms: tuple[ScaledChiSquare, ...] = (ScaledChiSquare(),) * 3
    tails: tuple[Tail, ...] = (Tail(),) * 3

    @classmethod
    def of(cls, distances: Distances) -> Healthy:
        """The distribution of some rows that the model has not seen."""
        weights = distances.weights
        pairs = zip(distances.values, distances.expected, strict=True)
        forms = tuple(ScaledChiSquare.of(values, Nominal(*expected), weights) for values, expected in pairs)
        return cls(forms, tuple(Tail.of(surprises, weights) for surprises in cls(forms)._surprises(distances)))

    def _chi_squares(self, distances: Distances) -> tuple[Array, Array]:
        """The factors (3, n) that make the distances chi-squares, and their degrees of freedom."""
        pairs = zip(self.forms, distances.expected, strict=True)
        factors, dof = np.swapaxes([form.form(Nominal(*expected)) for form, expected in pairs], 0, 1)
        return factors, dof

    def _surprises(self, distances: Distances) -> list[Array]:
        factors, dof = self._chi_squares(distances)
        t2, q, spe = factors * distances.values
        return [surprise_of(t2, dof[0]), surprise_of(spe, dof[2]), surprise_of(t2 + q, dof[0] + dof[1])]

    def p_value(self, distances: Distances) -> Array:
        """The chance of a healthy row that is as unusual in T² and Q together."""
        factors, dof = self._chi_squares(distances)
        return self.tails[2].p_value(surprise_of((factors * distances.values)[:2].sum(axis=0), dof[:2].sum(axis=0)))

    def limits(self, distances: Distances, level: float) -> Array:
        """(2, n): the T² and the squared residual that a share `level` of healthy rows with the same gaps exceed."""
        factors, dof = self._chi_squares(distances)
        limits = []
        for tail, at in zip(self.tails, (0, 2), strict=False):
            distinct, places = np.unique(dof[at], return_inverse=True)
            limits.append(
                chi_square_at(tail.surprise_at(level), distinct)[places] / np.where(factors[at], factors[at], 1)
            )
        return np.array(limits)


@dataclass(frozen=True)
class Monitor:
    """A model with what is known of its residuals in healthy rows, each taken over the deviation of the model's noise.

    Attributes
    ----------
    n_samples : the training rows, whose estimate fits them a little better than it will fit new ones
    levels : (D), each residual's variance in the training rows over what the model says
    inflation : (D), the variance of each feature's contribution in new rows over what the `levels` say
    widening : from row numbers to how many times more those rows vary than others, as beyond the period of a trend
    """

    scaling: Scaling
    factors: Factors
    constants: Constants
    n_samples: float
    levels: Array
    inflation: Array | float = 1.0
    healthy: Healthy = Healthy()
    widening: Callable[[Array], Array] = np.ones_like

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

    def with_levels_of(self, rows: Rows) -> Monitor:
        """The monitor of a fit with gaps, where only some of its `rows` can tell each residual's variance."""
        even = replace(self, levels=np.ones(len(self.levels)))
        squares, counts = even.squared_contributions(rows)
        seen = np.full(len(squares), len(rows)) if rows.observed is None else rows.observed.sum(axis=0)
        known = squares > 0
        if not known.any():
            return even
        # Each log of a mean square is pulled towards their mean, as far as chance explains their spread.
        logs = np.log(squares[known] / counts[known]) + 1 / seen[known]
        chance = 2 / seen[known]
        spread = max(logs.var() - chance.mean(), 0)
        ratio = np.full(len(squares), np.exp(logs.mean()))
        ratio[known] *= np.exp((logs - logs.mean()) * spread / (spread + chance))
        excess = (ratio - 1) * self._complete_row_variance / self.factors.noise[0]
        return replace(self, levels=np.maximum(1 + excess / np.maximum(self._residual_share, 1e-6), 0))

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

    def with_residual_squares(self, squares: float, scale: float) -> Monitor:
        """The monitor of normal rows with these `residual_squares`, if new rows vary `scale` times as much."""
        coupling = max(float(squares - self._residual_share @ self.levels**2), 0.0)
        unit = float(self.factors.noise[0].mean()) ** 2
        forms = tuple(ScaledChiSquare(scale, each) for each in (0.0, coupling, coupling * unit))
        return replace(self, healthy=Healthy(forms), inflation=scale)

    def statistics(self, level: float, panel: Panel) -> Array:
        """(n, 5): T², the squared residual in the model's units, the p-value, and the limits of the first two."""
        rows, usable = self.scaling.rows(panel)
        results = np.full((len(panel.values), 5), np.nan)
        if len(rows):
            widening = self.widening(panel.index[usable])
            distances = self.distances(replace(rows, values=rows.values / np.sqrt(widening)[:, None]))
            optimism = self._optimism[[0, 2], None] * widening
            t2, spe = distances.values[[0, 2]] * optimism
            limits = self.healthy.limits(distances, level) * optimism
            results[usable] = np.c_[t2, spe, self.healthy.p_value(distances), limits.T]
        results[np.any(np.nan_to_num(self.constants.steps(panel)), axis=1), 2] = 0
        return results

    def distances(self, rows: Rows) -> Distances:
        """Those of at least one row."""
        t2, q, spe, rank = self._distances(rows)
        typical = self._optimism
        q = q * (self.n_samples + 1 + self.factors.count) / (self.n_samples + 1 + t2)  # far out, the plane is less sure
        within = [rank, rank, rank / self.factors.count]
        off_plane = [
            self._expected(rows, rank, levels) for levels in (self.levels, self.levels * self.factors.noise[0])
        ]
        return Distances(np.array([t2, q, spe]) / typical[:, None], np.array([within, *off_plane]), rows.weights)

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

    def _expected(self, rows: Rows, rank: Array, levels: Array) -> tuple[Array, Array, Array]:
        """For each row, the `Nominal` of a sum of squared residuals that have these `levels`."""
        powers = np.c_[np.ones(len(levels)), self._residual_share[:, None] * levels[:, None] ** np.arange(3)]
        count, freedom, first, second = (powers.sum(axis=0) if rows.observed is None else rows.mask @ powers).T
        dof = np.maximum(count - rank, 0)
        scale = dof / np.maximum(freedom, 1e-9)
        return scale * first, scale * second, dof / max(self._residual_share.sum(), 1e-9)

    @property
    def _optimism(self) -> Array:
        """How many times larger T², Q and the squared residual are in new rows than in the training rows."""
        count = self.factors.count
        within = (self.n_samples + 1) / max(self.n_samples - count - 2, 1)
        off_plane = (self.n_samples + 1 + count) / max(self.n_samples - count - 1, 1)
        return np.array([within, off_plane, off_plane])

    @property
    def contribution_variance(self) -> Array:
        """(D): the variance of each entry about what the rest of its row predicts, over what the model says."""
        ratio = 1 + self.factors.noise[0] * self._residual_share * (self.levels - 1) / self._complete_row_variance
        return np.maximum(ratio, 1e-12) * self.inflation

    def _contributions(self, rows: Rows) -> Array:
        noise = self.factors.noise[0]
        posterior = self.factors.posterior(rows)
        variance = self._complete_row_variance
        if rows.observed is not None:
            variance = np.maximum(2 * noise - self.factors.predictive_variance(posterior), 1e-12 * noise)
        return self._residuals(self.factors.predict(posterior), rows) / np.sqrt(variance * self.contribution_variance)

    def squared_contributions(self, rows: Rows) -> Array:
        """(2, D): each feature's sum of squared contributions, and the weight of its entries."""
        squares = self._contributions(rows) ** 2
        observed = np.ones(squares.shape, bool) if rows.observed is None else rows.observed
        if squares.any():
            squares = np.minimum(squares, WILD * max(float(np.median(squares[squares > 0])), 1))
        return np.array([rows.weights @ squares, rows.weights @ observed])

    def contributions(self, panel: Panel) -> Array:
        """Each entry less what the rest of its row predicts, over the deviation of that difference."""
        rows, usable = self.scaling.rows(panel)
        results = np.full(panel.values.shape, np.nan)
        if len(rows):
            results[np.ix_(np.arange(len(results))[usable], self.scaling.columns)] = self._contributions(rows)
            results /= np.sqrt(self.widening(panel.index))[:, None]
        steps = self.constants.steps(panel)
        results[:, self.constants.columns] = np.where(np.abs(steps) == 1, np.copysign(np.inf, steps), steps)
        return np.where(np.isnan(panel.values), np.nan, results)
