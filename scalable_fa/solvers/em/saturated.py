"""The mean and covariance of rows with gaps, by EM, and the moments of complete rows that stand for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from scalable_fa.algebra.latent.saturated import Normal, Saturated, pair_weights
from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.moments.scatter import Gram, well_conditioned
from scalable_fa.algebra.notes import FeatureError, Note
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.passes import Passes, require_passes
from scalable_fa.solvers.routes import saturated_route

MOST_FEATURES = 1000  # a row may cost their cube, in every sweep
MOST_CYCLES = 200  # of three sweeps each
TOLERANCE = 1e-7  # on a step in a correlation
COLLAPSED = 1e-8  # an eigenvalue of the correlation matrix
UNSETTLED = Note(
    "EM for the covariance had not converged: the gaps leave some correlations barely determined. Leave out the "
    "features that are observed least.",
    about_convergence=True,
)


def saturated(first: FirstPass, passes: Passes | None, tol: float = TOLERANCE) -> Saturated:
    """The unrestricted fit to the rows as `first.features.correlation()` scales them. Only gaps need `passes`."""
    scaling = first.features.correlation()
    if not first.features.gaps:
        return Saturated.of_complete(first.covariance(scaling).gram, first.moments.weight)
    size = first.moments.size
    width = len(scaling.columns)
    if width > MOST_FEATURES or size <= width:
        raise ValueError(
            f"With gaps, a whole covariance needs more rows than features, and at most {MOST_FEATURES:,} features. "
            f"There are {size:,} rows and {width:,} features."
        )
    passes = require_passes(passes)
    passes.reroute(saturated_route(passes.shape))
    pair_weight = passes.checkpoint.once("pairs", partial(_pair_weight, passes, scaling))
    start = SaturatedSearch(Saturated(np.zeros(width), np.eye(width), -np.inf, pair_weight, converged=False))
    cycle = partial(_cycle, partial(_step, passes, scaling, first.moments.weight), tol)
    return passes.checkpoint.iterate("saturated", lambda: start, cycle, lambda search: search.finished).found


@dataclass(frozen=True)
class SaturatedSearch:
    """EM's estimate after so many `cycles`, and the `longest` leap that it may take next."""

    found: Saturated
    cycles: int = 0
    longest: float = 1.0
    finished: bool = False


def _step(passes: Passes, scaling: Scaling, weight: float, normal: Normal) -> tuple[Normal, float]:
    """The next estimate, and the likelihood of this one."""
    if not well_conditioned(normal.covariance, COLLAPSED):
        raise ValueError(
            "With these gaps the covariance has no maximum-likelihood estimate: some features are observed too "
            "seldom, or one is a combination of others, as a total score is. Leave out such features."
        )
    sums = passes.blocks.reduce(partial(normal.expect, scaling), passes.route.needs[-1], "covariance by EM")
    return normal.improved(sums, weight), float(sums.terms[2]) / weight


def _cycle(step: Callable[[Normal], tuple[Normal, float]], tol: float, search: SaturatedSearch) -> SaturatedSearch:
    """Two steps of EM, a leap along the curve through them, and a step from there unless the leap did harm.

    Varadhan and Roland (2008), Simple and globally convergent methods for accelerating the convergence of any EM
    algorithm, Scand. J. Statist. 35.
    """
    normal = Normal(search.found.mean, search.found.covariance)
    once, likelihood = step(normal)
    move = once.packed() - normal.packed()
    converged = bool(np.abs(move).max() < tol)
    if converged or search.cycles == MOST_CYCLES:
        return replace(
            search, found=replace(search.found, log_likelihood=likelihood, converged=converged), finished=True
        )
    twice, to_beat = step(once)
    bend = twice.packed() - once.packed() - move
    length = float(np.clip(np.linalg.norm(move) / (np.linalg.norm(bend) + 1e-300), 1, search.longest))
    packed = normal.packed() + 2 * length * move + length**2 * bend
    leap = Normal(packed[0], packed[1:])
    landed, reached = step(leap) if well_conditioned(leap.covariance, COLLAPSED) else (twice, -np.inf)
    best = landed if reached >= to_beat else twice
    longest = max(search.longest, 4 * length) if reached >= to_beat else max(1, length / 2)
    return SaturatedSearch(
        replace(search.found, mean=best.mean, covariance=best.covariance), search.cycles + 1, longest
    )


def _pair_weight(passes: Passes, scaling: Scaling) -> float:
    """The harmonic mean of the weight of the rows that observe a pair of features. Each pair must have some."""
    (pairs,) = passes.blocks.reduce(partial(pair_weights, scaling), passes.route.needs[-1], "pairs").terms
    if len(apart := np.argwhere(pairs == 0)):
        text = (
            f"{len(apart) // 2} pair(s) of features, such as {{features}}, are never observed in the same row, so "
            "nothing tells their correlation. Leave out one of each pair."
        )
        raise FeatureError(Note.about(scaling.columns[apart[0]], text))
    return float(1 / np.mean(1 / pairs[np.triu_indices(len(pairs), min(1, len(pairs) - 1))]))


def as_complete(first: FirstPass, found: Saturated) -> Moments:
    """The moments of as many complete rows, with the mean and covariance that were found."""
    moments = first.moments
    scaling = first.features.correlation()
    present = np.isin(np.arange(len(moments.mean)), first.features.present)
    mean = moments.mean.copy()
    mean[scaling.columns] = scaling.mean + found.mean / scaling.gain
    scatter = np.zeros((len(mean), len(mean)))
    scatter[np.ix_(scaling.columns, scaling.columns)] = found.covariance / np.outer(scaling.gain, scaling.gain)
    scatter *= moments.weight
    return replace(
        moments,
        holes=np.where(present, 0.0, moments.size),
        count=np.where(present, moments.weight, 0.0),
        mean=mean,
        squares=scatter.diagonal().copy(),
        scatter=Gram(scatter),
        fills=None,
    )
