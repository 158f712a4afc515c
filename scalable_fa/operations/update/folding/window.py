"""A model of only the recent rows. The state keeps a summary of each piece for as long as that is in the window."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.data.layout import Layout
from scalable_fa.data.output.storable import plain
from scalable_fa.data.summary import Summary
from scalable_fa.engine.system.files import replacing
from scalable_fa.models.storage.summary import summary_from_dataset, summary_to_dataset
from scalable_fa.operations.update.intake.ledger import Piece


@dataclass(frozen=True)
class Shelf:
    """The summaries of one build of a state, in their own `folder`. Weights are relative to a piece's newest row."""

    folder: Path

    def _path(self, piece: Piece) -> Path:
        return self.folder / f"{piece.number:012d}.npz"

    def has(self, piece: Piece) -> bool:
        """Whether a piece's summary is there."""
        return self._path(piece).exists()

    def put(self, piece: Piece, summary: Summary | None) -> None:
        """Keep one, or the fact that the piece has no row that counts."""
        dataset = summary_to_dataset(summary) if summary and summary.moments.size else xr.Dataset()
        outline = {"attrs": plain(dataset.attrs), "dims": {name: item.dims for name, item in dataset.items()}}
        arrays: dict[str, Any] = {str(name): item.values for name, item in dataset.items()}
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(piece), locked=True) as stream:
            np.savez(stream, outline=json.dumps(outline), **arrays)

    def get(self, piece: Piece, layout: Layout) -> Summary | None:
        """What was put."""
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
