"""An output is at the very path that was given, in the format that its name promises, and as private as before."""

import os
import stat
import struct
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.data.output.publication import check_output
from scalable_fa.engine.system.files import replacing
from tests.planted import linear

X = linear(40, 4)
SUFFIXES = [".zarr", ".nc", ".csv", ".parquet"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def require_writer(suffix):
    if suffix in (".csv", ".parquet"):
        pytest.importorskip("pyarrow")


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("stem", ["run::2", "file::2", "data:2", "r[u]n", "ru?", "r*", "~run", "run#2", "run%202"])
def test_a_local_name_is_taken_literally(stem, suffix):
    require_writer(suffix)
    for other in ("run", f"run{suffix}"):
        sfa.write(np.ones((3, 2)), other)
    sfa.write(X, stem + suffix, overwrite=True)
    assert {path.name for path in Path().iterdir()} == {"run", f"run{suffix}", stem + suffix}
    assert sfa.open_data("run").shape == (3, 2)
    for name in (stem + suffix, f"file://{Path.cwd()}/{stem}{suffix}/"):
        assert_allclose(sfa.PCA(1).fit(name).mean_, X.mean(axis=0))


def test_models_checkpoints_states_and_globs_in_an_awkward_folder(monkeypatch):
    Path("a::[b]").mkdir()
    monkeypatch.chdir("a::[b]")
    np.save("day1.npy", X)
    sfa.PCA(2).fit("day?.npy", checkpoint="progress::1").save("model::1")
    sfa.update(sfa.PCA(2), "day?.npy", "state::1", start_from="model::1")
    assert sfa.load("state::1/latest.zarr").n_samples_ == len(X)
    assert {path.name for path in Path().iterdir()} == {"day1.npy", "progress::1", "model::1", "state::1"}


def test_two_colons_in_a_key_are_no_chain(tmp_path):
    root = f"memory://{tmp_path.name}"
    sfa.write(np.ones((3, 2)), f"{root}/run")
    sfa.write(X, f"{root}/run::2.zarr", overwrite=True)
    assert [sfa.open_data(f"{root}/{name}").shape for name in ("run", "run::2.zarr")] == [(3, 2), X.shape]


@pytest.mark.parametrize("name", ["x.h5ad", "x.npy", "x.csv.gz", "x.XLSX", "x.tsv", "x.h5", "x.zarr.zip"])
def test_a_name_that_cannot_be_honoured_is_refused(name):
    model = sfa.PCA(1).fit(X)
    for write in (lambda: sfa.write(X, name), lambda: model.save(name), lambda: check_output(name, False)):
        with pytest.raises(ValueError, match=r"\.zarr, \.nc, \.csv or \.parquet"):
            write()
    with pytest.raises(ValueError, match="HTML"):
        sfa.report(model, name)
    assert not list(Path().iterdir())


def test_names_that_can_be_honoured():
    for name in ("run.2024", "scores", "sst.anomalies", "x.nc4"):
        sfa.write(X, name)
        assert Path(name).is_file() == (name == "x.nc4")
    with pytest.raises(ValueError, match="always a Zarr folder"):
        sfa.PCA(1).fit(X).save("model.nc")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("of_folders", "of_files"), [(0o700, 0o600), (0o755, 0o600), (0o2770, 0o660)])
def test_a_replaced_result_keeps_its_permissions_and_its_draft_is_no_more_open(suffix, of_folders, of_files):
    require_writer(suffix)
    path = Path(f"out{suffix}").absolute()
    sfa.write(X, path)
    group = 12345 if os.geteuid() == 0 else os.getgroups()[-1]
    for item in (path, *path.rglob("*")):
        os.chown(item, -1, group)
        item.chmod(of_folders if item.is_dir() else of_files)
    drafts = []

    def watching(block):
        drafts.extend(map(mode_of, path.parent.glob(".out*/new")))
        return block

    sfa.write(da.from_array(X, (10, 4)).map_blocks(watching, meta=X[:0]), path, overwrite=True)
    assert drafts
    assert not any(mode & 0o066 & ~of_files for mode in drafts)
    for item in (path, *path.rglob("*")):
        assert (mode_of(item), item.stat().st_gid) == (of_folders if item.is_dir() else of_files, group)


def test_a_replaced_model_and_record_keep_their_modes():
    for rows in (20, 40):
        np.save(f"{rows}.npy", X[rows - 20 : rows])
        sfa.update(sfa.PCA(2), "*.npy", "state")
        if rows == 20:
            Path("state/latest.zarr").chmod(0o750)
            Path("state/history.jsonl").chmod(0o640)
    modes = [mode_of(f"state/{name}") for name in ("latest.zarr", "history.jsonl", "update.json")]
    assert modes == [0o750, 0o640, 0o644]


def test_an_access_control_list_is_kept_and_none_is_gained():
    nobody = 2**32 - 1
    entries = [(1, 6, nobody), (2, 4, 12345), (4, 0, nobody), (16, 4, nobody), (32, 0, nobody)]  # user 12345 may read
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    for name in ("with", "without"):
        Path(name).touch(0o640)
    try:
        os.setxattr("with", "system.posix_acl_access", acl)
        os.setxattr(".", "system.posix_acl_default", acl)
    except (AttributeError, OSError):
        pytest.skip("this file system has no POSIX ACLs")
    for name in ("with", "without"):
        with replacing(Path(name)) as stream:
            stream.write(b"new")
    assert os.getxattr("with", "system.posix_acl_access") == acl
    assert "system.posix_acl_access" not in os.listxattr("without")
