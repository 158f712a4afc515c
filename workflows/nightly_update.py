"""Score a store's new rows under yesterday's model, list the unlikely ones, and fold the rows in.

    python nightly_update.py STORE STATE

It is safe to run at any time, and again after a failure. Exit code 75 means "try later".
"""

import argparse
import logging
import sys
from pathlib import Path

import xarray as xr

import scalable_fa as sfa
from scalable_fa.data.output.to_tables import as_plain_text
from scalable_fa.operations.update import update

log = logging.getLogger("nightly")


def list_anomalies(scores: Path, typical: float, margin: float) -> None:
    """Write a CSV of the rows whose log-likelihood is more than `margin` below the typical one."""
    likelihood = xr.open_zarr(scores)["log_likelihood"].to_series()
    unlikely = likelihood[likelihood < typical - margin].sort_values()
    draft = scores.with_suffix(".draft")
    table = unlikely.reset_index()
    for name in table.select_dtypes(exclude=["number", "datetime"]):
        table[name] = as_plain_text(table[name])
    table.to_csv(draft, index=False, header=list(as_plain_text(table.columns)))
    draft.replace(scores.with_suffix(".csv"))
    log.info("%d of %d rows are anomalies: %s", len(unlikely), len(likelihood), scores.with_suffix(".csv"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("state", type=Path)
    parser.add_argument("-k", type=int, default=8, help="the number of factors")
    parser.add_argument("--holdback", type=int, default=0, help="newest rows to leave for tomorrow")
    parser.add_argument("--deviations", type=float, default=8, help="how far from typical an anomaly is")
    given = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    try:
        outcome = update(sfa.FactorAnalysis(given.k), given.store, given.state, holdback=given.holdback, score=True)
    except sfa.TryLaterError as reason:
        log.warning("%s", reason)
        return 75
    log.info("published %s", outcome.published or "nothing: there are no new rows")

    # Going by what is on disk, and not by `outcome`, also finishes what an interrupted run left.
    for scores in sorted((given.state / "scores").glob("[0-9]*.zarr")):
        if not scores.with_suffix(".csv").exists():
            model = sfa.load(given.state / "latest.zarr")
            deviation = ((model.noise_variance_ > 0).sum() / 2) ** 0.5  # of a Gaussian row's log-likelihood
            list_anomalies(scores, model.log_likelihood_, given.deviations * deviation)
    return 3 if outcome.published and not outcome.published["converged"] else 0


if __name__ == "__main__":
    sys.exit(main())
