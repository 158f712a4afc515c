import numpy as np
import pytest
import scipy.sparse.linalg
from numpy.testing import assert_allclose, assert_array_equal

from scalable_fa.algebra import spectrum

WIDTH, COUNT = 480, 6
RANKS = np.arange(1.0, WIDTH + 1)
SPECTRA = {
    "falling": 1 / RANKS,
    "tiny": 1e-30 / RANKS,
    "flat": 2 - RANKS / WIDTH,
    "repeated": np.r_[9, 9, 9, 9, 1 / RANKS[4:]],
    "of low rank": np.r_[3, 2, 1, 0 * RANKS[3:]],
    "zero": 0 * RANKS,
}


@pytest.fixture
def axes(monkeypatch):
    monkeypatch.setattr(spectrum, "SEARCH_FROM", WIDTH)
    return np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]


@pytest.mark.parametrize("name", SPECTRA)
def test_leading_eigenpairs_of_a_large_matrix(name, axes):
    matrix = axes * SPECTRA[name] @ axes.T
    before = matrix.copy()
    values, vectors = spectrum.leading_eigenpairs(matrix, COUNT)
    tolerance = 1e-13 * SPECTRA[name][0]
    assert_allclose(values, SPECTRA[name][:COUNT], rtol=0, atol=tolerance)
    assert_allclose(vectors @ matrix, values[:, None] * vectors, rtol=0, atol=tolerance)
    assert_allclose(vectors @ vectors.T, np.eye(COUNT), atol=1e-13)
    assert_array_equal(vectors, spectrum.leading_eigenpairs(matrix, COUNT)[1])
    assert_array_equal(matrix, before)


def test_an_eigenvalue_that_the_search_misses_is_noticed(axes, monkeypatch):
    values = SPECTRA["falling"]
    matrix = axes * values @ axes.T
    assert spectrum._searched_eigenpairs(matrix, COUNT)
    found = [6, 5, 4, 3, 1, 0]
    monkeypatch.setattr(scipy.sparse.linalg, "eigsh", lambda *_, **__: (values[found], axes[:, found]))
    assert_allclose(spectrum.leading_eigenpairs(matrix, COUNT)[0], values[:COUNT])
