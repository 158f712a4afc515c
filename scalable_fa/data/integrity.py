"""Cheap checks on whether an input is whole."""

from __future__ import annotations

import numpy as np

from scalable_fa.data.formats.graphs import absent_within, sources_within
from scalable_fa.data.table import Table
from scalable_fa.engine.matrix import Part
from scalable_fa.engine.system.settings import setting


def doubts_about(table: Table) -> list[str]:
    """Warnings about how an input is stored: chunks that are absent, and metadata that can be read in two ways."""
    parts = table.matrix.parts_and_weights
    doubts = [doubt for part in parts for source in sources_within(part.source) for doubt in source.doubts()]
    if not (table.judged_whole or setting("allow_absent_chunks")) and (absent := _absent_chunks(parts)):
        doubts.append(
            f"{absent}. If the store is half written, this result is wrong. "
            "If it is sparse on purpose, set scalable_fa.allow_absent_chunks (--allow-absent-chunks)."
        )
    return list(dict.fromkeys(doubts))


def _absent_chunks(parts: list[Part]) -> str | None:
    """A description of the chunks that are not in the store and would read as a number, if there are any."""
    for source, absent in (found for part in parts for found in absent_within(part.source)):
        corner = tuple(slice(side.start, side.start + 1) for side in absent[0])
        if not np.isnan(fill := float(source[corner].item())):
            return f"{source.describe_absent(absent)} and read as {fill:g}"
    return None
