import numpy as np
import pytest
from numpy.testing import assert_allclose

from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.solvers.spectrum.krylov import Krylov, orthonormal

WIDTH = 200
AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]
SPECTRA = {
    "falling": 1 / np.arange(1, WIDTH + 1),
    "flat": np.linspace(2, 1, WIDTH),
    "repeated": np.r_[5, 5, 5, np.linspace(1, 0.1, WIDTH - 3)],
    "low rank": np.r_[3, 2, 1, np.zeros(WIDTH - 3)],
    "steep": np.r_[1, 1e-3, 1e-6, np.linspace(1e-7, 1e-8, WIDTH - 3)],
}


class Covariance:
    """A matrix with the eigenvectors `AXES`, which records whether each product was in float32."""

    def __init__(self, spectrum):
        self.matrix = AXES.T * SPECTRA[spectrum] @ AXES
        self.products = []

    def __call__(self, block, single):
        self.products.append(single)
        dtype = np.float32 if single else np.float64
        return (block.astype(dtype) @ self.matrix.astype(dtype)).astype(np.float64)


def start():
    return np.random.default_rng(1).normal(size=(6, WIDTH))


def assert_leading_pairs(search, spectrum, tolerance=1e-6):
    vectors = search.vectors(3)
    assert search.converged
    assert_allclose(search.values[:3], SPECTRA[spectrum][:3], rtol=tolerance)
    assert_allclose(vectors @ vectors.T, np.eye(3), atol=1e-10)
    assert_allclose(vectors.T @ vectors, AXES[:3].T @ AXES[:3], atol=tolerance)
    assert_allclose(vectors @ Covariance(spectrum).matrix, search.values[:3, None] * vectors, atol=tolerance)


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_planted_eigenpairs_are_found_with_one_product_an_iteration(spectrum):
    covariance = Covariance(spectrum)
    search = Krylov(covariance, 3, 1e-9).run(start, False, 200)
    assert_leading_pairs(search, spectrum)
    assert covariance.products == [False] * search.iterations


def test_restarts_bound_the_basis_and_keep_the_pace():
    search = Krylov(Covariance("flat"), 3, 1e-9).run(start, False, 200)
    assert 16 < search.iterations < 60
    assert len(search.values) <= 16 * len(start())


def test_power_steps_keep_one_block_and_take_longer():
    power = Krylov(Covariance("falling"), 3, 1e-9, power=True).run(start, False, 200)
    assert_leading_pairs(power, "falling")
    assert len(power.values) == len(start())
    assert power.iterations > 2 * Krylov(Covariance("falling"), 3, 1e-9).run(start, False, 200).iterations


def test_float32_is_kept_where_it_is_enough():
    covariance = Covariance("low rank")
    assert_leading_pairs(Krylov(covariance, 3, 1e-5).run(start, True, 200), "low rank", 1e-5)
    assert all(covariance.products)


@pytest.mark.parametrize(("spectrum", "tol", "in_float32"), [("steep", 1e-6, 2), ("falling", 1e-10, 0)])
def test_float32_is_given_up_for_a_wide_spectrum_or_a_fine_tolerance(spectrum, tol, in_float32):
    covariance = Covariance(spectrum)
    assert_leading_pairs(Krylov(covariance, 3, tol).run(start, True, 200), spectrum, 1e-6)
    assert sum(covariance.products) == in_float32
    assert not covariance.products[-1]


def test_a_block_may_be_narrower_than_the_count():
    search = Krylov(Covariance("falling"), 10, 1e-9).run(start, False, 200)
    assert_allclose(search.values[:10], SPECTRA["falling"][:10], rtol=1e-10)
    assert len(Krylov(Covariance("falling"), 10, 1e-9).run(start, False, 1).vectors(10)) == 10


def test_a_search_cut_short_goes_on_from_its_checkpoint(tmp_path):
    covariance = Covariance("falling")
    krylov = Krylov(covariance, 3, 1e-9)
    short = krylov.run(start, False, 3, Checkpoint(tmp_path))
    assert (short.iterations, short.converged) == (3, False)
    resumed = krylov.run(lambda: pytest.fail("It started again."), False, 200, Checkpoint(tmp_path))
    assert_leading_pairs(resumed, "falling")
    assert len(covariance.products) == resumed.iterations


def test_orthonormal_keeps_small_new_directions_and_stays_outside_the_basis():
    block = np.array([1e-5 * AXES[2] + AXES[3], 1e-12 * AXES[3], AXES[4], 2 * AXES[4], 0 * AXES[0]])
    found = orthonormal(block, [AXES[:2]])
    assert_allclose(found @ found.T, np.eye(len(found)), atol=1e-12)
    assert_allclose(found @ AXES[:2].T, 0, atol=1e-14)
    assert_allclose(AXES[2:5] @ found.T @ found, AXES[2:5], atol=1e-9)
