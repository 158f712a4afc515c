"""Serial correlation: how much each value of a series repeats those before it.

A series with memory holds fewer independent values than its length, so tests and error bars that count rows are too
confident. The functions here count the independent values over all the lags that matter.
"""

from __future__ import annotations

import numpy as np
import scipy.fft
from numpy.typing import ArrayLike

from scalable_fa.algebra.types import Array

LEAST_VALUES = 12  # of a series whose memory can be told
MOST_MARGIN = 0.3  # that is added to an estimated inflation, as a share of it
CONSTANT_BELOW = 1e-13  # a deviation, as a share of the largest value


def autocorrelation(series: ArrayLike) -> Array:
    """Each column's autocorrelation (K, C) at the lags from 0 to the last that matters, with zero beyond its own.

    `series` is (T), (T, C), or (R, T, C) for R separate runs, with NaN for gaps. A column that shows no memory
    has 1 at lag 0 alone.
    """
    values, observed = standardized(_as_runs(series))
    estimates = lagged_correlations(values, observed)
    counts = observed.sum(axis=(0, 1))
    curves = [truncated(estimate, count) for estimate, count in zip(estimates.T, counts, strict=True)]
    table = np.zeros((1 + max(map(len, curves), default=0), len(curves)))
    table[0] = 1
    for column, curve in enumerate(curves):
        table[1 : 1 + len(curve), column] = curve
    return table


def inflation(first: Array, second: Array | None = None) -> Array:
    """How many values are worth one independent value, given autocorrelations with the lags from 0 on axis 0.

    With one, this is for the mean of a series. With two, it is for the mean of the product of two unrelated series,
    and so for their covariance; give one twice for a variance. The other axes broadcast. It is at least 1.
    """
    if second is not None:
        lags = min(len(first), len(second))
        first = first[:lags] * second[:lags]
    return np.maximum(1 + 2 * first[1:].sum(axis=0), 1.0)


def variance_inflation(series: ArrayLike) -> Array:
    """How many values are worth one (C), for an error bar on the variance of each column of `series`.

    A column that a first-order autoregression describes gets that model's, which is the steadier estimate. A series
    that happens to vary little also seems to forget fast, so one standard error is added.
    """
    counts = np.maximum(np.isfinite(_as_runs(series)).sum(axis=(0, 1)), 1)
    curves = autocorrelation(series)
    factors = inflation(curves, curves)
    for column in np.flatnonzero(factors > 1):
        curve = np.trim_zeros(curves[:, column], "b")
        if _is_first_order(curve, counts[column]):
            factors[column] = (1 + curve[1] ** 2) / (1 - curve[1] ** 2)
    return factors + (factors - 1) * np.minimum(2 * np.sqrt(factors / counts), MOST_MARGIN)


def _is_first_order(curve: Array, n: float) -> bool:
    """Whether the series is white once each value has lost what the one before predicts, at short lags and in sum."""
    lag_1 = curve[1]
    if len(curve) < 4 or abs(lag_1) >= 1:
        return False
    left = ((1 + lag_1**2) * curve[1:-1] - lag_1 * (curve[:-2] + curve[2:])) / (1 - lag_1**2)
    return bool(np.abs(left.cumsum() / np.sqrt(np.arange(1, len(left) + 1) / n)).max() < 2.5)


def effective_length(first: ArrayLike, second: ArrayLike | None = None) -> Array:
    """The independent values (C) that each column is worth: for its mean, or for its covariance with a `second`.

    Both are as `autocorrelation` takes them. Give a series twice for its variance.
    """
    count = np.isfinite(_as_runs(first)).sum(axis=(0, 1))
    return count / inflation(autocorrelation(first), None if second is None else autocorrelation(second))


def block_length(correlations: Array, n: float) -> int:
    """The steps in a block, to resample covariances of `n` steps with this autocorrelation at the lags from 0.

    It is 1 without memory. Blocks of b steps miss a share m / b of the variance, where m is the mean lag of the
    squared autocorrelation. The length holds that share to a twentieth, if that leaves at least eight blocks.
    """
    squares = correlations[1:] ** 2
    mean_lag = 2 * np.arange(1, len(correlations)) @ squares / (1 + 2 * squares.sum())
    return int(max(1, min(np.ceil(20 * mean_lag), n // 8)))


def _as_runs(series: ArrayLike) -> Array:
    values = np.asarray(series, np.float64)
    values = values[:, None] if values.ndim == 1 else values
    return values[None] if values.ndim == 2 else values


def standardized(runs: Array) -> tuple[Array, Array]:
    """Runs (R, T, C) with zero mean and unit variance in each column, and zero in the gaps; and what is observed."""
    observed = np.isfinite(runs)
    counts = np.maximum(observed.sum(axis=(0, 1)), 1)
    values = np.where(observed, runs, 0.0)
    values /= np.maximum(np.abs(values).max(axis=(0, 1), initial=0), np.finfo(float).tiny)  # so no square overflows
    values -= values.sum(axis=(0, 1)) / counts
    values *= observed
    deviation = np.sqrt(np.einsum("rtc,rtc->c", values, values) / counts)
    values /= np.where(deviation > CONSTANT_BELOW, deviation, np.inf)
    return values, observed


def lagged_correlations(values: Array, observed: Array, pooled: bool = False) -> Array:
    """The sample autocorrelation of centred runs (R, T, C) at the lags from 1: of each column, or `pooled` over them.

    Gaps hold zero, and do not shrink it. As is usual, it tapers with the share of a run that a lag leaves.
    """
    length = values.shape[1]
    size = scipy.fft.next_fast_len(2 * length, real=True)

    def lagged_sums(runs: Array) -> Array:
        transform = scipy.fft.rfft(runs, size, axis=1)
        power = (transform.real**2 + transform.imag**2).sum(axis=(0, 2) if pooled else 0)
        return scipy.fft.irfft(power, size, axis=0)[:length]

    sums = lagged_sums(values)
    if not observed.all():
        taper = 1 - np.arange(length) / length
        pairs = lagged_sums(observed.astype(float))
        sums = (taper * (sums / np.maximum(pairs, 1)).T).T
    return np.clip(sums[1:] / np.where(sums[0] > 0, sums[0], np.inf), -1, 1)


def truncated(estimate: Array, n: float, error: float | None = None) -> Array:
    """The lags from 1 that matter, of a sample autocorrelation of `n` values. None do, if it is within its `error`.

    It ends where the sum of two neighbouring lags stops being positive: Geyer (1992), Practical Markov chain Monte
    Carlo, Statist. Sci. 7. What the series lost with its mean is put back.
    """
    error = 1 / np.sqrt(max(n, 1)) if error is None else error
    if len(estimate) < 1 or n < LEAST_VALUES or abs(estimate[0] + 1 / n) < 2 * error:
        return np.zeros(0)
    lags = np.r_[1.0, estimate, 0.0, 0.0]
    pairs = lags[: len(lags) // 2 * 2].reshape(-1, 2).sum(axis=1)
    kept = estimate[: max(2 * int(np.argmax(pairs <= 0)) - 1, 1)]
    variance_of_mean = np.clip((1 + 2 * kept.sum()) / n, 0, 0.5)
    return kept + (1 - kept) * variance_of_mean
