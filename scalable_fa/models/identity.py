"""What makes a fit the same fit, so that a checkpoint or an update's state may be gone on from."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from scalable_fa.algebra.baseline import Design
from scalable_fa.algebra.types import Array
from scalable_fa.data.integrity import fingerprint
from scalable_fa.data.output.publishing import PathLike
from scalable_fa.data.output.storable import plain
from scalable_fa.data.table import Table
from scalable_fa.engine.checkpoint import Checkpoint, Identity
from scalable_fa.models.storage import library_class


def identity_of(model: BaseEstimator, **of_input: Any) -> Identity:
    """A model's class and parameters, with what the caller knows of its input, which may replace a parameter.

    The keys and their values are a stored format. `max_iter` is left out, so that a fit can be taken further.
    """
    parameters = model.get_params(deep=False)
    del parameters["max_iter"]
    defaults = library_class(model)().get_params(deep=False)
    return Identity(_as_json({"model": type(model).__name__, **parameters, **of_input}), _as_json(defaults))


@contextmanager
def open_checkpoint(
    folder: PathLike, model: BaseEstimator, table: Table, weights: Array, design: Design | None = None
) -> Iterator[Checkpoint]:
    """The checkpoint of a model's fit to a table, with these feature weights and any design for anomalies."""
    times = None if design is None else np.r_[design.groups.ravel(), design.times.ravel()]
    identity = identity_of(
        model, data=fingerprint(table), feature_weights=weights, dim=table.layout.sample_dims, times=times
    )
    with Checkpoint.open(folder, identity) as checkpoint:
        yield checkpoint


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({name: _token(value) for name, value in values.items()}))


def _token(value: Any) -> Any:
    """A value as JSON holds it; an array or a fitted model by a digest."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, BaseEstimator):
        value = value.components_
    if np.ndim(value) and not isinstance(value, tuple):
        return hashlib.sha256(pd.util.hash_array(np.asarray(value).ravel()).tobytes()).hexdigest()
    return plain(value)
