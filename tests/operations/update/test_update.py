import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from fsspec.implementations.local import LocalFileSystem
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.engine.system.locks import exclusive
from scalable_fa.operations.update import state as state_module
from scalable_fa.operations.update.folding.fold import Folding
from scalable_fa.operations.update.records import history
from tests.unattended.helpers import (
    append,
    assert_same_fit,
    cli,
    ocean,
    planted,
    snapshot,
    stored,
    stored_ocean,
    touch_all,
    update,
)

ROWS, STATE = planted(700), Path("state")


def latest():
    return sfa.load("state/latest.zarr")


@pytest.fixture
def array():
    """A store that ends within its third chunk, and a state that is up to date with it."""
    array = stored("in.zarr", ROWS[:130], (50, 6))
    update("in.zarr")
    return array


def assert_refused(words, *flags, source="in.zarr", code=2, model="pca"):
    before = snapshot(STATE)
    assert words in update(source, *flags, code=code, model=model)
    assert snapshot(STATE) == before


@pytest.mark.parametrize(("name", "kind"), [("pca", sfa.PCA), ("ppca", sfa.PPCA), ("fa", sfa.FactorAnalysis)])
@pytest.mark.slow
def test_growing_by_parts_of_chunks_equals_one_fit(name, kind):
    array = stored("in.zarr", ROWS[:130], (50, 4))
    update("in.zarr", "--standardize", model=name)
    for start, stop in ((130, 140), (140, 200), (200, 700)):
        array.append(ROWS[start:stop])
        record = update("in.zarr", "--standardize", model=name)["published"]
        assert (record["first_row"], record["rows_added"], record["rows"]) == (start, stop - start, stop)
    assert_same_fit(latest(), kind(2, standardize=True).fit(ROWS), 1e-6)
    assert json.loads((STATE / "update.json").read_text()) == record
    assert record["update"] == len((STATE / "history.jsonl").read_text().splitlines()) == 4
    touch_all(Path("in.zarr"))  # the checksums have survived the merging of stretches
    assert update("in.zarr", "--standardize", model=name)["published"] is None


def test_only_the_chunks_with_new_rows_are_read(array, monkeypatch):
    opened, get, open_file = [], zarr.storage.LocalStore.get, LocalFileSystem._open

    def spied_get(store, key, *rest, **options):
        opened.append(f"{store.root}/{key}")
        return get(store, key, *rest, **options)

    def spied_open(files, path, *rest, **options):
        opened.append(path)
        return open_file(files, path, *rest, **options)

    array.append(ROWS[130:220])
    monkeypatch.setattr(zarr.storage.LocalStore, "get", spied_get)
    monkeypatch.setattr(LocalFileSystem, "_open", spied_open)
    update("in.zarr")
    assert {path.partition("in.zarr/")[2] for path in opened if "in.zarr/c/" in path} == {
        "c/2/0",
        "c/3/0",
        "c/4/0",
    }
    opened.clear()
    update("in.zarr")
    assert not [path for path in opened if "in.zarr/c/" in path]


def test_no_new_rows_changes_nothing(array):
    before = snapshot(STATE)
    assert "No new rows" in cli("update", "in.zarr", "--model", "pca", "-k", 2, "--state", "state").stdout
    assert update("in.zarr", "--holdback", 1000)["published"] is None
    assert snapshot(STATE) == before


def test_components_keep_their_places_when_their_variances_cross():
    noise = np.random.default_rng(0).normal(size=(2000, 3))
    array = stored("in.zarr", noise[:500] * [3, 2, 0.1], (100, 3))
    update("in.zarr")
    before = latest()
    array.append(noise[500:] * [1, 5, 0.1])
    drift = update("in.zarr")["published"]["drift"]
    assert ((before.components_ * latest().components_).sum(axis=1) > 0.98).all()
    assert latest().explained_variance_[1] > latest().explained_variance_[0]
    assert min(drift["congruence"]) > 0.98 and drift["subspace_degrees"] < 2 and drift["mean_shift"] < 0.2


@pytest.mark.parametrize("encoding", [{}, {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -32768}])
def test_a_group_with_land_grows_along_time(encoding):
    data, flags = ocean(64), ("--feature-weights", "coslat", "--standardize-by", "variable")
    stored_ocean("in.zarr", data.isel(time=slice(25)), **encoding)
    for days in (slice(25, 27), slice(27, 64)):
        update("in.zarr", *flags)
        append("in.zarr", data.isel(time=days))
    assert update("in.zarr", *flags)["published"]["last_label"].startswith("2020-03-04")
    assert_same_fit(latest(), sfa.PCA(2, feature_weights="coslat", standardize="variable").fit("in.zarr"))


def test_chosen_variable_and_several_sample_dimensions():
    data, flags = ocean(40).fillna(1.0).transpose("lon", "time", "lat"), ("--dim", "lon", "--dim", "time")
    stored_ocean("in.zarr", data.isel(time=slice(15)), (2, 10, 4))
    update("in.zarr", "--var", "sst", *flags)
    append("in.zarr", data.isel(time=slice(15, None)))
    outcome = update("in.zarr", "--var", "sst", "--score", *flags)
    assert (outcome["published"]["rows"], outcome["published"]["n_samples"]) == (40, 160)
    assert xr.open_zarr(outcome["scored"]["path"]).log_likelihood.shape == (4, 25)
    assert_same_fit(latest(), sfa.PCA(2, dim=["lon", "time"]).fit(data[["sst"]]))
    assert update("in.zarr", *flags)["rows"] == 40  # the model keeps its variable
    assert_refused("variables=['sst']", "--var", ",".join(data.data_vars), *flags)


def write_part(suffix, number, rows):
    path = Path(f"part{number}.{suffix}")
    if suffix == "npy":
        np.save(path, ROWS[rows])
    elif suffix == "nc":
        ocean(100).isel(time=rows).to_netcdf(path)
    else:
        shutil.rmtree(path, ignore_errors=True)
        stored_ocean(path, ocean(100).isel(time=rows).fillna(1.0), (8, 4, 4))


@pytest.mark.parametrize("suffix", ["npy", "nc", "zarr"])
@pytest.mark.slow
def test_a_glob_gains_files_and_its_last_file_grows(suffix, tmp_path):
    source = f"part*.{suffix}"
    for number, start, stop in ((8, 0, 20), (9, 20, 25), (9, 20, 41), (10, 41, 70)):
        write_part(suffix, number, slice(start, stop))
        assert update(source)["rows"] == stop
    assert_same_fit(latest(), sfa.PCA(2).fit(source))
    touch_all(tmp_path)
    assert update(source)["published"] is None
    write_part(suffix, 8, slice(1, 20) if suffix == "npy" else slice(0, 19))
    write_part(suffix, 11, slice(70, 90))
    assert_refused(f"part8.{suffix} was shortened", source=source)


def test_an_old_file_is_not_read_again():
    write_part("npy", 1, slice(0, 50))
    update("part*.npy")
    write_part("npy", 2, slice(50, 90))
    before = Path("part1.npy").stat()
    Path("part1.npy").write_bytes(bytes(before.st_size))
    os.utime("part1.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    update("part*.npy")
    assert_same_fit(latest(), sfa.PCA(2).fit(ROWS[:90]))


@pytest.mark.parametrize("number", [1, 2])
def test_one_changed_value_in_a_file_is_noticed(number):
    write_part("npy", 1, slice(0, 50))
    write_part("npy", 2, slice(50, 90))
    update("part*.npy")
    np.load(f"part{number}.npy", mmap_mode="r+")[3, 3] += 1
    assert_refused("was rewritten", source="part*.npy")


@pytest.mark.parametrize("row", [3, 125])
def test_one_changed_value_in_a_store_is_noticed_and_rebuild_mends_it(array, row):
    array[row, 2] += 1e-9
    array.append(ROWS[130:160])
    assert_refused("was rewritten")
    assert update("in.zarr", "--rebuild")["published"]["built_at_update"] == 2
    assert_same_fit(latest(), sfa.PCA(2).fit(array[:]))


def test_a_shortened_store_is_noticed(array):
    array.resize((120, 6))
    assert_refused("was shortened")


def test_a_changed_time_coordinate_is_noticed():
    stored_ocean("in.zarr", ocean(30))
    update("in.zarr")
    zarr.open_array("in.zarr/time")[:] = np.arange(30) + 1
    assert_refused("values or times of its rows 0 to 29 have changed")


def test_a_day_appended_twice_is_refused():
    stored_ocean("in.zarr", ocean(30))
    append("in.zarr", ocean(30).isel(time=[29]))
    assert "repeat an earlier 'time', such as 2020-01-30" in update("in.zarr", code=2)


def test_a_copied_store_is_no_false_alarm(array):
    array.append(ROWS[130:160])
    shutil.copytree("in.zarr", "copy.zarr", copy_function=shutil.copyfile)
    assert update("copy.zarr")["published"]["rows_added"] == 30


def test_the_ledger_does_not_grow_with_the_chunks():
    stored("in.zarr", ROWS, (1, 6))
    update("in.zarr")
    assert len(json.dumps(latest().update_["ledger"])) < 600


def test_changed_settings_are_refused_with_the_fix(array):
    assert_refused("n_components=2, and this run has 3. Use the same settings, or pass --rebuild", "-k", 3)
    assert_refused("model='PCA'", model="fa")
    np.save("weights.npy", np.arange(1.0, 7))
    update("in.zarr", "--feature-weights", "weights.npy", "--rebuild")
    update("in.zarr", "--feature-weights", "weights.npy", "--max-iter", 5)
    np.save("weights.npy", np.ones(6))
    assert_refused("feature_weights", "--feature-weights", "weights.npy")


def test_other_features_need_a_rebuild(array):
    stored("other.zarr", ROWS[:200, :4], (50, 4))
    assert_refused("--rebuild", source="other.zarr")
    assert update("other.zarr", "--rebuild")["published"]["drift"] is None


def test_bad_requests(array):
    assert_refused("Only pca, ppca and fa", model="ica")
    assert_refused("cannot update", "--solver", "em")
    assert_refused("negative", "--holdback", -1)
    assert_refused("Choose one", "--frozen", "--rebuild")
    assert_refused("no rows to rebuild from", "--holdback", 130, "--rebuild")
    assert_refused("local or shared disk", "--state", "memory://state")
    assert_refused("no model", "--state", "empty", "--frozen")


def test_a_foreign_or_damaged_model_needs_a_rebuild(array):
    (STATE / "latest.zarr/mean/c/0").unlink()
    assert_refused("is damaged")
    assert update("in.zarr", "--rebuild")["published"]["update"] == 2
    sfa.PCA(2).fit(ROWS).save(STATE / "latest.zarr", overwrite=True)
    assert_refused("not written by update")


@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_absent_chunks_wait_unless_held_back_or_allowed(fill):
    stored("in.zarr", ROWS[:200], (50, 3), fill_value=fill)
    update("in.zarr", "--holdback", 100)
    for column in (0, 1):
        Path(f"in.zarr/c/3/{column}").unlink()
    assert_refused("2 of the 4 chunks", code=75)
    assert_refused("2 of the 4 chunks", "--frozen", code=75)
    assert update("in.zarr", "--holdback", 50)["rows"] == 150
    assert update("in.zarr", "--allow-absent-chunks")["rows"] == 200
    assert latest().n_samples_ == (200 if fill == 0 else 150)


def test_land_is_told_from_an_unwritten_chunk():
    stored_ocean("in.zarr", ocean(40))
    assert not Path("in.zarr/sst/c/0/0/0").exists()
    assert (
        "fixed mask" in cli("update", "in.zarr", "--model", "pca", "-k", 2, "--state", "state", "--holdback", 20).stderr
    )
    Path("in.zarr/sst/c/2/1/0").unlink()
    assert_refused("1 of the 16 chunks", code=75)


def test_land_in_a_first_chunk_needs_the_flag_once():
    stored_ocean("in.zarr", ocean(30).isel(time=slice(8)))
    assert_refused("absent", code=75)
    update("in.zarr", "--allow-absent-chunks")
    append("in.zarr", ocean(30).isel(time=slice(8, None)))
    assert update("in.zarr")["rows"] == 30


def test_a_store_that_is_resized_but_not_yet_written_waits(array):
    array.resize((140, 6))
    assert_refused("Row 139 holds only the fill value", code=75)
    array.resize((200, 6))
    array[150:] = ROWS[150:200]
    assert_refused("Row 130 holds only the fill value", code=75)
    array[130:150] = ROWS[130:150]
    update("in.zarr")
    assert_same_fit(latest(), sfa.PCA(2).fit(ROWS[:200]))


def test_a_group_in_the_middle_of_an_append_waits():
    stored_ocean("in.zarr", ocean(30))
    zarr.open_array("in.zarr/sst").resize((35, 4, 4))
    assert_refused("differ in length", code=75)


def test_a_chunk_written_to_during_the_update_waits(array, monkeypatch):
    array.append(ROWS[130:200])
    fitted = Folding.run

    def disturbed(*arguments):
        array[160] = ROWS[0]
        return fitted(*arguments)

    monkeypatch.setattr(Folding, "run", disturbed)
    assert_refused("changed while it was being read", code=75)


def test_one_row_waits_for_more():
    stored("in.zarr", ROWS[:1], (50, 6))
    assert_refused("too few", code=75)


def test_rows_with_gaps_may_be_dropped():
    values = ROWS[:200].copy()
    values[150, 2] = np.nan
    stored("in.zarr", values, (50, 6))
    assert_refused("drop_rows", "--missing", "mean")
    update("in.zarr", "--missing", "drop_rows", "--holdback", 60)
    assert update("in.zarr", "--missing", "drop_rows")["published"]["n_samples"] == 199


def test_a_locked_state_waits(array):
    with exclusive(STATE, "it"):
        assert_refused("Another run", code=75)


def test_frozen_scores_each_row_once_and_leaves_it_to_be_folded(array):
    model, before = latest(), snapshot(STATE / "latest.zarr")
    for start, stop in ((130, 170), (170, 260)):
        array.append(ROWS[start:stop])
        assert update("in.zarr", "--frozen")["scored"]["rows_scored"] == stop - start
        assert update("in.zarr", "--frozen")["scored"] is None
    assert snapshot(STATE / "latest.zarr") == before
    array.append(ROWS[260:300])
    assert update("in.zarr", "--score")["published"]["rows_added"] == 170
    scores = sfa.open_data("state/scores/*.zarr")
    np.testing.assert_array_equal(scores["sample"], np.arange(130, 300))
    np.testing.assert_allclose(scores.scores, model.transform(ROWS[130:300]))
    np.testing.assert_allclose(scores.log_likelihood, model.score_samples(ROWS[130:300]))
    assert_same_fit(latest(), sfa.PCA(2).fit(ROWS[:300]))


def test_a_record_lost_in_a_crash_is_recovered(array, monkeypatch):
    array.append(ROWS[130:160])
    write_record = state_module.write_record
    with monkeypatch.context() as patch:
        patch.setattr(
            state_module,
            "write_record",
            lambda folder, record: write_record(folder, record) if record["update"] == 1 else 1 / 0,
        )
        update("in.zarr", code=1)
    assert update("in.zarr")["published"] is None
    assert json.loads((STATE / "update.json").read_text())["rows_added"] == 30
    assert [record["rows"] for record in history(STATE)] == [130, 160]


def test_a_corrupt_chunk_is_named_and_a_failed_rebuild_keeps_the_model(array):
    array.append(ROWS[130:300])
    Path("in.zarr/c/3/0").write_bytes(b"not a chunk")
    assert_refused("chunk c/3/0 of the input is corrupt")
    assert_refused("chunk c/3/0 of the input is corrupt", "--rebuild")


@pytest.mark.filterwarnings("default::sklearn.exceptions.ConvergenceWarning")
def test_a_fit_that_stops_short_is_published_with_its_own_code():
    stored("in.zarr", ROWS, (50, 6))
    assert not update("in.zarr", "--max-iter", 1, model="fa", code=3)["published"]["converged"]
    assert latest().n_samples_ == 700


def test_a_selection_is_followed_and_sealed():
    def flags(sel):
        return [word for name, labels in sel.items() for word in ("--sel", f"{name}={labels}")]

    values = np.random.default_rng(0).normal(size=(60, 2, 6))
    coords = {"time": np.arange(60), "level": [850, 500], "x": np.arange(6.0)}
    field = xr.Dataset({"v": (("time", "level", "x"), values)}, coords)
    field.isel(time=slice(35)).to_zarr("in.zarr", encoding={"v": {"chunks": (10, 1, 3)}}, consolidated=False)
    sel = {"level": 500, "x": "0:2", "time": "13:"}
    assert update("in.zarr", *flags(sel))["published"]["rows"] == 22
    field.isel(time=slice(35, None)).to_zarr("in.zarr", append_dim="time", consolidated=False)
    array = zarr.open_array("in.zarr/v")
    array[:10] = array[:, 0] = array[:, :, 3:] = 7  # none of which is selected
    Path("in.zarr/v/c/5/0/0").unlink()
    same = {"time": slice(13, None), "x": slice(0.0, 2.0), "level": 500.0}
    assert sfa.update(sfa.PCA(2), "in.zarr", STATE, sel=same).published["rows_added"] == 25
    assert_allclose(latest().mean_, values[13:, 1, :3].mean(0))
    assert_refused("sel=", *flags(sel | {"level": 850}))
    array[25, 1, 0] = 7
    assert_refused("rows 0 to 29 have changed", *flags(sel))
