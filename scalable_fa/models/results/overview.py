"""A fitted model in a few lines, for the command, the report and a notebook."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.types import Array
from scalable_fa.data.pairs import FIELD_NAMES

CYCLES = {"harmonic": "three annual harmonics", "dayofyear": "the mean of each day of the year"}


def overview(model: Any) -> dict[str, str]:
    """The few lines that say what a fit is."""
    fitted = model.fitted_attributes()
    if "fields_" in fitted:
        lines = overview(model.fields_[0]) | _of_two_fields(model)
        del lines["variance explained"]  # a field's scores may be correlated, so that their shares do not add up
        return lines
    masked = int(np.isnan(model.mean_).sum())
    passes = f"{model.n_passes_} {'pass' if model.n_passes_ == 1 else 'passes'}"
    iterations = f"{model.n_iter_} {'iteration' if model.n_iter_ == 1 else 'iterations'}"
    samples = "effective samples" if "weight_scale_" in fitted else "samples"
    lines = {
        "data": f"{round(model.n_samples_, 1):,} {samples}, {model.n_features_in_:,} features",
        **preparation(fitted),
        "components": f"{model.n_components_}",
        "solver": f"{model.solver_}: {passes}, {iterations}, {'converged' if model.converged_ else 'NOT converged'}",
    }
    if "update_" in fitted and fitted["update_"]["record"].get("approximate"):
        lines["solver"] = "approximate, from the leading directions that update keeps"
    if masked:
        lines["data"] += f" ({masked:,} masked)"
    if model.is_rotated:
        lines["components"] += f", {model.rotation_} rotation"
        lines["components"] += "" if fitted.get("rotation_normalized_", True) else " without Kaiser's normalisation"
    if "weights_" in fitted:
        lines["cluster weights"] = ", ".join(f"{weight:.3f}" for weight in model.weights_)
    if "explained_variance_ratio_" in fitted:
        lines["variance explained"] = f"{model.explained_variance_ratio_.sum():.1%}"
    if "log_likelihood_" in fitted:
        lines["log-likelihood"] = f"{model.log_likelihood_:.6g} a row"
    if np.isfinite(fitted.get("chi_square_", np.nan)):
        lines["chi-square"] = f"{model.chi_square_:.3f} on {model.dof_} degrees of freedom, p = {model.p_value_:.3g}"
        lines["chi-square"] += ", with Bartlett's correction"
    return lines


def _of_two_fields(model: Any) -> dict[str, str]:
    """The lines of an overview that differ from those of one field."""
    widths = []
    for name, field in zip(FIELD_NAMES, model.fields_, strict=True):
        masked = int(np.isnan(field.mean_).sum())
        widths.append(f"{field.n_features_in_:,} features of {name}" + (f" ({masked:,} masked)" if masked else ""))
    lines = {"data": f"{model.n_samples_:,} samples; {', '.join(widths)}"}
    if not model.is_whitened:
        return lines | {"squared covariance": f"{model.squared_covariance_fraction_.sum():.1%}"}
    return lines | {"whitened": f"{model.n_pcs_[0]:,} principal components of X, {model.n_pcs_[1]:,} of Y"}


def preparation(fitted: dict[str, Any]) -> dict[str, str]:
    """The "period" of the training rows and what was "removed" from them beyond the mean, where there is either."""
    lines = {}
    if period := fitted.get("period_"):
        lines["period"] = " to ".join(time.replace("T", " ") for time in period)
    if anomalies := fitted.get("anomalies_"):
        lines["removed"] = " and ".join(_removed(anomalies["climatology"], anomalies["degree"]))
    return lines


def _removed(climatology: str | None, degree: int) -> list[str]:
    cycle = CYCLES.get(str(climatology), f"the mean of each {climatology}")
    trend = "a linear trend" if degree == 1 else f"a trend of degree {degree}"
    return [text for text, removed in ((cycle, climatology), (trend, degree)) if removed]


def strongest_features(strength: Array, all_to: int, otherwise: int) -> Array:
    """The columns of all unmasked features if there are at most `all_to`, or else of the `otherwise` strongest."""
    columns = np.flatnonzero(~np.isnan(strength))
    if len(strength) <= all_to:
        return columns
    return np.sort(columns[np.argsort(-strength[columns], kind="stable")[:otherwise]])


def strongest_loadings(model: Any, all_to: int, otherwise: int) -> pd.DataFrame:
    """The standardised loadings of the `strongest_features`, with any other values that the model lists for each."""
    loadings = model.standardized_loadings().T
    columns = strongest_features(np.abs(loadings).max(axis=1), all_to, otherwise)
    table = pd.DataFrame(loadings[columns], model.layout_.feature_index(columns))
    uniqueness = model.fitted_attributes().get("uniqueness_")
    return table if uniqueness is None else table.assign(uniqueness=uniqueness[columns])
