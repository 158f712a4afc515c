"""The versions of the format of saved models, and the steps from each to the next."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

FORMAT_VERSION = 4
# The fitted attributes that version 4 added to every model, with the values that say what earlier versions did.
ADDED_IN_4: dict[str, Any] = {"trusted_": [], "memory_": {}}
ADDED_TO_SOME_IN_4: dict[str, dict[str, Any]] = {"ICA": {"skewness_": None}, "FactorAnalysis": {"non_normal_": False}}


@dataclass(frozen=True)
class Stored:
    """A model as plain values: its class's name, its parameters, and its fitted attributes or else its two `fields`."""

    model: str
    parameters: dict[str, Any]
    fitted: dict[str, Any]
    fields: tuple[Stored, ...] = ()


def _before_priors(stored: Stored) -> Stored:
    """Version 1 fitted by maximum likelihood alone. It kept each feature's count only in a summary."""
    if stored.model == "ICA":
        return stored
    summary = stored.fitted.get("summary_")
    counts = np.full(stored.fitted["n_features_in_"], np.nan) if summary is None else summary.moments.count
    added = {"bayesian_": False, "n_observed_": counts} | ({} if stored.model == "PCA" else {"deviation_scale_": 1.0})
    return replace(stored, fitted=added | stored.fitted)


def _before_anomalies(stored: Stored) -> Stored:
    """Version 2 removed nothing but the mean, and kept no period."""
    added = dict.fromkeys(("anomalies_", "climatology_", "trend_", "period_"))
    return replace(stored, fitted=added | stored.fitted)


def _before_doubts(stored: Stored) -> Stored:
    """Version 3 lacks `ADDED_IN_4`. It kept no reading either, which a layout need not have."""
    if stored.fields:
        return replace(stored, fields=tuple(map(_before_doubts, stored.fields)))
    own = ADDED_TO_SOME_IN_4.get(stored.model, {})
    counted = {"n_effective_": stored.fitted["n_samples_"]} if "n_samples_" in stored.fitted else {}
    return replace(stored, fitted=copy.deepcopy(ADDED_IN_4) | own | counted | stored.fitted)


# For each older format version, the step that brings a model to the next one.
MIGRATIONS: dict[int, Callable[[Stored], Stored]] = {1: _before_priors, 2: _before_anomalies, 3: _before_doubts}


def migrated(stored: Stored, version: int) -> Stored:
    """Bring a model that was saved in some `version` of the format up to the newest."""
    for older in range(version, FORMAT_VERSION):
        stored = MIGRATIONS[older](stored)
    return stored
