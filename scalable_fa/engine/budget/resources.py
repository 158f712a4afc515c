"""The memory, threads and scratch that there are to work with.

The limit on memory is that of the machine, the control groups and the batch job. Importing distributed for its own
answer would take 0.5 s.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import dask
import psutil
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.utils import format_bytes

from scalable_fa.algebra.kernels.twins import compiler_installed
from scalable_fa.engine.budget import BASELINE, COMPILER, MIB
from scalable_fa.engine.system.files import free_space, scratch_folder
from scalable_fa.engine.system.settings import setting

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
SHARE = 0.6  # of a machine's, job's or worker's limit; Dask's workers start to spill there
MOST_RESERVED = 0.3  # of the room above the baseline
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's options
LARGEST_FROM_HEAP = 32 * MIB  # to which the second rises by itself, and the first to twice that
LOADING_SECONDS = 0.4  # to import Numba and load compiled kernels from its cache, for which every thread waits


_reserved: ContextVar[int] = ContextVar("reserved", default=0)


@contextmanager
def reserving(size: int) -> Iterator[None]:
    """A context, in this thread alone, whose work leaves so many bytes of the budget to its caller.

    It gives up no more than a share of the room. If that is too little, glibc meanwhile returns freed memory at once,
    which is slower: each thread would otherwise keep all that it has ever used, and `malloc_trim` does not reach that.
    """
    most = int(MOST_RESERVED * max(Resources.find(local=True).memory - BASELINE, 0))
    tune = getattr(ctypes.CDLL(None), "mallopt", None) if size > most else None
    token = _reserved.set(_reserved.get() + min(size, most))
    try:
        if tune:
            tune(M_MMAP_THRESHOLD, LARGEST_FROM_HEAP)
            tune(M_TRIM_THRESHOLD, 2 * MIB)
        yield
    finally:
        _reserved.reset(token)
        if tune:
            tune(M_TRIM_THRESHOLD, 2 * LARGEST_FROM_HEAP)


def chosen_scheduler() -> Any:
    """The function that Dask has been told to compute with, or None.

    Dask would import distributed to look for a client, and there can be none before that is imported.
    """
    return get_scheduler() if "distributed" in sys.modules or dask.config.get("scheduler", None) else None


def active_client() -> Any:
    """The `distributed.Client` that Dask would compute with, or None."""
    owner = getattr(chosen_scheduler(), "__self__", None)
    return owner if hasattr(owner, "scheduler_info") else None


@dataclass(frozen=True)
class Resources:
    """The memory and threads that there are to work with.

    `memory` and `threads` are those of one process that runs tasks: a worker if there is a `client`, or else this
    one. `driver_memory` is the budget of this process, where the solver runs.
    """

    memory: int
    threads: int
    driver_memory: int
    client: Any = None
    slots: int = 1  # tasks that run at once, over all processes
    spills: bool = True  # whether what is kept beyond `memory` can go to disk; a worker goes by its own limit
    scratch_taken: int = 0
    compiled: bool = False  # whether sweeps use the compiled kernels

    @classmethod
    def find(cls, local: bool = False) -> Resources:
        """The resources of the active cluster; or of this machine, if there is none or `local` is set.

        Within a task, this machine is that task's share of its worker.
        """
        given = setting("memory")
        client = None if local else active_client()
        worker = running_worker()
        own = given or (int(SHARE * memory_limit()) if worker is None else _share_of(worker))
        own -= _reserved.get()
        workers = list(client.scheduler_info(n_workers=-1)["workers"].values()) if client else []
        if not workers:
            threads = (dask.config.get("num_workers", None) or CPU_COUNT) if worker is None or client else 1
            return cls(own, threads, own, client, threads)
        limit = min(SHARE * other["memory_limit"] or own for other in workers)
        threads = [other["nthreads"] for other in workers]
        memory = given or max(int(limit), BASELINE + 128 * MIB)
        spills = all(0 < int(SHARE * other["memory_limit"]) <= 1.01 * memory for other in workers)
        return cls(memory, max(threads), own, client, sum(threads), spills)

    @property
    def baseline(self) -> int:
        """The memory that a process takes before it holds any data."""
        return BASELINE + COMPILER if self.compiled else BASELINE

    def worth_compiling(self, saving: float) -> bool:
        """Whether to use compiled kernels that save so many seconds of one core, unless the user has said."""
        wanted = setting("compiled", saving > LOADING_SECONDS * self.slots)
        return wanted and compiler_installed()

    @property
    def processes(self) -> float:
        """How many processes run tasks."""
        return self.slots / self.threads

    def scratch(self) -> int:
        """The most disk that a fit may use: as the user has set, or else half of what is free."""
        given: int | None = setting("scratch")
        if given is not None:
            return given
        if self.client is None:
            return free_space(scratch_folder()) // 2
        return min(self.client.run(_free_on_worker, on_error="ignore").values(), default=0) // 2


def _share_of(worker: Any) -> int:
    """The budget of one of a worker's threads."""
    room = SHARE * (worker.memory_manager.memory_limit or memory_limit()) - BASELINE
    return BASELINE + max(int(room / worker.state.nthreads), 128 * MIB)


def _free_on_worker(dask_worker: Any) -> int:
    return free_space(dask_worker.local_directory)


def require_memory(size: int, what: str, remedy: str) -> None:
    """Refuse to build something that the budget cannot hold."""
    budget = Resources.find(local=True).memory
    if BASELINE + size > budget:
        raise MemoryError(
            f"{what} takes {format_bytes(size)}, and the memory budget is {format_bytes(budget)}. {remedy}, or "
            "raise the budget."
        )


@dataclass
class Room:
    """The bytes of memory and of scratch that are left for copies. With `disk_first`, memory is used last."""

    memory: float
    disk: float
    disk_first: bool = False


def memory_limit() -> int:
    """The least of the machine's, the container's and the Slurm job's memory."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    job = (int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu) * 2**20
    return min(filter(None, [job, *_machine_limits()]))


@cache
def _machine_limits() -> list[int]:
    membership = MEMBERSHIP.read_text() if MEMBERSHIP.exists() else ""
    return [psutil.virtual_memory().total, *cgroup_limits(membership, CGROUPS)]


def cgroup_limits(membership: str, root: Path) -> list[int]:
    """The limits of a process's control groups and of all above them, as PBS, systemd and Docker set.

    Beyond `memory.high` a process is not killed, but slowed until it is of no use.
    """
    files = [root / "memory/memory.limit_in_bytes"]
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:  # version 2
                files += [root / folder / "memory.max", root / folder / "memory.high"]
            elif "memory" in controllers.split(","):
                files.append(root / controllers / folder / "memory.limit_in_bytes")
    texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(text) for text in texts if text.isdecimal()]


def give_back_memory() -> None:
    """Return freed memory to the system. glibc keeps tens of megabytes for each thread, which no plan counts."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def running_worker() -> Any:
    """The Dask worker whose task this thread is running, or None."""
    distributed = sys.modules.get("distributed")
    try:
        return distributed and distributed.get_worker()
    except ValueError:
        return None
