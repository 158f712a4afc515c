import numpy as np
import pytest
from scipy.stats import multivariate_normal, norm
from sklearn.decomposition import PCA

from scalable_fa.algebra.statistics.dimension import RULES, factor_dof, ledermann_bound, loading_parameters


def planted(n_samples, seed, n_features=60, rank=5, noise=1.0):
    rng = np.random.default_rng(seed)
    signal = rng.standard_normal((n_samples, rank)) @ rng.standard_normal((rank, n_features))
    return signal + noise * rng.standard_normal((n_samples, n_features))


def spectrum(data):
    eigenvalues = np.linalg.svd(data - data.mean(axis=0), compute_uv=False) ** 2 / len(data)
    return eigenvalues[eigenvalues > 1e-20 * eigenvalues[0]], float(len(data)), data.var(axis=0)


def without_a_clear_rank(seed):
    return np.random.default_rng(seed).standard_normal((200, 12)) * np.sqrt(1 + 8 * 0.55 ** np.arange(12))


@pytest.mark.parametrize("rule", ["minka", "bic"])
@pytest.mark.parametrize("n_samples", [40, 60, 150, 500, 3000])
def test_finds_a_planted_rank(rule, n_samples):
    assert {RULES[rule](*spectrum(planted(n_samples, seed))) for seed in range(15)} == {5}


@pytest.mark.parametrize("n_samples", [300, 500, 3000])
def test_parallel_analysis_finds_a_planted_rank_in_covariances_and_correlations(n_samples):
    samples = [planted(n_samples, seed) for seed in range(15)]
    assert {RULES["parallel"](*spectrum(data)) for data in samples} == {5}
    assert {RULES["parallel"](*spectrum(data / data.std(axis=0))) for data in samples} == {5}


def test_parallel_analysis_of_a_small_sample_errs_only_low():
    assert {RULES["parallel"](*spectrum(planted(100, seed))) for seed in range(30)} == {4, 5}


@pytest.mark.parametrize("rule", RULES)
def test_wide_constrained_and_noiseless_data(rule):
    tall = planted(5000, 0)
    assert RULES[rule](*spectrum(planted(80, 0, n_features=1000))) == 5
    assert RULES[rule](*spectrum(tall - tall.mean(axis=1, keepdims=True))) == 5
    if rule != "scree":
        assert RULES[rule](*spectrum(planted(500, 0, noise=0))) == 5


def test_minka_agrees_with_scikit_learn():
    for data in map(without_a_clear_rank, range(20)):
        assert RULES["minka"](*spectrum(data)) == PCA("mle").fit(data).n_components_


def test_bic_agrees_with_dense_likelihoods():
    def dense_bic(data, size):
        values, vectors = np.linalg.eigh(np.cov(data.T, ddof=0))
        values[:-size] = values[:-size].mean()
        model = multivariate_normal(data.mean(axis=0), vectors * values @ vectors.T)
        return -2 * model.logpdf(data).sum() + loading_parameters(12, size) * np.log(len(data))

    for data in map(without_a_clear_rank, range(10)):
        assert RULES["bic"](*spectrum(data)) == 1 + np.argmin([dense_bic(data, k) for k in range(1, 12)])


def test_scree_agrees_with_the_profile_likelihood():
    def profile(values, size):
        residuals = np.concatenate([group - group.mean() for group in np.split(values, [size])])
        return norm.logpdf(residuals, scale=residuals.std()).sum()

    for values, *rest in (spectrum(without_a_clear_rank(seed)) for seed in range(10)):
        assert RULES["scree"](values, *rest) == 1 + np.argmax([profile(values, k) for k in range(1, 12)])


def test_parallel_analysis_cuts_at_the_marchenko_pastur_edge():
    edge = 3 * (1 + np.sqrt(50 / 200)) ** 2
    assert RULES["parallel"](edge * np.array([2, 1 + 1e-9, 1 - 1e-9]), 200.0, np.full(50, 3.0)) == 2


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_scale_does_not_matter(rule, scale):
    values, count, variances = spectrum(planted(100, 0, noise=2))
    assert RULES[rule](values * scale, count, variances * scale) == RULES[rule](values, count, variances)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2], 1),
        ([2, 1], 1),
        ([1, 1], 1),
        ([0.1] * 40, 1),
        ([9] * 3 + [1] * 30, 3),
        ([50] * 7 + [1] * 3000, 7),
    ],
)
def test_ties_and_short_or_long_spectra(rule, values, expected):
    size = RULES[rule](np.array(values, dtype=float), 10_000.5, np.full(len(values), np.mean(values)))
    assert size == expected
    assert type(size) is int


def test_parameter_counts():
    assert (factor_dof(25, 5), factor_dof(24, 4), loading_parameters(6, 3)) == (185, 186, 15)
    for n_features in range(1, 300):
        bound = ledermann_bound(n_features)
        assert factor_dof(n_features, bound) >= 0 > factor_dof(n_features, bound + 1)
