"""The top of a text table: its titles, the line that names its columns, and the first rows below that."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from typing import NamedTuple

from scalable_fa.data.formats.tables import stored
from scalable_fa.data.formats.tables.text import BLANKS, with_single_blanks
from scalable_fa.data.reading import Reading

TITLE_LINES = 10  # that are skipped unasked; more may well be rows of another table
NOTE_ROWS = 3  # of units, codes or questions, that may lie under a header
SAMPLED_FIELDS = 5_000
SAMPLED_ROWS = 200
COMMENT = re.compile(r"#[# ]|#$|sep=.?$")  # the last tells Excel the delimiter
NUMBER = re.compile(r"[-+\u2212]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf(inity)?)|true|false", re.IGNORECASE)


class Record(NamedTuple):
    """One row of text: the number of its first line, the offsets at which it begins and ends, and its fields."""

    line: int
    start: int
    stop: int
    fields: list[str]


def records(lines: Sequence[bytes], delimiter: str, skipped: int = 0) -> Iterator[Record]:
    """The records after the first `skipped` of some lines, but for blank ones."""
    # The module csv is of no use here: its limit on the length of a field can be raised only for the whole process.
    mark = re.escape(delimiter)
    field = re.compile(rf' *"((?:[^"]|"")*+)(?:"([^{mark}]*)|(\Z))|[^{mark}]*')
    start = sum(map(len, lines[:skipped]))
    first = skipped
    for last in range(skipped + 1, len(lines) + 1):
        raw = b"".join(lines[first:last])
        plain = raw.removeprefix(codecs.BOM_UTF8)
        text = (with_single_blanks(plain) if delimiter == BLANKS else plain).decode(errors="replace").rstrip("\r\n")
        fields = _quoted_fields(text, field) if '"' in text else text.split(delimiter)
        if fields is None:
            continue
        if text.strip(" "):
            yield Record(first + 1, start, start + len(raw), [item.strip() for item in fields])
        start += len(raw)
        first = last


def _quoted_fields(text: str, field: re.Pattern[str]) -> list[str] | None:
    """The fields of a record, or None if it ends within quotation marks."""
    fields = []
    at = 0
    while at <= len(text) and (found := field.match(text, at)):
        quoted, after, unclosed = found.groups()
        if unclosed is not None:
            return None
        fields.append(found[0] if quoted is None else quoted.replace('""', '"') + after)
        at = found.end() + 1
    return fields


@dataclass(frozen=True)
class Header:
    """What the first lines of a table say.

    Attributes
    ----------
    line : the number of the line that has the names, or 0
    names : a name for each field, which may be empty
    first_line, start : the line and the offset at which the rows begin
    rows : the first rows, as far as they have a field for each name
    gaps : the texts that stand for no value
    """

    line: int
    names: list[str]
    first_line: int
    start: int
    rows: list[Record]
    gaps: frozenset[str]

    @classmethod
    def of(cls, lines: list[bytes], delimiter: str, reading: Reading, name: str) -> Header:
        """Find the header among the first lines of the table `name`, unless `reading` gives it."""
        gaps = frozenset([*stored.GAPS, *reading.text_codes])
        sample = _sampled(records(lines, delimiter, lines_above(reading)))
        if not sample:
            cause = f"has nothing from line {reading.header} on" if reading.header else "is empty"
            raise ValueError(f"{name} {cause}, or has a quotation mark that is not closed.")
        if reading.header is None:
            sample = _without_titles(sample, gaps, name)
        top = sample[0]
        if reading.header == 0:
            line, names, above = 0, [f"x{number}" for number in range(len(top.fields))], 0
        else:
            line, names = top.line, _names(top, sample[1:], name)
            above = top.line - 1 + len(b"".join(lines)[top.start : top.stop].splitlines())
        above += reading.skip_rows
        rows = [row for row in _sampled(records(lines, delimiter, above)) if len(row.fields) == len(names)]
        start = sum(map(len, lines[:above])) or (len(codecs.BOM_UTF8) if lines[0].startswith(codecs.BOM_UTF8) else 0)
        header = cls(line, names, above + 1, start, rows, gaps)
        if reading.header is None and header._could_be_data():
            raise ValueError(
                f"Line {line} of {name} could be data or the columns' names. Say which: header={line} (--header "
                f"{line}) if it is the names, or header=0 (--header 0) if the file has none"
                + (f", with skip_rows={line - 1} (--skip-rows {line - 1})." if line > 1 else ".")
            )
        return header

    def values(self, place: int, first: int = 0) -> list[str]:
        """The first values of a column that are not gaps, from the row `first` on."""
        return [row.fields[place] for row in self.rows[first:] if row.fields[place] not in self.gaps]

    def text_in(self, place: int, first: int = 0) -> str | None:
        """An example of a column's text, if that outweighs its numbers."""
        values = self.values(place, first)
        texts = [value for value in values if not NUMBER.fullmatch(value)]
        return texts[0] if 2 * len(texts) > len(values) else None

    def _could_be_data(self) -> bool:
        """Whether there are numbers among the names, and no word stands above a column of numbers."""
        if self.names == ["", *map(str, range(len(self.names) - 1))]:  # as pandas numbers them
            return False
        words = [place for place, name in enumerate(self.names) if name not in self.gaps and not NUMBER.fullmatch(name)]
        if any(self.values(place) and not self.text_in(place) for place in words):
            return False
        return any(map(NUMBER.fullmatch, self.names))

    def note_rows(self, places: list[int]) -> int:
        """How many of the first rows seem to hold units, questions or codes for the columns at `places`."""
        count = 0
        while count < min(NOTE_ROWS, len(self.rows) - 1) and self.has_mostly_words(self.rows[count], places):
            count += 1
        if count:
            return 0 if all(self.text_in(place, count) for place in places) else count
        while count < min(NOTE_ROWS, len(self.rows) // 4) and self._has_codes(self.rows[count], places):
            count += 1
        if not count or not all(row.fields[0][:1].isdigit() for row in self.rows[count:] if row.fields[0]):
            return 0
        fractional = [place for place in places if not all(map(_is_whole, self.values(place, count)))]
        return count if 2 * len(fractional) > len(places) else 0

    def has_mostly_words(self, row: Record, places: list[int]) -> bool:
        """Whether most of a row's values at `places` are no numbers."""
        values = [row.fields[place] for place in places if row.fields[place] not in self.gaps]
        return 2 * sum(not NUMBER.fullmatch(value) for value in values) > len(values)

    def _has_codes(self, row: Record, places: list[int]) -> bool:
        """Whether a row has a word for its label and only whole numbers, as FRED-MD's row "Transform:" has."""
        values = [row.fields[place] for place in places if place and row.fields[place] not in self.gaps]
        return row.fields[0][:1].isalpha() and bool(values) and all(map(_is_whole, values))


def lines_above(reading: Reading) -> int:
    """How many lines are known to come before a table."""
    return reading.skip_rows if reading.header == 0 else (reading.header or 1) - 1


def _is_whole(text: str) -> bool:
    return text.lstrip("+-").isdigit()


def _sampled(found: Iterator[Record]) -> list[Record]:
    """The first records: fewer of a wide table."""
    sample: list[Record] = []
    fields = 0
    for record in islice(found, SAMPLED_ROWS):
        sample.append(record)
        fields += len(record.fields)
        if fields > SAMPLED_FIELDS and len(sample) > 2 * NOTE_ROWS:
            break
    return sample


def _usual_width(sample: list[Record]) -> int:
    """The commonest number of fields. Of two as common, the larger; and lines of one field count last."""
    counts = Counter(len(record.fields) for record in sample)
    return max(counts, key=lambda width: (width > 1, counts[width], width))


def _without_titles(sample: list[Record], gaps: frozenset[str], name: str) -> list[Record]:
    """The records from the header on. That is the first with the usual number of fields, or the one above it."""
    uncommented = list(dropwhile(lambda record: COMMENT.match(record.fields[0]), sample))
    if uncommented and not any(map(NUMBER.fullmatch, uncommented[0].fields)):
        sample = uncommented
    width = _usual_width(sample)
    first = next(number for number, record in enumerate(sample) if len(record.fields) == width)
    words = [field for field in sample[first].fields if field not in gaps and not NUMBER.fullmatch(field)]
    if first and 2 * len(words) <= width and abs(len(sample[first - 1].fields) - width) == 1:
        above = sample[first - 1]
        first -= len(above.fields) > 1 and above.line + 1 == sample[first].line
    has_numbers = any(all(map(NUMBER.fullmatch, record.fields)) for record in sample[:first])
    if first > TITLE_LINES or has_numbers:
        line = sample[first].line
        raise ValueError(
            f"Line {line} of {name} has other fields than those before it. Mend it; or, if those are only notes, "
            f"give the header's line, as in header={line} (--header {line})."
        )
    return sample[first:]


def _names(top: Record, below: list[Record], name: str) -> list[str]:
    """The names in a header, with an empty one for R's row names or for a delimiter at the end of each row."""
    if any("\ufffd" in field for field in top.fields):
        raise ValueError(f"Line {top.line} of {name} {stored.OTHER_ENCODING}")
    # `write` puts an apostrophe before a name that a spreadsheet would compute.
    names = [re.sub(r"^'(?=[=+\-@])", "", field) for field in top.fields]
    width = _usual_width(below) if below else len(names)
    rows = [record.fields for record in below if len(record.fields) == width]
    if width == len(names) - 1 and not names[-1]:
        return names[:-1]
    if names[0] == "#" and width == len(names) - 1:  # as numpy.savetxt writes
        return names[1:]
    if width != len(names) + 1:
        return names
    if not any(row[-1] for row in rows):
        return [*names, ""]
    labels = [row[0] for row in rows]
    are_words = len(set(labels)) == len(labels) and not any(map(NUMBER.fullmatch, labels))
    if are_words or labels == list(map(str, range(1, len(labels) + 1))):
        return ["", *names]
    raise ValueError(
        f"Line {top.line} of {name} has fewer fields than the rest, so it is no header. Give every column a name, or "
        "an empty one, as R's write.csv does for the row names."
    )
