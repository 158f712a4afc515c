"""What an update writes about its new rows before it folds them in, and the alarms among them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.data.formats.tables.formulas import as_plain_text
from scalable_fa.data.output.publication import PathLike
from scalable_fa.data.table import open_table
from scalable_fa.engine.system.doubts import trusting
from scalable_fa.engine.system.files import replacing
from scalable_fa.operations.update.source import Growth

MOST_FEATURES = 3  # that are named for one row
LEAST_DEVIATIONS = 3  # of any feature that is named after the first


def scores_of(model: Any, growth: Growth, start: int, stop: int) -> xr.Dataset:
    """The scores, likelihoods and monitoring of some rows, lazily. Rows without labels get their numbers."""
    rows = growth.rows(start, stop)
    dim = growth.dim
    scores = model.transform(rows)
    likelihood = model.score_samples(rows)
    with trusting(["uncalibrated"]):  # a state of an earlier release goes on as it did
        blame = model.contributions(rows).astype(np.float32)
        distances = model.monitor(rows)[["t2", "spe", "p_value"]]
    if not isinstance(scores, xr.DataArray):
        scores = ((dim, "component"), scores)
        likelihood = ((dim,), likelihood)
        blame = ((dim, "feature"), blame)
    several = isinstance(blame, xr.Dataset) and len(blame) > 1
    by_variable = blame.items() if isinstance(blame, xr.Dataset) else [(None, blame)]
    blames = {f"contributions_{name}" if several else "contributions": item for name, item in by_variable}
    found = xr.Dataset({"scores": scores, "log_likelihood": likelihood, **distances, **blames})
    return found if dim in found.coords else found.assign_coords({dim: np.arange(start, stop)})


def list_alarms(scores: xr.Dataset, level: float = 1e-6, csv: PathLike | None = None) -> pd.DataFrame:
    """List the unusual rows among those that `update` scored, the most unusual first.

    Parameters
    ----------
    scores : xarray.Dataset
        One or more of the stores in a state's folder `scores`, opened.
    level : float, default 1e-6
        The p-value below which a row is an alarm.
    csv : path, optional
        A local file to which the list is also written, in one step, replacing any that is there. A label that a
        spreadsheet would compute, such as =1+1, gets an apostrophe in front.

    Returns
    -------
    pandas.DataFrame
        For each alarm its labels, such as time and site, its `p_value` and `log_likelihood`, and as `features` up to
        three features that are farthest from what the others predict, with those distances in standard deviations.
    """
    p_value = scores["p_value"]
    table = scores[["p_value", "log_likelihood"]].to_dataframe(p_value.dims).reset_index()
    table = table[table["p_value"] < level].sort_values(["p_value", "log_likelihood"])
    places = (dict(zip(p_value.dims, np.unravel_index(row, p_value.shape), strict=True)) for row in table.index)
    table["features"] = [_largest_contributions(scores.isel(place, drop=True)) for place in places]
    if csv is not None:
        texts = {name: as_plain_text(table[name]) for name in table.select_dtypes(exclude=["number", "datetime"])}
        with replacing(Path(csv)) as stream:
            table.assign(**texts).to_csv(stream, index=False, header=list(as_plain_text(table.columns)))
    return table.reset_index(drop=True)


def _largest_contributions(row: xr.Dataset) -> str:
    """The features of one row that have the largest standardised residuals, as in `flow (+7.2); level (-3.4)`."""
    names = [str(name) for name in row.data_vars if str(name).startswith("contributions")]
    features = row[names].rename({name: name.removeprefix("contributions_") for name in names})
    layout = open_table(features.expand_dims("one"), "one").layout
    values = np.nan_to_num(np.concatenate([row[name].values.ravel() for name in names]), posinf=np.inf, neginf=-np.inf)
    first, *others = np.argsort(-np.abs(values), kind="stable")[:MOST_FEATURES]
    named = [first, *(column for column in others if abs(values[column]) > LEAST_DEVIATIONS)]
    return "; ".join(f"{layout.name_of(at).removeprefix('contributions')} ({values[at]:+.1f})" for at in named)
