"""Each model on real data that scikit-learn or Matplotlib ships, against published answers or other programs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special, stats
from sklearn import datasets, decomposition
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import scalable_fa as sfa


def standardized(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)


def covariance_of(model):
    return model.components_.T @ model.components_ + model.noise_variance_ * np.eye(model.n_features_in_)


def assert_equal_up_to_sign(found, expected, atol):
    """Of vectors in rows."""
    signs = np.sign(np.sum(found * expected, axis=1, keepdims=True))
    assert_allclose(found * signs, expected, atol=atol)


@pytest.fixture(scope="module")
def prices():
    """The logarithms of ten monthly share prices and indices from 1990, with gaps before a company was listed."""
    path = pytest.importorskip("matplotlib.cbook").get_sample_data("Stocks.csv", asfileobj=False)
    table = pd.read_csv(path, comment="#", index_col="Date", parse_dates=True)
    return np.log(table[table.index.day == 1].dropna(how="all"))


@pytest.fixture(scope="module")
def returns(prices):
    return 100 * prices.diff().to_numpy()[1:]


def test_pca_of_fishers_irises_has_the_published_variances():
    """As R's `prcomp(iris[1:4])` prints them, without and with scaling."""
    X = datasets.load_iris().data
    assert_allclose(np.sqrt(sfa.PCA().fit(X).explained_variance_), [2.0563, 0.4926, 0.2797, 0.1544], atol=5e-5)
    shares = sfa.PCA(standardize=True).fit(X).explained_variance_ratio_
    assert_allclose(shares, [0.7296, 0.2285, 0.0367, 0.0052], atol=5e-5)


@pytest.mark.parametrize("solver", ["auto", "gram", "krylov", "tsqr"])
def test_pca_of_digits_with_blank_pixels_is_scikit_learns(solver, small_blocks):
    X = datasets.load_digits().data[:300]
    ours, theirs = sfa.PCA(8, solver=solver).fit(X), decomposition.PCA(8, svd_solver="full").fit(X)
    assert_allclose(ours.explained_variance_, theirs.explained_variance_, rtol=1e-8)
    assert_equal_up_to_sign(ours.components_, theirs.components_, atol=1e-5)
    assert_allclose(ours.reconstruct(X), theirs.inverse_transform(theirs.transform(X)), atol=1e-4)


def test_ppca_of_returns_with_real_gaps_is_at_the_maximum_of_the_dense_likelihood(returns):
    seen = np.isfinite(returns)
    masks, kinds = np.unique(seen, axis=0, return_inverse=True)
    assert len(masks) > 3

    def loss(parameters):
        mean, loadings, noise = parameters[:10], parameters[10:30].reshape(2, 10), parameters[30]
        covariance = loadings.T @ loadings + noise * np.eye(10)
        normals = [stats.multivariate_normal(mean[mask], covariance[np.ix_(mask, mask)]) for mask in masks]
        return -sum(np.sum(normals[kind].logpdf(returns[kinds == kind][:, mask])) for kind, mask in enumerate(masks))

    model = sfa.PPCA(2, bayesian=False, tol=1e-10).fit(returns)
    fitted = np.r_[model.mean_, model.components_.ravel(), model.noise_variance_]
    assert model.score_samples(returns).sum() == pytest.approx(-loss(fitted), rel=1e-10)
    assert loss(fitted) - optimize.minimize(loss, fitted, options={"maxiter": 3}).fun < 1e-3

    covariance, first, mask = covariance_of(model), returns[0] - model.mean_, seen[0]
    expected = model.mean_ + covariance[:, mask] @ np.linalg.solve(covariance[np.ix_(mask, mask)], first[mask])
    assert_allclose(model.impute(returns)[0], expected, atol=1e-8)


def test_factor_analysis_of_wines_in_their_own_units_is_scikit_learns():
    """Their deviations run from 0.12 to 314, so scikit-learn gets them standardised."""
    X = datasets.load_wine().data
    ours = sfa.FactorAnalysis(3).fit(X)
    theirs = decomposition.FactorAnalysis(3, svd_method="lapack", tol=1e-9, max_iter=5000).fit(standardized(X))
    scales = X.std(axis=0)
    assert_allclose(covariance_of(ours) / np.outer(scales, scales), theirs.get_covariance(), atol=1e-4)
    assert ours.score(X) + np.log(scales).sum() == pytest.approx(theirs.score(standardized(X)), abs=1e-7)
    assert_equal_up_to_sign(ours.transform(X).T, theirs.transform(standardized(X)).T, atol=5e-3)


def test_a_dynamic_factor_of_returns_has_the_likelihood_and_fills_of_one_dense_gaussian(prices):
    """Returns over a quarter overlap from month to month, and so have memory."""
    X = 100 * prices[["IBM", "AAPL", "MSFT", "XRX", "AMZN"]].diff(3).loc["1994":"2001"].to_numpy(copy=True)
    X[40] = np.nan
    model = sfa.FactorAnalysis(1, dynamics=1, bayesian=False).fit(X)

    memory = linalg.toeplitz(model.transition_.item() ** np.arange(len(X)))
    covariance = np.kron(memory, model.components_.T @ model.components_)
    covariance += np.diag(np.tile(model.noise_variance_, len(X)))
    centred = (X - model.mean_).ravel()
    seen = np.isfinite(centred)
    observed = covariance[np.ix_(seen, seen)]
    likelihood = stats.multivariate_normal(cov=observed).logpdf(centred[seen])
    filled = covariance[:, seen] @ np.linalg.solve(observed, centred[seen])

    assert np.nansum(model.score_samples(X)) == pytest.approx(likelihood, rel=1e-9)
    assert_allclose(model.impute(X), model.mean_ + filled.reshape(X.shape), atol=1e-7)
    assert likelihood > np.nansum(sfa.FactorAnalysis(1, bayesian=False).fit(X).score_samples(X)) + 5


def test_a_mixture_of_irises_with_full_planes_is_the_gaussian_mixture():
    """Three factors and isotropic noise give any covariance of four features. The optimum misplaces five flowers."""
    X, species = datasets.load_iris(return_X_y=True)
    ours = sfa.MixtureOfFactorAnalyzers(3, 3, noise="isotropic", init=species, tol=1e-10).fit(X)
    theirs = GaussianMixture(3, tol=1e-10, reg_covar=0, max_iter=1000, random_state=0).fit(X)
    assert ours.score(X) == pytest.approx(theirs.score(X), abs=1e-6)
    assert adjusted_rand_score(ours.predict(X), theirs.predict(X)) == 1
    assert len(X) - pd.crosstab(ours.predict(X), species).max().sum() == 5


def test_a_mixture_finds_the_cultivars_of_wines_with_the_dense_likelihood():
    X, cultivars = datasets.load_wine(return_X_y=True)
    model = sfa.MixtureOfFactorAnalyzers(3, 1, n_init=2).fit(X)
    normals = [
        stats.multivariate_normal(mean, loadings.T @ loadings + np.diag(noise))
        for mean, loadings, noise in zip(model.means_, model.components_, model.noise_variance_, strict=True)
    ]
    joint = np.log(model.weights_) + np.transpose([normal.logpdf(X) for normal in normals])
    assert_allclose(model.score_samples(X), special.logsumexp(joint, axis=1), rtol=1e-8)
    assert adjusted_rand_score(model.predict(X), cultivars) > 0.8


def test_ica_of_heavy_tailed_returns_is_fasticas(returns):
    X = returns[:, :4]
    ours = sfa.ICA(4, prior="laplace").fit(X).transform(X)
    theirs = decomposition.FastICA(4, tol=1e-10, max_iter=1000, random_state=0).fit_transform(X)
    assert np.abs(np.corrcoef(theirs.T, ours.T)[:4, 4:]).max(axis=1).min() > 0.9999


def test_mca_of_the_halves_of_digits_is_the_svd_of_their_cross_covariance():
    top, bottom = np.hsplit(datasets.load_digits().data, 2)
    left, values, right = np.linalg.svd(np.cov(top.T, bottom.T)[:32, 32:])
    model = sfa.MCA(4).fit(top, bottom)
    assert_allclose(model.singular_values_, values[:4], rtol=1e-10)
    assert_allclose(model.squared_covariance_fraction_, values[:4] ** 2 / np.sum(values**2), rtol=1e-10)
    for scores, half, vectors in zip(model.transform(top, bottom), (top, bottom), (left.T, right), strict=True):
        assert_equal_up_to_sign(scores.T, vectors[:4] @ (half - half.mean(axis=0)).T, atol=1e-8)


def test_cca_of_linneruds_fitness_club_has_the_published_correlations():
    """They are those of the example in the manual of SAS's CANCORR."""
    exercises, body = datasets.load_linnerud(return_X_y=True)
    model = sfa.CCA(3).fit(exercises, body)
    assert_allclose(model.correlations_, [0.795608, 0.200556, 0.072570], atol=5e-7)
    design = np.c_[np.ones(len(body)), exercises]
    assert_allclose(model.predict(exercises), design @ np.linalg.lstsq(design, body)[0], rtol=1e-9)
