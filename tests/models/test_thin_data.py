"""Gaps as they really come: in patches, with some features hardly seen, and some never seen together."""

import warnings

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from sklearn.base import clone

import scalable_fa as sfa
from tests.planted import dense_pca, hide, linear

TRUTH = linear(40, 120, 3)
HAZE = gaussian_filter(np.random.default_rng(0).normal(size=TRUTH.shape), (0, 3), mode="wrap")
CLOUDY = np.where(np.quantile(HAZE, 0.35) > HAZE, TRUTH, np.nan)
HIDDEN = np.isnan(CLOUDY)
MODELS = [sfa.PPCA(3, n_init=1), sfa.FactorAnalysis(3, n_init=1), sfa.MixtureOfFactorAnalyzers(2, 3, n_init=1)]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def skill(model):
    filled, deviation = model.impute(CLOUDY, return_std=True)
    errors = np.abs(filled - TRUTH)[HIDDEN]
    return np.sqrt((errors**2).mean()), (errors < 1.96 * deviation[HIDDEN]).mean()


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_thin_data_is_filled_well_and_the_deviations_are_saved(model):
    model = clone(model).fit(CLOUDY)
    assert model.bayesian_
    assert_array_equal(model.n_observed_, (~HIDDEN).sum(axis=0))
    assert (np.diff(model.history_) >= 0).all()
    assert model.log_likelihood_ == pytest.approx(model.score(CLOUDY))
    error, coverage = skill(model)
    assert error < 0.9
    assert coverage > 0.9
    model.save("model.zarr")
    assert_allclose(sfa.load("model.zarr").impute(CLOUDY, return_std=True), model.impute(CLOUDY, return_std=True))


def test_too_many_components_do_no_harm():
    assert skill(sfa.PPCA(10, n_init=1).fit(CLOUDY))[0] < 1.03 * skill(sfa.PPCA(3, n_init=1).fit(CLOUDY))[0]


def test_pca_says_which_axes_the_prior_left_arbitrary():
    with pytest.warns(UserWarning, match="only 3 of the 6 components"):
        sfa.PCA(6).fit(CLOUDY[:20])


def test_maximum_likelihood_on_thin_data_names_the_features():
    X = linear(250, 12, 2)
    X[:-3, 5] = np.nan
    with pytest.warns(UserWarning, match=r"1 feature\(s\), such as .*5.* too seldom"):
        assert not sfa.PPCA(2, bayesian=False).fit(X).bayesian_
    assert not sfa.FactorAnalysis(2).fit(X).heywood_[5]


@pytest.mark.parametrize("estimator", [sfa.PPCA, sfa.FactorAnalysis])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_both_kinds_of_fit_agree_on_ample_data(estimator, gaps):
    X = linear(4000, 12, 2, gaps=gaps)
    plain, under_prior = estimator(2).fit(X), estimator(2, bayesian=True).fit(X)
    assert (plain.bayesian_, under_prior.bayesian_) == (False, True)
    assert_allclose(under_prior.get_covariance(), plain.get_covariance(), atol=0.02)


def test_chunks_weights_and_checkpoints_under_the_prior():
    model = sfa.PPCA(3, n_init=1, tol=1e-10)
    weights = 1 + np.arange(40) % 2
    expected = clone(model).fit(CLOUDY.repeat(weights, axis=0)).impute(CLOUDY, return_std=True)
    zarr.create_array("cloudy.zarr", data=CLOUDY, chunks=(25, 50))
    for _ in range(2):
        model.fit("cloudy.zarr", sample_weight=weights, checkpoint="progress")
        filled, deviation = model.impute(CLOUDY, return_std=True)
        scale = deviation.sum() / expected[1].sum()  # other entries are hidden in copies of a row than in the row
        assert scale == pytest.approx(1, abs=0.1)
        assert_allclose((filled, deviation / scale), expected, atol=1e-3)
    assert model.n_passes_ == 0


def test_rotation_leaves_filled_values_and_deviations_alone():
    model = sfa.FactorAnalysis(3, n_init=1).fit(CLOUDY)
    before = model.impute(CLOUDY, return_std=True)
    assert_allclose(model.rotate("promax").impute(CLOUDY, return_std=True), before, atol=1e-9)


def test_select_by_hiding_entries_calibrates_and_reports():
    chosen = sfa.select(sfa.PPCA(n_init=1), CLOUDY, "impute", n_components=[1, 3])
    assert chosen.best.n_components_ == 3
    assert {"rmse", "coverage"} <= set(chosen.table)
    assert 0.91 < skill(chosen.best)[1] < 0.985
    page = sfa.report(chosen.best, "page.html").read_text()
    assert "35.0%" in page
    assert f"{chosen.table.rmse[1]:.4g}" in page


def test_bic_says_that_thin_data_is_beyond_it():
    with pytest.warns(UserWarning, match='Use criterion="impute"'):
        sfa.select(sfa.PPCA(n_init=1), CLOUDY, n_components=[2, 3])


def test_a_start_from_a_smaller_model_reaches_the_same_fit():
    smaller = sfa.PPCA(2, n_init=1).fit(CLOUDY)
    grown = sfa.PPCA(3, n_init=1).fit(CLOUDY, start_from=smaller)
    assert grown.history_[-1] == pytest.approx(sfa.PPCA(3, n_init=1).fit(CLOUDY).history_[-1], abs=0.05)
    with pytest.raises(TypeError, match="takes no start_from"):
        sfa.PCA(3).fit(CLOUDY, start_from=smaller)


@pytest.mark.parametrize("pattern", ["two eras", "staggered"])
def test_sensors_that_come_and_go(pattern):
    time, place = np.arange(300)[:, None] / 300, np.arange(24) / 24
    seen = np.where(time < 0.5, place < 0.7, place >= 0.3) if pattern == "two eras" else abs(time - place) < 0.4
    rng = np.random.default_rng(1)
    factors = rng.normal(size=(300, 4))
    factors[:, 0].sort()
    X = factors @ rng.normal(size=(4, 24)) + 0.1 * rng.normal(size=(300, 24))
    gappy = np.where(seen, X, np.nan)
    assert (sfa.PPCA(4).fit(gappy).impute(gappy) - X)[~seen].std() < 0.3


def test_groups_that_are_never_seen_together_warn():
    X = linear(200, 10, 2)
    X[:100, :4] = X[100:, 4:] = np.nan
    with pytest.warns(UserWarning, match="never seen together"):
        sfa.PPCA(2).fit(X)


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "krylov"])
@pytest.mark.parametrize("chunks", [(200, 12), (31, 5)])
def test_gaps_at_the_mean(solver, chunks):
    X = linear(200, 12, 3, gaps=0.2)
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    model = sfa.PCA(3, missing="mean", solver=solver).fit(da.from_array(X, chunks))
    variances, axes = dense_pca(filled, 3)
    assert_allclose(model.explained_variance_, variances)
    assert_allclose(model.transform(X, method="mean"), (filled - filled.mean(axis=0)) @ axes.T, atol=1e-5)
    assert solver != "covariance" or model.n_passes_ == 1
    with pytest.raises(ValueError, match="not 'mean'"):
        sfa.summarize(X, missing="mean")


def test_bartlett_scores_need_enough_answers():
    X = linear(300, 12, 3)
    rows = np.where(np.arange(12) < [[2], [6]], X[:2], np.nan)
    scores = sfa.FactorAnalysis(3).fit(X).transform(rows, method="bartlett")
    assert_array_equal(np.isnan(scores), [[True] * 3, [False] * 3])


@pytest.mark.parametrize(("missing", "text"), [("drop_rows", "12 of the 200 rows"), ("drop_features", "5 of the 12")])
def test_dropping_over_half_warns(missing, text):
    X = linear(200, 12, 3)
    X[:-12, :7] = np.nan
    with pytest.warns(UserWarning, match=text):
        sfa.PCA(2, missing=missing).fit(X)
    with warnings.catch_warnings(action="error"):
        sfa.PCA(2, missing=missing).fit(X[-20:, 6:])


@pytest.mark.parametrize("climatology", [None, "month"])
def test_a_pole_without_weight_is_filled(climatology, tmp_path):
    coords = {"time": xr.date_range("2000", periods=240, freq="MS"), "lat": ("lat", [30.0, 60, 90])}
    whole = xr.DataArray(linear(240, 12, 2).reshape(240, 3, 4), coords, ("time", "lat", "lon"))
    whole = whole + 20 * np.cos(whole.time.dt.month) * bool(climatology)
    data = whole.copy(data=hide(whole.values.reshape(240, 12), 0.2).reshape(whole.shape))
    sfa.PPCA(2, feature_weights="coslat", climatology=climatology).fit(data).save(tmp_path / "model")
    filled, deviation = sfa.load(tmp_path / "model").impute(data, return_std=True)
    gaps = data.isnull().values[:, 2]
    errors = (filled - whole).values[:, 2]
    assert not errors[~gaps].any()
    assert errors[gaps].std() < 0.7 * linear(240, 12, 2)[:, 8:].std()
    assert 0.8 < (errors[gaps] / deviation.values[:, 2][gaps]).std() < 1.25


def test_means_cannot_fill_gaps_without_centring():
    with pytest.raises(ValueError, match="no means to fill gaps with"):
        sfa.PCA(2, missing="mean", center=False).fit(CLOUDY)


def test_small_weights_do_not_make_data_thin():
    X = linear(120, 12, 2, gaps=0.3)
    small = np.full(120, 0.03)
    assert_allclose(
        sfa.PPCA(2, n_init=1).fit(X, sample_weight=small).impute(X), sfa.PPCA(2).fit(X).impute(X), atol=0.01
    )
    with pytest.warns(UserWarning, match="support no component"):
        sfa.PPCA(2, n_init=1, bayesian=True).fit(X, sample_weight=small)


@pytest.mark.parametrize("estimator", [sfa.PPCA, sfa.FactorAnalysis])
def test_faded_factors_have_bartlett_scores_of_zero(estimator):
    X = linear(60, 20, 2, gaps=0.4)
    scores = estimator(5, n_init=1).fit(X).transform(X, method="bartlett")
    assert np.abs(scores[:, 3:]).max() < 1e-3


@pytest.mark.parametrize("criterion", ["bic", "cv"])
def test_selecting_under_the_prior_on_complete_data(criterion):
    assert (
        sfa.select(sfa.PPCA(bayesian=True), linear(200, 12, 2), criterion, n_components=[1, 2]).best.n_components == 2
    )


def test_select_by_imputing_does_not_depend_on_a_unit():
    X = linear(100, 8, 2, gaps=0.1)
    first, second = (
        sfa.select(sfa.FactorAnalysis(n_init=1), X * np.r_[unit, np.ones(7)], "impute", folds=2, n_components=[1, 2])
        for unit in (1, 1e3)
    )
    assert_allclose(first.table.relative_rmse, second.table.relative_rmse, rtol=1e-3)
    assert second.best.n_components_ == 2
