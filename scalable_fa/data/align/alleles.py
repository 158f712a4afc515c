"""Finding a model's variants among those of other genotypes, and counting the same allele of each."""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import MOST_LISTED, listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.genotypes.dosages import (
    ALLELES,
    LOCUS,
    UNKNOWN,
    VARIANTS,
    has_alleles,
    variants_of,
    with_variants,
)
from scalable_fa.data.formats.windows import take
from scalable_fa.engine.system.doubts import doubt

COMPLEMENT = {"A": "T", "T": "A", "C": "G", "G": "C"}
CHROMOSOMES = {"23": "X", "24": "Y", "25": "X", "XY": "X", "26": "MT", "M": "MT"}  # other spellings, PLINK's among them


class Relation(IntEnum):
    """How one variant's two alleles stand to another's, from the closest to the least close."""

    SAME = 0
    SWAPPED = 1
    OTHER_STRAND = 2
    OTHER_STRAND_SWAPPED = 3
    UNRELATED = 4


def with_alleles_of(reference: xr.Dataset, data: Any, whose: str = "the model's") -> Any:
    """Those of the variants in `data` that `reference` has, under its labels and counting its alleles.

    No values are read. Anything but genotypes is left as it is.
    """
    if not (has_alleles(reference) and has_alleles(data)):
        return data
    ours = variants_of(reference)
    theirs = variants_of(data)
    if ours.equals(theirs):
        return data
    pairs = _pairs(ours, theirs)
    if pairs.empty:
        raise ValueError(
            f"None of {whose} variants, such as {listing(ours[VARIANTS][:3])}, is in the data by id or by position. "
            f"It has {listing(theirs[VARIANTS][:3])}. Give it the same ids, or positions of the same genome build."
        )
    ours = ours.iloc[pairs["ours"]]
    dataset = data.to_dataset(name="values") if isinstance(data, xr.DataArray) else data
    names = [name for name, item in dataset.data_vars.items() if VARIANTS in item.dims]
    diploid = all(dataset[name].attrs.get("ploidy", 2) == 2 for name in names)
    signs = _signs(ours, theirs.iloc[pairs["theirs"]], pairs["relation"].to_numpy(), diploid, whose)
    if len(pairs) < len(theirs):
        dataset = take(dataset, {VARIANTS: pairs["theirs"].to_numpy()})
    dataset = with_variants(dataset, ours)
    if (signs != 1).any():
        dataset = dataset.assign({name: _recounted(dataset.variables[name], signs) for name in names})
    return dataset["values"].rename(data.name) if isinstance(data, xr.DataArray) else dataset


def _recounted(dosages: xr.Variable, signs: Array) -> xr.Variable:
    """Dosages x where the sign is 1, 2 - x where it is -1, and gaps where it is NaN."""
    sign = xr.Variable(VARIANTS, signs)
    return dosages.copy(data=(dosages * sign + (1 - sign)).data)


def _pairs(ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.DataFrame:
    """The row numbers of the variants that both have, and their `Relation`, in the order of `theirs`.

    They are paired by id, and then by position unless the ids show that positions are of another genome build.
    """
    first = _keys(ours, "ours")
    second = _keys(theirs, "theirs")
    by_name = first.merge(second, on=VARIANTS)
    candidates = [by_name]
    moved = by_name["position_x"] != by_name["position_y"]
    if 2 * moved.sum() <= len(by_name):
        candidates.append(first[first["position"] > 0].merge(second, on=LOCUS))
    pairs = pd.concat([item[["ours", "theirs"]].assign(by_place=at) for at, item in enumerate(candidates)])
    alleles = np.hstack([ours[ALLELES].to_numpy()[pairs["ours"]], theirs[ALLELES].to_numpy()[pairs["theirs"]]])
    pairs["relation"] = np.fromiter((_relation(*row) for row in alleles.tolist()), int, len(pairs))
    pairs["unrelated"] = pairs["relation"] == Relation.UNRELATED
    pairs = pairs[~pairs["unrelated"] | (pairs["by_place"] == 0)]  # other alleles at a position are another variant
    pairs = pairs.sort_values(["unrelated", "by_place", "relation"], kind="stable")
    return pairs.drop_duplicates("ours").drop_duplicates("theirs").sort_values("theirs")


def _keys(variants: pd.DataFrame, number: str) -> pd.DataFrame:
    """Each variant's id and place, with one spelling for each chromosome, and its row under the name `number`."""
    codes, names = pd.factorize(variants["chromosome"])
    short = pd.Series([str(name).upper().removeprefix("CHR") for name in names]).replace(CHROMOSOMES)
    columns = {"chromosome": short.to_numpy()[codes], number: np.arange(len(variants))}
    return variants[[VARIANTS, "position"]].assign(**columns)


@lru_cache(maxsize=1024)
def _relation(counted: str, other: str, their_counted: str, their_other: str) -> Relation:
    first = their_counted.upper()
    second = their_other.upper()
    readings = [(first, second), (second, first)]
    if all(allele in (*COMPLEMENT, *UNKNOWN) for allele in readings[0]):
        readings += [(COMPLEMENT.get(one, one), COMPLEMENT.get(two, two)) for one, two in readings]
    for relation, (one, two) in zip(Relation, readings, strict=False):
        if _agrees(counted.upper(), one) and _agrees(other.upper(), two):
            several = "," in counted + their_counted  # whose summed dosage does not tell that of any one of them
            return Relation.UNRELATED if several and relation != Relation.SAME else relation
    return Relation.UNRELATED


def _agrees(ours: str, theirs: str) -> bool:
    """Whether two alleles, or lists of alternates, may be the same."""
    return ours in UNKNOWN or theirs in UNKNOWN or not set(ours.split(",")).isdisjoint(theirs.split(","))


def _is_palindromic(variants: pd.DataFrame) -> Array:
    """Which variants are A/T or C/G, whose other strand looks like a swap."""
    counted, other = (variants[name].str.upper() for name in ALLELES)
    return (counted.map(COMPLEMENT) == other).to_numpy()


def _signs(ours: pd.DataFrame, theirs: pd.DataFrame, relations: Array, diploid: bool, whose: str) -> Array:
    """For each pair of variants, 1 if both count one allele, -1 if they count the two, and NaN if that is in doubt."""
    swapped = np.isin(relations, [Relation.SWAPPED, Relation.OTHER_STRAND_SWAPPED])
    flipped = np.isin(relations, [Relation.OTHER_STRAND, Relation.OTHER_STRAND_SWAPPED])
    causes = {f"have other alleles than {whose}": relations == Relation.UNRELATED}
    if flipped.any():
        cause = f"are A/T or C/G, whose strand cannot be told, while {flipped.sum():,} others are on the other strand"
        causes[cause] = _is_palindromic(ours) | _is_palindromic(theirs)
    if not diploid:
        causes["count the other allele, and are not diploid"] = swapped
    signs = np.where(swapped, -1, 1).astype(np.float32)
    for cause, unsure in causes.items():
        if unsure.any():
            examples = listing(
                _described(ours.iloc[at], theirs.iloc[at]) for at in np.flatnonzero(unsure)[:MOST_LISTED]
            )
            doubt(
                "alleles",
                f"{unsure.sum():,} variant(s) {cause}: {examples}. Align the data to {whose} reference and strand, or "
                "leave these variants out. If this doubt is settled, they are gaps.",
            )
            signs[unsure] = np.nan
    return signs


def _described(ours: pd.Series, theirs: pd.Series) -> str:
    return f"{ours[VARIANTS]} ({'/'.join(theirs[ALLELES])} for {'/'.join(ours[ALLELES])})"
