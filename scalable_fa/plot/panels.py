"""Which patterns to draw, and where each goes in the figure."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.features import safe_divide
from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.models.checks import check_choice
from scalable_fa.models.mixture import MixtureOfFactorAnalyzers
from scalable_fa.plot.arguments import check_model, choose
from scalable_fa.plot.canvas import grid_of_axes
from scalable_fa.plot.fields import draw_field, panel_size
from scalable_fa.plot.geography import map_dimensions
from scalable_fa.plot.text import component_label, literal, position_text

MOST_VIEWS = 4
KINDS = {
    "component": "loading",
    "regression": "regression",
    "correlation": "correlation",
    "mean": "mean anomaly [deviations]",
}


def patterns(
    model: Any,
    components: Any = None,
    *,
    kind: str = "component",
    clusters: Any = None,
    variables: Any = None,
    select: Mapping[Hashable, Any] | None = None,
    ax: Any = None,
) -> Array:
    """Patterns as maps or, over one dimension, as lines or bars. Masked features are grey.

    Parameters
    ----------
    model : fitted model
    components, clusters : a number or several
        By default the first four components; of a mixture, the first two in each of the first six clusters.
    kind : "component", "regression", "correlation" or "mean"
        As for `model.patterns`. "mean" is a cluster's mean less the overall one, in deviations.
    variables : a name or several
        By default a Dataset's first four.
    select : dict, optional
        Labels along feature dimensions, as for `DataArray.sel`. Of the dimensions that a map has no room for,
        a few evenly spread positions are drawn, and named in the titles.
    ax : Axes, array of Axes or Figure, optional
        As many Axes as there are panels, or an empty Figure to divide. By default a new pyplot figure.

    Returns
    -------
    array of Axes
        In two dimensions, in the order of cluster, component, variable and level.
    """
    check_model(model, "patterns")
    check_choice("kind", kind, KINDS)
    fields = _selected(_fields(model, kind, variables), select or {})
    views = [view for field in fields for view in _views(field, max(1, MOST_VIEWS // len(fields)))]
    subjects = _subjects(model, kind, components, clusters, len(views))
    shape = _arrangement(subjects, len(views))
    width, height = np.max([panel_size(field.isel(subjects[0])) for field, _ in views], axis=0)
    axes = grid_of_axes(ax, shape, (shape[1] * width, shape[0] * height))
    for row, subject in zip(axes.reshape(len(subjects), -1), subjects, strict=True):
        for panel, (field, where) in zip(row, views, strict=True):
            draw_field(panel, field.isel(subject), _quantity(field, kind), 1 if kind == "correlation" else None)
            panel.set_title("\n".join(filter(None, [_subject_label(model, subject), where])), size="medium")
    return axes


def _fields(model: Any, kind: str, variables: Any) -> list[xr.DataArray]:
    labelled = _cluster_anomalies(model) if kind == "mean" else model.patterns(kind)
    fields = dict(labelled.items()) if isinstance(labelled, xr.Dataset) else {labelled.name: labelled}
    names = list(fields) if variables is None else [variables] if isinstance(variables, str) else list(variables)
    if not names or any(name not in fields for name in names):
        known = listing(name for name in fields if name is not None)
        raise ValueError(f"The model does not have the variables {listing(names)}. It has: {known}.")
    if isinstance(labelled, xr.Dataset) and not any(field.dims for field in model.layout_.fields):
        return [labelled[names].to_dataarray("variable").drop_attrs()]  # the columns of a table
    return [fields[name] for name in (names[:MOST_VIEWS] if variables is None else names)]


def _cluster_anomalies(model: Any) -> Any:
    check_model(model, 'kind="mean"', MixtureOfFactorAnalyzers, "MixtureOfFactorAnalyzers")
    departures = (model.means_ - model.mean_) * model.feature_weights_ / model.scale_
    return model.layout_.label(safe_divide(departures, np.sqrt(model.feature_variance_)), ("cluster",), attrs=False)


def _feature_dims(field: xr.DataArray) -> list[Hashable]:
    return [dim for dim in field.dims if dim not in ("cluster", "component")]


def _selected(fields: list[xr.DataArray], select: Mapping[Hashable, Any]) -> list[xr.DataArray]:
    known = list(dict.fromkeys(dim for field in fields for dim in _feature_dims(field)))
    for dim, label in select.items():
        if dim not in known:
            raise ValueError(f"There is no feature dimension {dim!r}. There are: {listing(known)}.")
        labels = [label] if np.ndim(label) == 0 and not isinstance(label, slice) else label
        try:
            fields = [field.sel({dim: labels}) if dim in field.dims else field for field in fields]
        except (KeyError, IndexError):
            raise ValueError(f"There is no {label!r} along {dim!r}.") from None
        if not all(field.size for field in fields):
            raise ValueError(f"{label!r} selects nothing along {dim!r}.")
    return fields


def _views(field: xr.DataArray, most: int) -> list[tuple[xr.DataArray, str]]:
    """Cuts of a field with at most two feature dimensions, each with the words that say which it is."""
    dims = _feature_dims(field)
    drawn = map_dimensions(field, [dim for dim in dims if field.sizes[dim] > 1]) or dims[-1:]
    fixed = {dim: field.sizes[dim] for dim in dims if dim not in drawn}
    count, views = math.prod(fixed.values()), []
    for number in np.linspace(0, count - 1, min(count, most)).astype(int):
        place = dict(zip(fixed, np.unravel_index(number, tuple(fixed.values())), strict=True))
        words = [] if field.name is None else [str(field.name)]
        words += [f"{dim} = {position_text(field, dim, int(at))}" for dim, at in place.items()]
        views.append((field.isel(place).transpose(..., *drawn), literal(", ".join(words), 48)))
    return views


def _subjects(model: Any, kind: str, components: Any, clusters: Any, views: int) -> list[dict[str, int]]:
    if not isinstance(model, MixtureOfFactorAnalyzers):
        if clusters is not None:
            raise ValueError(f"{type(model).__name__} has no clusters.")
        return [{"component": number} for number in choose(components, model.n_components_, 4)]
    groups = choose(clusters, len(model.weights_), 6, "clusters")
    if kind == "mean":
        return [{"cluster": group} for group in groups]
    numbers = choose(components, model.n_components_, 2 if views <= 2 else 1)
    return [{"cluster": group, "component": number} for group in groups for number in numbers]


def _arrangement(subjects: list[dict[str, int]], views: int) -> tuple[int, int]:
    """A row for each cluster or component, unless that leaves a single long column."""
    count, rows = len(subjects) * views, len({next(iter(subject.values())) for subject in subjects})
    if rows == count:
        rows //= next((columns for columns in (2, 3) if count % columns == 0), 1)
    return rows, count // rows


def _subject_label(model: Any, subject: dict[str, int]) -> str:
    words = []
    if "cluster" in subject:
        words.append(f"cluster {subject['cluster']} ({model.weights_[subject['cluster']]:.0%} of rows)")
    if "component" in subject:
        words.append(component_label(model, subject["component"]))
    return ", ".join(words)


def _quantity(field: xr.DataArray, kind: str) -> str:
    units = field.attrs.get("units") if kind == "regression" else None
    return f"{KINDS[kind]} [{literal(units, 24)}]" if units else KINDS[kind]
