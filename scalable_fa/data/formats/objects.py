"""Python objects as parts of a matrix: which reader each type gets."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
import zarr

from scalable_fa.data.formats.datasets import numbered_dataset
from scalable_fa.data.formats.decoding import Decoded, Decoding, netcdf_fill
from scalable_fa.data.formats.frames import ColumnsSource, FrameSource, partitions_as_array
from scalable_fa.data.formats.graphs import simplified, sources_within
from scalable_fa.data.formats.hdf5 import backed_matrix, hdf5_source
from scalable_fa.data.formats.internals import is_loaded, only_moves, wrapped_arrays
from scalable_fa.data.formats.netcdf import netcdf_source
from scalable_fa.data.formats.npy import MappedFile, covers_a_file
from scalable_fa.data.formats.sliced import SlicedSource, VariableSource, can_be_sliced
from scalable_fa.data.formats.source import Source, check_real, from_objects, fused_chunks, nested
from scalable_fa.data.formats.zarr.arrays import zarr_source
from scalable_fa.data.reading import Reading
from scalable_fa.engine.budget.sizes import bounded, check_fits
from scalable_fa.engine.chunks import as_csr, check_structure, checked, is_sparse
from scalable_fa.engine.matrix import INDEX_BYTES, Part


def _is_a(value: Any, library: str, *names: str) -> bool:
    """Whether a value is of one of an optional library's classes, which is not imported for the question."""
    return any(kind.__module__.split(".")[0] == library and kind.__name__ in names for kind in type(value).__mro__)


def is_dask_frame(data: Any) -> bool:
    """Whether a value is a Dask DataFrame."""
    return _is_a(data, "dask", "DataFrame")


def is_lazy_table(data: Any) -> bool:
    """Whether a value is a table that gives its rows only as one stream: a Polars LazyFrame or a pyarrow Dataset."""
    return _is_a(data, "polars", "LazyFrame") or _is_a(data, "pyarrow", "Dataset")


def is_anndata_object(data: Any) -> bool:
    """Whether a value is an AnnData."""
    return _is_a(data, "anndata", "AnnData")


def is_raw(data: Any) -> bool:
    """Whether a value is an AnnData's `raw`."""
    return _is_a(data, "anndata", "Raw")


class Annotated:
    """A matrix in memory, `X`, with the tables `obs` and `var` that describe its rows and its columns."""

    X: Any
    obs: pd.DataFrame
    var: pd.DataFrame

    @property
    def shape(self) -> tuple[int, ...]:
        """Its samples and features."""
        return self.X.shape


def pandas_index_in(data: Any) -> list[str]:
    """The columns in which pandas stored its index, if a value is a table of Arrow's that has any."""
    if not _is_a(data, "pyarrow", "Table", "RecordBatch", "Dataset"):
        return []
    stored = (data.schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in stored if name in data.schema.names]


def column_names(data: Any) -> pd.Index | None:
    """The names of a table's columns, or None for a bare matrix."""
    if isinstance(data, pd.DataFrame) or is_dask_frame(data):
        return data.columns
    if _is_a(data, "polars", "DataFrame"):
        return pd.Index(data.columns)
    if _is_a(data, "pyarrow", "Table", "RecordBatch"):
        return pd.Index(data.column_names)
    return data.var.index if isinstance(data, Annotated) else None


def gives_lazy_results(data: Any) -> bool:
    """Whether results for the rows of a bare matrix are Dask arrays. For all other objects they are NumPy's."""
    return isinstance(data, da.Array | zarr.Array) or is_dask_frame(data)


def with_dimensions(data: Any) -> Any:
    """An array in a file that has more than two axes, as a DataArray along samples; anything else as it is."""
    stored = isinstance(data, zarr.Array | netCDF4.Variable) or _is_a(data, "h5py", "Dataset")
    if stored and data.ndim > 2:
        return numbered_dataset({"values": _readable(data, "the input")})["values"]
    return data


def as_part(array: Any, what: str = "the input", sample_axes: tuple[int, ...] = (0,)) -> Part:
    """Any array or table of real numbers as something that the engine can slice. Nothing is read."""
    source = _readable(array, what)
    check_real(source.dtype, what)
    return _part(source, sample_axes)


def _readable(array: Any, what: str) -> Any:
    """A `Source`, a Dask array, or a NumPy or SciPy array in memory."""
    if type(array) is np.ndarray:
        return _in_memory(array, what)
    if isinstance(array, Source):
        return array
    if isinstance(array, da.Array):
        return _checked_graph(array, what)
    if isinstance(array, zarr.Array):
        return zarr_source(array, Reading())
    if isinstance(array, netCDF4.Variable):
        check_real(np.dtype(array.dtype), what)
        return netcdf_source(array)
    if _is_a(array, "h5py", "Dataset"):
        return hdf5_source(array, Reading())
    if isinstance(array, Annotated):
        return array.X
    if _is_a(array, "anndata", "BaseCompressedSparseDataset"):
        return backed_matrix(array)
    if isinstance(array, pd.DataFrame):
        return FrameSource(array)
    if is_dask_frame(array):
        return partitions_as_array(array)
    if (names := column_names(array)) is not None:
        return ColumnsSource(list(names), array.get_columns() if _is_a(array, "polars", "DataFrame") else array.columns)
    if is_sparse(array):
        added = 0 if getattr(array, "format", None) == "csr" else INDEX_BYTES * array.shape[0]
        check_fits(added, f"Indexing the {array.shape[0]:,} rows of {what}", "Pass a CSR matrix")
        return as_csr(array, what) if array.ndim == 2 else array
    if isinstance(array, np.memmap) and covers_a_file(array):
        return MappedFile(array)
    if can_be_sliced(array) and not isinstance(array, np.ndarray | np.generic | pd.Series | pd.Index):
        return SlicedSource(array)
    return _in_memory(array, what)


def _checked_graph(array: da.Array, what: str) -> Source | da.Array:
    """A Dask array, or the store behind it. Sparse matrices are checked before Dask or SciPy slices them."""
    for wrapped in wrapped_arrays(array):
        check_structure(wrapped.array, what)
    found = simplified(array)
    if isinstance(found, da.Array) and scipy.sparse.issparse(found._meta):
        return found.map_blocks(checked, what, meta=found._meta)
    return found


def _in_memory(array: Any, what: str) -> np.ndarray:
    kind = f"{type(array).__module__.split('.')[0]}.{type(array).__name__}".removeprefix("builtins.")
    if not (isinstance(array, list | tuple) or hasattr(array, "__array__")):
        raise TypeError(
            f"Cannot read a {kind} as {what}. Pass an array, a table, an xarray object, an AnnData, a path, or "
            "anything with a shape, a NumPy dtype and slicing."
        )
    values = array if np.ma.isMaskedArray(array) else np.asarray(bounded(array, what))
    return from_objects(values, what) if values.dtype == object else values


def variable_part(variable: xr.Variable, name: Hashable, sample_axes: tuple[int, ...]) -> Part:
    """A variable of xarray's, with whatever decoding has not been done to it yet. Its `name` may be None."""
    what = "the input" if name is None else f"variable {name!r}"
    if variable.chunks is not None:
        source = _checked_graph(variable.data, what)
    elif is_loaded(variable) or variable.dtype.kind not in "biuf" or not variable.size:
        source = _readable(variable.data, what)
    else:
        stored = variable.encoding.get("preferred_chunks")
        sizes = stored and [stored.get(dim, size) for dim, size in variable.sizes.items()]
        chunks = fused_chunks(variable.shape, sizes, variable.dtype)
        source = VariableSource(variable, chunks, variable.encoding.get("source", what))
    check_real(source.dtype, what)
    decoding = _remaining_decoding(variable)
    if decoding is None:
        return _part(source, sample_axes)
    if isinstance(source, da.Array):
        return Part(source.map_blocks(decoding, meta=np.empty((0,) * source.ndim, decoding.dtype)), sample_axes)
    raw = source if isinstance(source, Source) else VariableSource(variable, None, what)
    return _part(Decoded(raw, decoding), sample_axes)


def declared_range(part: Part, variable: xr.DataArray | None) -> tuple[float, float]:
    """The valid range of a part, in measured units, as its file or its `variable` declares it; or else infinities."""
    sources = (inner for source in sources_within(part.source) for inner in nested(source))
    decodings = [source.decoding for source in sources if isinstance(source, Decoded)]
    if isinstance(part.source, da.Array) and not only_moves(part.source):  # its values are no longer the file's
        decodings = []
    remaining = None if variable is None else _remaining_decoding(variable.variable)
    ranges = np.array([decoding.valid_range for decoding in decodings or filter(None, [remaining])])
    return (ranges[:, 0].min(), ranges[:, 1].max()) if len(ranges) else (-np.inf, np.inf)


def _part(source: Any, sample_axes: tuple[int, ...]) -> Part:
    in_memory = source.in_memory if isinstance(source, Source) else not isinstance(source, da.Array)
    excess = max((item.excess_bytes for item in sources_within(source)), default=0)
    remote = any(item.remote for item in sources_within(source))
    leaves = [inner.cheap for item in sources_within(source) for inner in nested(item) if not inner.inner()]
    cheap = bool(leaves) and all(leaves) and (isinstance(source, Source) or only_moves(source))
    return Part(source, sample_axes, in_memory, excess_bytes=excess, remote=remote, cheap=cheap)


def _remaining_decoding(variable: xr.Variable) -> Decoding | None:
    """What the attributes still ask for, and what xarray leaves undone when it opens a file.

    A valid range counts only while the encoding shows that the values are the file's. Arithmetic drops the encoding
    but keeps the attributes, and the range of a temperature is not that of its anomaly.
    """
    if variable.dtype.kind not in "iuf":
        return None
    encoding = variable.encoding
    reading = Reading(valid_range="dtype" in encoding)
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    of_netcdf = "source" in encoding and "compressors" not in encoding
    default_fill = netcdf_fill(stored) if of_netcdf and "_FillValue" not in encoding else None
    if stored == variable.dtype and not {"scale_factor", "add_offset"} & set(encoding):
        decoding = Decoding.of(stored, variable.attrs, reading, default_fill)
    else:
        packing = {key: encoding[key] for key in ("scale_factor", "add_offset", "_Unsigned") if key in encoding}
        decoding = Decoding.of(stored, variable.attrs | packing, reading, default_fill).after_xarray(variable.dtype)
    return decoding if decoding.changes(variable.dtype) else None
