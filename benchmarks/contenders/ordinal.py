"""Factor analysis of ordered answers: by polychoric correlations, against the plain fit."""

from functools import partial

import scalable_fa as sfa
from benchmarks import errors
from benchmarks.contenders.ours import _fit
from benchmarks.trial import Trial


def _factors(correlation: str, trial: Trial) -> None:
    model = _fit(trial, sfa.FactorAnalysis(trial.n_components, correlation=correlation))
    trial.judge(errors.noise_variances, model.uniqueness_)


pearson = partial(_factors, "pearson")
polychoric = partial(_factors, "polychoric")
