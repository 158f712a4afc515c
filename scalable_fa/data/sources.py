"""Each kind of unlabelled array as a `Part` that the engine can slice."""

from __future__ import annotations

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
import zarr
from dask.array.core import normalize_chunks

from scalable_fa.algebra.types import Array
from scalable_fa.data.stored import ZarrSource, wrapped_by, zarr_behind
from scalable_fa.engine.chunks import ChunkGrid, RawFile, is_sparse
from scalable_fa.engine.matrix import Box, Part

CHUNK_BYTES = 2**24  # of the Dask chunks given to a file that has none


class NonNumericError(TypeError, ValueError):
    """Values that are not real numbers. scikit-learn expects one base class for some, and the other for others."""


def check_real(dtype: Any, what: str) -> None:
    if dtype.kind == "c":
        raise NonNumericError(
            f"Complex data not supported: {what} is complex. Pass its real and imaginary parts as features."
        )
    if dtype.kind not in "biuf":
        kind = "text" if dtype.kind in "OSUT" else "not real numbers"
        raise NonNumericError(f"The values of {what} are {kind} ({dtype}). Convert them to numbers, or leave them out.")


def as_part(array: Any, what: str = "the input", sample_axes: tuple[int, ...] = (0,)) -> Part:
    source, in_memory = _source(array, what)
    check_real(source.dtype, what)
    return Part(source, sample_axes, in_memory)


def _source(array: Any, what: str) -> tuple[Any, bool]:
    if isinstance(array, da.Array):
        wrapped = wrapped_by(array)
        return (wrapped if isinstance(wrapped, ChunkGrid) else zarr_behind(array) or array), False
    if isinstance(array, zarr.Array):
        return ZarrSource(array), False
    if isinstance(array, pd.DataFrame):
        return FrameSource.of(array), True
    if is_sparse(array):
        return (scipy.sparse.csr_array(array.tocsr()) if array.ndim == 2 else array), True
    if isinstance(array, np.memmap) and _is_whole_file(array):
        return RawFile.of_memmap(array), False
    if type(array).__module__.startswith("dask.dataframe"):
        raise TypeError("A Dask DataFrame is not supported. Pass frame.to_dask_array(lengths=True).")
    array = array if np.ma.isMaskedArray(array) else np.asarray(array)
    if array.dtype == object:
        array = _from_objects(array, what)
    return array, True


def _is_whole_file(mapped: np.memmap) -> bool:
    return (
        isinstance(mapped.base, mmap.mmap)
        and mapped.mode != "c"
        and bool(mapped.filename)
        and Path(str(mapped.filename)).is_file()
    )


def _from_objects(values: Array, what: str) -> Array:
    if any(isinstance(value, str | bytes) for value in values.flat):
        check_real(values.dtype, what)
    try:
        return np.where(pd.isna(values) | np.ma.getmaskarray(values), np.nan, values).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise NonNumericError(f"The values of {what} are not all real numbers: {error}.") from None


@dataclass(frozen=True)
class FrameSource:
    """A DataFrame, converted a block at a time."""

    frame: pd.DataFrame
    dtype: np.dtype

    @classmethod
    def of(cls, frame: pd.DataFrame) -> FrameSource:
        frame = frame.copy(deep=False)
        for position, (name, dtype) in enumerate(frame.dtypes.items()):
            if dtype == np.dtype(object):
                frame.isetitem(position, _from_objects(frame.iloc[:, position].to_numpy(), f"column {name!r}"))
            else:
                check_real(dtype, f"column {name!r}")
        narrow = all(str(dtype).lower() in ("float32", "float16") for dtype in frame.dtypes)
        return cls(frame, np.dtype(np.float32 if narrow else np.float64))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frame.shape

    def __getitem__(self, box: Box) -> Array:
        return self.frame.iloc[box].to_numpy(self.dtype, na_value=np.nan)


def lazily(source: Any) -> da.Array:
    if isinstance(source, zarr.Array):
        chunks = ZarrSource(source).chunks if source.dtype.kind in "biuf" else source.chunks
    else:
        chunks = normalize_chunks(("auto", *source.shape[1:]), source.shape, CHUNK_BYTES, source.dtype)
    return da.from_array(source, chunks, name=False, fancy=False, meta=np.empty((0,) * len(source.shape), source.dtype))
