"""The figures of a report, drawn without pyplot and so without a display."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from scalable_fa import plot
from scalable_fa.algebra.types import Array
from scalable_fa.engine.system.quiet import ignoring
from scalable_fa.models.ica import ICA
from scalable_fa.models.linear import Linear
from scalable_fa.models.mixins.assess import Assessment
from scalable_fa.models.mixins.components import Decomposition
from scalable_fa.models.mixins.likelihood import Generative
from scalable_fa.models.mixture import MixtureOfFactorAnalyzers
from scalable_fa.plot.canvas import require
from scalable_fa.plot.diagnostics import draw_eigenvalues
from scalable_fa.plot.errors import has_eigenvalues
from scalable_fa.plot.selection import MOST_VIEWS
from scalable_fa.reporting.tables import first_of

DOTS_PER_INCH = 120
MOST_PATTERNS = 6
CORRELATION = "The correlation of each feature with the component."
REGRESSION = "The change in each feature, in its own units, for one deviation of the component."
AUTOCORRELATED = "The bars allow for the lag-1 autocorrelation of each component's scores."
INDEPENDENT = (
    "The bars assume independent samples, so they are too short for autocorrelated ones. "
    "A report that is given the data allows for that."
)


@dataclass(frozen=True)
class Picture:
    """A PNG in base 64, whose size depends on its pixels and not on the data. `width` is in CSS pixels."""

    caption: str
    png: str
    width: int


def picture(caption: str, draw: Callable[..., Any]) -> Picture:
    figure, buffer = require("matplotlib.figure").Figure(layout="compressed"), io.BytesIO()
    # The font lacks some scripts. The tables, which the browser sets, still show such names.
    with ignoring("Glyph .* missing from"):
        draw(ax=figure)
        figure.savefig(buffer, format="png", dpi=DOTS_PER_INCH, metadata={"Software": None})
    return Picture(caption, base64.b64encode(buffer.getvalue()).decode(), round(90 * figure.get_figwidth()))


def spectrum(model: Any, n_effective: Array | None = None, assessment: Any = None) -> list[Picture]:
    """The scree plot. `n_effective` is the number of independent samples behind each error bar, if that is known."""
    if not isinstance(model, Decomposition):
        return []
    if isinstance(assessment, Assessment):
        caption = "All eigenvalues of the correlation matrix. Parallel analysis counts those above the line."
        return [picture(caption, partial(draw_eigenvalues, assessment))]
    caption = "The share of the variance that each component explains."
    if has_eigenvalues(model):
        caption += " Components whose bars overlap may be mixtures of one another. "
        caption += INDEPENDENT if n_effective is None else AUTOCORRELATED
    return [picture(caption, partial(plot.scree, model, n_effective=n_effective))]


def patterns(model: Any) -> list[Picture]:
    fields = model.layout_.fields
    table = model.layout_.kind == "array" or not any(field.dims for field in fields)
    notes = " Grey marks masked features." if np.isnan(model.mean_).any() else ""
    notes += "" if table else first_of(MOST_VIEWS, len(fields), "variables")
    if isinstance(model, MixtureOfFactorAnalyzers):
        return _cluster_patterns(model, notes)
    if table and isinstance(model, Linear) and model.n_features_in_ <= 40:
        caption = "Standardised loadings." + first_of(20, model.n_components_, "components")
        return [picture(caption, partial(plot.loadings, model))]
    count = min(model.n_components_, MOST_PATTERNS if table or len(fields) == 1 else 4)
    # A table's columns may be in any units, so only their correlations can share an axis.
    kind, caption = ("correlation", CORRELATION) if table else ("regression", REGRESSION)
    caption += notes + first_of(count, model.n_components_, "components")
    return [picture(caption, partial(plot.patterns, model, range(count), kind=kind))]


def _cluster_patterns(model: Any, notes: str) -> list[Picture]:
    count = min(len(model.weights_), MOST_PATTERNS)
    draw = partial(plot.patterns, model, clusters=range(count))
    notes += first_of(count, len(model.weights_), "clusters")
    means = "Each cluster's mean less the overall mean, in deviations of each feature."
    planes = "Within each cluster, the correlation of each feature with the leading factors."
    return [
        picture(means + notes, partial(draw, kind="mean")),
        picture(planes + notes, partial(draw, kind="correlation")),
    ]


def scores(model: Any, X: Any) -> list[Picture]:
    if isinstance(model, ICA):
        return [picture("The leading sources, each of unit variance.", partial(plot.sources, model, X))]
    local = (
        " Each row is placed by the factors of its likeliest cluster."
        if isinstance(model, MixtureOfFactorAnalyzers)
        else ""
    )
    pictures = [picture("The scores on the leading components." + local, partial(plot.scores, model, X))]
    if model.n_components_ > 1:
        pictures.append(picture("The first two against each other." + local, partial(plot.scatter, model, X)))
    return pictures


def convergence(model: Any) -> list[Picture]:
    if not isinstance(model, Generative) or len(model.history_) < 2:
        return []
    return [picture("The log-likelihood at each iteration.", partial(plot.convergence, model))]
