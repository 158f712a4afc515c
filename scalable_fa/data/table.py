"""Any input as a `Table`: a matrix for the engine, and the labels to put on its results."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.match import differing_scalars, is_occasion, match, named_columns
from scalable_fa.data.align.names import are_names
from scalable_fa.data.align.regions import cut_to_model
from scalable_fa.data.areas import extents_from_bounds
from scalable_fa.data.cf import grids
from scalable_fa.data.cf.conventions import choose_variables, sample_dimensions
from scalable_fa.data.cf.dates import with_date_labels
from scalable_fa.data.cf.variables import doubts_about_variables, measurements, numeric_dates, with_fixed_grid
from scalable_fa.data.columns import is_table_array, open_for_model
from scalable_fa.data.files.opener import as_input
from scalable_fa.data.files.watch import Watch
from scalable_fa.data.formats.cells import annotations_in, is_cells, possible_weights, without_annotations
from scalable_fa.data.formats.decoding import descriptive
from scalable_fa.data.formats.frames import categories_in
from scalable_fa.data.formats.internals import is_loaded
from scalable_fa.data.formats.objects import Annotated, as_part, column_names, gives_lazy_results, variable_part
from scalable_fa.data.formats.opened import Opened, mark_of, with_gaps
from scalable_fa.data.layout import Field, Layout, description, renamed, renaming
from scalable_fa.data.reading import KeptReading
from scalable_fa.engine.budget.sizes import check_chunk_count, check_fits, check_lengths, check_width
from scalable_fa.engine.matrix import Matrix, Part

Dims = Hashable | Sequence[Hashable] | None
ONE_SAMPLE = "__sample__"  # the dimension lent to an input that is a single map


@dataclass(frozen=True)
class Table:
    """`labels` is the xarray input cut down to the variables in use, or None for an unlabelled one."""

    matrix: Matrix
    layout: Layout
    lazy: bool
    labels: xr.Dataset | None = None
    doubts: tuple[str, ...] = ()  # warnings about what was taken from the input, for a fit to give and to keep
    judged_whole: bool = False  # whether the caller has already seen to any chunks that are absent
    row_index: pd.Index | None = None  # a DataFrame's
    fitted_dims: tuple[Hashable, ...] = ()  # the sample dimensions in the order of the model's fit, if it had the same
    watch: Watch = field(default_factory=Watch)  # shared by all tables that are made from this one

    @property
    def sized(self) -> bool:
        return not math.isnan(self.matrix.shape[0])

    def with_sizes(self) -> Table:
        """The table with its row count known, which for some Dask arrays costs a pass."""
        if self.sized:
            return self
        parts = tuple(replace(part, source=part.source.copy().compute_chunk_sizes()) for part in self.matrix.parts)
        _check_shape((parts[0].sample_shape[0], self.layout.width))
        return replace(self, matrix=replace(self.matrix, parts=parts))

    def per_row(self, values: Any, name: str, dim: str | None = None, units: str | None = None) -> Any:
        """A result for each sample, along an optional extra dimension, with the input's sample coordinates."""
        if self.labels is None:
            return values
        coords = self.sample_coords()
        names = renaming([*coords, *self.layout.sample_dims], [name, dim])
        dims = (*(names.get(key, key) for key in self.layout.sample_dims), *filter(None, [dim]))
        result = xr.DataArray(values, renamed(coords.to_dataset(), names).coords, dims, name=name)
        result.name = name
        result.attrs = description(name.replace("_", " "), units)
        return self.without_lent(result.assign_coords({dim: np.arange(values.shape[-1])}) if dim else result)

    def like_input(self, values: Any, title: str | None = None, units: str | None = None) -> Any:
        """Values for each sample and each of the model's features, arranged and labelled as the input is.

        They cover the features that both have. With a `title` they are another quantity, in these `units` or else the
        input's, without its other attributes.
        """
        if (order := self.matrix.order) is not None:
            back = np.argsort(order)[np.count_nonzero(order < 0) :]
            if isinstance(values, da.Array):
                chunks = (*values.chunks[:-1], (len(back),))
                values = values.map_blocks(np.take, back, axis=-1, chunks=chunks, meta=values._meta)
            else:
                values = values[..., back]
            return self.shared_labels().like_input(values, title, units)
        if self.labels is None:
            return values
        layout = self.layout.described(title, lambda item: units or item.units) if title else self.layout
        flat = replace(layout, kind="dataset").label(values, self.layout.sample_dims)
        variables = {
            name: flat[name].variable.transpose(*item.dims)
            for name, item in self.labels.data_vars.items()
            if name in flat
        }
        coords = self.labels.drop_vars(annotations_in(self.labels)).coords
        if self.layout.kind == "dataset":
            return self.without_lent(xr.Dataset(variables, coords, self.labels.attrs))
        (original,) = self.labels.data_vars.values()
        variable = flat[self.layout.fields[0].name].variable.transpose(*original.dims)
        result = xr.DataArray(variable, coords)
        result.name = self.layout.fields[0].name
        return self.without_lent(result)

    def shared_labels(self) -> Table:
        """A matched table with the labels of only those of its features that the model has, in its own order.

        It is for labelling results: its matrix is as it was stored.
        """
        order = self.matrix.order
        table = replace(self, matrix=replace(self.matrix, order=None))
        if order is None or len(columns := np.sort(order[order >= 0])) == self.layout.width:
            return table
        (item,) = self.layout.fields
        places = {item.dims[0]: columns}
        fields = (replace(item, shape=(len(columns),)),)
        layout = replace(self.layout, fields=fields, coords=self.layout.coords.isel(places))
        return replace(table, layout=layout, labels=None if self.labels is None else self.labels.isel(places))

    def label_names(self) -> list[Hashable]:
        """The names of the columns, or of the levels of an index, that label the rows of a table."""
        if self.labels is None:
            return [] if self.row_index is None else [name for name in self.row_index.names if name is not None]
        of_table = self.layout.kind == "array"
        return [name for name, item in self.labels.coords.items() if of_table and item.dims == ("row",)]

    def row_labels(self, names: Sequence[Hashable]) -> pd.Index:
        """Read some of the labels that `label_names` lists, as one index."""
        if self.labels is not None:
            levels = [pd.Index(self.labels[name].values, name=name) for name in names]
        else:
            assert self.row_index is not None
            levels = [self.row_index.get_level_values(name) for name in names]
        return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)

    def sample_coords(self) -> xr.Coordinates:
        assert self.labels is not None
        others = set(self.labels.dims) - set(self.layout.sample_dims)
        coords = self.labels.coords.to_dataset().drop_dims(others, errors="ignore")
        return coords.drop_vars([name for name in coords.coords if grids.is_grid_mapping(name, coords[name])]).coords

    @staticmethod
    def without_lent(result: Any) -> Any:
        return result.squeeze(ONE_SAMPLE, drop=True) if ONE_SAMPLE in result.dims else result


def open_table(data: Any, dim: Dims = None) -> Table:
    """An input to fit. One that is a table already stays as it is."""
    if isinstance(data, Table):
        return data
    data = as_input(data)
    table = _open(data, dim)
    reading = _reading_to_keep(data, table)
    return table if reading is None else replace(table, layout=replace(table.layout, reading=reading))


def _reading_to_keep(data: Any, table: Table) -> KeptReading | None:
    """What of the way in which an input was read holds for new input too; or None if there is nothing."""
    mark = mark_of(data)
    categories = categories_in(data.data if isinstance(data, Opened) else data)
    if mark is None:
        return KeptReading(kind="table", categories=categories) if categories else None
    layout = table.layout
    coords = layout.coords.variables
    # A selection of samples, or of one run, is of this input alone.
    sel = {
        name: wanted if isinstance(wanted, slice) else np.asarray(wanted).tolist()
        for name, wanted in mark.sel.items()
        if name in coords
        and coords[name].dtype.kind in "iufUO"
        and (coords[name].ndim or not is_occasion(layout, name))
    }
    fitted = {item.name for item in layout.fields}
    variables = tuple(name for name in mark.variables if name in fitted or None in fitted)
    labels = table.labels
    texts = [str(name) for name in table.label_names() if labels is not None and labels[name].dtype == object]
    categories = categories or dict(mark.categories)
    kept = replace(mark, sel=sel, variables=variables, categories=categories, text_labels=tuple(texts))
    return kept if kept.given or categories or texts else None


def _open(data: Any, dim: Dims) -> Table:
    if not isinstance(data, xr.DataArray | xr.Dataset):
        return _unlabelled(data)
    if is_table_array(data) and dim in (None, "row", ["row"]):
        table = _labelled(_as_dataset(data.rename(None)), ["__values__"], ("row",), is_dataset=False)
        return replace(table, layout=replace(table.layout, kind="array"))  # whose columns go by name
    dataset = _as_dataset(data)
    measured = measurements(dataset)
    dims = sample_dimensions(dataset[measured], dim)
    names = [name for name in measured if set(dims) <= set(dataset.variables[name].dims)]
    if not names:
        raise ValueError(f"No variable has all of the sample dimensions {listing(dims)}.")
    # Dates and short labels beside the data are not numeric variables, but complex ones are numbers left out.
    numeric = [name for name in measured if _holds_numbers(dataset.variables[name])]
    misshapen = [name for name in numeric if not set(dims) <= set(dataset.variables[name].dims)]
    names = [name for name in numeric if name not in misshapen] or names
    dates = numeric_dates(dataset, names, dims)
    names = [name for name in names if name not in dates]
    table = _labelled(dataset.set_coords(dates), names, dims, isinstance(data, xr.Dataset))
    return replace(table, doubts=(*table.doubts, *doubts_about_variables(dataset, names, dims, misshapen, dates)))


def _holds_numbers(variable: xr.Variable) -> bool:
    if variable.dtype != object or not is_loaded(variable):
        return variable.dtype.kind in "biufc"
    return any(isinstance(value, Number | np.bool_) and value == value for value in variable.values.flat)


def match_table(data: Any, expected: Layout, who: str, dim: Dims = None, needed: Array | None = None) -> Table:
    """An input to a fitted model, with its columns in the model's order. A larger region is cut to the model's.

    Named features are cut only as they are read, by the matrix's `order`. By default all are `needed`.
    """
    data = open_for_model(data, expected)
    by_name = are_names(expected.column_labels())
    if expected.kind != "array" and not by_name and (table := _by_column_name(data, expected)):
        return table
    if is_table_array(data) and expected.column_labels() is not None:
        table = open_table(data)
    elif expected.kind == "array" or not isinstance(data, xr.DataArray | xr.Dataset):
        table = open_table(data, dim)
    else:
        dataset = _as_dataset(data)
        names = _matching_variables(dataset, expected, isinstance(data, xr.Dataset) and not is_cells(data))
        for key, item in zip(names, expected.fields, strict=True):
            if absent := [name for name in item.dims if name not in dataset[key].dims]:
                raise ValueError(
                    f"The grid of the data is not the model's: it has dimensions {listing(dataset[key].dims)} and "
                    f"lacks {listing(absent)}. If only the names differ, rename them; otherwise regrid it first."
                )
        samples = [
            [name for name in dataset[key].dims if name not in item.dims]
            for key, item in zip(names, expected.fields, strict=True)
        ]
        if any(set(dims) != set(samples[0]) for dims in samples):
            raise ValueError(f"The variables {listing(names)} do not all have the same sample dimensions.")
        doubts = differing_scalars(expected, dataset)
        by_name = by_name and all(are_names(dataset.indexes.get(name)) for name in expected.fields[0].dims)
        dataset = (dataset if by_name else cut_to_model(dataset, names, expected))[names]
        if not samples[0]:
            dataset, samples[0] = dataset.expand_dims(ONE_SAMPLE), [ONE_SAMPLE]
        table = _labelled(dataset, names, tuple(samples[0]), isinstance(data, xr.Dataset))
        fitted_dims = tuple(expected.sample_dims) if set(expected.sample_dims) == set(samples[0]) else ()
        table = replace(table, doubts=(*table.doubts, *doubts), fitted_dims=fitted_dims)
    order = match(expected, table.layout, who, np.ones(expected.width, bool) if needed is None else needed)
    return replace(table, matrix=replace(table.matrix, order=order))


def _by_column_name(data: Any, expected: Layout) -> Table | None:
    """A table whose columns name the features of a Dataset or a grid, without its other columns; or else None."""
    reading = mark_of(data) if isinstance(data, Opened) else None
    data = data.data if reading else data
    columns = column_names(data)
    if columns is None or (order := named_columns(expected, columns)) is None:
        return None
    if len(np.unique(order)) < len(order):
        raise ValueError(
            "The columns do not say which variable each belongs to. Add a level with the variables' names."
        )
    if len(order) < len(columns):
        if not isinstance(data, pd.DataFrame):
            return None
        data = data.iloc[:, np.sort(order)]
    table = _unlabelled(Opened(data, reading) if reading else data)
    ranks = np.argsort(np.argsort(order))
    return replace(table, matrix=replace(table.matrix, order=None if (np.diff(ranks) == 1).all() else ranks))


def _matching_variables(dataset: xr.Dataset, expected: Layout, named: bool) -> list[Hashable]:
    names = [item.name for item in expected.fields]
    if len(names) == len(dataset.data_vars) == 1 and not (named and expected.kind == "dataset"):
        return list(dataset.data_vars)
    if absent := [name for name in names if name not in dataset.data_vars]:
        raise ValueError(
            f"The model needs the variables {listing(absent)}, and the data has {listing(dataset.data_vars)}."
        )
    return names


def _as_dataset(data: xr.DataArray | xr.Dataset) -> xr.Dataset:
    if isinstance(data, xr.DataArray):
        name = "__values__" if data.name is None or data.name in data.coords else data.name
        return with_fixed_grid(without_annotations(data.to_dataset(name=name)))
    if {"format_version", "checksums"} <= set(data.attrs):
        raise ValueError("The input is a saved model, not data. Give the path of the data; sfa.load opens a model.")
    if not (dataset := choose_variables(without_annotations(data), [])).data_vars:
        raise ValueError("The dataset has no data variables.")
    return with_fixed_grid(with_date_labels(dataset))


def _unlabelled(data: Any) -> Table:
    if isinstance(data, Opened):
        table = _unlabelled(data.data)
        reading = replace(data.reading, categories=categories_in(data.data) or data.reading.categories)
        return replace(table, matrix=Matrix((with_gaps(table.matrix.parts[0], reading, column_names(data.data)),)))
    if isinstance(data, da.Array) and data.ndim == 2 and math.isnan(data.shape[1]):
        data = data.copy().compute_chunk_sizes()
    part = as_part(data)
    shape = part.source.shape
    if len(shape) != 2:
        remedy = "Reshape your data to (samples, features)" + (
            ", or pass an xarray.DataArray." if len(shape) > 2 else "."
        )
        raise ValueError(
            f"Expected a 2-D array, but the input has {len(shape)} dimensions, with shape {shape}. {remedy}"
        )
    _check_shape(shape)
    _check_size(Matrix((part,)))
    layout = Layout.plain(shape[1], column_names(data))
    if isinstance(data, Annotated):
        layout = replace(
            layout, coords=layout.coords.assign_coords(possible_weights(dict(data.var.items()), "feature"))
        )
    row_index = data.index if isinstance(data, pd.DataFrame) else None
    return Table(Matrix((part,)), layout, gives_lazy_results(data), row_index=row_index)


def _labelled(dataset: xr.Dataset, names: list[Hashable], dims: tuple[Hashable, ...], is_dataset: bool) -> Table:
    dataset = _with_bounds(dataset, names, dims)
    parts: list[Part] = []
    for name in names:
        variable = dataset[name].variable
        shown = None if name == "__values__" else name
        parts.append(variable_part(variable, shown, variable.get_axis_num(dims)))
    matrix = Matrix(tuple(parts))
    _check_shape((matrix.shape[0], min(part.width for part in parts)))
    _check_size(matrix)
    coords = _feature_coords(dataset, names, dims)
    fields = tuple(_field(name, dataset[name].variable, dims, coords) for name in names)
    layout = Layout("dataset" if is_dataset else "dataarray", fields, coords, dims)
    return Table(matrix, layout, any(dataset[name].chunks for name in names), dataset)


def _field(name: Hashable, variable: xr.Variable, dims: tuple[Hashable, ...], coords: xr.Dataset) -> Field:
    sizes = {dim: size for dim, size in variable.sizes.items() if dim not in dims}
    attrs = descriptive(variable.attrs) | _grid_references(variable, coords)
    return Field(None if name == "__values__" else name, tuple(sizes), tuple(sizes.values()), attrs)


def _with_bounds(dataset: xr.Dataset, names: list[Hashable], dims: tuple[Hashable, ...]) -> xr.Dataset:
    """Some variables, with the bounds of their grid, which xarray's selection leaves behind."""
    chosen = dataset[names]
    bounds = {grids.reference(item, "bounds") for item in chosen.coords.values() if set(item.dims) - set(dims)}
    return chosen.assign_coords({name: item for name, item in dataset.coords.variables.items() if name in bounds})


def _feature_coords(dataset: xr.Dataset, names: list[Hashable], dims: tuple[Hashable, ...]) -> xr.Dataset:
    """What a model keeps of the coordinates. Bounds shrink to the sizes of cells, and volumes are left out."""
    coords = dataset.coords.to_dataset().drop_dims(dims, errors="ignore")
    extents = extents_from_bounds(coords.coords)
    in_use = {dim for name in names for dim in dataset[name].dims}
    volumes = {grids.measures(grids.reference(dataset[name], "cell_measures")).get("volume") for name in names}
    coords = coords.drop_dims(set(coords.dims) - in_use).drop_vars(volumes & set(coords.coords))
    check_fits(coords.nbytes, "Reading the coordinates of the features", "Drop those that are not needed")
    # A grid mapping's value means nothing, and is often a byte or a gap that stores badly.
    mappings = {name: ((), 0, item.attrs) for name, item in coords.coords.items() if "grid_mapping_name" in item.attrs}
    return coords.assign_coords(mappings).assign_coords(extents).compute().copy(deep=True).drop_encoding()


def _grid_references(variable: xr.Variable, coords: xr.Dataset) -> dict[Hashable, str]:
    """The attributes that name a variable's grid mapping and cell areas, where these are among the coordinates."""
    references: dict[Hashable, str] = {}
    if (mapping := grids.reference(variable, "grid_mapping")) in coords.coords:
        references["grid_mapping"] = mapping
    if (area := grids.measures(grids.reference(variable, "cell_measures")).get("area")) in coords.coords:
        references["cell_measures"] = f"area: {area}"
    return references


def _check_size(matrix: Matrix) -> None:
    """Refuse a matrix that is beyond the limits, before anything is built for each of its features or chunks."""
    check_lengths([length for length in matrix.shape if not math.isnan(length)], "the input")
    check_width(matrix.shape[1])
    for part in matrix.parts:
        check_chunk_count(math.prod(map(len, part.chunks or ())), "the input")


def _check_shape(shape: tuple[int, ...]) -> None:
    for size, noun in zip(shape, ("sample", "feature"), strict=True):
        if size == 0:
            raise ValueError(
                f"The input is empty: it has 0 {noun}(s) (shape={shape}) while a minimum of 1 is required."
            )
