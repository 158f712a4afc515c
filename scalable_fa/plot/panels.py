"""Patterns as a figure: which panel shows what, and how the panels share their colours."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.core.estimator import Estimator
from scalable_fa.models.mixture import MixtureOfFactorAnalyzers
from scalable_fa.plot.canvas import choose, grid_of_axes, literal, may_resize, place_text, position_text
from scalable_fa.plot.colours import Colouring, Scale
from scalable_fa.plot.fields import draw_field, panel_size
from scalable_fa.plot.geography import EASTWARD, NORTHWARD, map_dimensions, spanned
from scalable_fa.plot.globe import has_projection
from scalable_fa.plot.layers import MARKED
from scalable_fa.plot.layout import fit_figure, has_room_for_bar, is_axes, is_constrained
from scalable_fa.plot.selection import MOST_VIEWS, SUBJECTS, Maps, feature_dims, gather, selected

MOST_OF_A_RANGE = 24  # panels
Subject = dict[str, int]  # a position along "cluster", "component" or both


def patterns(
    model: Any,
    components: Any = None,
    *,
    kind: str | None = None,
    clusters: Any = None,
    variables: Any = None,
    select: Mapping[Hashable, Any] | None = None,
    projection: Any = None,
    contours: str | None = None,
    levels: Any = None,
    cmap: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar: str | bool = "each",
    stipple: Any = None,
    significance: float = 0.05,
    aspect: float | str | None = None,
    ax: Any = None,
) -> Array:
    """Patterns as maps or, over one dimension, as lines or bars. Masked features are grey.

    Parameters
    ----------
    model : fitted model, DataArray or Dataset
        A model; or labelled maps, such as a result of `patterns`, `regress` or `bootstrap`.
    components, clusters : a number or several
        By default the first four components; of a mixture, the first two in each of the first six clusters.
    kind : "component", "regression", "correlation" or "mean", optional
        As for `model.patterns`, but a mixture's "mean" is each cluster's less the overall one, in standard
        deviations. Of a result of `regress`, the slope is drawn, or else the "correlation". MCA and CCA also have
        "homogeneous" and "heterogeneous"; their two fields are drawn side by side, and `stipple` is a pair.
    variables : a name or several
        By default a Dataset's first four.
    select : dict, optional
        Labels along feature dimensions, as for `DataArray.sel`. Of a dimension that a map has no room for, such as
        a level or a lag, each selected label gets a panel, though a range gets at most 24. Without a selection, a few
        evenly spread positions are drawn. The titles name them.
    projection : cartopy.crs.Projection, optional
        That of the new axes. Cartopy's axes may also be given as `ax`.
    contours : "filled", "lines" or "both", optional
        By default each cell has its own colour. "lines" draws labelled contours over the cells.
    levels : int or rising values, optional
        The most bands of colour, or their edges.
    cmap : a Matplotlib colour map or its name, optional
    vmin, vmax : float, optional
        The ends of the colours. Those of a pattern are centred on zero, unless both are given.
    colorbar : "each", "shared" or False
        With "shared", the panels that show one quantity in the same units get one scale and one bar.
    stipple : DataArray, Dataset or False, optional
        P-values, a result of `regress`, or booleans that say where to put dots. By default a regression's own.
    significance : float, default 0.05
        The p-value below which a cell is stippled.
    aspect : float, "equal" or "auto", optional
        As for `Axes.set_aspect`. By default a map keeps the shape of its region.
    ax : Axes, array of Axes or Figure, optional
        As many Axes as there are panels, or an empty Figure to divide. By default a new pyplot figure.

    Returns
    -------
    array of Axes
        In two dimensions, in the order of cluster, component, variable and level.
    """
    check_choice("colorbar", colorbar, ("each", "shared", True, False))
    colouring = Colouring(cmap, vmin, vmax, contours, levels)
    maps = selected(gather(model, kind, variables, stipple, significance), select or {})
    on_globe = is_on_globe(ax, projection)
    views = [view for item in maps for view in views_of(item, max(1, MOST_VIEWS // len(maps)), on_globe, select or {})]
    subjects = _subjects(maps[0].field, components, clusters, len(views))
    panels = [_panel(view, subject) for subject in subjects for view, _ in views]
    shape = _arrangement(subjects, len(views))
    width, height = np.max([panel_size(panel.field) for panel in panels], axis=0)
    resizable = may_resize(ax)
    axes = grid_of_axes(ax, shape, (shape[1] * width, shape[0] * height), subplot_kw={"projection": projection})
    draw_panels(list(axes.flat), panels, colouring, colorbar)
    for target, (subject, (_, where)) in zip(axes.flat, itertools.product(subjects, views), strict=True):
        target.set_title("\n".join(filter(None, [_subject_label(model, maps[0].field, subject), where])), size="medium")
        if aspect is not None:
            target.set_aspect(aspect)
    if not is_axes(ax):
        fit_figure(axes, resizable)
    return axes


def is_on_globe(ax: Any, projection: Any) -> bool:
    """Whether the maps have a projection: the one that is asked for, or that of the caller's axes."""
    given = [item for item in np.ravel(np.array(ax, object)) if hasattr(item, "transData")]
    if projection is not None and not all(getattr(item, "projection", None) == projection for item in given):
        raise ValueError("The axes given as ax do not have that projection. Give the projection or the axes, not both.")
    return projection is not None or any(map(has_projection, given))


def views_of(maps: Maps, most: int, on_globe: bool, select: Mapping[Hashable, Any]) -> list[tuple[Maps, str]]:
    """Cuts of a field with at most two feature dimensions, each with the words that say which it is.

    There is one for every label that `select` has left. Other dimensions add cuts while there are fewer than `most`.
    """
    field = maps.field
    dims = feature_dims(field)
    horizontal = [dim for dim in dims if dim in spanned(field, (*NORTHWARD, *EASTWARD))]
    drawn = horizontal if on_globe and horizontal else [dim for dim in dims if field.sizes[dim] > 1]
    drawn = map_dimensions(field, drawn) or dims[-1:]
    fixed = {dim: size for dim, size in field.sizes.items() if dim not in (*drawn, *SUBJECTS)}
    wanted = {
        dim: _spread(size, MOST_OF_A_RANGE if isinstance(select[dim], slice) else size)
        for dim, size in fixed.items()
        if dim in select
    }
    others = {dim: size for dim, size in fixed.items() if dim not in wanted}
    numbers = _spread(math.prod(others.values()), max(1, most // math.prod(map(len, wanted.values()))))
    views = []
    for number, *positions in itertools.product(numbers, *wanted.values()):
        at_each = zip((*others, *wanted), (*np.unravel_index(number, tuple(others.values())), *positions), strict=True)
        place = dict(sorted(at_each, key=lambda item: field.dims.index(item[0])))
        words = [] if field.name is None else [str(field.name)]
        words += [place_text(field, dim, int(at)) for dim, at in place.items()]
        view = field.isel(place).transpose(..., *drawn)
        views.append((replace(maps, field=view), literal(", ".join(words), 48)))
    return views


def _spread(count: int, most: int) -> Array:
    """At most so many of some positions, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round(6).astype(int)


def _subjects(field: xr.DataArray, components: Any, clusters: Any, views: int) -> list[Subject]:
    if clusters is not None and "cluster" not in field.dims:
        raise ValueError("These patterns have no clusters.")
    most = {"cluster": 6, "component": 4 if "cluster" not in field.dims else 2 if views <= 2 else 1}
    wanted = {"cluster": clusters, "component": components}
    positions = {dim: _positions(field, dim, wanted[dim], most[dim]) for dim in SUBJECTS if dim in field.dims}
    return [dict(zip(positions, place, strict=True)) for place in itertools.product(*positions.values())]


def _positions(field: xr.DataArray, dim: str, wanted: Any, default: int) -> list[int]:
    """Where the wanted components or clusters are. Maps that were cut down to some keep their numbers."""
    labels = field[dim].values.tolist()
    if wanted is None or labels == list(range(len(labels))):
        return choose(wanted, len(labels), default, f"{dim}s")
    chosen = np.ravel(wanted).tolist()
    if not chosen or not set(chosen) <= set(labels):
        raise ValueError(f"{dim}s must be among {listing(labels)}, not {listing(chosen)}.")
    return [labels.index(label) for label in chosen]


def _panel(view: Maps, subject: Subject) -> Maps:
    field = view.field.isel(subject, missing_dims="ignore").compute()
    if MARKED in field.coords and field[MARKED].isnull().any():
        raise ValueError("stipple does not cover every component that is drawn. Choose them with components=.")
    return replace(view, field=field.astype(float))


def _arrangement(subjects: list[Subject], views: int) -> tuple[int, int]:
    """A row for each cluster or component, unless that leaves a single long column or row."""
    count = len(subjects) * views
    rows = len({next(iter(subject.values()), 0) for subject in subjects})
    if rows == count:
        rows //= next((columns for columns in (2, 3) if count % columns == 0), 1)
    elif len(subjects) == 1 and views > MOST_VIEWS:
        rows = count // next((columns for columns in (4, 3, 5, 2) if count % columns == 0), count)
    return rows, count // rows


def draw_panels(axes: list[Any], panels: list[Maps], colouring: Colouring, colorbar: str | bool) -> None:
    """Draw the panels in groups that have one scale: of colours for maps, and of heights for lines and bars."""
    groups: dict[Hashable, list[tuple[Any, Maps]]] = {}
    for number, (ax, panel) in enumerate(zip(axes, panels, strict=True)):
        groups.setdefault(panel.quantity if colorbar == "shared" else number, []).append((ax, panel))
    bars = []
    for group in groups.values():
        first = group[0][1]
        values = np.concatenate([panel.field.values.ravel() for _, panel in group])
        scale = colouring.scale(values, any(panel.centred for _, panel in group), first.limit)
        artists = {ax: draw_field(ax, panel.field, panel.quantity, scale) for ax, panel in group}
        coloured = [ax for ax, artist in artists.items() if artist is not None]
        curves = [ax for ax in artists if ax not in coloured]
        ends = [end for ax in curves for end in ax.get_ylim()]
        for ax in curves:
            ax.set_ylim(min(ends), max(ends))
        if colorbar and coloured:
            bars.append((coloured, artists[coloured[0]], scale, first.quantity))
    # A shared bar lies below, where it cannot come between the columns of other variables.
    # So do all bars if a map is flat, as one beside it would be too short to read.
    flat = not all(has_room_for_bar(coloured[0], quantity) for coloured, _, _, quantity in bars)
    for coloured, artist, scale, quantity in bars:
        _add_bar(coloured, artist, scale, quantity, below=flat or len(coloured) > 1)


def _add_bar(axes: list[Any], artist: Any, scale: Scale, quantity: str, below: bool) -> None:
    figure = axes[0].figure
    parents = axes if len(axes) > 1 else axes[0]  # tight_layout moves a bar only with a single parent
    if not below:
        figure.colorbar(artist, ax=parents, extend=scale.extend, label=quantity, pad=0.02)
        return
    place = {"location": "bottom", "pad": 0.02 if is_constrained(figure) else 0.25, "aspect": 35}
    columns = len({ax.get_position(original=True).x0 for ax in axes})
    bar = figure.colorbar(artist, ax=parents, extend=scale.extend, shrink=0.9 if columns < 3 else 0.5, **place)
    bar.set_label(textwrap.fill(quantity, 45))
    bar.ax.locator_params(axis="x", nbins=6)


def _subject_label(source: Any, field: xr.DataArray, subject: Subject) -> str:
    if not isinstance(source, Estimator):
        return literal(", ".join(f"{dim} {position_text(field, dim, at)}" for dim, at in subject.items()))
    words = []
    if isinstance(source, MixtureOfFactorAnalyzers):
        words.append(f"cluster {subject['cluster']} ({source.weights_[subject['cluster']]:.0%} of rows)")
    if "component" in subject:
        words.append(source._component_label(subject["component"]))
    return ", ".join(words)
