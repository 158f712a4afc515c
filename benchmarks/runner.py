"""Run contenders in turn, each in a fresh process, and take medians."""

import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import comparisons, workloads
from benchmarks.contenders import PROGRAMS, Contender
from benchmarks.trial import Measurement

SLOW_SECONDS = 4  # a contender that takes longer runs once
SLOW_HEADLINE_SECONDS = 30  # the same, for those of the leading table and a few others

# A contender that failed has no entry.
Results = dict[Contender, Measurement]


def run(contenders: Sequence[Contender], stores: Path, repeats: int) -> Results:
    """Interleave the contenders, so that a drift in the machine's speed touches them all alike."""
    paths = {}
    for contender in contenders:
        if (program := PROGRAMS.get(contender.method)) and not shutil.which(program):
            print(f"{contender!s:<30} has no program: install {program}", flush=True)
            continue
        try:
            paths[contender] = workloads.ensure(contender.workload, stores)
        except FileNotFoundError as absent:
            print(f"{contender!s:<30} has no data: {absent}", flush=True)

    trials: dict[Contender, list[Measurement | None]] = {contender: [] for contender in paths}
    for _ in range(repeats):
        for contender, done in trials.items():
            if all(_worth_repeating(contender, measurement) for measurement in done):
                workloads.warm(paths[contender])
                done.append(_measure(contender, stores))
    return {contender: _median(done) for contender, done in trials.items() if None not in done}


def _worth_repeating(contender: Contender, measurement: Measurement | None) -> bool:
    slow = SLOW_HEADLINE_SECONDS if contender in comparisons.HEADLINES else SLOW_SECONDS
    return measurement is not None and measurement.seconds < slow and not measurement.scheduler


def _measure(contender: Contender, stores: Path) -> Measurement | None:
    print(f"{contender!s:<30}", end=" ", flush=True)
    command = [sys.executable, "-m", "benchmarks.trial", str(contender), stores]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if process.returncode:
        print(f"failed with status {process.returncode}\n{process.stderr}", flush=True)
        return None
    measurement = Measurement(**json.loads(process.stdout.splitlines()[-1]))
    print(f"{measurement.seconds:9.4f} s", flush=True)
    return measurement


def _median(trials: list[Measurement]) -> Measurement:
    # Memory is a promise, so it is the worst trial that counts.
    hungriest = max(trials, key=lambda trial: trial.peak_bytes or 0)
    return replace(hungriest, seconds=statistics.median(trial.seconds for trial in trials))
