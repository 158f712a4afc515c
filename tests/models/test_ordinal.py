"""Ordered answers: polychoric correlations, the models of them, and reliability."""

import json
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import ndtr, ndtri, softmax
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app

CUTS = [[0.3], [-0.5, 0.6], [-1, 0, 0.5, 1.5], [1.0], [-0.2, 0.5, 1.1, 1.8], [-1.2, 0.1]]


def answers(rows=600, traits=1, loading=0.7, cuts=CUTS, gaps=0.0, seed=0):
    """Each trait has an item for each list of `cuts`."""
    rng = np.random.default_rng(seed)
    factors = rng.multivariate_normal(np.zeros(traits), 0.2 + 0.8 * np.eye(traits), rows)
    responses = factors.repeat(len(cuts), axis=1) * loading
    responses += np.sqrt(1 - loading**2) * rng.normal(size=responses.shape)
    values = np.transpose([np.digitize(item, own) for item, own in zip(responses.T, cuts * traits, strict=True)])
    return pd.DataFrame(np.where(rng.random(values.shape) < gaps, np.nan, values)).add_prefix("q")


def model(n_components=1, **options):
    return sfa.FactorAnalysis(n_components, correlation="polychoric", **options)


def summarize(X, *weights, **options):
    return sfa.summarize(X, *weights, correlation="polychoric", **options)


def two_step(table):
    """The polychoric correlation of a table, by quadrature and a bounded search."""
    rows, columns = (ndtri(np.r_[0, table.sum(axis).cumsum()].clip(max=table.sum()) / table.sum()) for axis in (1, 0))
    nodes, weights = np.polynomial.legendre.leggauss(80)
    half = np.diff(rows.clip(-8, 8))[:, None] / 2
    points = rows.clip(-8, 8)[:-1, None] + half * (nodes + 1)

    def deviance(rho):
        given = np.diff(ndtr((columns - rho * points[..., None]) / np.sqrt(1 - rho**2)))
        return -(table * np.log(np.einsum("rn,rnc->rc", half * weights * np.exp(-(points**2) / 2), given))).sum()

    return scipy.optimize.minimize_scalar(deviance, bounds=(-0.97, 0.97), options={"xatol": 1e-8}).x


GAPPY = answers(gaps=0.1)


def test_each_pair_has_the_two_step_estimate_of_its_own_weighted_rows():
    weights = np.random.default_rng(0).uniform(0, 3, len(GAPPY))
    X = GAPPY.assign(q1=-GAPPY.q1)
    found = summarize(X, weights).correlation
    for first, second in zip(*np.triu_indices(6, 1), strict=True):
        table = pd.crosstab(X.iloc[:, first], X.iloc[:, second], weights, aggfunc="sum").fillna(0).to_numpy()
        assert found[first, second] == pytest.approx(two_step(table), abs=1e-6)


@pytest.mark.parametrize("name", ["ability", "msq"])
def test_psychs_correlations_and_alpha(shared, name):
    folder = shared / "fa" / "ordinal"
    wanted = json.loads((folder / "reference.json").read_text())[name]
    X = pd.read_csv(folder / f"{name}.csv.gz")
    assert_allclose(summarize(X, missing="drop_rows").correlation, wanted["polychoric"], atol=1e-4)
    alpha = sfa.FactorAnalysis(wanted["k"]).fit(X.dropna()).reliability().alpha["all"]
    assert alpha == pytest.approx(wanted["alpha_keyed"], abs=1e-6)


@pytest.mark.parametrize("missing", ["marginalize", "drop_rows"])
@pytest.mark.parametrize("chunks", [(7, 6), (64, 2), (599, 6)])
def test_blocks_may_lack_categories_and_items(chunks, missing):
    X = GAPPY.sort_values(["q2", "q4"]).to_numpy()[::-1]
    expected = summarize(GAPPY.dropna() if missing == "drop_rows" else GAPPY).correlation
    assert_allclose(model(missing=missing).fit(da.from_array(X, chunks)).polychoric_, expected, atol=1e-9)


def test_only_the_order_of_the_codes_counts():
    X = answers()
    plain = model().fit(X)
    words = ["never", "seldom", "at times", "often", "always"]
    labelled = X.apply(lambda item: pd.Categorical.from_codes(item.astype(int), words, ordered=True))
    for recoded in (X - 3, 10 * X + 10, X**2 / 10, labelled, scipy.sparse.csr_array(X)):
        other = model().fit(recoded)
        assert_allclose(other.components_, plain.components_, atol=1e-8)
        assert_allclose(other.transform(recoded), plain.transform(X), atol=1e-7)
    assert_allclose(plain.thresholds_[2], CUTS[2], atol=0.15)


def test_summaries_do_not_add_ranks_of_different_categories():
    full = GAPPY.assign(q1=pd.Categorical.from_codes(GAPPY.q1.fillna(-1).astype(int), ["no", "some", "all"], True))
    short = full.assign(q1=full.q1.cat.remove_categories("no"))
    with pytest.raises(ValueError, match="'q1' has the categories"):
        summarize(full) + summarize(short)


def test_weights_count_rows_or_have_no_scale():
    X = GAPPY.assign(q5=GAPPY.q2 > 3).astype(float)[:80]  # with an empty cell, whose half row depends on the scale
    weights = np.arange(80) % 4
    assert_allclose(summarize(X, weights).correlation, summarize(X.loc[X.index.repeat(weights)]).correlation, atol=1e-7)
    small, large = (summarize(X, weights * scale, weighting="sampling") for scale in (1e-3, 1e3))
    assert_allclose(small.correlation, large.correlation, atol=1e-7)


@pytest.mark.filterwarnings("ignore:Heywood")
def test_parts_add_up_across_saves_and_orders_of_columns(tmp_path):
    X = GAPPY.sort_values("q2")
    whole = model().fit(X)
    parts = [X[:3], X[3:300], X[300:].iloc[:, ::-1]]
    total = sum(map(summarize, parts))
    model().partial_fit(parts[0]).partial_fit(X[3:500]).save(tmp_path / "m.zarr", keep_rows=True)
    grown = sfa.load(tmp_path / "m.zarr").partial_fit(X[500:].iloc[:, ::-1])
    for other in (grown, model().fit(total), sfa.FactorAnalysis(1).fit(pickle.loads(pickle.dumps(total)))):
        assert_allclose(other.components_, whole.components_, atol=1e-7)
        assert_allclose(other.reliability(), whole.reliability(X))
    pearson = sfa.summarize(X.dropna())
    for refused in (lambda: total + pearson, lambda: model().fit(pearson), lambda: sfa.PCA(1).fit(total)):
        with pytest.raises(ValueError, match="polychoric"):
            refused()


def test_a_lone_answer_keeps_the_tables_out_of_a_saved_model(tmp_path):
    X = answers()
    X.loc[0, "q2"] = 5
    fitted = model().fit(X)
    fitted.save(tmp_path / "m.zarr")
    loaded = sfa.load(tmp_path / "m.zarr")
    assert loaded.summary_ is None
    assert loaded.summary() == fitted.summary()


@pytest.mark.parametrize("options", [{}, pytest.param({"window": 1000}, marks=pytest.mark.slow)])
def test_an_update_with_gaps_is_exact(tmp_path, options):
    pytest.importorskip("pyarrow")
    (tmp_path / "in").mkdir()
    with pytest.raises(ValueError, match="needs a likelihood"):
        sfa.update(model(), tmp_path / "in", tmp_path / "state", score=True)
    for start in (0, 300):
        GAPPY[start : start + 300].to_csv(tmp_path / "in" / f"{start}.csv", index=False)
        sfa.update(model(), tmp_path / "in", tmp_path / "state", **options)
    assert_allclose(sfa.load(tmp_path / "state" / "latest.zarr").polychoric_, summarize(GAPPY).correlation, atol=1e-9)


@pytest.mark.slow
def test_the_command(tmp_path):
    pytest.importorskip("pyarrow")
    GAPPY.to_csv(tmp_path / "x.csv", index=False)
    for line in ("fit {0}/x.csv --model fa -k 1 --correlation polychoric -o {0}/m.zarr", "info {0}/m.zarr"):
        result = CliRunner().invoke(app, line.format(tmp_path).split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert all(text in result.stdout for text in ("polychoric", "0 to 4", "omega", "SRMR"))
    assert "likelihood" not in result.stdout


def test_a_table_on_the_boundary_gets_half_a_row():
    rows = np.array([[0, 0], [0, 1], [1, 1]])
    expected = two_step(np.array([[39.5, 30.5], [0.5, 29.5]]))
    assert summarize(rows, [40, 30, 30]).correlation[0, 1] == pytest.approx(expected, abs=1e-6)
    X = answers()
    found = summarize(np.c_[X.q2, X.q2, -X.q2]).correlation[0, 1:]
    assert_allclose(found, [1, -1], atol=0.005)


def test_a_matrix_that_is_not_positive_definite_is_mended_and_says_so():
    X = answers(loading=0.9).iloc[:, :3]
    X.iloc[:200, 0] = X.iloc[200:400, 1] = X.iloc[400:, 2] = np.nan
    X.iloc[400:, 0] = 1 - X.iloc[400:, 0]
    summary = summarize(X)
    assert np.linalg.eigvalsh(summary.correlation)[0] > 0
    assert_allclose(summary.correlation.diagonal(), 1)
    assert "mended" in summary.doubts()[0]
    with pytest.warns(UserWarning, match="mended|Heywood"):
        assert "polychoric, mended" in model().fit(X).summary()


def test_constant_empty_and_masked_columns_are_left_out():
    X = GAPPY.assign(same=2, empty=np.nan, age=np.random.default_rng(0).uniform(18, 80, len(GAPPY)))
    fitted = model(feature_weights=[1] * 8 + [0]).fit(X)
    plain = model().fit(GAPPY)
    assert_allclose(fitted.components_[0], [*plain.components_[0], 0, np.nan, np.nan], atol=1e-8)
    assert_allclose(fitted.transform(X), plain.transform(GAPPY), atol=1e-7)
    assert_allclose(fitted.reliability(), plain.reliability())


@pytest.mark.parametrize(
    ("X", "options", "text"),
    [
        (GAPPY.assign(age=np.arange(600) % 21), {}, "at most 20 .* 'age'"),
        (da.from_array(np.arange(1800).reshape(600, 3) % 31, (4, 3)), {}, "at most 20"),
        (np.random.default_rng(0).integers(20, size=(200, 130)), {}, "2,560 categories in all"),
        (GAPPY.assign(q0=GAPPY.q0[:300], q4=GAPPY.q4[300:]), {}, "'q0', 'q4' are never answered in the same row"),
        (GAPPY, {"missing": "mean"}, "Leave missing out"),
        (GAPPY, {"dynamics": 1}, "Leave dynamics out"),
    ],
)
def test_what_cannot_be_fitted_is_named(X, options, text):
    with pytest.raises(ValueError, match=text):
        model(**options).fit(X)


@pytest.mark.parametrize("rule", ["parallel", "bic", "minka"])
@pytest.mark.filterwarnings("ignore:The polychoric correlations were not")
def test_a_rule_finds_the_traits_among_rare_answers(rule):
    X = answers(1500, 3, 0.75, [[-1.8], [1.8], [1.3], [0.0], [-0.7], [0.9]])
    assert model(rule, n_init=1).fit(X).n_components_ == 3


@pytest.mark.filterwarnings("ignore:The polychoric correlations were not")
def test_parallel_analysis_keeps_to_one_trait_where_the_rule_for_normal_rows_does_not():
    summary = summarize(answers(500, 1, 0.5, [[1.3], [-1.3]] * 12))
    assert model("parallel", n_init=1).fit(summary).n_components_ == 1
    assert (np.linalg.eigvalsh(summary.correlation) > (1 + np.sqrt(24 / 500)) ** 2).sum() > 2


def test_scores_are_posterior_means():
    fitted = model().fit(GAPPY)
    grid = np.linspace(-6, 6, 241)
    edges = np.pad(np.nan_to_num(fitted.thresholds_, nan=99), ((0, 0), (1, 1)), constant_values=(-99, 99))
    standard = (edges[..., None] - fitted.components_[0, :, None, None] * grid) / fitted.uniqueness_[
        :, None, None
    ] ** 0.5
    chances = np.log(np.diff(ndtr(standard), axis=1) + 1e-300)
    rows = [sum(chances[at, int(code)] for at, code in enumerate(row) if code == code) for row in GAPPY.to_numpy()]
    assert_allclose(np.ravel(fitted.transform(GAPPY)), softmax(rows - grid**2 / 2, axis=1) @ grid, atol=0.01)
    unseen, highest, empty = np.asarray(
        fitted.transform(pd.DataFrame([[5] * 6, GAPPY.max().values, [np.nan] * 6], columns=GAPPY.columns))
    )
    assert unseen == highest
    assert np.isnan(empty)


def test_a_rotated_model_recovers_what_was_planted():
    X = answers(5000, 2)
    fitted = model(2, rotation="oblimin").fit(X)
    assert_allclose(fitted.loadings().max(axis=1), 0.7, atol=0.05)
    assert_allclose(np.std(np.asarray(fitted.transform(X)), axis=0), fitted.determinacy_, atol=0.02)
    assert_allclose(np.cov(np.transpose(fitted.transform(X, "ten_berge"))), fitted.factor_correlation_, atol=0.03)


def test_nothing_is_given_that_needs_normal_rows():
    fitted = model().fit(GAPPY)
    assert np.isnan([fitted.chi_square_, fitted.p_value_, fitted.log_likelihood_]).all()
    assert list(fitted.fit_indices(GAPPY).dropna().index) == ["dof", "srmr"]
    assert np.isnan(fitted.summary_.adequacy().p_value)
    for name in ("score", "score_samples", "bic", "monitor", "contributions", "impute", "standard_errors"):
        with pytest.raises(ValueError, match=r"(?i)polychoric"):
            getattr(fitted, name)(GAPPY)
    with pytest.raises(ValueError, match="parallel"):
        sfa.select(fitted, GAPPY, n_components=[1, 2])
    with pytest.raises(ValueError, match="not the data"):
        fitted.reliability(GAPPY[1:])


@pytest.mark.slow
def test_the_bootstrap_resamples_polychorics():
    fitted = sfa.FactorAnalysis(1).fit(summarize(GAPPY))
    low, middle, high = sfa.bootstrap(fitted, GAPPY, 40).components.to_numpy()[:, 0]
    assert_allclose(middle, fitted.components_[0], atol=1e-6)
    assert ((low < 0.72) & (high > 0.68) & (high - low < 0.35)).all()


def test_reliability_has_the_textbook_values_whichever_items_are_reversed(tmp_path):
    pattern = np.kron(np.eye(2), [[0.8], [0.7], [0.6], [0.5]]) * [1, 0.9]
    common = pattern @ [[1, 0.4], [0.4, 1]] @ pattern.T
    matrix = common + np.diag(1 - common.diagonal())
    expected = []
    for items in (np.arange(8), np.arange(4), np.arange(4, 8)):
        total = matrix[np.ix_(items, items)].sum()
        mean = (total - len(items)) / len(items) / (len(items) - 1)
        expected.append([len(items) * mean / (1 + (len(items) - 1) * mean), common[np.ix_(items, items)].sum() / total])
    scale = np.array([1, -2, 3, 1, -1, 5, 1, -1])
    summary = sfa.Summary.from_covariance(matrix * np.outer(scale, scale), 500)
    sfa.FactorAnalysis(2, rotation="oblimin").fit(summary).save(tmp_path / "m.zarr")
    found = sfa.load(tmp_path / "m.zarr").reliability()
    assert list(found.index) == ["all", 0, 1]
    assert_allclose(found[["alpha", "omega"]], expected, atol=1e-6)


def test_a_summary_of_pearsons_shows_ranges_and_reliability():
    X = GAPPY.assign(q2=GAPPY.q2 * 3 + 1)
    text = sfa.FactorAnalysis(1).fit(X).summary(X)
    assert all(part in text for part in ("1 to 13", "0 to 1", "alpha", "omega"))
