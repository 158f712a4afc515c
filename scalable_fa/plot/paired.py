"""The plots that only MCA and CCA have."""

from __future__ import annotations

from typing import Any

import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.pairs import FIELD_NAMES, pair_samples
from scalable_fa.data.table import open_table
from scalable_fa.models.paired.estimators import Paired
from scalable_fa.plot.arguments import check_model, choose
from scalable_fa.plot.canvas import INK, POSITIVE
from scalable_fa.plot.score_input import labelled_scores
from scalable_fa.plot.series import draw_series
from scalable_fa.plot.subsample import MAX_ROWS


def paired_scores(
    model: Any, X: Any, Y: Any, components: Any = None, *, max_rows: int = MAX_ROWS, ax: Any = None
) -> Array:
    """Both fields' scores on each mode as series, in deviations, over the samples that the fields share.

    Parameters
    ----------
    model : fitted MCA or CCA
    X, Y : array, DataFrame, xarray object or path
        The fields to score.
    components : int or list of int, optional
        By default the first four modes.
    max_rows : int
        Of longer lazy fields, only this many rows are read, in eight stretches from their start to their end.
    ax : Axes, array of Axes or Figure, optional
        As many Axes as there are panels, or an empty Figure to divide. By default a new pyplot figure.

    Returns
    -------
    array of Axes
    """
    check_model(model, "paired_scores", Paired, "MCA and CCA; use scores")
    chosen = choose(components, model.n_components_, 4)
    scores = [
        labelled_scores(field, data) / field._score_deviations()
        for field, data in zip(model.fields_, (X, Y), strict=True)
    ]
    axes = draw_series(model, _on_shared_samples(*scores), chosen, max_rows, ax, (INK, POSITIVE))
    axes[0].legend(axes[0].lines[1:], FIELD_NAMES, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return axes


def _on_shared_samples(*scores: xr.DataArray) -> list[xr.DataArray]:
    """Two fields' scores, matched as in a fit, with the samples in the order of the first's."""
    shared = []
    for table in pair_samples(*(open_table(item.rename("scores"), item.dims[:-1]) for item in scores)):
        assert table.labels is not None
        shared.append(table.labels["scores"].transpose(*table.layout.sample_dims, ...))
    return shared
