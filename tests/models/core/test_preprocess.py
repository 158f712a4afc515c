"""`preprocess` gives what the same steps give when they are done by hand, and the way back gives input units."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from tests.planted import stored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")
COUNTS = ["total", "log1p"]
slow = pytest.mark.slow


def counts(rows=200, width=30, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.poisson(np.exp(rng.normal(size=(rows, 3)) @ rng.normal(size=(3, width)) / 2 - 1))
    values[[5, -1]] = 0
    return values


def by_hand(values):
    totals = np.nansum(values, axis=1, keepdims=True, dtype=float)
    return np.log1p(1e4 * values.astype(float) / np.where(totals, totals, 1))


def chlorophyll(rows=120, width=12, gaps=0.0, seed=0):
    rng = np.random.default_rng(seed)
    logs = rng.normal(size=(rows, 2)) @ rng.normal(size=(2, width)) / 2 + 0.4 * rng.normal(size=(rows, width)) - 1
    coords = {"time": pd.date_range("2000", periods=rows, freq="MS"), "x": np.arange(width)}
    whole = xr.DataArray(np.exp(logs), coords, name="chl", attrs={"units": "mg m-3"})
    return whole.where(rng.random(whole.shape) >= gaps)


def with_duplicates(values):
    half = scipy.sparse.csr_array(values / 2)
    return scipy.sparse.csr_array((half.data.repeat(2), half.indices.repeat(2), 2 * half.indptr), half.shape)


CONTAINERS = {
    "bytes": lambda values: values.astype("u1"),
    "sparse": lambda values: scipy.sparse.csc_matrix(values.astype("f4")),
    "duplicates": with_duplicates,
    "dask": lambda values: da.from_array(values, (70, 11)),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram", "krylov"])
def test_totals_count_masked_features_on_every_route(solver, container):
    raw = counts()
    mask = np.arange(30) % 3 > 0
    X = CONTAINERS[container](raw)
    model = sfa.PCA(3, preprocess=COUNTS, feature_weights=mask, solver=solver).fit(X)
    logs = by_hand(raw)[:, mask]
    assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.cov(logs.T))[:-4:-1], rtol=1e-5)
    assert_allclose(model.transform(X), (logs - logs.mean(0)) @ model.components_[:, mask].T, atol=1e-4)
    assert_array_equal(X.toarray() if scipy.sparse.issparse(X) else X, raw)


@pytest.mark.parametrize("gaps", [False, True])
def test_thinned_blocks_are_joined_with_their_weights(gaps, monkeypatch):
    monkeypatch.setattr("scalable_fa.engine.budget.schedule._target_rows", lambda *_: 10)
    monkeypatch.setattr("scalable_fa.engine.graphs.blocks_per_task", lambda *_: 7)
    raw = counts(200, 60).astype(float)
    raw[[33, 150], 6] = np.nan if gaps else 1
    weights = np.arange(200) % 3
    options = {"feature_weights": np.arange(60) % 6 == 0, "missing": "mean"}
    model = sfa.PCA(2, preprocess=COUNTS, **options).fit(scipy.sparse.csr_array(raw), sample_weight=weights)
    assert_allclose(model.components_, sfa.PCA(2, **options).fit(by_hand(raw), sample_weight=weights).components_)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_the_steps_take_no_extra_pass_and_the_plan_holds(solver, tmp_path):
    stored(tmp_path / "x.zarr", counts(), (50, 10))
    model = sfa.PCA(2, preprocess=COUNTS, solver=solver)
    assert sfa.plan(model, tmp_path / "x.zarr").passes == model.fit(tmp_path / "x.zarr").n_passes_ == 1


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(sfa.FactorAnalysis(2), marks=slow),
        pytest.param(sfa.ICA(2), marks=slow),
        sfa.PPCA(2, climatology="season", detrend=True),
        pytest.param(sfa.PPCA(2, dynamics=1), marks=slow),
        pytest.param(sfa.MixtureOfFactorAnalyzers(n_clusters=2, n_components=1, n_init=1, max_iter=10), marks=slow),
    ],
)
def test_every_model_is_that_of_the_logarithms(model, tmp_path):
    X = chlorophyll(gaps=0.005)
    plain = pickle.loads(pickle.dumps(model)).fit(np.log(X))
    model.set_params(preprocess="log").fit(X).save(tmp_path / "model.zarr")
    model = pickle.loads(pickle.dumps(sfa.load(tmp_path / "model.zarr")))
    assert model.preprocess == "log"
    assert_allclose(model.transform(X), plain.transform(np.log(X)), atol=1e-8)
    assert_allclose(model.reconstruct(X), np.exp(plain.reconstruct(np.log(X))))
    assert "units" not in model.patterns("mean").attrs
    if hasattr(model, "impute"):
        assert_allclose(model.impute(X), np.exp(plain.impute(np.log(X))))
    if hasattr(model, "remove"):
        assert_allclose(model.remove(X, 0), np.exp(plain.remove(np.log(X), 0)))
    if getattr(model, "dynamics", 0):
        assert_allclose(model.forecast(X, 3), np.exp(plain.forecast(np.log(X), 3)))


@slow
def test_fills_are_positive_and_their_deviations_hold_in_input_units():
    whole = chlorophyll(1500).astype("f4")
    X = chlorophyll(1500, gaps=0.2).astype("f4")
    gaps = np.isnan(X.values)
    model = sfa.PPCA(2, preprocess="log").fit(X)
    filled, deviation = model.impute(X.chunk(time=400), return_std=True)
    assert filled.dtype == "f4" and (filled > 0).all() and deviation.units == filled.units == "mg m-3"
    assert_array_equal(filled.values[~gaps], X.values[~gaps])
    assert not deviation.values[~gaps].any()
    assert 0.93 < (abs(filled - whole) < 1.96 * deviation).values[gaps].mean() < 0.97
    assert_allclose(model.impute(X, bounds=(0.2, 1)).values[gaps], filled.values[gaps].clip(0.2, 1), rtol=1e-5)
    assert (model.sample(50) > 0).all()


def test_fills_get_their_rows_totals_back_and_reconstructions_do_not():
    X = counts().astype(float)
    X[::7, 3] = np.nan
    model = sfa.PPCA(2, preprocess=COUNTS).fit(X)
    plain = sfa.PPCA(2).fit(by_hand(X))
    filled = model.impute(scipy.sparse.csr_array(X))
    assert_array_equal(filled[~np.isnan(X)], X[~np.isnan(X)])
    expected = np.expm1(plain.impute(by_hand(X))) * np.nansum(X, axis=1, keepdims=True) / 1e4
    assert_allclose(filled, expected, atol=1e-6)
    assert_allclose(model.reconstruct(X), np.expm1(plain.reconstruct(by_hand(X))), atol=1e-6)
    assert_allclose(model.reconstruct(X), model.inverse_transform(model.transform(X)))


@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("step", "value"), [("log", 0), ("log1p", -1), ("sqrt", -2), ("total", -2), ("total", np.inf)])
def test_a_value_outside_the_domain_is_named_unless_it_does_not_count(step, value, sparse, solver):
    values = chlorophyll(40).values
    values[17, 4] = value
    X = scipy.sparse.csr_array(values) if sparse else pd.DataFrame(values).add_prefix("x")
    model = sfa.PCA(2, preprocess=step, solver=solver)
    message = rf"'{step}'.* {value:g} at row 17, column 4 \(x4\)"
    with pytest.raises(ValueError, match=message):
        model.fit(X)
    model.fit(X, sample_weight=np.arange(40) != 17)
    with pytest.raises(ValueError, match=message):
        model.transform(X)
    if step != "total":
        assert np.isfinite(model.set_params(feature_weights=np.arange(12) != 4).fit_transform(X)).all()


def test_codes_and_ids_raise_their_doubts_through_a_logarithm():
    X = chlorophyll().astype("f4")
    model = sfa.PCA(2, preprocess="log").fit(X)
    for code, text in ((9999, "9999"), (9.96921e36, "9.96921e")):
        coded = X.copy()
        coded[::9, 3] = code
        for use in (model.transform, model.fit):
            with pytest.raises(sfa.DoubtError, match=f"missing_value={text}"):
                use(coded)
    with pytest.raises(sfa.DoubtError, match="subject_id"):
        model.fit(pd.DataFrame(X.values).add_prefix("x").assign(subject_id=np.arange(1, 121)))


@pytest.mark.parametrize("steps", ["total", "sqrt", "log1p", COUNTS])
def test_raw_counts_raise_no_doubt(steps):
    raw = counts(300, 60)
    raw[:9, 0] = [81, 81, 81, 99, 99, 64, 9801, 7, 8]
    sfa.PCA(2, preprocess=steps).fit(scipy.sparse.csr_array(raw)).transform(raw)


def test_summaries_and_batches_know_their_steps():
    raw = counts()
    expected = sfa.PCA(2).fit(by_hand(raw))
    halves = [sfa.summarize(half, preprocess=COUNTS) for half in np.split(raw, 2)]
    grown = sfa.PCA(2, preprocess=COUNTS).partial_fit(raw[:100]).partial_fit(raw[100:])
    for model in (grown, sfa.PCA(2, preprocess=COUNTS).fit(sum(halves)), sfa.PCA(2).fit(sum(halves))):
        assert_allclose(model.transform(raw), expected.transform(by_hand(raw)), atol=1e-9)
    other = sfa.summarize(raw)
    for mix in (halves[0].__add__, grown.score, grown.partial_fit, grown.fit):
        with pytest.raises(ValueError, match="summed with preprocess=None"):
            mix(other)


@pytest.mark.parametrize("solver", [pytest.param("covariance", marks=slow), "gram"])
@pytest.mark.parametrize("options", [{}, {"lag": 1, "climatology": "season"}])
def test_each_of_two_fields_has_its_own_steps(options, solver, tmp_path):
    X, Y = chlorophyll(seed=1), chlorophyll(width=5, seed=1)
    shares = np.sqrt(1e4 * X / X.sum("x"))
    X = xr.Dataset({"a": X[:, :7], "b": X[:, 7:].rename(x="y")})
    expected = sfa.CCA(2, n_pcs=3, **options).fit(shares, np.log(Y))
    model = sfa.CCA(2, n_pcs=3, preprocess=(["total", "sqrt"], "log"), solver=solver, **options).fit(X, Y)
    model.save(tmp_path / "model.zarr")
    model = sfa.load(tmp_path / "model.zarr")
    assert_allclose(model.correlations_, expected.correlations_)
    assert_allclose(model.predict(X), np.exp(expected.predict(shares)))
    one = sfa.CCA(2, n_pcs=3, preprocess=(None, "log"), solver=solver, **options).fit(shares, Y)
    assert_allclose(one.correlations_, expected.correlations_)


def test_the_other_field_of_a_regression_is_taken_as_it_is():
    X, Y = chlorophyll(), chlorophyll(width=5)
    found = sfa.MCA(1, preprocess="log").fit(X, Y).regress(X, np.log(Y))
    xr.testing.assert_allclose(found, sfa.MCA(1).fit(np.log(X), np.log(Y)).regress(np.log(X), np.log(Y)))


@pytest.mark.parametrize("given", ["ln", ["log", 1], ["total", "total"], np.log, ("log", "sqrt")])
def test_wrong_steps_are_refused(given):
    with pytest.raises(ValueError, match="preprocess"):
        sfa.MCA(1, preprocess=given).fit(counts(), counts())


def test_a_checkpoint_knows_its_steps(tmp_path):
    for steps in ("sqrt", ["sqrt"]):
        sfa.PCA(2, preprocess=steps).fit(counts(), checkpoint=tmp_path / "progress")
    with pytest.raises(ValueError, match="preprocess"):
        sfa.PCA(2).fit(counts(), checkpoint=tmp_path / "progress")


@slow
@pytest.mark.parametrize("gaps", [0, 0.03])
def test_operations_on_whole_models_see_the_preprocessed_rows(gaps, tmp_path):
    found = []
    for steps, X in (("log", chlorophyll(240, gaps=gaps)), (None, np.log(chlorophyll(240, gaps=gaps)))):
        model = sfa.PPCA(2, preprocess=steps)
        results = [sfa.select(model, X, "cv", n_components=[1, 2]).table["cv"]]
        results += [sfa.select(model, X, "impute", n_components=[1, 2], folds=2).table.select_dtypes("number")]
        results += [model.fit(X).monitor(X)["t2"], sfa.bootstrap(model, X, 5).to_array().sum()]
        path, state = tmp_path / f"{steps}.zarr", tmp_path / f"{steps}-state"
        X[:200].to_zarr(path)
        sfa.update(model, path, state)
        X[200:].to_zarr(path, append_dim="time")
        sfa.update(model, path, state, score=True)
        found.append([*results, sfa.load(state / "latest.zarr").transform(X)])
    for ours, expected in zip(*found, strict=True):
        assert_allclose(ours, expected, rtol=1e-6, atol=1e-8)


def test_the_flag(tmp_path):
    np.save(path := str(tmp_path / "x.npy"), counts())
    flags = ["--model", "pca", "-k", "2", "--preprocess", "total,log1p", "-o", str(tmp_path / "model.zarr")]
    assert CliRunner().invoke(app, ["fit", path, *flags]).exit_code == 0
    model = sfa.load(tmp_path / "model.zarr")
    assert model.preprocess == COUNTS and "total, log1p" in model.summary()
    assert "'log' of preprocess" in CliRunner().invoke(app, ["inspect", path, "--preprocess", "log"]).output


@slow
def test_a_file_of_raw_counts_gives_scanpys_components(tmp_path):
    sc = pytest.importorskip("scanpy")
    anndata = pytest.importorskip("anndata")
    cells = anndata.AnnData(scipy.sparse.csr_matrix(counts(600, 300).astype("f4")))
    cells.var["highly_variable"] = mask = np.arange(300) % 4 == 0
    with anndata.settings.override(allow_write_nullable_strings=True):
        cells.write_h5ad(tmp_path / "cells.h5ad")
    model = sfa.PCA(3, preprocess=COUNTS, feature_weights=mask)
    scores = model.fit_transform(tmp_path / "cells.h5ad").values
    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    sc.pp.pca(cells, 3)
    assert model.n_passes_ == 1
    assert_allclose(model.explained_variance_, cells.uns["pca"]["variance"], rtol=1e-4)
    assert_allclose(model.explained_variance_ratio_, cells.uns["pca"]["variance_ratio"], rtol=1e-4)
    assert_allclose(abs(scores), abs(cells.obsm["X_pca"]), atol=2e-3)
