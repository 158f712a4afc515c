"""What came out of a fit, as tables."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.features import safe_divide
from scalable_fa.algebra.types import Array
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.linear import Linear
from scalable_fa.models.mixins.likelihood import Generative
from scalable_fa.models.mixture import MixtureOfFactorAnalyzers
from scalable_fa.models.results.description import SALIENT
from scalable_fa.models.results.quantities import listed_by_component
from scalable_fa.models.results.sheets import loadings_sheet
from scalable_fa.plot.errors import north_errors
from scalable_fa.plot.text import shorten
from scalable_fa.reporting.tables import LONGEST, MOST_COLUMNS, MOST_ROWS, Table, first_of, formatted

STRONGEST = 15  # features listed when there are too many to list all


def components(model: Any, n_effective: Array | None = None) -> list[Table]:
    if isinstance(model, MixtureOfFactorAnalyzers):
        return [_clusters(model)]
    return [_shares(model, n_effective), *_correlations(model)]


def _shares(model: Any, n_effective: Array | None) -> Table:
    shares = model.explained_variance_ratio_
    noun = model.component_noun
    columns = {noun: [str(number) for number in range(len(shares))], "share": formatted(shares, ".2%")}
    if (errors := north_errors(model, n_effective)) is not None:
        columns["North's error"] = formatted(errors, ".2%")
    if n_effective is not None:
        columns["independent samples"] = formatted(n_effective, ",.0f")
    columns["cumulative"] = formatted(np.cumsum(shares), ".2%")
    for quantity, values in listed_by_component(model.fitted_attributes()).items():
        columns[quantity.title] = list(values) if values.dtype == object else formatted(values, str(quantity.style))
    whole = "the standardised features' variance" if isinstance(model, FactorAnalysis) else "the total variance"
    caption = f"Each {noun}'s share of {whole}." + first_of(MOST_ROWS, len(shares), f"{noun}s")
    return Table.of_columns(caption, {name: cells[:MOST_ROWS] for name, cells in columns.items()})


def _correlations(model: Any) -> list[Table]:
    """The correlations between components, after an oblique rotation or a change of prior."""
    covariance = model.fitted_attributes().get("prior_covariance_", np.eye(1))[:MOST_COLUMNS, :MOST_COLUMNS]
    matrix = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    if np.allclose(matrix, np.eye(len(matrix)), atol=1e-6):
        return []
    numbers = [str(number) for number in range(len(matrix))]
    columns = {number: formatted(row, "z.2f") for number, row in zip(numbers, matrix, strict=True)}
    caption = "Correlations between the components." + first_of(len(matrix), model.n_components_, "components")
    return [Table.of_columns(caption, {"component": numbers, **columns})]


def _clusters(model: Any) -> Table:
    weights = model.weights_[:MOST_ROWS]
    signal = np.array([np.nansum(loadings**2) for loadings in model.components_[:MOST_ROWS]])
    noise = np.nansum(model.noise_variance_[:MOST_ROWS], axis=1)
    columns = {
        "cluster": [str(number) for number in range(len(weights))],
        "weight": formatted(weights, ".2%"),
        "rows": formatted(weights * model.n_samples_, ",.0f"),
        "variance": formatted(signal + noise, ".4g"),
        "in its plane": formatted(signal / (signal + noise), ".1%"),
    }
    caption = "Each cluster's size, its total variance, and the share of that which its factors explain."
    return Table.of_columns(caption + first_of(len(weights), len(model.weights_), "clusters"), columns)


def features(model: Any) -> list[Table]:
    """Numbers for named features. A grid's cells are better read from its maps."""
    if any(sum(size > 1 for size in field.shape) > 1 for field in model.layout_.fields):
        return []
    if isinstance(model, Linear):
        return [_loadings(model)]
    return [_means(model) if isinstance(model, MixtureOfFactorAnalyzers) else _mixing(model)]


def _loadings(model: Any) -> Table:
    sheet = loadings_sheet(model, MOST_ROWS, STRONGEST)
    assert sheet.sizes is not None
    hidden = list(range(MOST_COLUMNS, model.n_components_))
    sheet = replace(sheet, cells=sheet.cells.drop(columns=hidden), sizes=sheet.sizes.drop(columns=hidden))
    caption = f"Standardised loadings, in bold from {SALIENT}. Features are sorted by the component they load on most."
    caption += first_of(MOST_COLUMNS, model.n_components_, "components") + _only(model, len(sheet.cells))
    return Table.of_sheet(caption, sheet, "feature")


def _only(model: Any, listed: int) -> str:
    count = np.isfinite(model.mean_).sum()
    return f" Only the {listed} of {count:,} features that stand out most are listed." if listed < count else ""


def _mixing(model: Any) -> Table:
    values = model.unit_loadings()[1][:MOST_COLUMNS]
    chosen = _strongest(np.abs(values).max(axis=0))
    names, caption = model.layout_.feature_index(chosen), "Each feature's correlation with each source."
    return _by_feature(model, caption, names, values[:, chosen], "z.2f", "sources")


def _means(model: Any) -> Table:
    spread = np.ptp(model.means_, axis=0) * model.feature_weights_ / model.scale_
    chosen = _strongest(safe_divide(spread, np.sqrt(model.feature_variance_)))
    names, caption = model.layout_.feature_index(chosen), "Each cluster's mean, in the input's units."
    caption += "" if model.anomalies_ is None else " They are anomalies."
    return _by_feature(model, caption, names, model.means_[:MOST_COLUMNS, chosen], ".5g", "clusters")


def _strongest(strength: Array) -> Array:
    known = np.flatnonzero(~np.isnan(strength))
    if len(strength) <= MOST_ROWS:
        return known
    return np.sort(known[np.argsort(-strength[known], kind="stable")[:STRONGEST]])


def _by_feature(model: Any, caption: str, names: Any, values: Array, style: str, things: str) -> Table:
    caption += first_of(len(values), len(model.components_), things)
    caption += _only(model, len(names))
    columns = {str(number): formatted(row, style) for number, row in enumerate(values)}
    return Table.of_columns(caption, {"feature": [shorten(name, 80) for name in names], **columns})


def diagnostics(model: Any) -> Table:
    lines = {
        "solver": model.solver_,
        "converged": "yes" if model.converged_ else "NO",
        "iterations": f"{model.n_iter_:,}",
        "passes over the data": f"{model.n_passes_:,}",
    }
    if constant := int((model.feature_variance_ == 0).sum()):
        lines["constant features"] = f"{constant:,}"
    if isinstance(model.fitted_attributes().get("noise_variance_"), float):
        lines["noise variance"] = f"{model.noise_variance_:.5g}"
    if isinstance(model, Generative):
        lines |= _criteria(model)
    if isinstance(model, FactorAnalysis):
        lines |= _uniqueness(model)
    return Table.of_pairs("How the fit went.", lines)


def _criteria(model: Any) -> dict[str, str]:
    found = model.training_likelihood()
    return {
        "total log-likelihood": f"{found.total:,.2f}",
        "free parameters": f"{found.n_parameters:,}",
        "AIC": f"{found.aic:,.2f}",
        "BIC": f"{found.bic:,.2f}",
    }


def _uniqueness(model: Any) -> dict[str, str]:
    flagged = np.flatnonzero(model.heywood_)
    names = shorten(", ".join(model.layout_.name_of(column) for column in flagged[:MOST_ROWS]), LONGEST)
    least, middle, most = np.nanpercentile(model.uniqueness_, [0, 50, 100])
    return {
        "uniqueness": f"{least:.3g} to {most:.3g}, median {middle:.3g}",
        "Heywood cases": f"{len(flagged):,}: {names}" if len(flagged) else "none",
    }
