"""Data that is hard on the arithmetic gets the right value, or a warning."""

import warnings

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.scatter import Gram, Sketch
from scalable_fa.algebra.rows.panel import Panel


def planted(rows=3000, columns=12):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 3)) @ rng.normal(size=(3, columns)) + rng.normal(size=(rows, columns))


def spectrum(x):
    return np.linalg.eigvalsh(np.cov(x.astype(float).T))[::-1]


def with_stuck_sensor(dtype):
    stuck = np.full(20_000, 1013.25, dtype)
    stuck[7] = np.nextafter(stuck[7], stuck[7] * 2)
    return np.c_[planted(20_000).astype(dtype), stuck]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("solver", ["covariance", "tsqr"])
def test_a_stuck_sensor_drops_no_component(solver, dtype):
    x = with_stuck_sensor(dtype)
    assert_allclose(sfa.PCA(solver=solver).fit(x).explained_variance_, spectrum(x)[:12], rtol=1e-7)


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "krylov"])
def test_a_standardized_stuck_sensor_drops_no_component(solver):
    x = with_stuck_sensor("f4")
    model = sfa.PCA(8, solver=solver, standardize=True).fit(x)
    assert model.n_components_ == 8
    assert_allclose(model.explained_variance_[:3], spectrum(x[:, :12] / x[:, :12].std(0))[:3], rtol=1e-3)


@pytest.mark.parametrize("total", [1 - 1e-7, 1 + 1e-7, 1.01])
@pytest.mark.parametrize("model", [sfa.PCA(2), sfa.FactorAnalysis(2), sfa.PPCA(2, solver="em")])
def test_weights_that_sum_to_about_one(model, total):
    weights = np.full(300, total / 300)
    with pytest.raises(ValueError, match="frequencies"):
        model.fit(planted(300), sample_weight=weights)
    assert np.isnan(sfa.summarize(planted(300), weights).covariance).all()


def test_weights_that_sum_to_under_two():
    weights = np.full(300, 1.5 / 300)
    with pytest.raises(ValueError, match=r"sum to 1\.5, and weights are frequencies"):
        sfa.PCA(2).fit(planted(300), sample_weight=weights)
    model = sfa.PCA(2, weighting="sampling").fit(planted(300), sample_weight=weights)
    assert_allclose(model.explained_variance_, sfa.PCA(2).fit(planted(300)).explained_variance_)


@pytest.mark.parametrize(
    "model",
    [*map(sfa.PCA, ["minka", "bic", "scree", "parallel"]), sfa.PPCA("minka"), sfa.FactorAnalysis("bic")],
    ids=str,
)
def test_rules_name_dependent_columns(model):
    x = planted(1000)
    assert not any("rank" in text for text in model.fit(np.c_[x, np.ones(1000)]).warnings_)
    with pytest.warns(UserWarning, match=r"rank is 12, not 13.*\D1\D+4\D+12\D+ are"):
        model.fit(np.c_[x, x[:, 1] + x[:, 4]])


@pytest.mark.parametrize(("shape", "deviation"), [((1000, 17_000), 3e-5), ((100, 4000), 1e-4)])
def test_tiny_noise_in_wide_float32(shape, deviation):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((shape[0], 5), "f4") @ rng.standard_normal((5, shape[1]), "f4")
    x += np.float32(deviation) * rng.standard_normal(shape, "f4")
    assert_allclose(sfa.PPCA(5).fit(x).noise_variance_, deviation**2 * (1 - 6 / shape[0]), rtol=0.01)


@pytest.mark.parametrize("row", [0, 10_000, -1])
@pytest.mark.parametrize("form", [Gram, Sketch])
def test_a_glitch_costs_no_digits_in_float32(form, row):
    x = planted(20_000).astype("f4")
    x[row, 0] = 1e9
    probe = np.eye(12, dtype="f4") if form is Sketch else None
    moments = Survey(form, probe=probe, float32=True)(Panel(x, np.arange(len(x))))
    assert_allclose(moments.squares, x.astype(float).var(0) * len(x), rtol=1e-6)
    assert_allclose((moments.mean - x.mean(0, dtype=float)) / x.std(0, dtype=float), 0, atol=1e-5)


@pytest.mark.parametrize("gap", [False, True])
def test_a_glitch_of_little_weight_costs_no_digits(gap):
    x = planted() * 1e-3
    x[0] = 1e9
    x[5, 0] = np.nan if gap else 0
    weights = np.r_[1e-30, np.ones(len(x) - 1)]
    moments = Survey(Gram)(Panel(x, np.arange(len(x)), weights))
    assert_allclose(moments.mean, np.nanmean(x[1:], axis=0), rtol=1e-10)


def test_a_glitch_in_the_first_row_of_a_long_float32_input():
    x = planted(2**18).astype("f4")
    x[0, 0] = 1e9
    singular = np.linalg.svd(x - x.mean(0, dtype=float), compute_uv=False)
    model = sfa.PCA(4).fit(da.from_array(x, chunks=(2**17, 12)))
    assert_allclose(model.singular_values_, singular[:4], rtol=1e-6)


@pytest.mark.parametrize("kind", [sfa.PCA, sfa.PPCA, sfa.FactorAnalysis])
def test_rows_given_to_a_model_of_a_correlation_matrix(kind, tmp_path):
    x = 50 + planted(300)
    summary = sfa.Summary.from_covariance(np.corrcoef(x.T), 300)
    kind(2).fit(summary).rotate("varimax").save(tmp_path / "model")
    model = sfa.load(tmp_path / "model")
    with warnings.catch_warnings(action="error"):
        model.score(summary)
        kind(2).fit(sfa.Summary.from_covariance(np.cov(x.T), 300, x.mean(0))).score(x)
        kind(2).fit(sfa.Summary.from_covariance(np.corrcoef(x.T), 300, np.zeros(12))).score(x)
        kind(2).fit((x - x.mean(0)) / x.std(0, ddof=1)).score(x)
    for use in (model.score, model.transform, lambda x: model.score(sfa.summarize(x)), model.partial_fit):
        with pytest.raises(sfa.DoubtError, match="correlation matrix"):
            use(x)
    with pytest.raises(sfa.DoubtError, match="no mean"):
        kind(2).fit(sfa.Summary.from_covariance(np.cov(x.T), 300)).transform(x)
