"""The p-values of two fields' modes and of regression maps, and the bootstrap's intervals."""

from functools import partial

import numpy as np
import xarray as xr

import scalable_fa as sfa
from benchmarks.calibration import Rate, red_noise


def _fields(rng, rows, widths, lag_1, shared=0, strength=1.0):
    """Two fields of red noise with some series in common."""
    series = strength * red_noise(rng, rows, shared, lag_1)
    return [series @ rng.normal(size=(shared, width)) + red_noise(rng, rows, width, lag_1) for width in widths]


def _last_mode_found(model, rows, widths, shared, strength, rng):
    X, Y = _fields(rng, rows, widths, 0.8, shared, strength)
    return float(model.fit(X, Y).significance(X, Y, 39)[-1] <= 0.05)


def _seasonal_mode_found(rng):
    """Both fields have heavy tails, a trend and the most variance in winter, and one has gaps."""
    time = xr.date_range("2000", periods=240, freq="MS")
    winter = 1 + 0.6 * np.cos(np.pi * time.month.to_numpy() / 6)[:, None]
    X, Y = (
        field * winter * rng.lognormal(0, 0.5, field.shape) + 0.01 * np.arange(240)[:, None]
        for field in _fields(rng, 240, (30, 20), 0.6)
    )
    X[rng.random(X.shape) < 0.02] = np.nan
    X, Y = (xr.DataArray(field, {"time": time}, ("time", "x")) for field in (X, Y))
    model = sfa.MCA(1, climatology="month", detrend=True).fit(X, Y)
    return float(model.significance(X, Y, 39)[0] <= 0.05)


def _slow_under_noise(rng, rows, width):
    return red_noise(rng, rows, width, 0.97) + rng.normal(size=(rows, width))


def _map_rejected(slope, gaps, rng):
    X = _slow_under_noise(rng, 480, 1)
    Y = _slow_under_noise(rng, 480, 100) + slope * X
    Y[rng.random(Y.shape) < gaps] = np.nan
    return float((sfa.PCA(1).fit(X).regress(X, Y).p_value < 0.05).mean())


def _own_map_rejected(strength, features, rng):
    """Only the first ten features of Y follow X."""
    X, Y = _fields(rng, 120, (150, 40), 0)
    series = rng.normal(size=(120, 1))
    X += strength * series * rng.normal(size=150)
    Y[:, :10] += strength * series
    return float((sfa.MCA(1).fit(X, Y).regress(X, Y).p_value[0, features] < 0.05).mean())


def _covered(quantity, rows, width, rng):
    axis = np.linalg.qr(rng.normal(size=(width, 1)))[0][:, 0]
    variance = max(9, width / 4)
    X = np.sqrt(variance) * red_noise(rng, rows, 1, 0.8) * axis + red_noise(rng, rows, width, 0.8)
    model = sfa.PCA(1).fit(X)
    low, _, high = sfa.bootstrap(model, X, 60)[quantity].values[:, 0]
    truth = axis * np.sign(axis @ model.components_[0]) if low.ndim else (variance + 1) / (variance + width)
    return float(np.mean((low <= truth) & (truth <= high)))


FALSE_MODE = "`significance` at 5% finds a false mode"
TRUE_MODE = "`significance` at 5% finds a weak second mode"
FALSE_SLOPE = "`regress` at 5% finds a false slope"
TRUE_SLOPE = "`regress` at 5% finds a slope of 0.5"
COMPONENT = "95% bootstrap intervals cover a component"
SHARE = "95% bootstrap intervals cover a share"
WIDE = partial(_last_mode_found, sfa.MCA(1), 120, (150, 60), 0, 1)
THIRD_OF_MCA = partial(_last_mode_found, sfa.MCA(3), 240, (30, 20), 2, 1)
THIRD_OF_CCA = partial(_last_mode_found, sfa.CCA(3, 8), 240, (30, 20), 2, 1)
WEAK = partial(_last_mode_found, sfa.MCA(2), 240, (30, 20), 2, 0.5)
RATES = [
    Rate(FALSE_MODE, "MCA, wide, lag-1 0.8", WIDE, 0, 0.09, 80, 8),
    Rate(FALSE_MODE, "MCA, after two true modes, lag-1 0.8", THIRD_OF_MCA, 0, 0.09, 150, 12),
    Rate(FALSE_MODE, "CCA, after two true modes, lag-1 0.8", THIRD_OF_CCA, 0, 0.09, 150, 12),
    Rate(FALSE_MODE, "MCA, anomalies, heavy tails, gaps", _seasonal_mode_found, 0, 0.09, 100, 6),
    Rate(TRUE_MODE, "MCA, lag-1 0.8", WEAK, 0.8, 1, 40, 6),
    Rate(FALSE_SLOPE, "a slow signal under noise", partial(_map_rejected, 0, 0), 0.02, 0.09, 60, 12),
    Rate(FALSE_SLOPE, "the same, 30% gaps", partial(_map_rejected, 0, 0.3), 0.02, 0.09, 60, 12),
    Rate(TRUE_SLOPE, "a slow signal under noise", partial(_map_rejected, 0.5, 0), 0.8, 1, 30, 6),
    Rate(FALSE_SLOPE, "MCA's own field, no mode", partial(_own_map_rejected, 0, slice(None)), 0, 0.09, 20, 3),
    Rate(FALSE_SLOPE, "MCA's own field, a mode", partial(_own_map_rejected, 0.5, slice(10, None)), 0, 0.09, 20, 3),
    Rate(TRUE_SLOPE, "MCA's own field", partial(_own_map_rejected, 0.5, slice(10)), 0.9, 1, 10, 2),
    Rate(COMPONENT, "lag-1 0.8", partial(_covered, "components", 480, 10), 0.9, 0.98, 40, 6),
    Rate(COMPONENT, "wide, lag-1 0.8", partial(_covered, "components", 200, 240), 0.9, 0.98, 15, 2),
    Rate(SHARE, "lag-1 0.8", partial(_covered, "explained_variance_ratio", 480, 10), 0.9, 0.98, 300, 6),
]
