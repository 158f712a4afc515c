"""The files of Excel, SPSS and Stata. Their libraries read them whole, so one that is beyond the budget is refused."""

from __future__ import annotations

import csv
import io
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import require
from scalable_fa.data.formats.tables import stored
from scalable_fa.data.formats.tables.spool import Spool, joined
from scalable_fa.data.formats.tables.streams import StreamedTable
from scalable_fa.data.formats.tables.text import Text
from scalable_fa.data.locations import Place
from scalable_fa.engine.budget.sizes import check_fits
from scalable_fa.engine.system.doubts import doubt

WORKBOOKS = (".xlsx",)
STATISTICAL = (".sav", ".dta")
EXTRA = "spreadsheets"
XML_COPIES = 5  # bytes of memory for each byte of a workbook's XML
STATA_COPIES = 24  # for each byte of a file, which may hold a whole value
SPSS_VALUE_BYTES = 64
REMEDY = "Save it as CSV, which is read a part at a time"


@contextmanager
def _opened(place: Place, program: str) -> Iterator[Any]:
    """A file, whose library's errors then name it. Those have no common base."""
    with place.files.open(place.path, "rb") as stream:
        try:
            yield stream
        except (MemoryError, OSError):
            raise
        except Exception as error:
            raise ValueError(f"{place} is damaged, or is no file of {program} ({error}). Save it again.") from None


class Sheet(Text):
    """The sheet of a workbook, as the text that it would be saved as. A line's number is then its row's."""

    has_ranges = False

    def __init__(self, place: Place) -> None:
        super().__init__(place, "utf-8")

    @contextmanager
    def opened(self, start: int = 0) -> Iterator[Callable[[int], bytes]]:
        text = io.StringIO()
        csv.writer(text, delimiter="\t").writerows(map(_as_texts, self._rows()))
        yield io.BytesIO(text.getvalue().encode()).read

    def _rows(self) -> list[list[Any]]:
        calamine = require("python_calamine", EXTRA, "Reading Excel's files")
        with _opened(self.place, "Excel") as stream:
            size = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            check_fits(XML_COPIES * size, f"Reading {self.place}", REMEDY)
            stream.seek(0)
            book = calamine.CalamineWorkbook.from_filelike(stream)
            shown = [item.name for item in book.sheets_metadata if item.visible == calamine.SheetVisibleEnum.Visible]
            filled = [sheet for sheet in map(book.get_sheet_by_name, shown) if sheet.height]
            rows = filled[0].to_python(skip_empty_area=False) if filled else []
        if len(filled) > 1:
            doubt(
                "sheets",
                f"{self.place} has the sheets {listing(sheet.name for sheet in filled)}, of which only the first would "
                "be read. Save the one that you want as a file of its own.",
            )
        margin = filled[0].start[1] if filled else 0
        return [row[margin:] for row in rows]


def _as_texts(row: list[Any]) -> list[Any]:
    """A row's cells, with whole numbers as Excel shows them. An empty row has none."""
    cells = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
    return cells if any(cell != "" for cell in cells) else []


class StatisticalTable(StreamedTable):
    """A file of SPSS or Stata. Values that it declares missing are gaps, and those with labels stay their numbers."""

    def __init__(self, place: Place, spool: Spool) -> None:
        super().__init__(str(place), spool, [place])
        self.path = place.path
        self._schema = self._read().schema
        self.columns = self._schema.names

    def _read(self) -> Any:
        """All of the file, as an Arrow table."""
        (place,) = self.places
        what = f"Reading {self.name}"
        if place.path.lower().endswith(".dta"):
            check_fits(STATA_COPIES * place.files.size(place.path), what, REMEDY)
            with _opened(place, "Stata") as stream:
                frame = pd.read_stata(stream, convert_categoricals=False)
        else:
            pyreadstat = require("pyreadstat", EXTRA, "Reading SPSS's files")
            with _opened(place, "SPSS") as stream:
                _, about = pyreadstat.read_sav(stream, metadataonly=True)
                stored_bytes = place.files.size(place.path)  # at least one for each value
                values = about.number_rows * about.number_columns if about.number_rows else stored_bytes
                check_fits(SPSS_VALUE_BYTES * values + 2 * stored_bytes, what, REMEDY)
                stream.seek(0)
                frame, _ = pyreadstat.read_sav(stream)
        return stored.arrow().Table.from_pandas(frame, preserve_index=False)

    def other_content(self, column: str) -> str | None:
        return stored.other_content(self._schema.field(column).type)

    def batches(self, numbers: list[str], labels: list[str]) -> Iterable[Any]:
        return self._read().select([*numbers, *labels]).to_batches(stored.batch_rows(len(numbers)))

    def prepare(self, numbers: list[str], labels: list[str]) -> None:
        super().prepare(numbers, labels)
        rows = slice(0, sum(self.lengths))
        self._has_nulls = {name: any(part.null_count for part in self.label_parts(name, rows)) for name in labels}

    def label_type(self, column: str) -> np.dtype:
        return stored.label_type(self._schema.field(column).type, self._has_nulls[column])

    def labels(self, column: str, rows: slice) -> Array:
        return joined([stored.as_labels(part, self.label_type(column)) for part in self.label_parts(column, rows)])
