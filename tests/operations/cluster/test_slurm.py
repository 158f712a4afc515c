"""Real jobs. They run only beside a throwaway Slurm that says so: see `.ci/run`."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Security, worker_client

import scalable_fa as sfa
from scalable_fa.operations.cluster import connect
from tests.operations.cluster.support import (
    COMMAND,
    CONFIGS,
    ROOT,
    assert_closed,
    assert_same,
    command,
    edited,
    listening_hosts,
    planted,
    require,
    stored,
    until,
)

LOOPBACK = {"jobqueue.slurm.scheduler-options.host": "127.0.0.1", "scalable_fa.wait_timeout": "90s"}


@pytest.fixture(autouse=True)
def slurm(tmp_path, monkeypatch):
    wanted = os.environ.get("SCALABLE_FA_TEST_SLURM") and shutil.which("sbatch")
    require(wanted, "needs a Slurm made for tests, and SCALABLE_FA_TEST_SLURM=1; see docs/clusters.md")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def ask(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.strip()


def no_jobs():
    return not ask("squeue", "--noheader")


def fit(cluster):
    data = stored("data.zarr", planted())
    return command("fit", data, "--model", "fa", "-k", 3, "-o", "model.zarr", "--cluster", cluster)


def test_a_fit_through_the_shipped_file_with_more_jobs_than_the_queue_can_start(tmp_path):
    done = fit(edited("slurm.yaml", tmp_path, LOOPBACK))
    assert done.returncode == 0 and "2 workers with 2 threads" in done.stderr, done.stderr
    assert_same(sfa.load("model.zarr"), sfa.FactorAnalysis(3).fit(planted()), 1e-5)
    until(no_jobs)


def key_folders():
    return list(Path().rglob(".scalable-fa-tls-*"))


def test_a_cluster_is_closed_by_default_and_its_key_is_private(tmp_path, monkeypatch):
    def submit_from_a_task():  # which is sent by value, as a worker may find another package that is named `tests`
        with worker_client() as client:
            return client.submit(abs, -2).result(30)

    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TLS__CA_FILE", "of-another-cluster.pem")
    changes = {
        "scalable_fa.cluster.jobs": 1,
        "jobqueue.slurm.worker-extra-args": ["--host", "127.0.0.1"],  # for the TLS port; HTTP does not follow it
        "jobqueue.slurm.scheduler-options.dashboard_address": ":0",
        "jobqueue.slurm.shared-temp-directory": "it's a folder",
    }
    with connect(edited("slurm.yaml", tmp_path, LOOPBACK | changes)) as client:
        assert_closed(client)
        assert listening_hosts(client) == {"127.0.0.1"}
        assert client.submit(submit_from_a_task).result(60) == 2
        (folder,) = key_folders()
        assert folder.parent.name == "it's a folder"
        assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}
        key = Path(client.security.tls_worker_key).read_text().splitlines()[5]
        script = ask("scontrol", "write", "batch_script", ask("squeue", "--noheader", "--format=%i"), "-")
        inherited = dask.config.deserialize(re.search(r"INHERIT_CONFIG=(\S+)", script)[1])
    until(no_jobs)
    logs = [path.read_text() for path in Path("scalable-fa-logs").iterdir()]
    assert logs and not any(key in text for text in (script, str(inherited), *logs))
    assert not key_folders() and Security().tls_worker_key is None


def test_plain_tcp_on_request(tmp_path):
    done = fit(edited("slurm.yaml", tmp_path, LOOPBACK | {"distributed.comm.require-encryption": False}))
    assert done.returncode == 0 and "at tcp://127.0.0.1" in done.stderr, done.stderr
    until(no_jobs)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_a_signal_leaves_no_key(tmp_path, number):
    held = {"jobqueue.slurm.job-extra-directives": ["--hold"], "scalable_fa.cluster.jobs": 1}
    flags = [
        "--model",
        "pca",
        "-k",
        "3",
        "-o",
        "model.zarr",
        "--cluster",
        edited("slurm.yaml", tmp_path, LOOPBACK | held),
    ]
    with subprocess.Popen([*COMMAND, "fit", stored("data.zarr", planted()), *flags], start_new_session=True) as process:
        until(lambda: not no_jobs())
        job = ask("squeue", "--noheader", "--format=%i")
        assert key_folders()
        os.killpg(process.pid, number)
    until(lambda: not key_folders(), 5)
    ask("scancel", job)
    until(no_jobs)


def test_a_users_certificate_as_the_file_explains_it_and_jobs_that_end_are_replaced(tmp_path):
    text = (CONFIGS / "slurm.yaml").read_text()
    subprocess.run(re.search(r"\(umask.*\)", text)[0], shell=True, check=True, capture_output=True)
    start = text.index("  # comm:")
    (tmp_path / "tls.yaml").write_text(
        text[:start] + text[start:].replace("  # ", "  ").replace("/path/to", str(tmp_path))
    )
    changes = {
        "scalable_fa.cluster.jobs": 1,
        "distributed.deploy.lost-worker-timeout": "1s",
        "jobqueue.slurm.worker-extra-args": ["--lifetime", "12s"],
    }
    values = planted(gaps=0.05)
    calm, names = sfa.PPCA(3).fit(values), set()
    with connect(edited(tmp_path / "tls.yaml", tmp_path, LOOPBACK | changes)) as client:
        assert all(address.startswith("tls://") for address in client.nthreads())
        assert client.security.tls_ca_file == str(tmp_path / "cert.pem") and not key_folders()
        while len(names) < 2:  # so that one of these fits sees every worker go
            assert_same(sfa.PPCA(3).fit(values), calm)
            names.add(client.submit(os.getenv, "SLURM_JOB_ID", pure=False).result(60))
    until(no_jobs)


def test_jobs_that_end_before_they_connect_are_replaced_and_then_reported(tmp_path):
    changes = LOOPBACK | {"scalable_fa.cluster.jobs": 1}
    once = [f"mkdir {tmp_path}/first 2>/dev/null && exit 1"]
    done = fit(edited("slurm.yaml", tmp_path, changes | {"jobqueue.slurm.job-script-prologue": once}))
    assert done.returncode == 0 and "ended before its workers connected" in done.stderr, done.stderr
    for name in ("data.zarr", "model.zarr"):
        shutil.rmtree(name)
    done = fit(edited("slurm.yaml", tmp_path, changes | {"jobqueue.slurm.job-script-prologue": ["exit 1"]}))
    assert done.returncode == 1 and "3 worker jobs in a row ended" in done.stderr, done.stderr
    until(no_jobs)


def test_a_job_that_slurm_refuses_gives_the_reason(tmp_path):
    done = fit(edited("slurm.yaml", tmp_path, LOOPBACK | {"jobqueue.slurm.queue": "nowhere"}))
    assert done.returncode == 1 and "invalid partition" in done.stderr.lower(), done.stderr
    assert "Traceback" not in done.stderr and not key_folders()


def test_jobs_that_never_start_time_out_and_are_cancelled(tmp_path):
    held = {"jobqueue.slurm.job-extra-directives": ["--hold"], "scalable_fa.wait_timeout": "2s"}
    done = fit(edited("slurm.yaml", tmp_path, LOOPBACK | held))
    assert done.returncode == 1 and "no workers" in done.stderr and "Traceback" not in done.stderr
    until(no_jobs)


def last_sweep(text):
    return max(map(int, re.findall(r"sweep (\d+):", text)), default=0)


def test_the_workflow_requeues_when_time_runs_out_and_resumes(tmp_path, caplog):
    data, log = stored("my data.zarr", planted(120_000, 32, gaps=0.2), (4000, -1)), tmp_path / "log"
    flags = ["--model", "fa", "-k", "8", "--tol", "0", "--max-iter", "40"]
    script = str(ROOT / "workflows" / "slurm_fit.sbatch")
    job = ask("sbatch", "--parsable", "--output", str(log), script, data, "my model.zarr", *flags)
    until(lambda: log.exists() and last_sweep(log.read_text()) >= 15)
    ask("scancel", "--batch", "--signal", "USR1", job)  # what --signal sends before the time limit
    until(lambda: ask("squeue", "--noheader", "--format", "%T") == "PENDING")
    assert "SIGTERM" in log.read_text() and not Path("my model.zarr").exists()
    # A requeued job waits two minutes. The node refuses one that returns in the second that it left.
    ask("scontrol", "update", f"JobId={job}", "StartTime=now+5")
    until(no_jobs, 180)
    record = ask("scontrol", "show", "job", job)
    assert "Restarts=1" in record and "ExitCode=3:0" in record, record + log.read_text()
    with pytest.warns(UserWarning, match="not converged"), caplog.at_level("DEBUG", "scalable_fa"):
        calm = sfa.FactorAnalysis(8, tol=0, max_iter=40).fit(data, checkpoint="calm")
    resumed = sfa.load("my model.zarr")
    np.testing.assert_allclose(resumed.history_, calm.history_, rtol=1e-9)
    assert last_sweep(log.read_text().rsplit("SIGTERM", 1)[1]) <= last_sweep(caplog.text) - 12
