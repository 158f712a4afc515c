"""Choosing among the named columns of any kind of table: a model's features, or a column of weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.files.opener import as_input
from scalable_fa.data.formats.objects import as_part, column_names, is_dask_frame
from scalable_fa.data.formats.source import lazily, source_of
from scalable_fa.data.formats.tables.sources import DIMS, ColumnSource, TableSource
from scalable_fa.data.layout import Layout


def is_table_array(data: Any) -> bool:
    """Whether a value is a table as `open_data` gives one: a DataArray of rows by named features."""
    return isinstance(data, xr.DataArray) and data.dims == DIMS and DIMS[1] in data.indexes


def model_columns(layout: Layout | None) -> list[str]:
    """The columns that a model reads of a table; none if its features do not all have names."""
    labels = None if layout is None else layout.column_labels()
    return list(labels) if labels is not None and labels.inferred_type == "string" else []


def open_for_model(data: Any, layout: Layout | None, also: Sequence[str] = ()) -> Any:
    """An input, opened. Of a table that has them, only the features of a model's `layout` and those `also` are left."""
    wanted = model_columns(layout)
    wanted += also if wanted else ()
    data = as_input(data, wanted)
    names = _names(data)
    if not wanted or names is None or not names.is_unique or len(names) == len(wanted):
        return data
    kept = names[names.isin(wanted)]
    return _only(data, list(kept)) if len(kept) == len(wanted) else data


def split_off_weights(data: Any, sample_weight: Any, layout: Layout | None = None) -> tuple[Any, Any]:
    """An input, opened, and its weights. If those are given as a column's name, it is taken out of the data."""
    if not isinstance(sample_weight, str):
        return open_for_model(data, layout), sample_weight
    name = sample_weight
    data = open_for_model(data, layout, [name])
    if isinstance(data, xr.DataArray | xr.Dataset) and name in data.coords:
        labels = data[name]
        if labels.dtype == object:  # a column of labels keeps 1.50 and 1,5 as the text that they are
            labels = labels.str.replace(",", ".", regex=False).astype(float)
        return data, labels
    if isinstance(data, xr.Dataset) and name in data:
        return data.drop_vars(name), data[name]
    names = _names(data)
    if names is None or name not in names:
        known = names if names is not None else getattr(data, "variables", getattr(data, "coords", ()))
        raise ValueError(f"sample_weight names the column {name!r}, but the data has: {listing(known)}.")
    column = _only(data, [name])
    source = as_part(column.data if is_table_array(data) else column, "sample_weight").source
    weights = ColumnSource(source) if isinstance(source, TableSource) else source[:, 0]
    return _only(data, list(names.drop(name))), weights


def _names(data: Any) -> pd.Index | None:
    if is_table_array(data):
        return data.indexes[DIMS[1]]
    return None if hasattr(data, "var_names") else column_names(data)


def _only(data: Any, names: list[Any]) -> Any:
    """A table with only some of its columns."""
    if not is_table_array(data):
        return data[names] if isinstance(data, pd.DataFrame) or is_dask_frame(data) else data.select(names)
    chosen = data.sel({DIMS[1]: np.array(names, object)})
    source = source_of(data.data) if isinstance(data.data, da.Array) else None
    if isinstance(source, TableSource) and source.columns == list(data.indexes[DIMS[1]]):
        return chosen.copy(data=lazily(source.with_columns(names)))
    return chosen
