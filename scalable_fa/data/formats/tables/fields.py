"""A block of delimited text as numbers and labels, parsed by pyarrow; and the line at fault where that fails."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.tables import stored
from scalable_fa.data.formats.tables.header import NUMBER, records
from scalable_fa.data.formats.tables.text import BLANKS, with_single_blanks

FEW_COLUMNS = 256  # beyond these, it costs too much to teach each column's converter every spelling of a gap
PADDING = " \t\xa0"


@dataclass(frozen=True)
class Parser:
    """How to parse the blocks of one table.

    Attributes
    ----------
    names : of all the fields
    numbers, labels : the places of the wanted ones
    codes : the user's own texts for a gap
    """

    names: list[str]
    numbers: list[int]
    labels: list[int]
    delimiter: str
    decimal: str
    codes: tuple[str, ...]

    def __call__(self, block: bytes) -> list[Any]:
        """The numbers as one array, and then each column of labels as text. Raises pyarrow's `ArrowInvalid`.

        Where there are labels, a row that has none and no numbers is left out.
        """
        pa = stored.arrow()
        if self.delimiter == BLANKS:
            block = with_single_blanks(block)
        try:
            table = self._read(block, pa.float64())
            values = stored.side_by_side(table.columns[: len(self.numbers)], np.dtype(np.float64))
        except pa.ArrowInvalid:  # booleans, padded gaps and blank lines are beyond the parser's own conversion
            table = self._read(block, pa.string(), lambda row: "error" if row.text.strip() else "skip")
            values = self._converted(table.columns[: len(self.numbers)])
        compute = stored.arrow("compute")
        texts = [column.combine_chunks() for column in table.columns[len(self.numbers) :]]
        labels = [compute.if_else(compute.equal(text, ""), None, text) for text in texts]
        if not labels or not all(column.null_count for column in labels):
            return [values, *labels]
        labelled = np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in labels], axis=0)
        kept = labelled | ~np.isnan(values).all(axis=1)
        return [values[kept], *(column.filter(kept) for column in labels)]

    def _read(self, block: bytes, kind: Any, on_ragged_row: Any = None) -> Any:
        """The wanted columns of a block, with those of numbers as the Arrow type `kind`."""
        pa = stored.arrow()
        csv = stored.arrow("csv")
        fields = list(map(str, range(len(self.names))))
        types = {fields[place]: kind for place in self.numbers} | {fields[place]: pa.string() for place in self.labels}
        gaps = stored.GAPS if len(self.numbers) <= FEW_COLUMNS else ["", "NA"]
        return csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=fields),
            csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=on_ragged_row),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=[*gaps, *self.codes],
                decimal_point=self.decimal,
            ),
        )

    def _converted(self, columns: list[Any]) -> Array:
        """Columns of text as the columns of an array."""
        pa = stored.arrow()
        compute = stored.arrow("compute")
        texts = pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string())
        texts = compute.replace_substring(compute.utf8_trim(texts, PADDING), "\N{MINUS SIGN}", "-")
        texts = compute.if_else(compute.is_in(texts, pa.array([*stored.GAPS, *self.codes])), None, texts)
        for word, digit in (("true", "1"), ("false", "0")):
            texts = compute.if_else(compute.equal(compute.ascii_lower(texts), word), digit, texts)
        if self.decimal != ".":  # a point then parts thousands, and must not pass
            texts = compute.replace_substring(compute.replace_substring(texts, ".", "?"), self.decimal, ".")
        return texts.cast(pa.float64()).to_numpy().reshape(len(columns), -1).T

    def first_fault(self, block: bytes) -> tuple[int, str]:
        """The offset of the first record of a block that cannot be parsed, and what is wrong with it."""
        gaps = {*stored.GAPS, *self.codes}
        other_mark = "," if self.decimal == "." else "."
        for record in records(block.splitlines(keepends=True), self.delimiter):
            if len(record.fields) != len(self.names):
                return record.start, self._ragged(len(record.fields))
            if record.fields == list(self.names):
                return record.start, "repeats the header, as where files were joined. Delete it, or give the files."
            if any("\ufffd" in record.fields[place] for place in (*self.numbers, *self.labels)):
                return record.start, stored.OTHER_ENCODING
            for place in self.numbers:
                value = record.fields[place]
                if value not in gaps and (other_mark in value or not NUMBER.fullmatch(value)):
                    found = f"has {value[:40]!r} in the column {self.names[place]!r}, which is no number."
                    return record.start, f"{found} {advice_on(value)} {stored.ADVICE}"
        return 0, "or one soon after it has a stray quotation mark, or a blank before one. Mend it."

    def _ragged(self, count: int) -> str:
        return (
            f"has {count} field(s), where the header has {len(self.names)}. If it is a note, a total or the start of "
            "another table, delete it and what belongs to it; if it was cut short, or has a delimiter within a value, "
            f"mend it. If {self.delimiter!r} is not the delimiter, or the header is another line, give delimiter= "
            "(--delimiter) or header= (--header)."
        )


def advice_on(value: str) -> str:
    """What to do about a text that stands among numbers."""
    if re.fullmatch(r"[-+]?\d[\d.,' \xa0]*", value) and (marks := re.findall("[.,]", value)):
        return (
            f"If {marks[-1]!r} is the decimal mark, give decimal={marks[-1]!r} (--decimal {marks[-1]}); thousands must "
            "have no separator."
        )
    if re.search(r"\d", value):
        return "Write it as a plain number, with no unit or other sign."
    return f"If it marks a gap, give missing_value={value[:40]!r} (--missing-value={value[:40]!r})."
