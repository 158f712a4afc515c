"""What a user asks of a rotation: checked, and kept among a model's fitted attributes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.algebra.rotation.methods import ROTATIONS, Aim
from scalable_fa.algebra.types import Array
from scalable_fa.data.align.coordinates import positions
from scalable_fa.data.layout import Layout
from scalable_fa.engine.budget.sizes import bounded
from scalable_fa.models.core.checks import check_choice
from scalable_fa.models.core.fit import Fitted


def checked_aim(name: str, normalize: bool, target: Any, layout: Layout, count: int) -> Aim:
    """The arguments of `rotate`, for a model with this layout and `count` components."""
    check_choice("rotation", name, ROTATIONS)
    check_choice("normalize", normalize, (True, False))
    if ROTATIONS[name].needs_target and target is None:
        raise ValueError(f"rotate({name!r}) needs target=, a table of the wanted loadings. NaN leaves one free.")
    if target is not None and not ROTATIONS[name].needs_target:
        raise ValueError(f'A {name} rotation takes no target. Use "target", or "procrustes" for uncorrelated factors.')
    return Aim(name, bool(normalize), None if target is None else _checked_target(target, layout, count))


def _checked_target(target: Any, layout: Layout, count: int) -> Array:
    if isinstance(target, xr.DataArray) and target.ndim == 2 and "component" in target.dims:
        target = target.transpose(..., "component").to_pandas()
    named = layout.kind != "array" or layout.column_labels() is not None
    if isinstance(target, pd.DataFrame) and named and not isinstance(target.index, pd.RangeIndex):
        target = target.iloc[positions(layout.feature_index(), target.index, "The target does not cover the features")]
    values = np.array(bounded(target, "the target"), dtype=float)
    if values.shape != (layout.width, count) or np.isinf(values).any():
        raise ValueError(
            f"The target needs a row for each feature and a column for each component, as loadings() has: shape "
            f"{(layout.width, count)}, with numbers or NaN. It has shape {values.shape}."
        )
    if ((~np.isnan(values)).sum(axis=0) < count - 1).any():
        raise ValueError(f"The target does not fix a rotation: each column needs at least {count - 1} numbers.")
    return values


def attributes_of(aim: Aim) -> Fitted:
    """The fitted attributes that record an aim."""
    target = {} if aim.target is None else {"rotation_target_": aim.target.T}
    return {"rotation_": aim.name, "rotation_normalized_": aim.normalize, **target}


def aim_of(fitted: Fitted) -> Aim:
    """The aim that a rotated model records. One that does not say otherwise was normalised."""
    target = fitted.get("rotation_target_")
    return Aim(fitted["rotation_"], fitted.get("rotation_normalized_", True), None if target is None else target.T)
