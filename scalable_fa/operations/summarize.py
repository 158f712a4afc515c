"""Reducing data to a `Summary`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.algebra.rows.preprocessing import checked_steps
from scalable_fa.data.summary import Summary
from scalable_fa.data.table import Dims
from scalable_fa.models.core import doubts
from scalable_fa.models.core.checks import CORRELATIONS, POLICIES, WEIGHTINGS, check_choice
from scalable_fa.models.core.fit import Input, as_warnings, read_summaries
from scalable_fa.solvers.em.saturated import UNSETTLED, as_complete, saturated
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import PairTables
from scalable_fa.solvers.routes import saturated_route, summary_route


def summarize(
    X: Any,
    sample_weight: Any = None,
    dim: Dims = None,
    *,
    missing: str = "marginalize",
    weighting: str = "frequency",
    correlation: str = "pearson",
    preprocess: Any = None,
) -> Summary:
    """Reduce data to its count, mean and covariance. Masked features and empty rows are skipped.

    Parameters
    ----------
    X : array, DataFrame, xarray object or path
        Samples by features.
    sample_weight : array with one value for each sample, optional
        Or the name of the column that holds them.
    dim : str or list of str, optional
        The sample dimensions of labelled data. By default time, or else the first of two.
    missing : "marginalize", "drop_rows", "drop_features" or "raise"
        Complete rows take one pass. With scattered gaps, "marginalize" finds the maximum-likelihood mean and covariance
        by EM, for up to 1,000 features. `covariance` is then that estimate times n / (n - 1), as for complete rows.
    weighting : "frequency" or "sampling"
        What the weights mean, as for the models.
    correlation : "pearson" or "polychoric"
        "polychoric" takes the features as ordered answers, and keeps the table of each pair, for FactorAnalysis. That
        takes one pass even with gaps, and such summaries always add up.
    preprocess : str or list of str, optional
        Steps such as "log", as for the models. A model that is fitted to the summary does them to new data.

    Returns
    -------
    Summary
        PCA, PPCA and FactorAnalysis can fit and score it. Of complete rows, `a + b` is the summary of both sets.
    """
    # Rows filled with their own means would not add up with others.
    check_choice("missing", missing, [policy for policy in POLICIES if policy != "mean"])
    check_choice("weighting", weighting, WEIGHTINGS)
    check_choice("correlation", correlation, CORRELATIONS)
    data = Input.open(X, dim, sample_weight)
    data = data.preprocessed(checked_steps(preprocess), np.ones(data.shape[1]))
    layout = data.table.layout
    treatment = Treatment(np.ones(layout.width), missing=missing, sampling=weighting == "sampling")
    missing_share = 0.0
    by_em = missing == "marginalize" and correlation == "pearson"
    gap_routes = [saturated_route(data.shape)] if by_em else []
    route = summary_route(data.shape) if correlation == "pearson" else PairTables.route(data.shape)
    with data.passes([route], gap_routes=gap_routes) as passes:
        for warning in as_warnings(data.notes(), layout):
            warnings.warn(warning, stacklevel=2)
        (summary,) = read_summaries(data.table, passes, treatment, layout)
        moments = summary.moments
        moments.check()
        doubts.check_not_a_matrix(data.table, moments)
        doubts.check_values(moments, np.ones(layout.width, bool), layout)
        notes = moments.notes()
        holes = moments.holes[moments.count > 0]
        if by_em and holes.any():
            missing_share = float(holes.mean() / moments.size)
            first = FirstPass.of_moments(moments, treatment, passes.epsilon)
            passes.reweight(first.weight_scale)
            found = saturated(first, passes)
            moments = as_complete(first, found).reweighted(1 / first.weight_scale)
            notes += [] if found.converged else [UNSETTLED]
    for warning in as_warnings(notes, layout):
        warnings.warn(warning, stacklevel=2)
    return replace(summary, moments=moments, missing_share=missing_share)
