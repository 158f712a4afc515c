"""The bootstrap, through the public interface and with default settings."""

import dask

import scalable_fa as sfa
from benchmarks.trial import Trial


def bootstrap(trial: Trial) -> None:
    """Draw 200 resamples for a PCA that is fitted before the clock starts."""
    resample = sfa.bootstrap
    data = trial.input()
    with dask.config.set({"scalable_fa.memory": trial.budget} if trial.budget else {}):
        model = sfa.PCA(trial.n_components, **trial.options).fit(data)
        trial.time(lambda: resample(model, data))
