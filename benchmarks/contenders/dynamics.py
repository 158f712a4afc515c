"""Factors with memory: against statsmodels, and against the same fit without any."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import zarr

from benchmarks import errors
from benchmarks.trial import Trial


def _our_fit(order: int, trial: Trial) -> None:
    import scalable_fa as sfa
    from benchmarks.contenders.ours import _fit

    _fit(trial, sfa.PPCA(trial.n_components, dynamics=order))


our_static_fit = partial(_our_fit, 0)
our_dynamic_fit = partial(_our_fit, 1)


def our_factor_analysis(trial: Trial) -> None:
    import scalable_fa as sfa

    data = zarr.open_array(trial.path, mode="r")[:].astype(float)
    model = sfa.FactorAnalysis(trial.n_components, dynamics=1)
    trial.judge(errors.filled_values, trial.time(lambda: model.fit(data).impute(data)))


def statsmodels_mq(trial: Trial) -> None:
    """The same model: a first-order vector autoregression of the factors, and white noise."""
    from statsmodels.tsa.statespace.dynamic_factor_mq import DynamicFactorMQ

    data = pd.DataFrame(zarr.open_array(trial.path, mode="r")[:].astype(float))

    def fit_and_fill() -> pd.DataFrame:
        model = DynamicFactorMQ(data, factors=1, factor_multiplicities=trial.n_components, idiosyncratic_ar1=False)
        return model.fit(disp=False).predict(information_set="smoothed")

    with warnings.catch_warnings(action="ignore"):
        trial.judge(errors.filled_values, np.asarray(trial.time(fit_and_fill)))
