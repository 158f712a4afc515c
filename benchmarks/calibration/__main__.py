"""`python -m benchmarks.calibration [WORD] [--write-docs]` measures the rates, or those whose names hold a word."""

import argparse
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask
from threadpoolctl import threadpool_limits

from benchmarks.calibration import all_rates

PAGE = Path(__file__).resolve().parents[2] / "docs" / "uncertainty.md"
HEAD = "| By default | Data | Measured | Aim | Trials |\n|---|---|---|---|---|\n"


def measured(number: int) -> tuple[str, bool]:
    """A rate's row of the table, and whether it met its aim."""
    rate = all_rates()[number]
    with threadpool_limits(1), dask.config.set({"scalable_fa.progress": False}):
        mean, error = rate.measure(rate.trials)
    met = rate.low <= mean <= rate.high
    found = f"{mean:{rate.style}} ± {error:{rate.style}}"
    aim = f"{rate.low:{rate.style}} to {rate.high:{rate.style}}"
    return f"| {rate.what} | {rate.data} | {found if met else f'**{found}**'} | {aim} | {rate.trials} |", met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--write-docs", action="store_true", help="put the table into docs/uncertainty.md")
    arguments = parser.parse_args()
    if arguments.word and arguments.write_docs:
        parser.error("--write-docs needs all the rates")
    chosen = [number for number, rate in enumerate(all_rates()) if arguments.word in f"{rate.what} {rate.data}"]
    results = []
    with ProcessPoolExecutor() as pool:
        for row, met in pool.map(measured, chosen):
            print(row, flush=True)
            results.append((row, met))
    if arguments.write_docs:
        table = HEAD + "".join(f"{row}\n" for row, _ in results)
        PAGE.write_text(re.sub(re.escape(HEAD) + r"(\|.*\n)*", lambda _: table, PAGE.read_text()))
    return int(not all(met for _, met in results))


if __name__ == "__main__":
    sys.exit(main())
