"""Workers as the jobs of a batch system, through dask-jobqueue."""

from __future__ import annotations

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Status

from scalable_fa.engine.system.settings import setting
from scalable_fa.operations.cluster.security import cluster_security, protocol, settings_with_files

SYSTEMS = {"slurm": "SLURMCluster", "pbs": "PBSCluster"}
# These go into directives, for which batch systems share no quoting, or serve the scheduler as well.
WORDS = (
    *("name", "queue", "account", "walltime", "job-mem", "resource-spec", "log-directory"),
    *("interface", "death-timeout", "worker-command"),
)
# The command that asks after a job, and what its answer holds if the job is over.
STATUS = {
    "slurm": (["squeue", "--noheader", "--format=%T", "--jobs"], "Invalid job id|COMPLETED|FAILED|CANCELLED|TIMEOUT"),
    "pbs": (["qstat", "-f"], "Unknown Job Id|Job has finished|job_state = [CF]"),
}
ASK_EVERY = 5.0  # seconds, while a job has not connected
MOST_FAILURES = 3
RETRY = 60.0  # seconds after a refusal
log = logging.getLogger("scalable_fa")


def jobqueue() -> Any:
    """Imported late, because the import writes into Dask's config folder."""
    try:
        import dask_jobqueue
    except ImportError:
        raise ImportError("Slurm and PBS need dask-jobqueue. Install scalable-fa's hpc extra.") from None
    return dask_jobqueue


def job_options(system: str) -> dict[str, Any]:
    """The keywords of the job in Dask's config. dask-jobqueue pastes each into a shell script as it is."""
    settings = dask.config.get(f"jobqueue.{system}")
    folder = settings["local-directory"]
    # A job reads no file of ours, so the workers' settings, TLS among them, travel as a nanny's do.
    inherited = {"distributed": dask.config.get("distributed")}
    # Slurm hands this process's variables to the job, where they would override the inherited certificates.
    overriding = [name for name in os.environ if name.startswith("DASK_DISTRIBUTED__COMM__")]
    # A worker serves HTTP even with --no-dashboard, and by default on every interface.
    arguments = ["--dashboard-address", "127.0.0.1:0", *settings["worker-extra-args"]]
    return {
        "processes": settings["processes"] or settings["cores"],
        "protocol": protocol(),
        "python": shlex.quote(str(settings["python"] or sys.executable)),
        "local_directory": folder and shlex.quote(str(folder)),
        "worker_extra_args": [shlex.quote(str(argument)) for argument in arguments],
        "job_script_prologue": [
            *(f"unset {shlex.quote(name)}" for name in overriding),
            f"export DASK_INTERNAL_INHERIT_CONFIG={dask.config.serialize(_changed(inherited))}",
            *map(str, settings["job-script-prologue"]),
        ],
    }


def _changed(settings: dict[str, Any], defaults: Any = None) -> dict[str, Any]:
    """The settings that differ from Dask's defaults."""
    defaults = dask.config.merge(*dask.config.defaults) if defaults is None else defaults
    return {
        key: _changed(value, defaults.get(key) or {}) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value != defaults.get(key)
    }


def _check_job(system: str, settings: dict[str, Any]) -> None:
    if not (settings["cores"] and settings["memory"]):
        raise ValueError(f"Set the cores and memory of one job under jobqueue.{system}.")
    if settings["cores"] % (settings["processes"] or 1):
        raise ValueError(f"jobqueue.{system}.cores must be a multiple of processes, or cores would stay idle.")
    for key in WORDS:
        if (value := settings.get(key)) is not None and not re.fullmatch(r"[\w@%+=:,./-]+", str(value)):
            raise ValueError(
                f"jobqueue.{system}.{key} is {value!r}. It goes into a job script, so it may hold "
                "only letters, digits and _@%+=:,./-"
            )
    for line in (settings["shebang"], *settings["job-extra-directives"]):
        if len(str(line).splitlines()) != 1:
            raise ValueError(f"A directive under jobqueue.{system} must be one line, not {line!r}.")


@contextmanager
def job_cluster(system: str) -> Iterator[Any]:
    """A scheduler in this process, and `scalable_fa.cluster.jobs` jobs that end with the block."""
    kind = getattr(jobqueue(), SYSTEMS[system])
    settings = dask.config.get(f"jobqueue.{system}")
    _check_job(system, settings)
    if not shutil.which(submit := kind.job_cls.submit_command):
        raise RuntimeError(f"There is no {submit} command here. Run this where you can submit jobs.")
    jobs = setting("cluster.jobs")
    security = cluster_security(roles_here=("scheduler", "client"))
    with ExitStack() as stack:
        tls = stack.enter_context(settings_with_files(security, _shared_folder(settings)))
        # Through the config, because dask-jobqueue would paste the paths of a `security` into the script unquoted.
        with dask.config.set(tls):
            cluster = stack.enter_context(kind(scheduler_options=_scheduler_options(settings), **job_options(system)))
        _submit(cluster, jobs)
        with _replacing(cluster, system, jobs):
            yield cluster


def _shared_folder(settings: dict[str, Any]) -> Path:
    """A folder that the jobs see: by default the one to which they write their logs."""
    if folder := settings["shared-temp-directory"]:
        return Path(os.path.expandvars(str(folder))).expanduser()
    return Path(str(settings["log-directory"] or "."))


def _scheduler_options(settings: dict[str, Any]) -> dict[str, Any]:
    """The scheduler's keywords. Its dashboard has no password, so it is on loopback unless they name a host."""
    options = settings["scheduler-options"]
    host, _, port = str(options.get("dashboard_address") or 0).rpartition(":")
    return {**options, "dashboard_address": f"{host or '127.0.0.1'}:{port}"}


def _submit(cluster: Any, jobs: int) -> None:
    """Bring the number of jobs up to `jobs`. Left to itself, `scale` only logs a refusal."""

    async def scale() -> None:
        while len(cluster.worker_spec) < jobs:
            cluster.worker_spec.update(job := cluster.new_worker_spec())
            try:
                await cluster
            except RuntimeError as error:
                for name in job:  # closing a cluster fails on a job that is neither started nor failed
                    cluster.workers[name].status = Status.failed
                await cluster.scale_down(list(job))
                reason = " ".join(str(error).rpartition("stderr:")[2].split())
                raise RuntimeError(f"The batch system refused a worker job: {reason}") from error

    cluster.sync(scale)


@contextmanager
def _replacing(cluster: Any, system: str, jobs: int) -> Iterator[None]:
    """Submit a job for each one that ends. `adapt` would count an ended job as still queued."""
    stop = threading.Event()
    thread = threading.Thread(target=_Keeper(cluster, system, jobs).run, args=(stop,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class _Keeper:
    """Keeps up the number of a cluster's jobs. If several in a row end unheard of, it sets the cluster's `failure`."""

    def __init__(self, cluster: Any, system: str, jobs: int) -> None:
        self.cluster = cluster
        self.system = system
        self.jobs = jobs
        self.last_seen: dict[str, float] = {}  # of each job whose workers have connected
        self.asked = time.monotonic()
        self.failures = 0

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(0.5):
            self._drop_ended()
            if time.monotonic() - self.asked > ASK_EVERY:
                self._drop_failed()
            try:
                if self.failures < MOST_FAILURES + self.jobs - 1:
                    _submit(self.cluster, self.jobs)
            except RuntimeError as error:
                log.warning("warning: %s", error)
                stop.wait(RETRY)

    def _drop_ended(self) -> None:
        """Forget the jobs whose workers were there, and have gone."""
        # Long enough for a nanny to restart a worker that died in a job that goes on.
        grace = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        now = time.monotonic()
        workers = self.cluster.observed
        for job, spec in list(self.cluster.worker_spec.items()):
            if any(job + suffix in workers for suffix in spec.get("group", [""])):
                self.failures = self.failures if job in self.last_seen else 0
                self.last_seen[job] = now
            elif now - self.last_seen.get(job, now) > grace:
                log.info("the workers of job %s have ended; submitting another", job)
                self.cluster.sync(self.cluster.scale_down, [job])
                del self.last_seen[job]  # the next job takes the same name

    def _drop_failed(self) -> None:
        """Forget the jobs that have left the queue though none of their workers ever connected."""
        awaited = {name: job.job_id for name, job in self.cluster.workers.copy().items() if name not in self.last_seen}
        for name, number in awaited.items():
            if not has_ended(self.system, number):
                continue
            log.warning("warning: job %s ended before its workers connected", number)
            self.cluster.sync(self.cluster.scale_down, [name])
            self.failures += 1
            if self.failures >= MOST_FAILURES + self.jobs - 1 and not self.cluster.worker_spec:
                self.cluster.failure = (
                    f"{self.failures} worker jobs in a row ended before they connected; the last was {number}. Its "
                    f"log says why: see jobqueue.{self.system}.log-directory. Often the job lacks this Python "
                    "environment, or cannot reach the scheduler's address."
                )
        self.asked = time.monotonic()


def has_ended(system: str, number: str) -> bool:
    """Whether the batch system says that a job is over. One that does not answer has not said so."""
    command, ended = STATUS[system]
    try:
        answer = subprocess.run([*command, str(number)], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return bool(re.search(ended, answer.stdout + answer.stderr)) or not (answer.returncode or answer.stdout.strip())
