"""Users' names, units and coordinates as the text of a figure."""

from __future__ import annotations

from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.plot.canvas import require


def shorten(value: Any, most: int) -> str:
    """One line, cut in the middle, as long names often differ only at their end."""
    text = " ".join(str(value).split())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def literal(value: Any, most: int = 40) -> str:
    """Text that Matplotlib shows as it is: between two dollar signs it would read a formula."""
    text = shorten(value, most)
    return text.replace("$", r"\$") if require("matplotlib").rcParams["text.parse_math"] else text


def value_text(value: Any) -> str:
    """One value of a coordinate."""
    if isinstance(value, np.datetime64 | cftime.datetime):
        date = pd.Timestamp(value) if isinstance(value, np.datetime64) else value
        return str(date).removesuffix(":00").removesuffix(" 00:00")
    if isinstance(value, np.timedelta64):
        return str(pd.Timedelta(value)).removesuffix(" 00:00:00")
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def position_text(array: xr.DataArray, dim: Any, index: int) -> str:
    """The label of one position along a dimension, or its number if it has none."""
    return value_text(array[dim].values[index]) if dim in array.coords else f"{index:,}"


def axis_label(array: xr.DataArray, name: Any) -> str:
    """A dimension or coordinate, with its units."""
    units = array[name].attrs.get("units") if name in array.coords else None
    return f"{literal(name)} [{literal(units, 24)}]" if units else literal(name)
