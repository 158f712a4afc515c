"""The stores that contenders read. Each is made on first use, with its reference answers beside it."""

import json
import pkgutil
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

N_CLUSTERS = 8
SPARSE_FILE = "matrix.npz"
COSLAT = {"feature_weights": "coslat"}
BY_PEOPLE = {"dim": "samples"}
AS_PLINK = {"standardize": "binomial", "missing": "mean"}


@dataclass(frozen=True)
class Drawn:
    """A float32 Zarr array drawn from a planted model."""

    model: Literal["linear", "gappy", "series", "mixture"]
    shape: tuple[int, int]
    chunk_rows: int
    n_components: int = 16
    options: ClassVar[dict] = {}
    suffix: ClassVar[str] = ".zarr"

    @property
    def chunk_bytes(self) -> int:
        return 4 * self.chunk_rows * self.shape[1]

    def write(self, path: Path) -> dict:
        import zarr

        from benchmarks import planted

        extra = {"n_clusters": N_CLUSTERS} if self.model == "mixture" else {}
        data, reference = getattr(planted, self.model)(self.shape, self.n_components, **extra)
        zarr.create_array(path, data=data, chunks=(self.chunk_rows, self.shape[1]))
        return reference


@dataclass(frozen=True)
class Repeated:
    """Another workload's rows over and over, as hard links to its chunks."""

    source: str
    n_chunks: int

    def write(self, path: Path) -> dict:
        source, drawn = ensure(self.source, path.parent), WORKLOADS[self.source]
        n_distinct = drawn.shape[0] // drawn.chunk_rows
        metadata = json.loads((source / "zarr.json").read_text())
        metadata["shape"][0] = self.n_chunks * drawn.chunk_rows
        # Flat keys, or every chunk would need a folder of its own.
        metadata["chunk_key_encoding"]["configuration"]["separator"] = "."
        path.mkdir()
        (path / "zarr.json").write_text(json.dumps(metadata))
        for index in range(self.n_chunks):
            (path / f"c.{index}.0").hardlink_to(source / f"c/{index % n_distinct}/0")

        reference = load_reference(source)
        if "singular_values" in reference:
            reference["singular_values"] *= (self.n_chunks / n_distinct) ** 0.5
        return reference


@dataclass(frozen=True)
class Field:
    """Another workload's numbers as a (time, lat, lon) variable that xarray wrote."""

    source: str
    grid: tuple[int, int]

    def write(self, path: Path) -> dict:
        import dask.array as da
        import numpy as np
        import xarray as xr

        source = ensure(self.source, path.parent)
        values = da.from_zarr(str(source)).reshape(-1, *self.grid)
        coords = {
            "time": xr.date_range("1900", periods=len(values), freq="h"),
            "lat": np.linspace(-75, 75, self.grid[0]),
            "lon": np.linspace(0, 360, self.grid[1], endpoint=False),
        }
        xr.Dataset({"field": (tuple(coords), values)}, coords).to_zarr(path, consolidated=False)
        return load_reference(source)


@dataclass(frozen=True)
class Realistic:
    """A store that the function `maker` of `benchmarks.<module>` writes in some `size`. Fits take the `options`."""

    maker: str
    n_components: int = 20
    options: dict = field(default_factory=dict)
    size: tuple[int, ...] = ()
    suffix: str = ".zarr"
    module: str = "realistic"

    def write(self, path: Path) -> dict:
        return pkgutil.resolve_name(f"benchmarks.{self.module}:{self.maker}")(path, self.n_components, *self.size)


@dataclass(frozen=True)
class Tabular:
    """A folder with one table of measurements to three decimals, written with pyarrow's defaults."""

    suffix: Literal[".parquet", ".csv"]
    shape: tuple[int, int] = (4_000_000, 64)
    n_components: int = 8
    options: ClassVar[dict] = {}

    def write(self, path: Path) -> dict:
        import pyarrow as pa
        import pyarrow.csv
        import pyarrow.parquet

        from benchmarks import planted

        data, reference = planted.linear(self.shape, self.n_components, decimals=3)
        table = pa.table({f"item{number}": column.astype(float).round(3) for number, column in enumerate(data.T)})
        path.mkdir()
        write = pyarrow.csv.write_csv if self.suffix == ".csv" else pyarrow.parquet.write_table
        write(table, path / f"0{self.suffix}")
        return reference


@dataclass(frozen=True)
class RepeatedTable:
    """A table ten times over, as hard links to its file."""

    source: str

    def write(self, path: Path) -> dict:
        source = ensure(self.source, path.parent)
        path.mkdir()
        for number in range(10):
            (path / f"{number}{path.suffix}").hardlink_to(source / f"0{path.suffix}")
        return load_reference(source)


WORKLOADS = {
    "ocean": Realistic("ocean", options=COSLAT),
    "archive": Realistic("archive", options=COSLAT, suffix=".files"),
    "genotypes": Realistic("genotypes", options=BY_PEOPLE),
    "genotypes-bed": Realistic("plink_files", options=AS_PLINK, suffix=".plink", module="panels"),
    "cells": Realistic("counts", 50, size=(200_000, 2_000), suffix=".csr"),
    "atlas": Realistic("counts", 50, size=(50_000, 20_000), suffix=".csr"),
    "raw-counts": Realistic("raw_counts", 50, suffix=".h5ad"),
    "embeddings": Realistic("embeddings", 256),
    "clouds": Realistic("clouds"),
    "sources": Realistic("student_t", 96, module="recordings"),
    "sources10": Realistic("student_t", 96, size=(2_000_000,), module="recordings"),
    "eeglab": Realistic("eeglab", 32, module="recordings"),
    "fashion": Realistic("fashion", 5, module="pictures"),
    "record": Realistic("record", 5, module="pictures"),
    "answers": Realistic("answers", 5, module="questionnaires"),
    "table": Tabular(".parquet"),
    "text-table": Tabular(".csv", (1_000_000, 64)),
    "wide-text": Tabular(".csv", (50, 6_000)),
    "wide-text10": Tabular(".csv", (50, 60_000)),
    "table10": RepeatedTable("table"),
    "text-table10": RepeatedTable("text-table"),
    # A tenth of the rows, or of the features
    "genotypes-short": Realistic("genotypes", options=BY_PEOPLE, size=(250, 200_000)),
    "genotypes-narrow": Realistic("genotypes", options=BY_PEOPLE, size=(2_500, 20_000)),
    "cells-short": Realistic("counts", 50, size=(20_000, 2_000), suffix=".csr"),
    "atlas-short": Realistic("counts", 50, size=(5_000, 20_000), suffix=".csr"),
    "atlas-narrow": Realistic("counts", 50, size=(50_000, 2_000), suffix=".csr"),
    "wide-narrow": Drawn("linear", (4_096, 6_554), 128),
    "tall": Drawn("linear", (1_048_576, 256), 32_768),
    "pieces": Drawn("linear", (524_288, 256), 2_048),
    "tall10": Repeated("tall", 320),
    "wide": Drawn("linear", (4_096, 65_536), 128),
    "wide10": Repeated("wide", 320),
    "gappy": Drawn("gappy", (131_072, 256), 16_384),
    "panel": Drawn("series", (1_000, 200), 1_000, n_components=5),
    "series": Drawn("series", (1_048_576, 256), 32_768),
    "mixture": Drawn("mixture", (393_216, 128), 32_768, n_components=6),
    "mixture10": Repeated("mixture", 120),
    "field": Field("tall", (16, 16)),
    "small": Drawn("linear", (1_000, 20), 1_000, n_components=3),
    # For the scheduler's load: many chunks, of 64 KiB or of 32 MiB.
    "crumbs": Drawn("linear", (1_024, 256), 64),
    "crumbs-10k": Repeated("crumbs", 10_000),
    "tall-10k": Repeated("tall", 10_000),
    "tall-100k": Repeated("tall", 100_000),
}


def origin(name: str) -> Drawn | Realistic | Tabular:
    """The workload whose numbers `name` holds."""
    workload = WORKLOADS[name]
    return workload if isinstance(workload, Drawn | Realistic | Tabular) else origin(workload.source)


def ensure(name: str, stores: Path) -> Path:
    """Return the path of a workload's store, making it if need be."""
    import numpy as np

    path = stores / f"{name}{origin(name).suffix}"
    # The reference is written last, so a store without one is unfinished.
    if not (path.exists() and path.with_suffix(".npz").exists()):
        print(f"making {name}", flush=True)
        stores.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".npz").unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)
        np.savez(path.with_suffix(".npz"), **WORKLOADS[name].write(path))
    return path


def load_reference(path: Path) -> dict:
    """The planted truth and float64 answers for the store at `path`."""
    import numpy as np

    with np.load(path.with_suffix(".npz")) as arrays:
        return dict(arrays)


def warm(path: Path) -> None:
    """Bring a store into the page cache, so that no contender pays for the disk."""
    for file in {file.stat().st_ino: file for file in [path, *path.rglob("*")] if file.is_file()}.values():
        file.read_bytes()
