"""Datasets end to end or side by side, lazily, with what may differ between their files and what may not."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeAlias

import dask
import numpy as np
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.addresses import shown
from scalable_fa.data.cf.conventions import holds_dates, is_named, is_time, named_in
from scalable_fa.data.cf.variables import BY_FILE, is_scalar_label

Files: TypeAlias = dict[str, xr.Dataset]  # by path

LEAD_TIMES = ("forecast_period", "step", "lead_time", "leadtime")
REGRID = "Put them on one grid first, or open them separately"


def disagreement(cause: str, remedy: str = "") -> ValueError:
    return ValueError(f"The files disagree: {cause}." + (f" {remedy}." if remedy else ""))


def same_labels(one: xr.Dataset, other: xr.Dataset, dim: Hashable) -> bool:
    return one.sizes.get(dim) == other.sizes.get(dim) and one.get_index(dim).equals(other.get_index(dim))


def refuse_other_places(files: Files) -> None:
    """Files of different levels, members or stations are not pieces of one series."""
    first_path, first = next(iter(files.items()))
    for name in first.coords:
        item = first.variables[name]
        if item.ndim or not is_scalar_label(name, item):
            continue
        for path, dataset in files.items():
            other = dataset.variables.get(name, item)
            if not other.ndim and not _same_scalar(item, other):
                raise disagreement(
                    f"{name!r} is {item.values} in {shown(first_path)} and {other.values} in {shown(path)}",
                    f"Open them separately, or pass concat_dim={name!r} to stack them, or the time dimension as "
                    "concat_dim if the difference does not matter",
                )


def _same_scalar(one: xr.Variable, other: xr.Variable) -> bool:
    if one.dtype.kind == other.dtype.kind == "f":  # to the precision of float32
        return bool(np.isclose(one.values, other.values, rtol=2e-7, atol=0, equal_nan=True))
    return bool(one.equals(other))


def concatenate(files: Files, dim: Hashable, stacked: bool = False) -> xr.Dataset:
    """Files with the same measurements, in order along a dimension. If `stacked`, each is one step of a new one.

    Flags and coordinates that only some files have are dropped, and so are unnamed variables that lack the dimension
    and differ. A scalar coordinate that differs runs along the dimension.
    """
    first = next(iter(files.values()))
    if len(files) == 1:
        return first
    _check_grids(files, dim)
    joined: dict[Hashable, xr.Variable] = {}
    repeated: dict[Hashable, dict[str, xr.Variable]] = {}
    bounds = {name for item in first.variables.values() for name in named_in(item, "bounds")}
    for name, item in first.variables.items():
        copies = {path: dataset.variables[name] for path, dataset in files.items() if name in dataset.variables}
        if len(copies) < len(files):
            continue
        _check_dimensions(name, copies)
        if dim in item.dims:
            joined[name] = _concatenated(name, list(copies.values()), dim)
        elif "grid_mapping_name" in item.attrs:
            _check_projection(name, copies)
            joined[name] = item
        elif name in first.xindexes or name in bounds:  # bounds are large, and go with coordinates that are compared
            joined[name] = item
        elif item.ndim:
            repeated[name] = copies
            joined[name] = item
        elif all(_same_scalar(item, other) for other in copies.values()):
            joined[name] = item
        elif name in first.coords or is_named(item):
            steps = [copies[path].set_dims({dim: dataset.sizes[dim]}) for path, dataset in files.items()]
            joined[name] = _concatenated(name, steps, dim)
            timing = holds_dates(item) or item.dtype.kind == "m" or is_time(first, name) or name in LEAD_TIMES
            joined[name].encoding[BY_FILE] = not (stacked or timing)
    for name, path in _differences(repeated).items():
        if name in first.coords or is_named(joined[name]) or not is_time(first, dim):
            raise disagreement(f"{name!r} differs between {shown(next(iter(files)))} and {shown(path)}", REGRID)
        del joined[name]
    coords = {name: joined.pop(name) for name in first.coords if name in joined}
    return xr.Dataset(joined, coords, first.attrs)


def _check_grids(files: Files, dim: Hashable) -> None:
    first_path, first = next(iter(files.items()))
    for path, dataset in files.items():
        for other in first.dims:
            if other != dim and other in dataset.dims and not same_labels(first, dataset, other):
                cause = f"joined along {dim!r}, {shown(first_path)} and {shown(path)} also differ along {other!r}"
                raise disagreement(cause, REGRID)


def _check_dimensions(name: Hashable, copies: dict[str, xr.Variable]) -> None:
    first_path, first = next(iter(copies.items()))
    for path, item in copies.items():
        if set(item.dims) != set(first.dims):
            raise disagreement(
                f"{name!r} has the dimensions {listing(first.dims)} in {shown(first_path)} and {listing(item.dims)} "
                f"in {shown(path)}"
            )


def _check_projection(name: Hashable, copies: dict[str, xr.Variable]) -> None:
    """The value of a grid mapping means nothing; its name and its numbers do."""
    first_path, first = next(iter(copies.items()))
    for key, value in first.attrs.items():
        numeric = np.asarray(value).dtype.kind in "iuf"
        for path, item in copies.items():
            other = item.attrs.get(key, value)
            if numeric and np.asarray(other).dtype.kind in "iuf":
                same = np.array_equal(np.float32(value), np.float32(other), equal_nan=True)
            else:
                same = key != "grid_mapping_name" or other == value
            if not same:
                raise disagreement(f"the {key} of {name!r} differs in {shown(first_path)} and {shown(path)}", REGRID)


def _concatenated(name: Hashable, pieces: list[xr.Variable], dim: Any) -> xr.Variable:
    kinds = {"numbers" if piece.dtype.kind in "biufc" else "dates or text" for piece in pieces}
    if len(kinds) > 1:
        raise disagreement(f"{name!r} holds numbers in some of them, and dates or text in others")
    return xr.Variable.concat([piece.to_base_variable() for piece in pieces], dim)


def _differences(repeated: dict[Hashable, dict[str, xr.Variable]]) -> dict[Hashable, str]:
    """For each variable whose copies are not all equal, a file that differs from the first. They are streamed."""
    checks = {}
    for name, copies in repeated.items():
        first, *others = copies.values()
        if first.chunks is None or first.dtype.kind not in "biuf":
            checks[name] = [first.equals(other) for other in others]
        elif others:
            stack = np.stack([other.transpose(*first.dims).data for other in others])
            equal = (stack == first.data) | (np.isnan(stack) & np.isnan(first.data))
            checks[name] = equal.all(axis=tuple(range(1, stack.ndim)))
    (found,) = dask.compute(checks)
    return {name: list(repeated[name])[1 + int(np.argmin(same))] for name, same in found.items() if not np.all(same)}


def merge(files: Files) -> xr.Dataset:
    """Datasets with different variables, on the same labels.

    A scalar that differs, such as the height of a wind and of a temperature, is true of neither whole and is dropped.
    """
    first = next(iter(files.values()))
    if len(files) == 1:
        return first
    holders: dict[Hashable, str] = {}
    copies: dict[Hashable, dict[str, xr.Variable]] = {}
    for path, dataset in files.items():
        for dim in dataset.dims:
            holder = holders.setdefault(dim, path)
            if not same_labels(files[holder], dataset, dim):
                raise disagreement(
                    f"those with the variables {listing(files[holder].data_vars)}, like {shown(holder)}, and those "
                    f"with {listing(dataset.data_vars)}, like {shown(path)}, differ along {dim!r}",
                    "Name only variables that cover the same times and grid",
                )
        for name, item in dataset.variables.items():
            copies.setdefault(name, {})[path] = item
    shared = {name: items for name, items in copies.items() if len(items) > 1}
    for name, items in shared.items():
        _check_dimensions(name, items)
    merged = {name: next(iter(items.values())) for name, items in copies.items()}
    for name, path in _differences(shared).items():
        if merged[name].ndim:
            raise disagreement(f"{name!r} differs between {shown(next(iter(copies[name])))} and {shown(path)}")
        if "grid_mapping_name" not in merged[name].attrs:
            del merged[name]
    coords = {name: merged.pop(name) for dataset in files.values() for name in dataset.coords if name in merged}
    return xr.Dataset(merged, coords, first.attrs)
