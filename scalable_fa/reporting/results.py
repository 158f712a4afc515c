"""What came out of a fit, as tables."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.moments.features import safe_divide
from scalable_fa.algebra.types import Array
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.linear import Linear
from scalable_fa.models.mixins.likelihood import Generative
from scalable_fa.models.paired.results import by_mode
from scalable_fa.models.results.tables import correlation_tables, loadings_table, strongest_features, variance_table
from scalable_fa.models.results.text_table import SALIENT, TextTable, formatted
from scalable_fa.plot.diagnostics import climbed_bound
from scalable_fa.plot.model_scores import north_errors
from scalable_fa.reporting.tables import MOST_COLUMNS, MOST_ROWS, feature_names, shortened

STRONGEST = 15  # features listed when there are too many to list all


def components(model: Any, n_effective: Array | None) -> list[TextTable]:
    """Each component's share of the variance, with North's error if it has one, and the components' correlations."""
    cells = variance_table(model).cells.rename_axis(columns=model._component_noun.capitalize())
    if (errors := north_errors(model, n_effective)) is not None:
        cells["North's error of the share"] = formatted(errors, ".2%")
    if n_effective is not None:
        cells["Independent samples"] = formatted(n_effective, ",.0f")
    whole = "the standardised features' variance" if isinstance(model, FactorAnalysis) else "the total variance"
    shares = TextTable(f"Each {model._component_noun}'s share of {whole}.", cells)
    correlations = correlation_tables(model) if isinstance(model, Linear) else []
    return [
        shortened(shares, f"{model._component_noun}s"),
        *(shortened(replace(table, title=f"{table.title}."), "rows", "columns") for table in correlations),
    ]


def clusters(model: Any) -> TextTable:
    signal = np.array([np.nansum(loadings**2) for loadings in model.components_])
    total = signal + np.nansum(model.noise_variance_, axis=1)
    columns = {
        "weight": formatted(model.weights_, ".2%"),
        "rows": formatted(model.weights_ * model.n_samples_, ",.0f"),
        "variance": formatted(total, ".4g"),
        "in its plane": formatted(signal / total, ".1%"),
    }
    caption = "Each cluster's size, its total variance, and the share of that which its factors explain."
    return shortened(TextTable(caption, pd.DataFrame(columns).rename_axis(columns="cluster")), "clusters")


def modes(model: Any) -> TextTable:
    caption = (
        "How closely each mode's two scores go together, and the share of each field's variance that its own score "
        "explains. The modes were chosen for these samples, so their correlations will be lower on new ones."
    )
    return shortened(TextTable(caption, by_mode(model).rename_axis(columns="mode")), "modes")


def loadings(model: Any) -> TextTable:
    """The standardised loadings of PCA, PPCA or FA; or the correlations with ICA's sources."""
    if isinstance(model, Linear):
        caption = (
            f"Standardised loadings, in bold from {SALIENT}. Features are sorted by the component they load on most."
        )
        return _by_feature(model, replace(loadings_table(model, MOST_ROWS, STRONGEST), title=caption), "components")
    values = model._unit_loadings()[1]
    cells = _strongest(model, values, np.abs(values[:MOST_COLUMNS]).max(axis=0), "z.2f")
    return _by_feature(model, TextTable("Each feature's correlation with each source.", cells), "sources")


def cluster_means(model: Any) -> TextTable:
    spread = np.ptp(model.means_, axis=0) * model.feature_weights_ / model.scale_
    cells = _strongest(model, model.means_, safe_divide(spread, np.sqrt(model.feature_variance_)), ".5g")
    caption = "Each cluster's mean, in the input's units." + (
        "" if model.anomalies_ is None else " They are anomalies."
    )
    return _by_feature(model, TextTable(caption, cells), "clusters")


def _strongest(model: Any, values: Array, strength: Array, style: str) -> pd.DataFrame:
    """Values (L, D) as cells, with a row for each of the features that are greatest in `strength`."""
    chosen = strongest_features(strength, MOST_ROWS, STRONGEST)
    return pd.DataFrame([formatted(row, style) for row in values.T[chosen]], model.layout_.feature_index(chosen))


def _by_feature(model: Any, table: TextTable, columns: str) -> TextTable:
    """A table with a row for some of the features, shortened, and with a title that says if others are left out."""
    table = shortened(table, "features", columns)
    listed = len(table.cells)
    count = np.isfinite(model.mean_).sum()
    only = f" Only the {listed} of {count:,} features that stand out most are listed." if listed < count else ""
    return replace(table, title=table.title + only, cells=table.cells.rename_axis(columns="feature"))


def diagnostics(model: Any, fields: dict[str, Any]) -> TextTable:
    """How the fit went. `fields` has the model of each field, by its name."""
    lines = {
        "solver": model.solver_,
        "converged": "yes" if model.converged_ else "NO",
        "iterations": f"{model.n_iter_:,}",
        "passes over the data": f"{model.n_passes_:,}",
    }
    for name, field in fields.items():
        if constant := int((field.feature_variance_ == 0).sum()):
            lines[f"constant features of {name}" if name else "constant features"] = f"{constant:,}"
    if isinstance(model._fitted_attributes().get("noise_variance_"), float):
        lines["noise variance"] = f"{model.noise_variance_:.5g}"
    if isinstance(model, Generative) and not np.isnan(model.log_likelihood_):
        found = model._training_likelihood()
        lines["total log-likelihood"] = f"{found.total:,.2f}"
        if climbed_bound(model):
            lines["log-likelihood per row, at the posterior mean"] = f"{model.log_likelihood_:.6g}"
            lines["variational bound per row"] = f"{model.history_[-1]:.6g}"
        else:
            lines["log-likelihood per row"] = f"{model.log_likelihood_:.6g}"
        lines["free parameters"] = f"{found.n_parameters:,}"
        lines["AIC"] = f"{found.aic:,.2f}"
        lines["BIC"] = f"{found.bic:,.2f}"
    if isinstance(model, FactorAnalysis):
        least, middle, most = np.nanpercentile(model.uniqueness_, [0, 50, 100])
        lines["uniqueness"] = f"{least:.3g} to {most:.3g}, median {middle:.3g}"
        lines["Heywood cases"] = feature_names(model.layout_, np.flatnonzero(model.heywood_))
    return TextTable.of_lines("How the fit went.", lines)
