"""The life of a folder: files that come late, grow, move, are deleted, rewritten or delivered twice."""

import gzip
import logging
import os
import shutil
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.data.formats.tables.delimited import CsvTable
from tests.operations.update.folders import SENSORS, assert_holds, day, latest, night, put, scored
from tests.unattended.helpers import assert_same_fit, ocean, planted, stored, touch_all

SUFFIXES = pytest.mark.parametrize("suffix", [".csv", ".parquet"])


def trusting(name):
    return dask.config.set({"scalable_fa.trust": [name]})


@SUFFIXES
def test_two_sites_are_scored_once_while_frozen_and_then_folded(suffix):
    frames = []
    for number in range(3):
        frames += [put(f"unit={site}/{number}{suffix}", day(number, site)) for site in "AB"]
        night(frozen=number > 0)
    shutil.move("state/scores", "read")
    assert night(frozen=True).scored is None
    shutil.move("read", "state/scores")
    assert night(score=True).scored is None
    assert scored().groupby(["unit", "file"]).size().tolist() == [48] * 4
    assert_holds(frames)


def test_only_the_new_bytes_of_a_log_are_parsed(monkeypatch, caplog):
    frames = [put("old.csv", day(0, "B")), put("log.csv", day(0))]
    night()
    caplog.clear()
    parsed = []
    parse = CsvTable._parsed
    monkeypatch.setattr(CsvTable, "_parsed", lambda *given: parsed.append(given[2].count(b"\n")) or parse(*given))
    for number in (1, 2, 3):
        frames.append(put("log.csv", day(number), append=True))
        with caplog.at_level(logging.INFO):
            night(holdback=5 * (number < 3))
    assert parsed == [48, 96, 96]
    assert "old.csv" not in caplog.text
    assert_holds(frames)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
@pytest.mark.slow
def test_a_log_grows_in_any_encoding(encoding):
    pytest.importorskip("pyarrow")
    Path("in").mkdir()
    rows = pd.concat([day(0), day(1)]).assign(site="Münster")
    for stop in (30, 31, 96):
        rows[:stop].to_csv("in/log.csv", index=False, sep=";", decimal=",", encoding=encoding, lineterminator="\r\n")
        night()
    assert_holds([rows])


def test_a_log_may_be_rotated_and_compressed():
    frames = [put("log.csv", day(0))]
    night()
    for number in (1, 3, 5):
        frames.append(put("log.csv", day(number), append=True))
        if Path("in/log.1.csv").exists():  # which replaces the oldest
            Path("in/log.2.csv.gz").write_bytes(gzip.compress(Path("in/log.1.csv").read_bytes()))
        Path("in/log.csv").replace("in/log.1.csv")
        frames.append(put("log.csv", day(number + 1)))
        assert night().published["rows_added"] == 96
    assert_holds(frames)


@SUFFIXES
def test_files_may_be_touched_moved_deleted_and_restored(suffix, reads):
    frames = [put(f"{number}{suffix}", day(number)) for number in range(3)]
    night()
    touch_all(Path("in"))
    Path("in/archive").mkdir()
    Path(f"in/0{suffix}").rename(f"in/archive/first{suffix}")
    Path(f"in/1{suffix}").rename("away")
    assert night().published is None
    before = reads.count
    assert night().published is None
    assert reads.count == before
    Path("away").rename(f"in/1{suffix}")
    frames.append(put(f"3{suffix}", day(3)))
    night()
    assert_holds(frames)


@SUFFIXES
@pytest.mark.parametrize("longer", [False, True])
@pytest.mark.slow
def test_a_rewritten_file_is_named_and_each_fix_works(suffix, longer):
    frames = [put(f"{number}{suffix}", day(number)) for number in range(3)]
    night()
    edited = frames[1].copy()
    edited.loc[20, "c"] += 1e-6
    edited = put(f"1{suffix}", pd.concat([edited, day(7)]) if longer else edited)
    new = put(f"3{suffix}", day(3))
    with pytest.raises(ValueError, match=rf"in/1{suffix} was rewritten"):
        night()
    shutil.copytree("state", "before")
    assert night(rebuild=True, score=True).scored["rows_scored"] == 48 + 48 * longer
    assert_holds([frames[0], edited, frames[2], new])
    shutil.rmtree("state")
    Path("before").rename("state")
    Path(f"in/1{suffix}").unlink()
    night()
    assert_holds([*frames, new])


@pytest.mark.parametrize("content", ["", "\n", "header", "parquet", "no columns"])
@pytest.mark.slow
def test_an_empty_day_is_passed_over(content):
    suffix = ".parquet" if content in ("parquet", "no columns") else ".csv"

    def put_empty(name):
        put(name + suffix, pd.DataFrame() if content == "no columns" else day(0)[:0])
        if len(content) < 2:
            Path(f"in/{name}{suffix}").write_text(content)

    put_empty("0")
    with pytest.raises(sfa.TryLaterError, match="no rows yet"):
        night()
    frames = [put(f"1{suffix}", day(1))]
    night()
    put_empty("2")
    assert night(score=True).published is None
    frames += [put(f"0{suffix}", day(0)), put(f"3{suffix}", day(3))]
    night(score=True)
    assert_holds(frames)


@pytest.mark.parametrize("how", ["another file", "the next night", "the same night", "compacted"])
def test_a_night_that_comes_twice_is_named(how):
    put("0.csv", day(0))
    put("log.csv", day(1))
    night()
    if how == "compacted":
        Path("in/log.csv").unlink()
        put("week.csv", pd.concat([day(2), day(1)]))
    else:
        name = "copy.csv" if how == "another file" else "log.csv"
        put(name, pd.concat([day(2), day(2 if how == "the same night" else 1), day(3)]), append=True)
    with pytest.raises(sfa.DoubtError, match=r"(copy|log|week)\.csv.* twice"):
        night()
    with trusting("repeated_rows"):
        assert night().published


@pytest.mark.parametrize("rows", [1, 7])
def test_a_short_night_that_comes_twice_is_named(rows):
    put("0.csv", day(0))
    put("1.csv", day(1, rows=rows))
    night()
    put("2.csv", day(1, rows=rows))
    with pytest.raises(sfa.DoubtError, match=r"2\.csv.* one in 1\.csv"):
        night()


def test_exports_that_overlap_by_a_row_are_named():
    put("0.csv", day(0))
    night()
    put("1.csv", pd.concat([day(0)[-1:], day(1)]))
    with pytest.raises(sfa.DoubtError, match="row 0 has the time and values"):
        night()


def test_idle_sites_with_no_label_are_no_repeat():
    put("0.csv", day(0))
    for name in "AB":
        put(f"{name}.csv", day(1, rows=1).assign(**dict.fromkeys(SENSORS, 0.5)))
    assert night().rows == 50


def test_renamed_files_that_begin_alike_are_both_known():
    frames = [put(f"{site}.csv", day(0, site, rows=10)[SENSORS].mul(np.arange(10) > 0, axis=0)) for site in "AB"]
    sfa.update(sfa.PPCA(2), "in", "state")
    for site in "AB":
        Path(f"in/{site}.csv").rename(f"in/old-{site}.csv")
    sfa.update(sfa.PPCA(2), "in", "state")
    assert_holds(frames)


def test_an_idle_site_is_not_taken_for_another_that_was_deleted():
    idle = dict.fromkeys(SENSORS, 0.0)
    frames = [put("0.csv", day(0)), put("A.csv", day(1).assign(**idle))]
    night()
    Path("in/A.csv").unlink()
    frames.append(put("B.csv", day(1, "B").assign(**idle)))
    night()
    assert_holds(frames)


def test_a_name_may_be_used_again_for_later_rows_but_not_for_the_same_values():
    frames = []
    for number in range(3):
        frames.append(put("today.csv", day(number)))
        night()
    assert_holds(frames)
    put("today.csv", day(2).assign(time=day(3).time))
    with pytest.raises(ValueError, match="was rewritten"):
        night()


def test_all_files_may_be_deleted():
    put("A/0.csv", day(0))
    night()
    Path("in/A/0.csv").unlink()
    assert night(score=True).rows == 48


def test_one_variable_s_old_file_may_be_deleted_first():
    Path("in").mkdir()
    for number in range(3):
        for names in ("abc", "def"):
            sfa.write(day(number).set_index("time")[list(names)].to_xarray(), f"in/{names}{number}.nc")
        assert sfa.update(sfa.PCA(2), "in/*.nc", "state").rows == 48 * (number + 1)
        Path(f"in/abc{number}.nc").unlink()


def test_files_with_no_last_line_break_are_whole_after_a_day():
    frames = [put(f"{site}.csv", day(0, site)) for site in "AB"]
    paths = sorted(Path("in").iterdir())
    for path in paths:
        path.write_bytes(path.read_bytes().rstrip())
    with pytest.raises(sfa.TryLaterError, match="--holdback 1"):
        night()
    assert night(holdback=1).held_back == 2
    for path in paths:
        os.utime(path, (1e9, 1e9))
    night()
    assert_holds(frames)


def test_a_last_number_that_gets_longer_is_named():
    put("0.csv", day(0)[["time", "site", *SENSORS]].round(dict.fromkeys(SENSORS, 2)))
    path = Path("in/0.csv")
    path.write_bytes(path.read_bytes().rstrip())
    os.utime(path, (1e9, 1e9))
    night()
    path.write_bytes(path.read_bytes() + b"7\n")
    with pytest.raises(ValueError, match="was rewritten"):
        night()


@pytest.mark.parametrize("score", [False, True])
@pytest.mark.slow
def test_a_rebuild_holds_back_no_row_that_has_scores(score):
    put("0.csv", day(0))
    night()
    put("1.csv", day(1))
    night(frozen=True)
    for _ in range(2):
        night(rebuild=True, score=score, holdback=10)
    night(score=True)
    assert len(scored()) == 48


def test_rows_that_are_alike_by_chance_or_by_a_stuck_logger_are_no_repeat():
    rng = np.random.default_rng(0)
    for number in range(4):
        for site in "AB":
            answers = pd.DataFrame(rng.integers(2, size=(500, 6)), columns=SENSORS, dtype=float)
            answers[-40:] = np.nan if number % 2 else 1
            put(f"{site}{number}.csv", answers.assign(time=f"2024-03-0{number + 1}", site=site))
        night()
    assert latest().n_samples_ == 4000 - 160


def test_an_array_with_no_labels_is_not_appended_twice():
    rows = planted(100)
    array = stored("in.zarr", rows, (30, 6))
    sfa.update(sfa.PCA(2), "in.zarr", "state")
    array.append(rows[60:])
    with pytest.raises(sfa.DoubtError, match="twice"):
        sfa.update(sfa.PCA(2), "in.zarr", "state")


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize("variables", [[["sst", "salt"]], [["sst"], ["salt"]]], ids=["together", "apart"])
@pytest.mark.slow
def test_files_of_a_grid_come_late_and_are_deleted(suffix, variables):
    data = ocean(60).fillna(1.0)

    def deliver(*numbers, name=""):
        for number, names in ((number, names) for number in numbers for names in variables):
            sfa.write(
                data[names].isel(time=slice(10 * number, 10 * number + 10)), f"in/{names[0]}{number}{name}.{suffix}"
            )
        sfa.update(sfa.PCA(2), f"in/*.{suffix}", "state", score=True, exclude_below=0)

    Path("in").mkdir()
    deliver(0, 1)
    deliver(3, 4)
    for path in Path("in").glob("*[04].*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    deliver(2, 5)
    assert_same_fit(latest(), sfa.PCA(2).fit(data[[field.name for field in latest().layout_.fields]]))
    assert sorted(sfa.open_data("state/scores/*.zarr").time.values) == list(data.time.values[20:])
    data = data + 1
    with pytest.raises(sfa.DoubtError, match="repeat an earlier 'time'"):
        deliver(4, name="b")


def test_a_selection_of_rows_may_find_none_in_a_night():
    frames = [put("0.csv", pd.concat([day(0), day(0, "B")]).sort_values("time"))]
    with pytest.raises(ValueError, match="no site=Z"):
        night(sel={"site": "Z"})
    night(sel={"site": "A"})
    put("1.csv", day(1, "B"))
    assert night(sel={"site": "A"}).published is None
    frames.append(put("2.csv", pd.concat([day(2, "B"), day(2)]).sort_values("time")))
    assert night(sel={"site": "A"}, score=True).scored["rows_scored"] == 48
    assert_holds([frame[frame.site == "A"] for frame in frames])


def test_the_newest_rows_by_time_are_held_back():
    frames = [put(f"{site}.csv", day(0, site)) for site in "AB"]
    assert night(holdback=20).held_back == 20
    assert_holds([frame[:-10] for frame in frames])
    assert latest().update_["record"]["last_label"] == str(frames[0].time[37])


def test_labels_may_turn_from_numbers_to_text():
    frames = [put(f"{number}.csv", day(number).assign(site=sites * 24)) for number, sites in enumerate([[1, 2]])]
    model = sfa.PCA(2, climatology="site")
    night(model)
    for number, sites in ((1, [1, 2]), (2, ["2", "3A"]), (3, [1, 2])):
        frames.append(put(f"{number}.csv", day(number).assign(site=sites * 24)))
        with pytest.warns(UserWarning, match="not seen site 3A") if number == 2 else dask.config.set({}):
            night(model, score=True)
    rows = pd.concat(frames)
    assert_allclose(latest().climatology_, rows.groupby(rows.site.astype(str))[SENSORS].mean())
    assert set(sfa.open_data("state/scores/*.zarr").site.values) == {"1", "2", "3A"}


@pytest.mark.parametrize("deleted", [False, True])
def test_a_start_has_seen_the_rows_of_both_sites_up_to_its_last_time(deleted):
    frames = [put(f"{site}/{number}.parquet", day(number, site)) for number in (0, 1) for site in "AB"]
    start = sfa.PPCA(2).fit(sfa.open_data("in", index=["time", "site"]))
    if deleted:
        shutil.rmtree("in")
    frames += [put(f"{site}/2.parquet", day(2, site)) for site in "AB"]
    night(start_from=start)
    frames.append(put("C/0.parquet", day(0, "C")))  # which is late, and which the model has not seen
    night(start_from=start)
    assert_holds(frames)
    with pytest.raises(sfa.DoubtError, match="which rows the model of --start-from has seen"):
        night(state="other", start_from=start)


def test_a_start_without_times_stops_unless_the_input_begins_with_its_rows():
    rows = planted(300)
    np.save("in.npy", rows[150:])
    start = sfa.PCA(2).fit(rows[:200])
    assert sfa.update(sfa.PCA(2), "in.npy", "state", start_from=start, frozen=True).scored["rows_scored"] == 150
    for state in ("state", "other"):
        with pytest.raises(sfa.DoubtError, match="count twice"):
            sfa.update(sfa.PCA(2), "in.npy", state, start_from=start)
    assert sfa.update(sfa.PCA(2), "in.npy", "state", rebuild=True).rows == 150


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_start_is_placed_by_its_times_in_any_calendar(calendar):
    times = xr.date_range("2000", periods=90, freq="7h", calendar=calendar)
    data = xr.Dataset({"v": (("time", "x"), planted(90))}, {"time": times})
    sfa.write(data.isel(time=slice(20, None)), "in.zarr")
    sfa.update(sfa.PCA(2), "in.zarr", "state", start_from=sfa.PCA(2).fit(data.isel(time=slice(61))))
    assert_same_fit(latest(), sfa.PCA(2).fit(data))


@pytest.mark.slow
def test_a_field_waits_for_the_file_of_a_late_site_or_variable():
    def of_site(number, site):
        frame = day(number, site)
        return xr.Dataset(
            {"v": (("site", "time", "x"), frame[SENSORS].values[None])}, {"site": [site], "time": frame.time.values}
        )

    def of_variables(number, names):
        return day(number).set_index("time")[list(names)].to_xarray()

    for make, (first, late), dim in ((of_site, "AB", ["site", "time"]), (of_variables, ("abc", "def"), None)):
        folder = Path(make.__name__)
        folder.mkdir()
        outcomes = []
        for files in ([(0, first), (0, late)], [(1, first)], [(2, first), (2, late)], [(1, late)]):
            for number, name in files:
                make(number, name).to_netcdf(folder / f"{name}{number}.nc")
            try:
                outcomes.append(sfa.update(sfa.PPCA(2, dim=dim), f"{folder}/*.nc", f"{folder}-state").rows)
            except sfa.TryLaterError as error:
                outcomes.append("late" in str(error))
        assert outcomes == [48, True, True, 144]


def test_half_a_netcdf_file_is_waited_for():
    for number in range(2):
        day(number).set_index("time")[SENSORS].to_xarray().to_netcdf(f"{number}.nc")
    os.truncate("1.nc", 3000)
    with pytest.raises(sfa.TryLaterError, match="still being written"):
        sfa.update(sfa.PPCA(2), "*.nc", "state")
