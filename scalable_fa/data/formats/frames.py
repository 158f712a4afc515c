"""Tables of pandas, Dask, Polars or Arrow, converted a block of rows at a time.

An ordered category that is not itself a number counts as its rank, from 0.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import NonNumericError, Source, check_real, from_objects
from scalable_fa.data.formats.tables.stored import arrow
from scalable_fa.engine.matrix import Box

ADVICE = "Make it a label, or select the columns to fit: open_data(table, index=..., variables=...) (--index, --var)."


class FrameSource(Source):
    """A pandas DataFrame."""

    in_memory = True

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame.copy(deep=False)
        for position, (name, dtype) in enumerate(frame.dtypes.items()):
            if isinstance(dtype, pd.CategoricalDtype):
                self.frame.isetitem(position, _ranks(frame.iloc[:, position], name))
            elif dtype.kind not in "biuf":
                self.frame.isetitem(position, _numbers(frame.iloc[:, position], name))
        narrow = all(str(dtype).lower() in ("float32", "float16", "float[pyarrow]") for dtype in self.frame.dtypes)
        self.shape = frame.shape
        self.dtype = np.dtype(np.float32 if narrow else np.float64)

    def read(self, box: Box) -> Array:
        return self.frame.iloc[box].to_numpy(self.dtype, na_value=np.nan)


def partitions_as_array(frame: Any) -> da.Array:
    """A Dask DataFrame as an array with a chunk for each partition. Their lengths are not yet known."""
    for name, dtype in frame.dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and not frame[name].cat.known:
            raise ValueError(f"The categories of the column {name!r} are not known to Dask. Call frame.categorize().")
    example = FrameSource(frame._meta_nonempty)
    return frame.map_partitions(_partition_values, example.dtype, meta=np.empty((0, frame.shape[1]), example.dtype))


def _partition_values(partition: pd.DataFrame, dtype: np.dtype) -> Array:
    return FrameSource(partition)[:, :].astype(dtype, copy=False)


class ColumnsSource(Source):
    """The columns of a Polars or Arrow table. A null is a gap."""

    in_memory = True

    def __init__(self, names: list[str], columns: list[Any]) -> None:
        self.names = names
        self.columns = columns = [_without_categories(*pair) for pair in zip(columns, names, strict=True)]
        # One value that is not null shows what a column holds.
        examples = [_known_value(column) for column in columns]
        for name, example in zip(names, examples, strict=True):
            _numbers(example, name)
        narrow = all(example.dtype.kind == "f" and example.dtype.itemsize <= 4 for example in examples)
        self.shape = (len(columns[0]) if columns else 0, len(columns))
        self.dtype = np.dtype(np.float32 if narrow else np.float64)

    def read(self, box: Box) -> Array:
        rows, columns = box
        pairs = zip(self.names[columns], self.columns[columns], strict=True)
        return np.stack([_numbers(column[rows], name) for name, column in pairs], axis=1, dtype=self.dtype)


def _library(table: Any) -> str:
    return "pandas" if isinstance(table, pd.DataFrame) else type(table).__module__.split(".")[0]


def with_columns(table: Any, names: Sequence[Any]) -> Any:
    """A table of any library with only some of its columns."""
    if _library(table) == "pyarrow":
        return table.select(list(names)).replace_schema_metadata()
    return table.select(list(names)) if _library(table) == "polars" else table[list(names)]


def with_index(table: Any, names: Sequence[Any]) -> Any:
    """A DataFrame of pandas with some columns added to its index. Other tables have no index, and stay as they are."""
    if not names or not isinstance(table, pd.DataFrame):
        return table
    return table.set_index(list(names), append=any(table.index.names))


def without_texts(table: Any, codes: Sequence[str]) -> Any:
    """A table with gaps for some codes in its columns of text, and with numbers where nothing else is left."""
    if not codes:
        return table
    for name, column in _other_than_numbers(table).items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = column.cat.remove_categories(column.cat.categories.intersection(codes))
        else:
            with suppress(ValueError, TypeError):  # the column is refused when it is read
                column = pd.to_numeric(column.astype(object).mask(column.isin(codes)))
        table = _with_column(table, name, column)
    return table


def categories_in(table: Any) -> dict[str, list[str]]:
    """The names of the categories, in order, of each column that counts as their ranks."""
    if _library(table) == "dask":
        table = getattr(table, "_meta", None)
    return {
        str(name): list(map(str, column.cat.categories))
        for name, column in _other_than_numbers(table, only_categories=True).items()
        if column.cat.ordered and column.cat.categories.dtype.kind not in "biuf"
    }


def with_categories(table: Any, categories: Mapping[str, list[str]]) -> Any:
    """A table whose columns have the ranks of a model's `categories`. Columns of numbers are taken to be ranks."""
    if _library(table) == "dask" and hasattr(table, "map_partitions"):
        return table.map_partitions(with_categories, categories, meta=with_categories(table._meta, categories))
    for name, column in _other_than_numbers(table).items():
        if (known := categories.get(str(name))) is not None:
            given = column.astype("category").cat.remove_unused_categories().cat
            ranks = ranks_among(known, list(map(str, given.categories)), name)
            table = _with_column(table, name, pd.Series(np.r_[ranks, np.nan][given.codes], column.index))
    return table


def ranks_among(known: list[str], given: list[str], column: Any) -> Array:
    """The rank of each `given` category among those that a model knows."""
    if unknown := [category for category in given if category not in known]:
        raise ValueError(
            f"The column {column!r} has the categories {listing(unknown)}, which the model does not know. It has "
            f"{listing(known)}. Rename them, or make them gaps with open_data(..., missing_value=...)."
        )
    return np.array([known.index(category) for category in given], float)


def _other_than_numbers(table: Any, only_categories: bool = False) -> dict[Any, pd.Series]:
    """The columns of categories, and maybe those of text, of a table in memory. Anything else has none."""
    kinds = ("categor", "enum", "dictionary", *(() if only_categories else ("str", "object", "large_str")))
    library = _library(table)
    if library == "pandas":
        types = table.dtypes.items()
    elif library == "polars" and hasattr(table, "get_columns"):
        types = table.schema.items()
    elif library == "pyarrow" and hasattr(table, "column_names"):
        types = zip(table.schema.names, table.schema.types, strict=True)
    else:
        return {}
    names = [name for name, kind in types if getattr(kind, "kind", "O") in "OU" and str(kind).lower().startswith(kinds)]
    columns = {name: table[name] if library == "pandas" else _as_series(table[name]) for name in names}
    return {name: column for name, column in columns.items() if not only_categories or hasattr(column, "cat")}


def _as_series(column: Any) -> pd.Series:
    if _library(column) == "pyarrow":
        return column.to_pandas()
    if type(column.dtype).__name__ != "Enum":
        return pd.Series(column.to_numpy())
    codes = column.to_physical().cast(int).fill_null(-1).to_numpy()
    return pd.Series(pd.Categorical.from_codes(codes, list(column.dtype.categories), ordered=True))


def _with_column(table: Any, name: Any, column: pd.Series) -> Any:
    if _library(table) == "pyarrow":
        return table.set_column(table.column_names.index(name), name, arrow().array(column))
    if _library(table) == "polars":
        values = column.to_numpy() if column.dtype.kind in "biuf" else arrow().array(column)
        return table.with_columns(type(table[name])(name, values))
    table = table.copy(deep=False)
    table[name] = column
    return table


def _known_value(column: Any) -> Array:
    known = column.drop_nulls() if type(column).__module__.startswith("polars") else column.drop_null()
    return np.asarray(known[:1])


def _without_categories(column: Any, name: str) -> Any:
    """A Polars or Arrow column, with numbers in place of any ordered categories."""
    if type(column).__module__.startswith("polars"):
        return column.to_physical() if type(column.dtype).__name__ == "Enum" else column
    if not hasattr(column.type, "ordered"):
        return column
    return arrow().array(_ranks(column.to_pandas(), name))


def _ranks(column: pd.Series, name: Any) -> Array:
    if not column.cat.ordered:
        raise NonNumericError(f"The column {name!r} holds categories without an order. Give them one. {ADVICE}", [name])
    categories = column.cat.categories
    values = categories.to_numpy(float) if categories.dtype.kind in "biuf" else np.arange(len(categories))
    return np.r_[values, np.nan][column.cat.codes]


def _numbers(column: Any, name: Any) -> Array:
    try:
        if getattr(getattr(column, "dtype", None), "kind", "O") in "Mm":
            check_real(column.dtype, f"column {name!r}")
        values = np.asarray(column)
        if values.dtype == object:
            return from_objects(values, f"column {name!r}")
        check_real(values.dtype, f"column {name!r}")
    except NonNumericError as error:
        raise NonNumericError(f"{error} {ADVICE}", [name]) from None
    return values
