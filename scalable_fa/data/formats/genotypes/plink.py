"""PLINK 1 binary files: the calls in `.bed`, the variants in `.bim` and the people in `.fam`."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.genotypes.dosages import ALLELES, SAMPLES, VARIANTS, dosage_dataset
from scalable_fa.data.formats.source import Source, check_regular, fused_chunks, require
from scalable_fa.data.locations import Place
from scalable_fa.data.network import is_local
from scalable_fa.data.reading import Reading
from scalable_fa.engine.budget.sizes import check_fits
from scalable_fa.engine.matrix import Box

HEADER = b"\x6c\x1b\x01"  # the last byte says that each variant's calls lie together
CHUNK_PEOPLE = 2**14  # a read of fewer still takes all of a variant's bytes from the file
PARSED_GROWTH = 6  # the memory that a table of labels takes, over the size of its text
BIM = {0: "chromosome", 1: VARIANTS, 3: "position", 4: ALLELES[0], 5: ALLELES[1]}
FAM = {0: "family", 1: SAMPLES}
OTHER_FORMATS = (".pgen", ".bgen", ".bcf", ".vcf", ".vcf.gz", ".vcf.bgz")


class BedSource(Source):
    """How many copies of each variant's first allele each person has."""

    cheap = True  # a call takes 2 bits here, and 32 in scratch

    def __init__(self, place: Place, shape: tuple[int, int]) -> None:
        self.place = place
        self.shape = shape
        self.dtype = np.dtype(np.float32)
        self.chunks = fused_chunks(shape, (CHUNK_PEOPLE, 1), self.dtype)

    def read(self, box: Box) -> Array:
        reader = require("bed_reader", "genotypes", "Reading a .bed file")
        bed = reader.open_bed(Path(self.place.path), *self.shape, num_threads=1, skip_format_check=True)
        return bed.read(box, self.dtype)

    def places(self) -> list[Place]:
        return [self.place, _beside(self.place, ".bim"), _beside(self.place, ".fam")]


def open_bed(place: Place, reading: Reading) -> xr.Dataset:
    """A `.bed` file and the two beside it. People go by their own ids, or with their family's if those repeat."""
    if not is_local(place.files):
        raise ValueError(f"{place} is not on a disk of this machine. Copy it to one, with its .bim and .fam files.")
    with Path(place.path).open("rb") as file:
        if file.read(len(HEADER)) != HEADER:
            raise ValueError(
                f"{place} is not a PLINK .bed file that is stored by variants. If it is from an early PLINK, write "
                "it again with plink2 --make-bed."
            )
    require("bed_reader", "genotypes", "Reading a .bed file")
    people = _labels(_beside(place, ".fam"), FAM)
    variants = _labels(_beside(place, ".bim"), BIM)
    size = Path(place.path).stat().st_size
    expected = len(HEADER) + len(variants) * math.ceil(len(people) / 4)
    if size != expected:
        raise ValueError(
            f"{place} has {size:,} bytes, but the {len(people):,} people of its .fam file at the {len(variants):,} "
            f"variants of its .bim file take {expected:,}. It is cut short, or the three do not belong together. "
            "Copy them again."
        )
    if not people[SAMPLES].is_unique:
        people[SAMPLES] = people["family"] + "_" + people[SAMPLES]
    labels = {str(name): column.to_numpy(object) for name, column in people.items()}
    return dosage_dataset(BedSource(place, (len(people), len(variants))), labels, variants, reading)


def refuse_other_formats(place: Place) -> None:
    """Say how to come by a readable file, if this one holds genotypes in another form."""
    if place.path.lower().endswith((".bim", ".fam")):
        raise ValueError(f"{place} holds only labels. Give the .bed file beside it.")
    if place.path.lower().endswith(OTHER_FORMATS):
        raise ValueError(f"{place} is not read as it is. Convert it with plink2 --make-bed, or to VCF-Zarr.")


def _beside(place: Place, suffix: str) -> Place:
    path = Path(place.path)
    return replace(place, path=str(path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)))


def _labels(place: Place, columns: dict[int, str]) -> pd.DataFrame:
    """Some columns of a table that has no header. An id such as NA or 007 stays the text that it is."""
    path = Path(place.path)
    if not path.exists():
        raise FileNotFoundError(f"{place} is absent. A .bed file needs a .bim and a .fam file of its name beside it.")
    check_regular(place)
    check_fits(PARSED_GROWTH * path.stat().st_size, f"Reading the labels in {place}", "Thin the variants first")
    types = {number: np.int64 if name == "position" else object for number, name in columns.items()}
    try:
        table = pd.read_csv(path, sep=r"\s+", header=None, usecols=list(columns), dtype=types, na_filter=False)
    except ValueError as error:
        raise ValueError(f"{place} is not a table of PLINK's six columns ({error}). Write it again.") from None
    return table.rename(columns=columns)
