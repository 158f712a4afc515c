"""The table of fitted arrays, from which saving, aligning, `to_dataset`, `info` and the report all work."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.units import raised, same_units
from scalable_fa.data.layout import Layout, description

CYCLES = {"harmonic": "three annual harmonics", "dayofyear": "the mean of each day of the year"}
FEATURE = ("feature",)
COMPONENT = ("component",)
COMPONENT_PAIRS = ("component", "other_component")


@dataclass(frozen=True)
class Quantity:
    """One fitted array.

    Attributes
    ----------
    dims : its dimensions; a mixture's array may have "cluster" before them
    title : what to call it in a table
    signed : whether its values for a component change sign when that component does
    listed : whether tables of the components give it a column
    input_units : whether it is in the input's units
    power : or else the power of the scaled features' unit that it is in; None if it has none, or `_unit_powers` tells
    exported : whether `to_dataset` gives it
    """

    dims: tuple[str, ...]
    title: str
    signed: bool = False
    listed: bool = False
    input_units: bool = False
    exported: bool = True
    power: int | None = None

    def dims_of(self, values: Array) -> tuple[str, ...]:
        """The dimensions of one model's values."""
        return ("cluster",) * (values.ndim - len(self.dims)) + self.dims


QUANTITIES = {
    "mean_": Quantity(FEATURE, "mean", input_units=True),
    "means_": Quantity(FEATURE, "cluster mean", input_units=True),
    "climatology_": Quantity(("group", "feature"), "climatology", input_units=True),
    "trend_": Quantity(("power", "feature"), "trend"),
    "scale_": Quantity(FEATURE, "scale"),
    "feature_weights_": Quantity(FEATURE, "feature weight", power=0),
    "feature_variance_": Quantity(FEATURE, "feature variance", power=2),
    "noise_variance_": Quantity(FEATURE, "noise variance", power=2),
    "uniqueness_": Quantity(FEATURE, "uniqueness", power=0),
    "heywood_": Quantity(FEATURE, "Heywood case"),
    "feature_range_": Quantity(("end", "feature"), "range", exported=False),
    "categories_": Quantity(("feature", "category"), "code of the answer", input_units=True),
    "thresholds_": Quantity(("feature", "threshold"), "threshold of the response", power=0),
    "polychoric_": Quantity(("feature", "other_feature"), "polychoric correlation", exported=False),
    "levelled_eigenvalues_": Quantity(("eigenvalue",), "eigenvalue for parallel analysis", exported=False),
    "n_observed_": Quantity(FEATURE, "observations", power=0),
    # These stay in the basis of the fit, which no rotation changes: filled values do not depend on it.
    "loading_mean_": Quantity(("fitted_component", "feature"), "posterior mean", exported=False),
    "loading_covariance_": Quantity(("pair", "feature"), "posterior covariance, packed", exported=False),
    "partial_autocorrelation_": Quantity(
        ("transition_lag", "fitted_component", "other_fitted"), "dynamics", exported=False
    ),
    "baseline_variance_": Quantity(("baseline_level", "feature"), "variance of the baseline", exported=False),
    "baseline_error_": Quantity(
        ("baseline_shape", "baseline_term", "feature"), "error of the baseline", exported=False
    ),
    # These two are only stored: a model holds them as what it learnt from held-out rows.
    "feature_calibration_": Quantity(("calibrated", "feature"), "calibration", exported=False),
    "weightless_regression_": Quantity(("regression_term", "feature"), "regression of a pole", exported=False),
    "components_": Quantity(("component", "feature"), "component", signed=True),
    "mixing_": Quantity(("feature", "component"), "mixing", signed=True, power=1),
    "explained_variance_": Quantity(COMPONENT, "variance", listed=True, power=2),
    "explained_variance_ratio_": Quantity(COMPONENT, "share of the variance", power=0),
    "singular_values_": Quantity(COMPONENT, "singular value"),
    "squared_covariance_fraction_": Quantity(COMPONENT, "share of the squared covariance", power=0),
    "correlations_": Quantity(COMPONENT, "correlation of the two fields' scores", power=0),
    "homogeneous_": Quantity(("component", "feature"), "correlation with the field's own scores", signed=True, power=0),
    "heterogeneous_": Quantity(
        ("component", "feature"), "correlation with the other field's scores", signed=True, power=0
    ),
    "eigenvalue_errors_": Quantity(COMPONENT, "North's error", power=2),
    "skewness_": Quantity(COMPONENT, "skewness", signed=True, listed=True, power=0),
    "component_n_effective_": Quantity(COMPONENT, "independent samples", exported=False),
    "kurtosis_": Quantity(COMPONENT, "excess kurtosis", listed=True, power=0),
    "stability_": Quantity(COMPONENT, "stability", listed=True, power=0),
    "congruence_": Quantity(COMPONENT, "congruence", listed=True, power=0),
    "priors_": Quantity(COMPONENT, "prior", listed=True),
    "prior_mean_": Quantity(COMPONENT, "prior mean", signed=True, power=0),
    "prior_covariance_": Quantity(COMPONENT_PAIRS, "prior covariance", signed=True, power=0),
    "posterior_covariance_": Quantity(COMPONENT_PAIRS, "posterior covariance", signed=True, power=0),
    "transition_": Quantity(("transition_lag", *COMPONENT_PAIRS), "transition of the factors", signed=True, power=0),
    "factor_correlation_": Quantity(COMPONENT_PAIRS, "correlation of the components", signed=True, power=0),
    "determinacy_": Quantity(COMPONENT, "determinacy", listed=True, power=0),
    "rotation_target_": Quantity(("target_component", "feature"), "target of the rotation", power=0),
    "rotation_matrix_": Quantity(("unrotated_component", "component"), "rotation", signed=True, power=0),
    "weights_": Quantity(("cluster",), "cluster weight", power=0),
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


def listed_by_component(fitted: dict[str, Any]) -> dict[str, Array]:
    """The arrays that get a column in a table of the components, by their headings."""
    found = arrays(fitted)
    listed = {name: quantity for name, quantity in QUANTITIES.items() if quantity.listed and name in found}
    return {quantity.title.capitalize(): found[name][1] for name, quantity in listed.items()}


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


def quantity_of(name: str, powers: dict[str, int]) -> Quantity:
    """A fitted array's row, with any unit that the model's `_unit_powers` give it."""
    return replace(QUANTITIES[name], power=powers.get(name, QUANTITIES[name].power))


def model_units(scale: Array, layout: Layout, power: int | None) -> str | None:
    """The unit of some variables once they are divided by `scale`, to a power. None if they have none in common."""
    if power is None:
        return None
    if power == 0 or (scale[~np.isnan(scale)] != 1).any():
        return "1"
    first, *others = (field.units for field in layout.fields)
    shared = first and not layout.preprocess and all(other and same_units(first, other) for other in set(others))
    return raised(str(first), power) if shared else None


def described(layout: Layout, scale: Array, quantity: Quantity) -> Layout:
    """The layout with which to label a quantity over the features, so that it has a `long_name` and `units`."""
    title = f"{{}}: {quantity.title}"
    if quantity.input_units:
        return layout.described(title)
    return layout.described(title, lambda field: model_units(scale, replace(layout, fields=(field,)), quantity.power))


def label_components(layout: Layout, values: Array) -> Any:
    """Patterns (L, D) or (K, L, D) on the input's grid."""
    return label_numbered(layout, values, ("cluster", "component")[3 - values.ndim :])


def label_numbered(layout: Layout, values: Array, dims: tuple[str, ...]) -> Any:
    """Values (..., D) on the input's grid, with their leading dimensions numbered from 0."""
    coords = {dim: np.arange(size) for dim, size in zip(dims, values.shape, strict=False)}
    return layout.avoiding(dims).label(values.copy(), dims, coords)


def to_dataset(fitted: dict[str, Any], model_name: str, powers: dict[str, int]) -> xr.Dataset:
    """Fitted attributes as a Dataset: arrays and real numbers are its variables, and the rest its attributes."""
    found = {name: array for name, array in arrays(fitted).items() if QUANTITIES[name].exported}
    own_dims = {dim for dims, _ in found.values() for dim in dims if dim != "feature"}
    layout = fitted["layout_"].avoiding({*own_dims, *(name.rstrip("_") for name in (*found, *facts(fitted)))})
    variables: dict[str, Any] = {}
    for name, (_, values) in found.items():
        variables |= _variables(layout, fitted["scale_"], name, quantity_of(name, powers), values)
    attrs: dict[str, Any] = {"model": model_name}
    for name, value in facts(fitted).items():
        if isinstance(value, float) and name not in ("n_samples_", "n_effective_"):
            units = model_units(fitted["scale_"], layout, 2 if name.endswith("variance_") else None)
            variables[name.rstrip("_")] = ((), value, description(name.replace("_", " ").strip(), units))
        elif isinstance(value, str | int | float):
            attrs[name.rstrip("_")] = int(value) if isinstance(value, bool) else value
    attrs |= preparation(fitted)
    dataset = xr.Dataset(variables, attrs=attrs)
    numbered = [dim for dim in ("cluster", "component") if dim in own_dims]
    return dataset.assign_coords({dim: np.arange(dataset.sizes[dim]) for dim in numbered})


def _variables(layout: Layout, scale: Array, attribute: str, quantity: Quantity, values: Array) -> dict[str, Any]:
    """One array as variables: one for each of a Dataset's own, such as `components_sst`, if it has features."""
    name = attribute.rstrip("_")
    dims = quantity.dims_of(values)
    if "feature" not in dims:
        units = model_units(scale, layout, quantity.power)
        return {name: (dims, values.copy(), description(quantity.title, units))}
    others = tuple(dim for dim in dims if dim != "feature")
    features_last = np.moveaxis(values, dims.index("feature"), -1).copy()
    labelled = described(layout, scale, quantity).label(features_last, others)
    if isinstance(labelled, xr.Dataset):
        return {f"{name}_{key}": item for key, item in labelled.items()}
    return {name: labelled}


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
