"""A model's components as maps on the training input's grid."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from scalable_fa.data.layout import Layout
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.results.quantities import QUANTITIES, described, label_components, label_numbered

if TYPE_CHECKING:
    from scalable_fa.models.core.model import Model


def of_kind(model: Model, kind: str) -> Any:
    """What `Model.patterns` gives."""
    check_choice("kind", kind, ("component", "regression", "correlation", "mean"))
    layout = model.layout_
    if kind == "mean":
        means = model.fitted_attributes().get("means_", model.mean_)
        title = "mean of {}" if model.anomalies_ is None else "mean anomaly of {}"
        return label_numbered(layout.described(title), means, ("cluster",) * (means.ndim - 1))
    if kind == "component":
        powers = model.unit_powers()
        quantity = replace(QUANTITIES["components_"], power=powers.get("patterns", powers.get("components_")))
        return label_components(described(layout, model.scale_, quantity), model.component_patterns())
    if kind == "correlation":
        layout = layout.described("correlation of {} with the score", lambda _: "1")
        return label_components(layout, model.unit_loadings()[1])
    weights = np.where(model.feature_weights_, model.feature_weights_, np.nan)
    values = model.unit_loadings()[0] * model.scale_ / weights
    return label_components(layout.described("change in {} for one deviation of the score"), values)


def decoded_layout(model: Model, whole: bool) -> Layout:
    """The labels for `inverse_transform`. It gives the input's own quantity, unless it gives anomalies or a part."""
    if whole and model.anomalies_ is None:
        return model.layout_
    title = "{}" if model.anomalies_ is None else "anomaly of {}"
    return model.layout_.described(title if whole else f"{title}, from some components")
