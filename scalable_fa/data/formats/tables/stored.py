"""`StoredTable`: what each kind of table offers, and Arrow's columns as numbers and as labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from string import ascii_lowercase
from typing import Any

import numpy as np

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import require
from scalable_fa.data.locations import Place
from scalable_fa.data.versions import Version, version_of

GAPS = [  # the spellings of a missing value
    *("", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N", "."),
    *("#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"),  # of spreadsheets, and of SPSS
    *(f".{letter}" for letter in ascii_lowercase),  # of Stata
]
CODE = r"^[+-]?(0\d|\d{10,}$)|\.\d+0$|[eE]\d"  # what a real number would not keep, as in 007, 1.10 and 1E3
ROW_NAME = "row_name"  # a column of labels that has no name of its own
ADVICE = (
    "Name the columns that label the rows with --index, or the ones to fit with --var; in Python, with "
    "open_data(..., index=..., variables=...)."
)
OTHER_CATEGORIES = (
    "The ordered categories of the column {column!r} in {name} are not the same throughout the input, so their ranks "
    "do not compare. Write all rows with one list of categories, or as numbers."
)
OTHER_ENCODING = (
    "has a character that the encoding in use lacks. Give the file's own, as in encoding='cp1252' (--encoding cp1252)."
)
BATCH_BYTES = 2**24
LABEL_BYTES = 2**24  # of the text in a run of rows
ALIASED = 64  # columns that lie a multiple of so many entries apart fight for the same lines of the cache


class StoredTable:
    """One file's columns, or one stream's. `prepare` is called once, before any rows are read.

    Attributes
    ----------
    name : what to call it in a message
    path : its file, if it has one
    places : the files that it reads, as far as they are known
    columns : the names of all of them
    own_labels : those that the table itself marks as labels of its rows
    lengths : the rows in each run that is cheap to read
    restarts : the rows at which reading can begin, if that is not at the start of every run
    excess_bytes : what a reader holds beside the rows that it gives
    remote : its name, if its rows are read over a network
    """

    name: str
    path: str | None = None
    places: Sequence[Place] = ()
    columns: list[str]
    own_labels: Sequence[str] = ()
    lengths: tuple[int, ...]
    restarts: Sequence[int] | None = None
    excess_bytes: int = 0
    remote: str | None = None

    def versions(self) -> list[Version]:
        """The version of each file whose rows this table gives."""
        return [version_of(place) for place in self.places]

    def check_first_rows(self, numbers: list[str]) -> None:
        """Raise a doubt if the first rows of these columns seem to be no data."""

    def other_content(self, column: str) -> str | None:
        """What a column holds, such as "dates", if that is not numbers."""
        raise NotImplementedError

    def prepare(self, numbers: list[str], labels: list[str]) -> None:
        """Make ready to give these columns, and set `lengths`."""
        raise NotImplementedError

    def number_type(self, columns: Sequence[str]) -> np.dtype:
        """The type that holds all values of some columns of numbers."""
        return np.dtype(np.float64)

    def label_type(self, column: str) -> np.dtype:
        """The type of a column of labels."""
        raise NotImplementedError

    def zone(self, column: str) -> str | None:
        """The time zone of a column of labels, if it has one."""
        return None

    def categories(self, column: str) -> list[Any] | None:
        """The ordered categories that a column's numbers count, if they do."""
        return None

    def numbers(self, columns: Sequence[str], rows: slice) -> Array:
        """Some rows of some columns, with NaN for gaps."""
        raise NotImplementedError

    def labels(self, column: str, rows: slice) -> Array:
        """Some rows of a column of labels."""
        raise NotImplementedError


def arrow(module: str = "") -> Any:
    """pyarrow, or one of its modules."""
    return require(f"pyarrow.{module}".rstrip("."), "tables", "Working with tables")


def batch_rows(width: int) -> int:
    """The rows that are decoded at once."""
    return max(64, min(2**18, BATCH_BYTES // (8 * max(width, 1)))) - 8


def other_content(kind: Any) -> str | None:
    """What a column of an Arrow type holds, if that is not numbers."""
    types = arrow().types
    if types.is_dictionary(kind):
        return None if kind.ordered else "categories without an order"
    if any(test(kind) for test in (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)):
        return None
    if types.is_null(kind):
        return None
    return (
        "dates or times" if types.is_temporal(kind) else "text" if "string" in str(kind) else f"values of type {kind}"
    )


def is_ranked(kind: Any) -> bool:
    """Whether a column holds ordered categories that are not numbers themselves, and so count from 0."""
    return bool(arrow().types.is_dictionary(kind) and other_content(kind.value_type))


def as_numbers(column: Any) -> Array:
    """An Arrow array as numbers, with NaN for nulls."""
    pa = arrow()
    if pa.types.is_dictionary(column.type):
        column = column.indices if is_ranked(column.type) else column.dictionary_decode()
    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy(zero_copy_only=False)


def side_by_side(columns: Sequence[Any], dtype: np.dtype) -> Array:
    """Arrow arrays as the columns of one array. They stay whole in memory, which makes this a plain copy."""
    size = len(columns[0])
    values = np.empty((len(columns), size if size % ALIASED else size + 8), dtype)[:, :size]
    for row, column in zip(values, columns, strict=True):
        row[:] = as_numbers(column)
    return values.T


def label_type(kind: Any, has_nulls: bool) -> np.dtype:
    """The NumPy type for labels of an Arrow type."""
    types = arrow().types
    if types.is_timestamp(kind) or types.is_date(kind):
        return np.dtype(f"datetime64[{getattr(kind, 'unit', 's')}]")
    whole = types.is_integer(kind) or types.is_boolean(kind)
    return np.dtype(kind.to_pandas_dtype() if types.is_floating(kind) or (whole and not has_nulls) else object)


def as_labels(column: Any, dtype: np.dtype) -> Array:
    """An Arrow array as labels. Among objects, a null is None. A time with a zone is that instant in UTC."""
    if dtype.kind != "O":
        return column.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    if arrow().types.is_dictionary(column.type):  # rows with the same label then share one object
        used = column.indices.dictionary_encode(null_encoding="encode")
        return as_labels(column.dictionary.take(used.dictionary), dtype)[used.indices.to_numpy()]
    return np.fromiter(column.to_pylist(), object, len(column))


def check_distinct(columns: Sequence[str], name: str) -> None:
    """Refuse a table in which two columns have one name."""
    if repeated := [column for column, count in Counter(columns).items() if count > 1]:
        raise ValueError(f"{name} has more than one column named {listing(repeated)}. Give each its own name.")


def kinds_of(parts: Iterable[Any]) -> list[Any]:
    """The Arrow types that hold all parts of a column of text and lose nothing, best first. Dates must be ISO's."""
    pa = arrow()
    kinds = [pa.int64(), pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")]
    for part in parts:
        kinds = [kind for kind in kinds if _holds(kind, part)]
        if not kinds:
            break
    return [*kinds, pa.string()]


def utc_offsets(parts: Iterable[Any]) -> set[timedelta]:
    """The offsets from UTC with which some times are written, in all parts of a column of text."""
    endings = set()
    for part in parts:
        found = arrow("compute").extract_regex(part, r"(?P<offset>Z|[+-]\d\d:?\d\d|[+-]\d\d)\s*$")
        endings.update(found.flatten()[0].drop_null().unique().to_pylist())
    return {datetime.fromisoformat(f"2000-01-01T00:00{ending}").utcoffset() or timedelta() for ending in endings}


def as_kind(texts: Any, kind: Any) -> Any:
    """Texts as values of an Arrow type. Among text, "NA" stays, as it may be a country."""
    pa = arrow()
    if kind == pa.string():
        return texts
    compute = arrow("compute")
    trimmed = compute.ascii_trim_whitespace(texts)
    values = trimmed if pa.types.is_timestamp(kind) else texts
    nulls = pa.nulls(len(values), values.type)  # with a scalar, older versions of Arrow garble a slice of text
    return compute.if_else(compute.is_in(trimmed, pa.array(GAPS)), nulls, values).cast(kind)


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
