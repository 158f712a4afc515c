"""What the estimators of one field and of two have in common."""

from __future__ import annotations

from typing import Any


def fields_of(model: Any) -> tuple[Any, ...]:
    """Return the model of each field: `model` itself, or the two `fields_` of MCA and CCA."""
    return tuple(getattr(model, "fields_", (model,)))
