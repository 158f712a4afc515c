"""Zarr groups as datasets, whether xarray or Zarr alone wrote them."""

from __future__ import annotations

from functools import partial
from typing import Any

import xarray as xr
import zarr

from scalable_fa.data.conventions import (
    choose_variables,
    refuse_groups,
    with_times,
)
from scalable_fa.data.locations import is_zarr, shown, zarr_store
from scalable_fa.data.sources import lazily

PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value")


def open_zarr(store: Any, path: str, wanted: list[str]) -> Any:
    try:
        node = zarr.open(store, mode="r")
        if isinstance(node, zarr.Array):
            return node
        # Consolidated metadata goes stale when a store grows, so it is only for stores that cannot be listed.
        arrays = dict(zarr.open_group(store, mode="r", use_consolidated=False).arrays())
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The metadata of the Zarr store {shown(path)} is damaged ({error}).") from None
    if not arrays:
        refuse_groups(path, list(node.group_keys()), "Add one of them to the path")
    unnamed = [name for name, array in arrays.items() if array.ndim and not _has_dimension_names(array)]
    if not unnamed or (wanted and set(wanted) <= set(arrays) - set(unnamed)):
        if unnamed or any(map(_fills_with_zero, arrays.values())):
            named = _NamedArrays.open_group(store, mode="r", consolidated=False)
            group = with_times(partial(xr.open_dataset, named, engine="store", chunks={}))
        else:
            group = with_times(partial(xr.open_zarr, store, consolidated=False if arrays else None))
        # Zarr lists arrays as their metadata arrives, which would order the features anew at every opening.
        return xr.Dataset({name: group[name] for name in sorted(group.data_vars, key=str)}, group.coords, group.attrs)
    # A group made with Zarr alone: its first axis is the samples.
    if unknown := set(wanted) - set(arrays):
        raise ValueError(f"There is no variable {min(unknown)!r}. The variables are: {', '.join(sorted(arrays))}.")
    chosen = wanted or sorted(name for name in unnamed if arrays[name].ndim == 2)
    if not wanted and len(chosen) != 1:
        raise ValueError(
            f"The arrays of {shown(path)} have no dimension names. Choose among: {', '.join(sorted(arrays))} (--var)."
        )
    labelled = {
        name: (
            ["sample", *(f"{name}_{axis}" for axis in range(1, arrays[name].ndim))],
            lazily(arrays[name]),
            _packing(arrays[name]),
        )
        for name in chosen
    }
    return xr.decode_cf(xr.Dataset(labelled))


def within_group(files: Any, path: str, array: zarr.Array) -> zarr.Array | xr.Dataset:
    """A variable that was named by its own path, decoded and labelled as it is in its group."""
    parent, _, name = path.rpartition("/")
    if not (_has_dimension_names(array) or _packing(array)) or not is_zarr(files, parent):
        return array
    group = open_zarr(zarr_store(files, parent, read_only=True), parent, [name])
    return choose_variables(group, [name]) if name in group.data_vars else array


def _packing(array: zarr.Array) -> dict[str, Any]:
    return {key: array.attrs[key] for key in PACKING if isinstance(array.attrs.get(key), int | float)}


def _fills_with_zero(array: zarr.Array) -> bool:
    return array.metadata.zarr_format == 2 and array.dtype.kind in "biuf" and array.fill_value == 0


class _NamedArrays(xr.backends.ZarrStore):
    """The arrays of a group that have dimension names. Zarr 2's default fill value, 0, does not mark a gap."""

    __slots__ = ()

    def get_variables(self) -> dict[str, xr.Variable]:
        variables = {}
        for name, array in self.arrays():
            if not array.ndim or _has_dimension_names(array):
                variables[name] = self.open_store_variable(name)
                if _fills_with_zero(array):
                    variables[name].attrs.pop("_FillValue", None)
        return variables


def _has_dimension_names(array: zarr.Array) -> bool:
    return bool(getattr(array.metadata, "dimension_names", None) or "_ARRAY_DIMENSIONS" in array.attrs)
