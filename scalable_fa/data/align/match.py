"""Matching new data to a model's features by label."""

from __future__ import annotations

import re
from collections.abc import Hashable

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.rows.preprocessing import TOTAL
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.coordinates import along, matching_role, positions, same_values
from scalable_fa.data.align.names import are_names, match_names
from scalable_fa.data.cf import grids
from scalable_fa.data.cf.conventions import is_time, labels_of
from scalable_fa.data.cf.units import same_units
from scalable_fa.data.layout import Field, Layout
from scalable_fa.engine.system.doubts import doubt

# Scalar coordinates that tell when a sample was taken or which run it is from. New data is expected to differ in them.
OCCASIONS = re.compile(
    r"(^|_)(time|date|year|month|season|day|dayofyear|hour|step|lead|leadtime|reftime|forecast|init"
    r"|member|ens|ensemble|realization|realisation|run|variant|expver|sample|trial|epoch)(_|$)"
)
# Those that tell what was measured. At another value of them, the model does not hold.
LEVELS = re.compile(r"level|pressure|isobaric|depth|height|altitude|wavelength|(^|_)(lev|band|layer|variable)(_|$)")


def match(expected: Layout, found: Layout, who: str, needed: Array | None = None) -> Array | None:
    """For each expected feature, its column in the found layout; None where that is the same order.

    Both must have the same features, unless these have names and it is said which are `needed`: see `match_names`.
    """
    if found.kind == "array" and not (found.numbered or found.coords.variables) and found.width == expected.width:
        return None  # there are no labels to go by
    wanted, given = expected.column_labels(), found.column_labels()
    if needed is not None and wanted is not None and given is not None and are_names(wanted) and are_names(given):
        order = match_names(wanted, given, needed, who, summed=TOTAL in expected.preprocess)
        if "array" not in (expected.kind, found.kind):
            _check_named(expected, found, order)
    elif "array" in (expected.kind, found.kind):
        order = _match_columns(expected, found, who)
    else:
        spans = {field.name: (field, span.start) for field, span in found.spans()}
        field_orders = []
        for field in expected.fields:
            if len(expected.fields) == len(found.fields) == 1:
                other, start = found.fields[0], 0
            elif field.name in spans and len(spans) == len(expected.fields):
                other, start = spans[field.name]
            else:
                names = (listing(field.name for field in layout.fields) for layout in (expected, found))
                raise ValueError("{} has the variables {}, but the data has {}.".format(who, *names))
            field_orders.append(start + _match_field(expected, field, found, other))
        order = np.concatenate(field_orders)
    return None if np.array_equal(order, np.arange(found.width)) else order


def _match_columns(expected: Layout, found: Layout, who: str) -> Array:
    wanted, given = expected.labels_against(found.column_labels()), found.labels_against(expected.column_labels())
    labelled = wanted is not None and given is not None
    if expected.width != found.width:
        detail = (
            f" Those that differ: {listing(wanted.symmetric_difference(given, sort=False))}."
            if wanted is not None and labelled
            else ""
        )
        raise ValueError(
            f"X has {found.width} features, but {who} is expecting {expected.width} features as input.{detail}"
        )
    if wanted is None or given is None:
        return np.arange(expected.width)
    return positions(wanted, given, "The feature names should match those that were passed during fit")


def _check_named(expected: Layout, found: Layout, order: Array) -> None:
    """Refuse features that have the same names, but other units or other coordinates."""
    present = np.flatnonzero(order >= 0)
    if not expected.fields[0].dims:  # each feature is a variable
        for column in present:
            _check_units(expected.fields[column], found.fields[order[column]])
        return
    (field,), (other,) = expected.fields, found.fields
    ours = expected.coords_of(field).to_dataset().isel({field.dims[0]: present}).drop_vars(field.dims)
    _check_coordinates(ours.coords, field, found, {field.dims[0]: order[present]}, _check_units(field, other))


def _check_units(field: Field, other: Field) -> str:
    """Refuse a variable in other units than the model's. The result begins any complaint about its grid."""
    name = "the data" if other.name is None else repr(other.name)
    units = [str(item.attrs.get("units", "")).strip() for item in (field, other)]
    if all(units) and not same_units(*units):
        raise ValueError(
            f"The model was fitted in units {units[0]!r}, but {name} has units {units[1]!r}. Convert it first."
        )
    return f"The grid of {name} is not the model's"


def _check_coordinates(
    ours: xr.Coordinates, field: Field, found: Layout, takes: dict[Hashable, Array], complaint: str
) -> None:
    """Refuse data whose other coordinates, such as a curvilinear grid's latitudes, differ at the model's places."""
    measures = grids.measures(field.attrs.get("cell_measures", "")).values()
    for key, coordinate in ours.items():
        if key in found.coords and key not in (*takes, *measures) and coordinate.ndim:
            theirs = found.coords[key].variable
            comparable = set(theirs.dims) == set(coordinate.dims)
            theirs = theirs.isel(takes, missing_dims="ignore").transpose(*coordinate.dims) if comparable else theirs
            if comparable and not same_values(key, coordinate.variable, theirs):
                raise ValueError(f"{complaint}: its coordinate {key!r} differs. Regrid it first.")


def _match_field(expected: Layout, field: Field, found: Layout, other: Field) -> Array:
    complaint = _check_units(field, other)
    sizes = [dict(zip(item.dims, item.shape, strict=True)) for item in (field, other)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"{complaint}: it has dimensions {sizes[1]} where the model has {sizes[0]}. Regrid it first.")
    takes = {}
    for dim, size in sizes[0].items():
        _, takes[dim] = along(expected.coords, found.coords, dim, complaint) or (dim, np.arange(size))
        if len(np.unique(takes[dim])) < size:
            raise ValueError(f"{complaint}: the model has a place twice along {dim!r}, and the data has it once.")
    _check_coordinates(expected.coords_of(field), field, found, takes, complaint)
    columns = np.arange(other.size).reshape(other.shape).transpose([other.dims.index(dim) for dim in field.dims])
    return np.ravel(columns[np.ix_(*takes.values())])


def is_occasion(layout: Layout, name: Hashable) -> bool:
    """Whether a scalar coordinate tells when the samples were taken, or which run they are from."""
    scalar = layout.coords.variables[name]
    described = f"{name}_{scalar.attrs.get('standard_name', name)}".lower()
    timed = is_time(layout.coords, name) or scalar.dtype.kind == "m" or isinstance(scalar.values[()], cftime.datetime)
    return timed or bool(OCCASIONS.search(described)) or str(name) == "number"


def differing_scalars(expected: Layout, dataset: xr.Dataset) -> tuple[str, ...]:
    """Raise a doubt if the data is of another level than the model, and warn of other scalar labels that differ."""
    warnings = []
    for name, ours in expected.coords.variables.items():
        if ours.ndim or name not in dataset.coords or grids.is_grid_mapping(name, ours):
            continue
        theirs = dataset[name].variable
        if theirs.ndim > 1 or is_occasion(expected, name):
            continue
        if same_values(name, ours.set_dims(dict(theirs.sizes)), theirs):
            continue
        text = (
            f"The model was fitted at {name}={listing(labels_of(ours))}, but the data is at "
            f"{name}={listing(labels_of(theirs).unique())}. If that is meant, drop the coordinate {name!r}."
        )
        if grids.is_vertical(name, ours) or LEVELS.search(f"{name}_{ours.attrs.get('standard_name')}".lower()):
            doubt("levels", f"{text} If not, select the model's level, with sel (--sel).")
        else:
            warnings.append(text)
    return tuple(warnings)


def named_columns(expected: Layout, columns: pd.Index) -> Array | None:
    """For each feature of a Dataset or a grid, its column in a table; None if the columns do not name the features.

    They name them by a level for each dimension, as `stack` and `unstack` give, or as `Layout.feature_index` does.
    """
    complaint = "The columns are not the model's features"
    dims = {dim for field in expected.fields for dim in field.dims}
    if isinstance(columns, pd.MultiIndex) and dims and dims <= set(columns.names):
        return np.concatenate([_stacked_columns(expected, field, columns, complaint) for field in expected.fields])
    if columns.dtype.kind in "iuf" or not columns.is_unique:
        return None
    names = expected.feature_index()
    if isinstance(columns, pd.MultiIndex) or not names.isin(columns).any():
        return None
    return positions(names, columns, complaint)


def _stacked_columns(expected: Layout, field: Field, columns: pd.MultiIndex, complaint: str) -> Array:
    chosen = np.arange(len(columns))
    for level, name in enumerate(columns.names):
        if name not in field.dims and field.name in columns.levels[level]:
            chosen = np.flatnonzero(columns.get_level_values(level) == field.name)
    codes, takes, shape = [], [], []
    for dim, size in zip(field.dims, field.shape, strict=True):
        code, labels = pd.factorize(columns.get_level_values(dim)[chosen])
        role = matching_role(dim, expected.coords[dim]) if dim in expected.coords.indexes else None
        wanted = expected.coords.indexes.get(dim, pd.RangeIndex(size))
        takes.append(positions(wanted, labels, f"{complaint} along {dim!r}", role))
        codes.append(code)
        shape.append(len(labels))
    grid = np.full(shape, -1)
    grid[tuple(codes)] = chosen if codes else chosen[0]
    if not len(chosen) == (grid >= 0).sum() == grid.size == field.size:
        raise ValueError(
            f"{complaint}: {field.name or 'the grid'} needs one column for each of its {field.size} cells, and the "
            f"table has {len(chosen)}."
        )
    return np.ravel(grid[np.ix_(*takes)])
