"""Groups of labelled variables, in any format: xarray decodes their labels, and `Decoding` their numbers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.data.cf.conventions import with_times
from scalable_fa.data.formats.decoding import PACKING, VALIDITY, decoded, descriptive
from scalable_fa.data.formats.source import Source, as_lazy, lazily
from scalable_fa.data.reading import Reading

SAMPLES = "sample"  # the first dimension of an array that names none


def is_label(name: Hashable, dims: Collection[Hashable], dtype: Any) -> bool:
    """Whether a stored variable is an index or text, and so is read whole when its file is opened."""
    return name in dims or np.dtype(dtype).kind not in "biuf"


def _is_streamed(dataset: xr.Dataset, name: Hashable) -> bool:
    variable = dataset.variables[name]
    return bool(variable.ndim and variable.size) and not is_label(name, dataset.dims, variable.dtype)


def read_labels(raw: xr.Dataset) -> xr.Dataset:
    """Read a dataset's indexes, scalars and text in place, so that its file may be closed."""
    for name, variable in raw.variables.items():
        if not _is_streamed(raw, name):
            variable.load()
    return raw


def decode_dataset(
    raw: xr.Dataset,
    source_of: Callable[[Hashable, xr.Variable], Source],
    reading: Reading,
    default_fill: Callable[[Hashable, np.dtype], Any] = lambda *_: None,
) -> xr.Dataset:
    """A lazy, decoded Dataset from an undecoded one. `source_of` gives the stored values of a numeric variable."""
    labels = {name for item in raw.variables.values() for name in str(item.attrs.get("coordinates", "")).split()}
    variables = {}
    for name, item in raw.variables.items():
        if not _is_streamed(raw, name):
            variables[name] = item
        elif _is_coded(item):
            variables[name] = xr.Variable(item.dims, lazily(source_of(name, item)), item.attrs, item.encoding)
        else:
            is_coordinate = name in labels  # which the user's codes and a careless range must not blank out
            stored = item.copy(deep=False)
            stored.attrs = {key: value for key, value in item.attrs.items() if not (is_coordinate and key in VALIDITY)}
            own_reading = Reading() if is_coordinate else reading
            variables[name] = _measurements(stored, source_of(name, item), own_reading, default_fill(name, item.dtype))
    data_vars = {name: variables.pop(name) for name in raw.data_vars}
    return with_times(partial(xr.decode_cf, xr.Dataset(data_vars, variables, raw.attrs)))


def _is_coded(variable: xr.Variable) -> bool:
    """Whether the numbers stand for dates, or for booleans or durations that xarray wrote."""
    return " since " in str(variable.attrs.get("units")) or "dtype" in variable.attrs


def _measurements(stored: xr.Variable, source: Source, reading: Reading, default_fill: Any) -> xr.Variable:
    """The encoding records what has been decoded, as xarray's does, so that it is not done again."""
    encoding = {"dtype": stored.dtype, **stored.encoding}
    encoding |= {key: stored.attrs[key] for key in PACKING if key in stored.attrs}
    if default_fill is not None and "missing_value" not in encoding:
        encoding.setdefault("_FillValue", default_fill)
    values = lazily(decoded(source, stored.attrs, reading, default_fill))
    return xr.Variable(stored.dims, values, descriptive(stored.attrs), encoding)


def numbered_dataset(arrays: dict[str, Any]) -> xr.Dataset:
    """Sources or Dask arrays whose dimensions have no names. The first axis of each is the samples."""
    variables = {}
    for name, array in arrays.items():
        dims = [SAMPLES, *(f"{name}_{axis}" for axis in range(1, array.ndim))]
        variables[name] = (dims, as_lazy(array))
    return xr.Dataset(variables)
