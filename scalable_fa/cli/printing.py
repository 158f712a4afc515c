"""A fitted model as text for a terminal, or as JSON."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.data import grids
from scalable_fa.data.layout import Layout
from scalable_fa.data.output.storable import plain
from scalable_fa.models.decomposition import Decomposition
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.linear import Linear
from scalable_fa.models.overview import overview, strongest_loadings
from scalable_fa.models.paired import SHARED, Paired
from scalable_fa.models.paired_results import by_mode
from scalable_fa.models.quantities import arrays, facts, listed_by_component

TABLE_FEATURES = 100  # beyond this, only the features with the largest loadings are listed
JSON_VALUES = 10_000


def overview_lines(model: Any) -> list[str]:
    return [type(model).__name__, *(f"  {name:<19}{text}" for name, text in overview(model).items())]


def as_text(model: Any, cutoff: float) -> str:
    sections = ["\n".join(overview_lines(model))]
    if isinstance(model, Linear) and not _is_grid(model.layout_):
        sections.append(_loadings(model, cutoff))
    if isinstance(model, Decomposition):
        sections.append(_variances(model) if _is_grid(model.layout_) else _components(model))
    if isinstance(model, Paired):
        sections.append(by_mode(model).rename_axis(columns="mode").to_string())
    covariance = model.fitted_attributes().get("prior_covariance_", np.eye(1))
    if not np.allclose(covariance, np.eye(len(covariance))):
        title = "Factor correlations" if np.allclose(covariance.diagonal(), 1) else "Factor covariance"
        sections.append(f"{title}\n{pd.DataFrame(covariance).to_string(float_format='{:.3f}'.format)}")
    text = "\n\n".join([*sections, *(f"Warning: {text}" for text in model.warnings_)])
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)  # names are only text


def _is_grid(layout: Layout) -> bool:
    """Whether the features are cells, whose loadings mean little one by one, and not a list of named things."""
    along_map = any(item.ndim and grids.role_of(dim, item) for dim, item in layout.coords.items() if dim in item.dims)
    return any(len(field.dims) > 1 for field in layout.fields) or (along_map and layout.width > TABLE_FEATURES)


def _variances(model: Any) -> str:
    ratio = model.explained_variance_ratio_
    listed = listed_by_component(model.fitted_attributes())
    columns = {"Variance": model.explained_variance_} if "explained_variance_" in model.fitted_attributes() else {}
    if isinstance(model, FactorAnalysis):
        columns["SS loadings"] = np.nansum(model.standardized_loadings() ** 2, axis=1)
    columns |= {quantity.title.capitalize(): values for quantity, values in listed.items()}
    table = pd.DataFrame(columns, range(len(ratio))).map(lambda item: item if isinstance(item, str) else f"{item:.6g}")
    table["Share"] = [f"{share:.1%}" for share in ratio]
    table["Cumulative"] = [f"{share:.1%}" for share in ratio.cumsum()]
    return table.rename_axis(columns="Component").to_string()


def _loadings(model: Any, cutoff: float) -> str:
    loadings = strongest_loadings(model, TABLE_FEATURES, 20)
    table = loadings.map(lambda value: f"{value:.3f}" if abs(value) >= cutoff else "")
    if "uniqueness" in loadings:
        table["uniqueness"] = loadings["uniqueness"].map("{:.3f}".format)
    some = "" if model.n_features_in_ <= TABLE_FEATURES else f", of the {len(table)} strongest features"
    text = table.rename_axis(index=None, columns=None).to_string()
    return f"Loadings (standardised, blank under {cutoff:g}{some})\n{text}"


def _components(model: Any) -> str:
    ratio = model.explained_variance_ratio_
    rows = {}
    if isinstance(model, FactorAnalysis):
        rows["SS loadings"] = (model.loadings() ** 2).sum().to_numpy()
    for quantity, values in listed_by_component(model.fitted_attributes()).items():
        rows[quantity.title.capitalize()] = values
    rows |= {"Proportion Var": ratio, "Cumulative Var": ratio.cumsum()}
    table = pd.DataFrame(rows).map(
        lambda value: value if isinstance(value, str) else f"{value:.3f}" if 1e-3 < abs(value) < 1e5 else f"{value:.3g}"
    )
    return (table.T if len(table) <= 8 else table).to_string()


def as_json(model: Any) -> str:
    without_nan = json.loads(json.dumps(plain(_described(model))), parse_constant=lambda _: None)
    return json.dumps(without_nan, indent=2)


def _described(model: Any) -> dict[str, Any]:
    """A model's parameters, facts and small arrays. What belongs to one of two fields is listed under `fields`."""
    attributes = model.fitted_attributes()
    if isinstance(model, Paired):
        attributes = {name: attributes[name] for name in SHARED} | {"fields_": list(map(_described, model.fields_))}
    small = {name: values for name, (_, values) in arrays(attributes).items() if values.size <= JSON_VALUES}
    parameters = {
        name: value for name, value in model.get_params().items() if name != "feature_weights" or _is_name(value)
    }
    fitted = {name.rstrip("_"): value for name, value in (facts(attributes) | small).items()}
    return {"model": type(model).__name__, "parameters": parameters, "n_features": model.n_features_in_, **fitted}


def _is_name(weights: Any) -> bool:
    return all(isinstance(item, str | None) for item in (weights if isinstance(weights, tuple) else [weights]))
