"""The memory that this process may use, as its machine, its control groups and its batch job set it.

Importing distributed for its own answer would take 0.5 s.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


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
