"""A saved model holds no training rows unless that is asked for, and is still right without them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa
from tests.planted import linear

WIDE = linear(60, 80)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def reloaded(tmp_path):
    def through_a_store(model, **options):
        model.save(tmp_path / "model.zarr", overwrite=True, **options)
        return sfa.load(tmp_path / "model.zarr")

    return through_a_store


@pytest.mark.parametrize(
    "model",
    [sfa.PCA(2), sfa.FactorAnalysis(2), sfa.ICA(2), sfa.MixtureOfFactorAnalyzers(2, 1, n_init=1), sfa.MCA(2)],
    ids=repr,
)
def test_the_stored_arrays_do_not_span_a_row(model, tmp_path):
    rows = np.random.default_rng(0).integers(0, 3, (20, 300)).astype(float)
    clone(model).fit(*[rows] * (1 + isinstance(model, sfa.MCA))).save(tmp_path / "model.zarr")
    members = zarr.open_group(tmp_path / "model.zarr", mode="r").members(max_depth=None)
    arrays = [item[:] for _, item in members if isinstance(item, zarr.Array) and 300 in item.shape]
    stored = np.vstack([np.moveaxis(item, item.shape.index(300), -1).reshape(-1, 300) for item in arrays]).T
    left = rows.T - stored @ np.linalg.lstsq(stored, rows.T)[0]
    assert left.std(axis=0).min() > 0.2


def test_which_summaries_are_left_out(reloaded):
    tall = linear(60, 12)
    rare = np.c_[tall, np.arange(60) == 7]
    masked = sfa.PCA(2, solver="tsqr", feature_weights=np.arange(80) < 5)
    dated = xr.DataArray(tall, {"time": pd.date_range("2000", periods=60, freq="MS")}, ("time", "x"))
    revealing = [
        sfa.PCA(2).partial_fit(tall[:13]),
        sfa.PCA(2).fit(rare),
        masked.fit(WIDE),
        sfa.PCA(2).fit(tall, sample_weight=np.where(np.arange(60) < 5, 100, 1e-6)),
        sfa.PCA(2, climatology="month").fit(dated[:24]),
        sfa.PCA(2).fit(sfa.summarize(WIDE)),
    ]
    for model in revealing:
        assert reloaded(model).summary_ is None
        assert reloaded(model, keep_rows=True).summary_ is not None
    for model in (sfa.PCA(2).fit(tall[:20]), sfa.PCA(2, climatology="month").fit(dated)):
        assert reloaded(model).summary_ is not None


@pytest.mark.parametrize("model", [sfa.PCA(2), sfa.PPCA(2, standardize=True), sfa.FactorAnalysis(2)], ids=repr)
def test_monitoring_is_the_same_and_adding_rows_is_refused(model, reloaded):
    model = clone(model).fit(WIDE[:40])
    loaded = reloaded(reloaded(model), keep_rows=True)
    changes = [lambda same: same, lambda plain: plain.rotate("promax")]
    if hasattr(model, "with_prior"):
        changes.append(lambda plain: plain.with_prior(covariance=np.diag([0.5, 2])))
    for change in changes:
        assert_allclose(change(loaded).monitor(WIDE[40:]).p_value, change(model).monitor(WIDE[40:]).p_value, 1e-6)
    with pytest.raises(ValueError, match="keep_rows=True"):
        loaded.partial_fit(WIDE[40:])
    assert reloaded(model, keep_rows=True).partial_fit(WIDE[40:]).n_samples_ == 60
    assert loaded.fit(WIDE[:40]).partial_fit(WIDE[40:]).n_samples_ == 60


def test_what_needs_the_summary_says_how_to_keep_it(reloaded):
    model = sfa.PCA(3).fit(WIDE[:40])
    fewer = reloaded(model).keep(1)
    with pytest.raises(ValueError, match="reference="):
        fewer.monitor(WIDE)
    assert_allclose(*(item.monitor(WIDE, reference=WIDE[40:]).p_value for item in (fewer, model.keep(1))))
    with pytest.raises(ValueError, match="keep_rows=True"):
        reloaded(sfa.FactorAnalysis(2).fit(WIDE)).fit_indices()


def test_a_matrix_with_no_mean_still_refuses_raw_rows(reloaded):
    loaded = reloaded(sfa.PCA(2).fit(sfa.Summary.from_covariance(np.cov(WIDE.T), 60)))
    assert loaded.summary_ is None
    for given in (WIDE, sfa.summarize(WIDE)):
        with pytest.raises(sfa.DoubtError, match="no mean"):
            loaded.score(given)


def test_an_update_reads_the_rows_again_or_says_how_to_keep_them(reloaded, tmp_path):
    start = reloaded(sfa.PCA(2).fit(WIDE[:40]))
    np.save(tmp_path / "all.npy", WIDE)
    np.save(tmp_path / "later.npy", WIDE[40:])
    sfa.update(sfa.PCA(2), tmp_path / "all.npy", tmp_path / "state", start_from=start)
    latest = sfa.load(tmp_path / "state/latest.zarr")
    assert latest.summary_.count == 60
    assert_allclose(latest.explained_variance_, sfa.PCA(2).fit(WIDE).explained_variance_)
    with pytest.raises(ValueError, match="keep_rows=True"):
        sfa.update(sfa.PCA(2), tmp_path / "later.npy", tmp_path / "other", start_from=start)
