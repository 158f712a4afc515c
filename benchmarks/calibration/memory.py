"""Rows with memory: their effective number, the choice of a size, the test of a factor model and North's errors."""

from functools import partial

import numpy as np
import xarray as xr

import scalable_fa as sfa
from benchmarks.calibration import Rate, red_noise, with_gaps

SIZES = [2, 3, 6, 20]


def three_modes(rng, rows=480, width=200, deviations=(8, 7, 6), lag_1=0.8):
    """Modes with these deviations in noise of unit variance, all with one lag-1 correlation."""
    axes = np.linalg.qr(rng.normal(size=(width, 3)))[0].T
    return red_noise(rng, rows, 3, lag_1) * deviations @ axes + red_noise(rng, rows, width, lag_1)


def with_seasons(values):
    """Monthly rows on a seasonal cycle."""
    cycle = 5 * np.cos(np.arange(len(values)) * np.pi / 6)[:, None]
    times = xr.date_range("1980", periods=len(values), freq="MS")
    return xr.DataArray(values + cycle, {"time": times}, ("time", "x"))


def false_memory(rng):
    """Whether independent rows with heavy tails are found to have memory."""
    return sfa.PCA(2).fit(rng.standard_t(3, (200, 12))).n_effective_ < 200


def memory_of_sorted_rows(rng):
    """The same, for four groups that follow each other."""
    groups = np.sort(rng.integers(4, size=300))
    return sfa.PCA(2).fit(rng.normal(size=(4, 10))[groups] + rng.normal(size=(300, 10))).n_effective_ < 300


def effective_share(rng):
    """`n_effective_` over its true value."""
    return sfa.PCA(2).fit(red_noise(rng, 500, 20, 0.8)).n_effective_ / (500 * 0.36 / 1.64)


def size_by_rule(rule, rng, **shape):
    """The modes that a rule keeps."""
    return sfa.PCA(rule).fit(three_modes(rng, **shape)).n_components_


def size_of_anomalies(rng):
    """The same, after a climatology."""
    return sfa.PCA("minka", climatology="month").fit(with_seasons(three_modes(rng))).n_components_


def size_with_gaps(rng):
    """The same, with gaps."""
    return sfa.PPCA("minka").fit(with_gaps(rng, three_modes(rng, width=12), 0.1)).n_components_


def selected_size(criterion, rng):
    """The modes that `select` keeps."""
    return sfa.select(sfa.PPCA(), three_modes(rng, width=100), criterion, n_components=SIZES).best.n_components_


def rejects_true_model(factor_lag_1, noise_lag_1, rng):
    """Whether the test of one factor rejects at 5%."""
    rows = red_noise(rng, 500, 1, factor_lag_1) + red_noise(rng, 500, 6, noise_lag_1)
    return sfa.FactorAnalysis(1, n_init=1).fit(rows).p_value_ < 0.05


def north_covers(rng, rows=500, width=20):
    """The share of two eigenvalues that lie within 1.96 of North's errors."""
    deviations = np.array([12, 6, 3]) * np.sqrt(width / 20)
    model = sfa.PCA(2).fit(three_modes(rng, rows, width, deviations))
    return np.mean(abs(model.explained_variance_ - deviations[:2] ** 2 - 1) < 1.96 * model.eigenvalue_errors())


SIZE = {"low": 2.8, "high": 5, "style": ".1f"}
RED = "3 modes in red noise, lag-1 0.8"
WIDE = {"rows": 200, "width": 1500, "deviations": (25, 20, 16)}
TEST = "FA's test of a true model rejects at 5%"

RATES = [
    Rate("Memory is found where there is none", "heavy tails", false_memory, 0, 0.03, 300, 40),
    Rate("Memory is found where there is none", "sorted by group", memory_of_sorted_rows, 0, 0.05, 100, 20),
    Rate("`n_effective_` over its true value", "lag-1 0.8", effective_share, 0.85, 1.15, 30, 4, ".2f"),
    *(
        Rate(f'Modes that `"{rule}"` keeps', RED, partial(size_by_rule, rule), trials=20, quick=2, **SIZE)
        for rule in ("minka", "bic", "parallel")
    ),
    Rate('Modes that `"scree"` keeps', RED, partial(size_by_rule, "scree"), 2.5, 5, 20, 2, ".1f"),
    Rate(
        'Modes that `"minka"` keeps', f"{RED}, wide", partial(size_by_rule, "minka", **WIDE), trials=10, quick=1, **SIZE
    ),
    Rate('Modes that `"minka"` keeps', f"{RED}, anomalies", size_of_anomalies, trials=10, quick=1, **SIZE),
    Rate('Modes that `"minka"` keeps', f"{RED}, gaps", size_with_gaps, trials=10, quick=1, **SIZE),
    *(
        Rate(f'Modes that `select("{name}")` keeps', RED, partial(selected_size, name), trials=10, quick=1, **SIZE)
        for name in ("bic", "aic", "cv")
    ),
    Rate("North's 95% intervals cover", "lag-1 0.8", north_covers, 0.9, 0.98, 400, 100),
    Rate("North's 95% intervals cover", "lag-1 0.8, 200 rows", partial(north_covers, rows=200), 0.9, 0.98, 400, 100),
    Rate(TEST, "lag-1 0.5", partial(rejects_true_model, 0.5, 0.5), 0, 0.1, 400, 80),
    Rate(TEST, "a slow factor under white noise", partial(rejects_true_model, 0.95, 0), 0, 0.1, 400, 80),
]
