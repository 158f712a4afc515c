"""Whatever the caller has, a model or labelled maps, as the fields that `patterns` is to draw."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.moments.features import safe_divide
from scalable_fa.algebra.notes import listing
from scalable_fa.data.align.axes import axis_of
from scalable_fa.data.pairs import FIELD_NAMES
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.core.estimator import Estimator, fields_of
from scalable_fa.models.mixture import MixtureOfFactorAnalyzers
from scalable_fa.plot.canvas import check_model, literal, shorten
from scalable_fa.plot.layers import MARKED

MOST_VIEWS = 4
SUBJECTS = ("cluster", "component")
NOT_FEATURES = {*SUBJECTS, "quantile", "other_component", "unrotated_component"}
KINDS = {"component": "loading", "regression": "regression", "correlation": "correlation", "mean": "mean"}
KINDS |= {
    "homogeneous": "correlation with the field's own score",
    "heterogeneous": "correlation with the other's score",
}
REGRESSED = {None: "slope", "regression": "slope", "correlation": "correlation"}  # the variables of `regress`


@dataclass(frozen=True)
class Maps:
    """One variable's patterns, and the `quantity` that labels their colours.

    `centred` says that zero belongs in the middle of the colours, and `limit` how far the values can be from it.
    """

    field: xr.DataArray
    quantity: str
    centred: bool
    limit: float | None = None


def gather(source: Any, kind: str | None, variables: Any, stipple: Any, significance: float = 0.05) -> list[Maps]:
    """The chosen variables' patterns. Those to be stippled have the coordinate `MARKED`."""
    if not 0 < significance < 1:
        raise ValueError(f"significance must lie between 0 and 1, not {significance!r}.")
    if isinstance(source, Estimator) and len(fields_of(source)) > 1:
        return _of_both_fields(source, kind, variables, stipple, significance)
    title: str | None = None
    if not isinstance(source, xr.DataArray | xr.Dataset):
        labelled, title = _of_model(source, kind or "component")
    elif isinstance(source, xr.Dataset) and _is_regression(source, variables):
        check_choice("kind", kind, REGRESSED)
        title = REGRESSED[kind]
        labelled = family(source, title)
        stipple = family(source, "p_value") if stipple is None or stipple is True else stipple
    elif kind is None:
        labelled = source
    else:
        raise ValueError("kind applies to a model or to the result of regress. Choose among maps with variables=.")
    fields = [_with_marks(field, stipple, significance) for field in _variables(labelled, variables)]
    if isinstance(labelled, xr.Dataset) and not any(map(feature_dims, fields)):
        fields = [_as_columns(fields)]
    elif variables is None:
        fields = fields[:MOST_VIEWS]
    return [_described(field, title) for field in fields]


def feature_dims(field: xr.DataArray) -> list[Hashable]:
    """The dimensions that a pattern extends over."""
    return [dim for dim in field.dims if dim not in NOT_FEATURES]


def _of_both_fields(
    model: Estimator, kind: str | None, variables: Any, stipple: Any, significance: float
) -> list[Maps]:
    """The first field's patterns and then the second's, each with the field's letter before its name."""
    if not (stipple is None or stipple is False or (isinstance(stipple, tuple | list) and len(stipple) == 2)):
        raise TypeError("With two fields, stipple must be a pair, of which either may be None.")
    held = [[item.name for item in field.layout_.fields] for field in fields_of(model)]
    wanted = None if variables is None else np.ravel(variables).tolist()
    if wanted is not None and not (wanted and set(wanted) <= {*held[0], *held[1]}):
        raise ValueError(
            f"The fields do not have the variables {listing(wanted)}. They have: {listing(held[0] + held[1])}."
        )
    maps = []
    for letter, field, names, marks in zip(FIELD_NAMES, fields_of(model), held, stipple or (None, None), strict=True):
        own = wanted and [name for name in wanted if name in names]
        if own == []:
            continue
        found = gather(field, kind, own, marks, significance)
        for item in found if own else found[: MOST_VIEWS // 2]:
            name = letter if item.field.name is None else f"{letter}: {item.field.name}"
            maps.append(replace(item, field=item.field.rename(name)))
    return maps


def _of_model(model: Any, kind: str) -> tuple[Any, str]:
    check_model(model, "patterns")
    check_choice("kind", kind, KINDS)
    if kind != "mean" or not isinstance(model, MixtureOfFactorAnalyzers):
        return model.patterns(kind), KINDS[kind]
    departures = (model.means_ - model.mean_) * model.feature_weights_ / model.scale_
    in_deviations = safe_divide(departures, np.sqrt(model.feature_variance_))
    layout = model.layout_.avoiding(SUBJECTS)
    return layout.label(in_deviations, ("cluster",), attrs=False), "mean anomaly [SD]"


def _is_regression(dataset: xr.Dataset, variables: Any) -> bool:
    """Whether this is a result of `regress`, unless the caller names its variables in full."""
    names = [str(name) for name in dataset.data_vars]
    tested = any(name.startswith("slope") and name.replace("slope", "p_value", 1) in names for name in names)
    return tested and (variables is None or not set(np.ravel(variables)) <= set(names))


def family(dataset: xr.Dataset, stem: str) -> Any:
    """The variable `stem`, or else those that are named `stem_NAME`, each under its NAME."""
    if stem in dataset:
        return dataset[stem].rename(None)
    names = {name: str(name).removeprefix(f"{stem}_") for name in dataset if str(name).startswith(f"{stem}_")}
    return dataset[list(names)].rename(names)


def _variables(labelled: Any, variables: Any) -> list[xr.DataArray]:
    fields = dict(labelled.items()) if isinstance(labelled, xr.Dataset) else {labelled.name: labelled}
    if variables is None:
        # A Dataset of results also holds numbers that are no patterns, such as each component's variance.
        names = [name for name, field in fields.items() if "component" in field.dims] or list(fields)
        if "components" in fields:
            names = [name for name in names if feature_dims(fields[name])]
        elif any(str(name).startswith("components_") for name in names):
            names = [name for name in names if str(name).startswith("components_")]
    else:
        names = [variables] if isinstance(variables, str) else list(variables)
    if not names or any(name not in fields for name in names):
        known = listing(name for name in fields if name is not None)
        raise ValueError(f"The patterns do not have the variables {listing(names)}. They have: {known}.")
    return [_with_subjects(fields[name]) for name in names]


def _with_subjects(field: xr.DataArray) -> xr.DataArray:
    """A field that was cut down to one component or cluster has that dimension again."""
    return field.expand_dims([dim for dim in SUBJECTS if dim in field.coords and not field[dim].ndim])


def _with_marks(field: xr.DataArray, stipple: Any, significance: float) -> xr.DataArray:
    """The field with `MARKED`: 1 or 0 for each cell, and NaN for a component that `stipple` does not cover."""
    if stipple is None or stipple is False:
        return field
    if isinstance(stipple, xr.Dataset):
        stipple = family(stipple, "p_value") if _is_regression(stipple, None) else stipple
    if isinstance(stipple, xr.Dataset):
        if field.name not in stipple:
            raise ValueError(f"stipple has no variable {field.name!r}, only {listing(stipple.data_vars)}.")
        stipple = stipple[field.name]
    if not isinstance(stipple, xr.DataArray):
        raise TypeError(f"stipple must be labelled p-values or booleans, or False, not {type(stipple).__name__}.")
    marks = _with_subjects(stipple if stipple.dtype == bool else stipple < significance).astype(np.float32)
    marks = marks.reindex({dim: field[dim] for dim in SUBJECTS if dim in marks.indexes and dim in field.dims})
    shared = [dim for dim in marks.dims if dim in marks.indexes and dim in field.indexes]
    try:
        marks = marks.sel({dim: field[dim].values for dim in shared if not marks[dim].equals(field[dim])})
        return field.assign_coords({MARKED: marks.variable.set_dims(field.sizes)})
    except (KeyError, ValueError):
        raise ValueError(
            f"stipple, with sizes {dict(marks.sizes)}, is not on the grid of the patterns, {dict(field.sizes)}."
        ) from None


def _as_columns(fields: list[xr.DataArray]) -> xr.DataArray:
    """The columns of a table, which each have one number for a component, as one field."""
    joined = xr.concat(fields, "variable", coords=[MARKED] if MARKED in fields[0].coords else "minimal")
    units = {field.attrs.get("units") for field in fields}
    joined.attrs = {"units": units.pop()} if len(units) == 1 else {}
    return joined.assign_coords(variable=[str(field.name) for field in fields]).rename(None)


def _described(field: xr.DataArray, title: str | None) -> Maps:
    """Without a `title`, the field's own attributes say what it is."""
    title = title or str(field.attrs.get("long_name", field.name or ""))
    units = str(field.attrs.get("units") or "1")
    text = shorten(title, 90) + ("" if units == "1" else f" [{shorten(units, 24)}]")
    quantity = "\n".join(literal(line) for line in textwrap.wrap(text, 30))
    if "component" in field.dims:
        centred = not str(field.name).startswith("p_value")
    else:
        centred = bool((field < 0).any() and (field > 0).any()) or "anomal" in title
    correlation = title.rpartition(": ")[2].startswith("correlation") or str(field.name).startswith("correlation")
    return Maps(field, quantity, centred, 1 if correlation else None)


def selected(maps: list[Maps], select: Mapping[Hashable, Any]) -> list[Maps]:
    """The patterns at some labels. A dimension with one label left stays, so that a title can name it."""
    known = list(dict.fromkeys(dim for item in maps for dim in item.field.dims if dim not in SUBJECTS))
    for dim, label in select.items():
        if dim not in known:
            raise ValueError(f"There is no feature dimension {dim!r}. There are: {listing(known)}.")
        try:
            maps = [
                replace(item, field=at_labels(item.field, dim, label)) if dim in item.field.dims else item
                for item in maps
            ]
        except (KeyError, IndexError):
            raise ValueError(f"There is no {label!r} along {dim!r}.") from None
        if not all(item.field.size for item in maps):
            raise ValueError(f"{label!r} selects nothing along {dim!r}.")
    return maps


def at_labels(field: xr.DataArray, dim: Hashable, label: Any) -> xr.DataArray:
    """A range of numbers is taken as `open_data` takes it: in either order, and across the seam of the longitudes."""
    if not isinstance(label, slice):
        return field.sel({dim: [label] if np.ndim(label) == 0 else label})
    if dim in field.coords and field[dim].dtype.kind in "iuf" and label.step is None:
        return field.isel({dim: axis_of(field[dim]).places(label)})
    return field.sel({dim: label})
