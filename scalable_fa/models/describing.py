"""A fitted model's quantities, by name and dimension."""

from __future__ import annotations

import html
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout

# Every array attribute and its dimensions. A mixture's have "cluster" in front.
DIMENSIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("mean_", "scale_", "feature_weights_", "feature_variance_"), ("feature",)),
    **dict.fromkeys(("noise_variance_", "uniqueness_", "heywood_", "means_"), ("feature",)),
    **dict.fromkeys(("explained_variance_", "explained_variance_ratio_", "singular_values_"), ("component",)),
    **dict.fromkeys(("prior_mean_", "priors_", "kurtosis_", "stability_", "congruence_"), ("component",)),
    **dict.fromkeys(("prior_covariance_", "posterior_covariance_"), ("component", "other_component")),
    "components_": ("component", "feature"),
    "mixing_": ("feature", "component"),
    "rotation_matrix_": ("unrotated_component", "component"),
    "weights_": ("cluster",),
    "history_": ("iteration",),
}
RANGES = ("valid_range", "valid_min", "valid_max", "actual_range")  # true of the data, but not of a pattern


def quantities(model: Any) -> dict[str, tuple[tuple[str, ...], Array]]:
    """The fitted arrays, with their dimensions."""
    arrays = {
        name: value for name, value in vars(model).items() if name in DIMENSIONS and isinstance(value, np.ndarray)
    }
    return {
        name: (("cluster",) * (value.ndim - len(DIMENSIONS[name])) + DIMENSIONS[name], value)
        for name, value in arrays.items()
    }


def facts(model: Any) -> dict[str, Any]:
    """The fitted attributes that are not arrays."""
    skipped = {"layout_", "summary_", *quantities(model)}
    return {name: value for name, value in vars(model).items() if name.endswith("_") and name not in skipped}


def label_components(layout: Layout, values: Array, keep_attrs: bool) -> Any:
    dims = ("cluster", "component")[3 - values.ndim :]
    coords = {dim: np.arange(size) for dim, size in zip(dims, values.shape, strict=False)}
    fields = tuple(
        replace(field, attrs={key: value for key, value in field.attrs.items() if key not in RANGES})
        for field in layout.fields
    )
    return replace(layout, fields=fields).avoiding(dims).label(values.copy(), dims, coords, keep_attrs)


def to_dataset(model: Any) -> xr.Dataset:
    """Quantities over a Dataset's features get one variable for each of its own, such as `components_sst`."""
    variables: dict[str, Any] = {}
    arrays = quantities(model)
    ours = {dim for dims, _ in arrays.values() for dim in dims if dim != "feature"}
    layout = model.layout_.avoiding(
        {*ours, "eigenvalue_errors", *(key.rstrip("_") for key in (*arrays, *facts(model)))}
    )
    for attribute, (dims, values) in arrays.items():
        name = attribute.rstrip("_")
        if "feature" not in dims:
            variables[name] = (dims, values.copy())
            continue
        others = tuple(dim for dim in dims if dim != "feature")
        labelled = layout.label(
            np.moveaxis(values, dims.index("feature"), -1).copy(), others, attrs=name in ("mean", "means")
        )
        variables |= (
            {f"{name}_{key}": item for key, item in labelled.items()}
            if isinstance(labelled, xr.Dataset)
            else {name: labelled}
        )
    if hasattr(model, "eigenvalue_errors"):
        variables["eigenvalue_errors"] = ("component", model.eigenvalue_errors())
    known = {name.rstrip("_"): value for name, value in facts(model).items()}
    variables |= {name: value for name, value in known.items() if isinstance(value, float) and name != "n_samples"}
    attrs = {
        name: int(value) if isinstance(value, bool) else value for name, value in known.items() if name not in variables
    }
    attrs = {name: value for name, value in attrs.items() if isinstance(value, str | int | float)}
    dataset = xr.Dataset(variables, attrs={"model": type(model).__name__, **attrs})
    return dataset.assign_coords(
        {dim: np.arange(dataset.sizes[dim]) for dim in ("cluster", "component") if dim in ours}
    )


def strongest_loadings(model: Any, all_to: int, otherwise: int) -> pd.DataFrame:
    """`loadings()`, with FA's uniqueness: of every feature if there are at most `all_to`, else of the strongest few."""
    loadings = model._standardised_loadings().T
    columns = np.flatnonzero(~np.isnan(loadings[:, 0]))
    if len(loadings) > all_to:
        columns = np.sort(columns[np.argsort(-np.abs(loadings[columns]).max(axis=1), kind="stable")[:otherwise]])
    table = pd.DataFrame(loadings[columns], model.layout_.feature_index(columns))
    return table.assign(uniqueness=model.uniqueness_[columns]) if hasattr(model, "uniqueness_") else table


def overview(model: Any) -> dict[str, str]:
    """The few lines that say what a fit is."""
    masked = int(np.isnan(model.mean_).sum())
    passes = f"{model.n_passes_} pass" + "es" * (model.n_passes_ != 1)
    iterations = f"{model.n_iter_} iteration" + "s" * (model.n_iter_ != 1)
    lines = {
        "data": f"{model.n_samples_:,} samples, {model.n_features_in_:,} features"
        + (f" ({masked:,} masked)" if masked else ""),
        "components": f"{model.n_components_}"
        + (f", {model.rotation_} rotation" if hasattr(model, "rotation_") else ""),
        "solver": f"{model.solver_}: {passes}, {iterations}, " + ("converged" if model.converged_ else "NOT converged"),
    }
    if hasattr(model, "weights_"):
        lines["cluster weights"] = ", ".join(f"{weight:.3f}" for weight in model.weights_)
    if hasattr(model, "explained_variance_ratio_"):
        lines["variance explained"] = f"{model.explained_variance_ratio_.sum():.1%}"
    if hasattr(model, "log_likelihood_"):
        lines["log-likelihood"] = f"{model.log_likelihood_:.6g} a row"
    if np.isfinite(getattr(model, "chi_square_", np.nan)):
        lines["chi-square"] = f"{model.chi_square_:.3f} on {model.dof_} degrees of freedom, p = {model.p_value_:.3g}"
    return lines


def as_html(model: Any) -> str:
    lines = [*overview(model).items(), *(("warning", text) for text in model.warnings_)]
    cell = 'style="text-align:left"'
    rows = "".join(f"<tr><th {cell}>{name}</th><td {cell}>{html.escape(text)}</td></tr>" for name, text in lines)
    return f"<table><caption {cell}><b>{type(model).__name__}</b></caption>{rows}</table>"
