"""Tables in memory, of pandas, Polars or Arrow, converted a block of rows at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.numbers import check_real, from_objects
from scalable_fa.data.formats.source import Source
from scalable_fa.engine.matrix import Box


class FrameSource(Source):
    """A pandas DataFrame."""

    in_memory = True

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame.copy(deep=False)
        for position, (name, dtype) in enumerate(frame.dtypes.items()):
            if dtype == np.dtype(object):
                self.frame.isetitem(position, from_objects(frame.iloc[:, position].to_numpy(), f"column {name!r}"))
            else:
                check_real(dtype, f"column {name!r}")
        narrow = all(str(dtype).lower() in ("float32", "float16") for dtype in self.frame.dtypes)
        self.shape = frame.shape
        self.dtype = np.dtype(np.float32 if narrow else np.float64)

    def read(self, box: Box) -> Array:
        return self.frame.iloc[box].to_numpy(self.dtype, na_value=np.nan)

    def fingerprint(self) -> list[Any]:
        return []


class ColumnsSource(Source):
    """The columns of a Polars or Arrow table. A null is a gap."""

    in_memory = True

    def __init__(self, names: list[str], columns: list[Any]) -> None:
        self.names = names
        self.columns = columns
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

    def fingerprint(self) -> list[Any]:
        return []


def _known_value(column: Any) -> Array:
    known = column.drop_nulls() if type(column).__module__.startswith("polars") else column.drop_null()
    return np.asarray(known[:1])


def _numbers(column: Any, name: str) -> Array:
    values = np.asarray(column)
    if values.dtype == object:
        return from_objects(values, f"column {name!r}")
    check_real(values.dtype, f"column {name!r}")
    return values
