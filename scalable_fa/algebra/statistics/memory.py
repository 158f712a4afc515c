"""The estimate of the rows' memory from a sample of their series."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.memory import CURVES, LAGS, Memory, Series
from scalable_fa.algebra.statistics.autocorrelation import (
    LEAST_VALUES,
    lagged_correlations,
    standardized,
    truncated,
    variance_inflation,
)
from scalable_fa.algebra.statistics.sorted_rows import is_merely_sorted
from scalable_fa.algebra.types import Array

MOST_FEATURES = 48
LEADING = 3  # principal components, of which the slowest is kept
SIGNIFICANT = 3.75  # standard errors; independent rows pass for a series in about one fit of a thousand
LEAST_INFLATION = 1.01  # below which memory changes no answer
NEAR_LAGS = 64  # beyond which runs tell less than rows that are spaced along the whole series
MOST_COMPONENTS = 64  # that get an effective size of their own


def estimate_memory(series: Series) -> Memory:
    """The memory that a sample shows. It must be beyond chance, and more than the order of a sorted table."""
    order = series.sample.order
    none = Memory(fractional=series.fractional)
    if series.runs.shape[1] < 2:
        return none
    values, observed = standardized(series.runs)
    used = _fullest_columns(values, observed)
    values, observed = values[..., used], observed[..., used]
    if not len(used) or not _shows_memory(values, observed):
        return none
    if not order.dated and (_is_merely_repeated(values, observed) or is_merely_sorted(values)):
        return none
    spaced = standardized(series.spaced[..., used])
    curves = _curves(values, observed)
    far = _curves(*spaced) if series.spaced.size else [np.zeros(0)] * len(CURVES)
    found = none
    for name, near, distant in zip(CURVES, curves, far, strict=True):
        curve: dict[str, Any] = {name: _at_lags(near, distant, series.sample.spacing)}
        candidate = replace(found, stride=order.stride, **curve)
        found = candidate if candidate.inflation(name) >= LEAST_INFLATION else found
    return found


def component_inflations(series: Series, weights: Array, memory: Memory) -> Array:
    """How many rows are worth one, for the variance of each score. `weights` (L, D) take centred rows to the scores.

    The scores are those of the sample's features alone.
    """
    factors = np.full(len(weights), memory.inflation())
    runs = np.where(np.isfinite(series.runs), series.runs, np.nan)
    observed = ~np.isnan(runs)
    mean = np.nansum(runs, axis=(0, 1)) / np.maximum(observed.sum(axis=(0, 1)), 1)
    scores = np.nan_to_num(runs - mean) @ np.nan_to_num(weights[:MOST_COMPONENTS, series.sample.columns]).T
    scores[~observed.any(axis=2)] = np.nan
    own = variance_inflation(scores)
    if len(memory.autocorrelation("leading")) > runs.shape[1] // 4 and series.spaced.size:  # it outlasts the runs
        own = np.maximum(own, memory.inflation("leading"))
    factors[:MOST_COMPONENTS] = own
    return factors


def _fullest_columns(values: Array, observed: Array) -> Array:
    """Some of the columns that vary, spread evenly over those that have at least half as many values as any."""
    counts = observed.sum(axis=(0, 1)) * values.any(axis=(0, 1))
    usable = np.flatnonzero(counts >= max(counts.max(initial=0) / 2, LEAST_VALUES))
    return usable[np.linspace(0, len(usable) - 1, min(len(usable), MOST_FEATURES)).astype(int)]


def _axes(rows: Array) -> tuple[Array, Array]:
    """The falling eigenvalues of the scatter of some rows (n, C), and its eigenvectors as columns."""
    variances, vectors = np.linalg.eigh(rows.T @ rows)
    return np.maximum(variances[::-1], 0), vectors[:, ::-1]


def _pooled_error(variances: Array, n: float) -> float:
    """The standard error of an autocorrelation that is pooled over uncorrelated, white series with these variances."""
    return float(np.linalg.norm(variances) / max(variances.sum(), np.finfo(float).tiny) / np.sqrt(n))


def _shows_memory(values: Array, observed: Array) -> bool:
    """Whether neighbouring rows are alike beyond chance: in all directions, the trailing half, or a leading one."""
    width = values.shape[2]
    variances, vectors = _axes(values.reshape(-1, width))
    scores = values @ vectors
    products = np.einsum("rtc,rtc->c", scores[:, 1:], scores[:, :-1])
    filled = np.any(observed, axis=2)
    n = int(np.count_nonzero(filled[:, 1:] & filled[:, :-1]))
    groups = [slice(None), slice(width // 2, None), *(slice(axis, axis + 1) for axis in range(min(LEADING, width)))]
    for group in groups:
        total = variances[group].sum() * n / filled.sum()
        if n >= LEAST_VALUES and total > 1e-9 * variances[0]:
            correlation = products[group].sum() / total + 1 / n
            if abs(correlation) > max(SIGNIFICANT * _pooled_error(variances[group], n), 0.05):
                return True
    return False


def _is_merely_repeated(values: Array, observed: Array) -> bool:
    """Whether the memory goes with the copies of rows. A row that is written twice is one with a frequency of 2."""
    rows, seen = values.reshape(-1, values.shape[2]), observed.reshape(-1, values.shape[2])
    new = np.r_[True, np.any(rows[1:] != rows[:-1], axis=1)]
    if new[np.any(seen, axis=1)].all():
        return False
    distinct = standardized(np.where(seen, rows, np.nan)[None, new])
    return not _shows_memory(*distinct)


def _curves(values: Array, observed: Array) -> list[Array]:
    """The autocorrelations from lag 1 that `CURVES` names."""
    width = values.shape[2]
    rows = values.reshape(-1, width)
    filled = np.any(observed, axis=2)[..., None]
    n = int(filled.sum())

    def pooled(runs: Array, seen: Array) -> Array:
        error = _pooled_error(_axes(runs.reshape(len(rows), -1))[0], max(n, 1))
        return truncated(lagged_correlations(runs, seen, pooled=True), n, error)

    features = pooled(values, observed)
    variances, vectors = _axes(rows)
    scores = values @ vectors[:, : max(1, np.count_nonzero(variances[:LEADING] > 1e-9 * variances[0]))]
    leading = [truncated(estimate, n) for estimate in lagged_correlations(scores, filled).T]
    slowest = max(leading, key=lambda curve: curve @ curve)
    # Each half of the rows is taken along the other's trailing axes. In its own, it is whitest by chance.
    halves = np.array_split(rows, 2)
    trailing = [half @ _axes(other)[1][:, width // 2 :] for half, other in zip(halves, halves[::-1], strict=True)]
    rest = np.concatenate(trailing).reshape(*values.shape[:2], -1)
    if (rest**2).sum() < 1e-9 * variances[0]:
        return [features, slowest, features]
    noise = pooled(rest, filled.repeat(rest.shape[2], axis=2))
    if not observed.all() and len(noise) and len(features):
        # Gaps hold zero, which adds white noise. The mean pair of neighbours that is observed tells how much.
        with_zeros = lagged_correlations(values, filled.repeat(width, axis=2), pooled=True)[0]
        diluted = abs(features[0] - with_zeros)
        noise = features if diluted > 0.02 else noise
    return [features, slowest, noise]


def _at_lags(near: Array, far: Array, spacing: int) -> tuple[float, ...]:
    """An autocorrelation at `LAGS`, from its values at the lags from 1 and at the multiples of `spacing`."""
    lags = np.arange(1, len(near) + 1)
    values = near
    if len(far) and len(near) >= min(spacing, NEAR_LAGS):
        exact = min(spacing - 1, NEAR_LAGS)
        lags = np.r_[lags[:exact], spacing * np.arange(1, len(far) + 1)]
        values = np.r_[near[:exact], far]
    if not len(values):
        return ()
    return tuple(np.interp(LAGS[lags[-1] >= LAGS], lags, values).round(4).tolist())
