"""Which files make up a table: those that are named, those in a folder, or those that a table's log lists."""

from __future__ import annotations

from collections.abc import Sequence

from scalable_fa.data.formats.source import check_regular
from scalable_fa.data.formats.tables import delimited, parquet
from scalable_fa.data.locations import Place, can_list, is_zarr


def table_files(places: Sequence[Place]) -> list[Place]:
    """The CSV and Parquet files that some places are or hold; none if any place is of another kind."""
    found = []
    for place in places:
        check_regular(place)
        named = place.path.lower().endswith(delimited.SUFFIXES + parquet.SUFFIXES)
        if is_zarr(place.files, place.path):
            return []
        is_folder = can_list(place.files, place.path) and place.files.isdir(place.path)
        files = parquet.files_in(place) if is_folder else [place] * named
        if not files:
            return []
        found += files
    for place in found:
        check_regular(place)
    return found
