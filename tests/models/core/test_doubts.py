"""Ids, dates, published matrices and mixed units stop a fit, and the advice leads to the right one."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.base import clone
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app

ROWS = 200
DAYS = pd.date_range("2015", periods=ROWS)
SHUFFLED = np.random.default_rng(1).permutation(ROWS)
BY_VALUES = {
    "row numbers": np.arange(ROWS),
    "shuffled": 1001 + SHUFFLED,
    "days": DAYS.strftime("%Y%m%d").astype(int),
    "months": pd.date_range("1990", periods=ROWS, freq="MS").strftime("%Y%m").astype(int),
    "years": 1980 + SHUFFLED % 30,
    "seconds": 1_600_000_000 + 3600 * SHUFFLED,
    "milliseconds": 1_600_000_000_000 + 60_000 * SHUFFLED,
}
BY_NAME = {"SubjectID": SHUFFLED % 20, "id": 7 * SHUFFLED**2, "Date": 42_000 + 7 * SHUFFLED, "time": SHUFFLED / 250}
BY_NAME |= {"Month": 5 + SHUFFLED % 5, "day": 43_000 + SHUFFLED**1.5 // 1, "JD": 2_451_545.5 + SHUFFLED**1.5}


def items():
    rng = np.random.default_rng(0)
    return pd.DataFrame(3 + rng.normal(size=(ROWS, 1)) + rng.normal(size=(ROWS, 6)), columns=list("abcdef"))


def stop(name, call, *arguments):
    with pytest.raises(sfa.DoubtError) as raised:
        call(*arguments)
    assert raised.value.name == name
    return str(raised.value)


@pytest.mark.parametrize("model", [sfa.PCA(1, standardize=True), sfa.FactorAnalysis(1)], ids=["pca", "fa"])
@pytest.mark.parametrize("kind", BY_VALUES)
def test_ids_and_dates_are_known_by_their_values(kind, model):
    frame = items().assign(g=BY_VALUES[kind])
    assert "'g'" in stop("id_columns", model.fit, frame)
    assert "'x6'" in stop("id_columns", model.fit, frame.to_numpy())
    masked = clone(model).set_params(feature_weights=[1] * 6 + [0]).fit(frame)
    assert masked.components_[:, :6] == pytest.approx(clone(model).fit(items()).components_, abs=1e-4)


@pytest.mark.parametrize("name", BY_NAME)
def test_ids_and_dates_are_known_by_their_names(name, tmp_path):
    pytest.importorskip("pyarrow")
    items().assign(**{name: BY_NAME[name]}).to_csv(tmp_path / "a.csv", index=False)
    assert f"index=['{name}']" in stop("id_columns", sfa.PCA(1).fit, tmp_path / "a.csv")
    assert sfa.PCA(1).fit(sfa.open_data(tmp_path / "a.csv", index=[name])).n_features_in_ == 6


@pytest.mark.parametrize("way", [sfa.FactorAnalysis(1).fit, sfa.PCA(1).partial_fit, sfa.summarize])
def test_a_published_matrix_is_not_taken_for_rows(way):
    assert "correlation matrix" in stop("matrix_as_rows", way, items().corr().round(2))
    assert "covariance matrix" in stop("matrix_as_rows", way, items().cov().to_numpy())
    stop("matrix_as_rows", way, items().corr().where(np.tri(6, dtype=bool)))


def test_the_command_fits_a_published_matrix(tmp_path):
    pytest.importorskip("pyarrow")
    items().corr().to_csv(tmp_path / "r.csv")
    command = ["fit", str(tmp_path / "r.csv"), "--model", "fa", "-k", "1", "-o", str(tmp_path / "m.zarr")]
    assert CliRunner().invoke(app, [*command, "--n-samples", str(ROWS)]).exit_code == 0
    model, right = sfa.load(tmp_path / "m.zarr"), sfa.FactorAnalysis(1).fit(items())
    assert model.uniqueness_ == pytest.approx(right.uniqueness_, abs=1e-5)
    assert model.chi_square_ == pytest.approx(right.chi_square_, rel=1e-4)
    assert list(model.feature_names_in_) == list("abcdef")


def test_a_model_of_correlations_takes_only_standardized_rows():
    raw = items()
    model = sfa.FactorAnalysis(1).fit(sfa.Summary.from_covariance(raw.corr(), ROWS))
    for use in (model.transform, model.score, model.partial_fit):
        stop("raw_rows", use, raw)
    stop("raw_rows", model.transform, raw - raw.mean())
    stop("raw_rows", model.score, sfa.summarize(raw))
    right = sfa.FactorAnalysis(1).fit(raw).transform(raw)
    assert np.asarray(model.transform((raw - raw.mean()) / raw.std())) == pytest.approx(np.asarray(right), abs=1e-4)


def test_different_units_need_a_word_on_standardize():
    values = items().to_numpy()
    dims = ("time", "x")
    data = xr.Dataset({"t": (dims, values[:, :3], {"units": "K"}), "p": (dims, values[:, 3:], {"units": "Pa"})})
    for fit in (sfa.PCA(1).fit, clone(sfa.PPCA(1)).fit, sfa.PCA(1).partial_fit, lambda x: sfa.MCA(1).fit(x.t, x)):
        assert "(K, Pa)" in stop("units", fit, data)
    stop("units", sfa.PCA(1).fit, sfa.summarize(data))
    as_they_are = clone(sfa.PCA(1, standardize=False)).fit(data)
    assert not as_they_are.warnings_
    assert as_they_are.components_ == pytest.approx(sfa.PCA(1).fit(values).components_)
    assert sfa.PCA(1, standardize="variable").fit(data).n_features_in_ == sfa.FactorAnalysis(1).fit(data).n_features_in_
    assert sfa.PCA().get_params() == sfa.PCA(standardize=False).get_params()


def test_the_manual_lists_every_doubt():
    package = Path(sfa.__file__).parent
    source = "".join(path.read_text("utf-8") for path in package.rglob("*.py"))
    manual = (Path(__file__).parents[3] / "docs/reading.md").read_text("utf-8")
    raised = set(re.findall(r'\b(?:doubt|DoubtError)\(\s*"(\w+)"', source))
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", manual)) == raised
