"""What a fitted model says about a panel of rows. Rows that it cannot use come back as NaN."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from scalable_fa.algebra.latent.gaussian import Factors, Posterior
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.operator import Thin
from scalable_fa.algebra.rows.panel import Panel, Rows, Scaling, select_columns
from scalable_fa.algebra.types import Array

VANISHING = 1e-10  # noise so small that the posterior mean is the least-squares solution


@dataclass(frozen=True)
class Decoder:
    """The map from the model's units back to the input's. `centre` (D) is NaN for masked features."""

    scaling: Scaling
    centre: Array

    def __call__(self, values: Array) -> Array:
        if len(self.scaling.columns) == len(self.centre):
            return values / self.scaling.gain + self.centre
        padded = np.zeros((len(values), values.shape[1] + 1))  # the last column stands for all that are not modelled
        np.divide(values, self.scaling.gain, out=padded[:, :-1])
        places = np.full(len(self.centre), values.shape[1])
        places[self.scaling.columns] = np.arange(values.shape[1])
        wide = padded.take(places, axis=1, mode="clip")  # several times as quick as assigning to columns
        wide += self.centre
        wide[np.isnan(values[:, 0])] = np.nan
        return wide


@dataclass(frozen=True)
class Inference:
    """Per-row results from the posterior of a linear Gaussian model.

    Where the factors have memory, `in_series` gives the posterior of every row of a panel, which must then stay whole.
    """

    scaling: Scaling
    factors: Factors
    centre: Array
    deviation_scale: float = 1.0
    compiled: bool = False
    in_series: Callable[[Panel], Posterior] | None = None

    def _per_row(self, panel: Panel, tail: tuple[int, ...], result: Callable[[Posterior, Rows], Array]) -> Array:
        """`result` of the posterior, of shape `tail` for each row, with NaN for the rows that cannot be used."""
        if self.in_series is not None:
            return result(self.in_series(panel), replace(self.scaling, missing="fill").rows(panel)[0])
        rows, usable = self.scaling.rows(panel, compiled=self.compiled)
        found = result(self.factors.posterior(rows, compiled=self.compiled), rows) if len(rows) else None
        if found is not None and len(rows) == len(panel.values):
            return found.astype(np.float64, copy=False)
        values = np.full((len(panel.values), *tail), np.nan)
        if found is not None:
            values[usable] = found
        return values

    def log_likelihood(self, panel: Panel) -> Array:
        """The log density of each row's observed entries, in the input's units."""
        log_gain = np.log(self.scaling.gain)

        def density(posterior: Posterior, rows: Rows) -> Array:
            return posterior.log_likelihood + (log_gain.sum() if rows.observed is None else rows.observed @ log_gain)

        return self._per_row(panel, (), density)

    def probabilities(self, panel: Panel) -> Array:
        """The probability of each cluster for each row, (n, K)."""
        return self._per_row(
            panel,
            self.factors.weights.shape,
            lambda posterior, _: np.exp(posterior.log_joint - posterior.log_likelihood).T,
        )

    def clusters(self, panel: Panel) -> Array:
        """The likeliest cluster of each row, or -1 for a row that cannot be used."""
        return np.nan_to_num(self._per_row(panel, (), lambda posterior, _: posterior.log_joint.argmax(axis=0)), nan=-1)

    def scores(self, panel: Panel) -> Array:
        """The posterior means of the factors, (n, L), in each row's likeliest cluster."""
        tail = self.factors.loadings.shape[2:]
        return self._per_row(
            panel,
            tail,
            lambda posterior, rows: posterior.means[posterior.log_joint.argmax(axis=0), :, np.arange(len(rows))],
        )

    def determined_scores(self, panel: Panel) -> Array:
        """`scores` where the noise is vanishing; NaN for a row whose gaps leave them undetermined."""
        least = (self.factors.complete_root**2).sum()

        def scores(posterior: Posterior, rows: Rows) -> Array:
            # Each direction that the entries do not fix keeps its prior variance of 1.
            open_directions = 0.0 if rows.observed is None else (posterior.root**2).sum(axis=(0, 1, 2)) - least
            return np.where(open_directions < 0.5, posterior.means[0], np.nan).T

        return self._per_row(panel, self.factors.loadings.shape[2:], scores)

    def reconstruct(self, panel: Panel) -> Array:
        """The part of each row that the model explains, in the input's units."""
        predicted = self._per_row(panel, self.scaling.gain.shape, lambda posterior, _: self.factors.predict(posterior))
        return Decoder(self.scaling, self.centre)(predicted)

    def impute(self, panel: Panel) -> Array:
        """The rows with each gap filled by its predictive mean."""
        incomplete = self._incomplete(panel)
        some = panel.take(incomplete)
        predicted = self._filling.reconstruct(some) if incomplete.any() else some.values
        values = np.where(np.isnan(some.values), predicted.astype(some.values.dtype, copy=False), some.values)
        if incomplete.all():
            return values
        filled = np.where(np.isnan(panel.values), np.nan, panel.values)  # gaps that stay lose any reader's mark
        filled[incomplete] = values
        return filled

    def impute_with_deviation(self, panel: Panel) -> Array:
        """The filled rows and their predictive deviations, stacked as (n, 2, D). Observed values have deviation 0."""
        deviation = np.repeat(np.abs(self.centre[None] * 0), len(panel.values), axis=0)
        if (incomplete := self._incomplete(panel)).any():
            variance = self._filling._per_row(panel.take(incomplete), self.scaling.gain.shape, self._variance)
            deviation[np.ix_(incomplete, self.scaling.columns)] = (
                np.sqrt(variance) * self.deviation_scale / self.scaling.gain
            )
        return np.stack([self.impute(panel), deviation], axis=1)

    def _variance(self, posterior: Posterior, rows: Rows) -> Array:
        """The predictive variance at each gap, and 0 elsewhere."""
        if rows.observed is None:  # the only gaps were in constant features
            return np.zeros_like(rows.values)
        return self.factors.predictive_variance(posterior) * ~rows.observed

    def _incomplete(self, panel: Panel) -> Array:
        """Which rows have a gap in a feature that is not masked."""
        gaps = panel.gaps(self.scaling.present)
        if gaps is None or self.in_series is not None:
            return np.full(len(panel.values), gaps is not None)
        return np.any(gaps, axis=1)

    @property
    def _filling(self) -> Inference:
        """The same model, but one that uses every row, whatever the policy for gaps."""
        return replace(self, scaling=replace(self.scaling, missing="fill"))


@dataclass(frozen=True)
class Projection:
    """A linear map from rows to scores: `matrix` (L, D) times each complete row, once centred and scaled.

    Rows with gaps go to `otherwise`, or are NaN. With `float32`, a float32 panel is multiplied in float32.
    """

    scaling: Scaling
    matrix: Array
    otherwise: Callable[[Panel], Array] | None = None
    float32: bool = False

    @cached_property
    def _thin(self) -> dict[np.dtype, Thin]:
        return {}

    def __call__(self, panel: AnyPanel) -> Array:
        scaling = self.scaling
        stored = panel.dtype if isinstance(panel, Compact) else panel.values.dtype
        dtype = stored if self.float32 else np.dtype(np.float64)
        if dtype not in self._thin:
            self._thin[dtype] = Thin(scaling, np.ascontiguousarray((self.matrix * scaling.gain).T, dtype))
        thin = self._thin[dtype]
        if isinstance(panel, Compact) and panel.covers(scaling.present):
            return thin.scores(panel)
        panel = panel.whole()
        with np.errstate(invalid="ignore"):
            mean = scaling.mean.astype(dtype)
            scores = np.subtract(select_columns(panel.values, scaling.columns), mean, dtype=dtype) @ thin.matrix
            if dtype != np.float64:
                scores -= self.matrix @ scaling.shortfall(dtype)
        # A gap or an infinity spreads to every score of its row, so only those rows need a look.
        suspect = ~np.isfinite(scores[:, 0])
        if len(scaling.columns) < len(scaling.present):
            suspect |= ~np.isfinite(select_columns(panel.values, scaling.present)).all(axis=1)
        if suspect.any():
            some = panel.take(suspect)
            rows, usable = scaling.rows(some)  # raises on an infinity, or on a gap where that is the policy
            scores[suspect] = np.nan if self.otherwise is None else self.otherwise(some)
            if scaling.missing == "mean" and self.otherwise is None:
                scores[np.flatnonzero(suspect)[usable]] = rows.values @ self.matrix.T
        return scores


@dataclass(frozen=True)
class Affine:
    """A function of a panel followed by an affine map: `inner(panel) @ matrix + offset`, where None is no matrix."""

    inner: Callable[[Any], Array]
    matrix: Array | None
    offset: Array | float = 0.0

    def __call__(self, panel: AnyPanel) -> Array:
        values = self.inner(panel)
        return (values if self.matrix is None else values @ self.matrix) + self.offset


def linear_scores(
    inference: Inference, shrunk: bool, matrix: Array, offset: Array | float = 0.0, strict: bool = False
) -> Callable[[Panel], Array]:
    """A function from a panel to its factor scores, which are then mapped by `matrix` and `offset`.

    The scores are posterior means if `shrunk`, and otherwise Bartlett's weighted least squares. If `strict`, a row
    with too few entries for those is NaN; otherwise it gets the shortest scores that fit it.

    References
    ----------
    Bartlett, M. S. (1937). The statistical conception of mental factors. British Journal of Psychology 28.
    """
    factors = inference.factors
    weighted = factors.loadings[0].T / factors.noise[0]
    information = weighted @ factors.loadings[0]
    prior_precision = np.eye(len(information)) if shrunk else 0.0
    if not shrunk:
        inference = replace(inference, factors=replace(factors, noise=factors.noise * VANISHING))
    solved = np.linalg.pinv(information + prior_precision, hermitian=True) @ weighted
    shift = -(solved @ factors.means[0]) @ matrix
    with_gaps = Affine(inference.determined_scores if strict else inference.scores, matrix, -shift)
    projection = Projection(inference.scaling, matrix.T @ solved, with_gaps)
    return Affine(projection, None, offset + shift)


def weighted_total(function: Callable[[Panel], Array], panel: Panel) -> Sums:
    """The weighted sum of a function's values over rows, their weight, and their squared weight, leaving out NaN."""
    panel = panel.weighted()
    values = function(panel) if len(panel.values) else np.zeros(0)
    known = ~np.isnan(values.reshape(len(values), -1 if len(values) else 1))
    weights = np.ones(len(values)) if panel.weights is None else panel.weights
    counts = known.sum(axis=1)
    total = weights @ np.where(known, values.reshape(known.shape), 0).sum(axis=1)
    return Sums((total, weights @ counts, weights**2 @ counts))
