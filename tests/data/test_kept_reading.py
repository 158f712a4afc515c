"""A model reads new input as its training input was read, and `open_data` takes objects in memory."""

import json

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.data.reading import KeptReading
from tests.planted import linear

LEVELS = ["never", "seldom", "often", "always"]
CLEAN = linear(60, 4, 2)
CLEAN[::7, 2] = np.nan
CODED = np.nan_to_num(CLEAN, nan=-200)


def frame(values):
    return pd.DataFrame(values, columns=list("abcd"))


def field(values):
    return xr.DataArray(values, {"x": [1, 2, 3, 4]}, ("time", "x"), name="v")


def polars(values):
    return pytest.importorskip("polars").DataFrame(values, list("abcd"))


def arrow(values):
    return pytest.importorskip("pyarrow").table(frame(values))


def pca():
    return sfa.PCA(2, missing="mean")


@pytest.fixture(scope="module")
def scores():
    return pca().fit_transform(CLEAN)


@pytest.mark.parametrize(
    "kind",
    [
        *(np.array, scipy.sparse.csr_array, frame, polars, arrow, field),
        lambda values: da.from_array(values, (25, 3)),
        lambda values: field(values).chunk(time=25).to_dataset(),
    ],
)
def test_a_code_is_a_gap_in_any_object_and_in_new_data(kind, scores):
    data = kind(CODED.copy())
    model = pca().fit(sfa.open_data(data, missing_value=-200))
    found = model.transform(data)
    assert model.reading_.missing_value == (-200,)
    assert type(found) is type(pca().fit_transform(kind(np.nan_to_num(CLEAN))))
    assert_allclose(found, scores, atol=1e-9)
    assert_allclose(model.transform(CODED), scores, atol=1e-9)


def test_the_reading_is_saved_and_the_call_overrides_it(tmp_path, scores):
    np.save(tmp_path / "x.npy", CODED)
    pca().fit(sfa.open_data(tmp_path / "x.npy", missing_value=[-200, np.inf])).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model")
    assert_allclose(model.transform(tmp_path / "x.npy"), scores, atol=1e-9)
    assert_allclose(model.transform(sfa.open_data(tmp_path / "x.npy")), scores, atol=1e-9)
    as_data = model.transform(sfa.open_data(np.nan_to_num(CLEAN, nan=0.5), missing_value=[]))
    assert_allclose(model.transform(sfa.open_data(np.nan_to_num(CLEAN, nan=0.5), missing_value=0.5)), scores, atol=1e-9)
    assert not np.allclose(as_data, scores)
    assert pca().fit(CLEAN).reading_ is None


def test_a_level_carries_over_and_a_period_does_not(tmp_path):
    coords = {"time": pd.date_range("2000", periods=30), "level": [500, 850], "x": [1, 2, 3, 4]}
    xr.DataArray(linear(30, 8, 2).reshape(30, 2, 4), coords, name="v").to_netcdf(tmp_path / "x.nc")
    sel = {"level": 500, "x": slice(2, 4), "time": "2000-01-01:2000-01-20"}
    pca().fit(sfa.open_data(tmp_path / "x.nc", sel=sel)).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model")
    assert model.reading_.sel == {"level": 500, "x": slice(2, 4)}
    assert model.transform(tmp_path / "x.nc").shape == (30, 2)


def test_a_packed_code_is_not_sought_in_unpacked_values(tmp_path):
    stored = np.random.default_rng(0).integers(1, 9, (40, 4)).astype("i2")
    stored[0, 0] = 0
    field(stored).assign_attrs(add_offset=-4.0).to_netcdf(tmp_path / "x.nc")
    opened = sfa.open_data(tmp_path / "x.nc", missing_value=0)
    model = pca().fit(opened)
    expected = model.transform(opened).values
    assert_allclose(model.transform(opened["v"].values), expected)
    assert_allclose(model.transform(field(opened["v"].values)), expected)
    assert_allclose(model.transform(xr.load_dataset(tmp_path / "x.nc")), expected)


def test_text_options_suit_only_files_like_the_first(tmp_path, scores):
    pytest.importorskip("pyarrow")
    table = frame(CODED).assign(site=[f"s{row}" for row in range(60)])
    (tmp_path / "x.csv").write_text("A title\n" + table.to_csv(index=False))
    table.drop(columns="site").to_parquet(tmp_path / "x.parquet")
    model = pca().fit(sfa.open_data(tmp_path / "x.csv", header=2, index="site", missing_value=-200))
    assert list(model.transform(tmp_path / "x.csv")["site"].values) == list(table.site)
    sfa.write(model.reconstruct(tmp_path / "x.csv"), tmp_path / "filled.csv")
    assert model.transform(tmp_path / "filled.csv").shape == (60, 2)
    for new in (tmp_path / "x.csv", tmp_path / "x.parquet", table):
        assert_allclose(model.transform(new), scores, atol=1e-9)


@pytest.mark.parametrize("kind", ["pandas", "text", "arrow", "polars", "parquet"])
def test_ordered_categories_keep_their_ranks(kind, tmp_path):
    ranks = np.random.default_rng(0).integers(0, 4, (80, 4))
    answers = frame(ranks).apply(lambda column: pd.Categorical.from_codes(column, LEVELS, ordered=True))
    model = pca().fit(answers)
    assert_allclose(pca().fit(sfa.open_data(answers, missing_value=3)).mean_, ranks.mean(0))  # a code is no rank

    def given(table):
        if kind in ("pandas", "text"):
            return table.astype(str) if kind == "text" else table
        columns = pytest.importorskip("pyarrow").table(table)
        if kind == "parquet":
            table.to_parquet(tmp_path / "x.parquet")
            return tmp_path / "x.parquet"
        return columns if kind == "arrow" else pytest.importorskip("polars").from_arrow(columns)

    turned = answers.apply(lambda column: column.cat.reorder_categories(LEVELS[::-1]))
    assert_allclose(model.transform(given(turned)), pca().fit_transform(ranks), atol=1e-9)
    with pytest.raises(ValueError, match="'daily'"):
        model.transform(given(answers.assign(a=answers.a.cat.rename_categories({"often": "daily"}))))


def test_columns_labels_and_text_codes_of_a_frame(scores):
    table = frame(CLEAN).astype({"c": object}).fillna({"c": "refused"}).assign(who="x", weight=1.0, note="y")
    opened = sfa.open_data(table, [*"abcd", "weight"], index="who", missing_value="refused")
    model = pca().fit(opened, sample_weight="weight")
    assert_allclose(model.transform(table), scores, atol=1e-9)
    with pytest.raises(ValueError, match="delimiter does not apply"):
        sfa.open_data(table, delimiter=";")


def test_a_model_of_a_layer_reads_that_layer():
    anndata = pytest.importorskip("anndata")
    counts = linear(60, 4, 2)
    cells = anndata.AnnData(counts**2, layers={"counts": counts})
    model = pca().fit(sfa.open_data(cells, "counts"))
    assert_allclose(model.transform(cells), pca().fit_transform(counts), atol=1e-9)
    assert_allclose(model.transform(sfa.open_data(cells, "X")), model.transform(counts**2))
    with pytest.raises(ValueError, match="no layer 'counts'"):
        model.transform(anndata.AnnData(counts))


def test_each_of_two_fields_and_later_batches_are_read_alike():
    other = linear(60, 3, 2)
    pair = sfa.MCA(1).fit(sfa.open_data(CODED, missing_value=-200), other)
    assert pair.reading_[1] is None
    assert_allclose(pair.transform(CODED), sfa.MCA(1).fit(CLEAN, other).transform(CLEAN))
    model = sfa.PCA(2, missing="drop_rows").partial_fit(sfa.open_data(CODED[:30], missing_value=-200))
    assert_allclose(model.partial_fit(CODED[30:]).mean_, frame(CLEAN).dropna().mean())


def test_an_update_reads_as_the_model_that_it_starts_from(tmp_path):
    estimator = sfa.PCA(2, missing="drop_rows")
    start = sfa.PCA(2, missing="drop_rows").fit(sfa.open_data(CODED[:20], missing_value=-200))
    np.save(tmp_path / "1.npy", CODED[20:40])
    with dask.config.set({"scalable_fa.trust": ["seen_rows"]}):
        sfa.update(estimator, f"{tmp_path}/*.npy", tmp_path / "state", start_from=start)
    np.save(tmp_path / "2.npy", CODED[40:])
    sfa.update(estimator, f"{tmp_path}/*.npy", tmp_path / "state")
    assert_allclose(sfa.load(tmp_path / "state/latest.zarr").mean_, frame(CLEAN).dropna().mean())


def test_the_stored_form_of_a_reading_keeps_its_meaning():
    stored = {
        "index": ["site"],
        "missing_value": ["-200.0", "inf", "n/a"],
        "sel": {"level": 500, "lat": {"from": 20, "to": None}},
        "kind": "table",
        "categories": {"a": LEVELS},
        "text_labels": ["site"],
    }
    reading = KeptReading.from_json(stored)
    assert (reading.numeric_codes, reading.sel["lat"]) == ((-200, np.inf), slice(20, None))
    assert json.loads(json.dumps(reading.as_json())) == stored
