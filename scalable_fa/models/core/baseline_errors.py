"""The uncertainty of a climatology and a trend that were fitted to data with gaps, to fitted attributes and back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from scalable_fa.algebra.latent.baseline import BaselineErrors
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.data.table import Table
from scalable_fa.data.time.times import Period
from scalable_fa.models.core import anomalies
from scalable_fa.solvers.problem import Solution


def attributes(solution: Solution[Factors], period: Period | None) -> dict[str, Any]:
    """`baseline_variance_` (G + 1, D), of each level and then the usual one, and `baseline_error_` (T, T + 1, D)."""
    fit, first = solution.baseline, solution.first
    if fit is None or first.removal is None:
        return {}
    removal = first.removal
    columns = solution.scaling.columns
    noise = solution.parameters.noise[0] / solution.scaling.gain**2
    n_terms = removal.design.n_terms
    groups = sorted(np.flatnonzero(removal.seen_groups), key=removal.design.scheme.groups.__getitem__)
    counts = fit.counts[groups]
    usual = ((counts > 0).sum(axis=0) + n_terms) / counts.sum(axis=0)
    variances = noise * np.vstack([1 / np.where(counts > 0, counts, np.inf), usual])
    found = {"baseline_variance_": first.features.widen(variances, columns)}
    if not n_terms:
        return found
    values, vectors = np.linalg.eigh(fit.term_covariance.T)
    shapes = []
    for terms in (vectors * np.sqrt(np.maximum(values, 0) * noise[:, None])[:, None]).T:
        # Each is a baseline of its own, and is put in the terms of the model's attributes as that is.
        levels = np.tile(-(terms * fit.term_means).sum(axis=0), (removal.design.n_groups, 1))
        levels[~removal.seen_groups] = np.nan
        coefficients = np.zeros_like(removal.coefficients.values)
        coefficients[:, columns] = np.vstack([terms, levels])
        coefficients[n_terms:][~removal.seen_groups] = np.nan
        shaped = replace(removal, coefficients=replace(removal.coefficients, values=coefficients))
        described = anomalies.attributes(replace(first, removal=shaped), period)
        climatology, trend = described["climatology_"], described["trend_"]
        waves = [] if climatology is None else climatology[len(groups) :]
        shapes.append(
            [*waves, *([] if trend is None else trend[1:]), (trend if climatology is None else climatology)[0]]
        )
    return found | {"baseline_error_": np.array(shapes)}


def errors_of(model: Any, table: Table) -> BaselineErrors | None:
    """Those in the rows of a matched table, if the model has any."""
    variances = vars(model).get("baseline_variance_")
    if variances is None or table.matrix.baseline is None:
        return None
    design = table.matrix.baseline.design
    levels = np.pad(variances[:-1], ((0, design.n_groups + 1 - len(variances)), (0, 0)))
    return BaselineErrors(design, levels, vars(model).get("baseline_error_", ()), variances[-1])
