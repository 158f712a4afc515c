"""Which files a glob or a folder stands for."""

import os

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr

import scalable_fa as sfa
from scalable_fa.data.formats.tables.folders import table_files
from scalable_fa.data.locations import find
from scalable_fa.data.output.guard import check_apart


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("a,b\n1,2\n3,5\n")


def found(root, pattern=""):
    places = find(f"{root}/{pattern}")
    return [place.path.removeprefix(f"{root}/") for place in table_files(places) or places]


COPIES = [
    ".ipynb_checkpoints/a.csv",
    "._a.csv",
    "_temporary/0/a.csv",
    "~$a.csv",
    "__MACOSX/a.csv",
    "a.csv~",
    "_SUCCESS",
]


@pytest.mark.parametrize("pattern", ["", "**", "*", "**/*.csv", "**/*.csv*"])
@pytest.mark.parametrize("system", ["file", "memory"])
def test_hidden_copies_are_passed_over(tmp_path, pattern, system):
    files = fsspec.filesystem(system, auto_mkdir=True)
    wanted = ["_key=1/c.csv", "a.csv", "b/2.csv", "b/10.csv"]
    for name in [*COPIES, *wanted]:
        files.pipe(f"{tmp_path}/{name}", b"a,b\n1,2\n")
    places = table_files(find(f"{system}://{tmp_path}/{pattern}"))
    files.rm(str(tmp_path), recursive=True)
    assert [place.path for place in places] == [f"{tmp_path}/{name}" for name in wanted]


def test_hidden_files_are_taken_when_they_are_asked_for(tmp_path):
    touch(tmp_path, ".cache/a.nc", "b/_temporary/a.nc", "_a.nc", "a.nc.bak", ".cache/t/a.csv")
    assert found(tmp_path, ".cache/*.nc") == found(tmp_path, ".*/*.nc") == [".cache/a.nc"]
    assert found(tmp_path, "*/_temporary/*.nc") == ["b/_temporary/a.nc"]
    assert found(tmp_path, "*.nc") == ["_a.nc"]
    assert found(tmp_path, "*.bak") == ["a.nc.bak"]
    assert found(tmp_path, ".cache/t") == [".cache/t/a.csv"]


@pytest.mark.parametrize("pattern", ["", "*/*.csv", "**/*.csv"])
def test_links_are_followed_without_looping_or_repeating(tmp_path, pattern):
    touch(tmp_path, "t/year=1/a.csv", "elsewhere/a.csv", "beside.csv")
    for link, target in {"year=2": "elsewhere", "latest": "t/year=1", "year=1/up": "", "year=2/back": "t"}.items():
        (tmp_path / "t" / link).symlink_to(tmp_path / target)
    assert found(tmp_path / "t", pattern) == ["year=1/a.csv", "year=2/a.csv"]
    with pytest.raises(ValueError, match="being read"):
        check_apart(tmp_path / "elsewhere/a.csv", f"{tmp_path}/t/{pattern}")


@pytest.mark.parametrize("pattern", ["", "*/a.csv", "**/*.csv"])
def test_a_folder_that_cannot_be_read_is_an_error(tmp_path, pattern, monkeypatch):
    touch(tmp_path, "year=1/a.csv")
    (tmp_path / "year=2").symlink_to(tmp_path / "unmounted")
    with pytest.raises(OSError, match="year=2 leads to no folder"):
        found(tmp_path, pattern)
    scandir = os.scandir

    def guarded(path):  # root may list any folder
        if str(path).endswith("year=1"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    (tmp_path / "year=2").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", guarded)
        with pytest.raises(PermissionError, match="year=1 cannot be listed"):
            found(tmp_path, pattern)


def test_a_zarr_store_is_not_searched(tmp_path):
    zarr.create_array(tmp_path / "a/x.zarr", data=np.ones((4, 2)))
    assert found(tmp_path, "**") == found(tmp_path, "**/*.zarr") == ["a/x.zarr"]


@pytest.mark.parametrize(
    ("log", "kind"),
    [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_a_table_with_a_log_is_refused_however_it_is_reached(tmp_path, log, kind):
    touch(tmp_path, "t/data/k=1/a.parquet", "t/metadata/about.json")
    assert found(tmp_path) == ["t/data/k=1/a.parquet"]
    touch(tmp_path / "t", log)
    for pattern in ["", "t", "t/data/k=1", "**/*.parquet", "t/data/k=1/*"]:
        with pytest.raises(ValueError, match=f"{kind} table"):
            found(tmp_path, pattern)
    assert found(tmp_path, "t/data/k=1/a.parquet") == ["t/data/k=1/a.parquet"]


def test_what_lies_beside_the_data_is_not_taken_for_it(tmp_path):
    touch(tmp_path, "text/a.csv", "text/README.txt", "grids/a.nc", "grids/stations.csv", "both/a.csv", "both/b.parquet")
    assert found(tmp_path, "text") == ["text/a.csv"]
    with pytest.raises(ValueError, match="use a glob"):
        sfa.open_data(tmp_path / "grids")
    with pytest.raises(sfa.DoubtError, match=r"a\.csv.*\*\*/\*\.parquet"):
        found(tmp_path, "both")
    assert found(tmp_path, "both/**/*.parquet") == ["both/b.parquet"]


def test_a_folder_of_csv_files_is_one_table(tmp_path):
    pytest.importorskip("pyarrow")
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["a", "b"])
    rows[:8].to_csv(tmp_path / "2.csv", index=False)
    rows[8:].to_csv(tmp_path / "10.csv", index=False)
    np.testing.assert_allclose(sfa.open_data(tmp_path), rows)
