"""Masked features count before a route is chosen, and every route gives the answer of the subset."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import scalable_fa as sfa

ROWS, WIDTH = 900, 9000
KEEP = np.arange(WIDTH) % 150 == 7


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    values = scipy.sparse.random_array((ROWS, WIDTH), density=0.01, rng=rng, dtype="f4").toarray()
    signal = rng.laplace(size=(ROWS, 3)) @ rng.normal(size=(3, KEEP.sum()))
    values[:, KEEP] = np.maximum(signal + rng.normal(size=signal.shape) - np.linspace(-3, 3, KEEP.sum()), 0)
    values[::9, 0] = 3e38  # a masked feature may hold anything
    values[::7, 1] = np.nan
    return values


FORMS = {"dense": np.asarray, "sparse": scipy.sparse.csr_array, "chunked": lambda X: da.from_array(X, (250, -1))}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model", [sfa.PCA, sfa.PPCA, sfa.FactorAnalysis])
def test_a_mask_gives_the_route_and_the_answer_of_the_subset(counts, form, model):
    data = FORMS[form](counts)
    weights = np.arange(ROWS) % 3
    masked = model(3, feature_weights=KEEP).fit(data, sample_weight=weights)
    subset = model(3).fit(counts[:, KEEP], sample_weight=weights)
    assert (masked.solver_, masked.n_passes_) == (subset.solver_, 1)
    assert sfa.plan(masked, data).solver == subset.solver_
    assert_allclose(masked.components_[:, KEEP], subset.components_, atol=1e-7)
    assert np.isnan(masked.components_[:, ~KEEP]).all()
    assert_allclose(masked.transform(data), subset.transform(counts[:, KEEP]), atol=1e-3)


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("solver", ["auto", "krylov", "gram"])
def test_every_solver_leaves_masked_features_out(counts, form, solver, compiled):
    found = sfa.PCA(3, feature_weights=KEEP, solver=solver).fit(FORMS[form](counts))
    kept = counts[:, KEEP].astype(float)
    assert_allclose(found.singular_values_, np.linalg.svdvals(kept - kept.mean(axis=0))[:3], rtol=1e-9)


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("missing", ["marginalize", "mean", "drop_rows", "drop_features"])
def test_gaps_among_the_unmasked_features(counts, form, missing):
    values = counts.copy()
    values[::11, [157, 3007]] = np.nan
    masked = sfa.PCA(3, feature_weights=KEEP, missing=missing).fit(FORMS[form](values))
    subset = sfa.PCA(3, missing=missing).fit(values[:, KEEP])
    assert_allclose(masked.explained_variance_, subset.explained_variance_, rtol=1e-5)


def test_errors_give_the_column_of_the_input(counts):
    values = counts.copy()
    values[5, 307] = np.inf
    with pytest.raises(ValueError, match="infinity at row 5, column 307"):
        sfa.PCA(3, feature_weights=KEEP).fit(values)


def test_such_a_fit_is_saved_and_resumed(counts, tmp_path):
    np.save(tmp_path / "x.npy", counts)
    model, again = (
        sfa.FactorAnalysis(3, feature_weights=KEEP).fit(tmp_path / "x.npy", checkpoint=tmp_path / "state")
        for _ in range(2)
    )
    assert (again.solver_, again.n_passes_) == ("profile", 0)
    again.save(tmp_path / "model")
    assert_allclose(sfa.load(tmp_path / "model").score(counts), model.score(counts))
