"""Starting or reaching the cluster that `--cluster` names."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.utils import format_time, parse_timedelta
from distributed import Client, LocalCluster, Security

from scalable_fa.engine.budget.resources import SHARE, memory_limit
from scalable_fa.engine.system.settings import SETTINGS, setting
from scalable_fa.engine.workers import gather
from scalable_fa.operations.cluster.jobs import job_cluster
from scalable_fa.operations.cluster.security import check_certificate, cluster_security, protocol
from scalable_fa.operations.cluster.settings import batch_system, read_cluster_file
from scalable_fa.operations.cluster.tls_errors import isolate_failures

ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):\d+/?")
LEAST_WORKER_MEMORY = 2**30
STRAGGLERS = 20.0  # seconds
log = logging.getLogger("scalable_fa")


@contextmanager
def connect(spec: str) -> Iterator[Client]:
    """Run the block on a cluster that has at least one worker.

    Parameters
    ----------
    spec : str
        "local", a scheduler's address, or a YAML file like those in `cluster_configs/`. A cluster that is started
        here admits only holders of its TLS certificate, and ends with the block; one that is reached by address
        goes on.

    Yields
    ------
    distributed.Client
    """
    with ExitStack() as stack:
        if ADDRESS.fullmatch(spec):
            client = stack.enter_context(_reach(spec))
            expected = 1
        else:
            settings = {} if spec == "local" else read_cluster_file(_file(spec))
            stack.enter_context(dask.config.set(_beneath_own_settings(settings)))
            for name in SETTINGS:  # a bad setting is found before anything is started
                setting(name)
            system = batch_system(settings)
            cluster = stack.enter_context(job_cluster(system) if system else _local_cluster())
            client = stack.enter_context(Client(cluster))
            expected = len(cluster.plan)
        if client.scheduler.address.startswith("tls://"):
            isolate_failures(client)
        _await_workers(client, expected)
        yield client


def _file(spec: str) -> Path:
    path = Path(spec).expanduser()
    if path.suffix not in (".yaml", ".yml"):
        raise ValueError(f"The cluster {spec!r} is not 'local', an address such as tcp://HOST:8786, or a .yaml file.")
    return path


def _beneath_own_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Dask's config with a file's settings in it, except where a flag or a variable gave one of ours."""
    merged = dask.config.merge(dask.config.config, settings)
    own = dask.config.merge(settings.get("scalable_fa", {}), dask.config.get("scalable_fa", {}))
    return {**{section: dask.config.get(section, config=merged) for section in settings}, "scalable_fa": own}


def _reach(address: str) -> Client:
    if not 0 < int(address.rstrip("/").rpartition(":")[2]) < 2**16:
        raise ValueError(f"The port of the scheduler's address {address} must be from 1 to 65535.")
    if address.startswith("tls://"):
        check_certificate(Security(), "client")
    limit = setting("wait_timeout", parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))
    try:
        return Client(address.rstrip("/"), timeout=limit)
    except OSError as error:
        raise TimeoutError(
            f"No scheduler answered at {address} within {format_time(limit)}. Check the address, that the "
            "scheduler is running, and that both sides use TLS, with certificates that match, or neither does."
        ) from error


def _await_workers(client: Client, expected: int) -> None:
    # A task, where `wait_for_workers` would wait for ever on an adaptive cluster that has shrunk to nothing.
    gather(client, [client.submit(int, pure=False)])
    # Passes are cut into tasks for the workers present at the start, so wait a moment for the rest.
    deadline = time.monotonic() + min(STRAGGLERS, setting("wait_timeout"))
    while len(threads := client.nthreads()) < expected and time.monotonic() < deadline:
        time.sleep(0.2)
    log.info("%d workers with %d threads at %s", len(threads), sum(threads.values()), client.scheduler.address)


@contextmanager
def _local_cluster() -> Iterator[LocalCluster]:
    with (
        _environment_kept(),
        LocalCluster(
            host="127.0.0.1",
            protocol=protocol(),
            security=cluster_security(),
            dashboard_address="127.0.0.1:0",  # it does not follow `host`
            silence_logs=logging.ERROR,
            **_local_workers(),
        ) as cluster,
    ):
        yield cluster


def _local_workers() -> dict[str, Any]:
    """By default a process for each core, as far as memory goes: Zarr decodes through one thread in each."""
    total = memory_limit()
    budget = setting("memory")
    least = budget / SHARE if budget else LEAST_WORKER_MEMORY
    threads = setting("cluster.threads")
    workers = setting("cluster.workers", default=max(1, min(CPU_COUNT // threads, int(total / least))))
    memory = setting("cluster.memory", default=int(total / workers))
    return {"n_workers": workers, "threads_per_worker": threads, "memory_limit": memory}


@contextmanager
def _environment_kept() -> Iterator[None]:
    """Starting a worker writes its one-thread variables into this process's environment."""
    parent = ["__DASK_PARENT_PID", "DASK_PARENT"]  # the name depends on the version of distributed
    names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED", *parent]
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
