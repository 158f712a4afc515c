"""One timing of one contender, in the process that runs this module.

``python -m benchmarks.trial CONTENDER STORES`` prints the measurement as JSON. It is also the command to
hand to a profiler.
"""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.contenders import Contender


@dataclass
class Measurement:
    """What a trial found. Fields that do not apply to a contender stay empty."""

    seconds: float = float("nan")
    peak_bytes: int | None = None
    planned_bytes: int | None = None
    passes: int | None = None
    error: tuple[str, float] | None = None
    scheduler: dict[str, float] = field(default_factory=dict)


class Trial:
    """What a contender is handed: its store, a stopwatch, and the measurement to fill in."""

    def __init__(self, contender: Contender, stores: Path) -> None:
        self.store = workloads.ensure(contender.workload, stores)
        self.path = str(self.store)
        self.n_components = workloads.origin(contender.workload).n_components
        self.options = workloads.origin(contender.workload).options
        self.budget = contender.budget
        self.measurement = Measurement()

    def input(self) -> Any:
        """What a fit is given: a path or a pattern, or a sparse matrix, which is loaded before the clock starts."""
        if self.store.suffix == ".csr":
            import scipy.sparse

            return scipy.sparse.load_npz(self.store / workloads.SPARSE_FILE)
        return self.path + {".files": "/*.nc", ".csv": "/*.csv"}.get(self.store.suffix, "")

    def time(self, work: Callable[[], Any], repeat_for: float = 0) -> Any:
        """Return the result of `work`, and record its time and the peak memory up to its end.

        Brief work is repeated until it has taken `repeat_for` seconds, and the median counts.
        """
        seconds = []
        while not seconds or sum(seconds) < repeat_for:
            start = time.perf_counter()
            result = work()
            seconds.append(time.perf_counter() - start)
        self.measurement.seconds = statistics.median(seconds)
        self.measurement.peak_bytes = peak_bytes()
        return result

    def judge(self, measure: Callable, answer: Any) -> None:
        """Record the error of `answer` by one of the measures in `benchmarks.errors`."""
        self.measurement.error = measure(answer, workloads.load_reference(self.store))


def peak_bytes() -> int | None:
    """This process's peak resident memory, on Linux."""
    # Unlike VmHWM, ru_maxrss survives exec, and so may be the parent's.
    status = Path("/proc/self/status")
    if not status.exists():
        return None
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])


def main(name: str, stores: str) -> None:
    contender = Contender.parse(name)
    trial = Trial(contender, Path(stores))
    contender.load()(trial)
    print(json.dumps(asdict(trial.measurement)))


if __name__ == "__main__":
    main(*sys.argv[1:])
