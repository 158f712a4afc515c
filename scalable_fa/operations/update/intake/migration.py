"""The ledger of a state of format 1, which held a `seal` instead: marks of so many first rows of the input."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.graphs import sources_within
from scalable_fa.data.formats.nwb import Converted
from scalable_fa.data.formats.source import nested
from scalable_fa.data.versions import checksum
from scalable_fa.engine.system.doubts import trusting
from scalable_fa.operations.update.intake.arrivals import Arrivals
from scalable_fa.operations.update.intake.files import mark, total
from scalable_fa.operations.update.intake.ledger import Ledger
from scalable_fa.operations.update.intake.recognition import ChangedError
from scalable_fa.operations.update.intake.source import Opened, Positions, Source, as_index, chained


def ledger_from_seal(
    stored: dict[str, Any], source: Source, folder: Path | None = None, checked: bool = True
) -> Ledger:
    """The ledger for a model's `update_`, with any rows that its state's `folder` has scores of. They are read once."""
    seal = stored["seal"]
    order = dict.fromkeys([*(name for name in stored.get("tables", ()) if name in source.files), *source.files])
    source = replace(source, files={name: source.files[name] for name in order}, latest=None)
    opened = source.open_all()
    if opened is None:
        raise ChangedError(shown(source.path), "was shortened: it has no rows")
    arrivals = Arrivals.of(source, opened, Ledger(), set())
    positions = chained(arrivals.waiting.values())
    if checked and seal["rows"] and (fault := _fault(seal, arrivals, positions)):
        raise ChangedError(shown(source.path), fault)
    pattern = f"scores/{stored['record']['built_at_update']:06d}-{'[0-9]' * 12}-{'[0-9]' * 12}.zarr"
    scored = [int(path.stem.rpartition("-")[2]) for path in (folder.glob(pattern) if folder else ())]
    folded, taken = (
        arrivals.stops_before(positions[min(count, len(positions)) - 1] + 1 if count and len(positions) else 0)
        for count in (seal["rows"], max([seal["rows"], *scored]))
    )
    with trusting(["repeated_rows"]):  # which have been folded, for good or ill
        ledger = arrivals.take(taken, {entry: [stop] for entry, stop in folded.items()})
    pieces = [replace(piece, folded=True) for piece in ledger.pieces if piece.stop <= folded[piece.entry]]
    newest = max((piece.span[1] for piece in pieces if piece.count), default=None)
    foreign = stored["record"]["n_samples"] > seal["rows"] * opened.samples_a_row
    return replace(ledger.with_pieces(pieces), newest=newest, foreign=foreign)


def _fault(seal: dict[str, Any], arrivals: Arrivals, positions: Positions) -> str | None:
    """What keeps the first rows from being those that were sealed."""
    opened = arrivals.opened
    rows = seal["rows"]
    if len(positions) < rows:
        return f"was shortened: it has {len(positions)} rows, and the model holds {rows}"
    if _labels(opened.index, positions[:rows]) != seal["labels"]:
        return f"was rewritten: the first {rows} values of {opened.dim!r} have changed"
    sources = (source for part in opened.table.matrix.parts for source in sources_within(part.source))
    if not seal.get("converted") and any(
        isinstance(inner, Converted) for source in sources for inner in nested(source)
    ):
        return "is now read in the unit that it states, and an earlier release folded its stored numbers"
    closed = {}  # the chunks that were full, and the files that another followed, by what they held
    decodings = []
    for member in arrivals.members.values():
        chunks = arrivals.recognition.chunks(member)
        shift = member.offset - positions[0]
        decodings += [chunks.decoding] if chunks.decoding and shift < rows and shift + member.length > 0 else []
        for chunk in chunks.all:
            stop = chunk.stop + shift
            if chunk.start < chunk.stop and 0 < stop <= rows and (chunk.variable or stop < seal["length"]):
                closed[f"{max(chunk.start + shift, 0)} {chunk.column[0]} {chunk.column[1]}", chunk.place.path] = chunk
    if seal.get("decoding") not in (None, total(decodings)):
        return "is decoded in another way now: its scale_factor, add_offset, fill value or valid range has changed"
    versions = total(mark(f"{held} {chunk.version}") for (held, _), chunk in closed.items())
    contents = (mark(f"{held} {chunk.version and checksum(chunk.place)}") for (held, _), chunk in closed.items())
    edge = _values(opened, positions[seal["edge_start"] : rows])
    if edge != seal["edge_values"] or (
        versions != total(seal["versions"]) and total(contents) != total(seal["contents"])
    ):
        return f"was rewritten: what is stored for its first {rows} rows has changed since they were folded"
    return None


def _values(opened: Opened, positions: Positions) -> str:
    rows = opened.rows(positions) if len(positions) else None
    names = [field.name for field in opened.table.layout.fields]
    arrays = [rows[name].data for name in names] if isinstance(rows, xr.Dataset) else [] if rows is None else [rows]
    return total(mark(np.asarray(array).tobytes()) for array in arrays)


def _labels(index: pd.Index | None, positions: Positions) -> str:
    if index is None:
        return ""
    values = np.asarray(index[as_index(positions)])
    common = {"M": "<M8[us]", "m": "<m8[us]", "i": "<i8", "u": "<i8", "f": "<f8"}.get(values.dtype.kind)
    return mark(values.astype(common).tobytes() if common else "\n".join(map(str, values)))
