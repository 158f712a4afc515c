"""Tables of delimited text, such as CSV. Blocks of the text are parsed side by side, once, and spooled."""

from __future__ import annotations

import logging
import re
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timezone
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.tables import packages, stored
from scalable_fa.data.formats.tables.fields import Parser, advice_on
from scalable_fa.data.formats.tables.header import Header, lines_above
from scalable_fa.data.formats.tables.spool import Spool, compacted, joined
from scalable_fa.data.formats.tables.streams import StreamedTable
from scalable_fa.data.formats.tables.text import Text, UnendingRecordError, sniffed_delimiter, too_long
from scalable_fa.data.reading import Reading
from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.chunks import overlapping
from scalable_fa.engine.system.doubts import doubt

PLAIN_TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat")
ANY_TEXT = (*PLAIN_TEXT, *(f"{suffix}.gz" for suffix in PLAIN_TEXT))
SUFFIXES = (*ANY_TEXT, *packages.WORKBOOKS, *packages.STATISTICAL)  # of every table but Parquet
BLOCK_BYTES = 4 * MIB
WIDE_BLOCK_BYTES = 16 * MIB  # the most for a wide table, each of whose columns costs time in every block
COLUMN_BYTES = 512  # of a wide table's block, for each column
PARSER_BYTES = 16  # that a thread takes for each byte of its block
SPREADSHEET_ROWS = 2**20
log = logging.getLogger("scalable_fa")


class CsvTable(StreamedTable):
    """A file of delimited text. `label_kinds` has the Arrow type of each column of labels, once it is prepared."""

    def __init__(self, text: Text, spool: Spool, reading: Reading) -> None:
        super().__init__(str(text.place), spool, [text.place])
        self.path = text.place.path
        self._text = text
        self._reading = reading
        lines = text.first_lines((reading.header or 0) + reading.skip_rows)
        self._delimiter = _character(reading.delimiter, "delimiter") or sniffed_delimiter(lines[lines_above(reading) :])
        self._header = Header.of(lines, self._delimiter, reading, self.name)
        self._places = self._named(self._header.names)
        self._note_rows = 0
        self._start = max(self._header.start, text.place.start)
        self.zones: dict[str, str] = {}
        self.columns = list(self._places)
        self.own_labels = [name for name in self.columns if name == stored.ROW_NAME]

    @property
    def has_ranges(self) -> bool:
        """Whether it can be read from any byte at which a line begins."""
        return self._text.has_ranges

    def _named(self, names: list[str]) -> dict[str, int]:
        """The place of each column. A nameless one is left out if it is empty, and labels the rows if first."""
        nameless = [place for place, name in enumerate(names) if not name and self._header.values(place)]
        if nameless == [0]:
            names = [stored.ROW_NAME, *names[1:]]
        elif nameless:
            fuller = (row.line for row in self._header.rows if all(row.fields[place] for place in nameless[1:]))
            line = next(fuller, self._header.line + 1)
            raise ValueError(
                f"Line {self._header.line} of {self.name} is taken for the header, but gives {len(nameless)} of the "
                f"{len(names)} columns no name. If it is a title or an empty row above the header, delete it, or give "
                f"the header's line, as in header={line} (--header {line}). Otherwise name those columns."
            )
        stored.check_distinct([name for name in names if name], self.name)
        return {name: place for place, name in enumerate(names) if name}

    def check_first_rows(self, numbers: list[str]) -> None:
        places = [self._places[column] for column in numbers]
        self._note_rows = self._header.note_rows(places)
        if self._note_rows:
            first, data = self._header.rows[0], self._header.rows[self._note_rows]
            skipped = self._reading.skip_rows + data.line - self._header.first_line
            doubt(
                "header_rows",
                f"Line {first.line} of {self.name}, which begins {', '.join(first.fields[:4])[:80]!r}, seems to hold "
                f"units, codes or questions, and the data to begin on line {data.line}. If so, give "
                f"skip_rows={skipped} (--skip-rows {skipped}).",
            )
            if self._header.has_mostly_words(first, places):  # and so the only way to go on is without them
                self._start = max(self._start, data.start)

    def other_content(self, column: str) -> str | None:
        example = self._header.text_in(self._places[column], self._note_rows)
        if example is None:
            return None
        is_mark = len(set(self._header.values(self._places[column]))) <= 2 and len(example) < 5
        advice = f". {advice_on(example)[:-1]}" if is_mark or re.fullmatch(r"[-+\d.,' \xa0]+[.,]\d+", example) else ""
        return f"text such as {example[:40]!r}{advice}"

    def _decimal(self, places: list[int]) -> str:
        """The decimal mark. Only between semicolons is a comma before three digits sure to be one."""
        if given := _character(self._reading.decimal, "decimal"):
            return given
        values = "\n".join(row.fields[place] for row in self._header.rows for place in places)
        if self._delimiter == ";":
            return "." if re.search(r"\d\.\d", values) and not re.search(r"\d,\d", values) else ","
        return "," if self._delimiter != "," and re.search(r"\d,(?!\d{3}\b)\d", values) else "."

    def prepare(self, numbers: list[str], labels: list[str]) -> None:
        started = time.monotonic()
        of_numbers, of_labels = ([self._places[column] for column in columns] for columns in (numbers, labels))
        marks = (self._delimiter, self._decimal(of_numbers), self._reading.text_codes)
        self._parser = Parser(self._header.names, of_numbers, of_labels, *marks)
        super().prepare(numbers, labels)
        self._edges = np.cumsum([0, *self.lengths])
        self.lengths = self._run_lengths()
        self._refuse_totals()
        self.label_kinds = {column: stored.kinds_of(self.all_labels(column)) for column in labels}
        log.info("parsing %s took %.1f s", self.name, time.monotonic() - started)

    def pieces(self) -> Iterator[list[Any]]:
        """Each block, parsed. On the way it notes the blocks' byte ranges, and the sums of the columns."""
        ranges = []
        sums = np.zeros(len(self._numbers))
        for span, piece, subtotal in self._parsed_blocks():
            if len(piece[0]):
                ranges.append(span)
                sums += subtotal
                yield piece
        self._ranges = ranges
        self._sums = sums

    def _parsed_blocks(self) -> Iterator[tuple[tuple[int, int], list[Any], Array]]:
        """What `_parsed` gives of each block, in order, from as many threads as the budget holds."""
        size = min(max(BLOCK_BYTES, COLUMN_BYTES * len(self._places)), WIDE_BLOCK_BYTES)
        resources = Resources.find(local=True)
        threads = max(1, min(resources.threads, (resources.memory - BASELINE) // (2 * PARSER_BYTES * size)))
        running: deque[Future[Any]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            try:
                for start, block in self._text.blocks(self._start, size, self._delimiter):
                    running.append(pool.submit(self._parsed, start, block))
                    if len(running) > threads:
                        yield running.popleft().result()
            except UnendingRecordError as error:
                offset, is_long = error.args
                fault = too_long() if is_long else "has a quotation mark that is not closed. Mend it."
                raise ValueError(f"Line {self._text.line_at(offset)} of {self.name} {fault}") from None
            yield from (future.result() for future in running)

    def _parsed(self, start: int, block: bytes) -> tuple[tuple[int, int], list[Any], Array]:
        """A block's range, its numbers and labels, and the sums of its columns."""
        try:
            values, *labels = self._parser(block)
        except stored.arrow().ArrowInvalid:
            offset, fault = self._parser.first_fault(block)
            raise ValueError(f"Line {self._text.line_at(start + offset)} of {self.name} {fault}") from None
        with np.errstate(invalid="ignore", over="ignore"):
            sums = values.sum(axis=0)
            gappy = np.isnan(sums)
            sums[gappy] = np.nansum(values[:, gappy], axis=0)
        return (start, start + len(block)), [compacted(values), *labels], sums

    def _run_lengths(self) -> tuple[int, ...]:
        """Runs of a fixed number of rows, on which checkpoints rely; or of fewer where the labels are long."""
        total = int(self._edges[-1])
        edges = {*range(0, total, stored.batch_rows(len(self._numbers))), total}
        held = 0
        for start, *labels in zip(self._edges, *map(self.all_labels, self._labels), strict=False):
            size = sum(column.nbytes for column in labels)
            if held + size > stored.LABEL_BYTES:
                edges.add(int(start))
                held = 0
            held += size
        return tuple(stop - start for start, stop in pairwise(sorted(edges)))

    def _refuse_totals(self) -> None:
        """A spreadsheet often ends in a row of sums, which would pass for a sample."""
        if not 2 < self._edges[-1] <= SPREADSHEET_ROWS:
            return
        values = self.numbers(self._numbers, slice(*self._edges[-2:]))
        for last in values[np.isfinite(values).any(axis=1)][-1:]:
            given = np.isfinite(last)
            if np.count_nonzero(last[given]) > 2 and np.allclose(2 * last[given], self._sums[given], 1e-4, 0):
                raise ValueError(
                    f"The last row of {self.name} holds the totals of its columns, and is no sample. Delete it."
                )

    def parts(self, place: int, rows: slice) -> list[Any]:
        """A worker, whose spool starts empty, parses only the blocks that it is asked for."""
        if self.name in self._spool or not self._text.has_ranges:
            return super().parts(place, rows)
        found = []
        for (number,) in overlapping([self._edges], (rows,)):
            key = (self.name, number)
            parsed = [] if key in self._spool else [self._parsed_again(number)]  # outside the spool's lock
            pieces = self._spool.entry(key, self.name, 1 + len(self._labels), partial(iter, parsed))
            start = self._edges[number]
            found += pieces[place].rows(
                slice(max(rows.start - start, 0), min(rows.stop, self._edges[number + 1]) - start)
            )
        return found

    def _parsed_again(self, number: int) -> list[Any]:
        start, stop = self._ranges[number]
        block = self._text.between(start, stop)
        self.check_unchanged()
        return self._parsed(start, block)[1]

    def all_labels(self, column: str) -> Iterator[Any]:
        """A column of labels as text, block by block."""
        return (part for edges in pairwise(self._edges) for part in self.label_parts(column, slice(*edges)))

    def label_type(self, column: str) -> np.dtype:
        return stored.label_type(self.label_kinds[column][0], has_nulls=False)

    def zone(self, column: str) -> str | None:
        return self.zones.get(column)

    def labels(self, column: str, rows: slice) -> Array:
        parts = (stored.as_kind(part, self.label_kinds[column][0]) for part in self.label_parts(column, rows))
        return joined([stored.as_labels(part, self.label_type(column)) for part in parts])


def agree_on_labels(tables: Sequence[CsvTable], column: str) -> None:
    """Leave a column of labels only the types that hold it in all of some tables, and give times one zone.

    Offsets name no zone, so the largest stands for it. On that clock every midnight keeps its date, in summer too.
    """
    if not tables:
        return
    own = [table.label_kinds[column] for table in tables]
    common = [kind for kind in own[0] if all(kind in kinds for kinds in own)]
    parts = (part for table in tables for part in table.all_labels(column))
    offsets = stored.utc_offsets(parts) if getattr(common[0], "tz", None) else set()
    for table in tables:
        table.label_kinds[column] = common
        if offsets:
            table.zones[column] = str(timezone(max(offsets)))


def _character(given: str | None, option: str) -> str | None:
    """The value of an option that is one character. A tab may be spelt as it is typed in a shell."""
    character = "\t" if given in (r"\t", "tab") else given
    if character is not None and not (len(character) == 1 and character.isascii() and character not in '"\r\n'):
        raise ValueError(f"{option} must be one character, such as ',' or ';', not {given!r}.")
    return character
