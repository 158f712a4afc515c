"""A large survey."""

from pathlib import Path

import numpy as np
import zarr

CHUNK_ROWS = 62_500


def answers(path: Path, n_components: int, rows: int = 1_000_000, items: int = 50) -> dict:
    """Answers from 1 to 5, skewed either way, to items that each measure one of some correlated traits."""
    rng = np.random.default_rng(0)
    loadings = rng.uniform(0.5, 0.85, items)
    thresholds = np.array([-1.2, -0.4, 0.4, 1.2])[:, None] + rng.uniform(-1, 1, items)
    store = zarr.create_array(path, shape=(rows, items), chunks=(CHUNK_ROWS, items), dtype="f4")
    for start in range(0, rows, CHUNK_ROWS):
        size = min(CHUNK_ROWS, rows - start)
        traits = rng.multivariate_normal(np.zeros(n_components), 0.3 + 0.7 * np.eye(n_components), size)
        responses = traits[:, np.arange(items) % n_components] * loadings
        responses += rng.normal(size=responses.shape) * np.sqrt(1 - loadings**2)
        store[start : start + size] = 1 + sum(responses > cut for cut in thresholds)
    return {"planted_noise": 1 - loadings**2}
