"""The workload `genotypes` as PLINK's binary files."""

from pathlib import Path

import numpy as np
import zarr

from benchmarks.workloads import ensure

STEM = "panel"
SLAB = 10_000  # variants


def plink_files(path: Path, count: int) -> dict:
    """A folder with the three files, and the leading singular values under binomial scaling."""
    import bed_reader

    calls = zarr.open_array(ensure("genotypes", path.parent) / "dosage", mode="r")[:]
    variants, people = calls.shape
    labels = {
        "iid": [f"person{number}" for number in range(people)],
        "sid": [f"rs{number}" for number in range(variants)],
        "chromosome": (1 + 22 * np.arange(variants) // variants).astype(str),
        "bp_position": 1000 * np.arange(1, variants + 1),
        "allele_1": ["A"] * variants,
        "allele_2": ["G"] * variants,
    }
    path.mkdir()
    bed_reader.to_bed(path / f"{STEM}.bed", calls.T, labels)
    gram = np.zeros((people, people))
    for start in range(0, variants, SLAB):
        mean = calls[start : start + SLAB].mean(axis=1, keepdims=True)
        scaled = (calls[start : start + SLAB] - mean) / np.sqrt(mean * (1 - mean / 2))
        gram += scaled.T @ scaled
    return {"singular_values": np.sqrt(np.linalg.eigvalsh(gram)[::-1][:count]), "variants": variants}
