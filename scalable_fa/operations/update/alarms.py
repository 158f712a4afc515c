"""The unusual rows among an update's scores."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.tables.formulas import as_plain_text
from scalable_fa.data.layout import Layout
from scalable_fa.data.output.publication import PathLike
from scalable_fa.data.table import open_table
from scalable_fa.engine.system.files import replacing
from scalable_fa.models.core.rowwise import map_rows
from scalable_fa.solvers.plan.em_costs import map_needs

MOST_FEATURES = 3  # that are named for one row
LEAST_DEVIATIONS = 3  # of any feature that is named after the first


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
    table["features"] = _blamed(scores, table.index.to_numpy()) if len(table) else []
    if csv is not None:
        texts = {name: as_plain_text(table[name]) for name in table.select_dtypes(exclude=["number", "datetime"])}
        with replacing(Path(csv)) as stream:
            table.assign(**texts).to_csv(stream, index=False, header=list(as_plain_text(table.columns)))
    return table.reset_index(drop=True)


def _blamed(scores: xr.Dataset, samples: Array) -> list[str]:
    """For some samples, the features with the largest standardised residuals, as in `flow (+7.2); level (-3.4)`."""
    p_value = scores["p_value"]
    first, *others = np.unravel_index(samples, p_value.shape)
    rows, among = np.unique(first, return_inverse=True)
    names = [str(name) for name in scores.data_vars if str(name).startswith("contributions")]
    blame = (
        scores[names]
        .isel({p_value.dims[0]: rows})
        .rename({name: name.removeprefix("contributions_") for name in names})
    )
    table = open_table(blame, p_value.dims)
    count = min(MOST_FEATURES, table.layout.width)
    needs = map_needs(table.layout.width, 1)
    largest = np.asarray(map_rows(table, partial(_largest, count), (2, count), needs, np.float64))
    return [_as_text(table.layout, *pair) for pair in largest[(among, *others)]]


def _largest(count: int, panel: Panel) -> Array:
    """The columns and the values of each row's largest entries, as (n, 2, count)."""
    values = np.nan_to_num(panel.values, posinf=np.inf, neginf=-np.inf)
    columns = np.argsort(-np.abs(values), axis=1, kind="stable")[:, :count]
    return np.stack([columns, np.take_along_axis(values, columns, axis=1)], axis=1)


def _as_text(layout: Layout, columns: Array, values: Array) -> str:
    named = [0, *(place for place in range(1, len(values)) if abs(values[place]) > LEAST_DEVIATIONS)]
    return "; ".join(
        f"{layout.name_of(int(columns[at])).removeprefix('contributions')} ({values[at]:+.1f})" for at in named
    )
