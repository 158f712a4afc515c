"""Text tables and the files of Excel, SPSS and Stata: read right, or refused with advice that works."""

import gzip
import pickle
import re
import shlex
import sys

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.data.formats.source import source_of
from scalable_fa.data.formats.tables import delimited, packages, text

pytest.importorskip("pyarrow")

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)).round(3), columns=["a", "b", "é"])
HEADER, *ROWS = FRAME.to_csv(index=False).splitlines()


@pytest.fixture(autouse=True)
def small_blocks_of_text(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1)
    monkeypatch.setattr(delimited, "COLUMN_BYTES", 200)


def written(content, name="t.csv"):
    content = "\n".join(content) + "\n" if isinstance(content, list) else content
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def formatted(form, delimiter):
    return [delimiter.join(FRAME), *(delimiter.join(form % value for value in row) for row in FRAME.to_numpy())]


def fit(*arguments):
    return CliRunner().invoke(app, ["fit", *arguments, "--model", "pca", "-k", "1", "-o", "m.zarr"])


WAYS = {
    "Windows-1252": FRAME.to_csv(index=False).encode("cp1252"),
    "UTF-16": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "aligned": formatted("%9.3f", " "),
    "R's write.table": ['"a" "b" "é"', *(f'"row {at}" {row.replace(",", " ")}' for at, row in enumerate(ROWS))],
    "savetxt": ["# a b é", *formatted("%.18e", " ")[1:]],
    "comments": [*["# made by us, on Monday, in Bern"] * 20, HEADER, *ROWS],
    "Excel's hint": ["sep=;", *formatted("%.3f", ";")],
    "minus signs": [HEADER, *(row.replace("-", "\N{MINUS SIGN}") for row in ROWS)],
    "exponents": formatted("%+.4E", ","),
    "padded": formatted("%-9.3f", "|"),
    "tabs and decimal commas": FRAME.to_csv(index=False, sep="\t", decimal=","),
    "mixed line ends": "".join(line + ("\n", "\r\n", "\r")[at % 3] for at, line in enumerate([HEADER, *ROWS])),
    "blank lines": [HEADER, *ROWS[:250], "  ", *ROWS[250:]],
    "no last line end": "\n".join([HEADER, *ROWS]),
}


@pytest.mark.parametrize("way", WAYS)
def test_text_has_the_clean_values(way):
    table = sfa.open_data(written(WAYS[way]))
    assert list(table.feature.values) == list(FRAME)
    assert_array_equal(table, FRAME)


def test_booleans_and_marks_for_gaps():
    path = written(["a,b,c", "TRUE,#DIV/0!,1", "false, NA ,.a", "True,2,#NULL!", ",3,4", "False,5,6"])
    expected = [[1, np.nan, 1], [0, np.nan, np.nan], [1, 2, np.nan], [np.nan, 3, 4], [0, 5, 6]]
    assert_array_equal(sfa.open_data(path), expected)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_labels_come_out_as_they_went_in_wherever_a_block_ends(name):
    ids = ["007", "NA", " x\0 ", "two\nlines", 'say "no",\r\nthen', None] * 50
    FRAME.assign(id=ids).to_csv(name, index=False)
    table = sfa.open_data(name, index="id")
    assert list(table.id.values) == ids
    assert_array_equal(table, FRAME)


def test_a_mark_for_inches_opens_no_quotation():
    table = sfa.open_data(written([f"{HEADER},id", *(f'{row},5" pipe' for row in ROWS)]), index="id")
    assert list(table.id.values) == ['5" pipe'] * 300


def test_labels_have_one_type_in_all_files_and_times_are_instants():
    first = written(["site,time,a", "1,2024-10-27T02:30:00+02:00,1.5"], "1.csv")
    second = written(["site,time,a", "3A,2024-10-27T02:30:00+01:00,2.5"], "2.csv")
    table = sfa.open_data([first, second], index=["site", "time"])
    assert list(table.site.values) == ["1", "3A"]
    assert_array_equal(table.time, pd.to_datetime(["2024-10-27 00:30", "2024-10-27 01:30"]))


DATED = [f"{month % 12 + 1}/1/{1990 + month // 12},{row}" for month, row in enumerate(ROWS)]
ADVISED = {  # the file, the line at fault, the flag that mends it, and any flags that the fit needs
    "title": (["Wave 2,,", ",,", HEADER, *ROWS], 1, "--header", ""),
    "long preamble": ([*["a note"] * 14, HEADER, *ROWS], 15, "--header", ""),
    "years for names": (["1990,1991,1992", *ROWS], 1, "--header", ""),
    "units": ([HEADER, "m,kg,", *ROWS], 2, "--skip-rows", ""),
    "Qualtrics": (
        [HEADER, '"Why,\nthen?",How?,Who?', ",".join(['"{""ImportId"":1}"'] * 3), *ROWS],
        2,
        "--skip-rows",
        "",
    ),
    "codes": ([f"date,{HEADER}", "Transform:,5,2,1", *DATED], 2, "--skip-rows", "--index date"),
    "stars": ([HEADER, "", *ROWS, "***,***,***"], 303, "--missing-value", ""),
    "quoted decimal commas": (FRAME.to_csv(index=False, decimal=","), None, "--decimal", ""),
}


@pytest.mark.parametrize("case", ADVISED)
def test_an_error_names_the_line_and_a_flag_that_gives_the_right_fit(case):
    content, line, flag, flags = ADVISED[case]
    with pytest.raises(ValueError, match=f"Line {line} " if line else "'a'") as refusal:
        sfa.open_data(written(content), index=flags.split()[1:])
    advice = re.search(rf"\(({flag}[ =].*?)\)", str(refusal.value))[1]
    result = fit("t.csv", *flags.split(), *shlex.split(advice))
    assert result.exit_code == 0, result.output
    assert_allclose(sfa.load("m.zarr").mean_, FRAME.mean())


def test_options_override_what_is_found(monkeypatch):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 500)
    path = written(FRAME[["a", "b"]].assign(id=["x"] * 299 + ["Zürich"]).to_csv(index=False).encode("cp1252"))
    with pytest.raises(ValueError, match=r"Line 301 .*--encoding cp1252"):
        sfa.open_data(path, index="id")
    assert sfa.open_data(path, index="id", encoding="cp1252").id.values[-1] == "Zürich"
    assert_array_equal(sfa.open_data(written(formatted("%.3f", ":")), delimiter=":"), FRAME)
    assert_array_equal(sfa.open_data(written(["\ufeff" + ROWS[0], *ROWS[1:]]), header=0), FRAME)
    assert_array_equal(sfa.open_data(written(["A title", *ROWS]), header=0, skip_rows=1), FRAME)


def test_a_first_row_of_whole_numbers_is_no_doubt_among_its_like():
    assert (
        sfa.open_data(written(["id,a,b", "first,1,2", *(f"{at},{at % 5},3" for at in range(20))]), index="id").size
        == 42
    )


def test_damage_is_refused():
    whole = gzip.compress(FRAME.to_csv(index=False).encode(), 0)
    for broken in (whole[:-30], whole.replace(b"0.126", b"0.926")):
        with pytest.raises(ValueError, match="damaged or cut short"):
            sfa.open_data(written(broken, "t.csv.gz"))
    rows = [f"{row},x" for row in ROWS]
    with pytest.raises(ValueError, match=r"Line 282 .* not closed"):
        sfa.open_data(written([f"{HEADER},id", *rows[:280], '1,2,3,"x', *rows[280:]]), index="id")


def test_a_worker_parses_only_the_blocks_of_its_rows(monkeypatch):
    source = pickle.loads(pickle.dumps(source_of(sfa.open_data(written([HEADER, *ROWS])).data)))
    sizes = []
    between = text.Text.between
    monkeypatch.setattr(text.Text, "between", lambda *given: sizes.append(given[2] - given[1]) or between(*given))
    for _ in range(2):
        assert_array_equal(source[100:150, :], FRAME[100:150])
    assert 0 < sum(sizes) < len("".join(ROWS)) / 2


def test_a_flag_may_name_a_column_that_has_commas():
    FRAME.rename(columns={"a": "If so, why,then?"}).to_csv("t.csv", index=False)
    assert fit("t.csv", "--var", "b,If so, why,then?").exit_code == 0
    assert list(sfa.load("m.zarr").feature_names_in_) == ["b", "If so, why,then?"]


def save_gappy(name):
    """The frame with labels, and with one gap that the format declares in its own way."""
    frame = FRAME.assign(id=[f"{number:03}" for number in range(300)])
    first = frame.index == 0
    if name.endswith("sav"):
        pyreadstat = pytest.importorskip("pyreadstat")
        pyreadstat.write_sav(frame.assign(a=frame.a.mask(first, 99)), name, missing_ranges={"a": [99]})
    elif name.endswith("dta"):
        frame.assign(a=frame.a.mask(first)).to_stata(name, write_index=False, version=118)
    else:
        pytest.importorskip("python_calamine")
        frame.assign(a=frame.a.astype(object).mask(first, "#DIV/0!")).to_excel(
            name, index=False, startrow=2, startcol=1
        )
    return frame.assign(a=frame.a.mask(first))


@pytest.mark.parametrize("name", ["t.xlsx", "t.sav", "t.dta"])
def test_other_programs_files_keep_their_gaps_and_the_budget(name, monkeypatch):
    expected = save_gappy(name)
    table = sfa.open_data(name, index="id")
    assert_array_equal(table, expected[list(FRAME)])
    assert_array_equal(table.id, expected.id)
    for cost in ("XML_COPIES", "STATA_COPIES", "SPSS_VALUE_BYTES"):
        monkeypatch.setattr(packages, cost, 2**22)
    with dask.config.set({"scalable_fa.memory": "1GiB"}), pytest.raises(MemoryError, match="as CSV"):
        sfa.open_data(name, index="id")
    monkeypatch.setattr(packages, "STATA_COPIES", 1)
    with pytest.raises(ValueError, match="damaged"):
        sfa.open_data(written("not such a file", name))


def test_several_sheets_are_a_doubt_and_an_absent_library_is_named(monkeypatch):
    pytest.importorskip("python_calamine")
    with pd.ExcelWriter("t.xlsx") as book:
        FRAME.to_excel(book, sheet_name="one")
        (FRAME + 1).to_excel(book, sheet_name="two")
    with pytest.raises(sfa.DoubtError, match="'one', 'two'"):
        sfa.open_data("t.xlsx")
    with dask.config.set({"scalable_fa.trust": ["sheets"]}):
        assert_array_equal(sfa.open_data("t.xlsx"), FRAME)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(ImportError, match="spreadsheets extra"):
        sfa.open_data("t.xlsx")


def test_units_may_be_numbers_and_a_second_header_is_named(tmp_path):
    rows = "".join(f"{a:.2f},{b:.2f},{c:.2f}\n" for a, b, c in np.random.default_rng(0).normal(size=(20, 3)))
    (tmp_path / "units.csv").write_text(f"a,b,c\nm,1,K\n{rows}")
    with pytest.raises(sfa.DoubtError, match="skip_rows=1"):
        sfa.open_data(tmp_path / "units.csv")
    (tmp_path / "joined.csv").write_text(f"a,b,c\n{rows}" * 2)
    with pytest.raises(ValueError, match=r"Line 22 .* repeats the header"):
        sfa.open_data(tmp_path / "joined.csv")


@pytest.mark.parametrize("ending", [b"\x1a", b"\r\n\x1a"])
def test_a_final_ctrl_z_is_no_data(tmp_path, ending):
    (tmp_path / "x.csv").write_bytes(b"a,b\r\n1,2\r\n3,5" + ending)
    assert_array_equal(sfa.open_data(tmp_path / "x.csv"), [[1, 2], [3, 5]])


def test_another_compression_is_named(tmp_path):
    (tmp_path / "x.csv.bz2").write_bytes(b"BZh")
    with pytest.raises(ValueError, match="Unpack it"):
        sfa.open_data(tmp_path / "x.csv.bz2")


@pytest.mark.parametrize("zone", ["Europe/London", "Australia/Adelaide", "America/New_York"])
def test_zoned_midnights_keep_their_months(tmp_path, zone):
    times = pd.date_range("2000", periods=60, freq="MS", tz=zone, name="time")
    values = np.random.default_rng(0).normal(size=(60, 3)) + 10 * times.month.to_numpy()[:, None]
    frame = pd.DataFrame(values, times, ["a", "b", "c"])
    frame.to_csv(tmp_path / "x.csv")
    expected = np.linalg.svd(frame - frame.groupby(times.month).transform("mean"))[2][0]
    of_frame = sfa.PCA(1, climatology="month").fit(frame)
    for data in (sfa.open_data(tmp_path / "x.csv", index="time"), frame.to_xarray().to_dataarray().T):
        model = sfa.PCA(1, climatology="month").fit(data)
        assert_allclose(np.abs(np.ravel(model.components_)), np.abs(expected), atol=1e-8)
        assert_allclose(np.asarray(model.transform(data)), of_frame.transform(frame), atol=1e-8)


def test_trusted_header_rows_are_skipped_if_they_are_words(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\nm,kg\n1,2\n3,5\n2,2\n")
    with dask.config.set({"scalable_fa.trust": ["header_rows"]}):
        assert_array_equal(sfa.open_data(tmp_path / "x.csv"), [[1, 2], [3, 5], [2, 2]])
