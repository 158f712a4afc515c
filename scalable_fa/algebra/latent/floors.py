"""Floors on the noise of features that take few values, whose Gaussian likelihood has no maximum.

A factor or a cluster that matches such a feature exactly would drive its noise to zero, and gain more by that than by
describing all the other features. Each floor here is a variance in the feature's own units, so no fit depends on them.

Sheppard (1898), On the calculation of the most probable values of frequency-constants, Proc. London Math. Soc. 29.
"""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.types import Array

ROUNDING = 1 / 12  # the variance of rounding to whole steps, in squared steps
MOST_STEPS = 16  # in the range of a nearly constant feature
MOST_DEPARTURES = 1e4  # squared steps in all; beyond, a sum is too coarse to be told from a whole number
TOLERANCE = 2e-6  # of sums that may have been made in float32
LEAST_SHARE = 0.25  # of the rows, for a value that a cluster could gather around
FAR_APART = 10  # a deviation this many times the width that most values crowd into comes from a few long distances


def nearly_constant_floor(moments: Moments) -> Array:
    """For each nearly constant feature, the variance that one more row would add by being a step off. Others get 0.

    That two rare events have always come together is no proof that they always will. A feature is nearly constant if
    its values lie whole steps apart, and vary by less than the error of rounding to such steps.
    """
    if moments.extremes is None:
        return np.zeros(len(moments.mean))
    with np.errstate(all="ignore"):  # constant and masked features have no step
        step = _step(moments, *bounds_of(moments, moments.extremes))
        variance = moments.squares / moments.count
        rows = np.maximum(moments.count, moments.size - moments.holes)
        return np.where(variance < ROUNDING * step**2, np.minimum(step**2 / rows, variance), 0)


def bounds_of(moments: Moments, extremes: Array) -> tuple[Array, Array]:
    """Each feature's least and greatest value, with those that were set aside as possible codes for gaps."""
    low, high = extremes.copy()
    if moments.fills is not None:
        np.fmin.at(low, moments.fills.columns, moments.fills.values)
        np.fmax.at(high, moments.fills.columns, moments.fills.values)
    return low, high


def _step(moments: Moments, low: Array, high: Array) -> Array:
    """The longest step in which the distances from the nearer bound, and their squares, sum to whole numbers; or 0."""
    distance = np.minimum(moments.mean - low, high - moments.mean)
    total = moments.count * distance
    squares = moments.squares + total * distance
    only_step = squares / total  # if the feature has two values
    two_valued = np.abs(only_step / (high - low) - 1) < TOLERANCE  # which holds whatever the rows' weights
    longest = np.where(two_valued, only_step, 0)
    # Sparse columns have only an outer bound, so that step is tried too. Its two sums are one, and could be whole by
    # chance, so most rows must also be zero.
    only_step = np.where((low == 0) & (distance < only_step / 2), only_step, np.nan)
    for step in (only_step, *((high - low) / steps for steps in range(2, MOST_STEPS + 1))):
        fits = _is_whole(total / step) & _is_whole(squares / step**2)
        longest = np.where(fits, np.maximum(longest, step), longest)
    return longest


def _is_whole(values: Array) -> Array:
    return (np.abs(values - np.rint(values)) < TOLERANCE * values) & (values < MOST_DEPARTURES)


def mixture_floor(sample: Array, weights: Array, variance: Array, share: float) -> tuple[Array, Array]:
    """Two floors on the noise within clusters, from a `sample` of rows, with NaN in its gaps, and the whole `variance`.

    The first is for features whose values repeat. The second is a `share` of each variance, of which far outliers and
    the distances between far clusters are no part.
    """
    repeating = variance.copy()  # for features that hardly any row departs from, so that none in the sample does
    spread = variance.copy()
    for feature, column in enumerate(sample.T):
        seen = ~np.isnan(column)
        values, places = np.unique(column[seen].astype(float), return_inverse=True)
        if len(values) > 1:
            repeating[feature] = _repeating_floor(values, np.bincount(places, weights[seen]), len(places))
            spread[feature] = min(variance[feature], (FAR_APART * _crowded_width(values)) ** 2)
        elif len(column[seen]) < 2:
            repeating[feature] = 0
    return repeating, share * spread


def _crowded_width(values: Array) -> float:
    """The range that distinct, rising values would have without their few long gaps."""
    return float(len(values) * np.median(np.diff(values)))


def _repeating_floor(values: Array, weights: Array, rows: int) -> float:
    """The error of rounding, for a feature whose `rows` have these distinct, rising `values`; 0 if few of them repeat.

    Where most rows share one value, as on the border of images, the step that counts is the distance from it that holds
    nine tenths of the others. That step fades as the value's share falls from a half to a quarter.
    """
    floor = ROUNDING * np.diff(values).min() ** 2 if 2 * len(values) <= rows else 0.0
    usual = np.argmax(weights)
    share = weights[usual] / weights.sum()
    if share < LEAST_SHARE or len(values) == rows:
        return float(floor)
    distances = np.abs(np.delete(values, usual) - values[usual])
    weights = np.delete(weights, usual)
    step = min(np.quantile(distances, 0.9, weights=weights, method="inverted_cdf"), _crowded_width(values))
    scatter = np.cov(distances, aweights=weights, ddof=0)  # small if the other values are a tight cluster of their own
    return float(max(floor, np.interp(share, (LEAST_SHARE, 0.5), (0, 1)) ** 2 * min(ROUNDING * step**2, scatter)))
