"""The table of fitted arrays, from which saving, aligning, `to_dataset`, `info` and the report all work."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout

FEATURE = ("feature",)
COMPONENT = ("component",)
COMPONENT_PAIRS = ("component", "other_component")
RANGES = ("valid_range", "valid_min", "valid_max", "actual_range")  # true of the data, but not of a pattern


@dataclass(frozen=True)
class Quantity:
    """One fitted array.

    Attributes
    ----------
    dims : its dimensions; a mixture's array may have "cluster" before them
    title : what to call it in a table
    signed : whether its values for a component change sign when that component does
    style : for a value of each component, the format in which `info` and the report list it; None to leave it out
    input_units : whether it is in the input's units, and so keeps the input's attributes
    exported : whether `to_dataset` gives it
    """

    dims: tuple[str, ...]
    title: str
    signed: bool = False
    style: str | None = None
    input_units: bool = False
    exported: bool = True

    def dims_of(self, values: Array) -> tuple[str, ...]:
        """The dimensions of one model's values."""
        return ("cluster",) * (values.ndim - len(self.dims)) + self.dims


QUANTITIES = {
    "mean_": Quantity(FEATURE, "mean", input_units=True),
    "means_": Quantity(FEATURE, "cluster mean", input_units=True),
    "climatology_": Quantity(("group", "feature"), "climatology", input_units=True),
    "trend_": Quantity(("power", "feature"), "trend"),
    "scale_": Quantity(FEATURE, "scale"),
    "feature_weights_": Quantity(FEATURE, "feature weight"),
    "feature_variance_": Quantity(FEATURE, "feature variance"),
    "noise_variance_": Quantity(FEATURE, "noise variance"),
    "uniqueness_": Quantity(FEATURE, "uniqueness"),
    "heywood_": Quantity(FEATURE, "Heywood case"),
    "n_observed_": Quantity(FEATURE, "observations"),
    # These two stay in the basis of the fit, which no rotation changes: filled values do not depend on it.
    "loading_mean_": Quantity(("fitted_component", "feature"), "posterior mean", exported=False),
    "loading_covariance_": Quantity(("pair", "feature"), "posterior covariance, packed", exported=False),
    "components_": Quantity(("component", "feature"), "component", signed=True),
    "mixing_": Quantity(("feature", "component"), "mixing", signed=True),
    "explained_variance_": Quantity(COMPONENT, "variance", style=".5g"),
    "explained_variance_ratio_": Quantity(COMPONENT, "share of the variance"),
    "singular_values_": Quantity(COMPONENT, "singular value"),
    "squared_covariance_fraction_": Quantity(COMPONENT, "share of the squared covariance"),
    "correlations_": Quantity(COMPONENT, "correlation of the two fields' scores"),
    "homogeneous_": Quantity(("component", "feature"), "correlation with the field's own scores", signed=True),
    "heterogeneous_": Quantity(("component", "feature"), "correlation with the other field's scores", signed=True),
    "eigenvalue_errors_": Quantity(COMPONENT, "North's error"),
    "kurtosis_": Quantity(COMPONENT, "excess kurtosis", style=".2f"),
    "stability_": Quantity(COMPONENT, "stability", style=".3f"),
    "congruence_": Quantity(COMPONENT, "congruence", style=".3f"),
    "priors_": Quantity(COMPONENT, "prior", style="s"),
    "prior_mean_": Quantity(COMPONENT, "prior mean", signed=True),
    "prior_covariance_": Quantity(COMPONENT_PAIRS, "prior covariance", signed=True),
    "posterior_covariance_": Quantity(COMPONENT_PAIRS, "posterior covariance", signed=True),
    "rotation_matrix_": Quantity(("unrotated_component", "component"), "rotation", signed=True),
    "weights_": Quantity(("cluster",), "cluster weight"),
    "history_": Quantity(("iteration",), "log-likelihood"),
}


def arrays(fitted: dict[str, Any]) -> dict[str, tuple[tuple[str, ...], Array]]:
    """The fitted arrays, with their dimensions."""
    return {
        name: (QUANTITIES[name].dims_of(values), values)
        for name, values in fitted.items()
        if name in QUANTITIES and isinstance(values, np.ndarray)
    }


def facts(fitted: dict[str, Any]) -> dict[str, Any]:
    """The fitted attributes that are plain numbers, text or lists."""
    skipped = {"layout_", "summary_", *arrays(fitted)}
    return {name: value for name, value in fitted.items() if name not in skipped}


def listed_by_component(fitted: dict[str, Any]) -> dict[Quantity, Array]:
    """The arrays that get a column in a table of the components."""
    found = arrays(fitted)
    return {quantity: found[name][1] for name, quantity in QUANTITIES.items() if quantity.style and name in found}


def rearranged(fitted: dict[str, Any], order: Array, signs: Array) -> dict[str, Any]:
    """The fitted attributes with the components put in `order`, and then multiplied by `signs`."""
    changed = dict(fitted)
    for name, (dims, values) in arrays(fitted).items():
        for axis in (axis for axis, dim in enumerate(dims) if dim in COMPONENT_PAIRS):
            values = np.take(values, order, axis)
            if QUANTITIES[name].signed:
                values = values * np.expand_dims(signs, [other for other in range(len(dims)) if other != axis])
        changed[name] = values
    return changed


def label_components(layout: Layout, values: Array, keep_attrs: bool) -> Any:
    """Patterns (L, D) or (K, L, D) on the input's grid."""
    dims = ("cluster", "component")[3 - values.ndim :]
    coords = {dim: np.arange(size) for dim, size in zip(dims, values.shape, strict=False)}
    fields = tuple(
        replace(field, attrs={key: value for key, value in field.attrs.items() if key not in RANGES})
        for field in layout.fields
    )
    return replace(layout, fields=fields).avoiding(dims).label(values.copy(), dims, coords, keep_attrs)


def to_dataset(fitted: dict[str, Any], model_name: str) -> xr.Dataset:
    """Fitted attributes as a Dataset: arrays and real numbers are its variables, and the rest its attributes."""
    found = {name: array for name, array in arrays(fitted).items() if QUANTITIES[name].exported}
    own_dims = {dim for dims, _ in found.values() for dim in dims if dim != "feature"}
    layout = fitted["layout_"].avoiding({*own_dims, *(name.rstrip("_") for name in (*found, *facts(fitted)))})
    variables: dict[str, Any] = {}
    for name, (dims, values) in found.items():
        variables |= _variables(layout, name, dims, values)
    attrs: dict[str, Any] = {"model": model_name}
    for name, value in facts(fitted).items():
        if isinstance(value, float) and name != "n_samples_":
            variables[name.rstrip("_")] = value
        elif isinstance(value, str | int | float):
            attrs[name.rstrip("_")] = int(value) if isinstance(value, bool) else value
    dataset = xr.Dataset(variables, attrs=attrs)
    numbered = [dim for dim in ("cluster", "component") if dim in own_dims]
    return dataset.assign_coords({dim: np.arange(dataset.sizes[dim]) for dim in numbered})


def _variables(layout: Layout, attribute: str, dims: tuple[str, ...], values: Array) -> dict[str, Any]:
    """One array as variables: one for each of a Dataset's own, such as `components_sst`, if it has features."""
    name = attribute.rstrip("_")
    if "feature" not in dims:
        return {name: (dims, values.copy())}
    others = tuple(dim for dim in dims if dim != "feature")
    features_last = np.moveaxis(values, dims.index("feature"), -1).copy()
    labelled = layout.label(features_last, others, attrs=QUANTITIES[attribute].input_units)
    if isinstance(labelled, xr.Dataset):
        return {f"{name}_{key}": item for key, item in labelled.items()}
    return {name: labelled}
