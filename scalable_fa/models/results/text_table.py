"""A table of formatted cells, and its two renderings: plain text for a terminal, HTML for notebooks and the report."""

from __future__ import annotations

import html
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from scalable_fa.algebra.types import Array

SALIENT = 0.3  # the loading from which one is customarily interpreted
LEFT = "text-align:left;"
BOLD = "font-weight:bold"


def formatted(values: Iterable[float | str], style: str) -> list[str]:
    """Numbers as cells, by a format such as ".3f". Text stays as it is."""
    return [item if isinstance(item, str) else format(item, style) if np.isfinite(item) else "n/a" for item in values]


@dataclass(frozen=True)
class TextTable:
    """A titled table of strings.

    Attributes
    ----------
    cells : its index heads the rows, and the name of its columns stands above those headings
    loadings : the numbers shown in its first columns, if they are loadings; small ones are blank or dimmed
    numeric : whether cells are aligned to the right
    bold : the headings of rows whose cells are bold in HTML
    """

    title: str
    cells: pd.DataFrame
    loadings: Array | None = None
    numeric: bool = True
    bold: Collection[str] = ()

    @classmethod
    def of_lines(cls, title: str, lines: dict[str, str], bold: Collection[str] = ()) -> TextTable:
        """A table of named lines, with no header over them."""
        return cls(title, pd.DataFrame({"": lines}), numeric=False, bold=bold)

    @property
    def has_header(self) -> bool:
        return list(self.cells.columns) != [""]

    def as_text(self, cutoff: float = 0) -> str:
        """The table in plain text, with loadings under `cutoff` left blank."""
        if not self.has_header:
            return "\n".join([self.title, *(f"  {name:<19}{text}" for name, text in self.cells[""].items())])
        if self.loadings is None:
            return f"{self.title}\n{self.cells.to_string()}"
        cells = self.cells.copy()
        count = self.loadings.shape[1]
        cells.iloc[:, :count] = cells.iloc[:, :count].where(np.abs(self.loadings) >= cutoff, "")
        return f"{self.title}; blank under {cutoff:g}\n{cells.to_string()}"

    def as_html(self, titled: bool = True) -> str:
        """The table in HTML, with every string escaped. Salient loadings are bold and the others dimmed."""
        lines = ["<table>"]
        if titled:
            lines.append(f'<caption style="{LEFT}"><b>{html.escape(self.title)}</b></caption>')
        if self.has_header:
            header = (_heading("col", name, "" if self.numeric else LEFT) for name in self.cells.columns)
            corner = _heading("col", self.cells.columns.name or "", LEFT)
            lines.append(f"<thead><tr>{corner}{''.join(header)}</tr></thead>")
        for row, (name, texts) in enumerate(self.cells.iterrows()):
            cells = (f'<td style="{self._style(row, at)}">{html.escape(text)}</td>' for at, text in enumerate(texts))
            lines.append(f"<tr>{_heading('row', name, LEFT)}{''.join(cells)}</tr>")
        return "\n".join([*lines, "</table>"])

    def _style(self, row: int, column: int) -> str:
        if self.loadings is not None and column < self.loadings.shape[1]:
            return BOLD if abs(self.loadings[row, column]) >= SALIENT else "opacity:0.5"
        return ("" if self.numeric else LEFT) + (BOLD if self.cells.index[row] in self.bold else "")


def _heading(scope: str, text: object, style: str) -> str:
    return f'<th scope="{scope}" style="{style}">{html.escape(str(text))}</th>'


class SummaryText(str):
    """What `summary` returns: text that a notebook shows as tables."""

    tables: Sequence[TextTable] = ()
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, tables: Sequence[TextTable], warnings: Sequence[str], cutoff: float) -> SummaryText:
        """Some tables and then some warnings. In the text, loadings under `cutoff` are blank."""
        text = "\n\n".join([*(table.as_text(cutoff) for table in tables), *(f"Warning: {text}" for text in warnings)])
        # A name is only text, and must not command a terminal.
        summary = cls("".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text))
        summary.tables = tables
        summary.warnings = warnings
        return summary

    def __repr__(self) -> str:
        return str.__str__(self)

    def _repr_html_(self) -> str:
        paragraphs = (f"<p><b>Warning:</b> {html.escape(text)}</p>" for text in self.warnings)
        return "".join([*(table.as_html() for table in self.tables), *paragraphs])
