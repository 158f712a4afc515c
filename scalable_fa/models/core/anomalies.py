"""A model's climatology and trend: from its parameters to a design, and from a fit to its attributes and back."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.rows.baseline import Baseline, Design
from scalable_fa.algebra.types import Array
from scalable_fa.data.table import Table
from scalable_fa.data.time.base_period import checked_base_period
from scalable_fa.data.time.seasons import HARMONIC, ONE_GROUP, Scheme
from scalable_fa.data.time.times import Period, written_time
from scalable_fa.solvers.components import is_integer
from scalable_fa.solvers.first_pass.findings import FirstPass

MOST_DEGREE = 6  # beyond it, powers of time are too alike for their normal equations
NOTHING_REMOVED = dict.fromkeys(("anomalies_", "climatology_", "trend_"))


def scheme_for(model: Any) -> Scheme | None:
    """What a model's parameters ask to have removed, if anything. It also checks them."""
    climatology, detrend = model.climatology, model.detrend
    if not isinstance(climatology, str | None):
        raise ValueError(
            f'climatology must be None, "month", "season", "dayofyear", "hour", "harmonic" or the name of a coordinate '
            f"of the samples, not {climatology!r}."
        )
    if not (isinstance(detrend, bool | np.bool_) or (is_integer(detrend) and 0 <= detrend <= MOST_DEGREE)):
        raise ValueError(f"detrend must be True, False or a degree of at most {MOST_DEGREE}, not {detrend!r}.")
    base = checked_base_period(model.base_period)
    if base and climatology is None:
        raise ValueError('base_period says which rows give the climatology. Name one, such as climatology="month".')
    return Scheme(climatology, int(detrend), base=base) if climatology is not None or detrend else None


def design_for(model: Any, table: Table) -> Design | None:
    """What a fit of a model to a table regresses its features on, if anything."""
    scheme = scheme_for(model)
    if scheme is None:
        return None
    design = scheme.begun_on(table).design(table, growing=True)
    check_base_period(design)
    return design


def check_base_period(design: Design) -> None:
    """Refuse a base period that has no sample of some group of the climatology."""
    if design.base is None:
        return
    scheme: Scheme = design.scheme
    period = " to ".join(end or "any time" for end in scheme.base)
    if not design.base.any():
        raise ValueError(f"No sample lies within base_period, {period}. Give a period that the record covers.")
    groups, inside = np.broadcast_arrays(design.groups, design.base)
    lacking = [scheme.groups[number] for number in np.setdiff1d(groups, groups[inside])]
    if lacking:
        raise ValueError(
            f"No sample within base_period, {period}, has the {scheme.climatology} {listing(lacking)}. Give a longer "
            "period, or larger groups."
        )


def attributes(first: FirstPass, period: Period | None = None) -> dict[str, Any]:
    """The fitted attributes that say what was removed. The trend counts from the middle of any `period`."""
    removal = first.removal
    if removal is None:
        return NOTHING_REMOVED
    scheme: Scheme = removal.design.scheme
    features = first.features
    coefficients = features.widen(removal.coefficients.values[:, features.present], features.present)
    waves, powers, levels = np.split(coefficients, [2 * scheme.harmonics, removal.design.n_terms])
    kept = sorted(np.flatnonzero(removal.seen_groups), key=scheme.groups.__getitem__)
    origin = period.middle if period and scheme.degree else scheme.origin
    trend = _powers_about(origin, scheme, powers)
    levels = levels[kept] + trend[0]
    trend[0] = levels[0] if scheme.climatology is None else 0 * trend[0]
    names = [f"{wave} {number + 1}" for number in range(scheme.harmonics) for wave in ("cos", "sin")]
    description = {
        "climatology": scheme.climatology,
        "groups": [*(scheme.groups[number] for number in kept), *names] if scheme.climatology else [],
        "degree": scheme.degree,
        "origin": written_time(origin, scheme.calendar) if scheme.degree else "",
        "origin_number": origin if scheme.degree else 0.0,
        "unit": scheme.unit,
        "calendar": scheme.calendar,
        "by_bounds": scheme.by_bounds,
        "zone": scheme.zone,
    }
    if period and scheme.degree:
        description["reach"] = _reach(removal.design, period)
    return {
        "anomalies_": description,
        "climatology_": np.vstack([levels, waves]) if scheme.climatology else None,
        "trend_": trend if scheme.degree else None,
    }


def _reach(design: Design, period: Period) -> float:
    """How far the rows' times lie from the middle of their period. Those of a forecast go beyond its last start."""
    of_period = (period.end - period.start) / 2
    return max(of_period, float(np.abs(design.times - period.middle).max())) if design.times.ndim else of_period


def _powers_about(origin: float, scheme: Scheme, coefficients: Array) -> Array:
    """A polynomial in the scheme's powers, from the first on, as one in powers of (time - `origin`), from 0 on."""
    step = origin - scheme.origin
    change = np.zeros((scheme.degree + 1, scheme.degree))
    for old in range(1, scheme.degree + 1):
        for new in range(old + 1):
            change[new, old - 1] = math.comb(old, new) * step ** (old - new) / scheme.span**old
    return change @ coefficients


def as_anomalies(model: Any, table: Table) -> Table:
    """A table in the model's order of features, whose panels have the model's climatology and trend taken from them."""
    if model.anomalies_ is None:
        return table
    design = _scheme_of(model.anomalies_).design(table)
    trend = np.zeros((1, model.n_features_in_)) if model.trend_ is None else model.trend_
    levels, waves = np.split(trend[:1] if model.climatology_ is None else model.climatology_, [design.n_groups])
    baseline = Baseline(design, np.vstack([waves, trend[1:], levels]))
    return replace(table, matrix=replace(table.matrix, baseline=baseline))


def with_new_groups(model: Any, table: Table) -> Any:
    """The model, or a copy whose climatology also has the groups of a table that it never saw, at unknown levels."""
    described = model.anomalies_
    if described is None or described["climatology"] in (None, HARMONIC):
        return model
    groups = list(_scheme_of(described).design(table, growing=True).scheme.groups)
    if not (more := len(groups) - len(described["groups"])):
        return model
    levels = np.pad(model.climatology_, ((0, more), (0, 0)), constant_values=np.nan)
    changes = {"anomalies_": described | {"groups": groups}, "climatology_": levels}
    wider = model._holding(model._fitted_attributes() | changes)
    wider.missing = "marginalize" if model.missing == "raise" else model.missing  # an unknown level makes a gap
    return wider


def _scheme_of(described: dict[str, Any]) -> Scheme:
    """The scheme that a model's `anomalies_` describes."""
    climatology = described["climatology"]
    groups = ONE_GROUP if climatology in (None, HARMONIC) else tuple(described["groups"])
    clock = (described["unit"], described["calendar"], described["origin_number"])
    scheme = Scheme(climatology, described["degree"], groups, *clock)
    return replace(scheme, by_bounds=described.get("by_bounds", False), zone=described.get("zone", ""))
