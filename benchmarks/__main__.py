"""Time scalable-fa against its peers, each in a fresh process. docs/performance.md gives the method."""

import argparse
import sys
from pathlib import Path

from benchmarks import comparisons, runner, tables
from benchmarks.contenders import METHODS
from benchmarks.workloads import WORKLOADS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="groups, rows, or contenders such as pca:tall10:1GiB (default: everything)"
    )
    parser.add_argument("--repeats", type=int, default=3, help="trials of each quick contender (default: 3)")
    parser.add_argument(
        "--stores", type=Path, default=Path(__file__).parent / "stores", help="where the data is kept (10 GB)"
    )
    parser.add_argument("--write-docs", action="store_true", help="rewrite docs/performance.md and its chart")
    parser.add_argument("--list", action="store_true", help="show the names and exit")
    return parser


def _list_names() -> None:
    print("Groups:", *comparisons.GROUPS)
    print("\nRows:")
    for name, row in comparisons.ROWS.items():
        print(f"  {name:<20}{row.ours} against {row.other}")
    print("\nA contender is METHOD:WORKLOAD[:BUDGET].")
    print("Methods:", *METHODS)
    print("Workloads:", *WORKLOADS)


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.list:
        _list_names()
        return 0
    if options.repeats < 1:
        parser.error("--repeats must be at least 1.")
    if options.write_docs and options.names:
        parser.error("--write-docs needs a whole run: give no names.")
    try:
        contenders = comparisons.select(options.names or comparisons.GROUPS)
    except ValueError as error:
        parser.error(str(error))

    results = runner.run(contenders, options.stores.resolve(), options.repeats)
    print(f"\n{tables.render(results)}")
    if failed := [str(contender) for contender in contenders if contender not in results]:
        print("Failed:", *failed, file=sys.stderr)
        return 1
    if options.write_docs:
        from benchmarks import page  # Matplotlib is needed for this alone

        page.write(results, options.repeats)
    return 0


if __name__ == "__main__":
    sys.exit(main())
