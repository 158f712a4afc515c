"""A fitted model as JSON."""

from __future__ import annotations

import json
from typing import Any

from scalable_fa.data.output.storable import plain
from scalable_fa.models.core.estimator import fields_of
from scalable_fa.models.results.quantities import arrays, facts

JSON_VALUES = 10_000


def as_json(model: Any) -> str:
    without_nan = json.loads(json.dumps(plain(_record(model))), parse_constant=lambda _: None)
    return json.dumps(without_nan, indent=2)


def _record(model: Any) -> dict[str, Any]:
    """A model's parameters, facts and small arrays. What it does not share with its fields is under `fields`."""
    fields = fields_of(model)
    first = fields[0]._fitted_attributes()
    attributes = {name: value for name, value in model._fitted_attributes().items() if value is first.get(name)}
    if len(fields) > 1:
        attributes["fields_"] = [_record(field) for field in fields]
    small = {name: values for name, (_, values) in arrays(attributes).items() if values.size <= JSON_VALUES}
    parameters = {
        name: value for name, value in model.get_params().items() if name != "feature_weights" or _is_name(value)
    }
    fitted = {name.rstrip("_"): value for name, value in (facts(attributes) | small).items()}
    return {"model": type(model).__name__, "parameters": parameters, "n_features": model.n_features_in_, **fitted}


def _is_name(weights: Any) -> bool:
    return all(isinstance(item, str | None) for item in (weights if isinstance(weights, tuple) else [weights]))
