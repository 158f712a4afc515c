"""Shared file systems, other threads, batch systems' limits, and files that a writer holds."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import fsspec
import numpy as np
import pytest
import xarray as xr

import scalable_fa as sfa
from scalable_fa.engine.budget.resources import cgroup_limits
from scalable_fa.engine.system import blas, locks
from scalable_fa.engine.system.quiet import ignoring
from tests.unattended.helpers import cli, planted, stored

FIT = ("fit", "in.zarr", "--model", "pca", "-k", 2, "-o", "out/model.zarr", "--overwrite")


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, 524])
def test_everything_is_saved_where_locks_and_flushing_a_folder_are_refused(number, monkeypatch):
    fsync = os.fsync
    monkeypatch.setattr(fcntl, "flock", refusing(number))
    monkeypatch.setattr(
        os, "fsync", lambda file: (refusing(errno.EIO) if stat.S_ISDIR(os.fstat(file).st_mode) else fsync)(file)
    )
    stored("in.zarr", planted(300, 6), (100, 6))
    for _ in range(2):
        cli(*FIT, "--checkpoint", "saved")
        sfa.update(sfa.PCA(2), "in.zarr", "state")
    assert os.listdir("out") == ["model.zarr"]  # noqa: PTH208
    with locks.exclusive(Path("state"), "it"), pytest.raises(sfa.TryLaterError, match=f"process {os.getpid()}"):
        sfa.update(sfa.PCA(2), "in.zarr", "state")


def test_a_stale_lock_is_named_before_the_fit_or_if_its_process_is_known_to_be_dead_removed(reads):
    stored("in.zarr", planted(300, 6), (100, 6))
    owner = Path("out/.model.zarr.partial/lock.owner")
    owner.parent.mkdir(parents=True)
    owner.write_text("node17  4242")
    message = cli(*FIT, code=75).output
    assert "process 4242 on node17" in message
    assert str(owner) in message
    assert reads.count == 0
    with subprocess.Popen(["true"]) as ended:
        owner.write_text(f"{locks._this_system()} {ended.pid}")
    cli(*FIT)


def test_a_mount_that_cannot_rename_is_found_before_the_fit(reads, monkeypatch):
    stored("in.zarr", planted(300, 6), (100, 6))
    monkeypatch.setattr(Path, "replace", refusing(errno.EPERM))
    assert "Cannot write out/model.zarr" in cli(*FIT, code=1).output
    assert reads.count == 0
    assert not list(Path("out").iterdir())


def test_runs_that_race_for_one_output_never_hold_it_together():
    inside = []

    def race(_):
        try:
            with locks.exclusive(Path("workshop"), "it", transient=True):
                inside.append(1)
                Path("workshop/draft").touch()
                Path("workshop/draft").unlink()
                return len(inside) + 1 - inside.pop()
        except sfa.TryLaterError:
            return 0

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(race, range(3000))) == 1


def test_a_netcdf_file_that_its_writer_holds_means_try_later():
    sfa.write(xr.DataArray(planted(300, 6), dims=("time", "x"), name="v"), "in.nc")
    code = "import netCDF4; file = netCDF4.Dataset('in.nc', 'a'); print(flush=True); input()"
    command = ("update", "in.nc", "--model", "pca", "-k", 2, "--state", "state")
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        message = cli(*command, code=75).output
        writer.communicate(b"\n")
    assert "is writing it" in message
    cli(*command)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("5:cpu:/\n4:memory:/pbs/jobid/7\n0::/\n", {"memory/pbs/jobid": "memory.limit_in_bytes"}),
        ("0::/user.slice/job:1/task\n", {"user.slice/job:1": "memory.high"}),
        ("0::/user.slice/job\n", {"user.slice/job": "memory.max"}),
    ],
)
def test_limits_of_nested_control_groups(membership, files, tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    for folder, name in files.items():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / name).write_text("2147483648\n")
    assert cgroup_limits(membership, tmp_path) == [2**31]


def test_work_in_threads_changes_no_setting_of_the_process(monkeypatch):
    for name in "ab":
        stored(f"{name}.zarr", planted(2000, 6), (500, 6))

    def work(name):
        sfa.update(sfa.PCA(2), f"{name}.zarr", name)
        sfa.select(sfa.PPCA(), f"{name}.zarr", n_components=[1, 2])

    changed, set_config = [], dask.config.set
    monkeypatch.setattr(
        dask.config, "set", lambda *given, **named: changed.append(given) or set_config(*given, **named)
    )
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, "ab"))
    assert "scalable_fa" not in str(changed)
    assert ("ignore", None, Warning, None, 0) not in warnings.filters


def test_one_thread_s_quiet_does_not_silence_another():
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("always")
        with ignoring():
            warnings.warn("mine", stacklevel=1)
            pool.submit(warnings.warn, "theirs").result()
    assert [str(item.message) for item in caught] == ["theirs"]


def test_the_blas_limit_holds_in_every_thread_and_is_given_back(monkeypatch):
    class Shared:
        num_threads = 8

        def set_num_threads(self, count):
            self.num_threads = count

    class OwnInEachThread(Shared, threading.local):
        pass

    both = Shared(), OwnInEachThread()
    monkeypatch.setattr(blas, "_libraries", lambda per_thread: [both[per_thread]])
    theirs = blas.blas_threads()

    def limits():
        return [library.num_threads for library in both]

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError), blas.blas_threads():
            pool.submit(theirs.__enter__).result()
            assert limits() == pool.submit(limits).result() == [1, 1]
            raise ZeroDivisionError
        assert limits() == [1, 8]
        pool.submit(theirs.__exit__, None, None, None).result()
        assert limits() == pool.submit(limits).result() == [8, 8]


@pytest.mark.parametrize("name", ["run?", "run*", "run[1]"])
@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_an_output_s_name_is_never_a_pattern(name, suffix, tmp_path):
    for value, stem in enumerate(["run1", name, name]):
        sfa.write(np.full((2, 2), float(value)), f"memory://{tmp_path.name}/{stem}{suffix}", overwrite=True)
    files = fsspec.filesystem("memory")
    assert {path.split("/")[2] for path in files.find(tmp_path.name)} == {f"run1{suffix}", f"{name}{suffix}"}
    if suffix == ".zarr":
        assert sfa.open_data(f"memory://{tmp_path.name}/run1.zarr").compute().max() == 0
        assert sfa.open_data(f"memory://{tmp_path.name}/{name}.zarr").compute().max() == 2
