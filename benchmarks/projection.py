"""What the measurements on one machine imply for a terabyte on a hundred workers."""

import textwrap

from benchmarks import comparisons, workloads
from benchmarks.contenders import Contender
from benchmarks.runner import Results
from scalable_fa.engine.budget import MOST_TASKS

TERABYTE, WORKERS = 10**12, 100


def render(results: Results) -> str:
    tall = workloads.origin("tall")
    rate = 4 * tall.shape[0] * tall.shape[1] / results[Contender.parse("one-worker:tall")].seconds
    working = TERABYTE / rate / WORKERS
    # Only the first of these runs to its end, so only it prices a task well. The last has the largest graph.
    whole, *_, largest = (results[contender].scheduler for contender in comparisons.SCHEDULER)
    scheduling = largest["intake_seconds"] + largest["tasks"] * whole["running_seconds"] / whole["finished"]
    limit = "storage is the limit, unless it" if scheduling < working else "the scheduler is the limit, if storage"
    text = (
        "This is arithmetic on the figures above; nothing was run on more than one machine. "
        f"One single-thread worker fits PCA at {rate / 1e6:.0f} MB/s, so a hundred need {working:.0f} s for a pass "
        f"over a terabyte shaped like `tall` ({TERABYTE // tall.chunk_bytes:,} chunks). A pass over a Zarr store has "
        f"at most {MOST_TASKS:,} reading tasks, however many chunks there are. If each task costs what it does with "
        f"the 64 KiB chunks, the largest graph above takes the scheduler {scheduling:.0f} s, which overlaps the work. "
        f"So {limit} delivers about {WORKERS * rate / 1e9:.0f} GB/s. The scheduler's time equals the work's at about "
        f"{WORKERS * working / scheduling:.0f} workers. A Dask array that you have transformed keeps its own tasks, "
        "at least one for each chunk, and meets that limit sooner."
    )
    return f"### A terabyte on a hundred workers\n\n{textwrap.fill(text, 120)}"
