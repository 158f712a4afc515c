"""ICA with as many sources as channels, judged by the contrast that it reaches."""

from functools import partial

import numpy as np
import zarr

from benchmarks.errors import Error
from benchmarks.trial import Trial

CONTRAST = "contrast"
GAUSSIAN_LOG_COSH = 0.3745672075


def ours(trial: Trial) -> None:
    import scalable_fa as sfa
    from benchmarks.contenders.ours import _fit

    trial.judge(partial(contrast, trial.path), _fit(trial, sfa.ICA()).components_)


def fast_ica(trial: Trial) -> None:
    from sklearn.decomposition import FastICA

    from benchmarks.contenders.peers import _load_and_fit

    # From the seed 0 it diverges on the Student-t sources on some processors, which would flatter us tenfold.
    model = _load_and_fit(trial, FastICA(whiten_solver="eigh", random_state=1))
    trial.judge(partial(contrast, trial.path), model.components_)


def contrast(path: str, unmixing: np.ndarray, reference: dict) -> Error:
    """How far each source's mean log cosh is from a Gaussian's, at unit variance, summed. Higher is better."""
    rows = zarr.open_array(path, mode="r")
    runs = [slice(start, start + rows.chunks[0]) for start in range(0, rows.shape[0], rows.chunks[0])]

    def mean_of(function) -> np.ndarray:
        return sum(function((rows[run] - reference["mean"]) @ unmixing.T).sum(axis=0) for run in runs) / rows.shape[0]

    scale = np.sqrt(mean_of(np.square))
    log_cosh = mean_of(lambda sources: np.logaddexp(sources / scale, -sources / scale)) - np.log(2)
    return CONTRAST, float(np.abs(log_cosh - GAUSSIAN_LOG_COSH).sum())
