"""A fitted MCA or CCA as one Dataset, and as a table of its modes."""

from __future__ import annotations

from typing import Any

import pandas as pd
import xarray as xr

from scalable_fa.data.pairs import FIELD_NAMES
from scalable_fa.models.results.description import formatted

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


def by_mode(model: Any) -> pd.DataFrame:
    """A table of text with a row for each mode. CCA's singular values are its correlations, so they are left out."""
    columns = {}
    if not model.is_whitened:
        columns["covariance"] = (model.singular_values_, ".5g")
        columns["squared covariance"] = (model.squared_covariance_fraction_, ".2%")
    columns["correlation"] = (model.correlations_, ".3f")
    for name, field in zip(FIELD_NAMES, model.fields_, strict=True):
        columns[f"variance of {name}"] = (field.explained_variance_ratio_, ".2%")
    return pd.DataFrame({name: formatted(values, style) for name, (values, style) in columns.items()})
