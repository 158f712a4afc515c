"""The type of a column of labels that was read as text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from scalable_fa.data.formats.tables.stored import arrow

_GAPS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", ".")
GAPS = [*_GAPS, *(f" {text}" for text in _GAPS)]  # the spellings of a missing value
CODE = r"^[+-]?(0\d|\d{16,}$)|\.\d+0$|[eE]\d"  # what a real number would not keep, as in 007, 1.10 and 1E3


def kind_of(parts: Iterable[Any]) -> Any:
    """The first Arrow type that holds all parts of a column and loses nothing. Only ISO dates are dates."""
    pa = arrow()
    kinds = [pa.int64(), pa.float64(), pa.timestamp("us")]
    for part in parts:
        kinds = [kind for kind in kinds if _holds(kind, part)]
        if not kinds:
            return pa.string()
    return kinds[0]


def as_kind(texts: Any, kind: Any) -> Any:
    """Texts as values of an Arrow type. Among text, "NA" stays, as it may be a country."""
    pa = arrow()
    if kind == pa.string():
        return texts
    compute = arrow("compute")
    return compute.if_else(compute.is_in(texts, pa.array(GAPS)), None, texts).cast(kind)


def _holds(kind: Any, texts: Any) -> bool:
    pa = arrow()
    try:
        values = as_kind(texts, kind)
    except pa.ArrowInvalid:
        return False
    if kind == pa.int64():
        return not values.null_count and bool(values.cast(texts.type).equals(texts))
    compute = arrow("compute")
    return kind != pa.float64() or not compute.any(compute.match_substring_regex(texts, CODE)).as_py()
