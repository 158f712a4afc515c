"""What went into a fit: its data and its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Field, Layout
from scalable_fa.plot.text import shorten, value_text
from scalable_fa.reporting.tables import LONGEST, MOST_ROWS, Table, first_of

MASKED = "A masked feature was missing, dropped or given weight zero, and took no part in the fit."


def data(layout: Layout, mean: Array) -> list[Table]:
    if layout.kind == "array":
        return [_columns(layout, mean)]
    tables = [_variables(layout, mean), _coordinates(layout.coords), _attributes(layout.fields)]
    return [table for table in tables if table.rows]


def _columns(layout: Layout, mean: Array) -> Table:
    def names(columns: Array) -> str:
        some = ", ".join(shorten(layout.name_of(column), 60) for column in columns[:MOST_ROWS])
        return f"{len(columns):,}: {some}" + (", …" if len(columns) > MOST_ROWS else "")

    masked = np.flatnonzero(np.isnan(mean))
    lines = {"features": names(np.arange(layout.width)), "masked": names(masked) if len(masked) else "none"}
    return Table.of_pairs(f"A table with a row for each sample. {MASKED}", lines)


def _variables(layout: Layout, mean: Array) -> Table:
    rows = [
        [
            _name(field),
            shorten(field.attrs.get("long_name", field.attrs.get("standard_name", "")), LONGEST),
            shorten(field.attrs.get("units", ""), LONGEST),
            _grid(dict(zip(field.dims, field.shape, strict=True))),
            f"{np.isnan(mean[span]).sum():,} of {field.size:,}",
        ]
        for field, span in list(layout.spans())[:MOST_ROWS]
    ]
    caption = f"Variables, with samples along {', '.join(map(str, layout.sample_dims))}. {MASKED}"
    caption += first_of(len(rows), len(layout.fields), "variables")
    return Table(caption, ["variable", "description", "units", "features", "masked"], rows, numeric=False)


def _name(field: Field) -> str:
    return "(unnamed)" if field.name is None else shorten(field.name, LONGEST)


def _grid(sizes: Mapping[Any, int]) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(f"{dim} ({size:,})" for dim, size in sizes.items()) or "one value"


def _coordinates(coords: xr.Dataset) -> Table:
    rows = [
        [str(name), _grid(item.sizes), _extent(item.values.ravel()), shorten(item.attrs.get("units", ""), 80)]
        for name, item in list(coords.variables.items())[:MOST_ROWS]
    ]
    caption = "Coordinates of the features." + first_of(len(rows), len(coords.variables), "coordinates")
    return Table(caption, ["coordinate", "along", "values", "units"], rows, numeric=False)


def _extent(values: Array) -> str:
    if values.dtype.kind in "iuf" and len(values) > 4 and np.isfinite(values).any():
        return f"{value_text(np.nanmin(values))} to {value_text(np.nanmax(values))}"
    some = values if len(values) <= 8 else [*values[:6], "…", values[-1]]
    return ", ".join(shorten(value_text(value), 60) for value in some)


def _attributes(fields: tuple[Field, ...]) -> Table:
    found = [(field, key) for field in fields for key in field.attrs if key not in ("units", "long_name")]
    rows = [
        [_name(field), shorten(key, LONGEST), shorten(field.attrs[key], LONGEST)] for field, key in found[:MOST_ROWS]
    ]
    caption = "Other attributes of the variables." + first_of(len(rows), len(found), "attributes")
    return Table(caption, ["variable", "attribute", "value"], rows, numeric=False)


def parameters(model: Any) -> Table:
    given, defaults = model.get_params(deep=False), type(model)().get_params(deep=False)
    rows = [[name, _parameter(value)] for name, value in given.items()]
    changed = {(at, 1) for at, (name, text) in enumerate(rows) if text != _parameter(defaults[name])}
    return Table("Values in bold differ from the default.", [], rows, False, frozenset(changed))


def _parameter(value: Any) -> str:
    """A parameter as it would be typed; an array or a model only by its kind."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple) and len(value) == 2:  # one for each of two fields
        return f"({_parameter(value[0])}, {_parameter(value[1])})"
    if value is None or np.isscalar(value) or (isinstance(value, list | tuple) and len(value) <= 8):
        return shorten(repr(value), LONGEST)
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", None)
    return type(value).__name__ + ("" if shape is None else f" of shape {shape}")
