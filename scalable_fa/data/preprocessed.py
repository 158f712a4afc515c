"""Tables whose blocks are preprocessed as they are read."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from scalable_fa.algebra.rows.preprocessing import TOTAL, Preprocessing, Steps
from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout
from scalable_fa.data.table import Table


def preprocessing_of(table: Table, steps: Steps, weights: Array) -> Preprocessing:
    """Some steps, for a table whose features have these `weights` in the model's order."""
    matrix = table.matrix
    width = sum(part.width for part in matrix.parts)
    wanted = np.flatnonzero(weights)
    used = np.isin(np.arange(width), wanted if matrix.order is None else matrix.order[wanted])
    return Preprocessing(steps, len(matrix.parts), used, table.layout.name_of)


def preprocessed(table: Table, steps: Steps, weights: Array) -> Table:
    """The table as a model sees it that has these steps and feature weights. Its rows may have to be counted first."""
    if not steps or table.matrix.preprocess:
        return table
    table = table.with_sizes()
    return replace(table, matrix=replace(table.matrix, preprocess=(preprocessing_of(table, steps, weights),)))


def marked(table: Table, steps: Steps) -> Table:
    """The table with a layout that tells a fit's steps. A model and a summary keep that."""
    return replace(table, layout=replace(table.layout, preprocess=steps)) if steps else table


def needed_features(used: Array, layout: Layout) -> Array:
    """The features that new data must have, of a model that has `used` some. A row's total is over masked ones too."""
    return np.ones_like(used) if TOTAL in layout.preprocess else used
