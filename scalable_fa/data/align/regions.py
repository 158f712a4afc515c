"""Finding a model's features within data that has more: a larger region, other levels or other stations."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.data.align.coordinates import along, close_to, matching_role, positions, same_values
from scalable_fa.data.cf import grids
from scalable_fa.data.formats.windows import take
from scalable_fa.data.layout import Field, Layout

MOST_WINDOWS = 16  # places to try for a curvilinear grid, whose halo may repeat a cell


def cut_to_model(dataset: xr.Dataset, names: list[Hashable], expected: Layout) -> xr.Dataset:
    """The part of a dataset that a model covers, in the dataset's own order. No values are read.

    A dimension that cannot be cut by its labels is left whole, for `match` to refuse.
    """
    for name, field in zip(names, expected.fields, strict=True):
        cuts = {}
        complaint = f"The grid of {'the data' if name == '__values__' else repr(name)} is not the model's"
        for dim, size in zip(field.dims, field.shape, strict=True):
            if dataset.sizes[dim] > size and (found := along(expected.coords, dataset, dim, complaint)):
                key, places = found
                if not _is_default_index(key, expected, dataset):
                    _refuse_finer(key, expected.coords, dataset, complaint)
                    cuts[dim] = np.unique(places)
        if cuts:
            dataset = take(dataset, cuts)
        if window := _window(expected, field, dataset):
            dataset = take(dataset, {dim: np.arange(side.start, side.stop) for dim, side in window.items()})
    return dataset


def _is_default_index(key: Hashable, expected: Layout, dataset: xr.Dataset) -> bool:
    """Whether both sides just number their places from 0 or 1, which does not show that they are the same places."""
    ours = expected.coords[key]
    if ours.dtype.kind not in "iuf" or grids.role_of(key, ours) not in (None, "x", "y") or grids.is_vertical(key, ours):
        return False
    both = (ours.values, dataset[key].values)
    return any(all(np.array_equal(values, first + np.arange(len(values))) for values in both) for first in (0, 1))


def _refuse_finer(key: Hashable, ours: xr.Dataset, theirs: xr.Dataset, complaint: str) -> None:
    """A finer grid may have a cell at each of the model's centres, but those are other cells."""
    index = ours.indexes.get(key)
    for name in index.names if key in ours.dims and isinstance(index, pd.MultiIndex) else [key]:
        axis = ours[name]
        role = matching_role(name, axis)
        if name not in theirs.coords or grids.is_vertical(name, axis) or not (role or axis.dtype.kind == "f"):
            continue
        given = np.unique(theirs[name].values)
        ranks = np.sort(positions(pd.Index(np.unique(axis.values)), pd.Index(given), complaint, role))
        steps = np.diff(ranks)
        if role in grids.LONGITUDES:
            steps = np.minimum(steps, len(given) - steps)
        if 2 * (steps > 1).sum() > len(steps):
            raise ValueError(
                f"{complaint}: it is finer along {name!r}. Regrid it first, or select the model's points from it."
            )


def _window(expected: Layout, field: Field, dataset: xr.Dataset) -> dict[Hashable, slice]:
    """Where a curvilinear grid lies within a larger one, by its latitudes and longitudes. Empty if nowhere."""
    roles = grids.by_role(expected.coords_of(field))
    ours = {item.name: item.variable for role, item in roles.items() if role in ("latitude", "longitude")}
    if len(ours) < 2 or not set(ours) <= set(dataset.coords):
        return {}
    grid = roles["latitude"]
    every = [*ours.values(), *(dataset.variables[name] for name in ours)]
    if grid.ndim != 2 or any(set(item.dims) != set(grid.dims) for item in every):
        return {}
    spare = np.array([dataset.sizes[dim] - size for dim, size in grid.sizes.items()])
    if spare.min() < 0 or not spare.any():
        return {}
    ours = {name: item.transpose(*grid.dims) for name, item in ours.items()}
    theirs = {name: dataset[name].variable.transpose(*grid.dims).compute() for name in ours}
    # Land may be filled with one position, so the cell to look for is one whose latitude is rare.
    latitudes, firsts, counts = np.unique(grid.values, return_index=True, return_counts=True)
    row, column = np.unravel_index(firsts[np.where(np.isnan(latitudes), np.inf, counts).argmin()], grid.shape)
    possible = np.ones(spare + 1, bool)
    for name, item in ours.items():
        cells = theirs[name].values[row : row + spare[0] + 1, column : column + spare[1] + 1]
        possible &= close_to(matching_role(name, item), item, item.values[row, column], cells)
    for corner in np.argwhere(possible)[:MOST_WINDOWS].tolist():
        window = {dim: slice(at, at + size) for (dim, size), at in zip(grid.sizes.items(), corner, strict=True)}
        if all(same_values(name, item, theirs[name].isel(window)) for name, item in ours.items()):
            return window
    return {}
