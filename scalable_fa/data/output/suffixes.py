"""What the name of an output promises about its format."""

from __future__ import annotations

import os
from pathlib import PurePosixPath

from scalable_fa.data.addresses import shown

_BY_SUBJECT = {
    "arrays": "nc nc3 nc4 cdf netcdf h5 hdf hdf4 hdf5 he5 nwb npy npz mat mtx fits nii edf fif grib grib2 grb grb2",
    "biology": "h5ad h5mu loom bed bgen pgen vcf bcf",
    "tables": "csv tsv tab psv txt parquet pq parq feather arrow ipc orc avro db sqlite duckdb",
    "statistics programs": "xls xlsx xlsm ods sav dta sas7bdat rds rda rdata",
    "objects": "json jsonl ndjson geojson yaml yml toml xml pkl pickle joblib pt pth onnx safetensors",
    "archives": "zip tar tgz gz bz2 xz zst lz4 7z",
    "documents": "html htm md tex pdf docx png jpg jpeg gif svg tif tiff",
}
FILE_FORMATS = frozenset(f".{suffix}" for suffixes in _BY_SUBJECT.values() for suffix in suffixes.split())


def suffix_of(path: str | os.PathLike[str]) -> str:
    """The suffix of a path or URL, in lower case."""
    return PurePosixPath(shown(path)).suffix.lower()


def check_store_name(path: str | os.PathLike[str]) -> None:
    """Refuse to give a Zarr store the name of a file of another format, which no program could open as that."""
    if (suffix := suffix_of(path)) in FILE_FORMATS:
        raise ValueError(
            f"Cannot write {shown(path)} as a {suffix} file. A model is always a Zarr folder, with a name such as "
            "model.zarr. Other results, such as scores or a model's to_dataset() (export), can be named .zarr, .nc, "
            ".csv or .parquet."
        )
