"""New input as a model reads it, and the choice among a table's columns: its features, or a column of weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.alleles import with_alleles_of
from scalable_fa.data.files.alike import model_columns, open_alike
from scalable_fa.data.files.batches import Cells
from scalable_fa.data.files.opener import as_input
from scalable_fa.data.formats import frames
from scalable_fa.data.formats.cells import annotations_in, as_numbers
from scalable_fa.data.formats.objects import as_part, column_names
from scalable_fa.data.formats.opened import Opened, mark_of, marked, with_declared_gaps, with_gaps
from scalable_fa.data.formats.source import lazily, source_of
from scalable_fa.data.formats.tables.sources import DIMS, ColumnSource, TableSource
from scalable_fa.data.layout import Layout
from scalable_fa.data.locations import is_path
from scalable_fa.data.reading import KeptReading, Reading


def is_table_array(data: Any) -> bool:
    """Whether a value is a table as `open_data` gives one: a DataArray of rows by named features."""
    return isinstance(data, xr.DataArray) and data.dims == DIMS and DIMS[1] in data.indexes


def open_for_model(data: Any, layout: Layout | None, also: Sequence[str] = ()) -> Any:
    """An input, opened and read as that of the model with this `layout` was.

    Of a table, whose other columns may hold anything, only the model's features and those `also` are left. Doing it
    again changes nothing.
    """
    wanted = model_columns(layout)
    wanted += also if wanted else ()
    data = open_alike(data, Reading(), layout, tuple(also)) if is_path(data) else as_input(data, wanted)
    if layout is not None and layout.reading is not None:
        data = _read_alike(data, layout.reading)
    data = data if layout is None else with_alleles_of(layout.coords, data)
    names = _names(data)
    if not wanted or names is None:
        return data
    kept = names[names.isin(wanted)]
    return _only(data, list(kept)) if 0 < len(kept) < len(names) and kept.is_unique else data


def _read_alike(data: Any, kept: KeptReading) -> Any:
    """An open input, with whatever of a model's reading it was not opened with a word of its own on."""
    own = mark_of(data) or KeptReading()
    codes = kept.missing_value if own.missing_value is None else None
    if isinstance(data, xr.DataArray | xr.Dataset):
        if codes or not kept.valid_range:
            data = with_declared_gaps(data, Reading(missing_value=codes, valid_range=kept.valid_range), kept.packed)
            own = replace(own, missing_value=own.missing_value if codes is None else codes)
        if is_table_array(data):
            data = _with_text_labels(_with_ranks(data, own.categories, kept.categories), kept.text_labels)
        return marked(data, replace(own, categories=kept.categories))
    is_array = hasattr(data, "shape") or isinstance(data, list | tuple)  # and not a `Table` or a `Summary`
    if not is_array or (isinstance(data, da.Array) and not codes):
        return data
    data = data.data if isinstance(data, Opened) else data
    if codes and not kept.packed:
        own = replace(own, missing_value=codes)
    if isinstance(data, Cells):
        layers = own.variables or (kept.variables if kept.kind == "anndata" else ())
        return Opened(data.reading(layers), replace(own, variables=layers))
    if isinstance(data, pd.DataFrame) and not own.index:
        data = frames.with_index(data, [name for name in kept.index if name in data.columns])
    data = frames.without_texts(data, own.text_codes)
    data = frames.with_categories(data, kept.categories) if kept.categories else data
    return Opened(data, replace(own, categories=kept.categories))


def _with_ranks(table: xr.DataArray, own: Mapping[str, list[str]], known: Mapping[str, list[str]]) -> xr.DataArray:
    """A stored table that counts its `own` categories, with the ranks that they have among the `known` ones."""
    ranks = {
        at: frames.ranks_among(known[name], own[name], name)
        for at, name in enumerate(table.indexes[DIMS[1]] if own else ())
        if name in own and name in known and own[name] != known[name]
    }
    if not ranks:
        return table
    values = da.asarray(table.data).rechunk({1: -1})
    return table.copy(data=values.map_blocks(partial(_ranked_again, ranks), meta=values._meta))


def _ranked_again(ranks: dict[int, Array], values: Array) -> Array:
    values = values.copy()
    for column, new in ranks.items():
        values[:, column] = np.r_[new, np.nan][np.nan_to_num(values[:, column], nan=-1).astype(int)]
    return values


def _with_text_labels(table: xr.DataArray, names: Sequence[str]) -> xr.DataArray:
    """A table in which labels that were text for the model are so too, though here all of them are whole numbers."""
    numbers = [name for name in names if name in table.coords and table[name].dtype.kind in "iu"]
    return table.assign_coords({name: table[name].variable.astype(str).astype(object) for name in numbers})


def split_off_weights(data: Any, sample_weight: Any, layout: Layout | None = None) -> tuple[Any, Any]:
    """An input, opened, and its weights. If those are given as a column's name, it is taken out of the data."""
    if not isinstance(sample_weight, str):
        return open_for_model(data, layout), sample_weight
    name = sample_weight
    data = open_for_model(data, layout, [name])
    if (annotation := annotation_of(data, name, "sample_weight")) is not None:
        if annotation.dtype.kind not in "biuf":
            raise ValueError(f"sample_weight names the column {name!r} of obs, which does not hold numbers.")
        return data, annotation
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
    part = as_part(column.data if isinstance(column, xr.DataArray | Opened) else column, "sample_weight")
    source = (with_gaps(part, column.reading, None) if isinstance(column, Opened) else part).source
    weights = ColumnSource(source) if isinstance(source, TableSource) else source[:, 0]
    return _only(data, list(names.drop(name))), weights


def annotation_of(data: Any, name: str, what: str) -> Array | None:
    """The column of an opened AnnData's `obs` that `what` names; or None for other input, and for other labels."""
    if isinstance(data, Opened) and isinstance(data.data, Cells):
        columns = dict(data.data.obs.items())
    elif isinstance(data, xr.DataArray | xr.Dataset) and (found := annotations_in(data, "obs")):
        columns = {own: data[key] for key, own in found.items()}
        if name not in columns and name in getattr(data, "variables", data.coords):
            return None
    else:
        return None
    if name not in columns:
        raise ValueError(f"{what} names the column {name!r}, but obs has: {listing(columns)}.")
    return as_numbers(columns[name]) if columns[name].dtype.kind in "biuf" else np.asarray(columns[name])


def _names(data: Any) -> pd.Index | None:
    if isinstance(data, Opened):
        return _names(data.data)
    if is_table_array(data):
        return data.indexes[DIMS[1]]
    return None if isinstance(data, Cells) else column_names(data)


def _only(data: Any, names: list[Any]) -> Any:
    """A table with only some of its columns."""
    if isinstance(data, Opened):
        return replace(data, data=_only(data.data, names))
    if not is_table_array(data):
        return frames.with_columns(data, names)
    chosen = data.sel({DIMS[1]: np.array(names, object)})
    source = source_of(data.data) if isinstance(data.data, da.Array) else None
    if isinstance(source, TableSource) and source.columns == list(data.indexes[DIMS[1]]):
        return chosen.copy(data=lazily(source.with_columns(names)))
    return chosen
