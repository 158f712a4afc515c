"""Opening new files as a model's training files were opened."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr

from scalable_fa.data.files.heads import Head
from scalable_fa.data.files.opener import Paths, open_found, places_of
from scalable_fa.data.formats.opened import mark_of
from scalable_fa.data.formats.tables.folders import table_files
from scalable_fa.data.formats.tables.formulas import as_plain_text
from scalable_fa.data.formats.tables.padding import where_present
from scalable_fa.data.formats.tables.sources import NoRowsError
from scalable_fa.data.layout import Layout
from scalable_fa.data.locations import Place
from scalable_fa.data.reading import TEXT_OPTIONS, KeptReading, Reading
from scalable_fa.engine.system.doubts import DoubtError

Open = Callable[[Reading], Any]


def model_columns(layout: Layout | None) -> list[str]:
    """The columns that a model reads of a table; none if its features do not all have names."""
    labels = None if layout is None else layout.column_labels()
    return list(labels) if labels is not None and labels.inferred_type == "string" else []


def open_alike(
    path: Paths,
    said: Reading,
    layout: Layout | None,
    also: tuple[str, ...] = (),
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Open files for the model that has this `layout`. Each option that the call has `said` replaces the model's.

    Where only some columns of a table are read, those in `also` are among them.
    """
    return open_found_alike(path, places_of(path, storage_options), said, layout, also)


def open_found_alike(
    path: Paths, places: list[Place], said: Reading, layout: Layout | None, also: tuple[str, ...] = ()
) -> Any:
    """`open_alike`, given some of the `places` that were found for a path."""
    tables = table_files(places)
    open_by = partial(open_found, path, places, tables)
    if layout is None:
        return open_by(replace(said, variables=said.variables and (*said.variables, *also)))
    kept = layout.reading or KeptReading()
    if tables:
        return _open_table(open_by, tables[0], said, layout, also)
    needed: dict[str, Any] = {"missing_value": kept.missing_value, "valid_range": kept.valid_range}
    if kept.kind == "anndata":
        with suppress(ValueError):  # a file that is an AnnData must have the layer, or its X would be taken for it
            if (mark := mark_of(open_by(Reading()))) and mark.kind == "anndata":
                needed["variables"] = kept.variables
    wanted: dict[str, Any] = {"concat_dim": kept.concat_dim if len(places) > 1 else None}
    wanted["variables"] = () if kept.kind == "table" else kept.variables and (*kept.variables, *also)
    chosen = needed | said.given
    if said.variables:
        chosen["variables"] = (*said.variables, *also)
    readings = [wanted | chosen | {"sel": {**kept.sel, **said.sel}}, wanted | chosen, chosen]
    with where_present(model_columns(layout)):
        return _first_that_opens(open_by, [Reading(**options) for options in readings])


def _open_table(open_by: Open, first: Place, said: Reading, layout: Layout, also: tuple[str, ...]) -> xr.DataArray:
    kept = layout.reading or KeptReading()
    columns = list(said.variables or model_columns(layout) or (kept.variables if kept.kind == "table" else ()))
    columns += also if columns else ()
    options: dict[str, Any] = {"missing_value": kept.missing_value}
    if dialect := {name: value for name, value in kept.given.items() if name in TEXT_OPTIONS}:
        head = Head.of(first)
        is_result = head.names_as_written(list(as_plain_text(columns))) and head.checksum != kept.head
        if head.suffix == kept.suffix and not is_result:
            options |= dialect
    options |= said.given | {"variables": columns}
    reading = Reading(**options)
    labels = said.index or tuple(name for name in kept.index if name not in columns)
    with where_present(() if said.variables else model_columns(layout)):
        return _first_that_opens(open_by, [replace(reading, index=labels), reading])


def _first_that_opens(open_by: Open, readings: list[Reading]) -> Any:
    """New files need not have the labels or the levels that the model's had, so later `readings` ask for less."""
    for reading in readings:
        if reading == readings[-1]:
            break
        try:
            return open_by(reading)
        except (DoubtError, NoRowsError):
            raise
        except ValueError:
            continue
    return open_by(readings[-1])
