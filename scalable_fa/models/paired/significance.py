"""The test of a fitted pair's modes, posed on the data of its fit."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from scalable_fa.algebra.moments.memory import RowOrder
from scalable_fa.algebra.types import Array
from scalable_fa.data.time.times import time_axis
from scalable_fa.models.paired.fit import PosedPair
from scalable_fa.solvers.problem import Solution, Stopping
from scalable_fa.solvers.routes import for_anomalies
from scalable_fa.solvers.two_fields.significance import ModeTests, SignificanceProblem

MCA_PCS = 100  # of each field, within which MCA's modes are tested
AXES_TOLERANCE = 1e-2  # of a search for those; any axes that ignore the other field give a valid test
SAME_MEAN = 1e-3  # in deviations
SAME_VALUE = 1e-3  # relative


def posed_test(model: Any, posed: PosedPair, missing: str, n_resamples: int) -> PosedPair:
    """A fit's data and treatment, with the test of its modes as the problem."""
    rows = posed.data.shape[0]
    widths = (posed.layouts[0].width, posed.layouts[1].width)
    stopping = Stopping(model.tol, model.max_iter)
    if model._is_whitened:
        sizes = model.n_pcs_
        n_pcs: Any = tuple(field.n_pcs and field.n_pcs_ for field in model.fields_)
    else:
        n_pcs = sizes = tuple(min(max(MCA_PCS, model.n_components_), rows, width) for width in widths)
        stopping = replace(stopping, tol=AXES_TOLERANCE)
    table = posed.data.table
    problem = SignificanceProblem(
        *(max(sizes), stopping, model.solver, widths, posed.problem.parts, n_pcs),
        whitened=model._is_whitened,
        sizes=sizes,
        n_resamples=n_resamples,
        order=RowOrder.along(table.matrix.sample_shape, time_axis(table)),
    )
    routes = [
        for_anomalies(route, posed.data.shape, posed.treatment.design) for route in problem.routes(posed.data.shape)
    ]
    return replace(posed, problem=problem, routes=routes).with_policy(missing)


def check_same_data(model: Any, solution: Solution[ModeTests]) -> None:
    """Refuse data whose size, means or variances are not those of the model's fit."""
    first = solution.first
    variance = np.concatenate([field.feature_variance_ for field in model.fields_])
    same = len(variance) == len(first.features.mean) and np.isclose(first.moments.weight, model.n_samples_)
    if same:
        gain = first.features.gain
        offsets = (first.features.mean - np.concatenate(model.mean_)) * gain
        found = first.features.variance * gain**2
        errors = np.nansum(offsets**2) / SAME_MEAN**2, np.nansum(np.abs(found - variance)) / SAME_VALUE
        same = max(errors) <= np.nansum(variance)
    if not same:
        raise ValueError(
            "significance tests the modes on the samples that they were found in, and these are not those. Pass the X, "
            "Y and sample_weight of the fit. On other samples, regress tests the scores."
        )


def p_values_of(model: Any, solution: Solution[ModeTests]) -> Array:
    """The p-values of the model's own modes, which `keep` may have left as any of the data's, in any order."""
    tests = solution.parameters
    values = tests.values
    if not model._is_whitened:
        weight = solution.first.moments.weight
        values = values * solution.units[0] * solution.units[-1] * weight / (weight - 1)
    order = np.argsort(-model.singular_values_, kind="stable")
    stronger = (values > model.singular_values_[order, None] * (1 + SAME_VALUE)).sum(axis=1)
    places = np.arange(len(order))
    ranks = np.maximum.accumulate(np.maximum(stronger - places, 0)) + places
    return np.r_[tests.p_values, 1.0][np.minimum(ranks, len(values))][np.argsort(order)]
