"""scalable-fa on a loopback cluster of single-thread workers, with TLS. Start-up is not timed."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dask.array as da
import psutil
from distributed import Client, LocalCluster, Scheduler, SchedulerPlugin

import scalable_fa as sfa
from benchmarks import errors
from benchmarks.trial import Trial, peak_bytes

# A pass over terabytes is cut short once it has run this long and finished this many tasks.
_WINDOW_SECONDS = 5
_WINDOW_TASKS = 20


def one_worker(trial: Trial) -> None:
    with _cluster(1) as client:
        _fit(trial, client)


def two_workers(trial: Trial) -> None:
    with _cluster(2) as client:
        _fit(trial, client)


def start_of_pass(trial: Trial) -> None:
    """Watch the scheduler take in a fit that is too long to finish, and run its first tasks."""

    def fit() -> None:
        with suppress(_WindowClosed):
            sfa.PCA(trial.n_components).fit(trial.path)

    signal.signal(signal.SIGUSR1, _close_window)
    with _cluster(2) as client:
        meter = _Meter(client.cluster.scheduler)
        trial.time(fit)
        trial.measurement.scheduler = meter.readings()


@contextmanager
def _cluster(n_workers: int) -> Iterator[Client]:
    loopback = {"host": "127.0.0.1", "protocol": "tls://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=n_workers, threads_per_worker=1, security=True, **loopback) as cluster,
        Client(cluster) as client,
    ):
        client.run(_import_libraries)
        sfa.PCA(1).fit(da.random.default_rng(0).random((64, 4), chunks=(8, 4)))
        yield client


def _import_libraries() -> None:
    import zarr

    _ = sfa.PCA, zarr


def _fit(trial: Trial, client: Client) -> None:
    data = trial.input()
    model = trial.time(lambda: sfa.PCA(trial.n_components, **trial.options).fit(data))
    measurement = trial.measurement
    if measurement.peak_bytes:
        measurement.peak_bytes = max(measurement.peak_bytes, *client.run(peak_bytes).values())
    measurement.passes = int(model.n_passes_)
    trial.judge(errors.singular_values, model.singular_values_)


class _WindowClosed(BaseException):
    """Not an `Exception`, so that the fit does not take it for a failure and retry."""


def _close_window(*_: Any) -> None:
    raise _WindowClosed


class _Meter(SchedulerPlugin):
    """Counts what reaches a scheduler that lives in this process, and the processor time it takes.

    When it has seen enough, it interrupts the main thread.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.tasks = self.finished = self.graph_bytes = 0
        self.intake_seconds = 0.0
        self.first_finish: float | None = None
        self.final: dict[str, float] | None = None
        self.loop_thread = next(t for t in threading.enumerate() if t.ident == scheduler.thread_id)
        self.start_seconds = self._processor_seconds()

        # No plugin hook sees the pickled graph, so stand in front of the scheduler's own handler.
        self.take_graph = scheduler.stream_handlers["update-graph"]
        scheduler.stream_handlers["update-graph"] = self._weigh_graph
        scheduler.add_plugin(self)

    def readings(self) -> dict[str, float]:
        return self.final or {
            "tasks": self.tasks,
            "finished": self.finished,
            "graph_bytes": self.graph_bytes,
            "intake_seconds": self.intake_seconds,
            "running_seconds": self._processor_seconds() - self.start_seconds - self.intake_seconds,
        }

    def update_graph(self, scheduler: Scheduler, *, tasks: list, **_: Any) -> None:
        self.tasks += len(tasks)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **_: Any) -> None:
        if (start, finish) != ("processing", "memory"):
            return
        self.finished += 1
        self.first_finish = self.first_finish or time.perf_counter()
        elapsed = time.perf_counter() - self.first_finish
        if not self.final and self.finished >= _WINDOW_TASKS and elapsed > _WINDOW_SECONDS:
            self.final = self.readings()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    async def _weigh_graph(self, expr_ser: Any, **message: Any) -> None:
        self.graph_bytes += sum(memoryview(frame).nbytes for frame in expr_ser.frames)
        before = self._processor_seconds()
        await self.take_graph(expr_ser=expr_ser, **message)
        self.intake_seconds += self._processor_seconds() - before

    def _processor_seconds(self) -> float:
        # The scheduler works on its event loop, and hands graphs to one more thread to unpack and order.
        helpers = [t for t in threading.enumerate() if t.name.startswith("Dask-Offload")]
        ids = {thread.native_id for thread in [self.loop_thread, *helpers]}
        return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ids)
