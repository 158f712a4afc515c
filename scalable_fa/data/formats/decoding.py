"""From stored numbers to measurements, by the CF conventions: fill values, the valid range, and packing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from scalable_fa.algebra.rows.panel import out_of_range_gap
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import Source
from scalable_fa.data.reading import Reading
from scalable_fa.data.versions import Version
from scalable_fa.engine.chunks import is_sparse
from scalable_fa.engine.matrix import Box

PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
VALIDITY = ("valid_range", "valid_min", "valid_max")

# What an entry that was never written holds. Bytes have one too, but there it is as likely to be data.
NETCDF_FILLS = {
    "i2": -(2**15) + 1,
    "u2": 2**16 - 1,
    "i4": -(2**31) + 1,
    "u4": 2**32 - 1,
    "i8": -(2**63) + 2,
    "u8": 2**64 - 2,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def netcdf_fill(dtype: np.dtype) -> Any:
    """NetCDF's default fill value for a type, or None."""
    fill = NETCDF_FILLS.get(dtype.str[1:])
    return None if fill is None else dtype.type(fill)


@dataclass(frozen=True)
class Decoding:
    """The steps from stored values to measurements of type `dtype`.

    The values are taken as `stored`, which differs from their own type if they are flagged as unsigned. Those in
    `fills`, or outside `low` to `high`, become gaps. The others are multiplied by `scale`, and `offset` is added.
    """

    stored: np.dtype
    dtype: np.dtype
    fills: tuple[Any, ...] = ()
    low: Any = None
    high: Any = None
    scale: Any = None
    offset: Any = None
    # By how much `low` and `high` lie beyond the valid range, for the rounding of unpacked values.
    slack: float = field(default=0.0, repr=False)

    @classmethod
    def of(cls, dtype: np.dtype, attrs: Mapping[Any, Any], reading: Reading, default_fill: Any = None) -> Decoding:
        """Read a variable's attributes. `default_fill` marks gaps where they name no `_FillValue`."""
        sign = {"true": "u", "false": "i"}.get(_text(attrs.get("_Unsigned")).lower(), dtype.kind)
        stored = np.dtype(f"{sign}{dtype.itemsize}") if dtype.kind in "iu" else dtype.newbyteorder("=")
        declared = [*_numbers(attrs.get("_FillValue")), *_numbers(attrs.get("missing_value"))]
        declared += _numbers(reading.numeric_codes)
        implied = [] if "_FillValue" in attrs else _numbers(default_fill)
        fills = tuple(fill for value in (*declared, *implied) if (fill := _as_stored(value, stored)) is not None)
        scale = next(iter(_numbers(attrs.get("scale_factor"))), None)
        offset = next(iter(_numbers(attrs.get("add_offset"))), None)
        decoding = cls(stored, _result_type(stored, scale, offset, bool(declared)), fills, None, None, scale, offset)
        return decoding._with_range(attrs) if reading.valid_range else decoding

    def _with_range(self, attrs: Mapping[Any, Any]) -> Decoding:
        ends = _numbers(attrs.get("valid_range"))
        if len(ends) != 2:
            ends = [next(iter(_numbers(attrs.get(name))), None) for name in ("valid_min", "valid_max")]
        if self.packed and self.stored.kind in "iu" and any(isinstance(end, float | np.floating) for end in ends):
            # Real numbers cannot be packed values, so they are measurements. A value that rounds to one is valid.
            scale = float(self.scale or 1)
            ends = [None if end is None else np.round((float(end) - float(self.offset or 0)) / scale) for end in ends]
            low, high = ends if scale > 0 else ends[::-1]
        else:
            low, high = (_as_bound(end, self.stored) for end in ends)
        return replace(self, low=low, high=high)

    def after_xarray(self, dtype: np.dtype) -> Decoding:
        """What is left to do to values of this type that xarray has unpacked: it masks no default fill or range."""
        half_step = abs(float(self.scale or 1)) / 2 if self.stored.kind in "iu" else 0
        ends = [None if end is None else self._unpacked(np.array([end], dtype))[0] for end in (self.low, self.high)]
        low, high = ends if (self.scale or 1) > 0 else ends[::-1]
        return Decoding(
            dtype,
            dtype if dtype.kind == "f" else np.dtype(np.float64),
            tuple(self._unpacked(np.array(self.fills, dtype))),
            None if low is None else low - half_step,
            None if high is None else high + half_step,
            slack=half_step,
        )

    @property
    def valid_range(self) -> tuple[float, float]:
        """The least and the greatest valid measurement, or infinities."""
        ends = np.array([-np.inf if self.low is None else self.low, np.inf if self.high is None else self.high], float)
        low, high = np.sort(self._unpacked(ends))
        return float(low) + self.slack, float(high) - self.slack

    @property
    def packed(self) -> bool:
        """Whether stored values differ from measurements by a scale or an offset."""
        return self.scale is not None or self.offset is not None

    @property
    def description(self) -> list[Any]:
        """The steps in plain numbers, which are the same under any version of NumPy."""
        steps = (self.low, self.high, self.scale, self.offset, *sorted(set(self.fills)))
        return [self.stored.kind, *(None if step is None else float(step) for step in steps)]

    def changes(self, dtype: np.dtype) -> bool:
        """Whether there is anything to do to values of this type."""
        limited = self.low is not None or self.high is not None
        return bool(self.fills) or limited or self.packed or self.stored.kind != dtype.kind

    def __call__(self, values: Any) -> Array:
        """Decode some values, which are left as they are."""
        if is_sparse(values):
            values = values.toarray()
        stored = np.asarray(values).astype(self.stored, copy=False)
        gaps: list[Any] = [(stored < self.low, out_of_range_gap(self.dtype))] if self.low is not None else []
        gaps += [(stored > self.high, out_of_range_gap(self.dtype))] if self.high is not None else []
        gaps += [(stored == fill, np.nan) for fill in self.fills]
        gaps += [(np.ma.getmaskarray(values), np.nan)] if np.ma.isMaskedArray(values) else []
        gaps = [(where, mark) for where, mark in gaps if where.any()]
        with np.errstate(over="ignore"):  # in a fill value
            decoded = self._unpacked(stored.astype(self.dtype, copy=bool(gaps) or self.packed))
        for where, mark in gaps:
            np.copyto(decoded, mark, where=where)
        return decoded

    def _unpacked(self, values: Array) -> Array:
        """Scale and shift in place."""
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _numbers(attribute: Any) -> list[Any]:
    """An attribute's numbers. Some writers put them in as text."""
    if attribute is None:
        return []
    values = np.ravel(attribute)
    if values.dtype.kind in "biuf":
        return list(values)
    try:
        return [np.float64(word) for value in values for word in _text(value).replace(",", " ").split()]
    except ValueError:
        return []


def _as_stored(value: Any, stored: np.dtype) -> Any:
    """A fill value as the array holds it, or None if the array cannot, or it is a gap already."""
    if stored.kind == "f":
        with np.errstate(over="ignore"):
            return None if np.isnan(value) else stored.type(value)
    if stored.kind == "b" or not float(value).is_integer():
        return None
    value = _as_bound(value, stored)
    return stored.type(value) if np.iinfo(stored).min <= value <= np.iinfo(stored).max else None


def _as_bound(value: Any, stored: np.dtype) -> Any:
    """An attribute at the array's own precision. One of an array that is flagged as unsigned is unsigned too."""
    if value is None or stored.kind == "f":
        return None if value is None else _as_stored(value, stored)
    return value.astype(stored) if value.dtype.kind in "iu" and value.dtype.itemsize == stored.itemsize else value


def _result_type(stored: np.dtype, scale: Any, offset: Any, has_fill: bool) -> np.dtype:
    """float32 where that loses nothing and the packing asks for no more, as xarray chooses; else float64."""
    packing = [value for value in (scale, offset) if value is not None]
    if packing:
        narrow = scale is not None and all(value.dtype == np.float32 for value in packing)
        narrow = narrow and not (stored.kind in "iu" and stored.itemsize >= 4)
    else:
        narrow = stored.itemsize <= 4 if stored.kind == "f" else has_fill and stored.itemsize <= 2
    return np.dtype(np.float32 if narrow else np.float64)


class Decoded(Source):
    """The measurements that a source of stored values holds. `choices` are the user's that decide how it is read."""

    choices: tuple[Any, ...] = ()

    def __init__(self, raw: Source, decoding: Decoding, choices: tuple[Any, ...] = ()) -> None:
        self.choices = choices
        self.raw = raw
        self.decoding = decoding
        self.shape = raw.shape
        self.dtype = decoding.dtype
        self.chunks = raw.chunks
        self.in_memory = raw.in_memory
        self.excess_bytes = raw.excess_bytes
        self.remote = raw.remote

    def read(self, box: Box) -> Array:
        return self.decoding(self.raw.read(box))

    def inner(self) -> Sequence[Source]:
        return [self.raw]

    def settings(self) -> Any:
        return self.decoding.description

    def versions(self, boxes: Sequence[Box] | None = None) -> Iterator[Version]:
        return self.raw.versions(boxes)

    def absent(self, boxes: Sequence[Box] | None = None) -> list[Box]:
        return self.raw.absent(boxes)

    def describe_absent(self, absent: Sequence[Box]) -> str:
        return self.raw.describe_absent(absent)

    def check_metadata(self) -> None:
        if 0 not in self.decoding.fills:  # the only doubt about stored values is their 0
            self.raw.check_metadata()


def decoded(raw: Source, attrs: Mapping[Any, Any], reading: Reading, default_fill: Any = None) -> Source:
    """A source read as its attributes say. If they say nothing, or it holds no numbers, it is the same source."""
    if raw.dtype.kind not in "iuf":
        return raw
    decoding = Decoding.of(raw.dtype, attrs, reading, default_fill)
    return Decoded(raw, decoding, reading.choices) if decoding.changes(raw.dtype) or reading.choices else raw


def undecoded(source: Any) -> Any:
    """The source of the stored values."""
    return undecoded(source.raw) if isinstance(source, Decoded) else source


def descriptive(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    """Attributes without those that tell how to decode. Left on decoded values, they would be applied again."""
    return {key: value for key, value in attrs.items() if key not in (*PACKING, *VALIDITY)}
