"""VCF-Zarr, as bio2zarr and sgkit write it: the alleles of each call, counted as they are read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.genotypes.dosages import ALLELES, DOSAGE, SAMPLES, VARIANTS, dosage_dataset
from scalable_fa.data.formats.source import Source, check_loadable
from scalable_fa.data.reading import Reading
from scalable_fa.data.versions import Version
from scalable_fa.engine.matrix import Box

CALLS = "call_genotype"
NO_CALL = -1
PADDING = -2  # after the alleles of a call whose ploidy is less than the store's


class CountedCalls(Source):
    """The alleles other than the reference in `calls` (variants, samples, ploidy), as (samples, variants).

    A haploid call counts twice, as in PLINK. A call that lacks any of its alleles is a gap.
    """

    def __init__(self, calls: Source) -> None:
        assert calls.chunks is not None
        self.calls = calls
        self.shape = calls.shape[1::-1]
        self.dtype = np.dtype(np.float32)
        self.chunks = calls.chunks[1::-1]
        self.remote = calls.remote
        self.excess_bytes = calls.excess_bytes

    def _stored(self, box: Box) -> Box:
        return box[1], box[0], slice(0, self.calls.shape[2])

    def _all_stored(self, boxes: Sequence[Box] | None) -> list[Box] | None:
        return None if boxes is None else list(map(self._stored, boxes))

    def read(self, box: Box) -> Array:
        calls = self.calls.read(self._stored(box))
        counts = np.zeros(calls.shape[:2], np.int8)
        for alleles in np.moveaxis(calls, 2, 0):
            counts += alleles > 0
        if calls.shape[2] == 1:
            counts *= 2
        dosages = counts.astype(self.dtype)
        if calls.min() < 0:
            if calls.shape[2] > 1:
                dosages[calls[..., 1] == PADDING] *= 2
            gaps = calls[..., 0] == PADDING
            for alleles in np.moveaxis(calls, 2, 0):
                gaps |= alleles == NO_CALL
            dosages[gaps] = np.nan
        return dosages.T

    def inner(self) -> Sequence[Source]:
        return [self.calls]

    def settings(self) -> Any:
        return DOSAGE

    def versions(self, boxes: Sequence[Box] | None = None) -> Iterator[Version]:
        return self.calls.versions(self._all_stored(boxes))

    def absent(self, boxes: Sequence[Box] | None = None) -> list[Box]:
        return [box[1::-1] for box in self.calls.absent(self._all_stored(boxes))]

    def describe_absent(self, absent: Sequence[Box]) -> str:
        return self.calls.describe_absent(list(map(self._stored, absent)))


def wants_dosages(arrays: Mapping[str, Any], reading: Reading) -> bool:
    """Whether a group has calls, and none of its own arrays was asked for."""
    has_calls = CALLS in arrays and arrays[CALLS].ndim == 3 and arrays[CALLS].dtype.kind == "i"
    return has_calls and set(reading.variables) <= {DOSAGE} - set(arrays)


def open_vcf_zarr(calls: Source, arrays: Mapping[str, Any], reading: Reading) -> xr.Dataset:
    """The dosages of a group's `calls`, with whatever labels are among its `arrays`."""
    people = {SAMPLES: _texts(_loaded(arrays, "sample_id"))} if "sample_id" in arrays else {}
    return dosage_dataset(CountedCalls(calls), people, _variants(arrays), reading, max(2, calls.shape[2]))


def _variants(arrays: Mapping[str, Any]) -> pd.DataFrame | None:
    """The labels of the variants, or None if they have neither ids nor positions."""
    if "variant_id" not in arrays and "variant_position" not in arrays:
        return None
    size = arrays[CALLS].shape[0]

    def column(name: str, default: Any) -> Array:
        return _loaded(arrays, name) if name in arrays else np.full((size, *np.shape(default)), default)

    contigs = column("variant_contig", 0)
    alleles = _texts(column("variant_allele", ["", ""]))
    columns = {
        VARIANTS: _texts(column("variant_id", "")),
        "chromosome": _texts(_loaded(arrays, "contig_id"))[contigs] if "contig_id" in arrays else _texts(contigs),
        "position": column("variant_position", 0).astype(np.int64),
        ALLELES[0]: [",".join(filter(None, alternates)) or "." for alternates in alleles[:, 1:].tolist()],
        ALLELES[1]: alleles[:, 0],
    }
    return pd.DataFrame(columns)


def _loaded(arrays: Mapping[str, Any], name: str) -> Array:
    array = arrays[name]
    check_loadable(array.shape, array.chunks, array.dtype, f"the stored array {name!r}")
    return array[:]


def _texts(values: Array) -> Array:
    texts = [value.decode() if isinstance(value, bytes) else str(value) for value in values.ravel().tolist()]
    return np.array(texts, object).reshape(values.shape)
