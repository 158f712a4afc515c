"""The N x N route, and searches on spectra that fall slowly."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa
from scalable_fa.solvers.first_pass import findings
from tests.planted import counted, dense_pca, hide, linear

X = linear(50, 300, 6)
WEIGHTS = np.arange(50) % 4


def assert_same(model, expected, tolerance=1e-8):
    for name in ("components_", "mean_", "scale_", "feature_variance_", "noise_variance_", "n_samples_"):
        assert_allclose(getattr(model, name), getattr(expected, name), rtol=tolerance, atol=tolerance, err_msg=name)
    assert model.warnings_ == expected.warnings_


@pytest.mark.parametrize("chunks", [(50, 17), (7, 300), (13, 41)])
def test_gram_equals_a_dense_svd_in_one_read(chunks, small_blocks):
    array, reads = counted(X, chunks)
    model = sfa.PCA(5, solver="gram").fit(array)
    variances, axes = dense_pca(X, 5)
    assert_allclose(model.explained_variance_, variances, rtol=1e-10)
    assert_allclose(model.components_, axes, atol=1e-10)
    assert (model.solver_, model.n_passes_, reads()) == ("gram", 1, 1)


def dirty(gaps):
    values = X.copy()
    values[:, 3] = 7
    values[:, 20:60] = values[9] = np.nan
    if gaps:
        values[[2, 30], 100] = values[30, 250] = np.nan
    return values


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": True},
        {"center": False, "standardize": True},
        {"feature_weights": np.arange(300) % 5},
        {"missing": "drop_rows"},
        {"missing": "drop_features"},
        {"missing": "mean", "standardize": True},
        {"n_components": None},
        {"n_components": 0.8},
        {"n_components": "parallel"},
    ],
    ids=str,
)
def test_gram_heeds_every_option(options, weights, small_blocks):
    data = da.from_array(dirty("missing" in options), (50, 37))
    model = sfa.PCA(**{"n_components": 4} | options)
    expected = clone(model).set_params(solver="tsqr").fit(data, sample_weight=weights)
    assert_same(model.set_params(solver="gram").fit(data, sample_weight=weights), expected)


@pytest.mark.parametrize("standardize", [False, "variable"])
def test_gram_reads_variables_in_any_order_of_dimensions(standardize, small_blocks):
    cube = X[:, :200].reshape(5, 10, 8, 25)
    data = xr.Dataset(
        {
            "a": (("y", "day", "x", "year"), cube.transpose(2, 1, 3, 0)),
            "b": (("year", "day", "z"), 10 * X[:, 200:299].reshape(5, 10, -1)),
            "c": (("day", "year"), X[:, 299].reshape(5, 10).T),
        }
    )
    weights = xr.DataArray(WEIGHTS.reshape(5, 10), dims=("year", "day"))
    model = sfa.PCA(3, dim=["year", "day"], standardize=standardize, solver="tsqr")
    expected = clone(model).fit(data, sample_weight=weights)
    for source in (data, data.chunk(x=7, day=4)):
        assert_same(model.set_params(solver="gram").fit(source, sample_weight=weights), expected)


def test_gram_serves_ppca_sparse_data_and_gaps():
    assert_same(sfa.PPCA(4, solver="gram").fit(X), sfa.PPCA(4, solver="closed_form").fit(X))
    sparse = scipy.sparse.csr_array(np.where(X > 3, X, 0))
    assert_same(sfa.PCA(4, solver="gram").fit(sparse), sfa.PCA(4).fit(sparse.toarray()))
    lazy = da.from_array(sparse.toarray(), (20, 100)).map_blocks(scipy.sparse.csr_array)
    assert_same(sfa.PCA(4, solver="gram").fit(lazy), sfa.PCA(4).fit(sparse.toarray()))
    gappy = hide(X, 0.05)
    assert_same(sfa.PPCA(2, solver="gram").fit(gappy), sfa.PPCA(2).fit(gappy), 1e-4)


@pytest.mark.parametrize(
    ("value", "options", "words"),
    [(np.inf, {}, "infinity at row 11, column 222"), (np.nan, {"missing": "raise"}, "row 11, column 222")],
)
def test_gram_names_a_bad_value(value, options, words, small_blocks):
    values = X.copy()
    values[11, 222] = value
    with pytest.raises(ValueError, match=words):
        sfa.PCA(2, solver="gram", **options).fit(da.from_array(values, (50, 40)))


def test_gram_tells_of_fills_low_rank_and_lost_digits():
    values = X.copy()
    values[:6, 222] = -9999
    with pytest.raises(sfa.DoubtError, match=r"-9999 looks like a fill.*222"):
        sfa.PCA(2, solver="gram").fit(values)
    with pytest.warns(UserWarning, match="only 6 are kept"):
        sfa.PCA(9, solver="gram").fit(linear(50, 300, 6, noise=0))
    with pytest.warns(UserWarning, match="too many decades"):
        sfa.PCA(4, solver="gram").fit(X * np.r_[1e7, np.ones(299)])


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_gram_keeps_the_noise_beside_huge_features(weights):
    values = X * np.r_[1e9, np.ones(299)]
    noise = [sfa.PCA(1, solver=name).fit(values, sample_weight=weights).noise_variance_ for name in ("gram", "tsqr")]
    assert noise[0] == pytest.approx(noise[1], rel=1e-6)
    values = linear(60, 1500)
    values[:, :1000] = 1e8 * np.outer(values[:, 0], np.linspace(1, 2, 1000))
    assert sfa.plan(sfa.PCA(3), values).solver == "gram"
    assert sfa.PCA(3).fit(values).solver_ == "tsqr"


@pytest.mark.parametrize("solver", ["gram", "krylov"])
@pytest.mark.parametrize("scales", [1, 1e-25, 1e25, np.r_[300, np.ones(299)]], ids=["one", "tiny", "huge", "steep"])
def test_float32_products_keep_six_digits(solver, scales, monkeypatch):
    monkeypatch.setattr("scalable_fa.solvers.plan.precision._is_large_float32", lambda *_: True)
    values = ((X + 288) * scales).astype("f4")
    model = sfa.PCA(12, solver=solver).fit(values)
    assert_allclose(model.explained_variance_, dense_pca(values, 12)[0], rtol=2e-6)
    assert_allclose(model.components_ @ model.components_.T, np.eye(12), atol=1e-10)


def never(shape, chunks, dtype="f4"):
    return zarr.create_array({}, shape=shape, chunks=chunks, dtype=dtype)


@pytest.mark.parametrize(
    ("count", "shape", "chunks", "solver"),
    [
        (200, (3000, 65_536), (128, 65_536), "gram"),
        (20, (2500, 1_000_000), (1250, 10_000), "gram"),
        (20, (2500, 1_000_000), (10, 1_000_000), None),
        (20, (1000, 65_536), (128, 65_536), "gram"),
        (20, (4096, 65_536), (128, 65_536), "krylov"),
        (0.9, (3000, 65_536), (128, 65_536), "gram"),
    ],
)
def test_the_solver_is_chosen_by_cost_within_the_budget(count, shape, chunks, solver):
    with dask.config.set({"scalable_fa.memory": "3GiB", "scalable_fa.scratch": "20GiB", "num_workers": 2}):
        assert sfa.plan(sfa.PCA(count), never(shape, chunks)).solver == (solver or "gram")


@pytest.mark.parametrize("model", [sfa.ICA(3), sfa.FactorAnalysis(3), sfa.ICA(3, reduction="fa")], ids=repr)
def test_ica_and_fa_start_from_the_inner_products(model, monkeypatch):
    values = linear(100, 1100, 3)
    surveys = []
    survey = findings.survey_columns
    monkeypatch.setattr(findings, "survey_columns", lambda *arguments: surveys.append(1) or survey(*arguments))
    found = clone(model).fit(values)
    assert surveys == [1]
    monkeypatch.setattr("scalable_fa.solvers.plan.choice._sweep_cost", lambda _: 0)
    assert_allclose(found.components_, clone(model).fit(values).components_, atol=1e-4)
    assert surveys == [1]


def test_more_repeats_than_a_block_is_wide_are_all_found():
    """Sixty categories of equal size, and then many smaller ones."""
    labels = np.r_[np.repeat(np.arange(60), 20), np.repeat(np.arange(60, 400), 1 + np.arange(340) % 9)]
    design = np.eye(400)[labels]
    assert_allclose(sfa.PCA(50, solver="krylov").fit(design).explained_variance_, dense_pca(design, 50)[0], rtol=1e-8)


@pytest.mark.parametrize(
    ("model", "advised", "not_advised"),
    [
        (sfa.PCA(3, solver="covariance"), 'solver="auto"', "integer"),
        (sfa.PCA(3, solver="gram"), 'solver="auto"', "integer"),
        (sfa.PCA(0.9), "an integer n_components", "auto"),
        (sfa.PCA(2000), "Fewer components", "integer|auto|chunks"),
    ],
    ids=repr,
)
def test_advice_is_never_what_was_done(model, advised, not_advised):
    with dask.config.set({"scalable_fa.memory": "1GiB"}), pytest.raises(MemoryError, match=advised) as refusal:
        sfa.plan(model, never((10**5, 50_000), (50, 50_000)))
    assert not any(word in str(refusal.value).split("times.")[1] for word in not_advised.split("|"))


def test_one_component_is_not_told_to_be_fewer():
    with (
        dask.config.set({"scalable_fa.memory": "1GiB"}),
        pytest.raises(MemoryError, match="Use fewer features, or raise"),
    ):
        sfa.plan(sfa.PCA(1), never((10**5, 10**8), (1, 10**6)))
