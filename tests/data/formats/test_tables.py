"""Tables in and out: every kind gives the array's result, and CSV as people save it is read or explained."""

import gzip

import dask
import dask.array as da
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.data.formats.tables import delimited, parquet, spool, stored
from scalable_fa.data.output import stream

pa = pytest.importorskip("pyarrow")

pl = pytest.importorskip("polars")
dd = pytest.importorskip("dask.dataframe")

ITEMS = ["a", "b b", "c.1", "A", "é", "it's"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(600, 1)) * rng.uniform(1, 2, 6) + rng.normal(size=(600, 6))
    return pd.DataFrame(np.where(rng.random(values.shape) < 0.02, np.nan, values).round(3), columns=ITEMS)


@pytest.fixture(scope="module")
def model(frame):
    return sfa.FactorAnalysis(1).fit(frame)


@pytest.fixture
def labelled(frame):
    ids = ["=1+1", "NA", "007", "-5", 'a, "b"', *(f"p{number}" for number in range(595))]
    return frame.assign(id=ids, day=pd.date_range("2020", periods=600), w=np.arange(600) % 3)


@pytest.fixture
def small_runs(monkeypatch):
    """Even small tables are then read in many runs, spooled to disk, and written in many steps."""
    monkeypatch.setattr(stored, "BATCH_BYTES", 1)
    monkeypatch.setattr(spool, "IN_MEMORY_TO", 3000)
    monkeypatch.setattr(stream, "BATCH_BYTES", 80_000)


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def as_folder(frame, folder):
    for number, start in [(2, 0), (10, 250), (11, 600)]:
        (folder / f"day={number}").mkdir()
        part = frame[start : start + (250 if number == 2 else 350)]
        part[ITEMS if number == 2 else ITEMS[::-1]].to_parquet(folder / f"day={number}/part.parquet", index=False)
    (folder / "_SUCCESS").touch()
    return folder


def saved(frame, path, **options):
    (frame.to_parquet if str(path).endswith("parquet") else frame.to_csv)(path, index=False, **options)
    return path


KINDS = {
    "parquet": lambda frame, folder: saved(frame, folder / "t.parquet"),
    "row groups": lambda frame, folder: saved(frame, folder / "t.parquet", row_group_size=170),
    "folder": as_folder,
    "glob": lambda frame, folder: f"{as_folder(frame, folder)}/*/*.parquet",
    "csv": lambda frame, folder: saved(frame, folder / "it's [1].csv"),
    "csv files": lambda frame, folder: [saved(frame[:77], folder / "b.csv"), saved(frame[77:], folder / "a.csv")],
    "remote csv": lambda frame, _: saved(frame, "memory://tables/t.csv"),
    "remote parquet": lambda frame, _: saved(frame, "memory://tables/t.parquet"),
    "dask": lambda frame, _: dd.from_pandas(frame, npartitions=4),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "lazy polars": lambda frame, _: pl.from_pandas(frame).lazy(),
    "arrow": lambda frame, _: pa.Table.from_pandas(frame),
    "arrow dataset": lambda frame, _: pytest.importorskip("pyarrow.dataset").dataset(pa.Table.from_pandas(frame)),
}


@pytest.mark.usefixtures("small_runs", "small_blocks")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_every_kind_of_table_gives_the_same_fit_and_scores(frame, model, kind, tmp_path):
    table = KINDS[kind](frame, tmp_path)
    found = sfa.FactorAnalysis(1).fit(table)
    assert list(found.feature_names_in_) == ITEMS
    assert_allclose(found.components_, model.components_, atol=1e-8)
    assert_allclose(np.asarray(found.transform(table)), model.transform(frame), atol=1e-7)


@pytest.mark.parametrize("kind", ["pandas", "parquet", "csv", "dask", "polars", "lazy polars", "arrow"])
def test_new_data_may_have_more_columns_in_any_order_and_its_weights_among_them(frame, labelled, model, kind, tmp_path):
    make = KINDS.get(kind, lambda frame, _: frame)
    table = make(labelled[labelled.columns[::-1]], tmp_path)
    assert_allclose(np.asarray(model.transform(table)), model.transform(frame))
    assert_allclose(model.score(table, sample_weight="w"), model.score(frame, sample_weight=labelled.w))
    with pytest.raises((ValueError, TypeError), match=r"column '(day|id)'.*--index.*--var"):
        sfa.PCA(1).fit(table)
    weighted = sfa.summarize(make(labelled[["w", *ITEMS]], tmp_path), "w")
    assert_allclose(weighted.covariance, sfa.summarize(frame, labelled.w).covariance)
    with pytest.raises(ValueError, match="'b b'"):
        model.transform(make(frame.drop(columns="b b"), tmp_path))


@pytest.mark.parametrize("kind", ["pandas", "row groups", "dask", "polars", "arrow"])
def test_nullable_integers_booleans_and_ordered_categories_are_numbers(kind, tmp_path):
    levels = ["never", "seldom", "often"]
    table = pd.DataFrame(
        {
            "count": pd.array([1, None, 3, 7] * 50, "Int16"),
            "flag": pd.array([True, False, None, True] * 50, "boolean"),
            "answer": pd.Categorical(["often", None, "never", "often"] * 50, levels, ordered=True),
            "scale": pd.Categorical([5, 1, 1, None] * 50, [1, 3, 5], ordered=True),
        }
    )
    make = KINDS.get(kind, lambda frame, _: frame)
    if kind == "polars":
        table = table.astype({"answer": object, "scale": float})
        make = lambda frame, _: pl.from_pandas(frame).cast({"answer": pl.Enum(levels)})  # noqa: E731
    model = sfa.PCA(1, missing="mean").fit(make(table, tmp_path))
    assert_allclose(model.mean_, [11 / 3, 2 / 3, 4 / 3, 7 / 3])
    with pytest.raises(ValueError, match=r"'answer'.*(order|text)"):
        sfa.PCA(1).fit(KINDS.get(kind, make)(table.assign(answer=pd.Categorical(["a", "b"] * 100)), tmp_path))


def test_files_that_disagree_are_refused(frame, tmp_path):
    def ranked(*levels):
        return frame.assign(a=pd.Categorical(["x"] * 600, levels, ordered=True))

    saved(ranked("x", "y"), tmp_path / "1.parquet")
    for other, cause in [
        (ranked("w", "x"), r"categories of the column 'a' in .*2\.parquet"),
        (ranked("x", "y").assign(more=1), r"2\.parquet has the column\(s\) 'more'"),
        (frame[ITEMS[1:]], r"2\.parquet lacks the column\(s\) 'a'"),
    ]:
        saved(other, tmp_path / "2.parquet")
        with pytest.raises(ValueError, match=cause):
            sfa.open_data(tmp_path)


def edited(lines, number, text):
    return [*lines[:number], text, *lines[number:]]


SAVED_AS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").replace("c,1", "c.1"),
    "tabs": lambda text: text.replace(",", "\t"),
    "Excel": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "spaces": lambda text: text.replace(",", ", "),
    "NA": lambda text: text.replace(",,", ",NA,"),
    "other gaps": lambda text: text.replace(",,", ",NULL,", 1).replace("\n,", "\n#N/A,").replace(",\n", ",.\n"),
    "quoted": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "empty lines": lambda text: "\n" + text.replace("\n", "\n\n", 9) + "\n\n",
    "title": lambda text: "Wave 2, all sites\n\n" + text,
    "row names of ours": lambda text: "".join(
        f"{at or 'row_name'},{line}\n" for at, line in enumerate(text.splitlines())
    ),
    "last comma": lambda text: text.replace("\n", ",\n"),
    "R": lambda text: "".join(f'"{number or ""}",{line}\n' for number, line in enumerate(text.splitlines())),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_csv_as_people_save_it_has_the_clean_file_s_values(frame, way, tmp_path):
    (tmp_path / "t.csv").write_bytes(SAVED_AS[way](frame.to_csv(index=False)).encode())
    table = sfa.open_data(tmp_path / "t.csv")
    assert list(table.feature.values) == ITEMS
    assert_array_equal(table, frame)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: ["Wave 2,,,,,", *lines], "Line 1 .* title .* header=2"),
        (lambda lines: [*lines, "Source: us"], "Line 602 .* 1 field"),
        (lambda lines: edited(lines, 9, "1,2,3,4,5,6,7"), "Line 10 .* 7 field"),
        (lambda lines: edited(lines, 9, "1,oops,3,4,5,6"), "Line 10 .* 'oops' in the column 'b b'"),
        (lambda lines: [*lines, *lines[1:] * 40, "1,?,3,4,5,6"], r"Line 24602 .* '\?' in the column 'b b'"),
        (lambda lines: edited(lines, 9, '1,"1,234",3,4,5,6'), "'1,234'.*thousands"),
        (lambda lines: [lines[0], *["1,2,yes,4,5,6", "1,2,no,4,5,6"] * 3], "'c.1' .* text"),
        (lambda lines: lines[1:], "header=0"),
        (lambda lines: [lines[0].removeprefix("a,"), *lines[1:]], "fewer fields"),
        (lambda lines: [lines[0].replace("A", "a"), *lines[1:]], "more than one column named 'a'"),
        (lambda lines: [lines[0], "1,2,3,4,5,", "1,1,1,1,1,1", "2,3,4,5,6,1", ",,,,,"], "totals"),
        (lambda lines: [*lines, *(f"{line},x" for line in lines[:20])], "Line 602 .* 7 field"),
        (lambda lines: lines[:1], "no rows"),
    ],
)
def test_csv_that_is_ambiguous_or_broken_gets_its_cause(frame, change, cause, tmp_path):
    (tmp_path / "t.csv").write_text("\n".join(change(frame.to_csv(index=False).splitlines())) + "\n", "utf-8")
    with pytest.raises(ValueError, match=cause):
        sfa.open_data(tmp_path / "t.csv")


def test_csv_options(frame, tmp_path):
    text = frame.fillna(-99).to_csv(index=False)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(f"Wave 2,,,,,\n,,,,,\n{text}".encode()))
    assert_array_equal(sfa.open_data(tmp_path / "t.csv.gz", header=3, missing_value=-99), frame)
    np.savetxt(tmp_path / "t.txt", frame, delimiter=",")
    assert_array_equal(sfa.open_data(tmp_path / "t.txt", header=0), frame)
    (tmp_path / "t.csv").write_bytes(text.encode("cp1252"))
    with pytest.raises(ValueError, match=r"Line 1 .* encoding"):
        sfa.open_data(tmp_path / "t.csv", encoding="utf-8")


@pytest.mark.usefixtures("small_runs")
def test_a_csv_is_parsed_once_and_within_the_scratch_limit(frame, tmp_path, monkeypatch):
    parses = []
    pieces = delimited.CsvTable.pieces
    monkeypatch.setattr(delimited.CsvTable, "pieces", lambda *given: parses.append(1) or pieces(*given))
    path = saved(frame, tmp_path / "t.csv")
    model = sfa.FactorAnalysis(1)
    model.fit_transform(path).compute()
    assert len(parses) == 1 < model.n_iter_
    with dask.config.set({"scalable_fa.scratch": 0}), pytest.raises(OSError, match="--scratch"):
        model.fit(path)


@pytest.mark.usefixtures("small_runs", "small_blocks")
def test_a_large_row_group_is_decoded_once_and_only_in_the_wanted_columns(labelled, tmp_path, monkeypatch):
    begun = []
    batches = parquet.ParquetTable._batches
    monkeypatch.setattr(parquet.ParquetTable, "_batches", lambda *given: begun.append(given[1:]) or batches(*given))
    table = sfa.open_data(saved(labelled, tmp_path / "t.parquet", row_group_size=300), ["w", "a", "A"])
    sfa.summarize(table, "w", missing="drop_rows")
    assert sorted(begun) == [(("a", "A"), 0), (("a", "A"), 1), (("w",), 0), (("w",), 1)]
    for scratch in (None, 0):
        with dask.config.set({"scalable_fa.scratch": scratch}):
            assert_array_equal(table[570:], labelled[["w", "a", "A"]][570:])


def test_a_parquet_file_that_is_cut_short_or_damaged_is_named(frame, tmp_path):
    sfa.write(frame, tmp_path / "t.parquet")
    content = (tmp_path / "t.parquet").read_bytes()
    for broken, cause in [(content[:-9], "is unfinished"), (content[:999] + b"xyz" + content[1002:], "is damaged")]:
        (tmp_path / "t.parquet").write_bytes(broken)
        with pytest.raises(ValueError, match=rf"t\.parquet {cause}"):
            sfa.summarize(tmp_path / "t.parquet")


@pytest.mark.usefixtures("small_runs", "small_blocks")
@pytest.mark.parametrize("source", ["t.csv", "t.parquet"])
def test_scores_are_written_beside_their_labels(frame, labelled, model, source, tmp_path):
    labelled["w"] = labelled.w.where(labelled.w > 0)
    scores = model.transform(sfa.open_data(saved(labelled, tmp_path / source), index=["id", "day", "w"]))
    assert scores.dims == ("row", "component")
    assert scores.chunks and scores.id.chunks
    expected = labelled[["id", "day", "w"]].assign(scores_0=model.transform(frame)[:, 0])
    for name in ("s.parquet", "s.csv", "s.nc", "s.zarr"):
        sfa.write(scores, tmp_path / name)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "s.parquet"), expected, check_dtype=False)
    assert list(sfa.open_data(tmp_path / "s.nc").id.values) == list(sfa.open_data(tmp_path / "s.zarr").id.values)
    text = pd.read_csv(tmp_path / "s.csv", keep_default_na=False, na_values=[""], parse_dates=["day"])
    pd.testing.assert_frame_equal(text, expected.replace("=1+1", "'=1+1"), check_dtype=False)


def test_any_result_with_rows_is_a_table_and_never_replaces_another_kind_of_file(tmp_path):
    field = xr.DataArray(da.arange(12.0, chunks=4).reshape(3, 2, 2), {"site": ["@a", "b"]}, ("t", "site", "component"))
    sfa.write(field.rename("=x"), "memory://out/f.csv", overwrite=True)
    lines = fsspec.open("memory://out/f.csv", "r").open().read().splitlines()
    assert lines[:3] == ['"site","t","\'=x_0","\'=x_1"', '"\'@a",0,0,1', '"b",0,2,3']
    sfa.write(np.array([[1.5, np.nan]]), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == '"values_0","values_1"\n1.5,\n'
    (tmp_path / "a.csv").rename(tmp_path / "a.parquet")
    with pytest.raises(FileExistsError, match="not a Parquet file"):
        sfa.write(np.ones(3), tmp_path / "a.parquet", overwrite=True)
    with pytest.raises(ValueError, match="not one table"):
        sfa.write(sfa.PCA(1).fit(np.eye(3)).to_dataset(), tmp_path / "m.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


def test_commands_take_columns_by_name(frame, labelled, tmp_path):
    path = saved(labelled, tmp_path / "t.csv")
    options = ["--model", "fa", "-k", 1, "--sample-weight", "w", "--weighting", "sampling", "-o", tmp_path / "m"]
    run("fit", path, "--var", "a,b b, c.1", "--var", "A", *options)
    expected = sfa.FactorAnalysis(1, weighting="sampling").fit(frame[ITEMS[:4]], sample_weight=labelled.w)
    tables = expected.summary(labelled, "w").partition("Loadings")[2]
    assert "RMSEA" in tables
    assert tables in run("info", tmp_path / "m", path, "--sample-weight", "w")
    run(
        "impute", tmp_path / "m", path, "--index", "id", "--sel", "id=p1,p2", "--std", "-o", tmp_path / "filled.parquet"
    )
    filled = pd.read_parquet(tmp_path / "filled.parquet")
    assert list(filled) == ["id", *ITEMS[:4], *(f"{name}_std" for name in ITEMS[:4])]
    assert_allclose(filled[ITEMS[:4]], expected.impute(frame[6:8]))


def test_update_follows_a_folder_whose_new_files_sort_anywhere(labelled, tmp_path):
    rows = labelled.dropna().drop(columns=["day", "w"])
    (folder := tmp_path / "days").mkdir()
    options = {"index": "id", "score": True}
    for name, start in [("m", 0), ("z", 200), ("a", 400)]:
        saved(rows[start : start + 200], folder / f"{name}.parquet")
        outcome = sfa.update(sfa.PCA(2), folder, tmp_path / "state", **options)
        assert outcome.published["first_row"] == start
    assert list(xr.open_zarr(outcome.scored["path"]).id.values) == list(rows.id[400:])
    assert_allclose(sfa.load(tmp_path / "state/latest.zarr").summary_.covariance, rows[ITEMS].cov())
    folder = folder.rename(tmp_path / "moved")
    assert sfa.update(sfa.PCA(2), folder, tmp_path / "state", **options).published is None
    (folder / "b.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(sfa.TryLaterError, match="unfinished"):
        sfa.update(sfa.PCA(2), folder, tmp_path / "state", **options)
    (folder / "b.parquet").unlink()
    saved(rows[1:201], folder / "m.parquet")
    with pytest.raises(ValueError, match="was rewritten"):
        sfa.update(sfa.PCA(2), folder, tmp_path / "state", **options)


def test_decimal_commas_in_every_value_and_in_weights_among_the_labels(tmp_path):
    (tmp_path / "t.csv").write_text("a;b;w\n1,5;2,5;3,1\n2,2;1,5;4,70\n0,3;2,2;5,9\n")
    summary = sfa.summarize(sfa.open_data(tmp_path / "t.csv", index="w"), "w")
    assert_allclose(summary.mean, np.average([[1.5, 2.5], [2.2, 1.5], [0.3, 2.2]], 0, [3.1, 4.7, 5.9]))


def test_labels_keep_their_meaning(frame, tmp_path):
    months = pd.date_range("2000", periods=3, freq="MS", name="id")
    for index, expected in [
        (months.tz_localize("Europe/Berlin"), months - pd.Timedelta(hours=1)),
        (months.to_period(), months),
        (pd.RangeIndex(1000, 1006, 2, name="id"), [1000, 1002, 1004]),
    ]:
        frame[:3].set_axis(index).to_parquet(tmp_path / "t.parquet")
        assert_array_equal(sfa.open_data(tmp_path / "t.parquet").id, expected)
    for ids in (["1.1", "1.10"], ["1E3", "2E3"], ["007", "8"]):
        assert_array_equal(sfa.open_data(saved(frame[:2].assign(id=ids), tmp_path / "t.csv"), index="id").id, ids)


def test_two_tables_and_a_series_of_weights_are_matched_by_their_labels(labelled, tmp_path):
    rows = labelled.dropna().set_index("id")
    left = sfa.open_data(saved(rows[ITEMS[:3]].reset_index(), tmp_path / "left.csv"), index="id")
    right = sfa.open_data(saved(rows[ITEMS[3:]][::-1].reset_index(), tmp_path / "right.parquet"), index="id")
    expected = sfa.CCA(1).fit(rows[ITEMS[:3]], rows[ITEMS[3:]]).correlations_
    assert_allclose(sfa.CCA(1).fit(left, right).correlations_, expected)
    assert_allclose(sfa.CCA(1).fit(rows[ITEMS[:3]], right).correlations_, expected)
    assert_allclose(sfa.summarize(right, rows.w).mean, sfa.summarize(rows[ITEMS[3:]], rows.w).mean)


@pytest.mark.parametrize("cut", [2, 12])
def test_update_waits_for_the_end_of_a_line(frame, cut, tmp_path):
    text = frame.dropna().to_csv(index=False).encode()
    (tmp_path / "t.csv").write_bytes(text[:-cut])
    with pytest.raises(sfa.TryLaterError, match="ends within a line"):
        sfa.update(sfa.PCA(1), tmp_path / "t.csv", tmp_path / "state")


def test_a_file_that_r_wrote(shared):
    bfi = sfa.open_data(shared / "fa/bfi.csv", index=["gender", "education", "age"])
    assert bfi.shape == (2800, 25)
    assert int(bfi.isnull().sum()) == 508
    assert_array_equal(bfi.education, pd.read_csv(shared / "fa/bfi.csv").education)
