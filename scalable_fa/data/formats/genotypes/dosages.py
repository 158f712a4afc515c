"""The Dataset that every format of genotypes gives, and the names of its variants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.decoding import decoded
from scalable_fa.data.formats.source import Source, lazily
from scalable_fa.data.reading import Reading

DOSAGE = "dosage"
SAMPLES = "samples"
VARIANTS = "variants"
LOCUS = ["chromosome", "position"]
ALLELES = ["counted_allele", "other_allele"]
UNKNOWN = ("", ".", "0")  # stand for an id that a variant lacks, or an allele that nobody in the file has


def dosage_dataset(
    source: Source, people: Mapping[str, Array], variants: pd.DataFrame | None, reading: Reading, ploidy: int = 2
) -> xr.Dataset:
    """Dosages (people, variants) with their labels. `variants` has the columns `VARIANTS`, `LOCUS` and `ALLELES`."""
    attrs = {"long_name": "allele dosage", "ploidy": ploidy}
    values = xr.Variable((SAMPLES, VARIANTS), lazily(decoded(source, {}, reading)), attrs)
    dataset = xr.Dataset({DOSAGE: values}, {name: (SAMPLES, labels) for name, labels in people.items()})
    return dataset if variants is None else with_variants(dataset, with_unique_names(variants))


def has_alleles(data: Any) -> bool:
    """Whether a value is an xarray object that tells each variant's name, place and alleles."""
    if not isinstance(data, xr.Dataset | xr.DataArray):
        return False
    return all(name in data.coords and data[name].dims == (VARIANTS,) for name in (VARIANTS, *LOCUS, *ALLELES))


def variants_of(data: xr.Dataset | xr.DataArray) -> pd.DataFrame:
    """The name, place and alleles of each variant."""
    return pd.DataFrame({name: data[name].values for name in (VARIANTS, *LOCUS, *ALLELES)})


def with_variants(data: Any, variants: pd.DataFrame) -> Any:
    """An xarray object with the labels that `variants_of` gives."""
    return data.assign_coords({name: (VARIANTS, column.to_numpy()) for name, column in variants.items()})


def with_unique_names(variants: pd.DataFrame) -> pd.DataFrame:
    """Variants whose id is absent or repeated are named as in `1:828418:C:A`, and copies of those with `#2`, `#3`."""
    names = variants[VARIANTS]
    unnamed = names.isin(UNKNOWN) | names.duplicated(keep=False)
    if not unnamed.any():
        return variants
    parts = variants.loc[unnamed, [*LOCUS, *reversed(ALLELES)]]
    names = names.astype(object)
    names[unnamed] = np.array([":".join(map(str, row)) for row in parts.itertuples(index=False)], object)
    copies = names.groupby(names, sort=False).cumcount()
    names[copies > 0] += "#" + (copies[copies > 0] + 1).astype(str)
    return variants.assign(**{VARIANTS: names})
