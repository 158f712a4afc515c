"""Factor analysis's standard errors and test of fit on items that are not normal, and ICA's default fit."""

from functools import partial

import numpy as np

import scalable_fa as sfa
from benchmarks.calibration import Rate, red_noise, with_gaps

SIZES = np.linspace(0.6, 0.85, 8)  # the true standardised loadings


def items(rng: np.random.Generator, tails: str, gaps: float = 0.0, lag_1: float = 0.0) -> np.ndarray:
    """1,000 rows of one factor. Those that are not normal differ in scale, which normal theory cannot bear."""
    parts = red_noise(rng, 1000, len(SIZES) + 1, lag_1)
    if tails == "skewed":
        parts = (parts + 0.3 * (parts**2 - 1)) / np.sqrt(1.18)
    if tails != "normal":
        parts *= np.exp(0.35 * rng.normal(size=(1000, 1)))
    values = parts[:, :1] * SIZES + parts[:, 1:] * np.sqrt(1 - SIZES**2)
    return with_gaps(rng, values, gaps)


def floored(rng: np.random.Generator) -> np.ndarray:
    """Six like items on which most people answer 0, so that one factor is the true model."""
    return np.digitize(0.85 * rng.normal(size=(1000, 1)) + 0.53 * rng.normal(size=(1000, 6)), [1.1, 1.7, 2.2])


def coverage(draw, rng: np.random.Generator) -> float:
    X = draw(rng)
    model = sfa.FactorAnalysis(1, n_init=1).fit(X)
    misses = np.abs(model.loadings().to_numpy()[:, 0] - SIZES)
    return float(np.mean(misses < 1.96 * model.standard_errors(X).loadings.values[:, 0]))


def rejects(draw, rng: np.random.Generator) -> float:
    X = draw(rng)
    return float(sfa.FactorAnalysis(1, n_init=1).fit(X).fit_indices(X).p_value < 0.05)


def heavy_sources(rng: np.random.Generator) -> np.ndarray:
    return rng.standard_t(np.linspace(4, 9, 40), (8000, 40))


def unlike_sources(rng: np.random.Generator) -> np.ndarray:
    size = (4000, 3)
    return np.hstack([rng.laplace(size=size), rng.random(size), rng.rayleigh(size=size), rng.random(size) < 0.2])


def separated(draw, rng: np.random.Generator) -> float:
    sources = draw(rng)
    count = sources.shape[1]
    found = sfa.ICA().fit_transform(sources @ rng.normal(size=(count, count)))
    return float(np.mean(np.abs(np.corrcoef(sources.T, found.T)[:count, count:]).max(axis=1) > 0.9))


SKEWED = partial(items, tails="skewed")
HEAVY_WITH_GAPS = partial(items, tails="heavy", gaps=0.1)
SLOW = partial(items, tails="normal", lag_1=0.8)
COVER = "FA's loadings within 1.96 standard errors"
REJECT = "`fit_indices` rejects a true model at 5%"
SEPARATE = "ICA's sources found at r > 0.9"
RATES = [
    Rate(COVER, "skewed items", partial(coverage, SKEWED), 0.9, 0.98, 120, 20),
    Rate(COVER, "heavy tails, 10% gaps", partial(coverage, HEAVY_WITH_GAPS), 0.9, 0.98, 60, 15),
    Rate(COVER, "lag-1 0.8", partial(coverage, SLOW), 0.9, 0.98, 120, 20),
    Rate(REJECT, "skewed items", partial(rejects, SKEWED), 0, 0.09, 200, 25),
    Rate(REJECT, "items with a floor", partial(rejects, floored), 0, 0.09, 200, 25),
    Rate(REJECT, "heavy tails, 10% gaps", partial(rejects, HEAVY_WITH_GAPS), 0, 0.09, 80, 12),
    Rate(SEPARATE, "40 heavy-tailed", partial(separated, heavy_sources), 0.99, 1, 8, 1),
    Rate(SEPARATE, "peaked, flat, skewed and binary", partial(separated, unlike_sources), 0.99, 1, 20, 4),
]
