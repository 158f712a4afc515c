"""What exists only to go on with the stored work of releases 0.1.0 and 0.2.0.

That is what their checkpoints put into a fingerprint about an input's files, and what the scores of their updates lack.
"""

from __future__ import annotations

import asyncio
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask.array as da
import xarray as xr
import zarr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.formats import internals
from scalable_fa.data.formats.decoding import Decoded, undecoded
from scalable_fa.data.formats.graphs import as_source, places_within, sources_within
from scalable_fa.data.formats.npy import MappedFile, RemoteFile, Stacked
from scalable_fa.data.formats.source import Source
from scalable_fa.data.formats.tables.sources import ColumnSource, TableSource
from scalable_fa.data.formats.windows import Window
from scalable_fa.data.formats.zarr.arrays import ZarrSource
from scalable_fa.data.versions import checksum, local
from scalable_fa.engine.matrix import Matrix

CHECKSUMMED_TO = 2**28  # bytes
SIZED_CHUNKS = 2000
SCORES_OF_UPDATE = re.compile(r"\d{6}-\d{12}-\d{12}\.zarr$")


def earlier_evidence(array: Any) -> list[Any]:
    """The evidence of each store that an input reads whole. There was none of NetCDF and HDF5 files."""
    if not isinstance(array, da.Array):
        sources = [array]
    elif internals.only_joins(array):
        sources = [as_source(wrapped.array) for wrapped in internals.wrapped_arrays(array)]
    else:
        sources = []
    return [evidence for evidence in map(_of_source, sources) if evidence is not None]


def was_compared_whole(matrix: Matrix, evidence: Any) -> bool:
    """Whether the fingerprint held a checksum of every file that an input reads, whose `Evidence` is given."""
    stored = [part.source for part in matrix.parts_and_weights if places_within(part.source)]
    return evidence.contents is not None and all(map(earlier_evidence, stored))


def is_read_in_other_runs(matrix: Matrix) -> bool:
    """Whether an input may now have other chunks than the fingerprint sampled, as a table with long labels does."""
    return any(isinstance(source, TableSource) for part in matrix.parts for source in sources_within(part.source))


def _of_source(source: Any) -> list[Any] | None:
    if isinstance(source, Decoded):
        return [_of_source(source.raw), *source.choices] if source.choices else _of_source(source.raw)
    if isinstance(source, Window):
        whole = _of_source(source.whole)
        return None if whole is None else [*whole, *source.settings()]
    if isinstance(source, ZarrSource):
        return _of_zarr(source)
    if isinstance(source, MappedFile | Stacked):
        stored = map(undecoded, source.inner() or [source])
        return _of_files([Path(item.path) for item in stored if isinstance(item, MappedFile)])
    if isinstance(source, TableSource):
        files = [Path(table.path) for table in source.tables if table.path]
        return [_of_files(files), source.columns, *source.reading.choices]
    if isinstance(source, ColumnSource):
        return _of_source(source.table)
    return [] if not isinstance(source, Source) or source.in_memory or isinstance(source, RemoteFile) else None


def _checksums(files: Sequence[Path]) -> list[Any] | None:
    sizes = [path.stat().st_size if path.exists() else None for path in files]
    if sum(filter(None, sizes)) > CHECKSUMMED_TO:
        return None
    return [size and checksum(local(path)) for path, size in zip(files, sizes, strict=True)]


def _of_files(files: Sequence[Path]) -> list[Any]:
    return _checksums(files) or [int(path.stat().st_mtime) for path in files if path.exists()]


def _of_zarr(source: ZarrSource) -> list[Any]:
    array = source.array
    keys = [source.key(position) for position in source.positions()]
    if isinstance(array.store, zarr.storage.LocalStore):
        files = [array.store.root / array.path / key for key in keys]
        if found := _checksums(files) if array.compressors else _of_files(files):
            return found

    async def size(key: str) -> int | None:
        try:
            return await array.store.getsize((array.store_path / key).path)
        except FileNotFoundError:
            return None

    async def sizes() -> list[int | None]:
        return await asyncio.gather(*map(size, keys[:: -(-len(keys) // SIZED_CHUNKS)]))

    return internals.wait_for(sizes())


def scores_with_units(files: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """The stores of an update's scores, in which those of 0.1.0, which gave no units, get the units of later ones."""
    described = {
        name: item.attrs for dataset in files.values() for name, item in dataset.items() if "units" in item.attrs
    }
    return {
        path: dataset.assign(
            {
                name: item.assign_attrs(described[name] | item.attrs)
                for name, item in dataset.items()
                if name in described
            }
        )
        for path, dataset in files.items()
    }


def common_score_variables(files: dict[str, xr.Dataset]) -> list[str]:
    """The variables that all the stores of an update's scores have, if the older ones lack those of monitoring."""
    held = [set(map(str, dataset.data_vars)) for dataset in files.values()]
    common = set.intersection(*held)
    if common == set.union(*held):
        return []
    warnings.warn(
        f"Not all these stores have {listing(sorted(set.union(*held) - common))}, which are left out.", stacklevel=2
    )
    return sorted(common)
