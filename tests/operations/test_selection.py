import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import scalable_fa as sfa
from scalable_fa.operations.validation import Errors
from tests.planted import clustered, counted, hide, linear

X = linear(1500, 15)


@pytest.mark.parametrize("criterion", ["bic", "aic", "cv"])
@pytest.mark.parametrize("kind", [sfa.PCA, sfa.PPCA, sfa.FactorAnalysis])
def test_a_whole_grid_costs_one_pass(kind, criterion):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1500, 3)) @ rng.normal(size=(3, 15)) + rng.normal(size=(1500, 15))
    array, reads = counted(values, (400, 15))
    found = sfa.select(kind(), array, criterion, n_components=range(1, 6))
    assert (found.best.n_components_, found.best.n_passes_, reads()) == (3, 1, 1)
    assert found.table.n_components.tolist() == [1, 2, 3, 4, 5]
    assert found.table.bic[2] == pytest.approx(kind(3).fit(values).bic(values))


def test_folds_from_summaries_equal_folds_by_refitting():
    weights = np.arange(1500) % 3
    quick = sfa.select(sfa.PPCA(), X, "cv", sample_weight=weights, n_components=[1, 3])
    slow = sfa.select(
        sfa.PPCA(),
        counted(X, (400, 15))[0],
        "cv",
        sample_weight=weights,
        n_components=[1, 3],
        solver=["closed_form"],
    )
    assert_allclose(quick.table.cv, slow.table.cv)
    assert (quick.table.cv < quick.table.log_likelihood).all()


def test_gaps_and_mixtures():
    assert sfa.select(sfa.FactorAnalysis(tol=1e-5), hide(X, 0.1), n_components=[2, 3, 4]).best.n_components_ == 3
    values = clustered(900, 10, 3, 2, spread=2)[0]
    mixture = sfa.MixtureOfFactorAnalyzers(n_components=2, n_init=2, tol=1e-4)
    assert sfa.select(mixture, values, n_clusters=range(1, 6)).best.n_clusters == 3
    assert sfa.select(mixture, values, "cv", folds=2, n_clusters=[1, 3]).best.n_clusters == 3


def test_refusals():
    with pytest.raises(TypeError, match="no likelihood"):
        sfa.select(sfa.ICA(), X, n_components=[1])
    with pytest.raises(ValueError, match="'bic', 'aic', 'cv'"):
        sfa.select(sfa.PCA(), X, "mdl", n_components=[1])
    with pytest.raises(ValueError, match="values to choose"):
        sfa.select(sfa.PCA(), X)
    with pytest.raises(ValueError, match="different rows"):
        sfa.select(sfa.PPCA(2), hide(X, 0.02), missing=["marginalize", "drop_rows"])


def test_a_saturated_model_does_not_win_on_wide_data():
    assert sfa.select(sfa.PPCA(), linear(30, 100), n_components=range(1, 30)).best.n_components_ == 3


def test_the_best_model_is_calibrated_though_an_outage_fills_a_fold():
    X = lfilter([0.6], [1, -0.8], np.random.default_rng(0).normal(size=(400, 6)), axis=0)
    X[:100] = np.nan
    best = sfa.select(sfa.PPCA(), X, "cv", folds=4, n_components=[1]).best
    assert best.n_effective_ < 200
    assert best.monitor(X[100:]).alarm.mean() < 0.04


def test_a_clear_choice_by_imputing_tries_the_other_folds_on_the_best_alone(monkeypatch):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(60, 2)) @ generator.normal(size=(2, 250)) + 0.3 * generator.normal(size=(60, 250))
    sizes = []
    errors_of = Errors.of
    monkeypatch.setattr(Errors, "of", lambda model, *rest: sizes.append(model.n_components) or errors_of(model, *rest))
    best = sfa.select(sfa.PPCA(), hide(values, 0.4), "impute", n_components=[1, 2, 3]).best
    assert sizes == [1, 2, 3, 2, 2, 2, 2]
    assert best.n_components_ == 2
    assert best.deviation_scale_ == pytest.approx(1, abs=0.1)


def test_selection_by_imputing_is_not_misled_by_poor_optima_where_sensors_come_and_go():
    generator = np.random.default_rng(1)
    values = generator.normal(size=(150, 4)) @ generator.normal(size=(4, 40)) + 0.3 * generator.normal(size=(150, 40))
    values[abs(np.arange(150)[:, None] / 150 - generator.uniform(-0.1, 1.1, 40)) > 0.27] = np.nan
    assert sfa.select(sfa.PPCA(), values, "impute", n_components=[3, 4, 5]).best.n_components_ == 4
