"""Which way time runs through the samples of a table."""

from __future__ import annotations

from scalable_fa.data.conventions import dates_along, time_dimensions
from scalable_fa.data.table import Table


def time_axis(table: Table) -> int:
    """The sample axis along which one row follows another: that of time, else one with dates, else the last."""
    dims = table.layout.sample_dims
    if table.labels is None or len(dims) == 1:
        return 0
    times = [dim for dim in time_dimensions(table.labels) if dim in dims]
    dated = [dim for dim in dims if dates_along(table.labels, dim)]
    return dims.index((times or dated or table.fitted_dims or dims)[-1])
