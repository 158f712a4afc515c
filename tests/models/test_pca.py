import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa
from tests.planted import counted, dense_pca, linear

SOLVERS = ["auto", "covariance", "tsqr", "krylov", "em"]


def cuts(length):
    return st.lists(st.integers(0, length), max_size=5).map(
        lambda at: tuple(np.diff([0, *sorted(at), length]).tolist())
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(200, 15), (30, 150)])
@given(data=st.data())
def test_every_solver_under_every_chunking_equals_the_dense_svd(solver, shape, data, small_blocks):
    X = linear(*shape, seed=data.draw(st.integers(0, 99)))
    pca = sfa.PCA(3, solver=solver).fit(da.from_array(X, (data.draw(cuts(shape[0])), data.draw(cuts(shape[1])))))
    variances, vectors = dense_pca(X, 3)
    assert_allclose(pca.explained_variance_, variances, rtol=1e-6)
    assert_allclose(pca.components_, vectors, atol=1e-4)
    assert_allclose(pca.explained_variance_ratio_, variances / X.var(0, ddof=1).sum(), rtol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_float32_with_a_large_mean(solver, small_blocks):
    X = (linear(3000) + 1e5).astype(np.float32)
    pca = sfa.PCA(3, solver=solver).fit(X)
    assert_allclose(pca.explained_variance_, dense_pca(X, 3)[0], rtol=1e-6)
    assert pca.transform(X).dtype == np.float32
    assert_allclose(pca.transform(X), (X - pca.mean_) @ pca.components_.T, atol=1e-5)


@pytest.mark.parametrize("noise", [1.0, 1e-3])
def test_float32_products_keep_every_variance_to_six_digits(noise):
    X = (linear(2**18, 24, noise=noise) + 100).astype(np.float32)
    pca = sfa.PCA().fit(X)
    assert pca.n_passes_ == 1
    assert_allclose(pca.explained_variance_, dense_pca(X, 24)[0], rtol=1e-6)


@pytest.mark.parametrize(("mean", "decay"), [(0, 1), (1e5, 1), (0, 1e-4)])
@pytest.mark.slow
def test_float32_krylov_keeps_six_digits(mean, decay):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(256, 3)) * np.geomspace(3, 2 * decay, 3)) @ rng.normal(size=(3, 2**16))
    X = (X + decay * rng.standard_normal(X.shape, np.float32) + mean).astype(np.float32)
    centred = X - X.mean(0, dtype=float)
    pca = sfa.PCA(3, solver="krylov").fit(X)
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(centred @ centred.T)[:-4:-1] / 255, rtol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "tsqr"])
@pytest.mark.parametrize("count", [None, 11])
def test_singular_values_over_ten_decades(solver, count, small_blocks):
    rng = np.random.default_rng(0)
    left = rng.normal(size=(2000, 11))
    singular = np.geomspace(1, 1e-10, 11)
    X = np.linalg.qr(left - left.mean(0))[0] * singular @ np.linalg.qr(rng.normal(size=(11, 11)))[0]
    pca = sfa.PCA(count, solver=solver).fit(X)
    assert_allclose(pca.singular_values_, singular, rtol=1e-4)
    assert (pca.solver_, pca.n_passes_) == ("tsqr", 2 if solver == "auto" else 1)
    with pytest.warns(UserWarning, match="resolves only|numerical rank"):
        sfa.PCA(count, solver="covariance").fit(X)


def test_krylov_on_a_flat_spectrum():
    X = np.random.default_rng(0).normal(size=(300, 2000))
    pca = sfa.PCA(5, solver="krylov").fit(X)
    assert_allclose(pca.explained_variance_, dense_pca(X, 5)[0], rtol=1e-6)
    with pytest.warns(sfa.ConvergenceWarning):
        assert not sfa.PCA(5, solver="krylov", max_iter=2).fit(X).converged_


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(
    ("model", "passes"),
    [
        (sfa.PCA(3), 1),
        (sfa.PCA(3, solver="tsqr"), 1),
        (sfa.PPCA(3), 1),
        (sfa.FactorAnalysis(3), 1),
        (sfa.ICA(3), 2),
    ],
)
def test_real_reads(model, passes, standardize):
    array, reads = counted(linear(2000), (300, 12))
    model.set_params(standardize=standardize).fit(array)
    assert reads() == model.n_passes_ == passes
    scores, restored = model.transform(array), model.reconstruct(array)
    model.inverse_transform(scores)
    assert reads() == passes
    assert restored.compute().shape == (2000, 12)
    assert reads() == passes + 1


@pytest.mark.parametrize(
    "model", [sfa.PCA(3, solver="krylov"), sfa.PCA(3, solver="em"), sfa.FactorAnalysis(3, solver="em")]
)
def test_iterative_solvers_count_their_passes(model):
    array, reads = counted(linear(200, 60), (50, 20))
    assert model.fit(array).n_passes_ == reads() == 1 < model.n_iter_


@pytest.mark.parametrize("solver", SOLVERS)
def test_standardize_center_whiten(solver):
    X = linear() * np.geomspace(1e-9, 1e3, 12)
    pca = sfa.PCA(3, solver=solver, standardize=True, whiten=True).fit(X)
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.corrcoef(X.T))[:-4:-1], rtol=1e-6)
    assert_allclose(np.cov(pca.transform(X).T), np.eye(3), atol=1e-6)
    assert_allclose(pca.inverse_transform(pca.transform(X)), pca.reconstruct(X))
    X = linear()
    assert_allclose(sfa.PCA(3, solver=solver, center=False).fit(X).singular_values_, np.linalg.svd(X)[1][:3], rtol=1e-6)


def test_numbers_of_components():
    X = linear()
    shares = np.cumsum(dense_pca(X, 12)[0]) / X.var(0, ddof=1).sum()
    assert sfa.PCA(0.9).fit(X).n_components_ == np.argmax(shares >= 0.9) + 1
    repeated = np.c_[X, X[:, :2], np.ones(len(X))]
    assert [kind().fit(repeated).n_components_ for kind in (sfa.PCA, sfa.PPCA)] == [12, 11]
    assert sfa.PCA().fit(linear(10, 2000)).n_components_ == 9
    assert_allclose(sfa.PCA().fit(X).reconstruct(X), X)
    for solver in SOLVERS:
        with pytest.warns(UserWarning, match="numerical rank"):
            assert sfa.PCA(14, solver=solver).fit(repeated).n_components_ == 12
    with pytest.raises(ValueError, match="the limit is 12"):
        sfa.PCA(13).fit(X)
    with pytest.raises(ValueError, match="Ask for an integer"):
        sfa.PCA(0.9, solver="krylov").fit(X)


@pytest.mark.parametrize("rule", ["minka", "parallel", "bic", "scree"])
@pytest.mark.parametrize("kind", [sfa.PCA, sfa.PPCA, sfa.FactorAnalysis])
def test_rules_find_a_planted_rank(kind, rule):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 5)) @ rng.normal(size=(5, 60)) + rng.normal(size=(1000, 60))
    assert kind(rule).fit(X).n_components_ == 5


def test_score_is_ppcas():
    X = linear()
    assert_allclose(sfa.PCA(3).fit(X).score_samples(X), sfa.PPCA(3).fit(X).score_samples(X))
    assert_allclose(sfa.PCA(3).fit(X).bic(X), sfa.PPCA(3).fit(X).bic(X))
    assert_allclose(sfa.PCA().fit(X).score(X), sfa.PPCA().fit(X).score(X))


def test_reconstruction_error_is_the_mean_squared_difference():
    X = linear()
    pca = sfa.PCA(3).fit(X)
    assert_allclose(pca.reconstruction_error(X), ((X - pca.reconstruct(X)) ** 2).mean())
    assert_allclose(pca.reconstruction_error(X, per_row=True), ((X - pca.reconstruct(X)) ** 2).mean(1))


def test_krylov_says_when_it_cannot_keep_six_digits():
    with pytest.warns(UserWarning) as caught:
        sfa.PCA(3, solver="krylov").fit(linear(300, 40) * np.r_[1e6, np.ones(39)])
    assert "too many decades" in str(caught[0].message)


@pytest.mark.parametrize("factor", [1e8, 1e10])
def test_krylov_stops_when_a_huge_feature_hides_components(factor):
    with pytest.raises(ValueError, match="too many decades"):
        sfa.PCA(3, solver="krylov").fit(linear(300, 40) * np.r_[factor, np.ones(39)])


@pytest.mark.parametrize("model", [sfa.PCA(3, solver="gram"), sfa.PPCA(3), sfa.PPCA(3, solver="em")], ids=str)
def test_components_that_a_huge_feature_hides_are_not_taken_for_a_low_rank(model):
    X = linear(60, 3000) * np.r_[1e10, np.ones(2999)]
    with pytest.raises(ValueError, match="resolves only 1 component"):
        clone(model).fit(X)
    assert clone(model).set_params(standardize=True).fit(X).n_components_ == 3


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_tiny_features_of_a_low_rank_field_are_no_cause_to_stop(solver, dtype):
    x = np.linspace(-12, 12, 600)
    X = np.random.default_rng(0).normal(size=(100, 2)) @ (np.exp(-(x**2)) * np.stack([np.ones(600), x]))
    with pytest.warns(UserWarning, match="only 2 are kept|too many decades"):
        assert sfa.PCA(4, solver=solver).fit(X.astype(dtype)).n_components_ == 2


@pytest.mark.parametrize("missing", ["mean", "marginalize"])
def test_rows_with_gaps_are_placed_by_their_entries(missing):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 4)) @ rng.normal(size=(4, 200)) + rng.normal(size=(400, 200))
    model = sfa.PCA(4, missing=missing).fit(X)
    gappy = np.where(rng.random(X.shape) < np.linspace(0, 0.9, 400)[:, None], np.nan, X)
    for row, scores in zip(gappy - model.mean_, model.transform(gappy), strict=True):
        seen = ~np.isnan(row)
        assert_allclose(scores, np.linalg.lstsq(model.components_.T[seen], row[seen])[0], atol=1e-9)
    assert_allclose(model.transform(gappy, method="mean"), np.nan_to_num(gappy - model.mean_) @ model.components_.T)
    two_entries = np.r_[X[0, :2], np.full(198, np.nan)]
    shortest = np.linalg.lstsq(model.components_.T[:2], (X[0] - model.mean_)[:2])[0]
    assert_allclose(model.transform([two_entries])[0], shortest, rtol=1e-6)


def test_auto_goes_on_to_tsqr_for_the_noise_beside_a_wild_row():
    X = np.random.default_rng(0).normal(size=(500, 20))
    X[3] *= 1e8
    singular = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)
    assert sfa.PCA(1).fit(X).noise_variance_ == pytest.approx((singular[1:] ** 2).mean() / 500, rel=1e-4)


@pytest.mark.parametrize("solver", ["gram", "tsqr", "krylov"])
@pytest.mark.parametrize("size", [1e6, 1e10])
def test_one_wild_float32_row_leaves_the_noise(solver, size):
    X = np.random.default_rng(0).normal(size=(60, 150)).astype("float32")
    X[30] *= size
    singular = np.linalg.svd(X - X.mean(axis=0, dtype=float), compute_uv=False)
    expected = (singular[1:] ** 2).sum() / 60 / 149
    assert sfa.PCA(1, solver=solver).fit(X).noise_variance_ == pytest.approx(expected, rel=1e-4)
