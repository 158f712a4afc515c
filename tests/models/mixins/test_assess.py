"""Fit indices, standard errors, targets and summaries with gaps: against oracles, simulation and planted truth."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.statistics import fit_indices
from scalable_fa.algebra.statistics.information import observed_information

PATTERN = np.kron(np.eye(2), np.array([[0.8], [0.7], [0.6], [0.5]])) + 0.1
NAMES = list("abcdefgh")


def survey(rows=600, seed=0, missing=0.0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, 2)) @ [[1, 0.3], [0, 0.95]] @ PATTERN.T + 0.6 * rng.normal(size=(rows, 8))
    values = values * np.arange(1, 9) + 10
    return pd.DataFrame(np.where(rng.random(values.shape) < missing, np.nan, values), columns=NAMES)


def log_likelihood(values, mean, covariance, weights=1):
    seen = ~np.isnan(values)
    each = np.zeros(len(values))
    for pattern in np.unique(seen[seen.any(axis=1)], axis=0):
        rows = (seen == pattern).all(axis=1)
        normal = scipy.stats.multivariate_normal(mean[pattern], covariance[np.ix_(pattern, pattern)])
        each[rows] = normal.logpdf(values[rows][:, pattern])
    return (each * weights).sum()


@pytest.mark.parametrize("missing", [0.1, 0.55])
def test_a_summary_with_gaps_is_where_the_likelihood_is_greatest(missing, small_blocks):
    values = survey(300, missing=missing).to_numpy()[:, 2:6]
    weights = np.arange(300) % 3
    summary = sfa.summarize(values, weights)
    covariance = summary.covariance * (1 - 1 / summary.count)

    def moved(step):
        change = step[4:].reshape(4, 4)
        return log_likelihood(values, summary.mean + step[:4], covariance + change + change.T, weights)

    assert_allclose(scipy.optimize.approx_fprime(np.zeros(20), moved, 1e-6), 0, atol=1e-3)


def test_a_summary_with_gaps_says_that_it_is_an_estimate(tmp_path):
    summary = sfa.summarize(survey(missing=0.1).assign(constant=1.0, masked=np.nan))
    assert summary.adequacy().kmo_per_feature.isna().tolist() == [False] * 8 + [True] * 2
    with pytest.raises(ValueError, match="do not add up"):
        summary + summary
    with pytest.warns(UserWarning, match="as if they were complete"):
        sfa.FactorAnalysis(2).fit(summary).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model")
    assert np.isnan(model.p_value_)
    for assess in (model.fit_indices, model.standard_errors):
        with pytest.raises(ValueError, match="estimated from rows with gaps"):
            assess()


@pytest.mark.filterwarnings("ignore:.*had not converged")
@pytest.mark.parametrize(
    ("options", "gaps", "cause"),
    [
        ({"missing": "mean"}, 0.1, "filled with means"),
        ({"bayesian": True}, 0, "under a prior"),
        ({"max_iter": 1}, 0, "had not converged"),
    ],
)
def test_a_fit_that_is_not_of_maximum_likelihood_has_no_test(options, gaps, cause):
    data = survey(missing=gaps)
    model = sfa.FactorAnalysis(2, **options).fit(data)
    assert np.isnan(model.p_value_)
    assert cause in model.summary(data)
    for assess in (model.fit_indices, model.standard_errors):
        with pytest.raises(ValueError, match=cause):
            assess(data)


def test_covariances_that_gaps_leave_open_are_refused():
    data = survey(missing=0.05)
    apart = data.assign(a=data.a.where(data.index < 300), h=data.h.where(data.index >= 300))
    with pytest.raises(ValueError, match="'a', 'h', are never observed in the same row"):
        sfa.summarize(apart)
    with pytest.raises(ValueError, match=r"whole spectrum.*'a', 'h'.*integer"):
        sfa.FactorAnalysis("parallel").fit(apart)
    with pytest.raises(ValueError, match="total score"):
        sfa.summarize(data.assign(total=data.a + data.b))
    with pytest.raises(ValueError, match="total score"):
        sfa.summarize(data.dropna().assign(total=data.a + data.b)).adequacy()


@pytest.mark.filterwarnings("ignore:The data has missing values")
@pytest.mark.parametrize("rule", ["parallel", "bic", "minka"])
@pytest.mark.parametrize("kind", [sfa.PCA, sfa.PPCA, sfa.FactorAnalysis])
def test_rules_find_the_planted_size_through_heavy_gaps(kind, rule):
    rng = np.random.default_rng(1)
    values = np.tile(rng.normal(size=(1200, 3)), 4) + rng.normal(size=(1200, 12))
    values[rng.random(values.shape) < 0.4] = np.nan
    assert kind(rule).fit(values).n_components_ == 3


def test_the_test_with_gaps_is_twice_a_difference_of_likelihoods(small_blocks):
    data = survey(missing=0.15)
    model = sfa.FactorAnalysis(2, standardize=True).fit(data)
    summary = sfa.summarize(data)
    best = log_likelihood(data.to_numpy(), summary.mean, summary.covariance * (1 - 1 / summary.count))
    own = log_likelihood(data.to_numpy(), model.mean_, model.get_covariance())
    assert_allclose(model.fit_indices(data[NAMES[::-1]]).chi_square, 2 * (best - own), rtol=1e-6)


@pytest.mark.parametrize("method", ["fit_indices", "standard_errors", "residual_correlations"])
def test_only_the_training_data_is_taken(method):
    gappy = sfa.FactorAnalysis(2).fit(survey(missing=0.1))
    with pytest.raises(ValueError, match=r"had gaps.*Pass that as X"):
        getattr(gappy, method)()
    for model, other in [(gappy, survey(seed=1, missing=0.1)), (sfa.FactorAnalysis(2).fit(survey()), survey(seed=1))]:
        with pytest.raises(ValueError, match="not the data that this model was fitted to"):
            getattr(model, method)(other)


def test_rows_and_their_summary_give_the_same_indices():
    data = survey(missing=0.02)
    model = sfa.FactorAnalysis(2, missing="drop_rows", feature_weights=[0, 1, 2, 1, 1, 1, 1, 1]).fit(data)
    expected = sfa.FactorAnalysis(2).fit(data[NAMES[1:]].dropna()).fit_indices()
    assert_allclose(model.fit_indices(), expected, rtol=1e-6)
    assert_allclose(model.fit_indices(data), expected, rtol=1e-6)


def test_the_interval_of_the_rmsea_is_continuous_where_its_method_changes():
    below, above = (fit_indices.fit_indices(1e6 + step, 185, 2e7, 25, 2e6) for step in (-1e-3, 1e-3))
    assert_allclose(list(below.values()), list(above.values()), rtol=2e-6)


def test_the_observed_information_is_the_curvature_of_the_likelihood():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((40, 4)) < 0.2, np.nan, rng.normal(size=(40, 4)))
    weights = rng.random(40)
    start = np.r_[rng.normal(size=8), 1 + rng.random(4), rng.normal(size=4)]

    def likelihood(step):
        loadings, noise, mean = np.split(start + step, [8, 12])
        return log_likelihood(values, mean, loadings.reshape(4, 2) @ loadings.reshape(4, 2).T + np.diag(noise), weights)

    model = Factors(np.ones(1), start[None, 12:], start[:8].reshape(1, 4, 2), start[None, 8:12])
    scaling = Scaling(np.arange(4), np.arange(4), np.zeros(4), np.ones(4), "marginalize")
    (information,) = observed_information(model, scaling, Panel(values, np.arange(40), weights)).terms
    for step in 1e-4 * rng.normal(size=(6, 16)):
        assert_allclose(step @ information @ step, 2 * likelihood(0) - likelihood(step) - likelihood(-step), rtol=1e-4)


@pytest.mark.parametrize("normalize", [True, False])
def test_standard_errors_equal_those_of_information_bordered_by_the_rotation_s_conditions(normalize):
    """Jennrich (1974) takes the rotated values for the parameters, and so shares no step with ours."""
    model = sfa.FactorAnalysis(2).fit(survey()).rotate("oblimin", normalize)
    start = np.r_[model.loadings().to_numpy().ravel(), model.factor_correlation_[0, 1], model.uniqueness_]

    def parts(values):
        loadings, phi = values[:16].reshape(8, 2), np.array([[1, values[16]], [values[16], 1]])
        common = loadings @ phi @ loadings.T
        covariance = common + np.diag(values[17:])
        rows = loadings / np.sqrt(np.diag(common if normalize else covariance))[:, None]
        conditions = (rows.T @ (rows * rows[:, ::-1] ** 2) @ np.linalg.inv(phi))[[0, 1], [1, 0]]
        return np.r_[covariance.ravel(), conditions, (loadings / np.sqrt(np.diag(covariance))[:, None]).ravel()]

    slopes = np.transpose([(parts(start + step) - parts(start - step)) / 2e-6 for step in 1e-6 * np.eye(25)])
    of_covariance, of_conditions, of_loadings = np.split(slopes, [64, 66])
    precision = np.linalg.inv(parts(start)[:64].reshape(8, 8))
    information = 300 * of_covariance.T @ np.kron(precision, precision) @ of_covariance
    spread = np.linalg.inv(np.block([[information, of_conditions.T], [of_conditions, np.zeros((2, 2))]]))[:25, :25]
    errors = model.standard_errors()
    assert_allclose(errors.loadings.values.ravel() ** 2, np.diag(of_loadings @ spread @ of_loadings.T), rtol=1e-5)
    assert_allclose(errors.factor_correlation[0, 1] ** 2, spread[16, 16], rtol=1e-5)


@pytest.fixture(scope="module")
def repeated_fits():
    return [sfa.FactorAnalysis(2, n_init=1).fit(survey(3000, seed).to_numpy()) for seed in range(100)]


@pytest.mark.parametrize("rotation", [None, "promax"])
def test_standard_errors_match_the_spread_of_repeated_samples(repeated_fits, rotation):
    models = [model.rotate(rotation) if rotation else model for model in repeated_fits]
    first = models[0].flip(1)
    aligned = [model.align_to(first) for model in models]
    errors = first.standard_errors()
    spread = np.std([model._standardized_loadings().T for model in aligned], axis=0)
    assert_allclose(errors.loadings, spread, rtol=0.25)
    assert_allclose(errors.uniqueness, np.std([model.uniqueness_ for model in aligned], axis=0), rtol=0.25)
    spread = np.std([model.factor_correlation_ for model in aligned], axis=0)
    assert_allclose(errors.factor_correlation, spread, rtol=0.25, atol=1e-9)


@pytest.mark.filterwarnings("ignore:Heywood|.*more than 8 features")
def test_standard_errors_say_where_they_do_not_hold():
    data = survey()
    heywood = sfa.FactorAnalysis(2, rotation="oblimin").fit(data.assign(a=data.b + data.c + data.d))
    with pytest.warns(UserWarning, match="Heywood case.*'a' are NaN"):
        errors = heywood.standard_errors()
    assert errors.uniqueness.isnull().values.tolist() == errors.loadings.isnull().all("component").values.tolist()
    assert errors.uniqueness.dropna("feature").feature.values.tolist() == NAMES[1:]
    for model, cause in [
        (sfa.FactorAnalysis(5).fit(data), "identify at most 4"),
        (sfa.FactorAnalysis(2, bayesian=True).fit(data), "under a prior"),
        (sfa.FactorAnalysis(2).fit(data).with_prior(covariance=[[1, 0.5], [0.5, 1]]), "with_prior"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.standard_errors()
    with pytest.raises(ValueError, match="filled with means"):
        sfa.FactorAnalysis(2, missing="mean").fit(survey(missing=0.1)).standard_errors()


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("method", "source"), [("target", "oblimin"), ("procrustes", "varimax")])
def test_a_target_that_can_be_reached_is_with_its_order_and_signs(method, source, normalize, tmp_path):
    model = sfa.FactorAnalysis(2).fit(survey())
    wanted = model.rotate(source).flip(0).loadings()[[1, 0]]
    target = wanted.mask(np.eye(8, 2, dtype=bool)).iloc[::-1]
    model.rotate(method, normalize, target).save(tmp_path / "model")
    rotated = sfa.load(tmp_path / "model")
    assert_allclose(rotated.loadings(), wanted, atol=1e-8)
    more = survey(seed=1)
    expected = sfa.FactorAnalysis(2).fit(pd.concat([survey(), more])).rotate(method, normalize, target)
    assert_allclose(rotated.partial_fit(more).loadings(), expected.loadings(), atol=1e-6)
    assert "rotation_target_" not in vars(rotated.rotate("varimax"))


def test_bad_targets_are_refused():
    model = sfa.FactorAnalysis(2).fit(survey())
    for method, target, cause in [
        ("target", None, "needs target="),
        ("varimax", PATTERN, "takes no target"),
        ("target", PATTERN.T, r"shape \(8, 2\)"),
        ("target", PATTERN * [1, np.nan], "does not fix a rotation"),
        ("target", pd.DataFrame(PATTERN, list("abcdefgz")), "does not cover"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.rotate(method, target=target)


@pytest.mark.parametrize("kind", [sfa.PPCA, sfa.FactorAnalysis])
def test_the_precision_is_the_inverse_of_the_covariance(kind):
    model = kind(2, rotation="promax", standardize=True, feature_weights=np.arange(8)).fit(survey())
    precision = model.get_precision()
    assert np.isnan(precision[0]).all()
    assert_allclose(precision[1:, 1:], np.linalg.inv(model.get_covariance()[1:, 1:]), rtol=1e-9)
