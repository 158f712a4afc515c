"""Cell Ranger's HDF5 files and loom files. Both store genes by cells, and are read with cells as the samples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.anndata import CompressedRows
from scalable_fa.data.formats.cells import Column, cells_dataset, find_matrix, made_unique, read_texts, variable_name
from scalable_fa.data.formats.decoding import decoded
from scalable_fa.data.formats.source import Source
from scalable_fa.data.formats.stacks import Transposed
from scalable_fa.data.formats.windows import take
from scalable_fa.data.locations import Place
from scalable_fa.data.reading import Reading

SPARSE_ARRAYS = ("data", "indices", "indptr")
TYPES = "feature_types"  # as scanpy names it
GENES = "Gene Expression"
# For each dimension, a loom file's group of attributes, and those that may hold its names, the best first.
LOOM_NAMES = {
    "obs": ("col_attrs", ("CellID", "obs_names", "cell_names")),
    "var": ("row_attrs", ("Gene", "var_names", "gene_names", "Accession")),
}


def _is_counts(node: Any) -> bool:
    return hasattr(node, "keys") and all(name in node for name in (*SPARSE_ARRAYS, "shape", "barcodes"))


def is_cell_ranger(file: Any, inner: str) -> bool:
    """Whether a path leads to Cell Ranger's counts: "matrix" from version 3 on, and before that a genome's name."""
    return any(_is_counts(file.get(name)) for name in ([inner] if inner else file))


def open_cell_ranger(file: Any, place: Place, reading: Reading, source_of: Callable[[Any], Source]) -> xr.Dataset:
    """The counts, named by gene symbols. Of several types of feature, only the genes, unless `sel` chooses."""
    path = place.path
    groups = [place.inner] if place.inner else [name for name in file if _is_counts(file.get(name))]
    if len(groups) > 1:
        raise ValueError(f"{shown(path)} has the genomes {listing(groups)}. Add one to the path, after a slash.")
    for name in reading.variables:
        find_matrix(name, (), (), False, shown(path))
    group = file[groups[0]]
    features = group.get("features")
    stored = {"gene_ids": group.get("genes")}
    if features is not None:
        stored = {"gene_ids": features.get("id"), "genome": features.get("genome")}
    symbols = read_texts(group["gene_names"] if features is None else features["name"], path)
    data, indices, pointers = (source_of(group[name]) for name in SPARSE_ARRAYS)
    counts = CompressedRows(data, indices, pointers, tuple(map(int, group["shape"][:][::-1])), shown(path))
    names = {"obs": read_texts(group["barcodes"], path), "var": made_unique(pd.Index(symbols)).to_numpy()}
    columns = {"var": {name: Column(source_of(node)) for name, node in stored.items() if node is not None}}
    dataset = cells_dataset({"X": decoded(counts, {}, reading)}, names, columns, path)
    if features is None or "feature_type" not in features:
        return dataset
    types = read_texts(features["feature_type"], path)
    dataset = dataset.assign_coords({TYPES: ("var", types)})
    if TYPES in reading.sel or len(set(types)) == 1:
        return dataset
    if GENES not in types:
        raise ValueError(
            f"{shown(path)} has features of the types {listing(pd.unique(types))}. Choose with "
            f'sel={{"{TYPES}": ...}} (--sel {TYPES}=...).'
        )
    return take(dataset, {"var": np.flatnonzero(types == GENES)})


def is_loom(file: Any) -> bool:
    """Whether an HDF5 file is laid out as a loom file."""
    return all(name in file for name in ("matrix", "row_attrs", "col_attrs"))


def open_loom(file: Any, place: Place, reading: Reading, source_of: Callable[[Any], Source]) -> xr.Dataset:
    """The main matrix as `X`, or the layers that are named, with the attributes as annotations."""
    matrices = {}
    for name in [place.inner] if place.inner else reading.variables or ["X"]:
        found = find_matrix("X" if name == "matrix" else name, file.get("layers", ()), (), False, shown(place.path))
        stored = Transposed(source_of(file["matrix" if found == "X" else found]))
        matrices[variable_name(found)] = decoded(stored, {}, reading)
    names = {}
    columns = {}
    shape = next(iter(matrices.values())).shape
    for (dim, (group, candidates)), size in zip(LOOM_NAMES.items(), shape, strict=False):
        nodes = {name: node for name, node in file[group].items() if getattr(node, "ndim", 0) == 1}
        if index := next((name for name in candidates if name in nodes), None):
            names[dim] = read_texts(nodes.pop(index), place.path)
        elif dim == "obs":
            names[dim] = np.arange(size).astype(str).astype(object)
        columns[dim] = {name: Column(source_of(node)) for name, node in nodes.items()}
    return cells_dataset(matrices, names, columns, place.path)
