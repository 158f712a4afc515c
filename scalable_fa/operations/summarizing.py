"""Reducing data to a `Summary`."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from scalable_fa.data.seasons import period_of
from scalable_fa.data.summary import Summary
from scalable_fa.data.table import Dims, open_table
from scalable_fa.models.checks import POLICIES, check_choice
from scalable_fa.models.fitting import Input, as_warnings
from scalable_fa.solvers.routes import summary_route
from scalable_fa.solvers.surveying import Treatment, survey


def summarize(X: Any, sample_weight: Any = None, dim: Dims = None, *, missing: str = "marginalize") -> Summary:
    """Reduce data to its count, mean and covariance, in one pass. Masked features and empty rows are skipped.

    Parameters
    ----------
    X : array, DataFrame, xarray object or path
        Samples by features.
    sample_weight : array with one value for each sample, optional
        Frequencies: a weight of 2 equals repeating the row.
    dim : str or list of str, optional
        The sample dimensions of labelled data. By default time, or else the first of two.
    missing : "marginalize", "drop_rows", "drop_features" or "raise"
        Scattered gaps have no exact summary, so they are an error unless they are dropped.

    Returns
    -------
    Summary
        PCA, PPCA and FactorAnalysis can fit and score it, and `a + b` is the summary of both sets of rows.
    """
    # Rows filled with their own means would not add up with others.
    check_choice("missing", missing, [policy for policy in POLICIES if policy != "mean"])
    data = Input.of(open_table(X, dim), sample_weight)
    layout = data.table.layout
    with data.passes([summary_route(data.shape)]) as passes:
        for warning in as_warnings(data.notes(), layout):
            warnings.warn(warning, stacklevel=2)
        (moments,) = survey(passes, Treatment(np.ones(layout.width), missing=missing))
        moments.check()
        if missing == "marginalize":
            moments.refuse_gaps("A Summary")
    for warning in as_warnings(moments.notes(np.ones(layout.width, bool), passes.epsilon), layout):
        warnings.warn(warning, stacklevel=2)
    return Summary(moments, layout, passes.epsilon, period=period_of(data.table))
