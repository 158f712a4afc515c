"""A p-value for each mode of two fields, from resamples in which their rows no longer go together.

Mode k is tested as the first mode of what is left of both fields without their k earlier patterns, so that strong modes
neither hide a weak one nor make one up. No mode gets a smaller p-value than the one before it.

References
----------
Winkler, Renaud, Smith and Nichols (2020), Permutation inference for canonical correlation analysis, NeuroImage 220.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from scalable_fa.algebra.types import Array

TIED_WITHIN = 1e-9  # relative; a resample that gives the data's own value counts against it


def distant_shifts(size: int, n_resamples: int, memory: float, generator: np.random.Generator) -> Array:
    """Distinct circular shifts of `size` rows, of which `memory` are worth one. There may be fewer than asked for.

    Shifts within the memory are left out: related fields still go together after them.
    """
    nearest = max(min(math.ceil(memory), size // 20), 1)
    return generator.permutation(np.arange(nearest, size - nearest + 1))[:n_resamples]


def reordered_products(
    ours: Array, theirs: Array, weights: Array | None, whitened: bool, orders: Iterable[Array]
) -> Iterator[Array]:
    """The cross-covariance (p, q) of the centred scores `ours` (N, p) with each order of `theirs` (N, q).

    The weights stay with `ours`. Scores that were `whitened` under those weights are whitened again.
    """
    shares = np.full(len(ours), 1 / len(ours)) if weights is None else weights / weights.sum()
    weighted = ours.T * shares
    for order in orders:
        moved = theirs[order]
        cross = weighted @ moved
        if whitened and weights is not None:
            moved -= shares @ moved
            values, vectors = np.linalg.eigh((moved.T * shares) @ moved)
            cross = cross @ (vectors / np.sqrt(np.maximum(values, 1e-12))) @ vectors.T
        yield cross


def flipped_products(of_runs: Array, n_resamples: int, generator: np.random.Generator) -> Iterator[Array]:
    """Sums of the cross-products (G, p, q) of long runs of rows, each with a random sign."""
    for _ in range(n_resamples):
        yield np.tensordot(generator.choice([-1.0, 1.0], len(of_runs)), of_runs, 1)


def seasonal_evenness(scores: Array, seasons: Array) -> Array:
    """The factor for each row of `scores` (N, p) that gives every one of the `seasons` (N) the same variance."""
    squares = (scores**2).sum(axis=1)
    variances = np.bincount(seasons, squares)[seasons] / np.bincount(seasons)[seasons]
    return np.sqrt(squares.mean() / np.maximum(variances, 1e-12 * squares.mean()))


def mode_p_values(cross: Array, resamples: Iterable[Array], n_effective: float = np.inf, lost: int = 0) -> Array:
    """The p-value of each singular value of `cross`, against those of its `resamples`.

    Both fields lack the same few directions in time: one for each earlier mode, and `lost` more, as for a trend. In a
    resample they lack different ones, and so share less by chance than the data can. Each such direction therefore
    counts as one of the `n_effective` independent rows, by which the resamples' squared values are raised.
    """
    left, values, right = np.linalg.svd(cross)
    bars = values**2 * (1 - TIED_WITHIN) / (1 + (lost + np.arange(len(values))) / n_effective)
    reached = np.ones(len(bars))
    total = 1
    for resample in resamples:
        turned = left.T @ resample @ right.T
        total += 1
        for mode, bar in enumerate(bars):
            rest = turned[mode:, mode:]
            if np.vdot(rest, rest) >= bar and np.linalg.eigvalsh(rest @ rest.T)[-1] >= bar:
                reached[mode:] += 1
                break
    return reached / total
