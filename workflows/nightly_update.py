"""Score a store's new rows under yesterday's model, list the anomalies and their causes, and fold the rows in.

    python nightly_update.py STORE STATE

It is safe to run at any time, and again after a failure. Exit code 75 means "try later".
"""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np
import scipy.stats
import xarray as xr
import zarr

import scalable_fa as sfa
from scalable_fa.data.output.to_tables import as_plain_text
from scalable_fa.data.table import open_table
from scalable_fa.engine.system.files import replacing

MOST_BLAMED = 3
log = logging.getLogger("nightly")


def to_blame(row: xr.Dataset) -> str:
    """The features of one row that are farthest from what the others predict, with those distances in deviations."""
    names = [name for name in row.data_vars if name.startswith("contributions")]
    features = row[names].rename({name: name.removeprefix("contributions_") for name in names})
    layout = open_table(features.expand_dims("one"), "one").layout
    values = np.nan_to_num(np.concatenate([row[name].values.ravel() for name in names]), posinf=np.inf, neginf=-np.inf)
    worst = np.argsort(-np.abs(values), kind="stable")[:MOST_BLAMED]
    shown = [column for column in worst if column == worst[0] or abs(values[column]) > 3]
    return "; ".join(f"{layout.name_of(at).removeprefix('contributions')} ({values[at]:+.1f})" for at in shown)


def list_anomalies(scores: Path, alpha: float) -> None:
    """Write a CSV of the rows whose p-value is under `alpha`, the most unusual first."""
    found = xr.open_zarr(zarr.storage.LocalStore(scores, read_only=True))  # xarray would split a path at ::
    dims = found["p_value"].dims
    table = found[["p_value", "log_likelihood"]].to_dataframe(dims).reset_index()
    table = table[table["p_value"] < alpha].sort_values(["p_value", "log_likelihood"])
    places = (dict(zip(dims, np.unravel_index(at, found["p_value"].shape), strict=True)) for at in table.index)
    table["features"] = [to_blame(found.isel(place, drop=True)) for place in places]
    for name in table.select_dtypes(exclude=["number", "datetime"]):
        table[name] = as_plain_text(table[name])
    with replacing(scores.with_suffix(".csv")) as stream:
        table.to_csv(stream, index=False, header=list(as_plain_text(table.columns)))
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
