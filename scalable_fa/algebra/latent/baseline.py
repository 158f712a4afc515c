"""The M-step of a climatology and a trend, as regressors that are known.

Fitted to a feature's own entries alone, a baseline takes for its own whatever the factors happened to be in the rows
that saw it. Here it is fitted to what the factors leave. And as the factors' mean is folded into the features' means,
so the factors' own climatology and trend are folded into the features'.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.moments.moments import Several
from scalable_fa.algebra.moments.regression import UNDETERMINED, Regression
from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.operator import numbered_rows
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.types import Array, Storable

PRIOR_STEPS = 30


@dataclass(frozen=True)
class BaselineFit(Storable):
    """A model with its baseline's `coefficients` (K, D), both of the scaled features.

    Attributes
    ----------
    counts : (G, D), each feature's rows in each group
    term_means : (T, D), the mean of each term in time over those rows
    term_covariance : (T, T, D), that of the terms' coefficients, over the noise variance
    changes : how far each step has moved the baseline, in deviations of the noise
    """

    model: Factors
    coefficients: Array
    counts: Array
    term_means: Array
    term_covariance: Array
    changes: Array


def equations(model: Factors, scaling: Scaling, design: Design, compiled: bool, panel: AnyPanel) -> Several:
    """The kernel: the regressions on the design of what the factors leave of a panel, and of the factors."""
    rows, index = numbered_rows(scaling, panel)
    scores = model.posterior(rows, compiled=compiled).means[0].T if len(rows) else np.zeros((0, model.count))
    residuals = rows.values - model.decode(0, scores)
    if rows.observed is not None:
        residuals[~rows.observed] = np.nan
    return Several(tuple(Regression.of(design, Panel(values, index, rows.weights)) for values in (residuals, scores)))


def filled_equations(model: Factors, scaling: Scaling, design: Design, compiled: bool, panel: AnyPanel) -> Regression:
    """The kernel: the regression on the design of a panel's anomalies, with each gap at its expected value."""
    rows, index = numbered_rows(scaling, panel)
    values = rows.values
    if rows.observed is not None:
        values = np.where(rows.observed, values, model.predict(model.posterior(rows, compiled=compiled)))
    return Regression.of(design, Panel(values + scaling.mean * scaling.gain, index, rows.weights))


def maximize(found: Several, model: Factors, before: Array, changes: Array) -> BaselineFit:
    """The next baseline, from the `equations` of the anomalies from that `before`."""
    own, of_factors = found.items
    n_terms = len(own.products)
    coefficients = before + np.nan_to_num(of_factors.solve(0).values) @ model.loadings[0].T
    counts = own.counts[:, own.pattern]
    divisors = np.where(counts > 0, counts, np.inf)
    crosses = own.crosses[..., own.pattern]
    term_sums, group_sums = np.split(own.sums, [n_terms])
    levels = group_sums / divisors
    within = own.products[..., own.pattern].T - np.einsum("gtd,gud->dtu", crosses / divisors[:, None], crosses)
    target = (term_sums - np.einsum("gtd,gd->td", crosses, levels)).T
    unseen = 1 - counts.sum(axis=0) / of_factors.counts[:, of_factors.pattern[0]].sum()
    step, covariance = _term_step(within, target, coefficients[:n_terms].T, model, np.maximum(unseen, 0))
    levels -= np.einsum("gtd,dt->gd", crosses, step) / divisors
    coefficients += np.vstack([step.T, levels])
    total = np.maximum(counts.sum(axis=0), 1e-300)
    moved = coefficients - before
    mean_moved = moved[n_terms:] + np.einsum("gtd,td->gd", crosses, moved[:n_terms]) / divisors
    squares = (counts * mean_moved**2).sum(axis=0) + np.einsum("td,dtu,ud->d", moved[:n_terms], within, moved[:n_terms])
    change = np.sqrt(np.abs(squares / model.noise[0]).sum() / total.sum())
    return BaselineFit(
        model, coefficients, counts, crosses.sum(axis=0) / total, covariance.T, np.append(changes, change)
    )


def _term_step(within: Array, target: Array, before: Array, model: Factors, unseen: Array) -> tuple[Array, Array]:
    """The change (D, T) of the terms' coefficients, and their covariance over the noise (D, T, T).

    Their prior is learnt across the features: a mean that is linear in the loadings, and a variance for each term. It
    counts by the share of the rows in which a feature is `unseen`, so that a complete feature keeps its least squares.
    """
    width, n_terms = target.shape
    if not n_terms:
        return target, within
    noise = model.noise[0][:, None]
    sizes = within.diagonal(axis1=1, axis2=2)
    least = UNDETERMINED * np.maximum(sizes.max(axis=0), 1e-100)
    known = np.column_stack([model.loadings[0], np.ones(width)])
    known = known if width >= 3 * known.shape[1] else known[:, :0]
    covariance = np.linalg.inv(within + least * np.eye(n_terms))
    step = np.einsum("dtu,du->dt", covariance, target)
    estimates = before + step
    errors = noise * np.abs(covariance.diagonal(axis1=1, axis2=2))
    centre, variance = np.zeros_like(before), np.median(estimates**2 + errors, axis=0)
    for _ in range(PRIOR_STEPS):
        weights = 1 / (variance + errors)
        for term, weight in enumerate(np.sqrt(weights).T):
            centre[:, term] = known @ np.linalg.lstsq(known * weight[:, None], estimates[:, term] * weight)[0]
        excess = (estimates - centre) ** 2 * width / (width - known.shape[1]) - errors
        # The variance is known no better than this, and a zero would claim that every feature has just that mean.
        doubt = np.sqrt(2 / (weights**2).sum(axis=0))
        variance = np.maximum((weights**2 * excess).sum(axis=0) / (weights**2).sum(axis=0), 0) + doubt
    precision = unseen[:, None] * noise / variance
    covariance = np.linalg.inv(within + (precision + least)[:, None] * np.eye(n_terms))
    return np.einsum("dtu,du->dt", covariance, target - precision * (before - centre)), covariance


def lost_freedom(fit: BaselineFit, weight: float) -> Array:
    """For each feature, how many more of its values the baseline has used up than it would in as many complete rows."""
    terms = (fit.counts > 0).sum(axis=0) - 1 + len(fit.term_means)
    return np.maximum(terms, 0) * np.maximum(1 - fit.counts.sum(axis=0) / weight, 0)


@dataclass(frozen=True)
class BaselineErrors:
    """The error of a fitted baseline over all D features, in input units. `design` gives the rows' groups and terms.

    `levels` (G, D) are the variances of the levels. The terms' errors are independent multiples of T `shapes`
    (T, T + 1, D), each a coefficient for every term and then a constant. `usual` (D) is the mean variance in the rows
    that were fitted, for which the calibration of deviations allows already.
    """

    design: Design
    levels: Array
    shapes: Array
    usual: Array

    def added(self, fill: Callable[[Panel], Array], panel: Panel) -> Array:
        """The values and deviations (n, 2, D) that `fill` gives, with the deviations widened for this error."""
        both = fill(panel)
        terms, groups = self.design.at(panel.index)
        variance = self.levels[groups] - self.usual
        for shape in self.shapes:
            variance += (terms @ shape[:-1] + shape[-1]) ** 2
        both[:, 1] = np.where(both[:, 1] > 0, np.sqrt(both[:, 1] ** 2 + np.fmax(variance, 0)), both[:, 1])
        return both
