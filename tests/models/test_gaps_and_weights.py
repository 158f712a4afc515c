import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import scalable_fa as sfa
from tests.planted import dense_conditional, dense_log_density, hide, linear

pytestmark = pytest.mark.filterwarnings("ignore:Heywood")
LINEAR = [sfa.PCA(3), sfa.PCA(3, solver="tsqr"), sfa.PPCA(3), sfa.FactorAnalysis(3)]
STREAMED = [
    sfa.PCA(3, solver="krylov", tol=1e-10),
    sfa.PPCA(3, solver="em"),
    sfa.FactorAnalysis(3, solver="em", tol=1e-13),
]
ALL = [*LINEAR, *STREAMED, sfa.ICA(3), sfa.MixtureOfFactorAnalyzers(1, 3, tol=1e-13)]


@pytest.mark.parametrize("kind", [sfa.PPCA, sfa.FactorAnalysis])
@pytest.mark.parametrize("share", [0.02, 0.3])
def test_gaps_equal_dense_conditioning(kind, share, small_blocks):
    X = linear(300, 20, gaps=share)
    model = kind(3, standardize=True).fit(da.from_array(X, (70, 9)))
    covariance = model.get_covariance()
    expected = dense_log_density(X, model.mean_, covariance)
    assert_allclose(model.score_samples(X), expected)
    assert model.log_likelihood_ == pytest.approx(expected.mean())
    assert (np.diff(model.history_) >= 0).all()
    assert_allclose(kind(3, standardize=True).fit(X).components_, model.components_, atol=1e-6)
    filled, deviation = model.impute(X, return_std=True)
    assert_array_equal(filled[~np.isnan(X)], X[~np.isnan(X)])
    assert not deviation[~np.isnan(X)].any()
    deviation /= model._deviation_scales(None)  # PPCA's are calibrated, as the noise is uneven
    for row in np.flatnonzero(np.isnan(X).any(1))[:20]:
        gap = np.isnan(X[row])
        assert_allclose((filled[row, gap], deviation[row, gap]), dense_conditional(X[row], model.mean_, covariance))
    assert_allclose(model.inverse_transform(model.transform(X))[np.isnan(X)], filled[np.isnan(X)])


@pytest.mark.parametrize("shape", [(6000, 30), (400, 1200)])
def test_intervals_cover_hidden_values(shape):
    X = linear(*shape)
    gappy = hide(X, 0.3)
    filled, deviation = sfa.FactorAnalysis(3).fit(gappy).impute(gappy, return_std=True)
    assert (np.abs(filled - X) < 1.96 * deviation)[np.isnan(gappy)].mean() == pytest.approx(0.95, abs=0.01)


def test_pca_goes_through_ppca_and_scores_by_least_squares():
    X = linear(gaps=0.2)
    pca = sfa.PCA(3).fit(X)
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(3), atol=1e-12)
    assert pca.score(X) == pytest.approx(sfa.PPCA(3).fit(X).score(X))
    for row, scores in zip(X[:20], pca.transform(X), strict=False):
        seen = ~np.isnan(row)
        assert_allclose(scores, np.linalg.lstsq(pca.components_.T[seen], (row - pca.mean_)[seen])[0], atol=1e-7)


@pytest.mark.parametrize("model", ALL, ids=repr)
def test_masked_features_and_empty_rows_cost_nothing(model, small_blocks):
    X = linear(300, 20)
    holed = np.insert(np.insert(X, [0, 5], np.nan, axis=1), [0] * 70 + [200], np.nan, axis=0)
    expected, found = clone(model).fit(X), clone(model).fit(holed)
    assert found.n_samples_ == 300
    assert np.isnan(found.components_[..., [0, 6]]).all()
    assert_allclose(np.delete(found.components_, [0, 6], axis=-1), expected.components_, atol=1e-4)
    assert found.n_passes_ == expected.n_passes_ or found.n_passes_ > 2
    assert_array_equal(np.isnan(found.reconstruct(holed)), np.isnan(holed))
    assert_array_equal(np.isnan(found.transform(holed)).all(1), np.isnan(holed).all(1))
    assert np.isnan(found.transform(holed[:3])).all()


@pytest.mark.parametrize("model", ALL, ids=repr)
def test_dropping_policies(model, small_blocks):
    X = linear(400, 20)
    X[:130, 2] = X[250, 7] = np.nan  # whole panels lack a feature, which must not pass for a mask
    rows, columns = ~np.isnan(X).any(1), ~np.isnan(X).any(0)
    assert_allclose(
        clone(model).set_params(missing="drop_rows").fit(X).components_,
        clone(model).fit(X[rows]).components_,
        atol=1e-4,
    )
    found = clone(model).set_params(missing="drop_features").fit(X)
    assert_allclose(found.components_[..., columns], clone(model).fit(X[:, columns]).components_, atol=1e-4)
    assert np.isfinite(found.transform(X)).all()
    with pytest.raises(ValueError, match=r"missing value \(NaN\) at row \d+, column [27]"):
        clone(model).set_params(missing="raise").fit(X)


def test_every_spelling_of_a_gap():
    X = linear(gaps=0.1).round()
    expected = sfa.PPCA(2).fit(X)
    masked = np.ma.masked_array(np.nan_to_num(X, nan=-999).astype(int), np.isnan(X))
    for data in (
        masked,
        da.from_array(masked, (100, 5), asarray=False),
        pd.DataFrame(X).astype("Int64"),
        pd.DataFrame(X).astype("Float64").astype(object),
    ):
        assert_allclose(sfa.PPCA(2).fit(data).components_, expected.components_)
        assert_allclose(expected.impute(data), expected.impute(X))


@pytest.mark.parametrize(
    "model",
    [sfa.FactorAnalysis(3), sfa.FactorAnalysis(3, solver="em"), sfa.MixtureOfFactorAnalyzers(2, 2)],
    ids=repr,
)
@pytest.mark.parametrize("gaps", [0, 0.1])
def test_a_constant_feature_is_left_out_and_restored(model, gaps, small_blocks):
    X = linear(200, 20, gaps=gaps)
    wider = np.c_[X, hide(np.full(200, 0.1), gaps)]
    found = clone(model).set_params(standardize=True).fit(wider)
    assert found.scale_[-1] == 1
    assert found.score(wider) == pytest.approx(clone(model).fit(X).score(X), abs=1e-5)
    assert (found.reconstruct(wider)[:, -1] == 0.1).all()
    assert (found.impute(wider, return_std=True)[0][:, -1] == 0.1).all()


@pytest.mark.parametrize(
    ("model", "gaps"),
    [*((model, 0) for model in ALL), (sfa.PPCA(3), 0.2), (sfa.FactorAnalysis(3), 0.2)],
    ids=repr,
)
def test_integer_weights_equal_repeated_rows(model, gaps, small_blocks):
    X, weights = linear(300, 20, gaps=gaps), np.random.default_rng(0).integers(0, 4, 300)
    repeated = X.repeat(weights, axis=0)
    X[weights == 0, 0] = np.inf
    model = clone(model).set_params(standardize=True)
    found, expected = (
        clone(model).fit(da.from_array(X, (64, 20)), sample_weight=da.from_array(weights, 90)),
        model.fit(repeated),
    )
    assert found.n_samples_ == len(repeated)
    for name in (
        "components_",
        "scale_",
        "explained_variance_",
        "noise_variance_",
        "log_likelihood_",
        "chi_square_",
    ):
        assert_allclose(getattr(found, name, 0), getattr(expected, name, 0), atol=2e-5)
    if hasattr(model, "bic"):
        assert found.bic(X, sample_weight=weights) == pytest.approx(expected.bic(repeated))


@pytest.mark.parametrize("model", [sfa.PCA(3), sfa.PCA(3, solver="krylov"), sfa.PPCA(3), sfa.ICA(3)], ids=repr)
def test_feature_weights_scale_and_mask(model):
    X, weights = linear(), np.r_[0, np.linspace(1, 3, 11)]
    expected = clone(model).fit((X * weights)[:, 1:])
    X[3, 0] = np.nan
    found = clone(model).set_params(feature_weights=weights).fit(X)
    assert_allclose(found.components_[:, 1:], expected.components_, atol=1e-5)
    assert_allclose(found.reconstruct(X)[:, 1:] * weights[1:], expected.reconstruct((X * weights)[:, 1:]), atol=1e-4)
    assert np.isnan(found.mean_[0])


@pytest.mark.parametrize("model", LINEAR, ids=repr)
def test_batches_of_any_length_equal_one_fit(model, tmp_path):
    X = linear(300, 20)
    X[:, 4], X[0] = np.nan, np.nan
    model = clone(model).set_params(standardize=True)
    expected = clone(model).fit(X)
    with pytest.raises(NotFittedError):
        model.partial_fit(X[:1]).partial_fit(X[1:2]).transform(X)
    with pytest.warns() if isinstance(model, sfa.FactorAnalysis) else np.errstate():
        for batch in np.split(X[2:100], [1, 3, 4, 30]):
            model.partial_fit(batch)
    model.save(tmp_path / "model.zarr")
    for resumed in (sfa.load(tmp_path / "model.zarr"), clone(model).fit(X[:100])):
        assert_allclose(resumed.partial_fit(X[100:]).components_, expected.components_, atol=1e-6)
        assert resumed.n_samples_ == 299


def test_partial_fit_refuses_what_it_cannot_do_exactly():
    X = linear()
    with pytest.raises(ValueError, match="does not keep"):
        sfa.PPCA(2).fit(hide(X, 0.1)).partial_fit(X)
    model = sfa.PPCA(2).fit(X)
    before = model.components_.copy()
    with pytest.raises(ValueError, match="needs complete rows"):
        model.partial_fit(hide(X, 0.1))
    assert_array_equal(model.components_, before)
    assert model.partial_fit(X).n_samples_ == 1200


@pytest.mark.parametrize("seed", range(6))
def test_large_patches_of_gaps_do_not_trap_em(seed):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(3, 100))
    X = rng.normal(size=(300, 3)) @ loadings + 0.5 * rng.normal(size=(300, 100))
    cloudy = X.copy()
    for row in cloudy:
        row[(np.arange(75) + rng.integers(100)) % 100] = np.nan
    assert sfa.PPCA(3).fit(cloudy).log_likelihood_ > sfa.PPCA(3).fit(X).score(cloudy)


@pytest.mark.parametrize("size", [3e5, 1e6, 2e6])
def test_one_gap_changes_little_beside_a_huge_column(size):
    X = linear(300, 40) * np.r_[size, np.ones(39)]
    expected = sfa.PPCA(3).fit(X).noise_variance_
    assert sfa.PPCA(3, solver="em").fit(X).noise_variance_ == pytest.approx(expected, rel=1e-2)
    X[0, 5] = np.nan
    assert sfa.PPCA(3).fit(X).noise_variance_ == pytest.approx(expected, rel=1e-2)


def test_what_gaps_hide_is_warned_of():
    X = linear(200, 8, noise=0)
    X[0, 0] = np.nan
    with pytest.warns(UserWarning, match="rank is at most 5"):
        sfa.PPCA(5).fit(X)
    X = linear()
    X[1:, 0] = np.nan
    with pytest.warns(UserWarning, match="such as x0, are observed only once"):
        sfa.FactorAnalysis(3).fit(X)


def test_weights_do_not_fool_a_rule_on_wide_data():
    X = linear(20, 60, noise=0.2)
    assert sfa.PCA("minka").fit(X, sample_weight=np.full(20, 2)).n_components_ == 3


def test_partial_fit_keeps_a_rotation():
    X = linear()
    grown = sfa.PPCA(3).fit(X[:300]).rotate("varimax").partial_fit(X[300:])
    assert_allclose(grown.components_, sfa.PPCA(3).fit(X).rotate("varimax").components_, atol=1e-6)
