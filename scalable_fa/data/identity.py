"""Whether an input is the one that a checkpoint was begun with."""

from __future__ import annotations

import hashlib
import json
import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.data.files.watch import versions_of
from scalable_fa.data.formats.graphs import is_only_read, probes, settings_within
from scalable_fa.data.network import is_local
from scalable_fa.data.table import Table
from scalable_fa.data.versions import checksum, version_of
from scalable_fa.engine.chunks import as_csr, dense, is_sparse
from scalable_fa.engine.matrix import Matrix

HASHED_AT_ONCE = 2**20  # entries
CHECKSUMMED_TO = 2**28  # bytes on a local disk, which take a fraction of a second


@dataclass(frozen=True)
class Evidence:
    """Digests of how an input is stored. The field names are a stored format.

    Attributes
    ----------
    reading : of the variables, their decoding and any selection
    versions : of every file's size, and its time or ETag
    contents : of every file's bytes, or None if they are remote or too many to read for that
    labels : of the coordinates, which tell what a Dask graph picks from its files
    complete : whether all values follow from these, as they do not where a graph or a foreign object computes them
    """

    reading: str
    versions: str
    contents: str | None
    labels: str
    complete: bool

    @classmethod
    def of(cls, table: Table) -> Evidence:
        """Look at an input's files."""
        parts = [part for part in table.matrix.parts_and_weights if not part.in_memory]
        indexes = {} if table.labels is None else table.labels.indexes
        named = sorted((str(name), index) for name, index in indexes.items())
        labelled = table.labels is not None and set(table.labels.dims) <= set(indexes)
        complete = all(is_only_read(part.source, labelled) for part in parts)
        stamps = hashlib.sha256()
        size = 0.0
        for version in versions_of(table.matrix):
            stamps.update(f"{version.stamp},".encode())
            size += (version.size or 0) if is_local(version.place.files) else math.inf
            complete &= version.telling
        return cls(
            _digest(settings_within(part.source) for part in parts),
            stamps.hexdigest(),
            _contents(table.matrix) if size <= CHECKSUMMED_TO else None,
            _digest(zlib.crc32(pd.util.hash_pandas_object(index).to_numpy()) for _, index in named),
            complete,
        )

    def contradicts(self, earlier: Evidence) -> bool:
        """Whether the input is read in another way, or its files are known to hold other bytes."""
        both_read = self.contents is not None and earlier.contents is not None
        return self.reading != earlier.reading or (both_read and self.contents != earlier.contents)

    def same_files(self, earlier: Evidence) -> bool:
        """Whether the files are untouched, or are known to be copies."""
        return self.versions == earlier.versions or (self.contents is not None and self.contents == earlier.contents)

    def proves(self, earlier: Evidence) -> bool:
        """Whether the values must be the earlier ones, given that the two do not contradict each other."""
        return self.complete and earlier.complete and self.labels == earlier.labels and self.same_files(earlier)


def _contents(matrix: Matrix) -> str | None:
    """None if a file has changed since its rows were taken in, as those of a CSV file are when it is opened."""
    files = {version.place.path: version for version in versions_of(matrix)}
    if any(version_of(version.place).stamp != version.stamp for version in files.values()):
        return None
    return _digest(version.size and checksum(version.place) for version in files.values())


def _digest(items: Iterable[Any]) -> str:
    return hashlib.sha256(json.dumps(list(items), default=str, sort_keys=True).encode()).hexdigest()


def fingerprint(table: Table, more: Callable[[Any], list[Any]] = lambda _: []) -> str:
    """A digest of all of an input in memory, and of three chunks of any other; and of `more` about each array."""
    digest = hashlib.sha256(repr((table.matrix.sample_shape, table.layout.width)).encode())
    if table.matrix.edit is not None:
        digest.update(repr(table.matrix.edit).encode())
    for part in table.matrix.parts_and_weights:
        for box in probes(part):
            values = part.source[box]
            _hash(digest, values.compute() if part.is_graph else values)
        for evidence in more(part.source):
            digest.update(repr(evidence).encode())
    return digest.hexdigest()


def _hash(digest: Any, values: Any) -> None:
    """Add values to a digest as float64 in C order, converting only a few at a time."""
    values = as_csr(values) if is_sparse(values) else values
    each = math.prod(values.shape[1:])
    step = max(1, HASHED_AT_ONCE // max(each, 1))
    for start in range(0, values.shape[0], step):
        if each > HASHED_AT_ONCE and not is_sparse(values):
            _hash(digest, values[start])
        else:
            digest.update(dense(values[start : start + step], np.float64).tobytes())
