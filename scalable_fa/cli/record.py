"""A fitted model as JSON."""

from __future__ import annotations

import json
from typing import Any

from scalable_fa.data.output.storable import plain
from scalable_fa.models.paired.estimators import SHARED, Paired
from scalable_fa.models.results.quantities import arrays, facts

JSON_VALUES = 10_000


def as_json(model: Any) -> str:
    without_nan = json.loads(json.dumps(plain(_described(model))), parse_constant=lambda _: None)
    return json.dumps(without_nan, indent=2)


def _described(model: Any) -> dict[str, Any]:
    """A model's parameters, facts and small arrays. What belongs to one of two fields is listed under `fields`."""
    attributes = model.fitted_attributes()
    if isinstance(model, Paired):
        attributes = {name: attributes[name] for name in SHARED} | {"fields_": list(map(_described, model.fields_))}
    small = {name: values for name, (_, values) in arrays(attributes).items() if values.size <= JSON_VALUES}
    parameters = {
        name: value for name, value in model.get_params().items() if name != "feature_weights" or _is_name(value)
    }
    fitted = {name.rstrip("_"): value for name, value in (facts(attributes) | small).items()}
    return {"model": type(model).__name__, "parameters": parameters, "n_features": model.n_features_in_, **fitted}


def _is_name(weights: Any) -> bool:
    return all(isinstance(item, str | None) for item in (weights if isinstance(weights, tuple) else [weights]))
