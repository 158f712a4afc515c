"""The scale of allele dosages: their deviation under Hardy-Weinberg equilibrium.

Patterson, Price and Reich (2006), Population structure and eigenanalysis, PLoS Genetics 2.
"""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.types import Array

BINOMIAL = -2  # in place of a group's number, for a feature that has this scale
ROUNDING = 1e-3  # of imputed dosages, which are written with three decimals
REMEDY = (
    'standardize="binomial" needs dosages from 0 to 2. Declare a code for no-calls with missing_value '
    "(--missing-value), or pass standardize=True."
)


def binomial_scale(mean: Array) -> Array:
    """The root of 2p(1 - p), where p is half the mean; or 1 where only one allele is seen."""
    variance = mean * (1 - mean / 2)
    return np.sqrt(np.where(variance > 0, variance, 1))


def refuse_codes(columns: Array, rows: AnyPanel) -> None:
    """Refuse new rows with a whole number outside 0 to 2 in some `columns`. Reconstructed dosages may overshoot."""
    panel = rows.weighted().whole()
    if not panel.values.size:
        return
    ends = np.array([np.fmin.reduce(panel.values, axis=None), np.fmax.reduce(panel.values, axis=None)])
    if is_outside(ends).any():
        values = panel.values[:, columns]
        panel.refuse(is_outside(values) & (values == np.rint(values)), "a value that is no dosage", REMEDY, columns)


def is_outside(values: Array) -> Array:
    """Which values cannot be dosages."""
    return np.abs(values - 1) > 1 + ROUNDING


def check_dosages(moments: Moments, chosen: Array) -> None:
    """Refuse moments that show a value outside 0 to 2 in one of the `chosen` features."""
    columns = np.arange(len(chosen))
    known = [] if moments.extremes is None else [(columns, ends) for ends in moments.extremes]
    known += [] if moments.fills is None else [(moments.fills.columns, moments.fills.values)]
    for places, values in known:
        if len(bad := np.flatnonzero(is_outside(values) & chosen[places])):
            raise ValueError(f"The input has the value {values[bad[0]]:g} in column {places[bad[0]]}. {REMEDY}")
    if moments.extremes is not None:
        return
    # A published covariance has no extremes. But dosages lie within 1 of 1, which bounds their mean square about it.
    mean_square = moments.squares / np.where(moments.count > 0, moments.count, 1) + (moments.mean - 1) ** 2
    if len(bad := np.flatnonzero(chosen & (mean_square > (1 + ROUNDING) ** 2))):
        raise ValueError(f"The mean and variance of column {bad[0]} are not those of dosages. {REMEDY}")
