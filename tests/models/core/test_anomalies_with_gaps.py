"""A climatology and a trend that are fitted inside EM, against the same fits of the complete record."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def record(rows=120, width=40, seed=0, detrend=True):
    rng = np.random.default_rng(seed)
    steps = np.arange(rows)[:, None]
    known = 3 * np.cos(steps * np.pi / 6 + rng.uniform(0, 1, width)) + bool(detrend) * steps * rng.normal(
        0.01, 0.002, width
    )
    values = known + rng.laplace(size=(rows, 2)) @ rng.normal(size=(2, width)) + 0.2 * rng.normal(size=(rows, width))
    whole = xr.DataArray(values, {"time": pd.date_range("2000", periods=rows, freq="MS")}, ("time", "x"))
    seen = rng.random(values.shape) > 0.5
    seen[:24] |= steps[:24] // 12 == np.arange(width) % 2  # each feature in each calendar month
    return whole, whole.where(seen)


OPTIONS = [
    {"climatology": "month"},
    {"climatology": "harmonic", "detrend": True},
    {"climatology": "month", "detrend": 2, "standardize": True},
    {"climatology": "month", "detrend": True, "base_period": ("2003", "2006")},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", [sfa.PCA, sfa.PPCA, sfa.FactorAnalysis, sfa.ICA])
def test_gaps_leave_the_baseline_and_the_modes_as_they_are(kind, options):
    whole, gappy = record(detrend=options.get("detrend"))
    wanted, found = (kind(2, **options).fit(data) for data in (whole, gappy))
    assert np.std(found.climatology_ - wanted.climatology_) < 0.12  # each feature's own entries give 0.3 to 1
    assert np.std(found.reconstruct(whole) - wanted.reconstruct(whole)) < 0.12
    sizes = [model.reconstruct(whole, anomalies="own").var().item() for model in (found, wanted)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.02)
    if kind is sfa.PCA and "standardize" not in options:
        assert_allclose(found.explained_variance_, wanted.explained_variance_, rtol=0.04)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_fills_are_near_the_noise_and_their_intervals_cover(options):
    whole, gappy = record(seed=1, detrend=options.get("detrend"))
    filled, deviation = sfa.PPCA(2, **options).fit(gappy).impute(gappy, return_std=True)
    hidden = gappy.isnull().values
    assert np.std((filled - whole).values[hidden]) < 0.28
    assert 0.92 < (abs(filled - whole) < 1.96 * deviation).values[hidden].mean() < 0.985


def test_a_mixture_has_the_same_baseline(tmp_path):
    whole, gappy = record()
    model = sfa.MixtureOfFactorAnalyzers(2, 2, n_init=1, climatology="month", detrend=True)
    wanted = model.fit(whole).climatology_
    for _ in range(2):  # the second resumes
        assert np.std(model.fit(gappy, checkpoint=tmp_path / "saved").climatology_ - wanted) < 0.12
        assert np.std((model.impute(gappy) - whole).values[gappy.isnull()]) < 0.3


def test_no_chunking_changes_it(small_blocks):
    gappy = record()[1]
    found, wanted = (sfa.PPCA(2, **OPTIONS[3], n_init=1).fit(data) for data in (gappy.chunk(time=17, x=9), gappy))
    assert_allclose(found.climatology_, wanted.climatology_, atol=1e-5)
    assert_allclose(found.trend_, wanted.trend_, atol=1e-5)


@pytest.mark.parametrize(("degree", "life"), [(1, 12), (3, 30), (6, 20)])
def test_a_dead_sensors_trend_stays_like_the_others(degree, life, tmp_path):
    whole = record(240)[0]
    gappy = whole.copy()
    gappy[life:, :4] = np.nan
    sfa.PPCA(4, detrend=degree).fit(gappy).save(tmp_path / "model")
    filled, deviation = sfa.load(tmp_path / "model").impute(gappy, return_std=True)
    error = abs(filled - whole)[life:, :4]
    assert error.max() < 3
    assert (error < 1.96 * deviation[life:, :4]).mean() > 0.9
