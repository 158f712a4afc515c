"""Sampling weights have no scale: a fit equals one with frequencies that sum to Kish's effective size."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa

ROWS = 240
pytestmark = pytest.mark.filterwarnings("ignore:The data has missing values|The rule for|Heywood|Sources 0")


def kish(weights):
    return weights * weights.sum() / (weights @ weights)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    values = rng.laplace(size=(ROWS, 2)) @ rng.normal(size=(2, 9)) + 0.5 * rng.normal(size=(ROWS, 9))
    values[:80] += 6 * rng.normal(size=9)
    values[5] = np.nan
    time = xr.date_range("2000", periods=ROWS, freq="MS")
    return xr.DataArray(values, {"time": time}, ("time", "x")), rng.lognormal(size=ROWS)


@pytest.mark.parametrize(
    ("model", "gaps"),
    [
        (sfa.PCA("bic", standardize=True), False),
        (sfa.PCA(2, solver="tsqr", missing="drop_rows"), True),
        (sfa.PCA(2, solver="gram", missing="drop_rows"), True),
        (sfa.PCA(2, solver="krylov", climatology="season"), False),
        (sfa.PCA(2, missing="mean"), True),
        (sfa.PPCA(2, detrend=True), False),
        (sfa.PPCA(2, bayesian=True), True),
        (sfa.FactorAnalysis("parallel"), True),
        (sfa.ICA(2), False),
        (sfa.MixtureOfFactorAnalyzers(2, 1, n_init=1, tol=1e-4), False),
    ],
    ids=str,
)
def test_any_scale_gives_the_fit_of_the_effective_size(data, model, gaps):
    X, weights = data
    X = X.where(np.random.default_rng(1).random(X.shape) > 0.03 * gaps)
    used = (X.notnull().all("x") if model.missing == "drop_rows" else X.notnull().any("x")).values
    frequencies = np.zeros(ROWS)
    frequencies[used] = kish(weights[used])
    expected = clone(model).fit(X, sample_weight=frequencies)
    for scale in (1e-6, 1e4):
        found = clone(model).set_params(weighting="sampling").fit(X, sample_weight=scale * weights)
        assert_allclose(found.n_samples_, frequencies.sum())
        assert_allclose(found._unit_loadings()[0], expected._unit_loadings()[0], atol=2e-4)
        if hasattr(model, "bic"):
            assert_allclose(found.bic(X, scale * weights), expected.bic(X, frequencies), rtol=1e-5)


def test_batches_add_up_through_save_and_load(data, tmp_path):
    X, weights = data[0].values[6:], data[1][6:] / 1000
    expected = sfa.FactorAnalysis(3).fit(X, sample_weight=kish(weights))
    sfa.FactorAnalysis(3, weighting="sampling").fit(X[:100], sample_weight=weights[:100]).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model").partial_fit(X[100:], sample_weight=weights[100:])
    assert_allclose(model.fit_indices(robust=False), expected.fit_indices(robust=False), rtol=1e-6, atol=1e-9)
    summary = sum(sfa.summarize(X[part::2], weights[part::2], weighting="sampling") for part in (0, 1))
    assert_allclose(summary.count, expected.n_samples_)
    assert_allclose(summary.covariance, expected.summary_.covariance)
    assert_allclose(sfa.FactorAnalysis(3).fit(summary).chi_square_, expected.chi_square_, rtol=1e-6)


def test_selection_errors_and_intervals_do_not_depend_on_the_scale(data):
    X, weights = data[0].values, data[1]
    gappy = np.where(np.random.default_rng(1).random(X.shape) < 0.03, np.nan, X)
    results = []
    for scaled in (weights / weights.sum(), 500 * weights):
        table = sfa.select(sfa.PPCA(weighting="sampling"), X, "cv", sample_weight=scaled, n_components=[2, 3]).table
        pca = sfa.PCA(2, weighting="sampling").fit(X, sample_weight=scaled)
        intervals = sfa.bootstrap(pca, X, 20, sample_weight=scaled).components
        model = sfa.FactorAnalysis(2, weighting="sampling").fit(gappy, sample_weight=scaled)
        errors = model.standard_errors(gappy, scaled).loadings
        results.append(np.concatenate([table.bic, table.cv, intervals, errors, model.fit_indices(gappy, scaled)], None))
    assert_allclose(*results, rtol=1e-5, atol=1e-9)
