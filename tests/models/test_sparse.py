import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa
from scalable_fa.algebra.rows.compact import Compact
from scalable_fa.solvers.plan.spread import Spread
from tests.planted import dense_pca


def counts(rows=900, width=70, seed=0):
    """Columns from nearly empty to full, one that is empty, and one whose mean dwarfs its deviation."""
    rng = np.random.default_rng(seed)
    rates = np.exp(rng.laplace(0, 0.5, (rows, 3)) @ rng.normal(0, 0.6, (3, width)) + np.linspace(-5, 0, width))
    values = np.log1p(rng.poisson(rates))
    values[:, 4] = 0
    values[:, 9] = 1e7 + rng.normal(size=rows)
    return values


DENSE = counts()
MODELS = [
    sfa.PCA(3),
    sfa.PCA(3, solver="krylov", standardize=True, tol=1e-9),
    sfa.PCA(3, solver="krylov", center=False, feature_weights=np.arange(70) % 3, tol=1e-9),
    sfa.PPCA(3, solver="em"),
    sfa.FactorAnalysis(2),
    sfa.FactorAnalysis(2, solver="em"),
    sfa.ICA(2),
]


@pytest.mark.parametrize("weights", [None, np.arange(900) % 3])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: repr(model)[:40])
def test_sparse_rows_give_the_dense_answer_and_stay_sparse(model, weights, monkeypatch):
    expected = clone(model).fit(DENSE, sample_weight=weights)
    scores = expected.transform(DENSE)
    whole = Compact.whole

    def only_the_sample(rows):
        assert Spread(3 / len(DENSE)).chooses(rows.index).all(), "Rows beyond the sample were made dense."
        return whole(rows)

    monkeypatch.setattr("scalable_fa.solvers.plan.spread.sample_rows", lambda width: 3)
    monkeypatch.setattr(Compact, "whole", only_the_sample)
    sparse = scipy.sparse.csr_array(DENSE)
    lazy = da.from_array(DENSE, (200, 30)).map_blocks(scipy.sparse.csr_matrix)
    for data in (sparse, sparse.tocsc(), lazy):
        found = clone(model).fit(data, sample_weight=weights)
        assert_allclose(found.components_, expected.components_, atol=1e-5)
        assert_allclose(found.transform(data), scores, atol=1e-4)


def test_an_h5ad_file_is_read_once(tmp_path):
    anndata = pytest.importorskip("anndata")
    anndata.AnnData(scipy.sparse.csr_matrix(DENSE)).write_h5ad(tmp_path / "cells.h5ad")
    for solver in ("krylov", "gram", "covariance"):
        model = sfa.PCA(3, solver=solver).fit(tmp_path / "cells.h5ad")
        assert_allclose(model.explained_variance_, dense_pca(DENSE, 3)[0], rtol=1e-8)
        assert model.n_passes_ == 1


@pytest.mark.parametrize("model", [sfa.PCA(2), sfa.FactorAnalysis(2, max_iter=5, tol=1), sfa.ICA(2)], ids=repr)
def test_memory_follows_the_stored_entries(model):
    """As a dense matrix this would take 8 GB."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(50_000), 6)
    columns = np.where(rng.random(len(rows)) < 0.5, rows % 3, rng.integers(3, 20_000, len(rows)))
    sparse = scipy.sparse.csr_array((rng.exponential(size=len(rows)), (rows, columns)), (50_000, 20_000))
    tracemalloc.start()
    try:
        assert np.isfinite(model.fit_transform(sparse)).all()
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_repeated_entries_gaps_and_fills_are_seen():
    sparse = scipy.sparse.csr_array(DENSE)
    halves = scipy.sparse.csr_array((np.repeat(sparse.data / 2, 2), np.repeat(sparse.indices, 2), 2 * sparse.indptr))
    assert_allclose(sfa.PCA(3).fit(halves).explained_variance_, dense_pca(DENSE, 3)[0], rtol=1e-8)
    assert halves.nnz == 2 * sparse.nnz
    values = DENSE.copy()
    values[::50, 0] = np.nan
    expected = sfa.PPCA(2).fit(values).components_
    assert_allclose(sfa.PPCA(2).fit(scipy.sparse.csr_array(values)).components_, expected, atol=1e-6)
    with pytest.raises(sfa.DoubtError, match="-9999 looks like a fill"):
        sfa.PCA(2).fit(scipy.sparse.csr_array(np.nan_to_num(values, nan=-9999)))
