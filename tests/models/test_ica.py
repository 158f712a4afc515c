import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from scalable_fa.algebra.ica.contrast import amari_distance

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mixed(kinds, rows=30_000, width=None, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    draw = {
        "l": lambda: rng.laplace(0, 0.5**0.5, rows),
        "u": lambda: rng.uniform(-(3**0.5), 3**0.5, rows),
        "s": lambda: rng.choice([-1, 1]) * (rng.gamma(4, 0.5, rows) - 2),
        "g": lambda: rng.normal(size=rows),
    }
    sources = np.column_stack([draw[kind]() for kind in kinds])
    mixing = rng.normal(size=(width or len(kinds), len(kinds)))
    return sources @ mixing.T + 2 + noise * rng.normal(size=(rows, len(mixing))), mixing, sources


def best_correlation(sources, reference):
    return np.abs(np.corrcoef(reference, sources.T)[0, 1:]).max()


@pytest.mark.parametrize(
    ("kinds", "prior"),
    [
        ("llllll", "laplace"),
        ("uuuuuu", "uniform"),
        ("llllll", "auto"),
        ("uuuuuu", "auto"),
        ("lululu", "auto"),
    ],
)
def test_planted_sources(kinds, prior):
    X, mixing, _ = mixed(kinds)
    ica = sfa.ICA(prior=prior).fit(X)
    assert amari_distance(ica.components_, mixing) < 0.01
    assert [name[0] for name in ica.priors_[np.abs(ica.components_ @ mixing).argmax(0)]] == list(kinds)
    assert ((ica.kurtosis_ > 0) == (ica.priors_ == "laplace")).all()
    assert_allclose(np.cov(ica.transform(X).T, ddof=0), np.eye(6), atol=1e-9)
    assert_allclose(ica.reconstruct(X), X, atol=1e-9)
    assert (np.diff(np.linalg.norm(ica.mixing_, axis=0)) < 0).all()
    assert (ica.mixing_.max(0) == np.abs(ica.mixing_).max(0)).all()
    assert ica.explained_variance_ratio_.sum() == pytest.approx(1)


@pytest.mark.parametrize(("kinds", "prior"), [("ssssss", "skewed"), ("ssssss", "auto"), ("slusul", "auto")])
def test_skewed_sources(kinds, prior):
    X, mixing, _ = mixed(kinds, 10_000)
    ica = sfa.ICA(prior=prior).fit(X).flip(0)
    assert amari_distance(ica.components_, mixing) < 0.02
    assert [name[0] for name in ica.priors_[np.abs(ica.components_ @ mixing).argmax(0)]] == list(kinds)
    assert_allclose(ica.skewness_, scipy.stats.skew(ica.transform(X)), atol=1e-8)


def test_a_prior_that_chance_chose_leaves_no_sources_mixed():
    rng = np.random.default_rng(0)
    sources = rng.standard_t(np.linspace(4, 9, 40), (6000, 40))
    ica = sfa.ICA().fit(X := sources @ rng.normal(size=(40, 40)))
    assert np.abs(np.corrcoef(sources.T, ica.transform(X).T)[:40, 40:]).max(axis=1).min() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_binary_sources_are_not_left_in_pairs(seed):
    """Under tanh alone, the sum and the difference of two of them are an optimum."""
    rng = np.random.default_rng(0)
    size = (5000, 6)
    sources = np.hstack([rng.laplace(size=size), rng.random(size), rng.rayleigh(size=size), rng.random(size) < 0.2])
    found = sfa.ICA(random_state=seed).fit_transform(sources @ rng.normal(size=(24, 24)))
    assert min(best_correlation(found, source) for source in sources.T) > 0.97


@pytest.mark.parametrize("weighted", [False, True])
def test_a_large_fit_stops_far_within_its_sampling_error_unless_tol_is_given(weighted, compiled):
    X, mixing, _ = mixed("llllusss", 40_000)
    X[::100, 0] = np.nan
    weights = np.random.default_rng(1).uniform(0.5, 1.5, len(X)) if weighted else None
    exact, other = (sfa.ICA(tol=1e-9, random_state=seed).fit(X, sample_weight=weights) for seed in (1, 2))
    default, again = (sfa.ICA().fit(X, sample_weight=weights) for _ in range(2))
    assert default.converged_
    assert default.n_iter_ < exact.n_iter_
    assert amari_distance(default.components_, exact.mixing_) < 0.05 * amari_distance(exact.components_, mixing)
    assert_allclose(other.mixing_, exact.mixing_, atol=1e-6)
    assert_array_equal(again.components_, default.components_)


def test_map_under_the_skewed_prior_is_the_mode_under_an_asymmetric_laplace_density():
    X = mixed("sss", 5000, 8, 0.7)[0]
    ica = sfa.ICA(3, prior="skewed").fit(X)
    family = scipy.stats.laplace_asymmetric
    shapes = np.array(
        [scipy.optimize.brentq(lambda k, s=s: family.stats(k, moments="s") - s, 0.1, 10) for s in ica.skewness_]
    )
    scale = 1 / family.std(shapes)
    for row, found in zip(X[:5], ica.transform(X[:5], method="map"), strict=True):

        def cost(sources, row=row):
            misfit = row - ica.mean_ - ica.mixing_ @ sources
            prior = family.logpdf(sources, shapes, -scale * family.mean(shapes), scale).sum()
            return misfit @ misfit / (2 * ica.noise_variance_) - prior

        assert min(cost(found + step) for step in 1e-4 * np.r_[np.eye(3), -np.eye(3)]) > cost(found)


@pytest.mark.parametrize(("count", "reduction", "noise"), [(4, "pca", 0.05), (4, "fa", 0.05), (None, "pca", 0)])
def test_a_row_with_gaps_is_placed_by_its_observed_entries(count, reduction, noise):
    X = mixed("llus", 4000, 32, noise)[0]
    ica = sfa.ICA(count, reduction=reduction).fit(X)
    gaps = np.random.default_rng(0).random(X.shape) < 0.4
    gaps[0] = True
    gappy = np.where(gaps, np.nan, X)
    for method in (None, "map") if noise else (None,):
        found = ica.transform(gappy, method)
        assert np.isnan(found[0]).all()
        assert_allclose(found[1:], ica.transform(X, method)[1:], atol=0.1)
    assert_allclose(ica.remove(gappy, [0]), np.where(gaps, np.nan, ica.remove(X, [0])), atol=0.2)


@pytest.mark.parametrize(("shape", "reduction"), [((4000, 32), "pca"), ((4000, 32), "fa"), ((400, 600), "pca")])
def test_scattered_gaps_cost_no_rows(shape, reduction, tmp_path):
    X, _, sources = mixed("llu", *shape, noise=0.1)
    X[np.random.default_rng(1).random(shape) < 0.03] = np.nan
    ica = sfa.ICA(3, reduction=reduction).fit(X, checkpoint=tmp_path)
    assert ica.n_samples_ == len(X)
    assert min(best_correlation(ica.transform(X), source) for source in sources.T) > 0.98
    assert_allclose(np.cov(ica.transform(X).T, ddof=0), np.eye(3), atol=0.01)
    assert_allclose(sfa.ICA(3, reduction=reduction).fit(X, checkpoint=tmp_path).mixing_, ica.mixing_, atol=1e-6)


def test_drop_rows_gives_no_sources_for_a_row_with_a_gap_but_cleans_it():
    X = mixed("llu", 2000, 8, 0.01)[0]
    X[::4, 0] = np.nan
    ica = sfa.ICA(3, missing="drop_rows").fit(X)
    assert (ica.n_samples_, np.isnan(ica.transform(X)[:, 0]).sum()) == (1500, 500)
    assert_array_equal(np.isnan(ica.remove(X, [0])), np.isnan(X))


def test_chunking_seeds_and_samples_agree():
    X = mixed("llul", 50_000, 10, 0.05)[0]
    expected = sfa.ICA(4).fit(X)
    assert_allclose(sfa.ICA(4, random_state=5).fit(da.from_array(X, (7000, 3))).mixing_, expected.mixing_, atol=1e-5)
    assert (sfa.ICA(4, n_init=3).fit(X).stability_ > 0.999).all()
    sampled = sfa.ICA(4, max_samples=5000).fit(X)
    assert 0 < amari_distance(sampled.components_, expected.mixing_) < 0.03
    assert (sampled.n_passes_, expected.stability_) == (2, None)


@pytest.mark.parametrize("shape", [(20_000, 12), (1100, 1500)])
@pytest.mark.parametrize("reduction", ["pca", "fa"])
def test_reductions(shape, reduction):
    X, mixing, _ = mixed("llu", *shape, noise=np.linspace(0.1, 0.4, shape[1]))
    ica = sfa.ICA(3, reduction=reduction).fit(X)
    assert amari_distance(ica.components_, mixing) < 2 / shape[0] ** 0.5
    assert_allclose(ica.components_ @ ica.mixing_, np.eye(3), atol=1e-8)
    assert_allclose(ica.transform(X).std(0), 1, atol=1e-6)
    if reduction == "fa":
        assert_allclose(ica.noise_variance_**0.5, np.linspace(0.1, 0.4, shape[1]), rtol=0.15)


def test_warnings_and_refusals():
    with pytest.warns(UserWarning, match="look Gaussian"):
        sfa.ICA().fit(mixed("lgg")[0])
    sfa.ICA().fit(mixed("llg")[0])
    with pytest.warns(UserWarning, match="contradicts the data"):
        sfa.ICA(prior="laplace").fit(mixed("uuu")[0])
    with pytest.warns(UserWarning, match="contradicts the data"):
        sfa.ICA(prior="skewed").fit(mixed("uuu")[0])
    with pytest.raises(ValueError, match="every rotation of independent Gaussians"):
        sfa.ICA(prior="gaussian").fit(np.eye(3))
    with pytest.raises(ValueError, match="cannot marginalize"):
        sfa.ICA(missing="marginalize").fit(np.eye(3))


@pytest.mark.parametrize("kinds", ["lll", "uuu"])
def test_map_is_the_posterior_mode(kinds):
    X = mixed(kinds, 5000, 8, 0.7)[0]
    ica = sfa.ICA(3).fit(X)
    for row, found in zip(X[:10], ica.transform(X[:10], method="map"), strict=True):
        # s = plus - minus makes the Laplace term smooth.
        def cost(parts, row=row):
            misfit = row - ica.mean_ - ica.mixing_ @ (parts[:3] - parts[3:])
            return misfit @ misfit / (2 * ica.noise_variance_) + (kinds == "lll") * 2**0.5 * parts.sum()

        best = scipy.optimize.minimize(
            cost, np.zeros(6), bounds=[(0, None if kinds == "lll" else 3**0.5)] * 6, tol=1e-14
        ).x
        assert_allclose(found, best[:3] - best[3:], atol=1e-4)
    X = mixed(kinds, 20_000, 8, 1e-4)[0]
    ica = sfa.ICA(3).fit(X)
    assert np.median(np.abs(ica.transform(X, method="map") - ica.transform(X))) < 1e-6


def test_find_and_remove_a_source():
    X, mixing, sources = mixed("lllu", 20_000, 6, 0.01)
    ica = sfa.ICA(4).fit(X)
    order, correlation = ica.find_sources(X, sources[:, 1], return_correlation=True)
    assert correlation[0] == pytest.approx(np.corrcoef(ica.transform(X)[:, order[0]], sources[:, 1])[0, 1])
    assert np.abs(ica.remove(X, order[:1]) - (X - np.outer(sources[:, 1], mixing[:, 1]))).mean() < 0.03
    assert_array_equal(ica.remove(X, []), X)
    for exclude in ([4], [-1], [0.5], "a"):
        with pytest.raises(ValueError, match="from 0 to 3"):
            ica.remove(X, exclude)
    with pytest.raises(ValueError, match="one value for each row"):
        ica.find_sources(X, sources[1:, 0])


def test_tesla_survive_beside_volts():
    X, mixing, _ = mixed("llllll")
    units = np.repeat([1e-5, 1e-13], 3)
    ica = sfa.ICA().fit((X * units).astype(np.float32))
    assert amari_distance(ica.components_, mixing * units[:, None]) < 0.01


@pytest.mark.filterwarnings("ignore:.*look Gaussian")
def test_foetal_ecg(shared):
    X = pd.read_csv(shared / "ica/foetal_ecg.csv").iloc[:, 1:]
    row = json.loads((shared / "ica/ica_reference.json").read_text())["foetal_ecg"][
        "published_jade_foetal_unmixing_row"
    ]
    assert best_correlation(sfa.ICA().fit_transform(X), (X / X.std()).to_numpy() @ row) > 0.98


@pytest.mark.filterwarnings("ignore:.*look Gaussian")
def test_eeg_blink(shared):
    eeg = np.load(shared / "ica/eeglab_epochs_ica.npz")
    raw = eeg["data"].reshape(-1, 32)
    X = (raw * 1e-6).astype(np.float32)
    X -= X.mean(1, keepdims=True)
    ica = sfa.ICA().fit(X)
    assert (ica.n_components_, ica.n_passes_) == (31, 2)
    assert best_correlation(ica.transform(X), raw @ (eeg["icaweights"] @ eeg["icasphere"])[2]) > 0.95
    assert_array_equal(ica.remove(X, []), X)


def test_map_refuses_one_noise_for_unlike_units():
    X = mixed("llllll", 5000, 8, 0.01)[0] * np.repeat([1e-5, 1e-13], 4)
    with pytest.raises(ValueError, match="standardize=True"):
        sfa.ICA(6).fit(X).transform(X, method="map")
