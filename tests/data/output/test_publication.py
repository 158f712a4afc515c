"""Replacing a store by two renames, on a file system such as NFS that cannot swap two folders in one step."""

import ctypes
import errno
import os
import shutil
from pathlib import Path

import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import scalable_fa as sfa
from scalable_fa.data.output.publication import OutputExistsError, check_output, publish
from tests.planted import linear


@pytest.fixture(scope="module")
def models():
    return {name: sfa.PCA(2).fit(linear(50, 4, seed=seed)) for seed, name in enumerate(["old", "new", "next"])}


@pytest.fixture(autouse=True)
def without_exchange(request, monkeypatch):
    """The C library's renameat2 fails, as on NFS; or, if a test asks, is absent, as on macOS."""

    class Library(ctypes.CDLL):
        renameat2 = None if getattr(request, "param", "") == "absent" else staticmethod(lambda *_: -1)

    monkeypatch.setattr(ctypes, "CDLL", Library)


@pytest.fixture
def target(tmp_path, models):
    path = tmp_path / "disk" / "model.zarr"
    models["old"].save(path)
    return path


def before_each_folder_rename(patch, action):
    """Call `action` with 1 before the first rename of a folder, with 2 before the second, and so on."""
    rename = os.rename
    renamed = []

    def watched(source, destination):
        if Path(source).is_dir():
            renamed.append(source)
            action(len(renamed))
        rename(source, destination)

    patch.setattr(os, "rename", watched)
    return renamed


@pytest.fixture
def abandoned(target, models, tmp_path):
    """The target in a copy of the disk taken between the renames, which is what SIGKILL would leave."""

    def copy(number):
        if number == 2:
            shutil.copytree(target.parent, tmp_path / "left")

    with pytest.MonkeyPatch.context() as patch:
        before_each_folder_rename(patch, copy)
        models["new"].save(target, overwrite=True)
    path = tmp_path / "left" / target.name
    assert path.parent.exists()
    assert not path.exists()
    return path


def assert_holds(path, model):
    assert_array_equal(sfa.load(path).components_, model.components_)


def assert_alone(path):
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("without_exchange", ["failing", "absent"], indirect=True)
def test_a_model_is_replaced_and_the_old_one_loads_until_then(target, models, monkeypatch):
    renamed = before_each_folder_rename(monkeypatch, lambda _: assert_holds(target, models["old"]))
    models["new"].save(target, overwrite=True)
    assert len(renamed) == 2
    assert_holds(target, models["new"])
    assert_alone(target)


def test_written_data_is_replaced_whole(tmp_path, monkeypatch):
    path = tmp_path / "data.zarr"
    sfa.write(xr.Dataset({"old": ("x", [1.0, 2.0])}), path)
    renamed = before_each_folder_rename(monkeypatch, lambda _: None)
    sfa.write(xr.Dataset({"new": ("x", [3.0])}), path, overwrite=True)
    assert len(renamed) == 2
    assert not (path / "old").exists()
    assert xr.open_zarr(path)["new"].values.tolist() == [3.0]
    assert_alone(path)


@pytest.mark.parametrize("failing", [1, 2])
@pytest.mark.parametrize(
    ("error", "words"),
    [(OSError(errno.ESTALE, "Stale file handle"), r"Cannot write .*model\.zarr: Stale"), (KeyboardInterrupt(), None)],
)
def test_a_failure_at_either_rename_leaves_the_old_model(failing, error, words, target, models, monkeypatch):
    def fail(number):
        if number == failing:
            raise error

    before_each_folder_rename(monkeypatch, fail)
    with pytest.raises(type(error), match=words):
        models["new"].save(target, overwrite=True)
    assert_holds(target, models["old"])
    assert_alone(target)


def test_after_a_death_between_the_renames_the_old_model_loads(abandoned, models):
    files = sorted(abandoned.parent.rglob("*"))
    assert_holds(abandoned, models["old"])
    assert sorted(abandoned.parent.rglob("*")) == files  # a reader must not disturb a writer that is only slow


def test_the_next_write_replaces_it_and_clears_up(abandoned, models):
    models["next"].save(abandoned, overwrite=True)
    assert_holds(abandoned, models["next"])
    assert_alone(abandoned)


def test_the_next_write_keeps_nothing_of_the_dead_draft(abandoned):
    sfa.write(xr.Dataset({"new": ("x", [3.0])}), abandoned, overwrite=True)
    assert {path.name for path in abandoned.iterdir()} == {"new", "zarr.json"}


def test_the_next_write_still_needs_leave_to_overwrite(abandoned, models):
    with pytest.raises(OutputExistsError, match="already exists"):
        check_output(abandoned, overwrite=False)
    with pytest.raises(OutputExistsError, match="already exists"), publish(abandoned, overwrite=False):
        pytest.fail("A draft was begun.")
    assert_holds(abandoned, models["old"])
    assert_alone(abandoned)


def test_a_next_write_that_fails_puts_the_old_model_back(abandoned, models):
    def fail(block):
        raise RuntimeError("The source is gone.")

    data = xr.Dataset({"new": ("x", [3.0])}).chunk()
    with pytest.raises(RuntimeError, match="source is gone"):
        sfa.write(data.map_blocks(fail, template=data), abandoned, overwrite=True)
    assert_holds(abandoned, models["old"])
    assert_alone(abandoned)


def test_after_a_death_just_past_the_renames_the_new_model_is_the_one(abandoned, models):
    (workshop,) = abandoned.parent.iterdir()
    (workshop / "new").rename(abandoned)
    assert_holds(abandoned, models["new"])
    models["next"].save(abandoned, overwrite=True)
    assert_holds(abandoned, models["next"])
    assert_alone(abandoned)


def test_a_store_that_appears_meanwhile_is_refused_as_such(tmp_path, target):
    path = tmp_path / "late.zarr"
    with pytest.raises(OutputExistsError, match="already exists"), publish(path, overwrite=False) as store:
        zarr.open_group(store)
        shutil.copytree(target, path)


def test_a_file_replaces_a_folder(target):
    path = target.rename(target.with_suffix(".nc"))
    sfa.write(xr.Dataset({"new": ("x", [3.0])}), path, overwrite=True)
    assert xr.load_dataset(path)["new"].values.tolist() == [3.0]
    assert_alone(path)
