"""The rows of the tables, and the targets they are held to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from benchmarks import errors
from benchmarks.contenders import Contender


@dataclass(frozen=True)
class Speedup:
    """The other's time over ours, which should be at least `target`. A `title` says what the work is."""

    ours: Contender
    other: Contender
    target: float | None = None
    title: str = ""
    bound: ClassVar[str] = "≥"

    def ratio(self, ours: float, other: float) -> float:
        return other / ours

    def meets(self, ratio: float) -> bool:
        return self.target is None or ratio >= self.target


class Cost(Speedup):
    """Our time over a baseline's, which should be at most `target`."""

    bound = "≤"

    def ratio(self, ours: float, other: float) -> float:
        return ours / other

    def meets(self, ratio: float) -> bool:
        return self.target is None or ratio <= self.target


def _rows(kind: type[Speedup], rows: dict[str, tuple]) -> dict[str, Speedup]:
    parse = Contender.parse
    return {name: kind(parse(ours), parse(other), *more) for name, (ours, other, *more) in rows.items()}


REAL = _rows(
    Speedup,
    {
        "ocean": ("pca:ocean", "sklearn-pca:ocean", 2.4, "PCA of sea temperatures"),
        "ocean-budget": ("pca:ocean:1GiB", "read:ocean", 0.28, "The same in 1 GiB"),
        "ocean-no-scratch": ("no-scratch:ocean:1GiB", "read:ocean", None, "The same with no scratch"),
        "archive": ("pca:archive:1GiB", "netcdf:archive", 0.55, "PCA of a NetCDF archive in 1 GiB"),
        "genotypes": ("pca:genotypes:1GiB", "row-gram:genotypes", 1.05, "PCA of genotypes in 1 GiB"),
        "bed": ("bed-pca:genotypes-bed:1GiB", "plink2:genotypes-bed", 1, "The same from a .bed file, with scores"),
        "cells": ("pca:cells", "arpack:cells", 2.2, "PCA of 200,000 cells"),
        "atlas": ("pca:atlas", "arpack:atlas", 2.8, "PCA of an atlas of 20,000 genes"),
        "atlas-masked": ("masked:atlas", "arpack-subset:atlas", 1.4, "The same, masked to 2,000"),
        "raw-counts": ("counts:raw-counts:1GiB", "scanpy:raw-counts", 2, "From raw counts to scores in 1 GiB"),
        "embeddings": ("pca:embeddings", "sklearn-pca:embeddings", 1.8, "PCA of embeddings"),
        "small-pca": ("memory-pca:small", "sklearn-memory-pca:small", None, "PCA of a small table"),
        "small-fa": ("memory-fa:small", "sklearn-memory-fa:small", None, "FA of a small table"),
        "sources": ("unmix:sources", "fast-ica:sources", 3, "ICA of 96 sources"),
        "eeglab": ("unmix:eeglab", "fast-ica:eeglab", 1, "ICA of an EEG"),
        "clouds": ("fill:clouds:1GiB", "svd-fill:clouds", 3.5, "Filling clouds by PPCA in 1 GiB"),
        "fashion": ("clusters:fashion", "plain-em:fashion", 1, "A mixture on Fashion-MNIST"),
        "mca": ("mca:ocean", "xeofs-mca:ocean", 5, "MCA of sea temperatures"),
    },
)
PLANTED = _rows(
    Speedup,
    {
        "pca-read": ("pca:tall", "read:tall", None),
        "pca-gram": ("pca:tall", "gram:tall", 1.15),
        "pca-sklearn": ("pca:tall", "sklearn-pca:tall", 1.3),
        "pca-dask-ml": ("pca:tall", "dask-ml:tall", 9),
        "tsqr-dask": ("tsqr:tall", "dask-svd:tall", 4.5),
        "fa-sklearn": ("fa:tall", "sklearn-fa:tall", 28),
        "ica-gram": ("ica:tall", "gram:tall", 0.8),
        "ica-sklearn": ("ica:tall", "sklearn-ica:tall", 1.2),
        "wide-xeofs": ("pca:wide", "xeofs:wide", 5),
        "wide-sklearn": ("pca:wide", "sklearn-pca:wide", 1.1),
        "gappy-statsmodels": ("ppca:gappy", "statsmodels:gappy", 9),
        "dynamics-statsmodels": ("dynamic-fa:panel", "dynamic-mq:panel", 10),
        "mixture-sklearn": ("mfa:mixture", "sklearn-gmm:mixture", 10),
    },
)
WORKERS = _rows(
    Speedup,
    {
        "workers": ("two-workers:tall", "one-worker:tall", 1.7),
        "workers-krylov": ("two-workers:ocean", "one-worker:ocean", 1.7),
        "workers-gram": ("two-workers:genotypes", "one-worker:genotypes", None),
        "workers-sparse": ("two-workers:atlas", "one-worker:atlas", None),
    },
)
SCALE = _rows(
    Cost,
    {
        "pca10-budget": ("pca:tall10:1GiB", "pca:tall", 14),
        "fa10-budget": ("fa:tall10:1GiB", "fa:tall", 14),
        "ica10-budget": ("ica:tall10:1GiB", "ica:tall", 14),
        "sources10": ("unmix:sources10", "unmix:sources", 14),
        "wide10": ("pca:wide10", "pca:wide", None),
        "krylov-features": ("pca:wide", "pca:wide-narrow", None),
        "gram-rows": ("pca:genotypes:1GiB", "by-gram:genotypes-short:1GiB", None),
        "gram-features": ("pca:genotypes:1GiB", "by-gram:genotypes-narrow:1GiB", None),
        "cells-rows": ("pca:cells", "pca:cells-short", None),
        "atlas-rows": ("pca:atlas", "pca:atlas-short", None),
        "atlas-features": ("pca:atlas", "krylov:atlas-narrow", None),
        "mixture10-budget": ("mfa:mixture10:1GiB", "mfa:mixture", None),
    },
)
TABLES = _rows(
    Cost,
    {
        "parquet": ("fa:table:1GiB", "pyarrow:table", 1.5),
        "parquet10": ("fa:table10:1GiB", "pyarrow:table10", 1.5),
        "csv": ("fa:text-table:1GiB", "read-csv:text-table", 1.3),
        "csv10": ("fa:text-table10:1GiB", "read-csv:text-table10", 1.3),
        "csv-wide": ("pca:wide-text:1GiB", "read-csv:wide-text", 4),
        "csv-wide10": ("pca:wide-text10:1GiB", "read-csv:wide-text10", 4),
    },
)
UNATTENDED = _rows(
    Cost,
    {
        "slow-store": ("slow-pca:pieces:1GiB", "slow-read:pieces", 1.3),
        "slow-store-tall": ("slow-pca:tall", "slow-read:tall", 1.3),
        "nightly": ("update:ocean:1GiB", "pca:ocean:1GiB", None),
        "year": ("night-365:small", "night-5:small", 2),
    },
)
OVERHEADS = _rows(
    Cost,
    {
        "anomalies": ("anomalies:ocean", "pca:ocean", 1.25),
        "dynamics-clouds": ("dynamic:clouds:1GiB", "static:clouds:1GiB", 2),
        "dynamics-tall": ("dynamic:series:1GiB", "static:series:1GiB", 2),
        "bootstrap-tall": ("bootstrap:tall", "pca:tall", 5),
        "bootstrap-ocean": ("bootstrap:ocean", "pca:ocean", 15),
        "polychoric": ("polychoric:answers", "pearson:answers", 10),
        "wide-fa": ("fa:wide", "pca:wide", None),
        "field-path": ("pca:field", "pca:tall", 1.25),
        "field-accessor": ("accessor:field", "pca:tall", 1.25),
        "transform": ("transform:tall", "copy:tall", None),
        "one-row": ("one-row:embeddings", "sklearn-one-row:embeddings", None),
        "select-impute": ("select-impute:record", "memory-ppca:record", None),
        "compile-dense": ("first-pca:ocean", "pca:ocean", None),
        "compile-sparse": ("first-pca:atlas", "pca:atlas", None),
        "compile-ica": ("first-unmix:sources10", "unmix:sources10", None),
        "help": ("help:small", "python:small", None),
    },
)
ROWS = REAL | PLANTED | WORKERS | SCALE | TABLES | UNATTENDED | OVERHEADS
IN_README = {
    "pca-read": "PCA of a million rows by 256",
    "ocean": "20 EOFs of an ocean field, 4,096 x 180 x 360",
    "ocean-budget": "The same, under a budget of 1 GiB",
    "raw-counts": "From raw counts, 200,000 x 20,000, to scores, under 1 GiB",
    "bed": "PCA of a `.bed` file, 2,500 x 200,000, under 1 GiB",
    "sources": "ICA of 200,000 x 96",
    "clouds": "Filling 60% cloud in 1,024 maps, under 1 GiB",
}

SCHEDULER = [Contender("scheduler", workload) for workload in ("crumbs-10k", "tall-10k", "tall-100k")]

# Beside these, a contender with a budget is held to it.
MEMORY_LIMITS = {Contender(m, w): "700 MB" for m in ("pca", "fa") for w in ("tall", "tall10")}

ERROR_LIMITS = {errors.SINGULAR_VALUES: 1e-6, errors.NOISE: 0.01, errors.AMARI: 0.01, errors.APPROXIMATE: 0.005}


def accurate(measure: str, value: float) -> bool:
    """Whether an answer of ours is as good as it is meant to be."""
    if measure == errors.LIKELIHOOD:
        return value >= 0
    return value <= ERROR_LIMITS.get(measure, float("inf"))


def _contenders(rows: Iterable[Speedup]) -> list[Contender]:
    return [contender for row in rows for contender in (row.ours, row.other)]


GROUPS = {
    "real": _contenders(REAL.values()),
    "speed": _contenders(PLANTED.values()),
    "scale": _contenders([*SCALE.values(), *WORKERS.values()]),
    "tables": _contenders(TABLES.values()),
    "unattended": _contenders(UNATTENDED.values()),
    "overheads": _contenders(OVERHEADS.values()),
    "scheduler": SCHEDULER,
}


HEADLINES = {
    *GROUPS["real"],
    *_contenders(ROWS[name] for name in ("anomalies", "workers-krylov", "sources10", "compile-ica", "dynamics-clouds")),
}


def select(names: Iterable[str]) -> list[Contender]:
    """The contenders that these groups, rows and contenders need, each once."""
    known = GROUPS | {name: _contenders([row]) for name, row in ROWS.items()}
    needed = (known.get(name) or [Contender.parse(name)] for name in names)
    return list(dict.fromkeys(contender for contenders in needed for contender in contenders))
