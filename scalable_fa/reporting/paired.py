"""The sections of a report on MCA or CCA."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from scalable_fa import plot
from scalable_fa.data.pairs import FIELD_NAMES
from scalable_fa.models.paired.estimators import Paired
from scalable_fa.models.paired.results import by_mode
from scalable_fa.reporting import inputs, results
from scalable_fa.reporting.figures import Picture, picture
from scalable_fa.reporting.tables import MOST_ROWS, Table, first_of

MOST_MODES = 4
CAPTIONS = {
    "homogeneous": "Homogeneous patterns: the correlation of each feature with its own field's score.",
    "heterogeneous": "Heterogeneous patterns: the correlation of each feature with the other field's score.",
}


def sections(model: Paired, data: Any) -> dict[str, list[Any]]:
    """The figures and tables under each heading. `data` is the first field, a tuple of both, or None."""
    spectrum = "canonical correlation" if model.is_whitened else "share of the squared covariance (SCF)"
    return {
        "Modes": [picture(f"Each mode's {spectrum}.", partial(plot.scree, model)), _modes(model)],
        "Patterns": _patterns(model),
        "Scores": [] if data is None else [_scores(model, data)],
        "Diagnostics": [_diagnostics(model)],
        "Data": [
            replace(table, caption=f"{name}. {table.caption}")
            for name, field in zip(FIELD_NAMES, model.fields_, strict=True)
            for table in inputs.data(field.layout_, field.mean_)
        ],
        "Parameters": [inputs.parameters(model)],
    }


def _modes(model: Paired) -> Table:
    frame = by_mode(model)[:MOST_ROWS]
    caption = (
        "How closely each mode's two scores go together, and the share of each field's variance that its own score "
        "explains. The modes were chosen for these samples, so their correlations will be lower on new ones."
    )
    caption += first_of(len(frame), model.n_components_, "modes")
    return Table.of_columns(caption, {"mode": map(str, frame.index), **frame.to_dict("list")})


def _patterns(model: Paired) -> list[Picture]:
    count = min(model.n_components_, MOST_MODES)
    notes = " Grey marks masked features." if any(np.isnan(field.mean_).any() for field in model.fields_) else ""
    notes += first_of(count, model.n_components_, "modes")
    draw = partial(plot.patterns, model, range(count), colorbar="shared")
    return [picture(caption + notes, partial(draw, kind=kind)) for kind, caption in CAPTIONS.items()]


def _scores(model: Paired, data: Any) -> Picture:
    if isinstance(data, tuple) and len(data) == 2:
        return picture("Both fields' scores, in deviations.", partial(plot.paired_scores, model, *data))
    return picture("The scores of X on the leading modes.", partial(plot.scores, model, data))


def _diagnostics(model: Paired) -> Table:
    """How the fit went is the same for both fields, but for the constant features that each has."""
    table = results.diagnostics(model.fields_[0])
    rows = [row for row in table.rows if row[0] != "constant features"]
    for name, field in zip(FIELD_NAMES, model.fields_, strict=True):
        if constant := int((field.feature_variance_ == 0).sum()):
            rows.append([f"constant features of {name}", f"{constant:,}"])
    return replace(table, rows=rows)
