"""The model that a fit would have found without some of its rows, from a sample of them and with no pass.

It takes EM steps from the fitted model. The rows that are not in the sample hold the model where it is, with the
strength of their number. If the sample is all the rows, these are the steps of a true refit.

Stone (1974), Cross-validatory choice and assessment of statistical predictions, J. R. Statist. Soc. B 36. Liu, Rubin
and Wu (1998), Parameter expansion to accelerate EM, Biometrika 85.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from scalable_fa.algebra.kernels import packed
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.rows.panel import Rows
from scalable_fa.algebra.types import Array

MOST_FOLDS = 10
FEWEST_FOLDS = 5
MOST_STEPS = 6
LEAST_SHARE = 1e-9  # of a row in a cluster
WORK = 2e9  # operations, beyond which there are fewer folds and steps


@dataclass(frozen=True)
class Fold:
    """Some `rows`, and the `factors` of a fit that did not see them, whose own rows had a weight of `n_samples`."""

    rows: Rows
    factors: Factors
    n_samples: float


@dataclass(frozen=True)
class _Expected:
    """Sums over some rows, given a model. A row's factors z are followed by a 1.

    Attributes
    ----------
    second : E[z z'] packed, for each row (P, n) if there are gaps, or else their sum (P, 1)
    slope : (D, L + 1), E[residual z]
    squares, counts : (D), E[residual²] and the weight of the observed entries
    """

    rows: Rows
    second: Array
    slope: Array
    squares: Array
    counts: Array

    @classmethod
    def of(cls, factors: Factors, rows: Rows) -> _Expected:
        posterior = factors.posterior(rows)
        scores = np.vstack([posterior.means[0], np.ones(len(rows))])
        residuals = rows.values - scores.T @ factors.coefficients[0].T
        loadings = factors.loadings[0]
        if rows.observed is None:
            covariance = rows.weights.sum() * posterior.root[0].T @ posterior.root[0]
            second = packed.pack((scores * rows.weights) @ scores.T + np.pad(covariance, (0, 1)))[:, None]
            pull = loadings @ covariance
            counts = np.full(len(loadings), rows.weights.sum())
        else:
            residuals *= rows.observed
            covariance = packed.square(posterior.root[:, :, 0]) * rows.weights
            second = packed.outer(scores, scores) * rows.weights
            second[: len(covariance)] += covariance
            pull = np.empty_like(loadings)
            for some in packed.batches(len(loadings), len(second)):
                pull[some] = np.einsum("ijd,dj->di", packed.unpack(covariance @ rows.mask[:, some]), loadings[some])
            counts = rows.weights @ rows.mask
        slope = residuals.T @ (scores * rows.weights).T
        slope[:, :-1] -= pull
        return cls(rows, second, slope, rows.weights @ residuals**2 + (pull * loadings).sum(axis=1), counts)

    @property
    def total(self) -> Array:
        """The sum of E[z z'] over all the rows."""
        return packed.unpack(self.second.sum(axis=1))


@dataclass(frozen=True)
class Holdout:
    """A fitted model with a sample of its rows, in their order.

    Attributes
    ----------
    n_samples, counts : the weight of all the training rows, and (D) of those in which each feature was observed
    settled : whether EM would stay at this model, as it would not at some minor components alone
    """

    factors: Factors
    rows: Rows
    n_samples: float
    counts: Array
    settled: bool = True

    def folds(self) -> Iterator[Fold]:
        """Each of some contiguous parts of the sample, with the model that lacks it."""
        size, width = self.rows.values.shape
        count = self.factors.count + 1
        work = 8 * size * width * count + 4 * count**3
        if self.rows.observed is not None:
            work += 4 * size * width * count**2 + 10 * (size + width) * count**3
        work *= len(self.factors.weights)
        few = size <= 20 * count
        folds = min(MOST_FOLDS if few and work * MOST_FOLDS * MOST_STEPS < WORK else FEWEST_FOLDS, size)
        steps = int(np.clip(WORK / (work * folds), 2, MOST_STEPS)) if self.settled else 1
        parts = np.arange(size) * folds // size
        shares = self.factors.posterior(self.rows, keep=False).responsibilities
        # A large mixture's clusters are set up again for each fold, as together they would hold several times its size.
        kept = None if self.factors.is_large else list(self._clusters(shares))
        for part in range(folds):
            held = self.rows.take(parts == part)
            clusters = kept or self._clusters(shares)
            moved = shares[:, parts == part].max(axis=1) > LEAST_SHARE
            models = (
                each._without(parts == part, steps) if moves else each.factors
                for each, moves in zip(clusters, moved, strict=True)
            )
            yield Fold(held, Factors.joined(models, self.factors.weights), self.n_samples - held.weights.sum())

    def _clusters(self, shares: Array) -> Iterator[Holdout]:
        """Each cluster by itself, with the rows weighted by its `shares` (K, n) of them."""
        for number, weight in enumerate(self.factors.weights):
            factors = replace(self.factors.take(slice(number, number + 1)), weights=np.ones(1))
            rows = replace(self.rows, weights=self.rows.weights * np.maximum(shares[number], LEAST_SHARE))
            yield Holdout(factors, rows, self.n_samples * weight, self.counts * weight)

    @cached_property
    def _at_the_fit(self) -> _Expected:
        return _Expected.of(self.factors, self.rows)

    @cached_property
    def _others(self) -> Array:
        """The weight of each feature's entries outside the sample."""
        return np.maximum(self.counts - self._at_the_fit.counts, 0)

    @cached_property
    def _anchor(self) -> Array:
        """(D, L + 1): how firmly the rows outside the sample, and any prior, hold each coefficient."""
        anchor = np.repeat(self._others[:, None], self.factors.count + 1, axis=1) + 1e-6 * self.rows.weights.mean()
        if self.factors.uncertainty is not None:
            noise = self.factors.noise[0]
            strength = (self.factors.loadings[0] ** 2 / noise[:, None]).mean(axis=0)
            anchor[:, :-1] += 1 / np.maximum(strength, 1e-6)
        return anchor

    def _without(self, held: Array, steps: int) -> Factors:
        """The model after some steps of EM on the rows that are not `held`."""
        model = self.factors
        kept = self.rows.take(~held)
        found = _Expected.of(model, kept)
        for _ in range(steps):
            model = self._step(model, found)
            found = _Expected.of(model, kept)
        return self._standardized(model, found)

    def _step(self, model: Factors, found: _Expected) -> Factors:
        """An M-step, in which the sample's own part of the fit's equations gives way to that of the rows `found`."""
        fit = self._at_the_fit
        anchor = self._anchor
        coefficients = model.coefficients[0]
        slope = found.slope - fit.slope - anchor * (coefficients - self.factors.coefficients[0])
        identity = np.eye(slope.shape[1])
        if found.rows.observed is None:
            coefficients += np.linalg.solve(found.total + identity * anchor.mean(axis=0), slope.T).T
        else:
            for some in packed.batches(len(slope), len(found.second)):
                second = packed.unpack(found.second @ found.rows.mask[:, some]).transpose(2, 0, 1)
                coefficients[some] += np.linalg.solve(second + identity * anchor[some, None], slope[some, :, None])[
                    ..., 0
                ]
        noise = self.factors.noise[0]
        others = self._others + self.rows.weights.mean()  # one more row keeps a feature that the fold held alone
        before = (fit.squares / noise + others) / (fit.counts + others)
        after = (found.squares / noise + others) / (found.counts + others)
        change = np.average(after, weights=self.counts) / np.average(before, weights=self.counts)
        noise = noise * (after / before if np.ptp(noise) else change)
        return replace(model, loadings=coefficients[None, :, :-1], means=coefficients[None, :, -1], noise=noise[None])

    def _standardized(self, model: Factors, found: _Expected) -> Factors:
        """The model in the basis in which its factors have mean 0 and variance 1 again, which EM is slow to reach."""
        before = self._at_the_fit.total
        values, vectors = np.linalg.eigh(self.n_samples * np.eye(len(before)) - before)
        others = (vectors * np.maximum(values, self.rows.weights.mean() / 10)) @ vectors.T
        change = _root_of(found.total + others) @ np.linalg.inv(_root_of(before + others))
        return model.in_basis(change[None])


def _root_of(second: Array) -> Array:
    """The affine map from standard factors, followed by a 1, to those that have these sums of products."""
    second = second / second[-1, -1]
    mean = second[:-1, -1]
    root = np.eye(len(second))
    root[:-1, :-1] = np.linalg.cholesky(second[:-1, :-1] - np.outer(mean, mean) + 1e-9 * root[:-1, :-1])
    root[:-1, -1] = mean
    return root
