"""The colour scale of a map, which several maps may share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget.sizes import MOST_LEVELS
from scalable_fa.models.core.checks import check_choice, check_count
from scalable_fa.plot.canvas import MASKED, reach, require

CONTOURS = (None, "filled", "lines", "both")
BANDS = 12


@dataclass(frozen=True)
class Scale:
    """A colour map with its norm, and the levels at which to draw `contours`."""

    cmap: Any
    norm: Any
    levels: Array
    contours: str | None
    extend: str  # the ends of the scale that some values pass

    @property
    def colours(self) -> dict[str, Any]:
        """As Matplotlib's arguments."""
        return {"cmap": self.cmap, "norm": self.norm}


@dataclass(frozen=True)
class Colouring:
    """The caller's wishes about colours and contours: the arguments of `patterns` with these names."""

    cmap: Any = None
    vmin: float | None = None
    vmax: float | None = None
    contours: str | None = None
    levels: Any = None

    def __post_init__(self) -> None:
        check_choice("contours", self.contours, CONTOURS)
        if self.levels is not None and np.ndim(self.levels) == 0:
            check_count("levels", self.levels, MOST_LEVELS)
        elif self.levels is not None and not (len(self.levels) > 1 and (np.diff(self.levels) > 0).all()):
            raise ValueError(f"levels must be a count, or two or more rising values, not {self.levels!r}.")

    def scale(self, values: Array, centred: bool, limit: float | None = None) -> Scale:
        """The scale for some values. A `centred` one has zero in its middle, and runs to `limit` if there is one."""
        known = values[np.isfinite(values)]
        low, high = self._ends(known, centred, limit)
        if np.iterable(self.levels):
            levels = np.array(self.levels, float)
        else:
            locator = require("matplotlib.ticker").MaxNLocator(self.levels or BANDS, steps=[1, 2, 2.5, 5, 10])
            levels = locator.tick_values(low, high)
            if self.vmin is not None or self.vmax is not None:  # the caller's ends are kept, round or not
                round_ends = np.allclose(levels[[0, -1]], [low, high], atol=0)
                levels = levels if round_ends else np.linspace(low, high, (self.levels or BANDS) + 1)
        chosen = ("RdBu_r" if centred else "viridis") if self.cmap is None else self.cmap
        cmap = require("matplotlib").colormaps.get_cmap(chosen).with_extremes(bad=MASKED)
        colors = require("matplotlib.colors")
        if self.contours in ("filled", "both") or (self.levels is not None and self.contours is None):
            cmap = _banded(cmap, levels, centred and self.vmin is None)
            norm = colors.BoundaryNorm(levels, cmap.N)
        else:
            norm = colors.Normalize(low, high)
        extend = ("neither", "min", "max", "both")[int((known < norm.vmin).any()) + 2 * int((known > norm.vmax).any())]
        return Scale(cmap, norm, levels, self.contours, extend)

    def _ends(self, known: Array, centred: bool, limit: float | None) -> tuple[float, float]:
        if centred:  # one given end sets both
            given = next((abs(end) for end in (self.vmax, self.vmin) if end), None)
            high = given or limit or reach(known)
            low = -high
        else:
            low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 1.0)
            high = high if high > low else low + 1
        low = low if self.vmin is None else self.vmin
        high = high if self.vmax is None else self.vmax
        if not low < high:
            raise ValueError(f"The colours cannot run from {low:g} to {high:g}. Give a vmin that is below vmax.")
        return low, high


def _banded(cmap: Any, levels: Array, centred: bool) -> Any:
    """One colour for each band between the levels. If `centred`, zero keeps the middle colour whatever they are."""
    middles = (levels[1:] + levels[:-1]) / 2
    low, high = (-reach(levels), reach(levels)) if centred else (levels[0], levels[-1])
    bands = require("matplotlib.colors").ListedColormap(cmap((middles - low) / (high - low)))
    under, over = cmap((levels[[0, -1]] - low) / (high - low))
    return bands.with_extremes(bad=MASKED, under=under, over=over)
