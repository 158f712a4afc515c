"""Input that is half written or corrupt, and output that cannot be written."""

import resource
import warnings
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import pytest

import scalable_fa as sfa
from tests.unattended.helpers import cli, ocean, planted, snapshot, stored, stored_ocean, update

ROWS = planted(400, 60)
FIT = ("fit", "in.zarr", "--model", "pca", "-k", 2)


def test_absent_chunks_that_read_as_numbers_are_counted():
    stored("in.zarr", ROWS, (50, 60), zarr_format=2)
    for row in (2, 5):
        Path(f"in.zarr/{row}.0").unlink()
    with pytest.raises(sfa.DoubtError, match=r"2 of the 8 chunks are absent .* read as 0"):
        sfa.PCA(2).fit("in.zarr")
    with pytest.raises(sfa.DoubtError, match="2 of the 8 chunks"):
        sfa.summarize("in.zarr")
    assert "2 of the 8 chunks" in cli(*FIT, "-o", "model.zarr", code=2).stderr
    sfa.PCA(2).fit(ROWS).save("model.zarr")
    assert "2 of the 8 chunks" in cli("transform", "model.zarr", "in.zarr", "-o", "out.zarr", code=2).stderr
    assert "absent" not in cli(*FIT, "-o", "sparse.zarr", "--allow-absent-chunks").stderr
    with dask.config.set({"scalable_fa.allow_absent_chunks": True}):
        assert not sfa.PCA(2).fit("in.zarr").warnings_


def test_an_absent_shard_is_counted():
    stored("in.zarr", ROWS, (50, 60), shards=(100, 60))
    Path("in.zarr/c/1/0").unlink()
    with pytest.raises(sfa.DoubtError, match="1 of the 4 shards"):
        sfa.PCA(2).fit("in.zarr")


@pytest.mark.parametrize("labelled", [False, True])
def test_absent_chunks_in_a_glob_of_stores_are_counted(labelled):
    for number in (0, 1):
        if labelled:
            days = ocean(40).fillna(1).isel(time=slice(20 * number, 20 * number + 20))
            stored_ocean(f"in{number}.zarr", (100 * days).astype("int32"), (10, 4, 4))
        else:
            stored(f"in{number}.zarr", ROWS, (200, 60))
    Path("in1.zarr/sst/c/1/0/0" if labelled else "in1.zarr/c/1/0").unlink()
    with pytest.raises(sfa.DoubtError, match="1 of the 2 chunks"):
        sfa.PCA(2).fit("in*.zarr")


def test_chunks_that_read_as_missing_are_no_cause_for_a_warning():
    stored_ocean("in.zarr", ocean(30))
    with warnings.catch_warnings(action="error"):
        sfa.PCA(2).fit("in.zarr")


@pytest.mark.parametrize("rows", [50, 1000], ids=["small chunks", "large chunks"])
@pytest.mark.parametrize("damage", [lambda _: b"garbage", lambda content: content[:-40], lambda _: b""])
def test_a_corrupt_chunk_is_named(rows, damage):
    stored("in.zarr", planted(3 * rows, 60), (rows, 60))
    chunk = Path("in.zarr/c/1/0")
    chunk.write_bytes(damage(chunk.read_bytes()))
    assert "chunk c/1/0 of the input is corrupt" in cli(*FIT, "-o", "model.zarr", code=2).stderr
    assert not Path("model.zarr").exists()


def test_a_corrupt_chunk_of_a_variable_is_named_and_the_earlier_result_kept():
    stored_ocean("in.zarr", ocean(30))
    cli(*FIT, "-o", "model.zarr")
    cli("transform", "model.zarr", "in.zarr", "-o", "out.zarr")
    before = snapshot(Path("out.zarr"))
    Path("in.zarr/sst/c/1/1/0").write_bytes(b"garbage")
    assert "sst/c/1/1/0" in cli("transform", "model.zarr", "in.zarr", "-o", "out.zarr", "--overwrite", code=2).stderr
    assert snapshot(Path("out.zarr")) == before


def test_a_corrupt_netcdf_file_is_named():
    ocean(3000)[["sst"]].to_netcdf("in.nc", encoding={"sst": {"zlib": True, "chunksizes": (1000, 4, 4)}})
    with Path("in.nc").open("r+b") as stream:
        stream.seek(150_000)
        stream.write(b"garbage" * 30)
    assert "in.nc is corrupt" in cli("fit", "in.nc", *FIT[2:], "-o", "model.zarr", code=2).stderr


@contextmanager
def little_room(size):
    """Writes past `size` bytes of a file fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "command",
    [
        (*FIT, "-o", "out/model.zarr", "--overwrite"),
        ("transform", "model.zarr", "in.zarr", "-o", "out/scores.zarr", "--overwrite"),
        ("update", *FIT[1:], "--state", "out"),
    ],
    ids=lambda command: command[0],
)
def test_a_full_disk_leaves_the_earlier_result(command):
    array = stored("in.zarr", ROWS, (400, 60))
    cli(*FIT, "-o", "model.zarr")
    cli(*command)
    array.append(ROWS + 1)
    before = snapshot(Path("out"))
    with little_room(4000):
        assert "File too large" in cli(*command, code=1).stderr
    assert snapshot(Path("out")) == before
    cli(*command)


def test_a_full_disk_leaves_a_checkpoint_that_resumes():
    calm = sfa.PCA(2).fit(ROWS)
    with little_room(4000), pytest.raises(OSError, match="Cannot write the checkpoint"):
        sfa.PCA(2).fit(ROWS, checkpoint="saved")
    assert not Path("saved/draft").exists()
    np.testing.assert_array_equal(sfa.PCA(2).fit(ROWS, checkpoint="saved").components_, calm.components_)


def test_an_unwritable_output_is_found_before_the_fit(reads):
    stored("in.zarr", ROWS, (50, 60))
    Path("file").touch()
    assert "Cannot write" in cli(*FIT, "-o", "file/model.zarr", code=1).stderr
    assert "Cannot write" in cli(*FIT, "-o", "model.zarr", "--checkpoint", "file/saved", code=1).stderr
    assert "Cannot write" in update("in.zarr", "--state", "file/state", code=1)
    with little_room(0):
        assert "Cannot write" in update("in.zarr", code=1)
    assert reads.count == 0
    assert not snapshot(Path("state"))
