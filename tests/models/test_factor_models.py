import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.planted import dense_log_density, dense_pca, linear

pytestmark = pytest.mark.filterwarnings("ignore:Heywood")


@pytest.fixture(scope="module")
def factanal(shared):
    return json.loads((shared / "fa/factanal_reference.json").read_text())["cases"]


@pytest.fixture(scope="module")
def bfi(shared):
    return pd.read_csv(shared / "fa/bfi.csv", index_col=0).iloc[:, :25]


def matched(found, expected):
    """`found` with its columns in the order and sign of `expected`."""
    agreement = np.transpose(expected) @ found / np.linalg.norm(found, axis=0)
    order = np.abs(agreement).argmax(1)
    return found[:, order] * np.sign(agreement[np.arange(len(order)), order])


@pytest.mark.parametrize("name", ["harman74_4", "ability_2", "harman23_2", "harman23_3"])
def test_published_matrices_against_r(shared, factanal, name):
    case = factanal[name]
    summary = sfa.Summary.from_covariance(pd.read_csv(shared / "fa" / case["file"], index_col=0), case["n_obs"])
    fa = sfa.FactorAnalysis(case["factors"], min_uniqueness=0.005).fit(summary)
    assert_allclose(fa.uniqueness_, case["tight"]["uniquenesses"], atol=1e-4)
    assert list(fa.feature_names_in_[fa.heywood_]) == (["arm.span"] if name == "harman23_3" else [])
    assert (fa.dof_, fa.n_passes_) == (case["dof"], 0)
    assert_allclose([fa.chi_square_, fa.p_value_], [case["chi_square"], case["p_value"]], atol=1e-3)
    assert (sfa.FactorAnalysis(case["factors"]).fit(summary).heywood_ == fa.heywood_).all()


@pytest.mark.parametrize("solver", ["profile", "em"])
def test_bfi_complete_rows(bfi, solver):
    fa = sfa.FactorAnalysis(5, solver=solver, missing="drop_rows").fit(bfi)
    assert fa.log_likelihood_ * fa.n_samples_ == pytest.approx(-98506.951, abs=0.1)
    assert fa.score(bfi) == pytest.approx(fa.log_likelihood_, abs=1e-9)


def test_bfi_with_its_gaps(bfi, shared):
    fa = sfa.FactorAnalysis(5).fit(bfi)
    assert fa.log_likelihood_ * 2800 == pytest.approx(-112815.300, abs=0.1)
    assert fa.n_passes_ <= 40
    assert (np.diff(fa.history_) >= 0).all()
    lavaan = json.loads((shared / "fa/bfi_fiml_reference.json").read_text())
    assert_allclose(fa.mean_, lavaan["mean"], atol=1e-4)
    assert_allclose(fa.noise_variance_, lavaan["noise_variance"], atol=3e-3)
    assert fa.n_parameters_ == lavaan["fit"]["npar"]


def test_bfi_rotations_and_scores_against_r(bfi, factanal):
    case, rows = factanal["bfi_5"], bfi.dropna()
    fa = sfa.FactorAnalysis(5).fit(rows)
    assert (round(fa.chi_square_, 3), fa.dof_) == (1490.587, 185)
    for method, expected, within in [
        ("varimax", case["tight"]["loadings_varimax_eps_1e_14_unsorted"], 1e-3),
        ("promax", case["loadings_promax"], 0.02),
    ]:
        loadings = sfa.FactorAnalysis(5, rotation=method).fit(rows).loadings()
        assert list(loadings.index) == list(rows.columns)
        assert_allclose(matched(loadings.to_numpy(), expected), expected, atol=within)
    references = {key.lower(): value for key, value in case["scores_first5"].items()}
    for method in ("regression", "bartlett"):
        expected = references[f"none_{method}"]["scores"]
        assert_allclose(matched(fa.transform(rows[:5], method=method), expected), expected, atol=2e-3)


@pytest.mark.parametrize("solver", ["closed_form", "em"])
def test_oil_flow(shared, solver):
    X = np.load(shared / "mixture/oil_flow.npz")["train"]
    assert sfa.PPCA(2, solver=solver).fit(X).score(X) * len(X) == pytest.approx(-4732.6168, abs=1e-3)


@pytest.mark.parametrize("kind", [sfa.PPCA, sfa.FactorAnalysis])
@pytest.mark.parametrize("solver", ["auto", "em"])
def test_likelihood_equals_a_dense_gaussian_under_any_chunking(kind, solver, small_blocks):
    X = linear(300, 20)
    options = {"solver": solver, "standardize": True, "feature_weights": np.linspace(1, 2, 20)}
    model = kind(3, **options).fit(X)
    expected = dense_log_density(X, model.mean_, model.get_covariance())
    assert_allclose(model.score_samples(X), expected)
    assert_allclose([model.log_likelihood_, model.history_[-1], model.score(sfa.summarize(X))], expected.mean())
    assert (np.diff(model.history_) >= 0).all()
    assert model.bic(X) == pytest.approx(
        -2 * expected.sum() + (20 + 57 + (1 if kind is sfa.PPCA else 20)) * np.log(300)
    )
    assert_allclose(kind(3, **options).fit(da.from_array(X, (41, 7))).components_, model.components_, atol=1e-6)
    assert_allclose(kind(3, **options | {"solver": "auto"}).fit(X).components_, model.components_, atol=1e-3)


@pytest.mark.parametrize(("solver", "gaps"), [("profile", 0), ("em", 0), ("em", 0.1)])
def test_fa_does_not_depend_on_units(solver, gaps):
    X = linear(500, 20, gaps=gaps)
    expected = sfa.FactorAnalysis(3, solver=solver).fit(X)
    for units in (1e-13, np.geomspace(1e-13, 1e6, 20)):
        assert_allclose(sfa.FactorAnalysis(3, solver=solver).fit(X * units).loadings(), expected.loadings(), atol=1e-4)


def test_fa_is_canonical():
    fa = sfa.FactorAnalysis(3).fit(linear())
    information = fa.components_ / fa.noise_variance_ @ fa.components_.T
    assert_allclose(information, np.diag(np.sort(information.diagonal())[::-1]), atol=1e-9)
    loadings = fa.loadings().to_numpy()
    assert (loadings.max(0) == np.abs(loadings).max(0)).all()
    assert_allclose(fa.explained_variance_ratio_, (loadings**2).mean(0))


@pytest.mark.parametrize("solver", ["profile", "em"])
def test_a_heywood_case_is_flagged(solver):
    X = linear(500, 8, 2)
    X[:, 1] = X[:, 0] + 1e-3 * np.random.default_rng(0).normal(size=500)
    with pytest.warns(UserWarning, match="Heywood.*'x0', 'x1'"):
        fa = sfa.FactorAnalysis(2, solver=solver).fit(X)
    assert fa.heywood_.tolist() == [True] * 2 + [False] * 6


def test_wide_models():
    X = linear(60, 1500)
    ppca, variances = sfa.PPCA(3).fit(X), dense_pca(X, 59)[0] * 59 / 60
    assert ppca.solver_ == "gram"
    assert ppca.noise_variance_ == pytest.approx(variances[3:].sum() / (1500 - 3), rel=1e-6)
    assert ppca.score(X) == pytest.approx(ppca.log_likelihood_)
    fa = sfa.FactorAnalysis(3).fit(X)
    assert fa.solver_ == "em"
    assert fa.log_likelihood_ == pytest.approx(sfa.FactorAnalysis(3, solver="profile").fit(X).log_likelihood_, abs=1e-5)


def test_unidentified_factors_warn():
    X = linear(500, 6, 2)
    with pytest.warns(UserWarning, match="can identify"):
        assert np.isnan(sfa.FactorAnalysis(4).fit(X).p_value_)
    assert sfa.FactorAnalysis().fit(X).n_components_ == 3


def test_ppca_shrinks_and_tends_to_pca():
    distances = []
    for noise in (1, 1e-2, 1e-4):
        X = linear(noise=noise)
        ppca, projected = sfa.PPCA(3).fit(X), sfa.PCA(3).fit(X).reconstruct(X)
        assert (
            np.linalg.norm(ppca.reconstruct(X) - ppca.mean_, axis=1) < np.linalg.norm(projected - ppca.mean_, axis=1)
        ).all()
        assert ppca.score(X) == pytest.approx(ppca.log_likelihood_, abs=1e-5)
        distances.append(np.abs(ppca.reconstruct(X) - projected).max())
    assert distances[0] > 0.1
    assert distances[2] < 1e-6


@pytest.mark.parametrize("kind", [sfa.PPCA, sfa.FactorAnalysis])
def test_samples_follow_the_model(kind):
    model = kind(3, standardize=True).fit(linear())
    draw = model.sample(200_000, random_state=1)
    assert isinstance(draw, da.Array)
    assert_allclose(np.cov(draw.compute().T), model.get_covariance(), atol=0.05)
    assert_allclose(draw.mean(0), model.mean_, atol=0.02)
    assert (model.sample(5, random_state=1) == model.sample(5, random_state=1)).all()
    assert (model.sample(5, random_state=1) != model.sample(5, random_state=2)).all()


def test_the_profile_solver_escapes_a_local_optimum():
    rng = np.random.default_rng(22)
    width, _ = rng.integers(7, 14), rng.integers(1, 4)
    noise, rng = rng.uniform(0.2, 1.5, width), np.random.default_rng(22)
    X = rng.normal(size=(150, 3)) @ rng.normal(size=(3, width)) + noise * rng.normal(size=(150, width))
    assert sfa.FactorAnalysis(2).fit(X).log_likelihood_ * 150 > -3145


def test_em_gives_the_chi_square_test_too(bfi):
    fa = sfa.FactorAnalysis(5, solver="em").fit(bfi.dropna())
    assert (fa.solver_, fa.n_passes_) == ("em", fa.n_iter_ + 1)
    assert (fa.chi_square_, fa.dof_) == (pytest.approx(1490.587, abs=2e-3), 185)
