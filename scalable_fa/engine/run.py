"""Hand a graph to Dask's threads or to the active client, and show its progress."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import dask
import dask.threaded
from dask.callbacks import Callback
from dask.core import get_deps
from dask.optimization import cull
from dask.order import order
from dask.task_spec import Task, TaskRef

from scalable_fa.engine.budget.resources import chosen_scheduler
from scalable_fa.engine.system.blas import blas_threads
from scalable_fa.engine.system.quiet import ignoring
from scalable_fa.engine.system.settings import setting
from scalable_fa.engine.workers import gather


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[], None] | None]:
    """A function to call as each of `total` steps ends, or None if no bar is wanted."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    if not setting("progress", default=interactive):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=console.is_terminal or console.is_jupyter) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


def run(
    graph: Mapping[Any, Any],
    keys: list[Any],
    steps: Sequence[Any],
    advance: Callable[[], None] | None,
    client: Any,
    threads: int,
    cores_each: int = 1,
) -> Sequence[Any]:
    """Compute `keys`, calling `advance` as each of `steps` ends. Without a client, BLAS has `cores_each` a thread."""
    if client is not None:
        return _run_on_cluster(graph, keys, steps, advance, client)
    counted = set(steps)
    callbacks = list(Callback.active)
    if advance:
        callbacks.append(Callback(posttask=lambda key, *_: advance() if key in counted else None)._callback)
    # Statistics and scratch files are this process's, so a pool of processes or a client is never used here.
    get = dask.get if chosen_scheduler() is dask.get else dask.threaded.get
    with blas_threads(cores_each):
        return get(graph, keys, num_workers=threads, callbacks=callbacks)


def on_threads(threads: int, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, on so many of this process's threads."""
    tasks = [Task(("item", number), partial(function, item)) for number, item in enumerate(items)]
    return iter(run({task.key: task for task in tasks}, [task.key for task in tasks], (), None, None, threads))


def _run_on_cluster(
    graph: Mapping[Any, Any],
    keys: list[Any],
    steps: Sequence[Any],
    advance: Callable[[], None] | None,
    client: Any,
) -> Sequence[Any]:
    """`run` on a client. Progress comes from a tiny task, a tick, that follows each step."""
    # Watching the steps themselves would pin their results in the workers' memory.
    ticks = {(f"tick-{key[0]}", *key[1:]): key for key in steps} if advance else {}
    graph = {**graph, **{tick: Task(tick, _forget, TaskRef(key)) for tick, key in ticks.items()}}
    with sending_parameters():
        futures = client.get(graph, [*keys, *ticks], sync=False)
    waiting = set(futures[len(keys) :])

    def count(ended: bool = False) -> None:
        """Advance the bar for each tick that has finished, or for all that are left."""
        for tick in [tick for tick in waiting if ended or tick.status == "finished"]:
            waiting.remove(tick)
            tick.release()  # or the step would run again if the tick's worker died
            assert advance is not None
            advance()

    try:
        results = gather(client, futures[: len(keys)], count)
        count(ended=True)
        return results
    finally:
        for tick in waiting:  # a traceback that is kept must not keep the cluster at work
            tick.release()


def run_in_batches(
    graph: Mapping[Any, Any],
    keys: list[Any],
    receive: Callable[[Any, Any], None],
    client: Any,
    size: int,
    shared_above: int,
) -> None:
    """Compute `keys` on a cluster, `size` at a time, and pass each with its value to `receive` in this process.

    Asked for all at once, workers would pile up results faster than one process takes them. A task that more than
    `shared_above` others use, such as a model or a mean, is computed once and kept for all the batches.
    """
    graph = cull(dict(graph), keys)[0]
    keys = sorted(keys, key=order(graph).__getitem__)  # those that need the same tasks come together
    shared = [key for key, users in get_deps(graph)[1].items() if len(users) > shared_above]
    with sending_parameters():
        kept = client.get(cull(graph, shared)[0], shared, sync=False) if shared else []
    graph = {**graph, **dict(zip(shared, kept, strict=True))}
    try:
        for start in range(0, len(keys), size):
            batch = keys[start : start + size]
            values = list(_run_on_cluster(cull(graph, batch)[0], batch, (), None, client))
            for key in batch:
                receive(key, values.pop(0))
    finally:
        for future in kept:
            future.release()


def sending_parameters() -> AbstractContextManager[None]:
    """A context without Dask's warning about large graphs.

    Parameters travel inside the graph on purpose: unlike scattered data, they then outlive any worker.
    """
    return ignoring("Sending large graph")


def _forget(_: Any) -> None:
    return None
