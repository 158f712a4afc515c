"""False alarms of `monitor`, the spread of `contributions`, and the coverage of `impute`'s intervals."""

from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import gaussian_filter
from sklearn.base import clone

import scalable_fa as sfa
from benchmarks.calibration import Rate, red_noise, with_gaps


def planted(rng, noise):
    """Three factors, on top of some noise."""
    rows, width = noise.shape
    return rng.normal(size=(rows, 3)) @ rng.normal(size=(3, width)) + noise


def smooth(rng, rows):
    """Independent maps of 18 x 24 cells, each of which is like its neighbours."""
    maps = gaussian_filter(rng.normal(size=(rows, 18, 24)), (0, 2, 2), mode="wrap")
    return maps.reshape(rows, -1) / maps.std()


def normal(rng, rows):
    return planted(rng, rng.normal(size=(rows, 20)))


def with_memory(rng, rows):
    return red_noise(rng, rows, 3, 0.95) @ rng.normal(size=(3, 20)) + 0.5 * red_noise(rng, rows, 20, 0.95)


def heavy_tailed(rng, rows):
    return planted(rng, 0.5 * rng.standard_t(5, size=(rows, 30)))


def wide(rng, rows):
    return planted(rng, smooth(rng, rows))


def uneven(rng, rows):
    return planted(rng, rng.normal(size=(rows, 30)) * np.geomspace(0.2, 1.2, 30))


def gappy(rng, rows):
    return np.where(rng.random((rows, 30)) < 0.3, np.nan, uneven(rng, rows))


def monthly(rng, rows):
    time = pd.date_range("1950", periods=rows, freq="MS")
    cycle = 5 * np.cos(time.month.to_numpy())[:, None]
    return xr.DataArray(planted(rng, rng.normal(size=(rows, 300))) + cycle, {"time": time}, ("time", "x"))


def alarms(model, draw, fitted, new, level, rng):
    """The share of `new` healthy rows that are alarms, after a fit to the rows before them."""
    rows = draw(rng, fitted + new)
    return float(clone(model).fit(rows[:fitted]).monitor(rows[fitted:], level=level).alarm.mean())


def spread_of_contributions(rng):
    """The largest departure from 1 of a feature's deviation in new rows, after a fit with gaps."""
    rows = uneven(rng, 4000)
    model = sfa.PPCA(3, n_init=1).fit(with_gaps(rng, rows[:1000], 0.05))
    return float(np.abs(model.contributions(rows[1000:]).std(axis=0) - 1).max())


def coverage(model, draw, rows, clouds, rng):
    """The share of the hidden entries that are within their 95% intervals."""
    whole = draw(rng, rows)
    hidden = smooth(rng, rows) > 0.5 if clouds else rng.random(whole.shape) < 0.2
    seen = whole + np.where(hidden, np.nan, 0)
    filled, deviation = clone(model).fit(seen).impute(seen, return_std=True)
    return float(np.asarray(abs(filled - whole) < 1.96 * deviation)[hidden].mean())


FA = sfa.FactorAnalysis(3, n_init=1)
PPCA = sfa.PPCA(3, n_init=1)
ANOMALIES = sfa.PPCA(3, n_init=1, climatology="month", detrend=True)
HEALTHY = {
    "500 normal rows": (FA, normal, 500, 2000),
    "1,000 rows, lag-1 0.95": (sfa.PPCA(3), with_memory, 1000, 3000),
    "noise of t(5)": (FA, heavy_tailed, 2000, 5000),
    "60 smooth maps": (sfa.PCA(10), wide, 60, 400),
    "30% gaps, uneven noise": (PPCA, gappy, 500, 2000),
    "20 years after a climatology and trend": (ANOMALIES, monthly, 240, 240),
}
FILLED = {
    "uneven noise": (PPCA, uneven, 500, False),
    "lag-1 0.95": (PPCA, with_memory, 500, False),
    "noise of t(5)": (FA, heavy_tailed, 500, False),
    "clouds on 50 smooth maps": (sfa.PPCA(12, n_init=1), smooth, 50, True),
    "anomalies of 10 years": (ANOMALIES, monthly, 120, False),
}
RATES = [
    *(
        Rate("`monitor` at 1%", data, partial(alarms, *case, 0.01), 0.001, 0.04, 30, 4)
        for data, case in HEALTHY.items()
    ),
    *(
        Rate("`monitor` at 1e-6", data, partial(alarms, *HEALTHY[data], 1e-6), 0, 1e-3, 30, 3, ".3%")
        for data in ("noise of t(5)", "60 smooth maps")
    ),
    Rate(
        "Worst error in the deviation of `contributions`", "gaps, uneven noise", spread_of_contributions, 0, 0.15, 20, 2
    ),
    *(
        Rate("`impute`'s 95% intervals", data, partial(coverage, *case), 0.91, 0.985, 10, 2)
        for data, case in FILLED.items()
    ),
]
