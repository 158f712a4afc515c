"""Several files as one input."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import dask.array as da
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.data.addresses import shown
from scalable_fa.data.cf.conventions import check_variables, choose_variables, is_position, is_time, time_dimensions
from scalable_fa.data.cf.dates import with_common_dates, with_date_labels
from scalable_fa.data.cf.units import same_units
from scalable_fa.data.cf.variables import is_scalar_label, measurements
from scalable_fa.data.files.concatenation import (
    Files,
    concatenate,
    disagreement,
    merge,
    refuse_other_places,
    same_labels,
)
from scalable_fa.data.formats.datasets import SAMPLES
from scalable_fa.data.formats.npy import Stacked
from scalable_fa.data.formats.source import Source, lazily
from scalable_fa.data.migrations import SCORES_OF_UPDATE, common_score_variables, scores_with_units


def join_arrays(opened: dict[str, Any]) -> Source | da.Array:
    """Bare arrays, one below another. The keys are their paths."""
    first_name, first = next(iter(opened.items()))
    for name, item in opened.items():
        bare = isinstance(item, Source) and isinstance(first, Source)
        if not bare or item.shape[1:] != first.shape[1:] or not item.shape:
            raise ValueError(f"The files disagree: {shown(name)} does not have the columns of {shown(first_name)}.")
    sources = list(opened.values())
    if len(sources) == 1:
        return first
    if all(source.chunks is None for source in sources):
        return Stacked(sources)
    return da.concatenate([lazily(source) for source in sources])


def join_datasets(opened: Files, wanted: Sequence[str], concat_dim: str | None, listed: bool) -> xr.Dataset:
    """The wanted variables of some files, which may each hold some of the times, some of the variables, or both.

    The keys are their paths, and `listed` says that the user chose their order. Only coordinates, and variables that
    every file repeats, are read.
    """
    check_variables(list(opened.values()), wanted)
    if all(map(SCORES_OF_UPDATE.search, opened)):
        opened = _with_common_labels(scores_with_units(opened))
        wanted = wanted or common_score_variables(opened)
    files = {}
    for path, dataset in _with_scalar_labels(opened, wanted, concat_dim).items():
        own = [name for name in wanted if name in dataset.data_vars]
        if own or not wanted:
            files[path] = with_date_labels(choose_variables(dataset, own))
    _check_units(files)
    groups: dict[frozenset[Hashable], Files] = {}
    for path, dataset in with_common_dates(files).items():
        held = frozenset(name for name in measurements(dataset) if dataset.variables[name].ndim)
        groups.setdefault(held, {})[path] = dataset
    return merge({next(iter(group)): _join_alike(group, concat_dim, listed) for group in groups.values()})


def _with_common_labels(files: Files) -> Files:
    """The scores of several nights, in which labels that are text in any of them are so in all."""
    kinds = {(name, item.dtype.kind) for dataset in files.values() for name, item in dataset.coords.items()}
    mixed = {name for name, kind in kinds if kind in "OTU"} & {name for name, kind in kinds if kind in "iu"}

    def as_text(dataset: xr.Dataset) -> xr.Dataset:
        own = {name: dataset[name].variable.compute() for name in mixed & set(dataset.coords)}
        return dataset.assign_coords(
            {name: item.astype(object).astype(str).astype(object) for name, item in own.items()}
        )

    return {path: as_text(dataset) for path, dataset in files.items()}


def _with_scalar_labels(files: Files, wanted: Sequence[str], concat_dim: str | None) -> Files:
    """Scalar variables that tell the files apart, such as a level or a time, become coordinates."""
    first = next(iter(files.values()))
    names = [
        name
        for name in first.data_vars
        if not (item := first.variables[name]).ndim
        and name not in wanted
        and (name == concat_dim or is_time(first, name) or is_scalar_label(name, item))
    ]
    labels = [
        name
        for name in names
        if all(name in other.variables for other in files.values())
        and (
            name == concat_dim
            or any(not first.variables[name].equals(other.variables[name]) for other in files.values())
        )
    ]
    return {path: dataset.set_coords(labels) for path, dataset in files.items()} if labels else files


def _check_units(files: Files) -> None:
    units: dict[Hashable, tuple[Any, str]] = {}
    for path, dataset in files.items():
        for name, variable in dataset.variables.items():
            found = variable.attrs.get("units")
            if name in dataset.coords and " since " not in str(found):
                continue
            if not variable.ndim and name not in dataset.coords:
                continue
            expected, where = units.setdefault(name, (found, path))
            if not same_units(str(found), str(expected)):
                raise disagreement(f"{name!r} has units {expected!r} in {shown(where)} and {found!r} in {shown(path)}")


def _join_alike(files: Files, concat_dim: str | None, listed: bool) -> xr.Dataset:
    """Files that hold the same variables."""
    if concat_dim is not None:
        if not any(concat_dim in dataset.dims for dataset in files.values()):
            return _stack(files, concat_dim, listed)
        return concatenate(_with_dimension(files, concat_dim), concat_dim)
    if len(files) == 1:
        return next(iter(files.values()))
    if (time := _scalar_time(files)) is not None:
        files = _with_dimension(files, time)
    refuse_other_places(files)
    return _join_by_labels(files, listed)


def _stack(files: Files, dim: str, listed: bool) -> xr.Dataset:
    """Files along a dimension that they lack. Those with the same label for it, such as a level, are joined first."""
    along_time = is_time(next(iter(files.values())), dim)
    steps: dict[Any, Files] = {}
    for path, dataset in files.items():
        labelled = not along_time and dim in dataset.coords and not dataset.variables[dim].ndim
        steps.setdefault(dataset.variables[dim].values.item() if labelled else path, {})[path] = dataset
    joined = {next(iter(step)): _join_alike(step, None, listed) for step in steps.values()}
    return concatenate(_with_dimension(joined, dim), dim, stacked=not along_time)


def _scalar_time(files: Files) -> Hashable | None:
    """The coordinate that tells apart files that each hold one time, and have no dimension for it."""
    first = next(iter(files.values()))
    times = [
        name
        for name in first.coords
        if is_time(first, name)
        and all(name in item.coords and not item.variables[name].ndim for item in files.values())
        and any(not item.variables[name].equals(first.variables[name]) for item in files.values())
    ]
    if not times or time_dimensions(first):
        return None
    return "time" if "time" in times else times[0]


def _with_dimension(files: Files, dim: Hashable) -> Files:
    """Files that lack a dimension get it, with one step."""

    def stepped(path: str, dataset: xr.Dataset) -> xr.Dataset:
        if dim in dataset.dims:
            return dataset
        if dim in dataset.variables and dataset.variables[dim].ndim:
            raise ValueError(
                f"concat_dim={dim!r} is a variable of {shown(path)}, not a dimension. The dimensions are: "
                f"{listing(dataset.dims)}."
            )
        grid = [name for name, item in dataset.data_vars.items() if item.ndim and is_position(name, item)]
        return dataset.set_coords(grid).expand_dims([dim])

    return {path: stepped(path, dataset) for path, dataset in files.items()}


def _join_by_labels(files: Files, listed: bool) -> xr.Dataset:
    """Join along each dimension whose labels differ from file to file."""
    first = next(iter(files.values()))
    if len(files) == 1:
        return first
    dims = [
        dim
        for dim in first.dims
        if all(dim in item.xindexes for item in files.values())
        and not all(same_labels(first, item, dim) for item in files.values())
    ]
    times = time_dimensions(first)
    if not dims or any(time not in first.xindexes for time in times):
        return concatenate(files, _unlabelled_samples(files, listed))
    dim = next((name for name in dims if name in times), dims[0])
    slabs: dict[tuple[Any, ...], Files] = {}
    for path, dataset in files.items():
        labels = dataset.get_index(dim)
        slabs.setdefault((len(labels), *labels[:1], *labels[-1:]), {})[path] = dataset
    if len(slabs) == 1:
        raise disagreement(f"they cover the same range of {dim!r}, with different labels", _concat_dim_advice(dim))
    pieces = {next(iter(slab)): _join_by_labels(slab, listed) for slab in slabs.values()}
    order = _in_order({path: piece.get_index(dim) for path, piece in pieces.items()}, dim, listed, dim in times)
    return concatenate({path: pieces[path] for path in order}, dim)


def _unlabelled_samples(files: Files, listed: bool) -> Hashable:
    """The dimension along which to join files when no coordinate gives their order."""
    first = next(iter(files.values()))
    widest = max(first.data_vars.values(), key=lambda variable: variable.ndim, default=first)
    dims = time_dimensions(first) or list(widest.dims)[:1]
    if dims and dims[0] not in first.xindexes and (dims[0] == SAMPLES or (listed and _is_rows(first, dims[0]))):
        return dims[0]
    one, other, *_ = map(shown, files)
    remedy = "To join them in order, pass concat_dim= with a new name to stack them, or with one of: "
    raise disagreement(f"no coordinate tells {one} from {other}", remedy + listing(first.dims))


def _is_rows(dataset: xr.Dataset, dim: Hashable) -> bool:
    """Whether a dimension is what a fit would take as the samples: time, or the first of two."""
    return dim in time_dimensions(dataset) or all(item.ndim <= 2 for item in dataset.data_vars.values())


def _in_order(labels: dict[str, pd.Index], dim: Hashable, listed: bool, along_time: bool) -> list[str]:
    """The paths in the order of their labels, unless the user listed them. No label may come twice."""
    filled = {path: index for path, index in labels.items() if len(index)}
    first, *others = filled.values()
    whole = first.append(others)
    if whole.has_duplicates:
        repeated = whole[whole.duplicated()][0]
        holders = listing(shown(path) for path, index in filled.items() if repeated in index)
        raise disagreement(f"they overlap along {dim!r}, at {repeated}, in {holders}", _concat_dim_advice(dim))
    if listed and along_time:
        return list(filled)
    try:
        rising = sorted(filled, key=lambda path: filled[path].min())
    except TypeError:
        raise disagreement(f"their labels along {dim!r} are of different kinds", _concat_dim_advice(dim)) from None
    if all(map(SCORES_OF_UPDATE.search, filled)):  # a late file's rows are scored with those of a later night
        return rising
    for before, after in pairwise(rising):
        if filled[before].max() > filled[after].min() and not isinstance(whole[0], str | bytes):
            raise disagreement(f"{shown(before)} and {shown(after)} overlap along {dim!r}", _concat_dim_advice(dim))
    if listed:
        return list(filled)
    falling = any(index[0] > index[-1] for index in filled.values())
    return rising[::-1] if falling and all(index.is_monotonic_decreasing for index in filled.values()) else rising


def _concat_dim_advice(dim: Hashable) -> str:
    return f"To join them as they are, pass concat_dim={dim!r}"
