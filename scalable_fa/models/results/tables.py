"""The tables of a fitted model that `summary`, `info` and the report share."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.cf import grids
from scalable_fa.data.layout import Layout
from scalable_fa.models.results.quantities import preparation
from scalable_fa.models.results.text_table import SummaryText, TextTable, formatted

TABLE_FEATURES = 100  # beyond this, only the features with the largest loadings are listed
STRONGEST = 20


def summary_text(model: Any, tables: list[TextTable], cutoff: float) -> SummaryText:
    """A model's key facts, then some tables, and then its warnings."""
    return SummaryText.of([key_facts_table(model), *tables], model.warnings_, cutoff)


def key_facts_table(model: Any) -> TextTable:
    """The few lines that say what a fit is."""
    return TextTable.of_lines(type(model).__name__, model._key_facts())


def is_grid(layout: Layout) -> bool:
    """Whether the features are cells, whose loadings mean little one by one, and not a list of named things."""
    along_map = any(item.ndim and grids.role_of(dim, item) for dim, item in layout.coords.items() if dim in item.dims)
    return any(len(field.dims) > 1 for field in layout.fields) or (along_map and layout.width > TABLE_FEATURES)


def loadings_table(
    model: Any, all_to: int = TABLE_FEATURES, otherwise: int = STRONGEST, errors: xr.Dataset | None = None
) -> TextTable:
    """The standardised loadings, with any standard `errors`, and each feature's communality.

    Features are sorted by the component on which they load most, and then by that loading.
    """
    table = strongest_loadings(model, all_to, otherwise)
    count = model.n_components_
    loadings = table.iloc[:, :count].to_numpy()
    table.insert(count, "communality", ((loadings @ model.factor_correlation_) * loadings).sum(axis=1))
    cells = table.map(lambda value: value if isinstance(value, str) else f"{value:z.3f}").rename_axis(
        index=None, columns=None
    )
    if errors is not None:
        cells.iloc[:, :count] += errors.loadings.to_pandas().loc[table.index].map(" ({:.3f})".format).to_numpy()
    order = np.lexsort((-np.abs(loadings).max(axis=1), np.abs(loadings).argmax(axis=1)))
    title = "Loadings (standardised"
    if errors is not None:
        title += ", with robust standard errors" if errors.method == "sandwich" else ", with standard errors"
    title += ")" if model.n_features_in_ <= all_to else f", of the {len(table)} strongest features)"
    return TextTable(title, cells.iloc[order], loadings[order])


def correlation_tables(model: Any, errors: xr.Dataset | None = None) -> list[TextTable]:
    """The components' correlations if they have any, and their covariance if a new prior changed their variances."""
    found = []
    if not np.allclose(model.factor_correlation_, np.eye(model.n_components_)):
        cells = pd.DataFrame(model.factor_correlation_).map("{:z.3f}".format)
        if errors is not None:
            cells += pd.DataFrame(errors.factor_correlation.values).map(lambda size: f" ({size:.3f})" if size else "")
        found.append(TextTable("Factor correlations", cells))
    covariance = model._fitted_attributes().get("prior_covariance_", np.eye(1))
    if not np.allclose(covariance.diagonal(), 1):
        found.append(TextTable("Factor covariance", pd.DataFrame(covariance).map("{:z.3f}".format)))
    return found


def components_table(model: Any) -> TextTable:
    """What is known of each component. For named features it is laid out as in R, to stand under the loadings."""
    if is_grid(model.layout_):
        return variance_table(model)
    ratio = model.explained_variance_ratio_
    columns = model._component_columns() | {"Proportion Var": ratio, "Cumulative Var": ratio.cumsum()}
    table = pd.DataFrame(columns).map(_short)
    return TextTable("Components", table.T if len(table) <= 8 else table)


def variance_table(model: Any) -> TextTable:
    """A row for each component, which ends with its share of the variance in per cent."""
    ratio = model.explained_variance_ratio_
    columns = {title: formatted(values, ".6g") for title, values in model._component_columns().items()}
    columns |= {"Share": formatted(ratio, ".2%"), "Cumulative": formatted(ratio.cumsum(), ".2%")}
    return TextTable("Components", pd.DataFrame(columns).rename_axis(columns="Component"))


def _short(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:.3f}" if 1e-3 < abs(value) < 1e5 else f"{value:.3g}"


def fit_table(assessment: Any) -> TextTable:
    """A factor analysis's indices of fit and the adequacy of its data, from its `Assessment`; or why there are none."""
    if isinstance(assessment, str):
        return TextTable.of_lines("Fit", {"indices": f"none. {assessment}"})
    try:
        fit = assessment.indices()
        adequacy = assessment.adequacy()
    except ValueError as error:
        return fit_table(str(error))
    if np.isnan(fit.chi_square):
        return TextTable.of_lines("Fit", {"test": f"none. {assessment.untested}", **_descriptive(fit, adequacy)})
    scaled = "chi_square_scaled" in fit
    rmsea, lower, upper = (fit[("rmsea_robust" if scaled else "rmsea") + end] for end in ("", "_lower", "_upper"))
    plain_test = _test(fit.chi_square, fit.dof, np.nan if scaled else fit.p_value)
    lines = {"chi-square": f"{plain_test}, without Bartlett's correction"}
    if scaled:
        lines["scaled chi-square"] = _test(fit.chi_square_scaled, fit.dof, fit.p_value)
    if assessment.untested:
        lines["p-value"] = f"none. {assessment.untested}"
    elif not scaled and fit.dof:
        lines["assumes"] = "normal features"
    interval = "" if np.isnan(lower) else f", 90% interval {lower:.4f} to {upper:.4f}"
    lines |= {
        "robust RMSEA" if scaled else "RMSEA": f"{rmsea:.4f}{interval}",
        "CFI": f"{fit.cfi:.3f}",
        "TLI": f"{fit.tli:.3f}",
        **_descriptive(fit, adequacy),
        "sphericity": _test(adequacy.chi_square, adequacy.dof, np.nan if assessment.correction else adequacy.p_value),
    }
    return TextTable.of_lines("Fit", {name: text for name, text in lines.items() if not text.startswith("nan")})


def _descriptive(fit: pd.Series, adequacy: Any) -> dict[str, str]:
    """The lines on fit that rest on no distribution."""
    kmo = f"{adequacy.kmo:.3f}, least for one feature {np.min(adequacy.kmo_per_feature):.3f}"
    return {"SRMR": f"{fit.srmr:.4f}", "KMO": kmo}


def reliability_tables(assessment: Any) -> list[TextTable]:
    """Alpha and omega from a factor analysis's `Assessment`, if it has one and its features are items."""
    if isinstance(assessment, str) or is_grid(assessment.model.layout_):
        return []
    cells = assessment.reliability().apply(formatted, style="z.3f").rename_axis(index=None)
    basis = ", of the responses behind the answers" if assessment.is_polychoric else ""
    return [TextTable(f"Reliability (standardised{basis})", cells)]


def _test(chi_square: float, dof: float, p_value: float) -> str:
    chance = "" if np.isnan(p_value) else ", p < 0.001" if p_value < 0.001 else f", p = {p_value:.3f}"
    return f"{chi_square:.3f} on {dof:.0f} degrees of freedom{chance}"


def common_facts(model: Any) -> dict[str, str]:
    """The lines that every model of one field has: its data, components and solver."""
    fitted = model._fitted_attributes()
    masked = int(np.isnan(model.mean_).sum())
    passes = f"{model.n_passes_} {'pass' if model.n_passes_ == 1 else 'passes'}"
    iterations = f"{model.n_iter_} {'iteration' if model.n_iter_ == 1 else 'iterations'}"
    samples = "effective samples" if "weight_scale_" in fitted else "samples"
    lines = {
        "data": f"{round(model.n_samples_, 1):,} {samples}, {model.n_features_in_:,} features",
        **({"preprocess": ", ".join(steps)} if (steps := model.layout_.preprocess) else {}),
        **preparation(fitted),
        "components": f"{model.n_components_}",
        "solver": f"{model.solver_}: {passes}, {iterations}, {'converged' if model.converged_ else 'NOT converged'}",
    }
    if "update_" in fitted and fitted["update_"]["record"].get("approximate"):
        lines["solver"] = "approximate, as its update kept only the leading directions, or filled gaps"
    if masked:
        lines["data"] += f" ({masked:,} masked)"
    if model.is_rotated:
        lines["components"] += f", {model.rotation_} rotation"
        lines["components"] += "" if fitted.get("rotation_normalized_", True) else " without Kaiser's normalisation"
    return lines


def strongest_features(strength: Array, all_to: int, otherwise: int) -> Array:
    """The columns of all unmasked features if there are at most `all_to`, or else of the `otherwise` strongest."""
    columns = np.flatnonzero(~np.isnan(strength))
    if len(strength) <= all_to:
        return columns
    return np.sort(columns[np.argsort(-strength[columns], kind="stable")[:otherwise]])


def strongest_loadings(model: Any, all_to: int, otherwise: int) -> pd.DataFrame:
    """The standardised loadings of the `strongest_features`, with any other values that the model lists for each."""
    loadings = model._standardized_loadings().T
    columns = strongest_features(np.abs(loadings).max(axis=1), all_to, otherwise)
    table = pd.DataFrame(loadings[columns], model.layout_.feature_index(columns))
    return table.assign(**{title: values[columns] for title, values in model._feature_columns().items()})
