"""The rows of some pieces as a model is to have them: without those that are left out, and with their weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from scalable_fa.algebra.types import Array
from scalable_fa.data.table import Table
from scalable_fa.operations.update.folding.ages import Ages
from scalable_fa.operations.update.intake.ledger import Ledger, Piece
from scalable_fa.operations.update.intake.source import Opened, Positions, as_index, chained


@dataclass(frozen=True)
class WeightedRows:
    """Rows at some `positions`, with any `times` as `Ages` counts them, and any `weights` (rows, samples in a row)."""

    opened: Opened
    positions: Positions
    times: Array | None = None
    weights: Array | None = None

    @classmethod
    def of(cls, opened: Opened, ledger: Ledger, pieces: list[Piece], dated: bool) -> WeightedRows:
        """The rows of some pieces but for their excluded alarms, and with their times if they are to be `dated`."""
        located = [(opened.positions_of(ledger, piece), piece) for piece in pieces if piece.count]
        located.sort(key=lambda pair: pair[0][0])
        rows = cls(opened, chained(positions for positions, _ in located))
        if dated and located:
            rows = replace(rows, times=np.concatenate([_times(opened, *pair) for pair in located]))
        if not any(piece.excluded and piece.alarms for piece in pieces):
            return rows
        kept = ~np.concatenate([piece.left_out(opened.samples_a_row) for _, piece in located])
        return replace(rows, weights=kept.astype(float) if opened.samples_a_row > 1 else None).only(
            np.any(kept, axis=1)
        )

    def __len__(self) -> int:
        return len(self.positions)

    def only(self, which: Array | slice) -> WeightedRows:
        """Some of them."""
        positions = self.positions[which] if isinstance(which, slice) else np.asarray(self.positions)[which]
        times, weights = (None if values is None else values[which] for values in (self.times, self.weights))
        return WeightedRows(self.opened, positions, times, weights)

    def slices(self, length: int) -> Iterator[WeightedRows]:
        """So many at a time."""
        return (self.only(slice(start, start + length)) for start in range(0, len(self), length))

    def aged(self, ages: Ages | None) -> WeightedRows:
        """Those within any window, with the weights of any half-life."""
        if ages is None or self.times is None:
            return self
        rows = self
        if ages.half_life is not None:
            rows = replace(
                self, weights=ages.weights(self.times)[:, None] * (1 if self.weights is None else self.weights)
            )
        return rows if ages.window is None else rows.only(self.times > ages.cutoff)

    @property
    def table(self) -> Table:
        """Their values."""
        return self.opened.table_of(self.positions)

    @property
    def sample_weight(self) -> Any:
        """Their weights as a fit takes them."""
        if self.weights is None or self.opened.table.labels is None:
            return None if self.weights is None else self.weights[:, 0]
        others = {dim: size for dim, size in self.opened.sizes.items() if dim != self.opened.dim}
        weights = np.broadcast_to(self.weights, (len(self), self.opened.samples_a_row))
        return xr.DataArray(weights.reshape(len(self), *others.values()), dims=[self.opened.dim, *others])


def _times(opened: Opened, positions: Positions, piece: Piece) -> Array:
    """A row whose time is missing counts as the newest of its piece."""
    if opened.times is None:
        return piece.number + np.arange(piece.count, dtype=float)
    if piece.period is None:
        raise ValueError(
            f"The age of a row goes by its time, and the new rows have no {opened.clock and opened.clock.name!r}."
        )
    return np.nan_to_num(opened.times[as_index(positions)], nan=piece.period[1])
