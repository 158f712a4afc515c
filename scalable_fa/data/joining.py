"""Several files as one input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask.array as da
import xarray as xr

from scalable_fa.data.conventions import check_variables, choose_variables, with_time_steps
from scalable_fa.data.formats.npy import Stacked
from scalable_fa.data.formats.source import Source, lazily
from scalable_fa.data.locations import shown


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


def join_datasets(
    opened: dict[str, xr.Dataset], wanted: Sequence[str], concat_dim: str | None, listed: bool
) -> xr.Dataset:
    """The wanted variables of some files. The keys are their paths, and `listed` says that the user chose their order."""
    check_variables(list(opened.values()), wanted)
    return _join_datasets(
        {
            name: choose_variables(item, own)
            for name, item in with_time_steps(opened).items()
            if (own := [key for key in wanted if key in item.data_vars]) or not wanted
        }
    )


def _join_datasets(opened: dict[str, xr.Dataset]) -> xr.Dataset:
    """Files may each hold some of the times, some of the variables, or both."""
    if len(opened) == 1:
        return next(iter(opened.values()))
    units: dict[Any, tuple[Any, str]] = {}
    for path, dataset in opened.items():
        for name, variable in dataset.variables.items():
            if name in dataset.coords and " since " not in str(variable.attrs.get("units")):
                continue
            expected, where = units.setdefault(name, (variable.attrs.get("units"), path))
            if variable.attrs.get("units") != expected:
                found = variable.attrs.get("units")
                raise ValueError(
                    f"The files disagree: {name!r} has units {expected!r} in {shown(where)} and {found!r} in "
                    f"{shown(path)}."
                )
    try:
        joined = xr.combine_by_coords(
            list(opened.values()),
            data_vars="minimal",
            coords="minimal",
            compat="equals",
            join="exact",
            combine_attrs="override",
        )
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The files disagree, in their grids, variables or times, and cannot be joined: {error}"
        ) from None
    assert isinstance(joined, xr.Dataset)
    for dim, index in joined.indexes.items():
        if index.has_duplicates:
            raise ValueError(f"The files disagree: they overlap along {dim!r}, at {index[index.duplicated()][0]}.")
    for name, whole in joined.data_vars.items():
        sizes = [dataset[name].size for dataset in opened.values() if name in dataset]
        if whole.size not in (sum(sizes), max(sizes)):
            raise ValueError(f"The files disagree: together they do not cover one grid of {name!r} exactly once.")
    return joined
