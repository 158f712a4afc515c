"""Several files of genotypes as one: the chromosomes of one cohort side by side, and cohorts one below another."""

from __future__ import annotations

import pandas as pd
import xarray as xr

from scalable_fa.data.addresses import shown
from scalable_fa.data.align.alleles import with_alleles_of
from scalable_fa.data.files.concatenation import Files, concatenate, disagreement, same_labels
from scalable_fa.data.formats.genotypes.dosages import (
    SAMPLES,
    VARIANTS,
    has_alleles,
    variants_of,
    with_unique_names,
    with_variants,
)
from scalable_fa.data.formats.windows import take

MERGE = "Give files of the same people or of the same variants, or merge them with PLINK or bcftools"


def join_genotypes(files: Files, concat_dim: str | None) -> Files:
    """Files of genotypes as one, in the order given. Other files are left as they are."""
    if len(files) == 1 or concat_dim not in (None, SAMPLES, VARIANTS) or not all(map(has_alleles, files.values())):
        return files
    cohorts: dict[frozenset[str] | str, Files] = {}
    for path, dataset in files.items():
        people = path if concat_dim == SAMPLES else frozenset(dataset.get_index(SAMPLES))
        cohorts.setdefault(people, {})[path] = dataset
    joined = {next(iter(cohort)): _side_by_side(cohort) for cohort in cohorts.values()}
    return {next(iter(files)): _stacked(joined, repeats_allowed=concat_dim == SAMPLES)}


def _side_by_side(files: Files) -> xr.Dataset:
    """Files of the same people, in any order."""
    first = next(iter(files.values()))
    if len(files) == 1:
        return first
    variants = pd.concat({path: variants_of(dataset) for path, dataset in files.items()})
    if len(repeated := variants[variants.duplicated()]):
        cause = f"{shown(repeated.index[0][0])} has the variant {repeated[VARIANTS].iloc[0]} of the same people again"
        raise disagreement(cause, "Give each variant once")
    joined = concatenate({path: _ordered_like(first, item, SAMPLES) for path, item in files.items()}, VARIANTS)
    return with_variants(joined, with_unique_names(variants.reset_index(drop=True)))


def _stacked(files: Files, repeats_allowed: bool) -> xr.Dataset:
    """Files of the same variants, in any order and counting either allele."""
    (first_path, first), *others = files.items()
    aligned = {first_path: first}
    for path, dataset in others:
        cause = f"{shown(first_path)} and {shown(path)} have neither the same people nor the same variants"
        chromosomes = [len(set(item["chromosome"].values)) for item in (first, dataset)]
        if dataset.sizes[VARIANTS] != first.sizes[VARIANTS] or chromosomes[0] != chromosomes[1]:
            raise disagreement(cause, MERGE)
        shared = with_alleles_of(first, dataset, f"{shown(first_path)}'s")
        if shared.sizes[VARIANTS] < first.sizes[VARIANTS]:
            raise disagreement(cause, MERGE)
        aligned[path] = _ordered_like(first, shared, VARIANTS)
    joined = concatenate(aligned, SAMPLES)
    people = joined.get_index(SAMPLES)
    if others and people.has_duplicates and not repeats_allowed:
        cause = f"the person {people[people.duplicated()][0]} comes more than once"
        raise disagreement(cause, f"To join them as they are, pass concat_dim={SAMPLES!r}")
    return joined


def _ordered_like(first: xr.Dataset, dataset: xr.Dataset, dim: str) -> xr.Dataset:
    if same_labels(first, dataset, dim):
        return dataset
    if not dataset.get_index(dim).is_unique:
        raise disagreement(f"their {dim} come in different orders, and some have one id", "Give each its own id")
    return take(dataset, {dim: dataset.get_index(dim).get_indexer(first.get_index(dim))})
