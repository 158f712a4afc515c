"""Waiting on a cluster. Dask itself waits for ever for workers that never come, or never come back."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from dask.utils import format_time

from scalable_fa.engine.budget.resources import running_worker
from scalable_fa.engine.system.settings import setting

WAIT_IN_QUEUE = 3600.0  # while a cluster object has asked a batch system for workers
GLANCE = 0.25  # seconds between updates of the progress bar
HEADCOUNT = 1.0  # seconds between questions to the scheduler
log = logging.getLogger("scalable_fa")


def gather(client: Any, futures: Sequence[Any], meanwhile: Callable[[], None] = lambda: None) -> list[Any]:
    """The results of `futures`, which are then released, or an error that says what went wrong."""
    from distributed import KilledWorker
    from distributed.client import FutureCancelledError

    gathering = client.gather(list(futures), asynchronous=True)
    pending = asyncio.run_coroutine_threadsafe(gathering, client.loop.asyncio_loop)
    watch = _Watch(client)
    try:
        with _standing_aside():
            while not concurrent.futures.wait([pending], GLANCE).done:
                meanwhile()
                watch.check()
        return pending.result()
    except KilledWorker as error:
        raise RuntimeError(
            f"{error.allowed_failures + 1} workers in turn died on one task, most often for lack of memory. "
            "See their logs; give them more, or lower the budget (scalable_fa.memory, or --memory)."
        ) from error
    except FutureCancelledError as error:
        if error.reason == "scheduler-connection-lost":
            raise watch.lost() from error
        raise
    finally:
        for future in futures:  # which also ends the gathering; cancelling that would log a traceback
            future.release()


@contextmanager
def _standing_aside() -> Iterator[None]:
    """Within a task, give the worker its thread back while waiting, as it may have no other."""
    from distributed import rejoin, secede

    with ExitStack() as stack:
        if running_worker() is not None:
            with suppress(KeyError):  # the task has done so itself
                secede()
                stack.callback(rejoin)
        yield


class _Watch:
    """A watch for a cluster that stays without workers. Tasks stay queued, for an adaptive one to see."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.address = client.scheduler.address
        self.asked = time.monotonic()  # when the scheduler was last asked
        self.staffed = self.asked  # when it last had a worker
        self.announced = False

    def check(self) -> None:
        """Raise if the scheduler is lost, or has had no workers for too long."""
        if (now := time.monotonic()) - self.asked < HEADCOUNT:
            return
        self.asked = now
        if self._has_workers():
            self.staffed = now
            self.announced = False
            return
        if failure := getattr(self.client.cluster, "failure", None):  # which a cluster of batch jobs may set
            raise RuntimeError(failure)
        limit = setting("wait_timeout", default=WAIT_IN_QUEUE if self._queued() else None)
        if now - self.staffed > limit:
            raise TimeoutError(
                f"The cluster at {self.address} has had no workers for {format_time(limit)}. Check that "
                "they start and can reach that address, or raise scalable_fa.wait_timeout "
                "(DASK_SCALABLE_FA__WAIT_TIMEOUT)."
            )
        if not self.announced:
            log.info("waiting up to %s for a worker", format_time(limit))
            self.announced = True

    def lost(self) -> ConnectionError:
        return ConnectionError(
            f"The scheduler at {self.address} was lost. Run this again; with a checkpoint it resumes."
        )

    def _has_workers(self) -> bool:
        if self.client.status != "running":
            raise self.lost()
        try:
            return bool(self.client.nthreads())
        except OSError as error:
            raise self.lost() from error

    def _queued(self) -> bool:
        """Whether the cluster has asked a batch system for workers."""
        from distributed import LocalCluster

        cluster = self.client.cluster
        return not isinstance(cluster, LocalCluster) and bool(getattr(cluster, "plan", None))
