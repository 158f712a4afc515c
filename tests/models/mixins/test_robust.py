"""Standard errors and the test of fit where the items are not normal, or the rows have memory."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.saturated import Normal
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.statistics import normality, scaled_test
from tests.models.mixins.test_assess import log_likelihood, survey

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mood(rows=600, missing=0.0):
    rng = np.random.default_rng(0)
    answers = np.digitize(0.85 * rng.normal(size=(rows, 1)) + 0.53 * rng.normal(size=(rows, 6)), [0.9, 1.5, 2.1])
    return np.where(rng.random(answers.shape) < missing, np.nan, answers)


@pytest.mark.parametrize(("name", "tolerance"), [("ability", 1e-3), ("msq", 0.03)])
def test_lavaan_s_robust_errors_and_test(shared, name, tolerance):
    reference = json.loads((shared / "fa/ordinal/reference.json").read_text())[name]
    wanted = reference["lavaan_mlr"]
    items = pd.read_csv(shared / f"fa/ordinal/{name}.csv.gz")[reference["items"]].dropna()
    items = items.sample(frac=1, random_state=0)  # lavaan takes no account of their order
    model = sfa.FactorAnalysis(reference["k"], rotation="oblimin", normalize_rotation=False).fit(items)
    errors = model.standard_errors(items).loadings.values.T
    order = np.abs(np.reshape(wanted["est"], errors.shape) @ model.loadings().values).argmax(axis=1)
    assert_allclose(errors[order].ravel(), wanted["se"], rtol=tolerance)
    fit = model.fit_indices(items)
    assert_allclose([fit.chi_square_scaled, fit.rmsea_robust], [wanted["chisq.scaled"], wanted["rmsea.robust"]], 1e-4)


@pytest.mark.parametrize("missing", [0, 0.2])
def test_the_sums_are_the_derivatives_of_the_likelihood(missing):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((12, 4)) < missing, np.nan, rng.exponential(size=(12, 4)))
    weights = rng.random(12)
    model = Factors(np.ones(1), rng.normal(size=(1, 4)), rng.normal(size=(1, 4, 2)), 1 + rng.random((1, 4)))
    normal = Normal(rng.normal(size=4), np.cov(rng.normal(size=(4, 30))))
    scaling = Scaling(np.arange(4), np.arange(4), np.zeros(4), np.ones(4), "marginalize")
    panel = Panel(values, np.arange(12), weights)
    _, own_scatter, products, scatter = scaled_test.correction_sums(model, normal, scaling, False, panel).terms

    def of_factors(step, weights):
        loadings = model.loadings[0] + step[:8].reshape(4, 2)
        covariance = loadings @ loadings.T + np.diag(model.noise[0] + step[8:12])
        return log_likelihood(values, model.means[0] + step[12:], covariance, weights)

    def unrestricted(step, weights):
        change = np.zeros((4, 4))
        change[np.tril_indices(4)] = step[:10]
        return log_likelihood(
            values, normal.mean + step[10:], normal.covariance + change + np.tril(change, -1).T, weights
        )

    for likelihood, found in ((of_factors, own_scatter), (unrestricted, scatter)):
        step = 1e-5 * rng.normal(size=len(found))
        slopes = np.array([likelihood(step, one) - likelihood(-step, one) for one in np.diag(weights)]) / 2
        assert_allclose(step @ found @ step, slopes @ slopes, rtol=1e-5)
    curvature = 2 * unrestricted(0 * step, weights) - unrestricted(step, weights) - unrestricted(-step, weights)
    assert_allclose(step @ scaled_test._information(products, 4) @ step, curvature, rtol=1e-3)


def robust_results(model, X, weights=None):
    fit = model.fit_indices(X, weights)
    return np.r_[model.standard_errors(X, weights).loadings.values.ravel(), fit.chi_square_scaled, fit.p_value]


@pytest.mark.parametrize("missing", [0, 0.1])
def test_counts_are_repeated_rows_and_other_weights_have_no_scale(missing, small_blocks):
    X = mood(300, missing)
    rng = np.random.default_rng(1)
    counts = rng.integers(0, 3, 300)
    repeated = rng.permutation(X.repeat(counts, axis=0))
    expected = robust_results(sfa.FactorAnalysis(1).fit(repeated), repeated)
    assert_allclose(robust_results(sfa.FactorAnalysis(1).fit(X, sample_weight=counts), X, counts), expected, rtol=1e-3)
    expected = robust_results(sfa.FactorAnalysis(1, weighting="sampling").fit(X, sample_weight=counts), X, counts)
    weights = counts / 7
    assert_allclose(
        robust_results(sfa.FactorAnalysis(1).fit(X, sample_weight=weights), X, weights), expected, rtol=1e-3
    )


def test_normal_items_keep_normal_theory():
    data = survey()
    model = sfa.FactorAnalysis(2).fit(data)
    assert not model.non_normal_
    assert_allclose(model.standard_errors(data).loadings, model.standard_errors(robust=False).loadings, rtol=1e-6)
    assert "chi_square_scaled" not in model.fit_indices(data)
    assert_allclose(model.fit_indices(data, robust=True).chi_square_scaled, model.fit_indices().chi_square, rtol=0.1)
    with pytest.raises(ValueError, match="robust must be one of"):
        model.standard_errors(robust="yes")


def test_without_the_rows_nothing_is_shown_that_needs_them(tmp_path):
    X = mood()
    sfa.FactorAnalysis(1).fit(X).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model")
    with pytest.raises(ValueError, match=r"not normal.*Pass the training data"):
        model.standard_errors()
    assert model.fit_indices()[["p_value", "rmsea_lower", "rmsea_upper"]].isna().all()
    assert ", p " not in model.summary()
    assert "scaled chi-square" in model.summary(X)
    assert "with robust standard errors" in model.summary(X, standard_errors=True)
    assert (model.standard_errors(X).loadings / model.standard_errors(robust=False).loadings).mean() > 1.5


@pytest.mark.parametrize("robust", [False, True])
def test_memory_widens_the_errors_and_leaves_no_p_value(robust):
    X = scipy.signal.lfilter([1], [1, -0.8], survey(2000) - 10, axis=0)
    shuffled = np.random.default_rng(0).permutation(X)
    model = sfa.FactorAnalysis(2).fit(X)
    independent = sfa.FactorAnalysis(2).fit(shuffled).standard_errors(shuffled, robust=robust)
    ratio = model.standard_errors(X, robust=robust).loadings / independent.loadings
    assert_allclose(ratio, np.sqrt(1.64 / 0.36), rtol=0.15)
    assert np.isnan(model.fit_indices(X, robust=robust).p_value)
    assert ", p " not in model.summary(X, robust=robust)


def test_mildly_heavy_tails_show_in_the_features_together():
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(40, 200, 12)) + rng.normal(size=(40, 200, 1))
    heavy = normal / np.sqrt(rng.chisquare(8, (40, 200, 1)))
    assert np.mean([normality.sample_is_not_normal(values, 1) for values in normal]) < 0.05
    assert np.mean([normality.sample_is_not_normal(values, 1) for values in heavy]) > 0.9


def test_the_deviates_are_scipy_s():
    values = np.random.default_rng(0).gamma(8, size=(80, 5))
    skewness = normality._skewness_deviate(scipy.stats.skew(values), 80)
    kurtosis = normality._kurtosis_deviate(scipy.stats.kurtosis(values, fisher=False), 80)
    assert_allclose([skewness, kurtosis], [scipy.stats.skewtest(values)[0], scipy.stats.kurtosistest(values)[0]])


def test_the_sums_of_squares_of_oblique_factors_add_up_to_the_communalities():
    model = sfa.FactorAnalysis(2, rotation="oblimin").fit(survey())
    line = next(line for line in model.summary().splitlines() if line.startswith("SS loadings"))
    assert_allclose(np.array(line.split()[-2:], float).sum(), (1 - model.uniqueness_).sum(), atol=0.002)
