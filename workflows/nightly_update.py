"""Score an input's new rows under yesterday's model, list and chart the alarms, and fold the other rows in.

    python nightly_update.py sensors.zarr STATE
    python nightly_update.py 'logs/*.csv' STATE --index time,site

Each night's scores get a CSV of their alarms and, with the plot extra, a control chart. It is safe to run at any time,
and again after a failure. Exit code 75 means "try later".
"""

import argparse
import importlib.util
import logging
import sys
from pathlib import Path

import scipy.stats
import xarray as xr
import zarr

import scalable_fa as sfa

log = logging.getLogger("nightly")


def report(scores: Path, alpha: float) -> None:
    """Draw the control chart of some scores, and then list the rows whose p-value is under `alpha`."""
    found = xr.open_zarr(zarr.storage.LocalStore(scores, read_only=True))  # xarray would split a path at ::
    if "t2_limit" in found and importlib.util.find_spec("matplotlib"):
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        sfa.plot.control_chart(found, ax=figure)
        figure.savefig(scores.with_suffix(".png"), dpi=120)
    table = sfa.list_alarms(found, alpha, csv=scores.with_suffix(".csv"))
    log.info("%d of %d rows are alarms: %s", len(table), found["p_value"].size, scores.with_suffix(".csv"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input", help="a store, a folder of tables or a glob")
    parser.add_argument("state", type=Path)
    parser.add_argument("-k", type=int, default=8, help="the number of factors")
    parser.add_argument(
        "--index", action="append", default=[], help="columns that label a table's rows, as in time,site"
    )
    parser.add_argument("--holdback", type=int, default=0, help="newest rows to leave for tomorrow")
    parser.add_argument("--alpha", type=float, default=1e-6, help="the p-value under which a row is an alarm")
    parser.add_argument("--deviations", type=float, help="or that limit as so many deviations of a normal variable")
    given = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.captureWarnings(True)

    # A state keeps to the policy for gaps that it began with.
    latest = given.state / "latest.zarr"
    model = sfa.FactorAnalysis(given.k, missing=sfa.load(latest).missing if latest.exists() else "marginalize")
    alpha = given.alpha if given.deviations is None else scipy.stats.norm.sf(given.deviations)
    index = [name for names in given.index for name in names.split(",")]
    try:
        outcome = sfa.update(
            model, given.input, given.state, index=index, holdback=given.holdback, score=True, exclude_below=alpha
        )
    except sfa.TryLaterError as reason:
        log.warning("%s", reason)
        return 75
    except (ValueError, FileNotFoundError) as reason:
        log.error("%s", reason)
        return 2
    finally:
        # Going by what is on disk, and not by `outcome`, also finishes what a failed run left.
        for scores in sorted((given.state / "scores").glob("[0-9]*.zarr")):
            if not scores.with_suffix(".csv").exists() and (scores / "p_value").exists():
                report(scores, alpha)
    log.info("published %s", outcome.published or "nothing: there are no new rows")
    return 3 if outcome.published and not outcome.published["converged"] else 0


if __name__ == "__main__":
    sys.exit(main())
