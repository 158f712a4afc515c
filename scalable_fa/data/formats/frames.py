"""Tables of pandas, Dask, Polars or Arrow, converted a block of rows at a time.

An ordered category that is not itself a number counts as its rank, from 0.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import NonNumericError, Source, check_real, from_objects
from scalable_fa.data.formats.tables.stored import arrow
from scalable_fa.engine.matrix import Box

ADVICE = "Make it the index, or select the columns to fit, as --index and --var do for a file."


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
        raise NonNumericError(f"The column {name!r} holds categories without an order. Give them one. {ADVICE}")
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
        raise NonNumericError(f"{error} {ADVICE}") from None
    return values
