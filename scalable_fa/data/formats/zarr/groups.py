"""Zarr stores by path: arrays, and groups as datasets, whether xarray or Zarr alone wrote them."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import fsspec
import xarray as xr
import zarr

from scalable_fa.data.addresses import shown
from scalable_fa.data.cf.conventions import choose_variables, refuse_groups
from scalable_fa.data.formats.anndata import WITHIN_ANNDATA, is_anndata, open_anndata
from scalable_fa.data.formats.datasets import decode_dataset, is_label, numbered_dataset
from scalable_fa.data.formats.decoding import PACKING
from scalable_fa.data.formats.genotypes.vcf_zarr import CALLS, open_vcf_zarr, wants_dosages
from scalable_fa.data.formats.internals import has_dimension_names, named_arrays_only, wait_for
from scalable_fa.data.formats.source import Source, check_loadable
from scalable_fa.data.formats.zarr.arrays import ZarrSource, fills_with_zero, zarr_source
from scalable_fa.data.locations import ZARR_ROOTS, Place, is_zarr, zarr_store
from scalable_fa.data.network import is_local
from scalable_fa.data.reading import Reading


def open_zarr(place: Place, reading: Reading) -> xr.Dataset | Source:
    """A group as a Dataset; an array as it is in its group, if that gives it labels, and otherwise bare."""
    if (cells := _within_anndata(place, reading)) is not None:
        return cells
    opened = _open_node(zarr_store(place.files, place.path, read_only=True), place.path, reading)
    if not isinstance(opened, zarr.Array):
        return opened
    parent, _, name = place.path.rpartition("/")
    described = has_dimension_names(opened) or any(key in opened.attrs for key in PACKING)
    if described and is_zarr(place.files, parent):
        store = zarr_store(place.files, parent, read_only=True)
        if store.supports_listing or zarr.open_group(store, mode="r").metadata.consolidated_metadata:
            group: Any = _open_node(store, parent, replace(reading, variables=(name,)))
            if name in group.data_vars:
                return choose_variables(group, [name])
    return zarr_source(opened, reading)


def _within_anndata(place: Place, reading: Reading) -> xr.Dataset | None:
    """The matrix that a path such as "cells.zarr/layers/counts" leads to, with its names; or None for other paths."""
    for pattern in WITHIN_ANNDATA:
        if (within := re.fullmatch(f"(.*)/({pattern})", place.path)) and is_zarr(place.files, within[1]):
            store = zarr_store(place.files, within[1], read_only=True)
            node = zarr.open(store, mode="r", use_consolidated=False if store.supports_listing else None)
            if is_anndata(node):
                return open_anndata(node, within[1], reading, ZarrSource, within[2])
    return None


def open_zipped(place: Place, reading: Reading) -> xr.Dataset | Source:
    """A store in a ZIP file, at its top or in one folder, as `zip -r` leaves it."""
    archive = place.path if is_local(place.files) else place.files.open(place.path)
    files = fsspec.filesystem("zip", fo=archive, skip_instance_cache=True)
    roots = [name.rpartition("/")[0] for name in files.find("") if name.rpartition("/")[2] in ZARR_ROOTS]
    if not roots:
        raise ValueError(f"{shown(place.path)} holds no Zarr store. Unpack it, and give the path of what is in it.")
    return open_zarr(Place(files, f"{min(roots, key=len)}/{place.inner}".rstrip("/")), reading)


def _open_node(store: Any, path: str, reading: Reading) -> xr.Dataset | zarr.Array:
    try:
        # Consolidated metadata goes stale when a store grows, so it is only for stores that cannot be listed.
        node = zarr.open(store, mode="r", use_consolidated=False if store.supports_listing else None)
        if isinstance(node, zarr.Array):
            return node
        listed = _arrays(node, reading) if store.supports_listing and not is_anndata(node) else {}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"The metadata of the Zarr store {shown(path)} is damaged, or has a type that Zarr does not know "
            f"({error}). If that part is not needed, name the variables (--var)."
        ) from None
    if not store.supports_listing and node.metadata.consolidated_metadata is None:
        raise ValueError(
            f"The group {shown(path)} cannot be listed and has no consolidated metadata, so its arrays cannot be "
            "found. Give the address of one array, or have zarr.consolidate_metadata run on the store."
        )
    if is_anndata(node):
        return open_anndata(node, path, reading, ZarrSource)
    arrays = listed or dict(node.arrays())
    if not arrays:
        refuse_groups(path, list(node.group_keys()), "Add one of them to the path")
    if wants_dosages(arrays, reading):
        return open_vcf_zarr(ZarrSource(arrays[CALLS]), arrays, reading)
    unnamed = [name for name, array in arrays.items() if array.ndim and not has_dimension_names(array)]
    if unnamed and not (reading.variables and set(reading.variables) <= set(arrays) - set(unnamed)):
        return _unlabelled(arrays, unnamed, path, reading)
    _check_labels({name: array for name, array in arrays.items() if name not in unnamed}, path)
    raw = named_arrays_only(store, arrays, consolidated=False if listed else None)
    for name, variable in raw.variables.items():
        array = arrays[str(name)]
        if fills_with_zero(array):
            variable.attrs.pop("_FillValue", None)
        # In Zarr 2, xarray puts the array's fill value in place of a declared one.
        if array.metadata.zarr_format == 2 and isinstance(declared := array.attrs.get("_FillValue"), int | float):
            variable.attrs["_FillValue" if declared else "missing_value"] = declared
    # Zarr lists arrays as their metadata arrives, which would order the features anew at every opening.
    raw = xr.Dataset({name: raw[name].variable for name in sorted(raw.data_vars, key=str)}, raw.coords, raw.attrs)
    return decode_dataset(raw, lambda name, _: ZarrSource(arrays[str(name)]), reading)


def _arrays(group: zarr.Group, reading: Reading) -> dict[str, zarr.Array]:
    """A group's arrays. If variables are named, others of a type that Zarr does not know are passed over."""
    try:
        return dict(group.arrays())
    except (ValueError, TypeError):
        if not reading.variables:
            raise

    async def names() -> list[str]:
        return [name async for name in group.store.list_dir(group.path)]

    arrays = {}
    for name in wait_for(names()):
        try:
            node = group.get(name)
        except (ValueError, TypeError):
            if name in reading.variables:
                raise
        else:
            if isinstance(node, zarr.Array):
                arrays[name] = node
    return arrays


def _check_labels(arrays: dict[str, zarr.Array], path: str) -> None:
    """Refuse the arrays that are read whole when a group is opened, if one is beyond the budget."""
    for name, array in arrays.items():
        dims: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ())
        if is_label(name, dims, array.dtype):
            check_loadable(array.shape, array.chunks, array.dtype, f"{name!r} in {shown(path)}")


def check_all_loadable(store: Any, group: str | None) -> None:
    """Refuse a group that is read whole, as a saved model's are, if an array of it is beyond the budget."""
    for name, array in zarr.open_group(store, path=group, mode="r", use_consolidated=False).arrays():
        check_loadable(array.shape, array.chunks, array.dtype, f"the stored array {name!r}")


def _unlabelled(arrays: dict[str, zarr.Array], unnamed: list[str], path: str, reading: Reading) -> xr.Dataset:
    """A group made with Zarr alone."""
    names = ", ".join(sorted(arrays))
    if unknown := set(reading.variables) - set(arrays):
        raise ValueError(f"There is no variable {min(unknown)!r}. The variables are: {names}.")
    chosen = list(reading.variables) or sorted(name for name in unnamed if arrays[name].ndim == 2)
    if not reading.variables and len(chosen) != 1:
        raise ValueError(f"The arrays of {shown(path)} have no dimension names. Choose among: {names} (--var).")
    return numbered_dataset({name: zarr_source(arrays[name], reading) for name in chosen})
