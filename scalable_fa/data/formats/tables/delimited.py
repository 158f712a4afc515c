"""CSV files. DuckDB tells their dialect and parses them; what is here puts its findings and errors into words."""

from __future__ import annotations

import glob
import logging
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import require
from scalable_fa.data.formats.tables import stored
from scalable_fa.data.formats.tables import stored as text_labels
from scalable_fa.data.formats.tables.spool import Spool, joined
from scalable_fa.data.formats.tables.stored import GAPS
from scalable_fa.data.formats.tables.streams import StreamedTable
from scalable_fa.data.locations import Place
from scalable_fa.data.network import is_local
from scalable_fa.data.reading import Reading
from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.budget.resources import Resources

PLAIN_TEXT = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*PLAIN_TEXT, *(f"{suffix}.gz" for suffix in PLAIN_TEXT))
THREAD_BYTES = 192 * MIB  # that each thread of the parser may take
SPREADSHEET_ROWS = 2**20
TITLE_LINES = 10  # that are skipped unasked; more may well be rows of another table
SAMPLED_ROWS = 20_480  # as many as DuckDB looks at
PARSED_ROWS = 512  # that are taken from the parser at once, where labels of any length may be among them
# A line that begins with # is not skipped, as it may be a row that begins with #N/A.
FIXED = {"quote": '"', "escape": '"', "comment": "", "nullstr": GAPS}
NUMBERS = ("BIGINT", "DOUBLE")
log = logging.getLogger("scalable_fa")


class NewGapError(ValueError):
    """A file spells a gap in a way that the parser was not told of. The argument is that spelling."""


class CsvTable(StreamedTable):
    """A file of delimited text."""

    def __init__(self, place: Place, spool: Spool, reading: Reading) -> None:
        super().__init__(str(place), spool, [place])
        self.path = place.path
        self._files = place.files
        self._gaps = [""]
        self._label_kinds: dict[str, Any] = {}
        with self._connection() as connection:
            self._dialect, kinds = self._sniff(connection, reading.header)
            self._fields = [f"c{number}" for number in range(len(kinds))]
            self._examples = self._first_values(connection)
            names = self._header(connection)
        self._types = list(map(_number_type, kinds, self._examples))
        self._places = self._named(names)
        self.columns = list(self._places)
        self.own_labels = [name for name in self.columns if name == stored.ROW_NAME]

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """A database of its own, which fetches no extension and writes nothing."""
        duckdb = _duckdb()
        resources = Resources.find(local=True)
        room = max(resources.memory - BASELINE, 128 * MIB)
        settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
        threads = max(1, min(resources.threads, room // THREAD_BYTES))
        with duckdb.connect(config=settings | {"threads": threads}) as found:
            found.execute("SET enable_progress_bar = false")
            if not is_local(self._files):
                found.register_filesystem(self._files)
            try:
                yield found
            except (duckdb.Error, OSError) as error:
                if isinstance(error, OSError) and "CSV Error" not in str(error):  # Arrow passes DuckDB's on as these
                    raise
                for text in GAPS:
                    if text not in self._gaps and f'convert string "{text}" to' in str(error):
                        raise NewGapError(text) from None
                raise ValueError(self._complaint(str(error))) from None

    def _call(self, connection: Any, query: str, **options: Any) -> Any:
        """A query in which `{}` stands for the file and some options of the reader."""
        path = str(self.path) if is_local(self._files) else self._files.unstrip_protocol(self.path)
        arguments = [f"{name} = {_literal(value)}" for name, value in (FIXED | options).items()]
        return connection.sql(query.format(", ".join([_literal(glob.escape(path)), *arguments])))

    def _sniff(self, connection: Any, header: int | None) -> tuple[dict[str, Any], list[str]]:
        """The reader's options, and each column's type. Between semicolons, a comma may be the decimal mark."""
        given = {} if header is None else {"header": header > 0, "skip": max(header - 1, 0)}

        def sniffed(**options: Any) -> tuple[dict[str, Any], list[str]]:
            query = "SELECT Delimiter, SkipRows, HasHeader, Columns FROM sniff_csv({})"
            delimiter, skip, named, columns = self._call(connection, query, **given, **options).fetchall()[0]
            return {"delim": delimiter, "skip": skip, "header": named}, [column["type"] for column in columns]

        dialect, kinds = sniffed()
        if kinds == ["VARCHAR"]:  # no delimiter suits every line; with the likeliest, reading names the one at fault
            dialect, kinds = sniffed(ignore_errors=True)
        if dialect["delim"] == ";" or dialect["skip"] or not dialect["header"] or kinds[-1] not in NUMBERS:
            with suppress(_duckdb().InvalidInputException):  # it is not such a file
                with_commas, others = sniffed(delim=";", decimal_separator=",", ignore_errors=dialect["delim"] != ";")
                better = np.isin(others, NUMBERS).mean() >= np.isin(kinds, NUMBERS).mean() or not dialect["header"]
                if len(others) > 1 and better:
                    dialect, kinds = with_commas | {"decimal_separator": ","}, others
        if header is None and (dialect["skip"] > TITLE_LINES or not dialect["header"]):
            self._refuse_headless(dialect["skip"])
        return dialect, kinds

    def _refuse_headless(self, skipped: int) -> None:
        if not self._files.size(self.path):
            raise ValueError(f"{self.name} is empty.")
        if skipped > 1:
            raise ValueError(
                f"Line {skipped + 1} of {self.name} has more fields than those before it. Mend it; or, if those are "
                f"only notes, give the header's line, as in header={skipped + 1} (--header {skipped + 1})."
            )
        if skipped:
            raise ValueError(
                f"The first line of {self.name} has fewer fields than the rest, so it is no header. Give every column "
                "a name, or an empty one, as R's write.csv does for the row names."
            )
        raise ValueError(
            f"The first line of {self.name} could be data or the columns' names. Say which: header=1 (--header 1) if "
            "it is the names, or header=0 if the file has none."
        )

    def _read(self, connection: Any, query: str, types: Iterable[str] | None = None, **options: Any) -> Any:
        """Run a query on the rows, by default as text."""
        columns = dict(zip(self._fields, types or ["VARCHAR"] * len(self._fields), strict=True))
        fixed = {"auto_detect": False, "hive_partitioning": False, "columns": columns}
        return self._call(connection, query.replace("{}", "read_csv({})"), **self._dialect | fixed | options)

    def _first_values(self, connection: Any) -> list[str | None]:
        """From the first rows, a value of each column: if there is one, a value that is no number."""
        number = "replace(COLUMNS(*), ',', '.')" if "decimal_separator" in self._dialect else "COLUMNS(*)"
        query = (
            f"SELECT arg_max(COLUMNS(*), try_cast({number} AS DOUBLE) IS NULL) FROM (FROM {{}} LIMIT {SAMPLED_ROWS})"
        )
        return list(self._read(connection, query).fetchall()[0])

    def _header(self, connection: Any) -> list[str]:
        """The names as they are written. DuckDB's own differ where one is empty or repeated."""
        if not self._dialect["header"]:
            return [f"x{number}" for number in range(len(self._fields))]
        names = self._read(connection, "FROM {} LIMIT 1", header=False, nullstr=[""]).fetchall()[0]
        return [(name or "").strip() for name in names]

    def _named(self, names: list[str]) -> dict[str, int]:
        """The place of each column. A nameless one is left out if it is empty, and labels the rows if first."""
        nameless = [place for place, name in enumerate(names) if not name and self._examples[place] is not None]
        if nameless == [0]:
            names = [stored.ROW_NAME, *names[1:]]
        elif nameless:
            raise ValueError(
                f"Line {self._dialect['skip'] + 1} of {self.name} is taken for the header, but gives {len(nameless)} "
                f"of the {len(names)} columns no name. If it is a title or an empty row above the header, delete it, "
                "or give the header's line, as in header=3 (--header 3). Otherwise name those columns."
            )
        stored.check_distinct([name for name in names if name], self.name)
        return {name: place for place, name in enumerate(names) if name}

    def other_content(self, column: str) -> str | None:
        place = self._places[column]
        if self._types[place] is not None:
            return None
        example = str(self._examples[place])[:40]
        if re.fullmatch(r"\s*[-+]?\d[\d.,' \xa0]*", example) and "," in example:
            rule = "a decimal comma needs semicolons between the fields, and thousands must have no separator"
            return f"text such as {example!r}: {rule}"
        return f"text such as {example!r}"

    def prepare(self, numbers: list[str], labels: list[str]) -> None:
        started = time.monotonic()
        # Each spelling of a gap slows the parser and blanks such labels, so it is added when a number has it.
        self._gaps = [""] if labels else ["", "NA"]
        while True:
            try:
                super().prepare(numbers, labels)
                break
            except NewGapError as error:
                self._gaps.append(error.args[0])
        self._refuse_totals(numbers)
        self._label_kinds = {column: text_labels.kind_of(self._all_labels(column)) for column in labels}
        log.info("parsing %s took %.1f s", self.name, time.monotonic() - started)

    def _refuse_totals(self, columns: list[str]) -> None:
        """A spreadsheet often ends in a row of sums, which would pass for a sample."""
        if not 2 < sum(self.lengths) <= SPREADSHEET_ROWS:
            return
        sums = np.zeros(len(columns))
        last = np.full(len(columns), np.nan)
        for rows in self._runs():
            values = self.numbers(columns, rows)
            values = values[np.isfinite(values).any(axis=1)]
            sums += values.sum(axis=0, dtype=float, where=np.isfinite(values))
            last = values[-1] if len(values) else last
        given = np.isfinite(last)
        if np.count_nonzero(last[given]) > 2 and np.allclose(2 * last[given], sums[given], rtol=1e-4, atol=0):
            raise ValueError(
                f"The last row of {self.name} holds the totals of its columns, and is no sample. Delete it."
            )

    def batches(self, numbers: list[str], labels: list[str]) -> Iterator[Any]:
        """Labels come as text. Where there are labels, a row that has none and no numbers is left out."""
        of_numbers = [self._fields[self._places[column]] for column in numbers]
        of_labels = [self._fields[self._places[column]] for column in labels]
        wanted = set(of_numbers)
        types = [kind if field in wanted else "VARCHAR" for field, kind in zip(self._fields, self._types, strict=True)]
        query = f"SELECT {', '.join(of_numbers + of_labels)} FROM {{}}"
        options: dict[str, Any] = {"buffer_size": 8 * MIB, "nullstr": self._gaps}
        if labels:
            query += f" WHERE concat({', '.join(of_labels)}) != '' OR coalesce({', '.join(of_numbers)}) IS NOT NULL"
        with self._connection() as connection:
            rows = stored.batch_rows(len(numbers))
            result = self._read(connection, query, map(str, types), **options)
            yield from _rebatched(
                result.to_arrow_reader(min(rows, PARSED_ROWS) if labels else rows), rows, len(numbers)
            )

    def _runs(self) -> Iterator[slice]:
        return starmap(slice, pairwise(np.cumsum([0, *self.lengths])))

    def _all_labels(self, column: str) -> Iterator[Any]:
        return (part for rows in self._runs() for part in self.label_parts(column, rows))

    def label_type(self, column: str) -> np.dtype:
        return stored.label_type(self._label_kinds[column], has_nulls=False)

    def labels(self, column: str, rows: slice) -> Array:
        parts = (text_labels.as_kind(part, self._label_kinds[column]) for part in self.label_parts(column, rows))
        return joined([stored.as_labels(part, self.label_type(column)) for part in parts])

    def _complaint(self, error: str) -> str:
        """One of DuckDB's errors in the user's terms."""
        line = re.search(r"CSV Error on Line: (\d+)", error)
        where = f"Line {line[1]} of {self.name}" if line else self.name
        if found := re.search(r'column "c(\d+)"\. Could not convert string "(.*)" to', error):
            column = self.columns[list(self._places.values()).index(int(found[1]))]
            finding = f"{where} has {found[2][:40]!r} in the column {column!r}, which is no number."
            return f"{finding} Mend it, or write NA. {stored.ADVICE}"
        if found := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", error):
            count = "more" if int(found[2]) > int(found[1]) else found[2]
            return (
                f"{where} has {count} field(s), where the others have {found[1]}. If it is a note or a total, delete "
                "it; if it was cut short, or has a delimiter within a value, mend it."
            )
        if "Maximum line size" in error:
            return (
                f"{self.name} has a line of over 2 MB, which is the limit. Shorten it, or store the table as Parquet."
            )
        if "Invalid unicode" in error:
            return f'{where} is not in the encoding UTF-8. Save it again as UTF-8, which Excel calls "CSV UTF-8".'
        if "unterminated quote" in error:
            return f"{where} has a quotation mark that is not closed. Mend it."
        if "sniffing" in error or "state machine" in error:
            return (
                f"{where} is no table that can be read: its lines differ in their fields or in their line endings, it "
                "has a stray quotation mark, or it is not UTF-8 text. Save it again as a CSV file in UTF-8."
            )
        return f"Cannot read {self.name}: {error.splitlines()[0]}"


def _rebatched(batches: Iterable[Any], rows: int, first_label: int) -> Iterator[Any]:
    """Batches joined into runs of so many `rows`, or of fewer where the labels are long."""
    held: list[Any] = []
    length = text_bytes = 0
    for batch in batches:
        while len(batch):
            held.append(batch[: rows - length])
            batch = batch[len(held[-1]) :]
            length += len(held[-1])
            text_bytes += sum(column.nbytes for column in held[-1].columns[first_label:])
            if length == rows or text_bytes > stored.LABEL_BYTES:
                yield stored.arrow().concat_batches(held)
                held.clear()
                length = text_bytes = 0
    if held:
        yield stored.arrow().concat_batches(held)


def _duckdb() -> Any:
    return require("duckdb", "tables", "Reading CSV files")


def _number_type(kind: str, example: str | None) -> str | None:
    """The type in which to parse a column, or None if it is text. Whole numbers may be followed by decimals."""
    if kind in NUMBERS or example is None:
        return "DOUBLE"
    return kind if kind == "BOOLEAN" and example.strip().lower() in ("true", "false") else None  # not "yes" or "F"


def _literal(value: Any) -> str:
    """A value in SQL. A query with parameters would be run whole, and not as a stream."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)
