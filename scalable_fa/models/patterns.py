"""A model's components as maps on the training input's grid."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from scalable_fa.models.checks import check_choice
from scalable_fa.models.quantities import label_components

if TYPE_CHECKING:
    from scalable_fa.models.base import Model


def of_kind(model: Model, kind: str) -> Any:
    """What `Model.patterns` gives."""
    check_choice("kind", kind, ("component", "regression", "correlation"))
    if kind == "component":
        values = model.component_patterns()
    elif kind == "correlation":
        values = model.unit_loadings()[1]
    else:
        weights = np.where(model.feature_weights_, model.feature_weights_, np.nan)
        values = model.unit_loadings()[0] * model.scale_ / weights
    return label_components(model.layout_, values, keep_attrs=kind == "regression")
