"""Axes of longitude and latitude, with ticks such as 120°W. This needs Matplotlib, so import it only to draw."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, MaxNLocator

STEPS = (10, 20, 30, 45, 60, 90)  # of degrees, which put a tick on the date line


class DegreeLocator(MaxNLocator):
    """As many round numbers of degrees as an axis has room for."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        assert isinstance(self.axis, Axis)
        # Matplotlib allows for labels of three characters across, and these have five or more.
        room = self.axis.get_tick_space() * (0.75 if self.axis is self.axis.axes.xaxis else 1)
        count = int(np.clip(room, 1, 7))
        least = abs(vmax - vmin) / count
        if least < STEPS[0]:
            self.set_params(nbins=count)
            return super().tick_values(vmin, vmax)
        step = next((step for step in STEPS if step >= least), 180)
        return step * np.arange(min(vmin, vmax) // step, max(vmin, vmax) // step + 1)


def degree_ticks(axis: Axis, role: str) -> None:
    """Label an axis as "longitude" or "latitude", and its ticks with their hemispheres."""
    axis.set_major_locator(DegreeLocator(steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(partial(_degree_text, "WE" if role == "longitude" else "SN")))
    axis.set_label_text(role)


def _degree_text(hemispheres: str, degrees: float, _position: Any) -> str:
    signed = round((degrees + 180) % 360 - 180, 6)
    hemisphere = "" if signed % 180 == 0 else hemispheres[int(signed > 0)]
    return f"{abs(signed):.8g}°{hemisphere}"
