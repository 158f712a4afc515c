"""A model of only the recent rows. The state keeps a summary of each piece for as long as that is in the window."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.data.layout import Layout
from scalable_fa.data.output.storable import plain
from scalable_fa.data.summary import Summary
from scalable_fa.engine.system.files import replacing
from scalable_fa.models.storage.summary import summary_from_dataset, summary_to_dataset
from scalable_fa.operations.update.folding.ages import Ages
from scalable_fa.operations.update.folding.rows import WeightedRows
from scalable_fa.operations.update.folding.summaries import Summarizer
from scalable_fa.operations.update.intake.ledger import Ledger, Piece
from scalable_fa.operations.update.intake.source import Opened


@dataclass(frozen=True)
class Shelf:
    """The summaries of one build of a state, in their own `folder`. Weights are relative to a piece's newest row."""

    folder: Path

    def _path(self, piece: Piece) -> Path:
        return self.folder / f"{piece.number:012d}.npz"

    def has(self, piece: Piece) -> bool:
        """Whether a piece's summary is there."""
        return self._path(piece).exists()

    def fill(
        self, opened: Opened, ledger: Ledger, pieces: list[Piece], summarize: Summarizer, ages: Ages
    ) -> list[Piece]:
        """Summarise what some pieces have in the window, and return those in which gaps were filled."""
        latest = summarize.guide.summary_
        filled = []
        for piece in pieces:
            rows = WeightedRows.of(opened, ledger, [piece], dated=True).aged(ages)
            if not len(rows):
                self.put(piece, None)
                continue
            summarize.filled = False
            latest = summarize(rows, latest).summary
            self.put(piece, latest.reweighted(1 / _weight_of(piece, ages)))
            filled += [piece] if summarize.filled else []
        return filled

    def total(self, pieces: list[Piece], layout: Layout, ages: Ages) -> Summary | None:
        """The sum of some pieces' summaries, each weighted by its age; or None if they have no rows."""
        parts = ((self._get(piece, layout), _weight_of(piece, ages)) for piece in pieces)
        summaries = [summary.reweighted(weight) for summary, weight in parts if summary is not None]
        summaries.sort(key=lambda summary: len(summary.scheme.groups) if summary.scheme else 0)
        return reduce(Summary.__add__, summaries) if summaries else None

    def put(self, piece: Piece, summary: Summary | None) -> None:
        """Keep one, or the fact that the piece has no row that counts."""
        dataset = summary_to_dataset(summary) if summary and summary.moments.size else xr.Dataset()
        outline = {"attrs": plain(dataset.attrs), "dims": {name: item.dims for name, item in dataset.items()}}
        arrays: dict[str, Any] = {str(name): item.values for name, item in dataset.items()}
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(piece), locked=True) as stream:
            np.savez(stream, outline=json.dumps(outline), **arrays)

    def _get(self, piece: Piece, layout: Layout) -> Summary | None:
        with np.load(self._path(piece)) as arrays:
            outline = json.loads(str(arrays["outline"]))
            variables = {name: (dims, arrays[name]) for name, dims in outline["dims"].items()}
        return summary_from_dataset(xr.Dataset(variables, attrs=outline["attrs"]), layout) if variables else None

    def keep_only(self, pieces: list[Piece]) -> None:
        """Remove the summaries of all other pieces, and those of other builds."""
        wanted = set(map(self._path, pieces))
        for path in self.folder.glob("*.npz"):
            if path not in wanted:
                path.unlink()
        for other in self.folder.parent.glob("[0-9]" * 6):
            if other != self.folder:
                shutil.rmtree(other)


def _weight_of(piece: Piece, ages: Ages) -> float:
    """That of the newest row of a piece."""
    return float(ages.weights(np.array([min(piece.span[1], ages.newest)]))[0])
