"""How much of the data was observed, and how well a model fills what was not."""

from __future__ import annotations

from typing import Any

import numpy as np

from scalable_fa.plot.text import shorten
from scalable_fa.reporting.tables import LONGEST, MOST_ROWS, Table, first_of, formatted

THINNEST = 5  # features that are named


def coverage(model: Any) -> list[Table]:
    """Nothing for complete data, or for a model that kept no counts."""
    counts = model.fitted_attributes().get("n_observed_")
    if counts is None:
        return []
    present = np.flatnonzero(~np.isnan(model.mean_))
    counts = counts[present]
    if not (counts < model.n_samples_ * (1 - 1e-9)).any():
        return []
    least, middle, most = np.percentile(counts, [0, 50, 100])
    thinnest = present[np.argsort(counts, kind="stable")[:THINNEST]]
    lines = {
        "entries observed": f"{counts.mean() / model.n_samples_:.1%}",
        "values of a feature": f"{least:,.0f} to {most:,.0f} of {model.n_samples_:,.0f}, median {middle:,.0f}",
        "least observed": shorten(", ".join(map(model.layout_.name_of, thinnest)), LONGEST),
        "fitted by": "variational Bayes" if model.bayesian_ else "maximum likelihood",
    }
    return [Table.of_pairs("The coverage of the features that are not masked.", lines)]


def validation(model: Any) -> list[Table]:
    """What `select` found by hiding entries, if it chose this model."""
    rows = model.fitted_attributes().get("validation_")
    if not rows:
        return []
    shown = rows[:MOST_ROWS]
    settings = [name for name in rows[0] if name not in ("rmse", "coverage", "converged")]
    columns = {name: [shorten(row[name], 80) for row in shown] for name in settings}
    columns["error (RMS)"] = formatted([row["rmse"] for row in shown], ".4g")
    columns["within 95% intervals"] = formatted([row["coverage"] for row in shown], ".1%")
    caption = (
        "Each candidate filled observed entries that were hidden from it, in the shapes of the gaps. The one with the "
        f"least error was chosen, and its deviations are multiplied by {model.deviation_scale_:.3g} to cover 95%."
    )
    return [Table.of_columns(caption + first_of(len(shown), len(rows), "candidates"), columns)]
