"""A fitted MCA or CCA as one Dataset."""

from __future__ import annotations

from typing import TYPE_CHECKING

import xarray as xr

if TYPE_CHECKING:
    from scalable_fa.models.paired import Paired

SUFFIXES = ("x", "y")
OF_BOTH = ["singular_values", "squared_covariance_fraction", "correlations"]


def to_dataset(model: Paired) -> xr.Dataset:
    """Both fields' quantities, with a suffix on each name that is one field's own."""
    first, second = (field.to_dataset() for field in model.fields_)
    differing = {
        dim
        for dim in set(first.dims) & set(second.dims)
        if first.sizes[dim] != second.sizes[dim] or not first[dim].variable.equals(second[dim].variable)
    }
    differing |= {
        name
        for name in set(first.coords) & set(second.coords)
        if differing & set(first[name].dims) or not first[name].variable.equals(second[name].variable)
    }
    parts = [first[OF_BOTH].reset_coords(drop=True)]
    attrs = {"model": type(model).__name__}
    for suffix, own in zip(SUFFIXES, (first.drop_vars(OF_BOTH), second.drop_vars(OF_BOTH)), strict=True):
        parts.append(own.rename({name: f"{name}_{suffix}" for name in (*own.data_vars, *differing)}))
        for name, value in own.attrs.items():
            same = first.attrs.get(name) == second.attrs.get(name)
            attrs.setdefault(name if same else f"{name}_{suffix}", value)
    merged = xr.merge(parts, compat="equals", join="exact")
    merged.attrs = attrs
    return merged
