"""The limits within which filled values are kept."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.objects import declared_range
from scalable_fa.data.table import Table


def limits_of(table: Table, bounds: Any) -> Array | None:
    """The least and greatest fill (2, D) of a matched table's features: `bounds`, or else any declared valid range."""
    if bounds is not None:
        return np.repeat(np.array(_checked(bounds))[:, None], table.matrix.shape[1], axis=1)
    variables = [None] * len(table.matrix.parts) if table.labels is None else list(table.labels.data_vars.values())
    ends = [declared_range(part, variable) for part, variable in zip(table.matrix.parts, variables, strict=True)]
    limits = np.repeat(np.array(ends).T, [part.width for part in table.matrix.parts], axis=1)
    if np.isinf(limits).all():
        return None
    return limits if table.matrix.order is None else limits[:, table.matrix.order]


def _checked(bounds: Any) -> tuple[float, float]:
    if isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2:
        low, high = (default if end is None else end for end, default in zip(bounds, (-np.inf, np.inf), strict=True))
        if isinstance(low, Real) and isinstance(high, Real) and low < high:
            return float(low), float(high)
    raise ValueError(f"bounds must be (low, high), of which either may be None, such as (0, None); not {bounds!r}.")


def limited(limits: Array, fill: Callable[[Panel], Array], panel: Panel) -> Array:
    """What `fill` gives for a panel of raw rows, with the values in its gaps held within `limits`."""
    results = fill(panel)
    values = results if results.ndim == 2 else results[:, 0]  # the filled values, above their deviations
    np.copyto(values, np.clip(values, *limits), where=np.isnan(panel.values), casting="same_kind")
    return results
