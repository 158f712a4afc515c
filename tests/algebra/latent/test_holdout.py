"""Holding rows out without a pass, against true refits; and the tails that are fitted to held-out rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.algebra.latent.holdout import Holdout
from scalable_fa.algebra.latent.tails import Tail, chi_square_at, surprise_of
from scalable_fa.algebra.rows.panel import Rows


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("kind", [sfa.PPCA, sfa.FactorAnalysis])
def test_a_fold_s_model_is_close_to_the_fit_without_its_rows(kind, step):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 30)) + rng.normal(size=(300, 30))
    whole = kind(2).fit(rows)
    sample = Rows((rows - whole.mean_)[::step], None, np.ones(300 // step))
    fold = next(Holdout(whole._factors(), sample, 300, np.full(30, 300.0), kind is sfa.PPCA).folds())
    refit = kind(2).fit(np.delete(rows, step * np.arange(len(fold.rows)), axis=0))
    loadings = fold.factors.loadings[0]
    error = loadings @ loadings.T + np.diag(fold.factors.noise[0]) - refit.get_covariance()
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(whole.get_covariance() - refit.get_covariance())
    assert_allclose(whole.mean_ + fold.factors.means[0], refit.mean_, atol=0.01)


def test_a_tail_is_fitted_only_where_the_chi_square_fails():
    rng = np.random.default_rng(0)
    assert not Tail.of(rng.exponential(size=2000), np.ones(2000)).is_fitted
    tail = Tail.of(3 * rng.pareto(3, size=20000), np.ones(20000))
    assert tail.p_value(np.array([27.0])) == pytest.approx(1e-3, rel=0.4)


@pytest.mark.parametrize("tail", [Tail(), Tail(rows=20), Tail(2, 0.1, 1.5, 0.3, 500)])
@pytest.mark.parametrize("level", [0.7, 0.01, 1e-12])
def test_limits_invert_p_values(tail, level):
    dof = np.array([1, 7.5, 300])
    assert_allclose(tail.p_value(surprise_of(chi_square_at(tail.surprise_at(level), dof), dof)), level, rtol=1e-3)
