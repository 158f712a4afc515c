"""Score a store's new rows under yesterday's model, list the anomalies and their causes, and fold the rows in.

    python nightly_update.py STORE STATE

It is safe to run at any time, and again after a failure. Exit code 75 means "try later".
"""

import argparse
import logging
import sys
from pathlib import Path

import scipy.stats
import xarray as xr
import zarr

import scalable_fa as sfa

log = logging.getLogger("nightly")


def list_anomalies(scores: Path, alpha: float) -> None:
    """Write a CSV of the rows whose p-value is under `alpha`, the most unusual first."""
    found = xr.open_zarr(zarr.storage.LocalStore(scores, read_only=True))  # xarray would split a path at ::
    table = sfa.list_alarms(found, alpha, csv=scores.with_suffix(".csv"))
    log.info("%d of %d rows are anomalies: %s", len(table), found["p_value"].size, scores.with_suffix(".csv"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("state", type=Path)
    parser.add_argument("-k", type=int, default=8, help="the number of factors")
    parser.add_argument("--holdback", type=int, default=0, help="newest rows to leave for tomorrow")
    parser.add_argument("--alpha", type=float, default=1e-6, help="the p-value under which a row is an anomaly")
    parser.add_argument("--deviations", type=float, help="or that limit as so many deviations of a normal variable")
    given = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    # Rows with gaps are scored, but cannot be folded in. A state keeps to the policy that it began with.
    latest = given.state / "latest.zarr"
    model = sfa.FactorAnalysis(given.k, missing=sfa.load(latest).missing if latest.exists() else "drop_rows")
    alpha = given.alpha if given.deviations is None else scipy.stats.norm.sf(given.deviations)
    try:
        outcome = sfa.update(model, given.store, given.state, holdback=given.holdback, score=True)
    except sfa.TryLaterError as reason:
        log.warning("%s", reason)
        return 75
    finally:
        # Going by what is on disk, and not by `outcome`, also finishes what a failed run left.
        for scores in sorted((given.state / "scores").glob("[0-9]*.zarr")):
            if not scores.with_suffix(".csv").exists() and (scores / "p_value").exists():
                list_anomalies(scores, alpha)
    log.info("published %s", outcome.published or "nothing: there are no new rows")
    return 3 if outcome.published and not outcome.published["converged"] else 0


if __name__ == "__main__":
    sys.exit(main())
