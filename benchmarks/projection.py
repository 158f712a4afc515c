"""What the measurements on one machine imply for a terabyte on a hundred workers."""

import textwrap

from benchmarks import comparisons, workloads
from benchmarks.contenders import Contender
from benchmarks.runner import Results
from scalable_fa.engine.budget.schedule import MOST_TASKS

TERABYTE, WORKERS = 10**12, 100


def render(results: Results) -> str:
    tall = workloads.origin("tall")
    rate = 4 * tall.shape[0] * tall.shape[1] / results[Contender.parse("one-worker:tall")].seconds
    working = TERABYTE / rate / WORKERS
    # Only the first of these runs to its end, so only it prices a task well. The last has the largest graph.
    whole, *_, largest = (results[contender].scheduler for contender in comparisons.SCHEDULER)
    scheduling = largest["intake_seconds"] + largest["tasks"] * whole["running_seconds"] / whole["finished"]
    text = (
        "This is arithmetic; nothing was run on more than one machine. "
        f"One single-thread worker fits PCA at {rate / 1e6:.0f} MB/s, so a hundred need {working:.0f} s for a terabyte "
        f"shaped like `tall`, if storage delivers {WORKERS * rate / 1e9:.0f} GB/s. A pass has at most {MOST_TASKS:,} "
        f"reading tasks: a store of 100,000 chunks gave {largest['tasks']:,} tasks in all, and a graph of "
        f"{largest['graph_bytes'] / 1e6:.1f} MB. They take the scheduler about {scheduling:.0f} s, which overlaps the "
        f"work and equals it at about {WORKERS * working / scheduling:.0f} workers. A Dask array that you have "
        "transformed keeps its own tasks, and meets that limit sooner."
    )
    return f"## A terabyte on a hundred workers\n\n{textwrap.fill(text, 120)}"
