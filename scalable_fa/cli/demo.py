"""What `demo` runs: the main job from end to end, on planted and on real data."""

from __future__ import annotations

import resource
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import typer
from scipy.linalg import subspace_angles
from sklearn.datasets import load_digits

import scalable_fa as sfa
from scalable_fa.algebra.ica.contrast import amari_distance

FEATURES, SOURCES, CHUNK_ROWS = 128, 8, 2**15


def run(rows: int) -> None:
    with tempfile.TemporaryDirectory(prefix="scalable-fa-demo-") as folder:
        store = Path(folder) / "planted.zarr"
        typer.echo(
            f"Writing {rows:,} x {FEATURES} values ({rows * FEATURES * 4 / 1e6:.0f} MB) with {SOURCES} planted "
            "sources to a temporary store.\n"
        )
        mixing = _plant(store, rows)
        typer.echo(f"{'model':<16}{'passes':>6}{'time':>9}{'peak memory':>13}   distance from the truth")
        for model in (sfa.PCA(SOURCES), sfa.PPCA(SOURCES), sfa.FactorAnalysis(SOURCES), sfa.ICA(SOURCES)):
            started = time.perf_counter()
            model.fit(store)
            cost = f"{model.n_passes_:>6}{time.perf_counter() - started:>7.2f} s{_peak_megabytes():>10.0f} MB"
            typer.echo(f"{type(model).__name__:<16}{cost}   {_distance(model, mixing)}")
    _real_data()


def _plant(store: Path, rows: int) -> np.ndarray:
    generator = np.random.default_rng(0)
    mixing = generator.standard_normal((FEATURES, SOURCES)) * 0.85 ** np.arange(SOURCES)
    mean, noise = generator.uniform(-5, 5, FEATURES), np.sqrt(generator.uniform(0.2, 2, FEATURES))
    lazy = da.random.default_rng(0)
    sources = lazy.laplace(0, 0.5**0.5, (rows, SOURCES), chunks=(CHUNK_ROWS, -1)).astype(np.float32)
    values = lazy.standard_normal((rows, FEATURES), chunks=(CHUNK_ROWS, -1)).astype(np.float32) * noise.astype(
        np.float32
    )
    signal = sources.map_blocks(np.matmul, mixing.T.astype(np.float32), chunks=values.chunks, dtype=np.float32)
    sfa.write(values + signal + mean.astype(np.float32), store)
    return mixing


def _distance(model: Any, mixing: np.ndarray) -> str:
    if isinstance(model, sfa.ICA):
        return f"{amari_distance(model.components_, mixing):.4f} Amari distance to the planted sources"
    return f"{np.degrees(subspace_angles(model.components_.T, mixing).max()):.2f} degrees from the planted subspace"


def _peak_megabytes() -> float:
    """Of this process so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def _real_data() -> None:
    folder = Path(tempfile.mkdtemp(prefix="scalable-fa-digits-"))
    sfa.write(load_digits().data, folder / "digits.zarr")
    pca = sfa.PCA(0.9).fit(folder / "digits.zarr")
    typer.echo(
        f"\nReal data: scikit-learn's {pca.n_samples_:,} handwritten digits (Alpaydin and Kaynak, UCI), from a "
        "Zarr store.\n"
        f"{pca.n_components_} of {pca.n_features_in_} principal components hold "
        f"{pca.explained_variance_ratio_.sum():.1%} of the variance.\n\n"
        f"That store is kept for you. Try:\n\n  cd {shlex.quote(str(folder))}\n"
        "  scalable-fa fit digits.zarr --model fa -k 6 --rotation varimax -o model.zarr\n"
        "  scalable-fa info model.zarr\n"
        "  scalable-fa transform model.zarr digits.zarr -o scores.zarr"
    )
