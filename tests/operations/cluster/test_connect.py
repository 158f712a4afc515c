"""`--cluster`: what it starts, what it refuses, and how long it waits."""

import logging
import os
import subprocess
import threading
from contextlib import contextmanager

import dask
import psutil
import pytest
from distributed import Client, LocalCluster
from distributed.cli import dask_worker
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.operations.cluster import connect, jobs
from scalable_fa.operations.cluster.settings import read_cluster_file
from tests.operations.cluster.support import (
    CONFIGS,
    assert_same,
    edited,
    listening_hosts,
    planted,
    reserved_port,
    stored,
)

pytestmark = pytest.mark.slow

IMPATIENT = {"scalable_fa.wait_timeout": "0.5s"}


def fit(folder, cluster):
    flags = ["--model", "pca", "-k", "3", "-o", str(folder / "model.zarr"), "--cluster", cluster]
    return CliRunner().invoke(app, ["fit", stored(folder / "data.zarr", planted()), *flags])


@contextmanager
def without_workers():
    """Any that it gets later are threads of this process, which start at once."""
    addresses = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, processes=False, silence_logs=logging.CRITICAL, **addresses) as cluster:
        yield cluster


def test_the_command_starts_a_local_cluster_and_leaves_nothing_behind(tmp_path):
    sfa.open_data(stored(tmp_path / "first.zarr", planted()))  # this imports netCDF4, which sets a variable of its own
    environment = dict(os.environ)
    result = fit(tmp_path, "local")
    assert result.exit_code == 0 and "tls://127.0.0.1" in result.stderr, result.output
    assert_same(sfa.load(tmp_path / "model.zarr"), sfa.PCA(3).fit(planted()))
    assert dict(os.environ) == environment and dask.config.get("scheduler", None) is None


def test_the_workstation_file_sets_up_workers_that_listen_on_loopback_only(tmp_path):
    size = {"workers": 1, "threads": 2, "memory": "1GiB"}
    changes = {"scalable_fa.cluster": size, "scalable_fa.memory": "9GiB", "scalable_fa.wait-timeout": "99s"}
    path = edited("workstation.yaml", tmp_path, changes | {"distributed.worker.memory.spill": 0.75})
    with dask.config.set({"scalable_fa.memory": "600MiB"}), connect(path) as client:
        ((address, worker),) = client.scheduler_info()["workers"].items()
        assert (worker["nthreads"], worker["memory_limit"]) == (2, 2**30)
        assert client.run(dask.config.get, "distributed.worker.memory.spill") == {address: 0.75}
        assert dask.config.get("scalable_fa.memory") == "600MiB"
        assert dask.config.get("scalable_fa.wait_timeout") == "99s"
        process = psutil.Process(client.run(os.getpid)[address])
        assert listening_hosts(client) == {"127.0.0.1"}
    assert not process.is_running() and dask.config.get("scalable_fa.cluster", None) is None


def test_an_unreachable_scheduler_times_out(tmp_path):
    with reserved_port() as port, dask.config.set(IMPATIENT):
        result = fit(tmp_path, f"127.0.0.1:{port}")
    assert result.exit_code == 1 and f"No scheduler answered at 127.0.0.1:{port}" in result.stderr


def test_a_cluster_with_no_workers_times_out(tmp_path):
    with without_workers() as cluster, dask.config.set(IMPATIENT):
        result = fit(tmp_path, cluster.scheduler_address)
        assert result.exit_code == 1 and "no workers" in result.stderr and "wait_timeout" in result.stderr
        with Client(cluster), pytest.raises(TimeoutError, match="no workers"):
            sfa.PCA(3).fit(tmp_path / "data.zarr")


def test_an_adaptive_cluster_grows_from_nothing(tmp_path):
    with without_workers() as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        assert fit(tmp_path, cluster.scheduler_address).exit_code == 0


def test_a_scheduler_that_goes_away_ends_the_fit():
    with without_workers() as cluster, Client(cluster.scheduler_address, timeout=1):
        closing = threading.Timer(0.5, cluster.close)
        closing.start()
        with pytest.raises(ConnectionError, match="was lost"):
            sfa.PCA(3).fit(planted())
        closing.join()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("locale", "is not 'local'"),
        ("tcp://127.0.0.1", "is not 'local'"),
        ("127.0.0.1:99999", "from 1 to 65535"),
        ("tls://127.0.0.1:{port}", "needs a certificate for the client"),
        ("absent.yaml", "absent.yaml"),
        (str(CONFIGS / "kubernetes.yaml"), "kubectl"),
    ],
)
def test_a_bad_cluster_is_bad_usage(tmp_path, spec, message):
    with reserved_port() as port:
        result = fit(tmp_path, spec.replace("{port}", str(port)))
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("jobqueue.slurm.waltime", "1:00", "nearest is walltime"),
        ("jobqueue.slurm.scheduler-options.hots", "x", "nearest is host"),
        ("distributed.comm.require-encription", True, "nearest is require-encryption"),
        ("scalable_fa.cluster.job", 2, "nearest is jobs"),
        ("scalable_fa.cluster.workers", 2, "for a local cluster"),
        ("scalable_fa.cluster.jobs", 0, "above 0"),
        ("scalable_fa.wait_timeout", "soon", "duration"),
        ("jobqueue.pbs.cores", 2, "both"),
        ("jobqueue.slurm.walltime", 43200, "needs quotes"),
        ("jobqueue.slurm.memory", "plenty", "must be a size"),
        ("jobqueue.slurm.cores", 3, "multiple of processes"),
        ("jobqueue.slurm.worker-extra-args", "--no-dashboard", "must be a list"),
        ("jobqueue.slurm.name", "two\nlines", "only letters"),
        ("jobqueue.slurm.job-extra-directives", ["--qos=short\nhostname"], "one line"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, key, value, message):
    with pytest.raises(ValueError, match=message), connect(edited("slurm.yaml", tmp_path, {key: value})):
        pass


@pytest.mark.parametrize(("system", "directive"), [("slurm", "#SBATCH -t 01"), ("pbs", "#PBS -l walltime=01")])
def test_job_scripts_keep_text_as_text_and_suit_the_worker_command(tmp_path, system, directive):
    folder, python = "it's $(hostname) `id`; a *folder", tmp_path / "my python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    changes = {"local-directory": folder, "python": str(python), "log-directory": str(tmp_path)}
    edited(f"{system}.yaml", tmp_path, {f"jobqueue.{system}.{key}": value for key, value in changes.items()})
    settings = read_cluster_file(tmp_path / f"{system}.yaml")
    with dask.config.set(jobqueue=dask.config.merge(dask.config.get("jobqueue"), settings["jobqueue"])):
        job = getattr(jobs.jobqueue(), jobs.SYSTEMS[system]).job_cls
        script = job("tcp://127.0.0.1:1", name="job", **jobs.job_options(system)).job_script()
    arguments = subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.splitlines()
    worker = dask_worker.main.make_context("worker", arguments[2:]).params
    assert directive in script and worker["local_directory"] == folder
    assert (worker["nthreads"], worker["lifetime"]) == (1, "54m")
    assert (worker["protocol"], worker["dashboard_address"]) == ("tls://", "127.0.0.1:0")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cluster_file_reads_the_same_in_any_unicode_encoding(tmp_path, encoding):
    path = tmp_path / "cluster.yaml"
    path.write_text("# Zürich\ntemporary-directory: /données\n", encoding=encoding, newline="\r\n")
    assert read_cluster_file(path) == {"temporary-directory": "/données"}
