"""One mode of a model's dynamics, as its amplitude and its phase at each feature."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.plot.canvas import grid_of_axes, literal, may_resize, reach, with_units
from scalable_fa.plot.colours import Colouring
from scalable_fa.plot.fields import panel_size
from scalable_fa.plot.layout import fit_figure, is_axes
from scalable_fa.plot.panels import draw_panels, is_on_globe, views_of
from scalable_fa.plot.selection import MOST_VIEWS, Maps, family, gather, selected

PHASE_COLOURS = Colouring("twilight_shifted", -180, 180)  # the same colour at both ends
PHASE_TICKS = (-180, -90, 0, 90, 180)


def oscillation(
    modes: xr.Dataset,
    mode: int = 0,
    *,
    variables: Any = None,
    select: Mapping[Hashable, Any] | None = None,
    projection: Any = None,
    ax: Any = None,
) -> Array:
    """A mode's amplitude and phase, as maps or, over one dimension, as lines or bars. Masked features are grey.

    Parameters
    ----------
    modes : Dataset
        The result of `oscillations`.
    mode : int, default 0
        The number of the mode to draw.
    variables, select, projection : optional
        As for `patterns`.
    ax : array of Axes or Figure, optional
        As many Axes as there are panels, or an empty Figure to divide. By default a new pyplot figure.

    Returns
    -------
    array of Axes
        A row for each variable and level: its amplitude, and then its phase.
    """
    chosen = _one_mode(modes, mode)
    on_globe = is_on_globe(ax, projection)
    amplitudes = _panels(chosen, "amplitude", variables, select or {}, on_globe)
    phases = _panels(chosen, "phase", variables, select or {}, on_globe)
    width, height = np.max([panel_size(panel.field) for panel, _ in amplitudes], axis=0)
    resizable = may_resize(ax)
    size = (2 * width, len(amplitudes) * height)
    axes = grid_of_axes(ax, (len(amplitudes), 2), size, subplot_kw={"projection": projection})
    titles = (f"mode {mode}: {_period_text(chosen)}", f"decay time {_duration(chosen, 'decay')}")
    if not 0 < float(chosen["decay"]) < np.inf:
        titles = (titles[0], "does not decay")
    for row, (amplitude, where), (phase, _) in zip(axes, amplitudes, phases, strict=True):
        draw_panels([row[0]], [amplitude], Colouring(vmin=0, vmax=reach(amplitude.field.values)), "each")
        draw_panels([row[1]], [phase], PHASE_COLOURS, "each")
        _mark_degrees(row[1])
        for panel, title in zip(row, titles, strict=True):
            panel.set_title("\n".join(filter(None, [literal(title, 60), where])), size="medium")
    if not is_axes(ax):
        fit_figure(axes, resizable)
    return axes


def _one_mode(modes: Any, mode: int) -> xr.Dataset:
    """One mode by its number, which it keeps when the modes are cut down to some."""
    stems = {str(name).partition("_")[0] for name in modes.variables} if isinstance(modes, xr.Dataset) else set()
    if not {"period", "decay", "amplitude", "phase"} <= stems:
        raise TypeError(
            "oscillation needs the result of oscillations(): a Dataset of period, decay, amplitude and phase."
        )
    if "mode" not in modes.dims:
        modes = modes.expand_dims("mode")
    numbers = modes["mode"].values.tolist()
    if np.ndim(mode) or mode not in numbers:
        raise ValueError(f"mode must be one of {listing(numbers)}, not {mode!r}.")
    return modes.isel(mode=numbers.index(mode), drop=True)


def _panels(
    mode: xr.Dataset, stem: str, variables: Any, select: Mapping[Hashable, Any], on_globe: bool
) -> list[tuple[Maps, str]]:
    """The panels of the amplitude or of the phase, each with the words that say which variable and level it shows."""
    maps = selected(gather(family(mode, stem), None, variables, None), select)
    panels = []
    for item in maps:
        quantity = "phase [degrees]" if stem == "phase" else with_units(stem, item.field)
        for view, where in views_of(item, max(1, MOST_VIEWS // len(maps)), on_globe, select):
            field = view.field.compute().astype(float)
            panels.append((replace(view, field=field, quantity=quantity, centred=False, limit=None), where))
    return panels


def _mark_degrees(ax: Any) -> None:
    """Ticks at each quarter of a turn. A line of phases becomes dots, since it would jump where they wrap round."""
    bars = [artist.colorbar for artist in ax.collections if artist.colorbar is not None]
    if bars:
        bars[0].set_ticks(PHASE_TICKS)
        return
    ax.set(ylim=(-195, 195), yticks=PHASE_TICKS)
    if not ax.containers:
        ax.lines[0].set(linestyle="", marker=".", markersize=4)


def _period_text(mode: xr.Dataset) -> str:
    return f"period {_duration(mode, 'period')}" if np.isfinite(mode["period"]) else "no oscillation"


def _duration(mode: xr.Dataset, name: str) -> str:
    """A number of steps as a length of time, such as "43.2 months", if the step is known."""
    steps = float(mode[name])
    step = str(mode.attrs.get("step") or "1 step")
    size, _, unit = step.partition(" ")
    if not (size.replace(".", "", 1).isdigit() and unit.isalpha()):
        return f"{_rounded(steps)} steps of {step}"
    length = _rounded(steps * float(size))
    return f"{length} {unit.removesuffix('s')}{'' if length == '1' else 's'}"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
