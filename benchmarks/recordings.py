"""Inputs for ICA with realistic numbers of sources. A maker writes a store, and returns its reference answers."""

from pathlib import Path

import numpy as np
import zarr

EEGLAB = Path(__file__).resolve().parents[2] / "shared" / "data" / "ica" / "eeglab_epochs_ica.npz"
CHUNK_ROWS = 20_000


def student_t(path: Path, count: int, rows: int = 200_000) -> dict:
    """As many channels as sources, whose tails are Student's with 4 to 12 degrees of freedom."""
    generator = np.random.default_rng(0)
    left, right = np.linalg.qr(generator.standard_normal((2, count, count))).Q
    mixing = left * np.geomspace(1, 10, count) @ right
    values = np.empty((rows, count), "f4")
    for start in range(0, rows, CHUNK_ROWS):
        some = values[start : start + CHUNK_ROWS]
        some[:] = generator.standard_t(np.linspace(4, 12, count), some.shape) @ mixing.T
    return _store(path, values)


def eeglab(path: Path, count: int) -> dict:
    """EEGLAB's sample recording: 80 epochs of 384 times, on 32 channels."""
    if not EEGLAB.exists():
        raise FileNotFoundError(f"EEGLAB's sample is not part of the repository, and there is no {EEGLAB}.")
    with np.load(EEGLAB) as arrays:
        epochs = arrays["data"]
    return _store(path, epochs.reshape(-1, epochs.shape[-1]))


def _store(path: Path, values: np.ndarray) -> dict:
    zarr.create_array(path, data=values, chunks=(CHUNK_ROWS, values.shape[1]))
    return {"mean": values.mean(axis=0, dtype=np.float64)}
