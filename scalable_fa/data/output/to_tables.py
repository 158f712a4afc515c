"""Results as CSV and Parquet files: a row for each sample, with its labels and then its values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.tables.formulas import as_plain_text
from scalable_fa.data.formats.tables.stored import arrow
from scalable_fa.data.output.publication import FileKind, PathLike, publish_file
from scalable_fa.data.output.stream import in_order, with_known_chunks
from scalable_fa.engine.system.files import naming_failures

ACROSS = ("component", "cluster", "feature")  # the first of these that a variable has runs across the columns
GROUP_ENTRIES = 2**21

CSV = FileKind("CSV file", lambda files, path: b"\0" not in files.cat_file(path, start=0, end=1024))
PARQUET = FileKind("Parquet file", lambda files, path: files.cat_file(path, start=0, end=4) == b"PAR1")


def write_csv(result: Any, path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None) -> None:
    """Publish a Dataset or a bare array as a CSV file in UTF-8. A gap is an empty field."""
    _write(_tables(result, _for_csv), arrow("csv").CSVWriter, CSV, path, overwrite, storage_options)


def write_parquet(result: Any, path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None) -> None:
    """Publish a Dataset or a bare array as a Parquet file. A gap is a null."""
    writer = partial(arrow("parquet").ParquetWriter, use_dictionary=False, write_page_checksum=True)
    _write(_tables(result, _for_parquet), writer, PARQUET, path, overwrite, storage_options)


def _write(
    tables: Iterator[Any], writer: Any, kind: FileKind, path: PathLike, overwrite: bool, options: dict[str, Any] | None
) -> None:
    with publish_file(path, overwrite, options, kind) as draft:
        table = next(tables)
        with naming_failures(shown(path)):
            file = writer(draft, table.schema)
        with file:
            while table is not None:
                with naming_failures(shown(path)):
                    file.write_table(table)
                table = next(tables, None)


def _for_csv(columns: dict[str, Array]) -> Any:
    cells = [
        values if values.dtype.kind in "biuf" else as_plain_text(_dates_as_text(values)) for values in columns.values()
    ]
    return arrow().table(list(map(_column, cells)), list(as_plain_text(list(columns))))


def _for_parquet(columns: dict[str, Array]) -> Any:
    return arrow().table(list(map(_column, columns.values())), list(columns))


def _dates_as_text(values: Array) -> Array:
    if values.dtype.kind not in "Mm":
        return values
    index = pd.Index(values)
    return index.astype(str).where(index.notna()).to_numpy()


def _column(values: Array) -> Any:
    """An Arrow array whose type does not depend on the values, so that all runs of rows have the same."""
    pa = arrow()
    if values.dtype.kind in "biufMm":
        return pa.array(values, from_pandas=True)
    return pa.array(
        pd.Series(values.astype(object)).map(str, na_action="ignore").astype(object), pa.string(), from_pandas=True
    )


def _tables(result: Any, convert: Any) -> Iterator[Any]:
    """A result as Arrow tables, in the order of its rows."""
    dataset = _as_dataset(result)
    across = {name: _across(item) for name, item in dataset.data_vars.items()}
    along = _row_dims(dataset, across)
    labels = {name: item.variable for name, item in dataset.coords.items() if _labels_rows(dataset, name, along)}
    for dim in along if len(along) > 1 else ():
        if not any(item.dims == (dim,) for item in labels.values()):
            labels[dim] = xr.Variable(dim, np.arange(dataset.sizes[dim]))
    names = [*map(str, labels), *(title for name, dim in across.items() for title in _titles(dataset, name, dim))]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"The table would have more than one column named {listing(repeated)}. Rename one.")
    sizes = {dim: dataset.sizes[dim] for dim in along}
    arrays = [item.set_dims(sizes).transpose(*along).data for item in labels.values()]
    arrays += [dataset[name].variable.transpose(*along, ...).data for name in across]
    for run in in_order(arrays):
        size = math.prod(run[0].shape[: len(along)])
        columns = [column for values in run for column in values.reshape(size, math.prod(values.shape[len(along) :])).T]
        step = max(1, GROUP_ENTRIES // len(columns))
        for start in range(0, max(size, 1), step):
            yield convert({name: column[start : start + step] for name, column in zip(names, columns, strict=True)})


def _as_dataset(result: Any) -> xr.Dataset:
    if isinstance(result, xr.Dataset):
        return result
    if result.ndim not in (1, 2):
        raise ValueError(f"A table has rows and columns, but this array has {result.ndim} dimensions. Write Zarr.")
    values = result if isinstance(result, np.ndarray) else with_known_chunks(result)
    return xr.Dataset({"values": (("row", "feature")[: result.ndim], values)})


def _across(variable: xr.DataArray) -> Hashable | None:
    """The dimension of a variable that gets a column for each of its labels, if any."""
    return next((dim for dim in ACROSS if dim in variable.dims), None) if variable.ndim > 1 else None


def _row_dims(dataset: xr.Dataset, across: dict[Hashable, Hashable | None]) -> tuple[Hashable, ...]:
    """The dimensions of which each combination is a row."""
    found = {name: tuple(dim for dim in dataset[name].dims if dim != own) for name, own in across.items()}
    if len(set(map(frozenset, found.values()))) != 1 or not all(found.values()):
        raise ValueError(
            f"The variables {listing(found)} do not lie along the same rows, so they are not one table. Write NetCDF "
            "(.nc), or in Python one variable at a time."
        )
    return next(iter(found.values()))


def _labels_rows(dataset: xr.Dataset, name: Hashable, along: tuple[Hashable, ...]) -> bool:
    """Whether a coordinate gets a column. A stacked one does not, as its levels do."""
    dims = dataset[name].dims
    stacked = name in dataset.dims and isinstance(dataset.indexes.get(name), pd.MultiIndex)
    return bool(dims) and set(dims) <= set(along) and not stacked


def _titles(dataset: xr.Dataset, name: Hashable, across: Hashable | None) -> list[str]:
    """A variable's columns: `scores_0`; a table's own names for its `values`; and `A1_std` for `values_std`."""
    if across is None:
        return [str(name)]
    labels = dataset[across].values
    if (
        across == "feature"
        and across in dataset.coords
        and labels.dtype.kind not in "iu"
        and str(name).startswith("values")
    ):
        return [f"{label}{str(name).removeprefix('values')}" for label in labels]
    return [f"{name}_{label}" for label in labels]
