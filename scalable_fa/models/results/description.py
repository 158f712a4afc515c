"""A model's description: titled tables of text, set for a terminal or for a notebook."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

SALIENT = 0.3  # the loading from which one is customarily interpreted
LEFT = "text-align:left"


@dataclass(frozen=True)
class Sheet:
    """A table of text. `sizes` gives the absolute loadings in its first columns, by which those cells are set."""

    title: str
    cells: pd.DataFrame
    sizes: pd.DataFrame | None = None

    @classmethod
    def of_lines(cls, title: str, lines: dict[str, str]) -> Sheet:
        """A sheet of named lines, with no heading over them."""
        return cls(title, pd.DataFrame({"": lines}))

    @property
    def has_header(self) -> bool:
        return list(self.cells.columns) != [""]

    def size(self, row: int, column: int) -> float | None:
        """The size of the loading in a cell, or None if the cell holds something else."""
        return None if self.sizes is None or column >= self.sizes.shape[1] else self.sizes.iat[row, column]

    def as_text(self, cutoff: float) -> str:
        """The table in plain text, with loadings under `cutoff` left blank."""
        if not self.has_header:
            return "\n".join([self.title, *(f"  {name:<19}{text}" for name, text in self.cells[""].items())])
        if self.sizes is None:
            return f"{self.title}\n{self.cells.to_string()}"
        cells = self.cells.copy()
        count = self.sizes.shape[1]
        cells.iloc[:, :count] = cells.iloc[:, :count].where(self.sizes.to_numpy() >= cutoff, "")
        return f"{self.title}; blank under {cutoff:g}\n{cells.to_string()}"

    def as_html(self) -> str:
        """The table in HTML, with salient loadings in bold and the others dimmed."""
        header = "".join(f"<th>{html.escape(str(name))}</th>" for name in ("", *self.cells.columns))
        rows = [f"<tr>{header}</tr>"] if self.has_header else []
        for row, (name, texts) in enumerate(self.cells.iterrows()):
            cells = (f'<td style="{self._style(row, at)}">{html.escape(text)}</td>' for at, text in enumerate(texts))
            rows.append(f'<tr><th style="{LEFT}">{html.escape(str(name))}</th>{"".join(cells)}</tr>')
        return f'<table><caption style="{LEFT}"><b>{html.escape(self.title)}</b></caption>{"".join(rows)}</table>'

    def _style(self, row: int, column: int) -> str:
        size = self.size(row, column)
        if size is None:
            return "" if self.has_header else LEFT
        return "font-weight:bold" if size >= SALIENT else "opacity:0.5"


class Description(str):
    """Text that a notebook shows as tables."""

    sheets: Sequence[Sheet] = ()
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, sheets: Sequence[Sheet], warnings: Sequence[str], cutoff: float) -> Description:
        """Some sheets and then some warnings. In the text, loadings under `cutoff` are blank."""
        text = "\n\n".join([*(sheet.as_text(cutoff) for sheet in sheets), *(f"Warning: {text}" for text in warnings)])
        # A name is only text, and must not command a terminal.
        description = cls("".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text))
        description.sheets = sheets
        description.warnings = warnings
        return description

    def __repr__(self) -> str:
        return str.__str__(self)

    def _repr_html_(self) -> str:
        paragraphs = (f"<p><b>Warning:</b> {html.escape(text)}</p>" for text in self.warnings)
        return "".join([*(sheet.as_html() for sheet in self.sheets), *paragraphs])
