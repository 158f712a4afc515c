"""Doubts that an input's metadata raises, each weighed against a few of its chunks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.absence import SPARSE_ON_PURPOSE, is_ordinary
from scalable_fa.data.formats.decoding import VALIDITY, Decoding
from scalable_fa.data.formats.graphs import absent_within, probes, sources_within
from scalable_fa.data.reading import Reading
from scalable_fa.data.table import Table
from scalable_fa.engine.chunks import dense
from scalable_fa.engine.matrix import Part
from scalable_fa.engine.system.doubts import doubt, trusted
from scalable_fa.engine.system.settings import setting

FEW_OUTSIDE = 0.05  # of the values. With more outside its valid range, a variable has become another quantity.


def check_integrity(table: Table) -> None:
    """Raise a doubt if chunks are absent or metadata can be read in two ways."""
    parts = table.matrix.parts_and_weights
    for part in parts:
        for source in sources_within(part.source):
            source.check_metadata()
    if not (table.judged_whole or setting("allow_absent_chunks") or "absent_chunks" in trusted()):
        _check_chunks(parts)
    if table.labels is not None and len(table.labels.data_vars) == len(table.matrix.parts):
        for (name, array), part in zip(table.labels.data_vars.items(), table.matrix.parts, strict=True):
            what = "the input" if name == "__values__" else repr(name)
            _check_zeros(array.variable, part, what)
            _check_range(array.variable, part, what)


def _check_chunks(parts: list[Part]) -> None:
    """Absent chunks are no cause for doubt if they read as gaps, or as a value that is usual in the data."""
    for source, absent in (found for part in parts for found in absent_within(part.source)):
        corner = tuple(slice(side.start, side.start + 1) for side in absent[0])
        fill = float(source[corner].item())
        if not np.isnan(fill) and not is_ordinary(fill, source, absent):
            doubt(
                "absent_chunks",
                f"{source.describe_absent(absent)} and read as {fill:g}, which is unlike the stored values. If the "
                "store is half written, finish it. If they are gaps, open it with missing_value= (--missing-value) "
                f"and its fill value. {SPARSE_ON_PURPOSE}.",
            )


def _sampled(part: Part) -> Iterator[Array]:
    """All of a part that is in memory, and three chunks of any other."""
    for box in probes(part):
        values: Any = part.source[box]
        yield dense(values.compute() if part.is_graph else values, np.float64)


def _check_zeros(variable: xr.Variable, part: Part, what: str) -> None:
    """xarray takes Zarr 2's default fill value, 0, for the mark of a gap."""
    encoding = variable.encoding
    from_zarr_2 = "compressors" in encoding and "serializer" not in encoding
    if from_zarr_2 and encoding.get("_FillValue") == 0 and any(np.isnan(values).any() for values in _sampled(part)):
        doubt(
            "masked_zeros",
            f"xarray reads every 0 of {what} as missing, because 0 is its Zarr 2 fill value. Open the store with "
            "sfa.open_data, or give its path, and the zeros are data; add missing_value=0 (--missing-value 0) if they "
            "are gaps.",
        )


def _check_range(variable: xr.Variable, part: Part, what: str) -> None:
    """A valid range whose variable has lost its file's encoding may be that of other values, as of an anomaly's source.

    It seems still to hold if few values lie outside it, or if most of those that do are one code.
    """
    if "dtype" in variable.encoding or variable.dtype.kind not in "iuf" or not set(VALIDITY) & set(variable.attrs):
        return
    limits = Decoding.of(variable.dtype, variable.attrs, Reading())
    if limits.packed:
        return
    low = -np.inf if limits.low is None else float(limits.low)
    high = np.inf if limits.high is None else float(limits.high)
    inside = outside = alike = 0
    example = np.nan
    for values in _sampled(part):
        inside += int(((values >= low) & (values <= high)).sum())
        strays, counts = np.unique(values[(values < low) | (values > high)], return_counts=True)
        if len(strays):
            outside += counts.sum()
            alike += counts.max() - 1
            example = strays[counts.argmax()]
    if inside and outside and (outside < FEW_OUTSIDE * (inside + outside) or alike > outside / 2):
        doubt(
            "valid_range",
            f"Some values of {what}, such as {example:g}, lie outside its valid range, {low:g} to {high:g}. It has "
            "been changed since its file was opened, so the range may no longer apply. If it does, open the file with "
            f"sfa.open_data, or use data.where((data >= {low!r}) & (data <= {high!r})). If not, drop the attribute.",
        )
