"""Parquet as Spark, Hive, pandas, Polars and DuckDB write it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from scalable_fa.data.formats.tables import stored

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
VALUES = np.random.default_rng(0).normal(size=(600, 3))
FRAME = pd.DataFrame(VALUES, columns=["a", "b", "c"])


@pytest.mark.parametrize("pattern", ["", "*", "**/*.parquet"])
@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_partition_keys_are_labels(tmp_path, writer, pattern):
    rows = FRAME.assign(site=["007", "a b/c", "12"] * 200, year=[2023, 2024] * 300)
    folder = tmp_path / "run=1"
    if writer == "pandas":
        rows.to_parquet(folder, partition_cols=["site", "year"])
    elif writer == "polars":
        pytest.importorskip("polars").from_pandas(rows).write_parquet(folder, partition_by=["site", "year"])
    else:
        pytest.importorskip("duckdb").from_df(rows).write_parquet(str(folder), partition_by=["site", "year"])
    table = pickle.loads(pickle.dumps(sfa.open_data(f"{folder}/{pattern}")))
    assert "run" not in table.coords
    read = table.to_pandas().assign(site=table.site.values, year=table.year.values)
    assert read.sort_values("a").values.tolist() == rows.sort_values("a").values.tolist()
    assert sfa.PCA(1).fit(sfa.open_data(folder, index="year", sel={"year": 2024})).n_samples_ == 300


def test_hive_files_have_no_suffix_and_keys_may_be_null(tmp_path):
    for day, name in [("2024-01-01", "000000_0"), ("__HIVE_DEFAULT_PARTITION__", "part.parquet.gzip")]:
        (tmp_path / f"day={day}").mkdir()
        FRAME.to_parquet(tmp_path / f"day={day}" / name)
    FRAME.to_parquet(tmp_path / "old.parquet.bak")
    (tmp_path / "README").write_text("PAR1 is the light at the first sensor.")
    assert_array_equal(sfa.open_data(tmp_path).day, np.array(["2024-01-01", "NaT"], "M8[us]").repeat(600))
    assert_array_equal(sfa.open_data(tmp_path / "day=2024-01-01/000000_0"), VALUES)


def spark_vector(number, row):
    if np.isnan(row).all():
        return None
    if number % 2:
        return {"type": 1, "size": None, "indices": None, "values": list(row)}
    return {"type": 0, "size": len(row), "indices": list(np.flatnonzero(row)), "values": list(row[row != 0])}


@pytest.mark.parametrize("group_rows", [7, 600])
@pytest.mark.parametrize("kind", ["list", "fixed", "spark"])
def test_a_column_of_vectors_is_features(tmp_path, kind, group_rows, monkeypatch):
    monkeypatch.setattr(stored, "BATCH_BYTES", 1)
    values = np.maximum(VALUES, 0)
    if kind == "fixed":
        column = pa.FixedSizeListArray.from_arrays(values.ravel(), 3)
    else:
        values[:60] = values[301] = np.nan
        lists = [None if np.isnan(row).all() else row for row in values]
        column = pa.array(lists if kind == "list" else list(map(spark_vector, range(600), values)))
    table = pa.table({"x": VALUES[:, 0], "v": column})
    pq.write_table(table[:0], tmp_path / "0.parquet")
    pq.write_table(table, tmp_path / "1.parquet", row_group_size=group_rows)
    whole = sfa.open_data(tmp_path)
    assert list(whole.feature.values) == ["x", "v[0]", "v[1]", "v[2]"]
    assert_array_equal(whole[500:], np.c_[VALUES[:, 0], values][500:])
    assert_array_equal(sfa.open_data(tmp_path, "v"), values)
    model = sfa.PCA(1).fit(sfa.open_data(tmp_path, ["v[2]", "v[0]"]))
    assert_allclose(model.mean_, np.nanmean(values, axis=0)[[2, 0]])
    assert np.shape(model.transform(tmp_path)) == (600, 1)


def test_vectors_of_several_lengths_are_refused_unless_they_are_left_out(tmp_path):
    FRAME.assign(v=[[1.0], [1.0, 2.0]] * 300).to_parquet(tmp_path / "x.parquet")
    with pytest.raises(ValueError, match="differ in length"):
        sfa.PCA(1).fit(tmp_path / "x.parquet")
    assert_array_equal(sfa.open_data(tmp_path / "x.parquet", ["a", "b", "c"]), VALUES)


def test_the_index_that_pandas_stored_is_no_feature(tmp_path):
    rows = FRAME.query("a > 0")
    rows.to_parquet(tmp_path / "x.parquet")
    for data in (pq.read_table(tmp_path), pytest.importorskip("pyarrow.dataset").dataset(tmp_path)):
        assert_allclose(sfa.PCA(1).fit(data).mean_, rows.mean())


def test_categories_without_a_stored_order_are_refused(tmp_path):
    ranked = pd.Categorical(["high", "low"] * 300, ["low", "high"], ordered=True)
    FRAME.assign(q=ranked).to_parquet(tmp_path / "ranked.parquet", use_dictionary=False)
    FRAME.assign(q=pd.Categorical([1, 2] * 300)).to_parquet(tmp_path / "codes.parquet")
    for name in ("ranked.parquet", "codes.parquet"):
        with pytest.raises(ValueError, match=r"categories.*'q'|'q'.*categories"):
            sfa.open_data(tmp_path / name)
    assert_array_equal(sfa.open_data(tmp_path / "codes.parquet", index="q").q, [1, 2] * 300)


def test_a_zoned_time_is_an_instant(tmp_path):
    times = pd.date_range("2024-10-27", periods=600, freq="min", tz="Europe/Berlin")
    FRAME.assign(time=times).to_parquet(tmp_path / "x.parquet")
    assert_array_equal(sfa.open_data(tmp_path / "x.parquet", index="time").time, times.tz_convert(None))


def test_partitions_of_text_agree_on_their_labels(tmp_path):
    for site, first in [("a", "1"), ("b", "007")]:
        (tmp_path / f"site={site}").mkdir()
        (tmp_path / f"site={site}/part.csv").write_text(f"id,x,y\n{first},1,2\n2,3,5\n")
    table = sfa.open_data(tmp_path, index="id")
    assert list(table.id.values) == ["1", "2", "007", "2"]
    assert list(table.site.values) == ["a", "a", "b", "b"]


def test_a_code_for_gaps_is_not_sought_among_ranks(tmp_path):
    ranks = np.arange(40) % 5
    frame = pd.DataFrame({"answer": pd.Categorical.from_codes(ranks, list("abcde"), ordered=True), "count": ranks})
    frame.to_parquet(tmp_path / "a.parquet")
    expected = np.c_[ranks, np.where(ranks == 3, np.nan, ranks)]
    assert_array_equal(sfa.open_data(tmp_path / "a.parquet", missing_value=3), expected)
