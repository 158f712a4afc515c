"""Chunks that a store lacks: what is left without them, and whether the value that they read as could be data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.source import Source, read_dense
from scalable_fa.engine.budget.sizes import ABSENT_CHUNK_BYTES, check_fits
from scalable_fa.engine.matrix import Box

SPARSE_ON_PURPOSE = "If it is sparse on purpose, set scalable_fa.allow_absent_chunks (--allow-absent-chunks)"
PROBES = 3  # absent chunks that are judged, and stored ones that are read for each
PROBE_ENTRIES = 2**18
USUAL = 0.02  # the share of the stored values that must equal the fill
FAR = 6  # standard deviations from a feature's mean
FEWEST_ROWS = 8  # from which to judge one feature
NEAR_ZERO = 0.1  # standard deviations, for the least of some amounts


def check_absent_fit(count: int, name: str) -> None:
    """Refuse to list more absent chunks of an array than the budget holds."""
    check_fits(ABSENT_CHUNK_BYTES * count, f"Listing the chunks that are absent from {name}", SPARSE_ON_PURPOSE)


def overlap(one: Box, other: Box) -> Box | None:
    """What two boxes share, if anything."""
    shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return shared if all(side.start < side.stop for side in shared) else None


def touching(found: Sequence[Box], boxes: Sequence[Box] | None) -> list[Box]:
    """Those of the `found` boxes that overlap one of `boxes`; all, if that is None."""
    if boxes is None or not (found and boxes):
        return list(found) if boxes is None else []
    starts = np.array([[side.start for side in box] for box in boxes])
    stops = np.array([[side.stop for side in box] for box in boxes])
    return [
        box
        for box in found
        if ((starts < [side.stop for side in box]) & (stops > [side.start for side in box])).all(axis=1).any()
    ]


class Cover:
    """An array cut along the edges of some boxes. `covered` says of each cell whether it lies in one of them."""

    def __init__(self, shape: tuple[int, ...], boxes: Sequence[Box]) -> None:
        self.edges = [
            np.unique(np.clip([0, size, *(end for box in boxes for end in (box[axis].start, box[axis].stop))], 0, size))
            for axis, size in enumerate(shape)
        ]
        self.covered = np.zeros([len(edges) - 1 for edges in self.edges], bool)
        for box in boxes:
            self.covered[self.cells(box)] = True

    def cells(self, box: Box) -> Box:
        """The cells that one of the boxes is made of."""
        sides = zip(self.edges, box, strict=True)
        return tuple(slice(*np.searchsorted(edges, [side.start, side.stop])) for edges, side in sides)

    def box(self, cell: Sequence[int]) -> Box:
        """The entries of a cell."""
        return tuple(slice(int(edges[at]), int(edges[at + 1])) for edges, at in zip(self.edges, cell, strict=True))


def is_ordinary(fill: float, source: Source, absent: Sequence[Box]) -> bool:
    """Whether the value that some `absent` chunks read as is usual in the stored ones, as 0 is among counts.

    A few stored chunks are read, if possible those with the same features as an absent one.
    """
    cover = Cover(source.shape, source.absent())
    stored = np.argwhere(~cover.covered)
    probes: dict[tuple[int, ...], Array] = {}
    for box in spread(absent):
        features = [side.start for side in cover.cells(box)[1:]]
        alike = stored[(stored[:, 1:] == features).all(axis=1)]
        cells = list(map(tuple, spread(alike if len(alike) else stored)))
        probes |= {cell: _probe(source, cover.box(cell), fill) for cell in cells if cell not in probes}
        if len(alike) and _is_far_from_a_feature(fill, np.concatenate([probes[cell] for cell in cells])):
            return False
    values = np.concatenate([np.empty(0), *(probe[np.isfinite(probe)] for probe in probes.values())])
    if not values.size:
        return False
    return bool((values == fill).mean() >= USUAL or (fill == 0 and comes_down_to_zero(values)))


def comes_down_to_zero(values: Array) -> bool:
    """Whether some values are amounts, such as counts or rainfall, of which the least is next to 0."""
    step = 1 if (values == np.round(values)).all() else 0
    return bool(0 <= values.min() <= max(step, NEAR_ZERO * values.std()))


def spread(items: Sequence[Any] | Array) -> list[Any]:
    """The first, middle and last."""
    return [items[at] for at in np.unique(np.linspace(0, len(items) - 1, min(PROBES, len(items))).astype(int))]


def _probe(source: Source, box: Box, fill: float) -> Array:
    """Some rows of a stored box, without those at its ends that hold only the fill, and may be unwritten too."""
    sizes = [side.stop - side.start for side in box]
    while math.prod(sizes[1:]) > PROBE_ENTRIES // FEWEST_ROWS:
        longest = 1 + int(np.argmax(sizes[1:]))
        sizes[longest] //= 2
    sizes[0] = min(sizes[0], PROBE_ENTRIES // math.prod(sizes[1:]))
    corner = tuple(slice(side.start, side.start + size) for side, size in zip(box, sizes, strict=True))
    rows = np.asarray(read_dense(source, corner), np.float64).reshape(sizes[0], -1)
    written = np.flatnonzero((rows != fill).any(axis=1))
    return rows[written[0] : written[-1] + 1] if len(written) else rows


def _is_far_from_a_feature(fill: float, rows: Array) -> bool:
    features = np.ma.masked_invalid(rows[:, np.isfinite(rows).sum(axis=0) >= FEWEST_ROWS])
    deviation = features.std(axis=0)
    return bool(np.ma.filled((np.abs(features.mean(axis=0) - fill) > FAR * deviation) & (deviation > 0), False).any())
