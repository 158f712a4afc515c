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
from scalable_fa.models.core.estimator import fields_of
from scalable_fa.models.ica import ICA
from scalable_fa.models.linear import Linear
from scalable_fa.models.mixins.assess import Assessment
from scalable_fa.models.mixins.likelihood import Generative
from scalable_fa.plot.canvas import require
from scalable_fa.plot.diagnostics import climbed_bound, draw_eigenvalues
from scalable_fa.plot.model_scores import has_eigenvalues
from scalable_fa.plot.selection import MOST_VIEWS
from scalable_fa.reporting.tables import first_of

DOTS_PER_INCH = 120
MOST_PATTERNS = 6
MOST_MODES = 4
CORRELATION = "The correlation of each feature with the component."
REGRESSION = "The change in each feature, in its own units, for one standard deviation of the component."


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


def spectrum(model: Any, n_effective: Array | None = None, assessment: Any = None) -> Picture:
    """The scree plot. `n_effective` is the number of independent samples behind each error bar."""
    if isinstance(assessment, Assessment):
        caption = "All eigenvalues of the correlation matrix. Parallel analysis counts those above the line."
        return picture(caption, partial(draw_eigenvalues, assessment))
    caption = "The share of the variance that each component explains."
    if has_eigenvalues(model):
        caption += " Components whose bars overlap may be mixtures of one another. "
        caption += "The bars allow for any autocorrelation that the rows were found to have."
    return picture(caption, partial(plot.scree, model, n_effective=n_effective))


def _is_table(model: Any) -> bool:
    return model.layout_.kind == "array" or not any(field.dims for field in model.layout_.fields)


def _masked_note(model: Any) -> str:
    return " Grey marks masked features." if any(np.isnan(field.mean_).any() for field in fields_of(model)) else ""


def _notes(model: Any) -> str:
    cut = "" if _is_table(model) else first_of(MOST_VIEWS, len(model.layout_.fields), "variables")
    return _masked_note(model) + cut


def patterns(model: Any) -> list[Picture]:
    table = _is_table(model)
    if table and isinstance(model, Linear) and model.n_features_in_ <= 40:
        caption = "Standardised loadings." + first_of(20, model.n_components_, "components")
        return [picture(caption, partial(plot.loadings, model))]
    count = min(model.n_components_, MOST_PATTERNS if table or len(model.layout_.fields) == 1 else 4)
    # A table's columns may be in any units, so only their correlations can share an axis.
    kind, caption = ("correlation", CORRELATION) if table else ("regression", REGRESSION)
    scales = "shared" if table else "each"
    caption += _notes(model) + first_of(count, model.n_components_, "components")
    return [picture(caption, partial(plot.patterns, model, range(count), kind=kind, colorbar=scales))]


def cluster_patterns(model: Any) -> list[Picture]:
    count = min(len(model.weights_), MOST_PATTERNS)
    draw = partial(plot.patterns, model, clusters=range(count), colorbar="shared")
    notes = _notes(model) + first_of(count, len(model.weights_), "clusters")
    means = "Each cluster's mean less the overall mean, in standard deviations of each feature."
    planes = "Within each cluster, the correlation of each feature with the leading factors."
    return [
        picture(means + notes, partial(draw, kind="mean")),
        picture(planes + notes, partial(draw, kind="correlation")),
    ]


def paired_patterns(model: Any) -> list[Picture]:
    count = min(model.n_components_, MOST_MODES)
    draw = partial(plot.patterns, model, range(count), colorbar="shared")
    notes = _masked_note(model) + first_of(count, model.n_components_, "modes")
    own = "Homogeneous patterns: the correlation of each feature with its own field's score."
    other = "Heterogeneous patterns: the correlation of each feature with the other field's score."
    return [
        picture(own + notes, partial(draw, kind="homogeneous")),
        picture(other + notes, partial(draw, kind="heterogeneous")),
    ]


def scores(model: Any, X: Any, note: str = "") -> list[Picture]:
    if X is None:
        return []
    if isinstance(model, ICA):
        return [picture("The leading sources, each of unit variance.", partial(plot.sources, model, X))]
    pictures = [picture("The scores on the leading components." + note, partial(plot.scores, model, X))]
    if model.n_components_ > 1:
        pictures.append(picture("The first two against each other." + note, partial(plot.scatter, model, X)))
    return pictures


def paired_scores(model: Any, data: Any) -> list[Picture]:
    """`data` is the first field, a tuple of both, or None."""
    if isinstance(data, tuple) and len(data) == 2:
        return [picture("Both fields' scores, standardised.", partial(plot.paired_scores, model, *data))]
    return [] if data is None else [picture("The scores of X on the leading modes.", partial(plot.scores, model, data))]


def convergence(model: Any) -> list[Picture]:
    if not isinstance(model, Generative) or len(model.history_) < 2:
        return []
    caption = "The log-likelihood at each iteration."
    if climbed_bound(model):
        caption = (
            "The variational bound at each iteration, which a Bayesian fit maximises. It allows for the uncertainty "
            "of the loadings, so it ends below the log-likelihood at their posterior mean (dashed)."
        )
    return [picture(caption, partial(plot.convergence, model))]
