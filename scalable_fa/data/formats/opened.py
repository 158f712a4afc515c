"""Objects in memory, read by the options of a `Reading`; and the mark that tells how any input was opened."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats import frames
from scalable_fa.data.formats.decoding import PACKING, VALIDITY, Decoded, Decoding, descriptive
from scalable_fa.data.formats.graphs import sources_within
from scalable_fa.data.formats.internals import is_loaded, only_moves
from scalable_fa.data.formats.objects import as_part, column_names, variable_part
from scalable_fa.data.formats.sliced import SlicedSource
from scalable_fa.data.formats.source import Source, as_lazy
from scalable_fa.data.reading import KeptReading, Reading
from scalable_fa.engine.matrix import Box, Part

MARK = "scalable_fa_reading"  # in the encoding of a variable, which selections keep and arithmetic drops


@dataclass(frozen=True, eq=False)
class Opened:
    """An array or a table in memory, as `open_data` gives it. Its codes for gaps are masked as it is read."""

    data: Any
    reading: KeptReading

    @property
    def shape(self) -> tuple[int, ...]:
        """Its samples and features."""
        return self.data.shape

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        source = with_gaps(as_part(self.data), self.reading, column_names(self.data)).source
        values = source[:, :]
        return np.array(values.toarray() if scipy.sparse.issparse(values) else values, dtype)


def marked(data: Any, reading: KeptReading) -> Any:
    """An input that has been read in some way, such that `mark_of` tells which."""
    if isinstance(data, da.Array):
        for source in sources_within(data):
            source.opened_with = reading
        return data
    data = data.copy(deep=False)
    for variable in data_variables(data):
        variable.encoding[MARK] = reading
    return data


def mark_of(data: Any) -> KeptReading | None:
    """How an input was opened, if that was by `open_data` and its values have not been changed since."""
    if isinstance(data, Opened):
        return data.reading
    if isinstance(data, da.Array):
        mark = next(filter(None, (source.opened_with for source in sources_within(data))), None)
        return mark if mark and only_moves(data) else None
    return next(filter(None, (variable.encoding.get(MARK) for variable in data_variables(data))), None)


def data_variables(data: Any) -> list[xr.Variable]:
    """The variables of an xarray object that are not coordinates. Other objects have none."""
    if isinstance(data, xr.Dataset):
        return [data.variables[name] for name in data.data_vars]
    return [data.variable] if isinstance(data, xr.DataArray) else []


def open_object(data: Any, reading: Reading) -> Opened:
    """An array or a table, with the columns that `reading` asks for."""
    names = column_names(data)
    if names is None:
        reading.allow_only("a bare array", "missing_value")
        as_part(data)  # which refuses what is no array
        return Opened(data, KeptReading(**reading.given))
    reading.allow_only("a table in memory", "variables", "index", "missing_value")
    if absent := [name for name in (*reading.variables, *reading.index) if name not in names]:
        raise ValueError(f"The table lacks the column(s) {listing(absent)}. It has {listing(names)}.")
    if reading.variables or reading.index:
        features = [name for name in reading.variables or names if name not in reading.index]
        data = frames.with_columns(frames.with_index(data, reading.index), features)
    return Opened(frames.without_texts(data, reading.text_codes), KeptReading(**reading.given, kind="table"))


def with_declared_gaps(data: Any, reading: Reading, only_packed: bool = False) -> Any:
    """An xarray object whose attributes say what `reading` does about gaps. They are applied as it is read."""
    data = data.copy(deep=False)
    for variable in data_variables(data):
        is_packed = any(key in variable.attrs or key in variable.encoding for key in PACKING[:2])
        if reading.numeric_codes and variable.dtype.kind in "iuf" and (is_packed or not only_packed):
            own = np.ravel(variable.attrs.get("missing_value", []))
            variable.attrs["missing_value"] = np.r_[own.astype(float), reading.numeric_codes]
        if not reading.valid_range:
            variable.attrs = {key: value for key, value in variable.attrs.items() if key not in VALIDITY}
    return data


def with_gaps_masked(data: Any, reading: Reading) -> Any:
    """`with_declared_gaps`, with NaN for the codes in variables that are in memory or in Dask."""
    data = with_declared_gaps(data, reading)
    for variable in data_variables(data) if reading.numeric_codes else ():
        if variable.ndim and variable.dtype.kind in "iuf" and (variable.chunks or is_loaded(variable)):
            source = variable_part(variable, None, (0,)).source
            variable.data = as_lazy(source) if variable.chunks else source[(slice(None),)]
            variable.attrs = descriptive(variable.attrs)
    return data


class _Masked(Decoded):
    """A matrix with NaN for some codes, except in the columns of `ranks`, which hold no stored numbers."""

    def __init__(self, raw: Source, decoding: Decoding, ranks: Array) -> None:
        super().__init__(raw, decoding)
        self.ranks = ranks

    def read(self, box: Box) -> Array:
        values = self.raw.read(box)
        ranks = self.ranks[box[1]]
        return np.where(ranks, values, self.decoding(values)) if ranks.any() else self.decoding(values)


def with_gaps(part: Part, reading: KeptReading, columns: pd.Index | None) -> Part:
    """A matrix in which the codes of `reading` are gaps. Sparse ones stay so unless they hold a code."""
    source = part.source
    codes = reading.numeric_codes
    if not codes or source.dtype.kind == "b":
        return part
    with np.errstate(over="ignore"):  # a table's columns of float32 are widened along with its others
        codes = (*codes, *map(float, np.array(codes, np.float32))) if source.dtype.kind == "f" else codes
    if scipy.sparse.issparse(source) and 0 not in codes and not np.isin(source.data, codes).any():
        return part
    if not isinstance(source, Source | da.Array):
        source = SlicedSource(source)
        source.in_memory = True
    decoding = Decoding.of(source.dtype, {}, Reading(missing_value=codes))
    if isinstance(source, da.Array):
        return replace(part, source=source.map_blocks(decoding, meta=np.empty((0, 0), decoding.dtype)))
    ranks = np.zeros(source.shape[1], bool) if columns is None else columns.astype(str).isin(reading.categories)
    return replace(part, source=_Masked(source, decoding, ranks))
