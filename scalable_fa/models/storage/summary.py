"""A `Summary` as the arrays that a saved model holds; or, if it would reveal rows, as a few numbers."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.moments.crosstabs import Crosstabs
from scalable_fa.algebra.moments.fills import Fills
from scalable_fa.algebra.moments.memory import Memory
from scalable_fa.algebra.moments.moments import Moments
from scalable_fa.algebra.moments.regression import Regressed, Regression
from scalable_fa.algebra.moments.scatter import Gram, Root, Truncated
from scalable_fa.algebra.types import Array
from scalable_fa.data.layout import Layout
from scalable_fa.data.summary import Summary, assumption_of
from scalable_fa.data.time.seasons import Scheme
from scalable_fa.data.time.times import Period

WITHHELD = "was saved without its summary, from which its training rows could be recovered"
KEEP_ROWS = "save the fitted model with keep_rows=True (--keep-rows)"
LONGEST_SCALE = 100
MOMENT_VECTORS = ("seen", "holes", "count", "mean", "squares")
REGRESSION_DIMS = {
    "pattern": ("input_feature",),
    "counts": ("group", "pattern"),
    "crosses": ("group", "term", "pattern"),
    "products": ("term", "other_term", "pattern"),
    "sums": ("column", "input_feature"),
}


@dataclass(frozen=True)
class Digest:
    """What a model needs of its summary for all but adding rows. Saved without it, a model has this as `withheld_`.

    Attributes
    ----------
    rows : how many were read, with any that were dropped
    assumes, doubts : those of the summary
    effective_rows, residual_squares : what the p-values of `monitor` need; the second is None if it is not known
    """

    rows: int
    assumes: str
    doubts: list[str]
    effective_rows: float
    residual_squares: float | None


def withheld(model: Any) -> Digest | None:
    """What is left of a model's summary, if it was saved without it."""
    fields = vars(model).get("withheld_")
    return None if fields is None else Digest(**fields)


def summary_to_dataset(summary: Summary) -> xr.Dataset:
    """The arrays. For a model of anomalies, the moments' features are followed by the design's columns."""
    regressed = summary.regressed
    moments = regressed.moments if regressed else summary.moments
    variables: dict[str, Any] = {name: ("feature", getattr(moments, name)) for name in MOMENT_VECTORS}
    variables["scatter" if isinstance(moments.scatter, Gram) else "root"] = (
        ("row", "feature"),
        moments.exact_scatter.matrix,
    )
    if isinstance(moments.scatter, Truncated):
        variables["lost"] = ("feature", moments.scatter.lost)
        if moments.scatter.sketch is not None:
            variables["sketch"] = (("mixture", "feature"), moments.scatter.sketch)
    if moments.extremes is not None:
        variables["bounds"] = (("end", "feature"), _rounded_outwards(moments.extremes))
    if moments.fills is not None:
        variables |= {f"fill_{name}": ("fill", vector) for name, vector in vars(moments.fills).items()}
    if (tables := moments.tables) is not None:
        variables |= {"items": ("category", tables.items), "codes": ("category", tables.codes)}
        variables["tables"] = (("category", "other_category"), tables.counts)
    attrs = {
        "size": moments.size,
        "weight": moments.weight,
        "whole": moments.whole,
        "epsilon": summary.epsilon,
        "out_of_range": moments.out_of_range,
        "dropped": moments.dropped,
        "assumes": summary.assumes,
        "sampling": summary.sampling,
        "missing_share": summary.missing_share,
    }
    if not np.isnan(moments.square_weight):
        attrs["square_weight"] = moments.square_weight
    if moments.memory is not None:
        attrs["memory"] = json.dumps(asdict(moments.memory))
    if summary.period is not None:
        attrs["period"] = json.dumps(asdict(summary.period))
    if regressed is not None and summary.scheme is not None:
        attrs["scheme"] = json.dumps(asdict(summary.scheme))
        variables |= _regression_variables(regressed.regression, "regression")
        if regressed.regression.base is not None:
            variables |= _regression_variables(regressed.regression.base, "base")
    return xr.Dataset(variables, attrs=attrs)


def _rounded_outwards(extremes: Array) -> Array:
    """Bounds on each feature, to the leading digit of its range. The extremes themselves are entries of some rows.

    The ends of a short scale of whole numbers stay as they are.
    """
    low, high = extremes
    place = 10 ** np.floor(np.log10(np.where(high > low, high - low, 1)))
    place[(high - low <= LONGEST_SCALE) & (extremes == np.round(extremes)).all(axis=0)] = 1
    return np.stack([np.floor(low / place), np.ceil(high / place)]) * place


def summary_from_dataset(dataset: xr.Dataset, layout: Layout) -> Summary:
    """The summary that `summary_to_dataset` stored, in this or an earlier release."""
    scatter = Gram(dataset["scatter"].values) if "scatter" in dataset else Root(dataset["root"].values)
    if "lost" in dataset:
        sketch = dataset["sketch"].values if "sketch" in dataset else None
        scatter = Truncated(scatter.matrix, dataset["lost"].values, sketch)
    vectors: dict[str, Any] = {name: dataset[name].values for name in MOMENT_VECTORS}
    attrs = dataset.attrs
    fills = {str(name).removeprefix("fill_"): item.values for name, item in dataset.items() if "fill" in item.dims}
    moments = Moments(
        attrs["size"],
        attrs["weight"],
        scatter=scatter,
        whole=attrs["whole"],
        out_of_range=attrs.get("out_of_range", 0),
        fills=Fills(**fills) if fills else None,
        dropped=attrs.get("dropped", 0),
        square_weight=attrs.get("square_weight", np.nan),
        extremes=dataset["bounds"].values if "bounds" in dataset else None,
        memory=Memory.from_fields(json.loads(attrs["memory"])) if "memory" in attrs else None,
        **vectors,
    )
    if "tables" in dataset:
        tables = Crosstabs(layout.width, *(dataset[name].values for name in ("items", "codes", "tables")))
        moments = replace(moments, tables=tables)
    # Where the assumption was not stored, a mean of exactly zero tells a published matrix from the moments of rows.
    assumes = attrs.get("assumes", "" if moments.mean.any() else assumption_of(moments, mean_given=False))
    period = Period(**json.loads(attrs["period"])) if "period" in attrs else None
    summary = Summary(moments, layout, attrs["epsilon"], assumes, period)
    summary = replace(summary, sampling=attrs.get("sampling", False), missing_share=attrs.get("missing_share", 0.0))
    if "scheme" not in attrs:
        return summary
    scheme = json.loads(attrs["scheme"])
    scheme = Scheme(**scheme | {"groups": tuple(scheme["groups"]), "base": tuple(scheme.get("base", ()))})
    base = _regression(dataset, "base") if scheme.base else None
    regressed = Regressed(moments, replace(_regression(dataset, "regression"), base=base))
    return replace(summary, moments=regressed.raw(), scheme=scheme, regressed=regressed)


def _regression_dims(prefix: str) -> dict[str, tuple[str, ...]]:
    """The dimensions of each array of some equations. Those of a base period have their own patterns of gaps."""
    renamed = {"pattern": "base_gap_pattern"} if prefix == "base" else {}
    return {name: tuple(renamed.get(dim, dim) for dim in dims) for name, dims in REGRESSION_DIMS.items()}


def _regression_variables(regression: Regression, prefix: str) -> dict[str, Any]:
    arrays = {name: (dims, getattr(regression, name)) for name, dims in _regression_dims(prefix).items()}
    return {f"{prefix}_{name}": (dims, array) for name, (dims, array) in arrays.items() if array.size}


def _regression(dataset: xr.Dataset, prefix: str) -> Regression:
    """Arrays over the terms in time are not stored if there are no such terms."""
    arrays: dict[str, Any] = {}
    for name, dims in _regression_dims(prefix).items():
        stored = dataset.get(f"{prefix}_{name}")
        arrays[name] = np.zeros([dataset.sizes.get(dim, 0) for dim in dims]) if stored is None else stored.values
    return Regression(**arrays)
