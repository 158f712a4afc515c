"""What went into a fit: its data, their gaps, and its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Field, Layout
from scalable_fa.models.core.fit import lacked_values
from scalable_fa.models.results.text_table import TextTable, formatted
from scalable_fa.plot.canvas import shorten, value_text
from scalable_fa.reporting.tables import LONGEST, feature_names, shortened

THINNEST = 5  # the least observed features that are named
MASKED = "A masked feature was missing, dropped or given weight zero, and took no part in the fit."


def data(layout: Layout, mean: Array) -> list[TextTable]:
    """One field's features: the columns of a table, or else variables with their coordinates and attributes."""
    if layout.kind == "array":
        return [_columns(layout, mean)]
    tables = [_variables(layout, mean), _coordinates(layout.coords), _attributes(layout.fields)]
    return [table for table in tables if len(table.cells)]


def _listing(title: str, header: list[str], rows: list[list[Any]], things: str) -> TextTable:
    """Rows of the user's own text, each headed by its first cell."""
    cells = pd.DataFrame([[shorten(cell, LONGEST) for cell in row] for row in rows], columns=header)
    cells = cells.set_index(header[0]).rename_axis(columns=header[0])
    return shortened(TextTable(title, cells, numeric=False), things)


def _columns(layout: Layout, mean: Array) -> TextTable:
    lines = {
        "features": feature_names(layout, np.arange(layout.width)),
        "masked": feature_names(layout, np.flatnonzero(np.isnan(mean))),
    }
    return TextTable.of_lines(f"A table with a row for each sample. {MASKED}", lines)


def _variables(layout: Layout, mean: Array) -> TextTable:
    rows = [
        [
            _name(field),
            field.attrs.get("long_name", field.attrs.get("standard_name", "")),
            field.attrs.get("units", ""),
            _grid(dict(zip(field.dims, field.shape, strict=True))),
            f"{np.isnan(mean[span]).sum():,} of {field.size:,}",
        ]
        for field, span in layout.spans()
    ]
    caption = f"Variables, with samples along {', '.join(map(str, layout.sample_dims))}. {MASKED}"
    return _listing(caption, ["variable", "description", "units", "features", "masked"], rows, "variables")


def _name(field: Field) -> str:
    return "(unnamed)" if field.name is None else str(field.name)


def _grid(sizes: Mapping[Any, int]) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(f"{dim} ({size:,})" for dim, size in sizes.items()) or "one value"


def _coordinates(coords: xr.Dataset) -> TextTable:
    rows = [
        [name, _grid(item.sizes), _extent(item.values.ravel()), item.attrs.get("units", "")]
        for name, item in coords.variables.items()
    ]
    return _listing("Coordinates of the features.", ["coordinate", "along", "values", "units"], rows, "coordinates")


def _extent(values: Array) -> str:
    if values.dtype.kind in "iuf" and len(values) > 4 and np.isfinite(values).any():
        return f"{value_text(np.nanmin(values))} to {value_text(np.nanmax(values))}"
    some = values if len(values) <= 8 else [*values[:6], "…", values[-1]]
    return ", ".join(shorten(value_text(value), 60) for value in some)


def _attributes(fields: tuple[Field, ...]) -> TextTable:
    listed = ("units", "long_name")
    rows = [[_name(field), key, value] for field in fields for key, value in field.attrs.items() if key not in listed]
    return _listing("Other attributes of the variables.", ["variable", "attribute", "value"], rows, "attributes")


def coverage(model: Any) -> list[TextTable]:
    """How much of one field was observed. Nothing for complete data, or for a model that kept no counts."""
    counts = model._fitted_attributes().get("n_observed_")
    if counts is None or not lacked_values(model):
        return []
    present = np.flatnonzero(~np.isnan(model.mean_))
    counts = counts[present]
    least, middle, most = np.percentile(counts, [0, 50, 100])
    thinnest = present[np.argsort(counts, kind="stable")[:THINNEST]]
    lines = {
        "entries observed": f"{counts.mean() / model.n_samples_:.1%}",
        "values of a feature": f"{least:,.0f} to {most:,.0f} of {model.n_samples_:,.0f}, median {middle:,.0f}",
        "least observed": shorten(", ".join(map(model.layout_.name_of, thinnest)), LONGEST),
        "fitted by": "variational Bayes" if model.bayesian_ else "maximum likelihood",
    }
    return [TextTable.of_lines("The coverage of the features that are not masked.", lines)]


def validation(model: Any) -> list[TextTable]:
    """What `select` found by hiding entries, if it chose this model."""
    trials = model._fitted_attributes().get("validation_")
    if not trials:
        return []
    settings = [name for name in trials[0] if name not in ("rmse", "relative_rmse", "coverage", "converged")]
    rows = [
        [
            *(trial[name] for name in settings),
            *formatted([trial["rmse"]], ".4g"),
            *formatted([trial["coverage"]], ".1%"),
        ]
        for trial in trials
    ]
    caption = (
        "Each candidate filled observed entries that were hidden from it, in the shapes of the gaps. The one with the "
        "least error, in each feature's own deviations, was chosen. Its predictive deviations are multiplied by "
        f"{model.deviation_scale_:.3g} to cover 95%."
    )
    return [_listing(caption, [*settings, "error (RMS)", "within 95% intervals"], rows, "candidates")]


def parameters(model: Any) -> TextTable:
    defaults = type(model)().get_params(deep=False)
    lines = {name: _parameter(value) for name, value in model.get_params(deep=False).items()}
    changed = [name for name, text in lines.items() if text != _parameter(defaults[name])]
    return TextTable.of_lines("Values in bold differ from the default.", lines, bold=changed)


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
