"""The series of an NWB file, in the unit that the file states."""

from __future__ import annotations

from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.decoding import Decoded, Decoding
from scalable_fa.data.formats.source import Source
from scalable_fa.engine.matrix import Box


class Converted(Decoded):
    """A source times `gains`, which are one number or one for each channel of its second axis, plus `offset`."""

    def __init__(self, raw: Source, gains: Array, offset: float) -> None:
        super().__init__(raw, Decoding(raw.dtype, np.dtype(np.float64)))
        self.gains = gains
        self.offset = offset

    def read(self, box: Box) -> Array:
        gains = self.gains[box[1]].reshape(-1, *[1] * (self.ndim - 2)) if self.gains.ndim else self.gains
        values = np.multiply(self.raw.read(box), gains, dtype=self.dtype)
        values += self.offset
        return values

    def settings(self) -> Any:
        return [self.gains.tolist(), self.offset]


def in_stated_unit(source: Source, dataset: Any, series: Any) -> Source:
    """The `data` of the group `series` with NWB's conversions applied. Any other data set stays as it is."""
    file = series.file
    is_nwb = "neurodata_type" in series.attrs or "nwb_version" in file.attrs or file.filename.lower().endswith(".nwb")
    if not (is_nwb or {"conversion", "unit"} <= set(dataset.attrs)) or series.get("data") != dataset:
        return source
    gains = np.asarray(dataset.attrs.get("conversion", 1), np.float64).reshape(())
    offset = float(np.reshape(dataset.attrs.get("offset", 0), ()))
    if "channel_conversion" in series:
        channels = series["channel_conversion"]
        if channels.shape != (dataset.shape[1:2] or (1,)):
            raise ValueError(
                f"The channel_conversion of {series.name!r} in {shown(file.filename)} has the shape {channels.shape}, "
                f"which does not fit its data's, {dataset.shape}. It needs one number for each channel."
            )
        gains = gains * channels[:].astype(np.float64).reshape(dataset.shape[1:2])
    if not (np.isfinite(gains).all() and gains.any()):  # older files write NaN or 0 for a factor that is not known
        gains = np.ones(())
    unchanged = source.dtype.kind not in "iuf" or ((gains == 1).all() and not offset)
    return source if unchanged else Converted(source, np.asarray(gains), offset)
