"""Matplotlib figures of fitted models and their scores.

Each function returns its `Axes`, or an array of them if it can draw several panels. `ax` is where to draw:
as many `Axes` as there are panels, or an empty `Figure` to divide. By default it is a new pyplot figure.
"""

from scalable_fa.plot.clouds import scatter
from scalable_fa.plot.control import control_chart
from scalable_fa.plot.diagnostics import convergence, loadings, paired_scores, scree
from scalable_fa.plot.forecasts import forecast
from scalable_fa.plot.oscillations import oscillation
from scalable_fa.plot.panels import patterns
from scalable_fa.plot.series import scores, sources

__all__ = [
    "control_chart",
    "convergence",
    "forecast",
    "loadings",
    "oscillation",
    "paired_scores",
    "patterns",
    "scatter",
    "scores",
    "scree",
    "sources",
]
