"""A `Summary` as the arrays that a saved model holds."""

from __future__ import annotations

from typing import Any

import xarray as xr

from scalable_fa.algebra.fills import Fills
from scalable_fa.algebra.moments import Moments
from scalable_fa.algebra.scatter import Gram, Root
from scalable_fa.data.layout import Layout
from scalable_fa.data.summary import Summary, assumption_of

MOMENT_VECTORS = ("seen", "holes", "count", "mean", "squares")


def summary_to_dataset(summary: Summary) -> xr.Dataset:
    moments = summary.moments
    variables: dict[str, Any] = {name: ("feature", getattr(moments, name)) for name in MOMENT_VECTORS}
    variables["scatter" if moments.form == "gram" else "root"] = (("row", "feature"), moments.exact_scatter.matrix)
    if moments.fills is not None:
        variables |= {f"fill_{name}": ("fill", vector) for name, vector in vars(moments.fills).items()}
    return xr.Dataset(
        variables,
        attrs={
            "size": moments.size,
            "weight": moments.weight,
            "whole": moments.whole,
            "epsilon": summary.epsilon,
            "out_of_range": moments.out_of_range,
            "assumes": summary.assumes,
        },
    )


def summary_from_dataset(dataset: xr.Dataset, layout: Layout) -> Summary:
    scatter = Gram(dataset["scatter"].values) if "scatter" in dataset else Root(dataset["root"].values)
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
        **vectors,
    )
    # Where the assumption was not stored, a mean of exactly zero tells a published matrix from the moments of rows.
    assumes = attrs.get("assumes", "" if moments.mean.any() else assumption_of(moments, mean_given=False))
    return Summary(moments, layout, attrs["epsilon"], assumes)
