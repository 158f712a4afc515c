"""What makes a fit the same fit, so that a checkpoint or an update's state may be gone on from."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from scalable_fa.algebra.rows.baseline import Design
from scalable_fa.algebra.rows.preprocessing import spelling
from scalable_fa.algebra.types import Array
from scalable_fa.data.identity import Evidence, fingerprint
from scalable_fa.data.migrations import earlier_evidence, is_read_in_other_runs, was_compared_whole
from scalable_fa.data.output.guard import check_apart
from scalable_fa.data.output.publication import PathLike
from scalable_fa.data.output.storable import plain
from scalable_fa.data.table import Table
from scalable_fa.data.time.base_period import checked_base_period
from scalable_fa.engine.checkpoint import Checkpoint, Identity
from scalable_fa.models.storage.stores import library_class


def identity_of(model: BaseEstimator, **of_input: Any) -> Identity:
    """A model's class and parameters, with what the caller knows of its input, which may replace a parameter.

    The keys and their values are a stored format. `max_iter` is left out, so that a fit can be taken further.
    """
    parameters = model.get_params(deep=False)
    del parameters["max_iter"]
    parameters["base_period"] = checked_base_period(parameters["base_period"]) or None
    parameters["preprocess"] = spelling(parameters["preprocess"])
    defaults = library_class(model)().get_params(deep=False)
    return Identity(_as_json({"model": type(model).__name__, **parameters, **of_input}), _as_json(defaults))


@dataclass(frozen=True)
class FitIdentity(Identity):
    """A fit's identity, in which `files` holds the `Evidence` of its `table`. Before 0.3.0 there was no such key."""

    table: Table

    @property
    def _evidence(self) -> Evidence:
        return Evidence(**self.values["files"])

    def differences(self, stored: dict[str, Any]) -> dict[str, Any]:
        found = super().differences(stored)
        found.pop("files", None)
        if "files" not in stored:
            found.pop("start_from", None)  # which was not recorded either
            if self._has_earlier_fingerprint(stored) or is_read_in_other_runs(self.table.matrix):
                found.pop("data", None)
        elif self._evidence.contradicts(Evidence(**stored["files"])):
            found["data"] = stored["data"]
        return found

    def proves_input(self, stored: dict[str, Any]) -> bool:
        if "files" in stored:
            return self._evidence.proves(Evidence(**stored["files"]))
        return self._has_earlier_fingerprint(stored) and was_compared_whole(self.table.matrix, self._evidence)

    def has_other_files(self, stored: dict[str, Any]) -> bool:
        if "files" in stored:
            return not self._evidence.same_files(Evidence(**stored["files"]))
        return not self._has_earlier_fingerprint(stored)

    def _has_earlier_fingerprint(self, stored: dict[str, Any]) -> bool:
        return stored["data"] == self._earlier_fingerprint

    @cached_property
    def _earlier_fingerprint(self) -> str:
        return fingerprint(self.table, earlier_evidence)


@contextmanager
def open_checkpoint(
    folder: PathLike,
    model: BaseEstimator,
    table: Table,
    weights: Array,
    design: Design | None,
    start: list[Any],
) -> Iterator[Checkpoint]:
    """The checkpoint of a model's fit to a table, with these feature weights and any design for anomalies.

    `start` holds the parameters of the model that the fit starts from, if there is one.
    """
    check_apart(folder, table, names=["draft", "lock"])
    identity = identity_of(
        model,
        data=fingerprint(table),
        files=asdict(Evidence.of(table)),
        feature_weights=weights,
        dim=table.layout.sample_dims,
        times=None if design is None else np.r_[design.groups.ravel(), design.times.ravel()],
        start_from=_rounded(start),
    )
    with Checkpoint.open(folder, FitIdentity(identity.values, identity.defaults, table)) as checkpoint:
        yield checkpoint


def _rounded(parameters: list[Any]) -> Array | None:
    """A model's parameters to six digits, so that one fitted again on another processor is the same."""
    arrays = [np.nan_to_num(np.ravel(values)) for values in parameters]
    spreads = [np.ptp(values) if len(values) > 1 else 0 for values in arrays]
    rounded = [np.round(values / (spread or 1), 6) + 0.0 for values, spread in zip(arrays, spreads, strict=True)]
    return np.concatenate([*rounded, np.array(spreads, np.float32)]) if arrays else None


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
