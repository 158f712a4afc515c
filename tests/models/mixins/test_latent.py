import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa
from scalable_fa.models.results.quantities import rearranged
from tests.planted import hide, linear

X = linear(500, 15)


@pytest.mark.parametrize("method", ["varimax", "quartimax", "promax", "oblimin"])
@pytest.mark.parametrize("model", [sfa.PCA(3), sfa.PPCA(3), sfa.FactorAnalysis(3)], ids=repr)
def test_rotation_moves_scores_and_nothing_else(model, method):
    model = clone(model).fit(X)
    rotated, gappy = model.rotate(method), hide(X, 0.1)
    turn = rotated.rotation_matrix_
    assert_allclose(model.loadings() @ turn, rotated.loadings(), atol=1e-10)
    by_loadings = isinstance(model, sfa.FactorAnalysis)
    sizes = (rotated.loadings() ** 2).sum() if by_loadings else rotated.explained_variance_ratio_
    assert (np.diff(sizes) < 0).all()
    assert_allclose(rotated.prior_covariance_.diagonal(), 1)
    assert np.allclose(rotated.prior_covariance_, np.eye(3)) == (method in ("varimax", "quartimax"))
    assert_allclose(rotated.score_samples(gappy), model.score_samples(gappy))
    assert_allclose(rotated.reconstruct(gappy), model.reconstruct(gappy), atol=1e-7)
    unit = model.transform(X) / np.sqrt(getattr(model, "explained_variance_", 1))
    assert_allclose(rotated.transform(X) @ turn.T, unit, atol=1e-9)
    assert rotated.explained_variance_ratio_.sum() == pytest.approx(model.explained_variance_ratio_.sum())
    assert_allclose(model.rotate("promax").rotate(method).components_, rotated.components_, atol=1e-6)
    assert not hasattr(model, "rotation_matrix_")


@pytest.mark.parametrize("kind", [sfa.PPCA, sfa.FactorAnalysis])
def test_a_general_prior(kind):
    model, mean, covariance = kind(2).fit(X), np.array([1.0, -2.0]), np.array([[2, 0.5], [0.5, 1]])
    changed = model.with_prior(mean, covariance)
    assert_allclose(changed.get_covariance(), model.get_covariance())
    assert_allclose(changed.reconstruct(hide(X, 0.1)), model.reconstruct(hide(X, 0.1)))
    weighted = changed.components_ / changed.noise_variance_
    posterior = np.linalg.inv(np.linalg.inv(covariance) + weighted @ changed.components_.T)
    assert_allclose(changed.posterior_covariance_, posterior)
    assert_allclose(changed.transform(X), mean + (X - model.mean_) @ weighted.T @ posterior)
    assert_allclose(changed.with_prior(np.zeros(2), np.eye(2)).components_, model.components_)
    for bad in ([[1, 2], [2, 1]], [[1, 0.5], [0, 1]], np.eye(3)):
        with pytest.raises(ValueError, match="prior"):
            model.with_prior(mean, bad)


@pytest.mark.parametrize(
    "model", [sfa.PCA(3), sfa.PPCA(3), sfa.FactorAnalysis(3, rotation="promax"), sfa.ICA(3)], ids=repr
)
def test_align_to(model):
    model = clone(model).fit(X)
    reference = clone(model).fit(X)
    vars(reference).update(rearranged(reference._fitted_attributes(), np.array([2, 0, 1]), np.array([-1.0, 1, -1])))
    aligned = model.align_to(reference)
    assert_allclose(aligned.transform(X), model.transform(X)[:, [2, 0, 1]] * [-1, 1, -1], atol=1e-9)
    assert_allclose(aligned.reconstruct(X), model.reconstruct(X))
    assert_allclose(aligned.congruence_, 1)
    assert np.isnan(model.align_to(sfa.PCA(2).fit(X)).congruence_).tolist() == [False, False, True]


@pytest.mark.parametrize(
    "model",
    [sfa.PCA(3, standardize=True), sfa.PCA(3, feature_weights=np.arange(1, 16)), sfa.ICA(3)],
    ids=repr,
)
def test_patterns_are_regressions_and_correlations(model):
    scores = model.fit_transform(X)
    assert_allclose(model.patterns("correlation"), np.corrcoef(scores.T, X.T)[:3, 3:], atol=1e-9)
    assert_allclose(
        model.patterns("regression"),
        np.linalg.lstsq(scores / scores.std(0, ddof=1), X - X.mean(0))[0],
        rtol=2e-3,
    )
