"""A fitted MCA or CCA as one Dataset, and as a table of its modes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.data.pairs import FIELD_NAMES
from scalable_fa.models.paired.prediction import stored_step
from scalable_fa.models.results.tables import common_facts
from scalable_fa.models.results.text_table import formatted

SUFFIXES = ("x", "y")
OF_BOTH = ["singular_values", "squared_covariance_fraction", "correlations"]


def to_dataset(model: Any) -> xr.Dataset:
    """Both fields' quantities, with a suffix on each name that is one field's own."""
    first, second = (field.to_dataset() for field in model.fields_)
    shared = first[OF_BOTH].reset_coords(drop=True)
    both = as_one(first.drop_vars(OF_BOTH), second.drop_vars(OF_BOTH))
    return shared.merge(both).drop_attrs(deep=False).assign_attrs(both.attrs, model=type(model).__name__)


def as_one(first: xr.Dataset, second: xr.Dataset | None = None) -> xr.Dataset:
    """A result for each field as one Dataset. Of two, the variables get a suffix, as does whatever else differs."""
    if second is None:
        return first
    differing = {
        dim
        for dim in set(first.dims) & set(second.dims)
        if first.sizes[dim] != second.sizes[dim] or not first[dim].variable.equals(second[dim].variable)
    }
    differing |= {
        name
        for name in {*first.coords, *first.dims} & {*second.coords, *second.dims}
        if differing & {*first[name].dims, *second[name].dims} or not first[name].variable.equals(second[name].variable)
    }
    parts = []
    attrs = {}
    for suffix, own in zip(SUFFIXES, (first, second), strict=True):
        parts.append(own.rename({name: f"{name}_{suffix}" for name in (*own.data_vars, *differing)}))
        for name, value in own.attrs.items():
            same = first.attrs.get(name) == second.attrs.get(name)
            attrs[name if same else f"{name}_{suffix}"] = value
    merged = xr.merge(parts, compat="equals", join="exact")
    merged.attrs = attrs
    return merged


def key_facts(model: Any) -> dict[str, str]:
    """The lines at the head of a summary. A field's scores may be correlated, so their shares have no total."""
    widths = []
    for name, field in zip(FIELD_NAMES, model.fields_, strict=True):
        masked = int(np.isnan(field.mean_).sum())
        widths.append(f"{field.n_features_in_:,} features of {name}" + (f" ({masked:,} masked)" if masked else ""))
    lines = common_facts(model.fields_[0]) | {"data": f"{model.n_samples_:,} samples; {', '.join(widths)}"}
    if model.lag:
        step = stored_step(model.fields_[1])
        length = f"{model.lag} row(s)" if step is None else step.describe(model.lag)
        lines["lag"] = f"Y is {length.removeprefix('-')} {'after' if model.lag > 0 else 'before'} X"
    if not model._is_whitened:
        return lines | {"squared covariance": f"{model.squared_covariance_fraction_.sum():.1%}"}
    return lines | {"whitened": f"{model.n_pcs_[0]:,} principal components of X, {model.n_pcs_[1]:,} of Y"}


def by_mode(model: Any) -> pd.DataFrame:
    """A table of text with a row for each mode. CCA's singular values are its correlations, so they are left out."""
    columns = {}
    if not model._is_whitened:
        columns["covariance"] = (model.singular_values_, ".5g")
        columns["squared covariance"] = (model.squared_covariance_fraction_, ".2%")
    columns["correlation"] = (model.correlations_, ".3f")
    for name, field in zip(FIELD_NAMES, model.fields_, strict=True):
        columns[f"variance of {name}"] = (field.explained_variance_ratio_, ".2%")
    return pd.DataFrame({name: formatted(values, style) for name, (values, style) in columns.items()})
