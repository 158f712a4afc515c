"""Choosing part of a dataset by its labels: a level, a region, a period or some stations."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.axes import DATE_PART, as_text, axis_of, date_part, is_degrees_east
from scalable_fa.data.align.match import is_occasion
from scalable_fa.data.cf import grids
from scalable_fa.data.cf.conventions import dates_along, holds_dates, is_time, labels_of
from scalable_fa.data.formats.decoding import VALIDITY
from scalable_fa.data.formats.windows import Places, take
from scalable_fa.data.layout import ANNOTATION, Layout
from scalable_fa.data.reading import Selection


def select_labels(dataset: xr.Dataset, sel: Selection) -> xr.Dataset:
    """The part of a dataset that a selection names, as `open_data` describes it. No measurements are read."""
    places = locate(dataset, sel)
    chosen = take(dataset, places)
    for dim, item in places.items():
        if np.ndim(item) and dim in chosen.indexes and is_degrees_east(chosen[dim]) and _wraps(dataset[dim], item):
            chosen = _unwrapped(chosen, dim)
    return chosen


def locate(dataset: xr.Dataset, sel: Selection) -> dict[Hashable, Places]:
    """The positions that a selection takes along each dimension that it names."""
    places: dict[Hashable, Any] = {}
    for name, wanted in sel.items():
        coordinate = _coordinate(dataset, name)
        found = axis_of(coordinate).places(wanted)
        if not coordinate.ndim:  # the data is at that label already
            continue
        (dim,) = coordinate.dims
        if dim in places:
            earlier = np.atleast_1d(places[dim])
            found = earlier[np.isin(earlier, found)]
            if not len(found):
                raise ValueError(f"Nothing along {dim!r} meets all of the selection {listing(described(sel))}.")
        of_time = is_time(dataset, dim) or holds_dates(coordinate.variable) or DATE_PART in coordinate.attrs
        places[dim] = np.atleast_1d(found) if of_time or ANNOTATION in coordinate.attrs else found
    return places


def along(dataset: xr.Dataset, sel: Selection, dim: Hashable) -> Selection:
    """The part of a selection that chooses among the steps of one dimension."""
    return {name: wanted for name, wanted in sel.items() if _coordinate(dataset, name).dims == (dim,)}


def matching(dataset: xr.Dataset, sel: Selection) -> Array:
    """Whether each step meets a selection that is `along` its dimension. It is no error if none does."""
    return np.all([axis_of(_coordinate(dataset, name)).matches(wanted) for name, wanted in sel.items()], axis=0)


def fitted_labels(layout: Layout, dataset: xr.Dataset) -> dict[str, Any]:
    """The single labels, such as a level, that a model was fitted at, of dimensions that a dataset has whole.

    Those that tell the occasion, such as a member of an ensemble, are left out: the others of them are new samples.
    """
    return {
        str(name): labels_of(item).to_numpy()[0]
        for name, item in layout.coords.variables.items()
        if not item.ndim and name in dataset.dims and name in dataset.indexes and not is_occasion(layout, name)
    }


def described(sel: Selection) -> tuple[str, ...]:
    """A selection as text that is the same however it was spelt. It is a stored format."""

    def plain(text: str) -> str:
        return re.sub(r"(?<=\d)\.0*(?=$|[:,])", "", text.strip())

    return tuple(sorted(f"{name}={plain(as_text(wanted))}" for name, wanted in sel.items()))


def subject_of(dataset: xr.Dataset, name: str) -> str:
    """The coordinate or dimension that a key of a selection is about: "time" for "time.month"."""
    return name if name in dataset.coords or name in dataset.dims else name.rpartition(".")[0] or name


def _coordinate(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """The labels that a name stands for. A dimension that has none of its own may have dates along it.

    A name such as "time.month" stands for that part of the dates.
    """
    if name in dataset.coords:
        if dataset[name].ndim > 1:
            raise ValueError(
                f"Cannot select by {name!r}, which varies along {listing(dataset[name].dims)}: a range of it is not a "
                "box of the grid. Select by a coordinate with one dimension, or cut the region out first."
            )
        return dataset[name]
    if name in dataset.dims and (dates := dates_along(dataset, name)):
        return dataset[dates[0]]
    whole, _, part = str(name).rpartition(".")
    if name not in dataset.dims and (whole in dataset.coords or whole in dataset.dims):
        return date_part(_coordinate(dataset, whole), part)
    usable = listing(key for key, item in dataset.coords.items() if item.ndim == 1) or "none"
    if name in dataset.dims:
        raise ValueError(
            f"The dimension {name!r} has no coordinate, so it has no labels to select by. Those to select by: {usable}."
        )
    raise ValueError(f"There is no dimension or coordinate {name!r} to select by. Those to select by: {usable}.")


def _wraps(longitude: xr.DataArray, places: Any) -> bool:
    """Whether places jump back across a grid's seam."""
    return bool((np.diff(places) != 1).any() and (np.diff(longitude.values[places].astype(float)) < -180).any())


def _unwrapped(dataset: xr.Dataset, dim: Hashable) -> xr.Dataset:
    """Longitudes that go east across the seam, and their bounds, renumbered so that they rise: 350, 0 become -10, 0."""
    longitude = dataset.variables[dim]
    values = longitude.values.astype(np.float64)
    turns = np.r_[0, np.cumsum(np.diff(values) < -180)]
    turns -= (values + 360 * turns).max() >= 360
    shift = xr.Variable((dim,), (360 * turns).astype(np.int16))
    moved = {}
    for name in {dim, grids.reference(longitude, "bounds")} & set(dataset.variables):
        item = dataset.variables[name].to_base_variable()
        attrs = {key: value for key, value in item.attrs.items() if key not in (*VALIDITY, "actual_range")}
        moved[name] = xr.Variable(item.dims, (item + shift).data, attrs)
    return dataset.assign(moved)
